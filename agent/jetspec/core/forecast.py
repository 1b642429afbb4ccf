"""What a run would do from here, for `jetspec plan`: the same decisions, none carried out."""

from dataclasses import dataclass, replace

from jetspec.core.baselines import plan_baseline
from jetspec.core.candidates import open_option
from jetspec.core.drafts import Option
from jetspec.core.effects import CheckModels, Fetch
from jetspec.core.guards import Check
from jetspec.core.ledger import enter_attempt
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
from jetspec.core.state import Attempt, Candidate, Outcome, State
from jetspec.core.tuning import Tuning


@dataclass(frozen=True)
class Forecast:
    before: Tuning
    after: Tuning
    checks: tuple[Check, ...] = ()
    options: tuple[Option, ...] = ()
    outcome: Outcome | None = None
    """How the run ends with no trial, if it does."""

    restarts_if_kept: int = 0
    restarts_if_rejected: int = 0
    restarts_at_most: int = 0


def forecast_run(state: State, obs: Observation) -> Forecast | CheckModels:
    before = find_running(state, obs) or find_good(state, obs)
    forecast = Forecast(before, before, tuple(check_service(state, obs)))
    if obs.desired.speculation.enabled and not obs.unmanageable:
        options = find_options(state, obs)
        if isinstance(options, CheckModels):
            return options
        forecast = replace(forecast, options=tuple(options))
    # As if nothing held the run up: `plan` says separately what does.
    unpaused = obs.desired.model_copy(update={"paused": False})
    unit = replace(obs.unit, edited=False, kept=None)
    obs = replace(obs, desired=unpaused, release=None, unit=unit)
    state = replace(open_run(replace(state, trial=None), obs), live=state.live)
    assert state.run is not None
    if state.run.outcome and not state.run.outcome.provisional:
        return replace(forecast, outcome=state.run.outcome)
    state, step = _plan_first_trial(state, obs)
    usable = [option for option in forecast.options if option.refusal is None]
    opening = open_option(state, obs, usable[0]) if usable else None
    if opening:
        forecast = replace(
            forecast, checks=(*forecast.checks, *check_baseline(state, obs, opening))
        )
    if obs.desired.speculation.enabled is False and before.speculative and not obs.unmanageable:
        return replace(
            forecast,
            after=find_good(state, obs),
            restarts_if_kept=1,
            restarts_if_rejected=2,
            restarts_at_most=2,
        )
    if isinstance(step, Outcome):
        return replace(forecast, outcome=step)
    if step.purpose == "baseline":
        step = opening or Candidate(find_plain_target(state, obs), "apply")
    return _count_restarts(state, obs, replace(forecast, after=step.tuning), step)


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
