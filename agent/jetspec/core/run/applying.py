"""Plans for a command that promises no speed: a new share, or speculation turned off.

Such a command is kept if it serves soundly.
"""

from dataclasses import replace

from jetspec.core.ledger.entries import Candidate
from jetspec.core.run.keeping import drop_if_rejected, keep_applied, switch_off
from jetspec.core.run.outcomes import OBSERVING, explain_applied, explain_limit, explain_rejected
from jetspec.core.run.search import mend_start
from jetspec.core.run.situation import Plan, Situation, Trials
from jetspec.core.state.model import Outcome
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning


def plan_applying(situation: Situation) -> Plan:
    """For enabled = false, and for a file that leaves speculation as the unit has it."""
    target = situation.shares.as_unit_has_it
    if situation.config.speculation.enabled is False:
        target, situation = situation.shares.plain, replace(situation, kept=switch_off(situation))
    kept, verdict = situation.kept, situation.evidence.judge_applied(target)
    untouched = not situation.run.restarts and (verdict is None or verdict.recalled)
    if not (untouched and situation.running == target == situation.kept_tuning):
        return _plan_apply(situation, target)
    if not situation.config.asks_for_change:
        return Plan(OBSERVING, kept)
    applied = Finding(Reason.APPLIED, f"vLLM runs as asked: {target.describe()}.")
    return Plan(Outcome(applied, True, kept.proof if kept else None), kept)


def add_share(situation: Situation, plan: Plan, outcome: Outcome) -> Plan:
    """Speculation was refused or rejected, as `outcome` says. The share still applies."""
    kept, shares = situation.kept_tuning, situation.shares
    target = shares.as_unit_has_it if kept.speculative else shares.plain
    verdict = situation.evidence.judge_applied(target)
    applied_now = verdict is not None and not verdict.recalled
    if kept.speculative != target.speculative or (kept == target and not applied_now):
        return plan
    failures = [each.failure for each in plan.verdicts if each.failure]
    if not applied_now and any(f.fitting_share and f.remedy == "lower" for f in failures):
        return plan  # A share no higher than this one did not fit.
    share = _plan_apply(situation, target)
    verdicts = (*plan.verdicts, *share.verdicts)
    if not isinstance(share.step, Outcome):
        return replace(share, verdicts=verdicts)
    failed = share.step.verdict and not share.step.as_asked
    warnings = (share.step.finding,) if failed else ()
    return Plan(replace(outcome, warnings=warnings), share.keep, verdicts)


def _plan_apply(situation: Situation, target: Tuning) -> Plan:
    evidence, running = situation.evidence, situation.running
    verdict, is_kept = evidence.judge_applied(target), target == situation.kept_tuning
    if verdict and verdict.recalled and is_kept:
        verdict = None  # It is on its way already, so an old verdict would save no restart.
    if verdict and not verdict.is_acceptable(evidence.verify):
        again = mend_start(situation, [verdict])
        if again and situation.can_afford([again]):
            return Plan(Trials((again,)), situation.kept, (verdict,))
        situation = replace(situation, kept=drop_if_rejected(situation, verdict))
        return Plan(explain_rejected(verdict, situation.kept_tuning), situation.kept, (verdict,))
    if verdict and not verdict.recalled and (is_kept or target == running):
        return Plan(explain_applied(verdict), keep_applied(situation, verdict), (verdict,))
    candidates = [Candidate(target, "apply")]
    if running and running != target and running.speculative == target.speculative:
        baseline = evidence.find_baseline(target)
        if baseline is None or baseline.run != evidence.run:
            candidates.insert(0, Candidate(running, "baseline"))
    if is_kept or situation.can_afford(candidates):
        return Plan(Trials(tuple(candidates)), situation.kept)
    limit = explain_limit(situation.run, situation.config.service.max_restarts)
    return Plan(Outcome(limit, False), situation.kept)
