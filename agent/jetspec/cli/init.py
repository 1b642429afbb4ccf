"""`jetspec init`: write a starting file, and a vLLM unit for those who have none."""

import argparse
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from jetspec.command.launch import inspect_command
from jetspec.command.recipe import Recipe, format_unit
from jetspec.command.unit import ReadFile, UnitCommand
from jetspec.host.board import read_device
from jetspec.host.files import read_text
from jetspec.host.systemd.manager import Systemd, SystemdError
from jetspec.reasons import Reason, Refusal

DEFAULT_UNIT = "vllm.service"
_HEADING = "# Written by `jetspec init`. `jetspec plan` says what this file would do.\n"
_SWITCH = """
# Uncomment to try speculative decoding, and keep it if it is proven faster. This restarts vLLM.
# [speculation]
# enabled = true
"""


@dataclass(frozen=True)
class Choice:
    unit: str
    inject: str = "auto"
    note: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--unit", help="the unit that runs vLLM (default: look for it)")
    parser.add_argument("--enable", action="store_true", help="turn speculation on in the file")
    parser.add_argument("--dry-run", action="store_true", help="print the files; write nothing")
    group = parser.add_argument_group("writing a vLLM unit from NVIDIA's recipe")
    group.add_argument("--model", help="the repo id or folder of the model to serve")
    group.add_argument("--image", help="the image (default: the one for this board)")
    group.add_argument("--host", default="127.0.0.1", help="listen here (default: %(default)s)")
    group.add_argument("--port", type=int, default=8000, help="(default: %(default)s)")
    group.add_argument("--cache", type=Path, metavar="DIR", help="holds huggingface/ (~/.cache)")
    group.add_argument("--unit-dir", type=Path, metavar="DIR", help="write the unit here")


def run(args: argparse.Namespace) -> int:
    files: dict[Path, str] = {}
    name = args.unit and args.unit.removesuffix(".service") + ".service"
    if args.model is None:
        choice = choose_unit(_read_units(args.locations.user, name), name, read_text)
    else:
        choice, path, text = _plan_unit(args, name or DEFAULT_UNIT)
        files[path] = text
    config: Path = args.locations.config
    settings = format_config(choice, args.enable)
    if args.dry_run:
        for path, text in {**files, config: settings}.items():
            print(f"# {path}\n{text}")
        print(choice.note, file=sys.stderr)
        return 0

    if not os.path.lexists(config):
        files[config] = settings
    _create_files(files)
    for path in files:
        print(f"Wrote {path}.")
    if config not in files:
        print(f"{config} exists and is left as it is. A new one would hold:\n\n{settings}")
    print(choice.note)
    return 0 if files else 1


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
    note = "No unit runs vLLM. `jetspec init --model MODEL` writes one."
    return found[0] if found else Choice(DEFAULT_UNIT, note=note)


def format_config(choice: Choice, enable: bool) -> str:
    service = {"unit": choice.unit} | ({} if choice.inject == "auto" else {"inject": choice.inject})
    tables = {"service": service, **({"speculation": {"enabled": True}} if enable else {})}
    return f"{_HEADING}\n{tomli_w.dumps(tables)}{'' if enable else _SWITCH}"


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
            "Run this on the device, or write a new unit with --model MODEL --unit-dir DIR.",
        ) from None
    return {name: command for name, command in commands.items() if command is not None}


def _plan_unit(args: argparse.Namespace, name: str) -> tuple[Choice, Path, str]:
    user = args.locations.user
    device = read_device(args.locations.sysroot)
    model: str = args.model
    if model.startswith(("/", ".")):
        model = os.path.normpath(Path(model).absolute())
        if not os.path.lexists(model):
            hint = "Give the model's folder, or a repo id such as Qwen/Qwen3-8B."
            raise Refusal(Reason.INVALID_CONFIG, f"There is no model at {model!r}.", hint)
    # Under sudo, the models that were already downloaded are in the caller's home.
    home = os.path.expanduser(f"~{os.environ.get('SUDO_USER', '')}")  # noqa: PTH111
    recipe = Recipe(
        model=model,
        cache=str((args.cache or Path(home, ".cache")).absolute()),
        name=name.removesuffix(".service"),
        image=args.image,
        host=args.host,
        port=args.port,
        docker=shutil.which("docker") or "/usr/bin/docker",
        user_unit=user,
    )
    text = format_unit(device, recipe)
    path: Path = (args.unit_dir or args.locations.unit_dir) / name
    # A new file would also hide a unit of the same name in any other folder.
    if not args.dry_run and (
        os.path.lexists(path) or (args.unit_dir is None and _read_units(user, name))
    ):
        raise Refusal(
            Reason.INVALID_CONFIG,
            f"The unit {name} exists, and init overwrites nothing.",
            "Leave out --model to adopt it, or choose another name with --unit.",
        )
    systemctl = "systemctl --user" if user else "systemctl"
    note = f"Start vLLM with: {systemctl} daemon-reload && {systemctl} enable --now {name}"
    if device.board == "unknown":
        note = f"This is not a Jetson, so check the unit's image and memory share.\n{note}"
    return Choice(name, note=note), path, text


def _create_files(files: dict[Path, str]) -> None:
    """Write all of them or none."""
    made: list[Path] = []
    for path, text in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as file:
                made.append(path)
                file.write(text)
        except OSError as error:
            for ours in made:
                ours.unlink()
            raise Refusal(
                Reason.STORAGE_FAILED,
                f"Cannot write {path}: {error.strerror}.",
                "Run it with sudo, or add --user for a user unit.",
            ) from None
