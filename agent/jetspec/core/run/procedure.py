"""The procedure of a run: what is tried, and in what order.

It keeps no place of its own. Each turn replays it against the ledger: a step that the ledger
answers is skipped, and the first of the rest that the budget allows is the next trial. So a retry,
a resumed agent and a search are all the same to it, and `jetspec plan` prints the same steps.
"""

from collections.abc import Generator, Iterator
from dataclasses import replace

from jetspec.core.drafts.options import Option, is_option
from jetspec.core.ledger.conditions import PROMPTS, holds, pick
from jetspec.core.ledger.entries import Candidate, Verdict
from jetspec.core.run import outcomes, race
from jetspec.core.run.kept import (
    choose_kept,
    confirm_choice,
    find_carried,
    has_asked_share,
    is_in_force,
)
from jetspec.core.run.ladder import repeat_once
from jetspec.core.run.prospects import Entrant
from jetspec.core.run.search import find_winner
from jetspec.core.run.situation import (
    Plan,
    Situation,
    Step,
    check_service,
    find_options,
    find_refusal,
)
from jetspec.core.state.effects import CheckModels
from jetspec.core.state.model import Outcome
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning


def plan_run(situation: Situation) -> Plan:
    """Return the plan for the first step that the budget allows, or else for the run's end."""
    return next(list_plans(situation))


def list_plans(situation: Situation) -> Iterator[Plan]:
    """Yield a plan for each step that is left, as if those before it came to nothing."""
    # An aborted trial, or a baseline that could not be measured, ends the run.
    if cause := find_interruption(situation):
        yield _end_early(situation, cause)
    elif situation.unmanageable:
        refusal = Outcome(situation.unmanageable, False)
        asks = situation.config.asks_for_change
        yield Plan(refusal if asks else outcomes.OBSERVING, situation.kept)
    # Without speculation to find, a run has one command, which need only be sound.
    elif not situation.config.speculation.enabled:
        yield (yield from _apply_share(situation, None))
    else:
        end = yield from _find_speculation(situation)
        # If no speculation was found, whatever stays still gets the share that is asked for.
        if isinstance(end.step, Outcome) and not end.step.as_asked:
            end = yield from _apply_share(replace(situation, kept=end.keep), end)
        yield end


def _find_speculation(situation: Situation) -> Generator[Plan, None, Plan]:
    # 1. A command that was chosen under these very conditions stays.
    if proof := confirm_choice(situation):
        return _end_on(situation, proof)

    # 2. NVIDIA's rules may refuse speculation on this service, and so does a regression.
    if regression := _find_regression(situation):
        return Plan(outcomes.explain_rejected(regression, situation.kept_tuning), situation.kept)
    if refusal := find_refusal(check_service(situation)):
        return Plan(Outcome(refusal, False, provisional=True), choose_kept(situation, []))

    # 3. Each draft is looked for, on disk and on the hub.
    options = find_options(situation)
    if isinstance(options, CheckModels):
        return Plan(options, situation.kept)

    # 4. What was proven for this model is checked, and needs no search if it still passes.
    if carried := find_carried(situation):
        verdict = situation.evidence.judge(carried)
        passes = verdict is not None and verdict.is_acceptable(situation.config.verify)
        if verdict and passes and is_in_force(situation, carried):
            return _end_on(situation, verdict)
        if (passes or verdict is None) and (step := _check_carried(situation, carried, options)):
            yield from _offer(situation, step, ())

    # 5. The best that has passed so far is kept at once, so the run can be cut short at any point.
    entrants = race.list_entrants(situation, options)
    tried = [verdict for entrant in entrants for verdict in entrant.tried]
    situation = replace(situation, kept=choose_kept(situation, tried, is_final=False))
    verdicts = (*race.judge_incumbent(situation), *tried)

    # 6. Whatever could still beat it is tried.
    contenders, refusals = race.list_contenders(situation, entrants)
    for step in _list_trials(situation, entrants, contenders, tried):
        if failure := _find_failed_baseline(situation, step):
            return _end_early(situation, failure)
        limit = yield from _offer(situation, step, verdicts)
        refusals += [limit] if limit and not step.is_repeat else []

    kept = choose_kept(situation, tried)
    return Plan(outcomes.explain_search(situation, kept, tried, refusals), kept, verdicts)


def _check_carried(situation: Situation, tuning: Tuning, options: list[Option]) -> Step | None:
    """Measure it where it runs, or else restart on it once. No baseline is restarted for."""
    evidence = situation.evidence
    measured = [each for each in evidence.list_measured(tuning) if each.run == evidence.run]
    if tuning == situation.running:
        # If it seems slower, a second measurement in place is far cheaper than two restarts.
        return Step((Candidate(tuning, "baseline"),)) if len(measured) < 2 else None
    option = next((each for each in options if is_option(tuning, each)), None)
    if measured or option is None or race.find_objection(situation, option):
        return None
    *before, trial = race.add_baselines(situation, Candidate(tuning, "speculate")).candidates
    free = [
        each for each in before if each.tuning == situation.running and not each.tuning.speculative
    ]
    return Step((*free, trial), race.find_download(situation, option))


def _find_regression(situation: Situation) -> Verdict | None:
    """Return a regression on live traffic. Only a retry, other prompts or another model lift it."""
    evidence = situation.evidence
    for entry in reversed(evidence.ledger):
        stands = holds(pick(entry.conditions, ("model", "retry", *PROMPTS)), evidence.present)
        if stands and entry.problem and entry.problem.reason is Reason.REGRESSED:
            return evidence.restate(entry)
    return None


def _end_on(situation: Situation, proof: Verdict) -> Plan:
    kept = choose_kept(situation, [proof])
    return Plan(outcomes.explain_kept(kept), kept, (proof,) if proof.entries else ())


def _list_trials(
    situation: Situation, entrants: list[Entrant], contenders: list[Entrant], tried: list[Verdict]
) -> Iterator[Step]:
    # What already runs here, then other methods, then depths; `order_contenders` says why.
    for entrant in race.order_contenders(situation, contenders, entrants):
        if entrant.candidate:
            step = race.add_baselines(situation, entrant.candidate)
            yield replace(step, fetch=race.find_download(situation, entrant.option))
        if again := race.find_repeat(situation, entrant.tried):
            yield Step((again,), is_repeat=True)
    # A winner from an earlier run is put in force only by a trial of its own.
    winner, kept = find_winner(tried, situation.config.verify), situation.kept
    is_ended = kept is not None and kept.proof in tried and race.was_interrupted(tried)
    if winner and winner.tuning != situation.kept_tuning and not is_ended:
        yield race.add_baselines(situation, Candidate(winner.tuning, "speculate"))


def _apply_share(situation: Situation, search: Plan | None) -> Generator[Plan, None, Plan]:
    """Move the unit to the first sound command that has the share that the file asks for."""
    situation = replace(situation, kept=choose_kept(situation, []))
    earlier, failure = search.verdicts if search else (), None
    for target in _list_share_targets(situation, earlier):
        verdict = situation.evidence.judge_applied(target, situation.incumbent)
        if verdict and verdict.recalled and target == situation.kept_tuning:
            verdict = None  # It is on its way already, so an old verdict would save no restart.
        found = [verdict] if verdict else []
        situation, earlier = (
            replace(situation, kept=choose_kept(situation, found)),
            (*earlier, *found),
        )

        if verdict and not verdict.is_acceptable(situation.config.verify):
            if again := repeat_once(situation, verdict):
                yield from _offer(situation, Step((again,)), earlier)
            failure = outcomes.explain_rejected(verdict, situation.kept_tuning)
            continue
        is_untouched = situation.running == target and not situation.run.restarts
        if target == situation.kept_tuning and (verdict or search or is_untouched):
            applied = outcomes.explain_applied(situation, verdict)
            return Plan(outcomes.combine(situation, search, applied), situation.kept, earlier)
        limit = yield from _offer(situation, _measure_before_and_after(situation, target), earlier)
        failure = Outcome(limit, False) if limit else None
        break
    return Plan(outcomes.combine(situation, search, failure), situation.kept, earlier)


def _list_share_targets(situation: Situation, verdicts: tuple[Verdict, ...]) -> list[Tuning]:
    shares, enabled = situation.shares, situation.config.speculation.enabled
    kept = situation.kept_tuning
    if not enabled:
        return [shares.as_unit_has_it if enabled is None else shares.plain]
    failures = [each.failure for each in verdicts if each.failure]
    if any(each.fitting_share and each.remedy == "lower" for each in failures):
        return []  # A share no higher than these did not fit.
    if kept.speculative in (None, situation.own.speculative):
        return [shares.apply_to(kept)]
    if has_asked_share(situation):
        return []
    # Speculation that was kept earlier stays, unless it has just been rejected at this share.
    verdict = situation.evidence.judge(shares.apply_to(kept))
    is_rejected = verdict and verdict.rejects(situation.config.verify)
    return [*([] if is_rejected else [shares.apply_to(kept)]), shares.as_unit_has_it]


def _measure_before_and_after(situation: Situation, target: Tuning) -> Step:
    running, evidence = situation.running, situation.evidence
    candidate, baseline = Candidate(target, "apply"), evidence.find_baseline(target)
    is_measured = baseline is not None and baseline.run == evidence.run
    if running and running != target and running.speculative == target.speculative:
        return Step((candidate,) if is_measured else (Candidate(running, "baseline"), candidate))
    return Step((candidate,))


def _offer(
    situation: Situation, step: Step, verdicts: tuple[Verdict, ...]
) -> Generator[Plan, None, Finding | None]:
    """Yield the step if the budget allows it, and otherwise return why it does not."""
    limit = situation.check_budget(step.candidates)
    if limit is None:
        yield Plan(step, situation.kept, verdicts)
    return limit


def find_interruption(situation: Situation) -> Verdict | None:
    """Return what ended this run's latest trial, if it ends the run too."""
    entries = situation.evidence.list_this_run()
    last = entries[-1] if entries else None
    if last is None or last.problem is None:
        return None
    ends = last.problem.reason in race.ENDS_THE_RUN or last.candidate.purpose == "baseline"
    return situation.evidence.restate(last) if ends else None


def _find_failed_baseline(situation: Situation, step: Step) -> Verdict | None:
    """Return the failure of a baseline that needs a restart, since it would only fail again."""
    for candidate in step.candidates:
        is_free = candidate.tuning in (situation.running, situation.kept_tuning)
        entries = situation.evidence.list_entries(candidate.tuning)
        if candidate.purpose == "baseline" and not is_free and entries and entries[-1].problem:
            return situation.evidence.restate(entries[-1])
    return None


def _end_early(situation: Situation, cause: Verdict) -> Plan:
    rejected = outcomes.explain_rejected(cause, situation.kept_tuning)
    outcome = outcomes.end_early(situation.run, situation.kept, rejected)
    return Plan(outcome, situation.kept, (cause,))
