"""vLLM's counters: the one type for a reading of them, and for the rise between two readings."""

from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import Any, NamedTuple

LEAST_DECODED = 16
"""Tokens in a slice. Fewer give too rough a time for a step."""


class Usage(NamedTuple):
    """The counters since vLLM started, or their rise between two readings, which is a slice.

    Times are summed over requests, so two at once count twice. It is stored as a JSON array, so a
    new field goes last.
    """

    seconds: float = 0.0
    """Between the two readings, idle time included."""

    requests: float = 0
    prompt_tokens: float = 0
    cached_tokens: float = 0
    generated_tokens: float = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    iterations: float = 0
    """Of the engine, each of which serves its whole batch. 0: the server does not say."""

    drafts: float = 0
    draft_tokens: float = 0
    accepted_tokens: float = 0
    accepted_per_position: tuple[float, ...] = ()
    refused: float = 0
    """Requests that got an HTTP error. They are not among `requests`."""

    @property
    def decoded(self) -> float:
        """Tokens that came from decoding: each request's first comes from its prefill."""
        return max(self.generated_tokens - self.requests, 0)

    @property
    def steps(self) -> float:
        """Decoding steps, with a draft or without."""
        return max(self.decoded - self.accepted_tokens, self.drafts)

    @property
    def tokens_per_step(self) -> float:
        return max(self.decoded / self.steps, 1.0) if self.steps else 1.0

    @property
    def drafted_per_step(self) -> float:
        return self.draft_tokens / self.steps if self.steps else 0.0

    @property
    def acceptance_rate(self) -> float:
        return self.accepted_tokens / self.draft_tokens if self.draft_tokens else 0.0

    @property
    def acceptance_per_position(self) -> tuple[float, ...]:
        """The share of drafts that were accepted as far as each position."""
        return tuple(n / self.drafts for n in self.accepted_per_position) if self.drafts else ()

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
        return (self.prompt_tokens + self.generated_tokens / 2) / max(self.requests, 1)

    @property
    def cached(self) -> float:
        """A request's tokens that were in the prefix cache, on average."""
        return self.cached_tokens / max(self.requests, 1)

    @property
    def uncached(self) -> float:
        return max(self.prompt_tokens - self.cached_tokens, 0) / max(self.requests, 1)

    @property
    def step_seconds(self) -> float:
        return self.decode_seconds / self.steps if self.is_timed else 0.0

    @property
    def prefill_fraction(self) -> float:
        """Time to first token, as a share of all request time."""
        waiting = max(self.prefill_seconds, 0.0)
        return waiting / (waiting + self.decode_seconds) if self.decode_seconds > 0 else 0.0

    @property
    def is_timed(self) -> bool:
        return self.requests >= 1 and self.steps > 0 and self.decode_seconds > 0

    def is_slice(self, least_seconds: float) -> bool:
        return self.is_timed and self.decoded >= LEAST_DECODED and self.seconds >= least_seconds

    def minus(self, other: "Usage") -> "Usage":
        return _combine([self, other], lambda pair: pair[0] - pair[1])

    def times(self, factor: float) -> "Usage":
        return _combine([self], lambda column: column[0] * factor)


def add_usage(parts: Iterable[Usage]) -> Usage:
    return _combine(list(parts) or [Usage()], sum)


def find_own_part(rise: Usage, tokens: int, prompt_tokens: int) -> Usage:
    """Return one request's part of the rise that was seen while it ran; exact if it ran alone."""
    share = tokens / max(rise.generated_tokens, tokens, 1)
    return rise.times(share)._replace(
        seconds=0.0, requests=1, generated_tokens=tokens, prompt_tokens=prompt_tokens
    )


def _combine(parts: list[Usage], merge: Callable[[tuple[float, ...]], float]) -> Usage:
    """Apply `merge` to each counter's values across `parts`."""
    *counters, positions, refused = zip(*parts, strict=True)
    merged: list[Any] = [round(merge(column), 4) for column in counters]
    merged.append(tuple(round(merge(each), 4) for each in zip_longest(*positions, fillvalue=0)))
    merged.append(round(merge(refused), 4))
    return Usage(*merged)
