import random

import pytest

from benchmarks import verdicts
from benchmarks.timings import Case, make_devices, take_measurement
from jetspec.bench.prompts import rank_prompts
from jetspec.bench.sampling import Taken
from jetspec.config.records import Prompt
from jetspec.core.verdict.measurement import Sample
from jetspec.reasons import Reason


class Scripted:
    """Its speed and its heat are functions of how many single requests have been sent."""

    def __init__(self, speed=lambda n: 1.0, hot=lambda n: False, prompts=12, late=False):
        self.speed, self.hot, self.prompts, self.late = speed, hot, prompts, late
        self.chance = random.Random(1)
        self.sent = self.waves = 0

    def take(self, concurrency):
        if concurrency > 1:
            self.waves += 1
            return Taken((self.time(),) * concurrency, self.hot(self.sent))
        hot, samples = self.hot(self.sent), []
        for _ in range(self.prompts):
            samples.append(self.time())
            self.sent += 1
        return Taken(tuple(samples), hot)

    def time(self):
        seconds = self.chance.gauss(1, 0.01) / self.speed(self.sent)
        return Sample(101, seconds / 100, seconds, 101)

    def is_late(self):
        return self.late


def count(source, baseline=None, **options):
    take_measurement(source, baseline, **options)
    return source.sent, source.waves


@pytest.mark.parametrize(("prompts", "requests"), [(12, 24), (10, 20), (5, 25), (1, 24)])
def test_a_baseline_takes_its_whole_sample(prompts, requests):
    assert count(Scripted(prompts=prompts)) == (requests, 4)


@pytest.mark.parametrize(
    ("speed", "options", "expected"),
    [
        (1.6, {}, (24, 1)),
        (1.6, {"request": {"temperature": 0}}, (12, 1)),
        (0.9, {"request": {"temperature": 0}}, (12, 1)),
        (1.3, {}, (48, 1)),
        (1.6, {"full": True}, (24, 4)),
        (1.3, {"soundness_only": True}, (12, 1)),
    ],
)
def test_a_candidate_stops_when_clear_or_at_the_cap(speed, options, expected):
    assert count(Scripted(lambda n: speed), take_measurement(Scripted()), **options) == expected


def test_out_of_time_a_close_call_is_left_to_the_estimate():
    assert count(Scripted(lambda n: 1.3, late=True), take_measurement(Scripted())) == (24, 1)


@pytest.mark.parametrize("prompts", [12, 3])
@pytest.mark.parametrize("change_at", [6, 12, 18])
def test_what_came_before_a_drift_is_measured_again(change_at, prompts):
    result = take_measurement(Scripted(lambda n: 1.0 if n < change_at else 0.8, prompts=prompts))
    assert result.runs[0].throughput_tok_s == pytest.approx(101 * 0.8, rel=0.01)
    assert result.warnings == ()


def test_a_candidate_that_drifts_in_its_one_round_is_not_believed():
    source = Scripted(lambda n: 2.2 if n < 6 else 1.2)
    result = take_measurement(source, take_measurement(Scripted()))
    assert result.runs[0].throughput_tok_s == pytest.approx(101 * 1.2, rel=0.01)


@pytest.mark.parametrize("request_fields", [{}, {"temperature": 0}])
def test_a_method_that_remembers_answers_gains_nothing_from_repeats(request_fields):
    class Remembering(Scripted):
        def time(self):
            return Sample(101, 0.01, 0.34, 26) if self.sent >= 12 else Sample(101, 0.01, 1.0, 101)

    found = take_measurement(Remembering(), take_measurement(Scripted()), request_fields)
    assert [run.tpot_ms_p50 for run in found.runs] == pytest.approx([9.9, 9.9])


def test_a_throttled_round_is_measured_again():
    result = take_measurement(source := Scripted(hot=lambda n: n < 12))
    assert (source.sent, result.warnings) == (36, ())


@pytest.mark.parametrize("trouble", [{"speed": lambda n: 0.98**n}, {"hot": lambda n: True}])
def test_endless_trouble_ends_in_a_warning(trouble):
    result = take_measurement(source := Scripted(**trouble))
    assert source.sent == 48
    assert [each.reason for each in result.warnings] == [Reason.UNSTEADY]


def test_the_simulated_devices_have_the_gain_that_they_claim():
    before, after = make_devices(Case(0.35), random.Random(0))
    before.noise = after.noise = 0
    speeds = [take_measurement(each).runs[0].throughput_tok_s for each in (before, after)]
    assert speeds[1] / speeds[0] == pytest.approx(1.35, abs=0.001)


@pytest.mark.parametrize(("change", "least", "most"), [(0, 0, 5), (-0.1, 85, 100)])
def test_a_quick_share_of_the_load_benchmark(change, least, most):
    results = [verdicts.judge_once(Case(0.5, change), seed) for seed in range(150)]
    rate = verdicts.find_share(results, lambda v: v.finding.reason is Reason.LOAD_REGRESSION)
    assert least <= rate <= most


def test_a_round_spans_the_lengths_of_many_prompts_and_repeats_none():
    prompts = [Prompt(({"role": "user", "content": "x" * n},)) for n in range(1, 61)]
    ranked = rank_prompts(prompts + prompts[:5])
    assert [len(each.messages[0]["content"]) for each in ranked[:12]] == list(range(3, 61, 5))
    assert len(ranked) == 60
