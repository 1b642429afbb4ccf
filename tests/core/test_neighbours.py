"""Hooks, the turn that instances take, and the export, against the real core."""

import pytest

from jetspec.core.export import find_success, pin_kept
from jetspec.reasons import Reason, Refusal
from tests.core.driver import Driver
from tests.core.hooks import HOOKS, TURN_SECONDS
from tests.core.scenario import EAGLE, HEAD, NGRAM, OWN, let_pass, list_restarts, settle
from tests.core.world import World

FIXED = {**NGRAM, "num_speculative_tokens": 3}
TRIED = ("ngram", 3, 0.8)


def hooked(fate="fast", manner="allows", speculation=FIXED, **tables):
    driver = Driver(World({"ngram": fate}), speculation=speculation, hooks=HOOKS, **tables)
    driver.runner.manner = manner
    return driver


@pytest.mark.parametrize(
    ("fate", "calls"),
    [
        ("fast", ["trial", "serving"]),
        ("slow", ["trial", "serving"]),
        ("rejected", ["trial", "serving"]),
    ],
)
def test_the_hooks_enclose_all_the_restarts_of_a_run(fate, calls):
    driver = hooked(fate)
    settle(driver)
    assert driver.runner.calls == calls
    assert list_restarts(driver) == ([TRIED] if fate == "fast" else [TRIED, OWN])


@pytest.mark.parametrize(
    ("manner", "reason", "restarts"),
    [("allows", Reason.PASSED, [TRIED]), ("refuses", Reason.DEFERRED, [])],
)
def test_a_hook_that_is_added_just_before_a_restart_is_asked(manner, reason, restarts):
    driver = Driver(World({"ngram": "fast"}), speculation=FIXED)
    driver.runner.manner = manner
    driver.run_until(lambda: driver.state.trial and driver.state.trial.candidate.tuning.speculative)
    driver.edit(speculation=FIXED, hooks=HOOKS)
    assert (settle(driver), list_restarts(driver)) == (reason, restarts)
    assert driver.runner.calls[0] == "trial" and not driver.world.override


def test_after_restart_is_told_when_nothing_serves():
    driver = hooked("rejected")
    driver.world.fates[0.8] = "rejected"
    assert settle(driver) is Reason.REVERT_FAILED
    assert driver.runner.calls == ["trial", "down"]


@pytest.mark.parametrize("manner", ["refuses", "hangs"])
def test_a_trial_waits_and_asks_once_an_interval(manner):
    driver = hooked(manner=manner, verify={"watch_interval": 600})
    assert (settle(driver), driver.summary.phase) == (Reason.DEFERRED, "waiting")
    until = driver.world.now + 3600
    driver.run_until(lambda: driver.world.now >= until)
    assert set(driver.runner.calls) == {"trial"} and 5 <= len(driver.runner.calls) <= 7
    assert (driver.summary.finding.reason, list_restarts(driver)) == (Reason.DEFERRED, [])
    driver.runner.manner = "allows"
    assert (settle(driver), list_restarts(driver)) == (Reason.PASSED, [TRIED])


def test_a_search_asks_once_and_gives_the_all_clear_after_its_last_restart():
    driver = hooked("deeper", speculation=NGRAM)
    driver.run_until(lambda: "serving" in driver.runner.calls)
    restarts = list_restarts(driver)
    assert (settle(driver), list_restarts(driver)) == (Reason.PASSED, restarts)
    assert len(restarts) > 1 and driver.runner.calls == ["trial", "serving"]


def test_a_hook_holds_back_the_removal_of_a_command_that_no_longer_passes():
    driver = hooked()
    settle(driver)
    driver.runner.manner = "refuses"
    driver.edit(speculation=FIXED, hooks=HOOKS, verify={"min_throughput_gain": 0.7})
    assert (settle(driver), list_restarts(driver)) == (Reason.DEFERRED, [TRIED])
    driver.runner.manner = "allows"
    assert (settle(driver), list_restarts(driver)) == (Reason.MARGINAL, [TRIED, OWN])
    assert driver.runner.calls[-2:] == ["trial", "serving"]


@pytest.mark.parametrize("manner", ["refuses", "hangs"])
def test_a_kept_command_that_fails_goes_within_one_timeout(manner):
    driver = hooked()
    settle(driver)
    driver.runner.manner = manner
    driver.world.crash()
    driver.turn()
    ended = driver.last_observation.now
    driver.run_until(lambda: list_restarts(driver) == [TRIED, OWN])
    assert driver.world.process.started_at - ended <= HOOKS["timeout"] + TURN_SECONDS + 2


def test_a_hook_cannot_refuse_the_off_switch():
    driver = hooked()
    settle(driver)
    driver.runner.manner = "refuses"
    driver.edit(speculation={"enabled": False}, hooks=HOOKS)
    assert (settle(driver), list_restarts(driver)) == (Reason.APPLIED, [TRIED, OWN])


def test_a_server_that_never_falls_idle_is_resumed_and_not_asked_about_again():
    driver = hooked(verify={"source": "benchmark"})
    driver.world.busy, driver.world.crowds = True, False
    assert settle(driver) is Reason.BUSY
    let_pass(driver, 600)
    assert (driver.runner.calls, list_restarts(driver)) == (["trial", "cancelled"], [])
    driver.world.busy = False
    assert settle(driver) is Reason.PASSED
    assert driver.runner.calls[2:] == ["trial", "serving"]


def test_nothing_is_measured_while_it_is_another_instances_turn():
    driver = hooked()
    driver.seen = {"other_trial": "jetspec@vlm.service"}
    driver.run_until(lambda: driver.summary.finding.reason is Reason.DEFERRED)
    let_pass(driver, 600)
    assert (driver.measured, driver.runner.calls) == ([], [])
    driver.seen = {}
    assert settle(driver) is Reason.PASSED

    driver.seen = {"other_trial": "jetspec@vlm.service"}
    driver.edit(speculation={"enabled": False})
    driver.run_until(lambda: list_restarts(driver) == [TRIED, OWN])


def export(driver, tables):
    find_success(driver.state, driver.observe())
    pins = pin_kept(driver.state, driver.observe())
    merged = {name: {**tables.get(name, {}), **pins.get(name, {})} for name in {*tables, *pins}}
    return {name: {k: v for k, v in keys.items() if v is not None} for name, keys in merged.items()}


def needs_less(tuning):
    return "plain" if not tuning.speculative else "too_high" if tuning.share > 0.72 else "deeper"


def needs_more(tuning):
    return "plain" if not tuning.speculative else "too_low" if tuning.share < 0.8 else "deeper"


SEARCHES = {
    "a depth": (lambda: World({HEAD: "deeper"}), EAGLE),
    "a second draft": (lambda: World({HEAD: "no_draft"}), {**EAGLE, "model": [HEAD, "a/b"]}),
    "a batch limit": (lambda: World({HEAD: "overloaded"}), EAGLE),
    "a lower share": (lambda: World(needs_less), EAGLE),
    "a higher share": (lambda: World(needs_more), EAGLE),
    "a lower share with no weights": (lambda: World(needs_less), NGRAM),
}


@pytest.mark.parametrize(("make_world", "speculation"), SEARCHES.values(), ids=SEARCHES)
def test_an_export_takes_another_device_to_the_same_command_in_one_restart(make_world, speculation):
    canary = Driver(make_world(), speculation=speculation)
    assert settle(canary) is Reason.PASSED and len(list_restarts(canary)) > 1
    tables = export(canary, {"speculation": speculation})

    other = Driver(make_world(), **tables)
    assert settle(other) is Reason.PASSED
    assert other.world.starts[1:] == [canary.world.process.tuning]

    starts = len(canary.world.starts)
    canary.edit(**tables)
    assert (settle(canary), len(canary.world.starts)) == (Reason.PASSED, starts)


def test_only_a_success_for_the_present_file_is_exported():
    driver = Driver(World({"ngram": "slow"}), speculation=FIXED)
    settle(driver)
    with pytest.raises(Refusal) as rejected:
        export(driver, {})
    driver.edit(speculation=EAGLE)
    with pytest.raises(Refusal) as unfinished:
        export(driver, {})
    reasons = (rejected.value.finding.reason, unfinished.value.finding.reason)
    assert reasons == (Reason.NO_GAIN, Reason.BUSY)
