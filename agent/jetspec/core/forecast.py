"""What a run would do from here, for `jetspec plan`: the same decisions, none carried out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from jetspec.core.drafts.options import Option
from jetspec.core.ledger.entries import Candidate
from jetspec.core.rules.guards import Check
from jetspec.core.run.kept import review_kept
from jetspec.core.run.outcomes import hold_after_upgrade
from jetspec.core.run.procedure import list_plans
from jetspec.core.run.runs import open_run
from jetspec.core.run.search import open_option
from jetspec.core.run.situation import (
    Situation,
    Step,
    check_baseline,
    check_service,
    describe_situation,
    find_options,
)
from jetspec.core.state.effects import CheckModels
from jetspec.core.state.model import Outcome, Running, State
from jetspec.core.state.observation import Observation
from jetspec.core.unit.activity import (
    end_trial,
    find_kept,
    find_running,
)
from jetspec.core.unit.gate import check_window
from jetspec.reasons import Finding
from jetspec.tuning import Tuning


@dataclass(frozen=True)
class Forecast:
    before: Tuning
    after: Tuning
    checks: tuple[Check, ...] = ()
    options: tuple[tuple[Option, int | None], ...] = ()
    """Each with its first depth. These and the rules are those of enabled = true if the file
    leaves that unset."""

    outcome: Outcome | None = None
    """How the run ends with no trial, if it does."""

    steps: tuple[str, ...] = ()
    restarts_if_kept: int = 0
    restarts_if_rejected: int = 0
    restarts_at_most: int = 0
    closed_window: Finding | None = None


def forecast_run(state: State, obs: Observation) -> Forecast | CheckModels:
    state = review_kept(state, obs)
    before = find_running(state, obs.unit) or find_kept(state, obs)
    situation = _ignore_holds(state, obs, before)
    forecast = _judge_rules(situation, Forecast(before, before))
    if isinstance(forecast, CheckModels):
        return forecast
    if situation.run.is_over:
        return replace(forecast, outcome=situation.run.outcome)
    plan, *later = list_plans(situation)
    if isinstance(plan.step, Step) and (held := hold_after_upgrade(situation.run, obs.catalogue)):
        return replace(forecast, outcome=held)
    changes_kept, situation = plan.keep != situation.kept, replace(situation, kept=plan.keep)
    if not isinstance(plan.step, Step):
        assert isinstance(plan.step, Outcome)
        after = situation.kept_tuning if changes_kept else before
        restarts = int(after != before)
        return replace(
            forecast,
            after=after,
            outcome=plan.step,
            restarts_if_kept=restarts,
            restarts_if_rejected=restarts,
            # If that command fails to start, each of its fallbacks is tried in turn.
            restarts_at_most=restarts * (1 + len(plan.keep.fallbacks if plan.keep else ())),
        )
    forecast = _count_restarts(situation, forecast, plan.step.candidates)
    steps = [each.step for each in (plan, *later) if isinstance(each.step, Step)]
    forecast = replace(forecast, steps=tuple(_describe_steps(situation, steps)))
    if obs.config.speculation.enabled is False and before.speculative:
        return forecast
    return replace(forecast, closed_window=check_window(state, obs, plan.step.candidates[0]))


def _describe_steps(situation: Situation, steps: list[Step]) -> Iterator[str]:
    """Put the procedure's steps into words. What follows a trial depends on its verdict."""
    speculation, running = situation.config.speculation, situation.running
    trials = [step for step in steps if step.candidates[-1].purpose == "speculate"]
    for step in steps:
        if step is steps[0]:
            condition = ""
        elif step not in trials:
            condition = "If no speculation passes, "
        elif speculation.is_open:
            condition = "If it is expected to be faster, "
        else:
            condition = "If the drafts before it do not start, "
        for candidate in step.candidates[-1:] if condition else step.candidates:
            name, draft = candidate.tuning.describe(), candidate.tuning.model
            name += f" from {draft}" if draft else ""
            action = "measure {} as it runs" if candidate.tuning == running else "restart on {}"
            is_fetched = step.fetch and candidate is step.candidates[-1]
            text = condition + ("download the draft, and " if is_fetched else "") + action
            yield f"{text[0].upper()}{text[1:]}.".format(name)
            running = candidate.tuning
        if trials and step is trials[-1] and speculation.num_speculative_tokens == "auto":
            yield "Try other depths, while one is predicted to be faster and restarts are left."


def _ignore_holds(state: State, obs: Observation, running: Tuning) -> Situation:
    """As if nothing held the run up: `plan` says separately what does."""
    obs = replace(
        obs,
        config=obs.config.model_copy(update={"paused": False}),
        unit=replace(obs.unit, state="up", edited=False, kept=None),
        retry=obs.retry if obs.release is None else "the retry that ends a release",
        release=None,
    )
    if not state.live.health.answering:
        # What is free while vLLM is down says nothing of its headroom.
        obs = replace(obs, device=replace(obs.device, memory_available_gib=None))
    state = replace(end_trial(state), running=Running(obs.unit.invocation, running))
    return describe_situation(replace(open_run(state, obs), live=state.live), obs)


def _judge_rules(situation: Situation, forecast: Forecast) -> Forecast | CheckModels:
    config = situation.config
    if config.speculation.enabled is None:
        speculation = config.speculation.model_copy(update={"enabled": True})
        config = config.model_copy(update={"speculation": speculation})
        situation = replace(situation, config=config)
    checks = check_service(situation)
    if situation.unmanageable or not config.speculation.enabled:
        return replace(forecast, checks=tuple(checks))
    options = find_options(situation)
    if isinstance(options, CheckModels):
        return options
    if config.speculation.is_open:
        options.sort(key=lambda option: option.refusal is not None)
    return replace(
        forecast,
        checks=(*checks, *check_baseline(situation)),
        options=tuple((each, open_option(situation, each).tuning.depth) for each in options),
    )


def _count_restarts(
    situation: Situation, forecast: Forecast, candidates: tuple[Candidate, ...]
) -> Forecast:
    last, most = candidates[-1], situation.config.service.max_restarts
    kept = situation.count_restarts(candidates, and_back=False)
    rejected = kept + 1
    if last.purpose != "apply" and last.tuning == situation.kept_tuning:
        # It is judged once the baseline is measured, and only the unit's own comes back regardless.
        is_own = last.tuning.speculative == situation.own.speculative
        rejected = kept if is_own else max(1, kept - 1)
    # Any start with speculation may need its share adjusted, so only the budget bounds it.
    if last.purpose == "apply":
        # Switching off is not held to the budget.
        is_off = situation.config.speculation.enabled is False
        most = kept + 2 if is_off else min(most, kept + 2)
    return replace(
        forecast,
        after=last.tuning,
        restarts_if_kept=kept,
        restarts_if_rejected=rejected,
        restarts_at_most=most,
    )
