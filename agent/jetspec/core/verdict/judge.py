"""From the measurements of two commands to a verdict, and whether more could change it.

Where the machine's speed changed, the gain is an estimate with a wide error. It stands if it passes
and is SURE_ERRORS above no gain, or if it misses the threshold by more than HOPEFUL_ERRORS.
Anything between is in doubt, and calls for a repeat. Going back gives a second baseline at no extra
restart.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from jetspec.config.model import Verify
from jetspec.core.verdict.clients import judge_for_clients
from jetspec.core.verdict.comparison import (
    choose_estimator,
    compare_speed,
    divide,
    is_comparable,
    pair_rounds,
)
from jetspec.core.verdict.machine import Estimate, Side, drop_impossible, estimate_ratio
from jetspec.core.verdict.measurement import Measurement
from jetspec.core.verdict.misfit import name_misfit
from jetspec.core.verdict.result import (
    QUIET_HINT,
    Grade,
    Interval,
    SideSummary,
    Verification,
    format_change,
)
from jetspec.core.verdict.rounds import Rounds, compare_throughput, compare_tpot, compare_waves
from jetspec.core.verdict.slices import Slices, compare_decoding, compare_requests
from jetspec.core.verdict.soundness import find_bad_output, measure_agreement
from jetspec.core.verdict.statistics import Ratio
from jetspec.reasons import Finding, Reason

CONFIDENCE = 0.95
STOP_CONFIDENCE = 0.99
"""Stricter than what is reported, since every round is another chance to stop on a fluke."""

FALL_CONFIDENCE = 0.95
FALL_STOP_CONFIDENCE = 0.995
"""The same for a fall under load, where all the looks must share 3% of false alarms."""

NO_FALL_CONFIDENCE = 0.98
"""For ruling a large fall out, which ends the waves."""

LEAST_FALL = 0.03
"""A restart alone can move throughput this much, however quiet each side is."""

SMALL_FALL = 0.05
LARGE_FALL = 0.10

SURE_ERRORS = 2.6
HOPEFUL_ERRORS = 1.0
"""On an unsteady machine, a command is kept if it is faster by the first count of standard
errors, and measured again if it falls short by less than the second."""

UNLIKE_TRAFFIC = Finding(
    Reason.INCONCLUSIVE,
    "the requests before and after differed too much in length or concurrency to compare",
    "Run `jetspec retry` at a time when the clients' work is steady.",
)


class _LoadGain(NamedTuple):
    concurrency: int
    throughput_gain: float
    interval: Interval | None
    regressed: bool
    """It fell by more than the waves vary."""

    is_sure: bool = True
    """Nor can the machine's changes of speed explain that."""


def judge_speculation(baseline: Side, candidate: Side, verify: Verify) -> Verification:
    """Judge a speculating command against a plain one, net of the machine's own changes."""
    baseline, candidate = drop_impossible(baseline, candidate)
    result = _judge(baseline.latest, candidate.latest, estimate_ratio(baseline, candidate), verify)
    if result.verdict != "fail" and result.source == "benchmark":
        result = judge_for_clients(result, candidate)
    return name_misfit(result, candidate.method)


def judge_as_measured(before: Measurement, after: Measurement, verify: Verify) -> Verification:
    """Judge any other change, where prefill may get faster and so says nothing of the machine."""
    return _judge(before, after, Estimate(compare_speed(before, after).value), verify)


def _judge(
    before: Measurement, after: Measurement, estimate: Estimate, verify: Verify
) -> Verification:
    throughput, tpot = _compare_single(before, after, estimate)
    grade = grade_speed(throughput.value, tpot.value, verify)
    result = _tabulate(before, after, verify.load_concurrency, estimate)
    result = replace(result, single_stream_passed=grade == "pass")
    if bad := find_bad_output(before.answers, after.answers):
        return replace(result, verdict="fail", finding=bad)
    if not is_comparable(before, after):
        return replace(result, verdict="fail", close=True, finding=UNLIKE_TRAFFIC)
    figures = result.finding.message
    falls = [e for e in _compare_loads(before, after, estimate) if e.regressed and grade != "fail"]
    if _is_in_doubt(estimate, grade, verify) or (falls and not any(e.is_sure for e in falls)):
        return replace(result, verdict="fail", close=True, finding=explain_doubt(figures))
    if falls:
        hint = "Speculation costs throughput under load here; a smaller depth or draft may not."
        return replace(
            result, verdict="fail", finding=Finding(Reason.LOAD_REGRESSION, figures, hint)
        )
    close = not _is_decided(throughput, tpot, verify, CONFIDENCE)
    if close:
        figures += " (a close call)"
    return replace(result, verdict=grade, close=close, finding=_explain(grade, figures, verify))


def judge_soundness(baseline: Measurement | None, candidate: Measurement) -> Verification:
    """Judge a change that promises no speed: it passes if its answers are sound."""
    if baseline is None:
        run = candidate.runs[0]
        figures = f"throughput {run.throughput_tok_s:.1f} tok/s, TPOT {run.tpot_ms_p50:.1f} ms"
        result = _describe_alone(candidate, figures)
    else:
        as_measured = Estimate(compare_speed(baseline, candidate).value)
        result = _tabulate(baseline, candidate, None, as_measured)
        slower = _warn_of_slowdown(baseline, candidate, as_measured)
        result = replace(result, warnings=result.warnings + slower)
    bad = find_bad_output(baseline.answers if baseline else (), candidate.answers)
    return replace(result, verdict="fail", finding=bad) if bad else result


def judge_upgrade(before: Side, after: Side) -> Verification:
    """Judge one command on two releases of vLLM. It passes if it is sound and no slower.

    What slows prefill as much as decoding would slow the plain command too, so it does not count.
    """
    estimate = estimate_ratio(before, after)
    result = _tabulate(before.latest, after.latest, None, Estimate(estimate.at_best))
    slower = _warn_of_slowdown(
        before.latest, after.latest, Estimate(_highest_likely_ratio(estimate))
    )
    bad = find_bad_output(before.latest.answers, after.latest.answers)
    problem = bad or next(iter(slower), None)
    return replace(result, verdict="fail", finding=problem) if problem else result


def is_surely_faster(estimate: Estimate) -> bool:
    """Return whether the gain is beyond what the machine's changes of speed could explain."""
    return estimate.ratio > math.exp(SURE_ERRORS * estimate.error)


def explain_doubt(figures: str) -> Finding:
    message = f"the machine's own speed changed too much to tell ({figures}, as an estimate)"
    return Finding(Reason.INCONCLUSIVE, message, QUIET_HINT)


def grade_speed(throughput_ratio: float, tpot_ratio: float, verify: Verify) -> Grade:
    # Rounded as they are reported, so that a figure shown on a threshold meets it.
    gain, drop = round(throughput_ratio - 1, 4), round(1 - tpot_ratio, 4)
    if gain >= verify.min_throughput_gain and drop >= verify.min_tpot_drop:
        return "pass"
    return "fail" if gain < verify.disable_below else "marginal"


def find_clear_grade(baseline: Rounds, candidate: Rounds, verify: Verify) -> Grade | None:
    """Return the grade at concurrency 1 once more rounds could hardly change it, else None."""
    throughput, tpot = compare_throughput(baseline, candidate), compare_tpot(baseline, candidate)
    if not _is_decided(throughput, tpot, verify, STOP_CONFIDENCE):
        return None
    return grade_speed(throughput.value, tpot.value, verify)


def is_traffic_clear(baseline: Slices, candidate: Slices, verify: Verify) -> bool:
    throughput, speed = compare_requests(baseline, candidate), compare_decoding(baseline, candidate)
    if throughput is None or speed is None:
        return False
    return _is_decided(throughput, replace(speed, value=1 / speed.value), verify, STOP_CONFIDENCE)


def is_load_clear(baseline: Rounds, candidate: Rounds) -> bool:
    """Return whether more waves are needless: a large fall is ruled out, or a fall is sure."""
    ratio = compare_waves(baseline, candidate)
    return (
        ratio.bound(NO_FALL_CONFIDENCE)[0] > 1 - LARGE_FALL
        or ratio.bound(FALL_STOP_CONFIDENCE)[1] < 1
    )


def _is_decided(throughput: Ratio, tpot: Ratio, verify: Verify, confidence: float) -> bool:
    least, most = throughput.bound(confidence)
    best, worst = tpot.bound(confidence)
    return grade_speed(least, worst, verify) == grade_speed(most, best, verify)


def _explain(grade: Grade, figures: str, verify: Verify) -> Finding:
    if grade == "pass":
        return Finding(Reason.PASSED, figures)
    if grade == "fail":
        hint = "Try another method or draft, or set workload.prompts to the device's real prompts."
        return Finding(Reason.NO_GAIN, figures, hint)
    bar = f"A pass needs throughput {verify.min_throughput_gain:+.0%} and TPOT "
    bar += f"{-verify.min_tpot_drop:+.0%}"
    if verify.on_marginal == "keep":
        return Finding(Reason.MARGINAL, figures, f"{bar}.")
    return Finding(Reason.MARGINAL, figures, f'{bar}; verify.on_marginal = "keep" accepts less.')


def _is_in_doubt(estimate: Estimate, grade: Grade, verify: Verify) -> bool:
    if not estimate.is_doubtful:
        return False
    if grade == "pass" or (grade == "marginal" and verify.on_marginal == "keep"):
        return estimate.error > 0 and not is_surely_faster(estimate)
    return _highest_likely_ratio(estimate) >= 1 + verify.needed_gain


def _highest_likely_ratio(estimate: Estimate) -> float:
    hope = estimate.at_best * math.exp(HOPEFUL_ERRORS * estimate.error)
    return min(hope, estimate.ceiling or math.inf)


def _restate(ratio: Ratio, factor: float, estimate: Estimate) -> Ratio:
    """Scale a measured ratio, and add the error of an unsteady machine."""
    if not estimate.error:
        return replace(ratio, value=ratio.value * factor)
    return Ratio(ratio.value * factor, math.hypot(ratio.error, estimate.error))


def _compare_single(
    baseline: Measurement, candidate: Measurement, estimate: Estimate
) -> tuple[Ratio, Ratio]:
    estimator = choose_estimator(baseline, candidate)
    speed, tpot = estimator.throughput(), estimator.tpot()
    machine = speed.value / estimate.ratio
    return _restate(speed, 1 / machine, estimate), _restate(tpot, machine, estimate)


def _compare_loads(
    baseline: Measurement, candidate: Measurement, estimate: Estimate
) -> tuple[_LoadGain, ...]:
    machine = compare_speed(baseline, candidate).value / estimate.ratio
    before = {run.concurrency: run.throughput_tok_s for run in baseline.runs[1:]}
    loads = []
    for run in candidate.runs[1:]:
        if run.concurrency not in before:
            continue
        pair = pair_rounds(baseline, candidate, run.concurrency)
        plain = divide(run.throughput_tok_s, before[run.concurrency])
        waves = compare_waves(*pair) if pair else plain
        ratio = _restate(waves, 1 / machine, estimate)
        at_best = replace(ratio, value=ratio.value * estimate.upside)
        fell, is_sure = (
            each.value < 1 - LEAST_FALL and each.bound(FALL_CONFIDENCE)[1] < 1
            for each in (replace(waves, value=ratio.value), at_best)
        )
        interval = _bound_gain(ratio) if pair else None
        loads.append(_LoadGain(run.concurrency, round(ratio.value - 1, 4), interval, fell, is_sure))
    return tuple(loads)


def _bound_gain(ratio: Ratio, ceiling: float | None = None) -> Interval:
    low, high = ratio.bound(CONFIDENCE)
    return Interval(round(low - 1, 4), round(min(high, ceiling or high) - 1, 4))


def _bound_drop(ratio: Ratio) -> Interval:
    low, high = ratio.bound(CONFIDENCE)
    return Interval(round(1 - high, 4), round(1 - low, 4))


def _describe_alone(candidate: Measurement, figures: str) -> Verification:
    """Return a passing verdict with the figures that need no baseline."""
    counts = candidate.acceptance
    positions = counts.acceptance_per_position if counts else ()
    return Verification(
        "pass",
        Finding(Reason.APPLIED, figures),
        candidate=SideSummary(candidate.runs),
        acceptance=counts,
        acceptance_rate=round(counts.acceptance_rate, 4) if counts else None,
        acceptance_per_position=tuple(round(rate, 4) for rate in positions),
        warnings=candidate.warnings,
        source=candidate.source,
    )


def _tabulate(
    baseline: Measurement, candidate: Measurement, level: int | None, estimate: Estimate
) -> Verification:
    """Return a passing verdict with every figure of the comparison; callers may then fail it."""
    throughput, tpot = _compare_single(baseline, candidate, estimate)
    estimator = choose_estimator(baseline, candidate)
    machine = estimator.throughput().value / estimate.ratio
    loads = _compare_loads(baseline, candidate, estimate)
    load = next((each for each in loads if each.concurrency == level), loads[-1] if loads else None)
    kinds, sooner = estimator.kinds(), estimator.first_token()
    figures = [
        f"throughput {format_change(throughput.value - 1)}",
        f"TPOT {format_change(tpot.value - 1)}",
        *(f"{format_change(e.throughput_gain)} at concurrency {e.concurrency}" for e in loads),
    ]
    if estimator.source == "traffic":
        figures[1] += " on live traffic"
    warnings = {each.reason: each for each in baseline.warnings + candidate.warnings}
    result = replace(
        _describe_alone(candidate, ", ".join(figures)),
        baseline=SideSummary(baseline.runs),
        throughput_gain=round(throughput.value - 1, 4),
        tpot_drop=round(1 - tpot.value, 4),
        load_throughput_gain=load.throughput_gain if load else None,
        warnings=(
            *warnings.values(),
            *_warn_of_machine(estimate, machine),
            *_warn_of_doubt(loads),
            *_warn_of_cache(baseline, candidate),
        ),
        load_throughput_gain_interval=load.interval if load else None,
        gain_per_concurrency={str(each.concurrency): each.throughput_gain for each in loads},
        gain_per_kind={kind: round(each / machine - 1, 4) for kind, each in kinds.items()},
        agreement=measure_agreement(baseline.answers, candidate.answers),
        throughput_gain_ceiling=estimate.ceiling and round(estimate.ceiling - 1, 4),
        machine_change=round(machine - 1, 4) if estimate.error else None,
        source=estimator.source,
        first_token_speedup=max(round(sooner.value / machine, 4), 1e-4) if sooner else 1.0,
        counts=(baseline.counts, candidate.counts),
    )
    if not estimator.is_comparable():
        finding = Finding(Reason.APPLIED, "it serves soundly")
        return replace(result, finding=finding, throughput_gain=None, tpot_drop=None)
    if not estimator.has_intervals:
        return result
    gain, drop = _bound_gain(throughput, estimate.ceiling), _bound_drop(tpot)
    return replace(result, throughput_gain_interval=gain, tpot_drop_interval=drop)


def _warn_of_machine(estimate: Estimate, machine: float) -> tuple[Finding, ...]:
    if not estimate.error:
        return ()
    message = (
        "The machine's own speed changed between the measurements, so the gains are estimates, "
        f"with {format_change(machine - 1)} attributed to the machine."
    )
    return (Finding(Reason.UNSTEADY, message, QUIET_HINT),)


def _warn_of_cache(baseline: Measurement, candidate: Measurement) -> tuple[Finding, ...]:
    if not (baseline.cache_hit and candidate.cache_hit is False):
        return ()
    message = "A repeated prompt was found in the prefix cache before this change, and not after."
    hint = "Clients that repeat a long prompt now wait longer for the first token; check yours."
    return (Finding(Reason.CACHE_HITS_LOST, message, hint),)


def _warn_of_doubt(loads: tuple[_LoadGain, ...]) -> tuple[Finding, ...]:
    return tuple(
        Finding(
            Reason.UNSTEADY,
            f"Throughput at concurrency {load.concurrency} measured "
            f"{format_change(load.throughput_gain)}, but the waves varied too much to tell.",
            "Measure again when the device is otherwise quiet.",
        )
        for load in loads
        if load.throughput_gain < -LARGE_FALL and not load.regressed
    )


def _warn_of_slowdown(
    baseline: Measurement, candidate: Measurement, estimate: Estimate
) -> tuple[Finding, ...]:
    result = _tabulate(baseline, candidate, None, estimate)
    gain, interval = result.throughput_gain or 0.0, result.throughput_gain_interval
    single = _LoadGain(1, gain, interval, interval is None or interval.high < 0)
    falls = [
        f"{-each.throughput_gain:.0%} at concurrency {each.concurrency}"
        for each in (single, *_compare_loads(baseline, candidate, estimate))
        if each.regressed and each.is_sure and each.throughput_gain < -SMALL_FALL
    ]
    if not falls:
        return ()
    message = f"Throughput fell {' and '.join(falls)}."
    return (Finding(Reason.SLOWER, message, "Undo the edit if that is more than you expected."),)
