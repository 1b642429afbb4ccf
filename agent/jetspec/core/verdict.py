"""From two measurements to a verdict, and whether more measuring could change it."""

from dataclasses import replace
from typing import Literal

from jetspec.core.comparison import (
    Rounds,
    compare_kinds,
    compare_throughput,
    compare_tpot,
    compare_waves,
)
from jetspec.core.desired import Verify
from jetspec.core.measurement import Interval, KindGain, LoadGain, Measurement, Verification
from jetspec.core.reasons import Finding, Reason
from jetspec.core.soundness import find_bad_output, measure_agreement
from jetspec.core.statistics import Ratio

Grade = Literal["pass", "marginal", "fail"]

CONFIDENCE = 0.95
STOP_CONFIDENCE = 0.99
"""Stricter than what is reported, since every round is another chance to stop on a fluke."""

FALL_CONFIDENCE = 0.98
FALL_STOP_CONFIDENCE = 0.995
"""The same for a fall under load, where up to five looks must share 3% of false alarms."""

LEAST_FALL = 0.03
"""A restart alone can move throughput this much, however quiet each side is."""

SMALL_FALL = 0.05
LARGE_FALL = 0.10


def judge_speculation(
    baseline: Measurement, candidate: Measurement, verify: Verify
) -> Verification:
    throughput, tpot = _compare_single(baseline, candidate)
    grade = grade_speed(throughput.value, tpot.value, verify)
    close = not _is_decided(throughput, tpot, verify, CONFIDENCE)
    result = _tabulate(baseline, candidate, verify.load_concurrency)
    result = replace(result, single_stream_passed=grade == "pass")
    if bad := find_bad_output(baseline.answers, candidate.answers):
        return replace(result, verdict="fail", finding=bad)
    figures = result.finding.message
    if grade != "fail" and any(load.regressed for load in result.loads):
        hint = "Speculation costs throughput under load here; a smaller depth or draft may not."
        return replace(
            result, verdict="fail", finding=Finding(Reason.LOAD_REGRESSION, figures, hint)
        )
    if close:
        figures += " (a close call)"
    return replace(result, verdict=grade, close=close, finding=_explain(grade, figures, verify))


def judge_soundness(baseline: Measurement | None, candidate: Measurement) -> Verification:
    """For a change that promises no speed: it stands if it serves soundly."""
    if baseline is None:
        run = candidate.runs[0]
        figures = f"throughput {run.throughput_tok_s:.1f} tok/s, TPOT {run.tpot_ms_p50:.1f} ms"
        result = Verification(
            "pass",
            Finding(Reason.APPLIED, figures),
            candidate=candidate.runs,
            acceptance=candidate.acceptance,
            warnings=candidate.warnings,
        )
    else:
        result = _tabulate(baseline, candidate, None)
        result = replace(result, warnings=result.warnings + _warn_of_slowdown(result))
    bad = find_bad_output(baseline.answers if baseline else (), candidate.answers)
    return replace(result, verdict="fail", finding=bad) if bad else result


def grade_speed(throughput_ratio: float, tpot_ratio: float, verify: Verify) -> Grade:
    # Rounded as they are reported, so that a figure shown on a threshold meets it.
    gain, drop = round(throughput_ratio - 1, 4), round(1 - tpot_ratio, 4)
    if gain >= verify.min_throughput_gain and drop >= verify.min_tpot_drop:
        return "pass"
    return "fail" if gain < verify.disable_below else "marginal"


def find_clear_grade(baseline: Rounds, candidate: Rounds, verify: Verify) -> Grade | None:
    """The grade at concurrency 1, once more rounds could hardly change it."""
    throughput, tpot = compare_throughput(baseline, candidate), compare_tpot(baseline, candidate)
    if not _is_decided(throughput, tpot, verify, STOP_CONFIDENCE):
        return None
    return grade_speed(throughput.value, tpot.value, verify)


def is_load_clear(baseline: Rounds, candidate: Rounds) -> bool:
    """No number of waves proves that nothing changed, so it is enough that little did."""
    ratio = compare_waves(baseline, candidate)
    return ratio.value > 1 - SMALL_FALL or ratio.bound(FALL_STOP_CONFIDENCE)[1] < 1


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


def _pair(
    baseline: Measurement, candidate: Measurement, level: int
) -> tuple[Rounds, Rounds] | None:
    before, after = baseline.get_rounds(level), candidate.get_rounds(level)
    return (before, after) if before and after and baseline.prompts == candidate.prompts else None


def _divide(after: float, before: float) -> Ratio:
    return Ratio(after / before if before > 0 else 1.0)


def _compare_single(baseline: Measurement, candidate: Measurement) -> tuple[Ratio, Ratio]:
    if pair := _pair(baseline, candidate, 1):
        return compare_throughput(*pair), compare_tpot(*pair)
    before, after = baseline.runs[0], candidate.runs[0]
    return (
        _divide(after.throughput_tok_s, before.throughput_tok_s),
        _divide(after.tpot_ms_p50, before.tpot_ms_p50),
    )


def _compare_loads(baseline: Measurement, candidate: Measurement) -> tuple[LoadGain, ...]:
    before = {run.concurrency: run.throughput_tok_s for run in baseline.runs[1:]}
    loads = []
    for run in candidate.runs[1:]:
        if run.concurrency not in before:
            continue
        pair = _pair(baseline, candidate, run.concurrency)
        plain = _divide(run.throughput_tok_s, before[run.concurrency])
        ratio = compare_waves(*pair) if pair else plain
        fell = ratio.value < 1 - LEAST_FALL and ratio.bound(FALL_CONFIDENCE)[1] < 1
        interval = _bound_gain(ratio) if pair else None
        loads.append(LoadGain(run.concurrency, round(ratio.value - 1, 4), interval, fell))
    return tuple(loads)


def _bound_gain(ratio: Ratio) -> Interval:
    low, high = ratio.bound(CONFIDENCE)
    return Interval(round(low - 1, 4), round(high - 1, 4))


def _bound_drop(ratio: Ratio) -> Interval:
    low, high = ratio.bound(CONFIDENCE)
    return Interval(round(1 - high, 4), round(1 - low, 4))


def _tabulate(baseline: Measurement, candidate: Measurement, level: int | None) -> Verification:
    """Every figure of the comparison, as yet with nothing against it."""
    throughput, tpot = _compare_single(baseline, candidate)
    loads = _compare_loads(baseline, candidate)
    load = next((each for each in loads if each.concurrency == level), loads[-1] if loads else None)
    pair = _pair(baseline, candidate, 1)
    kinds = compare_kinds(*pair, baseline.kinds) if pair and baseline.kinds else {}
    figures = [
        f"throughput {format_change(throughput.value - 1)}",
        f"TPOT {format_change(tpot.value - 1)}",
        *(f"{format_change(e.throughput_gain)} at concurrency {e.concurrency}" for e in loads),
    ]
    warnings = {each.reason: each for each in baseline.warnings + candidate.warnings}
    return Verification(
        "pass",
        Finding(Reason.APPLIED, ", ".join(figures)),
        baseline=baseline.runs,
        candidate=candidate.runs,
        throughput_gain=round(throughput.value - 1, 4),
        tpot_drop=round(1 - tpot.value, 4),
        load_throughput_gain=load.throughput_gain if load else None,
        acceptance=candidate.acceptance,
        warnings=(*warnings.values(), *_warn_of_doubt(loads)),
        throughput_gain_interval=_bound_gain(throughput) if pair else None,
        tpot_drop_interval=_bound_drop(tpot) if pair else None,
        load_throughput_gain_interval=load.interval if load else None,
        loads=loads,
        gain_per_kind=tuple(KindGain(kind, round(ratio - 1, 4)) for kind, ratio in kinds.items()),
        agreement=measure_agreement(baseline.answers, candidate.answers),
    )


def format_change(change: float) -> str:
    return f"{round(change * 100):+d}%"


def _warn_of_doubt(loads: tuple[LoadGain, ...]) -> tuple[Finding, ...]:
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


def _warn_of_slowdown(result: Verification) -> tuple[Finding, ...]:
    gain, interval = result.throughput_gain or 0.0, result.throughput_gain_interval
    single = LoadGain(1, gain, interval, interval is None or interval.high < 0)
    falls = [
        f"{-each.throughput_gain:.0%} at concurrency {each.concurrency}"
        for each in (single, *result.loads)
        if each.regressed and each.throughput_gain < -SMALL_FALL
    ]
    if not falls:
        return ()
    message = f"Throughput fell {' and '.join(falls)}."
    return (Finding(Reason.SLOWER, message, "Undo the edit if that is more than you expected."),)
