"""End trials and release units, with no daemon. Both can be cut short and run again."""

from collections.abc import Callable, Iterable

from jetspec.core.unit.converger import needs_restart
from jetspec.host.locations import Locations
from jetspec.host.systemd.dropins import (
    TRIAL,
    Dropins,
    list_touched_units,
    read_record,
    remove_dropin,
)
from jetspec.host.systemd.holdback import Holdback
from jetspec.host.systemd.hooks import HookControl
from jetspec.host.systemd.journal import Journal
from jetspec.host.systemd.lifecycle import Life, Lifecycle
from jetspec.host.systemd.manager import Systemd, SystemdError
from jetspec.host.systemd.transient import stop_download


def recover_units(locations: Locations) -> list[str]:
    """Remove every trial, and return the units whose restart is queued."""
    stop_download(locations)
    return _visit_all(list_touched_units(locations), lambda unit: _recover_unit(locations, unit))


def release_units(locations: Locations, restart: bool, units: list[str] | None = None) -> list[str]:
    """Remove all our drop-ins, and return the units whose restart is queued."""
    chosen = list_touched_units(locations) if units is None else units
    return _visit_all(chosen, lambda unit: _release_unit(locations, unit, restart))


def _visit_all(units: Iterable[str], visit: Callable[[str], bool]) -> list[str]:
    """Return the units for which `visit` is true. An error is raised only after all are visited."""
    restarted, errors = [], []
    for unit in units:
        try:
            if visit(unit):
                restarted.append(unit)
        except (OSError, SystemdError) as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return restarted


def _release_unit(locations: Locations, unit: str, restart: bool) -> bool:
    dropins = Dropins(locations, unit)
    proven = _find_kept_token(dropins)
    try:
        removed = remove_dropin(dropins.kept)
    except OSError:
        _recover_unit(locations, unit)  # A read-only /etc does not save a trial under /run.
        raise
    restarted = _recover_unit(locations, unit, proven, removed, restart)
    # A queued restart still has use for the drop-in that frees its memory and its container.
    spare = [dropins.trial, dropins.boot, *([] if restarted else [dropins.prepare])]
    if [path for path in spare if remove_dropin(path)]:
        Systemd(locations.user).reload()
    return restarted


def _recover_unit(
    locations: Locations,
    unit: str,
    kept_token: str | None = None,
    reload: bool = False,
    evict: bool = False,
) -> bool:
    """End a unit's trial, and return whether it is restarted. `evict` ends a kept command too."""
    systemd, dropins = Systemd(locations.user), Dropins(locations, unit)
    holdback = Holdback(locations, unit)
    holdback.remove_layout()  # An agent that was killed in a reload has left it.
    record = read_record(dropins.trial)
    stands_in = record is not None and record.kind == "kept" and not evict
    had_trial = not stands_in and remove_dropin(dropins.trial)
    # At shutdown the next boot does the rest, and a restart would fight it.
    if systemd.read_manager("SystemState") == "stopping":
        return False
    loaded = systemd.read_unit(unit)["DropInPaths"]
    had_trial = had_trial or (any(path.endswith(TRIAL) for path in loaded) and not stands_in)
    # A run that was cut short may have removed the file, and not told systemd.
    if had_trial or reload or (str(dropins.kept) in loaded and not dropins.kept.exists()):
        life = _read_life(systemd, unit)
        is_starting = had_trial and life.state in ("stopping", "launching")
        if not (is_starting and holdback.load_copy(life.invocation)):
            systemd.reload()
    life = _read_life(systemd, unit)
    started = dropins.read_started()
    stamp = started.stamp if started and started.invocation == life.invocation else None
    unproven = needs_restart(life.state, stamp, kept_token or _find_kept_token(dropins), had_trial)
    if unproven or (evict and stamp and life.state == "up"):
        kept = read_record(dropins.kept)
        command = kept.kept.tuning.describe() if kept else "the unit's own command"
        HookControl(locations).warn_of_recovery(unit, life.invocation, command)
        # Someone may have stopped it while the hook ran.
        dead = life.state == "dead" and _read_life(systemd, unit).state == "dead"
        holdback.load_copy(life.invocation)
        systemd.restart(unit, revive=dead)
        return True
    if stamp and stamp.kind == "trial" and life.state == "up":
        dropins.mark_proven()
    return False


def _read_life(systemd: Systemd, unit: str) -> Life:
    return Lifecycle(Journal(systemd.user)).read_life(systemd.read_unit(unit))


def _find_kept_token(dropins: Dropins) -> str | None:
    record = read_record(dropins.kept)
    return record.stamp.token if record else None
