"""Whether a kept command still pays, on the clients' latest requests."""

from collections.abc import Sequence

from jetspec.core.usage import Usage, add_usage
from jetspec.core.verdict.cost import Costs
from jetspec.core.verdict.slices import count_yield

LEAST_REQUESTS = 20
LEAST_LOSS = 0.02
CONFIDENCE = 0.999
PARTS = 4


def estimate_gain(costs: Costs, served: Usage, slices: Sequence[Usage] = ()) -> float | None:
    """Return the gain of the requests `served`; None if they or the latest are beyond the model."""
    parts = [served, *([add_usage(slices[-PARTS:])] if slices else [])]
    if any(not costs.covers(each) or costs.may_hide_lost_hits(each) for each in parts):
        return None
    return costs.estimate_speedup(served) - 1


def list_latest(slices: Sequence[Usage], span: float) -> list[Usage]:
    """Return the slices of the latest `span` seconds, newest first; none if they are too few."""
    recent, covered, requests = [], 0.0, 0.0
    for each in reversed(slices):
        recent.append(each)
        # A long silence is no evidence.
        covered += min(each.seconds, span / PARTS)
        requests += each.requests
        if covered >= span and requests >= LEAST_REQUESTS:
            return recent
    return []


def find_regression(slices: Sequence[Usage], costs: Costs, span: float) -> Usage | None:
    """Return the latest `span` seconds of traffic, if speculation slowed it throughout."""
    if not (recent := list_latest(slices, span)):
        return None
    total, size = add_usage(recent), len(recent) // PARTS
    luck = count_yield(recent).bound(CONFIDENCE)[1] / total.tokens_per_step
    if costs.estimate_speedup(total, credit=costs.doubt * luck) >= 1 - LEAST_LOSS:
        return None
    parts = [recent[:size], recent[-size:]]
    if not costs.covers(total):
        # This rests on vLLM's step times, so it must also hold where other load slowed them least.
        by_pace = sorted(
            recent, key=lambda e: e.step_seconds / sum(costs.time_step(e.context, e.batch))
        )
        parts.append(by_pace[:size])
    return total if all(costs.estimate_speedup(add_usage(each)) < 1 for each in parts) else None
