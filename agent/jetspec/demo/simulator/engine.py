"""Decode requests step by step: their timing, their counters and the faults that strike them.

Each request sleeps to absolute deadlines, so a late wake-up on a busy machine is made good by the
next step.
"""

import itertools
import os
import random
import threading
import time
import zlib
from collections.abc import Callable, Collection, Generator, Sequence

from jetspec.demo.simulator import logs, releases, text, timing
from jetspec.demo.simulator.cache import PrefixCache
from jetspec.demo.simulator.launch import Startup
from jetspec.demo.simulator.metrics import Counters, render_metrics
from jetspec.demo.simulator.profile import Fault, ProfileFile

# Stepping by an irrational spreads draws evenly, so that even a short answer shows the profile's
# rates. Two unrelated ones keep drafting and acceptance independent.
_ACCEPTANCE_STRIDE = (5**0.5 - 1) / 2
_DRAFTING_STRIDE = 2**0.5 - 1
_POLL_SECONDS = 0.02


class Decoder:
    def __init__(self, launch: Startup, profiles: ProfileFile) -> None:
        self.launch = launch
        self.profiles = profiles
        depth = launch.speculation.depth if launch.speculation else 0
        self.counters = Counters(accepted=[0] * depth)
        self._ready_at = time.monotonic()
        self._lock = threading.Lock()
        self._seats = threading.Semaphore(launch.max_num_seqs)
        self.admissions = threading.Semaphore(launch.flags.max_queued or 1 << 30)
        self._cache = PrefixCache(launch.block_size, launch.kv_cache_tokens // launch.block_size)
        self._answered: set[int] = set()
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

    def count_response(self, route: str, method: str, status: int) -> None:
        with self._lock:
            self.counters.responses[route, method, f"{status // 100}xx"] += 1

    def render_metrics(self) -> str:
        asleep = self.find_fault("asleep") is not None
        with self._lock:
            return render_metrics(self.counters, self.launch, self.profiles.current.release, asleep)

    def _decode(
        self, prompt: list[str], answer: list[str], cached: int, is_gone: Callable[[], bool]
    ) -> Generator[int, None, None]:
        deadline = last = time.monotonic()
        pace = max(0.1, random.gauss(1, self.profiles.current.noise))
        name = zlib.crc32("".join(prompt).encode(errors="replace"))
        done = step = 0
        while done < len(answer):
            while self.find_fault("hang", "asleep", "paused", tokens=len(prompt) + done):
                if is_gone():
                    raise ConnectionAbortedError
                time.sleep(_POLL_SECONDS)
                deadline = time.monotonic()
            if done:
                self.crash_if_due("crash", "crash_on_decode", tokens=len(prompt) + done)
                ms, drafted, accepted = self._plan_step(prompt, answer, done, step, name)
            else:
                ms, drafted, accepted = self._time_first_token(len(prompt) - cached), 0, 0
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
        with self._lock:
            self._answered.add(name)
            self.counters.prompt_lengths[len(prompt)] += 1
            self.counters.answer_tokens += done

    def use_cache(self, prompt: Sequence[str], salt: object) -> int:
        """Put the prompt in the prefix cache, and return how many of its tokens are a hit."""
        if not self.launch.flags.prefix_caching or self.find_fault("no_cache_hits"):
            return 0
        with self._lock:
            shared = self._cache.add(prompt, salt)
        speculation, release = self.launch.speculation, self.profiles.current.release
        drops = speculation is not None and releases.drops_cached_block(release, speculation.config)
        return timing.count_cached(shared, len(prompt), self.launch.block_size, drops)

    def _time_first_token(self, uncached: int) -> float:
        profile, speculation = self.profiles.current, self.launch.speculation
        if speculation is None:
            return profile.time_first_token(uncached)
        depth = speculation.depth_at(self.counters.running)
        return profile.time_first_token(uncached, speculation.find_draft(profile), depth)

    def _plan_step(
        self, prompt: list[str], answer: list[str], done: int, step: int, name: int
    ) -> tuple[float, int, int]:
        """Return a step's milliseconds, drafted tokens and accepted tokens."""
        profile, speculation = self.profiles.current, self.launch.speculation
        context, batch = len(prompt) + done, self.counters.running
        if speculation is None:
            return profile.time_step(context, batch), 0, 0
        draft, depth = speculation.find_draft(profile), speculation.depth_at(batch)
        if draft.lookup:
            longest = speculation.config.get("prompt_lookup_max") or 5
            shortest = speculation.config.get("prompt_lookup_min") or longest
            guess = text.look_up(prompt + answer[:done], depth, shortest, longest)
            drafted = len(guess)
            hits = [a == b for a, b in zip(guess, answer[done:], strict=False)]
            accepted = [*hits, False].index(False)
        else:
            phase = name / 2**32
            drafting = draft.drafting * (1 if name in self._answered else draft.unseen)
            drafted = depth if (phase + step * _DRAFTING_STRIDE) % 1 < drafting else 0
            draw = (phase + step * _ACCEPTANCE_STRIDE) % 1
            accepted = sum(draw < chance for chance in draft.list_survival(drafted))
        if releases.drafts_filler(profile.release, speculation.method):
            drafted = depth
        ms = profile.time_step(context, batch, draft, depth, drafted)
        if releases.drafts_past_batch_limit(profile.release, speculation.method):
            ms += profile.step_ms * draft.cost * (speculation.depth - depth)
        return ms, drafted, accepted
