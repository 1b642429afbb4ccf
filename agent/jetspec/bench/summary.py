"""From replies to the figures that are kept. No text gets past this module."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from jetspec.bench.prompts import name_prompt
from jetspec.config.model import Prompt
from jetspec.core.verdict.flaws import count_unforeseen, find_flaws, is_valid_call
from jetspec.core.verdict.measurement import (
    Acceptance,
    Answer,
    Flaw,
    ProbeKind,
    Round,
    RunSummary,
    Sample,
)
from jetspec.core.verdict.statistics import find_percentile
from jetspec.server.metrics import Metrics
from jetspec.server.stream import Reply, flatten
from jetspec.tuning import digest

TEMPLATE_TOKENS = 2
"""Allowed for what a lookup might find in the chat template, which the client cannot see."""


@dataclass(frozen=True)
class Record:
    """One measured request, and the server's counters on either side of it."""

    prompt: Prompt
    reply: Reply
    before: Metrics
    after: Metrics


def time_reply(reply: Reply) -> Sample:
    first = reply.arrivals[0] if reply.arrivals else reply.ended
    ttft, latency = round(first - reply.started, 6), round(reply.ended - reply.started, 6)
    return Sample(reply.tokens or 0, ttft, latency, len(reply.arrivals))


def summarize(concurrency: int, rounds: Sequence[Round], replies: Sequence[Reply]) -> RunSummary:
    samples = [sample for each in rounds for sample in each]
    # Requests in turn take the sum of their times; a wave takes as long as its slowest.
    combine = sum if concurrency == 1 else max
    seconds = sum(combine([sample.latency for sample in each]) for each in rounds)
    gaps = [later - sooner for reply in replies for sooner, later in pairwise(reply.arrivals)]
    ttfts = [sample.ttft for sample in samples]

    def find_ms(values: Sequence[float], percent: int) -> float:
        return round(find_percentile(values, percent) * 1000, 3)

    return RunSummary(
        concurrency=concurrency,
        throughput_tok_s=round(sum(s.tokens for s in samples) / seconds, 3) if seconds else 0.0,
        tpot_ms_p50=find_ms([s.tpot for s in samples if s.tpot is not None], 50),
        ttft_ms_p50=find_ms(ttfts, 50),
        ttft_ms_p99=find_ms(ttfts, 99),
        itl_ms_p50=find_ms(gaps, 50),
        itl_ms_p99=find_ms(gaps, 99),
        e2e_latency_ms_p50=find_ms([sample.latency for sample in samples], 50),
    )


def find_prefill_fraction(rounds: Sequence[Round]) -> float:
    seconds = sum(sample.latency for each in rounds for sample in each)
    waiting = sum(sample.ttft for each in rounds for sample in each)
    return round(waiting / seconds, 4) if seconds else 0.0


def add_acceptance(records: Sequence[Record]) -> Acceptance | None:
    totals: list[int] = []
    for record in records:
        if record.after.drafting is None:
            return None
        counts = zip_longest(totals, _list(record.after), _list(record.before), fillvalue=0)
        totals = [total + after - before for total, after, before in counts]
    drafts, drafted, accepted, *positions = totals
    generated = sum(record.reply.tokens or 0 for record in records)
    return Acceptance(drafts, drafted, accepted, tuple(positions), generated, len(records))


def _list(metrics: Metrics) -> tuple[int, ...]:
    if (each := metrics.drafting) is None:
        return ()
    return each.drafts, each.draft_tokens, each.accepted_tokens, *each.accepted_per_position


def find_ngram_ceiling(records: Sequence[Record]) -> float | None:
    """The gain if every token that a lookup could draft were drafted, and checked for free.

    A server that does not speculate sends a chunk a token, which gives the tokens themselves.
    """
    if any(record.after.speculating for record in records):
        return None
    taken = least = 0.0
    for record in records:
        sample, pieces = time_reply(record.reply), record.reply.pieces
        # A token that was not seen alone may have been foreseeable, and so may its neighbour.
        unseen = 2 * max(0, sample.tokens - len(pieces) - (record.reply.finish == "stop"))
        unforeseen = count_unforeseen(flatten(record.prompt.messages), pieces)
        steps = max(0, unforeseen - unseen - TEMPLATE_TOKENS)
        taken += sample.latency
        least += sample.ttft + steps * (sample.tpot or 0.0)
    return round(taken / least - 1, 4) if least else None


def read_answer(
    prompt: Prompt,
    reply: Reply,
    concurrency: int,
    tools: Collection[str] = (),
    probe: ProbeKind | None = None,
) -> Answer:
    calls = list(reply.calls.values())
    flaws, leanings = find_flaws(reply.text + " ".join(" ".join(call) for call in calls))
    cut = reply.finish == "length"
    found: tuple[Flaw, ...] = ()
    if not all(is_valid_call(*call, tools) for call in (calls[:-1] if cut else calls)):
        found = ("tool",)
    elif tools and not calls and not cut:
        found = ("no_call",)
    # A baseline that never got as far as a whole call shows nothing about calls.
    unproven: tuple[Flaw, ...] = ("tool", "no_call") if tools and (found or cut) else found
    return Answer(
        prompt=name_prompt(prompt),
        digest=digest(reply.text, calls),
        tokens=reply.tokens or 0,
        concurrency=concurrency,
        probe=probe,
        flaws=flaws + found,
        leanings=leanings + unproven,
    )
