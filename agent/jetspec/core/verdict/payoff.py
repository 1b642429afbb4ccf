"""Whether speculation still pays, from the tokens that its steps yield on live traffic.

A step that checks drafts takes longer than a plain one, by a factor that the trial measured. That
factor is the break-even: speculation pays while a step yields more tokens. Neither figure depends
on how fast the machine is at present, so other load on the GPU cannot change the answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from jetspec.core.usage import Usage, add_usage
from jetspec.core.verdict.result import Verification
from jetspec.core.verdict.slices import count_yield
from jetspec.core.verdict.speedup import decoding_speedup, infer_step_cost

LEAST_REQUESTS = 20
LEAST_LOSS = 0.02
CONFIDENCE = 0.999
MOST_DOUBT = 1.10
"""Of the trial's gain. Wider doubt would let any loss pass, and a wrong call near the break-even
takes away little."""

PARTS = 4


@dataclass(frozen=True)
class DraftCost:
    """What each drafted token adds to a step, in plain steps."""

    likely: float
    least: float


def find_draft_cost(proof: Verification, prefill_fraction: float) -> DraftCost | None:
    """Return what a drafted token cost in the trial.

    A slower prefill is counted into it, since decoding has to make that good.
    """
    counts, gain, interval = proof.acceptance, proof.throughput_gain, proof.throughput_gain_interval
    if counts is None or not counts.draft_tokens or gain is None:
        return None
    if not counts.steps or prefill_fraction >= min(1 + gain, 1):
        return None

    def find_cost(ratio: float) -> float:
        step = infer_step_cost(counts.tokens_per_step, ratio, prefill_fraction / ratio)
        return max(step - 1, 0.0) / counts.drafted_per_step

    best = min(1 + interval.high, (1 + gain) * MOST_DOUBT) if interval else (1 + gain) * MOST_DOUBT
    return DraftCost(find_cost(1 + gain), find_cost(best))


def find_break_even(usage: Usage, cost: float) -> float:
    """Return the cost of a step in plain steps, which is the tokens that it must yield."""
    return 1 + cost * usage.drafted_per_step


def estimate_gain(usage: Usage, cost: float) -> float:
    """Return the gain in decoding speed over no speculation."""
    return decoding_speedup(usage.tokens_per_step, find_break_even(usage, cost)) - 1


def find_regression(slices: Sequence[Usage], cost: DraftCost, span: float) -> Usage | None:
    """Return the latest `span` seconds of traffic, if speculation slowed it throughout."""
    recent, covered, requests = [], 0.0, 0.0
    for each in reversed(slices):
        recent.append(each)
        # A long silence is no evidence.
        covered += min(each.seconds, span / PARTS)
        requests += each.requests
        if covered >= span and requests >= LEAST_REQUESTS:
            break
    else:
        return None
    total, size = add_usage(recent), len(recent) // PARTS
    if estimate_gain(total, cost.least) >= -LEAST_LOSS:
        return None
    most_tokens = count_yield(recent).bound(CONFIDENCE)[1]
    at_best = decoding_speedup(most_tokens, find_break_even(total, cost.least)) - 1
    ends = (add_usage(recent[:size]), add_usage(recent[-size:]))
    lasted = all(estimate_gain(each, cost.likely) < 0 for each in ends)
    return total if lasted and at_best < -LEAST_LOSS else None
