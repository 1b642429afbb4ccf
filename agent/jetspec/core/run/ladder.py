"""What to try after a trial has failed with no measurement. With nothing left, the next draft."""

import math
import re
from collections.abc import Callable
from dataclasses import replace

from jetspec.core.drafts.options import QUANTIZED_HEAD, Option, change_depth, set_head_format
from jetspec.core.facts import Failure, Remedy
from jetspec.core.ledger.entries import Candidate, Verdict
from jetspec.core.run.situation import Situation
from jetspec.reasons import Reason
from jetspec.tuning import Tuning

MOST_ADJUSTMENTS = 2
DEEP = 6
"""From this depth, the depth itself takes much memory: CUDA graphs and cache for each token."""

LEAST_STEP_COST = 1.25
"""Of a step that checks a draft, in plain steps. A depth must be able to yield more than that."""

_NAMES_DEPTH = re.compile(r"num_speculative_tokens|max_num_(batched|scheduled)_tokens")
_HEAD_MAY_CAUSE = (Reason.CRASHED, Reason.HUNG, Reason.START_TIMEOUT, Reason.OUT_OF_MEMORY)

Rung = Callable[[Situation, Option, list[Verdict]], Tuning | None]


def follow_failure(situation: Situation, option: Option, tried: list[Verdict]) -> Candidate | None:
    """Return the first change on the failure's ladder that is still open."""
    last = tried[-1]
    if again := repeat_once(situation, last):
        return again
    rungs = LADDER[last.failure.remedy if last.failure else "back"]
    changes = (rung(situation, option, tried) for rung in rungs)
    tuning = next(filter(None, changes), None) if last.candidate.purpose == "speculate" else None
    return replace(last.candidate, tuning=tuning) if tuning else None


def repeat_once(situation: Situation, verdict: Verdict) -> Candidate | None:
    """Return the same candidate again, if its start was only disturbed by another program."""
    trials = sum(entry.tuning == verdict.tuning for entry in situation.evidence.list_this_run())
    is_due = verdict.failure is not None and verdict.failure.remedy == "again" and trials == 1
    return verdict.candidate if is_due else None


def blame_depth(failure: Failure) -> Failure:
    """Mark a failed start that a lower depth could mend: any crash, or a rejection of the depth."""
    reason, line = failure.finding.reason, failure.line or ""
    is_rejected = reason is Reason.CONFIG_REJECTED and _NAMES_DEPTH.search(line)
    return (
        replace(failure, remedy="shallower") if reason is Reason.CRASHED or is_rejected else failure
    )


def _drop_quantized_head(
    situation: Situation, option: Option, tried: list[Verdict]
) -> Tuning | None:
    last = tried[-1]
    is_named = last.failure is not None and "lm_head" in (last.failure.line or "")
    is_ours = option.head_format and QUANTIZED_HEAD in (last.tuning.speculative or {})
    is_suspect = is_named or last.finding.reason in _HEAD_MAY_CAUSE
    return set_head_format(last.tuning, None) if is_ours and is_suspect else None


def _move_share(situation: Situation, option: Option, tried: list[Verdict]) -> Tuning | None:
    last, shares = tried[-1], {each.tuning.share or situation.shares.default for each in tried}
    share = last.failure and situation.shares.adjust(last.tuning, last.failure, situation.device)
    if not share or share in shares or len(shares) > MOST_ADJUSTMENTS:
        return None
    return replace(last.tuning, share=share)


def _halve_depth(situation: Situation, option: Option, tried: list[Verdict]) -> Tuning | None:
    """Halve a great depth, and in the same start move the share if that can help too."""
    tuning = _move_share(situation, option, tried) or tried[-1].tuning
    if option.fixed_depth or (tuning.depth or 0) < DEEP:
        return None
    half = (tuning.depth or 0) // 2
    return change_depth(tuning, half if half <= option.multiple else half - half % option.multiple)


def _try_least_depth(situation: Situation, option: Option, tried: list[Verdict]) -> Tuning | None:
    """Try the least depth that could pass, if every drafted token were accepted."""
    least = math.ceil((1 + situation.config.verify.needed_gain) * LEAST_STEP_COST - 1)
    tuning = tried[-1].tuning
    return (
        None if option.fixed_depth or (tuning.depth or 0) <= least else change_depth(tuning, least)
    )


# A quantized head is worth more than a little KV cache, so a lack of memory gives it up last.
LADDER: dict[Remedy, tuple[Rung, ...]] = {
    "lower": (_halve_depth, _move_share, _drop_quantized_head),
    "raise": (_move_share, _halve_depth, _drop_quantized_head),
    "shallower": (_drop_quantized_head, _try_least_depth),
    "again": (),
    "back": (_drop_quantized_head,),
}
