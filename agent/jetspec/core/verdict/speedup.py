"""How tokens a step, the cost of a step and prefill make up a speed-up over no speculation.

    decoding speed-up = tokens a step / cost of a step, in plain steps
    request time      = prefill + plain decoding time / decoding speed-up

The ceiling on a gain, the depth prediction, the live gain and `Regressed` all use these.
"""


def decoding_speedup(tokens_per_step: float, step_cost: float) -> float:
    return tokens_per_step / step_cost


def request_speedup(decoding: float, plain_prefill: float) -> float:
    """Return the speed-up of whole requests, given prefill's share of a plain request's time."""
    return 1 / (plain_prefill + (1 - plain_prefill) / decoding)


def served_speedup(decoding: float, prefill_fraction: float, first_token: float = 1.0) -> float:
    """Return the same, given prefill's share of the time that requests took with the change.

    `first_token` is how many times sooner the first token comes.
    """
    return prefill_fraction * first_token + (1 - prefill_fraction) * decoding


def infer_step_cost(tokens_per_step: float, speedup: float, plain_prefill: float) -> float:
    """Return the mean cost of a step, in plain steps, that explains a measured request speed-up."""
    return tokens_per_step * (1 / speedup - plain_prefill) / (1 - plain_prefill)
