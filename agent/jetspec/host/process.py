"""Running other programs, and keeping the end of what they print."""

import os
import select
import subprocess
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import takewhile
from typing import Any

Running = AbstractContextManager[subprocess.Popen[bytes]]
"""A program that runs until the `with` block is left."""

_POLL_SECONDS = 0.1
_STOP_SECONDS = 2.0
MOST_LINES = 3000
LINE_BYTES = 1000


def start_program(
    argv: Sequence[str], variables: Mapping[str, str] | None = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Start a program with no input, and with both of its outputs on one pipe.

    `variables` are added to our environment. `options` go to `Popen`, and override all of that.
    """
    environment = {**os.environ, **(variables or {})}
    # systemd's own tools would otherwise report their exit to it as ours.
    environment.pop("NOTIFY_SOCKET", None)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(argv, **{"env": environment, **pipes, **options})


def run_program(
    argv: Sequence[str], timeout: float | None, variables: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run a program to its end, and return its exit status and its two outputs as text.

    Raises OSError if it cannot start, and TimeoutError (an OSError) after killing one that is late.
    """
    with start_program(argv, variables, stderr=subprocess.PIPE) as process:
        try:
            out, err = (
                data.decode(errors="replace") for data in process.communicate(None, timeout)
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"{argv[0]} did not answer within {timeout:g} s") from None
        finally:
            process.kill()
    return subprocess.CompletedProcess(argv, process.returncode, out, err)


@contextmanager
def stop_afterwards(process: subprocess.Popen[bytes]) -> Iterator[subprocess.Popen[bytes]]:
    """End a program when the block is left: with SIGTERM, and then with SIGKILL."""
    assert process.stdout is not None
    try:
        yield process
    finally:
        process.stdout.close()
        for stop in (process.terminate, process.kill):
            with suppress(subprocess.TimeoutExpired):
                stop()
                process.wait(_STOP_SECONDS)


def read_output(process: subprocess.Popen[bytes]) -> Iterator[bytes]:
    """Yield a program's output as it comes, and an empty block ten times a second if none does."""
    assert process.stdout is not None
    while True:
        if not select.select([process.stdout], [], [], _POLL_SECONDS)[0]:
            yield b""
        elif block := os.read(process.stdout.fileno(), 1 << 16):
            yield block
        else:
            return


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
