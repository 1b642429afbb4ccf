"""One turn of the loop: a state and an observation in, a new state and one effect out.

The loop is level-triggered. No step waits for an event, or remembers which step came before:
each turn asks what is true now, and what is the one thing to do about it. A turn that is lost
to a kill is therefore only late.

The wanted command is the trial's while there is a trial, and the kept one otherwise. So an
unproven command is wanted only while something is proving it, and every way for a trial to end
leads back.
"""

from dataclasses import replace

from jetspec.core.run.advance import advance_run
from jetspec.core.run.kept import restore_kept, review_kept
from jetspec.core.run.runs import obey_operator
from jetspec.core.run.trial import advance_trial, describe_trial, request_measurement, resume_trial
from jetspec.core.state.effects import Decision, Measure, Summary, preparing
from jetspec.core.state.model import State
from jetspec.core.state.observation import Observation
from jetspec.core.unit import hooks
from jetspec.core.unit.activity import transition
from jetspec.core.unit.converger import clear_orphans, converge
from jetspec.core.unit.health import request_probe
from jetspec.core.unit.outage import (
    describe_claimed,
    describe_outage,
    describe_return,
    find_contradiction,
)
from jetspec.core.unit.tracking import track_arrival, track_world
from jetspec.core.unit.watch import watch_kept
from jetspec.reasons import FINAL_PHASES


def decide(state: State, obs: Observation) -> Decision:
    if obs.unit.claimed_by:
        state = transition(track_world(state, obs), "rest")
        summary = Summary("settled", 1, describe_claimed(obs.unit))
        return Decision(state, summary, hooks.conclude_outage(state, obs))
    state = restore_kept(state, obs)
    if obs.unit.orphaned:
        return _repair_drop_ins(state, obs)

    state = track_world(state, obs)  # Fold in what was seen.
    state = resume_trial(state, obs)  # Redo or fail a trial that an earlier agent left.
    state = obey_operator(state, obs)  # Open a run on an edit; end one on abort or release.
    state = advance_trial(state, obs)  # Record the trial's measurement or failure.
    state = track_arrival(state, obs)  # Rest, once the kept command serves.
    state = watch_kept(state, obs)  # Record a failure of the kept command.
    state = review_kept(state, obs)  # Drop a kept command that has failed or lost its drop-in.
    run = advance_run(state, obs)  # Take the procedure's next step, or end the run.
    state, effect = converge(run.state, obs, run.hold)  # Move the unit to the wanted command.

    state = hooks.end_delay(state) if state.is_resting or state.trial else state
    goes_on = run.draining or run.summary.phase == "measuring"
    effect = effect or run.effect or hooks.conclude_outage(state, obs, goes_on)
    work = run.work or request_measurement(state, obs)
    look = request_probe(state, obs, measuring=isinstance(work, Measure))
    decision = replace(run, state=state, effect=effect, look=look, work=work)
    return _check_settled(_put_server_first(decision, obs), obs)


def _repair_drop_ins(state: State, obs: Observation) -> Decision:
    """Remove our damaged drop-ins, and start a unit that systemd could not load for their sake."""
    is_missing = obs.unit.state == "missing"
    state = transition(state, "leave") if is_missing and state.is_resting else state
    summary = preparing("Repairing a damaged drop-in of jetspec's.")
    summary = Summary("waiting", 1, obs.blocker) if obs.blocker else summary
    summary = replace(summary, health=2) if is_missing and not obs.unit.lingers else summary
    return Decision(state, summary, clear_orphans(obs.unit))


def _put_server_first(decision: Decision, obs: Observation) -> Decision:
    """A trial, a return or an outage says more than the run's own summary does."""
    state = decision.state
    if state.trial:
        return replace(decision, summary=describe_trial(state, obs))
    summary = None if decision.hold else describe_return(state, obs) or describe_outage(state, obs)
    return replace(decision, summary=summary or decision.summary)


def _check_settled(decision: Decision, obs: Observation) -> Decision:
    """Withhold "settled" while anything is pending, and health 0 if the server contradicts it."""
    summary = decision.summary
    if summary.phase not in FINAL_PHASES:
        return decision
    if obs.settling or decision.effect or obs.hook.stage != "idle":
        summary = replace(preparing(), health=2 if summary.health == 2 else 0)
    elif summary.health == 0 and (contradiction := find_contradiction(decision.state, obs)):
        summary = Summary(summary.phase, 1, contradiction)
    return replace(decision, summary=summary)
