"""Never restart a healthy server, and never call a broken one healthy."""

from dataclasses import replace

import pytest

from jetspec.core.state.effects import Measure
from jetspec.reasons import Finding, Reason
from jetspec.report.status import build_status
from tests.core.driver import Driver
from tests.core.scenario import (
    EAGLE,
    HEAD,
    NGRAM,
    OWN,
    let_pass,
    list_restarts,
    run_to_trial,
    settle,
)
from tests.core.test_summary import describe
from tests.core.test_watching import TRIAL, keep
from tests.core.world import World

PASSED = ("settled", 0, "Passed")


def is_serving(driver):
    obs = driver.last_observation
    return build_status(driver.decision, obs, None, None, (), None).serving


@pytest.mark.parametrize(
    ("mood", "expected", "serving"),
    [
        ("queue full", PASSED, 1),
        ("no metrics", PASSED, 1),
        ("asleep", ("settled", 1, "Asleep"), 0),
        ("new key", ("settled", 1, "Refusing"), 0),
        ("foreign", ("settled", 2, "NotServing"), 0),
    ],
)
@pytest.mark.parametrize("new_agent", [False, True])
def test_none_of_these_costs_a_restart_or_the_kept_command(mood, expected, serving, new_agent):
    driver = keep(service={"start_timeout": "10m"})
    driver.world.mood = mood
    if new_agent:
        driver.kill_agent()
    let_pass(driver, 60)
    assert (describe(driver.summary), is_serving(driver)) == (expected, serving)
    driver.world.mood = None
    let_pass(driver, 60)
    assert (describe(driver.summary), list_restarts(driver)) == (PASSED, [TRIAL])


def test_no_trial_begins_while_vllm_is_asleep():
    driver = Driver(speculation=EAGLE)
    driver.world.mood = "asleep"
    assert (describe(driver.settle()), driver.measured) == (("waiting", 1, "Asleep"), [])
    driver.world.mood = None
    driver.run_until(lambda: describe(driver.summary) == PASSED)


def test_sleep_in_a_trial_is_not_held_against_the_candidate():
    driver = Driver(speculation=EAGLE)
    run_to_trial(driver)
    driver.world.mood = "asleep"
    assert settle(driver) is Reason.ASLEEP
    driver.edit(speculation=EAGLE, service={"max_restarts": 5})
    assert settle(driver) is Reason.PASSED


def test_a_hang_is_seen_in_a_server_that_jetspec_has_not_changed():
    driver = Driver()
    settle(driver)
    driver.world.process.fate = "hangs"
    let_pass(driver, 60)
    assert (describe(driver.summary), list_restarts(driver)) == (("settled", 2, "NotServing"), [])


@pytest.mark.parametrize("restarts_itself", [True, False])
def test_a_failure_that_the_plain_command_shares_is_not_the_changes_fault(restarts_itself):
    driver = keep(restarts_itself=restarts_itself)
    driver.world.gpu_back_at = driver.world.now + 500
    driver.cut_power()
    driver.run_until(lambda: driver.state.kept is None)
    driver.run_until(lambda: describe(driver.summary) == PASSED)
    assert list_restarts(driver)[-2:] == [OWN, TRIAL]
    assert [change.name for change in driver.state.run.changes] == ["shared_failure"]


def test_one_that_it_does_not_share_is():
    driver = keep(restarts_itself=True)
    driver.world.fates[HEAD] = "no_gpu"
    driver.cut_power()
    let_pass(driver, 60)
    assert (settle(driver), list_restarts(driver)[-1]) == (Reason.CRASHED, OWN)


def test_a_way_back_that_systemd_will_not_load_says_why():
    driver = Driver(World({HEAD: "slow"}), speculation=EAGLE)
    run_to_trial(driver)
    full = Finding(Reason.STORAGE_FAILED, "/run is full.", "Free some.")
    driver.seen = {"blocker": full, "unit": replace(driver.world.view(), reload_needed=True)}
    driver.turn()
    assert (driver.summary.health, driver.summary.finding) == (1, full)


@pytest.mark.parametrize("crashed", [False, True])
def test_masking_the_unit_ends_a_trial(crashed):
    driver = Driver(speculation=EAGLE)
    run_to_trial(driver)
    driver.world.masked = True
    if crashed:
        driver.world.crash()
    expected = ("settled", 2, "NotServing") if crashed else ("settled", 1, "UnitNotManageable")
    assert describe(driver.settle()) == expected
    assert (driver.state.trial, driver.world.override) == (None, None)


def test_a_process_that_outlives_its_stop_is_named_and_no_command_blamed():
    driver = keep()
    driver.edit(speculation=NGRAM)
    driver.world.fates["ngram"] = "hangs"
    view = driver.world.view
    driver.run_until(lambda: len(list_restarts(driver)) == 3)
    driver.world.crash()
    driver.world.view = lambda: replace(view(), leftovers=("PID 41 (python3)",))
    assert settle(driver) is Reason.REVERT_FAILED
    assert "PID 41" in driver.summary.finding.message
    assert driver.state.kept.tuning.model == HEAD


@pytest.mark.parametrize("enabled", [False, True])
def test_a_server_that_contradicts_the_file_is_not_as_asked(enabled):
    driver = keep() if enabled else Driver(speculation={"enabled": False})
    driver.world.shown = {"speculating": not enabled}
    let_pass(driver, 60)
    assert describe(driver.summary) == ("settled", 1, "NotApplied")


def lose_dropin(driver, how):
    if how == "reinstall":
        driver.reinstall()
    else:
        driver.world.damaged = True
    driver.oracle.note_disturbance()


@pytest.mark.parametrize("how", ["reinstall", "damage"])
def test_a_drop_in_that_nobody_meant_to_remove_is_written_again(how):
    driver = keep()
    lose_dropin(driver, how)
    assert (describe(driver.settle()), list_restarts(driver)) == (PASSED, [TRIAL])
    assert driver.world.kept[0].tuning.model == HEAD and len(driver.measured) == 2


def test_if_vllm_was_started_without_it_a_run_brings_it_back_inside_the_window():
    driver = keep(service={"restart_window": "00:00-01:00"})
    driver.world.advance(7200)
    lose_dropin(driver, "reinstall")
    driver.world.start()
    driver.run_until(lambda: driver.summary.finding.reason is Reason.OUTSIDE_WINDOW)
    assert not isinstance(driver.decision.work, Measure)
    driver.minute = -driver.world.now / 60
    assert (settle(driver), list_restarts(driver)) == (Reason.PASSED, [TRIAL, OWN, TRIAL])


def test_a_start_that_only_left_no_stamp_costs_nothing():
    driver = keep()
    driver.world.start()
    driver.world.process.stamp = None
    assert (describe(driver.settle()), list_restarts(driver)) == (PASSED, [TRIAL, TRIAL])
