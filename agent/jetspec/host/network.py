"""Check that the downloads which a start makes could be made now."""

import socket
from collections.abc import Iterable
from urllib.parse import urlsplit

from jetspec.command.launch import Launch
from jetspec.command.restarts import Download
from jetspec.host.models.hub import DEFAULT_ENDPOINT
from jetspec.reasons import Finding, Reason

_SECONDS = 3.0


def check_network(downloads: Iterable[Download], launch: Launch) -> Finding | None:
    """Return why vLLM could not start now. For a download with no URL, the model hub is tried."""
    variables = launch.environment
    for download in downloads:
        origin = download.origin or variables.get("HF_ENDPOINT") or DEFAULT_ENDPOINT
        name = f"{urlsplit(origin).scheme}_proxy"
        target = variables.get(name) or variables.get(name.upper()) or origin
        if not (_is_reachable(target) or (target != origin and _is_reachable(origin))):
            where = download.origin or "the internet"
            return Finding(
                Reason.PULLS_AT_START,
                f"Each start runs `{download.command}` and {where} cannot be reached, so a vLLM "
                "that was stopped now could not be started again.",
                "Restore the network, or take that download out of the command.",
            )
    return None


def _is_reachable(url: str) -> bool:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        port = parts.port or (443 if parts.scheme == "https" else 80)
        socket.create_connection((parts.hostname, port), _SECONDS).close()
    except (OSError, ValueError):
        return False
    return True
