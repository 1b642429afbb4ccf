"""What already runs is a candidate too, and jetspec's own choice must beat it."""

import pytest

from jetspec.core.drafts.catalogue import Catalogue, CatalogueEntry
from jetspec.reasons import Reason
from jetspec.tuning import Tuning
from tests.core.driver import Driver
from tests.core.scenario import EAGLE, HEAD, NGRAM, OWN, find_warning, list_restarts, settle
from tests.core.world import World

AUTO = {"enabled": True}
DRAFT = "/data/dflash"
DFLASH = Tuning(
    {"method": "dflash", "model": DRAFT, "num_speculative_tokens": 15, "moe_backend": "triton"}, 0.8
)
BACK = ("dflash", 15, 0.8)


def run_auto(fates, own=DFLASH, **tables):
    """The served model has one published draft, an EAGLE-3 head."""
    world = World(lambda tuning: fates.get(tuning.method, "plain"), own)
    driver = Driver(world, speculation=AUTO, **tables)
    driver.seen = {"catalogue": Catalogue((CatalogueEntry("eagle3", HEAD, (world.model,)),))}
    return driver


def test_the_units_own_setting_wins_with_no_drop_in():
    driver = run_auto({"dflash": "fast", "eagle3": "marginal"})
    assert settle(driver) is Reason.PASSED
    assert list_restarts(driver) == [OWN, ("eagle3", 5, 0.8), BACK]
    assert driver.world.kept is None
    assert driver.state.run.outcome.verdict.verification.throughput_gain == 0.6


def test_a_faster_method_replaces_the_units_own():
    driver = run_auto({"dflash": "fast", "eagle3": "faster"})
    assert settle(driver) is Reason.PASSED
    assert list_restarts(driver) == [OWN, ("eagle3", 5, 0.8)]


def test_a_tie_goes_to_what_ran():
    driver = run_auto({"dflash": "fast", "eagle3": "fast"})
    assert (settle(driver), driver.world.process.tuning) == (Reason.PASSED, DFLASH)


def test_what_runs_is_measured_before_any_restart():
    driver = run_auto({"dflash": "faster", "eagle3": "fast"})
    driver.run_until(lambda: len(driver.world.starts) > 1)
    assert driver.measured == [DFLASH]


def test_a_pass_is_not_kept_in_place_of_a_faster_command_that_fails_under_load():
    driver = run_auto({"dflash": "overloaded", "eagle3": "fast"}, service={"max_restarts": 3})
    driver.world.shown = {"version": "0.20.2"}  # It has no batch limit to try first.
    assert settle(driver) is Reason.LOAD_REGRESSION
    assert list_restarts(driver) == [OWN, ("eagle3", 5, 0.8), BACK]
    assert (driver.world.process.tuning, driver.world.kept) == (DFLASH, None)


def test_a_new_share_does_not_let_a_slower_method_in():
    fates = {"dflash": "faster", "eagle3": "fast"}
    driver = run_auto(fates, memory={"gpu_memory_utilization": 0.7})
    assert settle(driver) is Reason.PASSED
    assert driver.world.process.tuning == Tuning(DFLASH.speculative, 0.65)


def test_two_restarts_are_enough_to_verify_the_units_own_setting():
    driver = run_auto({"dflash": "fast"}, service={"max_restarts": 2})
    assert (settle(driver), list_restarts(driver)) == (Reason.PASSED, [OWN, BACK])
    assert find_warning(driver, Reason.RESTART_LIMIT)


@pytest.mark.parametrize("asked", [{}, {"method": "dflash"}, {"num_speculative_tokens": 4}])
def test_the_units_extra_keys_and_draft_go_to_every_trial_of_its_method(asked):
    world = World(lambda tuning: "deeper" if tuning.method == "dflash" else "plain", DFLASH)
    world.own = world.process.tuning = Tuning({**DFLASH.speculative, "num_speculative_tokens": 2})
    driver = Driver(world, speculation={**AUTO, **asked})
    assert settle(driver) is Reason.PASSED
    tried = [tuning.speculative for tuning in world.starts[1:] if tuning.speculative]
    assert {(each["model"], each["moe_backend"]) for each in tried} == {(DRAFT, "triton")}
    assert world.process.tuning.depth > 2


def test_a_method_with_no_name_in_the_unit_is_still_the_incumbent():
    own = Tuning({"model": "/data/head-eagle3", "num_speculative_tokens": 3}, 0.8)
    driver = Driver(World({own.model: "faster"}, own), speculation=AUTO)
    assert (settle(driver), driver.world.process.tuning) == (Reason.PASSED, own)


def test_a_named_method_is_kept_with_a_warning_if_it_is_slower():
    driver = Driver(World({DRAFT: "faster"}, DFLASH), speculation=NGRAM)
    assert (settle(driver), driver.world.process.tuning.method) == (Reason.PASSED, "ngram")
    driver.edit(speculation=NGRAM, service={"max_restarts": 5})
    settle(driver)
    message = find_warning(driver, Reason.SLOWER).message
    assert "32.0" in message and "84.0" in message


def test_a_named_method_that_is_faster_has_no_warning():
    driver = Driver(World({"ngram": "faster"}, DFLASH), speculation=NGRAM)
    assert (settle(driver), find_warning(driver, Reason.SLOWER)) == (Reason.PASSED, None)


def test_leaving_the_choice_to_jetspec_again_brings_the_faster_command_back():
    driver = Driver(World({DRAFT: "faster"}, DFLASH), speculation=NGRAM)
    settle(driver)
    driver.edit(speculation=AUTO)
    assert (settle(driver), list_restarts(driver)[2:]) == (Reason.PASSED, [BACK])
    assert driver.world.kept is None


def test_the_units_own_setting_is_tried_when_speculation_is_turned_on_again():
    driver = run_auto({"dflash": "faster", "eagle3": "fast"})
    driver.edit(speculation={"enabled": False})
    settle(driver)
    driver.edit(speculation=AUTO)
    assert (settle(driver), driver.world.process.tuning) == (Reason.PASSED, DFLASH)


def test_a_kept_command_is_an_incumbent_too():
    driver = Driver(World({HEAD: "faster"}), speculation=EAGLE)
    settle(driver)
    driver.edit(speculation=AUTO)
    assert (settle(driver), len(list_restarts(driver))) == (Reason.PASSED, 1)


def test_a_command_that_runs_on_without_its_drop_in_is_the_incumbent():
    driver = run_auto({"eagle3": "fast", "ngram": "faster"}, own=None)
    driver.edit(speculation=NGRAM)
    settle(driver)
    driver.release = ""
    settle(driver)
    driver.edit(speculation=AUTO, service={"max_restarts": 3})
    driver.ask_retry()
    assert (settle(driver), driver.world.kept[0].tuning.method) == (Reason.PASSED, "ngram")


def test_an_edit_of_the_unit_is_not_masked_by_its_earlier_own_setting():
    driver = Driver(World({DRAFT: "faster"}, DFLASH), speculation=AUTO)
    settle(driver)
    driver.edit(speculation=AUTO, paused=True)
    driver.world.own = Tuning(None, 0.5)
    driver.world.edit_unit(restart=True)
    settle(driver)
    assert (driver.world.kept, driver.world.process.tuning) == (None, Tuning(None, 0.5))


def test_a_kept_command_that_fails_gives_way_to_the_units_own_speculation():
    driver = Driver(World(own=DFLASH), speculation=EAGLE)
    settle(driver)
    driver.world.process.fate = "hangs"
    driver.run_until(lambda: driver.summary.phase == "reverting")
    assert (settle(driver), list_restarts(driver)[2:]) == (Reason.HUNG, [BACK])


def test_and_to_no_speculation_if_that_fails_as_well():
    driver = Driver(World(own=DFLASH), speculation=EAGLE)
    settle(driver)
    driver.world.fates.update({HEAD: "rejected", DRAFT: "rejected"})
    driver.world.start()
    driver.run_until(lambda: driver.summary.phase == "reverting")
    assert (settle(driver), list_restarts(driver)[3:]) == (Reason.CONFIG_REJECTED, [BACK, OWN])


@pytest.mark.parametrize("own", [None, DFLASH])
def test_a_new_vllm_verifies_the_kept_command_in_place(own):
    driver = Driver(World(own=own), speculation=AUTO)
    settle(driver)
    for version in ("0.33.0", "0.34.0"):
        kept, measured = driver.world.process.tuning, len(driver.measured)
        starts = driver.world.upgrade(version)
        assert (settle(driver), len(driver.world.starts)) == (Reason.PASSED, starts)
        assert driver.measured[measured:] == [kept]
        assert [change.name for change in driver.state.run.changes] == ["vllm_version"]


@pytest.mark.parametrize(
    ("fate", "reason", "restarts"),
    [("fast", Reason.PASSED, [OWN, ("eagle3", 5, 0.75)]), ("slow", Reason.NO_GAIN, [OWN])],
)
def test_a_kept_command_that_a_new_vllm_slows_is_judged_afresh(fate, reason, restarts):
    driver = Driver(World({HEAD: "faster"}), speculation=EAGLE)
    settle(driver)
    driver.world.fates[HEAD] = fate
    driver.world.upgrade("0.33.0")
    assert (settle(driver), list_restarts(driver)[2:]) == (reason, restarts)


def test_a_slow_machine_is_not_held_against_a_new_vllm():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.world.speed = 0.7
    starts = driver.world.upgrade("0.33.0")
    assert (settle(driver), len(driver.world.starts)) == (Reason.PASSED, starts)


def test_one_slow_measurement_on_a_new_vllm_is_repeated_in_place():
    driver = Driver(World({HEAD: "faster"}), speculation=EAGLE)
    settle(driver)
    starts = driver.world.upgrade("0.33.0")
    driver.world.process.fate = "fast"
    driver.run_until(lambda: len(driver.measured) == 3)
    driver.world.process.fate = "faster"
    assert (settle(driver), len(driver.world.starts)) == (Reason.PASSED, starts)


def test_a_kept_command_that_stops_passing_goes_though_another_is_asked_for():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.edit(speculation=NGRAM, workload={"output_tokens": 64})
    assert (settle(driver), driver.world.process.tuning) == (Reason.NO_GAIN, driver.world.own)
