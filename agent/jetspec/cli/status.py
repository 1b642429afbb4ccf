"""`jetspec status`: what runs, and why."""

import argparse
import json
import sys
import time
from typing import Any

from jetspec.cli.views import make_console, show_status
from jetspec.host.locations import aim_commands, list_instances
from jetspec.report.reader import StatusUnreadable, is_stale, read_status

UNKNOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print status.json")


def run(args: argparse.Namespace) -> int:
    statuses, asked = {}, args.locations.instance
    instances = list_instances(args.locations)
    for locations in instances:
        try:
            status = statuses[locations.instance] = read_status(locations.status)
            if not args.json:
                if locations.instance != asked:
                    print(f"\n{locations.agent}")
                print_status(status, as_json=False)
        except StatusUnreadable as problem:
            statuses.pop(locations.instance, None)
            hint = aim_commands("See `systemctl status jetspec`.", locations.instance)
            print(f"jetspec: {problem}\n{hint}", file=sys.stderr)
            continue
        if is_stale(status, time.time()) and status["phase"] != "stopped":
            silence = f"{locations.agent} has been silent since {status['updated_at']}"
            print(f"jetspec: {silence}.", file=sys.stderr)
    if args.json and statuses:
        others = {name: status for name, status in statuses.items() if name != asked}
        print_status(statuses.get(asked, {}) | ({"instances": others} if others else {}), True)
    return 0 if len(statuses) == len(instances) else UNKNOWN


def print_status(status: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(status, indent=2))
        return
    try:
        show_status(make_console(), status)
    except (LookupError, TypeError) as error:
        raise StatusUnreadable("status.json is not a status that this jetspec knows.") from error
