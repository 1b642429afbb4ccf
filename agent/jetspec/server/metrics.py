"""The few of vLLM's metrics that jetspec reads."""

import math
import re
import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice

import httpx
from prometheus_client.parser import text_string_to_metric_families

from jetspec.core.usage import Usage
from jetspec.server.client import Foreign, ServerError, fetch, translate_errors

# Each is matched whole: releases add others that begin alike and have the same labels.
NAMES = (
    "num_requests_running",
    "num_requests_waiting",
    "cache_config_info",
    "engine_sleep_state",
    "kv_cache_usage_perc",
    "prompt_tokens_total",
    "generation_tokens_total",
    "request_success_total",
    "spec_decode_num_drafts_total",
    "spec_decode_num_draft_tokens_total",
    "spec_decode_num_accepted_tokens_total",
    "spec_decode_num_accepted_tokens_per_pos_total",
    "prefix_cache_hits_total",
    "iteration_tokens_total_count",
    "time_to_first_token_seconds_count",
    "time_to_first_token_seconds_sum",
    "inter_token_latency_seconds_sum",
    "request_queue_time_seconds_sum",
    "request_prefill_time_seconds_sum",
    "request_decode_time_seconds_count",
    "request_decode_time_seconds_sum",
    "request_generation_tokens_sum",
)
# The page is 50 kB of histograms, and the parser is slow: it gets only these lines.
WANTED = re.compile(
    rf"\n((?:vllm:(?:{'|'.join(NAMES)})|http_requests_total)[{{ ].{{,8192}})$", re.M
)
GENERATING_ROUTES = ("/completions", "/responses", "/messages")
MOST_BYTES = 2 << 20
MOST_LINES = 1000


@dataclass(frozen=True)
class Metrics:
    """One reading of /metrics, summed over engines. None: the server does not say."""

    in_flight: int | None = None
    prompt_tokens: int | None = None
    generated_tokens: int | None = None
    finished: int | None = None
    has_drafts: bool = False
    share: float | None = None
    kv_cache_tokens: int | None = None
    block_size: int = 0
    """Of the prefix cache, in tokens."""

    asleep: bool = False
    cache_usage: float = 0.0
    """It moves during a long prefill, whose tokens are counted only at its end."""

    counters: Usage = field(default_factory=Usage, compare=False)
    """Its `seconds` are this device's clock at the reading."""

    has_timings: bool = False

    @property
    def usage(self) -> Usage | None:
        """The counters, if they can time the clients' requests."""
        return self.counters if self.has_timings else None

    @property
    def tokens(self) -> int | None:
        if self.generated_tokens is None:
            return None
        return self.generated_tokens + (self.prompt_tokens or 0)

    @property
    def speculating(self) -> bool | None:
        if self.has_drafts:
            return True
        return None if self.tokens is None and self.in_flight is None else False


async def fetch_metrics(client: httpx.AsyncClient) -> Metrics:
    try:
        with translate_errors():
            page = await fetch(client, "/metrics", MOST_BYTES)
            return parse_metrics(page.decode("ascii", "ignore"))
    except ServerError as error:
        # A page that is missing or broken says nothing against the server itself.
        if error.status or isinstance(error, Foreign):
            return Metrics()
        raise


def parse_metrics(text: str) -> Metrics:
    totals: dict[str, int] = defaultdict(int)
    seconds: dict[str, float] = defaultdict(float)
    positions: dict[int, int] = defaultdict(int)
    cache: dict[str, str] = {}
    asleep, cache_usage = False, 0.0
    lines = (match[1] for match in islice(WANTED.finditer("\n" + text), MOST_LINES))
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            name = sample.name.removeprefix("vllm:").removesuffix("_total")
            if name == "cache_config_info":
                cache = sample.labels
            elif not 0 <= sample.value < 1e18:
                continue
            elif name == "engine_sleep_state":
                asleep |= sample.labels.get("sleep_state") == "awake" and not sample.value
            elif name == "http_requests":
                route, status = (sample.labels.get(key, "") for key in ("handler", "status"))
                if route.endswith(GENERATING_ROUTES) and status.startswith(("4", "5")):
                    totals["refused"] += int(sample.value)
            elif name == "kv_cache_usage_perc":
                cache_usage += sample.value
            elif name == "spec_decode_num_accepted_tokens_per_pos":
                positions[int(sample.labels["position"])] += int(sample.value)
            elif name.endswith("_seconds_sum"):
                seconds[name.removesuffix("_seconds_sum")] += sample.value
            else:
                totals[name] += int(sample.value)
    running = totals.get("num_requests_running")
    return Metrics(
        in_flight=None if running is None else running + totals.get("num_requests_waiting", 0),
        prompt_tokens=totals.get("prompt_tokens"),
        generated_tokens=totals.get("generation_tokens"),
        finished=totals.get("request_success"),
        has_drafts=any(name.startswith("spec_decode") for name in totals),
        share=_read_number(cache, "gpu_memory_utilization"),
        kv_cache_tokens=_read_cache_tokens(cache),
        block_size=int(_read_number(cache, "block_size") or 0),
        asleep=asleep,
        cache_usage=cache_usage,
        has_timings=_has_step_times(seconds) or "request_decode_time" in seconds,
        counters=_read_counters(totals, seconds, tuple(positions[n] for n in sorted(positions))),
    )


def _has_step_times(seconds: dict[str, float]) -> bool:
    return "inter_token_latency" in seconds and "time_to_first_token" in seconds


def _read_counters(
    totals: dict[str, int], seconds: dict[str, float], positions: tuple[int, ...]
) -> Usage:
    if _has_step_times(seconds):
        # These rise with each step, as the counts of drafts do.
        requests, tokens = totals["time_to_first_token_seconds_count"], totals["generation_tokens"]
        prefill = seconds["time_to_first_token"] - seconds["request_queue_time"]
        decode = seconds["inter_token_latency"]
    else:
        # These rise only as a request ends.
        requests = totals["request_decode_time_seconds_count"]
        tokens = totals["request_generation_tokens_sum"]
        prefill, decode = seconds["request_prefill_time"], seconds["request_decode_time"]
    return Usage(
        time.monotonic(),
        requests,
        totals["prompt_tokens"],
        totals["prefix_cache_hits"],
        tokens,
        prefill,
        decode,
        totals["iteration_tokens_total_count"],
        totals["spec_decode_num_drafts"],
        totals["spec_decode_num_draft_tokens"],
        totals["spec_decode_num_accepted_tokens"],
        positions,
        totals["refused"],
    )


def _read_number(labels: dict[str, str], name: str) -> float | None:
    try:
        value = float(labels[name])
    except (KeyError, ValueError):
        return None
    return value if math.isfinite(value) else None


def _read_cache_tokens(labels: dict[str, str]) -> int | None:
    if tokens := _read_number(labels, "kv_cache_size_tokens"):
        return int(tokens)
    blocks, size = _read_number(labels, "num_gpu_blocks"), _read_number(labels, "block_size")
    return int(blocks * size) if blocks and size else None
