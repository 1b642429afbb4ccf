"""Probes run in a thread, so that a server that hangs cannot hang the loop."""

import threading
from collections.abc import Callable

from jetspec.core.state.effects import SendProbe
from jetspec.core.state.observation import Probed
from jetspec.server.client import Endpoint
from jetspec.server.probe import probe_server


class Prober:
    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._thread: threading.Thread | None = None
        self._invocation = ""
        self._results: list[Probed] = []

    def look(self, look: SendProbe, endpoint: Endpoint) -> None:
        under_way = self._results or (self._thread and self._thread.is_alive())
        if under_way and look.invocation == self._invocation:
            return
        # A new list, so that an answer from the process before goes nowhere.
        results: list[Probed] = []
        self._results, self._invocation = results, look.invocation

        def probe() -> None:
            found = probe_server(endpoint, look.generate, look.timeout, look.unless_past)
            results.append(Probed(look.invocation, found))
            self._wake()

        self._thread = threading.Thread(target=probe, name="probe", daemon=True)
        self._thread.start()

    def take_result(self) -> Probed | None:
        return self._results.pop() if self._results else None
