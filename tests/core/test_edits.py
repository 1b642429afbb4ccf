"""What an edit costs once speculation is proven, and what bounds a trial."""

import pytest

from benchmarks.edits import EDITS, count_restarts
from jetspec.core.state.effects import Fetch
from jetspec.core.warnings import find_explanation
from jetspec.reasons import Finding, Reason
from tests.core.driver import Driver
from tests.core.scenario import EAGLE, HEAD, OWN, find_warning, list_restarts, settle
from tests.core.world import World

FREE = ("a variable added to the environment file", "concurrency from 1 to 2", "longer answers")


@pytest.mark.parametrize("seed", [1001, 1002, 1026])
def test_no_ordinary_edit_costs_more_than_one_restart(seed):
    restarts = count_restarts(seed)
    assert max(restarts[name] for name in EDITS) == 1
    assert [restarts[name] for name in FREE] == [0, 0, 0]


def test_a_setting_that_no_longer_passes_is_followed_by_a_search():
    driver = Driver(World({HEAD: "deeper"}), speculation=EAGLE)
    settle(driver)
    driver.world.fates[HEAD] = "slow"
    driver.world.edit_unit(restart=True)
    driver.oracle.note_disturbance()
    assert (settle(driver), driver.world.process.tuning.speculative) == (Reason.NO_GAIN, None)


def test_a_retry_searches_again():
    driver = Driver(World({HEAD: "deeper"}), speculation=EAGLE)
    settle(driver)
    before = len(list_restarts(driver))
    driver.ask_retry()
    assert settle(driver) is Reason.PASSED
    assert OWN in list_restarts(driver)[before:]


def test_switching_off_reports_the_speed_that_was_given_up():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.edit(speculation={"enabled": False})
    assert settle(driver) is Reason.APPLIED
    assert find_explanation(driver.state, driver.observe()).gain == pytest.approx(1 / 1.6 - 1)
    assert not find_warning(driver, Reason.SLOWER)


def test_a_watchdog_cannot_keep_a_trial_going():
    driver = Driver(speculation=EAGLE, service={"start_timeout": 600})
    driver.run_until(lambda: list_restarts(driver))
    began = driver.world.now
    while driver.state.trial:
        driver.turn()
        driver.world.start()
    assert driver.world.now - began <= 600 + 2 * 61
    assert (settle(driver), driver.world.process.tuning.speculative) == (Reason.START_TIMEOUT, None)
    assert "health check" in driver.summary.finding.hint


def test_a_start_that_takes_the_last_memory_is_ended_and_tried_lower():
    driver = Driver(speculation=EAGLE)
    driver.free_gib = lambda tuning: 0.3 if tuning.share == 0.75 else 20.0
    assert settle(driver) is Reason.PASSED
    assert [share for *_, share in list_restarts(driver)] == [0.75, 0.7]
    assert all(tuning.share != 0.75 for tuning in driver.measured)


def test_a_trial_that_could_not_be_measured_in_time_is_not_begun():
    driver = Driver(speculation=EAGLE, service={"trial_timeout": 60})
    assert (settle(driver), list_restarts(driver)) == (Reason.TRIAL_TIMEOUT, [])
    driver.edit(speculation=EAGLE, service={"trial_timeout": 600})
    assert settle(driver) is Reason.PASSED


def test_a_download_that_fails_is_tried_ever_more_rarely():
    driver = Driver(speculation=EAGLE)
    driver.reports = {HEAD: "remote"}
    driver.fetch_problem = Finding(Reason.DRAFT_UNAVAILABLE, "The disk is full.", "Free some.")
    fetches = 0
    while driver.world.now < 86400:
        driver.turn()
        fetches += isinstance(driver.decision.work, Fetch)
        driver.world.advance(200 * (driver.summary.phase == "settled"))
    assert 4 <= fetches <= 8
