"""What the planner is given, and what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from jetspec.config.model import Config
from jetspec.core.drafts.catalogue import Catalogue
from jetspec.core.facts import Deployment, Device, ModelReport, ServerFacts
from jetspec.core.ledger.entries import Candidate, Verdict
from jetspec.core.ledger.evidence import Evidence
from jetspec.core.run.shares import Shares
from jetspec.core.state.effects import CheckModels, Fetch
from jetspec.core.state.model import Identity, Kept, Outcome, Run, State
from jetspec.core.state.observation import Observation
from jetspec.core.state.recording import gather_evidence
from jetspec.core.unit.activity import find_running
from jetspec.reasons import Finding
from jetspec.tuning import Tuning


@dataclass(frozen=True)
class Trials:
    """The measurements that a candidate needs, in order; the last is the candidate's own."""

    candidates: tuple[Candidate, ...]
    fetch: Fetch | None = None
    """A download to make first, while the old server still serves."""


Step = Trials | CheckModels | Outcome


@dataclass(frozen=True)
class Plan:
    step: Step
    keep: Kept | None
    """The command to keep from now on, whatever becomes of the step."""

    verdicts: tuple[Verdict, ...] = ()


@dataclass(frozen=True)
class Situation:
    config: Config
    device: Device
    deployment: Deployment
    unmanageable: Finding | None
    catalogue: Catalogue
    reports: Mapping[str, ModelReport]
    fetched: Mapping[str, Finding | None]
    identity: Identity | None
    server: ServerFacts | None
    shares: Shares
    evidence: Evidence
    run: Run
    running: Tuning | None
    kept: Kept | None
    clashing_field: str | None = None
    unit_warnings: tuple[Finding, ...] = ()

    @property
    def own(self) -> Tuning:
        return self.deployment.own

    @property
    def kept_tuning(self) -> Tuning:
        return self.kept.tuning if self.kept else self.own

    @property
    def incumbent(self) -> Tuning:
        return self.run.incumbent or self.kept_tuning

    def count_restarts(self, candidates: Sequence[Candidate], and_back: bool = True) -> int:
        tunings = [self.running, *(each.tuning for each in candidates)]
        tunings += [self.kept_tuning] if and_back else []
        return sum(before != after for before, after in pairwise(tunings))

    def can_afford(self, candidates: Sequence[Candidate]) -> bool:
        """The restart for going back is always held back."""
        used = self.run.inherited_restarts + self.run.restarts
        needed = self.count_restarts(candidates) + self._may_end_in_removal(candidates)
        return not needed or used + needed <= self.config.service.max_restarts

    def _may_end_in_removal(self, candidates: Sequence[Candidate]) -> bool:
        """The last measurement is of the kept command, whose verdict may then take it away."""
        kept = self.kept_tuning
        last = takewhile(lambda candidate: candidate.tuning == kept, reversed(candidates))
        is_ours = kept.speculative not in (None, self.own.speculative)
        return is_ours and any(candidate.purpose == "baseline" for candidate in last)


def describe_situation(state: State, obs: Observation) -> Situation:
    assert state.run is not None
    return Situation(
        obs.config,
        obs.device,
        obs.deployment,
        obs.unmanageable,
        obs.catalogue,
        state.live.reports,
        state.live.fetched,
        state.identity,
        state.live.health.facts,
        Shares(obs.config.memory, obs.deployment, state.default_share),
        gather_evidence(state, obs),
        state.run,
        find_running(state, obs.unit),
        state.kept,
        obs.clashing_field,
        obs.unit_warnings,
    )
