"""Where a service keeps its models and its hub settings, and what is there."""

import errno
import json
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jetspec.command.launch import Launch, find_hub_home, read_path_variable
from jetspec.core.drafts.checkpoints import INDEX, choose_weights
from jetspec.host.files import read_text
from jetspec.host.models.hub import DEFAULT_ENDPOINT, Hub

_MAX_FILE = 8 << 20


@dataclass(frozen=True)
class Contents:
    config: dict[str, Any] | None = None
    size: int | None = None
    """Of the weights; None unless all of them are there."""


def find_visible(launch: Launch, path: str) -> Path | None:
    """Return where this process sees a path of the service's, or None if it cannot."""
    found = launch.host_path(path)
    if found is None or (found.startswith(("/tmp/", "/var/tmp/")) and _has_private_tmp()):
        return None
    return Path(found)


def find_repo_folder(launch: Launch, cache: str, repo: str) -> Path | None:
    return find_visible(launch, f"{cache}/models--{repo.replace('/', '--')}")


def read_cached(folder: Path | None) -> Contents:
    commit = _read_text(folder / "refs/main").strip() if folder else ""
    if folder is None or not commit.isalnum():
        return Contents()
    return read_folder(folder / "snapshots" / commit)


def read_folder(folder: Path) -> Contents:
    config = _read_json(folder / "config.json")
    try:
        names = choose_weights((f.name for f in folder.iterdir()), _read_json(folder / INDEX))
        shards = [int(m[1]) for name in names if (m := re.search(r"\d-of-(\d+)\.", name))]
        if not names or len(names) < max(shards, default=0):
            return Contents(config)
        return Contents(config, sum((folder / name).stat().st_size for name in names))
    except (FileNotFoundError, NotADirectoryError):
        return Contents(config)


def is_set(launch: Launch, *names: str) -> bool:
    values = (launch.environment.get(name, "").upper() for name in names)
    return any(value in ("1", "ON", "YES", "TRUE") for value in values)


def find_hub(launch: Launch, seconds: float) -> Hub:
    """Return the hub as the service's own settings reach it. The agent's token is never used."""
    variables = launch.environment
    # Sorted so that the lower-case spelling wins, as it does in other clients.
    proxies = {
        name.lower().removesuffix("_proxy"): value
        for name, value in sorted(variables.items())
        if name.lower() in ("http_proxy", "https_proxy", "all_proxy", "no_proxy") and value
    }
    bundle = variables.get("SSL_CERT_FILE") or variables.get("REQUESTS_CA_BUNDLE")
    authorities = find_visible(launch, bundle) if bundle else None
    return Hub(
        endpoint=variables.get("HF_ENDPOINT") or DEFAULT_ENDPOINT,
        token=_find_token(launch),
        proxies=proxies,
        authorities=str(authorities) if authorities and authorities.is_file() else None,
        deadline=time.monotonic() + seconds,
    )


def may_hide_token(launch: Launch) -> bool:
    """Return whether the token file could lie in a volume that this process cannot see."""
    path = _find_token_file(launch)
    return find_visible(launch, path) is None and (launch.engine is None or launch.is_mounted(path))


def _find_token(launch: Launch) -> str | None:
    if is_set(launch, "HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return None
    token = launch.environment.get("HF_TOKEN") or launch.environment.get("HUGGING_FACE_HUB_TOKEN")
    if not token and (path := find_visible(launch, _find_token_file(launch))):
        token = _read_text(path)
    return (token or "").strip() or None


def _find_token_file(launch: Launch) -> str:
    return read_path_variable(launch, "HF_TOKEN_PATH") or f"{find_hub_home(launch)}/token"


def _has_private_tmp() -> bool:
    return bool(re.search(r"/systemd-private-\S+ /tmp ", read_text("/proc/self/mountinfo") or ""))


def _read_json(path: Path) -> dict[str, Any] | None:
    try:
        value = json.loads(_read_text(path))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _read_text(path: Path) -> str:
    """Return a file's text, or "" if there is none. One that may not be read raises OSError."""
    text = read_text(path, _MAX_FILE)
    if text is None and path.is_file() and not os.access(path, os.R_OK):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))
    return text or ""
