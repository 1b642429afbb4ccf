"""Start other programs. Every child process of jetspec's starts here."""

import os
import select
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

Running = AbstractContextManager[subprocess.Popen[bytes]]
"""A program that runs until the `with` block is left."""

_POLL_SECONDS = 0.1
_STOP_SECONDS = 2.0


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
