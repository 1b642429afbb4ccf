"""What a restart on a method that has not been measured is expected to gain.

Its speed-up at its best depth is taken to be log-normal. Drafts for one model on one workload do
well or badly together, so each one that is measured moves the estimate for the others. What
counts is the mean gain over the best so far, where a loss counts as nothing: it is not kept.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

from jetspec.core.drafts.options import Option
from jetspec.core.ledger.entries import Candidate, Verdict
from jetspec.core.run.situation import Situation
from jetspec.core.verdict.misfit import is_misfit
from jetspec.reasons import Reason
from jetspec.tuning import Tuning, loads_weights

WORTH_A_RESTART = 0.04

_UNSOUND = (Reason.BAD_OUTPUT, Reason.LOAD_REGRESSION)
_SLOWEST = 0.01

# All that follow are logarithms of speed-ups, and spreads are standard deviations.
_HEAD = math.log(1.8)
_SMALL_MODEL = math.log(1.6)
_DOUBT = 0.1
"""What a draft loses by having been made, perhaps, for another model."""

_SHARED_SPREAD = 0.25
_OWN_SPREAD = 0.17
_SIBLING_SPREAD = 0.06
"""Between two published drafts of one method for one model."""

_LOOKUP_SHARE, _LOOKUP_SPREAD = 0.55, 0.15
"""How much of its ceiling a lookup reaches."""

_BLIND_LOOKUP = NormalDist(math.log(1.1), 0.2)


@dataclass(frozen=True)
class Entrant:
    """One option in the race, with its verdicts so far."""

    option: Option
    tried: list[Verdict]
    candidate: Candidate | None
    """What its own search would try next."""

    @property
    def is_measured(self) -> bool:
        return any(verdict.verification for verdict in self.tried)

    @property
    def speed(self) -> float | None:
        """The speed-up that it has, or may reach at another depth. None: nothing to go by."""
        sound = [v for v in self.tried if v.verification and v.finding.reason not in _UNSOUND]
        gains = [verdict.gain for verdict in sound]
        if self.candidate and self.candidate.predicted_gain is not None:
            gains.append(self.candidate.predicted_gain)
        return max(1 + max(gains), _SLOWEST) if gains else None


def expect_gain(situation: Situation, option: Option, others: Sequence[Entrant]) -> float:
    """Over the most that the measured options are predicted to reach at any depth."""
    reached = [(each, each.speed) for each in others]
    needed = 1 + situation.config.verify.needed_gain
    best = max([1.0, *(speed for _, speed in reached if speed and speed >= needed)])
    if loads_weights(option.method):
        drafts = [
            (each.option, math.log(speed))
            for each, speed in reached
            if speed and loads_weights(each.option.method) and not _is_broken(each)
        ]
        belief = _estimate_draft(option, drafts)
    else:
        belief = _estimate_lookup(situation)
    # The mean of (speed / best - 1) over the speeds that would be kept.
    floor, mean, spread = math.log(max(best, needed)), belief.mean, belief.stdev
    above = 1 - NormalDist(mean + spread**2, spread).cdf(floor)
    return math.exp(mean + spread**2 / 2) * above / best - (1 - belief.cdf(floor))


def _is_broken(entrant: Entrant) -> bool:
    """A draft for another model says nothing of how hard the workload is."""
    return any(each.verification and is_misfit(each.verification) for each in entrant.tried)


def _guess(option: Option) -> float:
    usual = _SMALL_MODEL if option.method == "draft_model" else _HEAD
    return usual - _DOUBT * option.is_doubtful


def _estimate_draft(option: Option, measured: list[tuple[Option, float]]) -> NormalDist:
    siblings = [
        speed - _guess(other)
        for other, speed in measured
        if other.method == option.method and not (_is_unlike(other) or _is_unlike(option))
    ]
    if siblings:
        return NormalDist(_guess(option) + fmean(siblings), _SIBLING_SPREAD)
    variance = 1 / (1 / _SHARED_SPREAD**2 + len(measured) / _OWN_SPREAD**2)
    shared = variance * sum(speed - _guess(other) for other, speed in measured) / _OWN_SPREAD**2
    return NormalDist(_guess(option) + shared, math.sqrt(variance + _OWN_SPREAD**2))


def _is_unlike(option: Option) -> bool:
    """It may have been trained on other text, or for another model, than its method's others."""
    return option.is_operators or option.is_doubtful


def _estimate_lookup(situation: Situation) -> NormalDist:
    baseline = situation.evidence.find_baseline(Tuning())
    ceiling = baseline.measurement.ngram_ceiling if baseline and baseline.measurement else None
    if ceiling is None:
        return _BLIND_LOOKUP
    most = math.log(1 + max(ceiling, 0.01))
    return NormalDist(_LOOKUP_SHARE * most, _LOOKUP_SPREAD * most)
