"""The `jetspec` command.

Each subcommand is a module with `add_arguments` and `run`. Only the chosen one is imported:
all of them together take most of a second, and monitoring systems poll `jetspec status`.
"""

import argparse
import errno
import os
import sys
from collections.abc import Container, Sequence
from importlib import import_module
from typing import NoReturn

from jetspec import __version__
from jetspec.host.files import describe_error
from jetspec.host.locations import INSTANCE, Locations, aim_commands, find_locations
from jetspec.host.systemd.manager import SystemdError
from jetspec.reasons import Reason, Refusal

USAGE_ERROR = 3
"""argparse's own 2 would mean CRITICAL to a monitoring system."""

COMMANDS = {
    "run": "run the agent, as jetspec.service does",
    "status": "show what runs, and why",
    "wait": "wait for the result of the latest edit; exit 0 if vLLM runs as asked",
    "plan": "show what jetspec would do and the outage it would cost; change nothing",
    "validate": "check the TOML file and the files that it names",
    "check": "report the status as a Nagios plugin",
    "history": "list past runs, or show one",
    "bench": "measure any running vLLM server",
    "retry": "measure and search again from the start; also resumes after abort or release",
    "abort": "end the run under way, and restore the best proven command",
    "release": "remove jetspec's drop-ins, and leave the unit alone until retry",
    "recover": "end a trial while the agent is down",
    "init": "find vLLM's unit or write one for a container, and name it in the TOML file",
    "config": "print the effective settings",
    "export": "print a TOML file with the settings found here, for other devices",
    "schema": "print the JSON Schema of the TOML file or of the status",
    "demo": "watch a run against a simulated vLLM, with no root, systemd or GPU",
}
_SHARED_MODULES = dict.fromkeys(("retry", "abort", "release", "recover"), "control")
_NEED_AN_AGENT = ("wait", "history", "retry", "abort", "release")
"""For a misspelt instance, these would wait for ever or seem to succeed."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(USAGE_ERROR, f"{self.prog}: {message}\n")


def build_parser(chosen: Container[str] = COMMANDS) -> argparse.ArgumentParser:
    """Build the parser. Only the `chosen` commands get their options, and are imported."""
    parser = _Parser(
        prog="jetspec",
        description="Keeps speculative decoding on a vLLM service only when it is proven faster.",
    )
    parser.add_argument("--version", action="version", version=f"jetspec {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description)
        command.add_argument("--config", metavar="FILE", help="use this TOML file")
        command.add_argument("--user", action="store_true", help="work with a user's own units")
        command.add_argument(
            "--instance",
            type=_read_instance,
            metavar="NAME",
            help="work with jetspec@NAME.service and NAME.toml",
        )
        if name in chosen:
            module = import_module(f"jetspec.cli.{_SHARED_MODULES.get(name, name)}")
            command.set_defaults(command=name, handler=module.run)
            module.add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    parser = build_parser(words[:1])
    if not words:
        parser.exit(USAGE_ERROR, parser.format_help())
    args = parser.parse_args(words)
    args.locations = find_locations(args.user, args.config, instance=args.instance or "")
    try:
        if args.instance and args.command in _NEED_AN_AGENT:
            _check_instance(args.locations)
        code: int = args.handler(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, `head` say, has had enough; Python must not complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Refusal, SystemdError, OSError) as error:
        text = aim_commands("\n".join(filter(None, _explain(error))), args.locations.instance)
        print("jetspec:", text, file=sys.stderr)
        return 1
    return code


def _read_instance(name: str) -> str:
    if not INSTANCE.fullmatch(name):
        raise argparse.ArgumentTypeError(
            f"{name!r} cannot name an instance. Use up to 32 letters, digits, - and _, "
            "and leave the option out for jetspec.service itself."
        )
    return name


def _check_instance(locations: Locations) -> None:
    if not any(map(os.path.exists, (locations.config, locations.runtime_dir, locations.state_dir))):
        message = f"There is no instance {locations.instance}: {locations.config} does not exist."
        raise Refusal(Reason.INVALID_CONFIG, message, "`jetspec init --unit UNIT` makes one.")


def _explain(error: Refusal | SystemdError | OSError) -> tuple[str, str | None]:
    """Return the message and the hint to print for an error."""
    if isinstance(error, Refusal):
        return error.finding.message, error.finding.hint
    if isinstance(error, PermissionError):
        return f"{error.filename} needs more rights.", "Run this as root, or with --user."
    if isinstance(error, SystemdError):
        return str(error), "This needs a running systemd; `jetspec demo` does not."
    hints = {
        errno.ENOSPC: "Free some space there, then run this again.",
        errno.EROFS: "Make that file system writable, then run this again.",
    }
    return f"{describe_error(error).rstrip('.')}.", hints.get(error.errno or 0)
