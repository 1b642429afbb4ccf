"""Split a prompts file into its records, in constant memory.

The format follows from the file's name and syntax, never from what its text seems to say.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, groupby, pairwise
from typing import Any, Literal, TextIO

from jetspec.config.records import QUESTION_KEYS, Unsendable, normalise_key

MAX_RECORD = 8 << 20
"""Room for a camera frame of 6 MB, in base64."""

Format = Literal["json", "lines", "separated", "table", "vllm-log"]
Records = Iterator[tuple[int, Any]]
"""Each record with its line: a text, a JSON value, or an Unsendable in place of one."""

_CHUNK = 1 << 16
_SEPARATOR = "---"
_COMMENTS = ("#", "//", "```")
_FENCE = re.compile(r"(?:```|~~~)[\w+-]*")
_DIVIDER = re.compile(rf"{_FENCE.pattern}|([-=*_])\1{{2,}}")
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]+|(?:#|//|```)[^\n]*\n)*")
_OPENS_RECORD = re.compile(r"""(\[\s*)?\{\s*["'\u201c]""")
_OPENS_DOCUMENT = re.compile(r"""\[\s*([\[\]{"\u201c]|$)|\{\s*("|$)""")
_OPENS_CONVERSATION = re.compile(r'\[\s*\{\s*"(role|content|from|value)"')
_LOGGED_BODY = re.compile(r'Request\s(\S{1,200})\sJSON\sbody:\s(?=\{")')
_WHOLE = re.compile(r"[0-9]{1,12}")
_LEADS_ON = (":", ",", "\uff1a", "\uff0c", "\u3001", "\u060c")
_INDENTS = ("  ", "\t", "\u3000")
_USE_SEPARATORS = (
    f"If prompts span lines, put a line of {_SEPARATOR} between them. If each line is a prompt, "
    'remove blank lines and indents, or write each as {"prompt": "..."}.'
)


class Unreadable(Exception):
    """Why the whole file is refused, worded to follow "line N". It never quotes the file."""

    def __init__(self, line: int, problem: str, hint: str) -> None:
        super().__init__(problem)
        self.line, self.hint = line, hint


def open_records(file: TextIO, suffix: str, notes: list[str]) -> tuple[Format, Records]:
    """Return the file's format and its records. Doubts are added to `notes`."""
    if suffix in (".csv", ".tsv"):
        return "table", _skip_totals(_stream_table(file))
    has_text = suffix not in (".json", ".jsonl", ".ndjson", ".log")
    head = [line.lstrip("\ufeff").rstrip() for line in _read_head(file).split("\n")]
    content = (text for line in head if (text := line.strip()) and not text.startswith(_COMMENTS))
    first, second = next(content, ""), next(content, "")
    marked = _find_marked_format(file)
    if marked == "vllm-log":
        return marked, _stream_log(file)
    if marked and has_text:
        return marked, _stream_blocks(file)
    if _opens_document(first):
        return "json", _stream_document(file)
    has_records = _is_record(first) or _is_record(second)
    if suffix == ".log" and not has_records:
        hint = (
            "Run vLLM with --enable-log-requests and VLLM_REQUEST_BODY_LOG_LEVEL=INFO, and collect "
            "the log again. If these lines are the prompts, end the file's name in .txt."
        )
        raise Unreadable(1, "starts a log that has no request bodies", hint)
    if has_records or not has_text:
        return "json", _stream_json_lines(file, has_text)
    notes += _check_lines_stand_alone(head)
    return "lines", _stream_lines(file)


def _read_head(file: TextIO) -> str:
    file.seek(0)
    return file.read(2 * _CHUNK)


def _number_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise _too_long(number)
        yield number, line.lstrip("\ufeff")  # Joined files have a mark at each start.


def _too_long(line: int) -> Unreadable:
    problem = f"starts a record of over {MAX_RECORD:,} characters"
    return Unreadable(line, problem, "Shorten it, or scale its images down.")


def _find_marked_format(file: TextIO) -> Format | None:
    """Look through the whole file for a logged request, or a separator outside a code fence."""
    file.seek(0)
    found: Format | None = None
    is_fenced = False
    for line in iter(lambda: file.readline(_CHUNK), ""):
        if _LOGGED_BODY.search(line):
            return "vllm-log"
        is_fenced ^= bool(_FENCE.fullmatch(line.strip()))
        if line.rstrip() == _SEPARATOR and not is_fenced:
            found = "separated"
    return found


def _opens_document(line: str) -> bool:
    """Whether a file's first line starts an array of records, or JSON that spans lines."""
    if not _OPENS_DOCUMENT.match(line) or _quotes_json(line):
        return False
    if len(line) > _CHUNK or line.endswith("]"):
        return line[0] == "[" and not _OPENS_CONVERSATION.match(line)
    return line.endswith(("[", "{", ",")) or (line[0] == "[" and line.endswith(("}", '"')))


def _is_record(line: str) -> bool:
    """Whether a line is written as one JSON record, valid or not."""
    is_closed = line.endswith(("}", "]")) or len(line) > _CHUNK
    return is_closed and bool(_OPENS_RECORD.match(line)) and not _quotes_json(line)


def _quotes_json(line: str) -> bool:
    """Whether a line is a JSON value followed by words, which makes it a text."""
    try:
        rest = line[json.JSONDecoder().raw_decode(line)[1] :]
    except (ValueError, RecursionError):
        return False
    return rest.lstrip(",:. ")[:1].isalnum()


def _parse_line(text: str) -> Any:
    try:
        return json.loads(text.rstrip(","))
    except (ValueError, RecursionError):
        return Unsendable("is cut short, or is not valid JSON")


def _stream_json_lines(file: TextIO, has_text: bool) -> Records:
    for number, line in _number_lines(file):
        if (text := line.strip()) and not text.startswith(_COMMENTS):
            # Either end of a record may have been cut off.
            is_text = has_text and not _OPENS_RECORD.match(text) and not text.endswith("}")
            yield number, text if is_text else _parse_line(text)


def _stream_lines(file: TextIO) -> Records:
    for number, line in _number_lines(file):
        if _DIVIDER.fullmatch(text := line.strip()):
            raise Unreadable(number, "is a divider or a code fence, not a prompt", _USE_SEPARATORS)
        if text:
            yield number, _parse_line(text) if _is_record(text) else text


def _check_lines_stand_alone(lines: list[str]) -> list[str]:
    """Refuse text in which most lines are tied to a neighbour, and return a note if some are.

    Only layout and punctuation tie two lines, so that the rule holds in any language: the first
    ends in a colon or comma and the second does not; the second is indented; or they share a
    short paragraph. With only two or three paragraphs, that last tie gives just the note.
    """
    runs = groupby(enumerate(lines, 1), key=lambda numbered: bool(numbered[1]))
    paragraphs = [list(run) for has_text, run in runs if has_text]
    texts = list(chain.from_iterable(paragraphs))
    short = [each for each in paragraphs if len(each) <= 8 and len(paragraphs) > 1]
    in_short = {number for each in short for number, _ in each[1:]}
    ties = [
        (start, number)
        for (start, above), (number, text) in pairwise(texts)
        if (above.endswith(_LEADS_ON) and not text.endswith(_LEADS_ON))
        or (text.startswith(_INDENTS) and not texts[0][1].startswith(_INDENTS))
        or (len(paragraphs) > 3 and number in in_short)
    ]
    problem = "may be a prompt, or the rest of the one above it"
    if 2 * len(set(chain.from_iterable(ties))) > len(texts):
        raise Unreadable(ties[0][1], problem, _USE_SEPARATORS)
    doubts = [number for _, number in ties] + sorted(in_short)
    return [f"Line {number} is read as a prompt. {_USE_SEPARATORS}" for number in doubts[:1]]


def _stream_blocks(file: TextIO) -> Records:
    """Yield the texts between separators. One inside a code fence is part of the text."""
    block: list[str] = []
    first, size, fence = 1, 0, 0
    for number, line in chain(_number_lines(file), [(0, _SEPARATOR)]):
        if _FENCE.fullmatch(line.strip()):
            fence = 0 if fence else number
        if fence or line.rstrip() != _SEPARATOR:
            block.append(line.rstrip())
            if (size := size + len(line)) > MAX_RECORD:
                raise _too_long(first)
            continue
        if all(map(_is_record, filter(None, block))):
            yield from ((n, _parse_line(text)) for n, text in enumerate(block, first) if text)
        else:
            yield first, "\n".join(block)
        block, first, size = [], number + 1, 0
    if fence:
        raise Unreadable(fence, "opens a code fence that never closes", "Close it.")


def _stream_table(file: TextIO) -> Records:
    """Yield each row of a .csv or .tsv file as a record with the header's names."""
    csv.field_size_limit(MAX_RECORD)
    top, delimiter, names = _find_header(file)
    lines = (text for _, text in _number_lines(file))
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    width, line = max(index for index, name in enumerate(names, 1) if name), 1
    try:
        for cells in ([cell.strip() for cell in row] for row in rows):
            if line == top or not any(cells):
                pass
            elif line < top:
                yield line, Unsendable("is above the header")
            elif len(cells) < width or any(cells[width:]):
                yield line, Unsendable("has more or fewer cells than the header")
            else:
                yield line, {name: cell for name, cell in zip(names, cells, strict=False) if cell}
            line = rows.line_num + 1
    except csv.Error as error:
        hint = 'Put a cell that holds a quote in quotes, and write the inner one as "".'
        raise Unreadable(line, f"is not a row of a table ({error})", hint) from None


def _skip_totals(rows: Records) -> Records:
    """Skip a last row that has only short cells, one of which is the sum of its column."""
    sums: Counter[str] = Counter()
    for above, ((line, row), (below, _)) in enumerate(pairwise(chain(rows, [(0, None)]))):
        cells = row if isinstance(row, dict) else {}
        numbers = {name: int(cell) for name, cell in cells.items() if _WHOLE.fullmatch(cell)}
        # Rows that are numbered 1, 2, 3 would add up too.
        is_sum = any(above + 1 < number == sums[name] for name, number in numbers.items())
        is_total = is_sum and above > 1 and not below and max(map(len, cells.values())) <= 12
        yield line, Unsendable("holds the totals of the rows above") if is_total else row
        sums.update(numbers)


def _find_header(file: TextIO) -> tuple[int, str, list[str]]:
    """Return the first line that names a question's column, its delimiter, and its names."""
    for number, line in enumerate(_read_head(file).split("\n")[:10], 1):
        # The first never occurs, so a table of one column needs no quotes round its commas.
        for delimiter in "\x1f,;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [*map(normalise_key, cells)]
            if any(names.count(key) > 1 for key in QUESTION_KEYS):
                raise Unreadable(number, "names the same column twice", "Rename one of them.")
            if not set(names).isdisjoint(QUESTION_KEYS):
                return number, delimiter, names
    hint = f"Begin with a header that has one of these columns: {', '.join(QUESTION_KEYS)}."
    raise Unreadable(1, "does not name the column of prompts", hint)


def _stream_log(file: TextIO) -> Records:
    """Yield the request bodies that vLLM logs under --enable-log-requests."""
    for number, text in _number_lines(file):
        # A line that quotes a prompt may hold the same words further on.
        if not (match := _LOGGED_BODY.search(text)) or "prompt: " in text[: match.start()]:
            continue
        try:
            body = json.JSONDecoder().raw_decode(text, match.end())[0]
        except (ValueError, RecursionError):
            body = Unsendable("is cut short, as by --max-log-len or the journal's limit of 48 KiB")
        else:
            # /tokenize takes prompts too, and has no request id.
            if match[1] == "N/A" or _is_from_jetspec(body):
                body = Unsendable("is not a client's request for text")
        yield number, body


def _is_from_jetspec(body: dict[str, Any]) -> bool:
    """Whether a logged request is the benchmark's, or the check for life."""
    is_salted = re.fullmatch(r"[0-9a-f]{32}", str(body.get("cache_salt")))
    is_probe = body.get("ignore_eos") and body.get("max_tokens") == 8
    return bool(is_salted or is_probe) and body.get("stream_options") == {"include_usage": True}


def _stream_document(file: TextIO) -> Records:
    """Yield JSON values that may span lines: an array's items, unless it is one conversation."""
    reader, opened = _JsonReader(file), 0
    while character := reader.find_next():
        if not opened and character == "[" and not reader.is_at(_OPENS_CONVERSATION):
            opened = reader.line
            reader.advance(reader.position + 1)
        elif opened and character == "]":
            opened = 0
            reader.advance(reader.position + 1)
        else:
            yield reader.line, reader.decode()
    if opened:
        raise Unreadable(opened, "opens a list that never closes", "Check that the file is whole.")


class _JsonReader:
    """Decodes one value at a time, since a whole data set would not fit the agent's memory."""

    def __init__(self, file: TextIO) -> None:
        file.seek(0)
        self._file, self._text = file, ""
        self.position, self.line = 0, 1

    def advance(self, position: int) -> None:
        self.line += self._text.count("\n", self.position, position)
        self.position = position

    def find_next(self) -> str:
        """Move to the next value or bracket, and return its first character; "" at the end."""
        while True:
            if between := _BETWEEN_VALUES.match(self._text, self.position):
                self.advance(between.end())
            in_comment = self._text.startswith(_COMMENTS, self.position)
            has_enough = len(self._text) - self.position > _CHUNK // 4 and not in_comment
            if has_enough or not self._read_more():
                return "" if in_comment else self._text[self.position : self.position + 1]

    def is_at(self, pattern: re.Pattern[str]) -> bool:
        return pattern.match(self._text, self.position) is not None

    def decode(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self.position)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not (is_cut and self._read_more()):
                    self.advance(error.pos)
                    problem = f"is not valid JSON ({error.msg.removesuffix(' at')})"
                    raise Unreadable(self.line, problem, "Correct it.") from None
            except (RecursionError, ValueError):
                raise Unreadable(self.line, "is nested too deeply", "Remove it.") from None
            else:
                if end - self.position > MAX_RECORD:
                    raise _too_long(self.line)
                self.advance(end)
                return value

    def _read_more(self) -> bool:
        if (waiting := len(self._text) - self.position) > MAX_RECORD:
            raise _too_long(self.line)
        # The record is parsed again each time, so a large one is read in ever larger parts.
        if more := self._file.read(max(_CHUNK, waiting // 2)):
            self._text, self.position = self._text[self.position :] + more, 0
        return bool(more)
