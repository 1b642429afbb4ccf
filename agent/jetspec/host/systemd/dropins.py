"""Our drop-ins on disk, and the stamp that they leave when a process starts under them."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from jetspec.command.directives import escape_literal, format_exec_line
from jetspec.command.unit import ExecLine, Inject
from jetspec.core.state.format1 import migrate_kept
from jetspec.core.state.model import Kept
from jetspec.core.state.observation import Stamp
from jetspec.host.files import read_text, remove_file
from jetspec.host.locations import Locations
from jetspec.host.store import FORMAT_VERSION
from jetspec.host.systemd import scripts
from jetspec.host.systemd.unitfiles import OUR_PREFIX
from jetspec.tuning import Tuning

PREPARE = f"{OUR_PREFIX}0-prepare.conf"
KEPT = f"{OUR_PREFIX}1-kept.conf"
TRIAL = f"{OUR_PREFIX}2-trial.conf"

_NOTICE = "# Written by jetspec. Change jetspec.toml instead, or run `jetspec release`."
_RECORD = "# record: "
_STAMP_PREFIX = "started-"


@dataclass(frozen=True)
class Record:
    """What a drop-in says of itself: enough to rebuild a lost state, and to undo the drop-in."""

    kind: Literal["trial", "kept"]
    kept: Kept
    files: str
    """The hash of the operator's unit files that it was made from."""

    inject: Inject
    lines: tuple[ExecLine, ...]
    """The operator's own ExecStart=, which systemd no longer shows."""

    variables: dict[str, str]
    """The operator's own values of the variables that we set."""

    basis: str = ""
    """A hash of the operator's model and settings, which can be in files that no reload reads."""

    @property
    def stamp(self) -> Stamp:
        return Stamp(self.kind, self.kept.tuning.token)


@dataclass(frozen=True)
class Started:
    invocation: str
    stamp: Stamp
    log_sizes: tuple[int, ...] = ()


class Dropins:
    def __init__(self, locations: Locations, unit: str) -> None:
        self.kept = locations.unit_dir / f"{unit}.d" / KEPT
        self.trial = locations.runtime_unit_dir / f"{unit}.d" / TRIAL
        self.prepare = self.trial.with_name(PREPARE)
        self.stamp = locations.runtime_dir / f"{_STAMP_PREFIX}{unit}"

    def read_started(self) -> Started | None:
        try:
            invocation, kind, token, *sizes = str(self.stamp.readlink()).split()
            stamp = Stamp("kept" if kind == "kept" else "trial", token)
            return Started(invocation, stamp, tuple(map(int, sizes)))
        except (OSError, ValueError):
            return None

    def mark_proven(self) -> None:
        self._restamp(" trial ", " kept ")

    def mark_unproven(self, invocation: str) -> None:
        self._restamp(f"{invocation} kept ", f"{invocation} trial ")

    def _restamp(self, old: str, new: str) -> None:
        unfinished = self.stamp.with_name("stamp.tmp")
        unfinished.unlink(missing_ok=True)
        unfinished.symlink_to(str(self.stamp.readlink()).replace(old, new))
        unfinished.replace(self.stamp)

    def render(
        self, record: Record, watched: list[str], directives: list[str], logs: list[str]
    ) -> str:
        where = (str(self.stamp.parent), self.stamp.name)
        words = (*where, f"{record.kind} {record.stamp.token}", *logs)
        # A trial that cannot be told from the kept command must not start.
        body = asdict(record) | {"kept": _dump_kept(record.kept), "version": FORMAT_VERSION}
        stamping = _format_script(scripts.STAMP, words, optional=record.kind == "kept")
        lines = [
            _NOTICE,
            f"{_RECORD}{json.dumps(body)}",
            f"# files: {record.files}",
            *(f"# watch: {path}" for path in watched),
            "[Service]",
            stamping,
            # A trial that dies is over: systemd must not race us to start it again.
            *(["Restart=no"] if record.kind == "trial" else []),
            *directives,
        ]
        return "\n".join(lines) + "\n"


def render_prepare(
    sysroot: Path, drop_caches: bool, need_kib: int, tries: int, removal: tuple[str, ...] | None
) -> str:
    lines = [_NOTICE, "[Service]"]
    if removal:
        # A container outlives a killed client, and keeps its name, port and memory.
        line = ExecLine(removal[0], tuple(map(escape_literal, removal)), ("ignore-failure",))
        lines.append(f"ExecStartPre={format_exec_line(line)}")
    drop = str(sysroot / "proc/sys/vm/drop_caches") if drop_caches else ""
    words = (str(sysroot / "proc/meminfo"), drop, str(need_kib), str(tries))
    return "\n".join([*lines, _format_script(scripts.PREPARE, words, optional=True)]) + "\n"


def parse_record(text: str) -> Record | None:
    line = next((line for line in text.split("\n") if line.startswith(_RECORD)), "")
    try:
        body = json.loads(line.removeprefix(_RECORD))
        kept = migrate_kept(body["kept"]) if body["version"] == 1 else body["kept"]
        fallbacks = tuple(Tuning(**each) for each in kept["fallbacks"])
        return Record(
            body["kind"],
            Kept(Tuning(**kept["tuning"]), fallbacks, dict(kept["conditions"])),
            body["files"],
            body["inject"],
            tuple(ExecLine(e["path"], tuple(e["argv"]), tuple(e["flags"])) for e in body["lines"]),
            dict(body["variables"]),
            body.get("basis", ""),
        )
    except (ValueError, KeyError, TypeError):
        return None


def read_record(path: Path) -> Record | None:
    return parse_record(read_text(path) or "")


def remove_dropin(path: Path) -> bool:
    removed = remove_file(path)
    if removed:
        with suppress(OSError):
            path.parent.rmdir()
    return removed


def list_touched_units(locations: Locations) -> list[str]:
    """Every unit with a trace of ours, found without the state or the TOML file."""
    units = {
        path.parent.name.removesuffix(".d")
        for folder in (locations.unit_dir, locations.runtime_unit_dir)
        for path in folder.glob(f"*.service.d/{OUR_PREFIX}*.conf")
    }
    with suppress(OSError):
        names = os.listdir(locations.runtime_dir)  # noqa: PTH208 (the stamps point nowhere)
        units |= {n.removeprefix(_STAMP_PREFIX) for n in names if n.startswith(_STAMP_PREFIX)}
    return sorted(units)


def _dump_kept(kept: Kept) -> dict[str, object]:
    fallbacks = [asdict(each) for each in kept.fallbacks]
    return {"tuning": asdict(kept.tuning), "fallbacks": fallbacks, "conditions": kept.conditions}


def _format_script(script: str, words: tuple[str, ...], optional: bool) -> str:
    argv = tuple(map(escape_literal, ("/bin/sh", "-c", script, "jetspec", *words)))
    flags = ("privileged", "ignore-failure") if optional else ("privileged",)
    return f"ExecStartPre={format_exec_line(ExecLine('/bin/sh', argv, flags))}"
