"""Recognise the formats that are not read, in a file that is named like plain text.

Any one line could be a prompt, so each test asks for a structure that spans the lines.
Each gives the line that shows it, or 0.
"""

import csv
import re
from collections.abc import Sequence
from itertools import pairwise

from jetspec.config.fields import FORMATS
from jetspec.config.paragraphs import Line, is_request
from jetspec.config.records import FENCE, SEPARATOR, BadRecord

_COLUMN = re.compile(r"(?:\w+[ _])?(?:prompt|instruction|question|text|input|query|message)s?")
_LABELS = frozenset({"id", "kind", "category", "label", "answer", "response", "output", "context"})
_CELL = re.compile(r"[\w.:/-]{1,32}", re.ASCII)
_RECORD = re.compile(r'[\[{\s]*"(?:prompt|messages|conversations|instruction|turns|body)"\s*:')
_YAML_START = re.compile(r"""(?:- +)?[a-z_][\w-]*:(?: |$)|- +[|>"']|%YAML""")
_YAML_OPENER = re.compile(r"(?:- +)?[a-z_][\w-]*: *(?:[|>][-+]?)?|- +[|>][-+]?")
_YAML_LINE = re.compile(
    r"""\s\s+\S|(?:- +)?(?:prompt|messages|role|content): |- +(?:text|question|instruction): """
    r"""|- +("[^"]*"|'[^']*')$"""
)
_HEADING = re.compile(r"#{1,6} +((?:\S+ ){0,5}\S*[^\s.?!\u3002\uff1f])")
_ITEM = re.compile(r"\s*(?:[-*+]|\d+[.)]) ")
_RULE = re.compile(r"([-=*_])\1{2,}|\|?(?: *:?-{3,}:? *\|)+(?: *:?-{3,}:? *)?")


def check_lookalikes(lines: Sequence[Line]) -> None:
    tests = [("YAML", _find_yaml), ("Markdown", _find_headings)]
    # Between separators, a prompt may well quote a table or code.
    if not any(line.text == SEPARATOR for line in lines):
        tests += [("Markdown", _find_markup), ("JSON below plain text", _find_json)]
        tests += [("a table, such as CSV", _find_table)]
    for name, find in tests:
        if number := find(lines):
            raise BadRecord(f"looks like {name}, which is not read", FORMATS, number)


def is_heading(text: str) -> bool:
    return (match := _HEADING.fullmatch(text)) is not None and not is_request(match[1])


def _find_json(lines: Sequence[Line]) -> int:
    return next((line.number for line in lines if _RECORD.match(line.text)), 0)


def _find_yaml(lines: Sequence[Line]) -> int:
    lines = [line for line in lines if line.text != SEPARATOR and not line.text.startswith("#")]
    if len(lines) < 2 or not _YAML_START.match(lines[0].text):
        return 0
    nested = [
        line
        for line, below in pairwise(lines)
        if _YAML_OPENER.fullmatch(line.text) and below.text.startswith((" ", "- "))
    ]
    typical = sum(bool(_YAML_LINE.match(line.text)) for line in lines)
    return lines[0].number if nested or 2 * typical >= max(len(lines), 3) else 0


def _find_headings(lines: Sequence[Line]) -> int:
    headings = [line for line in lines if is_heading(line.text)]
    rest = [line for line in lines if not line.text.startswith("#")]
    if not headings or not rest or not any(is_heading(line.text) for line in _list_tops(lines)):
        return 0
    is_title = headings[0] is lines[0] and lines[1].after_blank
    is_list = all(_ITEM.match(line.text) for line in rest)
    return headings[0].number if len(headings) > 1 or is_title or is_list else 0


def _list_tops(lines: Sequence[Line]) -> list[Line]:
    """Where a document has its first heading; one further down is part of a prompt."""
    if any(line.text == SEPARATOR for line in lines):
        is_front_matter = lines[0].text == SEPARATOR and _YAML_START.match(lines[1].text)
        return list(lines if is_front_matter else lines[:1])
    return [lines[0], *(line for line in lines if line.after_blank)]


def _find_markup(lines: Sequence[Line]) -> int:
    marks = (e for e in lines if FENCE.fullmatch(e.text.strip()) or _RULE.fullmatch(e.text))
    return next((line.number for line in marks), 0)


def _find_table(lines: Sequence[Line]) -> int:
    if len(lines) > 1 and re.fullmatch(r'"?(prompt|question|text)s?"?', lines[0].text, re.I):
        return lines[0].number
    for delimiter in ",;\t|":
        # A title may stand above the header.
        for top in range(min(len(lines) - 1, 5) or 1):
            if delimiter in lines[top].text and _is_table(lines[top:], delimiter):
                return lines[top].number
    return 0


def _is_table(lines: Sequence[Line], delimiter: str) -> bool:
    try:
        rows = list(csv.reader((f"{line.text}\n" for line in lines), delimiter=delimiter))
    except csv.Error:
        return False
    width = len(rows[0])
    if width < 2:
        return False
    if _is_header(rows[0]):
        return 2 * sum(len(row) > 1 for row in rows[1:]) >= len(rows) - 1
    # With no header to go by: even rows, a column of ids or labels, and no space as prose has.
    even = [row for row in rows if len(row) == width and not row[1].startswith(" ")]
    if len(even) < max(3, 0.9 * len(rows)):
        return False
    return any(all(map(_CELL.fullmatch, column)) for column in zip(*even, strict=True))


def _is_header(cells: Sequence[str]) -> bool:
    names = [cell.strip(' "').lower() for cell in cells]
    if not all(re.fullmatch(r"[\w#-]* ?\w*", name) for name in names):
        return False
    columns = sum(bool(_COLUMN.fullmatch(name)) for name in names)
    # "Text, please" is prose: with a space after the comma, it takes a second known name.
    is_spaced = cells[1].startswith(" ")
    return columns > 0 and columns + len(_LABELS.intersection(names)) > is_spaced
