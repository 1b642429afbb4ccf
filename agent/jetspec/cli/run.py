"""`jetspec run`: the daemon."""

import argparse

from pydantic import ValidationError

from jetspec.core.reasons import Reason, Refusal
from jetspec.daemon.logs import configure_logs
from jetspec.daemon.process import Daemon
from jetspec.daemon.settings import Settings
from jetspec.host.managed import ManagedUnit


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "JETSPEC_LOG_LEVEL is debug, info, warning or error."


def run(args: argparse.Namespace) -> int:
    try:
        settings = Settings()
    except ValidationError as error:
        problem = error.errors()[0]
        message = f"The environment's {problem['loc'][0]} cannot be {problem['input']!r}."
        raise Refusal(Reason.INVALID_CONFIG, message, f"{problem['msg']}.") from None
    configure_logs(settings.log_level, settings.journal_stream)
    Daemon(args.locations, ManagedUnit(args.locations), settings.watchdog_usec / 1e6).run()
    return 0
