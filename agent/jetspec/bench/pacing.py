"""How far a measurement has come, and whether other requests are holding it up."""

import time
from collections.abc import Callable

from jetspec.bench.job import MeasureJob, Progress

WAITING = "waiting for other requests to end"


class Crowded(Exception):
    """Other requests leave the benchmark too few gaps."""


class Pacing:
    def __init__(self, job: MeasureJob, tell: Callable[[Progress], None]) -> None:
        self._job, self._tell = job, tell
        self._began = self._advanced = time.monotonic()
        self._step, self._done, self._lost = "starting", 0, 0.0
        self._stalled, self._others = False, 0
        self.total = 0
        self.may_use_traffic = False
        """Whether to time live traffic rather than keep waiting for gaps."""

    def is_late(self) -> bool:
        return time.monotonic() - self._began > self._job.budget_seconds

    def begin(self, step: str) -> None:
        self._step = step
        self._report(step)

    def advance(self, requests: int, seconds: float | None = None) -> None:
        """Count finished requests. Beyond their `seconds`, the time since the last was lost."""
        now = time.monotonic()
        self._lost += 0.0 if seconds is None else now - self._advanced - seconds
        self._advanced = now
        self._done += requests
        self._report(self._step)

    def note_waiting(self, others: int) -> None:
        """Report a wait for other requests, and raise Crowded if traffic should be timed instead.

        `others` rises as they end. One request that only goes on gives nothing to time.
        """
        stall = time.monotonic() - self._advanced
        if stall >= self._job.patience_seconds or self._lost + stall > self._job.budget_seconds / 2:
            if self.may_use_traffic and others > self._others:
                self._others, self._stalled = others, False
                raise Crowded
            # It stays set, so that the health does not change with every gap.
            self._stalled = True
        self._report(WAITING)

    def note_slices(self, count: int, wanted: int) -> None:
        self._advanced, self._lost = time.monotonic(), 0.0
        step = "waiting for live requests to time"
        self._tell(Progress(step, count, max(count, wanted)))

    def _report(self, step: str) -> None:
        self._tell(Progress(step, self._done, max(self.total, self._done), self._stalled))
