"""A change is judged by what it does to the clients' whole requests. In virtual time."""

from dataclasses import replace

import pytest

from benchmarks.population import Device, Requests, make_h100, read_status, try_change, watch
from jetspec.core.usage import Usage
from jetspec.core.verdict.cost import fit_costs
from jetspec.core.verdict.measurement import Counts
from jetspec.demo.simulator.timing import DraftProfile, Timing
from jetspec.reasons import Reason

HEAD = DraftProfile(0.85, cost=0.05)
DEVICE = Device(Timing(18, 30, 0.3, 0.01), HEAD, noise=0.01)
ROBOT, AGENT = Requests(2300, 30, 24), Requests(0, 6000, 400)
SLOW_WHEN_LONG = replace(DEVICE, draft=replace(HEAD, context_cost=0.18))
HOUR = 3600


def find_reason(driver):
    return driver.settle().finding.reason


def change(driver, **fields):
    driver.world.device = replace(driver.world.device, **fields)


@pytest.mark.parametrize("known_from", ["prompts", "clients"])
@pytest.mark.parametrize(("drops", "reason"), [(True, Reason.NO_GAIN), (False, Reason.PASSED)])
def test_a_shared_prefix_whose_hit_is_lost_or_kept(known_from, drops, reason):
    driver = try_change(replace(DEVICE, block=1648, drops_block=drops, **{known_from: ROBOT}))
    result = read_status(driver).verification
    gain = result.throughput_gain if known_from == "prompts" else result.client_throughput_gain
    assert (find_reason(driver), result.machine_change) == (reason, None)
    assert gain == pytest.approx(driver.world.device.find_gain(ROBOT), abs=0.05)


def test_a_loss_on_the_long_prompts_that_clients_send():
    assert find_reason(try_change(replace(SLOW_WHEN_LONG, clients=AGENT))) is Reason.NO_GAIN


@pytest.mark.parametrize("timed_long", [True, False])
def test_clients_that_turn_to_long_prompts_later(timed_long):
    driver = try_change(replace(SLOW_WHEN_LONG, clients=Requests()))
    assert find_reason(driver) is Reason.PASSED
    if not timed_long:
        kept = driver.state.kept
        result = replace(kept.proof.verification, counts=(Counts(), Counts()))
        kept = replace(kept, proof=replace(kept.proof, verification=result))
        driver.state = replace(driver.state, kept=kept)
    watch(driver, 300)
    truth = driver.world.device.find_gain(Requests())
    assert read_status(driver).live.gain == pytest.approx(truth, abs=0.1)
    change(driver, clients=replace(AGENT, own=6000 if timed_long else 12000))
    watch(driver, 900)
    gain = read_status(driver).live.gain
    assert gain < 0 if timed_long else gain is None
    watch(driver, HOUR)
    assert find_reason(driver) is Reason.REGRESSED


@pytest.mark.parametrize(("penalty", "reason"), [(0.07, Reason.REGRESSED), (0.01, Reason.PASSED)])
def test_a_batch_beyond_those_that_were_measured(penalty, reason):
    device = replace(DEVICE, draft=replace(HEAD, load_penalty=penalty), clients=Requests())
    driver = try_change(device)
    assert find_reason(driver) is Reason.PASSED
    change(driver, clients=Requests(batch=20))
    watch(driver, 600)
    assert read_status(driver).live.gain is None
    watch(driver, HOUR)
    assert find_reason(driver) is reason


def test_a_loss_at_a_batch_that_clients_already_send():
    device = replace(DEVICE, draft=replace(HEAD, load_penalty=0.06), clients=Requests(batch=20))
    assert find_reason(try_change(device)) is Reason.NO_GAIN


@pytest.mark.parametrize(("batch", "is_kept"), [(2, True), (4, False)])
def test_a_limit_to_small_batches_must_leave_the_clients_a_gain(batch, is_kept):
    device = replace(DEVICE, draft=replace(HEAD, load_penalty=0.12), clients=Requests(batch=batch))
    driver = try_change(device)
    assert [each.tuning.most_batch for each in driver.state.ledger][-1] == 2
    assert bool(driver.world.process.tuning.speculative) == is_kept


def test_the_clients_gain_is_withheld_beyond_the_measured_loads():
    driver = try_change(replace(DEVICE, clients=Requests(6000, 100, 200, batch=20)))
    status = read_status(driver)
    assert (status.reason, status.verification.client_throughput_gain) == ("Passed", None)


def test_a_cached_token_still_delays_the_first_token():
    """The first tokens are an H100's: 107 new tokens, 8,007 new, and 8,000 cached with 29 new."""
    driver = try_change(replace(DEVICE, timing=Timing(5, 18, 0.026)))
    proof = driver.state.kept.proof
    counts = [
        replace(
            each,
            single=Usage(0, 1, 107, 0, 32, 0.0208),
            long=Usage(0, 1, 8007, 0, 32, 0.2274),
            repeated=Usage(0, 1, 8007, 8000, 32, 0.0617),
        )
        for each in proof.verification.counts
    ]
    plain = fit_costs(replace(proof.verification, counts=counts), proof.prefill_fraction).plain
    assert plain.time_first_token(Usage(0, 1, 15029, 15000)) == pytest.approx(0.0982, rel=0.05)


def test_clients_that_are_refused_once_it_is_kept():
    driver = try_change(replace(DEVICE, clients=Requests()))
    assert find_reason(driver) is Reason.PASSED
    driver.world.refuses = True
    watch(driver, HOUR)
    assert find_reason(driver) is Reason.REGRESSED


@pytest.mark.parametrize(("fixed", "reason"), [(0.16, Reason.REGRESSED), (0, Reason.PASSED)])
def test_a_lookup_that_stops_matching(fixed, reason):
    lookup = replace(HEAD, fixed_cost=fixed)
    driver = try_change(replace(DEVICE, draft=lookup, method="ngram", clients=Requests()))
    assert find_reason(driver) is Reason.PASSED
    change(driver, draft=replace(lookup, drafting=0))
    watch(driver, HOUR)
    assert find_reason(driver) is reason


def test_a_later_first_token_is_not_an_unsteady_machine():
    driver = try_change(replace(make_h100("eagle3", 5, 0.4), noise=0.01))
    status = read_status(driver)
    assert (status.reason, status.run.restarts) == ("Passed", 1)
    assert status.verification.machine_change is None


def test_nor_does_it_excuse_a_fall_under_load():
    device = replace(make_h100("eagle3", 5, 0.4), noise=0.01)
    driver = try_change(replace(device, draft=replace(device.draft, load_penalty=0.025)))
    assert driver.state.run.verdicts[0].finding.reason is Reason.LOAD_REGRESSION
