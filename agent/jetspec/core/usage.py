"""What vLLM's counters say of the requests that it served, with no request of ours."""

from collections.abc import Iterable
from typing import NamedTuple

LEAST_DECODED = 16
"""Tokens in a slice. Fewer give too rough a time for a step."""


class Usage(NamedTuple):
    """The counters since vLLM started, or their rise between two looks, which is a slice.

    Times are summed over requests, so two at once count twice.
    """

    seconds: float = 0.0
    """Between the two looks, idle time included."""

    requests: float = 0
    prompt_tokens: float = 0
    cached_tokens: float = 0
    tokens: float = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    iterations: float = 0
    """Of the engine, each of which serves its whole batch. 0: the server does not say."""

    drafts: float = 0
    draft_tokens: float = 0
    accepted: float = 0

    @property
    def decoded(self) -> float:
        """Each request's first token comes from its prefill."""
        return max(self.tokens - self.requests, 0)

    @property
    def steps(self) -> float:
        return max(self.decoded - self.accepted, self.drafts)

    @property
    def tokens_per_step(self) -> float:
        return max(self.decoded / self.steps, 1.0) if self.steps else 1.0

    @property
    def drafted_per_step(self) -> float:
        return self.draft_tokens / self.steps if self.steps else 0.0

    @property
    def batch(self) -> float:
        """How many requests were served at once, on average."""
        if self.iterations:
            return max((self.steps + self.requests) / self.iterations, 1.0)
        busy = self.prefill_seconds + self.decode_seconds
        return max(busy / self.seconds, 1.0) if self.seconds else 1.0

    @property
    def context(self) -> float:
        """The tokens that a step reads, on average."""
        return (self.prompt_tokens + self.tokens / 2) / max(self.requests, 1)

    @property
    def is_timed(self) -> bool:
        return self.requests >= 1 and self.steps > 0 and self.decode_seconds > 0

    def is_slice(self, least_seconds: float) -> bool:
        return self.is_timed and self.decoded >= LEAST_DECODED and self.seconds >= least_seconds

    def minus(self, other: "Usage") -> "Usage":
        return Usage(*(round(mine - its, 4) for mine, its in zip(self, other, strict=True)))


def add_usage(parts: Iterable[Usage]) -> Usage:
    return Usage(*(round(sum(column), 4) for column in zip(*parts, strict=True)))


def find_own_part(rise: Usage, tokens: int, prompt_tokens: int) -> Usage:
    """One request's part of the rise that was seen while it ran; exact if it ran alone."""
    share = tokens / max(rise.tokens, tokens, 1)
    part = Usage(*(each * share for each in rise))
    return part._replace(seconds=0.0, requests=1, tokens=tokens, prompt_tokens=prompt_tokens)
