"""Reading status.json back. Light to import, since monitoring polls it."""

import json
from pathlib import Path
from typing import Any

STALE_SECONDS = 90.0
"""Three times the longest that a running agent leaves it."""

_MAIN_KEYS = ("updated_at", "updated_at_unix", "phase", "health", "reason", "message")


class StatusUnreadable(Exception):
    pass


def read_status(path: Path) -> dict[str, Any]:
    try:
        status = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StatusUnreadable(f"There is no status at {path}: the agent has not run.") from None
    except (OSError, ValueError) as error:
        raise StatusUnreadable(f"{path} cannot be read: {error}.") from error
    if not isinstance(status, dict) or "schema_version" not in status:
        raise StatusUnreadable(f"{path} is not a status of jetspec's.")
    if (version := status["schema_version"]) != 1:
        raise StatusUnreadable(f"{path} has schema version {version}, and this jetspec reads 1.")
    if missing := [key for key in _MAIN_KEYS if key not in status]:
        raise StatusUnreadable(f"{path} is damaged: it has no {missing[0]}.")
    return status


def is_stale(status: dict[str, Any], now: float) -> bool:
    return bool(abs(now - status["updated_at_unix"]) > STALE_SECONDS)
