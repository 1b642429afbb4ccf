"""A unit's life, from its properties and its journal: is it up, and why did it end?"""

import math
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jetspec.command.redact import redact
from jetspec.core.facts import Failure
from jetspec.core.state.observation import Ending, UnitState
from jetspec.host.systemd.journal import (
    Event,
    Exit,
    Journal,
    find_exit,
    find_last_invocation,
    has_jobs,
    was_stopped,
)
from jetspec.host.systemd.logfiles import LogFile, LogReader
from jetspec.host.systemd.manager import Properties
from jetspec.reasons import Finding, Reason
from jetspec.server.failures import read_failure

_POLITE = (signal.SIGTERM, signal.SIGINT)
_ASKED = Failure(Finding(Reason.UNIT_STOPPED, "It was told to stop."))


@dataclass(frozen=True)
class Life:
    state: UnitState
    invocation: str = ""
    uptime: float = 0.0
    """Since the latest start began, on the monotonic clock, even if it has ended."""

    retrying: bool = False


def explain_exit(invocation: str, exit: Exit, log: str, secrets: Sequence[str]) -> Ending:
    failure = read_failure(redact(log, secrets), exit.status, exit.signal, exit.out_of_memory)
    polite = exit.signal in _POLITE or exit.status in (0, *(128 + n for n in _POLITE))
    return Ending(invocation, False, failure, clean=polite and failure.line is None)


def explain_stop(invocation: str) -> Ending:
    return Ending(invocation, True, _ASKED)


class Lifecycle:
    """Follows one unit, and reads the journal only when something has ended."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._events: tuple[object, list[Event]] = (None, [])
        self._alive = ""
        self._ending: Ending | None = None
        self._log_reader = LogReader()

    def read_life(self, properties: Properties) -> Life:
        if properties["LoadState"] != "loaded":
            return Life("missing")
        active, sub = properties["ActiveState"], properties["SubState"]
        queued = bool(properties["Job"][0])
        invocation = bytes(properties["InvocationID"]).hex()
        uptime = _since(properties["ExecMainStartTimestampMonotonic"])
        if sub.startswith("auto-restart"):
            return Life("launching" if queued else "dead", invocation, uptime, retrying=True)
        if active == "deactivating":
            retrying = properties["Restart"] != "no"
            return Life("stopping" if queued else "dead", invocation, uptime, retrying)
        if active in ("inactive", "failed"):
            return Life("launching", invocation) if queued else self._read_down(properties, uptime)
        if sub in ("condition", "start-pre"):
            return Life(
                "launching", invocation, _since(properties["StateChangeTimestampMonotonic"])
            )
        # A job on a running unit is a restart or a stop that waits for the units that need it.
        state: UnitState = "stopping" if queued and active == "active" else "up"
        return Life(state, invocation, uptime)

    def find_ending(
        self, properties: Properties, life: Life, logs: Sequence[LogFile], secrets: Sequence[str]
    ) -> Ending | None:
        """Return the latest end: of the process last seen if it is gone, else of a dead one."""
        replaced = self._alive not in ("", life.invocation)
        ended = self._alive if replaced else life.invocation if life.state == "dead" else ""
        self._alive, self._log_reader.logs = life.invocation, logs
        if ended and not (self._ending and self._ending.invocation == ended):
            text = self._log_reader.read_last_run(
                time.time() - life.uptime if replaced else math.inf
            )
            self._ending = self._explain(properties, life, ended, text, secrets)
            if not replaced:
                self._log_reader.skip_written()
        return self._ending

    def expect_end(self, invocation: str) -> None:
        """Note that we have asked this process to end, so that its log is not read."""
        self._log_reader.skip_written()
        if not (self._ending and self._ending.invocation == invocation):
            self._ending = explain_stop(invocation)

    def _read_down(self, properties: Properties, uptime: float) -> Life:
        events = self._read_events(properties)
        # A unit that nothing wants is unloaded when it ends, and forgets its invocation.
        invocation = bytes(properties["InvocationID"]).hex() or find_last_invocation(events)
        if has_jobs(events, invocation):
            stopped = bool(was_stopped(events))
        else:
            # When in doubt, it is not started.
            stopped = properties["ActiveState"] == "inactive" or not _died_first(properties)
        return Life("stopped" if stopped else "dead", invocation, uptime)

    def _read_events(self, properties: Properties) -> list[Event]:
        moment = [properties[key] for key in ("InvocationID", "StateChangeTimestampMonotonic")]
        if self._events[0] != moment or not properties["InvocationID"]:
            self._events = (moment, self._journal.read_events(properties["Id"]))
        return self._events[1]

    def _explain(
        self,
        properties: Properties,
        life: Life,
        invocation: str,
        from_files: str,
        secrets: Sequence[str],
    ) -> Ending:
        events = self._read_events(properties)
        # Without its jobs, a restart that ends in a kill reads like a death.
        known = has_jobs(events, invocation) or properties["NRestarts"] or life.state == "dead"
        exit = find_exit(events, invocation) if known else None
        if invocation == life.invocation and properties["ExecMainExitTimestampMonotonic"]:
            status, exited = (
                properties["ExecMainStatus"],
                properties["ExecMainCode"] == os.CLD_EXITED,
            )
            known = Exit(False, status if exited else None, None if exited else status)
            exit = exit or replace(known, out_of_memory=properties["Result"] == "oom-kill")
        # With no journal, systemd's own count of restarts is all that there is to go by.
        exit = exit or Exit(asked=life.state != "dead" and not properties["NRestarts"])
        if exit.asked and not (life.state == "dead" and invocation == life.invocation):
            return explain_stop(invocation)
        log = f"{self._journal.read_output(invocation)}\n{from_files}"
        return explain_exit(invocation, exit, log, secrets)


def _died_first(properties: Properties) -> bool:
    """Return whether the process ended while the unit was active, as it does not in a stop."""
    began, ended, left = (
        properties[f"{moment}TimestampMonotonic"]
        for moment in ("ExecMainStart", "ExecMainExit", "ActiveExit")
    )
    # One that never became active, such as a oneshot, failed in its start.
    return bool(left < began or 0 < ended <= left)


def _since(microseconds: int) -> float:
    return max(0.0, time.monotonic() - microseconds / 1e6) if microseconds else 0.0
