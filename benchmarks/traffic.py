"""How often a verdict from live traffic is wrong, and how often `Regressed` is. Simulated."""

import argparse
import random
from dataclasses import replace
from functools import cache
from itertools import count

from benchmarks.clients import STEP_COST, VERIFY, Clients, Server, find_yield, measure_traffic
from jetspec.core.unit.metering import MOST_SLICES
from jetspec.core.verdict.cost import fit_costs
from jetspec.core.verdict.judge import judge_speculation
from jetspec.core.verdict.machine import Side
from jetspec.core.verdict.payoff import find_regression
from jetspec.reasons import Reason

USUAL = Clients()
SIDES = {
    "the same clients": (USUAL, USUAL),
    "prompts 4 times as long before": (replace(USUAL, prompt_tokens=1200), USUAL),
    "more bursts before": (replace(USUAL, bursts=0.7), USUAL),
    "more bursts after": (USUAL, replace(USUAL, bursts=0.7)),
}
LOOKS_A_DAY = round(86400 / VERIFY.watch_interval)
LOOKS_A_SPAN = round(VERIFY.regression_after / VERIFY.watch_interval)
SPARSE = replace(USUAL, every_seconds=20)

_find_yield = cache(find_yield)


def judge_once(before, after, gain, seed):
    """The verdict, and the candidate's measurement."""
    chance = random.Random(f"{before} {after} {gain} {seed}")
    baseline = measure_traffic(Server(before, chance))
    candidate = measure_traffic(Server(after, chance, _find_yield(after, gain)), baseline)
    return judge_speculation(Side((baseline,)), Side((candidate,), "eagle3"), VERIFY), candidate


def count_verdicts(before, after, gain, runs):
    """The shares that are on the wrong side of the threshold, and that call for a repeat."""
    reasons = [judge_once(before, after, gain, seed)[0].finding.reason for seed in range(runs)]
    doubtful, passed = reasons.count(Reason.INCONCLUSIVE), reasons.count(Reason.PASSED)
    wrong = runs - doubtful - passed if gain >= VERIFY.min_throughput_gain else passed
    return wrong / runs, doubtful / runs


def measure_kept_cost(seed):
    """A true +60% is tried until it passes, since only a kept change can be `Regressed`."""
    trials = (judge_once(USUAL, USUAL, 0.6, f"{seed} {n}" if n else seed) for n in count())
    verdict, candidate = next(each for each in trials if each[0].finding.reason == Reason.PASSED)
    return fit_costs(verdict, candidate.prefill_fraction)


def count_looks_until_regressed(decoding_gain, looks, seed):
    """A device keeps a change, and its clients' requests then change. None: never."""
    cost = measure_kept_cost(seed)
    server = Server(SPARSE, random.Random(seed), _find_yield(USUAL, 0.6))
    slices = [server.serve(VERIFY.watch_interval) for _ in range(LOOKS_A_SPAN)]
    server.tokens_per_step = STEP_COST * (1 + decoding_gain)
    for look in range(looks):
        slices = [*slices[1 - MOST_SLICES :], server.serve(VERIFY.watch_interval)]
        if find_regression(slices, cost, VERIFY.regression_after):
            return look + 1
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("verdicts", "regressions"))
    parser.add_argument("--runs", type=int, default=1000, help="also the number of device-days")
    args = parser.parse_args()
    runs = args.runs
    print(f"Simulated clients, {runs} seeded runs a row")
    for name, sides in SIDES.items() if args.part != "regressions" else ():
        for gain in (0.4, 0.2):
            wrong, doubtful = count_verdicts(*sides, gain, runs)
            print(f"{name}, true {gain:+.0%}: wrong {wrong:.1%} (<= 2%), in doubt {doubtful:.1%}")
    if args.part == "verdicts":
        return
    alarms = sum(bool(count_looks_until_regressed(0.05, LOOKS_A_DAY, n)) for n in range(runs))
    print(f"decoding 5% faster than none: Regressed on {alarms} of {runs} device-days (0)")
    found = [count_looks_until_regressed(-0.15, 2 * LOOKS_A_SPAN, n) for n in range(runs)]
    caught = [looks for looks in found if looks]
    print(f"15% slower: caught within twice regression_after in {len(caught) / runs:.1%} (>= 95%)")
    print(f"  after {min(caught)} to {max(caught)} minutes")


if __name__ == "__main__":
    main()
