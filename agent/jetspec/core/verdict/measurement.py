"""What a benchmark of one command brings back."""

from dataclasses import dataclass, field
from typing import Literal

from jetspec.core.usage import Usage
from jetspec.reasons import Finding

Flaw = Literal[
    "empty", "stutter", "garbled", "tool", "leak", "format",
    "loop", "jumbled", "salad", "no_call", "short",
]  # fmt: skip
ProbeKind = Literal["easy", "plain", "long", "cached", "tool", "calls", "json", "image", "adapter"]
TimedBy = Literal["benchmark", "traffic"]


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
class Counts:
    """The rise of vLLM's counters over each kind of request. One that is unknown is empty."""

    single: Usage = field(default_factory=Usage)
    """Those that were timed at concurrency 1."""

    long: Usage = field(default_factory=Usage)
    """The long prompt, on an idle server and with none of it cached."""

    repeated: Usage = field(default_factory=Usage)
    """The long prompt again."""

    clients: Usage = field(default_factory=Usage)
    """What clients had sent before the measurement."""

    beside: Usage = field(default_factory=Usage)
    """How many of their requests were served and refused during it."""


@dataclass(frozen=True)
class Measurement:
    """One side of a comparison. It is stored, so it holds no text of a prompt or an answer."""

    runs: tuple[RunSummary, ...]
    """Concurrency 1 first."""

    seconds: float = 0.0
    acceptance: Usage | None = None
    """The rise of the counters over the timed requests; None if the server does not draft."""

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
    source: TimedBy = "benchmark"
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

    counts: Counts = Counts()
    long_words: int = 0
    """The length of the long prompt, which the other side is sent too."""

    def get_rounds(self, concurrency: int) -> tuple[Round, ...]:
        return next((each.rounds for each in self.levels if each.concurrency == concurrency), ())
