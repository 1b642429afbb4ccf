"""A unit's command, as systemd reports it and as a unit file spells it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from jetspec.reasons import Reason, Refusal

ReadFile = Callable[[str], str | None]
"""The text of the file at a host path; None if it cannot be read."""

Inject = Literal["auto", "command", "environment"]

SPECULATIVE_VARIABLE = "JETSPEC_SPECULATIVE_CONFIG"
SHARE_VARIABLE = "JETSPEC_GPU_MEMORY_UTILIZATION"
ARGUMENTS_VARIABLE = "JETSPEC_VLLM_ARGS"
VARIABLES = (SPECULATIVE_VARIABLE, SHARE_VARIABLE, ARGUMENTS_VARIABLE)

WRAPPER_HINT = (
    f"Add an unquoted ${ARGUMENTS_VARIABLE} to the end of the `vllm serve` line in a wrapper "
    f"script (${{{ARGUMENTS_VARIABLE}:-}} if it has `set -u`), "
    'and set inject = "environment" under [service].'
)

_PREFIXES = {
    "ignore-failure": "-",
    "no-env-expand": ":",
    "privileged": "+",
    "no-setuid": "!",
    "ambient": "!!",
}
_PLAIN = re.compile(r"[A-Za-z0-9_@+=:,./-]+")
_ESCAPES = {"\\": "\\\\", '"': '\\"', "%": "%%"}


@dataclass(frozen=True)
class ExecLine:
    """One ExecStart= line: specifiers are expanded, variables are not."""

    path: str
    argv: tuple[str, ...]
    flags: tuple[str, ...] = ()

    @property
    def expands(self) -> bool:
        return "no-env-expand" not in self.flags


@dataclass(frozen=True)
class UnitCommand:
    """The ExecStart= lines of a unit, and the settings that they run under."""

    lines: tuple[ExecLine, ...]
    environment: Mapping[str, str] = field(default_factory=dict, repr=False)
    environment_files: tuple[tuple[str, bool], ...] = ()
    """Each path, and whether it is optional."""

    working_directory: str = ""
    user: str = ""
    home: str = "/root"


class Unmanageable(Refusal):
    """The command cannot be understood, or cannot be changed safely."""

    def __init__(self, message: str, hint: str = WRAPPER_HINT) -> None:
        super().__init__(Reason.UNIT_NOT_MANAGEABLE, message, hint)


def format_directives(original: UnitCommand, changed: UnitCommand) -> list[str]:
    """Write the [Service] lines of a drop-in that turns one command into the other.

    There are lines even when the two are equal: a trial of the operator's own command must
    still override a kept drop-in.
    """
    same_lines = changed.lines == original.lines
    directives = [
        f"Environment={quote_word(f'{name}={value}')}"
        for name, value in changed.environment.items()
        if original.environment.get(name) != value or (same_lines and name in VARIABLES)
    ]
    if not same_lines or changed.environment == original.environment:
        directives.append("ExecStart=")
        directives += [f"ExecStart={format_exec_line(line)}" for line in changed.lines]
    return directives


def format_exec_line(line: ExecLine) -> str:
    """Write the value of an `ExecStart=`. Pass literal words through escape_literal first."""
    for flag in line.flags:
        if flag not in _PREFIXES:
            raise Unmanageable(f"ExecStart= has a prefix that jetspec does not know ({flag}).")
    prefix = "".join(mark for flag, mark in _PREFIXES.items() if flag in line.flags)
    words = line.argv
    if words[:1] != (line.path,):
        prefix, words = "@" + prefix, (line.path, *words)
    return prefix + " ".join(quote_word(word) for word in words)


def format_optional(*argv: str) -> str:
    """Write a command of literal words whose failure systemd ignores."""
    line = ExecLine(argv[0], tuple(map(escape_literal, argv)), ("ignore-failure",))
    return format_exec_line(line)


def format_environment_file(variables: Mapping[str, str]) -> str:
    escaped = {name: re.sub(r'["\\`$]', r"\\\g<0>", value) for name, value in variables.items()}
    return "".join(f'{name}="{value}"\n' for name, value in escaped.items())


def escape_literal(word: str) -> str:
    """Protect a word from systemd's expansion of variables."""
    return word.replace("$", "$$")


def quote_word(word: str) -> str:
    """Quote one word of a directive, so that it starts no other word, specifier or line."""
    if _PLAIN.fullmatch(word):
        return word
    if "\0" in word:
        raise Unmanageable("An argument holds a NUL character.", "Remove it.")
    return '"' + "".join(_escape_character(character) for character in word) + '"'


def _escape_character(character: str) -> str:
    if character.isprintable():
        return _ESCAPES.get(character, character)
    return "".join(f"\\x{byte:02x}" for byte in character.encode(errors="surrogateescape"))
