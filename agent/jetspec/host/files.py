"""Files that are whole after a power cut, and readers that never see half of one."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

MOST_TEXT_BYTES = 1 << 20
_ROOM_BYTES = 512 << 10


def write_file(
    path: Path, data: bytes, mode: int = 0o600, durable: bool = True, shared: bool = False
) -> None:
    """`shared`: several processes may write it at once."""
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
    """Whether there was one to remove."""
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
    """Raises OSError unless a state file's worth of bytes could be written there now."""
    make_folder(folder)
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_ROOM_BYTES))
            file.flush()
    except OSError as error:
        error.filename = str(folder)
        raise


def read_text(path: str | Path) -> str | None:
    """A small regular file's text; None for anything else, a pipe that would block included."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (OSError, ValueError):
        return None
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size > MOST_TEXT_BYTES:
            return None
        return os.read(descriptor, status.st_size or 4096).decode(errors="surrogateescape")
    except OSError:
        return None
    finally:
        os.close(descriptor)


def describe_error(error: OSError) -> str:
    if error.strerror is None:
        return str(error)
    problem = error.strerror[0].lower() + error.strerror[1:]
    return f"{error.filename}: {problem}" if error.filename else problem


def is_public(path: Path) -> bool:
    """Whether every user can read it, through its folders too."""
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
