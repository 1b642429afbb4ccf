"""`jetspec wait`: block until the agent has finished with the inputs as they are now."""

import argparse
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from jetspec.cli.progress import ProgressView
from jetspec.cli.status import UNKNOWN, print_status
from jetspec.config.spellings import BadValue, parse_duration
from jetspec.host.locations import Locations, aim_commands
from jetspec.host.requests import Requests
from jetspec.reasons import Reason, Refusal
from jetspec.report.reader import StatusUnreadable, read_status

POLL_SECONDS = 0.1
SILENCE_SECONDS = 30.0

Document = dict[str, Any]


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
    view = ProgressView()

    def is_settled(status: Document) -> bool:
        if args.config:
            _check_file(args.locations.config, status)
        done = status["phase"] in ("settled", "paused")
        if not done and not args.json:
            view.show(status)
        return done

    with closing(view):
        status = await_status(args.locations, args.timeout, is_settled)
    if status:
        print_status(status, args.json)
        return int(status["health"])
    try:
        print_status(read_status(args.locations.status), args.json)
    except StatusUnreadable as problem:
        print(f"jetspec: {problem}", file=sys.stderr)
    print(f"jetspec: not settled after {args.timeout:g} s.", file=sys.stderr)
    return UNKNOWN


def await_status(
    locations: Locations, timeout: float, accept: Callable[[Document], bool]
) -> Document | None:
    """The first acceptable status made from inputs that were read after this call began."""
    began_unix, began = time.time(), time.monotonic()
    Requests(locations).wake_daemon()
    heard = False
    while True:
        waited = time.monotonic() - began
        with suppress(StatusUnreadable):
            status = read_status(locations.status)
            # Measured from now, since NTP may set the clock while we wait.
            fresh = status["observed_at_unix"] >= min(began_unix, time.time() - waited + 1)
            heard = heard or fresh
            if fresh and accept(status):
                return status
        if waited >= timeout:
            return None
        if not heard and waited > SILENCE_SECONDS:
            heard = True
            hint = aim_commands("see `systemctl status jetspec`", locations.instance)
            print(f"jetspec: the agent is silent; {hint}.", file=sys.stderr)
        time.sleep(POLL_SECONDS)


def _check_file(path: Path, status: Document) -> None:
    """Otherwise the outcome for another file would pass for this one's."""
    read = status["config"].get("path")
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
