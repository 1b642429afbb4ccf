"""How often the verdict is wrong, and what it costs, on simulated timings.

    python -m benchmarks.verdicts [steady] [drift]

Seeded noise stands in for the server. `steady` judges one pair of measurements; `drift` takes whole
runs through the real planner, on a machine whose speed is drawn anew for each start.

In `steady`, noise is 5% a request and 5% a wave, the prompts differ in their answers' length and in
their gain, and drift is the standard deviation of the change of speed between starts.
"""

import argparse
import random
import sys
from dataclasses import replace
from functools import partial
from multiprocessing import Pool
from statistics import mean

from benchmarks.drift import Machine, run_once
from benchmarks.timings import GREEDY, NOISE, VERIFY, Case, make_devices, take_measurement
from jetspec.core.verdict.judge import judge_speculation
from jetspec.core.verdict.machine import Side
from jetspec.reasons import Reason


def judge_once(case, seed):
    """The verification and its count of requests."""
    before, after = make_devices(case, random.Random(f"{case} {seed}"))
    baseline = take_measurement(before, request=GREEDY)
    sides = Side((baseline,)), Side((take_measurement(after, baseline, request=GREEDY),), "eagle3")
    return judge_speculation(*sides, VERIFY), before.requests + after.requests


def repeat(work, subject, runs):
    with Pool() as pool:
        return pool.map(partial(work, subject), range(runs))


def find_share(results, holds):
    return 100 * sum(holds(verification) for verification, _ in results) / len(results)


def list_steady_rows(runs):
    """What was measured, its value, its unit, and the least and most that the target allows."""
    threshold = VERIFY.min_throughput_gain
    near = [Case(threshold + 0.05), Case(threshold - 0.05)]
    variants = [(f"{d:.0%} drift", {"drift": d}, None if d else 1) for d in (0, 0.01, 0.02)]
    for label, changes, most in [*variants, ("3 prompts", {"prompts": 3}, 1)]:
        for case in (replace(each, **changes) for each in near):
            results = repeat(judge_once, case, runs)
            above = find_share(results, lambda v: v.throughput_gain >= threshold)
            wrong = 100 - above if case.gain > threshold else above
            yield f"wrong side, true gain {case.gain:.0%}, {label}", wrong, "%", None, most
            if case == near[0]:
                yield from list_close_rows(case, results)
    for change, least, most in ((0, None, 3), (-0.1, 90, None), (-0.2, 90, None)):
        results = repeat(judge_once, Case(0.5, change), runs)
        rate = find_share(results, lambda v: v.finding.reason is Reason.LOAD_REGRESSION)
        yield f"LoadRegression, true change {change:+.0%}", rate, "%", least, most
    for label, case in (("pass (+52%, +4% loaded)", Case(0.52)), ("fail (-10%)", Case(-0.1))):
        results = repeat(judge_once, case, runs)
        yield f"mean requests, clear {label}", count_requests(results), "", None, 130


def list_close_rows(case, results):
    def covers(verification):
        interval = verification.throughput_gain_interval
        return interval.low <= case.gain <= interval.high

    yield "  the 95% interval holds the true gain", find_share(results, covers), "%", 93, None
    yield "  called close", find_share(results, lambda v: v.close), "%", None, None
    yield "  mean requests", count_requests(results), "", None, None


def count_requests(results):
    return sum(requests for _, requests in results) / len(results)


def list_drift_rows(runs):
    drifting, steady = Machine(drift=0.4, straying=0.1), Machine()
    loose, whole = replace(drifting, straying=0.2), {"method": "draft_model", "prefill_cost": 0.35}
    cases = [
        # The label, the machine, and the most that may be wrong.
        ("-5%, 1.4 tokens a step", replace(drifting, gain=-0.05), 1),
        ("-5%, 2.4 tokens a step", replace(drifting, gain=-0.05, step_cost=2.5), 1),
        ("-20%, 2.0 tokens a step", replace(drifting, gain=-0.2, step_cost=2.5), 1),
        ("10% slower than what ran", replace(drifting, gain=0.8, incumbent=1.0), 1),
        ("+60%", replace(drifting, gain=0.6), 5),
        ("-5%, a whole draft model", replace(drifting, gain=-0.05, step_cost=2.5, **whole), 1),
        ("+60%, a whole draft model", replace(drifting, gain=0.6, **whole), None),
        ("-5%, prefill strays by 20%", replace(loose, gain=-0.05, step_cost=2.5), None),
        ("+60%, prefill strays by 20%", replace(loose, gain=0.6), None),
    ]
    for label, machine, most in cases:
        results = repeat(run_once, machine, runs)
        faster = machine.gain > (machine.incumbent or 0)
        wrong = 100 * mean(result.kept != faster for result in results)
        yield f"drifting, true {label}: {'lost' if faster else 'kept'}", wrong, "%", None, most
        yield "  mean restarts", mean(result.restarts for result in results), "", None, None
    # One restart if kept and two if not, and the requests of one pair of measurements.
    for label, machine, restarts in (
        ("+52%", replace(steady, gain=0.52), 1.01),
        ("-10%", replace(steady, gain=-0.1), 2.01),
        ("-10%, a whole draft model", replace(steady, gain=-0.1, step_cost=2.5, **whole), 2.01),
    ):
        results = repeat(run_once, machine, runs // 10)
        yield (
            f"steady, true {label}: restarts",
            mean(r.restarts for r in results),
            "",
            None,
            restarts,
        )
        yield "  mean requests", mean(result.requests for result in results), "", None, 130


def print_rows(rows):
    """Returns whether a target was missed."""
    missed = False
    for label, value, unit, least, most in rows:
        target = f">= {least}{unit}" if least else f"<= {most}{unit}" if most else ""
        miss = (least is not None and value < least) or (most is not None and value > most)
        missed |= miss
        print(f"{label:56} {value:7.2f}{unit:1}  {target:8} {'MISSED' * miss}".rstrip(), flush=True)
    return missed


def main():
    parts = {"steady": list_steady_rows, "drift": list_drift_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--runs", type=int, default=2000, help="seeded runs a row")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part named {unknown.pop()}")
    print(f"Simulated timings, {args.runs} seeded runs a row, {NOISE:.0%} noise a request or wave")
    missed = [print_rows(parts[name](args.runs)) for name in args.parts or parts]
    return int(any(missed))


if __name__ == "__main__":
    sys.exit(main())
