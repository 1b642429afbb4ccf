"""What makes a container's restart slow, or lets it fail: lost caches, downloads, devices."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from jetspec.command.launch import (
    Launch,
    find_model_cache,
    find_user_cache,
    guess_calls,
    read_path_variable,
)
from jetspec.command.locate import ServeCall
from jetspec.command.options import find_value, list_values
from jetspec.command.unit import ReadFile, UnitCommand
from jetspec.reasons import Finding, Reason
from jetspec.tuning import is_path

_TRUE = ("1", "ON", "YES", "TRUE")
# The groups name the command without its arguments, which may be secret.
_DOWNLOADER = re.compile(
    r"""(wget|curl)\ (?=.*://)
    |(?:python[\d.]*\ -m\ |uv\ )?(pip)[\d.]*\ (?!.*--no-index)(install)\ (?![./]\S*$)
    |(apt|apt-get|conda|npm|git|hf|huggingface-cli|(?:docker|podman)(?:-compose)?)
        \ (?!(?:.*\ )?(?:run|up|exec)\b)(?:.*?\ )??(install|update|clone|pull|download)(?:\ |$)""",
    re.X,
)
_URL = re.compile(r"(https?://)(?:[^\s/]*@)?([\w.-]+)(:\d{1,5})?")
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|0\.0\.0\.0")
_VOLATILE = re.compile(
    r"""/tmp/|/media/|(/var)?/run/(?!docker\.sock|dbus|udev)
    |/dev/(?!null|zero|u?random|shm|fuse|dri|nv(?!me))""",
    re.X,
)


@dataclass(frozen=True)
class Download:
    """A download or an install that each start makes before vLLM runs."""

    command: str
    origin: str | None
    """The server that it asks, such as https://example.com; None if it names none."""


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
    # A kernel can take many minutes to build.
    flashinfer = variables.get("FLASHINFER_WORKSPACE_BASE", launch.home)
    triton = variables.get("TRITON_HOME", launch.home)
    caches = {
        "vllm": compiled,
        "flashinfer": f"{flashinfer}/.cache/flashinfer",
        "triton": variables.get("TRITON_CACHE_DIR") or f"{triton}/.triton",
        "nv": variables.get("CUDA_CACHE_PATH") or f"{launch.home}/.nv",
    }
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
    # Whether a model builds any kernels cannot be told, so their caches give no warning.
    lost = {k: v for k, v in find_lost_caches(launch).items() if k in ("huggingface/hub", "vllm")}
    if is_path(launch.deployment.model or ""):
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


def list_downloads(unit: UnitCommand, read: ReadFile) -> list[Download]:
    """List what each start fetches. `unit` has every line that a start runs."""
    lines = tuple(line for line in unit.lines if "ignore-failure" not in line.flags)
    downloads = []
    for call in guess_calls(replace(unit, lines=lines), read):
        container = call.context.container
        if container and find_value(container.options, "--pull") == "always":
            downloads.append(Download("--pull always", _find_registry(container.image)))
        if isinstance(call, ServeCall) or not call.context.required:
            continue
        words = " ".join((posixpath.basename(call.argv[0]), *call.argv[1:]))
        if not (match := _DOWNLOADER.match(words)):
            continue
        index = call.context.environment.get("PIP_INDEX_URL", "") if "pip" in match[0] else ""
        url = _URL.search(f"{words} {index}")
        if not (url and _LOOPBACK.fullmatch(url[2])):
            origin = url and f"{url[1]}{url[2]}{url[3] or ''}"
            downloads.append(Download(" ".join(filter(None, match.groups())), origin))
    return list(dict.fromkeys(downloads))


def check_start(launch: Launch, downloads: Sequence[Download]) -> list[Finding]:
    """Warn of what a start needs and a boot may lack: a network, a device or a temporary file."""
    findings = []
    if downloads:
        commands = " and ".join(dict.fromkeys(f"`{each.command}`" for each in downloads))
        message = f"Each start runs {commands}, so with no network vLLM cannot even go back."
        hint = (
            "Fetch it once, into the image or a mounted folder, and take that out of the "
            "command. Compose's `pull_policy: always` counts too."
        )
        findings.append(Finding(Reason.PULLS_AT_START, message, hint))
    options = launch.container.options if launch.container else []
    paths = [device.partition(":")[0] for device in list_values(options, "--device")]
    paths += [source for source, _ in launch.mounts]
    if volatile := [path for path in paths if _VOLATILE.match(path)]:
        message = f"The container needs {', '.join(volatile)}, which a boot may lack."
        hint = (
            "Remove each that vLLM does not use, and move files to a folder that lasts. Docker "
            "does not start without a device, and makes an empty folder for a missing mount."
        )
        findings.append(Finding(Reason.MISSING_AT_BOOT, message, hint))
    return findings


def _find_registry(image: str) -> str | None:
    host, slash, _ = image.partition("/")
    return f"https://{host}" if slash and re.search(r"[.:]", host) else None
