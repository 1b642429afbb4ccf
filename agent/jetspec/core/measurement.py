"""What a benchmark brings back, and what is concluded from two of them."""

from dataclasses import dataclass
from typing import Literal

from jetspec.core.reasons import Finding


@dataclass(frozen=True)
class RunSummary:
    """One concurrency level, under NVIDIA's field names."""

    concurrency: int
    throughput_tok_s: float
    tpot_ms_p50: float
    ttft_ms_p50: float
    ttft_ms_p99: float
    itl_ms_p50: float
    itl_ms_p99: float
    e2e_latency_ms_p50: float


@dataclass(frozen=True)
class Acceptance:
    """The rise of the server's counters over the requests measured at concurrency 1."""

    drafts: int
    draft_tokens: int
    accepted_tokens: int
    accepted_per_position: tuple[int, ...]
    generated_tokens: int
    requests: int

    @property
    def rate(self) -> float:
        return self.accepted_tokens / self.draft_tokens if self.draft_tokens else 0.0


@dataclass(frozen=True)
class Measurement:
    """One side of a comparison. It is stored, so it holds no text of a prompt or an answer."""

    runs: tuple[RunSummary, ...]
    """Concurrency 1 first."""

    seconds: float = 0.0
    acceptance: Acceptance | None = None
    prefill_fraction: float = 0.0
    """Time to first token as a share of all request time, at concurrency 1."""

    ngram_ceiling: float | None = None
    """The most throughput gain that ngram could give on these prompts and answers."""


@dataclass(frozen=True)
class Verification:
    verdict: Literal["pass", "marginal", "fail"]
    finding: Finding
    """Passed, Marginal, NoGain, LoadRegression, BadOutput or Applied, with the figures."""

    baseline: tuple[RunSummary, ...] = ()
    candidate: tuple[RunSummary, ...] = ()
    throughput_gain: float | None = None
    tpot_drop: float | None = None
    load_throughput_gain: float | None = None
    acceptance: Acceptance | None = None
    single_stream_passed: bool = False
    """Concurrency 1 alone met both thresholds."""

    warnings: tuple[Finding, ...] = ()
