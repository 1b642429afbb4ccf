"""Open a file that a person named, and tell its encoding."""

import codecs
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from jetspec.reasons import Reason, Refusal

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def refuse(message: str, hint: str | None) -> Refusal:
    return Refusal(Reason.INVALID_CONFIG, message, hint)


def is_temporary(path: Path) -> bool:
    return path.is_relative_to("/tmp") or path.is_relative_to("/var/tmp")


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
        if is_temporary(path):
            fix += " The jetspec service has a /tmp of its own, and cannot see files in yours."
        raise refuse(f"{path} {what}.", fix) from None
    except PermissionError:
        hint = "Check the permissions of the file and its folders, or run this as root."
        raise refuse(f"{path} may not be read by this user.", hint) from None
    except OSError as error:
        raise refuse(f"{path} cannot be read: {error.strerror}.", fix) from None


def detect_encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark shows in the zero half of its ASCII characters.
    even, odd = head[0:256:2].count(0), head[1:256:2].count(0)
    if 16 * (even + odd) < len(head[:256]) and _is_printable(head[:256].replace(b"\0", b"")):
        return "utf-8-sig"  # A stray zero.
    if odd > 4 * even:
        return "utf-16-le"
    return "utf-16-be" if even > 4 * odd else "utf-8-sig"


def _is_printable(data: bytes) -> bool:
    text = data.decode(errors="replace").rstrip("\ufffd")
    return "\ufffd" not in text and "".join(text.split()).isprintable()


def decode_text(data: bytes) -> str:
    """Any Unicode encoding and line ending. A byte that is not text becomes U+FFFD."""
    text = data.decode(detect_encoding(data), errors="replace")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")
