"""The vLLM unit under systemd: effects become drop-ins, reloads and restarts."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from jetspec.command.unit import Inject
from jetspec.config.model import Config
from jetspec.core.facts import Device
from jetspec.core.rules.runtimes import count_looks_before_drop
from jetspec.core.state.effects import (
    Announce,
    Conclude,
    Effect,
    Reload,
    RemovePreparation,
    Restamp,
    Restart,
    SetKept,
    SetOverride,
)
from jetspec.core.state.model import Kept
from jetspec.core.state.observation import HookView, UnitView
from jetspec.host.files import check_room, read_text, write_file
from jetspec.host.locations import Locations
from jetspec.host.process import Running
from jetspec.host.service import HookSettings, UnitReading
from jetspec.host.systemd.dropins import (
    Dropins,
    list_container_directives,
    list_dependent_directives,
    list_touched_units,
    remove_dropin,
    render_boot,
    render_prepare,
)
from jetspec.host.systemd.hooks import HookControl
from jetspec.host.systemd.manager import SystemdError, check_reload_room
from jetspec.host.systemd.recovery import recover_units
from jetspec.host.systemd.survey import Survey
from jetspec.host.systemd.transient import spawn_transient
from jetspec.reasons import Finding, Reason, Refusal

LOCKED_SECONDS = 30.0
MOST_MEMORY_TRIES = 60


class ManagedUnit:
    def __init__(self, locations: Locations) -> None:
        self._locations = locations
        self._survey = Survey(locations, "")
        self._hooks = HookControl(locations)
        self._view = UnitView("", "missing")
        self._is_restarting = False
        """A restart of ours is queued, or has yet to start the main process."""

        self._dirty = False
        self._locked_until = 0.0

    def observe(self, unit: str, inject: Inject, frequent: bool = False) -> UnitReading:
        first = unit != self._survey.unit
        if first:
            self._survey = Survey(self._locations, unit)
        reading = self._survey.look(inject, frequent and self._runs_on())
        view = self._view = reading.view
        self._is_restarting &= view.state in ("stopping", "launching")
        if not view.edited and view.state != "missing":
            self._dirty |= self._needs_reload(first)
        locked = view.kept_locked or time.monotonic() < self._locked_until
        view = replace(view, reload_needed=self._dirty, kept_locked=locked)
        others = [each for each in list_touched_units(self._locations) if each != unit]
        left = [each for each in others if Dropins(self._locations, each).kept.exists()]
        return replace(reading, view=view, warnings=(*reading.warnings, *map(_explain_left, left)))

    def observe_hooks(self) -> HookView:
        return self._hooks.observe()

    def save_notes(self, hooks: HookSettings) -> None:
        survey = self._survey
        self._hooks.note_settings(hooks)
        survey.edits.save()
        if self._view.state != "missing" and not self._view.orphaned:
            survey.holdback.save_copy(survey.properties, survey.watched, self._view)
        if container := survey.containers.current:
            with suppress(OSError):
                survey.dropins.note_container(container.id)

    def apply(self, effect: Effect, config: Config, device: Device) -> None:
        survey = self._survey
        match effect:
            case SetKept(kept):
                try:
                    text = survey.render("kept", kept) if kept else None
                    self._set_dropin(survey.dropins.kept, text)
                except (OSError, Refusal):
                    self._locked_until = time.monotonic() + LOCKED_SECONDS
                    raise
            case SetOverride(tuning, kind):
                text = survey.render(kind, Kept(tuning)) if tuning else None
                if kind == "trial" and text:
                    self._guard_boot()
                self._set_dropin(survey.dropins.trial, text)
            case Restamp("kept"):
                survey.dropins.mark_proven()
            case Restamp():
                survey.dropins.mark_unproven(bytes(survey.properties["InvocationID"]).hex())
            case RemovePreparation():
                self._set_dropin(survey.dropins.prepare, None)
                self._set_dropin(survey.dropins.boot, None)
            case Reload():
                self._dirty = True
                self._reload(for_start=self._is_restarting)
            case Restart():
                self._restart(effect, config, device)
            case Announce():
                self._hooks.announce(effect, self._view.invocation)
            case Conclude():
                self._hooks.conclude(effect)

    def check_room(self) -> None:
        check_room(self._locations.unit_dir)
        check_reload_room(self._locations.runtime_unit_dir.parent)

    def recover(self) -> None:
        recover_units(self._locations)

    def spawn(self, argv: Sequence[str], environment: Mapping[str, str]) -> Running:
        assert self._survey.source is not None
        return spawn_transient(self._locations, self._survey.source.launch, argv, environment)

    def list_paths(self) -> list[Path]:
        survey = self._survey
        theirs = map(Path, survey.source.files) if survey.source else ()
        ours = (survey.dropins.kept, *self._hooks.list_paths())
        return [self._find_link(), self._locations.unit_dir / survey.unit, *ours, *theirs]

    def _find_link(self) -> Path:
        return self._locations.find_invocation_link(self._survey.properties.get("Id", ""))

    def _runs_on(self) -> bool:
        """Return whether the start that was last seen up has not ended, without asking systemd."""
        with suppress(OSError):
            is_same = self._view.invocation.startswith(str(self._find_link().readlink()))
            return is_same and self._view.state == "up"
        return False

    def _set_dropin(self, path: Path, text: str | None) -> None:
        if text is None:
            remove_dropin(path)
        else:
            mode = self._survey.source.choose_mode() if self._survey.source else 0o600
            write_file(path, text.encode(errors="surrogateescape"), mode)
        self._dirty = True

    def _guard_boot(self) -> None:
        survey = self._survey
        container = survey.source.launch.container if survey.source else None
        if container and container.restarts:
            text = render_boot(self._locations, container, survey.dropins.container_id)
            self._set_dropin(survey.dropins.boot, text)

    def _needs_reload(self, first: bool) -> bool:
        """Return whether systemd has other drop-ins of ours loaded than are on disk."""
        survey = self._survey
        dropins = survey.dropins
        ours = (dropins.kept, dropins.trial, dropins.prepare, dropins.boot)
        on_disk, loaded = {path.name for path in ours if path.exists()}, survey.list_loaded()
        changed = on_disk != loaded or (on_disk and survey.properties["NeedDaemonReload"])
        return bool(loaded - on_disk or (first and changed))

    def _reload(self, for_start: bool) -> None:
        """Load our drop-ins. For a start of ours, an edit that is only saved stays out."""
        survey = self._survey
        if for_start and survey.holdback.load_copy(self._view.invocation.partition("@")[0]):
            self._dirty = False
        if not self._dirty:
            return
        try:
            survey.systemd.reload()
        except SystemdError:
            self.check_room()  # It is the likeliest cause, and one that the status can name.
            raise
        self._dirty = False
        # A bad drop-in reloads with no error.
        if survey.dropins.trial.exists() and survey.systemd.read_command(survey.unit) is None:
            raise Refusal(
                Reason.UNIT_NOT_MANAGEABLE,
                f"systemd cannot load {survey.unit} with jetspec's drop-in.",
                f"See `journalctl -u {survey.unit}`.",
            )

    def _restart(self, effect: Restart, config: Config, device: Device) -> None:
        survey = self._survey
        # A full /run must not block the way back.
        with suppress(OSError):
            text = self._render_prepare(effect.share, config, device)
            if read_text(survey.dropins.prepare) != text:
                self._set_dropin(survey.dropins.prepare, text)
        self._reload(for_start=True)
        # A container can serve while systemd has its unit down as inactive or failed.
        unaware = survey.properties["ActiveState"] in ("inactive", "failed")
        survey.systemd.restart(survey.unit, effect.revive or unaware)
        self._is_restarting = True
        survey.lifecycle.expect_end(bytes(survey.properties["InvocationID"]).hex())

    def _render_prepare(self, share: float | None, config: Config, device: Device) -> str:
        survey = self._survey
        assert survey.source is not None
        dependents = set(survey.systemd.list_dependents(survey.unit))
        # Beside a vLLM that runs, a unit that is down was stopped by someone else.
        if survey.properties["ActiveState"] != "active":
            dependents.update(survey.dropins.list_dependents())
        more = list_dependent_directives(survey.systemd.scope, sorted(dependents))
        if container := survey.source.launch.container:
            lasts = survey.properties["RemainAfterExit"] or not container.detached
            more += list_container_directives(container, survey.dropins.container_id, lasts)
        return render_prepare(
            self._locations,
            drop_after=count_looks_before_drop(config.memory.drop_caches, device),
            need_kib=int((share or 0) * (device.memory_total_gib or 0) * (1 << 20)),
            # A try takes half a second, and the unit's own start timeout applies to them all.
            tries=max(1, min(MOST_MEMORY_TRIES, survey.properties["TimeoutStartUSec"] // 10**6)),
            more=more,
        )


def _explain_left(unit: str) -> Finding:
    return Finding(
        Reason.OTHER_UNIT,
        f"{unit} still has jetspec's drop-in from when the file named it, and is not watched.",
        f"Run `jetspec release --unit {unit}` to remove it.",
    )
