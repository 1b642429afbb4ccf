"""Live traffic in virtual time: the figures, a regression, and trials beside clients."""

from dataclasses import replace

import pytest

from jetspec.core.state.effects import Measure
from jetspec.core.state.model import Live
from jetspec.core.unit.tracking import note_clean_stop
from jetspec.core.usage import Usage, add_usage
from jetspec.reasons import Reason
from jetspec.report.status import build_status
from jetspec.tuning import Tuning
from tests.core.driver import Driver
from tests.core.hooks import HOOKS
from tests.core.scenario import EAGLE, OWN, find_warning, list_restarts, settle
from tests.core.world import World

FIXED = {**EAGLE, "num_speculative_tokens": 3}
TRIAL = ("eagle3", 3, 0.75)
STEP_COST = 1.5
PAYS, LOSES = 1.6 * STEP_COST, 0.8 * STEP_COST
HOUR = 3600


class ServedWorld(World):
    """Its clients send a request of 101 tokens every 10 seconds."""

    def __init__(self, **options):
        self.counters, self.tokens_per_step, self.every = {}, PAYS, 10.0
        self.context = lambda tuning: 8192
        super().__init__(**options)

    def serve(self, seconds):
        requests, drafts = seconds / self.every, self.process.tuning.speculative is not None
        steps = 100 * requests / (self.tokens_per_step if drafts else 1)
        time = steps * 0.05 * (STEP_COST if drafts else 1) / self.speed
        drafted = (steps, 3 * steps, 100 * requests - steps) if drafts else ()
        counts = (requests, 200 * requests, 0, 101 * requests, 0.01 * requests, time, 0)
        return Usage(seconds, *counts, *drafted)

    def pays(self):
        return self.tokens_per_step >= STEP_COST

    def advance(self, seconds):
        name = self.process.invocation
        self.counters[name] = add_usage([self.counters.get(name, Usage()), self.serve(seconds)])
        super().advance(seconds)

    def probe(self, generate):
        probe, process = super().probe(generate), self.process
        if probe.facts is None:
            return probe
        usage, length = self.counters[process.invocation], self.context(process.tuning)
        return replace(probe, facts=replace(probe.facts, usage=usage, max_model_len=length))

    def measure(self, work):
        tuning = self.process.tuning
        counts = (
            Usage(
                drafts=1000,
                draft_tokens=3000,
                accepted_tokens=1400,
                accepted_per_position=(),
                generated_tokens=2412,
                requests=12,
            )
            if tuning.speculative
            else None
        )
        return replace(
            super().measure(work),
            acceptance=counts,
            max_model_len=self.context(tuning),
            source="traffic" if self.busy else "benchmark",
            slices=(self.serve(15),) * 24,
        )


def keep(world=None, **tables):
    driver = Driver(world or ServedWorld(), **{"speculation": FIXED, **tables})
    assert settle(driver) is Reason.PASSED
    return driver


def run_for(driver, seconds):
    until = driver.world.now + seconds
    driver.run_until(lambda: driver.world.now >= until, turns=4000)


def read_live(driver):
    obs = driver.last_observation
    return build_status(driver.decision, obs, None, None, (), None).live


def test_the_figures_are_those_of_the_clients_since_the_change_was_kept():
    driver = keep()
    run_for(driver, HOUR)
    live = read_live(driver)
    assert 360 <= live.requests <= 380 and live.tokens == pytest.approx(101 * live.requests, abs=60)
    assert (live.tokens_per_step, live.acceptance_rate) == pytest.approx((2.4, 1.4 / 3), abs=1e-3)
    assert (live.gain, live.tpot_ms) == pytest.approx((0.6, 50 / 1.6), abs=0.01)
    assert live.seconds_saved == pytest.approx(live.requests * 5 * (1 - 1 / 1.6), rel=0.01)


def test_there_are_none_without_a_kept_command():
    driver = Driver(ServedWorld())
    run_for(driver, 600)
    assert read_live(driver) is None


@pytest.mark.parametrize("event", ["vllm", "agent", "power"])
def test_they_outlast_a_restart(event):
    driver = keep()
    run_for(driver, 1.5 * HOUR)
    before = read_live(driver)
    if event == "agent":
        driver.saved = note_clean_stop(driver.state)
    {"vllm": driver.world.start, "agent": driver.start_agent, "power": driver.cut_power}[event]()
    run_for(driver, 600)
    after = read_live(driver)
    assert after.since_unix == before.since_unix
    # A power cut loses what came since the last hourly write.
    assert after.requests > (360 if event == "power" else before.requests)
    assert after.requests <= before.requests + 70


@pytest.mark.parametrize(("every", "writes"), [(10, 5), (float("inf"), 0)])
def test_they_cost_one_write_an_hour_and_none_without_clients(every, writes):
    driver = keep()
    driver.world.every = every
    run_for(driver, HOUR + 100)
    saved, until = [replace(driver.saved, live=Live())], driver.world.now + 5 * HOUR
    while driver.world.now < until:
        driver.turn()
        if (durable := replace(driver.saved, live=Live())) != saved[-1]:
            saved.append(durable)
    assert len(saved) - 1 == writes


def test_speculation_that_stops_paying_is_taken_away_and_stays_away():
    driver = keep()
    driver.world.tokens_per_step = LOSES
    began = driver.world.now
    driver.run_until(lambda: len(list_restarts(driver)) == 2)
    assert 1500 <= driver.world.now - began <= 2200
    assert (settle(driver), driver.summary.health) == (Reason.REGRESSED, 1)
    driver.kill_agent()
    run_for(driver, HOUR)
    assert (settle(driver), list_restarts(driver)) == (Reason.REGRESSED, [TRIAL, OWN])
    driver.world.tokens_per_step = PAYS
    driver.ask_retry()
    assert settle(driver) is Reason.PASSED


@pytest.mark.parametrize(
    "cause", ["a neighbour", "a short spell", "a few requests", "a small gain"]
)
def test_what_is_no_regression(cause):
    driver = keep()
    world = driver.world
    if cause == "a neighbour":
        world.speed = 0.3
    elif cause == "a small gain":
        world.tokens_per_step = STEP_COST * 1.01
    else:
        world.tokens_per_step, world.every = 1.0, 10 if cause == "a short spell" else 100
        run_for(driver, 1000)
        world.tokens_per_step, world.every = PAYS, 10 if cause == "a short spell" else float("inf")
    run_for(driver, 2 * HOUR)
    assert (settle(driver), list_restarts(driver)) == (Reason.PASSED, [TRIAL])


def test_a_regression_stands_until_a_retry_or_other_prompts():
    driver = keep()
    driver.world.tokens_per_step = LOSES
    run_for(driver, HOUR)
    assert (settle(driver), list_restarts(driver)) == (Reason.REGRESSED, [TRIAL, OWN])
    driver.edit(speculation=EAGLE, verify={"min_throughput_gain": 0.4}, workload={"concurrency": 2})
    assert (settle(driver), list_restarts(driver)) == (Reason.REGRESSED, [TRIAL, OWN])
    driver.world.tokens_per_step, driver.seen = PAYS, {"prompts_digest": "other prompts"}
    driver.edit(speculation=FIXED)
    assert settle(driver) is Reason.PASSED


def test_a_hook_holds_back_the_removal_for_a_regression():
    driver = keep(hooks=HOOKS)
    driver.world.tokens_per_step, driver.runner.manner = LOSES, "refuses"
    run_for(driver, HOUR)
    assert (driver.summary.finding.reason, list_restarts(driver)) == (Reason.DEFERRED, [TRIAL])
    driver.runner.manner = "allows"
    run_for(driver, 600)
    assert (settle(driver), list_restarts(driver)) == (Reason.REGRESSED, [TRIAL, OWN])


@pytest.mark.parametrize("why", ["asked", "own", "paused"])
def test_where_a_regression_is_only_reported(why):
    own = Tuning({"method": "eagle3", "model": FIXED["model"], "num_speculative_tokens": 3}, 0.8)
    verify = {"on_regression": "warn"} if why == "asked" else {}
    driver = keep(ServedWorld(own=own if why == "own" else None), verify=verify)
    if why == "paused":
        driver.edit(speculation=FIXED, paused=True)
    driver.world.tokens_per_step, starts = LOSES, len(driver.world.starts)
    run_for(driver, HOUR)
    assert find_warning(driver, Reason.REGRESSED) and len(driver.world.starts) == starts
    driver.world.tokens_per_step = PAYS
    run_for(driver, 600)
    assert find_warning(driver, Reason.REGRESSED) is None


def test_going_back_waits_for_the_window_and_then_for_the_drain():
    driver = keep(service={"restart_window": "00:00-01:00"})
    run_for(driver, HOUR)
    driver.world.tokens_per_step = LOSES
    run_for(driver, HOUR)
    assert (settle(driver), list_restarts(driver)) == (Reason.OUTSIDE_WINDOW, [TRIAL])
    assert find_warning(driver, Reason.REGRESSED)
    driver.minute, driver.world.busy, opened = -driver.world.now / 60, True, driver.world.now
    driver.run_until(lambda: len(list_restarts(driver)) == 2)
    assert driver.world.now - opened >= driver.config.service.drain_timeout
    assert settle(driver) is Reason.REGRESSED


def test_one_commands_bad_traffic_is_not_held_against_the_next():
    driver = keep(verify={"on_regression": "warn"})
    driver.world.tokens_per_step = LOSES
    run_for(driver, HOUR)
    driver.world.tokens_per_step = PAYS
    driver.edit(speculation={**FIXED, "model": "example/other"}, service={"drain_timeout": 0})
    driver.run_until(lambda: driver.state.kept and driver.state.kept.tuning.model != EAGLE["model"])
    assert find_warning(driver, Reason.REGRESSED) is None


def test_a_server_that_generates_for_clients_is_asked_for_nothing():
    driver = keep()
    run_for(driver, 200)
    driver.run_until(lambda: driver.decision.look)
    assert driver.decision.look.unless_past == driver.state.live.traffic.counters.decoded > 0


def test_traffic_that_was_only_observed_is_offered_to_the_baseline():
    driver = Driver(ServedWorld())
    run_for(driver, 3 * HOUR)
    driver.edit(speculation=FIXED)
    driver.run_until(lambda: isinstance(driver.decision.work, Measure))
    assert len(driver.decision.work.seen) >= 24
    driver.run_until(lambda: list_restarts(driver) and isinstance(driver.decision.work, Measure))
    assert driver.decision.work.seen == ()


def test_a_measurement_is_told_where_the_count_of_the_clients_requests_ends():
    driver = Driver(ServedWorld())
    run_for(driver, 600)
    driver.edit(speculation=FIXED)
    driver.run_until(lambda: isinstance(driver.decision.work, Measure))
    driver.turn()
    work = driver.decision.work
    assert work.clients.requests == pytest.approx(work.counted.requests, abs=0.1)
    driver.run_until(lambda: list_restarts(driver) and isinstance(driver.decision.work, Measure))
    assert driver.decision.work.counted is None and driver.decision.work.clients.requests > 60


def start_crowded(**tables):
    """The benchmark gets its figures, though the server is never idle for a restart."""
    driver = Driver(ServedWorld(), speculation=FIXED, **tables)
    driver.world.busy, driver.world.crowds = True, False
    return driver


def test_clients_that_never_pause_get_a_verdict_from_their_traffic_in_one_restart():
    driver = start_crowded()
    driver.run_until(lambda: driver.summary.phase == "settled")
    assert (driver.summary.finding.reason, list_restarts(driver)) == (Reason.PASSED, [TRIAL])
    verification = driver.state.kept.proof.verification
    assert (verification.source, round(verification.throughput_gain, 1)) == ("traffic", 0.6)


@pytest.mark.parametrize("cause", ["benchmark", "one long request"])
def test_otherwise_no_request_is_cut_and_the_wait_ends_as_busy(cause):
    driver = start_crowded(verify={"source": "benchmark"} if cause == "benchmark" else {})
    driver.world.every = 10 if cause == "benchmark" else float("inf")
    driver.run_until(lambda: driver.summary.phase == "settled")
    assert (driver.summary.finding.reason, list_restarts(driver)) == (Reason.BUSY, [])
    driver.world.busy, driver.world.every = False, 10
    driver.run_until(lambda: driver.summary.finding.reason is Reason.PASSED)


def test_traffic_as_the_source_needs_the_counters():
    driver = Driver(speculation=FIXED, verify={"source": "traffic"})
    assert (settle(driver), list_restarts(driver)) == (Reason.NO_METRICS, [])


def test_a_candidate_that_shortens_the_context_is_not_even_measured():
    driver = Driver(ServedWorld(), speculation=FIXED)
    driver.world.context = lambda tuning: 32768 if tuning.speculative else 131072
    assert (settle(driver), list_restarts(driver)) == (Reason.CONTEXT_REDUCED, [TRIAL, OWN])
    assert len(driver.measured) == 1


@pytest.mark.parametrize(
    ("version", "reason"), [("0.34.0", Reason.REQUEST_PARAMETERS), ("0.35.0", Reason.PASSED)]
)
@pytest.mark.parametrize("where", ["unit", "file", "prompts"])
def test_a_field_that_speculation_rules_out_is_refused_with_no_restart(where, version, reason):
    request = {"min_p": 0.05} if where == "file" else {}
    driver = Driver(speculation=FIXED, workload={"request": request})
    driver.world.process.version = driver.world.version = version
    driver.seen = {
        "deployment": replace(driver.world.describe(), default_min_p=where == "unit"),
        "clashing_field": "logit_bias" if where == "prompts" else None,
    }
    assert (settle(driver), bool(list_restarts(driver))) == (reason, reason is Reason.PASSED)
