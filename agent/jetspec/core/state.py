"""What jetspec remembers. All of it but `Live` is saved before the effect that it explains.

Times are on the boot clock, which NTP cannot move, unless their name ends in `_unix`.
"""

from dataclasses import dataclass, field
from typing import Literal

from jetspec.core.facts import Failure, ModelReport, ServerFacts
from jetspec.core.measurement import Measurement, Verification
from jetspec.core.reasons import Finding
from jetspec.core.tuning import Tuning

NEVER = float("-inf")


@dataclass(frozen=True)
class Identity:
    """What a unit can change without its files changing, by pulling a new image."""

    model: str
    version: str | None = None
    max_model_len: int | None = None


@dataclass(frozen=True)
class Candidate:
    tuning: Tuning
    purpose: Literal["baseline", "speculate", "apply"]
    """Measure the "before"; prove a gain; or only show that it serves soundly."""

    predicted_gain: float | None = None


@dataclass(frozen=True)
class Attempt:
    """One line of the ledger: a candidate, and how it ended."""

    candidate: Candidate
    finding: Finding
    context: str = ""
    """The inputs for which this outcome holds."""

    timeouts: str = ""
    verification: Verification | None = None
    failure: Failure | None = None
    prefill_fraction: float = 0.0
    kv_cache_tokens_before: int | None = None
    kv_cache_tokens_after: int | None = None
    power_mode: str | None = None
    at_unix: float = 0.0
    recalled: bool = False
    """Taken from an earlier run, at no cost."""


@dataclass(frozen=True)
class Outcome:
    finding: Finding
    as_asked: bool
    attempt: Attempt | None = None
    """The attempt that explains it."""

    provisional: bool = False
    """A refusal whose cause may pass: the planner is asked again."""

    warnings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Run:
    """The work on one set of inputs."""

    id: int
    key: str
    started_unix: float
    identity: Identity | None = None
    attempts: tuple[Attempt, ...] = ()
    restarts: int = 0
    redone: bool = False
    outcome: Outcome | None = None
    ended_unix: float | None = None


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    agent: str
    """The agent process that began it; empty once the device has rebooted since."""

    started_at: float
    invocation: str | None = None
    problem: Finding | None = None
    """Why its benchmark ended with no figures."""

    problem_at: float = 0.0


@dataclass(frozen=True)
class Move:
    """The intent to restart, by which a resumed agent neither repeats nor forgets it."""

    tuning: Tuning
    from_invocation: str
    at: float
    issues: int = 1
    invocation: str | None = None
    """The process that it brought, once seen."""


@dataclass(frozen=True)
class Kept:
    """The last good command, where that is not simply the operator's."""

    tuning: Tuning
    fallback: Tuning | None = None
    goal: str = ""
    """The request that it was proven for."""

    proof: Attempt | None = None
    written: bool = False
    """Its drop-in has been seen on disk, so its absence is someone's doing."""


@dataclass(frozen=True)
class Baseline:
    fingerprint: str
    measurement: Measurement
    run: int
    at_unix: float
    available_gib: float | None = None
    kv_cache_tokens: int | None = None


@dataclass(frozen=True)
class Running:
    invocation: str
    tuning: Tuning | None
    """None: one of ours that we no longer have a record of."""


@dataclass(frozen=True)
class Health:
    """What probes have shown of one process."""

    invocation: str = ""
    ready_at: float | None = None
    answered_at: float | None = None
    answering: bool = False
    facts: ServerFacts | None = None
    probed_at: float = NEVER
    generated_at: float = NEVER
    misses: int = 0
    """Failed probes in a row; those at a port not yet open do not count toward a hang."""

    stuck: bool = False


@dataclass(frozen=True)
class Live:
    """What is cheap to learn again, and so never costs a write to disk."""

    health: Health = field(default_factory=Health)
    deaths: tuple[float, ...] = ()
    mourned: str = ""
    last_failure: Failure | None = None
    drain_since: float | None = None
    reports: dict[str, ModelReport] = field(default_factory=dict)
    fetched: dict[str, Finding | None] = field(default_factory=dict)
    checked_at: float = NEVER


@dataclass(frozen=True)
class State:
    unit: str = ""
    boot: str = ""
    inputs: str = ""
    generation: int = 0
    runs: int = 0
    identity: Identity | None = None
    default_share: float | None = None
    running: Running | None = None
    kept: Kept | None = None
    baseline: Baseline | None = None
    remembered: tuple[Attempt, ...] = ()
    run: Run | None = None
    trial: Trial | None = None
    move: Move | None = None
    displaced: bool = False
    """We have disturbed the unit, and owe it a serving process on the wanted command."""

    stranded: Finding | None = None
    """Why even the last good command does not serve."""

    blamed: Attempt | None = None
    """A kept command that failed, to be remembered once we see which vLLM it failed on."""

    steady: bool = True
    """This boot has not been taken down by the kept command."""

    boots_lost: int = 0
    abort_seen: str = ""
    release_seen: str = ""
    down_since: float | None = None
    start_seconds: float | None = None
    restarts_total: int = 0
    outage_seconds_total: float = 0.0
    live: Live = field(default_factory=Live)
