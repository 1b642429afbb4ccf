"""One whole run of the real core, on a simulated machine whose speed changes at each start."""

import random
from dataclasses import dataclass, replace

from benchmarks.timings import GREEDY, Case, make_devices, take_measurement
from jetspec.core.usage import Usage
from jetspec.tuning import Tuning
from tests.core.driver import Driver
from tests.core.world import World

DEPTH = 3
OWN = Tuning({"method": "mtp", "num_speculative_tokens": DEPTH}, 0.8)


@dataclass(frozen=True)
class Machine:
    gain: float = 0.0
    """The candidate's true gain in throughput over no speculation."""

    incumbent: float | None = None
    """The same for the unit's own speculation, if it has any."""

    step_cost: float = 1.5
    """A drafting step's time over a plain one's. The more it costs, the looser the ceiling."""

    method: str = "eagle3"
    prefill_cost: float = 0.04
    drift: float = 0.0
    """Each start's speed is drawn evenly from within this share of the usual one."""

    straying: float = 0.0
    """The standard deviation of prefill's speed about the machine's, drawn for each start too."""


@dataclass(frozen=True)
class Result:
    kept: bool
    restarts: int
    requests: int


class DriftingWorld(World):
    def __init__(self, machine, seed):
        self.machine, self.seed, self.requests = machine, f"{machine} {seed}", 0
        super().__init__(own=OWN if machine.incumbent else None)
        self.model = "Qwen/Qwen3-8B"

    def find_speeds(self, tuning, fate=None):
        gains = {None: 0.0, OWN.method: self.machine.incumbent}
        return 1 + gains.get(tuning.method, self.machine.gain), 1.04

    def measure(self, work):
        machine, tuning = self.machine, self.process.tuning
        start = random.Random(f"{self.seed} {self.process.invocation}")
        speed = start.uniform(1 - machine.drift, 1 + machine.drift)
        prefill = start.lognormvariate(0, machine.straying)
        # The same seed gives the same prompts.
        case = Case(self.find_speeds(tuning)[0] - 1)
        plain, speculating = make_devices(case, random.Random(self.seed))
        device = speculating if tuning.speculative else plain
        device.chance, device.speed = random.Random(f"{self.seed} {self.now}"), speed
        device.prefill_time = prefill * (1 + machine.prefill_cost * bool(tuning.speculative))
        measurement = take_measurement(device, work.baseline, request=GREEDY)
        measurement = replace(measurement, counts=device.time_long())
        self.requests += device.requests
        if not tuning.speculative:
            return measurement
        return replace(measurement, acceptance=self._count_drafts(plain, speculating))

    def _count_drafts(self, plain, speculating):
        def time_decoding(device):
            return sum(t * (n - 1) for t, n in zip(device.tpots, device.lengths, strict=True))

        tokens_per_step = self.machine.step_cost * time_decoding(plain) / time_decoding(speculating)
        requests, generated = len(plain.lengths), sum(plain.lengths)
        steps = round((generated - requests) / tokens_per_step)
        accepted = generated - requests - steps
        return Usage(
            drafts=steps,
            draft_tokens=steps * DEPTH,
            accepted_tokens=accepted,
            accepted_per_position=(),
            generated_tokens=generated,
            requests=requests,
        )


def run_once(machine, seed):
    world = DriftingWorld(machine, seed)
    named = {} if machine.incumbent else {"method": machine.method}
    driver = Driver(world, speculation={"enabled": True, "num_speculative_tokens": DEPTH, **named})
    driver.oracle.errs = True
    driver.run_until(lambda: driver.summary.phase == "settled")
    kept = world.process.tuning.method == machine.method
    return Result(kept, len(world.starts) - 1, world.requests)
