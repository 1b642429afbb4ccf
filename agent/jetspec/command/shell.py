"""Split a shell script into simple commands, and expand their words without running anything."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jetspec.command.expand import SHELL_SYNTAX, LookUp, expand_variables
from jetspec.command.unit import Unmanageable
from jetspec.command.words import UNKNOWN, Piece, Pieces

_SUBSTITUTION = r"""\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`|\$\{(?:[^{}]|\{[^{}]*\})*\}"""
_EXPANSION = rf"{_SUBSTITUTION}|\$[A-Za-z_][A-Za-z0-9_]*|\$[0-9@*#?$!-]"
_DOUBLE = rf'"(?:\\.|{_SUBSTITUTION}|\$(?![({{])|[^"\\$`])*"'
_PART = rf"""\\.|\$'(?:\\.|[^'\\])*'|'[^']*'|{_DOUBLE}|{_EXPANSION}|\$(?![({{'])"""
_BARE = r"""[^ \t\n;&|<>()'"\\$`]"""
_TOKEN = re.compile(
    rf"""(?P<space>[ \t]+|\\\n)|(?P<comment>\#[^\n]*)|(?P<unsupported><<|[<>]\(|;;)
    |(?P<redirect>&>>?|\d*(?:>>|>&|<&|>\||<>|>|<))|(?P<operator>&&|\|\||\|&|[;&|\n])
    |(?P<word>(?:{_PART}|{_BARE})+)""",
    re.S | re.X,
)
_WORD_PART = re.compile(rf"{_PART}|{_BARE}+", re.S)
_DOUBLE_PART = re.compile(rf"\\.|{_EXPANSION}|.", re.S)


@dataclass(frozen=True)
class Statement:
    """A simple command, less its redirections."""

    words: tuple[tuple[int, str], ...]
    """Each as written, with its offset in the script."""

    end: int
    """Where another word could go."""

    before: str
    after: str
    """The operators on either side."""


@dataclass(frozen=True)
class Scope:
    """What a shell's expansions can draw on."""

    look_up: LookUp
    substitute: Callable[[str], str]
    """Returns the output of `$(command)`, or UNKNOWN."""


def split_script(script: str) -> Iterator[Statement]:
    words: list[tuple[int, str]] = []
    position, before, redirected = 0, "", False
    end: int | None = None
    while position < len(script):
        match = _TOKEN.match(script, position)
        if match is None or match.lastgroup == "unsupported":
            text = match[0] if match else script[position]
            raise Unmanageable(
                f"The unit's shell command uses {text}, which jetspec cannot follow."
            )
        kind, start, position = match.lastgroup, match.start(), match.end()
        if kind == "word" and not redirected:
            words.append((start, match[0]))
            end = None
        elif kind != "space":
            end = start if end is None else end
            redirected = kind == "redirect"
        if kind == "operator" and words:
            yield Statement(tuple(words), start if end is None else end, before, match[0])
            words, before = [], match[0]
    if words:
        yield Statement(tuple(words), position if end is None else end, before, "")


def expand_word(raw: str, scope: Scope, split: bool = True) -> list[Pieces]:
    """The arguments that one written word becomes."""
    words: list[list[Piece]] = [[]]
    if raw == "~" or raw.startswith("~/"):
        raw = '"$HOME"' + raw[1:]
    parts = _WORD_PART.findall(raw)
    bare = "".join(part for part in parts if part[0] not in "\\$'\"`")
    braced = bare.partition("{")[2].rpartition("}")[0]
    if "".join(parts) != raw or (split and ("," in braced or ".." in braced)):
        return [(Piece(UNKNOWN),)]
    for part in parts:
        if part[0] == "\\":
            words[-1] += [] if part == "\\\n" else [Piece(part[1])]
        elif part[0] == "'":
            words[-1].append(Piece(part[1:-1]))
        elif part[0] == '"':
            words[-1] += _expand_quoted(part[1:-1], scope)
        elif part[0] not in "$`" or part == "$":
            words[-1].append(Piece(part))
        else:
            value = _expand_parameter(part, scope)
            for index, text in enumerate(re.split(r"[ \t\n]+", value) if split else [value]):
                words += [[]] if index else []
                words[-1] += [Piece(text, borrowed=True)] if text else []
    return [tuple(word) for word in words if word]


def expand_value(raw: str, scope: Scope) -> str:
    """The right side of an assignment, which is not split."""
    return "".join(piece.text for word in expand_word(raw, scope, split=False) for piece in word)


def _expand_quoted(text: str, scope: Scope) -> Iterator[Piece]:
    yield Piece("")
    for part in _DOUBLE_PART.findall(text):
        if len(part) == 1:
            yield Piece(part)
        elif part[0] != "\\":
            yield Piece(_expand_parameter(part, scope), borrowed=True, reference=f'"{part}"')
        elif part != "\\\n":
            yield Piece(part[1] if part[1] in '$`"\\' else part)


def _expand_parameter(text: str, scope: Scope) -> str:
    if text.startswith(("$(", "`")):
        return scope.substitute(text.removeprefix("$")[1:-1])
    if text == "$$" or not SHELL_SYNTAX.fullmatch(text):
        return UNKNOWN

    def expand_default(word: str) -> str:
        # What quotes mean in there depends on the quotes around it.
        return UNKNOWN if re.search(r"""['"\\]""", word) else expand_value(word, scope)

    pieces = expand_variables(text, SHELL_SYNTAX, scope.look_up, expand_default)
    return "".join(piece.text for piece in pieces)
