"""How commands reach the daemon: small files that it reads each cycle, and the lock that it holds.

They are levels, not events, so a request made while the daemon is down is not lost.
"""

import os
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from jetspec.host.files import lock_file, make_folder, read_text, remove_file, write_file
from jetspec.host.locations import Locations


class Requests:
    def __init__(self, locations: Locations) -> None:
        self.folder = locations.runtime_dir / "requests"
        self._retry = locations.state_dir / "retry"
        self._released = locations.state_dir / "released"
        self._reinstalled = locations.state_dir / "reinstalled"
        # Under /run, so that a full disk cannot stand in its way.
        self._abort = self.folder / "abort"
        self._released_for_now = self.folder / "released"
        self._lock = locations.lock

    def read_retry(self) -> str:
        return read_text(self._retry) or ""

    def read_abort(self) -> str:
        return read_text(self._abort) or ""

    def read_release(self) -> str | None:
        for_now = read_text(self._released_for_now)
        return read_text(self._released) if for_now is None else for_now

    def is_reinstalled(self) -> bool:
        return self._reinstalled.exists()

    def mark_reinstalled(self, pending: bool) -> None:
        """Make or remove the file that the package's preinst makes at a reinstall."""
        with suppress(OSError):
            self._reinstalled.touch() if pending else remove_file(self._reinstalled)

    def ask_retry(self) -> None:
        write_file(self._retry, _make_nonce(), shared=True)
        self.take_back_release()
        self.wake_daemon()

    def ask_abort(self) -> None:
        write_file(self._abort, _make_nonce(), durable=False, shared=True)

    def ask_release(self, restart: bool) -> OSError | None:
        """Ask for a release. If it can hold only until the next boot, return why."""
        content, trouble = _make_nonce() if restart else b"", None
        try:
            write_file(self._released, content, shared=True)
            remove_file(self._released_for_now)
        except OSError as error:
            write_file(self._released_for_now, content, durable=False, shared=True)
            trouble = error
        self.wake_daemon()
        return trouble

    def take_back_release(self) -> None:
        remove_file(self._released)
        remove_file(self._released_for_now)

    def wake_daemon(self) -> None:
        """Hasten the next cycle, which comes anyway if this user has no right to."""
        with suppress(OSError):
            (self.folder / "wake").write_bytes(_make_nonce())

    def list_paths(self) -> list[Path]:
        return [self._abort, self.folder / "wake"]

    def take_lock(self, patience: float = 0.0) -> AbstractContextManager[bool]:
        """Try to become the only process that may change the unit."""
        make_folder(self.folder)
        return lock_file(self._lock, patience)


def _make_nonce() -> bytes:
    return os.urandom(8).hex().encode()
