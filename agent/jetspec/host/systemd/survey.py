"""One look at a systemd unit, its files and our drop-ins. It changes nothing."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

from jetspec.command.inspected import find_server
from jetspec.command.launch import Launch
from jetspec.command.restarts import Download, check_start, list_downloads
from jetspec.command.rewrite import retune_command
from jetspec.command.unit import VARIABLES, ExecLine, Inject, UnitCommand, format_directives
from jetspec.core.state.model import Kept
from jetspec.core.state.observation import KeptFile, Stamp, UnitView
from jetspec.host.files import is_public, read_text
from jetspec.host.locations import Locations
from jetspec.host.service import UnitReading, study_command
from jetspec.host.systemd.containers import Containers
from jetspec.host.systemd.dropins import KEPT, TRIAL, DropinRecord, Dropins, is_newer, parse_record
from jetspec.host.systemd.holdback import Holdback, is_held
from jetspec.host.systemd.journal import Journal
from jetspec.host.systemd.lifecycle import Life, Lifecycle
from jetspec.host.systemd.logfiles import LogFile, find_logs
from jetspec.host.systemd.manager import Properties, Systemd
from jetspec.host.systemd.owners import suggest_adoption
from jetspec.host.systemd.unitfiles import (
    OUR_PREFIX,
    UNIT_FILES,
    Edits,
    find_later_override,
    hash_files,
    list_watched,
    read_files,
)
from jetspec.reasons import Finding, Reason, Refusal
from jetspec.tuning import Tuning, digest

_MOST_READS = 5
_UNREADABLE = Stamp("trial", "")


@dataclass(frozen=True)
class UnitSource:
    """The operator's command, with the files that it was read from."""

    command: UnitCommand
    files: dict[str, str]
    """The operator's unit files."""

    asked: Inject
    inject: Inject
    """As asked, unless only the way that our drop-in was written still works."""

    texts: dict[str, str | None]
    """The other files that the command depends on."""

    launch: Launch
    unmanageable: Finding | None
    logs: list[LogFile]
    downloads: list[Download]
    warnings: list[Finding]

    @property
    def basis(self) -> str:
        deployment = self.launch.deployment
        return digest(deployment.own.token, deployment.model)

    def is_masked_by(self, record: DropinRecord) -> bool:
        """Whether the model, share or speculation has changed since this drop-in was written."""
        comparable = self.unmanageable is None and self.inject == record.inject
        return comparable and record.basis not in ("", self.basis)

    def is_current(self, command: UnitCommand, files: dict[str, str], inject: Inject) -> bool:
        same = (self.command, self.files, self.asked) == (command, files, inject)
        return same and all(read_text(path) == text for path, text in self.texts.items())

    def build_directives(self, tuning: Tuning) -> list[str]:
        changed = retune_command(self.command, self.inject, read_text, tuning)
        return format_directives(self.command, changed)

    def choose_mode(self) -> int:
        """Return a drop-in's mode. It repeats the command, so it is as private as its sources."""
        paths = [*self.files, *(path for path, text in self.texts.items() if text is not None)]
        return 0o644 if all(is_public(Path(path)) for path in paths) else 0o600


def restore_command(loaded: UnitCommand, record: DropinRecord | None) -> UnitCommand:
    """Return the operator's command from the record in the drop-in that overrides it."""
    if record is None:
        return loaded
    theirs = {name: value for name, value in loaded.environment.items() if name not in VARIABLES}
    return replace(loaded, lines=record.lines, environment=theirs | record.variables)


def read_source(
    properties: Properties,
    command: UnitCommand,
    files: dict[str, str],
    asked: Inject,
    record: DropinRecord | None,
) -> UnitSource:
    texts: dict[str, str | None] = {}

    def read(path: str) -> str | None:
        texts[path] = read_text(path)
        return texts[path]

    inject = asked
    launch, unmanageable = study_command(command, inject, read)
    if unmanageable and record and record.inject != asked:
        inject = record.inject
        launch, _ = study_command(command, inject, read)
    launch = replace(launch, rights=_list_rights(properties))
    if any(properties.get(name) for name in ("DynamicUser", "RootDirectory", "RootImage")):
        # Only the unit's own processes see its cache where it says that it is.
        launch = replace(launch, deployment=replace(launch.deployment, can_fetch=False))
    logs = find_logs(properties["Id"], files.values(), command, launch)
    unmanageable = unmanageable or _check_unit(properties, files)
    before = [ExecLine(e[0], tuple(e[1]), tuple(e[2])) for e in properties["ExecStartPreEx"]]
    downloads = list_downloads(replace(command, lines=(*before, *command.lines)), read_text)
    warnings = check_start(launch, downloads)
    return UnitSource(
        command, files, asked, inject, texts, launch, unmanageable, logs, downloads, warnings
    )


def _list_rights(properties: Properties) -> tuple[str, ...]:
    """List the unit's group and umask directives, which a cache or a socket may call for."""
    groups = [f"SupplementaryGroups={name}" for name in properties["SupplementaryGroups"]]
    groups += [f"Group={properties['Group']}"] if properties["Group"] else []
    return (*groups, f"UMask={properties['UMask']:04o}")


def _check_unit(properties: Properties, files: dict[str, str]) -> Finding | None:
    if later := find_later_override(files):
        return Finding(
            Reason.UNIT_NOT_MANAGEABLE,
            f"{later} sorts after jetspec's drop-ins and would override them.",
            "Give it a name that sorts before zz-jetspec, then reload and restart the unit.",
        )
    if properties["RefuseManualStart"] or properties["RefuseManualStop"]:
        return Finding(
            Reason.UNIT_NOT_MANAGEABLE,
            f"{properties['Id']} refuses to be restarted.",
            "Remove RefuseManualStart= and RefuseManualStop= from it.",
        )
    return None


class Survey:
    """Reads the state of one unit, and remembers what is costly to work out again."""

    def __init__(self, locations: Locations, unit: str) -> None:
        self.unit, self._locations = unit, locations
        self.systemd = Systemd(locations.user)
        self.dropins = Dropins(locations, unit)
        self.lifecycle = Lifecycle(Journal(locations.user))
        self.containers = Containers(locations.user)
        self.properties: Properties = {}
        self.source: UnitSource | None = None
        self.edits = Edits(locations.runtime_dir / f"files-{unit}")
        self.holdback = Holdback(locations, unit)
        self._search_path: list[str] = []
        self.watched: list[str] = []
        self._files: dict[str, str] = {}
        self._checked: tuple[object, bool] = (None, False)
        self._blocked_boot = False
        """The boot would have started the unit, but for a damaged drop-in of ours."""

    def look(self, inject: Inject, frequent: bool = False) -> UnitReading:
        """Observe the unit now."""
        properties, files = self._read_together(frequent)
        # Under any of its names, since an alias has the same process and drop-ins.
        owners = (Dropins(self._locations, name).find_other_owner() for name in self.list_names())
        if owner := next(filter(None, owners), None):
            return UnitReading(UnitView(self.unit, "missing", claimed_by=owner))
        life = self.lifecycle.read_life(properties)
        files_hash = hash_files(files)
        kept_text, trial_text = read_text(self.dropins.kept), read_text(self.dropins.trial)
        kept, trial = parse_record(kept_text or ""), parse_record(trial_text or "")
        view = UnitView(
            self.unit,
            life.state,
            life.invocation,
            life.uptime,
            life.retrying,
            files=files_hash,
            override=None if trial_text is None else trial.stamp if trial else _UNREADABLE,
            prepared=self.dropins.prepare.exists() or self.dropins.boot.exists(),
        )
        if kept_text is not None:
            stale = kept is None or kept.files != files_hash
            file = KeptFile(kept.kept if kept else Kept(Tuning()), stale)
            view = replace(view, kept=file, kept_locked=is_newer(kept_text))
        damaged = kept_text is not None and kept is None and not view.kept_locked
        if life.state == "missing":
            return UnitReading(self._explain_missing(view, damaged))
        if damaged or (self._is_overridden() and not (trial or kept or self.source)):
            return UnitReading(replace(view, orphaned=True))
        source, edited = self._read_source(life, files, files_hash, inject, trial or kept)
        started = self.dropins.read_started()
        ending = self.lifecycle.find_ending(properties, life, source.logs, source.launch.secrets)
        stamp = started.stamp if started and started.invocation == life.invocation else None
        view = replace(view, stamp=stamp, edited=edited)
        view = self._mark_stale_after_env_edit(view, source, kept)
        if view.kept and not view.kept.stale and self._is_outdated(view.kept.kept, kept_text):
            view = replace(view, kept=replace(view.kept, outdated=True))
        followed, ending = self.containers.follow(properties, life, ending, source.launch, frequent)
        launch, warnings = self.containers.complete(source.launch, followed)
        view = replace(view, **asdict(followed), ending=ending)
        self._blocked_boot &= not followed.invocation
        if self._blocked_boot and view.state == "stopped":
            view = replace(view, state="dead")
        if not properties["SendSIGKILL"] or properties["KillMode"] == "none":
            warnings.append(_explain_no_kill(self.unit))
            leftovers = self.systemd.list_processes(self.unit) if view.state == "dead" else []
            view = replace(view, leftovers=tuple(leftovers[:3]))
        if followed.invocation != life.invocation:
            view = replace(view, stamp=self._stamp_from_container(view, launch.deployment.own))
        return UnitReading(
            view,
            source.command,
            launch,
            source.unmanageable,
            (*warnings, *source.warnings),
            tuple(source.downloads),
        )

    def render(self, kind: Literal["trial", "kept"], kept: Kept) -> str:
        """Write the text of a drop-in for this tuning."""
        source = self.source
        assert source is not None
        command = source.command
        variables = {n: command.environment[n] for n in VARIABLES if n in command.environment}
        files = hash_files(source.files)
        record = DropinRecord(
            kind, kept, files, source.inject, command.lines, variables, source.basis
        )
        directives = source.build_directives(kept.tuning)
        return self.dropins.render(record, self.watched, directives)

    def list_names(self) -> list[str]:
        return list(dict.fromkeys((self.unit, *self.properties["Names"])))

    def list_loaded(self) -> set[str]:
        """Name our drop-ins that systemd has in force, less the generator's empty stand-ins."""
        paths = map(Path, self.properties.get("DropInPaths", ()))
        return {p.name for p in paths if p.name.startswith(OUR_PREFIX) and not _is_generated(p)}

    def _read_together(self, frequent: bool) -> tuple[Properties, dict[str, str]]:
        """Read systemd's view and the unit's files, again if the files changed around that.

        A save between the two reads would make the loaded command pass for that of the new files.
        """
        self._search_path = self._search_path or self.systemd.read_manager("UnitPath")
        for attempt in range(_MOST_READS):
            self.properties = self.systemd.read_unit(self.unit, frequent and not attempt)
            self.watched = list_watched(self.properties, self._search_path)
            before, self._files = self._files, read_files(self.watched)
            if self._files == before:
                break
        return self.properties, self._files

    def _explain_missing(self, view: UnitView, damaged: bool) -> UnitView:
        properties, problem = self.properties, self.properties["LoadState"]
        if problem == "not-found":
            return replace(view, hint=suggest_adoption(self.systemd.user))
        view = replace(view, unusable=problem, lingers=properties["ActiveState"] == "active")
        # The operator's files loaded when our drop-in was written, and have not changed since.
        ours = not view.kept.stale if view.kept else KEPT in self.list_loaded()
        if problem == "masked" or view.kept_locked or not (damaged or ours):
            return view
        never_ran = not properties["InactiveExitTimestampMonotonic"]
        self._blocked_boot |= never_ran and properties["UnitFileState"] == "enabled"
        return replace(view, orphaned=True)

    def _stamp_from_container(self, view: UnitView, own: Tuning) -> Stamp | None:
        """Tell from its arguments what a container runs that the engine started, not the unit."""
        container = self.containers.current
        server = find_server(container, read_text) if container else None
        if server is None:
            return view.stamp
        runs = server.deployment.own
        if view.stamp or runs == own:
            return None if runs == own else view.stamp
        kept = view.kept.kept.tuning if view.kept else runs
        same = runs.speculative == kept.speculative and kept.share in (None, runs.share)
        return Stamp("kept", (kept if same else runs).token)

    def _is_overridden(self) -> bool:
        return bool(self.list_loaded() & {KEPT, TRIAL})

    def _mark_stale_after_env_edit(
        self, view: UnitView, source: UnitSource, kept: DropinRecord | None
    ) -> UnitView:
        """Mark the kept drop-in stale if an environment file or --config file changed under it.

        The generator cannot see such an edit, so a start then runs a command that is unproven.
        """
        if not (view.kept and kept and not view.edited and source.is_masked_by(kept)):
            return view
        view = replace(view, kept=replace(view.kept, stale=True))
        if view.stamp != kept.stamp or kept.kept.tuning == source.launch.deployment.own:
            return view
        return replace(view, stamp=Stamp("trial", kept.stamp.token), stamp_outdated=True)

    def _read_source(
        self,
        life: Life,
        files: dict[str, str],
        files_hash: str,
        inject: Inject,
        record: DropinRecord | None,
    ) -> tuple[UnitSource, bool]:
        loaded = self.systemd.build_command(self.properties)
        overridden, last = self._is_overridden(), self.source
        if overridden and record is None and last:
            command = last.command
        else:
            # One that the generator has set aside speaks of a command that is gone.
            command = restore_command(loaded, record if overridden else None)
        if last and last.is_current(command, files, inject):
            source = last
        else:
            source = read_source(self.properties, command, files, inject, record)
        texts = {path: text for path, text in source.texts.items() if text is not None}
        hashes = {UNIT_FILES: files_hash} | {p: hash_files({p: text}) for p, text in texts.items()}
        paths = {UNIT_FILES: list(files)} | {path: [path] for path in texts}
        unread = self.holdback.list_held(life.invocation)
        unread += [UNIT_FILES] if self._needs_reload(files) else []
        edited = is_held(self.properties) or self.edits.is_pending(life, hashes, paths, unread)
        # Until the edit is taken up, the old port and key are the ones that answer.
        if edited and record and not last:
            last = read_source(
                self.properties, restore_command(loaded, record), files, inject, record
            )
        self.source = last if edited and last else source
        return self.source, edited

    def _needs_reload(self, files: dict[str, str]) -> bool:
        """Whether systemd has yet to load these files. NeedDaemonReload misses a new folder."""
        loaded = {Path(path).name for path in self.properties["DropInPaths"]}
        source = self.properties.get("SourcePath") or "\0"
        on_disk = {Path(p).name for p in files if p.endswith(".conf") and not p.startswith(source)}
        return bool(self.properties["NeedDaemonReload"] or on_disk - loaded)

    def _is_outdated(self, kept: Kept, text: str | None) -> bool:
        if self.source and is_public(self.dropins.kept) and self.source.choose_mode() == 0o600:
            return True
        if self._checked[0] != (self.source, text):
            try:
                outdated = self.render("kept", kept) != text
            except Refusal:
                outdated = False
            self._checked = ((self.source, text), outdated)
        return self._checked[1]


def _explain_no_kill(unit: str) -> Finding:
    return Finding(
        Reason.UNIT_NOT_MANAGEABLE,
        f"systemd is told not to kill {unit}, so a vLLM that hangs could not be replaced.",
        "Take SendSIGKILL=no or KillMode=none out of the unit.",
    )


def _is_generated(path: Path) -> bool:
    return path.parent.parent.name == "generator.early"
