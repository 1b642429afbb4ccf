"""Going back, and letting go, with no daemon. Both can be cut short and run again."""

from jetspec.core.recovery import needs_restart
from jetspec.host.dropins import TRIAL, Dropins, list_touched_units, read_record, remove_dropin
from jetspec.host.journal import Journal
from jetspec.host.lifecycle import Lifecycle
from jetspec.host.locations import Locations
from jetspec.host.systemd import Systemd
from jetspec.host.transient import stop_transient


def recover_units(locations: Locations) -> list[str]:
    """Remove every trial, and return the units whose restart is queued."""
    if (locations.runtime_dir / "fetch.env").exists():
        stop_transient(Systemd(locations.user))
        (locations.runtime_dir / "fetch.env").unlink()
    return [unit for unit in list_touched_units(locations) if _recover_unit(locations, unit)]


def release_units(locations: Locations, restart: bool, units: list[str] | None = None) -> list[str]:
    """Remove all our drop-ins, and return the units whose restart is queued."""
    chosen = list_touched_units(locations) if units is None else units
    return [unit for unit in chosen if _release_unit(locations, unit, restart)]


def _release_unit(locations: Locations, unit: str, restart: bool) -> bool:
    dropins = Dropins(locations, unit)
    proven = _find_kept_token(dropins)
    removed = remove_dropin(dropins.kept)
    restarted = _recover_unit(locations, unit, proven, removed, restart)
    # A queued restart still has use for the drop-in that frees its memory and its container.
    spare = [dropins.trial] if restarted else [dropins.trial, dropins.prepare]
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
    """`evict`: restart a proven command of ours too."""
    systemd, dropins = Systemd(locations.user), Dropins(locations, unit)
    record = read_record(dropins.trial)
    stands_in = record is not None and record.kind == "kept" and not evict
    had_trial = not stands_in and remove_dropin(dropins.trial)
    # At shutdown the next boot does the rest, and a restart would fight it.
    if systemd.read_manager("SystemState") == "stopping":
        return False
    loaded = any(path.endswith(TRIAL) for path in systemd.read_unit(unit)["DropInPaths"])
    had_trial = had_trial or (loaded and not stands_in)
    if had_trial or reload:
        systemd.reload()
    life = Lifecycle(Journal(locations.user)).read_life(systemd.read_unit(unit))
    started = dropins.read_started()
    stamp = started.stamp if started and started.invocation == life.invocation else None
    unproven = needs_restart(life.state, stamp, kept_token or _find_kept_token(dropins), had_trial)
    if unproven or (evict and stamp and life.state == "up"):
        systemd.restart(unit, revive=life.state == "dead")
        return True
    if stamp and stamp.kind == "trial" and life.state == "up":
        dropins.mark_proven()
    return False


def _find_kept_token(dropins: Dropins) -> str | None:
    record = read_record(dropins.kept)
    return record.stamp.token if record else None
