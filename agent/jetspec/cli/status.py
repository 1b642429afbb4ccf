"""`jetspec status`: what runs, and why."""

import argparse
import json
import sys
import time
from typing import Any

from jetspec.cli.views import make_console, show_status
from jetspec.host.locations import aim_commands
from jetspec.report.reader import StatusUnreadable, is_stale, read_status

UNKNOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print status.json")


def run(args: argparse.Namespace) -> int:
    try:
        status = read_status(args.locations.status)
        print_status(status, args.json)
    except StatusUnreadable as problem:
        hint = aim_commands("See `systemctl status jetspec`.", args.locations.instance)
        print(f"jetspec: {problem}\n{hint}", file=sys.stderr)
        return UNKNOWN
    if is_stale(status, time.time()) and status["phase"] != "stopped":
        print(f"jetspec: the agent has been silent since {status['updated_at']}.", file=sys.stderr)
    return 0


def print_status(status: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(status, indent=2))
        return
    try:
        show_status(make_console(), status)
    except (LookupError, TypeError) as error:
        raise StatusUnreadable("status.json is not a status that this jetspec knows.") from error
