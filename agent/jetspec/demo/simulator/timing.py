"""How long the simulated server takes. Pure, so that benchmarks can use it with no process.

Costs are in plain decoding steps. With `others` more requests in the batch, and `context` in
thousands of tokens, a step costs

    1 + batch_cost * others + context_cost * context * (others + 1)

and a step with speculation on costs this much more, from the draft's own fields:

    fixed_cost + drafted * (cost + load_penalty * others + context_cost * context)
"""

from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import Any


@dataclass(frozen=True)
class DraftProfile:
    """A method or a draft model."""

    acceptance: float | list[float] = field(default_factory=lambda: [0.72, 0.72, 0.72, 0.9])
    """The chance of a token once those before it were accepted; a list's last value goes on.

    By default the depth search has no cause to leave 3 or 5, so a passing run is one restart.
    """

    fixed_cost: float = 0.0
    cost: float = 0.12
    load_penalty: float = 0.01
    context_cost: float = 0.0
    first_token_cost: float = 0.0
    first_token_cost_per_depth: float = 0.0
    quantized_head: float = 0.5
    """The share of `cost` that is left with draft_lm_head_quantization. It is an assumption."""

    drafting: float = 1.0
    """The share of steps in which it finds something to draft."""

    unseen: float = 1.0
    """The share of `drafting` that is left on a prompt that this process has not yet answered."""

    lookup: bool = False
    """Really look n-grams up in the text, in place of `acceptance` and `drafting`."""

    memory: float = 0.03
    """The share that its weights take from the KV cache."""

    window: int = 0
    """The server's context length is lowered to it."""

    def list_survival(self, depth: int) -> list[float]:
        """Return, for each position of a draft, the chance that it and all before are accepted."""
        chances = self.acceptance if isinstance(self.acceptance, list) else [self.acceptance]
        return list(accumulate((chances + chances[-1:] * depth)[:depth], mul))


NO_DRAFT = DraftProfile()
"""For a depth of 0, at which none of its fields count."""


@dataclass(frozen=True)
class Timing:
    """A model on a machine. A `depth` of 0 is no speculation, and every time is in ms."""

    step_ms: float = 2.5
    prefill_ms: float = 2.0
    prefill_ms_per_token: float = 0.01
    batch_cost: float = 0.04
    context_cost: float = 0.0

    def time_first_token(
        self, uncached: int, draft: DraftProfile = NO_DRAFT, depth: int = 0
    ) -> float:
        delay = draft.first_token_cost + draft.first_token_cost_per_depth * depth if depth else 0.0
        return self.prefill_ms + self.prefill_ms_per_token * uncached + self.step_ms * delay

    def time_step(
        self,
        context: float,
        batch: int = 1,
        draft: DraftProfile = NO_DRAFT,
        depth: int = 0,
        drafted: float | None = None,
    ) -> float:
        """Return the time of a step that checks `drafted` tokens, by default the whole depth."""
        others, thousands = batch - 1, context / 1000
        cost = 1 + self.batch_cost * others + self.context_cost * thousands * batch
        if depth:
            each = draft.cost + draft.load_penalty * others + draft.context_cost * thousands
            cost += draft.fixed_cost + each * (depth if drafted is None else drafted)
        return self.step_ms * cost

    def time_request(
        self,
        prompt: int,
        answer: int,
        cached: int = 0,
        batch: int = 1,
        draft: DraftProfile = NO_DRAFT,
        depth: int = 0,
        filler: bool = False,
    ) -> float:
        """Return the expected time of a whole request, from its lengths in tokens.

        With `filler`, a step that finds nothing to draft still pays for the whole depth.
        """
        tokens_a_step = 1 + draft.drafting * sum(draft.list_survival(depth))
        drafted = depth * (1 if filler else draft.drafting)
        step = self.time_step(prompt + answer / 2, batch, draft, depth, drafted)
        first = self.time_first_token(prompt - cached, draft, depth)
        return first + step * (answer - 1) / tokens_a_step


def count_cached(shared: int, prompt: int, block_size: int, drops_block: bool = False) -> int:
    """Return a prompt's cached tokens, if it begins with `shared` tokens of an earlier one.

    Only whole blocks count, and the last token is always computed.
    """
    return max(0, min(shared, prompt - 1) // block_size - drops_block) * block_size


def _on_h100(fixed: float, cost: float, first: float, per_depth: float) -> dict[str, float]:
    return {
        "fixed_cost": fixed,
        "cost": cost,
        "load_penalty": 0.001,
        "first_token_cost": first,
        "first_token_cost_per_depth": per_depth,
    }


H100: dict[str, Any] = {
    "version": "0.26.0",
    "step_ms": 20.3,
    "prefill_ms": 28.0,
    "prefill_ms_per_token": 0.04,
    "batch_cost": 0.0015,
    "drafts": {
        "eagle3": _on_h100(0.02, 0.047, 0.68, 0.083),
        "draft_model": _on_h100(0.145, 0.16, 0.02, 0.16),
        # It turns asynchronous scheduling off, which costs every step, with a draft or without.
        "ngram": _on_h100(0.16, 0.0, 0.0, 0.0),
    },
}
"""A profile fitted to tests/recordings/h100: a 27B model, with requests sent back to back."""
