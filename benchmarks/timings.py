"""Seeded timings that stand in for a server, sampled by the product's own stopping rule."""

import random
from dataclasses import dataclass

from jetspec.bench.sampling import SamplePlan, Sampler, Taken
from jetspec.bench.summary import find_prefill_fraction, summarize
from jetspec.config.model import Verify, Workload
from jetspec.core.usage import Usage
from jetspec.core.verdict.measurement import Counts, Level, Measurement, Sample

VERIFY = Verify()
GREEDY = {"temperature": 0}
"""It allows the smallest sample, and so gives the most errors."""

NOISE = 0.05
TTFT, TPOT, LONG_TTFT = 0.1, 0.04, 3.0
UNTIMED = VERIFY.load_concurrency + 9
"""Each side also sends a warm-up wave, six more probes with tools on, and three greedy prompts."""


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
    prefill_time: float = 1.0
    """Apart from `speed`, which scales the whole request."""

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

    def time_long(self):
        """Only the long prompt's prefill, which is as noisy as any request."""
        seconds = LONG_TTFT * self.prefill_time * self._draw()
        return Counts(long=Usage(requests=1, prompt_tokens=8000, prefill_seconds=seconds))

    def is_late(self):
        return False

    def _draw(self):
        return self.chance.lognormvariate(0, self.noise) / self.speed

    def _time(self, tokens, tpot, scale):
        ttft = TTFT * self.prefill_time
        return Sample(tokens, ttft * scale, (ttft + tpot * (tokens - 1)) * scale, tokens)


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


def take_measurement(source, baseline=None, request=None, **options):
    sampler = Sampler(
        source, SamplePlan(Workload(request=request or {}), VERIFY, baseline, **options)
    )
    sampler.run()
    levels = tuple(Level(level, sampler.get_rounds(level)) for level in sampler.kept)
    runs = tuple(summarize(level.concurrency, level.rounds, []) for level in levels)
    fraction = find_prefill_fraction(levels[0].rounds)
    return Measurement(runs, 120, None, fraction, levels=levels, warnings=tuple(sampler.warnings))
