"""Tell from the start of a prompts file how it is laid out, or refuse it as ambiguous."""

import re
from dataclasses import dataclass
from typing import Literal

from jetspec.config.lookalikes import check_lookalikes, is_heading
from jetspec.config.paragraphs import Line, check_separated, check_single_lines, group_lines
from jetspec.config.records import SEPARATOR
from jetspec.config.request_log import is_log

HEAD = 1 << 17
"""The characters that are looked at."""

_HEAD_LINES = 2000

Format = Literal["json", "lines", "separated", "vllm-log"]

_STARTS_AS_JSON = re.compile(r"""[\s\ufeff]*(```json|\{\s*["'\u201c]|\[\s*[\[\]{"\u201c])""")


@dataclass(frozen=True)
class Layout:
    format: Format
    notes: tuple[str, ...] = ()
    """Where the author may have meant something else, though too weakly to refuse the file."""


def find_layout(head: str, suffix: str) -> Layout:
    lines = _split_lines(head)
    if is_log([line.text for line in lines]):
        return Layout("vllm-log")
    if suffix in (".json", ".jsonl", ".ndjson") or _STARTS_AS_JSON.match(head):
        return Layout("json")
    if _is_json_below_comments(lines):
        return Layout("json")
    if not lines:
        return Layout("lines")
    check_lookalikes(lines)
    if any(line.text == SEPARATOR for line in lines):
        check_separated(lines)
        return Layout("separated")
    check_single_lines(lines)
    return Layout("lines", _list_doubts(lines))


def _split_lines(head: str) -> list[Line]:
    lines, after_blank = [], False
    for number, raw in enumerate(head.split("\n", _HEAD_LINES)[:_HEAD_LINES], 1):
        if text := raw.lstrip("\ufeff").rstrip():
            lines.append(Line(number, text, after_blank))
        after_blank = not text
    return lines


def _is_json_below_comments(lines: list[Line]) -> bool:
    """Stricter than at the top of a file, since the comment may itself be a prompt."""
    rest = [text for line in lines if not (text := line.text.strip()).startswith(("#", "//"))]
    if not _STARTS_AS_JSON.match("".join(rest[:2])):
        return False
    # The last line may be cut off by the end of the head.
    return all(text[0] in '{}[]"' and text[-1] not in ".?!" for text in rest[:-1] or rest)


def _list_doubts(lines: list[Line]) -> tuple[str, ...]:
    notes = []
    groups = group_lines(lines)
    if len(groups) > 1 and len(groups) < len(lines):
        notes.append(
            "Each line is a prompt of its own, whatever the blank lines. "
            f"For prompts that span lines, put a line of {SEPARATOR} between them."
        )
    if heading := next((line for line in lines if is_heading(line.text)), None):
        notes.append(f"Line {heading.number} starts with #, and is a prompt like the others.")
    if all(line.text.startswith("- ") for line in lines):
        notes.append("The dash that starts each line is sent as part of the prompt.")
    return tuple(notes)
