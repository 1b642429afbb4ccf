"""What one turn of the loop answers."""

from dataclasses import dataclass
from typing import Literal

from jetspec.core.state.effects import Effect, SendProbe, Work
from jetspec.core.state.model import State
from jetspec.reasons import Finding, Reason

Phase = Literal["settled", "waiting", "measuring", "restarting", "reverting", "paused", "stopped"]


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
    """The hook has allowed the next trial, which waits for live requests to end."""


def preparing(message: str = "Preparing the next step.") -> Summary:
    return Summary("measuring", 0, Finding(Reason.PREPARING, message))


def waiting(finding: Finding) -> Summary:
    return Summary("waiting", 1, finding)
