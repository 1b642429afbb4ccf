"""The end of a log, in bounded memory and time however much was logged."""

import os
import select
import subprocess
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

MOST_LINES = 3000
LINE_BYTES = 1000
BLOCK_BYTES = 1 << 16


def keep_tail(blocks: Iterable[bytes]) -> str:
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
    """What a program prints in that time, on either stream, and whether it then succeeded."""
    environment = {**os.environ, **(variables or {})}
    environment.pop("NOTIFY_SOCKET", None)
    deadline = time.monotonic() + seconds
    with subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment,
    ) as process:
        assert process.stdout is not None
        text = keep_tail(_read_until(process.stdout.fileno(), deadline))
        try:
            return text, process.wait(max(deadline - time.monotonic(), 0)) == 0
        except subprocess.TimeoutExpired:
            process.kill()
            return text, False


def _read_until(descriptor: int, deadline: float) -> Iterator[bytes]:
    while (left := deadline - time.monotonic()) > 0 and select.select([descriptor], [], [], left)[
        0
    ]:
        if not (block := os.read(descriptor, BLOCK_BYTES)):
            return
        yield block


def _shorten(line: bytes) -> bytes:
    """At a space, since half of a secret could not be recognised and masked."""
    return line if len(line) <= LINE_BYTES else line[:LINE_BYTES].rpartition(b" ")[0]
