"""Expand `$VAR` as systemd, a shell or compose does, and read environment files."""

import re
from collections.abc import Callable, Iterator, Mapping

from jetspec.command.unit import ExecLine, ReadFile, UnitCommand, Unmanageable
from jetspec.command.words import UNKNOWN, Layer, Piece, Word, list_texts

LookUp = Callable[[str], str | None]
"""Returns a variable's value: None if it is unset, UNKNOWN if that cannot be told."""

# systemd knows only ${A}. It leaves ${A:-b} for a shell to expand.
SYSTEMD_SYNTAX = re.compile(r"\$\$|\$\{(?P<name>[^}:]*)\}|\$\{[^}:]*:")
# Shells and compose know $A, ${A}, ${A:-default}, ${A:+instead} and ${A:?error}.
SHELL_SYNTAX = re.compile(
    r"""\$\$|\$(?P<brace>\{)?(?P<name>\w+|@)
    (?(brace)(?:(?P<colon>:?)(?P<operator>[-+?])(?P<word>(?:[^{}]|\{[^{}]*\})*))?\})""",
    re.X,
)
_SPLIT_WORD = re.compile(
    r"""(?:[^ \t\n\r'"\\]|\\.?|'(?:[^'\\]|\\.?)*'?|"(?:[^"\\]|\\.?)*"?)+""", re.S
)
_SPLIT_PART = re.compile(r"""\\(.?)|'((?:[^'\\]|\\.?)*)'?|"((?:[^"\\]|\\.?)*)"?""", re.S)
_ASSIGNMENT = re.compile(
    r"""[ \t\r\n]*(?:[#;][^\r\n]*|(?P<name>[^=\r\n]*)(?:=[ \t]*
        (?P<quoted>(?:(?:'[^']*'?|"(?:[^"\\]|\\.)*"?)[ \t]*)*)
        (?P<bare>(?:[^\\\r\n]|\\.?)*))?)""",
    re.S | re.X,
)
_QUOTED = re.compile(r"""'([^']*)'?|"((?:[^"\\]|\\.)*)"?""", re.S)
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def expand_variables(
    text: str, syntax: re.Pattern[str], look_up: LookUp, expand_default: Callable[[str], str] = str
) -> Iterator[Piece]:
    """Split a text into its literal pieces and the values of the variables that it names."""
    done = 0
    for match in syntax.finditer(text):
        yield Piece(text[done : match.start()])
        done, parts = match.end(), match.groupdict()
        if parts["name"] is None:
            yield Piece("$" if match[0] == "$$" else match[0])
            continue
        value, operator = look_up(parts["name"]), parts.get("operator")
        missing = value is None or (parts.get("colon") == ":" and not value)
        if value != UNKNOWN and operator == ("-" if missing else "+"):
            value = expand_default(parts["word"])
        yield Piece(value or "", borrowed=True, reference=match[0])
    yield Piece(text[done:])


def interpolate(text: str, variables: Mapping[str, str]) -> str:
    """Expand the variables in a value of a compose file."""
    pieces = expand_variables(
        text, SHELL_SYNTAX, variables.get, lambda word: interpolate(word, variables)
    )
    return "".join(piece.text for piece in pieces)


def expand_line(line: ExecLine, environment: Mapping[str, str]) -> list[str]:
    """Return the argv that systemd would exec."""
    return list_texts(trace_line(line, environment).words)


def trace_line(line: ExecLine, environment: Mapping[str, str]) -> Layer:
    """Expand a line as systemd would, noting where each word came from."""
    words = []
    for index, raw in enumerate(line.argv):
        span = (index, index + 1)
        if not line.expands:
            words.append(Word((Piece(raw),), span))
        elif raw.startswith("$") and raw[1:2] not in ("{", "$"):
            values = _split_value(environment.get(raw[1:], ""))
            words += [Word((Piece(value, borrowed=True),), span) for value in values]
        else:
            pieces = expand_variables(raw, SYSTEMD_SYNTAX, environment.get)
            words.append(Word(tuple(pieces), span))
    return Layer(tuple(words), len(line.argv))


def check_words(unit: UnitCommand) -> None:
    """Refuse a word such as `$HOME/x`: systemd reads it all as a variable's name, and drops it."""
    for word in (word for line in unit.lines if line.expands for word in line.argv):
        name = NAME.match(word, 1) if word.startswith("$") else None
        if name and (rest := word[name.end() :]):
            value = "the path itself" if name[0] == "HOME" else f"${{{name[0]}}}"
            raise Unmanageable(
                f"systemd drops the word ${name[0]}{rest[:60]} from ExecStart=, because it "
                "expands $NAME only as a whole word.",
                f"Write {value} in place of ${name[0]}.",
            )


def resolve_environment(unit: UnitCommand, read: ReadFile) -> dict[str, str]:
    """Return the unit's variables. Files beat Environment=, and later files earlier ones."""
    environment = dict(unit.environment)
    for path, optional in unit.environment_files:
        text = read(path)
        if text is not None:
            environment.update(parse_environment_file(text))
        elif re.search(r"[*?\[]", path):
            raise Unmanageable(
                f"EnvironmentFile={path} is a pattern, so the unit's variables are not known.",
                "Name each file on an EnvironmentFile= line of its own.",
            )
        elif not optional:
            raise Unmanageable(
                f"The unit's environment file {path} cannot be read.",
                "Restore the file, or remove its EnvironmentFile= line.",
            )
    return environment


def parse_environment_file(text: str) -> dict[str, str]:
    """Read systemd's format: like a shell's, but quotes count only at the start of a value."""
    variables = {}
    for match in _ASSIGNMENT.finditer(text):
        name = (match["name"] or "").rstrip(" \t")
        if match["bare"] is None or not NAME.fullmatch(name):
            continue
        value = ""
        for single, double in _QUOTED.findall(match["quoted"]):
            value += single + re.sub(r'\\(?:\n|(["\\`$]))', r"\1", double)
        bare = re.sub(r"\\[\r\n]|\\(.?)|([ \t]+)(\Z)?", _unescape_bare, match["bare"], flags=re.S)
        variables[name] = value + bare
    return variables


def _unescape_bare(match: re.Match[str]) -> str:
    is_trailing_space = match[3] is not None
    return "" if is_trailing_space else match[1] or match[2] or ""


def _split_value(value: str) -> list[str]:
    """Split the value of a whole-word $A. Unlike a shell, systemd then removes quotes."""

    def unquote(match: re.Match[str]) -> str:
        if match[1] is not None:
            return match[1]
        return re.sub(r"\\(.?)", r"\1", match[2] or match[3] or "", flags=re.S)

    return [_SPLIT_PART.sub(unquote, word) for word in _SPLIT_WORD.findall(value)]
