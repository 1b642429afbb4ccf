"""What a run would do from here, for `jetspec plan`: the same decisions, none carried out."""

from dataclasses import dataclass, replace

from jetspec.core.baselines import plan_baseline
from jetspec.core.candidates import is_option, open_option
from jetspec.core.drafts import Option
from jetspec.core.effects import CheckModels, Fetch
from jetspec.core.guards import Check
from jetspec.core.ledger import enter_attempt, is_acceptable, list_attempts
from jetspec.core.observation import Observation
from jetspec.core.planner import (
    check_baseline,
    check_service,
    find_options,
    find_plain_target,
    plan_step,
)
from jetspec.core.position import find_good, find_running, update_live
from jetspec.core.runs import open_run
from jetspec.core.state import Attempt, Candidate, Outcome, Running, State
from jetspec.core.tuning import Tuning


@dataclass(frozen=True)
class Forecast:
    before: Tuning
    after: Tuning
    checks: tuple[Check, ...] = ()
    options: tuple[Option, ...] = ()
    """The rules and the options are those of enabled = true if the file leaves that unset."""

    outcome: Outcome | None = None
    """How the run ends with no trial, if it does."""

    restarts_if_kept: int = 0
    restarts_if_rejected: int = 0
    restarts_at_most: int = 0


def forecast_run(state: State, obs: Observation) -> Forecast | CheckModels:
    before = find_running(state, obs) or find_good(state, obs)
    state, obs = _clear_the_way(state, obs, before)
    forecast = _judge_rules(state, obs, Forecast(before, before))
    if isinstance(forecast, CheckModels):
        return forecast
    assert state.run is not None
    if state.run.outcome and not state.run.outcome.provisional:
        return replace(forecast, outcome=state.run.outcome)
    if obs.desired.speculation.enabled is False and before.speculative and not obs.unmanageable:
        return replace(
            forecast,
            after=find_good(state, obs),
            restarts_if_kept=1,
            restarts_if_rejected=2,
            restarts_at_most=2,
        )
    state, step = _plan_first_trial(state, obs)
    if isinstance(step, Outcome):
        return replace(forecast, outcome=step)
    if step.purpose == "baseline":
        opening = obs.desired.speculation.enabled and _find_opening(state, obs, forecast.options)
        step = opening or Candidate(find_plain_target(state, obs), "apply")
    return _count_restarts(state, obs, replace(forecast, after=step.tuning), step)


def _clear_the_way(state: State, obs: Observation, running: Tuning) -> tuple[State, Observation]:
    """As if nothing held the run up: `plan` says separately what does."""
    obs = replace(
        obs,
        desired=obs.desired.model_copy(update={"paused": False}),
        unit=replace(obs.unit, state="up", edited=False, kept=None),
        retry=obs.retry if obs.release is None else "the retry that ends a release",
        release=None,
    )
    if not state.live.health.answering:
        # What is free while vLLM is down says nothing of its headroom.
        obs = replace(obs, device=replace(obs.device, memory_available_gib=None))
    live = replace(state.live, health=replace(state.live.health, ready_at=obs.now, answering=True))
    state = replace(state, trial=None, running=Running(obs.unit.invocation, running))
    state = replace(open_run(state, obs), live=live)
    if state.baseline and state.run:
        # Measuring it again in place is free, and would only hide the candidate behind it.
        fresh = replace(state.baseline, run=state.run.id, at_unix=obs.now_unix)
        state = replace(state, baseline=fresh if running.speculative is None else state.baseline)
    return state, obs


def _judge_rules(state: State, obs: Observation, forecast: Forecast) -> Forecast | CheckModels:
    if obs.desired.speculation.enabled is None:
        speculation = obs.desired.speculation.model_copy(update={"enabled": True})
        obs = replace(obs, desired=obs.desired.model_copy(update={"speculation": speculation}))
    checks = check_service(state, obs)
    if obs.unmanageable or not obs.desired.speculation.enabled:
        return replace(forecast, checks=tuple(checks))
    options = find_options(state, obs)
    if isinstance(options, CheckModels):
        return options
    checks += check_baseline(state, obs, open_option(state, obs, options[0]))
    return replace(forecast, checks=tuple(checks), options=tuple(options))


def _find_opening(state: State, obs: Observation, options: tuple[Option, ...]) -> Candidate | None:
    """The first option that no remembered verdict has ruled out."""
    spent = [a.candidate.tuning for a in list_attempts(state, obs) if not is_acceptable(a, obs)]
    usable = [option for option in options if option.refusal is None]
    untried = [option for option in usable if not any(is_option(t, option) for t in spent)]
    return open_option(state, obs, (untried or usable)[0]) if usable else None


def _plan_first_trial(state: State, obs: Observation) -> tuple[State, Candidate | Outcome]:
    while True:
        step = plan_step(state, obs)
        assert not isinstance(step, CheckModels)
        if isinstance(step, Attempt):
            state = enter_attempt(state, step)
        elif isinstance(step, Fetch):
            state = update_live(state, fetched={**state.live.fetched, step.report.model: None})
        else:
            return state, step


def _count_restarts(
    state: State, obs: Observation, forecast: Forecast, candidate: Candidate
) -> Forecast:
    baseline = plan_baseline(state, obs, candidate)
    first = baseline.tuning if baseline else forecast.before
    kept = (first != forecast.before) + (candidate.tuning != first)
    # Any start with speculation may need its share adjusted, so only the budget bounds it.
    most = obs.desired.service.max_restarts
    return replace(
        forecast,
        restarts_if_kept=kept,
        restarts_if_rejected=kept + 1,
        restarts_at_most=most if candidate.purpose == "speculate" else min(most, kept + 2),
    )
