"""Watching the last good command, and falling back when it stops being good."""

from dataclasses import replace

from jetspec.core.converger import has_given_up, was_undone
from jetspec.core.facts import Failure
from jetspec.core.inputs import hash_timeouts
from jetspec.core.ledger import close_run
from jetspec.core.observation import Observation
from jetspec.core.position import is_home, is_returning, keep_plain, update_live, update_run
from jetspec.core.probing import MOST_MISSES
from jetspec.core.reasons import Finding, Reason
from jetspec.core.state import Attempt, Candidate, Kept, Outcome, State
from jetspec.core.trial import RETRY_HINT

CRASH_LOOP = 3
MOST_BOOTS_LOST = 2
STEADY_INTERVALS = 5
FIRST_RETRY_INTERVALS = 5

_WILL_REPEAT = frozenset({Reason.CONFIG_REJECTED, Reason.DRAFT_UNAVAILABLE})


def watch_good(state: State, obs: Observation) -> State:
    if state.trial:
        return state
    state = _note_steady(state, obs)
    if state.stranded:
        return _retry_stranded(state, obs)
    returning = is_returning(state, obs) or (state.displaced and is_home(state, obs))
    failure = _diagnose_return(state, obs) if returning else None
    kept = state.kept
    guarded = kept and kept.fallback and not obs.desired.paused
    if kept and guarded and (cause := failure or _diagnose_kept(state, obs)):
        return _fall_back(state, obs, kept, cause)
    if failure:
        finding = Finding(
            Reason.REVERT_FAILED,
            f"The last good command does not serve either: {failure.finding.message.rstrip('.')}.",
            f"See `journalctl -u {state.unit}`; jetspec notices by itself when it serves again.",
        )
        return replace(state, stranded=finding)
    return state


def _note_steady(state: State, obs: Observation) -> State:
    ready_at = state.live.health.ready_at
    enough = STEADY_INTERVALS * obs.desired.verify.watch_interval
    lasted = ready_at is not None and obs.now - ready_at >= enough
    if not state.steady and (lasted or obs.unit.state == "stopped"):
        return replace(state, steady=True)
    return state


def _diagnose_return(state: State, obs: Observation) -> Failure | None:
    ending, move = obs.unit.ending, state.move
    if move and move.invocation is None:
        stuck = has_given_up(state, obs)
        return Failure(Finding(Reason.CRASHED, "systemd did not start the unit")) if stuck else None
    if move and ending and not ending.asked and ending.invocation == move.invocation:
        return ending.failure
    if move and obs.unit.state == "dead" and ending and ending.invocation == obs.unit.invocation:
        return ending.failure
    if move and obs.unit.state == "up" and not is_home(state, obs):
        astray = Finding(Reason.NOT_APPLIED, "the unit started with another command")
        return None if was_undone(state, obs, move) else Failure(astray)
    return _diagnose_silence(state, obs)


def _diagnose_kept(state: State, obs: Observation) -> Failure | None:
    live, unit = state.live, obs.unit
    if state.boots_lost >= MOST_BOOTS_LOST and unit.state != "stopped":
        message = f"the device went down within minutes of {state.boots_lost} boots in a row"
        return Failure(Finding(Reason.CRASHED, message))
    if live.deaths and live.last_failure:
        for_good = unit.state == "dead" and not unit.retrying and not state.displaced
        fresh = live.deaths[-1] == obs.now
        hopeless = live.last_failure.finding.reason in _WILL_REPEAT
        if len(live.deaths) >= CRASH_LOOP or (fresh and hopeless):
            return live.last_failure
        if for_good and unit.ending and not unit.ending.clean:
            return live.last_failure
    return _diagnose_silence(state, obs) if is_home(state, obs) else None


def _diagnose_silence(state: State, obs: Observation) -> Failure | None:
    health, limit = state.live.health, obs.desired.service.start_timeout
    if obs.unit.state not in ("up", "launching"):
        return None
    if health.stuck:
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


def _fall_back(state: State, obs: Observation, kept: Kept, failure: Failure) -> State:
    assert kept.fallback is not None
    cause = replace(failure.finding, hint=failure.finding.hint or RETRY_HINT)
    purpose = kept.proof.candidate.purpose if kept.proof else None
    blamed = Attempt(
        Candidate(kept.tuning, purpose or ("speculate" if kept.tuning.speculative else "apply")),
        cause,
        timeouts=hash_timeouts(obs),
        failure=replace(failure, remedy="back"),
        at_unix=obs.now_unix,
    )
    finding = Finding(
        cause.reason,
        f"{kept.tuning.describe()} failed after it was kept, and gave way to "
        f"{kept.fallback.describe()}: {cause.message.rstrip('.')}.",
        cause.hint,
    )
    state = replace(
        state,
        kept=keep_plain(kept.fallback, obs),
        blamed=blamed,
        displaced=True,
        move=None,
        steady=True,
        boots_lost=0,
    )
    if state.run:
        state = update_run(state, attempts=(*state.run.attempts, blamed))
    return close_run(update_live(state, deaths=()), obs, Outcome(finding, False, blamed))


def _retry_stranded(state: State, obs: Observation) -> State:
    """Start a unit that nothing else will, ever more slowly and within the run's restarts."""
    run, move = state.run, state.move
    if run is None or move is None or obs.unit.state != "dead" or obs.unit.retrying:
        return state
    pause = (
        FIRST_RETRY_INTERVALS * obs.desired.verify.watch_interval * 2 ** max(0, run.restarts - 2)
    )
    due = run.restarts == 0 or obs.now - move.at >= pause
    if not due or run.restarts >= obs.desired.service.max_restarts or obs.desired.paused:
        return state
    return replace(state, move=None)
