"""A plain client, which times a server with none of jetspec's code."""

import json
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from statistics import mean, median

import httpx

PAUSE_SECONDS = 0.02
"""Between requests. Without it, each would wait for a step that the last one left in flight."""

LEAST_SECONDS = 1.8
"""Of one timing. In a shorter one, a single hiccup moves the figure by several percent."""


@dataclass(frozen=True)
class Traffic:
    """What some clients send."""

    questions: tuple[str, ...]
    system: str = ""
    """The same in every request, and so in the prefix cache."""

    answer_tokens: int = 32
    batch: int = 1

    def write_messages(self, question):
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": question}]


class Client:
    def __init__(self, url, model):
        self.http = httpx.Client(base_url=url, trust_env=False, timeout=300)
        self._model = model

    def is_healthy(self):
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False

    def time(self, traffic):
        """Time whole passes over the questions, after one batch that is not timed."""
        questions, size = traffic.questions, traffic.batch
        self._send_batch(traffic, islice(cycle(questions), size))
        batches, enough = [], time.monotonic() + LEAST_SECONDS
        while time.monotonic() < enough:
            starts = range(0, len(questions), size)
            batches += [self._send_batch(traffic, questions[at : at + size]) for at in starts]
        replies = [reply for batch in batches for reply in batch]
        tokens = sum(each["tokens"] for each in replies)
        figures = {
            "tok_s": tokens / sum(max(each["last"] for each in batch) for batch in batches),
            "first_token_ms": 1000 * median(each["first"] for each in replies),
            "step_ms": 1000 * median(gap for each in replies for gap in each["gaps"]),
            "tokens_per_step": (tokens - len(replies)) / sum(len(e["gaps"]) for e in replies),
            "prompt_tokens": mean(each["prompt_tokens"] for each in replies),
        }
        return {name: round(value, 2) for name, value in figures.items()}

    @contextmanager
    def keep_sending(self, traffic):
        """Send the questions over and over, for the length of a `with` block."""
        done = threading.Event()

        def send():
            for question in cycle(traffic.questions):
                if done.is_set():
                    return
                self._send_batch(traffic, [question])

        with ThreadPoolExecutor(1) as pool:
            sender = pool.submit(send)
            try:
                yield
            finally:
                done.set()
            sender.result()

    def _send_batch(self, traffic, questions):
        time.sleep(PAUSE_SECONDS)
        with ThreadPoolExecutor(traffic.batch) as pool:
            return list(pool.map(lambda question: self._ask(traffic, question), questions))

    def _ask(self, traffic, question):
        # No two real requests ask the same, so the cache must hold nothing past the system prompt.
        messages = traffic.write_messages(f"{uuid.uuid4().hex[:6]} {question}")
        body = {"model": self._model, "messages": messages, "max_tokens": traffic.answer_tokens}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        times, began = [], time.perf_counter()
        with self.http.stream("POST", "/v1/chat/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    if any(choice["delta"].get("content") for choice in chunk["choices"]):
                        times.append(time.perf_counter() - began)
        return {
            "first": times[0],
            "last": times[-1],
            "gaps": [after - before for before, after in pairwise(times)],
            "tokens": chunk["usage"]["completion_tokens"],
            "prompt_tokens": chunk["usage"]["prompt_tokens"],
        }
