"""The operator's own command, as it stands behind whatever drop-ins of ours are loaded."""

from dataclasses import dataclass, replace
from pathlib import Path

from jetspec.command.directives import format_directives
from jetspec.command.launch import Launch
from jetspec.command.restarts import check_pulls
from jetspec.command.rewrite import retune_command
from jetspec.command.unit import VARIABLES, Inject, UnitCommand
from jetspec.host.files import is_public, read_text
from jetspec.host.service import study_command
from jetspec.host.systemd.dropins import DropinRecord
from jetspec.host.systemd.logfiles import LogFile, find_logs
from jetspec.host.systemd.manager import Properties
from jetspec.host.systemd.unitfiles import find_later_override
from jetspec.reasons import Finding, Reason
from jetspec.tuning import Tuning, digest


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
    commands = (*properties["ExecStartPreEx"], *properties["ExecStartEx"])
    needed = [argv for _, argv, flags, *_ in commands if "ignore-failure" not in flags]
    warnings = check_pulls(launch, needed)
    return UnitSource(command, files, asked, inject, texts, launch, unmanageable, logs, warnings)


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
