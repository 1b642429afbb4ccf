"""Setting a candidate that has passed beside the incumbent: what ran when the run began."""

from dataclasses import replace

from jetspec.core.ledger.entries import Entry, Verdict
from jetspec.core.ledger.evidence import Evidence, make_side
from jetspec.core.run.depth import MIN_IMPROVEMENT
from jetspec.core.verdict.comparison import compare_speed, is_comparable
from jetspec.core.verdict.judge import CONFIDENCE, UNLIKE_TRAFFIC, explain_doubt, is_surely_faster
from jetspec.core.verdict.machine import estimate_ratio
from jetspec.core.verdict.result import IncumbentGain, format_change
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning

WORTH_A_REPEAT = 1.10


def weigh_against(
    incumbent: list[Entry], verdict: Verdict, evidence: Evidence, must_beat: bool
) -> Verdict:
    """`must_beat`: the choice is jetspec's. Otherwise being slower is only a warning."""
    assert verdict.verification is not None
    before, after = make_side(incumbent), make_side(evidence.get_entries(verdict.entries))
    plain = [e for e in evidence.get_entries(verdict.compared_with) if e.tuning.speculative is None]
    # Two commands that both delay a first token show less of the machine than the plain one does.
    unsteady = verdict.verification.machine_change is not None or (
        bool(plain)
        and any(estimate_ratio(make_side(plain), side).is_doubtful for side in (before, after))
    )
    estimate = estimate_ratio(before, after, unsteady)
    measured = compare_speed(before.latest, after.latest)
    low, high = replace(measured, value=estimate.ratio).bound(CONFIDENCE)
    gain = IncumbentGain(
        incumbent[-1].tuning.speculative,
        before.latest.runs[0].throughput_tok_s,
        round(estimate.ratio - 1, 4),
    )
    verification = replace(verdict.verification, incumbent=gain)
    figures = _describe(gain, after.latest.runs[0].throughput_tok_s, estimate.error > 0)
    if not must_beat:
        if high < 1 and estimate.ratio < 1 - MIN_IMPROVEMENT:
            hint = "Remove method, model and num_speculative_tokens to have the faster one kept."
            slower = Finding(Reason.SLOWER, f"{verdict.tuning.describe()} gave {figures}.", hint)
            verification = replace(verification, warnings=(*verification.warnings, slower))
        return replace(verdict, verification=verification)
    if low > 1 and estimate.ratio >= 1 + MIN_IMPROVEMENT and is_surely_faster(estimate):
        return replace(verdict, verification=verification)
    if not is_comparable(before.latest, after.latest):
        finding = UNLIKE_TRAFFIC
    elif estimate.is_doubtful and estimate.at_best >= WORTH_A_REPEAT:
        finding = explain_doubt(figures)
    else:
        hint = "To use it anyway, name its method and num_speculative_tokens."
        finding = Finding(Reason.NO_GAIN, f"it gave {figures}", hint)
    return replace(
        verdict,
        finding=finding,
        verification=replace(verification, verdict="fail", finding=finding),
        compared_with=tuple(entry.number for entry in incumbent),
    )


def _describe(gain: IncumbentGain, throughput: float, estimated: bool) -> str:
    name = Tuning(gain.speculative_config).describe()
    net = " net of the machine's own change" if estimated else ""
    return (
        f"{throughput:.1f} tok/s against {gain.throughput_tok_s:.1f} for {name}, "
        f"which ran before: {format_change(gain.throughput_gain)}{net}"
    )
