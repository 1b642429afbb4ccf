"""`jetspec release`: remove our drop-ins, and stay off the unit until `jetspec retry`."""

import argparse
import sys

from jetspec.cli.wait import await_status
from jetspec.core.reasons import Reason, Refusal
from jetspec.host.dropins import Dropins, list_touched_units
from jetspec.host.locations import Locations
from jetspec.host.recovery import release_units
from jetspec.host.requests import Requests

PATIENCE_SECONDS = 90.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--restart", action="store_true", help="restart vLLM on its own command now"
    )
    parser.add_argument(
        "--once",
        action="store_true",
        help="with the daemon stopped: only remove the drop-ins, so that it may start afresh",
    )


def run(args: argparse.Namespace) -> int:
    requests = Requests(args.locations)
    with requests.take_lock() as alone:
        if alone:
            restarting = _release_alone(args.locations, requests, args.restart, args.once)
    if not alone:
        if args.once:
            raise Refusal(Reason.BUSY, "The daemon is running.", "Stop it, or leave out --once.")
        restarting = _release_through_daemon(args.locations, requests, args.restart)
    when = "is restarting on" if restarting else "was not restarted; its next start runs"
    print(f"jetspec's drop-ins are removed. vLLM {when} its own command.")
    return 0


def _release_alone(locations: Locations, requests: Requests, restart: bool, once: bool) -> bool:
    try:
        if not once:
            requests.ask_release(restart=False)
    except OSError as error:
        print(f"jetspec: the release cannot be recorded ({error}).", file=sys.stderr)
        print("Keep the agent stopped, or it will take the unit up again.", file=sys.stderr)
    return bool(release_units(locations, restart))


def _release_through_daemon(locations: Locations, requests: Requests, restart: bool) -> bool:
    """The daemon does the work, since two of us at once could restart vLLM twice."""
    requests.ask_release(restart)

    def is_done(status: dict[str, object]) -> bool:
        service = status["service"]
        assert isinstance(service, dict)
        dropins = Dropins(locations, service["unit"])
        return not (dropins.kept.exists() or dropins.trial.exists())

    status = await_status(locations, PATIENCE_SECONDS, is_done)
    if status is None:
        hint = "Run `systemctl stop jetspec`, then this again."
        raise Refusal(Reason.BUSY, "The daemon has not removed its drop-ins.", hint)
    # Units that the file named earlier are no longer the daemon's concern.
    others = [unit for unit in list_touched_units(locations) if unit != status["service"]["unit"]]
    release_units(locations, restart, others)
    return status["phase"] in ("reverting", "restarting")
