"""Which of some known models a served one is, from its name, its card and its shape.

Only a name can be sure: the model's own, or the one that its card says it was quantized from.
A fine-tune has its parent's shape and may suit its parent's draft, so the rest is doubtful.
"""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache

from jetspec.core.facts import ModelReport, Shape

_PUBLISHERS = frozenset(
    {"ai", "deepseek", "google", "huggingfacetb", "llama", "meta", "nvidia", "openai", "qwen"}
    | {"mistralai", "models", "redhatai", "unsloth"}
)
# Words that name a number format or a file format. Any other word may mean other weights.
_BUILD_WORD = re.compile(
    r"(nv|mx|b)?(fp|f)\d+|u?int\d+|w\d+(a(fp)?\d+)?(kv\d+)?|a\d+|e\dm\d|\d+bits?|g\d+|\d+g|i?q\d"
    r"|nvfp4a16|mxfp4a16|nf4|awq|gptq|gguf|bnb|marlin|gemm|autoround|quantized|quant|dynamic|static"
    r"|block|kv|qat|ct|unquantized|modelopt|hf|unsloth|safetensors|k|m|s|0"
)
_BASE_WORDS = frozenset({"base", "pt", "pretrained"})
_TUNED_WORDS = frozenset({"instruct", "it", "chat"})
_SIZE = re.compile(r"\de?[bm](?![a-z0-9])")


def recognise(
    served: ModelReport, targets: Collection[str], shapes: Mapping[str, Shape]
) -> dict[str, str | None]:
    """The targets that it may be, each with the doubt about that; None is sure."""
    shape, card = served.config and served.config.shape, served.card
    fitting = [each for each in targets if not shape or shapes.get(each, shape) == shape]
    parent = card.base_model if card else None
    names = [served.model, *([parent] if parent and card and card.is_quantized else [])]
    named = [each for each in targets if any(_is_named(name, each) for name in names)]
    if sure := [each for each in named if each in fitting]:
        return dict.fromkeys(sure)
    if not named and any(_is_base_model(name, fitting) for name in names):
        return {}
    doubts: dict[str, str | None] = {
        each: f"it is named like {each}, but has another shape" for each in named
    }
    if tuned := [each for each in fitting if parent and _is_named(parent, each)]:
        return {**doubts, **{each: f"its card says that it derives from {each}" for each in tuned}}
    if within := _find_within(names, fitting):
        return {**doubts, **{each: f"its name only resembles {each}" for each in within}}
    alike = [each for each in fitting if shape and each in shapes]
    alike = [each for each in alike if not any(_names_a_relative(name, each) for name in names)]
    return {**doubts, **{each: f"only its shape is that of {each}" for each in alike}}


def _shorten(model: str) -> str:
    """A repository's or a folder's name, without its owner or its path."""
    cached = re.search(r"models--[^/]+?--([^/]+)", model)
    return (cached[1] if cached else model.rstrip("/").rpartition("/")[2]).lower()


@lru_cache(maxsize=512)
def _split(model: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[a-z0-9]+", _shorten(model)))


@lru_cache(maxsize=16)
def _list_spellings(model: str) -> frozenset[str]:
    """The name, with and without leading publishers and trailing build words."""
    words = _split(model)
    start, end = 0, len(words)
    while start < end and words[start] in _PUBLISHERS:
        start += 1
    while start < end and _BUILD_WORD.fullmatch(words[end - 1]):
        end -= 1
    spans = ((i, j) for i in range(start + 1) for j in range(end, len(words) + 1))
    return frozenset("".join(words[i:j]) for i, j in spans) - {""}


def _is_named(model: str, target: str) -> bool:
    return "".join(_split(target)) in _list_spellings(model)


def _is_base_model(model: str, targets: Collection[str]) -> bool:
    """It says so, or has the name of a tuned model without the word that marks it as tuned."""
    untuned = (
        "".join(words[:at])
        for words in map(_split, targets)
        for at, word in enumerate(words)
        if word in _TUNED_WORDS
    )
    spellings = _list_spellings(model)
    return not _BASE_WORDS.isdisjoint(_split(model)) or any(each in spellings for each in untuned)


def _find_within(models: list[str], targets: Collection[str]) -> list[str]:
    """The longest of the targets that a name holds, between other words."""
    parts = {
        "".join(words[i:j])
        for words in map(_split, models)
        for i in range(len(words))
        for j in range(i + 1, len(words) + 1)
    }
    found = {each: len(joined) for each in targets if (joined := "".join(_split(each))) in parts}
    return [each for each, length in found.items() if length == max(found.values())]


def _names_a_relative(model: str, target: str) -> bool:
    """Such as Llama-3-8B beside Llama-3.1-8B: one family and one shape, but another release."""
    name, family = _shorten(model), re.split(r"[^a-z]", _shorten(target))[0]
    if family not in name or not _SIZE.search(name):
        return False
    return not _list_numbers(name) <= _list_numbers(_shorten(target))


def _list_numbers(name: str) -> set[str]:
    words = re.findall(r"\d+\.\d+|[a-z]+\d+\.\d+|[a-z0-9]+", name)
    kept = (word for word in words if not re.fullmatch(rf"{_BUILD_WORD.pattern}|v[\d.]+", word))
    return set(re.findall(r"\d+(?:\.\d+)?b?", " ".join(kept)))
