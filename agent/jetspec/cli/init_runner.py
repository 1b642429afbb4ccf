"""Doing and undoing the steps of `jetspec init`.

Their list is saved before the first step acts, and again as each begins. A failure, Ctrl-C and
`init --undo` all run the inverses, last first. So a kill or a power cut only leaves the list to be
run again.
"""

import fcntl
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from jetspec.cli.init_steps import StartUnit, Step, StopContainer, say
from jetspec.host.files import make_folder, remove_file
from jetspec.host.locations import Locations
from jetspec.host.store import Corrupt, Store, TooNew
from jetspec.host.systemd.manager import Systemd, SystemdError
from jetspec.reasons import Reason, Refusal


def run_steps(locations: Locations, steps: Sequence[Step], saved: bool) -> None:
    """Do the steps, or undo them all. With `saved`, they join those that `--undo` takes back."""
    with _open_store(locations, saved) as store:
        earlier = _load(store) if store else []
        try:
            for step in steps:
                step.begun = True
                _save(store, [*earlier, *steps])
                step.do(locations)
        except BaseException:
            say("Putting everything back.")
            try:
                _undo(locations, steps, store, earlier)
            except (Refusal, SystemdError, OSError) as error:
                say(f"{error} `jetspec init --undo` goes on from here.")
            raise


def undo_steps(locations: Locations) -> bool:
    """Undo all that init has done on this device. Return whether there was anything."""
    with _open_store(locations, True) as store:
        assert store is not None
        steps = _load(store)
        for step in steps:
            _check_way_back(locations, step, steps)
        _undo(locations, steps, store, [])
    return bool(steps)


def _undo(
    locations: Locations, steps: Sequence[Step], store: Store[list[Step]] | None, left: list[Step]
) -> None:
    for step in reversed(steps):
        step.undo(locations)
    _save(store, left)
    for step in steps:
        if isinstance(step, StopContainer):
            step.await_serving()


def _check_way_back(locations: Locations, step: Step, steps: Sequence[Step]) -> None:
    """Refuse to stop a running unit for the sake of a container that has been removed."""
    if not isinstance(step, StopContainer) or any(step.find()):
        return
    for unit in (each.unit for each in steps if isinstance(each, StartUnit)):
        if Systemd(locations.user).read_unit(unit)["ActiveState"] == "active":
            raise Refusal(
                Reason.NOT_SERVING,
                f"The old container {step.name} is gone, so undoing would leave no vLLM.",
                f"To remove {unit} anyway, stop it first.",
            )


@contextmanager
def _open_store(locations: Locations, saved: bool) -> Iterator[Store[list[Step]] | None]:
    """Keep other inits out. A lost SSH session interrupts nothing, and SIGTERM acts as Ctrl-C."""
    if not saved:
        yield None
        return
    make_folder(locations.state_dir)
    folder = os.open(locations.state_dir, os.O_RDONLY)
    hangup = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    terminate = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            hint = "Wait for it, or end it with Ctrl-C or `kill`, which undoes it."
            raise Refusal(Reason.BUSY, "Another `jetspec init` is running.", hint) from None
        yield Store(locations.state_dir / "init.json", list[Step])
    finally:
        signal.signal(signal.SIGHUP, hangup)
        signal.signal(signal.SIGTERM, terminate)
        os.close(folder)


def _load(store: Store[list[Step]]) -> list[Step]:
    try:
        return store.load() or []
    except (Corrupt, TooNew) as error:
        hint = "It lists what init did. Undo that by hand, and remove the file."
        raise Refusal(Reason.STORAGE_FAILED, f"{error}.", hint) from None


def _save(store: Store[list[Step]] | None, steps: list[Step]) -> None:
    if store and steps:
        store.save(steps)
    elif store:
        remove_file(store.path)
