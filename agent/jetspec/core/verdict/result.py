"""The one shape of a verdict. The status, run records and `jetspec bench` all publish it.

Gains are fractions, so 0.5 is +50%, and are rounded to four places.
"""

from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from jetspec.core.usage import Usage
from jetspec.core.verdict.measurement import Counts, RunSummary, TimedBy
from jetspec.reasons import Finding

QUIET_HINT = "Run `jetspec retry` when the device is otherwise quiet."

Grade = Literal["pass", "marginal", "fail"]


class Interval(NamedTuple):
    """A 95% confidence interval."""

    low: float
    high: float


@dataclass(frozen=True)
class SideSummary:
    """One command's figures as measured, with concurrency 1 first."""

    runs: tuple[RunSummary, ...] = ()
    kv_cache_tokens: int | None = None


@dataclass(frozen=True)
class IncumbentGain:
    """The candidate's gain over the speculating command that ran before it."""

    speculative_config: dict[str, Any] | None
    throughput_tok_s: float
    throughput_gain: float


@dataclass(frozen=True)
class Comparison:
    """The published figures of a verdict."""

    verdict: Grade
    _: KW_ONLY
    close: Annotated[
        bool, Field(description="The intervals allow another verdict, so the estimate decided.")
    ] = False
    throughput_gain: float | None = None
    throughput_gain_interval: Interval | None = None
    tpot_drop: float | None = None
    tpot_drop_interval: Interval | None = None
    load_throughput_gain: float | None = None
    load_throughput_gain_interval: Interval | None = None
    acceptance_rate: float | None = None
    acceptance_per_position: tuple[float, ...] = ()
    gain_per_kind: dict[str, float] = field(default_factory=dict)
    gain_per_concurrency: Annotated[
        dict[str, float], Field(description="The throughput gain at each level above 1.")
    ] = field(default_factory=dict)
    agreement: Annotated[
        float | None, Field(description="The share of answers equal to the baseline's.")
    ] = None
    baseline: SideSummary = SideSummary()
    candidate: SideSummary = SideSummary()
    throughput_gain_ceiling: Annotated[
        float | None,
        Field(description="The most that the tokens a step yielded could have gained."),
    ] = None
    machine_change: Annotated[
        float | None,
        Field(description="The machine's own change of speed, which the gains are net of."),
    ] = None
    incumbent: IncumbentGain | None = None
    source: Annotated[
        TimedBy, Field(description="Whose requests were timed: jetspec's, or the clients'.")
    ] = "benchmark"
    client_throughput_gain: Annotated[
        float | None,
        Field(
            description="The gain to expect at the lengths, cache hits and batch of the clients; "
            "null beyond the measured loads."
        ),
    ] = None


@dataclass(frozen=True)
class Verification(Comparison):
    """The published figures, with their reason and what a run needs to choose its next trial."""

    finding: Finding
    """Passed, Marginal, NoGain, LoadRegression, BadOutput, Inconclusive or Applied."""

    _: KW_ONLY
    warnings: tuple[Finding, ...] = ()
    acceptance: Usage | None = None
    """The candidate's counters, as in its `Measurement`."""

    single_stream_passed: bool = False
    """Concurrency 1 alone met both thresholds."""

    first_token_speedup: float = 1.0
    """How many times sooner the first token came. What is not put down to it, is to decoding."""

    counts: tuple[Counts, Counts] = (Counts(), Counts())
    """The baseline's and the candidate's."""


def format_change(change: float) -> str:
    return f"{round(change * 100):+d}%"
