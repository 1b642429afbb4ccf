"""What one turn of the loop answers: a decision, and what it can ask of the shell.

An effect is done once, at once, and is harmless to repeat. Work is slow: the shell keeps it
going for as long as each decision names it, and ends it when one does not.
"""

from dataclasses import dataclass, field
from typing import Literal

from jetspec.core.facts import ModelReport
from jetspec.core.state.model import Kept, State
from jetspec.core.usage import Usage
from jetspec.core.verdict.measurement import Measurement
from jetspec.reasons import BETWEEN_STEPS, Finding, Reason
from jetspec.tuning import Tuning

Why = Literal["trial", "revert"]
Phase = Literal["settled", "waiting", "measuring", "restarting", "reverting", "paused", "stopped"]


@dataclass(frozen=True)
class SetKept:
    kept: Kept | None


@dataclass(frozen=True)
class SetOverride:
    """The drop-in under /run: a trial, or the kept command when /etc cannot take it."""

    tuning: Tuning | None
    kind: Literal["trial", "kept"] = "trial"


@dataclass(frozen=True)
class Restamp:
    """Mark the running process as proven, so that `recover` leaves it alone, or as unproven."""

    kind: Literal["trial", "kept"]


@dataclass(frozen=True)
class Reload:
    pass


@dataclass(frozen=True)
class Restart:
    share: float | None
    """How much of the memory the next start needs free."""

    revive: bool


@dataclass(frozen=True)
class RemovePreparation:
    """Remove the drop-in that prepares memory for our restarts."""


@dataclass(frozen=True)
class Announce:
    """Start the before_restart hook. Only a trial's can refuse."""

    why: Why
    command: str
    """What vLLM is to run next, in words."""

    patience: float


@dataclass(frozen=True)
class Conclude:
    """Start the after_restart hook."""

    result: Literal["serving", "down", "cancelled"]


Effect = (
    SetKept | SetOverride | Restamp | Reload | Restart | RemovePreparation | Announce | Conclude
)


@dataclass(frozen=True)
class SendProbe:
    invocation: str
    generate: bool
    timeout: float
    unless_past: float | None = None
    """Tokens decoded at the last look. If clients have had more since, the server generates."""


@dataclass(frozen=True)
class CheckModels:
    models: tuple[str, ...]


@dataclass(frozen=True)
class Fetch:
    report: ModelReport


@dataclass(frozen=True)
class Measure:
    invocation: str
    trial_started_at: float
    """Only so that each trial's measurement is a new piece of work."""

    baseline: Measurement | None
    soundness_only: bool
    stall_seconds: float
    seen: tuple[Usage, ...] = field(default=(), compare=False)
    """Slices of this command's traffic from before the trial."""

    clients: Usage = field(default=Usage(), compare=False)
    counted: Usage | None = field(default=None, compare=False)
    """What clients have sent, and this server's counters when that was last added up."""


Work = CheckModels | Fetch | Measure


@dataclass(frozen=True)
class Summary:
    """The status's headline. It is decided anew each turn, and never stored."""

    phase: Phase
    health: Literal[0, 1, 2]
    finding: Finding


@dataclass(frozen=True)
class Decision:
    state: State
    summary: Summary
    effect: Effect | None = None
    look: SendProbe | None = None
    work: Work | None = None
    hold: bool = False
    """The next trial is moments away, so the unit does not go back in between."""

    draining: bool = False
    """The server is busy, but the hook that allowed a trial may yet stop its clients."""


def preparing(message: str = BETWEEN_STEPS) -> Summary:
    return Summary("measuring", 0, Finding(Reason.PREPARING, message))


def waiting(finding: Finding) -> Summary:
    return Summary("waiting", 1, finding)
