"""The watch over the kept command: what counts as its failure, and what does not."""

from dataclasses import replace

import pytest

from jetspec.core.facts import Probe
from jetspec.core.state.effects import Measure, Restart, SetKept
from jetspec.core.state.observation import Ending, Stamp
from jetspec.core.unit.health import LONGEST_PAUSE, find_pause, find_probe_interval
from jetspec.reasons import Reason
from jetspec.tuning import Tuning
from tests.core.driver import Driver
from tests.core.scenario import EAGLE, HEAD, OWN, let_pass, list_restarts, run_to_trial, settle
from tests.core.world import CRASH, START_FAILURES, World

TRIAL = ("eagle3", 5, 0.75)


def keep(restarts_itself=False, **tables):
    driver = Driver(World(restarts_itself=restarts_itself), speculation=EAGLE, **tables)
    assert settle(driver) is Reason.PASSED
    return driver


def is_kept(driver):
    return driver.state.kept is not None


def count_probes_until_fallback(driver, answer, most=60):
    """Every probe from now on gets this answer. None if the command is still kept after `most`."""
    probes = []

    def probe(generate):
        probes.append(generate)
        return answer(generate)

    driver.world.probe = probe
    driver.oracle.note_disturbance()
    while is_kept(driver) and len(probes) < most:
        driver.turn()
    return None if is_kept(driver) else len(probes)


@pytest.mark.parametrize(
    ("state", "counters", "probes"),
    [("stuck", 5, 3), ("stuck", None, 15), ("down", 5, 3), ("failed", 5, 4), ("full", 5, 4)]
    + [(state, 5, None) for state in ("busy", "refused", "asleep", "foreign")]
    + [("full", None, None)],
)
def test_how_many_probes_without_a_token_make_a_hang(state, counters, probes):
    driver = keep()
    driver.world.process.fate = "hangs" if probes else "fast"
    facts = replace(driver.state.live.health.facts, tokens=counters)
    assert count_probes_until_fallback(driver, lambda _: Probe(state, facts)) == probes
    assert probes is None or driver.state.run.outcome.finding.reason is Reason.HUNG


def test_one_answer_clears_the_count_of_misses():
    driver = keep()
    facts, states = driver.state.live.health.facts, iter(["stuck", "stuck", "serving"] * 20)
    assert count_probes_until_fallback(driver, lambda _: Probe(next(states), facts)) is None


def test_behind_a_wrapper_silence_may_be_a_restart_that_systemd_does_not_see():
    driver = keep(service={"start_timeout": "20m"})
    driver.world.runtime, began = "hidden", driver.world.now
    driver.world.process.fate = "hangs"
    assert count_probes_until_fallback(driver, lambda _: Probe("down"))
    assert 20 * 60 - 120 <= driver.world.now - began <= 23 * 60


def test_a_kept_command_that_never_gets_ready_falls_back_after_the_start_timeout():
    driver = keep(service={"start_timeout": "20m"})
    driver.world.fates[HEAD] = "never_ready"
    driver.world.start()
    began = driver.world.now
    driver.run_until(lambda: not is_kept(driver))
    assert driver.world.now - began > 20 * 60
    assert settle(driver) is Reason.START_TIMEOUT


@pytest.mark.parametrize(("minutes_apart", "stays"), [(10, False), (40, True)])
def test_three_deaths_in_an_hour_are_a_crash_loop(minutes_apart, stays):
    driver = keep(restarts_itself=True)
    for _ in range(3):
        assert is_kept(driver)
        driver.world.crash()
        until = driver.world.now + 60 * minutes_apart
        driver.run_until(lambda until=until: driver.world.now >= until)
    assert is_kept(driver) == stays


def test_one_death_is_enough_if_it_would_only_repeat():
    driver = keep(restarts_itself=True)
    driver.world.crash(START_FAILURES["no_draft"])
    driver.turn()
    assert not is_kept(driver)


def test_restarts_by_the_operator_are_no_deaths():
    driver = keep()
    for _ in range(4):
        driver.world.start()
        assert settle(driver) is Reason.PASSED


def test_an_orderly_shutdown_is_not_the_commands_failure():
    driver = keep()
    driver.world.crash()
    driver.world.ending = Ending(driver.world.process.invocation, False, CRASH, clean=True)
    assert (settle(driver), is_kept(driver)) == (Reason.NOT_SERVING, True)
    assert list_restarts(driver) == [TRIAL]


def test_a_paused_agent_neither_guards_nor_sends_requests():
    driver = keep()
    driver.edit(speculation=EAGLE, paused=True)
    settle(driver)
    assert count_generations(driver) == 0
    driver.world.crash()
    assert (settle(driver), is_kept(driver)) == (Reason.NOT_SERVING, True)


def count_generations(driver, seconds=1800):
    until, count = driver.world.now + seconds, 0
    while driver.world.now < until:
        driver.turn(most_seconds=10)
        count += bool(driver.decision.look and driver.decision.look.generate)
        assert 0 < find_pause(driver.state, driver.last_observation, False) <= LONGEST_PAUSE
    return count


def test_a_kept_command_is_asked_for_tokens_once_an_interval():
    assert 5 <= count_generations(keep(verify={"watch_interval": "5m"})) <= 6


@pytest.mark.parametrize("speculation", [{}, {"enabled": True}])
def test_a_server_that_jetspec_has_not_changed_is_sent_no_requests(speculation):
    own = Tuning({"method": "mtp", "num_speculative_tokens": 1}, 0.8)
    driver = Driver(World(own=own), speculation=speculation)
    settle(driver)
    assert count_generations(driver) == 0


@pytest.mark.parametrize(("between", "stays"), [("nothing", False), ("serves", True)])
def test_two_boots_in_a_row_that_end_early_are_the_commands_doing(between, stays):
    driver = keep()
    for _ in range(3):
        assert is_kept(driver)
        driver.cut_power()
        driver.run_until(lambda: driver.summary.phase in ("settled", "reverting"))
        if between == "serves":
            let_pass(driver, 600)
    assert is_kept(driver) == stays


def test_boots_that_end_early_are_not_held_against_a_plain_command():
    driver = Driver(memory={"gpu_memory_utilization": 0.7})
    settle(driver)
    for _ in range(4):
        driver.cut_power()
        driver.turn()
    assert (settle(driver), is_kept(driver)) == (Reason.APPLIED, True)


def test_a_kept_share_that_fails_gives_way_to_the_units_own():
    driver = Driver(memory={"gpu_memory_utilization": 0.7})
    settle(driver)
    driver.world.crash()
    assert (settle(driver), list_restarts(driver)[1:]) == (Reason.CRASHED, [OWN])
    driver.edit(memory={"gpu_memory_utilization": 0.7}, service={"max_restarts": 5})
    assert (settle(driver), list_restarts(driver)[1:]) == (Reason.CRASHED, [OWN])


@pytest.mark.parametrize(("for_trial", "reason"), [(True, "NotApplied"), (False, "RevertFailed")])
def test_a_restart_that_systemd_ignores_is_issued_three_times(for_trial, reason):
    driver, issued = Driver(World({HEAD: "slow"}), speculation=EAGLE), []
    if not for_trial:
        run_to_trial(driver)
    apply = driver.world.apply
    driver.world.apply = lambda e: issued.append(e) if isinstance(e, Restart) else apply(e)
    lift_promises(driver.oracle)
    driver.run_until(lambda: driver.state.run.is_over and driver.state.activity.kind != "returning")
    for _ in range(10):
        driver.turn()
    finding = driver.summary.finding if for_trial else driver.state.activity.finding
    assert (finding.reason.value, len(issued)) == (reason, 3)


def lift_promises(oracle):
    """No promise can hold against a systemd that does not do as it is told."""
    oracle.check_summary = oracle.note_effect = lambda *_: None


def test_a_way_back_that_starts_another_command_is_a_failure():
    driver = Driver(World({HEAD: "slow"}), speculation=EAGLE)
    driver.run_until(lambda: len(driver.world.starts) == 3)
    lift_promises(driver.oracle)
    driver.world.process.stamp = Stamp("kept", "of another command")
    driver.turn()
    assert driver.summary.finding.reason is Reason.REVERT_FAILED


def test_no_probe_disturbs_a_benchmark_or_goes_to_a_stopped_unit():
    driver = Driver(speculation=EAGLE, verify={"watch_interval": 1})
    for _ in range(40):
        driver.turn()
        assert not (driver.decision.look and isinstance(driver.decision.work, Measure))
    driver.world.stop()
    for _ in range(5):
        driver.turn()
        assert driver.decision.look is None


@pytest.mark.parametrize("ours", [True, False])
def test_a_slow_start_is_watched_closely_only_if_jetspec_waits_for_it(ours):
    driver = Driver(speculation=EAGLE if ours else {})
    driver.run_until(lambda: len(driver.world.starts) > 1) if ours else driver.world.start()
    driver.world.advance(90)
    driver.turn()
    eager = find_probe_interval(driver.state, driver.observe()) <= 1
    assert eager == ours


def test_a_dead_unit_is_started_again_ever_more_slowly_and_at_once_after_a_retry():
    driver = Driver(World({HEAD: "slow"}), speculation=EAGLE)
    run_to_trial(driver)
    driver.world.fates[0.8] = "too_high"
    assert settle(driver) is Reason.REVERT_FAILED
    driver.run_until(lambda: len(list_restarts(driver)) == 4)
    for _ in range(3):
        driver.turn()
    assert len(list_restarts(driver)) == 4
    driver.ask_retry()
    for _ in range(2):
        driver.turn()
    assert len(list_restarts(driver)) == 5


def test_an_outdated_drop_in_is_not_rewritten_over_the_operators_edit():
    driver = keep()
    view = driver.world.view()
    outdated = replace(view, kept=replace(view.kept, outdated=True))
    driver.seen = {"unit": replace(outdated, edited=True)}
    driver.turn()
    assert driver.decision.effect is None
    driver.seen = {"unit": outdated}
    driver.turn()
    assert isinstance(driver.decision.effect, SetKept)
