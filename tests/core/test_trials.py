"""The details of a trial: its share, its timing, and what it asks of the benchmark and systemd."""

from dataclasses import replace

import pytest

from jetspec.core.drafts.options import BATCH_LIMIT
from jetspec.core.facts import Failure
from jetspec.core.state.effects import Fetch, Measure, Restart
from jetspec.reasons import Finding, Reason
from jetspec.server.failures import read_failure
from jetspec.tuning import Tuning
from tests.core.driver import Driver
from tests.core.scenario import (
    EAGLE,
    HEAD,
    NGRAM,
    OWN,
    find_warning,
    list_restarts,
    run_to_trial,
    settle,
)
from tests.core.world import START_FAILURES, World

TRIAL = ("eagle3", 5, 0.75)
SMALL = "example/small"


def list_shares(driver):
    return [share for *_, share in list_restarts(driver)]


@pytest.mark.parametrize(
    ("remedy", "fitting", "second"),
    [("lower", 0.617, 0.61), ("lower", 0.9, 0.7), ("raise", 0.772, 0.78), ("raise", 0.81, 0.8)],
)
def test_the_logs_own_numbers_give_the_next_share(monkeypatch, remedy, fitting, second):
    failure = Failure(Finding(Reason.OUT_OF_MEMORY, "no room", "Free some."), remedy, None, fitting)
    monkeypatch.setitem(START_FAILURES, "too_high", failure)
    world = World(lambda t: "too_high" if t.share == 0.75 else "fast" if t.method else "plain")
    driver = Driver(world, speculation=EAGLE)
    assert (settle(driver), list_shares(driver)) == (Reason.PASSED, [0.75, second])
    # That share is the one measured under a new workload too.
    driver.edit(speculation=EAGLE, workload={"output_tokens": 256})
    assert (settle(driver), list_shares(driver)[2:]) == (Reason.PASSED, [0.8, second])


@pytest.mark.parametrize(("needed_gib", "second"), [(3.0, 0.78), (7.0, 0.8), (20.0, "back")])
def test_a_short_kv_cache_gets_the_share_that_fits_or_no_second_start(
    monkeypatch, needed_gib, second
):
    log = (
        f"ValueError: To serve at least one request, ({needed_gib} GiB KV cache is needed, which "
        "is larger than the available KV cache memory (1.0 GiB)."
    )
    monkeypatch.setitem(START_FAILURES, "too_low", read_failure(log, 1, None))
    world = World(lambda t: "too_low" if t.share == 0.75 else "fast" if t.method else "plain")
    driver = Driver(world, speculation=EAGLE)  # A Thor with 128 GiB, whose own share is 0.8.
    settle(driver)
    assert list_restarts(driver) == [TRIAL, OWN if second == "back" else ("eagle3", 5, second)]


def test_a_share_that_did_not_fit_with_a_draft_is_not_tried_without(monkeypatch):
    failure = replace(START_FAILURES["too_high"], fitting_share=0.02)
    monkeypatch.setitem(START_FAILURES, "too_high", failure)
    share = {"gpu_memory_utilization": 0.95}
    driver = Driver(World({HEAD: "too_high"}), speculation=EAGLE, memory=share)
    assert (settle(driver), list_shares(driver)) == (Reason.OUT_OF_MEMORY, [0.9, 0.8])


def test_with_a_fixed_kv_cache_the_share_falls_to_whatever_is_free(monkeypatch):
    failure = replace(START_FAILURES["too_high"], fitting_share=0.02)
    monkeypatch.setitem(START_FAILURES, "too_high", failure)
    world = World(lambda t: "plain" if not t.method else "fast" if t.share == 0.02 else "too_high")
    world.fixed_kv_cache = True
    driver = Driver(world, speculation=EAGLE)
    assert (settle(driver), list_shares(driver)) == (Reason.PASSED, [0.8, 0.02])


def test_a_fixed_kv_cache_keeps_its_share_and_waits_for_no_memory():
    driver = Driver(World({HEAD: "too_low"}), speculation=EAGLE)
    driver.world.fixed_kv_cache = True
    driver.run_until(lambda: isinstance(driver.decision.effect, Restart))
    assert driver.decision.effect.share is None
    assert (settle(driver), list_shares(driver)) == (Reason.OUT_OF_MEMORY, [0.8, 0.8])


def test_each_restart_says_what_it_needs_free_and_whether_the_unit_is_dead():
    driver, restarts = Driver(World({HEAD: "rejected"}, Tuning()), speculation=EAGLE), []
    while len(restarts) < 2:
        driver.turn()
        restarts += [e for e in [driver.decision.effect] if isinstance(e, Restart)]
    assert restarts == [Restart(0.85, revive=False), Restart(0.9, revive=True)]
    settle(driver)
    assert not driver.world.prepared


@pytest.mark.parametrize(
    "asked", [{"speculation": EAGLE}, {"memory": {"gpu_memory_utilization": 0.7}}]
)
def test_a_start_that_may_work_the_next_time_is_repeated_once(asked):
    driver = Driver(World({HEAD: "profiling", 0.7: "profiling"}), **asked)
    assert settle(driver) is Reason.OUT_OF_MEMORY
    first, second, back = list_restarts(driver)
    assert (first, back) == (second, OWN)
    driver.edit(**asked, service={"max_restarts": 5})
    assert (settle(driver), len(list_restarts(driver))) == (Reason.OUT_OF_MEMORY, 3)


@pytest.mark.parametrize("shown", [{"depth": 2}, {"share": 0.5}])
def test_a_server_that_shows_other_settings_is_not_measured(shown):
    driver = Driver(speculation={**EAGLE, "model": [HEAD, SMALL]})
    driver.run_until(lambda: len(driver.world.starts) > 1)
    driver.world.shown = shown
    assert (settle(driver), list_restarts(driver)) == (Reason.NOT_APPLIED, [TRIAL, OWN])
    assert len(driver.measured) == 1


@pytest.mark.parametrize(
    ("tables", "reason"),
    [
        ({"speculation": EAGLE}, Reason.NOT_APPLIED),
        ({"memory": {"gpu_memory_utilization": 0.7}}, Reason.APPLIED),
    ],
)
def test_speculation_with_no_flag_matters_only_if_the_file_speaks_of_it(tables, reason):
    driver = Driver(**tables)
    driver.world.shown = {"speculating": True}
    assert settle(driver) is reason


def test_the_benchmark_gets_a_baseline_only_for_a_candidate():
    driver, asked = Driver(World({HEAD: "slow"}), speculation=EAGLE), {}
    driver.edit(speculation=EAGLE, memory={"gpu_memory_utilization": 0.7})
    while driver.summary is None or driver.summary.phase != "settled":
        driver.turn()
        if isinstance(work := driver.decision.work, Measure):
            asked[work.trial_started_at] = (work.baseline is not None, work.soundness_only)
    assert list(asked.values()) == [(False, False), (True, False), (True, True)]


@pytest.mark.parametrize(("busy", "reason"), [(False, Reason.PASSED), (True, Reason.TRIAL_TIMEOUT)])
def test_measuring_in_place_has_a_time_limit_only_while_it_is_held_up(busy, reason):
    driver = Driver(speculation=EAGLE, service={"trial_timeout": "5m"})
    driver.run_until(lambda: isinstance(driver.decision.work, Measure))
    driver.world.busy, driver.work = busy, (driver.decision.work, driver.world.now + 600)
    driver.run_until(lambda: driver.summary.phase == "settled")
    assert (driver.summary.finding.reason, len(list_restarts(driver))) == (reason, not busy)


def test_an_abort_while_the_incumbent_is_measured_leaves_it_kept_and_measurable():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.edit(speculation=NGRAM)
    driver.run_until(lambda: driver.state.trial)
    driver.abort = "now"
    assert (settle(driver), list_restarts(driver)) == (Reason.ABORTED, [TRIAL])
    driver.edit(speculation=NGRAM, service={"max_restarts": 5})
    assert (settle(driver), driver.world.process.tuning.method) == (Reason.PASSED, "ngram")


def test_a_power_cut_while_the_baseline_is_measured_in_place_is_no_interruption():
    driver = Driver(speculation=EAGLE)
    driver.run_until(lambda: driver.state.trial)
    driver.cut_power()
    assert settle(driver) is Reason.PASSED


def test_the_operators_restart_starts_a_trial_over():
    driver = Driver(speculation=EAGLE)
    run_to_trial(driver)
    driver.world.start()
    assert (settle(driver), list_restarts(driver)) == (Reason.PASSED, [TRIAL, TRIAL])


def test_a_timeout_is_remembered_until_the_timeouts_change():
    driver = Driver(World({HEAD: "never_ready"}), speculation=EAGLE)
    settle(driver)
    driver.world.fates.clear()
    driver.edit(speculation=EAGLE, service={"max_restarts": 5})
    assert settle(driver) is Reason.START_TIMEOUT
    driver.edit(speculation=EAGLE, service={"start_timeout": "2h"})
    assert settle(driver) is Reason.PASSED


@pytest.mark.parametrize(("timed", "reason"), [(False, "OutsideWindow"), (True, "Passed")])
def test_a_short_window_is_enough_once_a_start_has_been_timed(timed, reason):
    driver = Driver(speculation=EAGLE if timed else {})
    settle(driver)
    driver.minute = 12 * 60 - driver.world.now / 60
    driver.edit(speculation=NGRAM, service={"restart_window": "12:00-12:17"})
    assert settle(driver).value == reason
    assert timed or driver.summary.finding.hint


def test_a_new_power_mode_needs_a_new_baseline_for_the_next_candidate():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.device = replace(driver.device, power_mode="MODE_30W")
    driver.edit(speculation=NGRAM)
    assert (settle(driver), list_restarts(driver)[1:]) == (Reason.PASSED, [OWN, ("ngram", 5, 0.8)])


def test_headroom_is_reckoned_for_the_share_that_is_asked_for_now():
    driver = Driver(World(own=Tuning({"method": "mtp"}, 0.8)), speculation=EAGLE)
    driver.free_gib = lambda tuning: 1.0
    assert (settle(driver), len(list_restarts(driver))) == (Reason.LOW_MEMORY, 2)
    driver.edit(speculation=EAGLE, memory={"gpu_memory_utilization": 0.7})
    assert settle(driver) is Reason.PASSED


@pytest.mark.parametrize(
    ("problem", "kept"), [(Reason.DRAFT_UNAVAILABLE, SMALL), (Reason.DRAFT_NOT_FETCHED, HEAD)]
)
def test_a_download_that_fails_rules_out_its_draft_only_if_vllms_would_too(problem, kept):
    driver = Driver(speculation={**EAGLE, "model": [HEAD, SMALL]})
    driver.reports[HEAD], driver.fetch_problem = "remote", Finding(problem, "It failed.", "See.")
    driver.run_until(lambda: isinstance(driver.decision.work, Fetch))
    assert len(driver.measured) == 1
    assert (settle(driver), driver.world.process.tuning.model) == (Reason.PASSED, kept)
    assert find_warning(driver, problem)


def test_a_list_of_drafts_ends_at_the_first_that_is_measured():
    driver = Driver(World({HEAD: "slow"}), speculation={**EAGLE, "model": [HEAD, SMALL]})
    assert (settle(driver), list_restarts(driver)) == (Reason.NO_GAIN, [TRIAL, OWN])


@pytest.mark.parametrize(
    ("speculation", "ceiling", "reason"),
    [({}, 0.2, Reason.NO_DRAFT), ({}, 0.4, Reason.PASSED), (NGRAM, 0.2, Reason.PASSED)],
)
def test_ngram_is_passed_over_where_it_could_not_pass_unless_it_is_named(
    speculation, ceiling, reason
):
    driver = Driver(speculation={"enabled": True, **speculation})
    driver.world.ngram_ceiling = ceiling
    assert settle(driver) is reason


def test_a_rescue_that_still_falls_under_load_is_the_last_trial():
    driver = Driver(World({HEAD: "overloaded"}), speculation=EAGLE)
    driver.world.batch_limit_helps = False
    assert (settle(driver), list_restarts(driver)) == (Reason.LOAD_REGRESSION, [TRIAL, TRIAL, OWN])


def test_a_batch_limit_that_was_kept_is_kept_under_a_new_workload():
    driver = Driver(World({HEAD: "overloaded"}), speculation=EAGLE)
    settle(driver)
    driver.edit(speculation=EAGLE, workload={"output_tokens": 256})
    assert (settle(driver), list_restarts(driver)[2:]) == (Reason.PASSED, [OWN, TRIAL])
    assert BATCH_LIMIT in driver.world.process.tuning.speculative


def test_an_extra_key_that_is_taken_out_of_the_file_is_taken_out_of_the_command():
    driver = Driver(speculation={**NGRAM, "extra": {"prompt_lookup_max": 9}})
    settle(driver)
    driver.edit(speculation=NGRAM)
    assert settle(driver) is Reason.PASSED
    assert driver.world.process.tuning.speculative["prompt_lookup_max"] == 4


def test_leaving_the_depth_to_jetspec_searches_on_from_the_kept_one():
    driver = Driver(World({HEAD: "deeper"}), speculation={**EAGLE, "num_speculative_tokens": 2})
    settle(driver)
    driver.edit(speculation=EAGLE)
    assert settle(driver) is Reason.PASSED
    assert list_restarts(driver)[1][1] > 5 and driver.world.process.tuning.depth > 5


def test_a_pause_ends_a_trial_and_goes_back():
    driver = Driver(speculation=EAGLE)
    run_to_trial(driver)
    driver.edit(speculation=EAGLE, paused=True)
    assert (settle(driver), list_restarts(driver)) == (Reason.PAUSED, [("eagle3", 5, 0.75), OWN])
    assert len(driver.measured) == 1


def test_a_start_that_dies_before_it_is_seen_still_fails_its_trial():
    driver = Driver(World({HEAD: "rejected"}), speculation=EAGLE)
    driver.run_until(lambda: len(driver.world.starts) > 1)
    driver.world.advance(60)
    assert settle(driver) is Reason.CONFIG_REJECTED


def test_an_interruption_is_recorded_before_vllm_is_back():
    driver = Driver(speculation=EAGLE)
    run_to_trial(driver)
    driver.cut_power()
    driver.turn(most_seconds=1)
    assert (driver.summary.phase, driver.summary.finding.reason) == (
        "reverting",
        Reason.INTERRUPTED,
    )
