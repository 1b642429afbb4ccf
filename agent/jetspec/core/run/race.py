"""Comparing the options for speculation, with the incumbent as one of them.

Where the file names a method or drafts, they are tried in order until one has been measured.
Where it leaves both to jetspec, each restart goes to the method or the depth that is expected to
gain most, until none is worth one. The incumbent and the unit's own setting are always judged,
and where the file would allow the incumbent, any other command must beat it as well.
"""

from dataclasses import replace

from jetspec.core.drafts.options import Option, allows, is_option
from jetspec.core.ledger.entries import INTERRUPTIONS, Candidate, Verdict
from jetspec.core.run.depth import MIN_IMPROVEMENT, MIN_IMPROVEMENT_ON_THE_WAY
from jetspec.core.run.incumbent import weigh_against
from jetspec.core.run.prospects import WORTH_A_RESTART, Entrant, expect_gain
from jetspec.core.run.search import continue_option, find_winner, open_option
from jetspec.core.run.situation import (
    Situation,
    Step,
    check_baseline,
    find_refusal,
    rule_out_ngram,
)
from jetspec.core.state.effects import Fetch
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning, loads_weights

ENDS_THE_RUN = INTERRUPTIONS | {Reason.NOT_APPLIED}
"""No other candidate would fare better."""

MOST_MEASUREMENTS = 3
"""Of a command whose verdict is in doubt, in one run."""


def list_entrants(situation: Situation, options: list[Option]) -> list[Entrant]:
    """Return each option with its verdicts so far and its next candidate."""
    entrants = [_replay(situation, option) for option in options]
    if situation.config.speculation.is_open:
        return entrants
    # A list of drafts is for when one does not fit or start, so it ends at the first measured.
    last = next((at for at, each in enumerate(entrants) if each.is_measured), len(entrants))
    return [e for at, e in enumerate(entrants) if at <= last or _is_in_use(situation, e.option)]


def list_contenders(
    situation: Situation, entrants: list[Entrant]
) -> tuple[list[Entrant], list[Finding]]:
    """Return the entrants whose next step could win, and why the rules refuse any others."""
    tried = [verdict for entrant in entrants for verdict in entrant.tried]
    winner = find_winner(tried, situation.config.verify)
    contenders, refusals = [], []
    for entrant in [] if was_interrupted(tried) else entrants:
        entrant = _skip_if_gain_too_small(situation, entrant, winner)
        if not _could_win(situation, entrant, entrants, winner):
            continue
        if refusal := _refuse_first_trial(situation, entrant):
            refusals.append(refusal)
        else:
            contenders.append(entrant)
    return contenders, refusals


def order_contenders(
    situation: Situation, contenders: list[Entrant], entrants: list[Entrant]
) -> list[Entrant]:
    """Put methods before depths, so that no restart tunes a method that then loses."""
    if not situation.config.speculation.is_open:
        return contenders
    new = [each for each in contenders if each.candidate and not each.is_measured]
    in_use = [each for each in new if _is_in_use(situation, each.option)]
    methods = sorted(
        (each for each in new if each not in in_use),
        key=lambda e: (_was_never_tried(situation, e), expect_gain(situation, e.option, entrants)),
        reverse=True,
    )
    measured = (each for each in contenders if each.is_measured)
    depths = sorted(measured, key=_predict_next_gain, reverse=True)
    depth = next((each for each in depths if each.candidate), None)
    if methods and depth and _prefers_depth(situation, methods[0], depth, entrants):
        return [*in_use, *depths, *methods]
    return [*in_use, *methods, *depths]


def _prefers_depth(
    situation: Situation, method: Entrant, depth: Entrant, entrants: list[Entrant]
) -> bool:
    """The budget allows only one of the two, and the depth is expected to add more."""
    assert method.candidate and depth.candidate
    both = (*add_baselines(situation, method.candidate).candidates, depth.candidate)
    if situation.check_budget(both) is None:
        return False
    winner = find_winner([v for each in entrants for v in each.tried], situation.config.verify)
    added = (1 + _predict_next_gain(depth)) / (1 + winner.gain if winner else 1) - 1
    return added >= expect_gain(situation, method.option, entrants)


def add_baselines(situation: Situation, candidate: Candidate) -> Step:
    """Return the candidate, after whatever it will be compared with that is not measured yet."""
    evidence, running = situation.evidence, situation.running
    before = [Candidate(situation.incumbent, "baseline")] if _lacks_incumbent(situation) else []
    baseline = evidence.find_baseline(Tuning())
    if running and running.speculative is None:
        # It is running, so a fresh figure costs no restart.
        if baseline is None or baseline.run != evidence.run:
            before.insert(0, Candidate(running, "baseline"))
    elif baseline is None:
        before.append(Candidate(_choose_plain(situation), "baseline"))
    # The incumbent is judged by its measurement in place, so for it the last step is the way back.
    return Step((*before, candidate))


def find_download(situation: Situation, option: Option) -> Fetch | None:
    model = option.model if option.needs_fetch and situation.deployment.can_fetch else None
    return Fetch(situation.reports[model]) if model and model not in situation.fetched else None


def find_repeat(situation: Situation, tried: list[Verdict]) -> Candidate | None:
    """Return the next side of a doubtful verdict to measure again: first what it was set beside."""
    evidence = situation.evidence
    doubtful = [v for v in tried if v.finding.reason is Reason.INCONCLUSIVE and not v.recalled]
    best = max(doubtful, key=lambda verdict: verdict.gain, default=None)
    if best is None or len(best.entries) >= MOST_MEASUREMENTS:
        return None
    if (winner := find_winner(tried, evidence.verify)) and winner.tuning != situation.incumbent:
        return None
    other = evidence.get_entries(best.compared_with)[-1]
    if other.number > best.entries[-1]:
        return Candidate(best.tuning, best.candidate.purpose)
    # Usually that is the kept command, which the way back starts anyway.
    tuning = other.tuning if other.tuning.speculative else _choose_plain(situation)
    return Candidate(tuning, "baseline")


def judge_incumbent(situation: Situation) -> list[Verdict]:
    """Judge it for the run's record, since one that the file rules out is no entrant."""
    incumbent = situation.incumbent
    verdict = situation.evidence.judge(incumbent) if incumbent.speculative else None
    return [verdict] if verdict and not verdict.recalled else []


def was_interrupted(verdicts: list[Verdict]) -> bool:
    return any(verdict.finding.reason in ENDS_THE_RUN for verdict in verdicts)


def _replay(situation: Situation, option: Option) -> Entrant:
    """Follow the option's search through the ledger, to the first candidate with no verdict."""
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
            return Entrant(option, tried, candidate)
        tried.append(verdict)


def _judge(situation: Situation, tuning: Tuning) -> Verdict | None:
    """Judge a command against no speculation and then, if it passes, against the incumbent."""
    evidence, incumbent = situation.evidence, situation.incumbent
    verdict = evidence.judge(tuning)
    rival = incumbent.speculative not in (None, tuning.speculative)
    if not (verdict and rival and verdict.is_acceptable(evidence.verify)):
        return verdict
    # Taking a key out of speculation.extra asks for the incumbent without it, even if slower.
    old, edited = incumbent, any(c.name == "speculation.extra" for c in situation.run.changes)
    same = (old.method, old.model, old.depth) == (tuning.method, tuning.model, tuning.depth)
    must_beat = _must_beat_incumbent(situation) and not (same and edited)
    measured = evidence.list_measured(incumbent)
    if not measured:
        return None if must_beat and _lacks_incumbent(situation) else verdict
    return weigh_against(measured, verdict, evidence, must_beat)


def _must_beat_incumbent(situation: Situation) -> bool:
    """The file would allow the incumbent, so it stays unless something is faster."""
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


def _skip_if_gain_too_small(
    situation: Situation, entrant: Entrant, winner: Verdict | None
) -> Entrant:
    """Drop a depth that is not predicted to beat the best so far by enough for a restart."""
    predicted = entrant.candidate.predicted_gain if entrant.candidate else None
    if predicted is None:
        return entrant
    needed = []
    if winner:
        is_running = winner.tuning == situation.running
        least = MIN_IMPROVEMENT if is_running else MIN_IMPROVEMENT_ON_THE_WAY
        needed.append((1 + winner.gain) * (1 + least))
    if _must_beat_incumbent(situation) and (rival := situation.evidence.judge(situation.incumbent)):
        needed.append((1 + rival.gain) * (1 + MIN_IMPROVEMENT))
    return entrant if 1 + predicted >= max(needed, default=0) else replace(entrant, candidate=None)


def _could_win(
    situation: Situation, entrant: Entrant, entrants: list[Entrant], winner: Verdict | None
) -> bool:
    if entrant.is_measured:
        is_leading = winner is None or winner in entrant.tried
        return is_leading or (winner is not None and _predict_next_gain(entrant) > winner.gain)
    if _is_in_use(situation, entrant.option):
        return True
    if not situation.config.speculation.is_open:
        return winner is None
    is_first = not any(each.is_measured for each in entrants)
    return is_first or expect_gain(situation, entrant.option, entrants) >= WORTH_A_RESTART


def _predict_next_gain(entrant: Entrant) -> float:
    """Predict a measured option's next step: another depth, a repeat, or a batch limit."""
    candidate = entrant.candidate
    if candidate and candidate.predicted_gain is not None:
        return candidate.predicted_gain
    return max(verdict.gain for verdict in entrant.tried)


def find_objection(situation: Situation, option: Option) -> Finding | None:
    """Say why no restart may be spent on this option."""
    download = situation.fetched.get(option.model or "")
    missing = download if download and download.reason is Reason.DRAFT_UNAVAILABLE else None
    return option.refusal or find_refusal(check_baseline(situation)) or missing


def _refuse_first_trial(situation: Situation, entrant: Entrant) -> Finding | None:
    """Apply the rules before an option's first trial. The incumbent is judged regardless."""
    option, tried, candidate = entrant.option, entrant.tried, entrant.candidate
    measured_now = [verdict for verdict in tried if not verdict.recalled]
    if any(verdict.candidate.purpose == "speculate" for verdict in measured_now):
        return None
    if candidate is None and not measured_now:
        return None
    if not tried and candidate and candidate.tuning == situation.incumbent:
        return None
    if refusal := find_objection(situation, replace(option, refusal=None) if tried else option):
        return refusal
    is_last_hope = situation.config.speculation.is_open and option.method in ("ngram", "ngram_gpu")
    return rule_out_ngram(situation) if is_last_hope and not tried else None


def _is_in_use(situation: Situation, option: Option) -> bool:
    return is_option(situation.incumbent, option) or is_option(situation.own, option)


def _was_never_tried(situation: Situation, entrant: Entrant) -> bool:
    """No earlier run reached this draft, so a retry begins with it and does not run out again."""
    run, option = situation.run, entrant.option
    earlier = [entry for entry in situation.evidence.ledger if entry.run != run.id]
    earlier = [entry for entry in earlier if entry.measurement or entry.is_failure]
    is_retry = any(change.name == "retry" for change in run.changes)
    is_new = not any(is_option(entry.tuning, option) for entry in earlier)
    return is_retry and is_new and loads_weights(option.method)


def _choose_plain(situation: Situation) -> Tuning:
    """Return the command to measure as the baseline: the kept one, or one that it falls back to."""
    kept = situation.kept
    commands = (kept.tuning, *kept.fallbacks) if kept else (situation.own,)
    plain = (tuning for tuning in commands if tuning.speculative is None)
    return next(plain, Tuning(None, situation.own.share))


def _lacks_incumbent(situation: Situation) -> bool:
    """The incumbent speculates, and this run has yet to get a figure for it."""
    incumbent, evidence = situation.incumbent, situation.evidence
    measured = evidence.list_measured(incumbent)
    if incumbent.speculative is None:
        return False
    if incumbent == situation.running:
        return not measured or measured[-1].run != evidence.run
    return incumbent == situation.kept_tuning and not measured
