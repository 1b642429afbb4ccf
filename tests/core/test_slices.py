"""Comparing two sides' traffic. The full error rates come from benchmarks/traffic.py."""

import pytest

from benchmarks.traffic import SIDES, count_looks_until_regressed, count_verdicts
from jetspec.bench.summary import add_traffic
from jetspec.config.model import Verify
from jetspec.core.usage import Usage
from jetspec.core.verdict.judge import judge_soundness, judge_speculation
from jetspec.core.verdict.machine import Side
from jetspec.core.verdict.measurement import Measurement
from jetspec.core.verdict.slices import compare_first_tokens
from jetspec.reasons import Reason


def serve(prompt=200, batch=1, tokens_per_step=None, slowdown=1.0):
    """A step is slowed by its context and its batch; with drafts it takes twice as long."""
    steps = 120 / (tokens_per_step or 1)
    step = 0.02 * slowdown * (1 + prompt / 2000) * batch**0.5 * (2 if tokens_per_step else 1)
    drafts = (steps, 3 * steps, 120 - steps) if tokens_per_step else ()
    return Usage(15, 1, prompt, 0, 121, 0.01, step * steps, (steps + 1) / batch, *drafts)


def judge(before, after):
    one, other = (add_traffic(Measurement(()), side, False) for side in (before, after))
    return judge_speculation(Side((one,)), Side((other,), "eagle3"), Verify()), one, other


@pytest.mark.parametrize("heavy", [{"prompt": 6000}, {"batch": 6}, {"slowdown": 2.5}], ids=str)
def test_lighter_traffic_after_the_change_is_no_gain(heavy):
    even = {"tokens_per_step": 2}
    result, before, after = judge(
        [serve()] * 5 + [serve(**heavy)] * 19, [serve(**even)] * 20 + [serve(**even, **heavy)] * 4
    )
    assert after.runs[0].throughput_tok_s > 1.3 * before.runs[0].throughput_tok_s
    assert result.finding.reason is Reason.NO_GAIN
    assert (result.source, result.throughput_gain) == ("traffic", pytest.approx(0, abs=0.02))


def test_a_real_gain_shows_through_heavier_traffic_and_has_an_interval():
    fast = {"tokens_per_step": 3}
    result, *_ = judge([serve()] * 24, [serve(**fast)] * 4 + [serve(6000, **fast)] * 20)
    interval = result.throughput_gain_interval
    assert result.finding.reason is Reason.PASSED
    assert 0.4 < interval.low < 0.5 < interval.high < 0.6
    assert result.tpot_drop == pytest.approx(1 / 3, abs=0.01)


@pytest.mark.parametrize("heavy", [{"prompt": 6000}, {"batch": 6}], ids=str)
def test_sides_with_nothing_in_common_give_no_figure(heavy):
    result, before, after = judge([serve(**heavy)] * 24, [serve(tokens_per_step=2)] * 24)
    assert (result.finding.reason, result.throughput_gain) == (Reason.INCONCLUSIVE, None)
    assert judge_soundness(before, after).finding.reason is Reason.APPLIED


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(("cached", "reason"), [(0, Reason.NO_GAIN), (2200, Reason.PASSED)])
def test_cache_hits_that_are_lost_are_charged_to_the_change(batch, cached, reason):
    def hit(usage, tokens):
        return usage._replace(cached_tokens=tokens, prefill_seconds=(2300 - tokens) / 250)

    after = [hit(serve(2300, batch, tokens_per_step=4), cached)] * 24
    result, *_ = judge([hit(serve(2300, batch), 2200)] * 24, after)
    assert result.finding.reason is reason


def test_a_first_token_that_cannot_be_compared_is_not_taken_as_unchanged():
    before = [serve()._replace(prefill_seconds=0)] * 24
    result, *_ = judge(before, [serve(tokens_per_step=4)._replace(prefill_seconds=1)] * 24)
    assert result.finding.reason is Reason.INCONCLUSIVE


@pytest.mark.parametrize(("spread", "sooner"), [(1, None), (6, pytest.approx(1, abs=0.05))])
def test_first_tokens_are_compared_across_a_gap_only_if_each_sides_prompts_vary(spread, sooner):
    def serve_prompts(longest, **options):
        lengths = [longest / spread ** (n / 23) for n in range(24)]
        return tuple(serve(n, **options)._replace(prefill_seconds=n / 500) for n in lengths)

    before, after = serve_prompts(45 * spread), serve_prompts(30, tokens_per_step=3)
    found = compare_first_tokens(before, after)
    assert (found and found.value) == sooner


@pytest.mark.parametrize("gain", [0.1, 0.5])
def test_whole_measurements_of_varied_clients(gain):
    assert count_verdicts(*SIDES["more bursts before"], gain, 10)[0] == 0


def test_varied_clients_show_a_loss_and_only_a_loss():
    assert all(count_looks_until_regressed(-0.15, 60, seed) for seed in range(4))
    assert not any(count_looks_until_regressed(0.05, 200, seed) for seed in range(4))
