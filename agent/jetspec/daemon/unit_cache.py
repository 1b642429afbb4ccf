"""When to ask systemd. Starting busctl is two thirds of what a cycle costs at rest."""

import time

from jetspec.command.unit import Inject
from jetspec.host.service import Service, UnitReading
from jetspec.report.document import Status

MOST_AGE_SECONDS = 65.0
"""Just past the default watch interval, whose probe brings a fresh look anyway."""


class UnitCache:
    """A unit that starts, ends or is edited wakes the loop, and so does each probe's result. So
    a cycle at rest that nothing woke, and that only renews the status, may reuse the last look."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._last: tuple[tuple[str, Inject], UnitReading, float] | None = None
        self._at_rest = self._working = False

    def look(self, unit: str, inject: Inject, woken: bool) -> UnitReading:
        # A cycle that fails never calls `note`, so the next one looks afresh.
        quiet, self._at_rest = self._at_rest and not woken, False
        if quiet and self._last:
            asked, reading, at = self._last
            if asked == (unit, inject) and time.monotonic() - at < MOST_AGE_SECONDS:
                return reading
        reading = self._service.observe(unit, inject, frequent=self._working)
        self._last = ((unit, inject), reading, time.monotonic())
        return reading

    def note(self, status: Status) -> None:
        # Only as asked: a refusal may lift by itself, and no trial may begin on an old look.
        self._at_rest = status.phase == "settled" and status.health == 0
        # `jetspec wait` returns a settled status, which must not be older than the command.
        self._working = status.phase not in ("settled", "paused")
