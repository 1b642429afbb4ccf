from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jetspec.config.model import Verify
from jetspec.core.run.depth import MAX_DEPTH, DepthPoint, choose_depth, predict_gain
from jetspec.core.usage import Usage
from jetspec.core.verdict.result import Verification
from jetspec.reasons import Finding, Reason

VERIFY = Verify()
PADDING = 0.04


def measure(depth, chance, cost, fixed=0.0, plain=0.0, reach=1.0, prefill=0.0):
    """A trial of 100,000 tokens, `plain` of which have no draft."""
    survival = [chance ** (n + 1) * reach**n for n in range(depth)]
    width = sum(reach**n for n in range(depth))
    drafts = round(100_000 * (1 - plain) / (1 + sum(survival)))
    accepted = tuple(round(drafts * share) for share in survival)
    decode = plain + drafts / 100_000 * (1 + fixed + cost * width)
    time = prefill + (1 - prefill) * decode
    passed = 1 / time >= 1.3 and decode <= 0.8
    verification = Verification(
        "pass" if passed else "marginal",
        Finding(Reason.PASSED if passed else Reason.MARGINAL, ""),
        throughput_gain=1 / time - 1,
        tpot_drop=1 - decode,
        acceptance=Usage(
            drafts=drafts,
            draft_tokens=round(drafts * width),
            accepted_tokens=sum(accepted),
            accepted_per_position=accepted,
            generated_tokens=100_010,
            requests=10,
        ),
    )
    return DepthPoint(depth, verification, prefill / time)


def change(point, **fields):
    return replace(point, verification=replace(point.verification, **fields))


def fail(point, reason):
    return change(point, verdict="fail", finding=Finding(reason, ""))


@pytest.mark.parametrize("extra", [{}, {"prefill": 0.3}, {"plain": 0.4, "reach": 0.8}])
def test_one_trial_predicts_a_lower_depth(extra):
    truth = measure(2, 0.8, 0.2, **extra).verification.throughput_gain
    assert predict_gain([measure(6, 0.8, 0.2, PADDING, **extra)], 2) == pytest.approx(
        truth, abs=0.002
    )


def test_two_trials_tell_the_fixed_cost_from_the_rest():
    low, middle, high = (
        measure(d, 0.85, 0.05, 0.5 + n * PADDING) for n, d in enumerate((3, 6, 11))
    )
    truth = middle.verification.throughput_gain
    assert predict_gain([low, high], 6) == pytest.approx(truth, abs=0.002)


def test_high_acceptance_jumps_far():
    point = measure(3, 0.92, 0.05)
    choice = choose_depth([point], VERIFY)
    assert choice.depth >= 8
    assert choice.predicted_gain > point.verification.throughput_gain


def test_it_goes_no_higher_at_low_acceptance_though_that_would_pay():
    point = measure(3, 0.75, 0.01)
    assert predict_gain([point], 8) > point.verification.throughput_gain + 0.3
    assert choose_depth([point], VERIFY) is None


def test_filler_where_a_lookup_finds_nothing_does_not_hold_the_depth_down():
    point = measure(3, 0.92, 0.01, fixed=0.1)
    counts = point.verification.acceptance
    # Two steps in three find no match, and draft three tokens that are rejected.
    drafts, generated = 3 * counts.drafts, counts.generated_tokens + 2 * counts.drafts
    filled = counts._replace(drafts=drafts, draft_tokens=3 * drafts, generated_tokens=generated)
    point = change(point, acceptance=filled, throughput_gain=filled.tokens_per_step / 1.13 - 1)
    assert filled.acceptance_rate < 0.33
    assert choose_depth([point], VERIFY).depth > 3


def test_cutting_a_wasted_tail_turns_marginal_into_a_pass():
    point = measure(5, 0.6, 0.2)
    choice = choose_depth([point], VERIFY)
    assert point.verification.verdict == "marginal"
    assert choice.depth == 2
    assert measure(2, 0.6, 0.2).verification.verdict == "pass"


def test_under_two_percent_is_not_worth_a_restart():
    point = measure(5, 0.72, 0.12)
    assert predict_gain([point], 4) > point.verification.throughput_gain
    assert choose_depth([point], VERIFY) is None


def test_it_stops_when_no_depth_could_be_kept():
    point = measure(5, 0.6, 0.35)
    assert choose_depth([point], VERIFY) is None
    assert choose_depth([point], Verify(on_marginal="keep")).depth == 1


def test_tpot_must_be_able_to_pass_too():
    assert choose_depth([measure(5, 0.6, 0.2)], Verify(min_tpot_drop=0.5)) is None


def test_the_next_trial_goes_half_way_to_a_depth_that_failed():
    assert choose_depth([measure(3, 0.92, 0.05)], VERIFY, excluded={7}).depth == 5


def test_a_load_regression_leads_only_lower():
    assert choose_depth([fail(measure(3, 0.92, 0.05), Reason.LOAD_REGRESSION)], VERIFY) is None
    assert choose_depth([fail(measure(5, 0.6, 0.2), Reason.LOAD_REGRESSION)], VERIFY).depth == 2


@pytest.mark.parametrize(
    "points",
    [
        [],
        [change(measure(3, 0.92, 0.05), acceptance=None)],
        [change(measure(3, 0.92, 0.05), throughput_gain=None)],
        [
            change(
                measure(3, 0.92, 0.05),
                acceptance=Usage(
                    drafts=0,
                    draft_tokens=0,
                    accepted_tokens=0,
                    accepted_per_position=(0, 0, 0),
                    generated_tokens=100,
                    requests=1,
                ),
            )
        ],
        [fail(measure(3, 0.92, 0.05), Reason.BAD_OUTPUT)],
    ],
)
def test_nothing_to_go_on_stops(points):
    assert choose_depth(points, VERIFY) is None


def test_missing_positions_and_tpot_are_made_good():
    point = measure(5, 0.6, 0.2)
    counts = point.verification.acceptance._replace(accepted_per_position=())
    assert choose_depth([change(point, acceptance=counts, tpot_drop=None)], VERIFY).depth == 2


@st.composite
def any_point(draw):
    depth, count = draw(st.integers(1, 24)), st.integers(0, 500)
    accepted = tuple(draw(st.lists(count, max_size=depth + 1)))
    counts = Usage(
        drafts=draw(count),
        draft_tokens=draw(count),
        accepted_tokens=sum(accepted),
        accepted_per_position=accepted,
        generated_tokens=draw(count),
        requests=draw(count),
    )
    point = replace(measure(depth, 0.5, 0.1), prefill_fraction=draw(st.floats(0, 1)))
    return change(point, acceptance=counts, throughput_gain=draw(st.floats(-1, 5)))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(any_point(), max_size=4), st.sets(st.integers(1, 16), max_size=3))
def test_the_rules_hold_even_for_counters_that_make_no_sense(points, excluded):
    choice = choose_depth(points, VERIFY, excluded)
    if choice is None:
        return
    assert 1 <= choice.depth <= MAX_DEPTH
    assert choice.depth not in excluded | {point.depth for point in points}
    assert any(p.depth > choice.depth or p.verification.acceptance.accepted_tokens for p in points)


def test_no_prediction_is_above_what_the_tokens_of_a_step_allow():
    # A machine that sped up makes a drafting step look cheaper than a plain one.
    point = measure(3, 0.7, 0.0)
    flattered = change(point, throughput_gain=2 * point.verification.throughput_gain + 1)
    assert 1 + predict_gain([flattered], 2) <= (1 + 0.7 + 0.7**2) * 1.01
