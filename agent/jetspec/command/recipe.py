"""A vLLM unit from NVIDIA's serving recipe for a board."""

import re
from dataclasses import dataclass

from jetspec.command.directives import escape_literal, format_exec_line
from jetspec.command.unit import ExecLine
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
_IMAGE = re.compile(r"[a-z0-9][\w.:/@-]*", re.A)


@dataclass(frozen=True)
class Recipe:
    model: str
    """A repo id, or an absolute path on the host."""

    cache: str
    """The host folder that holds huggingface/ and vllm/."""

    name: str = "vllm"
    image: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    docker: str = "/usr/bin/docker"
    user_unit: bool = False


def choose_image(device: Device) -> str:
    upstream = needs_upstream(device)
    if upstream is None and device.board != "unknown":
        raise Refusal(
            Reason.WRONG_RUNTIME,
            "The L4T release of this Orin is not known, and the image depends on it.",
            f"{describe_runtime(device)} Name one with --image.",
        )
    return ORIN_IMAGE if upstream is False else UPSTREAM_IMAGE


def build_command(device: Device, recipe: Recipe) -> list[str]:
    _check_recipe(recipe)
    image = recipe.image or choose_image(device)
    small = device.board in SMALL_BOARDS
    model_mount = ["-v", f"{recipe.model}:{recipe.model}:ro"] * recipe.model.startswith("/")
    return [
        *(recipe.docker, "run", "--rm", "--name", recipe.name, "--runtime", "nvidia"),
        *("--network", "host", "--ipc", "host"),
        *("-e", "HF_TOKEN", "-e", "HF_HOME=/root/.cache/huggingface"),
        *("-v", f"{recipe.cache}/huggingface:/root/.cache/huggingface"),
        # Without this one, every start compiles the model again.
        *("-v", f"{recipe.cache}/vllm:/root/.cache/vllm"),
        *model_mount,
        image,
        *(() if "vllm-openai" in image else ("vllm", "serve")),
        *(recipe.model, "--host", recipe.host, "--port", str(recipe.port)),
        *("--max-model-len", "4096" if small else "8192"),
        *("--gpu-memory-utilization", "0.75" if small else "0.8"),
    ]


def format_unit(device: Device, recipe: Recipe) -> str:
    def format_line(*argv: str, flags: tuple[str, ...] = ()) -> str:
        return format_exec_line(ExecLine(argv[0], tuple(map(escape_literal, argv)), flags))

    # No word can hold " -", since spaces in paths are refused.
    start = format_line(*build_command(device, recipe))
    image = re.escape(recipe.image or choose_image(device))
    start = re.sub(rf" (?=-|{image} )", " \\\\\n    ", start)
    remove = format_line(recipe.docker, "rm", "-f", recipe.name, flags=("ignore-failure",))
    stop = format_line(recipe.docker, "stop", "-t", "30", recipe.name, flags=("ignore-failure",))
    ordering = ["Wants=network-online.target docker.service"]
    ordering += ["After=network-online.target docker.service"]
    lines = [
        "# Written by `jetspec init`. It is yours to edit; jetspec only adds drop-ins.",
        "[Unit]",
        "Description=vLLM server",
        *(() if recipe.user_unit else ordering),
        "",
        "[Service]",
        "# For a gated model, put HF_TOKEN=... in this file, with mode 600.",
        f"EnvironmentFile=-{'%E' if recipe.user_unit else '/etc/default'}/{recipe.name}.env",
        "# A container outlives a killed client, and would keep its name, port and memory.",
        f"ExecStartPre={remove}",
        f"ExecStart={start}",
        f"ExecStop={stop}",
        "Restart=on-failure",
        "RestartSec=10",
        "",
        "[Install]",
        f"WantedBy={'default' if recipe.user_unit else 'multi-user'}.target",
    ]
    return "\n".join(lines) + "\n"


def _check_recipe(recipe: Recipe) -> None:
    is_path = recipe.model.startswith("/")
    checks = (
        (
            _is_mountable(recipe.model) if is_path else _REPOSITORY.fullmatch(recipe.model),
            f"The model {recipe.model!r} is neither a repo id nor a path that can be mounted.",
            "Write it like Qwen/Qwen3-8B, or give a folder with no colon or space in its path.",
        ),
        (
            _is_mountable(recipe.cache),
            f"The cache folder {recipe.cache!r} cannot be mounted.",
            "Name one with no colon or space in its path with --cache.",
        ),
        (
            recipe.image is None or _IMAGE.fullmatch(recipe.image),
            f"{recipe.image!r} is not the name of an image.",
            f"Write it like {UPSTREAM_IMAGE}.",
        ),
        (
            re.fullmatch(r"[A-Za-z0-9][\w.-]+", recipe.name, re.A),
            f"{recipe.name!r} cannot name both a unit and a container.",
            "Use two or more letters, digits, dots, dashes and underscores.",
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
    return path.isprintable() and re.fullmatch(r"/[^: ]+", path) is not None
