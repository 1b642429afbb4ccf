"""Our drop-ins on disk, and the stamp that they leave when a process starts under them.

    /run  zz-jetspec-0-prepare.conf  in a run: before each start, removes the old container, drops
                                     caches and waits for memory; after it, starts the units that
                                     went down with vLLM
    /etc  zz-jetspec-0-boot.conf     in a run on a container with a restart policy: has the next
                                     boot start the unit, which replaces the trial's container
    /etc  zz-jetspec-1-kept.conf     the kept command, with enough to rebuild a lost state
    /run  zz-jetspec-2-trial.conf    the command on trial, which a reboot removes

The stamp says which invocation runs which command, so `jetspec recover` needs no state.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from jetspec.command.container import Container
from jetspec.command.unit import ExecLine, Inject, escape_literal, format_exec_line, format_optional
from jetspec.core.state.model import Kept
from jetspec.core.state.observation import Stamp
from jetspec.host.files import read_text, remove_file
from jetspec.host.leases import Lease
from jetspec.host.locations import Locations, aim_commands, name_agent
from jetspec.host.migrations import FORMAT_VERSION, migrate_record
from jetspec.host.systemd import scripts
from jetspec.host.systemd.unitfiles import OUR_PREFIX
from jetspec.tuning import Tuning

PREPARE = f"{OUR_PREFIX}0-prepare.conf"
BOOT = f"{OUR_PREFIX}0-boot.conf"
KEPT = f"{OUR_PREFIX}1-kept.conf"
TRIAL = f"{OUR_PREFIX}2-trial.conf"

_WRITER = re.compile(r"# Written by jetspec(?:@([\w-]+))?\. ")
_RECORD = "# record: "
_DEPENDENTS = "# dependents:"
_STAMP_PREFIX = "started-"
_IN_BACKGROUND = '"$0" "$@" &'
_WITH_LINK_TARGET = 'target=$(readlink "$0") && exec "$@" "$target"'


@dataclass(frozen=True)
class DropinRecord:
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


class Dropins:
    def __init__(self, locations: Locations, unit: str) -> None:
        self._locations, self._lease = locations, Lease(locations, unit)
        self.kept = locations.unit_dir / f"{unit}.d" / KEPT
        self.trial = locations.runtime_unit_dir / f"{unit}.d" / TRIAL
        self.prepare = self.trial.with_name(PREPARE)
        self.boot = self.kept.with_name(BOOT)
        self.container_id = locations.runtime_dir / f"container-{unit}"
        self.stamp = locations.runtime_dir / f"{_STAMP_PREFIX}{unit}"

    def find_other_owner(self) -> str | None:
        """Return the other agent that has this unit, going by its drop-ins or else its lease."""
        texts = (read_text(path) or "" for path in (self.kept, self.trial, self.prepare, self.boot))
        writer = next(filter(None, map(_WRITER.match, texts)), None)
        if writer is None:
            return self._lease.find_other()
        owner = name_agent(writer[1] or "")
        return None if owner == self._locations.agent else owner

    def read_started(self) -> Started | None:
        try:
            invocation, kind, token = str(self.stamp.readlink()).split()[:3]
            return Started(invocation, Stamp("kept" if kind == "kept" else "trial", token))
        except (OSError, ValueError):
            return None

    def list_dependents(self) -> list[str]:
        """List the units that the run's latest restart was to bring back."""
        lines = (read_text(self.prepare) or "").splitlines()
        return next((line.split()[2:] for line in lines if line.startswith(_DEPENDENTS)), [])

    def mark_proven(self) -> None:
        self._restamp(" trial ", " kept ")

    def mark_unproven(self, invocation: str) -> None:
        self._restamp(f"{invocation} kept ", f"{invocation} trial ")

    def _restamp(self, old: str, new: str) -> None:
        _point(self.stamp, str(self.stamp.readlink()).replace(old, new))

    def note_container(self, container_id: str) -> None:
        """Save the container's id, by which the next start removes one that has no name."""
        link = self.container_id
        if not link.is_symlink() or str(link.readlink()) != container_id:
            _point(link, container_id)

    def render(self, record: DropinRecord, watched: list[str], directives: list[str]) -> str:
        where = (str(self.stamp.parent), self.stamp.name)
        words = (*where, f"{record.kind} {record.stamp.token}")
        body = asdict(record) | {"kept": _dump_kept(record.kept), "version": FORMAT_VERSION}
        # A trial that cannot be told from the kept command must not start.
        stamping = _format_script(scripts.STAMP, words, optional=record.kind == "kept")
        lines = [
            _write_notice(self._locations),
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
    locations: Locations, drop_after: int | None, need_kib: int, tries: int, more: list[str]
) -> str:
    """Write the preparation. Caches are dropped after `drop_after` short looks; None is never."""
    sysroot, lines = locations.sysroot, [_write_notice(locations), "[Service]", *more]
    drop = str(sysroot / "proc/sys/vm/drop_caches") if drop_after is not None else ""
    words = (str(sysroot / "proc/meminfo"), drop, str(need_kib), str(tries), str(drop_after or 0))
    return "\n".join([*lines, _format_script(scripts.PREPARE, words, optional=True)]) + "\n"


def list_dependent_directives(scope: str, units: list[str]) -> list[str]:
    """List the lines that start these units after vLLM. systemd leaves them down if it fails."""
    # Not Wants=, which systemd drops for a unit that is still stopping. They must not pull vLLM
    # in either, in case someone is stopping it.
    start = ("systemctl", scope, "start", "--no-block", "--job-mode=ignore-requirements", "--")
    line = format_optional("/usr/bin/env", *start, *units)
    return [" ".join([_DEPENDENTS, *units]), f"ExecStartPost=+{line}"] if units else []


def list_container_directives(container: Container, id_file: Path, lasts: bool) -> list[str]:
    """List the lines that remove the old container. `lasts`: the unit is active while it runs."""
    removal = _format_removal(container, id_file)
    # A container outlives its client, and keeps its name, port and memory.
    lines = [f"ExecStartPre={removal}", *([f"ExecStopPost={removal}"] if lasts else [])]
    if container.name and container.detached and container.has_switch("--rm"):
        # Its log is deleted as it ends, so the journal gets a copy.
        follow = (*container.client, "logs", "--follow", container.name)
        lines.append(f"ExecStartPost={format_optional('/bin/sh', '-c', _IN_BACKGROUND, *follow)}")
    return lines


def render_boot(locations: Locations, container: Container, id_file: Path) -> str:
    """Render the drop-in that has the next boot start the unit, which replaces its container.

    The engine would otherwise start a trial's container again after a power cut.
    """
    removal = _format_removal(container, id_file)
    return f"{_write_notice(locations)}\n[Service]\nExecStartPre={removal}\n"


def parse_record(text: str) -> DropinRecord | None:
    try:
        body = _read_body(text)
        body = migrate_record(body, body["version"])
        kept = body["kept"]
        fallbacks = tuple(Tuning(**each) for each in kept["fallbacks"])
        return DropinRecord(
            body["kind"],
            Kept(Tuning(**kept["tuning"]), fallbacks, dict(kept["conditions"])),
            body["files"],
            body["inject"],
            tuple(ExecLine(e["path"], tuple(e["argv"]), tuple(e["flags"])) for e in body["lines"]),
            dict(body["variables"]),
            body["basis"],
        )
    except (ValueError, KeyError, TypeError):
        return None


def is_newer(text: str) -> bool:
    """Return whether a later release wrote a drop-in, which must then not be overwritten."""
    with suppress(ValueError, KeyError, TypeError):
        return bool(_read_body(text)["version"] > FORMAT_VERSION)
    return False


def read_record(path: Path) -> DropinRecord | None:
    return parse_record(read_text(path) or "")


def remove_dropin(path: Path) -> bool:
    removed = remove_file(path)
    if removed:
        with suppress(OSError):
            path.parent.rmdir()
    return removed


def list_touched_units(locations: Locations) -> list[str]:
    """List every unit with a trace of this instance, without the state or the TOML file."""
    units = {
        path.parent.name.removesuffix(".d")
        for folder in (locations.unit_dir, locations.runtime_unit_dir)
        for path in folder.glob(f"*.service.d/{OUR_PREFIX}*.conf")
    }
    with suppress(OSError):
        names = os.listdir(locations.runtime_dir)  # noqa: PTH208 (the stamps point nowhere)
        units |= {n.removeprefix(_STAMP_PREFIX) for n in names if n.startswith(_STAMP_PREFIX)}
    return sorted(unit for unit in units if not Dropins(locations, unit).find_other_owner())


def _write_notice(locations: Locations) -> str:
    """Return a drop-in's first line, which also tells the instances whose it is."""
    writer, name = locations.agent.removesuffix(".service"), locations.instance or "jetspec"
    notice = f"# Written by {writer}. Change {name}.toml instead, or run `jetspec release`."
    return aim_commands(notice, locations.instance)


def _read_body(text: str) -> Any:
    line = next((line for line in text.split("\n") if line.startswith(_RECORD)), "")
    return json.loads(line.removeprefix(_RECORD))


def _point(link: Path, target: str) -> None:
    unfinished = link.with_name("link.tmp")
    unfinished.unlink(missing_ok=True)
    unfinished.symlink_to(target)
    unfinished.replace(link)


def _dump_kept(kept: Kept) -> dict[str, object]:
    fallbacks = [asdict(each) for each in kept.fallbacks]
    return {"tuning": asdict(kept.tuning), "fallbacks": fallbacks, "conditions": kept.conditions}


def _format_removal(container: Container, id_file: Path) -> str:
    remove = (*container.client, "rm", "-f")
    if container.name:
        return format_optional(*remove, container.name)
    return format_optional("/bin/sh", "-c", _WITH_LINK_TARGET, str(id_file), *remove)


def _format_script(script: str, words: tuple[str, ...], optional: bool) -> str:
    argv = tuple(map(escape_literal, ("/bin/sh", "-c", script, "jetspec", *words)))
    flags = ("privileged", "ignore-failure") if optional else ("privileged",)
    return f"ExecStartPre={format_exec_line(ExecLine('/bin/sh', argv, flags))}"
