"""What a run has left for `jetspec retry`: it ran out of restarts, or a draft came later."""

from dataclasses import replace

from jetspec.core.drafts.catalogue import Catalogue
from jetspec.core.drafts.options import Option, is_option
from jetspec.core.ledger.conditions import VERSION, holds
from jetspec.core.run.checks import rule_out_ngram
from jetspec.core.run.prospects import WORTH_A_RESTART, Entrant, expect_gain
from jetspec.core.run.search import continue_option
from jetspec.core.run.situation import Situation
from jetspec.core.state.model import Outcome, Run
from jetspec.reasons import Finding, Reason
from jetspec.tuning import loads_weights

_DEPEND_ON_RELEASE = (
    Reason.NO_DRAFT,
    Reason.DRAFT_UNAVAILABLE,
    Reason.UNSUPPORTED_BOARD,
    Reason.WRONG_RUNTIME,
)
_MOST_NAMED = 3
_FEWEST_RESTARTS = 3
"""For a retry to measure a baseline, try one method and go back."""


def hold_after_upgrade(run: Run, catalogue: Catalogue) -> Outcome | None:
    """A refusal lifts by itself when its cause passes, but not because jetspec was upgraded."""
    refusal = run.outcome
    if refusal is None or refusal.edition == catalogue.edition:
        return None
    if refusal.finding.reason not in _DEPEND_ON_RELEASE:
        return None
    warning = Finding(
        Reason.UNTRIED,
        "jetspec has been upgraded, and now has a method to try here.",
        "Run `jetspec retry`.",
    )
    return replace(refusal, provisional=False, warnings=(warning,))


def warn_of_untried(situation: Situation, options: list[Option]) -> Finding | None:
    evidence, kept, outcome = situation.evidence, situation.kept, situation.run.outcome
    if not (outcome and outcome.verdict and situation.config.speculation.is_open):
        return None
    entries = [e for e in evidence.ledger if holds(e.conditions, evidence.present, [VERSION])]
    if not any(entry.measurement for entry in entries):
        return None
    tunings = list({entry.tuning.token: entry.tuning for entry in entries}.values())
    entrants, untried = [], []
    for option in options:
        own = [tuning for tuning in tunings if is_option(tuning, option)]
        if own:
            tried = [*filter(None, map(evidence.judge, own))]
            candidate = continue_option(situation, option, tried) if tried else None
            entrants.append(Entrant(option, tried, candidate))
        elif not (option.refusal or (kept and is_option(kept.tuning, option))):
            untried.append(option)
    names = [
        option.describe()
        for option in untried
        if loads_weights(option.method) or not rule_out_ngram(situation)
        if not situation.fetched.get(option.model or "")
        if expect_gain(situation, option, entrants) >= WORTH_A_RESTART
    ]
    if not names:
        return None
    hint = "Run `jetspec retry`."
    if situation.config.service.max_restarts < _FEWEST_RESTARTS:
        hint = f"Raise service.max_restarts to {_FEWEST_RESTARTS} or more; run `jetspec retry`."
    message = f"Not tried, and possibly faster: {', '.join(names[:_MOST_NAMED])}."
    return Finding(Reason.UNTRIED, message, hint)
