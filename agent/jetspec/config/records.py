"""Stream the values of a JSON array, of JSON Lines, or of plain text, in constant memory."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

SMART_QUOTES = "\u2018\u2019\u201c\u201d"

MAX_RECORD = 8 << 20
"""Room for a camera frame of 6 MB, in base64."""

SEPARATOR = "---"
FENCE = re.compile(r"(?:```|~~~)[\w+-]*")
_CHUNK = 1 << 16
_BETWEEN = re.compile(r"(?:[\s,\ufeff]+|(?:#|//)[^\n]*\n)*")
_CONVERSATION = re.compile(r'\[\s*\{\s*"(role|content|from|value)"')


class BadRecord(Exception):
    """A problem worded to follow "line N", which never quotes the record."""

    def __init__(self, problem: str, hint: str, line: int = 0) -> None:
        super().__init__(problem)
        self.hint = hint
        self.line = line


def stream_lines(file: TextIO) -> Iterator[tuple[int, Any]]:
    for number, line in number_lines(file):
        if line.rstrip() == SEPARATOR:
            hint = 'Remove it, or write each prompt as {"prompt": "..."}.'
            raise BadRecord("is a separator, in a file that began without any", hint, number)
        if text := line.strip():
            yield number, text


def stream_separated(file: TextIO) -> Iterator[tuple[int, Any]]:
    """The texts between separators. One inside a code fence is part of the text."""
    block: list[str] = []
    first, size, fence = 1, 0, 0
    for number, line in number_lines(file):
        if FENCE.fullmatch(line.strip()):
            fence = 0 if fence else number
        if fence or line.rstrip() != SEPARATOR:
            block.append(line.rstrip() + "\n")
            if (size := size + len(line)) > MAX_RECORD:
                raise _too_long(first)
            continue
        if text := "".join(block).strip():
            yield first, text
        block, first, size = [], number + 1, 0
    if fence:
        raise BadRecord("opens a code fence that never closes", "Close it.", fence)
    if text := "".join(block).strip():
        yield first, text


def number_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise _too_long(number)
        yield number, line.lstrip("\ufeff")


def stream_json(file: TextIO) -> Iterator[tuple[int, Any]]:
    """Each value with its line. An outer array gives its items, unless it is one conversation."""
    reader = _Reader(file)
    opened = 0
    while character := reader.skip():
        if not opened and character == "[" and not reader.is_at(_CONVERSATION):
            opened = reader.line
            reader.advance(reader.position + 1)
        elif opened and character == "]":
            opened = 0
            reader.advance(reader.position + 1)
        else:
            yield reader.line, reader.decode()
    if opened:
        raise BadRecord("opens a list that never closes", "Check that the file is whole.", opened)


class _Reader:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._decoder = json.JSONDecoder()
        self._text = ""
        self.position = 0
        self.line = 1

    def advance(self, position: int) -> None:
        self.line += self._text.count("\n", self.position, position)
        self.position = position

    def skip(self) -> str:
        """Move to the next value or bracket, and return its first character; "" at the end."""
        while True:
            if between := _BETWEEN.match(self._text, self.position):
                self.advance(between.end())
            ahead = len(self._text) - self.position
            in_comment = self._text.startswith(("#", "//"), self.position)
            if in_comment and ahead > MAX_RECORD:
                raise _too_long(self.line)
            if (ahead > _CHUNK // 4 and not in_comment) or not self._fill():
                return "" if in_comment else self._text[self.position : self.position + 1]

    def is_at(self, pattern: re.Pattern[str]) -> bool:
        return pattern.match(self._text, self.position) is not None

    def decode(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self.position)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut and len(self._text) - self.position > MAX_RECORD:
                    raise _too_long(self.line) from None
                if not (cut and self._fill()):
                    raise self._explain(error) from None
            except (RecursionError, ValueError):
                raise BadRecord("is nested too deeply", "Remove it.", self.line) from None
            else:
                if end - self.position > MAX_RECORD:
                    raise _too_long(self.line)
                self.advance(end)
                return value

    def _fill(self) -> bool:
        # Each fill parses the record again, so a large one is read in ever larger parts.
        if more := self._file.read(max(_CHUNK, (len(self._text) - self.position) // 2)):
            self._text, self.position = self._text[self.position :] + more, 0
        return bool(more)

    def _explain(self, error: json.JSONDecodeError) -> BadRecord:
        character = self._text[error.pos : error.pos + 1]
        before = self._text[self.position : error.pos]
        # A missing bracket is noticed only at the next record.
        before = before.rstrip() if character in "{" else before
        line = self.line + before.count("\n")
        if character and character in SMART_QUOTES + "'":
            return BadRecord("has a single or typographic quote", 'JSON needs straight ".', line)
        if character == "`":
            return BadRecord("is a Markdown code fence", "Remove the lines of backticks.", line)
        if character in ("}", "]") and before.rstrip().endswith(","):
            return BadRecord("has a comma before a closing bracket", "Remove the comma.", line)
        problem = f"is not valid JSON ({error.msg.removesuffix(' at').lower()})"
        return BadRecord(problem, "Correct it; a file of plain lines should end in .txt.", line)


def _too_long(line: int) -> BadRecord:
    problem = f"starts a record of over {MAX_RECORD:,} characters"
    return BadRecord(
        problem, "Shorten it, scale its images down, or write one prompt a line.", line
    )
