"""Follow a shell script without running it: split it into commands, and expand their words."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from jetspec.command.context import DEFAULT_PATH, Context
from jetspec.command.expand import NAME, SHELL_SYNTAX, LookUp, expand_variables
from jetspec.command.unit import ReadFile, Unmanageable
from jetspec.command.words import UNKNOWN, Layer, Piece, Pieces, Word, list_texts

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
_ASSIGNMENT = re.compile(rf"({NAME.pattern})(\+?)=(.*)", re.S)
_OPENERS = frozenset({"if", "while", "until", "for", "{"})
_CLOSERS = frozenset({"fi", "done", "}"})
_KEYWORDS = _OPENERS | _CLOSERS | {"then", "elif", "else", "do", "!"}
_CONDA = re.compile(
    r"(?<![^\s\"'(])(/[^\s\"'()]+)/(?:etc/profile\.d/conda\.sh|(?:conda)?bin/conda)\b"
)
_MAX_SOURCES = 8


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
    """Return the arguments that one written word becomes."""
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
    """Expand the right side of an assignment, which is not split into words."""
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


class Script:
    """Follows a script far enough to know each command's words, variables and folder."""

    def __init__(self, context: Context, parameters: Sequence[str], read: ReadFile) -> None:
        self._context = context
        self._parameters = parameters
        self._read = read
        self._locals: dict[str, str] = {}
        self._export_all = False
        self._conda: str | None = None
        self._sources = 0
        self._scope = Scope(self._look_up, self._substitute)

    def list_commands(self, text: str) -> Iterator[tuple[Layer, Context, bool]]:
        """Yield each command that is not a builtin, and whether it is sure to run."""
        depth, previous = 0, ""
        for statement in split_script(text):
            written = list(statement.words)
            while written and written[0][1] in _KEYWORDS:
                keyword = written.pop(0)[1]
                depth += (keyword in _OPENERS) - (keyword in _CLOSERS)
                if keyword == "for" and written:
                    self._assign(written[0][1], UNKNOWN)
                    written = []
            tested = statement.before == "&&" and previous in ("[", "[[", "test")
            certain = depth == 0 and statement.before != "||" and not tested
            previous = written[0][1] if written else ""
            if command := self._run(replace(statement, words=tuple(written)), certain):
                layer, context = command
                required = context.required and certain and statement.after not in ("||", "&")
                yield layer, replace(context, required=required), depth == 0

    def _run(self, statement: Statement, certain: bool) -> tuple[Layer, Context] | None:
        written = list(statement.words)
        exporting = bool(written) and written[0][1] == "export"
        variables = {}
        for _, raw in written[exporting:]:
            if match := _ASSIGNMENT.fullmatch(raw):
                start = (self._look_up(match[1]) or "") if match[2] else ""
                variables[match[1]] = start + expand_value(match[3], self._scope)
            elif not exporting:
                break
            elif NAME.fullmatch(raw):
                variables[raw] = self._look_up(raw) or ""
            else:
                self._mark_incomplete()
            written.pop(exporting)
        if exporting or not written:
            for name, value in variables.items():
                self._assign(name, value if certain else UNKNOWN, exporting)
            return None
        words = [word for start, raw in written for word in self._expand(start, raw)]
        if not words or self._run_builtin(list_texts(words), written[-1][1], certain):
            return None
        return Layer(tuple(words), statement.end), self._context.export(variables)

    def _expand(self, start: int, raw: str) -> list[Word]:
        span = (start, start + len(raw))
        if raw in ('"$@"', '"${@}"'):
            return [Word((Piece(text, borrowed=True),), span) for text in self._parameters[1:]]
        return [Word(pieces, span) for pieces in expand_word(raw, self._scope)]

    def _run_builtin(self, argv: list[str], last_written: str, certain: bool) -> bool:
        name, arguments = argv[0], argv[1:]
        target = arguments[-1] if arguments and certain else UNKNOWN
        if conda := _CONDA.search(" ".join((*argv, last_written))):
            self._conda = f"{conda[1]}/bin/conda"
        if name == "cd":
            self._context = self._context.enter(target)
        elif name in (".", "source") and arguments:
            self._source(arguments[0] if certain else UNKNOWN, arguments[1:])
        elif name in ("conda", "mamba", "micromamba") and arguments[:1] == ["activate"]:
            self._activate_conda(target if arguments[1:] else "base")
        elif name == "set":
            self._set_options(arguments)
        elif name in ("unset", "read", "declare", "readonly", "local", "typeset"):
            for argument in arguments:
                known = name == "unset" and certain
                self._assign(argument.partition("=")[0], "" if known else UNKNOWN)
        elif name == "shift":
            self._parameters = [UNKNOWN, UNKNOWN]
        elif name == "eval":
            self._mark_incomplete()
        else:
            return False
        return True

    def _set_options(self, arguments: list[str]) -> None:
        for index, argument in enumerate(arguments):
            if argument == "--":
                self._parameters = [UNKNOWN, UNKNOWN]
                return
            if argument == "allexport" or re.fullmatch(r"[-+]\w*a\w*", argument):
                self._export_all = arguments[index - (argument == "allexport")][0] == "-"

    def _source(self, path: str, arguments: list[str]) -> None:
        path = self._context.resolve(path)
        if path.endswith("/bin/activate") and UNKNOWN not in path:
            folder = posixpath.dirname(path)
            if arguments:
                self._conda = f"{folder}/conda"
                self._activate_conda(arguments[0])
                return
            self._assign("PATH", f"{folder}:{self._look_up('PATH')}", export=True)
            self._context = replace(self._context, virtualenv=posixpath.dirname(folder))
            return
        self._sources += 1
        followed = self._sources <= _MAX_SOURCES and not path.endswith("/conda.sh")
        text = self._context.read(path, self._read) if followed else None
        try:
            if text is None or list(self.list_commands(text)):
                self._mark_incomplete()
        except Unmanageable:
            self._mark_incomplete()

    def _activate_conda(self, name: str) -> None:
        option = "-p" if "/" in name else "-n"
        runner = (self._conda or UNKNOWN, "run", "--no-capture-output", option, name)
        self._context = replace(self._context, runner=runner)

    def _mark_incomplete(self) -> None:
        self._context = replace(self._context, complete=False)

    def _assign(self, name: str, value: str, export: bool = False) -> None:
        if export or self._export_all or name in self._context.environment:
            self._context = self._context.export({name: value})
        else:
            self._locals[name] = value

    def _look_up(self, name: str) -> str | None:
        context = self._context
        if name == "@":
            return " ".join(self._parameters[1:])
        if name.isdecimal():
            return next(iter(self._parameters[int(name) :]), None)
        implicit = {"PWD": context.directory, "HOME": context.home, "PATH": DEFAULT_PATH}
        known = {**implicit, **self._locals, **context.environment}
        return known.get(name, None if context.complete else UNKNOWN)

    def _substitute(self, command: str) -> str:
        if command.strip() == "pwd":
            return self._context.directory
        match = re.fullmatch(r"\s*(?:(?:/usr)?(?:/bin/)?cat\s+|<\s*)(\S+)\s*", command)
        text = match and self._context.read(expand_value(match[1], self._scope), self._read)
        return UNKNOWN if text is None else text.rstrip("\n")
