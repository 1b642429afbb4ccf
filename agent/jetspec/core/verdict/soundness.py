"""Decide whether a candidate's answers are broken, by comparison with the baseline's.

A sound model may ramble, and on a GPU speculation changes the text of sound answers. So an answer
counts against the candidate only if it is new and the baseline showed no sign of that flaw on that
prompt; and the count must be more than chance explains, given how flawed the baseline itself was.
"""

from collections.abc import Sequence

from jetspec.core.usage import Usage
from jetspec.core.verdict.measurement import Answer, Flaw
from jetspec.core.verdict.statistics import find_tail_chance
from jetspec.reasons import Finding, Reason

GRAVE: dict[Flaw, str] = {
    "empty": "empty",
    "stutter": "stuck in a loop",
    "garbled": "garbled",
    "tool": "broken tool calls",
    "leak": "tool calls written as text",
    "format": "not the JSON that was asked for",
}
"""Flaws that a sound model almost never shows, with the words for the message."""

MILD: dict[Flaw, str] = {
    "loop": "stuck in a loop",
    "jumbled": "garbled",
    "salad": "garbled",
    "no_call": "missing their tool call",
    "short": "cut short",
}
"""Flaws that a small model shows now and then."""

GRAVE_RATE = (0.05, 24.0)
MILD_RATE = (0.5, 10.0)
"""Beta priors on how often a sound model shows such a flaw: about 0.2% and 5% of answers."""

CHANCE = 0.005
LEAST_REFUSED = 3
MOST_TRIES = 200
"""More requests are scaled down to this many, which decide as well and cost less to sum."""

HINT = "This command damages the model's answers; try another method, draft or vLLM release."
_WHERE = {
    "long": "to a long prompt",
    "cached": "to a prompt that was in the prefix cache",
    "calls": "with two tool calls",
    "json": "with response_format",
    "image": "about an image",
    "adapter": "from a LoRA adapter",
}


def find_bad_output(baseline: Sequence[Answer], candidate: Sequence[Answer]) -> Finding | None:
    for group in dict.fromkeys(map(_name_group, candidate)):
        answers = [each for each in candidate if _name_group(each) == group]
        known = [each for each in baseline if _name_group(each)[1:] == group[1:]]
        if answers[0].probe == "cached":
            # The same server has just answered these with no cache hit.
            known += [each for each in candidate if each.probe == "long"]
        shared = {each.prompt for each in known} & {each.prompt for each in answers}
        for flaw, words in (GRAVE | MILD).items():
            count = _count_new(flaw, known, answers) if shared else _count_alone(flaw, answers)
            if count:
                return Finding(Reason.BAD_OUTPUT, _describe(count, answers, words), HINT)
    return None


def find_refusals(before: Usage, after: Usage, least_share: float) -> Finding | None:
    """Return a finding if clients that were served before are now refused, beyond chance."""
    count, tries = round(after.refused), round(after.refused + after.requests)
    if count < max(least_share * tries, LEAST_REFUSED) or before.requests < 1:
        return None
    scale = min(MOST_TRIES / tries, 1)
    rate = (0.5 + max(before.refused, 0), 0.5 + before.requests)
    if find_tail_chance(round(count * scale), round(tries * scale), *rate) >= CHANCE:
        return None
    return Finding(
        Reason.CONFIG_REJECTED,
        f"the server refused {count} of the clients' {tries} requests, and before the change "
        f"{before.refused / (before.refused + before.requests):.0%} of them",
        "Before vLLM 0.35, speculation rules out min_p and logit_bias; check whether clients send "
        "them. vLLM's log has the error.",
    )


def measure_agreement(baseline: Sequence[Answer], candidate: Sequence[Answer]) -> float | None:
    """Return the share of prompts with the same greedy answer on both sides, at concurrency 1."""
    before, after = (
        {(each.prompt, each.digest) for each in side if _name_group(each) == (1, None, False)}
        for side in (baseline, candidate)
    )
    asked = {prompt for prompt, _ in before} & {prompt for prompt, _ in after}
    return round(len({prompt for prompt, _ in before & after}) / len(asked), 4) if asked else None


def _name_group(answer: Answer) -> tuple[int, str | None, bool]:
    return answer.concurrency, answer.probe, answer.sampled


def _count_new(flaw: Flaw, known: Sequence[Answer], answers: Sequence[Answer]) -> int:
    """Count the new answers with the flaw; 0 if chance explains them at the baseline's rate."""
    seen = {(each.prompt, each.digest): each for each in known}
    excused = [each for each in seen.values() if flaw in each.leanings]
    clean = {each.prompt for each in known} - {each.prompt for each in excused}
    new = [e for e in answers if e.prompt in clean and (e.prompt, e.digest) not in seen]
    count = sum(_has_flaw(each, flaw, known) for each in new)
    if not count:
        return 0
    alpha, beta = (1.0, 1.0) if excused else GRAVE_RATE if flaw in GRAVE else MILD_RATE
    alpha, beta = alpha + len(excused), beta + len(seen) - len(excused)
    return count if find_tail_chance(count, len(new), alpha, beta) < CHANCE else 0


def _has_flaw(answer: Answer, flaw: Flaw, known: Sequence[Answer]) -> bool:
    if flaw != "short":
        return flaw in answer.flaws
    least = min(each.tokens for each in known if each.prompt == answer.prompt)
    return answer.tokens * 8 <= least


def _count_alone(flaw: Flaw, answers: Sequence[Answer]) -> int:
    """Count the answers with a grave flaw if most of several have it, for want of a baseline."""
    count = sum(flaw in each.flaws for each in answers if each.probe in (None, "easy"))
    return count if flaw in GRAVE and count > max(1, len(answers) / 2) else 0


def _describe(count: int, answers: Sequence[Answer], words: str) -> str:
    where = _WHERE.get(answers[0].probe or "", f"at concurrency {answers[0].concurrency}")
    if len(answers) == 1:
        return f"the answer {where} was {words}"
    return f"{count} of {len(answers)} answers {where} were {words}"
