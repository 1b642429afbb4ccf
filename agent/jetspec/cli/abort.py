"""`jetspec abort`: end the run under way, and go back to the kept command."""

import argparse

from jetspec.host.locations import aim_commands
from jetspec.host.requests import Requests
from jetspec.host.systemd.recovery import recover_units


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A search keeps the best that it has proven. `jetspec retry` starts again."


def run(args: argparse.Namespace) -> int:
    requests = Requests(args.locations)
    requests.ask_abort()
    with requests.take_lock(0.2) as alone:
        if alone:
            recover_units(args.locations)
    said = "Any run under way ends, and the kept command is put back; see `jetspec wait`."
    print(aim_commands(said, args.locations.instance))
    return 0
