"""One turn of the loop: a state and an observation in, a new state and one effect out.

The loop is level-triggered. No step waits for an event, or remembers which step came before:
each turn asks what is true now, and what is the one thing to do about it. A turn that is lost
to a kill is therefore only late.

    track      fold what was seen into the state
    trial      has the candidate on trial reached an outcome?
    watch      is the last good command still good?
    plan       with no trial under way, what is next?
    converge   which one effect brings the unit nearer the wanted command?

The wanted command is the trial's while there is a trial, and the last good one otherwise. So an
unproven command is wanted only while something is proving it, and every way for a trial to end
leads back.
"""

from dataclasses import dataclass, replace

from jetspec.core.converger import converge
from jetspec.core.effects import CheckModels, Effect, Fetch, Look, Measure, Work
from jetspec.core.gates import begin_drain, check_window, is_busy, is_drained
from jetspec.core.ledger import close_run, enter_attempt, list_attempts
from jetspec.core.observation import Observation
from jetspec.core.planner import end_early, is_cut_short, plan_step
from jetspec.core.position import find_running, is_away, is_serving, update_live, update_run
from jetspec.core.probing import name_look
from jetspec.core.reasons import Finding, Reason
from jetspec.core.runs import may_work, obey_operator
from jetspec.core.state import Attempt, Candidate, Outcome, State
from jetspec.core.tracking import track_arrival, track_world
from jetspec.core.trial import advance_trial, begin_trial, name_measurement, resume_trial
from jetspec.core.watch import watch_good

RECHECK_INTERVALS = 10

_MAY_APPEAR = frozenset({Reason.DRAFT_UNAVAILABLE, Reason.NO_DRAFT})


@dataclass(frozen=True)
class Decision:
    state: State
    effect: Effect | None = None
    look: Look | None = None
    work: Work | None = None
    waiting: Finding | None = None
    """What keeps the next trial from beginning."""

    hold: bool = False


def decide(state: State, obs: Observation) -> Decision:
    state = resume_trial(track_world(state, obs), obs)
    state = advance_trial(obey_operator(state, obs), obs)
    state = watch_good(track_arrival(state, obs), obs)
    planned = _plan(state, obs)
    state, effect = converge(planned.state, obs, planned.hold)
    work = planned.work or name_measurement(state, obs)
    look = name_look(state, obs, measuring=isinstance(work, Measure))
    return replace(planned, state=state, effect=effect, look=look, work=work)


def _plan(state: State, obs: Observation) -> Decision:
    run = state.run
    if state.trial or run is None or (run.outcome and not run.outcome.provisional):
        return Decision(_stop_draining(state))
    if not may_work(state, obs) or not _can_plan(state, obs):
        return Decision(_stop_draining(state))
    step = plan_step(state, obs)
    while isinstance(step, Attempt):
        state = enter_attempt(state, step)
        step = plan_step(state, obs)
    if isinstance(step, Candidate | Fetch) and obs.blocker:
        step = end_early(state, obs, Outcome(obs.blocker, False, provisional=True))
    if isinstance(step, Outcome):
        return _end_run(state, obs, step)
    if isinstance(step, CheckModels):
        return Decision(state, work=step, hold=is_away(state, obs))
    state = update_run(state, outcome=None, ended_unix=None)
    if isinstance(step, Fetch):
        return Decision(_stop_draining(state), work=step)
    return _gate(state, obs, step)


def _can_plan(state: State, obs: Observation) -> bool:
    """A run works from a server that serves, or goes on from its own last trial."""
    if is_cut_short(list_attempts(state, obs)) or obs.unmanageable:
        return True
    if is_away(state, obs):
        # The off switch, and the way out of a kept command that failed, come before any plan.
        leaving = obs.desired.speculation.enabled is False or state.blamed is not None
        return obs.unit.state in ("up", "dead") and not leaving and state.identity is not None
    return is_serving(state, obs) and not state.displaced


def _end_run(state: State, obs: Observation, outcome: Outcome) -> Decision:
    assert state.run is not None
    before = state.run.outcome
    # A refusal that stands is not written again for each small change in its figures.
    if before is None or before.finding.reason is not outcome.finding.reason:
        state = close_run(state, obs, outcome)
    due = obs.now - state.live.checked_at >= RECHECK_INTERVALS * obs.desired.verify.watch_interval
    if outcome.provisional and due and outcome.finding.reason in _MAY_APPEAR and state.live.reports:
        return Decision(state, work=CheckModels(tuple(state.live.reports)))
    return Decision(_stop_draining(state))


def _gate(state: State, obs: Observation, candidate: Candidate) -> Decision:
    away = is_away(state, obs)
    if obs.settling:
        return Decision(state, hold=away)
    in_place = candidate.tuning == find_running(state, obs)
    if closed := check_window(state, obs, candidate):
        outcome = end_early(state, obs, Outcome(closed, False))
        if outcome.as_asked:
            return Decision(close_run(state, obs, outcome))
        return Decision(_stop_draining(state), waiting=closed)
    if in_place:
        return Decision(begin_trial(state, obs, candidate))
    state = begin_drain(state, obs)
    if is_drained(state, obs):
        return Decision(begin_trial(state, obs, candidate))
    if not is_busy(state, obs):
        return Decision(state, hold=away)
    busy = Finding(
        Reason.BUSY,
        "The server is never idle, so it is not restarted for a trial.",
        "Pause its clients, or set service.restart_window to a quiet time.",
    )
    return Decision(state, waiting=busy)


def _stop_draining(state: State) -> State:
    """Going back has a drain of its own, which goes on."""
    return state if state.displaced else update_live(state, drain_since=None)
