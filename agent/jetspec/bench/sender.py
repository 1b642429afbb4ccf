"""Sending requests together, to an idle server if they are timed, and noticing when it hangs."""

import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio
import httpx

from jetspec.bench.traffic import QUIET, Traffic
from jetspec.server.client import Broken, Endpoint, ServerError, TimedOut, call_server, fetch
from jetspec.server.metrics import Metrics, fetch_metrics
from jetspec.server.stream import Reply, Route, generate

Body = Mapping[str, Any]
T = TypeVar("T")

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
    """Return a new cache salt. It defeats the prefix cache, which is warm on one side only."""
    return secrets.token_hex(16)


class Sender:
    def __init__(
        self, endpoint: Endpoint, stall_seconds: float, on_busy: Callable[[], None]
    ) -> None:
        self._endpoint, self._stall_seconds, self._on_busy = endpoint, stall_seconds, on_busy
        self.traffic = Traffic(lambda: self._call(fetch_metrics), on_busy)
        self._was_timed = False
        self.sent = 0

    def exchange(
        self, route: Route, bodies: Sequence[Body], timed: bool, salt: str | None = None
    ) -> Exchange:
        """Send the requests at once, and return their outcomes with the counters around them.

        Timed ones are sent again until no other request overlaps them, or `on_busy` raises.
        """
        follows_timed, self._was_timed = self._was_timed, False
        if not (timed and follows_timed):
            self.traffic.refresh()
            self.traffic.begin(idle=timed)
        is_repeat = False
        while True:
            before = self.traffic.metrics
            outcomes = self._call(self._send, route, bodies, salt)
            errors = [each for each in outcomes if isinstance(each, ServerError)]
            if any(isinstance(each, Broken) for each in errors):
                self._call(fetch, "/health")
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

    def _call(self, work: Callable[..., Awaitable[T]], *args: Any) -> T:
        return call_server(self._endpoint, self._stall_seconds, work, *args)

    async def _send(
        self, client: httpx.AsyncClient, route: Route, bodies: Sequence[Body], salt: str | None
    ) -> list[Reply | ServerError]:
        """Send all the requests at once. Raise if the server dies or hangs."""
        replies = [Reply() for _ in bodies]
        outcomes: list[Reply | ServerError] = list(replies)
        fatal: list[ServerError] = []

        async def send_one(index: int) -> None:
            body = {**bodies[index], "cache_salt": salt or draw_salt()}
            try:
                await generate(client, route, body, replies[index])
            except ServerError as error:
                outcomes[index] = error
                if not error.status:
                    fatal.append(error)
                    wave.cancel_scope.cancel()

        self.sent += len(bodies)
        with anyio.move_on_after(self._stall_seconds) as stall:
            async with anyio.create_task_group() as watcher:
                watcher.start_soon(self._extend_while_generating, client, replies, stall)
                async with anyio.create_task_group() as wave:
                    for index in range(len(bodies)):
                        wave.start_soon(send_one, index)
                watcher.cancel_scope.cancel()
        if fatal:
            raise fatal[0]
        if stall.cancelled_caught:
            raise TimedOut(f"the server produced no token for {self._stall_seconds:g} s")
        return outcomes

    async def _extend_while_generating(
        self, client: httpx.AsyncClient, replies: list[Reply], stall: anyio.CancelScope
    ) -> None:
        """Move the deadline on whenever the server has generated a token, for us or for others."""
        chunks, tokens = 0, self.traffic.metrics.tokens
        while True:
            await anyio.sleep(self._stall_seconds / 4)
            last = chunks, tokens
            chunks = sum(len(reply.arrivals) for reply in replies)
            # A page of metrics would disturb the timing, so only a silent server is asked.
            if chunks == last[0]:
                with suppress(ServerError):
                    tokens = (await fetch_metrics(client)).tokens
            if (chunks, tokens) != last:
                stall.deadline = anyio.current_time() + self._stall_seconds
