"""Recognising a draft that was made for another model, by how little of it is accepted."""

from dataclasses import replace

from jetspec.core.verdict.result import Verification
from jetspec.reasons import Finding, Reason
from jetspec.tuning import loads_weights

LEAST_ACCEPTANCE = 0.15
"""Of a draft's first token. Published drafts reach 0.5 and more on ordinary text."""

_FEWEST_DRAFTS = 20


def is_misfit(result: Verification) -> bool:
    rate = _find_first_rate(result)
    return rate is not None and rate < LEAST_ACCEPTANCE


def name_misfit(result: Verification, method: str | None) -> Verification:
    """Reword a NoGain whose draft was made for another model.

    A lookup has no weights, so there it is the prompts that decide acceptance.
    """
    if not (
        result.finding.reason is Reason.NO_GAIN and loads_weights(method) and is_misfit(result)
    ):
        return result
    finding = Finding(
        Reason.NO_GAIN,
        f"the draft does not fit the model, which accepted {_find_first_rate(result):.0%} of its "
        f"first tokens ({result.finding.message})",
        "Use a draft that was trained for this very model. A fine-tuned or quantized model may "
        "not suit its parent's draft, and may have lost its own MTP head.",
    )
    return replace(result, finding=finding)


def _find_first_rate(result: Verification) -> float | None:
    counts = result.acceptance
    if counts is None or counts.drafts < _FEWEST_DRAFTS:
        return None
    return next(iter(counts.accepted_per_position), counts.accepted_tokens) / counts.drafts
