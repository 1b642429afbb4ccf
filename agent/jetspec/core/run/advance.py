"""Carrying out the procedure's next step: begin a trial, wait, fetch, or end the run."""

from dataclasses import replace

from jetspec.core.ledger.entries import Candidate
from jetspec.core.run.kept import fall_back, set_kept
from jetspec.core.run.outcomes import end_early, hold_after_upgrade
from jetspec.core.run.procedure import find_interruption, plan_run
from jetspec.core.run.regression import find_regression_to_remove, record_regression
from jetspec.core.run.runs import describe_hands_off, may_work
from jetspec.core.run.situation import Step, describe_situation, find_options
from jetspec.core.state.effects import CheckModels, Decision, Summary, preparing
from jetspec.core.state.model import Outcome, State, Trial, update_live, update_run
from jetspec.core.state.observation import Observation
from jetspec.core.state.recording import close_run, publish_verdicts
from jetspec.core.unit.activity import (
    find_kept,
    find_running,
    is_away,
    is_serving,
    runs_kept,
    transition,
)
from jetspec.core.unit.gate import cancel_drain, wait_at_gate, wait_for_turn
from jetspec.core.unit.health import find_condition
from jetspec.reasons import Reason
from jetspec.tuning import Tuning

RECHECK_INTERVALS = 10
_MAY_APPEAR = frozenset({Reason.DRAFT_UNAVAILABLE, Reason.NO_DRAFT})


def advance_run(state: State, obs: Observation) -> Decision:
    if summary := describe_hands_off(state, obs):
        return Decision(cancel_drain(state), summary)
    if state.trial or state.run is None or not may_work(state, obs):
        return _report_outcome(state, obs)
    if state.kept and (regression := find_regression_to_remove(state, obs)):
        if wait := _wait_to_switch(state, obs, state.kept.fallbacks[0]):
            return wait
        return _report_outcome(fall_back(record_regression(state, obs, regression), obs), obs)
    if state.run.is_over:
        return _report_outcome(state, obs, _look_for_drafts(state, obs))

    situation = describe_situation(state, obs)
    plan = plan_run(situation)
    keep = plan.keep.tuning if plan.keep else obs.deployment.own
    if _is_switch(state, obs, keep) and (wait := _wait_to_switch(state, obs, keep)):
        return replace(wait, state=update_run(wait.state, outcome=None))
    state, step = publish_verdicts(set_kept(state, obs, plan.keep), plan.verdicts), plan.step
    assert state.run is not None
    if not (obs.unmanageable or find_interruption(situation) or _is_ready(state, obs)):
        return _report_outcome(state, obs)

    if isinstance(step, CheckModels):
        # A refusal that an earlier agent stored is not reported until its cause is seen again.
        summary = _describe_outcome(state, obs) if state.live.reports else preparing()
        return Decision(state, summary, work=step, hold=is_away(state, obs))
    if isinstance(step, Outcome):
        return _end_run(state, obs, step)
    if obs.blocker:
        blocked = Outcome(obs.blocker, False, provisional=True)
        return _end_run(state, obs, end_early(state.run, state.kept, blocked))
    if held := hold_after_upgrade(state.run, obs.catalogue):
        return _report_outcome(update_run(state, outcome=held), obs)
    return _begin_step(update_run(state, outcome=None, ended_unix=None), obs, step)


def _begin_step(state: State, obs: Observation, step: Step) -> Decision:
    candidate, away = step.candidates[0], is_away(state, obs)
    is_running = candidate.tuning == find_running(state, obs.unit)
    is_kept = candidate.tuning == find_kept(state, obs)
    if step.fetch and not is_running:
        message = f"Downloading {step.fetch.report.model} while the server still serves."
        fetch = Decision(cancel_drain(state), preparing(message), work=step.fetch)
        return wait_for_turn(state, obs) or fetch
    if away and is_kept:
        return Decision(state, preparing())  # Going back starts it, and it is measured then.
    if obs.settling:
        return Decision(state, preparing(), hold=away)
    is_off = is_kept and candidate.purpose == "apply" and obs.config.speculation.enabled is False
    if is_off and not is_running:
        return Decision(transition(state, "leave"), preparing())  # Switching off is a return.
    if (
        wait := wait_for_turn(state, obs)
        if is_off
        else wait_at_gate(state, obs, "trial", candidate)
    ):
        return _end_if_window_closed(state, obs, wait)
    state = transition(state, "begin_trial", trial=Trial(candidate, obs.agent, obs.now))
    return Decision(update_live(state, drain_since=None), preparing())


def _end_if_window_closed(state: State, obs: Observation, wait: Decision) -> Decision:
    """A search that has proven something ends with the window; any other waits for the next."""
    assert state.run is not None
    if wait.summary.finding.reason is not Reason.OUTSIDE_WINDOW or not state.run.restarts:
        return wait
    outcome = end_early(state.run, state.kept, Outcome(wait.summary.finding, False))
    return _report_outcome(close_run(state, obs, outcome), obs) if outcome.as_asked else wait


def _end_run(state: State, obs: Observation, outcome: Outcome) -> Decision:
    assert state.run is not None
    before, rejected = state.run.outcome, not outcome.as_asked and outcome.verdict
    running = find_running(state, obs.unit)
    if rejected and state.is_resting and rejected.tuning == running != find_kept(state, obs):
        # It was left running by a release, or by someone who removed its drop-in.
        if wait := _wait_to_switch(state, obs, find_kept(state, obs)):
            return wait
        state = transition(state, "leave")
    # A refusal that stands is not written again for each small change in its figures.
    if before is None or before.finding.reason is not outcome.finding.reason:
        state = close_run(state, obs, outcome)
    if outcome.provisional and state.run and state.run.outcome:
        state = update_run(state, outcome=replace(state.run.outcome, edition=obs.catalogue.edition))
    # Each download that fails doubles the wait before the next.
    pause = RECHECK_INTERVALS * obs.config.verify.watch_interval * 2**state.live.failed_fetches
    due = obs.now - state.live.checked_at >= pause
    if outcome.provisional and due and outcome.finding.reason in _MAY_APPEAR and state.live.reports:
        return _report_outcome(state, obs, CheckModels(tuple(state.live.reports)))
    return _report_outcome(state, obs)


def _is_switch(state: State, obs: Observation, keep: Tuning) -> bool:
    """Keeping this would take the serving command away, and the operator did not switch it off."""
    changes = keep != find_kept(state, obs)
    return changes and runs_kept(state, obs) and obs.config.speculation.enabled is not False


def _wait_to_switch(state: State, obs: Observation, tuning: Tuning) -> Decision | None:
    return wait_at_gate(state, obs, "switch", Candidate(tuning, "apply"))


def _is_ready(state: State, obs: Observation) -> bool:
    """A run works from a server that serves, or goes on from its own last trial."""
    if is_away(state, obs):
        awake = find_condition(state.live.health, obs.unit) != "asleep"
        return obs.unit.state in ("up", "dead") and state.identity is not None and awake
    return state.is_resting and is_serving(state, obs.unit)


def _look_for_drafts(state: State, obs: Observation) -> CheckModels | None:
    """Check the drafts after a run, so that the status can say which are untried."""
    speculation = obs.config.speculation
    if not (speculation.enabled and speculation.is_open and state.is_resting) or obs.unmanageable:
        return None
    options = find_options(describe_situation(state, obs))
    return options if isinstance(options, CheckModels) else None


def _report_outcome(state: State, obs: Observation, work: CheckModels | None = None) -> Decision:
    return Decision(cancel_drain(state), _describe_outcome(state, obs), work=work)


def _describe_outcome(state: State, obs: Observation) -> Summary:
    outcome = state.run.outcome if state.run and state.unit == obs.config.service.unit else None
    if obs.config_error and (outcome or not obs.has_config):
        return Summary("settled", 1, obs.config_error)
    if outcome is None:
        return preparing()
    return Summary("settled", 0 if outcome.as_asked else 1, outcome.finding)
