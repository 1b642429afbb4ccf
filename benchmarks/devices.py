"""Seeded, simulated devices for the depth search. It knows nothing of the search's model.

A step's cost has a fixed part, a curve, jumps where a kernel gets wider, and a quirk at each depth.
Answers are played out token by token, some easy and some hard, and end mid-draft. A trial sees 16
requests through noisy timing; the truth is 64 other requests with exact timing.
"""

import random
from dataclasses import dataclass
from statistics import median

DEPTHS = range(1, 17)
ANSWER_TOKENS = 128

# For each token of an answer: how long a draft from there can be, and how much of it is right.
Answer = list[tuple[int, int]]


@dataclass(frozen=True)
class Trial:
    throughput_gain: float
    tpot_drop: float
    prefill_fraction: float
    drafts: int
    draft_tokens: int
    accepted_per_position: tuple[int, ...]
    generated_tokens: int
    requests: int

    @property
    def acceptance(self) -> float:
        return sum(self.accepted_per_position) / max(self.draft_tokens, 1)


@dataclass(frozen=True)
class Device:
    seed: int
    method: str
    start: int
    step_costs: tuple[float, ...]
    """By drafted tokens, from none to 16, in plain steps."""

    prefill: float
    noise: float
    sample: list[Answer]
    traffic: list[Answer]

    def measure(self, depth: int) -> Trial:
        baseline_error = random.Random(f"{self.seed}/baseline").gauss(1, self.noise)
        error = random.Random(f"{self.seed}/{depth}").gauss(1, self.noise)
        return self._play(self.sample, depth, error / baseline_error)

    def find_truth(self, depth: int) -> Trial:
        return self._play(self.traffic, depth, 1.0)

    def _play(self, answers: list[Answer], depth: int, error: float) -> Trial:
        drafts = draft_tokens = 0
        accepted = [0] * depth
        times = []
        for answer in answers:
            done, time = 1, 0.0
            while done < ANSWER_TOKENS:
                offered, right = answer[done]
                width = min(offered, depth)
                drafts += width > 0
                draft_tokens += width
                for position in range(min(right, width)):
                    accepted[position] += 1
                done += 1 + min(right, width)
                time += self.step_costs[width]
            times.append(time * error)
        decode, plain = sum(times) / len(times), ANSWER_TOKENS - 1
        prefill = self.prefill * error
        return Trial(
            throughput_gain=(self.prefill + plain) / (prefill + decode) - 1,
            tpot_drop=1 - median(times) / plain,
            prefill_fraction=prefill / (prefill + decode),
            drafts=drafts,
            draft_tokens=draft_tokens,
            accepted_per_position=tuple(accepted),
            generated_tokens=ANSWER_TOKENS * len(answers),
            requests=len(answers),
        )


def make_device(seed: int) -> Device:
    chance = random.Random(seed)
    method = chance.choices(["head", "draft_model", "ngram"], [55, 20, 25])[0]
    if method == "ngram":
        copied, novel = chance.uniform(5, 40), chance.uniform(2, 14)
        answers = [_write_copying_answer(chance, copied, novel) for _ in range(80)]
    else:
        first = chance.uniform(0.55, 0.93)
        fade = chance.uniform(0.93, 1.0) if method == "head" else 1.0
        answers = [_write_drafted_answer(chance, first, fade) for _ in range(80)]
    return Device(
        seed=seed,
        method=method,
        start=chance.choice([3, 5]),
        step_costs=_draw_step_costs(chance, method),
        prefill=ANSWER_TOKENS * chance.uniform(0.01, 0.2),
        noise=chance.uniform(0.005, 0.025),
        sample=answers[:16],
        traffic=answers[16:],
    )


def _draw_step_costs(chance: random.Random, method: str) -> tuple[float, ...]:
    low, high = {"head": (0.03, 0.2), "draft_model": (0.1, 0.45), "ngram": (0.01, 0.2)}[method]
    slope, fixed, curve = (
        chance.uniform(low, high),
        chance.uniform(0, 0.3),
        chance.uniform(0.75, 1.3),
    )
    jumps = {width: chance.uniform(0.03, 0.25) for width in (4, 8, 16) if chance.random() < 0.5}
    costs = [chance.uniform(1.0, 1.06)]
    for width in DEPTHS:
        smooth = 1 + fixed + slope * 4 * (width / 4) ** curve
        jump = sum(size for at, size in jumps.items() if width >= at)
        costs.append((smooth + jump) * chance.gauss(1, 0.01))
    return tuple(costs)


def _write_drafted_answer(chance: random.Random, first: float, fade: float) -> Answer:
    """A draft is right while each token is easier than the drafter's skill that far ahead."""
    skill = min(0.98, max(0.2, chance.gauss(first, 0.07)))
    hardness = [chance.random() for _ in range(ANSWER_TOKENS + max(DEPTHS))]
    answer = []
    for at in range(ANSWER_TOKENS):
        right = 0
        while right < max(DEPTHS) and hardness[at + right] < skill * fade**right:
            right += 1
        answer.append((max(DEPTHS), right))
    return answer


def _write_copying_answer(chance: random.Random, copied: float, novel: float) -> Answer:
    """Copied runs, found after their second token, between new text with a few false matches."""
    answer: Answer = []
    while len(answer) < ANSWER_TOKENS:
        for _ in range(1 + int(chance.expovariate(1 / novel))):
            false_match = chance.random() < 0.12
            answer.append((chance.randint(1, 24), chance.randint(0, 1)) if false_match else (0, 0))
        run = 3 + int(chance.expovariate(1 / copied))
        beyond = chance.choice([0, 2, 16, 16])
        answer += [(0, 0), (0, 0)] + [(left + beyond, left) for left in range(run - 2, -1, -1)]
    return answer[:ANSWER_TOKENS]
