"""The service manager, through busctl and systemctl."""

import errno
import json
import os
import pwd
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jetspec.command.unit import ExecLine, UnitCommand
from jetspec.host.process import run_program

Properties = dict[str, Any]

FRESH_SECONDS = 1.0
"""Asking systemd or an engine starts a program, which costs more than all the rest of a cycle."""

_BUS = "org.freedesktop.systemd1"
_ROOT = "/org/freedesktop/systemd1"
_PASSES_RESTART = ("RequiredBy", "RequisiteOf", "BoundBy", "ConsistsOf")
_TIMEOUT = 60.0
_RELOAD_MIB = 17
"""systemd wants 16 MiB free under /run for a reload, and our own files take a little."""


class SystemdError(Exception):
    """systemd could not be asked, or said no. It may say yes later."""


class Systemd:
    def __init__(self, user: bool = False) -> None:
        self.user = user
        self.scope = "--user" if user else "--system"
        self._last: tuple[str, float, Properties] | None = None

    def read_unit(self, unit: str, frequent: bool = False) -> Properties:
        """Read a unit's properties from the bus: `systemctl show` loses a command's quoting.

        With `frequent`, they may be a second old, unless systemd was told anything since.
        """
        last, now = self._last, time.monotonic()
        if frequent and last and last[0] == unit and now - last[1] < FRESH_SECONDS:
            return last[2]
        label = "".join(
            chr(byte) if chr(byte).isalnum() and byte < 128 and (n or byte > 57) else f"_{byte:02x}"
            for n, byte in enumerate(unit.encode())
        )
        path = f"{_ROOT}/unit/{label}"
        reply = self._ask_bus("call", path, "org.freedesktop.DBus.Properties", "GetAll", "s", "")
        self._last = (unit, now, {name: value["data"] for name, value in reply[0].items()})
        return self._last[2]

    def read_command(self, unit: str) -> UnitCommand | None:
        properties = self.read_unit(unit)
        return self.build_command(properties) if properties["LoadState"] == "loaded" else None

    def build_command(self, properties: Properties) -> UnitCommand:
        user = properties.get("User", "")
        return UnitCommand(
            lines=tuple(
                ExecLine(line[0], tuple(line[1]), tuple(line[2]))
                for line in properties.get("ExecStartEx", ())
            ),
            environment=dict(
                entry.partition("=")[::2] for entry in properties.get("Environment", ())
            ),
            environment_files=tuple(map(tuple, properties.get("EnvironmentFiles", ()))),
            working_directory=properties.get("WorkingDirectory", "").lstrip("!"),
            user=user,
            home=_find_home(user or str(os.getuid() if self.user else 0)),
        )

    def read_manager(self, name: str) -> Any:
        return self._ask_bus("get-property", _ROOT, f"{_BUS}.Manager", name)

    def list_processes(self, unit: str) -> list[str]:
        """List a unit's processes by number and program only, since arguments may hold a key."""
        rows = self._ask_bus("call", _ROOT, f"{_BUS}.Manager", "GetUnitProcesses", "s", unit)[0]
        return [f"PID {pid} ({line.partition(' ')[0].rpartition('/')[2]})" for _, pid, line in rows]

    def list_services(self) -> list[str]:
        flags = ("--type=service", "--no-legend", "--plain", "--full", "--all")
        text = self.control("list-unit-files", *flags) + self.control("list-units", *flags)
        names = {line.split()[0] for line in text.splitlines() if line.strip()}
        return sorted(name for name in names if not name.endswith("@.service"))

    def list_dependents(self, unit: str) -> list[str]:
        """List the running units that systemd restarts with this one, directly or not."""
        found, queue = {unit}, [self.read_unit(unit)]
        for properties in queue:
            for name in {name for link in _PASSES_RESTART for name in properties[link]} - found:
                found.add(name)
                each = self.read_unit(name)
                if each["ActiveState"] not in ("inactive", "failed") or each["Job"][0]:
                    queue.append(each)
        return sorted(properties["Id"] for properties in queue[1:])

    def reload(self) -> None:
        self.control("daemon-reload")

    def restart(self, unit: str, revive: bool) -> None:
        """Queue one restart job, which dependent units survive and an operator's stop beats."""
        # Our restarts count toward the start limit. This fails on a unit that was unloaded.
        run_tool(["systemctl", self.scope, "reset-failed", "--", unit], check=False)
        verb = "restart" if revive else "try-restart"
        self.control(verb, "--no-block", "--job-mode=fail", "--", unit)

    def control(self, *arguments: str) -> str:
        self._last = None
        return run_tool(["systemctl", self.scope, "--no-ask-password", *arguments])

    def _ask_bus(self, verb: str, *arguments: str) -> Any:
        text = run_tool(["busctl", self.scope, "--json=short", verb, _BUS, *arguments])
        return json.loads(text)["data"]


def check_reload_room(folder: Path) -> None:
    free = shutil.disk_usage(folder).free >> 20 if folder.is_dir() else _RELOAD_MIB
    if free < _RELOAD_MIB:
        problem = f"systemd does not reload with only {free} MiB free"
        raise OSError(errno.ENOSPC, problem, str(folder))


def run_tool(argv: Sequence[str], check: bool = True) -> str:
    """Run one of systemd's programs, and return its output or raise SystemdError."""
    try:
        done = run_program(argv, _TIMEOUT)
    except OSError as error:
        raise SystemdError(f"{argv[0]} could not be run: {error}") from error
    if check and done.returncode:
        raise SystemdError(f"{argv[0]} failed: {done.stderr.strip()}")
    return done.stdout


def _find_home(user: str) -> str:
    try:
        return (pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)).pw_dir
    except KeyError:
        return "/"
