"""Ask a model hub about one repository, as the service would."""

import json
import ssl
import time
import urllib.request
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import httpx

from jetspec.core.drafts.checkpoints import CARD, INDEX, choose_weights

DEFAULT_ENDPOINT = "https://huggingface.co"
_MAX_ANSWER = 8 << 20
_Shape = TypeVar("_Shape")
_NO_TRUST = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class HubError(Exception):
    """The hub gave no usable answer. The text is safe to show: it holds no token or proxy."""

    def __init__(self, state: Literal["absent", "gated", "unknown"], detail: str) -> None:
        super().__init__(detail)
        self.state = state


@dataclass(frozen=True)
class Hub:
    endpoint: str = field(repr=False)
    token: str | None = field(repr=False)
    proxies: Mapping[str, str] = field(repr=False)
    """By scheme, with "all" and "no", as the *_proxy variables give them."""

    authorities: str | None
    """A file of trusted certificates."""

    deadline: float

    def read_config(self, repo: str) -> dict[str, Any]:
        return self._get(f"{repo}/resolve/main/config.json", dict)

    def is_in_mistral_format(self, repo: str) -> bool:
        with suppress(HubError):
            return bool(self._get(f"{repo}/resolve/main/params.json", dict))
        return False

    def read_card(self, repo: str) -> str:
        return self._fetch(f"{repo}/resolve/main/{CARD}").decode(errors="replace")

    def list_files(self, repo: str) -> tuple[list[str], int | None]:
        """List the weights that vLLM would load with their index, and their size if known."""
        rows = self._get(f"api/models/{repo}/tree/main", list)
        sizes = {str(row.get("path")): row.get("size") for row in rows if isinstance(row, dict)}
        if not sizes:
            raise HubError("unknown", "the hub did not list its files")
        index = self._get(f"{repo}/resolve/main/{INDEX}", dict) if INDEX in sizes else None
        weights = choose_weights(sizes, index)
        known = [size for name in weights if isinstance(size := sizes.get(name), int)]
        total = sum(known) if len(known) == len(weights) else None
        return weights + ([INDEX] if weights and index else []), total

    def _get(self, path: str, shape: type[_Shape]) -> _Shape:
        try:
            answer = json.loads(self._fetch(path))
        except (ValueError, RecursionError):
            answer = None
        if not isinstance(answer, shape):
            raise HubError("unknown", "the hub's answer was not the JSON expected")
        return answer

    def _fetch(self, path: str) -> bytes:
        try:
            return self._download(f"{self.endpoint.rstrip('/')}/{path}", self.token)
        except httpx.TimeoutException:
            raise HubError("unknown", "the hub did not answer in time") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, ImportError) as error:
            cause = "an untrusted certificate" if "CERTIFICATE" in str(error) else None
            detail = f"the hub could not be reached ({cause or type(error).__name__})"
            raise HubError("unknown", detail) from None

    def _download(self, url: str, token: str | None) -> bytes:
        # httpx drops this header when a redirect leads to another origin.
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with (
            httpx.Client(transport=_ServiceTransport(self), trust_env=False) as client,
            client.stream("GET", url, headers=headers, follow_redirects=True) as reply,
        ):
            if token and reply.status_code == httpx.codes.UNAUTHORIZED:
                # A token that has lapsed is refused even for a public repository.
                return self._download(url, None)
            if reply.status_code != httpx.codes.OK:
                raise self._explain(reply)
            body = bytearray()
            for chunk in reply.iter_bytes():
                body += chunk
                if len(body) > _MAX_ANSWER or time.monotonic() > self.deadline:
                    raise HubError("unknown", "the hub's answer was too long or too slow")
            return bytes(body)

    def _explain(self, reply: httpx.Response) -> HubError:
        status, code = reply.status_code, reply.headers.get("x-error-code")
        if code == "GatedRepo":
            why = "the service's token has no access" if self.token else "the service has no token"
            return HubError("gated", why)
        if code == "EntryNotFound":
            return HubError("absent", f"its repository has no {reply.url.path.rpartition('/')[2]}")
        # The hub answers 401 for a missing repository too, so as not to reveal private ones.
        if code in ("RepoNotFound", "RevisionNotFound") or status in (401, 404):
            return HubError("absent", "the hub has no such repository, or it is private")
        return HubError("unknown", f"the hub answered HTTP {status}")


class _ServiceTransport(httpx.BaseTransport):
    """Connects with the service's proxies and certificates. httpx reads only this process's."""

    def __init__(self, hub: Hub) -> None:
        self._hub, self._connections = hub, ExitStack()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        hub, url = self._hub, request.url
        if (left := hub.deadline - time.monotonic()) <= 0:
            raise httpx.ConnectTimeout("The time is up.")
        request.extensions["timeout"] = httpx.Timeout(left).as_dict()
        proxy = hub.proxies.get(url.scheme) or hub.proxies.get("all")
        bypass = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
        if proxy and bypass(url.netloc.decode(), hub.proxies):
            proxy = None
        # Loading the trusted certificates is slow and takes memory; plain HTTP needs none.
        secure = url.scheme == "https"
        transport = httpx.HTTPTransport(
            proxy=proxy if not proxy or "://" in proxy else f"http://{proxy}",
            verify=ssl.create_default_context(cafile=hub.authorities) if secure else _NO_TRUST,
        )
        reply = self._connections.enter_context(transport).handle_request(request)
        if reply.has_redirect_location:
            # httpx would read a redirect's body, however long.
            return httpx.Response(
                reply.status_code, headers={"location": reply.headers["location"]}
            )
        return reply

    def close(self) -> None:
        self._connections.close()
