"""NVIDIA's serving recipe for a board, as a `docker run` command."""

import re
from dataclasses import dataclass

from jetspec.command.arguments import SHARE, has_flag, parse_flags
from jetspec.command.container import Run
from jetspec.command.words import make_word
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


@dataclass(frozen=True)
class Recipe:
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


def build_command(device: Device, recipe: Recipe) -> Run:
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
    return Run(("docker",), options, image, arguments)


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
