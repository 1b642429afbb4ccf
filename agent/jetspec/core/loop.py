"""One turn of the loop: a state and an observation in, a new state and one effect out.

The loop is level-triggered. No step waits for an event, or remembers which step came before:
each turn asks what is true now, and what is the one thing to do about it. A turn that is lost
to a kill is therefore only late.

    track      fold what was seen into the state
    trial      has the candidate on trial been measured, or failed? That goes in the ledger.
    watch      has the kept command failed, or stopped paying? So does that.
    plan       from the ledger: which command is kept, and what is next?
    converge   which one effect brings the unit nearer the wanted command?
    hooks      is an outage over, so that after_restart is due?

The wanted command is the trial's while there is a trial, and the kept one otherwise. So an
unproven command is wanted only while something is proving it, and every way for a trial to end
leads back.
"""

from dataclasses import dataclass, replace

from jetspec.core.ledger.entries import Candidate
from jetspec.core.run.checks import find_options
from jetspec.core.run.outcomes import end_early
from jetspec.core.run.planner import find_interruption, plan_run
from jetspec.core.run.regression import review_payoff
from jetspec.core.run.runs import may_work, obey_operator
from jetspec.core.run.situation import Plan, Trials, describe_situation
from jetspec.core.run.trial import advance_trial, request_measurement, resume_trial
from jetspec.core.run.untried import hold_after_upgrade
from jetspec.core.run.window import check_window, estimate_start, estimate_trial
from jetspec.core.state.effects import CheckModels, Effect, Measure, SendProbe, Work
from jetspec.core.state.model import Outcome, State, Trial, update_live, update_run
from jetspec.core.state.observation import Observation
from jetspec.core.state.recording import close_run, publish_verdicts
from jetspec.core.unit import hooks
from jetspec.core.unit.activity import (
    find_kept,
    find_running,
    is_away,
    is_serving,
    runs_kept,
    transition,
)
from jetspec.core.unit.condition import find_condition
from jetspec.core.unit.converger import clear_orphans, converge
from jetspec.core.unit.drain import begin_drain, is_busy, is_drained, may_cut_requests, stop_drain
from jetspec.core.unit.kept import restore_kept, review_kept, set_kept
from jetspec.core.unit.probing import request_probe
from jetspec.core.unit.tracking import track_arrival, track_world
from jetspec.core.unit.watch import watch_kept
from jetspec.reasons import Finding, Reason

RECHECK_INTERVALS = 10

_MAY_APPEAR = frozenset({Reason.DRAFT_UNAVAILABLE, Reason.NO_DRAFT})
_BUSY = Finding(
    Reason.BUSY,
    "The server is never idle, so it is not restarted for a trial.",
    "Pause its clients, or set service.restart_window to a quiet time; jetspec then goes on.",
)


@dataclass(frozen=True)
class Decision:
    state: State
    effect: Effect | None = None
    look: SendProbe | None = None
    work: Work | None = None
    waiting: Finding | None = None
    """What keeps the next step from beginning."""

    hold: bool = False
    """The next trial is moments away, so the unit does not go back in between."""

    draining: bool = False
    """The hook has allowed the next trial, which waits for live requests to end."""


def decide(state: State, obs: Observation) -> Decision:
    if obs.unit.claimed_by:
        state = transition(track_world(state, obs), "rest")
        return Decision(state, hooks.conclude_outage(state, obs))
    if obs.reinstalled or (obs.unit.orphaned and obs.unit.kept):
        state = restore_kept(state, obs)
    if obs.unit.orphaned:
        # A unit that systemd could not load for our file's sake is owed its start.
        owed = obs.unit.state == "missing" and state.is_resting
        return Decision(transition(state, "leave") if owed else state, clear_orphans(obs.unit))
    state = resume_trial(review_kept(track_world(state, obs), obs), obs)
    state = advance_trial(obey_operator(state, obs), obs)
    state = review_kept(track_arrival(state, obs), obs)
    state = review_kept(watch_kept(state, obs), obs)
    state, closed = review_payoff(state, obs)
    planned = _work_on_run(review_kept(state, obs), obs)
    state, effect = converge(planned.state, obs, planned.hold)
    state = hooks.end_delay(state) if state.is_resting or state.trial else state
    concluded = None if planned.draining else hooks.conclude_outage(state, obs)
    effect = effect or planned.effect or concluded
    work = planned.work or request_measurement(state, obs)
    look = request_probe(state, obs, measuring=isinstance(work, Measure))
    waiting = planned.waiting or closed
    return replace(planned, state=state, effect=effect, look=look, work=work, waiting=waiting)


def _work_on_run(state: State, obs: Observation) -> Decision:
    if state.trial or state.run is None or not may_work(state, obs):
        return Decision(stop_drain(state))
    if state.run.is_over:
        return Decision(stop_drain(state), work=_look_for_drafts(state, obs))
    situation = describe_situation(state, obs)
    plan = plan_run(situation)
    if closed := _check_removal(state, obs, plan):
        return Decision(stop_drain(update_run(state, outcome=None)), waiting=closed)
    state = publish_verdicts(set_kept(state, obs, plan.keep), plan.verdicts)
    if not (obs.unmanageable or find_interruption(situation) or _is_ready(state, obs)):
        return Decision(stop_drain(state))
    step = plan.step
    assert state.run is not None
    if isinstance(step, Trials) and obs.blocker:
        step = end_early(state.run, state.kept, Outcome(obs.blocker, False, provisional=True))
    if isinstance(step, Trials) and (held := hold_after_upgrade(state.run, obs.catalogue)):
        return Decision(update_run(state, outcome=held))
    if isinstance(step, Outcome):
        return _end_run(state, obs, step)
    if isinstance(step, CheckModels):
        return Decision(state, work=step, hold=is_away(state, obs))
    state, first = update_run(state, outcome=None, ended_unix=None), step.candidates[0]
    if step.fetch and first.tuning != find_running(state, obs.unit):
        return _await_turn(state, obs) or Decision(stop_drain(state), work=step.fetch)
    return _begin_when_allowed(state, obs, first)


def _look_for_drafts(state: State, obs: Observation) -> CheckModels | None:
    """After a run, only so that the status can say what is untried."""
    speculation = obs.config.speculation
    if not (speculation.enabled and speculation.is_open and state.is_resting) or obs.unmanageable:
        return None
    options = find_options(describe_situation(state, obs))
    return options if isinstance(options, CheckModels) else None


def _is_ready(state: State, obs: Observation) -> bool:
    """A run works from a server that serves, or goes on from its own last trial."""
    if is_away(state, obs):
        awake = find_condition(state.live.health, obs.unit) != "asleep"
        return obs.unit.state in ("up", "dead") and state.identity is not None and awake
    return state.is_resting and is_serving(state, obs.unit)


def _check_removal(state: State, obs: Observation, plan: Plan) -> Finding | None:
    """Taking a serving command away is an outage too. Only the off switch does not wait."""
    keep = plan.keep.tuning if plan.keep else obs.deployment.own
    if obs.config.speculation.enabled is False or keep == find_kept(state, obs):
        return None
    if not runs_kept(state, obs):
        return None
    return check_window(obs.config.service, obs.minute_of_day, estimate_start(state.start_seconds))


def _end_run(state: State, obs: Observation, outcome: Outcome) -> Decision:
    assert state.run is not None
    before, rejected = state.run.outcome, not outcome.as_asked and outcome.verdict
    running = find_running(state, obs.unit)
    if rejected and state.is_resting and rejected.tuning == running != find_kept(state, obs):
        # It was left running by a release, or by someone who removed its drop-in.
        seconds = estimate_start(state.start_seconds)
        if closed := check_window(obs.config.service, obs.minute_of_day, seconds):
            return Decision(state, waiting=closed)
        state = transition(state, "leave")
    # A refusal that stands is not written again for each small change in its figures.
    if before is None or before.finding.reason is not outcome.finding.reason:
        state = close_run(state, obs, outcome)
    if outcome.provisional and state.run and state.run.outcome:
        state = update_run(state, outcome=replace(state.run.outcome, edition=obs.catalogue.edition))
    due = obs.now - state.live.checked_at >= RECHECK_INTERVALS * obs.config.verify.watch_interval
    if outcome.provisional and due and outcome.finding.reason in _MAY_APPEAR and state.live.reports:
        return Decision(state, work=CheckModels(tuple(state.live.reports)))
    return Decision(stop_drain(state))


def _begin_when_allowed(state: State, obs: Observation, candidate: Candidate) -> Decision:
    assert state.run is not None
    away, in_place = is_away(state, obs), candidate.tuning == find_running(state, obs.unit)
    is_kept = candidate.tuning == find_kept(state, obs)
    if away and is_kept:
        return Decision(state)  # Going back starts it, and then it is measured in place.
    if obs.settling:
        return Decision(state, hold=away)
    seconds = estimate_trial(candidate, state.ledger, state.start_seconds)
    closed = check_window(obs.config.service, obs.minute_of_day, seconds)
    switched_off = (
        is_kept and candidate.purpose == "apply" and obs.config.speculation.enabled is False
    )
    if closed and not switched_off:
        outcome = end_early(state.run, state.kept, Outcome(closed, False))
        if outcome.as_asked and state.run.restarts:
            return Decision(close_run(state, obs, outcome))
        return Decision(stop_drain(state), waiting=closed)
    if switched_off and not in_place:
        return Decision(transition(state, "leave"))
    if waiting := _await_turn(state, obs):
        return waiting
    if not in_place and (waiting := _await_hook(state, obs, candidate)):
        return waiting
    if not in_place:
        state = begin_drain(state, obs.now)
    if in_place or _may_restart(state, obs):
        state = transition(state, "begin_trial", trial=Trial(candidate, obs.agent, obs.now))
        return Decision(update_live(state, drain_since=None))
    # A hook may stop the clients, so each "yes" is given a whole drain.
    draining = hooks.has_hooks(obs) and obs.now - obs.hook.since < obs.config.service.drain_timeout
    if is_busy(state, obs):
        return Decision(state, waiting=_BUSY, draining=draining)
    return Decision(state, hold=away, draining=True)


def _may_restart(state: State, obs: Observation) -> bool:
    return is_drained(state, obs) or may_cut_requests(state, obs)


def _await_turn(state: State, obs: Observation) -> Decision | None:
    if obs.other_trial is None:
        return None
    message = f"The next trial waits for {obs.other_trial}, as a device runs one at a time."
    return Decision(stop_drain(state), waiting=Finding(Reason.DEFERRED, message))


def _await_hook(state: State, obs: Observation, candidate: Candidate) -> Decision | None:
    if hooks.allows_trial(state, obs):
        return None
    away, refusal = is_away(state, obs), hooks.explain_refusal(obs)
    state = stop_drain(state) if refusal else state
    busy = _BUSY if state.is_resting and is_busy(state, obs) else None
    if busy and not _may_restart(state, obs):
        return Decision(state, waiting=busy)  # Its last "yes" came to nothing.
    state = hooks.begin_delay(state, obs.now) if away else state
    ask = hooks.ask_for_trial(state, obs, candidate.tuning)
    hold = away and (ask is not None or hooks.may_yet_allow(state, obs))
    return Decision(state, ask, waiting=refusal or busy, hold=hold)
