"""What the status says, at each point of a run and in each kind of trouble."""

from dataclasses import replace
from itertools import groupby

import pytest

from jetspec.core.warnings import find_proof
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning
from tests.core.driver import Driver
from tests.core.scenario import EAGLE, HEAD, NGRAM, find_warning, list_restarts, settle
from tests.core.world import START_SECONDS, World

BAD_FILE = Finding(Reason.INVALID_CONFIG, "Line 3 is wrong.", "Fix it.")
REFUSED = Finding(Reason.UNIT_NOT_MANAGEABLE, "It runs a wrapper.", "Opt in.")


def describe(summary):
    return summary.phase, summary.health, summary.finding.reason.value


def follow(driver):
    """Each summary until it settles, less the moments between steps."""
    seen = []
    driver.run_until(lambda: seen.append(describe(driver.summary)) or seen[-1][0] == "settled")
    return [each for each, _ in groupby(e for e in seen if e != ("measuring", 0, "Preparing"))]


def test_a_rejection_step_by_step():
    assert follow(Driver(World({HEAD: "slow"}), speculation=EAGLE)) == [
        ("measuring", 0, "Measuring"),
        ("restarting", 0, "Starting"),
        ("measuring", 0, "Measuring"),
        ("reverting", 1, "NoGain"),
        ("settled", 1, "NoGain"),
    ]


def test_the_off_switch_step_by_step():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.edit(speculation={"enabled": False})
    assert follow(driver) == [
        ("restarting", 0, "Starting"),
        ("measuring", 0, "Measuring"),
        ("settled", 0, "Applied"),
    ]


def test_coming_back_to_the_units_own_winner_is_planned_work():
    own = Tuning({"method": "mtp", "num_speculative_tokens": 1}, 0.8)
    steps = follow(Driver(World(own=own), speculation={"enabled": True}))
    assert {health for _, health, _ in steps} == {0}


@pytest.mark.parametrize(
    ("tables", "seen", "expected"),
    [
        ({}, {}, ("settled", 0, "Observing")),
        ({"paused": True}, {}, ("paused", 0, "Paused")),
        ({}, {"config_error": BAD_FILE}, ("settled", 1, "InvalidConfig")),
        ({}, {"config_error": BAD_FILE, "has_config": False}, ("settled", 1, "InvalidConfig")),
        ({"paused": True}, {"config_error": BAD_FILE}, ("paused", 1, "InvalidConfig")),
        ({}, {"unmanageable": REFUSED}, ("settled", 0, "Observing")),
        ({"speculation": EAGLE}, {"unmanageable": REFUSED}, ("settled", 1, "UnitNotManageable")),
        ({"speculation": EAGLE}, {"release": ""}, ("settled", 1, "Released")),
    ],
)
def test_where_nothing_is_restarted(tables, seen, expected):
    driver = Driver(**tables)
    driver.seen = seen
    assert (describe(driver.settle()), list_restarts(driver)) == (expected, [])


def test_no_trial_begins_while_saves_still_come():
    driver = Driver(speculation=EAGLE)
    driver.seen = {"settling": True}
    for _ in range(20):
        driver.turn()
    assert (describe(driver.summary), driver.measured) == (("measuring", 0, "Preparing"), [])


def test_with_no_valid_file_a_kept_command_stays():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.edit()
    driver.seen = {"config_error": BAD_FILE, "has_config": False}
    assert (settle(driver), len(list_restarts(driver))) == (Reason.INVALID_CONFIG, 1)


@pytest.mark.parametrize(
    ("speculation", "expected"),
    [({}, ("settled", 0, "Observing")), (EAGLE, ("waiting", 1, "UnitEdited"))],
)
def test_an_edit_of_the_unit_matters_only_if_a_change_is_asked_for(speculation, expected):
    driver = Driver(speculation=speculation)
    settle(driver)
    driver.world.edit_unit(restart=False)
    assert describe(driver.settle()) == expected


def test_an_edit_of_the_unit_that_is_undone_loses_nothing():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.world.edit_unit(restart=False)
    settle(driver)
    driver.world.files -= 1
    assert (settle(driver), len(driver.measured)) == (Reason.PASSED, 2)
    assert driver.world.kept[0].tuning.model == HEAD


def test_a_server_that_someone_else_starts_or_that_crashes():
    driver = Driver(World(restarts_itself=True))
    settle(driver)
    driver.world.start()
    assert follow(driver) == [("waiting", 1, "Starting"), ("settled", 0, "Observing")]
    driver.world.crash()
    driver.turn()
    assert follow(driver) == [("waiting", 2, "NotServing"), ("settled", 0, "Observing")]
    driver.world.stop()
    assert follow(driver) == [("settled", 2, "UnitStopped")]


def test_a_server_that_never_answers_is_down_after_the_start_timeout():
    driver = Driver(World({0.8: "never_ready"}))
    assert follow(driver) == [("waiting", 1, "Starting"), ("settled", 2, "NotServing")]
    assert driver.world.now > driver.config.service.start_timeout


def test_a_full_disk_is_a_refusal_and_then_lifts():
    driver = Driver(speculation=EAGLE)
    driver.disk_full = True
    assert (settle(driver), list_restarts(driver)) == (Reason.STORAGE_FAILED, [])
    assert find_warning(driver, Reason.STORAGE_FAILED)
    driver.disk_full = False
    assert settle(driver) is Reason.PASSED


def test_a_new_agent_does_not_settle_on_a_refusal_that_has_lifted():
    driver = Driver(speculation=EAGLE)
    driver.disk_full = True
    assert settle(driver) is Reason.STORAGE_FAILED
    driver.saved, driver.disk_full = driver.state, False
    driver.kill_agent()
    driver.run_until(lambda: driver.summary.phase == "settled")
    assert driver.summary.finding.reason is Reason.PASSED


def test_a_proof_counts_only_for_what_runs_under_its_conditions():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    obs = driver.observe()
    assert find_proof(driver.state, obs).gain == 0.6
    assert find_proof(driver.state, replace(obs, prompts_digest="other")) is None
    assert find_proof(driver.state, replace(obs, unit=replace(obs.unit, state="dead"))) is None


def test_the_totals_count_each_restart_and_its_outage():
    driver = Driver(World({HEAD: "slow"}), speculation=EAGLE)
    settle(driver)
    assert driver.state.restarts_total == driver.state.run.restarts == 2
    assert 2 * START_SECONDS <= driver.state.outage_seconds_total <= 2 * (START_SECONDS + 62)


def test_generation_follows_every_save_and_a_run_only_a_change_of_meaning():
    driver = Driver(speculation={"method": "ngram"})
    settle(driver)
    generation = driver.state.generation
    driver.edit(speculation={"method": "mtp"}, verify={"watch_interval": 30})
    settle(driver)
    assert (driver.state.generation, driver.state.run.id) == (generation + 1, 1)


def test_the_record_of_a_run_has_the_verdict_on_an_incumbent_that_the_file_rules_out():
    own = Tuning({"method": "mtp", "num_speculative_tokens": 1}, 0.8)
    driver = Driver(World(own=own), speculation=NGRAM)
    settle(driver)
    assert [verdict.tuning.method for verdict in driver.state.run.verdicts] == ["mtp", "ngram"]


def test_an_invalid_file_is_reported_before_a_missing_unit():
    driver = Driver()
    settle(driver)
    driver.seen = {"unit": replace(driver.world.view(), state="missing")}
    assert settle(driver) is Reason.UNIT_NOT_FOUND
    driver.seen["config_error"] = BAD_FILE
    assert settle(driver) is Reason.INVALID_CONFIG


@pytest.mark.parametrize("tables", [{}, {"speculation": NGRAM}])
def test_an_edit_of_the_unit_holds_up_whatever_jetspec_has_yet_to_do(tables):
    """That is a change that is asked for, or the removal of one that no longer is."""
    driver = Driver() if tables else Driver(speculation=EAGLE)
    settle(driver)
    driver.world.edit_unit(restart=False)
    driver.edit(**tables)
    assert settle(driver) is Reason.UNIT_EDITED
