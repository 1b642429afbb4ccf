"""Work out what `jetspec init` would write and replace. `jetspec plan` shows the same."""

import argparse
import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

from jetspec.command.container import RunCommand
from jetspec.command.inspected import Inspected, list_changed
from jetspec.command.launch import Launch
from jetspec.command.new_run import Recipe, build_command, read_pasted
from jetspec.command.new_unit import UnitFile, fit_for_service, format_unit, study_unit
from jetspec.command.options import find_value
from jetspec.command.recreate import recreate_container
from jetspec.command.redact import redact
from jetspec.command.restarts import Download, check_start, list_downloads
from jetspec.command.unit import Inject
from jetspec.config.edit import Settings, format_config
from jetspec.config.load import parse_config, read_bytes
from jetspec.config.model import Config
from jetspec.host.board import read_device
from jetspec.host.engine import Engine, EngineError
from jetspec.host.files import read_text
from jetspec.host.systemd.containers import check_engine_awake
from jetspec.host.systemd.owners import check_unowned
from jetspec.reasons import Finding, Reason, Refusal
from jetspec.server.client import Endpoint
from jetspec.server.probe import probe_server
from jetspec.tuning import count as count_things
from jetspec.tuning import is_path

PROBE_SECONDS = 10.0


@dataclass(frozen=True)
class NewUnit:
    path: Path
    private_path: Path
    file: UnitFile
    launch: Launch
    changes: list[str]
    """How it differs from the command or container that it was made from."""

    warnings: list[Finding]
    downloads: Sequence[Download]
    source: Inspected | None
    """The container that --from-container names."""


def add_unit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--unit", type=_add_suffix, help="the unit that runs vLLM")
    parser.add_argument("--enable", action="store_true", help="turn speculation on")
    group = parser.add_argument_group("a new vLLM unit")
    group.add_argument(
        "--from-container", metavar="NAME", help="replace this container with a unit"
    )
    group.add_argument("--model", help="serve this repo id or folder by NVIDIA's recipe")
    group.add_argument("--image", help="with --model: the image (default: the board's)")
    group.add_argument("--host", help="with --model: listen here (default: 127.0.0.1)")
    group.add_argument("--port", type=int, help="with --model: on this port (default: 8000)")
    group.add_argument(
        "--cache", type=Path, metavar="DIR", help="the models' cache (default: ~/.cache)"
    )


def read_existing(path: Path) -> tuple[bytes | None, Config]:
    """Return the TOML file's bytes and settings; None and the defaults if there is no file."""
    if not os.path.lexists(path):
        return None, Config()
    return (data := read_bytes(path)), parse_config(data, path)


def choose_settings(
    data: bytes | None, config: Config, unit: str, inject: Inject, enable: bool
) -> tuple[bytes, Settings, Settings]:
    """Return the file to edit, the keys that have to change in it, and their present values."""
    service, speculation = config.service, config.speculation
    changes: dict[str, tuple[str | bool, str | bool | None]] = {}
    named, injects = ({key} <= service.model_fields_set for key in ("unit", "inject"))
    if data is not None and not (named and service.unit == unit):
        changes["service.unit"] = unit, service.unit if named else None
    # The operator's own choice stands for as long as the file names the same unit.
    differs = (service.inject == "environment") != (inject == "environment")
    if data is not None and differs and not (injects and service.unit == unit):
        changes["service.inject"] = inject, service.inject if injects else None
    if enable and not speculation.enabled:
        changes["speculation.enabled"] = True, speculation.enabled
    new, old = ({key: pair[at] for key, pair in changes.items()} for at in (0, 1))
    return data or format_config(unit, inject), new, old


def plan_unit(args: argparse.Namespace, unit: str) -> NewUnit | None:
    """Make the unit that the arguments ask for; None if they ask for no new one."""
    _check_sources(args)
    if args.model is None and args.from_container is None and not args.words:
        return None
    stem, user = unit.removesuffix(".service"), args.locations.user
    # Under sudo, the models that were already downloaded are in the caller's home.
    home = os.path.expanduser(f"~{os.environ.get('SUDO_USER', '')}")  # noqa: PTH111
    cache = str((args.cache or Path(home, ".cache")).absolute())
    _check_name(stem)
    _check_cache(cache)
    run, source, notes = None, None, list[str]()
    if args.model is not None:
        run = _follow_recipe(args, cache, notes)
    elif args.words:
        run = read_pasted(args.words, {**os.environ, "HOME": home}, str(Path.cwd()))
    program, *options = run.client if run else ["docker"]
    program = os.path.abspath(shutil.which(program) or Path("/usr/bin", program))  # noqa: PTH100
    engine = Engine((program, *options))
    if args.from_container is not None:
        source = _find_container(engine, args.from_container)
        if not args.dry_run:
            check_unowned(source, user)
    if run is None:
        assert source is not None
        run = recreate_run(engine, source)
        if run.image != source.document["Config"]["Image"]:
            notes.append("Named the image by its id: its tag no longer stands for that image.")
    name, image = find_value(run.options, "--name") or stem, None
    _check_name(name)
    try:
        check_engine_awake(engine.client)
        name, image = _choose_name(engine, name), engine.inspect_image(run.image)
    except EngineError as error:
        notes.append(f"Each start removes any container named {name}; check for one: {error}")
    run, changes = fit_for_service(
        replace(run, client=engine.client), name, image, cache, read_text
    )
    folder = args.locations.unit_dir.parents[1] / ("" if user else "default")
    private_path = (folder / f"{stem}.env").absolute()
    file = format_unit(run, str(private_path), user)
    if file.private:
        changes.append(f"Moved {', '.join(file.private)} to {private_path}, which is private.")
    launch = study_unit(file.command, image["Config"] if image else {}, read_text)
    downloads = list_downloads(file.command, read_text)
    warnings = [
        *check_start(launch, downloads),
        *(_check_changed_files(engine, source) if source else ()),
    ]
    changes = [redact(text, launch.secrets) for text in (*changes, *notes)]
    path = (args.unit_dir or args.locations.unit_dir) / unit
    return NewUnit(path, private_path, file, launch, changes, warnings, downloads, source)


def check_absent(new: NewUnit, loaded: bool = False) -> None:
    """Refuse to overwrite a file, or to hide a unit that systemd has `loaded` from elsewhere."""
    name, undo = new.path.name, "If init wrote it, `jetspec init --undo` removes it."
    if loaded or os.path.lexists(new.path):
        raise Refusal(
            Reason.INVALID_CONFIG,
            f"The unit {name} exists, and init overwrites nothing.",
            f"`jetspec init --unit {name} --now` starts it; --unit NAME names a new one. {undo}",
        )
    if new.file.private and os.path.lexists(new.private_path):
        raise Refusal(
            Reason.INVALID_CONFIG,
            f"The unit's variables belong in {new.private_path}, and init overwrites nothing.",
            f"Move that file away, or choose another name with --unit. {undo}",
        )


def find_replaced(launch: Launch, named: Inspected | None, user: bool) -> Inspected | None:
    """Return the container whose place a unit takes, and refuse any other server on its port.

    That is the one `named`, or else one that serves the unit's model from the unit's image.
    """
    spec, old, port = launch.container, named, urlsplit(launch.url).port
    if spec:
        check_engine_awake(spec.client)
    for container, server in Engine(spec.client).list_servers() if spec else ():
        assert spec is not None
        if container.name == spec.name:
            continue  # Starting the unit would remove it, so it must not answer either.
        clashes = server.url_known and urlsplit(server.url).port == port
        images = (container.document["Config"]["Image"], container.document["Image"])
        same = spec.image in images and server.deployment.model == launch.deployment.model
        if same and old is None and (clashes or not server.url_known):
            check_unowned(old := container, user)
        elif clashes and (old is None or container.id != old.id):
            raise Refusal(
                Reason.BUSY,
                f"The container {container.name} serves on port {port}, and was not named.",
                f"Give the new server another port, or add --from-container {container.name}.",
            )
    if old is None:
        check_vacant(launch)
    return old


def check_vacant(launch: Launch) -> None:
    """Refuse an address at which something answers: its answers would pass for the unit's."""
    if probe_server(Endpoint(launch.url), False, PROBE_SECONDS).state != "down":
        message = f"Another server already answers at {launch.url}."
        raise Refusal(Reason.BUSY, message, "Stop it, or give the unit another port.")


def recreate_run(engine: Engine, container: Inspected) -> RunCommand:
    image_id, name = container.document["Image"], container.document["Config"]["Image"]
    image, tagged = engine.inspect_image(image_id), engine.inspect_image(name)
    if image is None:
        hint = "Give the command that made it instead: `jetspec init -- docker run ...`."
        raise Refusal(Reason.UNIT_NOT_MANAGEABLE, f"The image of {container.name} is gone.", hint)
    # A later pull may have given the name to another image.
    same = tagged is not None and tagged["Id"] == image_id
    return recreate_container(container, image, name if same else image_id)


def _add_suffix(unit: str) -> str:
    return unit.removesuffix(".service") + ".service"


def _check_sources(args: argparse.Namespace) -> None:
    """Refuse an option that would have no effect."""
    given = [f"--{key}" for key in ("image", "host", "port") if vars(args)[key] is not None]
    if given and args.model is None:
        message = f"{given[0]} goes only with --model."
        raise Refusal(Reason.INVALID_CONFIG, message, "Edit the unit afterwards to change it.")


def _check_changed_files(engine: Engine, container: Inspected) -> list[Finding]:
    changed = list_changed(engine.ask("diff", container.id, timeout=None), container)
    if not changed:
        return []
    message = (
        f"The unit starts from the image, without {count_things(len(changed), 'file')} changed "
        f"inside {container.name}, such as {', '.join(changed[:3])}."
    )
    hint = (
        f"`docker diff {container.name}` lists them. If vLLM needs them, put them in the image "
        "or in a mounted folder first."
    )
    return [Finding(Reason.MISSING_AT_BOOT, message, hint)]


def _find_container(engine: Engine, name: str) -> Inspected:
    check_engine_awake(engine.client)
    if found := engine.inspect(name):
        return found[0]
    hint = "See `docker ps`."
    with suppress(EngineError):
        if names := [container.name for container, _ in engine.list_servers()]:
            hint = f"vLLM runs in {' and '.join(names)}."
    raise Refusal(Reason.UNIT_NOT_FOUND, f"Docker has no container named {name!r}.", hint)


def _follow_recipe(args: argparse.Namespace, cache: str, notes: list[str]) -> RunCommand:
    device = read_device(args.locations.sysroot)
    model: str = args.model
    if is_path(model):
        model = os.path.normpath(Path(model).absolute())
        if not os.path.lexists(model):
            hint = "Give the model's folder, or a repo id such as Qwen/Qwen3-8B."
            raise Refusal(Reason.INVALID_CONFIG, f"There is no model at {model!r}.", hint)
    if device.board == "unknown":
        notes.append("This is not a Jetson, so check the image and --gpu-memory-utilization.")
    given = {key: vars(args)[key] for key in ("image", "host", "port")}
    recipe = Recipe(model, cache, tuple(args.words))
    return build_command(
        device, replace(recipe, **{k: v for k, v in given.items() if v is not None})
    )


def _choose_name(engine: Engine, wanted: str) -> str:
    """Return a name that no container has, since each start removes whichever has it."""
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
