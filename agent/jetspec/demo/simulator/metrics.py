"""vLLM's counters, and their Prometheus text."""

import json
import time
from collections import Counter
from dataclasses import dataclass, field

from jetspec.demo.simulator.launch import Startup

_BUCKETS = [digit * 10**power for power in range(8) for digit in (1, 2, 5)]


@dataclass
class Counters:
    started: float = field(default_factory=time.time)
    running: int = 0
    waiting: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    first_tokens: int = 0
    first_token_seconds: float = 0.0
    steps: int = 0
    step_seconds: float = 0.0
    iterations: float = 0.0
    drafts: int = 0
    draft_tokens: int = 0
    accepted: list[int] = field(default_factory=list)
    finished: dict[str, int] = field(default_factory=lambda: {"stop": 0, "length": 0, "abort": 0})
    prompt_lengths: Counter[int] = field(default_factory=Counter)
    """Of finished requests, as is `answer_tokens`."""

    answer_tokens: int = 0
    responses: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """By route, HTTP method and class of status."""


def render_metrics(
    counters: Counters, launch: Startup, release: tuple[int, ...], asleep: bool
) -> str:
    lines: list[str] = []
    own = {"engine": "0", "model_name": launch.flags.names[0]}

    def add(name: str, *samples: tuple[dict[str, str], float]) -> None:
        lines.append(f"# HELP {name} Simulated.")
        lines.append(f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}")
        for labels, value in samples:
            pairs = ",".join(
                f"{key}={json.dumps(text, ensure_ascii=False)}"
                for key, text in sorted(labels.items())
            )
            lines.append(f"{name}{{{pairs}}} {float(value)}".replace("{} ", " "))

    add("process_start_time_seconds", ({}, counters.started))
    add(
        "http_requests_total",
        *(
            ({"handler": route, "method": method, "status": status}, count)
            for (route, method, status), count in counters.responses.items()
        ),
    )
    if not launch.flags.log_stats:
        return "\n".join(lines) + "\n"
    if launch.speculation:
        add("vllm:spec_decode_num_drafts_total", (own, counters.drafts))
        add("vllm:spec_decode_num_draft_tokens_total", (own, counters.draft_tokens))
        add("vllm:spec_decode_num_accepted_tokens_total", (own, sum(counters.accepted)))
        add(
            "vllm:spec_decode_num_accepted_tokens_per_pos_total",
            *(({**own, "position": str(at)}, n) for at, n in enumerate(counters.accepted)),
        )
    add("vllm:engine_sleep_state", ({**own, "sleep_state": "awake"}, not asleep))
    add("vllm:num_requests_running", (own, counters.running))
    add("vllm:num_requests_waiting", (own, counters.waiting))
    add("vllm:prefix_cache_queries_total", (own, counters.prompt_tokens))
    add("vllm:prefix_cache_hits_total", (own, counters.cached_tokens))
    add("vllm:num_preemptions_total", (own, 0))
    add("vllm:prompt_tokens_total", (own, counters.prompt_tokens))
    add("vllm:prompt_tokens_cached_total", (own, counters.cached_tokens))
    lengths = counters.prompt_lengths
    bounds = [float(each) for each in _BUCKETS if each <= launch.flags.max_model_len]
    add(
        "vllm:request_prompt_tokens_bucket",
        *(
            ({**own, "le": str(bound)}, sum(n for size, n in lengths.items() if size <= bound))
            for bound in bounds
        ),
        ({**own, "le": "+Inf"}, lengths.total()),
    )
    add("vllm:request_prompt_tokens_count", (own, lengths.total()))
    add("vllm:request_prompt_tokens_sum", (own, sum(size * n for size, n in lengths.items())))
    add("vllm:request_generation_tokens_count", (own, lengths.total()))
    add("vllm:request_generation_tokens_sum", (own, counters.answer_tokens))
    add("vllm:generation_tokens_total", (own, counters.generated_tokens))
    add("vllm:time_to_first_token_seconds_count", (own, counters.first_tokens))
    add("vllm:time_to_first_token_seconds_sum", (own, counters.first_token_seconds))
    add("vllm:inter_token_latency_seconds_count", (own, counters.steps))
    add("vllm:inter_token_latency_seconds_sum", (own, counters.step_seconds))
    add("vllm:iteration_tokens_total_count", (own, round(counters.iterations)))
    add(
        "vllm:request_success_total",
        *(({**own, "finished_reason": why}, n) for why, n in counters.finished.items()),
    )
    cache = {
        "engine": 0,
        "block_size": launch.block_size,
        "enable_prefix_caching": launch.flags.prefix_caching,
        "gpu_memory_utilization": launch.flags.share if release >= (0, 34) else launch.share,
        "kv_cache_memory_bytes": launch.flags.kv_cache_bytes,
        "kv_cache_size_tokens": launch.kv_cache_tokens,
        "num_gpu_blocks": launch.kv_cache_tokens // launch.block_size,
    }
    add("vllm:cache_config_info", ({key: str(value) for key, value in cache.items()}, 1))
    return "\n".join(lines) + "\n"
