"""How often the verdict is wrong, and how many requests it takes, on simulated timings.

Seeded noise stands in for the server; the sampling, the stopping rule and the verdict are the
product's own. Run it as `python -m benchmarks.verdicts`.
"""

import argparse
import random
import sys
from dataclasses import dataclass, replace

from jetspec.bench.sampling import Plan, Sampler, Taken
from jetspec.bench.summary import summarize
from jetspec.core.desired import Verify, Workload
from jetspec.core.measurement import Level, Measurement, Sample
from jetspec.core.reasons import Reason
from jetspec.core.verdict import judge_speculation

VERIFY = Verify()
NOISE = 0.05
TTFT, TPOT = 0.1, 0.04
UNTIMED = VERIFY.load_concurrency + 2
"""Each side also sends a warm-up wave, a long prompt and a tool call."""


@dataclass(frozen=True)
class Case:
    gain: float
    load_gain: float = 0.04
    drift: float = 0.0
    """The standard deviation of the change of speed from one start to the next."""

    prompts: int = 12


@dataclass
class Device:
    """A server whose prompts differ in length and in how much speculation helps them."""

    chance: random.Random
    lengths: list[int]
    tpots: list[float]
    load_speed: float = 1.0
    speed: float = 1.0
    noise: float = NOISE
    requests: int = UNTIMED

    def take(self, concurrency):
        if concurrency == 1:
            samples = [
                self._time(tokens, tpot, self._draw())
                for tokens, tpot in zip(self.lengths, self.tpots, strict=True)
            ]
        else:
            # The requests of a wave share one draw.
            scale = 1.5 * self._draw() / self.load_speed
            lengths = [self.lengths[n % len(self.lengths)] for n in range(concurrency)]
            samples = [self._time(tokens, TPOT, scale) for tokens in lengths]
        self.requests += len(samples)
        return Taken(tuple(samples))

    def is_late(self):
        return False

    def _draw(self):
        return self.chance.lognormvariate(0, self.noise) / self.speed

    def _time(self, tokens, tpot, scale):
        return Sample(tokens, TTFT * scale, (TTFT + tpot * (tokens - 1)) * scale, tokens)


def make_devices(case, chance):
    # A third of the answers end before the limit.
    lengths = [min(128, chance.randint(32, 320)) for _ in range(case.prompts)]
    shape = [chance.lognormvariate(0, 0.15) for _ in lengths]
    waiting = TTFT * len(lengths)
    decoding = (waiting + TPOT * sum(n - 1 for n in lengths)) / (1 + case.gain) - waiting
    scale = decoding / sum(each * (n - 1) for each, n in zip(shape, lengths, strict=True))
    speed = chance.lognormvariate(0, case.drift)
    return (
        Device(chance, lengths, [TPOT] * len(lengths)),
        Device(chance, lengths, [scale * each for each in shape], 1 + case.load_gain, speed),
    )


def take_measurement(source, baseline=None, **options):
    sampler = Sampler(source, Plan(Workload(), VERIFY, baseline, **options))
    sampler.run()
    levels = tuple(Level(level, sampler.get_rounds(level)) for level in sampler.kept)
    runs = tuple(summarize(level.concurrency, level.rounds, []) for level in levels)
    return Measurement(runs, levels=levels, warnings=tuple(sampler.warnings))


def run_case(case, runs):
    """Each run's verification and its count of requests."""
    results = []
    for seed in range(runs):
        before, after = make_devices(case, random.Random(f"{case} {seed}"))
        baseline = take_measurement(before)
        verification = judge_speculation(baseline, take_measurement(after, baseline), VERIFY)
        results.append((verification, before.requests + after.requests))
    return results


def find_share(results, holds):
    return 100 * sum(holds(verification) for verification, _ in results) / len(results)


def list_rows(runs):
    """What was measured, its value, its unit, and the least and most that the target allows."""
    threshold = VERIFY.min_throughput_gain
    near = [Case(threshold + 0.05), Case(threshold - 0.05)]
    variants = [(f"{d:.0%} drift", {"drift": d}, None if d else 1) for d in (0, 0.01, 0.02)]
    for label, changes, most in [*variants, ("3 prompts", {"prompts": 3}, 1)]:
        for case in (replace(each, **changes) for each in near):
            results = run_case(case, runs)
            above = find_share(results, lambda v: v.throughput_gain >= threshold)
            wrong = 100 - above if case.gain > threshold else above
            yield f"wrong side, true gain {case.gain:.0%}, {label}", wrong, "%", None, most
            if case == near[0]:
                yield from list_close_rows(case, results)
    for change, least, most in ((0, None, 3), (-0.1, None, None), (-0.2, 90, None)):
        results = run_case(Case(0.5, change), runs)
        rate = find_share(results, lambda v: v.finding.reason is Reason.LOAD_REGRESSION)
        yield f"LoadRegression, true change {change:+.0%}", rate, "%", least, most
    for label, case in (("pass (+52%, +4% loaded)", Case(0.52)), ("fail (-10%)", Case(-0.1))):
        results = run_case(case, runs)
        yield f"mean requests, clear {label}", count_requests(results), "", None, 100


def list_close_rows(case, results):
    def covers(verification):
        interval = verification.throughput_gain_interval
        return interval.low <= case.gain <= interval.high

    yield "  the 95% interval holds the true gain", find_share(results, covers), "%", 93, None
    yield "  called close", find_share(results, lambda v: v.close), "%", None, None
    yield "  mean requests", count_requests(results), "", None, None


def count_requests(results):
    return sum(requests for _, requests in results) / len(results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000, help="seeded runs a row")
    runs = parser.parse_args().runs
    print(f"Simulated timings, {runs} seeded runs a row, {NOISE:.0%} noise a request or wave")
    missed = False
    for label, value, unit, least, most in list_rows(runs):
        target = f">= {least}{unit}" if least else f"<= {most}{unit}" if most else ""
        miss = (least is not None and value < least) or (most is not None and value > most)
        missed |= miss
        print(f"{label:48} {value:7.2f}{unit:1}  {target:8} {'MISSED' * miss}".rstrip(), flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
