"""Read small files, lock them, and write them so that a reader or a power cut never sees half."""

import fcntl
import os
import stat
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jetspec.config.files import SMALL_BYTES, read_small
from jetspec.reasons import Refusal

_ROOM_BYTES = 512 << 10


def write_file(
    path: Path, data: bytes, mode: int = 0o600, durable: bool = True, shared: bool = False
) -> None:
    """Replace a file in one step. `shared`: several processes may write it at once."""
    make_folder(path.parent, durable)
    # systemd reads *.conf only, so it never loads the unfinished file.
    unfinished = path.with_name(f"{path.name}.{os.getpid()}.tmp" if shared else f"{path.name}.tmp")
    unfinished.unlink(missing_ok=True)
    try:
        descriptor = os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        with os.fdopen(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(data)
            file.flush()
            if durable:
                os.fsync(descriptor)
        unfinished.replace(path)
    except OSError as error:
        error.filename = str(path)
        with suppress(OSError):
            unfinished.unlink()
        raise
    if durable:
        _sync_folder(path.parent)


def remove_file(path: Path) -> bool:
    """Remove a file durably, and return whether there was one."""
    if not os.path.lexists(path):
        return False
    path.unlink(missing_ok=True)
    _sync_folder(path.parent)
    return True


def make_folder(folder: Path, durable: bool = False) -> None:
    if folder.is_dir():
        return
    make_folder(folder.parent, durable)
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)
    if durable:
        _sync_folder(folder.parent)


def check_room(folder: Path) -> None:
    """Raise OSError unless a state file's worth of bytes could be written there now."""
    make_folder(folder)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_ROOM_BYTES))
            file.flush()
    except OSError as error:
        error.filename = str(folder)
        raise


def read_text(path: str | Path, limit: int = SMALL_BYTES) -> str | None:
    """Return a small regular file's text, or None for anything else. It never blocks."""
    try:
        return read_small(path, limit).decode(errors="surrogateescape")
    except (Refusal, ValueError):  # ValueError: a path with a NUL in it.
        return None


@contextmanager
def lock_file(path: Path, patience: float = 0.0) -> Iterator[bool]:
    """Try for `patience` seconds to lock a file, and give whether the lock is held."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        deadline = time.monotonic() + patience
        while not (held := _try_lock(descriptor)) and time.monotonic() < deadline:
            time.sleep(0.05)
        yield held
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def describe_error(error: OSError) -> str:
    if error.strerror is None:
        return str(error)
    problem = error.strerror[0].lower() + error.strerror[1:]
    return f"{error.filename}: {problem}" if error.filename else problem


def is_public(path: Path) -> bool:
    """Return whether every user can read a file, through its folders too."""
    real = path.resolve()
    try:
        reachable = all(folder.stat().st_mode & stat.S_IXOTH for folder in real.parents)
        return reachable and bool(real.stat().st_mode & stat.S_IROTH)
    except OSError:
        return False


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
