"""Parse TOML, and name the cause when it does not parse. No value is quoted: it may be secret."""

import re
import unicodedata
from pathlib import Path
from typing import Any

import tomli

from jetspec.config.opening import refuse
from jetspec.config.spellings import SMART_QUOTES
from jetspec.reasons import Refusal

_HEADER = re.compile(r"""[ \t]*\[\[?([\w."' \t-]+)\]\]?[ \t]*(?:#.*)?$""")
_ASSIGNMENT = re.compile(r"""[ \t]*([\w."'-][\w."' \t-]*)=(.*)""")
_CAUSES = (
    (r"^[^#]*\ufffd", "is not UTF-8 text", "Save the file as UTF-8."),
    (rf"^[^#]*[{SMART_QUOTES}]", "has a typographic quote", 'Use straight quotes (").'),
    (r"^\s*(;|//)", "has a comment in another language's style", "Start a comment with #."),
    (r"^\s*```", "is a Markdown code fence", "Remove the lines of backticks."),
    (r"^\s*(<{7}|={7}|>{7})", "has a merge conflict's marker", "Finish the merge."),
    (r'^\s*(\{|---|"?[\w.-]+"?\s*:)', "looks like YAML or JSON", "Write TOML: key = value."),
    (r"^[^=#]+=\s*(#|$)", "has no value", "Give it a value, or remove the line."),
    (r"^[^=#]+=\s*(True|False|TRUE|FALSE)\b", "has a capital letter", "Write true or false."),
    (r"^[^=#]+=\s*(?i:none|null)\b", "has a null, which TOML lacks", "Remove the line."),
    (r"^[^=#]+=\s*\d+,\d", "has a comma in a number", "Use a decimal point, as in 0.8."),
    (r"^[^=#]+=\s*\.\d", "has a number that starts with a point", "Write 0.8, not .8."),
    (r'^[^=#]+=\s*"[^"]*\\', "has a backslash inside double quotes", "Use / or single quotes."),
    (r'^[^=#]+=\s*"[^"]*$', "has no closing quote", 'End the value with ".'),
    (r"^[^=#]+=.*[,;]\s*$", "ends in a comma or semicolon", "Remove it."),
    (
        r"""^[^=#]+=\s*(?!(true|false|[\d.]+)\s*(#|$))[^\s"'\[{]""",
        "has text with no quotes round it",
        'Put the value in double quotes, as in "eagle3", "30m" or "80%".',
    ),
)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        try:
            return tomli.loads(text)
        except tomli.TOMLDecodeError as error:
            if not str(error).startswith("Cannot declare"):
                raise _explain(error, text, path) from None
            return _merge_sections(text, path)
    except (RecursionError, ValueError):
        message = f"{path} has a value that is too long or nested too deeply to read."
        raise refuse(message, "Check that it is the right file.") from None


def find_line(text: str, key: tuple[str, ...]) -> int | None:
    """The line that sets a key, else the one that sets or opens its nearest table."""
    table: tuple[str, ...] = ()
    best, best_depth = None, 0
    for number, line in enumerate(text.split("\n"), 1):
        if header := _HEADER.match(line):
            here = table = _split_key(header[1])
        elif assignment := _ASSIGNMENT.match(line):
            here = table + _split_key(assignment[1])
        else:
            continue
        depth = min(len(here), len(key))
        if here[:depth] == key[:depth] and depth > best_depth:
            best, best_depth = number, depth
    return best


def _split_key(dotted: str) -> tuple[str, ...]:
    return tuple(part.strip(" \t\"'") for part in dotted.split("."))


def _merge_sections(text: str, path: Path) -> dict[str, Any]:
    """Allow a table to be opened again, as appending to the file does. A key is still set once."""
    lines = text.split("\n")
    starts = [0, *(index for index, line in enumerate(lines) if _HEADER.match(line))]
    merged: dict[str, Any] = {}
    for start, end in zip(starts, [*starts[1:], len(lines)], strict=True):
        section = "\n".join(lines[start:end])
        try:
            clash = _merge(merged, tomli.loads(section))
        except tomli.TOMLDecodeError as error:
            raise _explain(error, section, path, start) from None
        if clash:
            line = start + (find_line(section, clash) or 1)
            message = f"{path}, line {line}: {'.'.join(clash)[:80]!r} is set a second time."
            raise refuse(message, "Keep one of the two lines.")
    return merged


def _merge(into: dict[str, Any], more: dict[str, Any]) -> tuple[str, ...]:
    """Returns the first key that both set."""
    for key, value in more.items():
        if key not in into:
            into[key] = value
        elif not (isinstance(value, dict) and isinstance(into[key], dict)):
            return (key,)
        elif clash := _merge(into[key], value):
            return (key, *clash)
    return ()


def _explain(error: Exception, text: str, path: Path, offset: int = 0) -> Refusal:
    lines = text.rstrip("\n").split("\n")
    place = re.search(r"\(at line (\d+), column (\d+)\)$", str(error))
    number = min(int(place[1]), len(lines)) if place else len(lines)
    line = lines[number - 1][:2000]
    assignment = _ASSIGNMENT.match(line)
    subject = assignment[1].strip()[:80] if assignment else "the line"
    character = line[int(place[2]) - 1 :][:1] if place else ""
    problem, hint = _find_cause(str(error), line, character)
    return refuse(f"{path}, line {number + offset}: {subject} {problem}.", hint)


def _find_cause(error: str, line: str, character: str) -> tuple[str, str]:
    if error.startswith(("Cannot overwrite", "Duplicate")):
        return "is set a second time", "Keep one of the two lines."
    if character == "\0":
        return "holds zero bytes, so the file is damaged or not text", "Write the file again."
    if character and character not in " \t" and unicodedata.category(character)[0] in "CZ":
        name = unicodedata.name(character, "control character").lower()
        return f"has an invisible {name} (U+{ord(character):04X})", "Type the line again."
    for pattern, problem, hint in _CAUSES:
        if re.search(pattern, line):
            return problem, hint
    reason = error.rpartition(" (at ")[0]
    return f"is not TOML ({reason[:1].lower()}{reason[1:]})", 'Write [table] or key = "value".'
