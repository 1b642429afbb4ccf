"""What the journal knows of a unit's runs: whether one was asked to end, how, and what it said."""

import json
from contextlib import suppress
from dataclasses import dataclass
from signal import Signals
from typing import Any

from jetspec.host.process import MOST_LINES, read_tail
from jetspec.host.systemd.manager import run_tool

_PROCESS_EXITED = "98e322203f7a4ed290d09fe03c09fe15"
_RESTART_SCHEDULED = "5eb03494b6584870a536b337290809b3"
_ENDED_BY_ITSELF = {
    _PROCESS_EXITED,
    "7ad2d189f7e94e70a38c781354912448",  # Deactivated successfully.
    "d9b373ed55a64feb8242e02dbe79a49c",  # Failed with result.
    _RESTART_SCHEDULED,
}
_OUTPUT_SECONDS = 20.0

Event = dict[str, Any]


@dataclass(frozen=True)
class Exit:
    asked: bool
    status: int | None = None
    signal: int | None = None
    out_of_memory: bool = False


class Journal:
    def __init__(self, user: bool) -> None:
        self._prefix = "USER_" if user else ""
        self._command = ["journalctl", "--quiet", "--no-pager"]

    def read_events(self, unit: str) -> list[Event]:
        """Return the manager's latest messages about the unit, oldest first."""
        # Without this, the last lines of a process that has just died may not be there yet.
        run_tool(["journalctl", "--sync"], check=False)
        arguments = ["--boot", "--output=json", "--lines=60", f"{self._prefix}UNIT={unit}"]
        text = run_tool([*self._command, *arguments], check=False)
        events = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
        return [{**e, "invocation": e.get(f"{self._prefix}INVOCATION_ID")} for e in events]

    def read_output(self, invocation: str) -> str:
        arguments = ["--output=cat", "--all", f"--lines={MOST_LINES}"]
        match = f"_SYSTEMD_INVOCATION_ID={invocation}"
        with suppress(OSError):
            return read_tail([*self._command, *arguments, match], _OUTPUT_SECONDS)[0]
        return ""


def was_stopped(events: list[Event]) -> bool | None:
    """Return whether a unit that is down was last told to stop, or None if that is not logged.

    Its state cannot tell: a vLLM whose engine dies may exit 0, and one that is stopped may not.
    """
    jobs = [event["JOB_TYPE"] for event in events if "JOB_TYPE" in event]
    return jobs[-1] == "stop" if jobs else None


def has_jobs(events: list[Event], invocation: str) -> bool:
    """Return whether a run's start or stop was logged. A unit's LogLevelMax= can hide them."""
    return any("JOB_TYPE" in event and event["invocation"] == invocation for event in events)


def find_last_invocation(events: list[Event]) -> str:
    return next((event["invocation"] for event in reversed(events) if event["invocation"]), "")


def find_exit(events: list[Event], invocation: str) -> Exit | None:
    own = [event for event in events if event["invocation"] == invocation]
    if _was_stopped_while_starting(own):
        return Exit(asked=True)
    for event in own:
        if event.get("JOB_TYPE") in ("stop", "restart"):
            return Exit(asked=True)
        if event.get("MESSAGE_ID") in _ENDED_BY_ITSELF:
            break
    else:
        return None
    out_of_memory = any(event.get("UNIT_RESULT") == "oom-kill" for event in own)
    exits = [event for event in own if event.get("MESSAGE_ID") == _PROCESS_EXITED]
    if not exits:
        return Exit(False, 0, None, out_of_memory)
    number = _read_number(exits[0].get("EXIT_STATUS", ""))
    if exits[0].get("EXIT_CODE") == "exited":
        return Exit(False, number, None, out_of_memory)
    return Exit(False, None, number, out_of_memory)


def _was_stopped_while_starting(own: list[Event]) -> bool:
    """Detect a stop during the start. systemd logs the end first, so it reads like a death."""
    starting = False
    for event in own:
        if event.get("JOB_TYPE") in ("stop", "restart"):
            return starting
        if event.get("JOB_RESULT") in ("done", "failed"):
            return False
        if event.get("MESSAGE_ID") == _RESTART_SCHEDULED:
            return False
        starting = starting or event.get("JOB_TYPE") == "start"
    return False


def _read_number(text: str) -> int | None:
    if text.isdecimal():
        return int(text)
    return Signals[f"SIG{text}"].value if f"SIG{text}" in Signals.__members__ else None
