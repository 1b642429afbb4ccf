"""What a benchmark brings back, and what is concluded from two of them."""

from dataclasses import dataclass
from typing import Literal

from jetspec.core.usage import Usage
from jetspec.reasons import Finding
from jetspec.tuning import Tuning

Flaw = Literal[
    "empty", "stutter", "garbled", "tool", "leak", "format",
    "loop", "jumbled", "salad", "no_call", "short",
]  # fmt: skip
ProbeKind = Literal["easy", "plain", "long", "cached", "tool", "json", "image", "adapter"]
Source = Literal["benchmark", "traffic"]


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
class Sample:
    """The timing of one request, in seconds."""

    tokens: int
    ttft: float
    latency: float
    chunks: int = 0

    @property
    def tpot(self) -> float | None:
        return (self.latency - self.ttft) / (self.tokens - 1) if self.tokens > 1 else None


Round = tuple[Sample, ...]
"""Every prompt once, or one wave. Position n is the same prompt in every round of a level."""


@dataclass(frozen=True)
class Level:
    concurrency: int
    rounds: tuple[Round, ...]


@dataclass(frozen=True)
class Answer:
    """What is kept of an answer's text. Equal answers to a prompt are kept once a level."""

    prompt: str
    """The prompt's digest."""

    digest: str
    tokens: int
    concurrency: int = 1
    probe: ProbeKind | None = None
    flaws: tuple[Flaw, ...] = ()
    leanings: tuple[Flaw, ...] = ()
    """Flaws that it has or comes near: what a baseline's answer excuses in a candidate's."""

    sampled: bool = False
    """It was not asked for at temperature 0, so another try would give another text."""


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

    prompts: tuple[str, ...] = ()
    """The digest of each prompt, in the order of a round."""

    kinds: tuple[str, ...] = ()
    output_tokens: int = 0
    levels: tuple[Level, ...] = ()
    answers: tuple[Answer, ...] = ()
    requests: int = 0
    """All that were sent: warm-up, probes and discarded ones too."""

    warnings: tuple[Finding, ...] = ()
    source: Source = "benchmark"
    """With "traffic", the first run is of the clients' requests, and has no rounds."""

    slices: tuple[Usage, ...] = ()
    """What it is compared by if either side is from traffic."""

    max_model_len: int | None = None
    cache_hit: bool | None = None
    """Whether a repeated prompt was found in the prefix cache. None: it could not be seen."""

    admitted: int | None = None
    """The most requests that the server took at once, if it turned any away."""

    has_fields: bool = False
    """The prompts were sent with request fields of their own, such as tools."""

    def get_rounds(self, concurrency: int) -> tuple[Round, ...]:
        return next((each.rounds for each in self.levels if each.concurrency == concurrency), ())


@dataclass(frozen=True)
class Interval:
    """A 95% confidence interval."""

    low: float
    high: float


@dataclass(frozen=True)
class KindGain:
    kind: str
    throughput_gain: float


@dataclass(frozen=True)
class LoadGain:
    concurrency: int
    throughput_gain: float
    interval: Interval | None = None
    regressed: bool = False


@dataclass(frozen=True)
class IncumbentGain:
    """The candidate beside the speculating command that ran before it."""

    tuning: Tuning
    throughput_tok_s: float
    throughput_gain: float


@dataclass(frozen=True)
class Verification:
    verdict: Literal["pass", "marginal", "fail"]
    finding: Finding
    """Passed, Marginal, NoGain, LoadRegression, BadOutput, Inconclusive or Applied."""

    baseline: tuple[RunSummary, ...] = ()
    candidate: tuple[RunSummary, ...] = ()
    throughput_gain: float | None = None
    tpot_drop: float | None = None
    load_throughput_gain: float | None = None
    acceptance: Acceptance | None = None
    single_stream_passed: bool = False
    """Concurrency 1 alone met both thresholds."""

    warnings: tuple[Finding, ...] = ()
    throughput_gain_interval: Interval | None = None
    tpot_drop_interval: Interval | None = None
    load_throughput_gain_interval: Interval | None = None
    close: bool = False
    """The intervals allow another verdict, so the estimate decided."""

    loads: tuple[LoadGain, ...] = ()
    """Every level above concurrency 1."""

    gain_per_kind: tuple[KindGain, ...] = ()
    agreement: float | None = None
    """The share of prompts answered at concurrency 1 exactly as the baseline answered them."""

    throughput_gain_ceiling: float | None = None
    """The most that the tokens a step yielded could have gained."""

    machine_change: float | None = None
    """How much faster the machine itself was for the candidate. The gains are net of this, and
    `baseline` and `candidate` are as measured. None: it was steady."""

    incumbent: IncumbentGain | None = None
    source: Source = "benchmark"
