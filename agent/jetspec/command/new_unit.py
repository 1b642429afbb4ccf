"""Make a unit from NVIDIA's recipe, or from a `docker run` command that someone typed."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from jetspec.command.arguments import SHARE, has_flag, parse_flags
from jetspec.command.container import ENGINES, RunCommand, spell_option, split_run
from jetspec.command.context import Context
from jetspec.command.inspected import Document, make_literal_unit, read_variables
from jetspec.command.launch import Launch, inspect_command
from jetspec.command.locate import skip_launcher
from jetspec.command.options import find_value
from jetspec.command.redact import SECRET_FLAGS, is_secret, replace_secrets
from jetspec.command.restarts import add_image_variables, find_lost_caches
from jetspec.command.shell import Scope, expand_word, split_script
from jetspec.command.unit import ReadFile, Unmanageable, escape_literal, format_optional, quote_word
from jetspec.command.words import UNKNOWN, Word, list_texts, make_word
from jetspec.core.facts import Device
from jetspec.core.rules.runtimes import (
    ORIN_IMAGE,
    SMALL_BOARDS,
    UPSTREAM_IMAGE,
    describe_runtime,
    needs_upstream,
)
from jetspec.reasons import Reason, Refusal

_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(:\w+)?", re.A)
_HF_HOME = "/root/.cache/huggingface"
_IMAGE = re.compile(r"[a-z0-9][\w.:/@-]*", re.A)
_HINT = "Put the whole command after `--`: `jetspec init -- docker run ... IMAGE vllm serve MODEL`."
_DROPPED = {
    "--interactive": "a service has no terminal",
    "--tty": "a service has no terminal",
    "--attach": "the journal takes all output",
    "--detach": "systemd follows the container through its client",
    "--sig-proxy": "the client passes on systemd's signals",
    "--restart": "systemd restarts it",
    "--cidfile": "a second start would find the file there",
    "--pull": "a start must work with no network, and keep its image",
}
# What these images set, for when one has not been pulled yet.
_ASSUMED = {
    "nvidia-ai-iot/": {"Env": ["HUGGINGFACE_HUB_CACHE=/data/models/huggingface"]},
    "vllm-openai": {"Entrypoint": ["vllm", "serve"]},
}
_DEFAULT_HUB = "/root/.cache/huggingface/hub"
_HEADING = "# Written by `jetspec init`. It is yours to edit; jetspec only adds drop-ins."


@dataclass(frozen=True)
class Recipe:
    """The choices that `init --model` leaves to the operator."""

    model: str
    """A repo id, or an absolute path on the host."""

    cache: str
    """The host folder that holds huggingface/ and vllm/."""

    arguments: tuple[str, ...] = ()
    """More for vLLM; each replaces the recipe's own flag of that name."""

    image: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000


def choose_image(device: Device) -> str:
    upstream = needs_upstream(device)
    if upstream is None and device.board != "unknown":
        raise Refusal(
            Reason.WRONG_RUNTIME,
            "The L4T release of this Orin is not known, and the image depends on it.",
            f"{describe_runtime(device)} Name one with --image.",
        )
    return ORIN_IMAGE if upstream is False else UPSTREAM_IMAGE


def build_command(device: Device, recipe: Recipe) -> RunCommand:
    """Build NVIDIA's serving command for this board."""
    _check_recipe(recipe)
    image = recipe.image or choose_image(device)
    small = device.board in SMALL_BOARDS
    options = [
        ("--runtime", "nvidia"),
        ("--network", "host"),
        ("--ipc", "host"),
        ("--env", f"HF_HOME={_HF_HOME}"),
        # It beats HUGGINGFACE_HUB_CACHE, by which NVIDIA's images put the models elsewhere.
        ("--env", f"HF_HUB_CACHE={_HF_HOME}/hub"),
        ("--volume", f"{recipe.cache}/huggingface:{_HF_HOME}"),
        # Without this one, every start compiles the model again.
        ("--volume", f"{recipe.cache}/vllm:/root/.cache/vllm"),
        *[("--volume", f"{recipe.model}:{recipe.model}:ro")] * recipe.model.startswith("/"),
    ]
    defaults = {
        "--host": recipe.host,
        "--port": str(recipe.port),
        "--max-model-len": "4096" if small else "8192",
        SHARE: "0.75" if small else "0.8",
    }
    given = parse_flags([make_word(text) for text in recipe.arguments])
    arguments = (
        *(() if "vllm-openai" in image else ("vllm", "serve")),
        recipe.model,
        *(word for pair in defaults.items() if not has_flag(given, pair[0]) for word in pair),
        *recipe.arguments,
    )
    return RunCommand(("docker",), options, image, arguments)


def _check_recipe(recipe: Recipe) -> None:
    is_path = recipe.model.startswith("/")
    checks = (
        (
            _is_mountable(recipe.model) if is_path else _REPOSITORY.fullmatch(recipe.model),
            f"The model {recipe.model!r} is neither a repo id nor a path that can be mounted.",
            "Write it like Qwen/Qwen3-8B, or give a folder with no colon in its path.",
        ),
        (
            all(word.startswith("-") for word in recipe.arguments[:1]),
            "With --model, what follows `--` must be flags for vLLM.",
            "Leave out --model to give a whole `docker run` command.",
        ),
        (
            recipe.image is None or _IMAGE.fullmatch(recipe.image),
            f"{recipe.image!r} is not the name of an image.",
            f"Write it like {UPSTREAM_IMAGE}.",
        ),
        (
            re.fullmatch(r"[\w:][\w.:-]*", recipe.host, re.A) and 0 < recipe.port < 65536,
            f"vLLM cannot listen at {recipe.host!r}, port {recipe.port}.",
            "Give an address such as 127.0.0.1 or 0.0.0.0, and a port from 1 to 65535.",
        ),
    )
    for passed, message, hint in checks:
        if not passed:
            raise Refusal(Reason.INVALID_CONFIG, message, hint)


def _is_mountable(path: str) -> bool:
    return path.isprintable() and re.fullmatch(r"/[^:]+", path) is not None


def read_pasted(argv: Sequence[str], variables: Mapping[str, str], directory: str) -> RunCommand:
    """Parse a `docker run` command typed in a shell that has these variables and this folder."""
    words: Sequence[Word] = [make_word(text) for text in argv]
    if len(argv) == 1:
        words = _split_quoted(argv[0], variables)
    # `A=1 docker run` is `env A=1 docker run`. What sudo would hide is passed on all the same.
    context = Context(variables, directory, variables.get("HOME", "/root"))
    words = [make_word("env"), *words]
    while words and (step := skip_launcher(words, context, lambda _: None)):
        words, context = step[0], context.export(step[1].environment)
    is_engine = bool(words) and posixpath.basename(words[0].text) in ENGINES
    parts = split_run(words) if is_engine else None
    if parts is None:
        raise Refusal(Reason.INVALID_CONFIG, "That is not a `docker run` command.", _HINT)
    client, options, (image, *arguments) = parts
    if not _IMAGE.fullmatch(image.text):
        message = f"{image.text[:80]!r} stands where the image should, and is not the name of one."
        raise Refusal(Reason.INVALID_CONFIG, message, "Check that no space follows a `\\`.")
    options = [(name, _make_absolute(name, value, context)) for name, value in options]
    return RunCommand(client, options, image.text, tuple(list_texts(arguments)))


def _split_quoted(text: str, variables: Mapping[str, str]) -> list[Word]:
    """Split a whole command that was given as one quoted argument."""
    scope = Scope(lambda name: variables.get(name, UNKNOWN), lambda _: UNKNOWN)
    try:
        statements = list(split_script(text.replace("\r\n", "\n")))
    except Unmanageable:
        statements = []
    if len(statements) != 1:
        raise Refusal(Reason.INVALID_CONFIG, "That is not one simple command.", _HINT)
    words = []
    for _, raw in statements[0].words:
        expanded = [Word(pieces) for pieces in expand_word(raw, scope)]
        if any(UNKNOWN in word.text for word in expanded):
            message = f"Only your shell knows what {raw[:80]} stands for."
            raise Refusal(Reason.INVALID_CONFIG, message, "Give the command without quotes.")
        words += expanded
    return words


def _make_absolute(name: str, value: str, context: Context) -> str:
    """Resolve an option's relative paths and inherited variables, which a unit would lack."""
    if name in ("--env-file", "--label-file"):
        return context.resolve(value)
    if name == "--env" and context.environment.get(value):
        return f"{value}={context.environment[value]}"
    if name == "--mount":
        relative = r"((?:^|,)(?:source|src)=)(\.[^,]*)"
        return re.sub(relative, lambda match: match[1] + context.resolve(match[2]), value)
    source, colon, rest = value.partition(":")
    if name != "--volume" or not colon:
        return value
    if not source or "$" in source[:1]:
        raise Refusal(
            Reason.INVALID_CONFIG,
            f"The mount `-v {value}` names no folder on the host.",
            "Set the variable that stood there, such as MODEL_PATH, or write the path out.",
        )
    source = re.sub(r"^~(?=/|$)", lambda _: context.home, source)
    return f"{context.resolve(source) if source.startswith('.') else source}:{rest}"


def fit_for_service(
    run: RunCommand, name: str, image: Document | None, cache: str, read: ReadFile
) -> tuple[RunCommand, list[str]]:
    """Adapt a command to run as a service, and return it with a sentence for each change.

    `name` is for the container, and `cache` is the host's folder for the caches that it lacks.
    """
    config = image["Config"] if image else _assume_config(run.image)
    changes, options = [], [("--rm", ""), ("--name", name)]
    for option, value in run.options:
        if option in _DROPPED and (option, value) != ("--pull", "never"):
            changes.append(f"Dropped {f'{option} {value}'.strip()}: {_DROPPED[option]}.")
        elif option not in ("--rm", "--name"):
            options.append((option, value))
    if find_value(run.options, "--name") != name:
        changes.append(f"Named the unit's container {name}.")
    run = replace(run, options=options)
    starts_itself = (config.get("Entrypoint") or [])[-2:] == ["vllm", "serve"]
    inherits = find_value(options, "--entrypoint") is None
    if starts_itself and inherits and run.arguments[:2] == ("vllm", "serve"):
        run = replace(run, arguments=run.arguments[2:])
        changes.append("Dropped `vllm serve`: the image's entrypoint is that already.")
    launch = study_run(run, config, read)
    for folder, path in find_lost_caches(launch).items():
        # An image that moves the cache would pass by a mount of the usual place.
        usual = launch.host_path(_DEFAULT_HUB) if folder != "vllm" else None
        mount = f"{usual or f'{cache}/{folder}'}:{path}"
        run = run.add(("--volume", mount))
        cost = "compile" if folder == "vllm" else "download"
        changes.append(f"Added -v {mount}: a restart need not {cost} the model again.")
    return run, changes


def study_run(run: RunCommand, config: Document, read: ReadFile) -> Launch:
    """Describe the vLLM that a command starts from an image with this `config`."""
    try:
        launch = inspect_command(make_literal_unit(run.spell()), "auto", read)
    except Unmanageable as refusal:
        hint = refusal.finding.hint or ""
        if "hidden inside" in refusal.finding.message or "JETSPEC_" in hint:
            hint = "The container's own command must be `vllm serve MODEL ...`."
        message = re.sub(r"^The unit\b", "The command", refusal.finding.message)
        raise Unmanageable(message, hint) from None
    return add_image_variables(launch, read_variables(config))


def _assume_config(image: str) -> Document:
    return next((config for part, config in _ASSUMED.items() if part in image), {})


@dataclass(frozen=True)
class UnitFile:
    text: str
    secrets: Mapping[str, str] = field(repr=False)
    """The variables that its environment file must hold."""


def format_unit(run: RunCommand, environment_file: str, user_unit: bool) -> UnitFile:
    """Write the unit for a command that names its container, and its client by absolute path."""
    name, secrets = find_value(run.options, "--name") or "", dict[str, str]()
    options = []
    for option, value in run.options:
        variable, equals, text = value.partition("=")
        if option == "--env" and equals and is_secret(variable, text or "unset"):
            # By name, so that it shows neither in the unit nor among the client's arguments.
            secrets |= {variable: text} if text else {}
            value = variable
        options.append((option, value))
    if not any(option == "--env" and v.partition("=")[0] == "HF_TOKEN" for option, v in options):
        # With a file of its own, the name alone would unset what that file gives.
        options += [] if find_value(options, "--env-file") else [("--env", "HF_TOKEN")]
    rows = [[*run.client, "run"], *(spell_option(*option) for option in options), [run.image]]
    for word in run.arguments:
        rows += [[]] if word.startswith("-") else []
        rows[-1].append(word)
    start = " \\\n    ".join(
        " ".join(map(quote_word, _replace_secrets(row, secrets))) for row in rows
    )
    daemon = "" if run.client[0].endswith("podman") else " docker.service"
    ordering = [f"{key}=network-online.target{daemon}" for key in ("Wants", "After")]
    patience = find_value(run.options, "--stop-timeout") or "30"
    lines = [
        _HEADING,
        "[Unit]",
        "Description=vLLM server",
        *(() if user_unit else ordering),
        "",
        "[Service]",
        "# For a gated model, put HF_TOKEN=... in this file, with mode 600.",
        f"EnvironmentFile={'' if secrets else '-'}{environment_file.replace('%', '%%')}",
        "# A container outlives a killed client, and would keep its name, port and memory.",
        f"ExecStartPre={format_optional(*run.client, 'rm', '-f', name)}",
        f"ExecStart={start}",
        f"ExecStop={format_optional(*run.client, 'stop', '-t', patience, name)}",
        "# Not on-failure: vLLM can exit 0 when its engine dies.",
        "Restart=always",
        "RestartSec=10",
        "",
        "[Install]",
        f"WantedBy={'default' if user_unit else 'multi-user'}.target",
    ]
    return UnitFile("\n".join(lines) + "\n", secrets)


def _replace_secrets(row: list[str], secrets: dict[str, str]) -> list[str]:
    """Escape an option and its values for systemd, moving each secret to a variable."""

    def refer(secret: str) -> str:
        name = f"VLLM_SECRET_{sum(name.startswith('VLLM_SECRET_') for name in secrets) + 1}"
        secrets[name] = secret
        return f"${{{name}}}"

    flag, equals, value = row[0].partition("=")
    if flag.replace("_", "-") in SECRET_FLAGS:
        return [f"{flag}={refer(value)}" if equals else flag, *map(refer, row[1:])]
    return [replace_secrets(word, refer, escape_literal) for word in row]
