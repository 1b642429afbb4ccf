"""Download a draft. The text of this file runs in the service's own Python, never in jetspec's.

Its argument is a JSON object with `repo`, `files` and `download_dir`. It prints lines of
"jetspec WORD DETAIL", where WORD is bytes, done, unable or failed.
"""

import contextlib
import glob
import importlib
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

_folders: "list[Path]" = []


def remove_partial_files() -> None:
    """Delete unfinished files. The hub's library never resumes those of an earlier try."""
    for path in (path for folder in _folders for path in folder.glob("blobs/*.incomplete")):
        with contextlib.suppress(OSError):
            path.unlink()


def give_up() -> None:
    remove_partial_files()
    os._exit(1)


def tell(word: str, detail: object = "") -> None:
    try:
        os.write(1, f"\njetspec {word} {detail}\n".encode())
    except OSError:  # Nobody listens any more.
        give_up()


def count_bytes(folder: Path) -> int:
    total = 0
    for path in folder.glob("blobs/*"):
        with contextlib.suppress(OSError):
            total += path.stat().st_size
    return total


def watch(folder: Path) -> None:
    while True:
        tell("bytes", count_bytes(folder))
        time.sleep(0.5)


def download(
    repo: str, files: "list[str]", download_dir: "str | None", token: "bool | None" = None
) -> None:
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_HUB_DISABLE_TELEMETRY="1")
    # These two buffer gigabytes, which a board that is serving does not have.
    os.environ.update(HF_HUB_DISABLE_XET="1", HF_HUB_ENABLE_HF_TRANSFER="0")
    try:
        hub = importlib.import_module("huggingface_hub")
        default = importlib.import_module("huggingface_hub.constants").HF_HUB_CACHE
    except (ImportError, AttributeError):
        return tell("unable", "its Python has no huggingface_hub")
    folder = Path(download_dir or default) / f"models--{repo.replace('/', '--')}"
    _folders.append(folder)
    remove_partial_files()
    threading.Thread(target=watch, args=(folder,), daemon=True).start()
    try:
        # vLLM reads the config from the default cache, and the weights from --download-dir.
        hub.hf_hub_download(repo, "config.json", token=token)
        patterns = [glob.escape(name) for name in files]
        snapshot = hub.snapshot_download(
            repo, allow_patterns=patterns, cache_dir=download_dir, token=token
        )
    except Exception as error:
        # Only the kind of error: its text can hold signed addresses.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status == 401 and token is None:  # The service's token may have lapsed.
            return download(repo, files, download_dir, token=False)
        reason = f"HTTP {status}" if status else getattr(error, "strerror", None)
        remove_partial_files()
        return tell("failed", reason or type(error).__name__)
    # With the hub out of reach, the library returns what it has, however little.
    if not all((Path(snapshot) / name).exists() for name in files):
        return tell("failed", "some files did not arrive")
    return tell("done", count_bytes(folder))


if __name__ == "__main__":
    # As the first process of a container it would otherwise ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: give_up())
    download(**json.loads(sys.argv[1]))
