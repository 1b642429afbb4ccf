"""`jetspec wait`: block until the agent has finished with the inputs as they are now."""

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from jetspec.cli.status import UNKNOWN, print_status
from jetspec.cli.views import Document, describe_progress
from jetspec.config.values import BadValue, parse_duration
from jetspec.host.locations import Locations, aim_commands
from jetspec.host.requests import Requests
from jetspec.reasons import BETWEEN_STEPS, FINAL_PHASES, Reason, Refusal
from jetspec.report.reader import STALE_SECONDS, StatusUnreadable, read_status

LINES_A_STEP = 5
_NO_COUNTS = dict.fromkeys(("done", "total", "seconds_left"))

POLL_SECONDS = 0.1
STOPPED_SECONDS = 10.0
"""How long a stopped agent is given, in case it is only being restarted."""


class ProgressView:
    """Shows a run's progress: a bar on a terminal, and a few lines in a pipe."""

    def __init__(self) -> None:
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        columns = (BarColumn(bar_width=24), TextColumn("{task.description}", markup=False))
        self._bar = Progress(*columns, console=self._console, transient=True)
        self._task = self._bar.add_task("", total=None)
        self._said, self._part, self._longest = "", 0, 0

    def show(self, status: Document) -> None:
        # It is said for a moment between any two steps, and tells nothing.
        if status["message"] not in (self._said, BETWEEN_STEPS):
            self._said, self._part, self._longest = status["message"], 0, 0
            self._console.print(f"{status['phase']}: {self._said}")
        progress = status["progress"] or {"step": status["phase"], **_NO_COUNTS}
        done, total, left = progress["done"], progress["total"], progress["seconds_left"]
        if not total and left is not None:  # A start has only its time to go by.
            self._longest = max(self._longest, left)
            done, total = self._longest - left, self._longest
        if self._console.is_terminal:
            self._bar.start()
            self._bar.tasks[0].total = total or None
            self._bar.update(
                self._task, completed=done or 0, description=describe_progress(progress)
            )
        elif total and self._part != (part := LINES_A_STEP * done // total):
            self._part = part
            self._console.print(f"  {describe_progress(progress)}")

    def close(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=_read_timeout,
        default=float("inf"),
        metavar="TIME",
        help="exit 3 after this long: seconds, or 90s, 30m, 2h (default: no limit)",
    )
    parser.add_argument("--json", action="store_true", help="print the final status as JSON")


def run(args: argparse.Namespace) -> int:
    view, deadline = ProgressView(), time.monotonic() + args.timeout

    def is_settled(status: Document) -> bool:
        if args.config:
            _check_file(args.locations.config, status)
        done = status["phase"] in FINAL_PHASES
        if not done and not args.json and status["phase"] != "stopped":
            view.show(status)
        return done

    with closing(view):
        status = await_status(args.locations, args.timeout, is_settled)
    try:
        print_status(status or read_status(args.locations.status), args.json)
    except StatusUnreadable as problem:
        print(f"jetspec: {problem}", file=sys.stderr)
    if status:
        return int(status["health"])
    why = f"not settled after {args.timeout:g} s"
    if time.monotonic() < deadline:
        why = "the agent is not running; see `systemctl status jetspec`"
    print(f"jetspec: {aim_commands(why, args.locations.instance)}.", file=sys.stderr)
    return UNKNOWN


def await_status(
    locations: Locations, timeout: float, accept: Callable[[Document], bool]
) -> Document | None:
    """Return the first accepted status whose inputs were read after this call began.

    Return None after `timeout`, or once the agent has stopped or is silent.
    """
    began_unix, began = time.time(), time.monotonic()
    Requests(locations).wake_daemon()
    last: Document = {}
    heard_at = 0.0
    while True:
        waited = time.monotonic() - began
        with suppress(StatusUnreadable):
            status = read_status(locations.status)
            # Measured from now, since NTP may set the clock while we wait.
            fresh = status["observed_at_unix"] >= min(began_unix, time.time() - waited + 1)
            last, heard_at = status, heard_at if status == last else waited
            if fresh and accept(status):
                return status
        patience = STOPPED_SECONDS if last.get("phase") == "stopped" else STALE_SECONDS
        if waited >= timeout or waited - heard_at > patience:
            return None
        time.sleep(POLL_SECONDS)


def _check_file(path: Path, status: Document) -> None:
    """Refuse a file that the agent does not read, whose outcome would be another file's."""
    read = status["config"]["path"]
    if read and Path(read).resolve() != path.resolve():
        raise Refusal(
            Reason.INVALID_CONFIG,
            f"No agent reads {path}; this one reads {read}.",
            f"Copy it there, or see what it would do with `jetspec plan {path}`.",
        )


def _read_timeout(text: str) -> float:
    try:
        return parse_duration(text, 0, 365 * 86400)
    except BadValue as bad:
        raise argparse.ArgumentTypeError(f"{bad}. {bad.hint}") from None
