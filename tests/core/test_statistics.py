import math

import pytest

from jetspec.core.verdict.statistics import (
    Ratio,
    Variance,
    add_variances,
    compare_logs,
    find_percentile,
    find_t_quantile,
    find_tail_chance,
)


@pytest.mark.parametrize(
    ("confidence", "degrees", "expected"),
    [(0.95, 1, 12.706), (0.95, 2, 4.303), (0.95, 7, 2.365), (0.99, 12, 3.055), (0.95, 120, 1.980)],
)
def test_t_quantiles_match_the_tables(confidence, degrees, expected):
    assert find_t_quantile(confidence, degrees) == pytest.approx(expected, abs=0.001)


def test_percentiles_interpolate():
    assert find_percentile([4, 1, 3, 2], 50) == 2.5
    assert find_percentile([0, 100], 99) == pytest.approx(99)
    assert find_percentile([], 50) == 0


def test_equal_variances_add_their_degrees():
    assert add_variances([Variance(2, 5), Variance(2, 5)]) == Variance(4, 10)


def test_logs_are_compared_with_pooled_noise():
    ratio = compare_logs([1, 2, 3], [0, 2])
    assert ratio.value == pytest.approx(math.e)
    assert (ratio.error, ratio.degrees) == (pytest.approx(math.sqrt(4 / 3 * 5 / 6)), 3)


def test_a_huge_error_still_has_finite_bounds():
    assert all(map(math.isfinite, Ratio(1.0, 500.0, 1).bound(0.999)))


def test_with_a_flat_prior_every_count_is_as_likely():
    assert find_tail_chance(7, 9, 1, 1) == pytest.approx(0.3)
