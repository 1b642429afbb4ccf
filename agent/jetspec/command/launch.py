"""How a unit launches vLLM: what the rest of jetspec needs to know of its command."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from string import Template
from typing import Any

from jetspec.command.arguments import (
    Flag,
    find_flag,
    has_default_min_p,
    has_flag,
    read_model,
    read_port,
    read_share,
    read_size,
    read_speculation,
)
from jetspec.command.container import Container, build_python, find_published
from jetspec.command.context import Context, find_host_path, find_mount
from jetspec.command.expand import check_words, expand_line, interpolate, resolve_environment
from jetspec.command.find import (
    CachingReader,
    find_call,
    find_hidden_call,
    list_calls,
    list_secrets,
    redact_refusals,
)
from jetspec.command.locate import OtherCall, ServeCall, find_python, make_context
from jetspec.command.options import find_value, list_values
from jetspec.command.redact import redact
from jetspec.command.rewrite import retune_command
from jetspec.command.unit import (
    VARIABLES,
    Inject,
    ReadFile,
    UnitCommand,
    Unmanageable,
    format_directives,
)
from jetspec.command.words import UNKNOWN
from jetspec.core.facts import Deployment
from jetspec.tuning import Tuning, digest

# One word or line that sets a variable with no bearing on speed, or a container's flag for it.
_IDLE = re.compile(
    r"-e|--env|\s*(export |--env=)?"
    r"(\w*_(TOKEN|KEY|SECRET|PASSWORD|PROXY|proxy)|\w*(LOGGING|LOG_LEVEL|VERBOSITY)\w*)"
    r"""=(\S*|"[^"]*"|'[^']*')\s*"""
)

# A command that can be rewritten for these two can be rewritten for any tuning.
_SAMPLE_TUNINGS = (Tuning(), Tuning({"method": "rehearsal", "num_speculative_tokens": 1}, 0.0123))


@dataclass(frozen=True)
class Launch:
    """What a unit's command says of its vLLM."""

    deployment: Deployment = field(default_factory=Deployment)
    url: str = "http://127.0.0.1:8000"
    url_known: bool = True
    """False if the unit does not show where vLLM listens, and `url` is only the likeliest."""

    api_key: str | None = field(default=None, repr=False)
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    """What vLLM itself sees."""

    secrets: tuple[str, ...] = field(default=(), repr=False)
    engine: str | None = None
    container: Container | None = field(default=None, repr=False)
    mounts: tuple[tuple[str, str], ...] = ()
    """A host path or a volume's name, and the path in the container."""

    working_directory: str = "/"
    """On the host: where to run `python`."""

    container_directory: str = ""
    """Empty if it is the image's own."""

    home: str = "/root"
    """As vLLM sees it."""

    user: str = ""
    """The unit's User=: who should run `python`."""

    rights: tuple[str, ...] = ()
    """The unit's directives for its groups and umask, which `python` should run with too."""

    download_dir: str | None = None
    compiles: bool = True
    python: tuple[str, ...] | None = field(default=None, repr=False)
    """Runs the service's own interpreter; `-c CODE` can follow."""

    python_environment: Mapping[str, str] = field(default_factory=dict, repr=False)

    takes_variables: bool = False
    """The command, or a script or compose file that it runs, names one of our variables."""

    def host_path(self, path: str) -> str | None:
        """Translate a path of vLLM's to the host's; None if in the image or a named volume."""
        if self.engine is None:
            return find_host_path(path, self.working_directory, None)
        return find_host_path(path, self.container_directory, self.mounts)

    def is_mounted(self, path: str) -> bool:
        """Whether a path is in a mount, and so outlives the container."""
        path = posixpath.normpath(posixpath.join(self.container_directory, path))
        return find_mount(path, self.mounts) is not None


def inspect_command(unit: UnitCommand, inject: Inject, read: ReadFile) -> Launch:
    """Describe a unit's command, or refuse it as UnitNotManageable."""
    reader = CachingReader(read)
    with redact_refusals(unit, reader):
        context = make_context(unit, resolve_environment(unit, reader))
        check_words(unit)
        hidden = inject == "environment"
        call = find_hidden_call(unit, context, reader) if hidden else find_call(unit, reader)
        lines = [(line.path, line.argv, sorted(line.flags)) for line in unit.lines]
        files = {path: text and _drop_comments(text) for path, text in reader.texts.items()}
        source = (lines, dict(context.environment), context.directory, files)
        for tuning in _SAMPLE_TUNINGS:
            format_directives(unit, retune_command(unit, inject, reader, tuning))
        launch = _add_address(_describe(call, context, read), unit, context, call, reader)
        _check_container(launch.container)
    secrets = list_secrets(unit, reader, call)
    if launch.api_key and launch.api_key not in secrets:
        secrets += (launch.api_key,)
    texts = [*reader.texts.values(), *(word for line in unit.lines for word in line.argv)]
    deployment = launch.deployment
    return replace(
        launch,
        deployment=replace(
            deployment,
            fingerprint=digest(*_drop_idle_variables(source)),
            source_digest=digest(*source),
            model=deployment.model and redact(deployment.model, ()),
            runtime="hidden" if hidden else deployment.runtime,
        ),
        secrets=secrets,
        user=unit.user,
        takes_variables=any(name in text for text in texts if text for name in VARIABLES),
    )


def guess_endpoint(unit: UnitCommand, read: ReadFile) -> tuple[str, str | None]:
    """Guess the URL and API key of any unit, so that it can at least be watched."""
    reader = CachingReader(read)
    context, call = _find_leniently(unit, reader)
    launch = _add_address(Launch(), unit, context, call, reader)
    return launch.url, launch.api_key


def guess_secrets(unit: UnitCommand, read: ReadFile) -> tuple[str, ...]:
    """List the secrets of any unit, even one that inspect_command refuses."""
    reader = CachingReader(read)
    return list_secrets(unit, reader, _find_leniently(unit, reader)[1])


def guess_model(unit: UnitCommand, read: ReadFile) -> str | None:
    """Return the model of any unit; None unless it, or its wrapper, is seen to start vLLM."""
    call = _find_leniently(unit, CachingReader(read))[1]
    model = read_model(call.flags) if call else None
    return model and redact(model, ())


def guess_calls(unit: UnitCommand, read: ReadFile) -> list[ServeCall | OtherCall]:
    """List the commands that any unit is seen to run."""
    context, _ = _find_leniently(unit, CachingReader(read))
    return list_calls(unit, context, read)


def _find_leniently(unit: UnitCommand, reader: CachingReader) -> tuple[Context, ServeCall | None]:
    environment = dict(unit.environment)
    for file in unit.environment_files:
        with suppress(Unmanageable):
            environment |= resolve_environment(UnitCommand((), {}, (file,)), reader)
    context = make_context(unit, environment)
    return context, find_hidden_call(unit, context, reader)


def _add_address(
    launch: Launch,
    unit: UnitCommand,
    context: Context,
    call: ServeCall | None,
    reader: CachingReader,
) -> Launch:
    if call:
        return _read_address(call, launch)
    texts = [text for text in reader.texts.values() if text and "\0" not in text]
    texts += [" ".join(expand_line(line, context.environment)) for line in unit.lines]
    return _search_address(texts, context.environment, launch)


def _describe(call: ServeCall | None, outside: Context, read: ReadFile) -> Launch:
    context = call.context if call else outside
    flags = call.flags if call else ()
    container = context.container
    launch = Launch(
        environment=_drop_unknown(context.environment),
        working_directory=container.client_directory if container else context.directory,
        home=context.environment.get("HOME", context.home),
        download_dir=find_flag(flags, "--download-dir"),
        compiles=not has_flag(flags, "--enforce-eager"),
    )
    if UNKNOWN in launch.working_directory:
        launch = replace(launch, working_directory="")
    if container is None:
        python = find_python(call, read) if call else None
        return replace(
            launch,
            deployment=replace(_read_deployment(flags), can_fetch=python is not None),
            python=python,
            python_environment={"HOME": context.home, **launch.environment},
        )
    python, environment = build_python(container) or (None, {})
    launch = replace(
        launch,
        engine=container.client[0],
        container=container,
        mounts=container.mounts,
        container_directory="" if UNKNOWN in context.directory else context.directory,
        python=python,
        python_environment={"HOME": outside.home, **_drop_unknown(environment)},
    )
    deployment = replace(
        _read_deployment(flags),
        runtime="container",
        image=container.image,
        container_name=container.name,
        can_fetch=python is not None and launch.is_mounted(find_model_cache(launch)),
    )
    return replace(launch, deployment=deployment)


def _check_container(container: Container | None) -> None:
    if container is None or container.is_composed or find_value(container.options, "--name"):
        return
    if container.restarts:
        raise Unmanageable(
            "The container has a restart policy and no name, so each boot would add another.",
            "Add `--name vllm` to the run command, and `docker rm -f vllm` before it.",
        )


def _read_deployment(flags: Sequence[Flag]) -> Deployment:
    return Deployment(
        own=Tuning(read_speculation(flags), read_share(flags)),
        model=read_model(flags),
        max_model_len=read_size(flags, "--max-model-len"),
        max_num_seqs=read_size(flags, "--max-num-seqs"),
        max_num_batched_tokens=read_size(flags, "--max-num-batched-tokens"),
        tools=has_flag(flags, "--enable-auto-tool-choice"),
        async_scheduling=has_flag(flags, "--async-scheduling"),
        default_min_p=has_default_min_p(flags),
        fixed_kv_cache=has_flag(flags, "--kv-cache-memory-bytes", "--kv-cache-memory"),
    )


def find_model_cache(launch: Launch) -> str:
    """Return the folder that vLLM downloads weights to, as it sees it."""
    return launch.download_dir or find_hub_cache(launch)


def find_hub_cache(launch: Launch) -> str:
    """Return the hub's cache, as vLLM sees it. With --download-dir, it holds only configs."""
    named = (read_path_variable(launch, name) for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"))
    return next(filter(None, named), f"{find_hub_home(launch)}/hub")


def find_hub_home(launch: Launch) -> str:
    return read_path_variable(launch, "HF_HOME") or f"{find_user_cache(launch)}/huggingface"


def find_user_cache(launch: Launch) -> str:
    return read_path_variable(launch, "XDG_CACHE_HOME") or f"{launch.home}/.cache"


def read_path_variable(launch: Launch, name: str) -> str:
    """Return a variable with ~ and $NAME expanded, as the hub's library does."""
    variables = {"HOME": launch.home, **launch.environment}
    value = re.sub(r"^~(?=/|$)", "$HOME", variables.get(name, ""))
    return Template(value).safe_substitute(variables)


def _drop_comments(text: str) -> list[str]:
    """Return the lines that have a meaning, so that editing a comment costs no restart."""
    return [line for line in text.split("\n") if line.strip()[:1] not in ("", "#", ";")]


def _drop_idle_variables(value: Any) -> Any:
    """Remove each credential, log setting and proxy, as a key or as NAME=VALUE, at any depth."""
    if isinstance(value, dict):
        return {
            k: _drop_idle_variables(v) for k, v in value.items() if not _IDLE.fullmatch(f"{k}=")
        }
    if isinstance(value, list | tuple):
        kept = (each for each in value if not (isinstance(each, str) and _IDLE.fullmatch(each)))
        return [*map(_drop_idle_variables, kept)]
    return value


def _drop_unknown(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if UNKNOWN not in name + value}


def _read_address(call: ServeCall, launch: Launch) -> Launch:
    """Add the URL at which the host reaches vLLM, and its API key."""
    flags, context = call.flags, call.context
    host, port = find_flag(flags, "--host") or "", read_port(flags)
    known = not has_flag(flags, "--uds")
    if context.container and not context.container.shares_network:
        published = find_published(list_values(context.container.options, "--publish"), port)
        known = known and published is not None and UNKNOWN not in published[0]
        host, port = published if published and known else ("", port)
    scheme = "https" if has_flag(flags, "--ssl-certfile") else "http"
    key = find_flag(flags, "--api-key") or context.environment.get("VLLM_API_KEY")
    url = _format_url(scheme, host, port)
    return replace(launch, url=url, url_known=known, api_key=_accept_key(key))


def _search_address(texts: Iterable[str], environment: Mapping[str, str], launch: Launch) -> Launch:
    """Guess the URL and the API key from a script or command that could not be parsed."""
    text = re.sub(r"(?m)^[ \t]*#.*", "", "\n".join(texts))
    variables = dict(environment)
    for name, value in re.findall(r"""(?m)^[ \t]*(?:export +)?(\w+)=["']?([^\s"']*)""", text):
        variables[name] = interpolate(value, variables)
    text = interpolate(text, variables)
    ports = re.findall(r"""--port[= ]+["']?(\d{1,5})\b""", text)
    port = int(ports[-1]) if ports else 8000
    mappings = re.findall(r"""(?:-p|--publish)[= ]+["']?([\d.:\[\]-]+)""", text)
    host, port = find_published(mappings, port) or ("", port)
    keys = re.findall(r"""(?:--api[-_]key[= ]+|VLLM_API_KEY=)["']?([^\s"'(-][^\s"']*)""", text)
    key = keys[-1] if keys else variables.get("VLLM_API_KEY")
    url = _format_url("http", host, port)
    return replace(launch, url=url, url_known=False, api_key=_accept_key(key))


def _accept_key(key: str | None) -> str | None:
    return key if key and UNKNOWN not in key else None


def _format_url(scheme: str, host: str, port: int) -> str:
    host = host.strip("[]")
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
