"""`enabled = true` alone: which methods and depths get a restart, and what is said of the rest."""

from dataclasses import replace

import pytest

from benchmarks import search
from jetspec.core.drafts.catalogue import Catalogue, CatalogueEntry
from jetspec.core.facts import ModelConfig
from jetspec.core.run.depth import Depths
from jetspec.core.usage import Usage
from jetspec.core.warnings import list_warnings
from jetspec.reasons import Reason
from tests.core.driver import Driver
from tests.core.scenario import OWN, find_warning, let_pass, list_restarts, settle
from tests.core.world import World

MTP, EAGLE, DFLASH = (
    CatalogueEntry(method, f"example/{method}", ("model",))
    for method in ("mtp", "eagle3", "dflash")
)


def race(fates, *entries, ceiling=0.0, **tables):
    world = World(fates if callable(fates) else lambda tuning: fates.get(tuning.method, "plain"))
    world.ngram_ceiling = ceiling
    driver = Driver(world, speculation={"enabled": True}, **tables)
    driver.seen = {"catalogue": Catalogue(entries, edition="first")}
    return driver


def list_methods(driver):
    return [method for method, *_ in list_restarts(driver)]


def upgrade(driver, *entries):
    driver.seen = {"catalogue": Catalogue(entries, edition="second")}
    driver.start_agent()
    let_pass(driver, 3600)


@pytest.mark.parametrize(
    ("fates", "ceiling", "methods"),
    [
        ({"mtp": "fast", "dflash": "faster"}, 0.0, ["mtp", "dflash"]),
        ({"mtp": "fast", "dflash": "marginal"}, 0.0, ["mtp", "dflash", "mtp"]),
        ({"mtp": "rejected", "dflash": "fast"}, 0.0, ["mtp", "dflash"]),
        # Nothing is likely to beat these.
        ({"mtp": "faster"}, 0.5, ["mtp"]),
        ({"ngram": "faster"}, 9.0, ["ngram"]),
    ],
)
def test_a_restart_goes_to_each_method_that_may_win(fates, ceiling, methods):
    driver = race(fates, MTP, DFLASH, ceiling=ceiling)
    assert (settle(driver), list_methods(driver)) == (Reason.PASSED, methods)
    assert not find_warning(driver, Reason.UNTRIED)


def test_a_second_draft_of_a_method_is_for_when_the_first_does_not_start():
    second = replace(EAGLE, model="example/second")
    for fate, restarts in (("fast", 1), ("rejected", 2)):
        driver = race(
            lambda t, fate=fate: {EAGLE.model: fate, second.model: "fast"}.get(t.model),
            EAGLE,
            second,
        )
        assert (settle(driver), list_methods(driver)) == (Reason.PASSED, ["eagle3"] * restarts)


def test_a_retry_begins_with_what_the_limit_left_untried():
    fates = {"mtp": "fast", "eagle3": "fast", "dflash": "faster"}
    driver = race(fates, MTP, EAGLE, DFLASH, service={"max_restarts": 3})
    assert (settle(driver), list_methods(driver)) == (Reason.PASSED, ["mtp", "eagle3", "mtp"])
    assert DFLASH.model in find_warning(driver, Reason.UNTRIED).message
    driver.ask_retry()
    assert (settle(driver), list_methods(driver)[3:]) == (Reason.PASSED, [None, "dflash"])


@pytest.mark.parametrize("before", [(), (MTP,)], ids=["refused", "kept"])
def test_a_draft_that_an_upgrade_brings_waits_for_a_retry(before):
    driver = race({"mtp": "fast", "dflash": "faster"}, *before)
    reason, restarts = settle(driver), list_restarts(driver)
    upgrade(driver, *before, DFLASH)
    assert (settle(driver), list_restarts(driver)) == (reason, restarts)
    assert find_warning(driver, Reason.UNTRIED)
    driver.ask_retry()
    assert (settle(driver), list_methods(driver)[-1]) == (Reason.PASSED, "dflash")
    assert not find_warning(driver, Reason.UNTRIED)


def test_a_refusal_that_outlives_an_upgrade_still_lifts_by_itself():
    driver = race({"mtp": "fast"}, MTP)
    driver.edit(speculation={"enabled": True, "method": "mtp"})
    driver.reports = {MTP.model: "absent"}
    assert settle(driver) is Reason.DRAFT_UNAVAILABLE
    upgrade(driver, MTP)
    driver.reports = {}
    let_pass(driver, 3600)
    assert (settle(driver), list_methods(driver)) == (Reason.PASSED, ["mtp"])


def test_the_share_that_one_draft_needed_is_given_to_the_next():
    def tell_fate(tuning):
        return "plain" if not tuning.method else "too_low" if tuning.share < 0.8 else "fast"

    driver = race(tell_fate, MTP, EAGLE)
    settle(driver)
    assert list_restarts(driver)[:3] == [("mtp", 3, 0.75), ("mtp", 3, 0.8), ("eagle3", 5, 0.8)]


def test_a_block_that_does_not_fit_in_memory_is_halved():
    driver = race(
        lambda t: "plain" if not t.method else "too_high" if t.depth > 8 else "fast", DFLASH
    )
    assert settle(driver) is Reason.PASSED
    assert list_restarts(driver) == [("dflash", 15, 0.75), ("dflash", 7, 0.7)]


@pytest.mark.parametrize(
    ("entry", "config", "first", "depths"),
    [
        (MTP, ModelConfig("mtp", mtp_layers=2), 2, Depths(multiple=2)),
        (replace(DFLASH, method="dspark"), ModelConfig("dspark", block=7), 4, Depths(block=7)),
    ],
)
def test_the_search_keeps_to_the_depths_that_a_draft_has(entry, config, first, depths):
    driver = race({entry.method: "deeper"}, entry)
    driver.configs = {entry.model: config}
    assert settle(driver) is Reason.PASSED
    tried = [depth for _, depth, _ in list_restarts(driver)]
    assert tried[0] == first < tried[1]
    assert all(map(depths.allows, tried))


def test_a_block_is_searched_downward():
    driver = race({"dflash": "deeper"}, DFLASH)
    driver.configs = {DFLASH.model: ModelConfig("dflash", block=31)}
    settle(driver)
    first, second = (depth for _, depth, _ in list_restarts(driver)[:2])
    assert first == 31 > second


@pytest.mark.parametrize(("method", "blamed"), [("eagle3", True), ("ngram", False)])
def test_acceptance_near_zero_is_put_down_to_the_draft(method, blamed):
    driver = race({method: "slow"}, EAGLE)
    driver.edit(speculation={"enabled": True, "method": method})
    measure, counts = (
        driver.world.measure,
        Usage(
            drafts=500,
            draft_tokens=2500,
            accepted_tokens=10,
            accepted_per_position=(10, 0, 0, 0, 0),
            generated_tokens=522,
            requests=12,
        ),
    )
    driver.world.measure = lambda work: replace(measure(work), acceptance=work.baseline and counts)
    assert (settle(driver), list_restarts(driver)[-1]) == (Reason.NO_GAIN, OWN)
    assert ("workload.prompts" not in driver.summary.finding.hint) == blamed


def test_the_version_is_not_forgotten_while_vllm_restarts():
    driver = race({"mtp": "fast"}, MTP)
    driver.run_until(lambda: driver.summary.phase == "restarting" and len(driver.world.starts) > 1)
    driver.turn()
    assert driver.state.live.health.facts is None
    warnings = list_warnings(driver.state, driver.last_observation)
    assert Reason.WRONG_RUNTIME not in [each.reason for each in warnings]


def test_the_search_meets_its_target_on_the_published_sweeps():
    assert search.report_sweeps()
