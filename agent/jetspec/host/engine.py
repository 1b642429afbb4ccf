"""Docker or Podman, through its own client."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from subprocess import CompletedProcess

from jetspec.command.inspected import (
    Document,
    End,
    Inspected,
    find_server,
    list_ends,
    parse_inspected,
)
from jetspec.command.launch import Launch
from jetspec.host.files import read_text
from jetspec.host.process import MOST_LINES, read_tail, run_program

_QUESTION_SECONDS = 10.0
_ABSENT = ("no such", "image not known")


class EngineError(OSError):
    """The engine could not be asked, or said no."""


@dataclass(frozen=True)
class Engine:
    client: tuple[str, ...] = ("docker",)
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)

    def inspect(self, *names: str) -> list[Inspected]:
        """Describe those of the named containers that exist."""
        return [parse_inspected(each) for each in self._inspect("container", names)]

    def inspect_image(self, image: str) -> Document | None:
        return next(iter(self._inspect("image", [image])), None)

    def list_containers(self, *filters: str) -> list[Inspected]:
        options = [f"--filter={each}" for each in filters]
        return self.inspect(*self.ask("ps", "--all", "--quiet", *options).split())

    def list_servers(self, filter: str = "status=running") -> list[tuple[Inspected, Launch]]:
        """List the containers that are seen to run vLLM."""
        found = ((c, find_server(c, read_text)) for c in self.list_containers(filter))
        return [(container, launch) for container, launch in found if launch]

    def read_ends(self, name: str, since: float) -> list[End]:
        """List a container's exits. The engine keeps only its latest events."""
        span = (f"--since={since:.6f}", f"--until={time.time():.6f}")
        text = self.ask("events", *span, f"--filter=container={name}", "--format={{json .}}")
        events = [json.loads(line) for line in text.splitlines() if line[:1] == "{"]
        # Docker's filter also matches every name that begins with this one.
        return list_ends([event for event in events if name in _list_names(event)], since)

    def read_log(self, name: str, end: End) -> str:
        """Return the end of one start's log; empty once the container is gone."""
        # Not --tail, which is applied first, and would count the lines of later starts.
        span = (f"--since={end.began:.6f}", f"--until={end.at:.6f}")
        long = end.at - end.began > 3600
        tail = [f"--tail={2 * MOST_LINES}"] if long else []
        argv = [*self.client, "logs", *span, *tail, name]
        with suppress(OSError):
            text, succeeded = read_tail(argv, _QUESTION_SECONDS, self.variables)
            return text if succeeded else ""
        return ""

    def ask(self, *arguments: str, timeout: float | None = _QUESTION_SECONDS) -> str:
        done = self._run(arguments, timeout)
        if done.returncode:
            raise EngineError(f"`{self.client[-1]} {arguments[0]}` failed: {done.stderr.strip()}")
        return done.stdout

    def _inspect(self, kind: str, names: Sequence[str]) -> list[Document]:
        if not names:
            return []
        done = self._run([kind, "inspect", "--", *names], _QUESTION_SECONDS)
        # A socket that is not there is "no such file".
        said = done.stderr.lower().replace("no such file", "")
        if done.returncode and not any(text in said for text in _ABSENT):
            raise EngineError(f"`{self.client[-1]} inspect` failed: {done.stderr.strip()}")
        try:
            return list(json.loads(done.stdout or "[]"))
        except ValueError:
            raise EngineError(f"`{self.client[-1]} inspect` printed no JSON.") from None

    def _run(self, arguments: Sequence[str], timeout: float | None) -> CompletedProcess[str]:
        try:
            return run_program([*self.client, *arguments], timeout, self.variables)
        except TimeoutError:
            raise EngineError(f"`{self.client[-1]} {arguments[0]}` did not answer.") from None
        except OSError as error:
            raise EngineError(f"{self.client[0]} could not be run: {error.strerror}.") from None


def _list_names(event: Document) -> tuple[str | None, ...]:
    """Return the id and the name of an event's container, as Docker or Podman gives them."""
    actor = event.get("Actor") or event
    return actor.get("ID"), actor.get("Name") or actor.get("Attributes", {}).get("name")
