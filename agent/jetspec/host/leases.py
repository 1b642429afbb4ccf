"""What only one instance on a device may have at a time: a unit, or the turn to run trials.

A lease is a file under /run that names its holder. Unlike a lock it outlasts a kill of the agent,
whose unit is then still being put right. It lapses when it is no longer renewed.
"""

import math
import time
from contextlib import suppress

from jetspec.host.files import lock_file, make_folder, read_text, write_file
from jetspec.host.locations import Locations

TURN = "turn"
"""Every other lease has the name of a unit."""

LEASE_SECONDS = 180.0
"""Longer than the watchdog takes to replace an agent that hangs."""

RENEW_SECONDS = 60.0


class Lease:
    def __init__(self, locations: Locations, name: str) -> None:
        self.path, self._me = locations.lease_dir / name, locations.agent

    def find_other(self) -> str | None:
        """Return the unit of the other agent that holds it, if one does."""
        holder, _ = self._read()
        return holder if holder != self._me else None

    def take(self) -> str | None:
        """Take or renew the lease. If another agent holds it, return that agent's unit."""
        holder, age = self._read()
        if holder and (holder != self._me or age < RENEW_SECONDS):
            return None if holder == self._me else holder
        with suppress(OSError):  # A full /run stops trials anyway.
            make_folder(self.path.parent)
            with lock_file(self.path.with_name("lock"), math.inf):
                if other := self.find_other():
                    return other
                text = f"{self._me} {time.monotonic()}\n"
                write_file(self.path, text.encode(), 0o644, durable=False)
        return None

    def drop(self) -> None:
        if self._read()[0] == self._me:
            with suppress(OSError):
                self.path.unlink()

    def _read(self) -> tuple[str | None, float]:
        with suppress(ValueError):
            holder, renewed = (read_text(self.path) or "").split()
            if (age := time.monotonic() - float(renewed)) < LEASE_SECONDS:
                return holder, age
        return None, 0.0
