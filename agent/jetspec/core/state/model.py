"""What jetspec remembers. All of it but `Live` is saved before the effect that it explains.

Times are on the boot clock, which NTP cannot move, unless their name ends in `_unix`.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from jetspec.core.facts import Failure, ModelReport, ServerFacts
from jetspec.core.ledger.conditions import Change, Conditions
from jetspec.core.ledger.entries import Candidate, Ledger, Verdict
from jetspec.core.usage import Usage
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning

NEVER = float("-inf")


@dataclass(frozen=True)
class Identity:
    """What a unit can change without its files changing, by pulling a new image."""

    model: str
    version: str | None = None
    max_model_len: int | None = None


@dataclass(frozen=True)
class Kept:
    """The command to run whenever there is no trial. With none, the unit's own runs."""

    tuning: Tuning
    fallbacks: tuple[Tuning, ...] = ()
    """What to keep instead if it fails, in order."""

    conditions: Conditions = field(default_factory=dict)
    """Those that it was chosen under."""

    proof: Verdict | None = None
    is_own: bool = False
    """It is the unit's own command, so it needs no drop-in, and lapses if the unit changes."""

    written: bool = False
    """Its drop-in has been seen on disk, so its absence is someone's doing."""


@dataclass(frozen=True)
class Outcome:
    finding: Finding
    as_asked: bool
    verdict: Verdict | None = None
    """The verdict that explains it."""

    provisional: bool = False
    """A refusal whose cause may pass: the planner is asked again."""

    warnings: tuple[Finding, ...] = ()
    edition: str = ""
    """Of the catalogue, when a provisional refusal last stood."""


@dataclass(frozen=True)
class Run:
    """The work on one set of conditions."""

    id: int
    conditions: Conditions
    started_unix: float
    started_at: float = 0.0
    changes: tuple[Change, ...] = ()
    """Why it began. Empty for a unit's first run."""

    incumbent: Tuning | None = None
    """What ran when it began; None for the kept command."""

    incumbent_has_share: bool = False
    """The incumbent was kept for the share that is asked for now, though maybe adjusted to fit."""

    verdicts: tuple[Verdict, ...] = ()
    """Those that the planner has drawn on, as they are published."""

    restarts: int = 0
    inherited_restarts: int = 0
    """Of the runs that it cut short. They count toward its limit."""

    redone: bool = False
    outcome: Outcome | None = None
    ended_unix: float | None = None

    @property
    def is_over(self) -> bool:
        return self.outcome is not None and not self.outcome.provisional


@dataclass(frozen=True)
class Intent:
    """The intent to restart, by which a resumed agent neither repeats nor forgets it."""

    tuning: Tuning
    from_invocation: str
    at: float
    issues: int = 1
    invocation: str | None = None
    """The process that it brought, once seen."""


@dataclass(frozen=True)
class Trial:
    """A candidate that is being started or measured."""

    candidate: Candidate
    agent: str
    """The agent process that began it; empty once the device has rebooted since."""

    started_at: float
    invocation: str | None = None
    ready_at: float | None = None
    """When its command first served. With `started_at` it sets the deadline, which never moves."""

    outside_restarts: int = 0
    problem: Finding | None = None
    """Why its benchmark ended with no figures."""

    problem_at: float = 0.0


ActivityKind = Literal["resting", "trial", "away", "returning", "down"]


@dataclass(frozen=True)
class Activity:
    """What jetspec is doing to the unit. `unit/activity.py` has the transitions."""

    kind: ActivityKind = "resting"
    intent: Intent | None = None
    trial: Trial | None = None
    finding: Finding | None = None
    """Why the unit is down."""


@dataclass(frozen=True)
class Blame:
    """Kept commands have failed, and their fallback has yet to show that it does better."""

    reason: Reason
    entries: tuple[int, ...]
    shared: bool = False
    """A fallback has failed in the same way."""


@dataclass(frozen=True)
class Running:
    invocation: str
    tuning: Tuning | None
    """None: one of ours that we no longer have a record of."""


Condition = Literal[
    "stopped", "starting", "serving", "busy", "refusing", "asleep", "foreign", "hung", "dead"
]


@dataclass(frozen=True)
class Health:
    """What probes have shown of one process."""

    invocation: str = ""
    ready_at: float | None = None
    answered_at: float | None = None
    condition: Condition = "starting"
    facts: ServerFacts | None = None
    probed_at: float = NEVER
    generated_at: float = NEVER
    misses: int = 0
    """Failed probes in a row."""

    moved_at: float = NEVER
    """When its count of tokens was last seen to have changed."""

    detail: str = ""

    @property
    def answering(self) -> bool:
        return self.condition in ("serving", "busy", "refusing")


@dataclass(frozen=True)
class Traffic:
    """The clients' latest requests to one command, as the probes have seen them."""

    setting: str = ""
    """Names the command and what else its speed depends on."""

    counters: Usage | None = None
    """At the last look; None if requests of a benchmark may have come since."""

    before_trial: tuple[float, Usage] | None = None
    """When a trial began, and the counters at the last look before it."""

    partial: Usage = field(default_factory=Usage)
    """Not yet enough for a slice."""

    slices: tuple[Usage, ...] = ()
    requested_at: float = NEVER
    """When a new request was last seen."""


@dataclass(frozen=True)
class Tally:
    """All that the kept command has served to clients."""

    token: str
    since_unix: float
    usage: Usage = field(default_factory=Usage)


@dataclass(frozen=True)
class Live:
    """What is cheap to learn again, and so never costs a write to disk."""

    health: Health = field(default_factory=Health)
    deaths: tuple[float, ...] = ()
    last_dead_invocation: str = ""
    last_failure: Failure | None = None
    drain_since: float | None = None
    delayed_since: float | None = None
    """When going back began to wait for a hook."""

    clients: Usage = field(default_factory=Usage)
    """Their requests to any command, with the older ones counting for less."""

    reports: dict[str, ModelReport] = field(default_factory=dict)
    fetched: dict[str, Finding | None] = field(default_factory=dict)
    failed_fetches: int = 0
    checked_at: float = NEVER
    traffic: Traffic = field(default_factory=Traffic)
    untallied: Usage = field(default_factory=Usage)
    """It is added to the tally once an hour."""

    tallied_at: float | None = None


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
    earlier_choices: tuple[Kept, ...] = ()
    """For each recent model, the speculation that was last chosen and is no longer kept."""

    ledger: Ledger = ()
    run: Run | None = None
    activity: Activity = field(default_factory=Activity)
    survived_boot: bool = True
    """This boot has not been taken down by the kept command."""

    boots_lost: int = 0
    abort_seen: str = ""
    release_seen: str = ""
    down_since: float | None = None
    start_seconds: float | None = None
    restarts_total: int = 0
    outage_seconds_total: float = 0.0
    tally: Tally | None = None
    blame: Blame | None = None
    reopen_for: str = ""
    """Why a run is owed though no condition has changed."""

    live: Live = field(default_factory=Live)

    @property
    def trial(self) -> Trial | None:
        return self.activity.trial

    @property
    def choices(self) -> tuple[Kept, ...]:
        """The speculation that was chosen for each recent model, the latest first."""
        is_choice = self.kept and self.kept.conditions and self.kept.tuning.speculative
        return (*([self.kept] if self.kept and is_choice else []), *self.earlier_choices)

    @property
    def is_resting(self) -> bool:
        return self.activity.kind == "resting"

    @property
    def is_down(self) -> bool:
        return self.activity.kind == "down"


def update_live(state: State, **changes: Any) -> State:
    return replace(state, live=replace(state.live, **changes))


def update_run(state: State, **changes: Any) -> State:
    return replace(state, run=replace(state.run, **changes)) if state.run else state
