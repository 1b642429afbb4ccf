"""The daemon as a process: its lock, its signals, its watchdog and its sleep.

The daemon shares the device with the model, so it is kept small. It imports no numerical library,
the benchmark runs in a child process whose memory goes with it, the unit tunes malloc,
and the state is saved only when it changes. At rest it asks systemd about once a minute, and
otherwise waits on inotify.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress

import sdnotify

from jetspec.daemon.agent import Agent
from jetspec.daemon.logs import log
from jetspec.daemon.watcher import Watcher
from jetspec.host.locations import Locations
from jetspec.host.requests import Requests
from jetspec.host.service import Service
from jetspec.host.systemd.manager import SystemdError
from jetspec.reasons import Reason, Refusal
from jetspec.report.document import Status

AFTER_FAILURE_SECONDS = 2.0
LOCK_PATIENCE_SECONDS = 2.0
"""`recover` and `release` hold the lock for a moment too."""


class Daemon:
    def __init__(self, locations: Locations, service: Service, watchdog_seconds: float = 0) -> None:
        self._locations, self._service = locations, service
        self._longest_sleep = watchdog_seconds / 4 or float("inf")
        # A pipe, not an Event, whose lock a signal handler must not take.
        self._alarm, self._bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._notifier = sdnotify.SystemdNotifier()
        self._reread, self._woken, self._stopping = True, True, False

    def run(self, on_status: Callable[[Status], None] | None = None) -> None:
        """Until SIGTERM, SIGINT or `stop`."""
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
            agent, watcher = Agent(self._locations, self._service, self.wake), Watcher()
            try:
                while not self._stopping:
                    self._sleep(watcher, self._turn(agent, watcher, on_status))
            finally:
                self._notify("STOPPING=1")
                agent.stop()
                watcher.close()

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._bell, b"!")

    def _reload(self) -> None:
        self._reread = True
        self.wake()

    def _turn(
        self, agent: Agent, watcher: Watcher, on_status: Callable[[Status], None] | None
    ) -> float:
        """An exception costs a cycle, not the process. But such a cycle does not feed the
        watchdog: if all of them fail, systemd ends the agent, and with it any trial."""
        reread, self._reread = self._reread, False
        try:
            status, pause = agent.run_cycle(reread, self._woken)
            watcher.follow(agent.list_paths())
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

    def _sleep(self, watcher: Watcher, seconds: float) -> None:
        self._woken = watcher.sleep(min(seconds, self._longest_sleep), self._alarm)
        with suppress(BlockingIOError):
            os.read(self._alarm, 4096)

    def _notify(self, *lines: str) -> None:
        # sdnotify drops a whole message, in silence, for one character outside Latin-1.
        text = "\n".join(" ".join(line.split()) for line in lines)
        self._notifier.notify(text.encode("ascii", "replace").decode())
