"""Where the server listens, as seen from the host, and the key that it wants."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from jetspec.command.arguments import find_flag, has_flag, read_port
from jetspec.command.container import find_published
from jetspec.command.expand import interpolate
from jetspec.command.options import list_values
from jetspec.command.survey import Survey
from jetspec.command.words import UNKNOWN


@dataclass(frozen=True)
class Endpoint:
    url: str
    api_key: str | None = field(repr=False)
    known: bool
    """False if the URL is only the likeliest one."""


def read_endpoint(survey: Survey) -> Endpoint:
    flags, context = survey.flags, survey.site.context
    host, port = find_flag(flags, "--host") or "", read_port(flags)
    known = not has_flag(flags, "--uds")
    if context.container and not context.container.shares_network:
        published = find_published(list_values(context.container.options, "--publish"), port)
        known = known and published is not None and UNKNOWN not in published[0]
        host, port = published if published and known else ("", port)
    scheme = "https" if has_flag(flags, "--ssl-certfile") else "http"
    key = find_flag(flags, "--api-key") or context.environment.get("VLLM_API_KEY")
    return Endpoint(_format_url(scheme, host, port), _accept_key(key), known)


def search_endpoint(texts: Iterable[str], environment: Mapping[str, str]) -> Endpoint:
    """The last resort: look for a port and a key in text that could not be followed."""
    text = re.sub(r"(?m)^[ \t]*#.*", "", "\n".join(texts))
    variables = dict(environment)
    for name, value in re.findall(r"""(?m)^[ \t]*(?:export +)?(\w+)=["']?([^\s"']*)""", text):
        variables[name] = interpolate(value, variables)
    text = interpolate(text, variables)
    ports = re.findall(r"""--port[= ]+["']?(\d{1,5})\b""", text)
    port = int(ports[-1]) if ports else 8000
    mappings = re.findall(r"""(?:-p|--publish)[= ]+["']?([\d.:\[\]-]+)""", text)
    host, port = find_published(mappings, port) or ("", port)
    keys = re.findall(r"""(?:--api[-_]key[= ]+|VLLM_API_KEY=)["']?([^\s"'(-][^\s"']*)""", text)
    key = keys[-1] if keys else variables.get("VLLM_API_KEY")
    return Endpoint(_format_url("http", host, port), _accept_key(key), known=False)


def _accept_key(key: str | None) -> str | None:
    return key if key and UNKNOWN not in key else None


def _format_url(scheme: str, host: str, port: int) -> str:
    host = host.strip("[]")
    host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
