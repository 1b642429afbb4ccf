"""The planner: from the evidence to the command to keep, and the next step or the end of the run.

It keeps no place of its own. Each call reads the ledger again, so a retry, a resumed agent and a
search are all the same thing to it. And each call names the command to keep, so a run can be cut
short at any point, and a command whose verdict no longer holds is kept no longer.
"""

from dataclasses import replace

from jetspec.core.ledger.entries import Candidate, Verdict
from jetspec.core.run.applying import add_share, plan_applying
from jetspec.core.run.checks import check_service, find_options, find_refusal
from jetspec.core.run.keeping import confirm_kept, drop_if_rejected, keep_winner, mark_chosen
from jetspec.core.run.outcomes import OBSERVING, end_early, explain_kept, explain_rejected
from jetspec.core.run.race import ENDS_THE_RUN, Race, prepare_trials, run_race
from jetspec.core.run.search import find_winner
from jetspec.core.run.situation import Plan, Situation, Trials
from jetspec.core.state.effects import CheckModels
from jetspec.core.state.model import Outcome
from jetspec.reasons import Finding, Reason

_BLOCKING = (Reason.RESTART_LIMIT, Reason.PREFILL_BOUND, Reason.LOW_MEMORY)
"""Refusals that say more than a verdict from an earlier run, or on the incumbent, would."""


def plan_run(situation: Situation) -> Plan:
    if interruption := find_interruption(situation):
        return _end_early(situation, interruption)
    if situation.unmanageable:
        refusal = Outcome(situation.unmanageable, False)
        return Plan(refusal if situation.config.asks_for_change else OBSERVING, situation.kept)
    if not situation.config.speculation.enabled:
        return plan_applying(situation)
    plan = confirm_kept(situation) or _plan_speculation(situation)
    if isinstance(plan.step, Outcome) and not plan.step.as_asked:
        return add_share(replace(situation, kept=plan.keep), plan, plan.step)
    return plan


def find_interruption(situation: Situation) -> Verdict | None:
    """What ended this run's latest trial, if it ends the run too."""
    entries = situation.evidence.list_this_run()
    last = entries[-1] if entries else None
    if last is None or last.problem is None:
        return None
    ends = last.problem.reason in ENDS_THE_RUN or last.candidate.purpose == "baseline"
    return situation.evidence.restate(last) if ends else None


def _end_early(situation: Situation, cause: Verdict) -> Plan:
    rejected = explain_rejected(cause, situation.kept_tuning)
    return Plan(end_early(situation.run, situation.kept, rejected), situation.kept, (cause,))


def _plan_speculation(situation: Situation) -> Plan:
    on_kept = situation.evidence.judge(situation.kept_tuning) if situation.kept else None
    # A doubt about the kept command may yet be settled by a repeat.
    if on_kept and on_kept.finding.reason is not Reason.INCONCLUSIVE:
        situation = replace(situation, kept=drop_if_rejected(situation, on_kept))
    if refusal := find_refusal(check_service(situation)):
        return Plan(Outcome(refusal, False, provisional=True), situation.kept)
    options = find_options(situation)
    if isinstance(options, CheckModels):
        return Plan(options, situation.kept)

    race = run_race(situation, options)
    if best := _find_best_in_force(situation, race):
        situation = replace(situation, kept=keep_winner(situation, best))
        race = run_race(situation, options)  # What is affordable depends on what is kept.
    race = race if race.trials else _try_winner_again(situation, race, best)
    verdicts = (*_judge_incumbent(situation), *race.verdicts)
    if race.trials:
        failed = _find_failed_baseline(situation, race.trials)
        return (
            _end_early(situation, failed) if failed else Plan(race.trials, situation.kept, verdicts)
        )
    if best and situation.kept:
        kept = mark_chosen(situation, situation.kept)
        return Plan(explain_kept(kept, _list_blocking(race)[:1]), kept, verdicts)
    if on_kept:
        situation = replace(situation, kept=drop_if_rejected(situation, on_kept))
    return Plan(_explain_defeat(situation, race), situation.kept, verdicts)


def _find_best_in_force(situation: Situation, race: Race) -> Verdict | None:
    """The best so far is kept at once, of the commands that need no restart to prove them.

    Those are the kept one, and of the ones measured in this run, what runs and what ran before.
    """
    measured = [entry.tuning for entry in situation.evidence.list_this_run() if entry.measurement]
    at_hand = [tuning for tuning in (situation.running, situation.incumbent) if tuning in measured]
    in_force = [each for each in race.verdicts if each.tuning in (situation.kept_tuning, *at_hand)]
    return find_winner(in_force, situation.config.verify)


def _try_winner_again(situation: Situation, race: Race, best: Verdict | None) -> Race:
    """A winner that is not in force, such as one from an earlier run, needs a trial of its own."""
    winner = find_winner(race.verdicts, situation.config.verify)
    if winner is None or (best and (winner.tuning == best.tuning or race.was_interrupted)):
        return race
    trials = prepare_trials(situation, Candidate(winner.tuning, "speculate"))
    if isinstance(trials, Finding):
        return replace(race, refusals=[*race.refusals, trials])
    return replace(race, trials=trials)


def _judge_incumbent(situation: Situation) -> list[Verdict]:
    """For the run's record, since the race leaves out an incumbent that the file rules out."""
    incumbent = situation.incumbent
    verdict = situation.evidence.judge(incumbent) if incumbent.speculative else None
    return [verdict] if verdict and not verdict.recalled else []


def _find_failed_baseline(situation: Situation, trials: Trials) -> Verdict | None:
    """A restart for a baseline that has failed before would only fail again."""
    for candidate in trials.candidates:
        is_free = candidate.tuning in (situation.running, situation.kept_tuning)
        entries = situation.evidence.list_entries(candidate.tuning)
        if candidate.purpose == "baseline" and not is_free and entries and entries[-1].problem:
            return situation.evidence.restate(entries[-1])
    return None


def _list_blocking(race: Race) -> tuple[Finding, ...]:
    """The refusals that kept this run from trying anything."""
    tried = any(not v.recalled and v.candidate.purpose == "speculate" for v in race.verdicts)
    return () if tried else tuple(each for each in race.refusals if each.reason in _BLOCKING)


def _explain_defeat(situation: Situation, race: Race) -> Outcome:
    rejected = [each for each in race.verdicts if not each.is_acceptable(situation.config.verify)]
    if blocking := _list_blocking(race):
        return Outcome(blocking[0], False, provisional=True)
    if not rejected:
        # With every method to choose from, the last one's refusal says why none is left.
        last = situation.config.speculation.is_open or bool(race.verdicts)
        return Outcome(race.refusals[-1 if last else 0], False, provisional=True)
    measured = [each for each in rejected if each.verification]
    best = max(measured, key=lambda verdict: verdict.gain) if measured else rejected[-1]
    # The unit's own speculation runs on, and gets the share that is asked for in any case.
    own = situation.shares.as_unit_has_it
    stays = own if own.speculative == situation.kept_tuning.speculative else situation.kept_tuning
    return explain_rejected(best, stays if best.tuning == stays else situation.kept_tuning)
