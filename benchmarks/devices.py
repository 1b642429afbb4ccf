"""Seeded, simulated devices for the search. They know nothing of the search's model.

A step's cost has a fixed part, a curve, jumps where a kernel gets wider, and a quirk at each depth.
Answers are played out token by token, some easy and some hard, and end mid-draft. A trial sees 16
requests through noisy timing; the truth is 64 other requests with exact timing. The drafts of one
device share a workload, and each has its own skill and costs, so any of them may be the fastest.
"""

import random
from dataclasses import dataclass, replace
from statistics import median

from jetspec.demo.simulator import releases

DEPTHS = range(1, 17)
ANSWER_TOKENS = 128
METHODS = ("mtp", "eagle3", "dflash", "dspark", "draft_model", "ngram")
BLOCKS = {"dflash": 15, "dspark": 7}
RELEASES = ("0.20.2", "0.24.0", "0.27.1", "0.32.0", "0.33.0", "0.34.0", "0.36.0")
QUANTIZED_COST = 0.6
"""Assumed: what is left, with a quantized head, of the time that drafting adds to a step. It makes
a typical head 15% faster at depth 3, the middle of what was reported for the key's forerunners."""

HEADS_THAT_FAIL = 0.15
"""Assumed: the checkpoints whose config does not show that their head cannot be quantized."""

# What a drafted token costs, and what drafting at all costs, in plain steps.
_COSTS = {
    "mtp": ((0.03, 0.2), (0, 0.3)),
    "eagle3": ((0.03, 0.2), (0, 0.3)),
    "dflash": ((0.01, 0.1), (0.1, 0.5)),
    "dspark": ((0.02, 0.12), (0.1, 0.5)),
    "draft_model": ((0.1, 0.45), (0, 0.3)),
    "ngram": ((0.01, 0.2), (0, 0.3)),
}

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
    first_token: float = 0.0
    """In plain steps."""

    @property
    def acceptance(self) -> float:
        return sum(self.accepted_per_position) / max(self.draft_tokens, 1)


@dataclass(frozen=True)
class Drafter:
    """One method on one device."""

    seed: str
    method: str
    step_costs: tuple[float, ...]
    """By drafted tokens, from none to 16, in plain steps."""

    prefill: float
    noise: float
    sample: list[Answer]
    traffic: list[Answer]
    fails_from: int
    """It does not start at this depth or above."""

    ceiling: int = max(DEPTHS)
    """vLLM's release rejects a greater depth; 0 if it lacks the method."""

    fills: bool = False
    """A step with no match is filled with tokens that are rejected."""

    quantized: "Drafter | None" = None
    """The same with a quantized head, if that starts."""

    @property
    def depths(self) -> range:
        return range(1, min(min(BLOCKS.get(self.method, 99), self.ceiling) + 1, self.fails_from))

    def measure(self, depth: int) -> Trial:
        baseline_error = random.Random(f"{self.seed}/baseline").gauss(1, self.noise)
        error = random.Random(f"{self.seed}/{self.method}/{depth}").gauss(1, self.noise)
        return self._play(self.sample, depth, error / baseline_error)

    def find_truth(self, depth: int) -> Trial:
        return self._play(self.traffic, depth, 1.0)

    def _play(self, answers: list[Answer], depth: int, error: float) -> Trial:
        drafts = draft_tokens = 0
        ended_at = [0] * (depth + 1)
        times = []
        for answer in answers:
            done, time = 1, 0.0
            while done < ANSWER_TOKENS:
                offered, right = answer[done]
                width = offered if offered < depth else depth
                taken = right if right < width else width
                width = depth if self.fills else width
                drafts += width > 0
                draft_tokens += width
                ended_at[taken] += 1
                done += 1 + taken
                time += self.step_costs[width]
            times.append(time * error)
        decode, plain = sum(times) / len(times), ANSWER_TOKENS - 1
        # As on an H100, a whole model writes its first draft before the first token is sent.
        first = self.prefill + (self.step_costs[depth] - 1) * (self.method == "draft_model")
        prefill = first * error
        return Trial(
            throughput_gain=(self.prefill + plain) / (prefill + decode) - 1,
            tpot_drop=1 - median(times) / plain,
            prefill_fraction=prefill / (prefill + decode),
            drafts=drafts,
            draft_tokens=draft_tokens,
            accepted_per_position=tuple(sum(ended_at[at:]) for at in range(1, depth + 1)),
            generated_tokens=ANSWER_TOKENS * len(answers),
            requests=len(answers),
            first_token=first,
        )


@dataclass(frozen=True)
class Device:
    board: str
    drafters: dict[str, Drafter]
    """Every device can run ngram. Where that is not one of its methods, little is copied."""

    ngram_ceiling: float
    needs_whole_share: bool = False
    """No draft starts at the lowered share."""

    version: str = "0.32.0"


def make_device(seed: int, count: int) -> Device:
    """It offers `count` methods."""
    chance = random.Random(f"{seed}/{count}")
    methods = chance.sample(METHODS, count)
    ease, prefill = chance.uniform(0.6, 0.88), ANSWER_TOKENS * chance.uniform(0.01, 0.2)
    noise, drafters = chance.uniform(0.005, 0.025), {}
    # A prompt that is hard for one draft is hard for the others.
    prompts = [chance.gauss(0, 0.07) for _ in range(80)]
    for method in dict.fromkeys([*methods, "ngram"]):
        if method == "ngram":
            runs = ((5, 40), (2, 14)) if method in methods else ((0.5, 2), (20, 60))
            copied, novel = (chance.uniform(*each) for each in runs)
            answers = [_write_copying_answer(chance, copied, novel) for _ in range(80)]
        else:
            first = min(0.95, chance.gauss(ease, 0.06))
            fade = 1.0 if method == "draft_model" else chance.uniform(0.93, 1.0)
            answers = [_write_drafted_answer(chance, first + each, fade) for each in prompts]
        fails_from = chance.choices([1, chance.randint(7, 16), 99], [8, 8, 84])[0]
        costs = _draw_step_costs(chance, method)
        drafters[method] = Drafter(
            str(seed), method, costs, prefill, noise, answers[:16], answers[16:], fails_from
        )
    ceiling = _find_ceiling(drafters["ngram"].sample, prefill)
    return Device(chance.choice(["thor", "orin-agx"]), drafters, ceiling, chance.random() < 0.08)


def give_release(device: Device, seed: int, version: str | None = None) -> Device:
    """Return the device with the limits of a release of vLLM: this one, or one drawn for it."""
    chance = random.Random(f"{seed}/release")
    drawn, can_quantize = chance.choice(RELEASES), chance.random() >= HEADS_THAT_FAIL
    version = version or drawn
    release, drafters = tuple(map(int, version.split(".")[:2])), {}
    for method, drafter in device.drafters.items():
        configs = ({"method": method, "num_speculative_tokens": depth} for depth in DEPTHS)
        ceiling = sum(releases.count_step_budget(release, each, 256, 2048) > 0 for each in configs)
        drafter = replace(
            drafter,
            ceiling=ceiling * (method in releases.list_methods(release)),
            fills=releases.drafts_filler(release, method),
        )
        if method == "mtp" and can_quantize and releases.has_key(release, releases.QUANTIZED_HEAD):
            plain = drafter.step_costs[0]
            costs = tuple(plain + (each - plain) * QUANTIZED_COST for each in drafter.step_costs)
            drafter = replace(drafter, quantized=replace(drafter, step_costs=costs))
        drafters[method] = drafter
    return replace(device, drafters=drafters, version=version)


def _find_ceiling(answers: list[Answer], prefill: float) -> float:
    """As the benchmark finds it: a token is free if it has followed the one before it already."""
    unforeseen = sum(
        not (answer[at][1] or (at + 1 < ANSWER_TOKENS and answer[at + 1][1]))
        for answer in answers
        for at in range(1, ANSWER_TOKENS)
    )
    return (prefill + ANSWER_TOKENS - 1) / (prefill + unforeseen / len(answers)) - 1


def _draw_step_costs(chance: random.Random, method: str) -> tuple[float, ...]:
    slope, fixed = (chance.uniform(*each) for each in _COSTS[method])
    curve = chance.uniform(0.75, 1.3)
    jumps = {width: chance.uniform(0.03, 0.25) for width in (4, 8, 16) if chance.random() < 0.5}
    costs = [chance.uniform(1.0, 1.06)]
    for width in DEPTHS:
        smooth = 1 + fixed + slope * 4 * (width / 4) ** curve
        jump = sum(size for at, size in jumps.items() if width >= at)
        costs.append((smooth + jump) * chance.gauss(1, 0.01))
    return tuple(costs)


def _write_drafted_answer(chance: random.Random, first: float, fade: float) -> Answer:
    """A draft is right while each token is easier than the drafter's skill that far ahead."""
    skill = min(0.98, max(0.2, first))
    hardness = [chance.random() for _ in range(ANSWER_TOKENS + max(DEPTHS))]
    skills, answer = [skill * fade**ahead for ahead in range(len(DEPTHS))], []
    for at in range(ANSWER_TOKENS):
        right = 0
        while right < len(skills) and hardness[at + right] < skills[right]:
            right += 1
        answer.append((len(skills), right))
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
