"""Wakes the loop when a file changes. It only hastens a cycle, which reads everything anyway."""

import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

import watchfiles

from jetspec.daemon.logs import log

STEP_MS = 400
"""Each step is a wake-up of an idle process, and a change takes up to two to be reported."""

_MOST_LINKS = 40


class Watcher:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._targets: set[tuple[Path, int]] = set()
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []

    def follow(self, paths: Iterable[Path]) -> None:
        targets = {target for path in paths for target in _list_targets(str(path))}
        if targets == self._targets:
            return
        self._stop.set()
        self._targets, self._stop = targets, threading.Event()
        entries = {entry for entry, _ in targets}
        thread = threading.Thread(target=self._watch, args=(entries, self._stop), daemon=True)
        thread.start()
        self._threads = [thread, *(old for old in self._threads if old.is_alive())]

    def stop(self) -> None:
        self._stop.set()
        # The interpreter must not shut down under a thread that is inside the extension.
        for thread in self._threads:
            thread.join(2)

    def _watch(self, entries: set[Path], stop: threading.Event) -> None:
        # Folders, because a watch on a file goes deaf once another is renamed over it.
        folders = {entry.parent for entry in entries}
        # A folder's own event is that it was moved away, as when another takes its place.
        wanted = {str(path) for path in entries | folders}
        changes = watchfiles.watch(
            *folders,
            watch_filter=lambda _, path: path in wanted,
            debounce=STEP_MS,
            step=STEP_MS,
            stop_event=stop,
            rust_timeout=0,
            recursive=False,
            ignore_permission_denied=True,
        )
        # What changed while the watch was being set up would otherwise be missed.
        late = threading.Timer(STEP_MS / 1000, self._wake)
        late.daemon = True
        late.start()
        try:
            for _ in changes:
                self._wake()
        except Exception as error:
            log.warning("Files cannot be watched, and are read every second.", error=str(error))
            while not stop.wait(1):
                self._wake()


def _list_targets(path: str) -> list[tuple[Path, int]]:
    """Each entry that decides what `path` holds, with its folder's inode: every symlink on the
    way, and the last entry or the first that is missing."""
    targets: list[tuple[Path, int]] = []
    folder, parts = "/", path.split("/")[::-1]
    while parts and len(targets) < _MOST_LINKS:
        entry = os.path.normpath(f"{folder.rstrip('/')}/{parts.pop()}")
        try:
            link = os.readlink(entry)  # noqa: PTH115 (hot path)
        except (OSError, ValueError):
            link = None
        if link is None and parts and os.path.isdir(entry):  # noqa: PTH112
            folder = entry
            continue
        try:
            targets.append((Path(entry), os.stat(folder).st_ino))  # noqa: PTH116
        except OSError:
            break
        if link is None:
            break
        folder = "/" if link.startswith("/") else folder
        parts += link.split("/")[::-1]
    return targets
