"""Comparing the options for speculation, with the incumbent as one of them.

Options are tried in order until one passes. The incumbent's option is always judged, and where
the file would allow the incumbent itself, any other command must beat it as well as pass.
"""

from dataclasses import dataclass, field, replace

from jetspec.core.drafts.options import Option, allows, is_option
from jetspec.core.ledger.entries import INTERRUPTIONS, Candidate, Verdict
from jetspec.core.run.checks import check_baseline, find_refusal, rule_out_ngram
from jetspec.core.run.depth import MIN_IMPROVEMENT
from jetspec.core.run.incumbent import has_passed, weigh_against
from jetspec.core.run.outcomes import explain_limit
from jetspec.core.run.search import continue_option, find_winner, open_option
from jetspec.core.run.situation import Situation, Trials
from jetspec.core.state.effects import Fetch
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning

ENDS_THE_RUN = INTERRUPTIONS | {Reason.NOT_APPLIED}
"""No other candidate would fare better."""

MOST_MEASUREMENTS = 3
"""Of a command whose verdict is in doubt, in one run."""


@dataclass
class Race:
    verdicts: list[Verdict] = field(default_factory=list)
    refusals: list[Finding] = field(default_factory=list)
    """Why options were passed over."""

    trials: Trials | None = None
    """What to measure next; None when the race is over."""


def run_race(situation: Situation, options: list[Option]) -> Race:
    race, decided, evidence = Race(), False, situation.evidence
    speculation = situation.config.speculation
    is_open = speculation.method == "auto" and not speculation.model
    for option in options:
        if decided and not is_option(situation.incumbent, option):
            continue
        tried, candidate = _replay(situation, option)
        race.verdicts += tried
        winner = find_winner(race.verdicts, evidence.verify)
        interrupted = any(each.finding.reason in ENDS_THE_RUN for each in race.verdicts)
        if race.trials is None and not interrupted and (winner is None or winner in tried):
            step = _advance(situation, option, tried, candidate, is_open)
            race.trials = step if isinstance(step, Trials) else None
            race.refusals += [step] if isinstance(step, Finding) else []
        passed = any(has_passed(each, evidence) for each in tried)
        measured = any(each.verification for each in tried)
        decided |= bool(race.trials) or interrupted or passed or (measured and not is_open)
    return race


def prepare_trials(situation: Situation, candidate: Candidate) -> Trials | Finding:
    """The candidate, after whatever it will be compared with; or why it cannot be tried."""
    evidence, running, incumbent = situation.evidence, situation.running, situation.incumbent
    before = []
    if _lacks_incumbent(situation):
        before.append(Candidate(incumbent, "baseline"))
    baseline = evidence.find_baseline(Tuning())
    if running and running.speculative is None:
        # It is running, so a fresh figure costs no restart.
        if baseline is None or baseline.run != evidence.run:
            before.insert(0, Candidate(running, "baseline"))
    elif baseline is None:
        before.append(Candidate(choose_plain(situation), "baseline"))
    # The incumbent is judged by its measurement in place, so for it the last step is the way back.
    candidates = (*before, candidate)
    if not situation.can_afford(candidates):
        return explain_limit(situation.run, situation.config.service.max_restarts)
    return Trials(candidates)


def choose_plain(situation: Situation) -> Tuning:
    """The command to measure as the baseline: the kept one, or the one that it falls back to."""
    kept = situation.kept
    commands = (kept.tuning, *kept.fallbacks) if kept else (situation.own,)
    plain = (tuning for tuning in commands if tuning.speculative is None)
    return next(plain, Tuning(None, situation.own.share))


def _lacks_incumbent(situation: Situation) -> bool:
    incumbent, evidence = situation.incumbent, situation.evidence
    measured = evidence.list_measured(incumbent)
    if incumbent.speculative is None:
        return False
    if incumbent == situation.running:
        return not measured or measured[-1].run != evidence.run
    return incumbent == situation.kept_tuning and not measured


def _replay(situation: Situation, option: Option) -> tuple[list[Verdict], Candidate | None]:
    """Follows the option's search through the ledger, to the first candidate with no verdict."""
    this_run = [
        entry.tuning
        for entry in situation.evidence.list_this_run()
        if entry.candidate.purpose == "speculate" and is_option(entry.tuning, option)
    ]
    tried: list[Verdict] = []
    while True:
        candidate = (
            continue_option(situation, option, tried) if tried else open_option(situation, option)
        )
        # A repeat can change a verdict and with it the path, so this run's trials always count.
        tunings = [*([candidate.tuning] if candidate else []), *this_run]
        untried = (t for t in tunings if all(each.tuning != t for each in tried))
        verdict = next(filter(None, (_judge(situation, tuning) for tuning in untried)), None)
        if verdict is None:
            return tried, candidate
        tried.append(verdict)


def _judge(situation: Situation, tuning: Tuning) -> Verdict | None:
    evidence, incumbent = situation.evidence, situation.incumbent
    verdict = evidence.judge(tuning)
    rival = incumbent.speculative not in (None, tuning.speculative)
    if not (verdict and rival and verdict.is_acceptable(evidence.verify)):
        return verdict
    must_beat = _is_defended(situation) and not _is_successor(situation, tuning)
    measured = evidence.list_measured(incumbent)
    if not measured:
        return None if must_beat and _lacks_incumbent(situation) else verdict
    return weigh_against(measured, verdict, evidence, must_beat)


def _is_defended(situation: Situation) -> bool:
    """The file would allow the incumbent, and it stays unless something beats it."""
    incumbent = situation.incumbent
    if not allows(situation.config.speculation, incumbent):
        return False
    verdict = situation.evidence.judge(incumbent)
    if verdict is None or verdict.is_acceptable(situation.evidence.verify):
        return True
    # The unit's own runs on without a pass. But broken answers come fast, and prove nothing.
    is_own = incumbent.speculative == situation.own.speculative
    doubtful = verdict.finding.reason is Reason.INCONCLUSIVE
    return doubtful or (is_own and verdict.finding.reason is not Reason.BAD_OUTPUT)


def _is_successor(situation: Situation, tuning: Tuning) -> bool:
    """It is the incumbent, but for a key that the operator has taken out of the file."""
    old, new = situation.incumbent, tuning
    same = (old.method, old.model, old.depth) == (new.method, new.model, new.depth)
    edited = any(change.name == "speculation.extra" for change in situation.run.changes)
    return same and edited


def _advance(
    situation: Situation,
    option: Option,
    tried: list[Verdict],
    candidate: Candidate | None,
    is_open: bool,
) -> Trials | Finding | None:
    """The next trials of this option; why it is passed over; or None when it is spent."""
    in_use = is_option(situation.incumbent, option)
    if option.refusal and not tried and not in_use:
        return option.refusal
    if candidate and not _could_beat_incumbent(situation, candidate):
        candidate = None
    measured_now = [each for each in tried if not each.recalled]
    if all(each.candidate.purpose == "baseline" for each in measured_now):
        only_judged = candidate is not None and candidate.tuning == situation.incumbent
        refusal = find_refusal(check_baseline(situation))
        if refusal and (candidate or measured_now) and not (only_judged and not tried):
            return refusal
    if candidate is None:
        return _repeat_doubtful(situation, tried)
    is_ngram = is_open and option.method == "ngram" and not tried and not in_use
    if is_ngram and (hopeless := rule_out_ngram(situation)):
        return hopeless
    fetches = option.needs_fetch and situation.deployment.can_fetch and not in_use
    problem = situation.fetched.get(option.model or "") if fetches else None
    if problem and problem.reason is Reason.DRAFT_UNAVAILABLE:
        return problem
    trials = prepare_trials(situation, candidate)
    if isinstance(trials, Finding):
        return (measured_now and _repeat_doubtful(situation, tried)) or trials
    if fetches and option.model and option.model not in situation.fetched:
        return replace(trials, fetch=Fetch(situation.reports[option.model]))
    return trials


def _could_beat_incumbent(situation: Situation, candidate: Candidate) -> bool:
    if candidate.predicted_gain is None or not _is_defended(situation):
        return True
    verdict = situation.evidence.judge(situation.incumbent)
    needed = (1 + verdict.gain) * (1 + MIN_IMPROVEMENT) if verdict else 0.0
    return 1 + candidate.predicted_gain >= needed


def _repeat_doubtful(situation: Situation, tried: list[Verdict]) -> Trials | None:
    """Measures each side of a doubtful verdict again: first the one that it was compared with."""
    evidence = situation.evidence
    doubtful = [v for v in tried if v.finding.reason is Reason.INCONCLUSIVE and not v.recalled]
    best = max(doubtful, key=lambda verdict: verdict.gain, default=None)
    if best is None or len(best.entries) >= MOST_MEASUREMENTS:
        return None
    if (winner := find_winner(tried, evidence.verify)) and winner.tuning != situation.incumbent:
        return None
    other = evidence.get_entries(best.compared_with)[-1]
    if other.number > best.entries[-1]:
        again = Candidate(best.tuning, best.candidate.purpose)
    else:
        # Usually that is the kept command, which the way back starts anyway.
        tuning = other.tuning if other.tuning.speculative else choose_plain(situation)
        again = Candidate(tuning, "baseline")
    return Trials((again,)) if situation.can_afford([again]) else None
