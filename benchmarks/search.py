"""The whole core, in virtual time, on simulated devices: `python -m benchmarks.search`.

It exits 1 if the search misses a target on either set of seeds, or on the published sweeps.
"""

import argparse
import sys
from dataclasses import dataclass, replace
from statistics import mean

from benchmarks.devices import ANSWER_TOKENS, BLOCKS, Device, Trial, give_release, make_device
from benchmarks.sweeps import read_sweeps
from jetspec.config.model import Verify
from jetspec.core import facts
from jetspec.core.drafts.catalogue import Catalogue, CatalogueEntry
from jetspec.core.drafts.options import get_head_format, list_options
from jetspec.core.rules.guards import starting_depth
from jetspec.core.usage import Usage
from jetspec.core.verdict.measurement import Measurement, RunSummary
from tests.core.driver import Driver
from tests.core.world import World

VERIFY = Verify()
NEAR_BEST, TARGET_SHARE = 0.95, 0.90
TARGET_OVER_PUBLISHED = 1.10
TARGET_RESTARTS = {"several": 3.5, "one": 2.2, "published": 2.0}
SEEDS = {"tuning": range(300), "held-out": range(1000, 1600)}
MODEL = "example/model"


@dataclass(frozen=True)
class Result:
    speed: float
    """The true throughput of what is kept; the baseline's is 1."""

    restarts: int
    depths: tuple[int, ...] = ()


class DeviceWorld(World):
    def __init__(self, device: Device):
        self.device = device
        super().__init__(self._tell_fate)
        self.version = self.process.version = device.version

    def find_drafter(self, tuning):
        drafter = self.device.drafters[tuning.method]
        return drafter.quantized if get_head_format(tuning) else drafter

    def _tell_fate(self, tuning):
        if tuning.speculative is None:
            return "plain"
        drafter = self.find_drafter(tuning)
        if drafter is None:
            return "no_quantized_head"
        if tuning.depth > drafter.ceiling:
            return "rejected"
        if tuning.depth >= drafter.fails_from:
            return "rejected" if drafter.fails_from == 1 else "too_high"
        is_short = self.device.needs_whole_share and tuning.share < self.own.share
        return "too_low" if is_short else "fast"

    def measure(self, work):
        tuning = self.process.tuning
        if tuning.speculative is None:
            first = next(iter(self.device.drafters.values())).prefill
            result = summarize(1.0, 1.0, first, first / (first + ANSWER_TOKENS - 1))
            return replace(result, ngram_ceiling=self.device.ngram_ceiling)
        trial = self.find_drafter(tuning).measure(tuning.depth)
        counts = Usage(
            drafts=trial.drafts,
            draft_tokens=trial.draft_tokens,
            accepted_tokens=sum(trial.accepted_per_position),
            accepted_per_position=trial.accepted_per_position,
            generated_tokens=trial.generated_tokens,
            requests=trial.requests,
        )
        speed, tpot = 1 + trial.throughput_gain, 1 - trial.tpot_drop
        result = summarize(speed, tpot, trial.first_token, trial.prefill_fraction)
        return replace(result, acceptance=counts)


def summarize(
    speed: float, tpot: float, first_token: float, prefill_fraction: float
) -> Measurement:
    """The load is as fast as without speculation, and the machine's own speed is steady."""
    ttft = 50 * max(first_token, 0.1)
    alone = RunSummary(1, 20 * speed, 50 * tpot, ttft, ttft, 50, 60, 6500 / speed)
    loaded = RunSummary(8, 160, 50, 90, 90, 50, 60, 6500)
    return Measurement((alone, loaded), 120, prefill_fraction=prefill_fraction)


def make_driver(device: Device, method: str) -> Driver:
    driver = Driver(DeviceWorld(device), speculation={"enabled": True, "method": method})
    driver.device = facts.Device(device.board, "39.2.0", "MAXN", 64.0, 20.0)
    drafts = {name: f"example/{name}" for name in device.drafters if name != "ngram"}
    entries = tuple(CatalogueEntry(name, model, (MODEL,)) for name, model in drafts.items())
    driver.seen = {"catalogue": Catalogue(entries)}
    driver.configs = {m: facts.ModelConfig(n, block=BLOCKS.get(n)) for n, m in drafts.items()}
    driver.oracle.errs = True
    return driver


def run_search(device: Device, method: str = "auto") -> Result:
    driver = make_driver(device, method)
    driver.settle()
    kept, starts = driver.world.process.tuning, driver.world.starts[1:]
    truth = kept.speculative and driver.world.find_drafter(kept).find_truth(kept.depth)
    speed = 1 + truth.throughput_gain if truth else 1.0
    return Result(speed, len(starts), tuple(each.depth for each in starts))


def take_first_pass(device: Device) -> Result:
    """Each method in the order of `plan`, with a search of its depth, until one passes."""
    driver = make_driver(device, "auto")
    options = list_options(
        driver.config, driver.device, MODEL, None, device.version, driver.seen["catalogue"], {}
    )
    restarts = 0
    for option in (each for each in options if not each.refusal):
        if option.method == "ngram" and device.ngram_ceiling < VERIFY.needed_gain:
            continue
        result = run_search(device, option.method)
        if result.speed != 1:
            return replace(result, restarts=restarts + result.restarts)
        restarts += result.restarts - 1  # The next method's trial takes the place of going back.
    return Result(1.0, restarts + bool(restarts))


def take_as_published(device: Device) -> Result:
    """The first method in the order of `plan`, at its usual depth, with no measurement."""
    driver = make_driver(device, "auto")
    options = list_options(
        driver.config, driver.device, MODEL, None, device.version, driver.seen["catalogue"], {}
    )
    drafter = device.drafters[next(each for each in options if not each.refusal).method]
    depth = starting_depth(driver.device, drafter.method)
    if depth not in drafter.depths:
        return Result(1.0, 2)
    return Result(1 + drafter.find_truth(depth).throughput_gain, 1)


def passes(trial: Trial) -> bool:
    return (
        trial.throughput_gain >= VERIFY.min_throughput_gain
        and trial.tpot_drop >= VERIFY.min_tpot_drop
    )


def find_best(device: Device) -> float:
    """Of every method and depth that starts and passes; else the baseline."""
    drafters = [d for each in device.drafters.values() for d in (each, each.quantized) if d]
    truths = (each.find_truth(depth) for each in drafters for depth in each.depths)
    return max((1 + truth.throughput_gain for truth in truths if passes(truth)), default=1.0)


def report_devices(title: str, seeds: range, kind: str, release: str | None) -> bool:
    strategies = {"the search": run_search, "as published": take_as_published}
    strategies |= {"the first that passes": take_first_pass} if kind == "several" else {}
    results: dict[str, list[Result]] = {name: [] for name in strategies}
    bests = []
    for seed in seeds:
        device = make_device(seed, 2 + seed % 2 if kind == "several" else 1)
        device = give_release(device, seed, release)
        bests.append(find_best(device))
        for name, strategy in strategies.items():
            results[name].append(strategy(device))
    print(
        f"\nSimulated, {title} seeds {seeds[0]} to {seeds[-1]}, "
        f"{'two or three methods' if kind == 'several' else 'one method'}.\n"
        "| | within 5% of the best | mean speed-up | mean restarts |\n| --- | --- | --- | --- |"
    )
    scores = {}
    for name, kept in results.items():
        near = mean(r.speed >= NEAR_BEST * best for r, best in zip(kept, bests, strict=True))
        scores[name] = near, mean(r.restarts for r in kept)
        print(
            f"| {name} | {near:.1%} | {mean(r.speed for r in kept):.3f} | {scores[name][1]:.2f} |"
        )
    print(f"| the best | 100% | {mean(bests):.3f} | |")
    pairs = list(zip(results["the search"], results["as published"], strict=True))
    ratio = mean(ours.speed / theirs.speed for ours, theirs in pairs)
    started = mean(ours.speed / theirs.speed for ours, theirs in pairs if theirs.restarts == 1)
    print(f"Speed over the published choice: {ratio:.3f}; where that starts, {started:.3f}.")
    is_faster = ratio >= TARGET_OVER_PUBLISHED
    print(f"Target of {TARGET_OVER_PUBLISHED:.2f} times: {'met' if is_faster else 'MISSED'}.")
    return print_target(*scores["the search"], TARGET_SHARE, TARGET_RESTARTS[kind]) and is_faster


def report_sweeps() -> bool:
    print("\nPublished sweeps.\n| | board | depths started | best depth | of the best |")
    print("| --- | --- | --- | --- | --- |")
    shares, firsts, restarts = [], [], []
    for sweep, device in read_sweeps():
        result = run_search(device, sweep.method)
        speeds = {depth: 1 + sweep.measure(depth).throughput_gain for depth in sweep.survivals}
        best = max(speeds, key=speeds.__getitem__)
        shares.append(min(1.0, result.speed / speeds[best]))
        firsts.append(
            min(1.0, (1 + sweep.measure(result.depths[0]).throughput_gain) / speeds[best])
        )
        restarts.append(result.restarts)
        tried = ", ".join(str(depth or "off") for depth in result.depths)
        print(f"| {sweep.name} | {device.board} | {tried} | {best} | {shares[-1]:.1%} |")
    print(f"Mean: {mean(shares):.1%} of the best in {mean(restarts):.2f} restarts.")
    print(f"The first depth that passes: {mean(firsts):.1%} in 1.")
    return print_target(mean(shares), mean(restarts), NEAR_BEST, TARGET_RESTARTS["published"])


def print_target(share: float, restarts: float, least: float, most: float) -> bool:
    met = share >= least and restarts <= most
    print(f"Target of {least:.0%} in {most} restarts: {'met' if met else 'MISSED'}.")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SEEDS, help="run one set of seeds")
    parser.add_argument("--part", choices=TARGET_RESTARTS, help="run one kind of device")
    parser.add_argument("--release", help="give every device this vLLM, such as 0.32.0")
    args = parser.parse_args()
    met = [
        report_devices(title, seeds, kind, args.release)
        for kind in ("several", "one")
        for title, seeds in SEEDS.items()
        if args.only in (None, title) and args.part in (None, kind)
    ]
    met += [report_sweeps()] if args.part in (None, "published") else []
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
