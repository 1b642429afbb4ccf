"""The few distributions that verdicts need, since scipy is too heavy for the daemon."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

MOST_DEGREES = 200
"""Beyond this, Student's t hardly changes."""


@dataclass(frozen=True)
class Ratio:
    """An estimated ratio, with the standard error of its logarithm."""

    value: float
    error: float = 0.0
    degrees: float = MOST_DEGREES

    def bound(self, confidence: float) -> tuple[float, float]:
        degrees = max(1, min(MOST_DEGREES, int(self.degrees)))
        factor = math.exp(min(find_t_quantile(confidence, degrees) * self.error, 10.0))
        return self.value / factor, self.value * factor


@dataclass(frozen=True)
class Variance:
    value: float
    degrees: float


def add_variances(parts: Sequence[Variance]) -> Variance:
    """Return the variance of a sum, with Satterthwaite's degrees of freedom."""
    total = sum(part.value for part in parts)
    spread = sum(part.value**2 / part.degrees for part in parts)
    return Variance(total, total**2 / spread if spread else MOST_DEGREES)


def average(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def sum_squares(values: Sequence[float]) -> float:
    """Return the sum of squared distances from the mean."""
    mean = average(values)
    return sum((value - mean) ** 2 for value in values)


def compare_logs(first: Sequence[float], second: Sequence[float]) -> Ratio:
    """Return first over second, from at least three logarithms of equal noise."""
    degrees = len(first) + len(second) - 2
    pooled = (sum_squares(first) + sum_squares(second)) / degrees
    error = math.sqrt(pooled * (1 / len(first) + 1 / len(second)))
    return Ratio(math.exp(average(first) - average(second)), error, degrees)


def find_percentile(values: Sequence[float], percent: float) -> float:
    """Return a percentile, interpolated as `vllm bench serve` does; 0 for no values."""
    if not values:
        return 0.0
    ordered = sorted(values)
    place = (len(ordered) - 1) * percent / 100
    below, above = ordered[math.floor(place)], ordered[math.ceil(place)]
    return below + (above - below) * (place % 1)


@lru_cache(maxsize=1024)
def find_t_quantile(confidence: float, degrees: int) -> float:
    """Return the t whose two-sided interval holds `confidence` of Student's distribution."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _cover(angle, degrees) < confidence else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def _cover(angle: float, degrees: int) -> float:
    """Return P(|T| < sqrt(degrees) * tan(angle)), a finite series for whole degrees."""
    odd = degrees % 2
    term, total = math.cos(angle) if odd else 1.0, 0.0
    for power in range(odd, degrees - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    total *= math.sin(angle)
    return (angle + total) * 2 / math.pi if odd else total


def find_tail_chance(hits: int, tries: int, alpha: float, beta: float) -> float:
    """Return the chance of at least `hits` in `tries`, at a rate that is Beta(alpha, beta)."""

    def log_beta(a: float, b: float) -> float:
        return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)

    return sum(
        math.comb(tries, k)
        * math.exp(log_beta(alpha + k, beta + tries - k) - log_beta(alpha, beta))
        for k in range(hits, tries + 1)
    )
