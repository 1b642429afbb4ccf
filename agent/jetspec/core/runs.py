"""Opening a run when the inputs change, and ending one on the operator's word."""

from dataclasses import replace

from jetspec.core.inputs import hash_run
from jetspec.core.ledger import close_run
from jetspec.core.observation import Observation
from jetspec.core.planner import end_early, find_plain_target
from jetspec.core.position import (
    find_good,
    find_running,
    is_home,
    keep_plain,
    update_live,
)
from jetspec.core.reasons import Finding, Reason
from jetspec.core.state import Outcome, Run, State
from jetspec.core.trial import RETRY_HINT, fail_trial


def may_work(state: State, obs: Observation) -> bool:
    """Whether jetspec is allowed to do more than go back."""
    return (
        obs.has_desired
        and not obs.desired.paused
        and obs.release is None
        and not obs.unit.edited
        and not (obs.unit.kept and obs.unit.kept.stale)
        and obs.unit.state != "missing"
        and obs.desired.service.unit == state.unit
    )


def obey_operator(state: State, obs: Observation) -> State:
    state = _obey_abort(open_run(_obey_release(state, obs), obs), obs)
    if state.trial and (obs.blocker or not may_work(state, obs)):
        return replace(state, trial=None)
    return state


def open_run(state: State, obs: Observation) -> State:
    """A new run supersedes the old, and inherits whatever its trial left running."""
    run, key = state.run, hash_run(obs)
    if not may_work(state, obs):
        return state
    if run and run.key == key and not _is_new_vllm(state, run):
        return state
    state = replace(state, trial=None)
    state = replace(state, runs=state.runs + 1, run=Run(state.runs + 1, key, obs.now_unix))
    return _switch_off(update_live(state, reports={}, fetched={}, drain_since=None), obs)


def _is_new_vllm(state: State, run: Run) -> bool:
    return run.outcome is not None and not state.blamed and run.identity != state.identity


def _switch_off(state: State, obs: Observation) -> State:
    """The off switch is durable at once and needs no proof: it is how one gets out of trouble."""
    if obs.desired.speculation.enabled is not False or obs.unmanageable:
        return state
    running = find_running(state, obs)
    speculating = running is not None and running.speculative is not None
    if find_good(state, obs).speculative is None and not speculating:
        return state
    kept = keep_plain(find_plain_target(state, obs), obs)
    return replace(state, kept=kept, displaced=True, stranded=None)


def _obey_abort(state: State, obs: Observation) -> State:
    # An abort that follows a save is meant for the run that the save is about to open.
    if obs.abort in ("", state.abort_seen) or obs.settling:
        return state
    state = replace(state, abort_seen=obs.abort)
    if state.trial:
        return fail_trial(state, obs, Finding(Reason.ABORTED, "the run was aborted", RETRY_HINT))
    if state.run is None or (state.run.outcome and not state.run.outcome.provisional):
        return state
    aborted = Outcome(Finding(Reason.ABORTED, "The run was aborted.", RETRY_HINT), False)
    return close_run(state, obs, end_early(state, obs, aborted))


def _obey_release(state: State, obs: Observation) -> State:
    if obs.release is None:
        return state
    if state.kept and is_home(state, obs) and not (state.move and not state.move.invocation):
        state = replace(state, displaced=False, move=None)  # What runs is proven: leave it be.
    if state.run and state.run.outcome is None:
        released = Finding(Reason.RELEASED, "The unit was released.")
        state = close_run(state, obs, Outcome(released, False))
    state = replace(state, kept=None, trial=None)
    if obs.release in ("", state.release_seen):
        return state
    return replace(state, release_seen=obs.release, displaced=True)
