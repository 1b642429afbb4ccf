"""Restart a unit from the files that it last started from, so that no saved edit is deployed.

Removing a drop-in takes a daemon-reload, which also loads whatever the operator has saved. So a
copy is kept of all that systemd reads for the unit: its file, its drop-ins and its environment
files. If those have changed since, the copy is laid out for one reload, and the generator puts it
in the folder that outranks the operator's. The unit reloads again once it has started, with or
without an agent, so the operator's next restart runs their edit.
"""

import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from jetspec.command.unit import format_optional
from jetspec.core.state.observation import UnitView
from jetspec.host.files import read_text, write_file
from jetspec.host.locations import Locations
from jetspec.host.systemd.manager import Properties, Systemd
from jetspec.host.systemd.unitfiles import OUR_PREFIX, UNIT_FILES, hash_files, read_files

HELD = f"{OUR_PREFIX}3-held.conf"
_MOST_BYTES = 16 << 20
_MARK_AND_RELOAD = 'ln -sfn "$INVOCATION_ID" "$0"; exec systemctl "$1" daemon-reload'


@dataclass(frozen=True)
class UnitCopy:
    """The files that one invocation of a unit started from."""

    invocation: str
    name: str
    watched: list[str]
    digest: str
    unit_files: dict[str, str]
    """By their paths in a folder of units."""

    environment_files: dict[str, str]


def is_held(properties: Properties) -> bool:
    """Return whether systemd has the copy loaded, in place of the operator's files."""
    return any(path.endswith(HELD) for path in properties["DropInPaths"])


class Holdback:
    def __init__(self, locations: Locations, unit: str) -> None:
        self._systemd = Systemd(locations.user)
        self._path = locations.runtime_dir / f"copy-{unit}"
        self._mark = locations.runtime_dir / f"held-{unit}"
        self._layout = locations.runtime_unit_dir / f"{unit}.held"
        self._generated = locations.runtime_unit_dir.with_name("generator.early")
        self._copy: UnitCopy | None = None
        with suppress(ValueError, TypeError):
            self._copy = UnitCopy(**json.loads(read_text(self._path, _MOST_BYTES) or ""))

    def save_copy(self, properties: Properties, watched: list[str], view: UnitView) -> None:
        """Copy the files of a process that has just started, or note that it runs the last copy."""
        copy, invocation = self._copy, view.invocation.partition("@")[0]
        environment = _read_all(path for path, _ in properties["EnvironmentFiles"])
        digest = view.files + hash_files(environment)
        if view.edited or (copy and copy.digest == digest):
            copy = copy and replace(copy, invocation=invocation)
        elif view.state == "up":
            name, dropins = properties["Id"], map(Path, properties["DropInPaths"])
            paths = {f"{name}.d/{p.name}": p for p in dropins if not p.name.startswith(OUR_PREFIX)}
            paths[name] = properties["FragmentPath"]
            texts = {place: read_text(path) or "" for place, path in paths.items()}
            copy = UnitCopy(invocation, name, watched, digest, texts, environment)
        if copy and copy != self._copy:
            self._copy = copy
            with suppress(OSError):
                write_file(self._path, json.dumps(asdict(copy)).encode(), durable=False)

    def list_held(self, invocation: str) -> list[str]:
        """Name the files whose edits were held back from this invocation."""
        with suppress(OSError):
            if self._copy and str(self._mark.readlink()) == invocation:
                return [UNIT_FILES, *self._copy.environment_files]
        return []

    def load_copy(self, invocation: str) -> bool:
        """Reload with the copy if this invocation's files were edited, and return whether so."""
        copy = self._copy
        if copy is None or copy.invocation != invocation:
            return False
        saved = read_files(copy.watched)
        if copy.digest == hash_files(saved) + hash_files(_read_all(copy.environment_files)):
            return False
        try:
            for place, text in self._lay_out(copy, saved).items():
                data = text.encode(errors="surrogateescape")
                write_file(self._layout / place, data, durable=False)
            self._systemd.reload()
        except OSError:
            return False  # A full /run must not block the way back.
        finally:
            self.remove_layout()
        return True

    def remove_layout(self) -> None:
        shutil.rmtree(self._layout, ignore_errors=True)

    def _lay_out(self, copy: UnitCopy, saved: dict[str, str]) -> dict[str, str]:
        """Return the files that turn the unit as it is saved into the copy."""
        folder = f"{copy.name}.d"
        # An empty drop-in of the same name cancels one that was added since.
        cancelled = {f"{folder}/{Path(path).name}": "" for path in saved if path.endswith(".conf")}
        variables = {f"{folder}/{n}.env": t for n, t in enumerate(copy.environment_files.values())}
        words = ("/bin/sh", "-c", _MARK_AND_RELOAD, str(self._mark), self._systemd.scope)
        lines = [
            "[Service]",
            "EnvironmentFile=",
            *(f"EnvironmentFile=-{self._generated / place}" for place in variables),
            f"ExecStartPost=+{format_optional(*words)}\n",
        ]
        return cancelled | copy.unit_files | variables | {f"{folder}/{HELD}": "\n".join(lines)}


def _read_all(paths: Iterable[str]) -> dict[str, str]:
    return {path: read_text(path) or "" for path in paths}
