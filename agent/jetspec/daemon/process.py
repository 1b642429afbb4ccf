"""The daemon as a process: its lock, its signals, its watchdog and its sleep.

The daemon shares the device with the model, so it is kept small. It imports no numerical library,
the benchmark runs in a child process whose memory goes with it, the unit tunes malloc,
and the state is saved only when it changes. Between cycles it sleeps, until a file changes,
a job ends or a signal comes.
"""

import os
import select
import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import sdnotify
import watchfiles

from jetspec.daemon.agent import Agent
from jetspec.daemon.logs import log
from jetspec.host.locations import Locations
from jetspec.host.requests import Requests
from jetspec.host.service import ServiceManager
from jetspec.host.systemd.manager import SystemdError
from jetspec.reasons import Reason, Refusal
from jetspec.report.document import Status

AFTER_FAILURE_SECONDS = 2.0
LOCK_PATIENCE_SECONDS = 2.0
"""`recover` and `release` hold the lock for a moment too."""

WATCH_STEP_MS = 250
"""How often watchfiles looks at what the kernel has told it. A change takes two steps to arrive."""

WATCH_RETRY_SECONDS = 1.0


class Daemon:
    def __init__(
        self, locations: Locations, service: ServiceManager, watchdog_seconds: float = 0
    ) -> None:
        self._locations, self._service = locations, service
        self._longest_sleep = watchdog_seconds / 4 or float("inf")
        # A pipe, not an Event, whose lock a signal handler must not take.
        self._alarm, self._bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._notifier = sdnotify.SystemdNotifier()
        self._reread, self._stopping = True, False

    def run(self, on_status: Callable[[Status], None] | None = None) -> None:
        """Run cycles until SIGTERM, SIGINT or `stop`."""
        signal.signal(signal.SIGHUP, lambda *_: self._reload())
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self.stop())
        with Requests(self._locations).take_lock(LOCK_PATIENCE_SECONDS) as held:
            if not held:
                raise Refusal(
                    Reason.BUSY,
                    f"Another jetspec is running on {self._locations.runtime_dir}.",
                    "See `jetspec status`.",
                )
            agent, watch = Agent(self._locations, self._service, self.wake), FileWatch(self.wake)
            try:
                while not self._stopping:
                    self._sleep(self._run_cycle(agent, watch, on_status))
            finally:
                self._notify("STOPPING=1")
                watch.close()
                agent.stop()

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._bell, b"!")

    def _reload(self) -> None:
        self._reread = True
        self.wake()

    def _run_cycle(
        self, agent: Agent, watch: "FileWatch", on_status: Callable[[Status], None] | None
    ) -> float:
        """Run one cycle, and return how long to sleep.

        An exception costs a cycle, not the process. But such a cycle does not feed the watchdog:
        if all of them fail, systemd ends the agent, and with it any trial.
        """
        reread, self._reread = self._reread, False
        try:
            status, pause = agent.run_cycle(reread)
            watch.follow(agent.list_paths())
        except SystemdError as error:
            log.error(str(error))
            return AFTER_FAILURE_SECONDS
        except Exception:
            log.exception("A cycle failed.")
            return AFTER_FAILURE_SECONDS
        self._notify("READY=1", "WATCHDOG=1", f"STATUS={status.reason}: {status.message}")
        if on_status:
            on_status(status)
        return pause

    def _sleep(self, seconds: float) -> None:
        select.select([self._alarm], [], [], min(seconds, self._longest_sleep))
        with suppress(BlockingIOError):
            os.read(self._alarm, 4096)

    def _notify(self, *lines: str) -> None:
        # sdnotify drops a whole message, in silence, for one character outside Latin-1.
        text = "\n".join(" ".join(line.split()) for line in lines)
        self._notifier.notify(text.encode("ascii", "replace").decode())


class FileWatch:
    """Calls `wake` when a followed file changes. That only hastens the next cycle."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._entries: set[str] = set()
        self._folders: dict[str, int] = {}
        """Folders are watched, as a watch on a file is lost once another is renamed over it. The
        inode tells when a folder was itself replaced."""

        self._outdated, self._closed = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="watch", daemon=True)
        self._thread.start()

    def follow(self, paths: Iterable[Path]) -> None:
        entries, folders = set(), {}
        for path in paths:
            with suppress(OSError, ValueError):
                for entry in _list_entries(path):
                    if os.access(f"{entry.parent}/", os.R_OK):
                        folders[str(entry.parent)] = entry.parent.stat().st_ino
                        entries |= {str(entry), str(entry.parent)}
        if (entries, folders) != (self._entries, self._folders):
            self._entries, self._folders = entries, folders
            self._outdated.set()

    def close(self) -> None:
        self._closed = True
        self._outdated.set()
        self._thread.join()

    def _run(self) -> None:
        warned = False
        self._outdated.wait()
        while True:
            self._outdated.clear()
            if self._closed:
                return
            try:
                self._watch()
            except (OSError, RuntimeError, ValueError) as error:
                if not warned:
                    log.warning(
                        "Files are read every second while they cannot be watched.",
                        error=str(error),
                    )
                warned = True
                self._outdated.wait(WATCH_RETRY_SECONDS)
                self._wake()

    def _watch(self) -> None:
        batches = watchfiles.watch(
            *self._folders,
            watch_filter=None,
            recursive=False,
            step=WATCH_STEP_MS,
            debounce=WATCH_STEP_MS,
            rust_timeout=WATCH_STEP_MS,
            yield_on_timeout=True,
            stop_event=self._outdated,
        )
        for number, changes in enumerate(batches):
            # A file may have changed between the cycle's reading of it and the start of its watch.
            if number == 0 or any(path in self._entries for _, path in changes):
                self._wake()


def _list_entries(path: Path) -> set[Path]:
    """List what decides a path's content: itself, its target, and links and gaps on the way."""
    ends = (path, Path(os.path.realpath(path)))
    way = {folder for end in ends for folder in end.parents}
    turns = [folder for folder in way if folder.is_symlink() or not folder.exists()]
    return {Path(os.path.realpath(each.parent), each.name) for each in (*ends, *turns)}
