"""Tell lines that are prompts from lines that are parts of one."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from jetspec.config.records import SEPARATOR, BadRecord

# Only ever evidence that a line stands alone, so a word that is missing refuses nothing by itself.
_REQUEST = re.compile(
    r"""[-*#\d.) "]*(?:what|why|how|who|where|when|which|can|could|please|write|explain|describe
    |summari[sz]e|translate|list|give|tell|name|say|show|find|make|create|generate|compare|draft
    |rewrite|fix|convert|classify|plan|suggest|define|calculate|compute|solve|count|check|help
    |repeat|go|move|pick|turn|open|close|stop|bring|put|take)\b|.*[?\uff1f\u061f]$""",
    re.IGNORECASE | re.VERBOSE,
)
_LEADS_ON = (":", ",", "\uff1a", "\uff0c")
_LONGEST_GROUP = 8


class Line(NamedTuple):
    number: int
    text: str
    """Never blank; it keeps its indent."""

    after_blank: bool


def is_request(text: str) -> bool:
    return _REQUEST.match(text.strip()) is not None


def group_lines(lines: Sequence[Line]) -> list[list[Line]]:
    groups: list[list[Line]] = []
    for line in lines:
        if line.after_blank or not groups:
            groups.append([])
        groups[-1].append(line)
    return groups


def check_single_lines(lines: Sequence[Line]) -> None:
    """A blank line may part prompts, or the paragraphs of one, so it is never taken for either."""
    groups = group_lines(lines)
    long = [group for group in groups if len(group) > 1]
    joined = [line for above, line in pairwise(lines) if _continues(above.text, line.text)]
    inner = {line.number for line in joined if not line.after_blank}
    broken = [group for group in long if any(line.number in inner for line in group)]
    is_short = sum(map(len, long)) <= _LONGEST_GROUP * len(long)
    if len(joined) >= max(2, len(lines) / 4):
        number = joined[0].number
    elif len(groups) > 1 and broken and 2 * len(broken) >= len(long) and (is_short or broken[1:]):
        number = min(inner)
    elif len(long) >= max(3, 0.75 * len(groups)) and is_short and not _are_requests(lines):
        number = long[0][1].number
    else:
        return
    hint = (
        f"If prompts span lines, put a line of {SEPARATOR} between them. If each line is a "
        'prompt, remove the blank lines, or write each as {"prompt": "..."}.'
    )
    raise BadRecord("may be a prompt, or the rest of the one above it", hint, number)


def check_separated(lines: Sequence[Line]) -> None:
    """A separator may also be a mere divider in a list of one-line prompts."""
    texts = [line for line in lines if line.text != SEPARATOR]
    blocks = sum(a.text == SEPARATOR != b.text for a, b in pairwise(lines))
    blocks += lines[0].text != SEPARATOR
    is_list = len(texts) >= 4 * blocks and _are_requests(texts)
    if len(texts) > 1 and (blocks == 1 or is_list):
        number = next(line.number for line in lines if line.text == SEPARATOR)
        hint = (
            f"If each line is a prompt, remove the lines of {SEPARATOR}. "
            'Otherwise write each prompt as {"prompt": "..."}, with \\n for its line breaks.'
        )
        raise BadRecord("may end one long prompt, or a list of one-line prompts", hint, number)


def _are_requests(lines: Sequence[Line]) -> bool:
    return sum(is_request(line.text) for line in lines) > 0.7 * len(lines)


def _continues(above: str, text: str) -> bool:
    if is_request(text):
        return False
    if above.endswith(_LEADS_ON) and not text.endswith(_LEADS_ON):
        return True
    is_indented = text.startswith(("  ", "\t")) and not above[0].isspace()
    is_wrapped = len(above) > 50 and above[0].isupper() and above[-1].isalpha()
    return is_indented or (is_wrapped and text[0].islower())
