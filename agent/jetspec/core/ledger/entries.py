"""The ledger: every measurement and every failure of a command, with its conditions.

Entries are facts, and are never changed by what follows. Verdicts are derived from them.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from jetspec.config.model import Verify
from jetspec.core.facts import Failure
from jetspec.core.ledger.conditions import Conditions
from jetspec.core.verdict.measurement import Measurement
from jetspec.core.verdict.result import Verification
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning

MOST_ENTRIES = 48

INTERRUPTIONS = frozenset(
    {
        Reason.ABORTED,
        Reason.INTERRUPTED,
        Reason.TRIAL_TIMEOUT,
        Reason.BENCHMARK_FAILED,
        Reason.ASLEEP,
    }
)
"""Ways for a trial to end that say nothing against its command."""


@dataclass(frozen=True)
class Candidate:
    tuning: Tuning
    purpose: Literal["baseline", "speculate", "apply"]
    """Measure a command to compare with; prove a gain; or only show that it serves soundly."""

    predicted_gain: float | None = None


@dataclass(frozen=True)
class Verdict:
    """What the ledger says of one command."""

    candidate: Candidate
    finding: Finding
    conditions: Conditions = field(default_factory=dict)
    verification: Verification | None = None
    failure: Failure | None = None
    prefill_fraction: float = 0.0
    power_mode: str | None = None
    at_unix: float = 0.0
    recalled: bool = False
    """It comes from an earlier run, at no cost."""

    entries: tuple[int, ...] = ()
    """The numbers of this command's entries that it is derived from."""

    compared_with: tuple[int, ...] = ()
    """The same for the command that it was compared with."""

    @property
    def tuning(self) -> Tuning:
        return self.candidate.tuning

    @property
    def gain(self) -> float:
        return (self.verification and self.verification.throughput_gain) or 0.0

    def is_acceptable(self, verify: Verify) -> bool:
        if self.finding.reason is Reason.MARGINAL:
            return verify.on_marginal == "keep"
        return self.finding.reason in (Reason.PASSED, Reason.APPLIED)

    def rejects(self, verify: Verify) -> bool:
        """It is against the command, and not only a trial that was cut short."""
        return not self.is_acceptable(verify) and self.finding.reason not in INTERRUPTIONS


@dataclass(frozen=True)
class Entry:
    number: int
    run: int
    candidate: Candidate
    conditions: Conditions
    at_unix: float
    power_mode: str | None = None
    measurement: Measurement | None = None
    kv_cache_tokens: int | None = None
    available_gib: float | None = None
    problem: Finding | None = None
    """Why there is no measurement."""

    failure: Failure | None = None
    verification: Verification | None = None
    """The figures behind `problem`, if that is a rejection whose baseline the ledger lacks."""

    while_kept: bool = False
    """It failed outside any trial, as the kept command."""

    @property
    def tuning(self) -> Tuning:
        return self.candidate.tuning

    @property
    def is_failure(self) -> bool:
        """The command itself is at fault."""
        return self.problem is not None and self.problem.reason not in INTERRUPTIONS


Ledger = tuple[Entry, ...]


def add_entry(ledger: Ledger, entry: Entry, needed: Collection[int]) -> Ledger:
    """The oldest entry gives way, unless it is of this run or has one of the `needed` numbers."""
    spare = [each.number for each in ledger if each.run != entry.run and each.number not in needed]
    dropped = spare[: max(0, len(ledger) + 1 - MOST_ENTRIES)]
    return (*(each for each in ledger if each.number not in dropped), entry)
