"""Find the one call of vLLM that a unit makes, in its own lines or in the files that they run."""

import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import yaml

from jetspec.command.arguments import (
    find_flag,
    has_flag,
    parse_config_file,
    parse_flags,
    read_port,
    read_share,
    read_speculation,
)
from jetspec.command.container import COMPOSE_LABEL
from jetspec.command.context import Context
from jetspec.command.expand import interpolate, parse_environment_file, resolve_environment
from jetspec.command.locate import OtherCall, ServeCall, make_context, walk_script, walk_unit
from jetspec.command.redact import SECRET_FLAGS, find_secrets, redact
from jetspec.command.unit import (
    ARGUMENTS_VARIABLE,
    SHARE_VARIABLE,
    SPECULATIVE_VARIABLE,
    VARIABLES,
    ExecLine,
    ReadFile,
    UnitCommand,
    Unmanageable,
)
from jetspec.command.words import UNKNOWN

COMPOSE_HINT = (
    f"Add `- --speculative-config=${{{SPECULATIVE_VARIABLE}:-null}}` and "
    f"`- --gpu-memory-utilization=${{{SHARE_VARIABLE}:-0.8}}` (with your own value) to the "
    'service\'s `command:` list, and set inject = "environment" under [service].'
)
JETSON_CONTAINERS_REFUSAL = (
    "`jetson-containers run` adds options to `docker run` that only its own script knows.",
    "Start the container with `jetson-containers run -d --name vllm ...`, then run "
    "`jetspec init --from-container vllm`.",
)
_OTHER_SERVERS = {"llama.cpp": r"llama[._-]cpp|\bllama-server\b", "SGLang": r"\bsglang\b"}
_COMPOSE_FILES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")


class CachingReader:
    """Reads each file once, and keeps the texts: they are part of the command."""

    def __init__(self, read: ReadFile) -> None:
        self._read = read
        self.texts: dict[str, str | None] = {}

    def __call__(self, path: str) -> str | None:
        if path not in self.texts:
            self.texts[path] = self._read(path)
        return self.texts[path]


def find_call(unit: UnitCommand, read: ReadFile) -> ServeCall:
    """Find the one place where the unit's own lines start vLLM."""
    context = make_context(unit, resolve_environment(unit, read))
    found = list(walk_unit(unit, context, read))
    calls = [item for item in found if isinstance(item, ServeCall)]
    if len(calls) > 1:
        raise Unmanageable(
            f"The unit starts vLLM {len(calls)} times.", "Give each server a unit of its own."
        )
    if not calls:
        raise _explain_hidden([item for item in found if isinstance(item, OtherCall)])
    return read_flags(calls[0], read)


def read_flags(call: ServeCall, read: ReadFile) -> ServeCall:
    """Parse the call's arguments and its --config file."""
    flags = parse_flags(call.arguments)
    # A quoted key is one word whatever it holds, and the operator can give it as api_key_file.
    keys = [word for flag in flags if flag.name in SECRET_FLAGS for word in flag.words]
    for word in call.arguments:
        for piece in word.pieces:
            if UNKNOWN in piece.text and not (piece.reference and word in keys):
                raise Unmanageable("Some of vLLM's arguments are only known once the shell runs.")
    if has_flag(flags, "--config"):
        path = find_flag(flags, "--config") or ""
        text = call.context.read(path, read)
        if text is None:
            raise Unmanageable(
                f"vLLM's --config file {path} cannot be read from the host.",
                "Name it by an absolute path, and for a container mount it from a host folder.",
            )
        flags = parse_config_file(path, text) + flags
    return replace(call, flags=tuple(flags))


def list_secrets(
    unit: UnitCommand, reader: CachingReader, call: ServeCall | None
) -> tuple[str, ...]:
    """List every key and token in the unit and in the files read for it so far."""
    environments: list[Mapping[str, str]] = [unit.environment]
    with suppress(Unmanageable):  # What could be read is in the reader's texts.
        environments.append(resolve_environment(unit, reader))
    texts = [text for text in reader.texts.values() if text]
    texts += [word for line in unit.lines for word in line.argv]
    found = []
    for line in unit.lines:
        pairs = pairwise(line.argv)
        found += find_secrets({}, [f"{a} {b}" for a, b in pairs if a.startswith("--")])
    if call:
        context = call.context
        environments.append(context.environment)
        if context.container:
            environments += [context.container.environment, context.container.client_environment]
        for flag in call.flags:
            found += flag.values if flag.name in SECRET_FLAGS else ()
    found += find_secrets({}, texts)
    found += [secret for variables in environments for secret in find_secrets(variables)]
    return tuple(dict.fromkeys(text for text in found if text and UNKNOWN not in text))


@contextmanager
def redact_refusals(unit: UnitCommand, reader: CachingReader) -> Iterator[None]:
    """Mask secrets in a refusal, which quotes the command and goes into the public status."""
    try:
        yield
    except Unmanageable as refusal:
        secrets = list_secrets(unit, reader, None)
        message, hint = (
            redact(text.replace(UNKNOWN, "..."), secrets)
            for text in (refusal.finding.message, refusal.finding.hint or "")
        )
        raise Unmanageable(message, hint) from None


def is_compose(argv: Sequence[str]) -> bool:
    program = posixpath.basename(argv[0])
    return program.endswith("-compose") or (program in ("docker", "podman") and "compose" in argv)


def _explain_hidden(others: list[OtherCall]) -> Unmanageable:
    if not others:
        return Unmanageable(
            "The unit's ExecStart= runs no program.", "Set `unit` to the service that runs vLLM."
        )
    for other in others:
        program = posixpath.basename(other.argv[0])
        if program == "jetson-containers":
            return Unmanageable(*JETSON_CONTAINERS_REFUSAL)
        if is_compose(other.argv):
            return Unmanageable("vLLM's flags are in a compose file, not the unit.", COMPOSE_HINT)
        if program in ("docker", "podman") and {"start", "exec"} & set(other.argv[1:3]):
            return Unmanageable(
                "The unit uses a container that was made elsewhere, so it does not set its flags.",
                f"Use `{program} run --rm --name NAME ...` in ExecStart=; "
                "`jetspec init --from-container NAME --dry-run` prints such a unit.",
            )
    last = others[-1]
    container = last.context.container
    for name, pattern in _OTHER_SERVERS.items():
        if re.search(pattern, " ".join((container.image if container else "", *last.argv[:3]))):
            return Unmanageable(
                f"The server is {name}, and jetspec tunes only vLLM.",
                f"Set up speculation by {name}'s own manual, or serve the model with vLLM: "
                "`jetspec init --model MODEL` writes such a unit.",
            )
    if container:
        hint = "Give `docker run` the words `--entrypoint vllm IMAGE serve MODEL ...`."
        if before := re.match(r"(.+?) (\S*/)?vllm serve\b", " ".join(last.argv)):
            message = (
                f"The container's entrypoint {before[1]} stands before `vllm serve`, and may "
                "change or drop its flags."
            )
            return Unmanageable(message, hint)
        return Unmanageable(f"vLLM's flags are hidden inside the image {container.image}.", hint)
    return Unmanageable(f"The unit runs {last.argv[0]}, which does not show vLLM's flags.")


def find_hidden_call(unit: UnitCommand, context: Context, read: ReadFile) -> ServeCall | None:
    """Find vLLM's call in the unit, or in a wrapper script or compose file that it runs.

    Such a service is changed through variables, so what cannot be followed gives None.
    """
    # Ours are known to be unset, even where other variables are in doubt.
    context = context.export({name: context.environment.get(name, "") for name in VARIABLES})
    calls = [call for call in list_calls(unit, context, read) if isinstance(call, ServeCall)]
    with suppress(Unmanageable):
        if len(calls) == 1:
            call = read_flags(calls[0], read)
            for check in (read_port, read_share, read_speculation):
                check(call.flags)
            return call
    return None


def list_calls(unit: UnitCommand, context: Context, read: ReadFile) -> list[ServeCall | OtherCall]:
    """List the commands that a unit is seen to run, also in its scripts and compose files."""
    found = _walk_until_refused(walk_unit(unit, context, read))
    return [call for each in found for call in _find_inside(each, read, depth=2)]


def check_variables(unit: UnitCommand, read: ReadFile) -> None:
    """Refuse a unit in which jetspec's variables would be overridden or split."""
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


def _walk_until_refused(walk: Iterator[ServeCall | OtherCall]) -> list[ServeCall | OtherCall]:
    found = []
    with suppress(Unmanageable):
        for item in walk:
            found.append(item)
    return found


def _find_inside(
    found: ServeCall | OtherCall, read: ReadFile, depth: int
) -> list[ServeCall | OtherCall]:
    if isinstance(found, ServeCall):
        return [found]
    inner: list[ServeCall | OtherCall] = []
    if depth and is_compose(found.argv):
        inner = _walk_compose(found, read) if "up" in found.argv else []
    elif depth and ("/" in found.argv[0] or found.argv[0].endswith(".sh")):
        inner = _walk_wrapper(found, read)
    return [found, *(call for item in inner for call in _find_inside(item, read, depth - 1))]


def _walk_wrapper(wrapper: OtherCall, read: ReadFile) -> list[ServeCall | OtherCall]:
    if re.fullmatch(r"(/usr)?/s?bin/[^.]*", wrapper.argv[0]):
        return []  # The system's own programs are not worth reading.
    text = wrapper.context.read(wrapper.argv[0], read) or ""
    if "\0" in text or (text.startswith("#!") and not re.match(r"#!.*sh\b", text)):
        return []
    return _walk_until_refused(walk_script(text, wrapper.argv, wrapper.context, read))


def _walk_compose(compose: OtherCall, read: ReadFile) -> list[ServeCall | OtherCall]:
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
    return [item for line in lines for item in _walk_until_refused(walk_unit(line, context, read))]


def _list_option(argv: Sequence[str], *names: str) -> list[str]:
    words = [part for word in argv for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    return [value for name, value in pairwise(words) if name in names]


def _translate_up(argv: Sequence[str], document: dict[str, Any], context: Context) -> list[str]:
    """Write the start of a `docker run` line, with what `compose up` gives to every service."""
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
    """Write the `docker run` line that does what a compose service does."""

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
