"""Comparing the options for speculation, with the incumbent as one of them.

Where the file names a method or drafts, they are tried in order until one has been measured.
Where it leaves both to jetspec, each restart goes to the method or the depth that is expected to
gain most, until none is worth one. The incumbent and the unit's own setting are always judged,
and where the file would allow the incumbent, any other command must beat it as well.
"""

from dataclasses import dataclass, field, replace

from jetspec.core.drafts.options import Option, allows, is_option
from jetspec.core.ledger.entries import INTERRUPTIONS, Candidate, Verdict
from jetspec.core.run.checks import check_baseline, find_refusal, rule_out_ngram
from jetspec.core.run.depth import MIN_IMPROVEMENT, MIN_IMPROVEMENT_ON_THE_WAY
from jetspec.core.run.incumbent import weigh_against
from jetspec.core.run.outcomes import explain_limit
from jetspec.core.run.prospects import WORTH_A_RESTART, Entrant, expect_gain
from jetspec.core.run.search import continue_option, find_winner, open_option
from jetspec.core.run.situation import Situation, Trials
from jetspec.core.state.effects import Fetch
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning, loads_weights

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

    @property
    def was_interrupted(self) -> bool:
        return any(verdict.finding.reason in ENDS_THE_RUN for verdict in self.verdicts)


def run_race(situation: Situation, options: list[Option]) -> Race:
    entrants = [Entrant(option, *_replay(situation, option)) for option in options]
    is_open = situation.config.speculation.is_open
    entrants = entrants if is_open else _cut_list(situation, entrants)
    race = Race([verdict for entrant in entrants for verdict in entrant.tried])
    if race.was_interrupted:
        return race
    winner = find_winner(race.verdicts, situation.config.verify)
    hopeful = [_drop_slight_step(situation, entrant, winner) for entrant in entrants]
    steps = [
        (entrant, _advance(situation, entrant.option, entrant.tried, entrant.candidate))
        for entrant in hopeful
        if _has_chance(situation, entrant, entrants, winner)
    ]
    ready = [(entrant, step) for entrant, step in steps if isinstance(step, Trials)]
    race.refusals = [step for _, step in steps if isinstance(step, Finding)]
    if is_open:
        race.trials = _choose_trials(situation, ready, entrants, winner)
    else:
        race.trials = next((step for _, step in ready), None)
    return race


def _cut_list(situation: Situation, entrants: list[Entrant]) -> list[Entrant]:
    """A list of drafts is for when one does not fit or start."""
    last = next((at for at, each in enumerate(entrants) if each.is_measured), len(entrants))
    return [e for at, e in enumerate(entrants) if at <= last or _is_in_use(situation, e.option)]


def _is_in_use(situation: Situation, option: Option) -> bool:
    return is_option(situation.incumbent, option) or is_option(situation.own, option)


def _drop_slight_step(situation: Situation, entrant: Entrant, winner: Verdict | None) -> Entrant:
    predicted = entrant.candidate.predicted_gain if entrant.candidate else None
    if winner is None or predicted is None:
        return entrant
    least = MIN_IMPROVEMENT if winner.tuning == situation.running else MIN_IMPROVEMENT_ON_THE_WAY
    is_enough = 1 + predicted >= (1 + winner.gain) * (1 + least)
    return entrant if is_enough else replace(entrant, candidate=None)


def _has_chance(
    situation: Situation, entrant: Entrant, entrants: list[Entrant], winner: Verdict | None
) -> bool:
    """Whether its next step could put it ahead of the best so far."""
    if entrant.is_measured:
        return winner is None or winner in entrant.tried or _hope_for(entrant) > winner.gain
    if _is_in_use(situation, entrant.option):
        return True
    if not situation.config.speculation.is_open:
        return winner is None
    is_first = not any(each.is_measured for each in entrants)
    return is_first or expect_gain(situation, entrant.option, entrants) >= WORTH_A_RESTART


def _hope_for(entrant: Entrant) -> float:
    """The gain of a measured option's next step: another depth, a repeat, or a batch limit."""
    candidate = entrant.candidate
    if candidate and candidate.predicted_gain is not None:
        return candidate.predicted_gain
    return max(verdict.gain for verdict in entrant.tried)


def _choose_trials(
    situation: Situation,
    ready: list[tuple[Entrant, Trials]],
    entrants: list[Entrant],
    winner: Verdict | None,
) -> Trials | None:
    """Methods come before depths, so that no restart tunes a method that then loses."""
    for entrant, trials in ready:
        if not entrant.is_measured and _is_in_use(situation, entrant.option):
            return trials
    methods = [
        (expect_gain(situation, e.option, entrants), e, t) for e, t in ready if not e.is_measured
    ]
    depths = [(_hope_for(entrant), trials) for entrant, trials in ready if entrant.is_measured]
    hope, depth = max(depths, key=lambda each: each[0], default=(0.0, None))
    if not methods:
        return depth
    expected, _, method = max(methods, key=lambda each: (_is_owed(situation, each[1]), each[0]))
    if depth is None or situation.can_afford([*method.candidates, depth.candidates[-1]]):
        return method
    return method if expected > (1 + hope) / (1 + winner.gain if winner else 1) - 1 else depth


def _is_owed(situation: Situation, entrant: Entrant) -> bool:
    """A retry begins with what no earlier run got to, or it would run out at the same place."""
    run, option = situation.run, entrant.option
    earlier = [entry for entry in situation.evidence.ledger if entry.run != run.id]
    earlier = [entry for entry in earlier if entry.measurement or entry.is_failure]
    is_retry = any(change.name == "retry" for change in run.changes)
    is_new = not any(is_option(entry.tuning, option) for entry in earlier)
    return is_retry and is_new and loads_weights(option.method)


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
    situation: Situation, option: Option, tried: list[Verdict], candidate: Candidate | None
) -> Trials | Finding | None:
    """The next trials of this option; why it is passed over; or None when it is spent."""
    if candidate and not _could_beat_incumbent(situation, candidate):
        candidate = None
    if refusal := _find_objection(situation, option, tried, candidate):
        return refusal
    trials = prepare_trials(situation, candidate) if candidate else None
    if not isinstance(trials, Trials):
        return _repeat_doubtful(situation, tried) or trials
    model = option.model if option.needs_fetch and situation.deployment.can_fetch else None
    if model and model not in situation.fetched:
        return replace(trials, fetch=Fetch(situation.reports[model]))
    problem = situation.fetched[model] if model else None
    return problem if problem and problem.reason is Reason.DRAFT_UNAVAILABLE else trials


def _find_objection(
    situation: Situation, option: Option, tried: list[Verdict], candidate: Candidate | None
) -> Finding | None:
    """The rules are applied before an option's first trial. The incumbent is judged regardless."""
    measured_now = [verdict for verdict in tried if not verdict.recalled]
    if any(verdict.candidate.purpose == "speculate" for verdict in measured_now):
        return None
    if candidate is None and not measured_now:
        return None
    if not tried and candidate and candidate.tuning == situation.incumbent:
        return None
    if refusal := (None if tried else option.refusal) or find_refusal(check_baseline(situation)):
        return refusal
    is_last_hope = situation.config.speculation.is_open and option.method in ("ngram", "ngram_gpu")
    return rule_out_ngram(situation) if is_last_hope and not tried else None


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
