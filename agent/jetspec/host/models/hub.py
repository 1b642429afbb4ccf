"""Ask a model hub about one repository, as the service would."""

import json
import ssl
import time
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import httpx

from jetspec.core.drafts.checkpoints import CARD, INDEX, choose_weights

DEFAULT_ENDPOINT = "https://huggingface.co"
_MAX_ANSWER = 8 << 20
_MAX_REDIRECTS = 5
_Shape = TypeVar("_Shape")
_NO_TRUST = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class HubError(Exception):
    """Its text is safe to show: it holds no token and no proxy's address."""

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
        """The weights that vLLM would load, with their index, and their size if the hub says."""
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
            return self._follow(httpx.URL(f"{self.endpoint.rstrip('/')}/{path}"))
        except httpx.TimeoutException:
            raise HubError("unknown", "the hub did not answer in time") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, ImportError) as error:
            cause = "an untrusted certificate" if "CERTIFICATE" in str(error) else None
            detail = f"the hub could not be reached ({cause or type(error).__name__})"
            raise HubError("unknown", detail) from None

    def _follow(self, first: httpx.URL) -> bytes:
        url = first
        for _ in range(_MAX_REDIRECTS + 1):
            if time.monotonic() > self.deadline:
                raise HubError("unknown", "the hub did not answer in time")
            same_origin = (url.scheme, url.host, url.port) == (first.scheme, first.host, first.port)
            headers = (
                {"Authorization": f"Bearer {self.token}"} if self.token and same_origin else {}
            )
            with self._connect(url) as client, client.stream("GET", url, headers=headers) as reply:
                if reply.has_redirect_location:
                    url = url.join(reply.headers["location"])
                    continue
                if reply.status_code != httpx.codes.OK:
                    raise self._explain(reply)
                body = bytearray()
                for chunk in reply.iter_bytes():
                    body += chunk
                    if len(body) > _MAX_ANSWER or time.monotonic() > self.deadline:
                        raise HubError("unknown", "the hub's answer was too long or too slow")
                return bytes(body)
        raise HubError("unknown", "the hub redirected too often")

    def _connect(self, url: httpx.URL) -> httpx.Client:
        proxy = self.proxies.get(url.scheme) or self.proxies.get("all")
        bypass = urllib.request.proxy_bypass_environment  # type: ignore[attr-defined]
        if proxy and bypass(url.netloc.decode(), self.proxies):
            proxy = None
        # Loading the trusted certificates is slow and takes memory; plain HTTP needs none.
        secure = url.scheme == "https"
        return httpx.Client(
            proxy=proxy if not proxy or "://" in proxy else f"http://{proxy}",
            verify=ssl.create_default_context(cafile=self.authorities) if secure else _NO_TRUST,
            timeout=max(0.1, self.deadline - time.monotonic()),
            trust_env=False,
        )

    def _explain(self, reply: httpx.Response) -> HubError:
        status, code = reply.status_code, reply.headers.get("x-error-code")
        if code == "GatedRepo":
            why = "the service's token has no access" if self.token else "the service has no token"
            return HubError("gated", why)
        if code == "EntryNotFound":
            return HubError("absent", f"its repository has no {reply.url.path.rpartition('/')[2]}")
        if status == httpx.codes.UNAUTHORIZED and self.token and code is None:
            return HubError("gated", "the hub turned the service's token down")
        # The hub answers 401 for a missing repository too, so as not to reveal private ones.
        if code in ("RepoNotFound", "RevisionNotFound") or status in (401, 404):
            return HubError("absent", "the hub has no such repository, or it is private")
        return HubError("unknown", f"the hub answered HTTP {status}")
