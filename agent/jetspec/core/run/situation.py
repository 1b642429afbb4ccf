"""What the procedure is given and what it answers, with the rules applied to that situation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from jetspec.config.model import Config
from jetspec.core.drafts.catalogue import Catalogue
from jetspec.core.drafts.options import Option, list_options, models_to_check
from jetspec.core.facts import Deployment, Device, ModelReport, ServerFacts
from jetspec.core.ledger.entries import Candidate, Verdict
from jetspec.core.ledger.evidence import Evidence
from jetspec.core.rules import guards
from jetspec.core.run.shares import Shares
from jetspec.core.state.effects import CheckModels, Fetch
from jetspec.core.state.model import Identity, Kept, Outcome, Run, State
from jetspec.core.state.observation import Observation
from jetspec.core.state.recording import find_choice, gather_evidence
from jetspec.core.unit.activity import find_running
from jetspec.core.unit.gate import check_budget
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning


@dataclass(frozen=True)
class Step:
    """The measurements that a candidate needs, in order; the last is the candidate's own."""

    candidates: tuple[Candidate, ...]
    fetch: Fetch | None = None
    """A download to make first, while the old server still serves."""

    is_repeat: bool = False
    """It measures a side of a doubtful verdict again."""


@dataclass(frozen=True)
class Plan:
    step: Step | CheckModels | Outcome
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
    choice: Kept | None
    """The speculation that was last chosen for this model, whether or not it is still kept."""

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

    def check_budget(self, candidates: Sequence[Candidate]) -> Finding | None:
        """Say why the run cannot afford these trials, with one restart reserved for going back."""
        if candidates[-1] == Candidate(self.kept_tuning, "apply"):
            return None  # The unit is on its way to the kept command in any case.
        needed = self.count_restarts(candidates) + self._may_end_in_removal(candidates)
        return check_budget(self.run, self.config.service, needed)

    def _may_end_in_removal(self, candidates: Sequence[Candidate]) -> bool:
        """The last measurement is of the kept command, whose verdict may then take it away."""
        kept = self.kept_tuning
        last = takewhile(lambda candidate: candidate.tuning == kept, reversed(candidates))
        is_ours = kept.speculative not in (None, self.own.speculative)
        return is_ours and any(candidate.purpose == "baseline" for candidate in last)


def describe_situation(state: State, obs: Observation) -> Situation:
    assert state.run is not None
    evidence = gather_evidence(state, obs)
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
        evidence,
        state.run,
        find_running(state, obs.unit),
        state.kept,
        find_choice(state, evidence.present),
        obs.clashing_field,
        obs.unit_warnings,
    )


def find_options(situation: Situation) -> list[Option] | CheckModels:
    identity, deployment = situation.identity, situation.deployment
    target = identity.model if identity else deployment.model or ""
    in_use = (situation.incumbent, situation.own)
    served = situation.reports.get(target) or ModelReport(target, "unknown")
    models = models_to_check(situation.config, served, situation.catalogue, in_use)
    if any(model not in situation.reports for model in models):
        return CheckModels(models)
    return list_options(
        situation.config,
        situation.device,
        target,
        identity.max_model_len if identity else deployment.max_model_len,
        identity.version if identity else None,
        situation.catalogue,
        situation.reports,
        in_use,
        deployment,
    )


def check_service(situation: Situation) -> list[guards.Check]:
    version = situation.identity.version if situation.identity else None
    checks = guards.check_service(
        situation.config,
        situation.device,
        situation.deployment,
        situation.server,
        situation.clashing_field,
        version,
    )
    return checks + [
        guards.Check("restarts", "warn", w, w.message) for w in situation.unit_warnings
    ]


def check_baseline(situation: Situation) -> list[guards.Check]:
    """The rules that look at the service as it runs without speculation."""
    config, device, running = situation.config, situation.device, situation.running
    baseline = situation.evidence.find_baseline(Tuning())
    checks = []
    if running and running.speculative is None:
        checks.append(guards.check_headroom(config, device.memory_available_gib))
    elif baseline:
        available, shares = baseline.available_gib, situation.shares
        then, now = baseline.tuning.share or shares.default, shares.plain.share
        if available is not None and then and now:
            # It was seen at the baseline's share, and the file may ask for another by now.
            available += (then - now) * (device.memory_total_gib or 0)
        checks.append(guards.check_headroom(config, available))
    if baseline and baseline.measurement:
        checks.append(guards.check_bottleneck(config, baseline.measurement))
        checks.append(guards.check_duration(config, baseline.measurement))
    return checks


def find_refusal(checks: list[guards.Check]) -> Finding | None:
    return next((check.finding for check in checks if check.result == "refuse"), None)


def rule_out_ngram(situation: Situation) -> Finding | None:
    baseline, needed = (
        situation.evidence.find_baseline(Tuning()),
        situation.config.verify.needed_gain,
    )
    ceiling = baseline.measurement.ngram_ceiling if baseline and baseline.measurement else None
    if ceiling is None or ceiling >= needed:
        return None
    return Finding(
        Reason.NO_DRAFT,
        f"No draft is usable for this model, and ngram could gain at most {ceiling:.0%} on "
        f"these answers, short of {needed:.0%}.",
        "Name a draft in speculation.model, or your real prompts in workload.prompts; "
        "`jetspec plan` shows why each draft was skipped.",
    )
