"""Whether the verdict is right for the clients, over devices whose clients differ. Simulated.

    python -m benchmarks.population [clients] [h100]

The real core and stopping rule run in virtual time on the simulator's timings, with 5% of noise a
request or wave. In `clients`, jetspec watches a device for ten minutes, tries a head, and watches
for an hour more. Half of the devices have the clients' prompts in the file, and half the built-in
ones. Acceptance is the same on both. `h100` has an H100's first-token delays on a steady machine.
"""

import argparse
import math
import random
import sys
from dataclasses import dataclass, field, replace
from multiprocessing import Pool
from statistics import mean

from benchmarks.timings import NOISE, take_measurement
from benchmarks.verdicts import print_rows
from jetspec.bench import probes
from jetspec.bench.sampling import Taken
from jetspec.core.usage import Usage, add_usage
from jetspec.core.verdict.measurement import Counts, Sample
from jetspec.demo.simulator import timing
from jetspec.demo.simulator.releases import PER_BATCH
from jetspec.demo.simulator.timing import DraftProfile, Timing, count_cached
from jetspec.report.status import build_status
from tests.core.driver import Driver
from tests.core.world import World

SECONDS_A_REQUEST = 20


@dataclass(frozen=True)
class Requests:
    """In tokens. The defaults are like the built-in prompts."""

    shared: int = 0
    own: int = 88
    answer: int = 128
    batch: int = 1


@dataclass(frozen=True)
class Device:
    timing: Timing
    draft: DraftProfile
    clients: Requests | None = None
    prompts: Requests = field(default_factory=Requests)
    method: str = "eagle3"
    depth: int = 5
    block: int = 16
    drops_block: bool = False
    noise: float = NOISE

    def serve(self, asked, speculative, pace=1.0):
        """The rise of the counters over one request."""
        limits = (speculative or {}).get(PER_BATCH)
        depth = self.depth if speculative and not (limits and asked.batch > limits[0][1]) else 0
        prompt, draft = asked.shared + asked.own, self.draft
        cached = count_cached(
            asked.shared, prompt, self.block, self.drops_block and bool(speculative)
        )
        first = self.timing.time_first_token(prompt - cached, draft, depth)
        whole = self.timing.time_request(prompt, asked.answer, cached, asked.batch, draft, depth)
        steps = (asked.answer - 1) / (1 + draft.drafting * sum(draft.list_survival(depth)))
        drafts = steps * draft.drafting * bool(depth)
        times = (pace * first / 1000, pace * (whole - first) / 1000, (steps + 1) / asked.batch)
        drafted = (drafts, drafts * depth, asked.answer - 1 - steps)
        return Usage(0, 1, prompt, cached, asked.answer, *times, *drafted)

    def find_gain(self, asked, speculative=None):
        """The true gain in throughput."""
        served = (
            self.serve(asked, each) for each in (None, speculative or {"method": self.method})
        )
        before, after = (each.prefill_seconds + each.decode_seconds for each in served)
        return before / after - 1


class Benchmark:
    """Stands in for the requests of one measurement."""

    def __init__(self, device, speculative, chance):
        self.device, self.speculative, self.chance, self.single = device, speculative, chance, []

    def send(self, asked):
        pace = self.chance.lognormvariate(0, self.device.noise)
        return self.device.serve(asked, self.speculative, pace)

    def take(self, concurrency):
        asked = replace(self.device.prompts, batch=concurrency)
        if concurrency > 1:
            served = [self.send(asked)] * concurrency
        else:
            served = [self.send(asked) for _ in range(10 if asked.shared else 12)]
            self.single += served
        times = ((e.prefill_seconds, e.prefill_seconds + e.decode_seconds) for e in served)
        return Taken(tuple(Sample(asked.answer, *e, round(served[0].steps) + 1) for e in times))

    def is_late(self):
        return False

    def measure(self, work):
        found = take_measurement(self, work.baseline)
        theirs = round(work.clients.cached + work.clients.uncached)
        length = theirs if theirs >= probes.HEAD_WINDOW else probes.USUAL_LONG
        length = max(length, probes.CACHE_BLOCKS * self.device.block + probes.LONG_TOKENS)
        length = work.baseline.long_words if work.baseline else length
        long, repeated = (
            self.send(Requests(shared, length - shared, probes.LONG_TOKENS))
            for shared in (0, length)
        )
        counts = Counts(add_usage(self.single), long, repeated, work.clients)
        acceptance = counts.single if self.speculative else None
        return replace(found, acceptance=acceptance, counts=counts, long_words=length)


class ClientWorld(World):
    def __init__(self, device, seed):
        self.device, self.chance = device, random.Random(seed)
        self.counters, self.refuses = {}, False
        super().__init__()

    def advance(self, seconds):
        name, speculative = self.process.invocation, self.process.tuning.speculative
        rise, count = Usage(), seconds / SECONDS_A_REQUEST
        if self.refuses and speculative:
            rise = Usage(refused=count)
        elif (clients := self.device.clients) and self.is_ready():
            pace = self.chance.lognormvariate(0, self.device.noise) / self.speed
            rise = self.device.serve(clients, speculative, pace).times(count)
        before = self.counters.get(name, Usage())
        self.counters[name] = add_usage([before, rise._replace(seconds=seconds)])
        super().advance(seconds)

    def probe(self, generate):
        probe, usage = super().probe(generate), self.counters.get(self.process.invocation)
        return replace(probe, facts=replace(probe.facts, usage=usage)) if probe.facts else probe

    def pays(self):
        """Wrong calls are counted, not asserted on."""
        return False

    def measure(self, work):
        return Benchmark(self.device, self.process.tuning.speculative, self.chance).measure(work)


def watch(driver, seconds):
    until = driver.world.now + seconds
    driver.run_until(lambda: driver.world.now >= until, turns=4000)


def try_change(device, seed=0):
    """Returns the driver once jetspec has watched the device, tried the change and settled."""
    world = ClientWorld(device, seed)
    world.model = "Qwen/Qwen3-8B"
    driver = Driver(world)
    driver.oracle.errs = True
    watch(driver, 600 if device.clients else 0)
    asked = {"enabled": True, "method": device.method, "num_speculative_tokens": device.depth}
    driver.edit(
        speculation=asked | ({} if device.method == "ngram" else {"model": "example/draft"})
    )
    driver.settle()
    return driver


def read_status(driver):
    return build_status(driver.decision, driver.last_observation, None, None, (), None)


def make_device(seed):
    chance = random.Random(seed)
    between = chance.uniform

    def spread(low, high):
        return math.exp(between(math.log(low), math.log(high)))

    machine = Timing(
        between(15, 60), between(20, 50), spread(0.04, 0.6), spread(0.005, 0.08), between(0, 0.05)
    )
    draft = DraftProfile(
        **timing.H100["drafts"]["eagle3"]
        | {
            "acceptance": between(0.55, 0.9),
            "fixed_cost": between(0, 0.1),
            "cost": between(0.03, 0.15),
            "load_penalty": spread(0.001, 0.08),
            "context_cost": between(0, 0.2) if chance.random() < 0.4 else 0,
        }
    )
    clients = Requests(
        chance.choice((0, 500, 2300, 6000)),
        round(spread(30, 6000)),
        round(spread(16, 400)),
        chance.choice((1, 1, 1, 2, 4, 8, 20)),
    )
    return Device(
        machine,
        draft,
        clients,
        replace(clients, batch=1) if chance.random() < 0.5 else Requests(),
        depth=chance.choice((3, 5)),
        block=chance.choice((16, 16, 1648)),
        drops_block=chance.random() < 0.5,
    )


def run_device(seed):
    """The clients' gain if it were kept, and with what runs after the verdict and an hour later."""
    device = make_device(seed)
    driver = try_change(device, seed)

    def find_gain():
        speculative = driver.world.process.tuning.speculative
        return device.find_gain(device.clients, speculative) if speculative else None

    result = {"offered": device.find_gain(device.clients), "at first": find_gain()}
    if result["at first"] is not None:
        result["expected"] = read_status(driver).verification.client_throughput_gain
        watch(driver, 3600)
        driver.settle()
    live = read_status(driver).live
    return {**result, "later": find_gain(), "live": live and live.gain}


def list_client_rows(pool, runs):
    results = pool.map(run_device, range(runs))
    slower = [each for each in results if each["offered"] < 0]
    faster = [each for each in results if each["offered"] >= 0.6]
    kept = [each for each in results if each["later"] is not None]

    def find_share(among, holds):
        return 100 * mean(map(holds, among))

    for when, most in (("at first", None), ("later", 1)):
        share = find_share(slower, lambda each, when=when: (each[when] or 0) < 0)
        yield f"of {len(slower)} that slow the clients, kept {when}", share, "%", None, most
    lost = find_share(faster, lambda each: each["later"] is None)
    yield f"of {len(faster)} that gain them 60% or more, lost", lost, "%", None, 5
    for name in ("expected", "live"):
        errors = [abs(each[name] - each["later"]) for each in kept if each[name] is not None]
        withheld = 100 - 100 * len(errors) / len(kept)
        yield f"of {len(kept)} kept, {name} gain withheld", withheld, "%", None, None
        near = find_share(errors, lambda error: error <= 0.1)
        yield "  where shown, within 10 points", near, "%", 90, None


def make_h100(method, depth, gain):
    """Returns an H100 whose draft has the acceptance at which it gains this much."""
    machine = Timing(**{k: v for k, v in timing.H100.items() if k not in ("version", "drafts")})
    devices = (
        Device(
            machine,
            DraftProfile(n / 1000, **timing.H100["drafts"][method]),
            method=method,
            depth=depth,
        )
        for n in range(1000)
    )
    return next(each for each in devices if each.find_gain(each.prompts) >= gain)


def run_h100(job):
    driver = try_change(*job)
    is_unsteady = any(each.reason == "Unsteady" for each in read_status(driver).warnings)
    is_kept = bool(driver.world.process.tuning.speculative)
    return is_unsteady, is_kept and len(driver.world.starts) == 2


def list_h100_rows(pool, runs):
    for method, depth in (("eagle3", 3), ("eagle3", 7), ("draft_model", 3), ("ngram", 5)):
        device = make_h100(method, depth, 0.4)
        unsteady, once = zip(
            *pool.map(run_h100, [(device, n) for n in range(runs // 4)]), strict=True
        )
        yield f"{method} at {depth}, true +40%: Unsteady", 100 * mean(unsteady), "%", None, 2
        yield "  kept, in one restart", 100 * mean(once), "%", 95, None


def main():
    parts = {"clients": list_client_rows, "h100": list_h100_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument("--runs", type=int, default=1000, help="seeded runs a part")
    args = parser.parse_args()
    with Pool() as pool:
        chosen = [args.part] if args.part else parts
        missed = [print_rows(parts[name](pool, args.runs)) for name in chosen]
    return int(any(missed))


if __name__ == "__main__":
    sys.exit(main())
