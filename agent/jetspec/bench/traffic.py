"""Telling, from the server's counters, whether anyone else is using it."""

import time
from collections.abc import Callable, Sequence

from jetspec.server.client import Broken
from jetspec.server.metrics import Metrics
from jetspec.server.stream import Reply

POLL = 0.02
LAG = 0.5
"""How long the counters may trail the end of an answer."""

QUIET = 1.0
"""How long a server that was busy must be idle, since a gap between two requests is not."""

STALE = 10.0
"""vLLM's gauge can stay above zero after an abort. With no token for this long, it is stale."""

SLACK = 20
"""Tokens a request that the server may count and not send: a last step past a stop string."""


class Traffic:
    """Keeps the books: what the counters should read if every request was ours."""

    def __init__(self, look: Callable[[], Metrics], on_busy: Callable[[], None]) -> None:
        self._look, self._on_busy = look, on_busy
        self._stale = STALE
        self._lag = LAG
        self.metrics = look()
        self._finished = self._generated = 0
        self.others = 0
        """Requests of others that were seen to end."""

    def wait_until_idle(self, quiet: float = QUIET) -> None:
        """Until `on_busy` raises, if it never is."""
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
            elif now - since >= quiet:
                break
        self._open_books()

    def begin(self, idle: bool = True) -> None:
        if idle and self.metrics.in_flight:
            self.wait_until_idle()
        self._open_books()

    def was_touched(self, replies: Sequence[Reply]) -> bool:
        """Whether others used the server since the last call. It returns once it is idle."""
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
        # Counters that trail stay owed, or they would look like someone else's next time.
        self._finished = max(self._finished, seen.finished or 0)
        self._generated = max(self._generated, seen.generated_tokens or 0)
        return touched

    def wait_for_counters(self, replies: Sequence[Reply]) -> None:
        """Enters our own requests in the books, and gives the counters time to show them."""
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

    def _open_books(self) -> None:
        self._finished = self.metrics.finished or 0
        self._generated = self.metrics.generated_tokens or 0
