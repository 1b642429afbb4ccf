"""`jetspec init`: write a starting file, and a vLLM unit for those who have none."""

import argparse
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from jetspec.cli.init_config import build_tables, fill_config, format_config
from jetspec.cli.init_start import attempt, say, start_unit
from jetspec.cli.init_unit import NewUnit, plan_unit
from jetspec.command.launch import inspect_command
from jetspec.command.unit import Inject, ReadFile, UnitCommand
from jetspec.host.files import read_text, write_file
from jetspec.host.systemd.containers import suggest_adoption
from jetspec.host.systemd.manager import Systemd, SystemdError
from jetspec.reasons import Reason, Refusal

DEFAULT_UNIT = "vllm.service"


@dataclass(frozen=True)
class Choice:
    unit: str
    inject: Inject = "auto"
    note: str = ""
    exists: bool = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--unit", help="the unit that runs vLLM (default: look for it)")
    parser.add_argument("--enable", action="store_true", help="turn speculation on in the file")
    when = parser.add_mutually_exclusive_group()
    when.add_argument("--dry-run", action="store_true", help="print the files; write nothing")
    when.add_argument(
        "--now",
        action="store_true",
        help="enable and start the unit in place of a running container; wait until it serves",
    )
    group = parser.add_argument_group("writing a vLLM unit")
    group.add_argument(
        "words",
        nargs="*",
        metavar="WORD",
        help="after --: a whole `docker run` command or, with --model, more flags for vLLM",
    )
    group.add_argument("--from-container", metavar="NAME", help="do what this container does")
    group.add_argument("--model", help="serve this repo id or folder by NVIDIA's recipe")
    group.add_argument("--image", help="with --model: the image (default: the board's)")
    group.add_argument("--host", help="with --model: listen here (default: 127.0.0.1)")
    group.add_argument("--port", type=int, help="with --model: on this port (default: 8000)")
    group.add_argument("--cache", type=Path, metavar="DIR", help="holds huggingface/ (~/.cache)")
    group.add_argument("--unit-dir", type=Path, metavar="DIR", help="write the unit here")


def run(args: argparse.Namespace) -> int:
    _check_sources(args)
    user, new = args.locations.user, None
    name = args.unit and args.unit.removesuffix(".service") + ".service"
    if args.model is None and not (args.words or args.from_container):
        choice = choose_unit(_read_units(user, name), name, read_text)
        if not choice.exists:
            hint = suggest_adoption(user) or "`jetspec init --model MODEL` writes one."
            if args.now:
                raise Refusal(Reason.UNIT_NOT_FOUND, choice.note, hint)
            choice = Choice(choice.unit, note=f"{choice.note} {hint}")
    else:
        name = name or DEFAULT_UNIT
        new = plan_unit(args, name)
        scope = " --user" if user else ""
        scope += f" --instance {args.locations.instance}" if args.locations.instance else ""
        choice = Choice(name, note=f"Start vLLM with: jetspec init{scope} --unit {name} --now")
    config: Path = args.locations.config
    tables = build_tables(choice.unit, choice.inject, args.enable)
    settings = format_config(tables)
    if args.dry_run:
        for path, text in {**({new.path: new.text} if new else {}), config: settings}.items():
            print(f"# {path}\n{text}")
        print(*(new.notes if new else ()), choice.note, sep="\n", file=sys.stderr)
        return 0

    with ExitStack() as undo:
        if new:
            _check_absent(args, new)
            _write_unit(new, undo, reload=Systemd(user) if args.now else None)
        if args.now:
            start_unit(args.locations, choice.unit, choice.inject, new.source if new else None)
            undo.pop_all()
        # Last, since the agent acts on it at once.
        if os.path.lexists(config):
            before = read_text(config)
            after = None if before is None else fill_config(before, tables)
            if after and after != before:
                _write(config.resolve(), after, config.stat().st_mode & 0o777)
        else:
            after = settings
            _create_file(config, settings, 0o644, undo)
        undo.pop_all()
    if after is None:
        print(f"{config} has settings and is left as it is. A new one would hold:\n\n{settings}")
    if not args.now:
        print(choice.note)
    if args.locations.instance:
        print(
            f"Start its agent with: systemctl{' --user' * user} enable --now {args.locations.agent}"
        )
    return 0 if after or new or args.now else 1


def choose_unit(units: dict[str, UnitCommand], asked: str | None, read: ReadFile) -> Choice:
    """The one unit that runs vLLM, and how jetspec can change it."""
    if asked and asked not in units:
        raise Refusal(
            Reason.UNIT_NOT_FOUND,
            f"There is no unit {asked}.",
            "Add --user for a user unit, or --model MODEL to write one.",
        )
    if asked:
        return _judge_unit(asked, units[asked], read)[0]
    judged = [_judge_unit(name, command, read) for name, command in units.items()]
    sure = [choice for choice, seen in judged if seen]
    likely = [choice for choice, _ in judged if "vllm" in choice.unit.lower()]
    found = sure or likely
    if len(found) > 1:
        raise Refusal(
            Reason.UNIT_NOT_FOUND,
            f"Several units may run vLLM: {', '.join(choice.unit for choice in found)}.",
            "Name one with --unit.",
        )
    return found[0] if found else Choice(DEFAULT_UNIT, note="No unit runs vLLM.", exists=False)


def _judge_unit(name: str, command: UnitCommand, read: ReadFile) -> tuple[Choice, bool]:
    """What to write for a unit, and whether it is seen to run vLLM."""
    try:
        launch = inspect_command(command, "auto", read)
        model = launch.deployment.model or "vLLM's default model"
        return Choice(name, note=f"{name} serves {model} at {launch.url}."), True
    except Refusal as refusal:
        problem = f"{refusal.finding.message} {refusal.finding.hint}"
    try:
        launch = inspect_command(command, "environment", read)
    except Refusal:
        return Choice(name, note=f"{name}: {problem}"), False
    seen = launch.deployment.model is not None
    if launch.takes_variables:
        return Choice(name, "environment", f"{name} takes jetspec's variables."), seen
    return Choice(name, note=f"{name}: {problem}"), seen


def _read_units(user: bool, asked: str | None) -> dict[str, UnitCommand]:
    systemd = Systemd(user)
    try:
        names = [asked] if asked else [n for n in systemd.list_services() if "jetspec" not in n]
        commands = {name: systemd.read_command(name) for name in names}
    except SystemdError as error:
        raise Refusal(
            Reason.UNIT_NOT_FOUND,
            f"systemd cannot be asked about its units: {str(error).rstrip('.')}.",
            "RunCommand this on the device, or write a new unit with --model MODEL --unit-dir DIR.",
        ) from None
    return {name: command for name, command in commands.items() if command is not None}


def _check_sources(args: argparse.Namespace) -> None:
    """An option that would have no effect is refused, not dropped."""
    if args.from_container is not None and (args.model is not None or args.words):
        message = "--from-container goes with neither --model nor a command."
        raise Refusal(Reason.INVALID_CONFIG, message, "Edit the unit afterwards to change it.")
    given = [f"--{key}" for key in ("image", "host", "port") if vars(args)[key] is not None]
    if given and (args.from_container or args.words) and args.model is None:
        message = f"{given[0]} goes only with --model."
        raise Refusal(Reason.INVALID_CONFIG, message, "Edit the unit afterwards to change it.")


def _check_absent(args: argparse.Namespace, new: NewUnit) -> None:
    name = new.path.name
    # A new file would also hide a unit of the same name in any other folder.
    if os.path.lexists(new.path) or (not args.unit_dir and _read_units(args.locations.user, name)):
        raise Refusal(
            Reason.INVALID_CONFIG,
            f"The unit {name} exists, and init overwrites nothing.",
            f"`jetspec init --unit {name} --now` starts it; --unit NAME gives a new one its name.",
        )
    if new.secrets and os.path.lexists(new.secrets_path):
        raise Refusal(
            Reason.INVALID_CONFIG,
            f"The unit's secrets belong in {new.secrets_path}, and init overwrites nothing.",
            "Move that file away, or choose another name with --unit.",
        )


def _write_unit(new: NewUnit, undo: ExitStack, reload: Systemd | None) -> None:
    if reload:
        undo.callback(attempt, reload.reload)
    for note in new.notes:
        print(note)
    if new.secrets:
        _create_file(new.secrets_path, new.secrets, 0o600, undo)
    _create_file(new.path, new.text, 0o644, undo)


def _create_file(path: Path, text: str, mode: int, undo: ExitStack) -> None:
    _write(path, text, mode)
    undo.callback(_remove, path)


def _write(path: Path, text: str, mode: int) -> None:
    try:
        write_file(path, text.encode(errors="surrogateescape"), mode)
    except OSError as error:
        raise Refusal(
            Reason.STORAGE_FAILED,
            f"Cannot write {path}: {error.strerror}.",
            "RunCommand it with sudo, or add --user for a user unit.",
        ) from None
    say(f"Wrote {path}.")


def _remove(path: Path) -> None:
    path.unlink()
    say(f"Removed {path} again.")
