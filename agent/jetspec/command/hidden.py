"""Learn what can be learned about a vLLM that a wrapper script or compose starts.

None of this is needed to change such a service, so whatever cannot be followed is left unknown.
"""

import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import yaml

from jetspec.command.arguments import read_port, read_share, read_speculation
from jetspec.command.container import COMPOSE_LABEL
from jetspec.command.context import Context
from jetspec.command.expand import interpolate, parse_environment_file
from jetspec.command.locate import Other, Site, walk_script, walk_unit
from jetspec.command.survey import Survey, is_compose, survey_site
from jetspec.command.unit import (
    ARGUMENTS_VARIABLE,
    VARIABLES,
    ExecLine,
    ReadFile,
    UnitCommand,
    Unmanageable,
)

_COMPOSE_FILES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")


def survey_hidden(unit: UnitCommand, context: Context, read: ReadFile) -> Survey | None:
    # Ours are known to be unset, even where other variables are in doubt.
    context = context.export({name: context.environment.get(name, "") for name in VARIABLES})
    sites = [
        site
        for found in _collect(walk_unit(unit, context, read))
        for site in _look_inside(found, read, depth=2)
    ]
    with suppress(Unmanageable):
        if len(sites) == 1:
            survey = survey_site(sites[0], read)
            for check in (read_port, read_share, read_speculation):
                check(survey.flags)
            return survey
    return None


def check_variables(unit: UnitCommand, read: ReadFile) -> None:
    """Refuse a unit in which our variables could not arrive whole."""
    for path, _ in unit.environment_files:
        for name in sorted(parse_environment_file(read(path) or "").keys() & VARIABLES):
            raise Unmanageable(
                f"{path} sets {name}, and systemd lets that file beat jetspec's value.",
                f"Remove {name} from it.",
            )
    whole, braced = f"${ARGUMENTS_VARIABLE}", rf"(?<!\$)\$\{{{ARGUMENTS_VARIABLE}\}}"
    for line in unit.lines:
        if line.expands and any(word == whole or re.search(braced, word) for word in line.argv):
            raise Unmanageable(
                f"systemd itself expands {whole} in ExecStart=, which breaks the JSON in it.",
                'Remove it and set inject = "auto": jetspec can change this line directly.',
            )


def _collect(walk: Iterator[Site | Other]) -> list[Site | Other]:
    found = []
    with suppress(Unmanageable):
        for item in walk:
            found.append(item)
    return found


def _look_inside(found: Site | Other, read: ReadFile, depth: int) -> list[Site]:
    if isinstance(found, Site):
        return [found]
    inner: list[Site | Other] = []
    if depth and is_compose(found.argv):
        inner = _walk_compose(found, read) if "up" in found.argv else []
    elif depth and ("/" in found.argv[0] or found.argv[0].endswith(".sh")):
        inner = _walk_wrapper(found, read)
    return [site for item in inner for site in _look_inside(item, read, depth - 1)]


def _walk_wrapper(wrapper: Other, read: ReadFile) -> list[Site | Other]:
    if re.fullmatch(r"(/usr)?/s?bin/[^.]*", wrapper.argv[0]):
        return []  # The system's own programs are not worth reading.
    text = wrapper.context.read(wrapper.argv[0], read) or ""
    if "\0" in text or (text.startswith("#!") and not re.match(r"#!.*sh\b", text)):
        return []
    return _collect(walk_script(text, wrapper.argv, wrapper.context, read))


def _walk_compose(compose: Other, read: ReadFile) -> list[Site | Other]:
    argv, context = compose.argv, compose.context
    named = _list_option(argv, "-f", "--file")
    texts = {path: context.read(path, read) for path in named or _COMPOSE_FILES}
    readable = [(path, text) for path, text in texts.items() if text]
    if len(named) > 1 or not readable:
        return []
    path, text = readable[0]
    context = context.enter([f"{path}/..", *_list_option(argv, "--project-directory")][-1])
    defaults = parse_environment_file(context.read(".env", read) or "")
    context = replace(context, environment={**defaults, **context.environment})
    try:
        document = yaml.safe_load(text)
        start = _translate_up(argv, document, context)
        lines = [
            _translate_service([*start, f"--label={COMPOSE_LABEL}service={name}"], item, context)
            for name, item in document["services"].items()
            if "image" in item
        ]
    except (yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError):
        return []
    return [item for line in lines for item in _collect(walk_unit(line, context, read))]


def _list_option(argv: Sequence[str], *names: str) -> list[str]:
    words = [part for word in argv for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    return [value for name, value in pairwise(words) if name in names]


def _translate_up(argv: Sequence[str], document: dict[str, Any], context: Context) -> list[str]:
    """The start of a `docker run` line, with what `compose up` gives to all its services."""
    names = (
        posixpath.basename(context.directory),
        interpolate(str(document.get("name") or ""), context.environment),
        context.environment.get("COMPOSE_PROJECT_NAME"),
        *_list_option(argv, "-p", "--project-name"),
    )
    project = re.sub(r"[^a-z0-9_-]", "", next(filter(None, names[::-1]), "").lower())
    program = posixpath.basename(argv[0])
    engine = program.removesuffix("-compose") if program.endswith("-compose") else argv[0]
    words = [engine, "run", f"--label={COMPOSE_LABEL}project={project}"]
    words += ["--detach"] if {"-d", "--detach", "--wait"} & set(argv) else []
    return words + [f"--pull={policy}" for policy in _list_option(argv, "--pull")]


def _translate_service(start: list[str], service: dict[str, Any], context: Context) -> UnitCommand:
    """The `docker run` line that does what a compose service does."""

    def expand(value: object) -> str:
        return interpolate(str(value), context.environment)

    def split(value: Any) -> list[str]:
        return shlex.split(expand(value)) if isinstance(value, str) else list(map(expand, value))

    options = {
        "container_name": "--name",
        "network_mode": "--network",
        "ports": "--publish",
        "volumes": "--volume",
        "env_file": "--env-file",
        "environment": "--env",
        "working_dir": "--workdir",
        "user": "--user",
        "restart": "--restart",
        "pull_policy": "--pull",
    }
    argv = list(start)
    for key, option in options.items():
        value = service.get(key) or []
        if isinstance(value, dict):
            value = [name if text is None else f"{name}={text}" for name, text in value.items()]
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                item = f"{item.get('published') or item.get('source')}:{item.get('target')}"
            argv += [option, re.sub(r"^~(?=/)", lambda _: context.home, expand(item))]
    entrypoint = split(service.get("entrypoint") or [])
    argv += ["--entrypoint", entrypoint[0]] if entrypoint else []
    argv += [expand(service["image"]), *entrypoint[1:], *split(service.get("command") or [])]
    return UnitCommand((ExecLine(argv[0], tuple(argv), ("no-env-expand",)),))
