"""Check one answer's text for signs of a broken model."""

import json
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any

from jetspec.core.verdict.measurement import Flaw

TAIL = 4000
"""Only this many characters are read, from the end, since a model that breaks stays broken."""

ONSET = 8
"""A stutter that starts within this many characters is taken to open the answer."""

THRESHOLDS: dict[Flaw, tuple[float, float]] = {
    "stutter": (0.25, 0.5),
    "loop": (0.25, 0.5),
    "garbled": (0.02, 0.08),
    "jumbled": (0.3, 0.6),
    "salad": (0.68, 0.78),
}
"""The score at which an answer leans towards a flaw, and at which it has it."""

EAST_ASIAN = frozenset({"CJK", "HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC"})
UNPRINTABLE = frozenset({"Cc", "Co", "Cs"})
_CALL_MARKUP = r"</?\|?tool_?calls?\b|</?(?:function|parameter)[=>]|\[TOOL_CALLS\]|<\|python_tag\|>"


def find_flaws(text: str) -> tuple[tuple[Flaw, ...], tuple[Flaw, ...]]:
    """Return the flaws that the text has, and those that it has or leans towards."""
    if not text.strip():
        return ("empty",), ("empty",)
    text = text[-TAIL:]
    start, share = _find_stutter(text)
    scores: dict[Flaw, float] = {
        # A small model can slide into a stutter. Only a broken one begins with it.
        "stutter": share if start < ONSET and len(text) < TAIL else 0.0,
        "loop": max(share, _score_loop(text)),
        "garbled": _score_garble(text),
        "jumbled": _score_jumble(text),
        "salad": _score_salad(text),
    }
    flaws = tuple(flaw for flaw, score in scores.items() if score >= THRESHOLDS[flaw][1])
    leanings = tuple(flaw for flaw, score in scores.items() if score >= THRESHOLDS[flaw][0])
    if "loop" in flaws and "stutter" not in leanings:
        # A model that loops on long phrases may as well loop on short ones.
        leanings += ("stutter",)
    return flaws, leanings


def is_valid_call(name: str, arguments: str, offered: Mapping[str, Collection[str]]) -> bool:
    """Return whether the call names a tool and has the arguments that `offered` requires of it."""
    if not name or (offered and name not in offered):
        return False
    given = read_object(arguments or "{}")
    return given is not None and all(given.get(key, "") != "" for key in offered.get(name, ()))


def read_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def has_call_markup(text: str, offered: Collection[str]) -> bool:
    """Return whether the text holds a tool call that the server's parser should have taken out."""
    named = (rf"""["']name["']\s*:\s*["']{re.escape(name)}["']""" for name in offered)
    return re.search("|".join([_CALL_MARKUP, *named]), text) is not None


def count_unforeseen(prompt: str, pieces: Sequence[str]) -> int:
    """Count the answer's tokens, after the first, that no n-gram lookup could have drafted.

    A lookup can offer a token only where it has followed the previous token before.
    """
    context = prompt + "\n" + "".join(pieces[:1])
    count = 0
    for previous, piece in pairwise(pieces):
        count += (previous + piece).strip() not in context
        context += piece
    return count


def _find_stutter(text: str) -> tuple[int, float]:
    """Return where the longest run of a short repeated phrase starts, and its share of the text."""
    runs = ((len(run[0]), run.start()) for run in re.finditer(r"(?s)(.{1,32}?)\1{5,}", text))
    length, start = max(runs, default=(0, 0))
    return start, length / len(text) if length >= 16 else 0.0


def _score_loop(text: str) -> float:
    """Return the share of the text that repeats an earlier stretch of it."""
    size = 24
    stretches = [text[start : start + size] for start in range(len(text) - size + 1)]
    return 1 - len(set(stretches)) / len(stretches) if len(stretches) > size else 0.0


def _score_garble(text: str) -> float:
    """Return the share of characters that are undecodable, or that switch among many scripts."""
    # The token limit can cut the last character in two.
    text = text.removesuffix("\ufffd")
    broken = sum(
        char == "\ufffd" or (unicodedata.category(char) in UNPRINTABLE and not char.isspace())
        for char in text
    )
    scripts = [script for script, _ in groupby(_name_script(c) for c in text if c.isalpha())]
    hops = len(scripts) if len(set(scripts)) > 3 else 0
    return (broken + hops) / len(text) if broken + hops > 2 else 0.0


def _name_script(letter: str) -> str:
    script = "LATIN" if letter.isascii() else unicodedata.name(letter, "?").split()[0]
    return "CJK" if script in EAST_ASIAN else script


def _score_jumble(text: str) -> float:
    """Return the share of ASCII words that have no vowel, or mix kinds of character."""
    words = [word for word in text.split() if word.isascii() and len(word) > 2]
    if len(words) < 6:
        return 0.0

    def is_odd(word: str) -> bool:
        if word.isalpha():
            return re.search("[b-df-hj-np-tv-xz]{5}|^[^aeiouy]+$", word.lower()) is not None
        return len(re.findall(r"[A-Za-z_]+|\d+|\W+", word)) > 3 or not re.search(r"\w", word)

    return sum(map(is_odd, words)) / len(words)


def _score_salad(text: str) -> float:
    """Return the share of words that are long and distinct, which is high in random tokens."""
    words = [word for word in re.findall(r"[^\W\d_]+", text.lower()) if word.isascii()]
    if len(words) < 15:
        return 0.0
    return len({word for word in words if len(word) > 3}) / len(words)
