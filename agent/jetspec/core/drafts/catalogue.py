"""The published drafts and the operator's own, and which of them match a served model.

A match is sure if the model's name, or the one that its card says it was quantized from, is a
target's. Any other match is doubtful: a fine-tune has its parent's shape, and may or may not suit
its parent's draft.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from jetspec.core.facts import ModelReport, Shape
from jetspec.reasons import Finding

USUAL_RANK = 2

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


@dataclass(frozen=True)
class CatalogueEntry:
    method: str
    model: str | None
    """None: the head is in the served model's own checkpoint."""

    targets: tuple[str, ...]
    """Names of the models that it drafts for."""

    depth: int | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    min_vllm_version: str | None = None
    rank: int = USUAL_RANK
    """Lower is tried earlier."""

    source: str | None = None
    is_operators: bool = False


@dataclass(frozen=True)
class Match:
    entry: CatalogueEntry
    is_sure: bool


@dataclass(frozen=True)
class Catalogue:
    entries: tuple[CatalogueEntry, ...] = ()
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    edition: str = ""
    """Changes when an upgrade of jetspec may have brought another draft, or lifted a refusal."""

    problems: tuple[Finding, ...] = ()
    """Errors in the operator's files. A file with one is left out."""

    def find(self, served: ModelReport) -> list[Match]:
        """Return one match for each draft, the sure ones first."""
        # Matched apart, or a sure match in the operator's files would hide the published drafts.
        own = self._match([each for each in self.entries if each.is_operators], served)
        published = self._match([each for each in self.entries if not each.is_operators], served)
        first: dict[tuple[str, str | None], Match] = {}
        for match in sorted([*own, *published], key=lambda match: not match.is_sure):
            first.setdefault((match.entry.method, match.entry.model), match)
        return list(first.values())

    def _match(self, entries: list[CatalogueEntry], served: ModelReport) -> list[Match]:
        targets = {target for entry in entries for target in entry.targets}
        found, is_sure = _recognise(served, targets, self.shapes)
        return [Match(entry, is_sure) for entry in entries if found.intersection(entry.targets)]


def _recognise(
    served: ModelReport, targets: set[str], shapes: Mapping[str, Shape]
) -> tuple[set[str], bool]:
    """Return the targets that the served model may be, and whether that is sure."""
    shape, card = served.config and served.config.shape, served.card
    fitting = {each for each in targets if not shape or shapes.get(each, shape) == shape}
    lineage = [served.model, card.base_model] if card else [served.model]
    names = lineage if card and card.is_quantized else [served.model]
    named = {each for each in targets for name in names if _join(each) in _list_spellings(name)}
    if named:
        return named & fitting or named, bool(named & fitting)
    if any(_is_base_model(name, fitting) for name in names):
        return set(), False
    same_shape = {
        each
        for each in fitting
        if shape and each in shapes and not any(_is_other_release(name, each) for name in names)
    }
    return _find_in_names(lineage, fitting) or same_shape, False


def _shorten(model: str) -> str:
    """Return a repository's or a folder's name, without its owner or its path."""
    cached = re.search(r"models--[^/]+?--([^/]+)", model)
    return (cached[1] if cached else model.rstrip("/").rpartition("/")[2]).lower()


@lru_cache(maxsize=512)
def _split(model: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[a-z0-9]+", _shorten(model)))


def _join(model: str) -> str:
    return "".join(_split(model))


@lru_cache(maxsize=16)
def _list_spellings(model: str) -> frozenset[str]:
    """Return the name with and without its leading publishers and trailing build words."""
    words = _split(model)
    start, end = 0, len(words)
    while start < end and words[start] in _PUBLISHERS:
        start += 1
    while start < end and _BUILD_WORD.fullmatch(words[end - 1]):
        end -= 1
    spans = ((i, j) for i in range(start + 1) for j in range(end, len(words) + 1))
    return frozenset("".join(words[i:j]) for i, j in spans) - {""}


def _is_base_model(model: str, targets: Collection[str]) -> bool:
    """Return whether the name says "base", or is a target's without its "instruct"."""
    untuned = {
        "".join(words[:at])
        for words in map(_split, targets)
        for at, word in enumerate(words)
        if word in _TUNED_WORDS
    }
    return bool(_BASE_WORDS.intersection(_split(model)) or untuned & _list_spellings(model))


def _find_in_names(models: list[str], targets: Collection[str]) -> set[str]:
    """Return the longest of the targets that appear, as whole words, in one of the names."""
    parts = {
        "".join(words[i:j])
        for words in map(_split, models)
        for i in range(len(words))
        for j in range(i + 1, len(words) + 1)
    }
    found = {each: len(_join(each)) for each in targets if _join(each) in parts}
    return {each for each, length in found.items() if length == max(found.values())}


def _is_other_release(model: str, target: str) -> bool:
    """Return whether the name has the target's family and other numbers.

    Llama-3-8B has the shape of Llama-3.1-8B, but does not suit its drafts.
    """
    name, family = _shorten(model), re.split(r"[^a-z]", _shorten(target))[0]
    if family not in name or not _SIZE.search(name):
        return False
    return not _list_numbers(name) <= _list_numbers(_shorten(target))


def _list_numbers(name: str) -> set[str]:
    words = re.findall(r"\d+\.\d+|[a-z]+\d+\.\d+|[a-z0-9]+", name)
    kept = (word for word in words if not re.fullmatch(rf"{_BUILD_WORD.pattern}|v[\d.]+", word))
    return set(re.findall(r"\d+(?:\.\d+)?b?", " ".join(kept)))
