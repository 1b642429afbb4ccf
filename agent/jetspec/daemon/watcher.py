"""Ends the loop's sleep when a file changes. That only hastens a cycle, which reads everything."""

import os
import select
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from inotify_simple import INotify, flags

from jetspec.daemon.logs import log

SETTLE_SECONDS = 0.4
"""Changes are gathered for this long, so a file that is written without pause costs little."""

POLL_SECONDS = 1.0

_CHANGES = flags.MODIFY | flags.ATTRIB | flags.CREATE | flags.DELETE
_CHANGES |= flags.MOVED_FROM | flags.MOVED_TO | flags.MOVE_SELF | flags.DELETE_SELF
_MOST_LINKS = 40


class Watcher:
    def __init__(self) -> None:
        self._targets: set[tuple[Path, int]] = set()
        self._inotify: INotify | None = None
        self._wanted: set[tuple[int, str]] = set()
        """Each watch, with a name in its folder; "" for the folder itself."""

        self._may_have_missed = False

    def follow(self, paths: Iterable[Path]) -> None:
        targets = {target for path in paths for target in _list_targets(str(path))}
        if targets == self._targets:
            return
        # A file may have changed between the cycle's reading of it and the start of its watch.
        self._targets, self._may_have_missed = targets, True
        try:
            self._watch({entry for entry, _ in targets})
        except OSError as error:
            log.warning("Files cannot be watched, and are read every second.", error=str(error))
            self.close()

    def sleep(self, seconds: float, alarm: int) -> bool:
        """Whether it was ended early: by a change, or by `alarm` becoming readable."""
        if self._inotify is None or self._may_have_missed:
            limit = SETTLE_SECONDS if self._inotify else POLL_SECONDS
            self._may_have_missed = False
            select.select([alarm], [], [], min(seconds, limit))
            return True
        deadline = time.monotonic() + seconds

        def wait(limit: float, *files: INotify) -> bool:
            left = max(deadline - time.monotonic(), 0.0)
            return bool(select.select([alarm, *files], [], [], min(limit, left))[0])

        while wait(seconds, self._inotify):
            rang, events = wait(SETTLE_SECONDS), self._inotify.read(timeout=0)
            overflowed = any(each.mask & flags.Q_OVERFLOW for each in events)
            if rang or overflowed or self._wanted & {(each.wd, each.name) for each in events}:
                return True
            if time.monotonic() >= deadline:
                break
        return False

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
        self._inotify, self._wanted = None, set()

    def _watch(self, entries: set[Path]) -> None:
        inotify = self._inotify = self._inotify or INotify()
        before, self._wanted = {watch for watch, _ in self._wanted}, set()
        for entry in entries:
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                # Its folder, because a watch on a file is lost once another is renamed over it.
                watch = inotify.add_watch(entry.parent, _CHANGES)
                self._wanted |= {(watch, entry.name), (watch, "")}
        for watch in before - {watch for watch, _ in self._wanted}:
            with suppress(OSError):  # The kernel has removed that of a deleted folder.
                inotify.rm_watch(watch)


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
