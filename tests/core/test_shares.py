"""The memory share that each start is given, in whole runs of the real core."""

import pytest

from jetspec.reasons import Reason
from jetspec.tuning import Tuning
from tests.core.driver import Driver
from tests.core.scenario import EAGLE, HEAD, OWN, find_warning, list_restarts, settle
from tests.core.world import World


@pytest.mark.parametrize(
    ("own", "memory", "share"),
    [
        (Tuning(None, 0.8), {"gpu_memory_utilization": 0.7}, 0.65),
        (Tuning(None, 0.8), {"draft_reserve": 0.1}, 0.7),
        (Tuning(None, None), {}, 0.85),
        (Tuning({"method": "mtp", "num_speculative_tokens": 1}, 0.6), {}, 0.6),
    ],
)
def test_the_share_is_derived_and_never_ratchets(own, memory, share):
    driver = Driver(World(own=own), speculation=EAGLE, memory=memory)
    settle(driver)
    driver.edit(speculation={**EAGLE, "num_speculative_tokens": 4}, memory=memory)
    assert settle(driver) is Reason.PASSED
    assert list_restarts(driver)[-2:] == [("eagle3", 5, share), ("eagle3", 4, share)]


def fit_between(least, most, draft=HEAD):
    def find_fate(tuning):
        if tuning.model != draft:
            return "fast" if tuning.speculative else "plain"
        return "too_low" if tuning.share < least else "too_high" if tuning.share > most else "fast"

    return World(find_fate)


@pytest.mark.parametrize(
    ("least", "most", "shares", "reason"),
    [
        (0, 0.66, [0.75, 0.7, 0.65], Reason.PASSED),
        (0.78, 1, [0.75, 0.8], Reason.PASSED),
        (0, 0.5, [0.75, 0.7, 0.65, 0.8], Reason.OUT_OF_MEMORY),
        (0.85, 1, [0.75, 0.8, 0.8], Reason.OUT_OF_MEMORY),
    ],
)
def test_the_share_moves_the_way_the_failure_points(least, most, shares, reason):
    driver = Driver(fit_between(least, most), speculation=EAGLE)
    assert settle(driver) is reason
    assert [share for *_, share in list_restarts(driver)] == shares


def test_the_next_draft_follows_two_adjustments_with_no_way_back_between():
    driver = Driver(fit_between(0, 0.5), speculation={**EAGLE, "model": [HEAD, "example/small"]})
    assert settle(driver) is Reason.PASSED
    assert [t.model for t in driver.world.starts[1:]] == [HEAD] * 3 + ["example/small"]


@pytest.mark.parametrize(("share_fate", "last"), [("plain", [0.7]), ("too_low", [0.7, 0.8])])
def test_a_rejection_still_applies_a_new_share(share_fate, last):
    world = World({HEAD: "slow", 0.7: share_fate})
    driver = Driver(world, speculation=EAGLE, memory={"gpu_memory_utilization": 0.7})
    assert settle(driver) is Reason.NO_GAIN
    assert list_restarts(driver) == [("eagle3", 5, 0.65), *((None, None, s) for s in last)]


def test_a_share_alone_is_applied_and_taken_away_again():
    driver = Driver(memory={"gpu_memory_utilization": 0.7})
    assert settle(driver) is Reason.APPLIED
    driver.edit()
    assert settle(driver) is Reason.APPLIED
    assert list_restarts(driver) == [(None, None, 0.7), OWN]
    assert driver.world.kept is None


def test_a_share_under_kept_speculation_is_judged_against_the_stored_baseline():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.edit(speculation=EAGLE, memory={"gpu_memory_utilization": 0.7})
    assert settle(driver) is Reason.PASSED
    assert list_restarts(driver)[1:] == [("eagle3", 5, 0.65)]


OTHER = {
    "speculation": {**EAGLE, "model": "example/other"},
    "memory": {"gpu_memory_utilization": 0.5},
}


@pytest.mark.parametrize(
    ("report", "reason", "restarts"),
    [("absent", Reason.DRAFT_UNAVAILABLE, 1), ("local", Reason.NO_GAIN, 2)],
)
def test_kept_speculation_gets_the_share_though_the_new_draft_fails(report, reason, restarts):
    driver = Driver(World({"example/other": "slow"}), speculation=EAGLE)
    settle(driver)
    kept, driver.reports = driver.world.process.tuning, {"example/other": report}
    driver.edit(**OTHER)
    assert (settle(driver), len(list_restarts(driver))) == (reason, 1 + restarts)
    assert (
        driver.world.process.tuning == driver.world.kept[0].tuning == Tuning(kept.speculative, 0.45)
    )
    assert not find_warning(driver, Reason.NOT_APPLIED)
    driver.edit(**{**OTHER, "speculation": EAGLE})
    assert (settle(driver), len(list_restarts(driver))) == (Reason.PASSED, 1 + restarts)


def test_kept_speculation_gives_way_if_it_does_not_fit_the_share():
    driver = Driver(fit_between(0.7, 1), speculation=EAGLE)
    settle(driver)
    driver.edit(**{**OTHER, "speculation": EAGLE})
    assert (settle(driver), driver.world.process.tuning) == (
        Reason.OUT_OF_MEMORY,
        Tuning(None, 0.5),
    )


def test_a_share_that_no_command_fits_is_a_warning():
    driver = Driver(
        World(
            lambda tuning: (
                "too_low" if tuning.share < 0.7 else "fast" if tuning.speculative else "plain"
            )
        ),
        speculation=EAGLE,
    )
    settle(driver)
    driver.reports = {"example/other": "absent"}
    driver.edit(**OTHER)
    assert (settle(driver), driver.world.process.tuning.share) == (Reason.DRAFT_UNAVAILABLE, 0.75)
    assert find_warning(driver, Reason.OUT_OF_MEMORY) and find_warning(driver, Reason.NOT_APPLIED)


def test_a_rejected_draft_is_told_from_one_that_runs_with_the_same_method_and_depth():
    driver = Driver(World({"example/other": "slow"}), speculation=EAGLE)
    settle(driver)
    driver.edit(speculation=OTHER["speculation"])
    assert settle(driver) is Reason.NO_GAIN
    assert "example/other" in driver.summary.finding.message
