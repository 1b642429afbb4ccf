"""Published measurements by depth, as devices for the search. sweeps.json names their sources."""

import json
from dataclasses import dataclass
from pathlib import Path
from statistics import linear_regression

from benchmarks.devices import DEPTHS, Device, Trial

DRAFTS = 1000


@dataclass(frozen=True)
class Sweep:
    """Between two published depths it is interpolated. Beyond them a step takes longer, along the
    straight line through all of them, and yields no more than at the deepest."""

    name: str
    method: str
    survivals: dict[int, list[float]]
    step_seconds: dict[int, float]
    plain_seconds: float
    depths: range = DEPTHS
    fails_from: int = 99

    ceiling = max(DEPTHS)
    prefill = 0.0

    def measure(self, depth: int) -> Trial:
        below = max((each for each in self.survivals if each <= depth), default=None)
        above = min((each for each in self.survivals if each >= depth), default=None)
        near = above or below
        survival = [*self.survivals[near], *[0.0] * depth][:depth]
        slope = linear_regression(*zip(*self.step_seconds.items(), strict=True)).slope
        if below and above and below != above:
            slope = (self.step_seconds[above] - self.step_seconds[below]) / (above - below)
        step = self.step_seconds[near] + slope * (depth - near)
        accepted = tuple(round(DRAFTS * share) for share in survival)
        speed = (1 + sum(survival)) / step * self.plain_seconds
        tokens = DRAFTS + sum(accepted) + 1
        return Trial(speed - 1, 1 - 1 / speed, 0.0, DRAFTS, DRAFTS * depth, accepted, tokens, 1)

    find_truth = measure


def read_sweeps() -> list[tuple[Sweep, Device]]:
    found = []
    for row in json.loads(Path(__file__).with_name("sweeps.json").read_text()):
        survivals = {point["depth"]: _read_survival(point) for point in row["points"]}
        steps = {p["depth"]: (1 + sum(survivals[p["depth"]])) / p["tok_s"] for p in row["points"]}
        estimate = linear_regression(list(steps), list(steps.values())).intercept
        plain = 1 / row["baseline_tok_s"] if row["baseline_tok_s"] else estimate
        sweep = Sweep(row["name"], row["method"], survivals, steps, plain)
        board = row["board"] if row["board"] in ("thor", "orin-agx") else "thor"
        found.append((sweep, Device(board, {sweep.method: sweep}, ngram_ceiling=0.0)))
    return found


def _read_survival(point: dict) -> list[float]:
    """Where only the tokens of a step are published, each position is taken to be as hard."""
    if "accepted_per_position" in point:
        return point["accepted_per_position"]
    positions = range(1, point["depth"] + 1)
    curves = ([(n / 1000) ** position for position in positions] for n in range(1000))
    return min(curves, key=lambda curve: abs(1 + sum(curve) - point["tokens_per_step"]))
