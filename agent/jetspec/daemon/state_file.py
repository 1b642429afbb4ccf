"""The state on disk: loading it, rebuilding it, and knowing when it cannot be saved."""

from contextlib import suppress
from dataclasses import replace

from jetspec.core.state.model import Live, Run, State
from jetspec.host.files import check_room, describe_error
from jetspec.host.history import find_last_run, save_record
from jetspec.host.locations import Locations
from jetspec.host.migrations import migrate_state
from jetspec.host.store import Corrupt, Store, TooNew
from jetspec.reasons import Finding, Reason
from jetspec.report.records import build_record

_FORGOTTEN = Live()


def open_store(locations: Locations) -> Store[State]:
    return Store(
        locations.state_dir / "state.json", State, volatile={"live"}, migrate=migrate_state
    )


def explain_storage(error: OSError) -> Finding:
    return Finding(
        Reason.STORAGE_FAILED,
        f"jetspec cannot save or apply a change, so no trial can begin: {describe_error(error)}.",
        "Free some space there, or make the file system writable; jetspec then goes on.",
    )


class StateFile:
    def __init__(self, locations: Locations) -> None:
        self._locations = locations
        self._store = open_store(locations)
        self._saved: State | None = None
        self._recorded: Run | None = None
        self.notices: list[Finding] = []
        self.too_new: Finding | None = None

    def load(self) -> State:
        try:
            self._saved = self._load_whole()
        except TooNew as error:
            self.too_new = Finding(
                Reason.STORAGE_FAILED,
                f"{error}, from a newer jetspec, and is left untouched; no trial can begin.",
                "Install that release again, or move the file away and restart jetspec.",
            )
        except Corrupt as error:
            with suppress(OSError):
                self._store.set_aside()
            message = f"{error}; it was set aside, and rebuilt from the kept drop-in."
            self.notices.append(Finding(Reason.STATE_REBUILT, message))
        if self._saved:
            self._recorded = self._saved.run
            return self._saved
        return State(runs=find_last_run(self._locations.history_dir))

    def save(self, state: State) -> None:
        """Writes only what has changed, so a settled agent writes nothing."""
        if self.too_new:
            return
        if state.run and state.run != self._recorded:
            record = build_record(state, state.run).model_dump_json(indent=1)
            # No decision rests on the history, so it must not keep the state from being saved.
            with suppress(OSError):
                save_record(self._locations.history_dir, state.run.id, record.encode())
                self._recorded = state.run
        durable = replace(state, live=_FORGOTTEN)
        if durable != self._saved:
            self._store.save(durable)
            self._saved = durable

    def check_room(self) -> None:
        check_room(self._locations.state_dir)

    def _load_whole(self) -> State | None:
        state = self._store.load()
        if state and state.trial and state.run is None:
            raise Corrupt(f"{self._store.path} has a trial that belongs to no run")
        return state
