"""How much to measure: the fixed sample of a baseline, and a candidate's stopping rule.

It has no I/O of its own, so that the error rates in docs/figures.md come from this very code.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from jetspec.config.model import Verify, Workload
from jetspec.core.usage import Usage
from jetspec.core.verdict.judge import find_clear_grade, is_load_clear, is_traffic_clear
from jetspec.core.verdict.measurement import Measurement, Round
from jetspec.core.verdict.result import format_change
from jetspec.core.verdict.rounds import compare_tpot, find_drift, find_step_drift, is_recalled
from jetspec.reasons import Finding, Reason

BASELINE_REQUESTS = 24
LEAST_REQUESTS = 8
MOST_REQUESTS = 48
BASELINE_WAVES = 4
MOST_WAVES = 14
SPARE_REQUESTS = 24
SPARE_WAVES = 2
"""What may be measured again for drift or throttling, before a warning has to do."""

BASELINE_SLICES = 24
LEAST_SLICES = 16
MOST_SLICES = 48
FEWEST_SLICES = 4
"""When time has run out, or speed is not the question."""


@dataclass(frozen=True)
class Taken:
    """One round or wave, and whether the board throttled during it."""

    samples: Round
    throttled: bool = False


class RoundSource(Protocol):
    def take(self, concurrency: int) -> Taken:
        """Send every prompt once, in turn, at concurrency 1; else send one wave."""

    def is_late(self) -> bool: ...


@dataclass(frozen=True)
class SamplePlan:
    workload: Workload
    verify: Verify
    baseline: Measurement | None = None
    full: bool = False
    soundness_only: bool = False
    admitted: int | None = None
    """The most requests that the server takes at once, where that is known to matter."""

    @property
    def loads(self) -> list[int]:
        own = self.workload.concurrency
        wanted = {self.verify.load_concurrency, *([own] if own > 2 else [])}
        return sorted({min(each, self.admitted or each) for each in wanted} - {1})

    @property
    def stops_early(self) -> bool:
        return self.baseline is not None and not self.full and not self.soundness_only

    def count_rounds(self, prompts: int) -> int:
        """Return the fewest rounds to take at concurrency 1."""
        if self.soundness_only:
            return math.ceil(LEAST_REQUESTS / prompts)
        if not self.stops_early:
            return max(round(BASELINE_REQUESTS / prompts), 2)
        # Sampled answers speculate unevenly, which the baseline's noise says nothing about.
        least = 2 if self.workload.request.get("temperature") != 0 else 1
        return max(least, math.ceil(LEAST_REQUESTS / prompts))

    def count_waves(self) -> int:
        return 1 if self.soundness_only or self.stops_early else BASELINE_WAVES

    def count_slices(self) -> int:
        if self.soundness_only:
            return FEWEST_SLICES
        return LEAST_SLICES if self.stops_early else BASELINE_SLICES

    def has_enough_traffic(self, slices: Sequence[Usage], is_late: bool) -> bool:
        if len(slices) < (FEWEST_SLICES if is_late else self.count_slices()):
            return False
        if is_late or not (self.stops_early and self.baseline) or len(slices) >= MOST_SLICES:
            return True
        return is_traffic_clear(self.baseline.slices, tuple(slices), self.verify)


@dataclass
class Sampler:
    source: RoundSource
    plan: SamplePlan
    kept: dict[int, list[Taken]] = field(default_factory=dict)
    warnings: list[Finding] = field(default_factory=list)
    recalled: Taken | None = None
    """A round that was quicker because the method remembered its answers."""

    def run(self) -> None:
        self.sample_single()
        self.sample_loads()

    def sample_loads(self) -> None:
        failed = self.plan.stops_early and self._find_clear_grade() == "fail"
        for concurrency in self.plan.loads:
            self._sample_load(concurrency, failed)
        self._warn()

    def get_rounds(self, concurrency: int) -> tuple[Round, ...]:
        return tuple(each.samples for each in self.kept.get(concurrency, ()))

    def sample_single(self) -> None:
        kept = self.kept[1] = [self.source.take(1)]
        size = len(kept[0].samples)
        least = self.plan.count_rounds(size)
        spare = 0 if self.plan.soundness_only else math.ceil(SPARE_REQUESTS / size)
        while True:
            if len(kept) > 1 and is_recalled(kept[0].samples, kept[-1].samples):
                self.recalled = kept[-1]
                del kept[1:]  # Clients do not ask the same thing twice.
                return
            if len(kept) >= least:
                if self.source.is_late():
                    return
                stale = self._find_stale()[:spare]
                spare -= len(stale)
                if not stale and not self._wants_round():
                    return
                for index in reversed(stale):
                    del kept[index]
            kept.append(self.source.take(1))

    def _find_stale(self) -> list[int]:
        """Return the rounds to measure again: the throttled ones, or those before a drift."""
        kept = self.kept[1]
        if throttled := [index for index, each in enumerate(kept) if each.throttled]:
            return throttled
        return list(range(len(kept) // 2)) if find_drift(self.get_rounds(1)) else []

    def _wants_round(self) -> bool:
        rounds = self.get_rounds(1)
        if self.plan.baseline is None or self.plan.soundness_only:
            return False
        if len(rounds) * len(rounds[0]) >= MOST_REQUESTS:
            return False
        if len(rounds) == 1 and find_step_drift(rounds[0]):
            return True
        return self._find_clear_grade() is None

    def _find_clear_grade(self) -> str | None:
        before = self.plan.baseline.get_rounds(1) if self.plan.baseline else ()
        after = self.get_rounds(1)
        return find_clear_grade(before, after, self.plan.verify) if before and after else None

    def _sample_load(self, concurrency: int, failed: bool) -> None:
        """Take the waves of one level; just one, for the record, if concurrency 1 has failed."""
        kept = self.kept[concurrency] = []
        spare = 0 if failed or self.plan.soundness_only else SPARE_WAVES
        least = 1 if failed else self.plan.count_waves()
        while len(kept) < least or (not failed and self._wants_wave(concurrency)):
            wave = self.source.take(concurrency)
            if wave.throttled and spare and not self.source.is_late():
                spare -= 1
            else:
                kept.append(self._discount_recall(wave))

    def _discount_recall(self, wave: Taken) -> Taken:
        """Slow a wave down by what remembering its answers gains at concurrency 1, if it did."""
        first = self.kept[1][0].samples if self.kept.get(1) else ()
        if not is_recalled(first[: len(wave.samples)], wave.samples):
            return wave
        self.recalled = self.recalled or self.source.take(1)
        factor = max(compare_tpot([self.recalled.samples], [first]).value, 1.0)
        slowed = (replace(e, latency=e.ttft + (e.latency - e.ttft) * factor) for e in wave.samples)
        return replace(wave, samples=tuple(slowed))

    def _wants_wave(self, concurrency: int) -> bool:
        before = self.plan.baseline.get_rounds(concurrency) if self.plan.baseline else ()
        waves = self.get_rounds(concurrency)
        if not before or self.plan.soundness_only or len(waves) >= MOST_WAVES:
            return False
        return not self.source.is_late() and not is_load_clear(before, waves)

    def _warn(self) -> None:
        if any(each.throttled for level in self.kept.values() for each in level):
            message = "The board was thermally throttled during the measurement."
            hint = "Improve its cooling, then run `jetspec retry`."
            self.warnings.append(Finding(Reason.UNSTEADY, message, hint))
        elif drift := find_drift(self.get_rounds(1)):
            message = f"The server's speed drifted by {format_change(drift)} while it was measured."
            hint = "Run `jetspec retry` when the device is otherwise quiet."
            self.warnings.append(Finding(Reason.UNSTEADY, message, hint))
