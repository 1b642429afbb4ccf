"""Which build of vLLM each board needs, and what each release of vLLM can do."""

import re
from typing import Literal

from jetspec.core.facts import Board, Deployment, Device

UPSTREAM_IMAGE = "vllm/vllm-openai:latest"
ORIN_IMAGE = "ghcr.io/nvidia-ai-iot/vllm:latest-jetson-orin"
BLACKWELL_BOARDS = ("thor", "dgx-spark")
"""These two have the same rules."""

SMALL_BOARDS = ("orin-nx", "orin-nano")
BOARD_NAMES: dict[Board, str] = {
    "thor": "Thor",
    "dgx-spark": "DGX Spark",
    "orin-agx": "AGX Orin",
    "orin-nx": "Orin NX",
    "orin-nano": "Orin Nano",
    "unknown": "this machine",
}

_FIRST_UPSTREAM_L4T = 39
_FIRST_L4T_TO_FREE_MEMORY = 39
_FIRST_UPSTREAM_VLLM = (0, 20)
_FIRST_WITH_BATCH_LIMIT = (0, 32)
"""The key is in 0.24, but until 0.32 the draft runs at its full depth whatever the limit says."""

_FIRST_WITH_QUANTIZED_HEAD = (0, 33)
# From vLLM's source. Only what is known to be missing is refused, so a method may be in neither.
_FIRST_WITH = {
    "mtp": (0, 11),
    "draft_model": (0, 15),
    "ngram_gpu": (0, 18),
    "dflash": (0, 20),
    "dspark": (0, 25),
}
_FIRST_WITHOUT = {"medusa": (0, 33), "mlp_speculator": (0, 33)}
_SYNCHRONOUS = ("ngram", "suffix", "medusa", "mlp_speculator")
_LAST_SYNCHRONOUS = (0, 32)

Judgement = tuple[Literal["ok", "warn", "refuse"], str]


def parse_version(version: str | None) -> tuple[int, int] | None:
    match = re.match(r"v?(\d{1,4})\.(\d{1,4})", version or "")
    # A source build with no tag calls itself 0.1.devN or 0.0.0, whatever its age.
    if match is None or (found := (int(match[1]), int(match[2]))) <= (0, 1):
        return None
    return found


def has_batch_limit(version: str | None) -> bool:
    """Whether this vLLM is known to obey num_speculative_tokens_per_batch_size."""
    return (parse_version(version) or (0, 0)) >= _FIRST_WITH_BATCH_LIMIT


def has_quantized_head(version: str | None) -> bool:
    """Whether this vLLM is known to take draft_lm_head_quantization."""
    return (parse_version(version) or (0, 0)) >= _FIRST_WITH_QUANTIZED_HEAD


def lacks_method(version: str | None, method: str) -> bool:
    if (parsed := parse_version(version)) is None:
        return False
    is_gone = method in _FIRST_WITHOUT and parsed >= _FIRST_WITHOUT[method]
    return is_gone or parsed < _FIRST_WITH.get(method, (0, 0))


def lacks_async(version: str | None, method: str) -> bool:
    """Whether this vLLM is known to reject the method beside --async-scheduling."""
    parsed = parse_version(version)
    return method in _SYNCHRONOUS and parsed is not None and parsed <= _LAST_SYNCHRONOUS


def is_older(version: str | None, than: str | None) -> bool:
    one, other = parse_version(version), parse_version(than)
    return one is not None and other is not None and one < other


def needs_upstream(device: Device) -> bool | None:
    """Whether the board needs upstream vLLM; None off a Jetson, or if an Orin's L4T is unknown."""
    if device.board in BLACKWELL_BOARDS:
        return True
    major = re.match(r"\d+", device.l4t or "")
    if device.board == "unknown" or major is None:
        return None
    return int(major[0]) >= _FIRST_UPSTREAM_L4T


def recommend_share(device: Device) -> float:
    """Return the --gpu-memory-utilization of NVIDIA's recipe for the board."""
    return 0.75 if device.board in SMALL_BOARDS else 0.8


def count_looks_before_drop(setting: bool | Literal["auto"], device: Device) -> int | None:
    """Return how often a start finds memory short before it drops the caches; None for never."""
    if setting != "auto":
        return 0 if setting else None
    major = re.match(r"\d+", device.l4t or "")
    if major and int(major[0]) >= _FIRST_L4T_TO_FREE_MEMORY:
        return 4  # Two seconds.
    return 0 if major or device.board != "unknown" else None


def describe_runtime(device: Device) -> str:
    upstream = f"upstream vLLM 0.20 or later ({UPSTREAM_IMAGE}, or a native install)"
    if device.board == "unknown":
        return f"Use {upstream}, and check that it has this method."
    if (wanted := needs_upstream(device)) is None:
        return f"From L4T R39 an Orin needs {upstream}; before that, {ORIN_IMAGE}."
    return f"{_name_platform(device)} needs {upstream if wanted else f'the image {ORIN_IMAGE}'}."


def judge_runtime(device: Device, deployment: Deployment, version: str | None) -> Judgement:
    if device.board == "unknown":
        return "ok", "No particular runtime is needed off a Jetson."
    image, platform, upstream = deployment.image, _name_platform(device), needs_upstream(device)
    kind = _classify_image(image) if image else None
    if upstream is None:
        return "warn", f"The L4T release of this {platform} is not known, nor its runtime."
    if kind == ("orin" if device.board in BLACKWELL_BOARDS else "thor"):
        return "refuse", f"The image {image} is not built for {platform}."
    if kind == ("orin" if upstream else "upstream"):
        # NVIDIA's own pages use both images on Orin, and no trial begins unless it serves.
        return "warn", f"The image {image} is meant for another L4T release than {platform}."
    version = version or (_split_image(image)[1] if image and kind == "upstream" else None)
    parsed = parse_version(version)
    if upstream and parsed is not None and parsed < _FIRST_UPSTREAM_VLLM:
        return "refuse", f"vLLM {version} is too old for speculation on {platform}."
    if kind == ("upstream" if upstream else "orin"):
        return "ok", f"The image {image} suits {platform}."
    if image:
        return "warn", f"The image {image} is not the one NVIDIA names for {platform}."
    if not upstream:
        return "warn", f"vLLM is not seen to run from the image NVIDIA names for {platform}."
    if parsed is None:
        return "warn", f"vLLM's version is not known, and {platform} needs 0.20 or later."
    return "ok", f"vLLM {version} suits {platform}."


def _name_platform(device: Device) -> str:
    name = BOARD_NAMES[device.board]
    if device.board in BLACKWELL_BOARDS or not device.l4t:
        return name
    return f"{name} on L4T R{device.l4t.partition('.')[0]}"


def _split_image(image: str) -> tuple[str, str]:
    """Split an image into repository and tag; a registry's port and a digest also hold colons."""
    folder, _, last = image.lower().partition("@")[0].rpartition("/")
    name, _, tag = last.partition(":")
    return f"/{folder}/{name}", tag


def _classify_image(image: str) -> Literal["upstream", "orin", "thor", "other"]:
    repository, tag = _split_image(image)
    if repository.endswith("/vllm/vllm-openai"):
        return "upstream"
    if not repository.endswith("/nvidia-ai-iot/vllm"):
        return "other"
    if "thor" in tag:
        return "thor"
    return "orin" if "orin" in tag or "r36" in tag else "other"
