"""The `jetspec` command. Only the chosen command's module is imported, so each starts quickly."""

import argparse
import errno
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from jetspec import __version__
from jetspec.host.locations import INSTANCE, Locations, aim_commands, find_locations

USAGE_ERROR = 3
"""argparse's own 2 would mean CRITICAL to a monitoring system."""

COMMANDS = {
    "run": "run the daemon",
    "status": "show what runs, and why",
    "wait": "wait until the latest edit is settled; exit with the health",
    "plan": "show what the file would do, and change nothing",
    "validate": "check the desired-state file and the files that it names",
    "check": "report the status as a Nagios plugin",
    "history": "list past runs, or show one",
    "bench": "measure any running vLLM server",
    "retry": "forget past verdicts, take back a release, and try again",
    "abort": "end the run under way, and go back",
    "release": "remove jetspec's drop-ins, and stay off the unit until retry",
    "recover": "end a trial while the daemon is down",
    "init": "write a starting file from what is found on this device",
    "config": "print the effective settings",
    "export": "print a file that pins what this device found, for other devices",
    "schema": "print the JSON Schema of the file or of the status",
    "demo": "watch the loop run, with no root, systemd or GPU",
}
_NEED_AN_AGENT = ("wait", "history", "retry", "abort", "release")
"""For a misspelt instance, these would wait for ever or seem to succeed."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.print_usage(sys.stderr)
        self.exit(USAGE_ERROR, f"{self.prog}: {message}\n")


def build_parser(only: str | None = None) -> argparse.ArgumentParser:
    """With `only`, just that command is there; with an empty one, all are, without options."""
    parser = _Parser(
        prog="jetspec",
        description="Keeps speculative decoding on a vLLM service only when it is proven faster.",
    )
    parser.add_argument("--version", action="version", version=f"jetspec {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in [only] if only else COMMANDS:
        summary = COMMANDS[name]
        command = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."
        )
        if only == "":
            continue
        command.add_argument("--config", metavar="FILE", help="the desired-state file")
        command.add_argument("--user", action="store_true", help="work with a user's own units")
        command.add_argument(
            "--instance",
            type=_read_instance,
            metavar="NAME",
            help="work with jetspec@NAME.service and NAME.toml",
        )
        import_module(f"jetspec.cli.{name}").add_arguments(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(_put_command_first(list(sys.argv[1:] if argv is None else argv)))
    args.locations = find_locations(args.user, args.config, instance=args.instance or "")
    try:
        if args.instance and args.command in _NEED_AN_AGENT:
            _check_instance(args.locations)
        code: int = import_module(f"jetspec.cli.{args.command}").run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, `head` say, has had enough; Python must not complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if (lines := _explain(error)) is None:
            raise
        text = aim_commands("\n".join(filter(None, lines)), args.locations.instance)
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
    from jetspec.reasons import Reason, Refusal

    if not any(map(os.path.exists, (locations.config, locations.runtime_dir, locations.state_dir))):
        message = f"There is no instance {locations.instance}: {locations.config} does not exist."
        raise Refusal(Reason.INVALID_CONFIG, message, "`jetspec init --unit UNIT` makes one.")


def _put_command_first(words: list[str]) -> list[str]:
    """`jetspec --user status` is how systemctl has taught people to write it."""
    at, with_value = 0, ("--config", "--instance")
    while at < len(words) and words[at].partition("=")[0] in ("--user", *with_value):
        at += 2 if words[at] in with_value else 1
    return [*words[at : at + 1], *words[:at], *words[at + 1 :]]


def _parse(words: list[str]) -> argparse.Namespace:
    if words and words[0] in COMMANDS:
        return build_parser(words[0]).parse_args(words)
    from difflib import get_close_matches

    parser = build_parser("")
    if not words:
        parser.exit(USAGE_ERROR, parser.format_help())
    if not words[0].startswith("-"):
        near = get_close_matches(words[0], COMMANDS, n=1)
        hint = f"Did you mean `jetspec {near[0]}`?" if near else "See `jetspec --help`."
        parser.error(f"there is no command named {words[0]!r}. {hint}")
    return parser.parse_args(words)


def _explain(error: Exception) -> tuple[str, str | None] | None:
    from jetspec.host.files import describe_error
    from jetspec.host.systemd.manager import SystemdError
    from jetspec.reasons import Refusal

    if isinstance(error, Refusal):
        return error.finding.message, error.finding.hint
    if isinstance(error, PermissionError):
        return f"{error.filename} needs more rights.", "Run this as root, or with --user."
    if isinstance(error, SystemdError):
        return str(error), "This needs a running systemd; `jetspec demo` does not."
    if not isinstance(error, OSError):
        return None
    hints = {
        errno.ENOSPC: "Free some space there, then run this again.",
        errno.EROFS: "Make that file system writable, then run this again.",
    }
    return f"{describe_error(error).rstrip('.')}.", hints.get(error.errno or 0)
