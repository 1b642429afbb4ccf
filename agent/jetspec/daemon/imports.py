"""Libraries import, for features that the daemon never uses, megabytes that it would keep."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

UNUSED: dict[str, tuple[str, ...]] = {
    # The async halves of structlog, pydantic-settings, watchfiles and httpcore.
    # From Python 3.12 a log record asks for the current task, and does without on any error.
    "asyncio": ("current_task",),
    "anyio": (),
    # watchfiles' reloader, which brings multiprocessing.
    "watchfiles.run": ("arun_process", "run_process"),
    # prometheus-client's web server.
    "http.server": ("BaseHTTPRequestHandler",),
    "socketserver": ("ThreadingMixIn",),
    "wsgiref.simple_server": ("make_server", "WSGIRequestHandler", "WSGIServer"),
    # Its instruments: the status is published through a collector.
    "prometheus_client.metrics": (
        *("Counter", "Enum", "Gauge", "Histogram", "Info", "Summary"),
        *("disable_created_metrics", "enable_created_metrics"),
    ),
    # pydantic's search for plugins, and types that no model here has.
    "importlib.metadata": ("entry_points",),
    "uuid": ("UUID",),
    "zoneinfo": ("ZoneInfo", "ZoneInfoNotFoundError"),
    # .env files, pickled loggers, archives, and host names outside ASCII.
    "dotenv": ("dotenv_values",),
    "pickle": ("PicklingError",),
    "bz2": (),
    "lzma": (),
    "idna": (),
}
"""Each module, with the names that are taken from it and never needed."""


class _StandIn(ModuleType):
    """Any other name loads the real module, so another release of a library only costs memory."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in UNUSED[self.__name__]:
            return type(name, (), {"__init__": self._refuse})
        self.withdraw()
        return getattr(import_module(self.__name__), name)

    def withdraw(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]

    def _refuse(self, *_: object, **__: object) -> None:
        raise ImportError(f"{self.__name__} is left out of the daemon by {__name__}")


@contextmanager
def leave_out_unused() -> Iterator[None]:
    """For what is imported inside the block. A later import gets the real module."""
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "__all__"
    stand_ins = {name: _StandIn(name) for name in UNUSED if name not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for stand_in in stand_ins.values():
            stand_in.withdraw()
