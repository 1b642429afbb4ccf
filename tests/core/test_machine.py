"""A gain must be possible, and a change in the machine's speed is not the candidate's."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.drift import Machine, run_once
from jetspec.bench.summary import find_prefill_fraction, summarize
from jetspec.config.model import Verify
from jetspec.core.usage import Usage
from jetspec.core.verdict.judge import judge_speculation
from jetspec.core.verdict.machine import Side, count_tokens_per_step
from jetspec.core.verdict.measurement import Level, Measurement, Sample
from jetspec.reasons import Reason

TOKENS = 101


def measure(decoding=1.0, machine=1.0, tokens_per_step=None, ttft=0.2, prefill=None):
    """`prefill` is its speed, where that is not simply the machine's."""

    def time_request(jitter):
        first = ttft / (prefill or machine) * jitter
        steps = round((TOKENS - 1) / (tokens_per_step or 1))
        return Sample(TOKENS, first, first + 4 / decoding / machine * jitter, steps + 1)

    def time_round(size, turn):
        return tuple(time_request(1 + 0.002 * (-1) ** (n + turn)) for n in range(size))

    levels = tuple(
        Level(level, tuple(time_round(size, turn) for turn in range(2)))
        for level, size in ((1, 12), (8, 8))
    )
    runs = tuple(summarize(level.concurrency, level.rounds, []) for level in levels)
    steps = round(2400 / (tokens_per_step or 1))
    counts = (
        Usage(
            drafts=steps,
            draft_tokens=3 * steps,
            accepted_tokens=2400 - steps,
            accepted_per_position=(),
            generated_tokens=2424,
            requests=24,
        )
        if tokens_per_step
        else None
    )
    return Measurement(runs, 0, counts, find_prefill_fraction(levels[0].rounds), levels=levels)


def judge(baselines, candidates, method="eagle3", **verify):
    sides = Side(tuple(baselines)), Side(tuple(candidates), method)
    return judge_speculation(*sides, Verify(**verify))


def test_a_steady_machine_is_taken_at_its_word():
    result = judge([measure()], [measure(1.5, tokens_per_step=2, prefill=0.96)])
    assert (result.finding.reason, result.machine_change) == (Reason.PASSED, None)
    assert result.throughput_gain == pytest.approx(0.461, abs=0.001)
    assert result.throughput_gain_ceiling == pytest.approx(0.909, abs=0.001)


def test_a_baseline_slowed_by_other_load_is_not_a_gain():
    result = judge([measure(machine=0.55)], [measure(1.06, tokens_per_step=1.5)])
    assert (
        result.candidate.runs[0].throughput_tok_s / result.baseline.runs[0].throughput_tok_s > 1.9
    )
    assert result.verdict != "pass" and result.throughput_gain < 0.2
    assert result.machine_change > 0.6 and result.load_throughput_gain < 0.2
    assert Reason.UNSTEADY in [warning.reason for warning in result.warnings]


@pytest.mark.parametrize("ttft", [0.2, 0.002])
def test_a_speed_up_above_the_ceiling_that_prefill_does_not_explain_is_in_doubt(ttft):
    slow = measure(machine=0.55, prefill=1.0, ttft=ttft)
    candidate = measure(1.2, tokens_per_step=1.5, ttft=ttft)
    result = judge([slow], [candidate])
    assert result.finding.reason is Reason.INCONCLUSIVE
    assert result.throughput_gain == result.throughput_gain_ceiling < 0.5
    # A second baseline, against which the candidate is possible, replaces the first.
    again = judge([slow, measure(ttft=ttft)], [candidate])
    assert (again.finding.reason, again.machine_change) == (Reason.MARGINAL, None)


def test_a_large_gain_a_little_above_its_ceiling_passes_at_the_ceiling():
    result = judge([measure(machine=0.8, prefill=1.0)], [measure(2.9, tokens_per_step=3)])
    assert result.finding.reason is Reason.PASSED and result.machine_change > 0.1
    assert result.throughput_gain == result.throughput_gain_ceiling


def test_no_repeat_is_asked_for_where_the_ceiling_is_below_a_pass():
    result = judge([measure(machine=0.5, prefill=1.0)], [measure(1.0, tokens_per_step=1.05)])
    assert result.finding.reason is Reason.NO_GAIN


def test_a_slow_prefill_never_turns_a_loss_into_a_pass():
    candidate = measure(0.95, tokens_per_step=2.5, prefill=0.5)
    assert judge([measure()], [candidate]).finding.reason is Reason.INCONCLUSIVE
    # The way back shows a steady machine, so the slow prefill is the command's own.
    assert judge([measure(), measure()], [candidate]).finding.reason is Reason.NO_GAIN
    # Nor is a machine that varies a little blamed for all of it.
    assert judge([measure(), measure(machine=0.93)], [candidate] * 3).verdict == "fail"


@pytest.mark.parametrize(("method", "prefill"), [("draft_model", 1.0), ("ngram", 1.7)])
def test_an_early_first_token_is_the_commands_own_once_repeats_of_both_agree(method, prefill):
    plain, candidate = measure(), measure(1.45, tokens_per_step=3, prefill=prefill)
    assert judge([plain] * 2, [candidate], method).machine_change
    assert judge([plain], [candidate] * 2, method).machine_change
    result = judge([plain] * 2, [candidate] * 2, method)
    assert (result.finding.reason, result.machine_change) == (Reason.PASSED, None)


@pytest.mark.parametrize("prefill", [0.7, 0.88])
def test_a_whole_draft_model_may_slow_prefill_much_or_by_just_one_draft(prefill):
    result = judge([measure()], [measure(1.2, tokens_per_step=2.5, prefill=prefill)], "draft_model")
    assert (result.finding.reason, result.machine_change) == (Reason.MARGINAL, None)


def test_a_short_wait_for_the_first_token_says_nothing_of_the_machine():
    result = judge([measure(ttft=0.008)], [measure(1.5, tokens_per_step=2, ttft=0.002)])
    assert (result.finding.reason, result.machine_change) == (Reason.PASSED, None)


def test_nor_does_a_first_token_that_comes_a_few_milliseconds_sooner():
    result = judge([measure(ttft=0.0208)], [measure(1.5, tokens_per_step=2, ttft=0.0175)], "ngram")
    assert (result.finding.reason, result.machine_change) == (Reason.PASSED, None)


def test_repeats_narrow_a_doubt_until_it_is_a_pass():
    baselines = [measure(machine=speed) for speed in (0.7, 1.2, 0.9)]
    candidates = [measure(1.5, speed, 2.5) for speed in (1.1, 0.8, 1.0)]
    assert judge(baselines[:1], candidates[:1]).finding.reason is Reason.INCONCLUSIVE
    assert judge(baselines, candidates).finding.reason is Reason.PASSED


def test_doubt_about_the_machine_does_not_excuse_a_fall_under_load():
    candidate, fallen = measure(3, 1.2, tokens_per_step=4), measure(0.8, 1.2)
    candidate = replace(candidate, levels=(candidate.levels[0], fallen.levels[1]))
    assert judge([measure()], [candidate]).finding.reason is Reason.INCONCLUSIVE


def test_a_fall_under_load_that_a_slower_machine_may_explain_is_measured_again():
    candidate, fallen = measure(5, 0.5, tokens_per_step=6), measure(1.05, 0.5)
    candidate = replace(candidate, levels=(candidate.levels[0], fallen.levels[1]))
    assert judge([measure()], [candidate]).finding.reason is Reason.INCONCLUSIVE
    assert judge([measure()] * 2, [candidate]).finding.reason is Reason.LOAD_REGRESSION


def test_without_counters_the_chunks_show_the_steps():
    assert count_tokens_per_step(replace(measure(tokens_per_step=2), acceptance=None)) == 2
    assert count_tokens_per_step(measure()) is None


@settings(derandomize=True, deadline=None, max_examples=100)
@given(*[st.floats(0.3, 3)] * 3, st.floats(1, 4), st.sampled_from([0.002, 0.2, 3]))
def test_no_gain_is_ever_above_the_ceiling(decoding, machine, prefill, tokens_per_step, ttft):
    candidate = measure(decoding, machine, tokens_per_step, ttft, prefill)
    result = judge([measure(ttft=ttft)], [candidate])
    assert result.throughput_gain <= result.throughput_gain_interval.high
    assert result.throughput_gain_interval.high <= result.throughput_gain_ceiling
    assert 1 + result.throughput_gain_ceiling <= tokens_per_step * 1.001


@pytest.mark.parametrize(("gain", "least", "most"), [(-0.1, 0, 0), (0.6, 18, 20)])
def test_whole_runs_on_a_drifting_machine(gain, least, most):
    machine = Machine(gain, step_cost=2.0, drift=0.4, straying=0.1)
    assert least <= sum(run_once(machine, seed).kept for seed in range(20)) <= most


@pytest.mark.parametrize("seed", [9, 11, 192])
def test_a_drifting_machine_does_not_replace_a_faster_incumbent(seed):
    """In these runs only the comparison with the plain command shows the drift."""
    machine = Machine(gain=0.8, incumbent=1.0, drift=0.4, straying=0.1)
    assert not run_once(machine, seed).kept
