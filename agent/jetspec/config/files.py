"""Open and decode files, within a size limit and without blocking."""

import io
import json
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from jetspec.reasons import Reason, Refusal

SMALL_BYTES = 1 << 20


def refuse(message: str, hint: str | None) -> Refusal:
    return Refusal(Reason.INVALID_CONFIG, message, hint)


@contextmanager
def open_regular(path: Path, limit: int, fix: str) -> Iterator[BinaryIO]:
    """Open a regular file of at most `limit` bytes. `fix` is the hint for a wrong path."""
    try:
        if not stat.S_ISREG(mode := path.stat().st_mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe, socket or device"
            raise refuse(f"{path} is {kind}, not a file.", fix)
        # Non-blocking all the same: a FIFO could take its place in between.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if (size := os.fstat(file.fileno()).st_size) > limit:
                most = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
                message = f"{path} has {size:,} bytes, and the limit is {most}."
                raise refuse(message, "Check that it is the right file, or shorten it.")
            yield file
    except FileNotFoundError:
        what = "is a link to nothing" if path.is_symlink() else "does not exist"
        if path.is_relative_to("/tmp") or path.is_relative_to("/var/tmp"):
            fix += " The jetspec service has a /tmp of its own, and cannot see files in yours."
        raise refuse(f"{path} {what}.", fix) from None
    except PermissionError:
        hint = "Check the permissions of the file and its folders, or run this as root."
        raise refuse(f"{path} may not be read by this user.", hint) from None
    except OSError as error:
        raise refuse(f"{path} cannot be read: {error.strerror}.", fix) from None


def read_small(path: str | Path, limit: int = SMALL_BYTES, fix: str = "") -> bytes:
    """Read a whole regular file, or raise Refusal. Files in /proc and /sys count as regular."""
    with open_regular(Path(path), limit, fix) as file:
        return file.read(limit) or b""


def open_text(file: BinaryIO, errors: str) -> TextIO:
    """Wrap a file as UTF-8, or as the encoding that its byte-order mark names."""
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors)


def decode_text(data: bytes) -> str:
    """Decode as `open_text` does. A byte that is not text becomes U+FFFD."""
    return open_text(io.BytesIO(data), "replace").read()
