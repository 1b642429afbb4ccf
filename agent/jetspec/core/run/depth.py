"""Which depth to try next, predicted from the depths already measured.

Decoding is plain steps, where the method had no draft, and drafting steps. A drafting step at
depth k yields one token plus the chance of surviving to each of k positions, and costs a plain
step plus an extra that grows with the tokens drafted. One trial gives the survival chances, from
the server's counters, and the extra, from the time that is left to explain. Other depths follow:
the plain steps stay, and the rest of the text takes more or fewer drafting steps.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from jetspec.config.model import Verify
from jetspec.core.verdict.cost import infer_decoding, request_speedup
from jetspec.core.verdict.result import Verification
from jetspec.reasons import Reason

MAX_DEPTH = 16
MIN_ACCEPTANCE = 0.6
"""The depth goes higher only above this."""

MIN_IMPROVEMENT = 0.02
"""What a restart must be predicted to add to the best throughput so far."""

MIN_IMPROVEMENT_ON_THE_WAY = 0.005
"""The same while the best is not what runs, so that a restart is due in any case."""

_PASS_MARGIN = 0.03
"""A prediction this close to passing could pass."""

_FIXED_SHARE_UP, _FIXED_SHARE_DOWN = 0.15, 0.0
_BLOCK_SHARE_UP, _BLOCK_SHARE_DOWN = 0.6, 0.2
"""How much of the extra is taken not to grow with depth, which one trial cannot tell.

Published sweeps of heads show next to none. A block is drafted in one pass at any depth.
"""

_PADDING_COST = 0.04
_PADDED_FROM = (4, 8, 16)
"""A step checks one token more than the depth, and vLLM pads it to 4, 8 or 16 tokens."""

_SLOPE_TRUST = 2.0
"""Two depths this far apart say as much about the slope as that assumption does."""

_TAIL_POSITIONS = 3
_TAIL_FADE = 0.99


@dataclass(frozen=True)
class DepthPoint:
    depth: int
    verification: Verification
    prefill_fraction: float = 0.0
    """Of the benchmark at this depth, not of the baseline's."""


@dataclass(frozen=True)
class Depths:
    """The depths that a draft can run at."""

    block: int | None = None
    """It drafts up to this many tokens in one pass, whose cost does not follow the depth."""

    multiple: int = 1

    def allows(self, depth: int) -> bool:
        is_multiple = depth <= self.multiple or depth % self.multiple == 0
        return is_multiple and depth <= (self.block or depth)


ANY_DEPTH = Depths()


@dataclass(frozen=True)
class DepthChoice:
    depth: int
    predicted_gain: float
    """The `throughput_gain` over the baseline that a trial should measure."""


@dataclass(frozen=True)
class _Fit:
    """What one trial shows. Steps are counted per token decoded."""

    depth: int
    rate: float
    survival: tuple[float, ...]
    reach: float
    """The chance that a draft goes on for one more token; below 1 for ngram."""

    plain_steps: float
    drafting_steps: float
    step_cost: float
    """Of a drafting step, in plain steps, without its padding."""

    decoding: float
    """The speed-up of decoding alone."""

    prefill: float
    """As a share of a baseline request's time."""

    first_token: float
    """How many times sooner it came."""

    tpot_drop: float | None

    @property
    def width(self) -> float:
        """The tokens in a draft, on average."""
        return _sum_powers(self.reach, self.depth)


def choose_depth(
    points: Sequence[DepthPoint],
    verify: Verify,
    excluded: Collection[int] = (),
    depths: Depths = ANY_DEPTH,
    least: float = MIN_IMPROVEMENT,
) -> DepthChoice | None:
    """Return the depth worth one more trial, or None to stop.

    `points` are of one method and draft; `excluded` are depths that failed to start or run. `least`
    is what it must be predicted to add.
    """
    fits = _fit_all(points)
    if not fits:
        return None
    if any(p.verification.finding.reason is Reason.BAD_OUTPUT for p in points):
        return None
    measured = {point.depth for point in points}
    choices = []
    for depth in range(1, _find_ceiling(points, fits, excluded) + 1):
        if depth in measured or depth in excluded or not depths.allows(depth):
            continue
        gain, tpot_drop = _predict(fits, depth, depths)
        if _could_be_kept(gain, tpot_drop, verify):
            choices.append(DepthChoice(depth, gain))
    best = max(choices, key=lambda choice: choice.predicted_gain, default=None)
    enough = (1 + _find_best_gain(points)) * (1 + least)
    return best if best and 1 + best.predicted_gain >= enough else None


def predict_gain(
    points: Sequence[DepthPoint], depth: int, depths: Depths = ANY_DEPTH
) -> float | None:
    """Return the throughput gain that these trials predict for a depth; None without counters."""
    fits = _fit_all(points)
    return _predict(fits, depth, depths)[0] if fits else None


def _find_ceiling(points: Sequence[DepthPoint], fits: list[_Fit], excluded: Collection[int]) -> int:
    deepest = fits[-1]
    ceiling = MAX_DEPTH if deepest.rate > MIN_ACCEPTANCE else min(deepest.depth, MAX_DEPTH)
    # What failed beyond the measured depths, or fell under load, only gets worse with depth.
    # Where it starts to fail is not known, so the next trial goes half way at most.
    failed = [(deepest.depth + depth) // 2 + 1 for depth in excluded if depth > deepest.depth]
    latest = {point.depth: point.verification.finding.reason for point in points}
    failed += [depth for depth, reason in latest.items() if reason is Reason.LOAD_REGRESSION]
    return min([ceiling, *(depth - 1 for depth in failed)])


def _find_best_gain(points: Sequence[DepthPoint]) -> float:
    results = [p.verification for p in points if p.verification.throughput_gain is not None]
    passed = [result for result in results if result.verdict == "pass"]
    return max(result.throughput_gain or 0.0 for result in passed or results)


def _could_be_kept(gain: float, tpot_drop: float | None, verify: Verify) -> bool:
    speed = (1 + gain) * (1 + _PASS_MARGIN)
    if verify.on_marginal == "keep":
        return speed >= 1 + verify.disable_below
    if tpot_drop is not None and (1 - tpot_drop) / (1 + _PASS_MARGIN) > 1 - verify.min_tpot_drop:
        return False
    return speed >= 1 + verify.min_throughput_gain


def _fit_all(points: Sequence[DepthPoint]) -> list[_Fit]:
    fits = {point.depth: fit for point in points if (fit := _fit(point))}
    return [fits[depth] for depth in sorted(fits)]


def _fit(point: DepthPoint) -> _Fit | None:
    gain, counts = point.verification.throughput_gain, point.verification.acceptance
    if gain is None or gain <= -1 or counts is None or min(counts.drafts, counts.draft_tokens) < 1:
        return None
    survival = counts.acceptance_per_position[: point.depth]
    if not survival:
        chance = _solve_ratio(1 + counts.accepted_tokens / counts.drafts, point.depth + 1)
        survival = tuple(chance ** (position + 1) for position in range(point.depth))
    sooner = point.verification.first_token_speedup
    fraction = min(max(point.prefill_fraction, 0.0), 0.99, 0.99 * (1 + gain) / sooner)
    decoding = infer_decoding(1 + gain, fraction, sooner)
    mean_cost = counts.tokens_per_step / decoding
    # Where a lookup finds nothing, vLLM may draft filler, which fails at the first position. That
    # lowers the acceptance rate, but not the chance of going on from one position to the next.
    onward = _find_onward_chance(survival) if len(survival) > 1 else 0.0
    drafting = counts.drafts / counts.steps
    return _Fit(
        depth=point.depth,
        rate=max(counts.acceptance_rate, onward * _sum_powers(onward, point.depth) / point.depth),
        survival=survival,
        reach=_solve_ratio(counts.draft_tokens / counts.drafts, point.depth),
        plain_steps=(1 - drafting) / counts.tokens_per_step,
        drafting_steps=drafting / counts.tokens_per_step,
        step_cost=1 + (mean_cost - 1) / drafting - _pad(point.depth),
        decoding=decoding,
        prefill=fraction * sooner / (1 + gain),
        first_token=sooner,
        tpot_drop=point.verification.tpot_drop,
    )


def _predict(fits: list[_Fit], depth: int, depths: Depths) -> tuple[float, float | None]:
    """Return the throughput gain and TPOT drop at a depth, scaled from the nearest trial."""
    near = min(fits, key=lambda fit: (abs(fit.depth - depth), -fit.depth))
    survival = _extend_survival(fits[-1].survival)
    steps = near.drafting_steps * (1 + sum(survival[: near.depth])) / (1 + sum(survival[:depth]))
    growth = _sum_powers(fits[-1].reach, depth) - _sum_powers(fits[-1].reach, near.depth)
    # No step is cheaper than a plain one, so no prediction is above the tokens that steps yield.
    cost = near.step_cost + _find_slope(fits, near, depth, depths) * growth + _pad(depth)
    decoding = min(1 / (near.plain_steps + steps * max(cost, 1)), near.decoding * MAX_DEPTH)
    drop = None if near.tpot_drop is None else 1 - (1 - near.tpot_drop) * near.decoding / decoding
    return request_speedup(decoding, near.prefill, near.first_token) - 1, drop


def _find_slope(fits: list[_Fit], near: _Fit, depth: int, depths: Depths) -> float:
    """Return what one more drafted token costs, between the nearest trial and this depth."""
    if depths.block:
        fixed = _BLOCK_SHARE_UP if depth > near.depth else _BLOCK_SHARE_DOWN
    else:
        fixed = _FIXED_SHARE_UP if depth > near.depth else _FIXED_SHARE_DOWN
    assumed = (1 - fixed) * max(near.step_cost - 1, 0) / near.width
    others = [fit for fit in fits if abs(fit.width - near.width) > 0.1]
    if not others:
        return assumed
    across = [fit for fit in others if (fit.depth - depth) * (near.depth - depth) < 0]
    other = min(across or others, key=lambda fit: abs(fit.depth - depth))
    span = other.width - near.width
    seen = max((other.step_cost - near.step_cost) / span, 0)
    trust = 1.0 if across else span**2 / (span**2 + _SLOPE_TRUST**2)
    return trust * seen + (1 - trust) * assumed


def _pad(depth: int) -> float:
    return _PADDING_COST * sum(depth >= each for each in _PADDED_FROM)


def _extend_survival(survival: tuple[float, ...]) -> list[float]:
    """Extend the survival chances past the last measured position, slowly fading."""
    chance = _find_onward_chance(
        survival[-_TAIL_POSITIONS - 1 :] if len(survival) > 1 else (1.0, *survival)
    )
    extended = list(survival)
    while len(extended) < MAX_DEPTH:
        chance *= _TAIL_FADE
        extended.append(extended[-1] * chance)
    return extended


def _find_onward_chance(chain: Sequence[float]) -> float:
    """Return the chance of surviving from one of these positions to the next."""
    return min(sum(chain[1:]) / sum(chain[:-1]), 1.0) if all(chain) else 0.0


def _sum_powers(ratio: float, terms: int) -> float:
    return sum(ratio**power for power in range(terms))


def _solve_ratio(total: float, terms: int) -> float:
    """Return the ratio from 0 to 1 whose first powers add up to `total`."""
    low, high = 0.0, 1.0
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if _sum_powers(middle, terms) <= total else (low, middle)
    return high
