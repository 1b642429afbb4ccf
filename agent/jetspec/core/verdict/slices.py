"""How much faster one side's traffic was served than another's, from slices of vLLM's counters.

The two sides served different requests, so their totals cannot be compared: a step takes longer
with a longer context and in a larger batch. So the effect of each is fitted and taken out. Slices
that are then much slower than their side's quickest were slowed by something else on the device,
and are left out. So are those with a context or a batch beyond the other side's range. The tokens
that a step yields do not depend on the machine, and come from all slices.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import mul
from typing import NamedTuple

from jetspec.core.usage import Usage, add_usage
from jetspec.core.verdict.cost import served_speedup
from jetspec.core.verdict.statistics import (
    Ratio,
    Variance,
    add_variances,
    average,
    compare_logs,
    find_percentile,
)

Slices = tuple[Usage, ...]

SHORT_CONTEXT = 256
"""Added to each context: a step takes about the same time with any shorter one."""

ALONE = 1.1
"""In a larger batch, the first token waits for the steps of other requests."""

NEGLIGIBLE_PREFILL = 0.03
"""Of a request's time."""

REACH = math.log(1.2)
"""How far a slice may lie outside the other side's range."""

PREFILL_REACH = 0.25
"""For first tokens, this share of the range's width is added, since a wide range shows what a
token costs. The fit of a step's time does not hold that far."""

DISTURBED = math.log(1.10)
QUIET_PERCENTILE = 10
REFITS = 4
LEAST_SPREAD = 0.05
"""Loads that vary less than this, in all, show little of their effect."""

LEAST_SHARED = 2
"""Of each side's slices, in the range of loads that both have."""

LEAST_STEP_ERROR = 0.01
LEAST_PREFILL_ERROR = 0.07
"""Prompts of one length still differ, in their images for instance."""

ASSUMED_NOISE = 0.15
"""Of one slice, where there are too few to tell."""


class _Point(NamedTuple):
    """A slice's time, and the loads that it depends on, all as logarithms."""

    time: float
    loads: tuple[float, ...]
    usage: Usage


_Sides = list[list[_Point]]


@lru_cache(maxsize=16)  # Every turn of a run asks again.
def compare_decoding(before: Slices, after: Slices) -> Ratio | None:
    """Return decoding speed, after over before; None if the sides' loads share too little."""
    found = _compare_steps(before, after)
    if found is None:
        return None
    step, yields = found[0], [count_yield(side) for side in (before, after)]
    variance = add_variances([Variance(e.error**2, e.degrees) for e in (step, *yields)])
    value = step.value * yields[1].value / yields[0].value
    return Ratio(value, math.sqrt(variance.value), variance.degrees)


@lru_cache(maxsize=16)
def compare_first_tokens(before: Slices, after: Slices, alone: bool = False) -> Ratio | None:
    """Return how many times sooner the first token came, in the slices whose steps were quiet.

    A lower share of cached tokens is charged to `after`, and a higher one is not credited.
    `alone`: only for requests that did not wait for others.
    """
    steps = _compare_steps(before, after)
    if steps is None:
        return None
    missed = [_find_uncached_share(add_usage(side)) for side in (before, after)]
    sides = [
        _time_prefills([p.usage for p in side if not alone or p.usage.batch <= ALONE], scale)
        for side, scale in zip(steps[1], (1.0, min(missed[0] / missed[1], 1.0)), strict=True)
    ]
    found = _compare_times(sides, LEAST_PREFILL_ERROR, PREFILL_REACH)
    return found and found[0]


def compare_requests(before: Slices, after: Slices) -> Ratio | None:
    """Return throughput, after over before, for the requests that came after; None if unknown."""
    decoding = compare_decoding(before, after)
    if decoding is None:
        return None
    prefill, fraction = compare_first_tokens(before, after), add_usage(after).prefill_fraction
    if prefill is None and fraction > NEGLIGIBLE_PREFILL:
        return None
    # An unknown first token is counted as the worst that it could be.
    ratio = served_speedup(decoding.value, fraction, prefill.value if prefill else 0.0)
    return Ratio(ratio, decoding.error * (1 - fraction) * decoding.value / ratio, decoding.degrees)


def count_yield(slices: Sequence[Usage]) -> Ratio:
    """Return the tokens that a step yields, with the error that differing requests give it."""
    total, count = add_usage(slices), len(slices)
    mean = total.tokens_per_step
    if not total.drafts:
        return Ratio(mean)
    if count < 3:
        return Ratio(mean, ASSUMED_NOISE)
    squares = sum((each.decoded - mean * each.steps) ** 2 for each in slices)
    return Ratio(mean, math.sqrt(squares * count / (count - 1)) / total.decoded, count - 1)


@lru_cache(maxsize=16)
def _compare_steps(before: Slices, after: Slices) -> tuple[Ratio, _Sides] | None:
    return _compare_times([_time_steps(before), _time_steps(after)], LEAST_STEP_ERROR)


def _time_steps(slices: Slices) -> list[_Point]:
    # A step that checks more drafts is slower. Each side is taken at its own usual number.
    usual = 1 + add_usage(slices).drafted_per_step

    def list_loads(each: Usage) -> tuple[float, ...]:
        loads = (each.context + SHORT_CONTEXT, each.batch, (1 + each.drafted_per_step) / usual)
        return tuple(map(math.log, loads))

    timed = (each for each in slices if each.is_timed)
    return [_Point(math.log(e.step_seconds), list_loads(e), e) for e in timed]


def _find_uncached_share(usage: Usage) -> float:
    return max(usage.uncached, 1) / max(usage.uncached + usage.cached, 1)


def _time_prefills(slices: Sequence[Usage], scale: float) -> list[_Point]:
    return [
        _Point(
            math.log(each.prefill_seconds / each.requests),
            (math.log(max(each.uncached, 1) * scale), math.log(each.batch)),
            each,
        )
        for each in slices
        if each.prefill_seconds > 0
    ]


def _compare_times(
    sides: _Sides, least_error: float, widening: float = 0.0
) -> tuple[Ratio, _Sides] | None:
    """Return before's time over after's at equal loads, and the points that were not disturbed."""
    if not all(sides):
        return None
    quiet, slopes = sides, [0.0] * len(sides[0][0].loads)
    for _ in range(REFITS):
        slopes = _fit_slopes(quiet, slopes)
        quiet = [_drop_disturbed(side, slopes) for side in sides]
    shared = [_keep_within(one, other, widening) for one, other in (quiet, quiet[::-1])]
    if min(map(len, shared)) < LEAST_SHARED:
        return None
    first, second = ([_adjust(point, slopes) for point in side] for side in shared)
    ratio = compare_logs(first, second)
    return Ratio(ratio.value, math.hypot(ratio.error, least_error), ratio.degrees), quiet


def _keep_within(points: list[_Point], others: list[_Point], widening: float) -> list[_Point]:
    """Keep the points whose context and batch are in the others' range.

    Drafts are not compared, since one side may not draft at all.
    """
    columns = list(zip(*(each.loads[:2] for each in others), strict=True))
    margins = [REACH + widening * (max(column) - min(column)) for column in columns]
    ranges = [(min(c) - m, max(c) + m) for c, m in zip(columns, margins, strict=True)]
    return [
        point
        for point in points
        if all(a <= x <= b for x, (a, b) in zip(point.loads, ranges, strict=False))
    ]


def _fit_slopes(sides: _Sides, slopes: list[float]) -> list[float]:
    """Fit each load's effect by least squares, on the differences within each side.

    So a difference between the sides is never put down to a load by the fit itself.
    """
    slopes = list(slopes)
    for index in range(len(slopes)):
        slopes[index], products, squares = 0.0, 0.0, LEAST_SPREAD**2
        for side in sides:
            mean = average([point.loads[index] for point in side])
            for point in side:
                products += (point.loads[index] - mean) * _adjust(point, slopes)
                squares += (point.loads[index] - mean) ** 2
        # More load is never quicker, and never costs more than in proportion.
        slopes[index] = min(max(products / squares, 0.0), 1.0)
    return slopes


def _drop_disturbed(points: list[_Point], slopes: list[float]) -> list[_Point]:
    times = [_adjust(point, slopes) for point in points]
    limit = find_percentile(times, QUIET_PERCENTILE) + DISTURBED
    return [point for point, time in zip(points, times, strict=True) if time <= limit]


def _adjust(point: _Point, slopes: list[float]) -> float:
    return point.time - sum(map(mul, slopes, point.loads))
