"""The depth search on simulated devices: `python -m benchmarks.search`.

It exits 1 if the search misses a target, on the seeds it was tuned on or on the held-out ones.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from statistics import mean, median

from benchmarks.devices import DEPTHS, Device, Trial, make_device
from jetspec.config.model import Verify
from jetspec.core.run.depth import MIN_ACCEPTANCE, DepthPoint, choose_depth, predict_gain
from jetspec.core.verdict.measurement import Acceptance, Verification
from jetspec.reasons import Finding, Reason

VERIFY = Verify()
TRIALS = 5
"""The default `max_restarts`, less the one held back."""

NEAR_BEST, TARGET_SHARE, TARGET_RESTARTS = 0.95, 0.90, 2.5
SEEDS = {"tuning": range(200), "held-out": range(1000, 1600)}


@dataclass(frozen=True)
class Result:
    speed: float
    """The true throughput of what is kept; the baseline's is 1."""

    restarts: int


def passes(trial: Trial) -> bool:
    return (
        trial.throughput_gain >= VERIFY.min_throughput_gain
        and trial.tpot_drop >= VERIFY.min_tpot_drop
    )


def measure_point(device: Device, depth: int) -> DepthPoint:
    trial = device.measure(depth)
    verification = Verification(
        verdict="pass" if passes(trial) else "marginal",
        finding=Finding(Reason.PASSED if passes(trial) else Reason.MARGINAL, ""),
        throughput_gain=trial.throughput_gain,
        tpot_drop=trial.tpot_drop,
        acceptance=Acceptance(
            drafts=trial.drafts,
            draft_tokens=trial.draft_tokens,
            accepted_tokens=sum(trial.accepted_per_position),
            accepted_per_position=trial.accepted_per_position,
            generated_tokens=trial.generated_tokens,
            requests=trial.requests,
        ),
    )
    return DepthPoint(depth, verification, trial.prefill_fraction)


def search(device: Device) -> list[DepthPoint]:
    points = [measure_point(device, device.start)]
    while len(points) < TRIALS and (choice := choose_depth(points, VERIFY)):
        points.append(measure_point(device, choice.depth))
    return points


STRATEGIES: dict[str, Callable[[Device], list[DepthPoint]]] = {
    "search": search,
    "fixed 5/3": lambda device: [measure_point(device, device.start)],
    "full sweep": lambda device: [measure_point(device, depth) for depth in DEPTHS],
}


def settle(points: list[DepthPoint], truth: dict[int, Trial]) -> Result:
    """Keep the best measured pass; going back to it, or to the baseline, is one more restart."""
    passed = [point for point in points if point.verification.verdict == "pass"]
    if not passed:
        return Result(1.0, len(points) + 1)
    winner = max(passed, key=lambda point: point.verification.throughput_gain or 0.0)
    return Result(1 + truth[winner.depth].throughput_gain, len(points) + (winner is not points[-1]))


def find_best(truth: dict[int, Trial], ceiling: int) -> float:
    gains = [t.throughput_gain for depth, t in truth.items() if depth <= ceiling and passes(t)]
    return 1 + max(gains, default=0.0)


def report(title: str, seeds: range) -> bool:
    results: dict[str, list[Result]] = {name: [] for name in STRATEGIES}
    allowed, unruled, errors = [], [], []
    for device in map(make_device, seeds):
        truth = {depth: device.find_truth(depth) for depth in DEPTHS}
        may_rise = truth[device.start].acceptance > MIN_ACCEPTANCE
        allowed.append(find_best(truth, max(DEPTHS) if may_rise else device.start))
        unruled.append(find_best(truth, max(DEPTHS)))
        tried = {name: strategy(device) for name, strategy in STRATEGIES.items()}
        for name, points in tried.items():
            results[name].append(settle(points, truth))
        errors += find_errors(tried["search"])

    def share_near(speeds: list[float], bests: list[float], above: float = 0.0) -> float:
        pairs = zip(speeds, bests, strict=True)
        return mean(speed >= NEAR_BEST * best for speed, best in pairs if best > above)

    def print_row(name: str, speeds: list[float], restarts: str = "") -> None:
        print(
            f"| {name} | {share_near(speeds, allowed):.1%} | {share_near(speeds, allowed, 1):.1%} "
            f"| {share_near(speeds, unruled):.1%} | {mean(speeds):.3f} | {restarts} |"
        )

    print(
        f"\nSimulated, {title} seeds {seeds[0]} to {seeds[-1]}; "
        f"an allowed depth passes on {sum(best > 1 for best in allowed)} of {len(seeds)}.\n"
        "| | near the allowed best | where a depth passes | near the best with no 0.6 rule "
        "| mean speed-up | restarts |\n| --- | --- | --- | --- | --- | --- |"
    )
    for name, kept in results.items():
        print_row(name, [r.speed for r in kept], f"{mean(r.restarts for r in kept):.2f}")
    print_row("best that the 0.6 rule allows", allowed)
    print_row("best with no 0.6 rule", unruled)
    print(f"Median error of the search's {len(errors)} predictions: {median(errors):.1%}.")
    share = share_near([result.speed for result in results["search"]], allowed)
    restarts = mean(result.restarts for result in results["search"])
    met = share >= TARGET_SHARE and restarts <= TARGET_RESTARTS
    print(
        f"Target of {TARGET_SHARE:.0%} near the allowed best in {TARGET_RESTARTS} restarts: "
        + ("met." if met else "MISSED.")
    )
    return met


def find_errors(points: list[DepthPoint]) -> list[float]:
    return [
        abs(
            (1 + (predict_gain(points[:count], point.depth) or 0.0))
            / (1 + (point.verification.throughput_gain or 0.0))
            - 1
        )
        for count, point in enumerate(points[1:], 1)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SEEDS, help="run one set of seeds")
    only = parser.parse_args().only
    met = [report(title, seeds) for title, seeds in SEEDS.items() if only in (None, title)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
