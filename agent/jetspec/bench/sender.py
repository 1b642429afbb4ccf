"""Sending requests together, to an idle server if they are timed, and noticing when it hangs."""

import secrets
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import anyio
import httpx

from jetspec.core.usage import Usage
from jetspec.server.client import Broken, Endpoint, ServerError, TimedOut, call_server, fetch
from jetspec.server.metrics import Metrics, fetch_metrics
from jetspec.server.stream import Reply, Route, encode_body, generate

POLL = 0.02
LAG = 0.5
"""How long the counters may trail the end of an answer."""

QUIET = 1.0
"""How long a server that was busy must be idle, since a gap between two requests is not."""

STALE = 10.0
"""vLLM's gauge can stay above zero after an abort. With no token for this long, it is stale."""

SLACK = 20
"""Tokens a request that the server may count and not send: a last step past a stop string."""

Body = Mapping[str, Any]
T = TypeVar("T")

LONGEST_QUIET = 30.0


@dataclass(frozen=True)
class Exchange:
    """The outcomes of requests that were sent together, and the metrics around them."""

    outcomes: list[Reply | ServerError]
    """An error is that request's alone: the server was healthy after it."""

    before: Metrics
    after: Metrics
    salts: Sequence[str]

    @property
    def rise(self) -> Usage:
        return self.after.counters.minus(self.before.counters)


class Overfull(Exception):
    """The server's queue turned some of a wave away."""

    def __init__(self, admitted: int) -> None:
        self.admitted = admitted


def draw_salt() -> str:
    """Return a new cache salt. A request hits the prefix cache only of those with its salt."""
    return secrets.token_hex(16)


class IdleWatch:
    """Tells whether anyone else uses the server.

    It tracks what the counters should read if every request were ours.
    """

    def __init__(self, look: Callable[[], Metrics], on_busy: Callable[[], None]) -> None:
        self._look, self._on_busy = look, on_busy
        self._stale = STALE
        self._lag = LAG
        self.metrics = look()
        self._finished = self._generated = 0
        self.others = 0
        """Requests of others that were seen to end."""

    def wait_until_idle(self, quiet: float = 0.0) -> None:
        """Wait for `quiet` idle seconds, and QUIET at least, or until `on_busy` raises."""
        began = since = moved = time.monotonic()
        while True:
            # Each look costs the server a page of metrics, so a long wait looks less often.
            time.sleep(min(0.1 + (time.monotonic() - began) / 20, 1.0))
            last, now = self.metrics, time.monotonic()
            self.refresh()
            self.others += (self.metrics.finished or 0) > (last.finished or 0)
            if (self.metrics.tokens, self.metrics.finished) != (last.tokens, last.finished):
                since = moved = now
                self._on_busy()
            elif self.metrics.in_flight and now - moved < self._stale:
                since = now
                self._on_busy()
            elif self.metrics.in_flight:
                self._stale = LAG
                break
            elif now - since >= max(quiet, QUIET):
                break
        self._reset_expected()

    def begin(self, idle: bool = True) -> None:
        """Start counting from the last reading; with `idle`, once the server is idle."""
        if idle and self.metrics.in_flight:
            self.wait_until_idle()
        self._reset_expected()

    def was_touched(self, replies: Sequence[Reply]) -> bool:
        """Return whether others used the server since the last call, once it is idle again."""
        if self.metrics.tokens is None:
            return False
        self.wait_for_counters(replies)
        finished, generated = self._finished, self._generated + SLACK * len(replies)
        self._wait_for(lambda: bool(self.metrics.in_flight))
        waited = bool(self.metrics.in_flight)
        if waited:
            self.wait_until_idle()
        seen = self.metrics
        touched = (seen.finished or 0) > finished or (seen.generated_tokens or 0) > generated
        if touched and not waited:
            self.others += 1
            self._on_busy()
            self.wait_until_idle()
        # Counts that have yet to show stay expected, or they would look like someone else's.
        self._finished = max(self._finished, seen.finished or 0)
        self._generated = max(self._generated, seen.generated_tokens or 0)
        return touched

    def wait_for_counters(self, replies: Sequence[Reply]) -> None:
        """Add our own requests to what is expected, and wait for the counters to show them."""
        self._finished += len(replies)
        self._generated += sum(reply.tokens or 0 for reply in replies)
        self.refresh()
        self._wait_for(self._is_behind)
        # A server that never counts our requests is not waited for each time.
        self._lag = POLL if self._is_behind() else self._lag

    def refresh(self) -> Metrics:
        last, self.metrics = self.metrics, self._look()
        if self.metrics.tokens is not None and self.metrics.tokens < (last.tokens or 0):
            raise Broken("the server restarted")
        return self.metrics

    def _wait_for(self, is_pending: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._lag
        while is_pending() and time.monotonic() <= deadline:
            time.sleep(POLL)
            self.refresh()

    def _is_behind(self) -> bool:
        return self.metrics.finished is not None and self.metrics.finished < self._finished

    def _reset_expected(self) -> None:
        self._finished = self.metrics.finished or 0
        self._generated = self.metrics.generated_tokens or 0


class Sender:
    def __init__(
        self, endpoint: Endpoint, stall_seconds: float, on_busy: Callable[[], None]
    ) -> None:
        self._endpoint, self._stall_seconds, self._on_busy = endpoint, stall_seconds, on_busy
        self.traffic = IdleWatch(lambda: self._call(fetch_metrics), on_busy)
        self._was_timed = False
        self.sent = self._refused = 0
        self.first = self.traffic.metrics

    def count_others(self) -> Usage:
        """Return how many requests of others were served and refused since the first reading."""
        rise = self.traffic.refresh().counters.minus(self.first.counters)
        served = rise.requests - (self.sent - self._refused)
        return Usage(requests=max(served, 0), refused=max(rise.refused - self._refused, 0))

    def exchange(
        self,
        route: Route,
        bodies: Sequence[Body],
        timed: bool,
        choose_salts: Callable[[], Sequence[str]] | None = None,
    ) -> Exchange:
        """Send the requests at once, and return their outcomes with the counters around them.

        Timed ones are sent again until no other request overlaps them, or `on_busy` raises.
        `choose_salts` is called for each try, and may send requests. By default each salt is new.
        """
        is_repeat = False
        while True:
            salts = choose_salts() if choose_salts else [draw_salt() for _ in bodies]
            follows_timed, self._was_timed = self._was_timed, False
            if not (timed and follows_timed):
                self.traffic.refresh()
                self.traffic.begin(idle=timed)
            before = self.traffic.metrics
            outcomes = self._call(self._send, route, bodies, salts)
            errors = [each for each in outcomes if isinstance(each, ServerError)]
            self._refused += len(errors)
            if any(isinstance(each, Broken) for each in errors):
                self._call(fetch, "/health")
            replies = [each for each in outcomes if isinstance(each, Reply)]
            if turned_away := sum(each.is_full for each in errors):
                if turned_away < len(bodies):
                    raise Overfull(len(bodies) - turned_away)
                self._on_busy()
                time.sleep(QUIET)
                continue
            if not timed:
                self.traffic.wait_for_counters(replies)
            if not timed or not self.traffic.was_touched(replies):
                self._was_timed = timed
                return Exchange(outcomes, before, self.traffic.metrics, salts)
            took = max((each.ended - each.started for each in replies), default=0.0)
            if is_repeat and took > QUIET:
                # Trying on in gaps that are too short would only slow the server's real users.
                self.traffic.wait_until_idle(min(took, LONGEST_QUIET))
            is_repeat = self._was_timed = True

    def _call(self, work: Callable[..., Awaitable[T]], *args: Any) -> T:
        return call_server(self._endpoint, self._stall_seconds, work, *args)

    async def _send(
        self, client: httpx.AsyncClient, route: Route, bodies: Sequence[Body], salts: Sequence[str]
    ) -> list[Reply | ServerError]:
        """Send all the requests at once. Raise if the server dies or hangs."""
        replies = [Reply() for _ in bodies]
        outcomes: list[Reply | ServerError] = list(replies)
        fatal: list[ServerError] = []
        encoded = {key: encode_body(body) for key, body in {id(e): e for e in bodies}.items()}

        async def send_one(index: int) -> None:
            body, reply = bodies[index], replies[index]
            try:
                await generate(client, route, body, reply, None, encoded[id(body)], salts[index])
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
        """Move the deadline on whenever the server has made progress, for us or for others."""
        chunks, seen = 0, self.traffic.metrics
        while True:
            await anyio.sleep(self._stall_seconds / 4)
            last = chunks, seen.tokens, seen.cache_usage
            chunks = sum(len(reply.arrivals) for reply in replies)
            # A page of metrics would disturb the timing, so only a silent server is asked.
            if chunks == last[0]:
                with suppress(ServerError):
                    seen = await fetch_metrics(client)
            if (chunks, seen.tokens, seen.cache_usage) != last:
                stall.deadline = anyio.current_time() + self._stall_seconds
