"""Has the operator changed files that the running vLLM has not taken up yet?"""

import json
import time
from contextlib import suppress
from pathlib import Path

from jetspec.host.files import read_text, write_file
from jetspec.host.systemd.lifecycle import Life

UNIT_FILES = "unit"


class Edits:
    """Remembers, across restarts of the agent, which contents the process was started from."""

    def __init__(self, path: Path) -> None:
        self._path, self._unsaved = path, False
        self._invocation, self._started_from = "", dict[str, str]()
        with suppress(ValueError, TypeError):
            self._invocation, self._started_from = json.loads(read_text(path) or "")

    def is_pending(
        self, life: Life, hashes: dict[str, str], paths: dict[str, list[str]], unloaded: bool
    ) -> bool:
        """Return whether a file differs from what the running process was started from.

        `hashes` and `paths` have an entry for the unit's files, and one for each that it reads.
        `unloaded`: systemd has not read the unit's files as they are now.
        """
        if life.state not in ("up", "stopping"):
            # The next start takes up whatever is loaded.
            return unloaded and self._started_from.get(UNIT_FILES) != hashes[UNIT_FILES]
        fresh = life.invocation != self._invocation
        started_from = {} if fresh else dict(self._started_from)
        for name, now in hashes.items():
            if name not in started_from:
                late = (name == UNIT_FILES and unloaded) or changed_within(paths[name], life.uptime)
                started_from[name] = self._started_from.get(name, "") if late else now
        if fresh or started_from != self._started_from:
            self._invocation, self._started_from = life.invocation, started_from
            self._unsaved = True
        return any(started_from[name] != now for name, now in hashes.items())

    def save(self) -> None:
        if self._unsaved:
            self._unsaved = False
            with suppress(OSError):
                data = json.dumps([self._invocation, self._started_from]).encode()
                write_file(self._path, data, durable=False)


def changed_within(paths: list[str], seconds: float) -> bool:
    """Return whether a file was modified that recently. A future time means an unset clock."""
    now = time.time()
    for path in paths:
        with suppress(OSError):
            if 0 <= now - Path(path).stat().st_mtime < seconds:
                return True
    return False
