"""`jetspec plan` says what the run then does."""

import random
from dataclasses import replace

import pytest

from jetspec.core.facts import ModelReport
from jetspec.core.forecast import forecast_run
from jetspec.core.state.effects import CheckModels
from jetspec.core.state.observation import Done
from jetspec.core.unit.tracking import track_world
from jetspec.reasons import Reason
from jetspec.tuning import Tuning
from tests.core.driver import Driver
from tests.core.scenario import EAGLE, HEAD, NGRAM, settle
from tests.core.world import FATES, START_FAILURES, World

MTP = Tuning({"method": "mtp", "num_speculative_tokens": 1}, 0.8)
ON, OFF = {"speculation": EAGLE}, {"speculation": {"enabled": False}}
NOON = {"service": {"restart_window": "12:00-13:00"}}


def forecast(own, before, after, fates=None):
    driver = Driver(World(fates, own), **before)
    settle(driver)
    driver.edit(**after)
    obs = driver.observe()
    state = track_world(replace(driver.state, live=replace(driver.state.live, reports={})), obs)
    if isinstance(work := forecast_run(state, obs), CheckModels):
        reports = tuple(ModelReport(model, "local") for model in work.models)
        state = track_world(state, replace(obs, done=Done(work, reports=reports)))
    return forecast_run(state, obs), driver


@pytest.mark.parametrize(
    ("own", "before", "after", "if_kept", "if_rejected"),
    [
        (None, {}, ON, 1, 2),
        (None, {}, {"memory": {"gpu_memory_utilization": 0.7}}, 1, 2),
        (None, ON, OFF, 1, 2),
        (None, ON, {"speculation": NGRAM}, 1, 2),
        (None, ON, {**ON, "service": {"max_restarts": 5}}, 0, 0),
        (None, ON, {**ON, "verify": {"min_throughput_gain": 0.7}}, 1, 1),
        (None, ON, {**ON, "workload": {"concurrency": 2}}, 0, 1),
        (MTP, {}, ON, 2, 3),
        (MTP, {}, {"speculation": {"enabled": True}}, 2, 2),
    ],
)
def test_the_command_and_the_restarts(own, before, after, if_kept, if_rejected):
    plan, driver = forecast(own, before, after)
    starts = len(driver.world.starts)
    assert plan.before == driver.world.process.tuning
    assert (plan.restarts_if_kept, plan.restarts_if_rejected) == (if_kept, if_rejected)
    settle(driver)
    assert (plan.after, if_kept) == (driver.world.process.tuning, len(driver.world.starts) - starts)
    assert if_kept <= plan.restarts_at_most


def test_a_remembered_rejection_is_the_outcome():
    plan, _ = forecast(None, ON, {**ON, "service": {"max_restarts": 5}}, {HEAD: "slow"})
    assert (plan.outcome.finding.reason, plan.restarts_at_most) == (Reason.NO_GAIN, 0)


@pytest.mark.parametrize(
    ("before", "after", "waits"), [({}, ON, True), (ON, OFF, False), ({}, {}, False)]
)
def test_the_window_holds_up_all_but_the_off_switch(before, after, waits):
    plan, _ = forecast(None, before, {**after, **NOON})
    assert (plan.closed_window is not None) == waits


def test_the_options_are_shown_though_speculation_is_not_asked_for():
    plan, _ = forecast(MTP, {}, {})
    usable = [(option.method, depth) for option, depth in plan.options if not option.refusal]
    assert (usable, plan.outcome.finding.reason) == ([("mtp", 1), ("ngram", 5)], Reason.OBSERVING)


def test_the_steps_are_those_that_the_run_then_takes():
    drafts = {**EAGLE, "model": [HEAD, "example/small"], "num_speculative_tokens": 3}
    after = {"speculation": drafts, "memory": {"gpu_memory_utilization": 0.7}}
    plan, driver = forecast(None, {}, after, {HEAD: "rejected", "example/small": "slow"})
    settle(driver)
    for step, tuning in zip(plan.steps, driver.world.starts, strict=True):
        assert tuning.describe() in step and (tuning.model or "") in step


@pytest.mark.parametrize("seed", range(100))
def test_no_run_takes_more_restarts_than_the_most_foretold(seed):
    draw = random.Random(seed)
    own = draw.choice([Tuning(None, 0.8), MTP])
    wishes = [{}, ON, OFF, {"speculation": NGRAM}, {"speculation": {"enabled": True}}]

    def choose_file():
        share = draw.choice([{}, {"memory": {"gpu_memory_utilization": draw.choice([0.6, 0.7])}}])
        return {**draw.choice(wishes), **share, "service": {"max_restarts": draw.randint(2, 6)}}

    before, after = choose_file(), choose_file()

    def choose_fate(tuning):
        fate = random.Random(f"{seed}{tuning.speculative or tuning.share}").choice(FATES)
        if tuning.speculative:
            return "fast" if tuning.method == own.method else fate
        may_fail = tuning != own and after.get("speculation") == OFF["speculation"]
        return fate if may_fail and fate in START_FAILURES else "plain"

    plan, driver = forecast(own, before, after, choose_fate)
    starts = len(driver.world.starts)
    settle(driver)
    assert len(driver.world.starts) - starts <= plan.restarts_at_most
