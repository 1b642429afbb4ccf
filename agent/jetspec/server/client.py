"""HTTP to vLLM: where it is, the ways that a request fails, and what it serves.

Every read is limited in time and size, whatever answers on the port.
"""

import json
import ssl
import textwrap
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

import anyio
import httpx

LOOPBACK = frozenset({"127.0.0.1", "::1", "localhost"})
SAID_LIMIT = 200
MOST_ERROR_BYTES = 64 << 10
MOST_JSON_BYTES = 1 << 20
_MISREAD = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)

T = TypeVar("T")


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
        # Cut between words only, so that a secret stays whole and can be masked.
        self.said = textwrap.shorten(said, SAID_LIMIT, break_on_hyphens=False, placeholder=" ...")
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


def call_server(
    endpoint: Endpoint, timeout: float, work: Callable[..., Awaitable[T]], *args: Any
) -> T:
    """Run `work(client, *args)` in an event loop of its own, and return its result.

    `timeout` is for the whole of each `fetch`.
    """

    async def run() -> T:
        async with _open_client(endpoint, timeout) as client:
            return await work(client, *args)

    return anyio.run(run)


def _open_client(endpoint: Endpoint, timeout: float) -> httpx.AsyncClient:
    with translate_errors():
        try:
            parts = urlsplit(endpoint.url)
        except ValueError as error:
            raise httpx.InvalidURL(str(error)) from error
        remote_tls = parts.scheme == "https" and parts.hostname not in LOOPBACK
        key = endpoint.api_key
        return httpx.AsyncClient(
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
    """Return a context that checks no certificate, for http and for the loopback.

    Loading certificates costs megabytes, and none of them names the loopback.
    """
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
    except (httpx.TimeoutException, TimeoutError) as error:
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


async def check_status(response: httpx.Response) -> None:
    status = response.status_code
    if status == 200:
        return
    message = f"the server answered {response.request.url.path} with HTTP {status}"
    if status in (401, 403):
        raise Rejected(message, status=status)
    try:
        said = read_error(json.loads(await _read_body(response, MOST_ERROR_BYTES)))
    except (ValueError, RecursionError):
        said = ""
    raise (Broken if status >= 500 and status != 501 else Rejected)(message, said, status)


def read_error(body: Any) -> str:
    """Return an error body's message, which later vLLM releases nest under "error"."""
    error = body.get("error", body) if isinstance(body, dict) else body
    return str(error.get("message", "") if isinstance(error, dict) else error)


async def read_blocks(response: httpx.Response, most_bytes: int) -> AsyncGenerator[bytes, None]:
    """Yield a body as it arrives, and raise once it is longer than any of vLLM's."""
    async for block in response.aiter_raw():
        if response.num_bytes_downloaded > most_bytes:
            raise ValueError("the body is too long")
        yield block


async def _read_body(response: httpx.Response, most_bytes: int) -> bytes:
    return b"".join([block async for block in read_blocks(response, most_bytes)])


async def fetch(client: httpx.AsyncClient, path: str, most_bytes: int = MOST_JSON_BYTES) -> bytes:
    # httpx's own timeout is for each read, so a trickle of bytes would never meet it.
    with translate_errors(), anyio.fail_after(client.timeout.read):
        async with client.stream("GET", path) as response:
            await check_status(response)
            return await _read_body(response, most_bytes)


async def fetch_model(client: httpx.AsyncClient) -> ServedModel:
    with translate_errors():
        return pick_model(json.loads(await fetch(client, "/v1/models")))


def pick_model(listing: Any) -> ServedModel:
    """Return the served model. LoRA adapters are listed too, each with a parent."""
    entries = listing["data"]
    entry = next((each for each in entries if not each.get("parent")), entries[0])
    length = entry.get("max_model_len")
    name = str(entry["id"])
    root = str(entry.get("root") or name)
    adapters = tuple(str(each["id"]) for each in entries if each.get("parent"))
    return ServedModel(name, root, int(length) if length else None, adapters)


async def fetch_version(client: httpx.AsyncClient) -> str | None:
    version = await _fetch_field(client, "/version", "version")
    return None if version is None else str(version)


async def is_paused(client: httpx.AsyncClient) -> bool:
    """Return whether generation is paused. Only a server that can pause has this route."""
    return await _fetch_field(client, "/is_paused", "is_paused") is True


async def _fetch_field(client: httpx.AsyncClient, path: str, name: str) -> object:
    try:
        return json.loads(await fetch(client, path))[name]
    except (ServerError, *_MISREAD):
        return None
