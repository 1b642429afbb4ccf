"""Everything that can be learned about a unit's command, gathered once."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise

from jetspec.command.arguments import Flag, find_flag, has_flag, parse_config_file, parse_flags
from jetspec.command.expand import resolve_environment
from jetspec.command.locate import Other, Site, make_context, walk_unit
from jetspec.command.redact import SECRET_FLAGS, find_secrets, redact
from jetspec.command.unit import (
    SHARE_VARIABLE,
    SPECULATIVE_VARIABLE,
    ReadFile,
    UnitCommand,
    Unmanageable,
)
from jetspec.command.words import UNKNOWN

COMPOSE_HINT = (
    f"Add `- --speculative-config=${{{SPECULATIVE_VARIABLE}:-null}}` and "
    f"`- --gpu-memory-utilization=${{{SHARE_VARIABLE}:-0.8}}` (with your own share) to the "
    'service\'s `command:` list, and set inject = "environment" under [service].'
)


class Reader:
    """Reads each file once, and keeps the texts: they are part of the command."""

    def __init__(self, read: ReadFile) -> None:
        self._read = read
        self.texts: dict[str, str | None] = {}

    def __call__(self, path: str) -> str | None:
        if path not in self.texts:
            self.texts[path] = self._read(path)
        return self.texts[path]


@dataclass(frozen=True)
class Survey:
    site: Site
    flags: tuple[Flag, ...] = field(repr=False)
    """Those of the --config file first, since the command line beats them."""


def survey_unit(unit: UnitCommand, read: ReadFile) -> Survey:
    """Find the one place where the unit's own lines start vLLM."""
    context = make_context(unit, resolve_environment(unit, read))
    found = list(walk_unit(unit, context, read))
    sites = [item for item in found if isinstance(item, Site)]
    if len(sites) > 1:
        raise Unmanageable(
            f"The unit starts vLLM {len(sites)} times.", "Give each server a unit of its own."
        )
    if not sites:
        raise _explain_hidden([item for item in found if isinstance(item, Other)])
    return survey_site(sites[0], read)


def survey_site(site: Site, read: ReadFile) -> Survey:
    flags = parse_flags(site.arguments)
    # A quoted key is one word whatever it holds, and the operator can give it as api_key_file.
    keys = [word for flag in flags if flag.name in SECRET_FLAGS for word in flag.words]
    for word in site.arguments:
        for piece in word.pieces:
            if UNKNOWN in piece.text and not (piece.reference and word in keys):
                raise Unmanageable("Some of vLLM's arguments are only known once the shell runs.")
    if has_flag(flags, "--config"):
        path = find_flag(flags, "--config") or ""
        text = site.context.read(path, read)
        if text is None:
            raise Unmanageable(
                f"vLLM's --config file {path} cannot be read from the host.",
                "Name it by an absolute path, and for a container mount it from a host folder.",
            )
        flags = parse_config_file(path, text) + flags
    return Survey(site, tuple(flags))


def list_secrets(unit: UnitCommand, reader: Reader, survey: Survey | None) -> tuple[str, ...]:
    """Every key and token in the unit and in the files read for it so far."""
    environments: list[Mapping[str, str]] = [unit.environment]
    with suppress(Unmanageable):  # What could be read is in the reader's texts.
        environments.append(resolve_environment(unit, reader))
    texts = [text for text in reader.texts.values() if text]
    texts += [word for line in unit.lines for word in line.argv]
    found = []
    for line in unit.lines:
        pairs = pairwise(line.argv)
        found += find_secrets({}, [f"{a} {b}" for a, b in pairs if a.startswith("--")])
    if survey:
        context = survey.site.context
        environments.append(context.environment)
        if context.container:
            environments += [context.container.environment, context.container.client_environment]
        for flag in survey.flags:
            found += flag.values if flag.name in SECRET_FLAGS else ()
    found += find_secrets({}, texts)
    found += [secret for variables in environments for secret in find_secrets(variables)]
    return tuple(dict.fromkeys(text for text in found if text and UNKNOWN not in text))


@contextmanager
def redact_refusals(unit: UnitCommand, reader: Reader) -> Iterator[None]:
    """A refusal quotes the command, and goes into the world-readable status."""
    try:
        yield
    except Unmanageable as refusal:
        secrets = list_secrets(unit, reader, None)
        message, hint = (
            redact(text.replace(UNKNOWN, "..."), secrets)
            for text in (refusal.finding.message, refusal.finding.hint or "")
        )
        raise Unmanageable(message, hint) from None


def is_compose(argv: Sequence[str]) -> bool:
    program = posixpath.basename(argv[0])
    return program.endswith("-compose") or (program in ("docker", "podman") and "compose" in argv)


def _explain_hidden(others: list[Other]) -> Unmanageable:
    if not others:
        return Unmanageable(
            "The unit's ExecStart= runs no program.", "Set `unit` to the service that runs vLLM."
        )
    for other in others:
        program = posixpath.basename(other.argv[0])
        if is_compose(other.argv):
            return Unmanageable("vLLM's flags are in a compose file, not the unit.", COMPOSE_HINT)
        if program in ("docker", "podman") and {"start", "exec"} & set(other.argv[1:3]):
            return Unmanageable(
                "The unit uses a container that was made elsewhere, so it does not set its flags.",
                f"Use `{program} run --rm --name NAME ...` in ExecStart=; "
                "`jetspec init --from-container NAME --dry-run` prints such a unit.",
            )
    last = others[-1]
    if container := last.context.container:
        return Unmanageable(
            f"vLLM's flags are hidden inside the image {container.image}.",
            "Spell out `--entrypoint vllm IMAGE serve MODEL ...` in ExecStart=.",
        )
    return Unmanageable(f"The unit runs {last.argv[0]}, which does not show vLLM's flags.")
