"""`jetspec retry`, `abort`, `recover` and `release`: steer the agent, or act in its absence."""

import argparse
import os
import sys
import time
from contextlib import suppress
from typing import Any

from jetspec.cli.wait import await_status
from jetspec.host.locations import Locations, aim_commands
from jetspec.host.requests import Requests
from jetspec.host.systemd.dropins import Dropins, list_touched_units
from jetspec.host.systemd.manager import Systemd
from jetspec.host.systemd.recovery import recover_units, release_units
from jetspec.reasons import Reason, Refusal
from jetspec.report.reader import StatusUnreadable, read_status

RELEASE_SECONDS = 90.0
RECOVER_SECONDS = 5.0
LOOK_SECONDS = 3.0
_EPILOGS = {
    "retry": "It works with the daemon down too, and takes effect when that starts.",
    "abort": "A search keeps the best that it has proven. `jetspec retry` starts again.",
    "recover": "It needs neither the TOML file nor the state, and is safe to repeat.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    command = parser.get_default("command")
    parser.epilog = _EPILOGS.get(command)
    if command != "release":
        return
    parser.add_argument(
        "--restart", action="store_true", help="restart vLLM now, on your unit's own command"
    )
    parser.add_argument(
        "--once",
        action="store_true",
        help="with the agent stopped: only remove the drop-ins; it needs no retry afterwards",
    )
    parser.add_argument("--unit", help="only this unit, which the TOML file used to name")


def run(args: argparse.Namespace) -> int:
    actions = {"retry": _retry, "abort": _abort, "recover": _recover, "release": _release}
    actions[args.command](args)
    return 0


def _retry(args: argparse.Namespace) -> None:
    Requests(args.locations).ask_retry()
    said = "jetspec will try again; `jetspec wait` follows it."
    print(aim_commands(said, args.locations.instance))


def _abort(args: argparse.Namespace) -> None:
    requests = Requests(args.locations)
    requests.ask_abort()
    with requests.take_lock(0.2) as alone:
        if alone:
            recover_units(args.locations)
    said = "Any run under way ends, and the kept command is put back; see `jetspec wait`."
    print(aim_commands(said, args.locations.instance))


def _recover(args: argparse.Namespace) -> None:
    """End a trial with no daemon. The agent's unit and the package's scripts call this."""
    with Requests(args.locations).take_lock(RECOVER_SECONDS) as alone:
        if not alone:
            raise Refusal(Reason.BUSY, "The daemon is running.", "Use `jetspec abort`.")
        for unit in recover_units(args.locations):
            print(f"{unit} is restarting on its kept command.")


def _release(args: argparse.Namespace) -> None:
    requests = Requests(args.locations)
    if args.unit:
        restarting = _release_other(args.locations, args.unit, args.restart)
    elif args.once:
        with requests.take_lock(LOOK_SECONDS) as alone:
            if not alone:
                hint = "Stop it, or leave out --once."
                raise Refusal(Reason.BUSY, "The daemon is running.", hint)
            restarting = bool(release_units(args.locations, args.restart))
            requests.mark_reinstalled(True)
    else:
        restarting = _release_managed(args.locations, requests, args.restart)
    when = "is restarting on" if restarting else "was not restarted; its next start runs"
    print(f"jetspec's drop-ins are removed. vLLM {when} its own command.")


def _release_other(locations: Locations, name: str, restart: bool) -> bool:
    """Release a unit that the file named earlier. Return whether it is restarting."""
    unit = name if name.endswith(".service") else f"{name}.service"
    if owner := Dropins(locations, unit).find_other_owner():
        hint = "Release it through that instance; --instance chooses one."
        raise Refusal(Reason.BUSY, f"{unit} is managed by {owner}.", hint)
    if unit not in list_touched_units(locations):
        raise Refusal(Reason.UNIT_NOT_FOUND, f"{unit} has no drop-in of jetspec's.")
    with suppress(StatusUnreadable):
        if read_status(locations.status)["service"]["unit"] == unit:
            message = f"{unit} is the unit that the agent manages."
            raise Refusal(Reason.BUSY, message, "Leave out --unit to release it.")
    return bool(release_units(locations, restart, [unit]))


def _release_managed(locations: Locations, requests: Requests, restart: bool) -> bool:
    """Release the managed unit, and return whether it is restarting.

    Whoever holds the lock does the work, since two at once could restart vLLM twice. The holder
    may be a daemon that is just ending, so the lock is tried again and again.
    """
    deadline, asked = time.monotonic() + RELEASE_SECONDS, False
    while time.monotonic() < deadline:
        with requests.take_lock() as alone:
            if alone:
                _record(requests, restart=False)
                return bool(release_units(locations, restart))
        if not asked:
            _record(requests, restart)
            asked = True
            _check_writable(locations)
        if (restarting := _follow_daemon(locations, restart)) is not None:
            return restarting
    hint = "Run `systemctl stop jetspec`, then this again."
    raise Refusal(Reason.BUSY, "The daemon has not removed its drop-ins.", hint)


def _check_writable(locations: Locations) -> None:
    """Refuse a drop-in on a read-only file system, which the daemon would retry for ever."""
    for unit in list_touched_units(locations):
        kept = Dropins(locations, unit).kept
        if kept.exists() and os.statvfs(kept).f_flag & os.ST_RDONLY:
            message = f"{kept} cannot be removed, as its file system is read-only."
            hint = "Make it writable; the release is recorded, and jetspec then removes the file."
            raise Refusal(Reason.STORAGE_FAILED, message, hint)


def _record(requests: Requests, restart: bool) -> None:
    if trouble := requests.ask_release(restart):
        print(f"jetspec: the release holds only until the next boot: {trouble}.", file=sys.stderr)


def _follow_daemon(locations: Locations, restart: bool) -> bool | None:
    """Return whether vLLM is restarting, or None while the daemon has not released the unit."""

    def is_done(status: dict[str, Any]) -> bool:
        dropins = Dropins(locations, status["service"]["unit"])
        gone = not (dropins.kept.exists() or dropins.trial.exists())
        return gone or dropins.find_other_owner() is not None

    status = await_status(locations, LOOK_SECONDS, is_done)
    if status is None:
        return None
    # The daemon is about to do this too, but the caller's next command may be a restart.
    Systemd(locations.user).reload()
    # Units that the file named earlier are no longer the daemon's concern.
    others = [unit for unit in list_touched_units(locations) if unit != status["service"]["unit"]]
    release_units(locations, restart, others)
    return status["phase"] in ("reverting", "restarting")
