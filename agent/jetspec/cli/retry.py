"""`jetspec retry`: forget past verdicts, take back a release, and try again."""

import argparse

from jetspec.host.locations import aim_commands
from jetspec.host.requests import Requests


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It works with the daemon down too, and takes effect when that starts."


def run(args: argparse.Namespace) -> int:
    Requests(args.locations).ask_retry()
    said = "jetspec will try again; `jetspec wait` follows it."
    print(aim_commands(said, args.locations.instance))
    return 0
