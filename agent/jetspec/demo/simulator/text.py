"""Tokens and answers. A token is a word with the space before it."""

import random
import re
from collections.abc import Sequence

_TOKEN = re.compile(r"\s*\S{1,12}")
_VOCABULARY = """
the a this that each every one two three its their our and but so while after before when until
of in on at to from with for by near under over is was has will can should may stays runs stops
turns reads holds moves checks finds sends keeps starts opens lifts waits shows needs takes gives
robot camera sensor belt motor pallet shelf door light battery cable wheel arm gate lane hall dock
crate valve pump filter signal frame route map report shift crew engine panel switch meter field
river bridge tower garden window morning evening winter summer minute hour week number reason plan
small large quiet steady early late warm cold bright narrow heavy empty ready second northern spare
slowly often again soon twice safely nearly always seldom together first then there still already
"""
_WORDS = _VOCABULARY.split()


def tokenize(text: str) -> list[str]:
    return _TOKEN.findall(text)


def write_answer(prompt: Sequence[str], length: int, copy: float) -> list[str]:
    """Return an answer that depends on the prompt alone, and copies runs of it in order."""
    chance = random.Random("".join(prompt).encode(errors="replace"))
    answer: list[str] = []
    while len(answer) < length:
        run = chance.randint(8, 16)
        if len(answer) < len(prompt) and chance.random() < copy:
            answer += [" " + token.strip() for token in prompt[len(answer) :][:run]]
            answer.append(" " + chance.choice(_WORDS))
            continue
        words = chance.sample(_WORDS, run)
        answer += [" " + word for word in (words[0].capitalize(), *words[1:])] + ["."]
    return answer[:length]


def loop_answer(answer: Sequence[str], length: int) -> list[str]:
    return (list(answer[:3]) * length)[:length]


def garble_answer(answer: Sequence[str]) -> list[str]:
    chance = random.Random("".join(answer).encode(errors="replace"))
    return ["".join(chance.choices("\ufffd\ufffd\ufffd!#}\\ðÿ§龘ก", k=3)) for _ in answer]


def look_up(context: Sequence[str], depth: int, shortest: int, longest: int) -> list[str]:
    """Return what followed the longest earlier occurrence of the context's last tokens."""
    for size in range(longest, shortest - 1, -1):
        tail = context[-size:]
        for start in range(len(context) - size):
            if context[start] == tail[0] and context[start : start + size] == tail:
                return list(context[start + size : start + size + depth])
    return []
