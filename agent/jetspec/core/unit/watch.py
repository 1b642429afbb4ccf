"""Watching the kept command. Its failure goes in the ledger, and its fallback follows from that."""

from dataclasses import replace

from jetspec.core.facts import Failure
from jetspec.core.ledger.entries import Candidate
from jetspec.core.state.model import Health, Kept, State
from jetspec.core.state.observation import Observation, UnitView
from jetspec.core.state.recording import record_entry
from jetspec.core.unit.activity import (
    is_returning,
    runs_kept,
    transition,
)
from jetspec.core.unit.converger import has_given_up, was_undone
from jetspec.core.unit.health import MOST_MISSES
from jetspec.reasons import RETRY_HINT, Finding, Reason

CRASH_LOOP = 3
MOST_BOOTS_LOST = 2
SURVIVAL_INTERVALS = 5
FIRST_RETRY_INTERVALS = 5

_WILL_REPEAT = frozenset({Reason.CONFIG_REJECTED, Reason.DRAFT_UNAVAILABLE})


def watch_kept(state: State, obs: Observation) -> State:
    if state.trial:
        return state
    state = _note_survival(state, obs)
    if state.is_down:
        return transition(state, "forget_restart") if _is_retry_due(state, obs) else state
    returning = is_returning(state, obs) or (not state.is_resting and runs_kept(state, obs))
    failure = _diagnose_return(state, obs) if returning else None
    if failure and obs.unit.leftovers:
        return transition(state, "give_up", finding=_explain_leftovers(obs.unit))
    kept = state.kept
    guarded = kept and kept.fallbacks and not obs.config.paused
    if kept and guarded and (cause := failure or _diagnose_kept(state, obs)):
        return _record_failure(state, obs, kept, cause)
    if failure:
        finding = Finding(
            Reason.REVERT_FAILED,
            f"The kept command does not serve either: {failure.finding.message.rstrip('.')}.",
            f"See `journalctl -u {state.unit}`; jetspec notices by itself when it serves again.",
        )
        return transition(state, "give_up", finding=finding)
    return state


def _explain_leftovers(unit: UnitView) -> Finding:
    return Finding(
        Reason.REVERT_FAILED,
        f"{unit.name} cannot start, as a process of its last start did not stop: "
        f"{', '.join(unit.leftovers)}.",
        f"Run `systemctl kill --signal=KILL {unit.name}` and start it; and take SendSIGKILL=no "
        "out of the unit.",
    )


def _note_survival(state: State, obs: Observation) -> State:
    ready_at = state.live.health.ready_at
    enough = SURVIVAL_INTERVALS * obs.config.verify.watch_interval
    lasted = ready_at is not None and obs.now - ready_at >= enough
    if not state.survived_boot and (lasted or obs.unit.state == "stopped"):
        return replace(state, survived_boot=True)
    return state


def _diagnose_return(state: State, obs: Observation) -> Failure | None:
    ending, intent = obs.unit.ending, state.activity.intent
    if intent and intent.invocation is None:
        stuck = has_given_up(intent, obs)
        return Failure(Finding(Reason.CRASHED, "systemd did not start the unit")) if stuck else None
    if intent and ending and not ending.asked and ending.invocation == intent.invocation:
        return ending.failure
    if intent and obs.unit.state == "dead" and ending and ending.invocation == obs.unit.invocation:
        return ending.failure
    if intent and obs.unit.state == "up" and not runs_kept(state, obs):
        astray = Finding(Reason.NOT_APPLIED, "the unit started with another command")
        return None if was_undone(state, obs.unit) else Failure(astray)
    return _diagnose_silence(state.live.health, obs)


def _diagnose_kept(state: State, obs: Observation) -> Failure | None:
    live, unit = state.live, obs.unit
    if state.boots_lost >= MOST_BOOTS_LOST and unit.state != "stopped":
        message = f"the device went down within minutes of {state.boots_lost} boots in a row"
        return Failure(Finding(Reason.CRASHED, message))
    if live.deaths and live.last_failure:
        for_good = unit.state == "dead" and not unit.retrying and state.is_resting
        fresh = live.deaths[-1] == obs.now
        hopeless = live.last_failure.finding.reason in _WILL_REPEAT
        if len(live.deaths) >= CRASH_LOOP or (fresh and hopeless):
            return live.last_failure
        if for_good and unit.ending and not unit.ending.clean:
            return live.last_failure
    return _diagnose_silence(state.live.health, obs) if runs_kept(state, obs) else None


def _diagnose_silence(health: Health, obs: Observation) -> Failure | None:
    limit = obs.config.service.start_timeout
    if obs.unit.state not in ("up", "launching"):
        return None
    if health.condition == "hung":
        # With no counters to read, a long queue looks like a hang: wait much longer.
        blind = health.facts is not None and health.facts.tokens is None
        if health.misses < MOST_MISSES * (5 if blind else 1):
            return None
        return Failure(Finding(Reason.HUNG, "vLLM answers /health but produces no token"))
    if health.answered_at is None:
        if obs.unit.uptime <= limit or health.misses < MOST_MISSES:
            return None
        return Failure(Finding(Reason.START_TIMEOUT, f"vLLM was not ready after {limit:.0f} s"))
    # Behind a wrapper, vLLM can be restarted with no sign of it in systemd.
    patient = obs.deployment.runtime == "hidden" and obs.now - health.answered_at <= limit
    if health.misses >= MOST_MISSES and not patient:
        return Failure(Finding(Reason.HUNG, "vLLM stopped answering"))
    return None


def _record_failure(state: State, obs: Observation, kept: Kept, failure: Failure) -> State:
    applied = kept.proof.candidate.purpose == "apply" if kept.proof else not kept.tuning.speculative
    return record_entry(
        state,
        obs,
        Candidate(kept.tuning, "apply" if applied else "speculate"),
        problem=replace(failure.finding, hint=failure.finding.hint or RETRY_HINT),
        failure=replace(failure, remedy="back"),
        while_kept=True,
    )


def _is_retry_due(state: State, obs: Observation) -> bool:
    """Start a unit that nothing else will, ever more slowly and within the run's restarts."""
    run, intent = state.run, state.activity.intent
    if run is None or intent is None or obs.unit.state != "dead" or obs.unit.retrying:
        return False
    pause = FIRST_RETRY_INTERVALS * obs.config.verify.watch_interval * 2 ** max(0, run.restarts - 2)
    due = run.restarts == 0 or obs.now - intent.at >= pause
    return due and run.restarts < obs.config.service.max_restarts and not obs.config.paused
