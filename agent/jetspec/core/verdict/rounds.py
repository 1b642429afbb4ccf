"""How much faster one set of rounds is than another, and how sure that is.

The prompts are fixed, so their differences are not noise: only repeats of one prompt show noise.
Two sides may answer a prompt at different lengths, and a longer answer spreads its first token's
delay thinner. Each request's time is therefore restated for a length that both sides share. With
equal lengths that changes nothing, and the ratios are those of the plain throughputs.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist

from jetspec.core.verdict.measurement import Round, Sample
from jetspec.core.verdict.statistics import (
    Ratio,
    Variance,
    add_variances,
    average,
    compare_logs,
    find_percentile,
    sum_squares,
)

Rounds = Sequence[Round]
Table = list[list[float]]
"""A row a prompt, a column a round."""

ASSUMED_NOISE = Variance(0.05**2, 10)
"""Of one request or wave, where nothing was repeated."""

UNREPEATED_PENALTY = 2.0
"""A side with one round is taken to have this many times the other's variance."""

LEAST_RECALL = 1.05
RECALL_NOISE = 3.0
"""Of one step's yield, as a share: four times its usual spread."""

LEAST_DRIFT = 0.05
DRIFT_CONFIDENCE = 0.999
TICK = 1e-6


def compare_ttft(baseline: Rounds, candidate: Rounds) -> Ratio:
    """Return how many times sooner the candidate's first token came."""
    tables = [
        [[max(sample.ttft, TICK) for sample in row] for row in zip(*rounds, strict=True)]
        for rounds in (baseline, candidate)
    ]
    logs = [[math.log(value) for row in table for value in row] for table in tables]
    noises = _fill_noises(*map(_find_log_noise, tables))
    variance = add_variances(
        [Variance(n.value / len(each), n.degrees) for n, each in zip(noises, logs, strict=True)]
    )
    change = average(logs[0]) - average(logs[1])
    return Ratio(math.exp(change), math.sqrt(variance.value), variance.degrees)


def compare_throughput(baseline: Rounds, candidate: Rounds) -> Ratio:
    """Return the candidate's throughput over the baseline's, one request at a time."""
    before, after = _restate_both(baseline, candidate)
    noises = _fill_noises(_find_noise(before), _find_noise(after))
    variance = add_variances([_find_total_variance(before, noises[0]),
                              _find_total_variance(after, noises[1])])  # fmt: skip
    return Ratio(_total(before) / _total(after), math.sqrt(variance.value), variance.degrees)


def compare_kinds(baseline: Rounds, candidate: Rounds, kinds: Sequence[str]) -> dict[str, float]:
    before, after = _restate_both(baseline, candidate)

    def total(table: Table, kind: str) -> float:
        return _total([row for row, own in zip(table, kinds, strict=True) if own == kind])

    return {kind: total(before, kind) / total(after, kind) for kind in dict.fromkeys(kinds)}


def compare_tpot(baseline: Rounds, candidate: Rounds) -> Ratio:
    """Return the candidate's median time per output token over the baseline's."""
    before, after = _list_tpots(baseline), _list_tpots(candidate)
    if not before or not after:
        return Ratio(1.0)
    noises = _fill_noises(_find_log_noise(before), _find_log_noise(after))
    variance = add_variances([_find_median_variance(before, noises[0]),
                              _find_median_variance(after, noises[1])])  # fmt: skip
    return Ratio(_median(after) / _median(before), math.sqrt(variance.value), variance.degrees)


def compare_waves(baseline: Rounds, candidate: Rounds) -> Ratio:
    """Return the candidate's throughput over the baseline's under load.

    The requests of a wave share every step, and so their noise: a wave is one sample.
    """
    before, after = (
        [math.log(max(wave)) for wave in zip(*table, strict=True)]
        for table in _restate_both(baseline, candidate)
    )
    if len(before) + len(after) > 2:
        return compare_logs(before, after)
    error = math.sqrt(2 * ASSUMED_NOISE.value)
    return Ratio(math.exp(before[0] - after[0]), error, ASSUMED_NOISE.degrees)


def find_drift(rounds: Rounds) -> float | None:
    """Return the change of speed from the first half of the rounds to the last, if beyond noise."""
    half = len(rounds) // 2
    if not half:
        return None
    early, late = _restate_both(rounds[:half], rounds[-half:])
    changes = [
        math.log(then / now)
        for columns in zip(zip(*early, strict=True), zip(*late, strict=True), strict=True)
        for then, now in zip(*columns, strict=True)
    ]
    count = len(changes)
    # A change in the middle of a half shows only in the pairs before it, or only in those after.
    splits = [(changes[:size], changes[size:]) for size in range(count, max(3, count // 4), -1)]
    splits += [(changes[-len(part) :], changes[: len(rest)]) for part, rest in splits[1:]]
    for part, rest in splits:
        degrees = count - 1 - bool(rest)
        squares = sum_squares(part) + (sum_squares(rest) if rest else 0.0)
        error = math.sqrt(squares / degrees / len(part))
        if drift := _keep_if_real(Ratio(math.exp(average(part)), error, degrees)):
            return drift
    return None


def find_step_drift(samples: Round) -> float | None:
    """Return the drift within one round, by the time between chunks, which prompts share."""
    steps = [
        math.log(max(each.latency - each.ttft, TICK) / (each.chunks - 1))
        for each in samples
        if each.chunks > 1
    ]
    half = len(steps) // 2
    return _keep_if_real(compare_logs(steps[:half], steps[-half:])) if half > 1 else None


def is_recalled(first: Round, again: Round) -> bool:
    """Return whether a step yielded more on prompts that were seen before, beyond chance.

    vLLM streams a chunk a step. A method such as suffix drafts from earlier answers.
    """
    (tokens, steps), (later_tokens, later_steps) = (
        (sum(e.tokens - 1 for e in side if e.chunks > 1), sum(max(e.chunks - 1, 0) for e in side))
        for side in (first, again)
    )
    if min(tokens, steps, later_steps) <= 0:
        return False
    factor = later_tokens / later_steps / (tokens / steps)
    return factor > LEAST_RECALL + RECALL_NOISE / math.sqrt(steps)


def _keep_if_real(change: Ratio) -> float | None:
    low, high = change.bound(DRIFT_CONFIDENCE)
    if low <= 1 <= high or abs(change.value - 1) < LEAST_DRIFT:
        return None
    return change.value - 1


def _restate_both(first: Rounds, second: Rounds) -> tuple[Table, Table]:
    one: Table = []
    other: Table = []
    for left, right in zip(zip(*first, strict=True), zip(*second, strict=True), strict=True):
        # The shorter length, so that no time is stretched far past what was seen.
        tokens = min(average([s.tokens for s in left]), average([s.tokens for s in right]))
        one.append([_restate(sample, tokens) for sample in left])
        other.append([_restate(sample, tokens) for sample in right])
    return one, other


def _restate(sample: Sample, tokens: float) -> float:
    return max(sample.ttft + (sample.tpot or 0.0) * max(tokens - 1, 0), TICK)


def _total(table: Table) -> float:
    return sum(average(row) for row in table)


def _find_noise(table: Table) -> Variance | None:
    """Return the relative variance of one request, with long requests counting for more."""
    degrees = len(table[0]) - 1
    if not degrees:
        return None
    summed = add_variances([Variance(sum_squares(row) / degrees, degrees) for row in table])
    return Variance(summed.value / sum(average(row) ** 2 for row in table), summed.degrees)


def _fill_noises(first: Variance | None, second: Variance | None) -> tuple[Variance, Variance]:
    known = first or second or ASSUMED_NOISE
    guess = Variance(known.value * UNREPEATED_PENALTY, known.degrees)
    return first or guess, second or guess


def _find_total_variance(table: Table, noise: Variance) -> Variance:
    weight = sum(average(row) ** 2 for row in table) / _total(table) ** 2
    return Variance(noise.value * weight / len(table[0]), noise.degrees)


def _list_tpots(rounds: Rounds) -> Table:
    rows = (
        [max(sample.tpot, TICK) for sample in repeats if sample.tpot is not None]
        for repeats in zip(*rounds, strict=True)
    )
    return [row for row in rows if row]


def _median(table: Table) -> float:
    return find_percentile([value for row in table for value in row], 50)


def _find_log_noise(table: Table) -> Variance | None:
    degrees = sum(len(row) - 1 for row in table)
    squares = sum(sum_squares([math.log(value) for value in row]) for row in table)
    return Variance(squares / degrees, degrees) if degrees else None


def _find_median_variance(table: Table, noise: Variance) -> Variance:
    """Return the variance of the median.

    Only prompts near the median steady it; at worst it is as noisy as one request.
    """
    if noise.value < TICK**2:
        return noise
    median = math.log(_median(table))
    scatter = density = 0.0
    for row in table:
        spread = NormalDist(math.log(average(row)), math.sqrt(noise.value))
        below = spread.cdf(median)
        scatter += len(row) * below * (1 - below)
        density += len(row) * spread.pdf(median)
    if density < TICK:
        return noise
    return Variance(min(scatter / density**2, noise.value), noise.degrees)
