"""Telling a change in the machine's speed from the effect of a command.

Two measurements are minutes and a restart apart, and other load, heat or a slow start can make
either of them slower. Three things show that this happened:

    the ceiling    Decoding cannot speed up by more than the tokens that a step yields.
    prefill        Speculation does not speed it up, and delays it only as far as the model allows.
                   The long prompt shows it best, since a delay of a step is small beside it.
    repeats        One command, measured twice, should be as fast both times.

If none of them shows a change, the measured ratio stands. Otherwise the change of prefill speed
is taken out of it. Prefill follows the machine only roughly, so the result has a much wider error,
which further starts of each command narrow.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import NamedTuple

from jetspec.core.verdict.comparison import choose_estimator, compare_speed, is_comparable
from jetspec.core.verdict.cost import bound_delay, find_prefill_share
from jetspec.core.verdict.measurement import Measurement
from jetspec.core.verdict.statistics import Ratio, average

CONFIDENCE = 0.95
SAME_SPEED = 0.02
"""A restart alone moves speed this much. A change must be beyond both this and the noise."""

CEILING_SLACK = 1.10
"""The first and last steps of a short answer blur the count of steps."""

LEAST_PREFILL_MS = 20.0
"""A shorter wait for the first token is mostly HTTP, and says nothing of the machine."""

JITTER_MS = 4.0
"""A short prompt's first token comes this much sooner or later from one start to the next."""

# All that follow are logarithms of ratios, and errors are standard deviations.
PREFILL_ERROR = 0.125
"""How far prefill strays from the machine's speed in one start."""

PREFILL_WEIGHT = 0.85
"""The share of a change in prefill that is the machine's, where that varies by about 25%."""

LEAST_UNEXPLAINED_ERROR = 0.25
ERROR_PER_EXCESS = 1.5
"""For a speed-up above the ceiling that prefill does not account for. The excess is only the least
that the machine can have changed."""

LEAST_BLIND_ERROR = 0.15
"""For a machine that is known to vary, where prefill is too short to tell by how much."""

LONG_ERROR = 0.08
"""Of the long prompt's prefill, which each side times only once."""

LEAST_SLOWDOWN = 0.05
"""A first token that is late by less, beyond its usual cost, is no reason to measure again."""


class _Prefill(NamedTuple):
    """How many times sooner a first token came, and how much later the command may make it."""

    ratio: Ratio
    least: float = 0.0
    most: float = 0.0


@dataclass(frozen=True)
class Side:
    """The measurements of one command, oldest first."""

    measurements: tuple[Measurement, ...]
    method: str | None = None
    """None: no speculation."""

    most_batch: int | None = None

    @property
    def latest(self) -> Measurement:
        return self.measurements[-1]


@dataclass(frozen=True)
class Estimate:
    """One command's throughput over another's, with the machine's part taken out."""

    ratio: float
    error: float = 0.0
    """What the machine adds to the noise of measuring; 0 if it was steady."""

    upside: float = 1.0
    """The ratio's factor if all of a slower prefill was the machine's, as only repeats can show."""

    ceiling: float | None = None

    @property
    def at_best(self) -> float:
        return self.ratio * self.upside

    @property
    def is_doubtful(self) -> bool:
        return self.error > 0 or self.upside > 1


def find_ceiling(plain: Measurement, speculating: Measurement) -> float | None:
    """Return the throughput ratio if drafting and checking drafts took no time at all."""
    tokens = count_tokens_per_step(speculating)
    return None if tokens is None else choose_estimator(plain, speculating).ceiling(tokens)


def count_tokens_per_step(measurement: Measurement) -> float | None:
    """Return the tokens that a step yielded. Any error makes it too high, never too low."""
    if counts := measurement.acceptance:
        return counts.tokens_per_step if counts.steps else None
    # With no counters: vLLM streams a chunk a step. A proxy may send one a token, though.
    samples = [s for each in measurement.get_rounds(1) for s in each if s.chunks > 1]
    decoded, steps = sum(s.tokens - 1 for s in samples), sum(s.chunks - 1 for s in samples)
    return decoded / steps if decoded > steps * CEILING_SLACK else None


def drop_impossible(before: Side, after: Side) -> tuple[Side, Side]:
    """Drop a measurement that fits none of the other side's, once it has been repeated."""
    if len(before.measurements) == len(after.measurements) == 1:
        return before, after
    pairs = [
        (one, other)
        for one, other in product(before.measurements, after.measurements)
        if is_comparable(one, other)
        and not _is_unexplained(replace(before, measurements=(one,)), Side((other,), after.method))
    ]
    if not pairs:
        return before, after
    return (
        replace(before, measurements=_keep_listed(before, [pair[0] for pair in pairs])),
        replace(after, measurements=_keep_listed(after, [pair[1] for pair in pairs])),
    )


def estimate_ratio(before: Side, after: Side, known_unsteady: bool = False) -> Estimate:
    """Estimate after's throughput over before's, with the machine's part taken out.

    `known_unsteady`: other measurements have shown that this machine's speed varies.
    """
    ceiling = find_ceiling(before.latest, after.latest) if before.method is None else None
    if not known_unsteady and is_steady(before, after):
        ratio = min(compare_speed(before.latest, after.latest).value, ceiling or math.inf)
        at_best = min(ratio * math.exp(_find_possible_slowdown(before, after)), ceiling or math.inf)
        return Estimate(ratio, 0.0, at_best / ratio, ceiling)
    measured, change = _average_speed(before, after), _estimate_machine(before, after)
    spread = max((abs(math.log(each.value)) for each in _compare_repeats(before, after)), default=0)
    if ceiling and _is_unexplained(before, after):
        error = max(LEAST_UNEXPLAINED_ERROR, ERROR_PER_EXCESS * (measured - math.log(ceiling)))
    elif change is None:
        error = max(spread, LEAST_BLIND_ERROR)
    else:
        starts = 1 / len(before.measurements) + 1 / len(after.measurements)
        straying = PREFILL_ERROR * math.sqrt(starts * PREFILL_WEIGHT)
        # The method's own cost is anywhere in its range, and no repeat narrows that.
        error = math.hypot(straying, _find_prefill_cost(before, after)[1] / math.sqrt(3))
    # A slow prefill may be the command's own doing. So the machine is taken to have held the
    # command back by no more than it has been seen to vary.
    ratio, at_best = (
        min(math.exp(measured - each), ceiling or math.inf)
        for each in (max(change or 0.0, -spread), change or 0.0)
    )
    return Estimate(ratio, error, at_best / ratio, ceiling)


def is_steady(before: Side, after: Side) -> bool:
    repeats = _compare_repeats(before, after)
    if any(_find_shift(_Prefill(each)) for each in repeats):
        return False
    for side in (before, after):
        for pair in combinations(side.measurements, 2):
            one, other = (Side((each,)) for each in pair)
            if any(map(_find_shift, _read_prefills(one, other)[:1])):
                return False
    starts = min(len(before.measurements), len(after.measurements))
    for one, other in _list_pairs(before, after):
        if before.method is None and _exceeds_ceiling(one.latest, other.latest, 0.0):
            return False
        # What repeats reproduce is the command's doing. A sooner first token flatters the command,
        # so that takes a repeat of both sides.
        shifts = [_find_shift(each) for each in _read_prefills(one, other)]
        if (1 in shifts and starts < 2) or (-1 in shifts and 0 not in shifts and not repeats):
            return False
    return True


def _list_pairs(before: Side, after: Side) -> list[tuple[Side, Side]]:
    pairs = product(before.measurements, after.measurements)
    return [(Side((one,), before.method), Side((other,), after.method)) for one, other in pairs]


def _keep_listed(side: Side, listed: Sequence[Measurement]) -> tuple[Measurement, ...]:
    return tuple(each for each in side.measurements if each in listed)


def _find_shift(prefill: _Prefill) -> int:
    """Return 1 if the machine was surely faster, -1 if surely slower, else 0."""
    low, high = map(math.log, prefill.ratio.bound(CONFIDENCE))
    return 1 if low + prefill.least > SAME_SPEED else -1 if high + prefill.most < -SAME_SPEED else 0


def _find_possible_slowdown(before: Side, after: Side) -> float:
    """Return how much of a late first token may be a slower machine, until repeats rule it out."""
    short = _compare_short(before.latest, after.latest)
    cost, slack = _find_prefill_cost(before, after)
    if not short or _compare_repeats(before, after):
        return 0.0
    slower = -(_estimate_machine(before, after) or 0.0)
    most = cost + slack + _find_added_work(before.latest, after.latest)
    is_late = _find_shift(_Prefill(short, cost - slack, most)) < 0
    return slower + PREFILL_ERROR if is_late and slower > LEAST_SLOWDOWN else 0.0


def _compare_repeats(before: Side, after: Side) -> list[Ratio]:
    sides = (before.measurements, after.measurements)
    pairs = (pair for side in sides for pair in combinations(side, 2))
    return [compare_speed(*pair) for pair in pairs if is_comparable(*pair)]


def _compare_short(before: Measurement, after: Measurement) -> Ratio | None:
    if max(each.runs[0].ttft_ms_p50 for each in (before, after)) < LEAST_PREFILL_MS:
        return None
    return choose_estimator(before, after).first_token(alone=True)


def _read_prefills(before: Side, after: Side) -> list[_Prefill]:
    """Compare the first tokens of the timed prompts, and then of the long one, where known."""
    one, other = before.latest, after.latest
    cost, slack = _find_prefill_cost(before, after)
    steps = [e.runs[0].tpot_ms_p50 * (count_tokens_per_step(e) or 1) for e in (one, other)]
    least, most = bound_delay(after.method, *steps) if before.method != after.method else (0, 0)

    def allow(ratio: Ratio, first_ms: float, work: float = 0.0) -> _Prefill:
        soonest = math.log1p(least / first_ms) if before.method is None else 0.0
        latest = math.log1p(most / first_ms) + work
        margin = slack + JITTER_MS / first_ms
        return _Prefill(ratio, cost + soonest - margin, cost + latest + margin)

    found = []
    if short := _compare_short(one, other):
        found.append(
            allow(short, max(one.runs[0].ttft_ms_p50, JITTER_MS), _find_added_work(one, other))
        )
    then, now = one.counts.long, other.counts.long
    is_timed = min(then.prefill_seconds, now.prefill_seconds) >= LEAST_PREFILL_MS / 1000
    if is_timed and then.prompt_tokens == now.prompt_tokens:
        ratio = Ratio(then.prefill_seconds / now.prefill_seconds, LONG_ERROR)
        found.append(allow(ratio, 1000 * then.prefill_seconds))
    return found


def _find_added_work(before: Measurement, after: Measurement) -> float:
    """Return the most that lost cache hits can have added to a first token, as a logarithm."""
    one, other = (max(each.counts.single.uncached, 1) for each in (before, after))
    return max(math.log(other / one), 0.0)


def _find_prefill_cost(before: Side, after: Side) -> tuple[float, float]:
    """Return what the change of method adds to prefill, and by how much that may be off."""
    if before.method == after.method:
        return 0.0, 0.0
    one, other = (find_prefill_share(side.method) / 2 for side in (before, after))
    return other - one, one + other


def _average_speed(before: Side, after: Side) -> float:
    pairs = [e for e in product(before.measurements, after.measurements) if is_comparable(*e)]
    return average([math.log(compare_speed(*pair).value) for pair in pairs] or [0.0])


def _estimate_machine(before: Side, after: Side) -> float | None:
    """Return how much faster the machine was for `after`; None if prefill is too short to tell."""
    cost, changes = _find_prefill_cost(before, after)[0], []
    for pair in _list_pairs(before, after):
        if prefills := _read_prefills(*pair):
            # The long prompt gives the figure, within the range that the many short ones allow.
            short, sooner = prefills[0], math.log(prefills[0].ratio.value)
            change = math.log(prefills[-1].ratio.value) + cost
            changes.append(min(max(change, sooner + short.least), sooner + short.most))
    return PREFILL_WEIGHT * average(changes) if changes else None


def _is_unexplained(before: Side, after: Side) -> bool:
    """Return whether every pair is above the ceiling, even net of the change in prefill."""
    return before.method is None and all(
        _exceeds_ceiling(one.latest, other.latest, max(_estimate_machine(one, other) or 0.0, 0.0))
        for one, other in _list_pairs(before, after)
    )


def _exceeds_ceiling(plain: Measurement, speculating: Measurement, machine: float) -> bool:
    ceiling = find_ceiling(plain, speculating)
    least = compare_speed(plain, speculating).bound(CONFIDENCE)[0] / math.exp(machine)
    return ceiling is not None and least > ceiling * CEILING_SLACK
