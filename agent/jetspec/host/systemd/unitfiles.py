"""The operator's unit files: which they are, and whether vLLM has taken up their last edit.

systemd/jetspec-generator computes the same hash from the same list, which each drop-in carries.
"""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from jetspec.host.files import read_text, write_file
from jetspec.host.systemd.lifecycle import Life
from jetspec.host.systemd.manager import Properties

OUR_PREFIX = "zz-jetspec-"

_MACHINE_MADE = re.compile(r"/generator(\.early|\.late)?$|\.control$|/transient$")
_NOISE = re.compile(r"[ \t\r\f\v]*(?:[#;]|$)")
UNIT_FILES = "unit"


def list_watched(properties: Properties, search_path: Sequence[str]) -> list[str]:
    """List where the unit's files could be. Each path also stands for PATH.d/*.conf."""
    names = {"service"}
    for name in properties["Names"]:
        stem = name.removesuffix(".service").partition("@")[0]
        names |= {name, f"{stem}@.service" if "@" in name else name}
        names |= {f"{stem[: n + 1]}.service" for n, letter in enumerate(stem) if letter == "-"}
    folders = [folder for folder in search_path if not _MACHINE_MADE.search(folder)]
    watched = [f"{folder}/{name}" for folder in folders for name in sorted(names)]
    # A Quadlet's unit is made at the same time as our generator runs, so its source stands in.
    return [*watched, *filter(None, [properties.get("SourcePath")])]


def read_files(watched: Iterable[str]) -> dict[str, str]:
    """Read each file that exists, in the generator's order."""
    files = {}
    for path in watched:
        try:
            names = sorted(os.listdir(f"{path}.d"), key=os.fsencode)  # noqa: PTH208 (hot path)
        except OSError:
            names = []
        theirs = [n for n in names if n.endswith(".conf") and not n.startswith((".", OUR_PREFIX))]
        for file in (path, *(f"{path}.d/{name}" for name in theirs)):
            # Whatever its size, as the generator does.
            if os.path.isfile(file):  # noqa: PTH113 (hot path)
                with suppress(OSError):
                    files[file] = Path(file).read_bytes().decode(errors="surrogateescape")
    return files


def hash_files(files: dict[str, str]) -> str:
    """Hash the files without comments and blank lines, so that editing those costs no restart."""
    hashed = hashlib.sha256()
    for path, text in files.items():
        lines = [path, *(line for line in text.split("\n") if not _NOISE.match(line))]
        hashed.update("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape"))
    return hashed.hexdigest()


def find_later_override(files: dict[str, str]) -> str | None:
    """Find a drop-in of the operator's that sorts after ours and would undo it."""
    for path, text in files.items():
        later = path.endswith(".conf") and Path(path).name > OUR_PREFIX
        if later and re.search(r"^\s*(ExecStart\s*=|ExecStartPre\s*=\s*$)", text, re.M):
            return path
    return None


class Edits:
    """Remembers, across restarts of the agent, which contents the process was started from."""

    def __init__(self, path: Path) -> None:
        self._path, self._unsaved = path, False
        self._invocation, self._started_from = "", dict[str, str]()
        with suppress(ValueError, TypeError):
            self._invocation, self._started_from = json.loads(read_text(path) or "")

    def is_pending(
        self, life: Life, hashes: dict[str, str], paths: dict[str, list[str]], unread: list[str]
    ) -> bool:
        """Return whether a file differs from what the running process was started from.

        `hashes` and `paths` have an entry for the unit's files, and one for each that it reads.
        `unread` names those that systemd has not loaded, or that the latest start was denied.
        """
        fresh = life.invocation != self._invocation
        if life.state == "stopped" or (fresh and life.state == "launching"):
            # The next start takes up whatever is loaded.
            return any(self._started_from.get(name) != hashes.get(name) for name in unread)
        started_from = {} if fresh else dict(self._started_from)
        for name, now in hashes.items():
            if name not in started_from:
                late = name in unread or _changed_within(paths[name], life.uptime)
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


def _changed_within(paths: list[str], seconds: float) -> bool:
    """Return whether a file was modified that recently. A future time means an unset clock."""
    now = time.time()
    for path in paths:
        with suppress(OSError):
            if 0 <= now - Path(path).stat().st_mtime < seconds:
                return True
    return False
