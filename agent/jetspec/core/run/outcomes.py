"""How a run's end is put into words."""

from dataclasses import replace

from jetspec.core.ledger.entries import Verdict
from jetspec.core.state.model import Kept, Outcome, Run
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning

OBSERVING = Outcome(
    Finding(Reason.OBSERVING, "No change is asked for; vLLM runs as its unit has it."), True
)


def explain_kept(kept: Kept, warnings: tuple[Finding, ...] = ()) -> Outcome:
    assert kept.proof is not None
    verb = "is kept, as the unit has it" if kept.is_own else "is kept"
    return Outcome(_introduce(kept.proof, verb), True, kept.proof, warnings=warnings)


def explain_applied(verdict: Verdict) -> Outcome:
    return Outcome(_introduce(verdict, "is applied"), True, verdict)


def explain_rejected(verdict: Verdict, staying: Tuning) -> Outcome:
    """`staying` is what runs from now on: it may be the rejected command, if that is the unit's."""
    if verdict.candidate.purpose == "baseline" and verdict.verification is None:
        verb = "could not be measured as the baseline"
    else:
        verb = "runs on, but has not passed" if verdict.tuning == staying else "is not kept"
    return Outcome(_introduce(verdict, verb), False, verdict)


def end_early(run: Run, kept: Kept | None, otherwise: Outcome) -> Outcome:
    """A search that is cut short ends on the best that it has proven, if anything."""
    proof = kept.proof if kept else None
    if kept and proof and proof in run.verdicts and proof.candidate.purpose != "apply":
        return explain_kept(kept, (otherwise.finding,))
    return otherwise


def explain_limit(run: Run, most: int) -> Finding:
    spent = f", of which earlier edits have used {run.inherited_restarts}"
    return Finding(
        Reason.RESTART_LIMIT,
        f"This change needs more than the {most} restarts that one run may cost"
        f"{spent if run.inherited_restarts else ''}.",
        "Run `jetspec retry`, or raise service.max_restarts.",
    )


def _introduce(verdict: Verdict, verb: str) -> Finding:
    finding = verdict.finding
    message = f"{verdict.tuning.describe()} {verb}: {finding.message.rstrip('.')}."
    return replace(finding, message=message)
