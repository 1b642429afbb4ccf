"""How a unit launches vLLM: what the rest of jetspec needs to know of its command."""

import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from jetspec.command.arguments import (
    Flag,
    find_flag,
    has_default_min_p,
    has_flag,
    read_max_model_len,
    read_model,
    read_share,
    read_speculation,
)
from jetspec.command.container import Container, build_python
from jetspec.command.context import Context, find_host_path, find_mount
from jetspec.command.directives import format_directives
from jetspec.command.endpoint import Endpoint, read_endpoint, search_endpoint
from jetspec.command.expand import check_words, expand_line, resolve_environment
from jetspec.command.hidden import survey_hidden
from jetspec.command.interpreter import find_python
from jetspec.command.locate import make_context
from jetspec.command.options import find_value
from jetspec.command.redact import redact
from jetspec.command.rewrite import retune_command
from jetspec.command.survey import Reader, Survey, list_secrets, redact_refusals, survey_unit
from jetspec.command.unit import VARIABLES, Inject, ReadFile, UnitCommand, Unmanageable
from jetspec.command.words import UNKNOWN
from jetspec.core.facts import Deployment
from jetspec.tuning import Tuning, digest

# If these two can be written, so can any other.
_REHEARSALS = (Tuning(), Tuning({"method": "rehearsal", "num_speculative_tokens": 1}, 0.0123))


@dataclass(frozen=True)
class Launch:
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
        """Where a path of vLLM's is on the host; None if in an image or a named volume."""
        if self.engine is None:
            return find_host_path(path, self.working_directory, None)
        return find_host_path(path, self.container_directory, self.mounts)

    def is_mounted(self, path: str) -> bool:
        """What is written outside every mount ends with the container."""
        path = posixpath.normpath(posixpath.join(self.container_directory, path))
        return find_mount(path, self.mounts) is not None


def inspect_command(unit: UnitCommand, inject: Inject, read: ReadFile) -> Launch:
    """Understand a unit's command, or refuse it as UnitNotManageable."""
    reader = Reader(read)
    with redact_refusals(unit, reader):
        context = make_context(unit, resolve_environment(unit, reader))
        check_words(unit)
        hidden = inject == "environment"
        survey = survey_hidden(unit, context, reader) if hidden else survey_unit(unit, reader)
        lines = [(line.path, line.argv, sorted(line.flags)) for line in unit.lines]
        files = {path: text and _drop_comments(text) for path, text in reader.texts.items()}
        fingerprint = digest(lines, dict(context.environment), context.directory, files)
        for tuning in _REHEARSALS:
            format_directives(unit, retune_command(unit, inject, reader, tuning))
        endpoint = _find_endpoint(unit, context, survey, reader)
        launch = _describe(survey, context, read)
        _check_container(launch.container)
    secrets = list_secrets(unit, reader, survey)
    if endpoint.api_key and endpoint.api_key not in secrets:
        secrets += (endpoint.api_key,)
    texts = [*reader.texts.values(), *(word for line in unit.lines for word in line.argv)]
    deployment = launch.deployment
    return replace(
        launch,
        deployment=replace(
            deployment,
            fingerprint=fingerprint,
            model=deployment.model and redact(deployment.model, ()),
            runtime="hidden" if hidden else deployment.runtime,
        ),
        url=endpoint.url,
        url_known=endpoint.known,
        api_key=endpoint.api_key,
        secrets=secrets,
        user=unit.user,
        takes_variables=any(name in text for text in texts if text for name in VARIABLES),
    )


def guess_endpoint(unit: UnitCommand, read: ReadFile) -> tuple[str, str | None]:
    """The likeliest URL and API key of any unit, so that it can at least be watched."""
    reader = Reader(read)
    context, survey = _survey_leniently(unit, reader)
    endpoint = _find_endpoint(unit, context, survey, reader)
    return endpoint.url, endpoint.api_key


def guess_secrets(unit: UnitCommand, read: ReadFile) -> tuple[str, ...]:
    """The secrets of any unit, even one that inspect_command refuses."""
    reader = Reader(read)
    return list_secrets(unit, reader, _survey_leniently(unit, reader)[1])


def guess_model(unit: UnitCommand, read: ReadFile) -> str | None:
    """None unless the unit, or a wrapper that it runs, is seen to start vLLM."""
    survey = _survey_leniently(unit, Reader(read))[1]
    model = read_model(survey.flags) if survey else None
    return model and redact(model, ())


def _survey_leniently(unit: UnitCommand, reader: Reader) -> tuple[Context, Survey | None]:
    environment = dict(unit.environment)
    for file in unit.environment_files:
        with suppress(Unmanageable):
            environment |= resolve_environment(UnitCommand((), {}, (file,)), reader)
    context = make_context(unit, environment)
    return context, survey_hidden(unit, context, reader)


def _find_endpoint(
    unit: UnitCommand, context: Context, survey: Survey | None, reader: Reader
) -> Endpoint:
    if survey:
        return read_endpoint(survey)
    texts = [text for text in reader.texts.values() if text and "\0" not in text]
    texts += [" ".join(expand_line(line, context.environment)) for line in unit.lines]
    return search_endpoint(texts, context.environment)


def _describe(survey: Survey | None, outside: Context, read: ReadFile) -> Launch:
    context = survey.site.context if survey else outside
    flags = survey.flags if survey else ()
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
        python = find_python(survey.site, read) if survey else None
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
        max_model_len=read_max_model_len(flags),
        tools=has_flag(flags, "--enable-auto-tool-choice"),
        async_scheduling=has_flag(flags, "--async-scheduling"),
        default_min_p=has_default_min_p(flags),
        fixed_kv_cache=has_flag(flags, "--kv-cache-memory-bytes", "--kv-cache-memory"),
    )


def find_model_cache(launch: Launch) -> str:
    variables = launch.environment
    cache = variables.get("XDG_CACHE_HOME") or f"{launch.home}/.cache"
    hub = (variables.get("HF_HOME") or f"{cache}/huggingface") + "/hub"
    named = variables.get("HF_HUB_CACHE") or variables.get("HUGGINGFACE_HUB_CACHE")
    return launch.download_dir or named or hub


def _drop_comments(text: str) -> list[str]:
    """They change no meaning, so they must cost no restart."""
    return [line for line in text.split("\n") if line.strip()[:1] not in ("", "#", ";")]


def _drop_unknown(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if UNKNOWN not in name + value}
