"""From replies to the figures that are kept. No text gets past this module."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from jetspec.bench.prompts import name_prompt
from jetspec.config.records import Prompt
from jetspec.core.usage import Usage, add_usage
from jetspec.core.verdict.flaws import (
    count_unforeseen,
    find_flaws,
    has_call_markup,
    is_valid_call,
)
from jetspec.core.verdict.measurement import (
    Answer,
    Flaw,
    Measurement,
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
class TimedRequest:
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


def add_traffic(loads: Measurement, slices: Sequence[Usage], has_drafts: bool) -> Measurement:
    """Fill in a measurement's figures at concurrency 1 from the clients' traffic."""
    total = add_usage(slices)
    return replace(
        loads,
        source="traffic",
        runs=(_summarize_traffic(slices), *loads.runs),
        slices=tuple(slices),
        counts=replace(loads.counts, single=total),
        acceptance=total if has_drafts else None,
        prefill_fraction=round(total.prefill_fraction, 4),
    )


def _summarize_traffic(slices: Sequence[Usage]) -> RunSummary:
    """Summarize traffic as one client saw it, with percentiles over the slices."""
    total = add_usage(slices)
    ttfts = [max(each.prefill_seconds, 0.0) / each.requests for each in slices]
    steps = [each.step_seconds for each in slices]
    latencies = [max(e.prefill_seconds, 0.0) + e.decode_seconds for e in slices]
    return RunSummary(
        concurrency=1,
        throughput_tok_s=round(total.generated_tokens / sum(latencies), 3),
        tpot_ms_p50=find_ms([each.decode_seconds / each.decoded for each in slices], 50),
        ttft_ms_p50=find_ms(ttfts, 50),
        ttft_ms_p99=find_ms(ttfts, 99),
        itl_ms_p50=find_ms(steps, 50),
        itl_ms_p99=find_ms(steps, 99),
        e2e_latency_ms_p50=find_ms(
            [t / e.requests for t, e in zip(latencies, slices, strict=True)], 50
        ),
    )


def find_ms(values: Sequence[float], percent: int) -> float:
    return round(find_percentile(values, percent) * 1000, 3)


def list_slices(records: Sequence[TimedRequest]) -> tuple[Usage, ...]:
    pairs = ((record.before.usage, record.after.usage) for record in records)
    rises = (after.minus(before) for before, after in pairs if before and after)
    return tuple(each for each in rises if each.is_timed)


def find_prefill_fraction(rounds: Sequence[Round]) -> float:
    seconds = sum(sample.latency for each in rounds for sample in each)
    waiting = sum(sample.ttft for each in rounds for sample in each)
    return round(waiting / seconds, 4) if seconds else 0.0


def add_counters(records: Sequence[TimedRequest]) -> Usage:
    """Add up the counters' rise over these requests."""
    rise = add_usage(record.after.counters.minus(record.before.counters) for record in records)
    generated = sum(record.reply.tokens or 0 for record in records)
    return rise._replace(requests=len(records), generated_tokens=generated)


def find_ngram_ceiling(records: Sequence[TimedRequest]) -> float | None:
    """Return the gain if every token that a lookup could draft were drafted, at no cost.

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
    fields: Mapping[str, Any],
    probe: ProbeKind | None = None,
) -> Answer:
    """Reduce a reply to its digest and flaws. `fields` are those of its request."""
    calls, tools = list(reply.calls.values()), _list_tools(fields)
    flaws, leanings = find_flaws(reply.text + " ".join(" ".join(call) for call in calls))
    cut = reply.finish == "length"
    found: tuple[Flaw, ...] = ()
    if not all(is_valid_call(*call, tools) for call in (calls[:-1] if cut else calls)):
        found = ("tool",)
    elif tools and not cut and has_call_markup(reply.content, tools):
        found = ("leak",)
    elif tools and not calls and not cut:
        found = ("no_call",)
    elif _asks_for_json(fields) and not (cut or calls or _is_json(reply.content)):
        found = ("format",)
    # A baseline that never got as far as a whole call shows nothing about calls.
    unproven: tuple[Flaw, ...] = ("tool", "leak", "no_call") if tools and (found or cut) else found
    return Answer(
        prompt=name_prompt(prompt),
        digest=digest(reply.text, calls),
        tokens=reply.tokens or 0,
        concurrency=concurrency,
        probe=probe,
        flaws=flaws + found,
        leanings=leanings + unproven,
        sampled=fields.get("temperature") != 0,
    )


def _asks_for_json(fields: Mapping[str, Any]) -> bool:
    wanted = fields.get("response_format")
    return isinstance(wanted, dict) and wanted.get("type") in ("json_object", "json_schema")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _list_tools(fields: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the arguments that each offered tool requires."""

    def get(table: object, key: str) -> Any:
        return table.get(key) if isinstance(table, dict) else None

    tools = fields.get("tools") if fields.get("tool_choice") != "none" else None
    functions = [get(tool, "function") for tool in tools] if isinstance(tools, list) else []
    required = {str(get(e, "name")): get(get(e, "parameters"), "required") for e in functions if e}
    return {
        name: [*map(str, keys)] if isinstance(keys, list) else [] for name, keys in required.items()
    }
