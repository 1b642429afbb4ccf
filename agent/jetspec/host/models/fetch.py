"""Download a draft into the service's own cache while the old server still serves."""

import json
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from jetspec.command.launch import Launch, find_model_cache
from jetspec.command.redact import redact
from jetspec.core.facts import ModelReport
from jetspec.host.jobs import follow_program
from jetspec.host.models import caches, downloader
from jetspec.host.models.hub import HubError
from jetspec.host.process import Running
from jetspec.reasons import Finding, Reason

Spawn = Callable[[Sequence[str], Mapping[str, str]], Running]
Progress = Callable[[int, int | None], None]

_SPARE_BYTES = 512 << 20
_LISTING_SECONDS = 15.0


def fetch_model(
    report: ModelReport,
    launch: Launch,
    spawn: Spawn,
    progress: Progress,
    cancelled: threading.Event,
    stall_seconds: float = 600.0,
) -> Finding | None:
    """Download a draft, and return what went wrong, if anything.

    After DraftNotFetched, vLLM may still fetch it when it starts.
    """
    model = report.model
    if report.state == "local":
        return None
    if launch.python is None or not launch.deployment.can_fetch:
        return _not_fetched(model, "jetspec cannot reach the service's Python or its cache")
    if no_room := _check_disk(report, launch):
        return no_room
    try:
        files, total = caches.find_hub(launch, _LISTING_SECONDS).list_files(model)
    except (HubError, OSError) as error:
        return _not_fetched(model, str(error))
    if not files:
        return _unavailable(model, "it holds no weights that vLLM loads", "Name another draft.")
    job = json.dumps({"repo": model, "files": files, "download_dir": launch.download_dir})
    code = Path(downloader.__file__).read_text(encoding="utf-8")
    argv = (*launch.python, "-c", code, job)
    try:
        with follow_program(lambda: spawn(argv, launch.python_environment), cancelled) as lines:
            word, detail = _await_last_word(lines, total, progress, stall_seconds)
    except OSError as error:
        return _not_fetched(model, f"the service's Python did not start ({error.strerror})")
    if word == "done":
        return None
    detail = redact(detail, launch.secrets)[:200]
    if word == "failed":
        hint = "Check the service's network, its HF_TOKEN, and that it may write to its cache."
        return _unavailable(model, detail, hint)
    return _not_fetched(model, detail)


def _check_disk(report: ModelReport, launch: Launch) -> Finding | None:
    folder = caches.find_repo_folder(launch, find_model_cache(launch), report.model)
    if folder is None:
        return None
    try:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        free = shutil.disk_usage(existing).free
    except OSError:
        return None
    needed = max(0, (report.size_bytes or 0) - downloader.count_bytes(folder)) + _SPARE_BYTES
    if free >= needed:
        return None
    problem = f"it needs {needed / 2**30:.1f} GiB with a margin, and {free / 2**30:.1f} GiB is free"
    hint = f"Free space under {folder.parent}, or move the service's HF_HOME to a larger disk."
    return _unavailable(report.model, problem, hint)


def _await_last_word(
    lines: Iterable[str], total: int | None, progress: Progress, stall_seconds: float
) -> tuple[str, str]:
    """Report the downloader's progress, and return its last word with the detail."""
    arrived, moved_at, noise = -1, time.monotonic(), "it printed nothing"
    for line in lines:
        match = re.fullmatch(r"jetspec (bytes|done|unable|failed) (.*)", line)
        if match is None:
            noise = line or noise
        elif match[1] in ("unable", "failed"):
            return match[1], match[2]
        elif match[2].isdigit():
            if int(match[2]) != arrived:
                arrived, moved_at = int(match[2]), time.monotonic()
                progress(min(arrived, total or arrived), total)
            if match[1] == "done":
                return "done", ""
        if time.monotonic() - moved_at > stall_seconds:
            return (
                "failed" if arrived >= 0 else "unable",
                f"nothing arrived for {stall_seconds:g} s",
            )
    return "unable", f"the service's Python ended early ({noise})"


def _not_fetched(model: str, why: str) -> Finding:
    message = f"The draft {model} was not downloaded ahead, so the outage may be long: {why}."
    hint = "Download it into the service's cache first, or allow for it in start_timeout."
    return Finding(Reason.DRAFT_NOT_FETCHED, message, hint)


def _unavailable(model: str, why: str, hint: str) -> Finding:
    return Finding(Reason.DRAFT_UNAVAILABLE, f"The draft {model} cannot be fetched: {why}.", hint)
