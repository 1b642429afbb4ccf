"""How a run's end is put into words."""

from dataclasses import replace

from jetspec.core.drafts.catalogue import Catalogue
from jetspec.core.ledger.entries import Verdict
from jetspec.core.run.situation import Plan, Situation
from jetspec.core.state.model import Kept, Outcome, Run
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning

OBSERVING = Outcome(
    Finding(Reason.OBSERVING, "No change is asked for; vLLM runs as its unit has it."), True
)

_NOTHING_LEFT = Finding(Reason.NO_DRAFT, "No method is left to try.", "See `jetspec plan`.")
_BLOCKING = (Reason.RESTART_LIMIT, Reason.PREFILL_BOUND, Reason.LOW_MEMORY, Reason.TRIAL_TIMEOUT)
"""Refusals that say more than a verdict from an earlier run, or on the incumbent, would."""

_DEPEND_ON_CATALOGUE = (
    Reason.NO_DRAFT,
    Reason.DRAFT_UNAVAILABLE,
    Reason.UNSUPPORTED_BOARD,
    Reason.WRONG_RUNTIME,
)


def explain_search(
    situation: Situation, kept: Kept | None, tried: list[Verdict], refusals: list[Finding]
) -> Outcome:
    """Say how a search ended: on its winner, or else on its most telling refusal or rejection."""
    verify = situation.config.verify
    had_trial = any(not v.recalled and v.candidate.purpose == "speculate" for v in tried)
    blocking = () if had_trial else tuple(each for each in refusals if each.reason in _BLOCKING)
    if kept and kept.proof and kept.proof in tried and kept.proof.is_acceptable(verify):
        return explain_kept(kept, blocking[:1])
    if blocking:
        return Outcome(blocking[0], False, provisional=True)
    rejected = [each for each in tried if not each.is_acceptable(verify)]
    if not rejected:
        # With every method to choose from, the last one's refusal says why none is left.
        last = situation.config.speculation.is_open or bool(tried)
        return Outcome((refusals or [_NOTHING_LEFT])[-1 if last else 0], False, provisional=True)
    measured = [each for each in rejected if each.verification]
    best = max(measured, key=lambda verdict: verdict.gain) if measured else rejected[-1]
    return explain_rejected(best, situation.kept_tuning)


def explain_kept(kept: Kept | None, warnings: tuple[Finding, ...] = ()) -> Outcome:
    assert kept is not None and kept.proof is not None
    verb = "is kept, as the unit has it" if kept.is_own else "is kept"
    return Outcome(_introduce(kept.proof, verb), True, kept.proof, warnings=warnings)


def explain_applied(situation: Situation, verdict: Verdict | None) -> Outcome:
    """Say that the kept command is the one asked for. With no verdict, it already was."""
    if verdict:
        return Outcome(_introduce(verdict, "is applied"), True, verdict)
    if not situation.config.asks_for_change:
        return OBSERVING
    applied = Finding(Reason.APPLIED, f"vLLM runs as asked: {situation.kept_tuning.describe()}.")
    return Outcome(applied, True, situation.kept.proof if situation.kept else None)


def explain_rejected(verdict: Verdict, staying: Tuning) -> Outcome:
    """`staying` is what runs from now on: it may be the rejected command, if that is the unit's."""
    if verdict.candidate.purpose == "baseline" and verdict.verification is None:
        verb = "could not be measured as the baseline"
    else:
        verb = "runs on, but has not passed" if verdict.tuning == staying else "is not kept"
    return Outcome(_introduce(verdict, verb, staying), False, verdict)


def combine(situation: Situation, search: Plan | None, share: Outcome | None) -> Outcome:
    """Return the search's outcome if there was one, with a share that failed as its warning."""
    if search is None:
        return share or OBSERVING
    outcome = search.step
    assert isinstance(outcome, Outcome)
    if outcome.verdict:
        outcome = explain_rejected(outcome.verdict, situation.kept_tuning)
    return replace(outcome, warnings=(share.finding,) if share and not share.as_asked else ())


def end_early(run: Run, kept: Kept | None, otherwise: Outcome) -> Outcome:
    """End a search that is cut short on the best that it has proven, if anything."""
    proof = kept.proof if kept else None
    if proof and proof in run.verdicts and proof.candidate.purpose != "apply":
        return explain_kept(kept, (otherwise.finding,))
    return otherwise


def hold_after_upgrade(run: Run, catalogue: Catalogue) -> Outcome | None:
    """Make a refusal final if only a new catalogue lifts it: an upgrade must cost no restart."""
    refusal = run.outcome
    if refusal is None or refusal.edition == catalogue.edition:
        return None
    if refusal.finding.reason not in _DEPEND_ON_CATALOGUE:
        return None
    warning = Finding(
        Reason.UNTRIED,
        "jetspec has been upgraded, and now has a method to try here.",
        "Run `jetspec retry`.",
    )
    return replace(refusal, provisional=False, warnings=(warning,))


def _introduce(verdict: Verdict, verb: str, beside: Tuning | None = None) -> Finding:
    finding = verdict.finding
    message = f"{verdict.tuning.describe(beside)} {verb}: {finding.message.rstrip('.')}."
    return replace(finding, message=message)
