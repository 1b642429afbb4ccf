"""Run slow work in a thread, so that the caller can go on, give up on it or cancel it."""

import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

from jetspec.host.process import Running, read_output

T = TypeVar("T")

_LONGEST_LINE = 16 << 20
# Downloads share one unit's name, and a benchmark must not overlap a cancelled one.
_ONE_PROGRAM = threading.Lock()


class Job(Generic[T]):
    """Start `task` at once. It is passed an event that says whether it has been cancelled."""

    def __init__(
        self, task: Callable[[threading.Event], T], on_end: Callable[[], None] = lambda: None
    ) -> None:
        self.result: T | None = None
        self._cancelled = threading.Event()

        def run() -> None:
            self.result = task(self._cancelled)
            on_end()

        self._thread = threading.Thread(target=run, daemon=True)
        self._thread.start()

    @property
    def crashed(self) -> bool:
        return not self._thread.is_alive() and self.result is None

    def cancel(self) -> None:
        self._cancelled.set()

    def wait(self, seconds: float) -> None:
        self._thread.join(max(0.0, seconds))


@contextmanager
def follow_program(
    start: Callable[[], Running], cancelled: threading.Event
) -> Iterator[Iterator[str]]:
    """Start a job's program, give the lines that it prints, and stop it afterwards.

    The lines end with its output, or on cancellation. While it is silent they are empty, so that
    the reader can keep a time limit.
    """
    with _ONE_PROGRAM:
        if cancelled.is_set():
            yield iter(())
            return
        with start() as process:
            yield _read_lines(process, cancelled)


def _read_lines(process: subprocess.Popen[bytes], cancelled: threading.Event) -> Iterator[str]:
    rest = b""
    for block in read_output(process):
        if cancelled.is_set():
            return
        *lines, rest = (rest[-_LONGEST_LINE:] + block).split(b"\n")
        yield from (line.decode(errors="replace").strip() for line in lines or [b""])
