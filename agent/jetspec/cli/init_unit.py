"""The unit that `jetspec init` writes: from a model, a pasted command, or a container."""

import argparse
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from jetspec.command.container import RunCommand
from jetspec.command.inspected import Inspected
from jetspec.command.launch import Launch
from jetspec.command.new_unit import (
    Recipe,
    build_command,
    fit_for_service,
    format_unit,
    read_pasted,
    study_run,
)
from jetspec.command.options import find_value
from jetspec.command.recreate import recreate_container
from jetspec.command.redact import redact
from jetspec.command.unit import format_environment_file
from jetspec.host.board import read_device
from jetspec.host.engine import Engine, EngineError
from jetspec.host.files import read_text
from jetspec.reasons import Reason, Refusal


@dataclass(frozen=True)
class NewUnit:
    path: Path
    text: str
    secrets_path: Path
    secrets: str
    """Empty if it has none, and needs no such file."""

    launch: Launch
    notes: list[str]
    source: Inspected | None
    """The container that it was made from."""


def plan_unit(args: argparse.Namespace, unit: str) -> NewUnit:
    stem, user = unit.removesuffix(".service"), args.locations.user
    # Under sudo, the models that were already downloaded are in the caller's home.
    home = os.path.expanduser(f"~{os.environ.get('SUDO_USER', '')}")  # noqa: PTH111
    cache = str((args.cache or Path(home, ".cache")).absolute())
    _check_name(stem)
    _check_cache(cache)
    source, notes = None, list[str]()
    if args.from_container:
        source = _find_container(args.from_container)
        run = recreate_run(Engine(), source)
        if run.image != source.document["Config"]["Image"]:
            notes.append("Named the image by its id: its tag no longer stands for that image.")
    elif args.model is not None:
        run = _follow_recipe(args, cache, notes)
    else:
        run = read_pasted(args.words, {**os.environ, "HOME": home}, str(Path.cwd()))
    program = run.client[0]
    program = os.path.abspath(shutil.which(program) or Path("/usr/bin", program))  # noqa: PTH100
    run = replace(run, client=(program, *run.client[1:]))
    path: Path = (args.unit_dir or args.locations.unit_dir) / unit
    name, image = find_value(run.options, "--name") or stem, None
    _check_name(name)
    engine = Engine(run.client)
    try:
        name, image = _choose_name(engine, name), engine.inspect_image(run.image)
    except EngineError as error:
        notes.append(f"Each start removes any container named {name}; check for one: {error}")
    run, changes = fit_for_service(run, name, image, cache, read_text)
    launch = study_run(run, image["Config"] if image else {}, read_text)
    folder = args.locations.unit_dir.parents[1] / ("" if user else "default")
    secrets_path = (folder / f"{stem}.env").absolute()
    written = format_unit(run, str(secrets_path), user)
    if written.secrets:
        changes.append(f"Moved {', '.join(written.secrets)} to {secrets_path}, which is private.")
    notes = [redact(note, launch.secrets) for note in (*changes, *notes)]
    secrets = format_environment_file(written.secrets)
    return NewUnit(path, written.text, secrets_path, secrets, launch, notes, source)


def recreate_run(engine: Engine, container: Inspected) -> RunCommand:
    image_id, name = container.document["Image"], container.document["Config"]["Image"]
    image, tagged = engine.inspect_image(image_id), engine.inspect_image(name)
    if image is None:
        hint = "Give the command that made it instead: `jetspec init -- docker run ...`."
        raise Refusal(Reason.UNIT_NOT_MANAGEABLE, f"The image of {container.name} is gone.", hint)
    # A later pull may have given the name to another image.
    same = tagged is not None and tagged["Id"] == image_id
    return recreate_container(container, image, name if same else image_id)


def _find_container(name: str) -> Inspected:
    engine, hint = Engine(), "See `docker ps`."
    if found := engine.inspect(name):
        return found[0]
    with suppress(EngineError):
        if names := [container.name for container, _ in engine.list_servers()]:
            hint = f"vLLM runs in {' and '.join(names)}."
    raise Refusal(Reason.UNIT_NOT_FOUND, f"Docker has no container named {name!r}.", hint)


def _follow_recipe(args: argparse.Namespace, cache: str, notes: list[str]) -> RunCommand:
    device = read_device(args.locations.sysroot)
    model: str = args.model
    if model.startswith(("/", ".")):
        model = os.path.normpath(Path(model).absolute())
        if not os.path.lexists(model):
            hint = "Give the model's folder, or a repo id such as Qwen/Qwen3-8B."
            raise Refusal(Reason.INVALID_CONFIG, f"There is no model at {model!r}.", hint)
    if device.board == "unknown":
        notes.append("This is not a Jetson, so check the unit's image and memory share.")
    given = {key: vars(args)[key] for key in ("image", "host", "port")}
    recipe = Recipe(model, cache, tuple(args.words))
    return build_command(
        device, replace(recipe, **{k: v for k, v in given.items() if v is not None})
    )


def _choose_name(engine: Engine, wanted: str) -> str:
    """One that no container has, since each start of the unit removes whichever has it."""
    taken = {container.name for container in engine.list_containers()}
    others = (f"{wanted}-service{n if n > 1 else ''}" for n in count(1))
    return wanted if wanted not in taken else next(name for name in others if name not in taken)


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]+", name, re.A):
        raise Refusal(
            Reason.INVALID_CONFIG,
            f"{name!r} cannot name a unit or its container.",
            "Use two or more letters, digits, dots, dashes and underscores.",
        )


def _check_cache(cache: str) -> None:
    if not cache.isprintable() or ":" in cache:
        raise Refusal(
            Reason.INVALID_CONFIG,
            f"The cache folder {cache!r} cannot be mounted.",
            "Name one with no colon in its path with --cache.",
        )
