"""Seeded clients of a simulated server, as its counters would show them."""

import random
from dataclasses import dataclass

from jetspec.bench.sampling import SamplePlan
from jetspec.bench.summary import add_traffic
from jetspec.config.model import Verify, Workload
from jetspec.core.usage import Usage, add_usage
from jetspec.core.verdict.measurement import Measurement

VERIFY = Verify()
DEPTH = 3
STEP, PREFILL, PREFILL_A_TOKEN = 0.03, 0.04, 0.0004
HEAD_PREFILL = 1.04
CONTEXT_OF_A_STEP = 8000
"""Tokens of context that take as long as the rest of a step."""

BATCH_COST = 0.08
STEP_COST = 1.4
"""A drafting step's time over a plain one's."""

NOISE = 0.03
YIELD_SPREAD = 0.15
"""How much requests differ in the tokens that a step yields."""

SLICE_SECONDS = VERIFY.watch_interval / 4
BUDGET_SECONDS = 900


@dataclass(frozen=True)
class Clients:
    prompt_tokens: float = 300
    """The median. A sixth of the prompts are 2.2 times as long, or longer."""

    bursts: float = 0.2
    """The share of the time in which 2 to 4 requests run at once."""

    neighbour: float = 0.3
    """The share of the time in which another process slows the server by 20% to 100%."""

    every_seconds: float = 5.0


class Server:
    def __init__(self, clients, chance, tokens_per_step=None):
        self.clients, self.chance, self.tokens_per_step = clients, chance, tokens_per_step
        self._batch, self._slowdown = 1, 1.0

    def serve(self, seconds):
        """The rise of the counters in that time."""
        count = max(1, round(self.chance.gauss(1, 0.3) * seconds / self.clients.every_seconds))
        return add_usage(self._serve_one() for _ in range(count))._replace(seconds=seconds)

    def _serve_one(self):
        chance, clients = self.chance, self.clients
        # A burst, or a neighbour's work, lasts about eight requests.
        if chance.random() < 1 / 8:
            self._batch = chance.randint(2, 4) if chance.random() < clients.bursts else 1
        if chance.random() < 1 / 8:
            self._slowdown = chance.uniform(1.2, 2) if chance.random() < clients.neighbour else 1.0
        prompt = round(clients.prompt_tokens * chance.lognormvariate(0, 0.8))
        tokens = 8 + round(60 * chance.lognormvariate(0, 0.6))
        pace = self._slowdown * chance.lognormvariate(0, NOISE)
        step = STEP * (1 + (prompt + tokens / 2) / CONTEXT_OF_A_STEP)
        step *= pace * (1 + BATCH_COST * (self._batch - 1))
        prefill, steps, drafts = pace * (PREFILL + PREFILL_A_TOKEN * prompt), tokens - 1, 0
        if self.tokens_per_step:
            # Its mean is 1 over a request's steps, so the server's own figure is as given.
            steps /= self.tokens_per_step * chance.lognormvariate(YIELD_SPREAD**2 / 2, YIELD_SPREAD)
            steps = drafts = min(steps, tokens - 1)
            step, prefill = step * STEP_COST, prefill * HEAD_PREFILL
        iterations, accepted = (steps + 1) / self._batch, tokens - 1 - steps
        times = (prefill, step * steps, iterations)
        return Usage(0, 1, prompt, 0, tokens, *times, drafts, drafts * DEPTH, accepted)


def find_yield(clients, gain):
    """The tokens a step at which these clients' throughput truly rises by `gain`."""
    plain = Server(clients, random.Random(0)).serve(20_000 * clients.every_seconds)
    left = (plain.prefill_seconds + plain.decode_seconds) / (1 + gain)
    return STEP_COST * plain.decode_seconds / (left - HEAD_PREFILL * plain.prefill_seconds)


def measure_traffic(server, baseline=None):
    """By the product's own stopping rule."""
    plan, slices = SamplePlan(Workload(), VERIFY, baseline), []
    while not plan.has_enough_traffic(slices, len(slices) * SLICE_SECONDS > BUDGET_SECONDS):
        slices.append(server.serve(SLICE_SECONDS))
    return add_traffic(Measurement(()), slices, any(each.drafts for each in slices))
