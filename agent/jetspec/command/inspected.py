"""A container that exists, as its engine describes it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from jetspec.command.launch import Launch, inspect_command
from jetspec.command.unit import ExecLine, ReadFile, UnitCommand
from jetspec.reasons import Refusal

Document = Mapping[str, Any]

_TIME = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(\.\d+)?(Z|[+-]\d\d:\d\d)")
# What any start leaves behind: caches, logs, and the driver that NVIDIA's runtime mounts.
_INCIDENTAL = re.compile(
    r"""^/(tmp|var/(tmp|log|cache)|run|dev|data/models|(usr/)?lib/firmware)(/|$)
    |/(\.(cache|config|nv|triton|bash_history)|__pycache__)(/|$)
    |^/(etc|usr/(s?bin|share|lib/\w+-linux-gnu))/.*(nv|tegra|cuda|ld\.so)""",
    re.X,
)


@dataclass(frozen=True)
class Inspected:
    """The result of `docker inspect` for one container."""

    id: str
    name: str
    running: bool
    restarting: bool
    """It has ended, and its restart policy will start it again."""

    created: float
    started: float
    finished: float
    """Unix times; 0 for what has not happened."""

    exit_code: int = 0
    out_of_memory: bool = False
    document: Document = field(default_factory=dict, repr=False, compare=False)

    @property
    def policy(self) -> str:
        """The restart policy, as `--restart` spells it."""
        policy = self.document["HostConfig"].get("RestartPolicy") or {}
        name, most = policy.get("Name") or "no", policy.get("MaximumRetryCount")
        return f"{name}:{most}" if most else name

    @property
    def labels(self) -> Mapping[str, str]:
        return self.document["Config"].get("Labels") or {}

    @property
    def was_stopped_by_user(self) -> bool:
        """Whether Podman marks it as stopped on request; its `stop` event is sometimes missing."""
        return not self.running and bool(self.document["State"].get("StoppedByUser"))

    @property
    def is_removed_at_stop(self) -> bool:
        return bool(self.document["HostConfig"].get("AutoRemove"))


@dataclass(frozen=True)
class End:
    """One exit of a container's process."""

    asked: bool
    status: int | None
    began: float
    at: float


def parse_inspected(document: Document) -> Inspected:
    state = document["State"]
    return Inspected(
        id=document["Id"],
        name=document["Name"].lstrip("/"),
        running=bool(state["Running"] and not state.get("Restarting")),
        restarting=bool(state.get("Restarting")),
        created=_parse_time(document["Created"]),
        started=_parse_time(state["StartedAt"]),
        finished=_parse_time(state["FinishedAt"]),
        exit_code=state["ExitCode"],
        out_of_memory=bool(state.get("OOMKilled")),
        document=document,
    )


def list_ends(events: Sequence[Document], since: float) -> list[End]:
    """List a container's exits, oldest first, from Docker's or Podman's events."""
    ends: list[End] = []
    began, asked = since, False
    for event in events:
        action = event.get("Action") or event.get("Status")
        at = event.get("timeNano", 0) / 1e9 or _parse_time(event.get("Time", ""))
        if action == "start":
            began, asked = at, False
        elif action == "stop" and ends and ends[-1].at >= began:
            ends[-1] = replace(ends[-1], asked=True)  # Podman says so only afterwards.
        elif action in ("kill", "stop") or event.get("Status") == "restart":
            asked = True  # Podman's `restart` comes before the end, and Docker's after the start.
        elif action in ("die", "died"):
            attributes = event.get("Actor", {}).get("Attributes", {})
            status = attributes.get("exitCode", event.get("ContainerExitCode", 0))
            ends.append(End(asked, int(status), began, at))
    return ends


def find_server(container: Inspected, read: ReadFile) -> Launch | None:
    """Return how a container runs vLLM; None if its command does not show that it does."""
    document = container.document
    config, host = document["Config"], document["HostConfig"]
    options = ["--network", host.get("NetworkMode") or "default"]
    options += [f"--publish={mapping}" for mapping in list_published(host.get("PortBindings"))]
    options += [f"--env={entry}" for entry in config.get("Env") or ()]
    options += [f"--volume={m['Source']}:{m['Destination']}" for m in document["Mounts"]]
    options += ["--workdir", config.get("WorkingDir") or "/"]
    argv = [document["Path"], *document["Args"]]
    # NVIDIA's images pass their arguments through a script that prints a banner.
    program, *arguments = argv[1:] if argv[0].endswith(".sh") and argv[1:] else argv
    words = ("docker", "run", *options, "--entrypoint", program, config["Image"], *arguments)
    with suppress(Refusal):
        return inspect_command(make_literal_unit(words), "auto", read)
    return None


def list_changed(diff: str, container: Inspected) -> list[str]:
    """List the files in the output of `docker diff` that someone may have put there on purpose."""
    paths = [line[2:] for line in diff.splitlines()]
    folders = {path.rpartition("/")[0] for path in paths}
    mounts = {mount["Destination"] for mount in container.document["Mounts"]}
    return sorted(path for path in set(paths) - folders - mounts if not _INCIDENTAL.search(path))


def list_published(bindings: Document | None) -> list[str]:
    """Write `PortBindings` as values of `--publish`."""
    mappings = []
    for port, targets in (bindings or {}).items():
        for target in targets or ():
            address, outer = target.get("HostIp", ""), target.get("HostPort", "")
            address = f"[{address}]" if ":" in address else address
            mappings.append(f"{address}:{outer}:{port.removesuffix('/tcp')}".lstrip(":"))
    return mappings


def read_variables(config: Document) -> dict[str, str]:
    return dict(entry.partition("=")[::2] for entry in config.get("Env") or ())


def make_literal_unit(words: Sequence[str]) -> UnitCommand:
    return UnitCommand((ExecLine(words[0], tuple(words), ("no-env-expand",)),))


def _parse_time(text: str) -> float:
    match = _TIME.fullmatch(text)
    if match is None or text < "1970":
        return 0.0
    # Python 3.10 reads neither nanoseconds nor a Z.
    moment = datetime.fromisoformat(match[1] + match[3].replace("Z", "+00:00"))
    return moment.timestamp() + float(match[2] or 0)
