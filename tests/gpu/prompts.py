"""The cases' traffic, in the toy models' words, each of which is one token."""

import json
import random

from jetspec.bench.prompts import load_built_in
from tests.gpu.client import Traffic


class Prompts:
    def __init__(self, words_file):
        self._cycle, self._others = json.loads(words_file.read_text())

    def load_built_in(self):
        return Traffic(tuple(prompt.messages[-1]["content"] for prompt in load_built_in()))

    def write_fresh(self, words=100, shared=0, count=12, **options):
        """Return questions whose answers repeat nothing of them, and together cover the cycle."""
        chance = random.Random(words)
        questions = (
            " ".join([*chance.choices(self._others, k=words), self._cycle[start]])
            for start in self._list_starts(count)
        )
        system = " ".join(chance.choices(self._others, k=shared))
        return Traffic(tuple(questions), system, **options)

    def write_copying(self, count=12):
        """Return questions that hold their own answers, as a text to be edited does."""
        twice = self._cycle * 2
        runs = (twice[start : start + 48] for start in self._list_starts(count))
        return Traffic(tuple(" ".join(["Copy:", *run, "Begin:", *run[:2]]) for run in runs))

    def _list_starts(self, count):
        return [number * len(self._cycle) // count for number in range(count)]
