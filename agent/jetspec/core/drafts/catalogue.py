"""The published drafts and the operator's own, and which of them are for a served model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jetspec.core.drafts.recognition import recognise
from jetspec.core.facts import ModelReport, Shape
from jetspec.reasons import Finding

USUAL_RANK = 2


@dataclass(frozen=True)
class Entry:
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
    entry: Entry
    doubt: str | None = None
    """Why the served model may not be the one that the draft was made for."""


@dataclass(frozen=True)
class Catalogue:
    entries: tuple[Entry, ...] = ()
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    edition: str = ""
    """Changes when an upgrade of jetspec may have brought another draft, or lifted a refusal."""

    problems: tuple[Finding, ...] = ()
    """With the operator's files, which are then left out."""

    def find(self, served: ModelReport) -> list[Match]:
        """Each draft once, from the first entry that lists it; the sure matches first."""
        # The operator's names must not hide the published drafts for the same model.
        own = self._match([each for each in self.entries if each.is_operators], served)
        published = self._match([each for each in self.entries if not each.is_operators], served)
        first: dict[tuple[str, str | None], Match] = {}
        for match in sorted([*own, *published], key=lambda match: match.doubt is not None):
            first.setdefault((match.entry.method, match.entry.model), match)
        return list(first.values())

    def _match(self, entries: list[Entry], served: ModelReport) -> list[Match]:
        targets = dict.fromkeys(target for entry in entries for target in entry.targets)
        doubts = recognise(served, targets, self.shapes)
        return [
            Match(entry, doubts[target])
            for entry in entries
            for target in entry.targets
            if target in doubts
        ]
