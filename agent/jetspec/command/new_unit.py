"""Turn a `docker run` command into a unit, and a private file for its variables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from jetspec.command.arguments import has_flag, read_port
from jetspec.command.container import RunCommand, spell_option
from jetspec.command.expand import NAME
from jetspec.command.find import find_call
from jetspec.command.inspected import Document, make_literal_unit, read_variables
from jetspec.command.launch import Launch, inspect_command
from jetspec.command.new_run import RECIPE_VARIABLES
from jetspec.command.options import find_value
from jetspec.command.redact import SECRET_FLAGS, replace_secrets
from jetspec.command.restarts import add_image_variables, find_lost_caches
from jetspec.command.unit import (
    ExecLine,
    ReadFile,
    UnitCommand,
    Unmanageable,
    escape_literal,
    format_optional,
    quote_word,
)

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
# What jetson-containers gives every container for cameras, sound and a display.
_PERIPHERAL = re.compile(
    r"""--device\ /dev/(video\d+|snd)(:|$)
    |--volume\ (/tmp/(argus_socket|nv_jetson_model|\.X11-unix/?|\.docker\.xauth)
        |/etc/enctune\.conf|/run/user/\d+/pulse):
    |--env\ (DISPLAY|XAUTHORITY|PULSE_SERVER)(=|$)""",
    re.X,
)
# What these images set, for when one has not been pulled yet.
_ASSUMED = {
    "nvidia-ai-iot/": {"Env": ["HUGGINGFACE_HUB_CACHE=/data/models/huggingface"]},
    "vllm-openai": {"Entrypoint": ["vllm", "serve"]},
}
_DEFAULT_HUB = "/root/.cache/huggingface/hub"
# Options of `docker run` and flags of vLLM that take free text, where a password can stand.
_PRIVATE = (
    *SECRET_FLAGS,
    *("--annotation", "--creds", "--health-cmd", "--health-startup-cmd", "--label", "--log-opt"),
    *("--kv-transfer-config", "--model-loader-extra-config", "--otlp-traces-endpoint"),
)
# The engine's client would obey these itself if they were in the unit's environment.
_CLIENT_VARIABLE = re.compile(
    r"PATH|HOME|TMPDIR|NOTIFY_SOCKET|GO[A-Z]+|(LD|XDG|DOCKER|CONTAINERS?|JETSPEC)_\w+"
)
_ASSIGNED = re.compile(r"""((?<![^\s;&|])[A-Z_][A-Z0-9_]*=)((?:"[^"]*"|'[^']*'|[^\s;&|"'])+)""")
_HEADING = "# Written by `jetspec init`. It is yours to edit; jetspec only adds drop-ins."


@dataclass(frozen=True)
class UnitFile:
    text: str
    command: UnitCommand
    """As systemd would read it, with the variables of the private file."""

    private: Mapping[str, str] = field(repr=False)
    """The variables that its environment file must hold."""


def fit_for_service(
    run: RunCommand, name: str, image: Document | None, cache: str, read: ReadFile
) -> tuple[RunCommand, list[str]]:
    """Adapt a command to run as a service, and return it with a sentence for each change.

    `name` is for the container, and `cache` is the host's folder for the caches that it lacks.
    """
    config = image["Config"] if image else _assume_config(run.image)
    changes, options = [], [("--rm", ""), ("--name", name)]
    for option, value in run.options:
        written = f"{option} {value}".strip()
        if option in _DROPPED and written != "--pull never":
            changes.append(f"Dropped {written}: {_DROPPED[option]}.")
        elif _PERIPHERAL.match(written):
            changes.append(f"Dropped {written}: vLLM does not use it, and a boot may lack it.")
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
    unit = make_literal_unit(run.spell())
    launch, flags = study_unit(unit, config, read), find_call(unit, read).flags
    _check_served(launch, has_flag(flags, "--omni"), has_flag(flags, "--diffusion-config", "-dc"))
    network = find_value(options, "--network") or ""
    if not launch.url_known and not re.fullmatch(r"host|none|container:.*", network):
        mapping = f"127.0.0.1:{read_port(flags)}:{read_port(flags)}"
        run = run.add(("--publish", mapping))
        changes.append(f"Added -p {mapping}: jetspec measures vLLM from the host.")
    for folder, path in find_lost_caches(launch).items():
        is_hub = folder == "huggingface/hub"
        # An image that moves the cache would pass by a mount of the usual place.
        mount = f"{(is_hub and launch.host_path(_DEFAULT_HUB)) or f'{cache}/{folder}'}:{path}"
        run = run.add(("--volume", mount))
        changes.append(
            f"Added -v {mount}: it keeps what was {'downloaded' if is_hub else 'compiled'}."
        )
    return run, changes


def study_unit(unit: UnitCommand, config: Document, read: ReadFile) -> Launch:
    """Describe the vLLM that a new unit starts from an image with this `config`."""
    try:
        launch = inspect_command(unit, "auto", read)
    except Unmanageable as refusal:
        hint = refusal.finding.hint or ""
        if "--entrypoint" in hint or "JETSPEC_" in hint:
            hint = (
                "Give a command that starts vLLM directly: "
                "`jetspec init -- docker run ... --entrypoint vllm IMAGE serve MODEL ...`. "
                "To replace a container with it, put `--from-container NAME` before the `--`."
            )
        message = re.sub(r"^The unit\b", "The command", refusal.finding.message)
        raise Unmanageable(message, hint) from None
    return add_image_variables(launch, read_variables(config))


def format_unit(run: RunCommand, environment_file: str, user_unit: bool) -> UnitFile:
    """Write the unit for a command that names its container, and its client by absolute path."""
    name, private = find_value(run.options, "--name") or "", dict[str, str]()
    rows = [[*map(escape_literal, run.client), "run"]]
    for option, value in run.options:
        if option == "--env":
            rows.append([option, _move_variable(value, private)])
        else:
            rows.append(_move_secrets(spell_option(option, value), private))
    # With a file of its own, the name alone would unset what that file gives.
    if ["--env", "HF_TOKEN"] not in rows and not find_value(run.options, "--env-file"):
        rows.append(["--env", "HF_TOKEN"])
    arguments = [[run.image]]
    for word in run.arguments:
        arguments += [[]] if word.startswith("-") else []
        arguments[-1].append(word)
    rows += [_move_secrets(row, private) for row in arguments]
    start = " \\\n    ".join(" ".join(map(quote_word, row)) for row in rows)
    docker = "" if user_unit or run.client[0].endswith("podman") else " docker.service"
    ordering = [f"{key}=network-online.target{docker}" for key in ("Wants", "After")]
    following = [
        "# It stops and starts with Docker, or its next restart would wake a stopped Docker.",
        "PartOf=docker.service",
    ]
    patience = find_value(run.options, "--stop-timeout") or "30"
    lines = [
        _HEADING,
        "[Unit]",
        "Description=vLLM server",
        *(() if user_unit else ordering),
        *(following if docker else ()),
        "",
        "[Service]",
        "# For a gated model, put HF_TOKEN=... in this file, with mode 600.",
        f"EnvironmentFile={'' if private else '-'}{environment_file.replace('%', '%%')}",
        "# A container outlives a killed client, and would keep its name, port and memory.",
        f"ExecStartPre={format_optional(*run.client, 'rm', '-f', name)}",
        f"ExecStart={start}",
        f"ExecStop={format_optional(*run.client, 'stop', '-t', patience, name)}",
        "# Not on-failure: vLLM can exit 0 when its engine dies.",
        "Restart=always",
        "RestartSec=10",
        "",
        "[Install]",
        f"WantedBy={'default' if user_unit else 'multi-user'}.target{docker}",
    ]
    line = ExecLine(run.client[0], tuple(word for row in rows for word in row))
    return UnitFile("\n".join(lines) + "\n", UnitCommand((line,), private), private)


def _assume_config(image: str) -> Document:
    return next((config for part, config in _ASSUMED.items() if part in image), {})


def _check_served(launch: Launch, omni: bool, diffusion: bool) -> None:
    """Refuse the uses of vLLM that do not decode text token by token."""
    hint = "Run it as you do now; jetspec can tune a text model in a vLLM of its own."
    if omni:
        message = "With --omni, vLLM-Omni runs a pipeline of models, which jetspec cannot tune."
        raise Unmanageable(message, hint)
    if diffusion or "diffusion" in (launch.deployment.model or "").lower().rpartition("/")[2]:
        message = "A diffusion model writes whole blocks, so speculation cannot speed it up."
        raise Unmanageable(message, hint)


def _move_variable(entry: str, private: dict[str, str]) -> str:
    """Return what `--env` is given in place of NAME=value, and move the value to `private`."""
    name, equals, value = entry.partition("=")
    if not equals or entry in RECIPE_VARIABLES:
        return escape_literal(entry)
    if NAME.fullmatch(name) and not _CLIENT_VARIABLE.fullmatch(name):
        # By name alone, it does not show among the client's arguments either.
        private[name] = value
        return name
    return f"{escape_literal(name)}={_refer('VLLM_VALUE_', value, private)}"


def _move_secrets(row: list[str], private: dict[str, str]) -> list[str]:
    """Escape an option and its values for systemd, moving what may be secret to `private`."""

    def refer(secret: str) -> str:
        return _refer("VLLM_SECRET_", secret, private)

    flag, equals, value = row[0].partition("=")
    if flag.replace("_", "-").partition(".")[0] in _PRIVATE or "volume-opt=" in row[-1]:
        return [f"{flag}={refer(value)}" if equals else flag, *map(refer, row[1:])]

    def move_assigned(text: str) -> str:
        return replace_secrets(
            text, lambda value: _refer("VLLM_VALUE_", value, private), escape_literal, [_ASSIGNED]
        )

    return [replace_secrets(word, refer, move_assigned) for word in row]


def _refer(prefix: str, value: str, private: dict[str, str]) -> str:
    name = f"{prefix}{sum(name.startswith(prefix) for name in private) + 1}"
    private[name] = value
    return f"${{{name}}}"
