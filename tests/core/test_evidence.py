"""What runs follows from the measurements and the file as they are now, and from nothing else."""

from dataclasses import replace

import pytest

from jetspec.core.ledger.entries import MOST_ENTRIES
from jetspec.core.state.effects import Restamp, SetKept
from jetspec.core.state.model import State
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning
from tests.core.driver import Driver
from tests.core.scenario import (
    EAGLE,
    HEAD,
    NGRAM,
    OWN,
    find_warning,
    let_pass,
    list_restarts,
    run_to_trial,
    settle,
)
from tests.core.world import World

TRIAL = ("eagle3", 5, 0.75)
OFF = {"enabled": False}
NOON = {"restart_window": "12:00-13:00"}
WEEK = 7 * 86400
MTP = Tuning({"method": "mtp", "num_speculative_tokens": 1}, 0.8)


@pytest.mark.parametrize(
    ("fate", "before", "after"),
    [("marginal", {"on_marginal": "keep"}, {}), ("fast", {}, {"min_throughput_gain": 0.7})],
)
def test_a_result_that_is_no_longer_enough_is_removed(fate, before, after):
    driver = Driver(World({HEAD: fate}), speculation=EAGLE, verify=before)
    settle(driver)
    driver.edit(speculation=EAGLE, verify=after)
    assert (settle(driver), list_restarts(driver)) == (Reason.MARGINAL, [TRIAL, OWN])
    assert (driver.world.kept, len(driver.measured)) == (None, 2)


def test_a_threshold_that_the_kept_command_still_meets_costs_nothing():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.edit(speculation=EAGLE, verify={"min_throughput_gain": 0.5})
    assert (settle(driver), list_restarts(driver)) == (Reason.PASSED, [TRIAL])
    assert len(driver.measured) == 2


def test_that_removal_waits_for_the_window():
    driver = Driver(World({HEAD: "marginal"}), speculation=EAGLE, verify={"on_marginal": "keep"})
    settle(driver)
    driver.edit(speculation=EAGLE, service=NOON)
    assert (settle(driver), list_restarts(driver)) == (Reason.OUTSIDE_WINDOW, [TRIAL])
    driver.minute = 12 * 60
    assert (settle(driver), list_restarts(driver)) == (Reason.MARGINAL, [TRIAL, OWN])


def test_speculation_follows_a_workload_that_passes_and_one_that_fails():
    driver = Driver()
    for tokens, reason in [(128, Reason.PASSED), (64, Reason.NO_GAIN)] * 3:
        driver.edit(speculation=EAGLE, workload={"output_tokens": tokens})
        assert settle(driver) is reason
    assert list_restarts(driver) == [TRIAL, OWN] * 3


def test_retry_measures_the_baseline_again():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.ask_retry()
    assert settle(driver) is Reason.PASSED
    assert [tuning.method for tuning in driver.measured[2:]] == ["eagle3", None]


def test_a_new_share_waits_for_the_window_while_speculation_is_off():
    driver = Driver(speculation=OFF, service=NOON)
    settle(driver)
    driver.edit(speculation=OFF, service=NOON, memory={"gpu_memory_utilization": 0.7})
    assert (settle(driver), list_restarts(driver)) == (Reason.OUTSIDE_WINDOW, [])


def test_a_lower_share_is_applied_to_lift_low_memory_and_then_speculation_is_tried():
    driver = Driver(speculation=EAGLE)
    driver.free_gib = lambda tuning: 1.0 if tuning.share >= 0.75 else 12.0
    assert settle(driver) is Reason.LOW_MEMORY
    driver.edit(speculation=EAGLE, memory={"gpu_memory_utilization": 0.7})
    assert settle(driver) is Reason.PASSED
    assert list_restarts(driver) == [(None, None, 0.7), ("eagle3", 5, 0.65)]


def test_no_refusal_of_speculation_blocks_a_new_share():
    share = {"gpu_memory_utilization": 0.7}
    driver = Driver(speculation=EAGLE, workload={"concurrency": 8}, memory=share)
    assert (settle(driver), list_restarts(driver)) == (Reason.HIGH_CONCURRENCY, [(None, None, 0.7)])


def test_time_alone_costs_no_restart_once_the_workload_is_prefill_bound():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.edit(speculation=EAGLE, workload={"output_tokens": 8})
    assert (settle(driver), list_restarts(driver)) == (Reason.PREFILL_BOUND, [TRIAL, OWN])
    let_pass(driver, 2 * WEEK)
    assert (settle(driver), list_restarts(driver)) == (Reason.PREFILL_BOUND, [TRIAL, OWN])


def test_a_kept_command_falls_back_to_the_share_that_was_asked_for():
    driver = Driver(speculation=EAGLE, memory={"gpu_memory_utilization": 0.6})
    settle(driver)
    driver.world.process.fate = "hangs"
    driver.run_until(lambda: driver.summary.phase == "reverting")
    assert (settle(driver), list_restarts(driver)[1:]) == (Reason.HUNG, [(None, None, 0.6)])


@pytest.mark.parametrize("jump", [-30 * WEEK, 3 * 3600, 2000 * WEEK])
def test_a_jump_of_the_wall_clock_costs_no_restart(jump):
    driver = Driver(speculation=EAGLE)
    driver.run_until(lambda: len(driver.world.starts) > 1)
    driver.epoch += jump
    assert (settle(driver), list_restarts(driver)) == (Reason.PASSED, [TRIAL])


@pytest.mark.parametrize("served", ["own", "kept"])
def test_the_command_that_served_comes_back_if_vllm_cannot_start_without_speculation(served):
    driver = Driver(World(own=MTP), speculation=EAGLE if served == "kept" else {})
    settle(driver)
    before, starts = driver.world.process.tuning, len(driver.world.starts)
    driver.world.fates[0.8] = "rejected"
    driver.edit(speculation=OFF)
    assert (settle(driver), driver.summary.health) == (Reason.CONFIG_REJECTED, 1)
    assert driver.summary.finding.hint == "Upgrade."
    driver.edit(speculation=OFF, service={"max_restarts": 5})
    assert settle(driver) is Reason.CONFIG_REJECTED
    assert driver.world.starts[starts:] == [Tuning(None, 0.8), before]


def test_speculation_stays_off_once_vllm_has_served_without_it():
    driver = Driver(World(own=MTP), speculation=OFF)
    settle(driver)
    driver.world.crash()
    assert (settle(driver), list_restarts(driver)) == (Reason.NOT_SERVING, [OWN])


@pytest.mark.parametrize("turns", [1, 2, 3, 5, 8])
def test_a_burst_of_edits_shares_one_runs_restarts(turns):
    driver = Driver(speculation=NGRAM, service={"max_restarts": 2})
    driver.run_until(lambda: len(driver.world.starts) > 1)
    for depth in range(1, 13):
        asked = {**NGRAM, "num_speculative_tokens": depth, "extra": {"prompt_lookup_max": 9}}
        driver.edit(speculation=asked, service={"max_restarts": 2})
        for _ in range(turns):
            driver.turn(most_seconds=30)
    assert (settle(driver), len(list_restarts(driver))) == (Reason.RESTART_LIMIT, 2)
    driver.ask_retry()
    assert (settle(driver), driver.world.process.tuning.depth) == (Reason.PASSED, 12)


def test_an_edit_long_after_a_burst_has_its_own_restarts():
    driver = Driver(speculation=EAGLE, service={"max_restarts": 2})
    run_to_trial(driver)
    driver.edit(speculation=NGRAM, service={"max_restarts": 2})
    assert settle(driver) is Reason.RESTART_LIMIT
    let_pass(driver, 3600)
    driver.edit(speculation=EAGLE, service={"max_restarts": 2})
    assert settle(driver) is Reason.PASSED


def test_the_search_goes_on_below_a_depth_that_crashes():
    def find_fate(tuning):
        return "plain" if not tuning.depth else "crashes" if tuning.depth > 9 else "deeper"

    driver = Driver(World(find_fate), speculation=EAGLE)
    assert settle(driver) is Reason.PASSED
    depths = [depth for _, depth, _ in list_restarts(driver)]
    assert depths[1] > 9 and 5 < driver.world.process.tuning.depth <= 9


def speed_up_at(driver, speeds):
    """The machine's speed in each start from now on; the last one holds."""
    first = len(driver.world.starts) - 1
    for _ in range(400):
        driver.world.speed = speeds[min(len(driver.world.starts) - 1 - first, len(speeds) - 1)]
        driver.turn()
    return settle(driver)


@pytest.mark.parametrize(
    ("fate", "speeds", "reason", "restarts"),
    [
        ("slow", [0.6, 1.4], Reason.NO_GAIN, [TRIAL, OWN]),
        ("faster", [0.6, 1.4], Reason.PASSED, [TRIAL]),
        # The way back shows that the machine varies, so the candidate gets a second trial.
        ("fast", [1.3, 0.7, 1.0], Reason.PASSED, [TRIAL, OWN, TRIAL]),
        ("marginal", [1.0, 1.2, 0.8, 1.1], Reason.INCONCLUSIVE, [TRIAL, OWN] * 3),
    ],
)
def test_a_change_in_the_machines_speed_is_not_the_candidates(fate, speeds, reason, restarts):
    driver = Driver(World({HEAD: fate}), speculation=EAGLE)
    assert (speed_up_at(driver, speeds), list_restarts(driver)) == (reason, restarts)
    assert find_warning(driver, Reason.UNSTEADY)


def test_a_doubt_is_not_repeated_past_the_limit():
    driver = Driver(World({HEAD: "marginal"}), speculation=EAGLE, service={"max_restarts": 2})
    assert speed_up_at(driver, [1.0, 1.2, 0.8]) is Reason.INCONCLUSIVE
    assert list_restarts(driver) == [TRIAL, OWN]


def test_a_run_says_what_changed():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.edit(speculation=EAGLE, workload={"output_tokens": 256, "request": {"user": "secret"}})
    settle(driver)
    changes = [(each.name, each.before, each.after) for each in driver.state.run.changes]
    assert changes == [("workload.output_tokens", 128, 256), ("workload.request", None, None)]


def test_a_condition_that_an_earlier_release_did_not_record_reopens_nothing():
    def forget(conditions):
        return {name: v for name, v in conditions.items() if name != "workload.output_tokens"}

    driver = Driver(World({HEAD: "slow"}), speculation=EAGLE)
    settle(driver)
    state = driver.saved
    ledger = tuple(replace(entry, conditions=forget(entry.conditions)) for entry in state.ledger)
    run = replace(state.run, conditions=forget(state.run.conditions))
    driver.saved = replace(state, ledger=ledger, run=run)
    driver.kill_agent()
    assert (settle(driver), driver.state.run.id, len(driver.measured)) == (Reason.NO_GAIN, 1, 2)
    # From then on it counts like any other.
    driver.edit(speculation=EAGLE, workload={"output_tokens": 256})
    assert (settle(driver), len(driver.measured)) == (Reason.NO_GAIN, 4)


def test_a_full_ledger_keeps_what_the_kept_command_rests_on():
    driver = Driver(World({"ngram": "slow"}), speculation=EAGLE)
    settle(driver)
    for number in range(MOST_ENTRIES // 2 + 2):
        driver.edit(speculation={**NGRAM, "extra": {"prompt_lookup_max": 5 + number}})
        settle(driver)
    assert len(driver.state.ledger) == MOST_ENTRIES
    starts = len(driver.world.starts)
    driver.edit(speculation=EAGLE, verify={"min_throughput_gain": 0.5})
    assert (settle(driver), len(driver.world.starts)) == (Reason.PASSED, starts)


def test_a_lost_state_costs_no_restart_and_no_measurement():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.saved = State(runs=100)
    driver.kill_agent()
    assert (settle(driver), list_restarts(driver)) == (Reason.PASSED, [TRIAL])
    assert len(driver.measured) == 2


def test_a_baseline_that_does_not_start_is_not_started_again_for_an_edit():
    driver = Driver(World({0.8: "rejected"}, MTP), speculation=EAGLE)
    assert settle(driver) is Reason.CONFIG_REJECTED
    driver.edit(speculation=NGRAM)
    assert settle(driver) is Reason.CONFIG_REJECTED
    assert list_restarts(driver) == [OWN, ("mtp", 1, 0.8)]


def test_a_benchmark_that_could_not_run_is_not_held_against_the_candidate():
    driver = Driver(speculation=EAGLE)
    run_to_trial(driver)
    driver.benchmark_problem = Finding(Reason.BENCHMARK_FAILED, "the key is wrong", "Fix it.")
    assert settle(driver) is Reason.BENCHMARK_FAILED
    driver.benchmark_problem = None
    driver.edit(speculation=EAGLE, service={"max_restarts": 5})
    assert settle(driver) is Reason.PASSED


def test_a_command_left_running_without_its_drop_in_goes_if_it_no_longer_passes():
    driver = Driver(World({HEAD: "marginal"}), speculation=EAGLE, verify={"on_marginal": "keep"})
    settle(driver)
    driver.world.kept = None
    driver.world.reload()
    driver.oracle.note_disturbance()
    assert settle(driver) is Reason.NOT_APPLIED
    driver.edit(speculation=EAGLE)
    assert (settle(driver), list_restarts(driver)) == (Reason.MARGINAL, [TRIAL, OWN])


def test_a_drop_in_that_has_lost_its_record_is_replaced_by_effects():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.world.damaged = True
    driver.start_agent()
    driver.turn()
    assert driver.decision.effect == SetKept(None)
    assert (settle(driver), list_restarts(driver)) == (Reason.PASSED, [TRIAL])


def test_a_start_that_masks_an_edited_environment_is_marked_unproven_first():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.world.edit_environment(0.7)
    driver.turn()
    assert driver.decision.effect == Restamp("trial")
    driver.run_until(lambda: driver.world.kept is None)
    driver.kill_agent()
    assert driver.world.process.tuning == Tuning(None, 0.7)


def test_a_restart_is_held_back_for_removing_a_kept_command_that_is_measured_last():
    limit = {"max_restarts": 2}
    driver = Driver(speculation=EAGLE, service=limit)
    settle(driver)
    # The baseline's start brings a new vLLM, on which the kept command is yet to be measured.
    driver.world.version = "0.33.0"
    driver.edit(speculation=EAGLE, service=limit, workload={"output_tokens": 64})
    assert (settle(driver), list_restarts(driver)[1:]) == (Reason.RESTART_LIMIT, [OWN, TRIAL])


def test_a_process_that_masks_an_edit_is_not_the_incumbent():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.world.edit_environment(0.7)
    driver.world.advance(300)
    assert settle(driver) is Reason.PASSED
    assert [(tuning.method, tuning.share) for tuning in driver.measured[2:]] == [("eagle3", 0.65)]
