"""`jetspec recover`: end a trial with no daemon. The unit and the package's scripts call it."""

import argparse

from jetspec.host.requests import Requests
from jetspec.host.systemd.recovery import recover_units
from jetspec.reasons import Reason, Refusal

PATIENCE_SECONDS = 5.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It needs neither the TOML file nor the state, and is safe to repeat."


def run(args: argparse.Namespace) -> int:
    with Requests(args.locations).take_lock(PATIENCE_SECONDS) as alone:
        if not alone:
            raise Refusal(Reason.BUSY, "The daemon is running.", "Use `jetspec abort`.")
        for unit in recover_units(args.locations):
            print(f"{unit} is restarting on its kept command.")
    return 0
