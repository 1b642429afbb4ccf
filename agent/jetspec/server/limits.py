"""Every read from the server ends, whatever answers on its port."""

import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any


class TooLarge(ValueError):
    pass


class Overdue(Exception):
    pass


def limit_bytes(blocks: Iterable[bytes], most: int) -> Iterator[bytes]:
    for block in blocks:
        if (most := most - len(block)) < 0:
            raise TooLarge
        yield block


@contextmanager
def limit_time(seconds: float | None) -> Iterator[dict[str, Any]]:
    """Yields the extensions for one request of httpx, whose own timeouts are for each read alone.

    So a keep-alive comment, or any byte at all, would otherwise keep the request going for ever.
    """
    if seconds is None:
        yield {}
        return
    sockets: list[socket.socket] = []
    overdue = threading.Event()

    def trace(event: str, details: dict[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":
            # A copy, since TLS takes the original over.
            sockets.append(details["return_value"].get_extra_info("socket").dup())
            if overdue.is_set():
                cut()

    def cut() -> None:
        overdue.set()
        for each in sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(seconds, cut)
    timer.daemon = True
    timer.start()
    try:
        yield {"trace": trace}
    except Exception:
        if not overdue.is_set():
            raise
    finally:
        timer.cancel()
        for each in sockets:
            each.close()
    if overdue.is_set():
        raise Overdue
