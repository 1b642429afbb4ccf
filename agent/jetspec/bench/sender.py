"""Sending requests together, to an idle server if they are timed, and noticing when it hangs."""

import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from jetspec.bench.traffic import QUIET, Traffic
from jetspec.server.client import Broken, Rejected, ServerError, TimedOut, fetch
from jetspec.server.metrics import Metrics, fetch_metrics
from jetspec.server.stream import Reply, Route, generate

Body = Mapping[str, Any]

LONGEST_QUIET = 30.0


@dataclass(frozen=True)
class Exchange:
    outcomes: list[Reply | ServerError]
    """An error is that request's alone: the server was healthy after it."""

    before: Metrics
    after: Metrics


class Overfull(Exception):
    """The server's queue turned some of a wave away."""

    def __init__(self, admitted: int) -> None:
        self.admitted = admitted


def draw_salt() -> str:
    """A fresh one defeats the prefix cache, which is warm on one side only."""
    return secrets.token_hex(16)


class Sender:
    def __init__(
        self, client: httpx.Client, stall_seconds: float, on_busy: Callable[[], None]
    ) -> None:
        self._client, self._stall_seconds, self._on_busy = client, stall_seconds, on_busy
        self.traffic = Traffic(lambda: fetch_metrics(client), on_busy)
        self._was_timed = False
        self.sent = 0

    def exchange(
        self, route: Route, bodies: Sequence[Body], timed: bool, salt: str | None = None
    ) -> Exchange:
        """Timed requests are sent again until no others touch them, or `on_busy` raises."""
        follows_timed, self._was_timed = self._was_timed, False
        if not (timed and follows_timed):
            self.traffic.refresh()
            self.traffic.begin(idle=timed)
        is_repeat = False
        while True:
            before = self.traffic.metrics
            outcomes = self._send(route, bodies, salt)
            errors = [each for each in outcomes if isinstance(each, ServerError)]
            if any(isinstance(each, Broken) for each in errors):
                fetch(self._client, "/health")
            replies = [each for each in outcomes if isinstance(each, Reply)]
            if turned_away := sum(each.is_full for each in errors):
                if turned_away < len(bodies):
                    raise Overfull(len(bodies) - turned_away)
                self._on_busy()
                time.sleep(QUIET)
                self.traffic.refresh()
                self.traffic.begin(idle=timed)
                continue
            if not timed:
                self.traffic.wait_for_counters(replies)
            if not timed or not self.traffic.was_touched(replies):
                self._was_timed = timed
                return Exchange(outcomes, before, self.traffic.metrics)
            took = max((each.ended - each.started for each in replies), default=0.0)
            if is_repeat and took > QUIET:
                # Trying on in gaps that are too short would only slow the server's real users.
                self.traffic.wait_until_idle(min(took, LONGEST_QUIET))
            is_repeat = True

    def _send(
        self, route: Route, bodies: Sequence[Body], salt: str | None
    ) -> list[Reply | ServerError]:
        replies = [Reply() for _ in bodies]
        outcomes: list[Reply | ServerError] = list(replies)
        failures: list[Exception] = []
        start = threading.Barrier(len(bodies))

        def run(index: int) -> None:
            body = {**bodies[index], "cache_salt": salt or draw_salt()}
            start.wait()
            try:
                generate(self._client, route, body, replies[index])
            except Exception as error:
                if isinstance(error, Rejected | Broken) and error.status:
                    outcomes[index] = error
                else:
                    failures.append(error)

        # Daemon threads: one that reads from a hung server must not keep the process alive.
        threads = [threading.Thread(target=run, args=(n,), daemon=True) for n in range(len(bodies))]
        for thread in threads:
            thread.start()
        self.sent += len(bodies)
        self._supervise(threads, replies, failures)
        return outcomes

    def _supervise(
        self, threads: list[threading.Thread], replies: list[Reply], failures: list[Exception]
    ) -> None:
        moved, chunks, tokens = time.monotonic(), 0, self.traffic.metrics.tokens
        while not failures and (running := [each for each in threads if each.is_alive()]):
            running[0].join(min(self._stall_seconds / 4, 2.0))
            now, had_chunks, had_tokens = time.monotonic(), chunks, tokens
            chunks = sum(len(reply.arrivals) for reply in replies)
            # Only a silent server is asked for its counters: it may be serving someone else.
            if chunks == had_chunks and now - moved > self._stall_seconds / 2:
                with suppress(TimedOut):
                    tokens = fetch_metrics(self._client).tokens
            if (chunks, tokens) != (had_chunks, had_tokens) or not running[0].is_alive():
                moved = now
            elif now - moved > self._stall_seconds:
                raise TimedOut(f"the server produced no token for {self._stall_seconds:g} s")
        if failures:
            raise failures[0]
