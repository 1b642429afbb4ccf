"""What makes a container's restart slow, or lets it fail: lost caches, and pulls."""

import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from jetspec.command.container import ENGINES
from jetspec.command.launch import Launch, find_model_cache, find_user_cache, read_path_variable
from jetspec.command.options import find_value
from jetspec.reasons import Finding, Reason

_TRUE = ("1", "ON", "YES", "TRUE")


def add_image_variables(launch: Launch, variables: Mapping[str, str]) -> Launch:
    """Add the variables that the image sets, which can move the caches."""
    environment = {**variables, **launch.environment}
    launch = replace(launch, environment=environment, home=environment.get("HOME", launch.home))
    can_fetch = launch.python is not None and launch.is_mounted(find_model_cache(launch))
    return replace(launch, deployment=replace(launch.deployment, can_fetch=can_fetch))


def find_lost_caches(launch: Launch) -> dict[str, str]:
    """Map each unmounted cache from its usual name under ~/.cache to its path in the container."""
    container, variables = launch.container, launch.environment
    if container is None:
        return {}
    compiled = read_path_variable(launch, "VLLM_CACHE_ROOT") or f"{find_user_cache(launch)}/vllm"
    caches = {"vllm": compiled}
    # Offline, the models can only be in the image, where a mount would hide them.
    if variables.get("HF_HUB_OFFLINE", "").upper() not in _TRUE:
        caches = {"huggingface/hub": find_model_cache(launch), **caches}
    user = (find_value(container.options, "--user") or "root").partition(":")[0]
    if user not in ("root", "0") and "HOME" not in variables:
        # Only the image knows where another user's home is.
        caches = {name: path for name, path in caches.items() if not path.startswith(launch.home)}
    return {
        name: path
        for name, path in caches.items()
        if path[0] == "/" and not launch.is_mounted(path)
    }


def check_caches(launch: Launch) -> list[Finding]:
    """Warn if each restart would download or compile the model again."""
    lost = find_lost_caches(launch)
    if (launch.deployment.model or "").startswith(("/", ".")):
        lost.pop("huggingface/hub", None)
    if not launch.compiles:
        lost.pop("vllm", None)
    if not lost:
        return []
    costs = " and ".join("compiles" if name == "vllm" else "downloads" for name in lost)
    mounts = " ".join(f"-v /root/.cache/{name}:{path}" for name, path in lost.items())
    message = (
        f"The container has no mount for {' or '.join(lost.values())}, "
        f"so each restart {costs} the model again."
    )
    return [Finding(Reason.CACHE_NOT_MOUNTED, message, f"Add mounts such as `{mounts}`.")]


def check_pulls(launch: Launch, needed: Iterable[Sequence[str]]) -> list[Finding]:
    """Warn if a start pulls the image. `needed` are the commands whose failure fails the start."""
    container = launch.container
    if container and find_value(container.options, "--pull") == "always":
        hint = "Remove `--pull always`, or compose's `pull_policy: always`."
    elif any(_is_pull(argv) for argv in needed):
        hint = "Take the pull out of the unit, or put a `-` before it so that it may fail."
    else:
        return []
    message = "Each start pulls the image, so with no network vLLM cannot even go back."
    return [Finding(Reason.PULLS_AT_START, message, hint)]


def _is_pull(argv: Sequence[str]) -> bool:
    program = posixpath.basename(argv[0]).removesuffix("-compose")
    return program in ENGINES and "pull" in argv and not {"run", "up"} & set(argv)
