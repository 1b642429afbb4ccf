"""Tell what a running container belongs to, and so how jetspec can come to manage it."""

import json
import posixpath
import re
import textwrap
from contextlib import suppress
from functools import lru_cache

from jetspec.command.arguments import SHARE, SPECULATIVE
from jetspec.command.container import COMPOSE_LABEL
from jetspec.command.expand import expand_line
from jetspec.command.find import CachingReader
from jetspec.command.inspected import Inspected, find_server
from jetspec.command.launch import Launch, guess_calls, guess_model
from jetspec.command.redact import redact
from jetspec.command.unit import (
    SHARE_VARIABLE,
    SPECULATIVE_VARIABLE,
    ExecLine,
    UnitCommand,
    escape_literal,
    format_exec_line,
    quote_word,
)
from jetspec.host.engine import Engine, EngineError
from jetspec.host.files import read_text
from jetspec.host.systemd.containers import check_engine_awake
from jetspec.host.systemd.manager import Systemd, SystemdError
from jetspec.reasons import Reason, Refusal


def check_unowned(container: Inspected, user: bool) -> None:
    """Refuse a container that a unit or compose would start again, and say what to do instead."""
    if owner := _find_unit(container, user):
        raise Refusal(Reason.BUSY, *_explain_unit(container, *owner))
    if project := container.labels.get(f"{COMPOSE_LABEL}project"):
        message = f"{container.name} belongs to the compose project {project}, so init leaves it."
        raise Refusal(Reason.BUSY, message, _write_compose_steps(container, user))


def suggest_adoption(user: bool) -> str | None:
    """For a device whose unit is missing: say how to manage the vLLM that runs in a container."""
    with suppress(EngineError, SystemdError):
        check_engine_awake()
        for container, _ in Engine().list_servers():
            if owner := _find_unit(container, user):
                return " ".join(_explain_unit(container, *owner))
            runs = f"vLLM runs in the container {container.name}"
            init = f"{_name_init(user)} --from-container {container.name}"
            if project := container.labels.get(f"{COMPOSE_LABEL}project"):
                return f"{runs} of the compose project {project}; `{init}` prints what to change."
            return f"{runs}; to make a unit of it, run `{init} --now`."
    return None


# It reads every running unit, and the agent asks at each cycle.
@lru_cache(maxsize=8)
def _find_unit(container: Inspected, user: bool) -> tuple[str, bool] | None:
    """Return the running or enabled unit that starts a container, and whether it is a user's."""
    for systemd in map(Systemd, {False, user}):
        shown = systemd.control(
            "show", "--all", "--property=Id,ActiveState,UnitFileState", "*.service"
        )
        for block in filter(None, shown.split("\n\n")):
            unit = dict(line.partition("=")[::2] for line in block.splitlines())
            idle = unit["ActiveState"] in ("inactive", "failed")
            if idle and unit.get("UnitFileState") != "enabled":
                continue
            if (command := systemd.read_command(unit["Id"])) and _starts(command, container):
                return unit["Id"], systemd.user
    return None


def _starts(command: UnitCommand, container: Inspected) -> bool:
    """Whether a command starts the container: by its name, its compose labels or what it serves."""
    reader = CachingReader(read_text)
    labels = {f"{name}={value}" for name, value in container.labels.items()}
    for spec in filter(None, (call.context.container for call in guess_calls(command, reader))):
        if spec.name:
            found = spec.name == container.name
        elif spec.is_composed:
            found = labels.issuperset(spec.compose_labels)
        else:
            server = find_server(container, read_text) or Launch()
            runs = (container.document["Config"]["Image"], server.deployment.model)
            found = runs == (spec.image, guess_model(command, read_text))
        if found:
            return True
    # This finds `docker start`, and a `run` in a script that could not be followed.
    name = rf"""["']?{re.escape(container.name)}(?![\w.-])"""
    pattern = rf"(?m)^[^#\n]*\b(docker|podman)\b.*( start( -\S+)* | run .*--name[= ]){name}"
    texts = [" ".join(expand_line(line, command.environment)) for line in command.lines]
    texts += [text.replace("\\\n", " ") for text in reader.texts.values() if text]
    return any(re.search(pattern, text) for text in texts)


def _explain_unit(container: Inspected, unit: str, user: bool) -> tuple[str, str]:
    return (
        f"The container {container.name} belongs to {unit}.",
        f"To have jetspec manage that unit, run `{_name_init(user)} --unit {unit}`.",
    )


def _name_init(user: bool) -> str:
    return "jetspec init --user" if user else "sudo jetspec init"


def _write_compose_steps(container: Inspected, user: bool) -> str:
    """Write the lines for the compose file, and a unit that passes jetspec's variables to it."""
    label = {name.removeprefix(COMPOSE_LABEL): text for name, text in container.labels.items()}
    folder, service = label.get("project.working_dir", "/"), label.get("service", "")
    files = [posixpath.join(folder, f) for f in label.get("project.config_files", "").split(",")]
    server = find_server(container, read_text) or Launch()
    own = server.deployment.own
    words = [redact(word, server.secrets) for word in container.document["Config"]["Cmd"] or ()]
    words = [
        *map(escape_literal, words),
        f"{SPECULATIVE}=${{{SPECULATIVE_VARIABLE}:-null}}",
        f"{SHARE}=${{{SHARE_VARIABLE}:-{own.share or 0.8}}}",
    ]
    change = ["command:", *(f"  - {json.dumps(word)}" for word in words)]
    if not server.url_known:
        port = server.url.rpartition(":")[2]
        change += ["ports:", f'  - "127.0.0.1:{port}:{port}"']

    is_first = label.get("version", "").startswith("1.")
    compose = ["docker-compose"] if is_first else ["docker", "compose"]
    compose += ["-p", label["project"], *(word for file in files for word in ("-f", file))]

    def format_call(*more: str) -> str:
        return format_exec_line(ExecLine(compose[0], tuple(map(escape_literal, (*compose, *more)))))

    speculation = quote_word(f"{SPECULATIVE_VARIABLE}={json.dumps(own.speculative)}")
    unit = [
        *([] if user else ["[Unit]", "Wants=docker.service", "After=docker.service"]),
        *("[Service]", "Type=oneshot", "RemainAfterExit=yes"),
        f"WorkingDirectory={folder.replace('%', '%%')}",
        *([f"Environment={speculation}"] if own.speculative else []),
        f"ExecStart={format_call('up', '-d', service)}",
        f"ExecStop={format_call('stop', service)}",
        *("[Install]", f"WantedBy={'default' if user else 'multi-user'}.target"),
    ]
    name = f"{label['project']}-{service}.service"
    units = "~/.config/systemd/user" if user else "/etc/systemd/system"
    systemctl = "systemctl --user" if user else "sudo systemctl"
    steps = {
        f"To let jetspec tune it, set this for the service {service} in {files[-1]}:": change,
        f"Save this as {units}/{name}:": unit,
        "Then run this, which restarts vLLM once:": [
            f"{systemctl} enable --now {name}",
            f"{_name_init(user)} --unit {name}",
        ],
    }
    blocks = (textwrap.indent("\n".join(lines), "    ") for lines in steps.values())
    return "\n\n".join(f"{title}\n\n{block}" for title, block in zip(steps, blocks, strict=True))
