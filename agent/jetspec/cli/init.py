"""`jetspec init`: name the vLLM unit in the TOML file, and write one for those who have none."""

import argparse
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from jetspec.cli.init_runner import run_steps, undo_steps
from jetspec.cli.init_steps import (
    EditConfig,
    EnableUnit,
    StartUnit,
    Step,
    await_unit,
    create_file,
    replace_container,
    say,
)
from jetspec.cli.init_unit import (
    NewUnit,
    add_unit_arguments,
    check_absent,
    choose_settings,
    find_replaced,
    plan_unit,
    read_existing,
)
from jetspec.command.inspected import Inspected, find_server
from jetspec.command.launch import Launch, find_model_cache, inspect_command
from jetspec.command.unit import Inject, ReadFile, UnitCommand, format_environment_file
from jetspec.config.edit import edit_config
from jetspec.config.files import decode_text
from jetspec.config.model import Config
from jetspec.core.rules.guards import check_share
from jetspec.host.board import read_device
from jetspec.host.engine import Engine
from jetspec.host.files import read_text
from jetspec.host.locations import Locations, aim_commands
from jetspec.host.network import check_network
from jetspec.host.systemd.manager import Systemd, SystemdError
from jetspec.host.systemd.owners import suggest_adoption
from jetspec.host.systemd.survey import Survey
from jetspec.reasons import Reason, Refusal
from jetspec.tuning import is_path

DEFAULT_UNIT = "vllm.service"


@dataclass(frozen=True)
class Choice:
    """The unit that the file is to name, and what to tell the operator about it."""

    unit: str
    inject: Inject = "auto"
    note: str = ""
    exists: bool = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    when = parser.add_mutually_exclusive_group()
    when.add_argument("--dry-run", action="store_true", help="print the files; write nothing")
    when.add_argument(
        "--now",
        action="store_true",
        help="enable and start the unit in place of its container; wait until it serves",
    )
    when.add_argument(
        "--undo", action="store_true", help="undo every init, and start the old container again"
    )
    add_unit_arguments(parser)
    parser.add_argument("--unit-dir", type=Path, metavar="DIR", help="write a new unit here")
    parser.add_argument(
        "words",
        nargs="*",
        metavar="WORD",
        help="after --: a whole `docker run` command or, with --model, more flags for vLLM",
    )


def run(args: argparse.Namespace) -> int:
    locations: Locations = args.locations
    if args.undo:
        return _undo(args)
    data, config = read_existing(locations.config)
    new = plan_unit(args, args.unit or config.service.unit)
    scope = " --user" * locations.user
    if new:
        note = aim_commands(f"Start vLLM with `jetspec init{scope} --now`.", locations.instance)
        choice = Choice(new.path.name, note=note)
    else:
        choice = _find_unit(args, config)
    before, settings, previous = choose_settings(
        data, config, choice.unit, choice.inject, args.enable
    )
    notes = _list_notes(new, locations) if new else []
    after = edit_config(before, settings)  # Now, so that a refusal comes before any change.
    if args.dry_run:
        if new:
            print(f"# {new.path}\n{new.file.text}")
        print(f"# {locations.config}\n{decode_text(after)}")
        print(*notes, choice.note, sep="\n", file=sys.stderr)
        return 0

    steps = _list_new_files(args, new) if new else []
    for text in notes:
        say(text)
    if args.now:
        steps = _add_start(locations, choice, new, steps)
    if settings or data is None:
        path = locations.config
        steps.append(EditConfig(path=path, before=before, settings=settings, previous=previous))
    # Files written elsewhere are for another device, or a trial copy: there is nothing to undo.
    elsewhere = args.unit_dir if new else args.config
    if steps:
        run_steps(locations, steps, saved=args.now or not elsewhere)
    if not args.now:
        say(choice.note)
    if locations.instance:
        say(f"Start its agent with: systemctl{scope} enable --now {locations.agent}")
    return 0


def _undo(args: argparse.Namespace) -> int:
    if args.unit or args.enable or args.from_container or args.model or args.words:
        message = "--undo takes back all that init did, and goes with none of its other options."
        raise Refusal(Reason.INVALID_CONFIG, message, "Run `jetspec init --undo` alone.")
    undone = undo_steps(args.locations)
    say("All that init did is undone." if undone else "init has done nothing that it could undo.")
    return 0


def _list_notes(new: NewUnit, locations: Locations) -> list[str]:
    warnings = (*new.warnings, *check_share(read_device(locations.sysroot), new.launch.deployment))
    return [*new.changes, *(f"Warning: {each.message} {each.hint}" for each in warnings)]


def _find_unit(args: argparse.Namespace, config: Config) -> Choice:
    """Choose the unit that was asked for, else the one that the file names, else look for one."""
    user, service = args.locations.user, config.service
    name = args.unit
    if not name and "unit" in service.model_fields_set and _read_units(user, service.unit):
        name = service.unit
    choice = choose_unit(_read_units(user, name), name, read_text)
    if choice.exists:
        return choice
    hint = suggest_adoption(user) or "`jetspec init --model MODEL` writes one."
    if args.now:
        raise Refusal(Reason.UNIT_NOT_FOUND, choice.note, hint)
    return replace(choice, unit=service.unit, note=f"{choice.note} {hint}")


def _add_start(
    locations: Locations, choice: Choice, new: NewUnit | None, files: list[Step]
) -> list[Step]:
    """Return `files` with the steps of --now round them, and download what the start needs."""
    enable: list[Step] = [EnableUnit(unit=choice.unit)]
    if new:
        launch, downloads = new.launch, new.downloads
    else:
        survey = Survey(locations, choice.unit)
        survey.systemd.reload()
        reading = survey.look(choice.inject)
        if survey.source is None:
            message = f"systemd has no usable unit named {choice.unit}."
            raise Refusal(Reason.UNIT_NOT_FOUND, message, f"See `systemctl status {choice.unit}`.")
        launch, downloads = reading.launch, reading.downloads
        enable = enable if survey.properties["UnitFileState"] == "disabled" else []
        if reading.view.state not in ("stopped", "dead"):
            await_unit(survey, choice.inject)
            return enable
    if launch.container and not launch.url_known:
        raise Refusal(
            Reason.NOT_SERVING,
            "vLLM cannot be reached at a fixed port of the host, so init could not see it serve.",
            "Leave out --now, start the unit yourself, and set service.url.",
        )
    old = find_replaced(launch, new.source if new else None, locations.user)
    if offline := check_network(downloads, launch):
        raise Refusal(offline.reason, offline.message, offline.hint)
    start = StartUnit(unit=choice.unit, inject=choice.inject)
    if launch.container:
        engine = Engine(launch.container.client)
        if not engine.inspect_image(launch.container.image):
            say(f"Pulling {launch.container.image}.")
            engine.ask("pull", launch.container.image, timeout=None)
        if old:
            _save_model(engine, old, launch)
            first, stop = replace_container(engine, old)
            return [*first, *files, *enable, stop, start]
    return [*files, *enable, start]


def _save_model(engine: Engine, container: Inspected, launch: Launch) -> None:
    """Copy a model that was downloaded into the container itself to the unit's cache."""
    server, model = find_server(container, read_text), launch.deployment.model or "/"
    if server is None or server.deployment.model != model or is_path(model):
        return
    name = f"models--{model.replace('/', '--')}"
    inside = f"{find_model_cache(server)}/{name}"
    outside = launch.host_path(f"{find_model_cache(launch)}/{name}")
    if server.is_mounted(inside) or outside is None or Path(outside).exists():
        return
    unfinished = Path(f"{outside}.tmp")
    try:
        unfinished.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(unfinished, ignore_errors=True)
        say(f"Looking for {model} in {container.name}, to copy it to {unfinished.parent}.")
        engine.ask("cp", f"{container.id}:{inside}", str(unfinished), timeout=None)
        unfinished.rename(outside)
    except OSError as error:
        say(f"It was not copied: {error}")
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)


def choose_unit(units: dict[str, UnitCommand], asked: str | None, read: ReadFile) -> Choice:
    """Choose the one unit that runs vLLM, and how jetspec can change it."""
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
    """Return what to write for a unit, and whether it is seen to run vLLM."""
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
            "Run this on the device, or write a new unit with --model MODEL --unit-dir DIR.",
        ) from None
    return {name: command for name, command in commands.items() if command is not None}


def _list_new_files(args: argparse.Namespace, new: NewUnit) -> list[Step]:
    # A new file would also hide a unit of the same name in any other folder.
    check_absent(
        new, loaded=not args.unit_dir and bool(_read_units(args.locations.user, new.path.name))
    )
    variables = create_file(new.private_path, format_environment_file(new.file.private), 0o600)
    unit = create_file(new.path, new.file.text, 0o644, is_unit=args.now or not args.unit_dir)
    return [variables, unit] if new.file.private else [unit]
