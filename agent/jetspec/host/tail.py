"""Read the end of a log, in bounded memory and time however much was logged."""

import subprocess
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile

from jetspec.host.process import read_output, start_program

MOST_LINES = 3000
LINE_BYTES = 1000


def keep_tail(blocks: Iterable[bytes]) -> str:
    """Return the last lines as text, with long ones shortened."""
    lines: deque[bytes] = deque(maxlen=MOST_LINES)
    rest = b""
    for block in blocks:
        *whole, rest = (rest + block).split(b"\n")
        lines.extend(map(_shorten, whole[-MOST_LINES:]))
        rest = rest[: LINE_BYTES + 1]
    return b"\n".join([*lines, _shorten(rest)]).decode(errors="replace")


def read_tail(
    argv: Sequence[str], seconds: float, variables: Mapping[str, str] | None = None
) -> tuple[str, bool]:
    """Return the end of what a program prints in that time, and whether it succeeded."""
    deadline = time.monotonic() + seconds
    with start_program(argv, variables) as process:
        text = keep_tail(takewhile(lambda _: time.monotonic() < deadline, read_output(process)))
        try:
            return text, process.wait(max(deadline - time.monotonic(), 0)) == 0
        except subprocess.TimeoutExpired:
            process.kill()
            return text, False


def _shorten(line: bytes) -> bytes:
    """Cut a long line at a space, since half of a secret could not be recognised and masked."""
    return line if len(line) <= LINE_BYTES else line[:LINE_BYTES].rpartition(b" ")[0]
