"""Which command a plan keeps, and what that falls back to."""

from dataclasses import replace

from jetspec.core.ledger.conditions import CHOICE, JUDGING, VERSION, holds, pick
from jetspec.core.ledger.entries import Candidate, Verdict
from jetspec.core.run.outcomes import explain_kept
from jetspec.core.run.situation import Plan, Situation, Trials
from jetspec.core.state.model import Kept
from jetspec.core.unit.kept import build_kept
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning


def confirm_kept(situation: Situation) -> Plan | None:
    """A command that was chosen under these conditions stays, with no new search.

    New thresholds need only a new verdict, and a new vLLM a measurement in place.
    """
    kept, evidence = situation.kept, situation.evidence
    if kept is None or not kept.conditions or kept.tuning.speculative is None:
        return None
    if not holds(kept.conditions, evidence.present, ignoring=(*JUDGING, VERSION)):
        return None
    in_place = Candidate(kept.tuning, "baseline")
    if any(entry.candidate != in_place for entry in evidence.list_this_run()):
        return None  # This run's own search chose it, and may not be over.
    verdict = evidence.judge(kept.tuning) or _trust_without_entries(situation, kept)
    if verdict is None:
        upgraded = evidence.judge_on_earlier_vllm(kept.tuning) is not None
        # If it seems slower, a second measurement in place is far cheaper than two restarts.
        may_measure = upgraded and len(evidence.list_measured(kept.tuning)) < 2
        return Plan(Trials((in_place,)), kept) if may_measure else None
    if not verdict.is_acceptable(evidence.verify):
        return None
    proof = kept.proof
    if proof and (proof.entries, proof.finding.reason) == (verdict.entries, verdict.finding.reason):
        verdict = replace(proof, recalled=verdict.recalled)  # It has the incumbent's figures too.
    kept = mark_chosen(situation, replace(kept, proof=verdict))
    return Plan(explain_kept(kept), kept, (verdict,) if verdict.entries else ())


def mark_chosen(situation: Situation, kept: Kept) -> Kept:
    return replace(kept, conditions=pick(situation.evidence.present, CHOICE))


def keep_winner(situation: Situation, winner: Verdict) -> Kept:
    """A command that ran before is marked as chosen only when the search from it has ended."""
    own, kept, shares = situation.own, situation.kept, situation.shares
    if kept and kept.tuning == winner.tuning:
        return replace(kept, proof=winner)
    if winner.tuning == own:
        return Kept(own, proof=winner, is_own=True)
    last_resort = [shares.plain] if own.speculative else []
    chosen = build_kept([winner.tuning, shares.as_unit_has_it, own, *last_resort], own)
    assert chosen is not None
    return mark_chosen(situation, replace(chosen, proof=winner))


def keep_applied(situation: Situation, verdict: Verdict) -> Kept | None:
    """It falls back only to the unit's own share, so speculation that is off stays off."""
    own, tuning = situation.own, verdict.tuning
    kept = build_kept([tuning, Tuning(tuning.speculative, own.share)], own)
    return replace(kept, proof=verdict) if kept else None


def switch_off(situation: Situation) -> Kept | None:
    """The off switch is durable at once and needs no proof: it is how one gets out of trouble."""
    served, own, evidence = situation.kept_tuning, situation.own, situation.evidence
    plain = [
        tuning
        for tuning in (situation.shares.plain, Tuning(None, own.share))
        if not ((verdict := evidence.judge_applied(tuning)) and verdict.rejects(evidence.verify))
    ]
    if served.speculative is None or not plain:
        return situation.kept
    # Some of vLLM's flags need speculation, and then only a command that has it will start.
    return build_kept([*plain, served, *([own] if own.speculative else [])], own)


def drop_if_rejected(situation: Situation, verdict: Verdict) -> Kept | None:
    """What is kept, given this verdict."""
    kept, own = situation.kept, situation.own
    if not (kept and kept.tuning == verdict.tuning and verdict.rejects(situation.config.verify)):
        return kept
    if verdict.candidate.purpose != "apply" and kept.tuning.speculative == own.speculative:
        # The unit's own speculation is not jetspec's to remove, though it has no proof now.
        return build_kept([kept.tuning, own], own)
    # The last resort, after the unit's own command, is only for a failure to serve.
    count = kept.fallbacks.index(own) + 1 if own in kept.fallbacks else len(kept.fallbacks)
    return build_kept(kept.fallbacks[:count], own) if count else kept


def _trust_without_entries(situation: Situation, kept: Kept) -> Verdict | None:
    """The state was lost, and the drop-in says that it was chosen under these very conditions."""
    if not holds(kept.conditions, situation.evidence.present):
        return None
    earlier = Finding(Reason.PASSED, "it was proven earlier")
    return kept.proof or Verdict(Candidate(kept.tuning, "speculate"), earlier)
