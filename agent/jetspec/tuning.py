"""The two settings of vLLM that jetspec changes."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

WEIGHTLESS_METHODS = frozenset({"ngram", "ngram_gpu", "suffix"})
BATCH_LIMIT = "num_speculative_tokens_per_batch_size"


def digest(*parts: object) -> str:
    """A short, stable name for JSON-like values."""
    text = json.dumps(parts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def is_path(model: str) -> bool:
    """Return whether a model is named by its folder, and not by an id on the hub."""
    return model.startswith(("/", "."))


def loads_weights(method: str | None) -> bool:
    return method not in WEIGHTLESS_METHODS


@dataclass(frozen=True)
class Tuning:
    speculative: dict[str, Any] | None = None
    """The value of --speculative-config; None is no speculation."""

    share: float | None = None
    """The value of --gpu-memory-utilization; None leaves it as the unit has it."""

    @property
    def token(self) -> str:
        return digest(self.speculative, self.share)

    @property
    def method(self) -> str | None:
        return (self.speculative or {}).get("method")

    @property
    def model(self) -> str | None:
        return (self.speculative or {}).get("model")

    @property
    def depth(self) -> int | None:
        return (self.speculative or {}).get("num_speculative_tokens")

    @property
    def most_batch(self) -> int | None:
        """The largest batch in which it drafts; None if there is no limit, or it is malformed."""
        try:
            ranges = (self.speculative or {})[BATCH_LIMIT]
            return max(int(most) for _, most, depth in ranges if depth)
        except (KeyError, TypeError, ValueError):
            return None

    def describe(self, beside: "Tuning | None" = None) -> str:
        """Name the command, with as much detail as tells it from the one `beside` it."""
        if self.speculative is None:
            return "no speculation" + (
                f" at --gpu-memory-utilization {self.share:g}" if self.share else ""
            )
        name = self.method or "speculation"
        name = f"{name} with {count(self.depth, 'token')}" if self.depth else name
        if beside is None or beside == self or beside.describe() != name:
            return name
        if beside.model != self.model:
            return f"{name} from {self.model or 'the served model'}"
        if beside.speculative != self.speculative:
            return f"{name} as {json.dumps(self.speculative)}"
        return f"{name} at --gpu-memory-utilization {self.share or 'unset'}"
