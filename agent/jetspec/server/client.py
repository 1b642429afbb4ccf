"""HTTP to vLLM: where it is, the ways that a request fails, and what it serves."""

import json
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from urllib.parse import urlsplit

import httpx

from jetspec.server.limits import Overdue, limit_bytes, limit_time

LOOPBACK = frozenset({"127.0.0.1", "::1", "localhost"})
SAID_LIMIT = 200
MOST_ERROR_BYTES = 64 << 10
MOST_JSON_BYTES = 1 << 20
_MISREAD = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class ServedModel:
    id: str
    root: str
    max_model_len: int | None = None
    adapters: tuple[str, ...] = ()


class ServerError(Exception):
    """A request failed.

    The message is ours. `said` is the server's, and may quote the request: show it as it is
    only for a request whose text is not the operator's.
    """

    def __init__(self, message: str, said: str = "", status: int | None = None) -> None:
        super().__init__(message)
        self.said = " ".join(said.split())[:SAID_LIMIT]
        self.status = status

    @property
    def is_full(self) -> bool:
        """The server's queue, or a proxy's, has no room just now."""
        return self.status in (429, 503)

    def describe(self) -> str:
        return f"{self}: {self.said}" if self.said else str(self)


class Broken(ServerError):
    """No connection, a lost one, a 5xx, or an error inside the stream."""


class Foreign(Broken):
    """What answered is not vLLM."""


class TimedOut(ServerError):
    """It was reached, and did not answer in time."""


class Rejected(ServerError):
    """It turned the request down."""

    @property
    def is_about_key(self) -> bool:
        return self.status in (401, 403)


def open_client(endpoint: Endpoint, timeout: float) -> httpx.Client:
    with translate_errors():
        try:
            parts = urlsplit(endpoint.url)
        except ValueError as error:
            raise httpx.InvalidURL(str(error)) from error
        remote_tls = parts.scheme == "https" and parts.hostname not in LOOPBACK
        key = endpoint.api_key
        return httpx.Client(
            base_url=endpoint.url.rstrip("/").removesuffix("/v1"),
            # Nothing is unpacked, since a small body could unpack to any size.
            headers={b"Accept-Encoding": b"identity"}
            | ({b"Authorization": f"Bearer {key}".encode()} if key else {}),
            timeout=timeout,
            verify=_load_trust() if remote_tls else _skip_trust(),
            trust_env=False,
            # A kept connection that the server closes just as it is reused looks like a crash.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )


@cache
def _load_trust() -> ssl.SSLContext:
    return ssl.create_default_context()


@cache
def _skip_trust() -> ssl.SSLContext:
    """Loading certificates costs megabytes; http needs none, and none names the loopback."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


@contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        raise Broken("the server cannot be reached", str(error)) from error
    except (httpx.TimeoutException, Overdue) as error:
        raise TimedOut("the server did not answer in time") from error
    except httpx.LocalProtocolError as error:
        # Its text would quote the header, and so the key.
        raise Rejected("the API key cannot be sent in a header", status=401) from error
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        raise Broken("the server's URL is not valid", str(error)) from error
    except (httpx.HTTPError, OSError) as error:
        if isinstance(error, httpx.RemoteProtocolError) and "illegal status line" in str(error):
            raise Foreign("the answer is not HTTP") from error
        raise Broken("the connection to the server was lost") from error
    except _MISREAD as error:
        raise Foreign("the server's answer is not vLLM's") from error


def check_status(response: httpx.Response) -> None:
    status = response.status_code
    if status == 200:
        return
    message = f"the server answered {response.request.url.path} with HTTP {status}"
    if status in (401, 403):
        raise Rejected(message, status=status)
    try:
        said = read_error(json.loads(b"".join(limit_bytes(response.iter_raw(), MOST_ERROR_BYTES))))
    except (ValueError, RecursionError):
        said = ""
    raise (Broken if status >= 500 and status != 501 else Rejected)(message, said, status)


def read_error(body: Any) -> str:
    """The message of an error body, which later releases nest under "error"."""
    error = body.get("error", body) if isinstance(body, dict) else body
    return str(error.get("message", "") if isinstance(error, dict) else error)


def fetch(client: httpx.Client, path: str, most_bytes: int = MOST_JSON_BYTES) -> bytes:
    """The client's timeout is for the whole of it."""
    with (
        translate_errors(),
        limit_time(client.timeout.read) as extensions,
        client.stream("GET", path, extensions=extensions) as response,
    ):
        check_status(response)
        return b"".join(limit_bytes(response.iter_raw(), most_bytes))


def fetch_model(client: httpx.Client) -> ServedModel:
    with translate_errors():
        return pick_model(json.loads(fetch(client, "/v1/models")))


def pick_model(listing: Any) -> ServedModel:
    """The served model itself: a LoRA adapter is listed too, with a parent."""
    entries = listing["data"]
    entry = next((each for each in entries if not each.get("parent")), entries[0])
    length = entry.get("max_model_len")
    name = str(entry["id"])
    root = str(entry.get("root") or name)
    adapters = tuple(str(each["id"]) for each in entries if each.get("parent"))
    return ServedModel(name, root, int(length) if length else None, adapters)


def fetch_version(client: httpx.Client) -> str | None:
    version = _fetch_field(client, "/version", "version")
    return None if version is None else str(version)


def is_paused(client: httpx.Client) -> bool:
    """Only a server that can be paused has this route."""
    return _fetch_field(client, "/is_paused", "is_paused") is True


def _fetch_field(client: httpx.Client, path: str, name: str) -> object:
    try:
        return json.loads(fetch(client, path))[name]
    except (ServerError, *_MISREAD):
        return None
