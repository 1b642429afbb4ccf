"""Comparing two measurements at concurrency 1, by the best estimator that both allow.

Every ratio is after over before.
"""

from dataclasses import dataclass, replace

from jetspec.core.verdict import rounds, slices
from jetspec.core.verdict.cost import request_speedup, served_speedup
from jetspec.core.verdict.measurement import Measurement, TimedBy
from jetspec.core.verdict.rounds import Rounds
from jetspec.core.verdict.statistics import Ratio

UNKNOWN = Ratio(1.0, 1.0)
"""For two sides that served nothing alike."""


@dataclass
class Estimator:
    """Compares the summaries alone, which show no noise. Its subclasses have more to go by."""

    before: Measurement
    after: Measurement
    source: TimedBy = "benchmark"
    has_intervals: bool = False

    def is_comparable(self) -> bool:
        return min(each.runs[0].throughput_tok_s for each in (self.before, self.after)) > 0

    def throughput(self) -> Ratio:
        return divide(self.after.runs[0].throughput_tok_s, self.before.runs[0].throughput_tok_s)

    def tpot(self) -> Ratio:
        return divide(self.after.runs[0].tpot_ms_p50, self.before.runs[0].tpot_ms_p50)

    def first_token(self, alone: bool = False) -> Ratio | None:
        """Return how many times sooner the first token came; None if that is not known.

        `alone`: only for requests that did not wait for others.
        """
        return divide(self.before.runs[0].ttft_ms_p50, self.after.runs[0].ttft_ms_p50)

    def kinds(self) -> dict[str, float]:
        """Return the throughput ratio for each kind of prompt."""
        return {}

    def ceiling(self, tokens_per_step: float) -> float:
        """Return the throughput ratio if a drafting step cost no more than a plain one."""
        return request_speedup(tokens_per_step, self.before.prefill_fraction)


class _ByRounds(Estimator):
    """Pairs each prompt's requests on the two sides."""

    @property
    def _pair(self) -> tuple[Rounds, Rounds]:
        return self.before.get_rounds(1), self.after.get_rounds(1)

    def throughput(self) -> Ratio:
        return rounds.compare_throughput(*self._pair)

    def tpot(self) -> Ratio:
        return rounds.compare_tpot(*self._pair)

    def first_token(self, alone: bool = False) -> Ratio:
        return rounds.compare_ttft(*self._pair)

    def kinds(self) -> dict[str, float]:
        return rounds.compare_kinds(*self._pair, self.before.kinds) if self.before.kinds else {}


class _ByTraffic(Estimator):
    """Compares slices of vLLM's counters at equal context and batch."""

    def is_comparable(self) -> bool:
        return slices.compare_requests(self.before.slices, self.after.slices) is not None

    def throughput(self) -> Ratio:
        return slices.compare_requests(self.before.slices, self.after.slices) or UNKNOWN

    def tpot(self) -> Ratio:
        speed = slices.compare_decoding(self.before.slices, self.after.slices) or UNKNOWN
        return replace(speed, value=1 / speed.value)

    def first_token(self, alone: bool = False) -> Ratio | None:
        return slices.compare_first_tokens(self.before.slices, self.after.slices, alone)

    def ceiling(self, tokens_per_step: float) -> float:
        # The gain is for the requests that came after, which may be longer or shorter.
        return served_speedup(tokens_per_step, self.after.prefill_fraction)


def choose_estimator(before: Measurement, after: Measurement) -> Estimator:
    if "traffic" in (before.source, after.source):
        return _ByTraffic(before, after, after.source, has_intervals=True)
    if pair_rounds(before, after, 1):
        return _ByRounds(before, after, has_intervals=True)
    return Estimator(before, after)


def is_comparable(before: Measurement, after: Measurement) -> bool:
    return choose_estimator(before, after).is_comparable()


def compare_speed(before: Measurement, after: Measurement) -> Ratio:
    return choose_estimator(before, after).throughput()


def pair_rounds(
    before: Measurement, after: Measurement, concurrency: int
) -> tuple[Rounds, Rounds] | None:
    """Return both sides' rounds at a level; None if one has only summaries, or other prompts."""
    one, other = before.get_rounds(concurrency), after.get_rounds(concurrency)
    return (one, other) if one and other and before.prompts == after.prompts else None


def divide(after: float, before: float) -> Ratio:
    return Ratio(after / before if after > 0 and before > 0 else 1.0)
