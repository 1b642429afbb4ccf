"""Decoding: how long a step takes, how many tokens it yields, and the faults that strike it.

A step costs `step_ms * (1 + batch_cost * others + drafted * (cost + load_penalty * others))`,
where `others` is the rest of the batch. Each request sleeps to absolute deadlines, so a late
wake-up on a busy machine is made good by the next step.
"""

import itertools
import os
import random
import threading
import time
import zlib
from collections.abc import Callable, Collection, Generator, Sequence

from jetspec.demo.simulator import logs, text
from jetspec.demo.simulator.launch import Startup
from jetspec.demo.simulator.metrics import Counters
from jetspec.demo.simulator.profile import DraftProfile, Fault, ProfileFile

# Stepping by an irrational spreads draws evenly, so that even a short answer shows the profile's
# rates. Two unrelated ones keep drafting and acceptance independent.
_ACCEPTANCE_STRIDE = (5**0.5 - 1) / 2
_DRAFTING_STRIDE = 2**0.5 - 1
_POLL_SECONDS = 0.02
_CACHED_PROMPTS = 4096


class Decoder:
    def __init__(self, launch: Startup, profiles: ProfileFile) -> None:
        self.launch = launch
        self.profiles = profiles
        depth = launch.speculation.depth if launch.speculation else 0
        self.counters = Counters(accepted=[0] * depth)
        self._ready_at = time.monotonic()
        self._lock = threading.Lock()
        self._seats = threading.Semaphore(launch.flags.max_num_seqs)
        self.admissions = threading.Semaphore(launch.flags.max_queued or 1 << 30)
        self._cached: set[int] = set()
        self.tool_requests = itertools.count()

    def find_fault(
        self, *kinds: str, tokens: int = 0, joining: int = 0, features: Collection[str] = ()
    ) -> Fault | None:
        for fault in self.launch.find_faults(self.profiles.current, *kinds):
            if (
                sum(self.counters.finished.values()) >= fault.after_requests
                and time.monotonic() - self._ready_at >= fault.after_seconds
                and (not fault.past_tokens or tokens > fault.past_tokens)
                and self.counters.running + joining >= fault.min_batch
                and fault.feature in (None, *features)
            ):
                return fault
        return None

    def crash_if_due(self, *kinds: str, tokens: int = 0, features: Collection[str] = ()) -> None:
        if fault := self.find_fault(*kinds, tokens=tokens, features=features):
            with self._lock:
                logs.log_engine_death(
                    "torch.AcceleratorError: CUDA error: an illegal memory access was encountered"
                )
                os._exit(fault.exit_code)

    def generate(
        self, prompt: list[str], answer: list[str], cached: int, is_gone: Callable[[], bool]
    ) -> Generator[int, None, None]:
        """Yield, as each step ends, how many tokens of the answer are out."""
        with self._lock:
            self.counters.waiting += 1
        with self._seats:
            with self._lock:
                self.counters.waiting -= 1
                self.counters.running += 1
            try:
                yield from self._decode(prompt, answer, cached, is_gone)
            finally:
                with self._lock:
                    self.counters.running -= 1

    def count_finished(self, reason: str) -> None:
        with self._lock:
            self.counters.finished[reason] += 1

    def _decode(
        self, prompt: list[str], answer: list[str], cached: int, is_gone: Callable[[], bool]
    ) -> Generator[int, None, None]:
        deadline = last = time.monotonic()
        pace = max(0.1, random.gauss(1, self.profiles.current.noise))
        phase = zlib.crc32("".join(prompt).encode(errors="replace")) / 2**32
        done = step = 0
        while done < len(answer):
            while self.find_fault("hang", "asleep", "paused", tokens=len(prompt) + done):
                if is_gone():
                    raise ConnectionAbortedError
                time.sleep(_POLL_SECONDS)
                deadline = time.monotonic()
            if done:
                self.crash_if_due("crash", "crash_on_decode", tokens=len(prompt) + done)
                ms, drafted, accepted = self._plan_step(prompt, answer, done, phase, step)
            else:
                profile = self.profiles.current
                ms = profile.prefill_ms + profile.prefill_ms_per_token * (len(prompt) - cached)
                drafted = accepted = 0
            deadline += ms * pace / 1000
            time.sleep(max(0.0, deadline - time.monotonic()))
            fresh = min(1 + accepted, len(answer) - done)
            with self._lock:
                took, last = time.monotonic() - last, time.monotonic()
                if done:
                    self.counters.steps += 1
                    self.counters.step_seconds += took
                else:
                    self.counters.prompt_tokens += len(prompt)
                    self.counters.cached_tokens += cached
                    self.counters.first_tokens += 1
                    self.counters.first_token_seconds += took
                self.counters.iterations += 1 / self.counters.running
                self.counters.generated_tokens += fresh
                self.counters.drafts += bool(drafted)
                self.counters.draft_tokens += drafted
                for position in range(accepted):
                    self.counters.accepted[position] += 1
            done += fresh
            step += 1
            yield done

    def use_cache(self, prompt: Sequence[str], salt: object) -> int:
        key = hash((str(salt), *prompt))
        hit = self.launch.flags.prefix_caching and key in self._cached
        hit = hit and not self.find_fault("no_cache_hits")
        if len(self._cached) >= _CACHED_PROMPTS:
            self._cached.clear()
        self._cached.add(key)
        return len(prompt) if hit else 0

    def _plan_step(
        self, prompt: list[str], answer: list[str], done: int, phase: float, step: int
    ) -> tuple[float, int, int]:
        """Return a step's milliseconds, drafted tokens and accepted tokens."""
        profile, speculation = self.profiles.current, self.launch.speculation
        others = self.counters.running - 1
        cost = 1 + profile.batch_cost * others
        if speculation is None:
            return profile.step_ms * cost, 0, 0
        draft = profile.find_draft(speculation.method, speculation.model)
        depth = speculation.depth_at(others + 1)
        if draft.lookup:
            longest = speculation.config.get("prompt_lookup_max") or 5
            shortest = speculation.config.get("prompt_lookup_min") or longest
            guess = text.look_up(prompt + answer[:done], depth, shortest, longest)
            drafted = len(guess)
            hits = [a == b for a, b in zip(guess, answer[done:], strict=False)]
            accepted = [*hits, False].index(False)
        else:
            drafted = depth if (phase + step * _DRAFTING_STRIDE) % 1 < draft.drafting else 0
            accepted = _count_accepted(draft, drafted, (phase + step * _ACCEPTANCE_STRIDE) % 1)
        cost += drafted * (draft.cost + draft.load_penalty * others)
        return profile.step_ms * cost, drafted, accepted


def _count_accepted(draft: DraftProfile, drafted: int, draw: float) -> int:
    survival = 1.0
    for position in range(drafted):
        survival *= draft.acceptance_at(position)
        if draw >= survival:
            return position
    return drafted
