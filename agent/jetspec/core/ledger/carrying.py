"""Carrying a proof over to new conditions, from one more measurement of the same command.

A new baseline would cost two restarts. So where none is at hand, the earlier proof stands if the
command's answers are sound and its new measurement agrees with that proof.
"""

from dataclasses import replace

from jetspec.config.model import Verify
from jetspec.core.drafts.options import name_method
from jetspec.core.ledger.conditions import REQUESTS, holds, pick
from jetspec.core.ledger.entries import Entry, Verdict
from jetspec.core.verdict.cost import fit_costs
from jetspec.core.verdict.judge import grade_speed, judge_soundness, judge_upgrade
from jetspec.core.verdict.machine import Side, find_ceiling
from jetspec.core.verdict.measurement import Measurement
from jetspec.core.verdict.result import Verification, format_change
from jetspec.reasons import Finding, Reason


def carry_proof(proof: Verdict, then: Entry, now: Entry, verify: Verify) -> Verification | None:
    """Return the proof as it stands now, or None if only a new baseline can tell."""
    if not (then.measurement and now.measurement) or then.power_mode != now.power_mode:
        return None
    if holds(pick(then.conditions, REQUESTS), now.conditions):
        result = _compare_with_earlier(proof, then.measurement, now.measurement)
    else:
        result = _estimate_from_acceptance(proof, now.measurement)
    if result is None or result.throughput_gain is None:
        return None
    grade = grade_speed(1 + result.throughput_gain, 1 - (result.tpot_drop or 0.0), verify)
    if grade == "fail" or (grade == "marginal" and verify.on_marginal != "keep"):
        return None
    reason = Reason.PASSED if grade == "pass" else Reason.MARGINAL
    return replace(result, verdict=grade, finding=Finding(reason, result.finding.message))


def _compare_with_earlier(
    proof: Verdict, then: Measurement, now: Measurement
) -> Verification | None:
    """On the same requests, the command must be no slower than when it passed."""
    method = name_method(proof.tuning)
    check = judge_upgrade(Side((then,), method), Side((now,), method))
    if check.verdict == "fail" or proof.verification is None:
        return None
    # The earlier gain must still be possible with the tokens that a step yields now.
    as_plain = replace(now, prefill_fraction=proof.prefill_fraction / (1 + proof.gain))
    ceiling = find_ceiling(as_plain, now)
    gain = round(min(proof.gain, ceiling - 1), 4) if ceiling else proof.gain
    message = (
        f"throughput {format_change(gain)} as measured earlier, and it is still sound and no "
        f"slower ({format_change(check.throughput_gain or 0.0)})"
    )
    return replace(
        proof.verification, finding=replace(proof.finding, message=message), throughput_gain=gain
    )


def _estimate_from_acceptance(proof: Verdict, now: Measurement) -> Verification | None:
    """On other requests, the gain follows from their acceptance and a step's measured cost."""
    costs = proof.verification and fit_costs(proof.verification, proof.prefill_fraction)
    alone, served = judge_soundness(None, now), now.acceptance
    if not (costs and served and served.steps) or alone.verdict == "fail":
        return None
    if not costs.covers(served) or costs.may_hide_lost_hits(served):
        return None
    decoding = served.tokens_per_step / costs.find_step_cost(served)
    gain = round(costs.estimate_speedup(served, now.prefill_fraction) - 1, 4)
    message = (
        f"throughput {format_change(gain)} on the new requests, estimated from the "
        f"{served.tokens_per_step:.2f} tokens that a step yields and its cost as "
        "measured earlier"
    )
    finding, drop = replace(proof.finding, message=message), round(1 - 1 / decoding, 4)
    return replace(alone, finding=finding, throughput_gain=gain, tpot_drop=drop)
