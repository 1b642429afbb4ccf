"""Whole runs of the real core in virtual time: what is started, in what order, and how it ends."""

from dataclasses import replace
from itertools import count

import pytest

from jetspec.core.drafts.catalogue import Catalogue, CatalogueEntry
from jetspec.core.drafts.options import BATCH_LIMIT
from jetspec.core.facts import Device
from jetspec.core.state.effects import Fetch
from jetspec.core.warnings import list_warnings
from jetspec.reasons import Reason
from jetspec.tuning import Tuning
from tests.core.driver import Driver, Killed
from tests.core.scenario import EAGLE, HEAD, NGRAM, OWN, list_restarts, run_to_trial, settle
from tests.core.world import World


@pytest.mark.parametrize(
    ("fate", "reason"),
    [
        ("fast", Reason.PASSED),
        ("marginal", Reason.MARGINAL),
        ("slow", Reason.NO_GAIN),
        ("rejected", Reason.CONFIG_REJECTED),
        ("no_draft", Reason.DRAFT_UNAVAILABLE),
        ("crashes", Reason.CRASHED),
        ("hangs", Reason.HUNG),
        ("never_ready", Reason.START_TIMEOUT),
        ("ignored", Reason.NOT_APPLIED),
    ],
)
def test_one_candidate_costs_one_restart_if_kept_and_two_if_not(fate, reason):
    driver = Driver(World({HEAD: fate}), speculation=EAGLE)
    assert settle(driver) is reason
    back = [] if reason is Reason.PASSED else [OWN]
    assert list_restarts(driver) == [("eagle3", 5, 0.75), *back]


@pytest.mark.parametrize("moment", ["unsaved", "before", "after"])
@pytest.mark.parametrize("ending", ["recover", "no recover", "power cut"])
@pytest.mark.parametrize("fate", ["fast", "slow", "rejected", "deeper"])
def test_a_kill_at_each_effect_leaves_nothing_unproven(fate, ending, moment):
    for effect in count():
        driver = Driver(World({HEAD: fate}), speculation=EAGLE)
        driver.kill_at = (effect, moment)
        try:
            undisturbed = settle(driver)
        except Killed:
            driver.cut_power() if ending == "power cut" else driver.kill_agent(ending == "recover")
        else:
            break
        reason = settle(driver)
        driver.oracle.check_in_force()
        world = driver.world
        assert world.is_up() and world.override is None
        assert (world.process.tuning.speculative is not None) == (reason is Reason.PASSED)
        assert ending == "power cut" or reason is not Reason.INTERRUPTED
    assert effect >= 6 and undisturbed is not Reason.INTERRUPTED


@pytest.mark.parametrize("fate", ["fast", "deeper"])
def test_planned_work_never_looks_unhealthy(fate):
    driver = Driver(World({HEAD: fate}), speculation=EAGLE)
    driver.run_until(lambda: driver.summary.health or driver.summary.phase == "settled")
    assert driver.summary.finding.reason is Reason.PASSED


def test_a_file_saved_while_a_crashed_server_starts_again_is_not_settled_early():
    driver = Driver()
    settle(driver)
    driver.world.crash()
    assert settle(driver) is Reason.NOT_SERVING
    driver.world.start()
    driver.edit(speculation=EAGLE)
    driver.run_until(lambda: driver.summary.phase == "settled")
    assert driver.summary.finding.reason is Reason.PASSED


def test_undoing_an_edit_mid_trial_goes_back_to_the_kept_command_with_no_new_search():
    driver = Driver(World({HEAD: "deeper"}), speculation=EAGLE, service={"max_restarts": 2})
    settle(driver)
    driver.edit(speculation=NGRAM)
    run_to_trial(driver, starts=2)
    driver.edit(speculation=EAGLE)
    assert settle(driver) is Reason.PASSED
    assert list_restarts(driver)[1:] == [("ngram", 5, 0.8), ("eagle3", 5, 0.75)]


def test_a_remembered_pass_that_now_fails_is_reported_by_its_failure():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.edit(speculation=NGRAM)
    settle(driver)
    driver.world.fates[HEAD] = "crashes"
    driver.edit(speculation=EAGLE)
    assert settle(driver) is Reason.CRASHED


def test_an_edit_as_a_kept_command_falls_back_does_not_try_it_again():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.world.process.fate = "hangs"
    driver.run_until(lambda: driver.state.ledger[-1].while_kept)
    driver.edit(speculation=EAGLE, verify={"on_marginal": "keep"})
    assert (settle(driver), list_restarts(driver)[1:]) == (Reason.HUNG, [OWN])
    assert all(verdict.recalled for verdict in driver.state.run.verdicts)


@pytest.mark.parametrize(
    ("named", "heads", "warned"),
    [(EAGLE, [], True), ({}, [HEAD], True), ({}, [], False), ({}, ["/srv/head"], False)],
)
def test_a_cache_out_of_reach_is_a_warning_only_for_a_draft_on_the_hub(named, heads, warned):
    driver = Driver(speculation={"enabled": True, **named})
    entries = (CatalogueEntry("eagle3", head, ("model",)) for head in heads)
    driver.seen = {"catalogue": Catalogue(tuple(entries))}
    settle(driver)
    obs = driver.last_observation
    obs = replace(obs, deployment=replace(obs.deployment, can_fetch=False))
    reasons = [warning.reason for warning in list_warnings(driver.state, obs)]
    assert (Reason.DRAFT_NOT_FETCHED in reasons) == warned


def test_a_killed_agent_redoes_its_trial_once():
    driver = Driver(speculation=EAGLE)
    run_to_trial(driver)
    driver.kill_agent()
    run_to_trial(driver, starts=3)
    driver.kill_agent()
    assert settle(driver) is Reason.INTERRUPTED
    assert list_restarts(driver) == [("eagle3", 5, 0.75), OWN] * 2
    driver.ask_retry()
    assert settle(driver) is Reason.PASSED


def test_a_trial_cut_by_a_reboot_waits_for_retry_through_other_edits():
    driver = Driver(speculation=EAGLE)
    run_to_trial(driver)
    driver.cut_power()
    assert settle(driver) is Reason.INTERRUPTED
    driver.edit(speculation=EAGLE, service={"max_restarts": 5})
    assert settle(driver) is Reason.INTERRUPTED
    assert list_restarts(driver) == [("eagle3", 5, 0.75), OWN]


@pytest.mark.parametrize(
    ("board", "depth"), [(Device("thor", "38.2.0"), 5), (Device("orin-agx", "39.1.0"), 3)]
)
def test_the_first_depth_is_the_boards(board, depth):
    driver = Driver(speculation=NGRAM)
    driver.device = board
    settle(driver)
    assert list_restarts(driver) == [("ngram", depth, 0.8)]


def test_a_baseline_is_not_measured_again_for_its_age_alone():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.world.advance(80 * 86400)
    driver.edit(speculation=NGRAM)
    assert settle(driver) is Reason.PASSED
    assert list_restarts(driver)[1:] == [("ngram", 5, 0.8)]


def test_going_back_is_to_the_earlier_kept_command():
    driver = Driver(World({"ngram": "slow"}), speculation=EAGLE)
    settle(driver)
    driver.edit(speculation=NGRAM)
    assert settle(driver) is Reason.NO_GAIN
    assert list_restarts(driver)[1:] == [("ngram", 5, 0.8), ("eagle3", 5, 0.75)]


def test_the_off_switch_is_durable_at_once_and_waits_for_no_window():
    own = Tuning({"method": "mtp", "num_speculative_tokens": 1}, 0.8)
    off = {"speculation": {"enabled": False}, "service": {"restart_window": "12:00-13:00"}}
    driver = Driver(World(own=own), **off)
    driver.turn()
    assert driver.world.kept[0].tuning == Tuning(None, 0.8)
    assert (settle(driver), list_restarts(driver)) == (Reason.APPLIED, [OWN])


@pytest.mark.parametrize(
    ("clock", "reason"),
    [
        (22, Reason.OUTSIDE_WINDOW),
        (23.5, Reason.PASSED),
        (0.2, Reason.PASSED),
        (1.6, Reason.OUTSIDE_WINDOW),
    ],
)
def test_a_trial_begins_only_if_it_should_end_inside_the_window(clock, reason):
    driver = Driver(speculation=EAGLE, service={"restart_window": "23:00-02:00"})
    driver.minute = clock * 60
    assert settle(driver) is reason
    assert len(list_restarts(driver)) == (reason is Reason.PASSED)


def test_a_search_goes_from_trial_to_trial_and_keeps_the_best():
    driver = Driver(World({HEAD: "deeper"}), speculation=EAGLE)
    assert settle(driver) is Reason.PASSED
    depths = [depth for _, depth, _ in list_restarts(driver)]
    assert depths[0] == 5 and None not in depths and depths[-1] > 5
    assert driver.state.run.verdicts[1].candidate.predicted_gain > 0


@pytest.mark.parametrize("cut", ["abort", "failure", "window", "power"])
def test_a_search_cut_short_leaves_the_best_proven_command(cut):
    def find_fate(tuning):
        failing = cut == "failure" and tuning.depth not in (None, 5)
        return "crashes" if failing else "deeper" if tuning.depth else "plain"

    driver = Driver(World(find_fate), speculation=EAGLE, service={"restart_window": "00:00-06:00"})
    run_to_trial(driver)
    if cut == "window":
        driver.minute = 6 * 60
    else:
        run_to_trial(driver, starts=2)
    if cut == "abort":
        driver.abort = "now"
    if cut == "power":
        driver.cut_power()
    assert settle(driver) is Reason.PASSED
    assert driver.world.process.tuning.depth == driver.world.kept[0].tuning.depth == 5
    assert len(list_restarts(driver)) == {"window": 1, "failure": 5}.get(cut, 3)


@pytest.mark.parametrize(
    ("version", "reason"), [("0.32.0", Reason.PASSED), ("0.20.2", Reason.LOAD_REGRESSION)]
)
def test_a_load_regression_is_rescued_where_the_runtime_can(version, reason):
    world = World({HEAD: "overloaded"})
    world.version = world.process.version = version
    driver = Driver(world, speculation={**EAGLE, "num_speculative_tokens": 4})
    assert (settle(driver), len(list_restarts(driver))) == (reason, 2)
    limit = (world.process.tuning.speculative or {}).get(BATCH_LIMIT)
    assert limit == ([[1, 2, 4], [3, 256, 0]] if reason is Reason.PASSED else None)


def test_a_draft_is_fetched_before_any_restart():
    driver = Driver(speculation=EAGLE)
    driver.reports[HEAD] = "remote"
    driver.run_until(lambda: isinstance(driver.decision.work, Fetch))
    assert list_restarts(driver) == []
    assert settle(driver) is Reason.PASSED


def test_an_absent_draft_is_refused_and_looked_for_again():
    driver = Driver(speculation=EAGLE)
    driver.reports[HEAD] = "absent"
    assert (settle(driver), list_restarts(driver)) == (Reason.DRAFT_UNAVAILABLE, [])
    driver.reports[HEAD] = "local"
    run_to_trial(driver)
    assert settle(driver) is Reason.PASSED


def test_a_new_image_at_the_trials_start_brings_a_new_baseline():
    driver = Driver(speculation=EAGLE)
    driver.world.version = "0.33.0"
    assert settle(driver) is Reason.PASSED
    assert list_restarts(driver) == [("eagle3", 5, 0.75), OWN, ("eagle3", 5, 0.75)]


@pytest.mark.parametrize("drain_timeout", [0, 120])
def test_an_edit_mid_trial_goes_straight_to_the_next_candidate(drain_timeout):
    driver = Driver(speculation=EAGLE)
    run_to_trial(driver)
    driver.edit(speculation=EAGLE, service={"trial_timeout": "1h"})
    run_to_trial(driver)
    driver.edit(speculation=NGRAM, service={"drain_timeout": drain_timeout})
    assert settle(driver) is Reason.PASSED
    assert list_restarts(driver) == [("eagle3", 5, 0.75), ("ngram", 5, 0.8)]


def test_a_busy_server_is_not_restarted_and_returning_traffic_times_the_trial_out():
    driver = Driver(speculation=EAGLE)
    driver.world.busy = True
    assert (settle(driver), list_restarts(driver)) == (Reason.BUSY, [])
    driver.world.busy = False
    run_to_trial(driver)
    driver.world.busy = True
    driver.run_until(lambda: driver.summary.phase == "settled")
    assert (settle(driver), list_restarts(driver)[1:]) == (Reason.TRIAL_TIMEOUT, [OWN])


def test_too_few_restarts_for_a_baseline_is_a_refusal():
    own = Tuning({"method": "mtp", "num_speculative_tokens": 1}, 0.8)
    driver = Driver(World(own=own), speculation=EAGLE, service={"max_restarts": 2})
    assert (settle(driver), list_restarts(driver)) == (Reason.RESTART_LIMIT, [])


def test_a_kept_command_that_no_longer_starts_is_not_tried_again_on_the_new_vllm():
    driver = Driver(World(restarts_itself=True), speculation=EAGLE)
    settle(driver)
    driver.world.version, driver.world.fates[HEAD] = "0.33.0", "rejected"
    driver.world.start()
    assert settle(driver) is Reason.CONFIG_REJECTED
    starts = len(driver.world.starts)
    driver.edit(speculation=EAGLE, service={"max_restarts": 5})
    assert (settle(driver), len(driver.world.starts)) == (Reason.CONFIG_REJECTED, starts)
    assert driver.world.process.tuning == driver.world.own


def test_a_kept_command_falls_back_though_its_drop_in_cannot_be_removed():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.world.read_only = driver.disk_full = True
    driver.world.crash()
    assert (settle(driver), list_restarts(driver)[1:]) == (Reason.CRASHED, [OWN])
    driver.disk_full = False
    driver.turn()
    driver.cut_power()
    assert (settle(driver), list_restarts(driver)[-1]) == (Reason.CRASHED, OWN)


def test_a_new_power_mode_only_marks_the_verdict_stale():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.device = replace(driver.device, power_mode="MODE_30W")
    assert (settle(driver), len(list_restarts(driver))) == (Reason.PASSED, 1)
    assert Reason.STALE_VERDICT in [w.reason for w in list_warnings(driver.state, driver.observe())]


def test_a_last_good_command_that_fails_is_retried_slowly_and_within_the_budget():
    driver = Driver(World({HEAD: "slow"}), speculation=EAGLE)
    run_to_trial(driver)
    driver.world.fates[0.8] = "too_high"
    assert (settle(driver), len(list_restarts(driver))) == (Reason.REVERT_FAILED, 2)
    for _ in range(600):
        driver.turn()
    assert len(list_restarts(driver)) == 6
    driver.world.fates[0.8] = "plain"
    driver.world.start()
    driver.run_until(lambda: driver.summary.health < 2)
    assert settle(driver) is Reason.NO_GAIN


def test_a_kept_command_that_hangs_while_a_trial_waits_for_idle_is_noticed():
    driver = Driver(speculation=EAGLE)
    settle(driver)
    driver.world.busy = True
    driver.edit(speculation=NGRAM)
    driver.run_until(lambda: driver.summary.finding.reason is Reason.BUSY)
    driver.world.process.fate = "hangs"
    driver.run_until(lambda: driver.summary.phase == "reverting")
    assert (settle(driver), list_restarts(driver)[1:]) == (Reason.HUNG, [OWN])


def test_an_abort_just_after_a_save_ends_the_run_that_it_opens():
    driver = Driver()
    settle(driver)
    driver.edit(speculation=EAGLE)
    driver.abort = "now"
    assert (settle(driver), list_restarts(driver)) == (Reason.ABORTED, [])


@pytest.mark.parametrize(("request_text", "restarts"), [("", []), ("with a restart", [OWN])])
def test_a_release_restarts_a_kept_command_only_if_asked(request_text, restarts):
    driver = Driver(World({HEAD: "fast"}), speculation=EAGLE)
    assert settle(driver) is Reason.PASSED
    before = list_restarts(driver)
    driver.release = request_text
    driver.oracle.note_disturbance()
    assert (settle(driver), list_restarts(driver)) == (Reason.RELEASED, before + restarts)
