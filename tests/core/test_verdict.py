import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from jetspec.bench.summary import summarize
from jetspec.config.model import Verify
from jetspec.core.verdict.judge import judge_as_measured, judge_soundness
from jetspec.core.verdict.measurement import Answer, Level, Measurement, Sample
from jetspec.core.verdict.result import Verification
from jetspec.reasons import Reason

VERIFY = Verify()


def time_request(speed, tokens=101, ttft=0.001):
    return Sample(tokens, ttft, ttft + (tokens - 1) * 0.01 / speed, tokens)


def assemble(rounds, waves):
    levels = (Level(1, tuple(rounds)), *(Level(len(each[0]), tuple(each)) for each in waves))
    runs = tuple(summarize(level.concurrency, level.rounds, []) for level in levels)
    return Measurement(runs, levels=levels)


def measure(speed=1.0, loads=None, jitter=0.001, **request):
    rounds = [
        tuple(time_request(speed * (1 + jitter * (-1) ** (n + r)), **request) for n in range(12))
        for r in range(2)
    ]
    waves = [
        [(time_request(each, **request),) * size for each in speeds]
        for size, speeds in (loads or {8: [1.0, 1.0, 1.0]}).items()
    ]
    return assemble(rounds, waves)


def judge(candidate, baseline=None):
    return judge_as_measured(baseline or measure(), candidate, VERIFY)


@pytest.mark.parametrize(
    ("speed", "verdict", "reason"),
    [
        (1.31, "pass", Reason.PASSED),
        (1.29, "marginal", Reason.MARGINAL),
        (1.11, "marginal", Reason.MARGINAL),
        (1.09, "fail", Reason.NO_GAIN),
        (0.8, "fail", Reason.NO_GAIN),
    ],
)
def test_both_sides_of_each_threshold(speed, verdict, reason):
    result = judge(measure(speed))
    assert (result.verdict, result.finding.reason, result.close) == (verdict, reason, False)
    assert result.throughput_gain_interval.low < speed - 1 < result.throughput_gain_interval.high
    assert result.single_stream_passed == (verdict == "pass")


def test_the_message_is_the_figures():
    result = judge(measure(1.52, {8: [1.04, 1.04]}))
    assert result.finding.message == "throughput +52%, TPOT -34%, +4% at concurrency 8"


def test_throughput_from_a_quicker_first_token_alone_does_not_pass():
    result = judge(measure(ttft=0.001), measure(ttft=1.0))
    assert result.throughput_gain > 0.9
    assert result.verdict == "marginal"


def test_the_estimate_decides_a_close_call_and_says_so():
    result = judge(measure(1.32, jitter=0.05), measure(jitter=0.05))
    assert (result.verdict, result.close) == ("pass", True)


@pytest.mark.parametrize("tokens", [11, 400])
def test_answers_of_another_length_do_not_tilt_the_gain(tokens):
    baseline, candidate = measure(ttft=0.5), measure(ttft=0.5, tokens=tokens)
    plain = candidate.runs[0].throughput_tok_s / baseline.runs[0].throughput_tok_s
    result = judge(candidate, baseline)
    assert abs(plain - 1) > 0.3
    assert (result.throughput_gain, result.load_throughput_gain) == (0, 0)


def test_a_fall_under_load_fails_a_pass():
    result = judge(measure(1.5, {8: [0.8, 0.81]}))
    assert (result.verdict, result.finding.reason) == ("fail", Reason.LOAD_REGRESSION)
    assert result.single_stream_passed


def test_a_fall_within_the_noise_of_the_waves_is_only_a_warning():
    result = judge(measure(1.5, {8: [0.6, 1.1]}))
    assert result.verdict == "pass"
    assert [each.reason for each in result.warnings] == [Reason.UNSTEADY]


def test_a_fall_that_any_restart_could_cause_is_no_regression():
    assert judge(measure(1.5, {8: [0.98, 0.98]})).verdict == "pass"


def test_the_workloads_own_level_must_not_fall_either():
    baseline = measure(loads={4: [1, 1, 1], 8: [1, 1, 1]})
    result = judge(measure(1.5, {4: [0.8, 0.8], 8: [1.1, 1.1]}), baseline)
    assert result.finding.reason is Reason.LOAD_REGRESSION
    assert result.load_throughput_gain == pytest.approx(0.1, abs=0.001)


def test_the_gain_of_each_kind():
    def measure_kinds(speed):
        rounds = [(time_request(1), time_request(speed))] * 2
        return replace(assemble(rounds, []), kinds=("chat", "editing"))

    gains = judge(measure_kinds(2), measure_kinds(1)).gain_per_kind
    assert {kind: round(gain, 2) for kind, gain in gains.items()} == {"chat": 0, "editing": 1}


def test_summaries_alone_give_plain_ratios():
    result = judge(Measurement(measure(1.5).runs), Measurement(measure().runs))
    assert (result.verdict, result.throughput_gain_interval) == ("pass", None)


def test_fast_but_wrong_fails():
    baseline = replace(measure(), answers=(Answer("p", "sound", 100),))
    candidate = replace(measure(3), answers=(Answer("p", "other", 100, flaws=("stutter",)),))
    for result in (judge(candidate, baseline), judge_soundness(baseline, candidate)):
        assert (result.verdict, result.finding.reason) == ("fail", Reason.BAD_OUTPUT)


@pytest.mark.parametrize(("speed", "warnings"), [(0.98, []), (0.7, [Reason.SLOWER])])
def test_a_sound_change_is_applied_however_slow(speed, warnings):
    result = judge_soundness(measure(), measure(speed))
    assert (result.verdict, result.finding.reason) == ("pass", Reason.APPLIED)
    assert [each.reason for each in result.warnings] == warnings


def test_a_sound_change_needs_no_baseline():
    assert judge_soundness(None, measure()).finding.reason is Reason.APPLIED


SECONDS = st.floats(0, 1000).map(lambda seconds: round(seconds, 6))
SAMPLES = st.builds(
    lambda n, a, b: Sample(n, min(a, b), max(a, b), n), st.integers(0, 300), SECONDS, SECONDS
)
ROUNDS = st.lists(st.tuples(SAMPLES, SAMPLES), min_size=1, max_size=3)
MEASUREMENTS = st.builds(lambda rounds, waves: assemble(rounds, [waves]), ROUNDS, ROUNDS)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(MEASUREMENTS, MEASUREMENTS)
def test_any_timings_give_a_verification_that_can_be_stored(baseline, candidate):
    result, adapter = judge(candidate, baseline), TypeAdapter(Verification)
    json.dumps(adapter.dump_python(result), allow_nan=False)
    assert adapter.validate_json(adapter.dump_json(result)) == result
