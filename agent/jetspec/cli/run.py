"""`jetspec run`: the daemon."""

import argparse

from jetspec.daemon.logs import configure_logs, read_settings
from jetspec.daemon.process import Daemon
from jetspec.host.systemd.managed import ManagedUnit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "JETSPEC_LOG_LEVEL is debug, info, warning or error."


def run(args: argparse.Namespace) -> int:
    settings = read_settings()
    configure_logs(settings.log_level, settings.journal_stream)
    Daemon(args.locations, ManagedUnit(args.locations), settings.watchdog_usec / 1e6).run()
    return 0
