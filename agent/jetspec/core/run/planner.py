"""The planner: from the evidence to the command to keep, and the next step or the end of the run.

It keeps no place of its own. Each call reads the ledger again, so a retry, a resumed agent and a
search are all the same thing to it. And each call names the command to keep, so a run can be cut
short at any point, and a command whose verdict no longer holds is kept no longer.
"""

from dataclasses import replace

from jetspec.config.model import Config
from jetspec.core.ledger.conditions import CHOICE, JUDGING, VERSION, holds, pick
from jetspec.core.ledger.entries import INTERRUPTIONS, Candidate, Verdict
from jetspec.core.run.checks import check_service, find_options, find_refusal
from jetspec.core.run.outcomes import (
    end_early,
    explain_applied,
    explain_kept,
    explain_limit,
    explain_rejected,
)
from jetspec.core.run.race import ENDS_THE_RUN, Race, prepare_trials, run_race
from jetspec.core.run.search import find_winner, mend_start
from jetspec.core.run.situation import Plan, Situation, Step, Trials
from jetspec.core.state.effects import CheckModels
from jetspec.core.state.model import Kept, Outcome
from jetspec.core.unit.kept import build_kept
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning

_OBSERVING = Finding(Reason.OBSERVING, "No change is asked for; vLLM runs as its unit has it.")
_BLOCKING = (Reason.RESTART_LIMIT, Reason.PREFILL_BOUND, Reason.LOW_MEMORY)
"""Refusals that say more than a verdict from an earlier run, or on the incumbent, would."""


def plan_run(situation: Situation) -> Plan:
    config = situation.config
    if cut := find_interruption(situation):
        outcome = end_early(situation.run, situation.kept, _reject(situation, cut))
        return Plan(outcome, situation.kept, (cut,))
    if situation.unmanageable:
        asked = is_change_asked(config)
        return Plan(
            Outcome(situation.unmanageable if asked else _OBSERVING, not asked), situation.kept
        )
    if not config.speculation.enabled:
        return _plan_no_speculation(situation)
    plan = _confirm_kept(situation) or _plan_speculation(situation)
    if isinstance(plan.step, Outcome) and not plan.step.as_asked:
        return _add_share(replace(situation, kept=plan.keep), plan)
    return plan


def is_change_asked(config: Config) -> bool:
    return config.speculation.enabled is not None or bool(config.memory.gpu_memory_utilization)


def find_interruption(situation: Situation) -> Verdict | None:
    """What ended this run's latest trial, if it ends the run too."""
    entries = situation.evidence.list_this_run()
    last = entries[-1] if entries else None
    if last is None or last.problem is None:
        return None
    ends = last.problem.reason in ENDS_THE_RUN or last.candidate.purpose == "baseline"
    return situation.evidence.restate(last) if ends else None


def _plan_no_speculation(situation: Situation) -> Plan:
    """For enabled = false, and for a file that leaves speculation as the unit has it."""
    shares, kept = situation.shares, situation.kept
    if situation.config.speculation.enabled is None:
        target = shares.as_unit_has_it
    else:
        target, kept = shares.plain, _switch_off(situation)
        situation = replace(situation, kept=kept)
    verdict = situation.evidence.judge_applied(target)
    unchanged = situation.running == target == situation.kept_tuning and not situation.run.restarts
    if unchanged and (verdict is None or verdict.recalled):
        if not is_change_asked(situation.config):
            return Plan(Outcome(_OBSERVING, True), kept)
        applied = Finding(Reason.APPLIED, f"vLLM runs as asked: {target.describe()}.")
        return Plan(Outcome(applied, True, kept.proof if kept else None), kept)
    return _plan_apply(situation, target)


def _switch_off(situation: Situation) -> Kept | None:
    """The off switch is durable at once and needs no proof: it is how one gets out of trouble."""
    served, own = situation.kept_tuning, situation.own
    plain = [situation.shares.plain, Tuning(None, own.share)]
    plain = [tuning for tuning in plain if not situation.evidence.has_failed(tuning)]
    if served.speculative is None or not plain:
        return situation.kept
    # Some of vLLM's flags need speculation, and then only a command that has it will start.
    return build_kept([*plain, served, *([own] if own.speculative else [])], own)


def _plan_apply(situation: Situation, target: Tuning) -> Plan:
    """For a command that promises no speed, and is kept if it serves soundly."""
    evidence, own, kept = situation.evidence, situation.own, situation.kept
    verdict, candidate = evidence.judge_applied(target), Candidate(target, "apply")
    if verdict and not verdict.is_acceptable(evidence.verify):
        again = mend_start(situation, [verdict])
        if again and situation.can_afford([again]):
            return Plan(Trials((again,)), kept, (verdict,))
        situation = _drop_rejected(situation, verdict)
        return Plan(_reject(situation, verdict), situation.kept, (verdict,))
    if verdict and not verdict.recalled and target in (situation.running, situation.kept_tuning):
        before = Tuning(target.speculative, own.share)
        kept = build_kept([target, before], own) if target != own else None
        return Plan(explain_applied(verdict), kept and replace(kept, proof=verdict), (verdict,))
    running, candidates = situation.running, [candidate]
    if running and running != target and running.speculative == target.speculative:
        baseline = evidence.find_baseline(target)
        if baseline is None or baseline.run != evidence.run:
            candidates.insert(0, Candidate(running, "baseline"))
    if target != situation.kept_tuning and not situation.can_afford(candidates):
        limit = explain_limit(situation.run, situation.config.service.max_restarts)
        return Plan(Outcome(limit, False), kept)
    return Plan(Trials(tuple(candidates)), kept)


def _add_share(situation: Situation, plan: Plan) -> Plan:
    """Speculation was refused or rejected. The share that the file asks for still applies."""
    assert isinstance(plan.step, Outcome)
    kept, shares = situation.kept_tuning, situation.shares
    target = shares.as_unit_has_it if kept.speculative else shares.plain
    applied = situation.evidence.judge_applied(target)
    if kept.speculative != target.speculative or (kept == target and not applied):
        return plan
    failures = [each.failure for each in plan.verdicts if each.failure]
    too_high = any(each.fitting_share and each.remedy == "lower" for each in failures)
    if (too_high and not applied) or (kept == target and applied and applied.recalled):
        return plan  # Either a share no higher than this one did not fit, or it is in force.
    share = _plan_apply(situation, target)
    verdicts = (*plan.verdicts, *share.verdicts)
    if not isinstance(share.step, Outcome):
        return replace(share, verdicts=verdicts)
    warnings = () if share.step.as_asked or share.step.verdict is None else (share.step.finding,)
    return Plan(replace(plan.step, warnings=warnings), share.keep, verdicts)


def _confirm_kept(situation: Situation) -> Plan | None:
    """A command that was chosen under these conditions stays, with no new search.

    New thresholds need only a new verdict, and a new vLLM one measurement in place.
    """
    kept, evidence = situation.kept, situation.evidence
    if kept is None or not kept.conditions or kept.tuning.speculative is None:
        return None
    if not holds(kept.conditions, evidence.present, ignoring=(*JUDGING, VERSION)):
        return None
    if any(entry.tuning != kept.tuning for entry in evidence.list_this_run()):
        return None
    if any(entry.candidate.purpose == "speculate" for entry in evidence.list_this_run()):
        return None
    verdict = evidence.judge(kept.tuning)
    if verdict is None and holds(kept.conditions, evidence.present):
        lost = Finding(Reason.PASSED, "it was proven earlier")
        verdict = kept.proof or Verdict(Candidate(kept.tuning, "speculate"), lost)
    if verdict is None:
        earlier = evidence.judge_on_earlier_vllm(kept.tuning)
        if earlier is None or evidence.list_measured(kept.tuning):
            return None
        return Plan(Trials((Candidate(kept.tuning, "baseline"),)), kept)
    if not verdict.is_acceptable(evidence.verify):
        return None
    proof = kept.proof
    if proof and (proof.entries, proof.finding.reason) == (verdict.entries, verdict.finding.reason):
        verdict = replace(proof, recalled=verdict.recalled)  # It has the incumbent's figures too.
    kept = replace(kept, proof=verdict, conditions=pick(evidence.present, CHOICE))
    return Plan(explain_kept(kept), kept, (verdict,) if verdict.entries else ())


def _plan_speculation(situation: Situation) -> Plan:
    kept_verdict = situation.evidence.judge(situation.kept_tuning) if situation.kept else None
    if kept_verdict and kept_verdict.finding.reason is not Reason.INCONCLUSIVE:
        situation = _drop_rejected(situation, kept_verdict)
    if refusal := find_refusal(check_service(situation)):
        return Plan(Outcome(refusal, False, provisional=True), situation.kept)
    options = find_options(situation)
    if isinstance(options, CheckModels):
        return Plan(options, situation.kept)
    race = run_race(situation, options)
    # The best so far is kept at once. But only a verdict from this run puts a command in force.
    in_force = [
        verdict
        for verdict in race.verdicts
        if verdict.tuning == situation.kept_tuning
        or (verdict.tuning == situation.running and not verdict.recalled)
    ]
    best = find_winner(in_force, situation.config.verify)
    if best:
        situation = replace(situation, kept=_keep_winner(situation, best))
        race = run_race(situation, options)  # What is affordable depends on what is kept.
    step: Step | None = race.trials or _try_winner_again(situation, race, best)
    if step is None:
        situation = (
            _drop_rejected(situation, kept_verdict) if kept_verdict and not best else situation
        )
        if best and situation.kept:
            conditions = pick(situation.evidence.present, CHOICE)
            situation = replace(situation, kept=replace(situation.kept, conditions=conditions))
        step = _conclude(situation, race, best)
    incumbent = situation.evidence.judge(situation.incumbent)
    judged_now = (
        [incumbent] if incumbent and incumbent.tuning.speculative and not incumbent.recalled else []
    )
    return Plan(
        _check_baseline_starts(situation, step), situation.kept, (*judged_now, *race.verdicts)
    )


def _keep_winner(situation: Situation, winner: Verdict) -> Kept:
    own, kept, shares = situation.own, situation.kept, situation.shares
    if kept and kept.tuning == winner.tuning:
        return replace(kept, proof=winner)
    conditions = pick(situation.evidence.present, CHOICE)
    if winner.tuning == own:
        # Until the run's end names its conditions, so that the search goes on from it.
        return Kept(own, (), {}, winner, is_own=True)
    fallbacks = [shares.as_unit_has_it, own, *([shares.plain] if own.speculative else [])]
    chosen = build_kept([winner.tuning, *fallbacks], own)
    assert chosen is not None
    return replace(chosen, conditions=conditions, proof=winner)


def _drop_rejected(situation: Situation, verdict: Verdict) -> Situation:
    """The situation once the kept command has given way, if this verdict rejects it."""
    kept, own = situation.kept, situation.own
    if kept is None or kept.tuning != verdict.tuning:
        return situation
    if verdict.is_acceptable(situation.config.verify) or verdict.finding.reason in INTERRUPTIONS:
        return situation
    if verdict.candidate.purpose != "apply" and kept.tuning.speculative == own.speculative:
        # The unit's own speculation is not jetspec's to remove, though it has no proof now.
        return replace(situation, kept=build_kept([kept.tuning, own], own))
    # Fallbacks after the unit's own command are for a failure to serve, not for a verdict.
    commands = (
        [*kept.fallbacks[: kept.fallbacks.index(own) + 1]]
        if own in kept.fallbacks
        else kept.fallbacks
    )
    return replace(situation, kept=build_kept(commands, own)) if commands else situation


def _try_winner_again(situation: Situation, race: Race, best: Verdict | None) -> Trials | None:
    """A winner that does not run, such as one from an earlier run, needs a trial of its own."""
    winner = find_winner(race.verdicts, situation.config.verify)
    if winner is None or (best and winner.tuning == best.tuning):
        return None
    if any(each.finding.reason in ENDS_THE_RUN for each in race.verdicts) and best:
        return None
    trials = prepare_trials(situation, Candidate(winner.tuning, "speculate"))
    if isinstance(trials, Finding):
        race.refusals.append(trials)
        return None
    return trials


def _check_baseline_starts(situation: Situation, step: Step) -> Step:
    """A restart for a baseline that has failed before would only fail again."""
    for candidate in step.candidates if isinstance(step, Trials) else ():
        if candidate.purpose != "baseline" or candidate.tuning == situation.running:
            continue
        entries = situation.evidence.list_entries(candidate.tuning)
        if entries and entries[-1].problem and candidate.tuning != situation.kept_tuning:
            rejected = _reject(situation, situation.evidence.restate(entries[-1]))
            return end_early(situation.run, situation.kept, rejected)
    return step


def _conclude(situation: Situation, race: Race, best: Verdict | None) -> Outcome:
    tried_now = any(not v.recalled and v.candidate.purpose == "speculate" for v in race.verdicts)
    blocking = [each for each in race.refusals if each.reason in _BLOCKING]
    if best and situation.kept:
        return explain_kept(situation.kept, () if tried_now else tuple(blocking[:1]))
    rejected = [v for v in race.verdicts if not v.is_acceptable(situation.config.verify)]
    if blocking and not (tried_now and rejected):
        return Outcome(blocking[0], False, provisional=True)
    if not rejected:
        speculation = situation.config.speculation
        is_open = speculation.method == "auto" and not speculation.model
        # With every method to choose from, the last one's refusal says why none is left.
        return Outcome(race.refusals[-1 if is_open else 0], False, provisional=True)
    measured = [each for each in rejected if each.verification]
    return _reject(situation, max(measured, key=lambda v: v.gain) if measured else rejected[-1])


def _reject(situation: Situation, verdict: Verdict) -> Outcome:
    kept = situation.kept_tuning
    stays = verdict.tuning == kept or (
        verdict.candidate.purpose != "apply"
        and verdict.tuning == situation.shares.as_unit_has_it
        and kept.speculative == verdict.tuning.speculative
    )
    return explain_rejected(verdict, stays)
