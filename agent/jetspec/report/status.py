"""From a decision to status.json."""

from collections.abc import Sequence
from typing import NamedTuple

from jetspec.core.run.regression import find_costs
from jetspec.core.state.effects import Decision, Summary
from jetspec.core.state.model import Run, State
from jetspec.core.state.observation import Observation
from jetspec.core.unit.activity import find_running
from jetspec.core.unit.health import find_condition
from jetspec.core.unit.metering import add_up_tally
from jetspec.core.verdict.payoff import estimate_gain
from jetspec.core.verdict.result import SideSummary
from jetspec.core.warnings import find_explanation, find_proof, list_warnings
from jetspec.reasons import FINAL_PHASES, Finding, Reason
from jetspec.report.document import (
    Condition,
    Conditions,
    ConfigStatus,
    DeviceStatus,
    LiveStatus,
    ProgressStatus,
    RunStatus,
    ServiceStatus,
    Status,
)
from jetspec.report.records import (
    MOST_NAME,
    bound_config,
    build_changes,
    build_note,
    build_trying,
    build_verification,
    format_time,
    shorten,
)

MOST_WARNINGS = 8


class JobProgress(NamedTuple):
    """What slow work is doing, and how far it has come."""

    name: str
    done: int | None = None
    total: int | None = None
    seconds_left: float | None = None


def build_status(
    decision: Decision,
    obs: Observation,
    sha256: str | None,
    step: JobProgress | None,
    notices: Sequence[Finding],
    before: Conditions | None,
    path: str | None = None,
) -> Status:
    state, summary, device, error = decision.state, decision.summary, obs.device, obs.config_error
    verdict = find_explanation(state, obs)
    stale = verdict is not None and verdict.power_mode != device.power_mode
    warnings = [w for w in (*notices, *list_warnings(state, obs)) if w != summary.finding]
    verification = build_verification(verdict, stale) if verdict else None
    available = device.memory_available_gib
    return Status(
        updated_at=format_time(obs.now_unix),
        updated_at_unix=int(obs.now_unix),
        observed_at_unix=obs.now_unix,
        generation=state.generation,
        phase=summary.phase,
        health=summary.health,
        serving=1 if _is_answering(state, obs) else 0,
        **dict(build_note(summary.finding)),
        config=ConfigStatus(
            sha256=sha256,
            valid=error is None,
            error=shorten(error.message) if error else None,
            path=path,
        ),
        conditions=_build_conditions(state, obs, summary, before),
        device=DeviceStatus(
            board=device.board,
            l4t=device.l4t and shorten(device.l4t, MOST_NAME),
            power_mode=device.power_mode and shorten(device.power_mode, MOST_NAME),
            memory_available_gib=None if available is None else round(available, 2),
        ),
        service=_build_service(state, obs),
        run=_build_run(state.run, obs.config.service.max_restarts) if state.run else None,
        progress=_build_progress(state, summary, step, obs.now),
        verification=verification,
        baseline=None if verification else _build_baseline(state),
        live=_build_live(state),
        warnings=[build_note(warning) for warning in warnings[:MOST_WARNINGS]],
        restarts_total=state.restarts_total,
        outage_seconds_total=round(state.outage_seconds_total, 1),
    )


def _is_answering(state: State, obs: Observation) -> bool:
    return find_condition(state.live.health, obs.unit) in ("serving", "busy")


def _build_run(run: Run, most: int) -> RunStatus:
    return RunStatus(
        id=run.id,
        restarts=run.restarts,
        max_restarts=most,
        inherited_restarts=run.inherited_restarts,
        changes=build_changes(run),
    )


def _build_baseline(state: State) -> SideSummary | None:
    run = state.run
    if run is None or run.outcome is None or run.outcome.as_asked:
        return None
    plain = (e for e in reversed(state.ledger) if e.run == run.id and not e.tuning.speculative)
    sides = (
        SideSummary(entry.measurement.runs, entry.kv_cache_tokens)
        for entry in plain
        if entry.measurement
    )
    return next(sides, None)


def _build_live(state: State) -> LiveStatus | None:
    tally, costs = add_up_tally(state), find_costs(state)
    if tally is None or state.kept is None or tally.token != state.kept.tuning.token:
        return None
    usage = tally.usage
    timed = usage.is_timed and usage.decoded > 0
    gain = estimate_gain(costs, usage, state.live.traffic.slices) if costs and timed else None
    waited = usage.prefill_seconds + usage.decode_seconds
    drafted = timed and usage.draft_tokens >= 1
    return LiveStatus(
        since_unix=int(tally.since_unix),
        requests=round(usage.requests),
        tokens=round(usage.generated_tokens),
        tpot_ms=round(1000 * usage.decode_seconds / usage.decoded, 3) if timed else None,
        acceptance_rate=round(usage.acceptance_rate, 4) if drafted else None,
        tokens_per_step=round(usage.tokens_per_step, 4) if timed else None,
        gain=None if gain is None else round(gain, 4),
        seconds_saved=None if gain is None else round(gain * waited, 1),
    )


def _build_service(state: State, obs: Observation) -> ServiceStatus:
    running, identity = find_running(state, obs.unit), state.identity
    facts = state.live.health.facts if obs.unit.state == "up" else None
    speculative = running.speculative if running else None
    if facts and facts.speculating is not None and facts.speculating != (speculative is not None):
        # The server's own word comes first: a wrapper can add speculation, or drop ours.
        speculative = {"num_speculative_tokens": facts.depth} if facts.speculating else None
    model = identity.model if identity else obs.deployment.model
    return ServiceStatus(
        unit=shorten(state.unit, MOST_NAME),
        model=model and shorten(model, MOST_NAME),
        vllm_version=shorten(identity.version, MOST_NAME)
        if identity and identity.version
        else None,
        gpu_memory_utilization=(facts and facts.share) or (running and running.share) or None,
        speculative_config=bound_config(speculative),
        kv_cache_tokens=facts.kv_cache_tokens if facts else None,
    )


def _build_progress(
    state: State, summary: Summary, step: JobProgress | None, now: float
) -> ProgressStatus | None:
    if summary.phase in FINAL_PHASES or (state.is_resting and not step):
        return None
    intent, starting = state.activity.intent, state.down_since is not None
    usual = state.start_seconds if intent and starting else None
    rest = intent.at + usual - now if intent and usual else None
    name, done, total, left = step or JobProgress(summary.phase, seconds_left=rest)
    return ProgressStatus(
        step=shorten(name),
        done=done,
        total=total,
        trial=build_trying(state.trial.candidate) if state.trial else None,
        attempts=len(state.run.verdicts) if state.run else 0,
        seconds_left=round(left) if left is not None and left >= 0 else None,
    )


def _build_conditions(
    state: State, obs: Observation, summary: Summary, before: Conditions | None
) -> Conditions:
    def build(name: str, status: bool, reason: str) -> Condition:
        last: Condition | None = getattr(before, name, None)
        since = last.since if last and last.status == status else format_time(obs.now_unix)
        return Condition(status=status, reason=reason, since=since)

    reason, serving = summary.finding.reason.value, _is_answering(state, obs)
    proof = find_proof(state, obs)
    fresh = proof is not None and proof.power_mode == obs.device.power_mode
    proven = "Unverified" if proof is None else proof.finding.reason.value
    return Conditions(
        Serving=build("Serving", serving, "Ready" if serving else reason),
        InSync=build("InSync", summary.phase == "settled" and summary.health == 0, reason),
        Verified=build(
            "Verified", fresh, Reason.STALE_VERDICT.value if proof and not fresh else proven
        ),
    )
