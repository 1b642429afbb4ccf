"""Parse TOML and check it against a model, with one wording for every error."""

import difflib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli
from pydantic import BaseModel

from jetspec.config.opening import refuse
from jetspec.config.spellings import BadValue, show
from jetspec.reasons import Refusal

Key = tuple[str, ...]

_HEADER = re.compile(r"""[ \t]*\[\[?([\w."' \t-]+)\]\]?[ \t]*(?:#.*)?$""")
_ASSIGNMENT = re.compile(r"""[ \t]*([\w."'-][\w."' \t-]*)=(.*)""")
_SYNTAX = (
    "Write [table] or key = value, with text in straight quotes, true and false in lower case, "
    "numbers like 0.8, and # before a comment."
)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        try:
            return tomli.loads(text)
        except tomli.TOMLDecodeError as error:
            if not str(error).startswith("Cannot declare"):
                raise _refuse_syntax(error, text, path) from None
            return _merge_sections(text, path)
    except (RecursionError, ValueError):
        message = f"{path} has a value that is too long or nested too deeply to read."
        raise refuse(message, "Check that it is the right file.") from None


def find_line(text: str, key: Key) -> int | None:
    """Return the line that sets a key, else the one that sets or opens its nearest table."""
    table: Key = ()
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


def _split_key(dotted: str) -> Key:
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
            raise _refuse_syntax(error, section, path, start) from None
        if clash:
            line = start + (find_line(section, clash) or 1)
            message = f"{path}, line {line}: {'.'.join(clash)[:80]!r} is set a second time."
            raise refuse(message, "Keep one of the two lines.")
    return merged


def _merge(into: dict[str, Any], more: dict[str, Any]) -> Key:
    """Add `more` to `into`, and return the first key that both set."""
    for key, value in more.items():
        if key not in into:
            into[key] = value
        elif not (isinstance(value, dict) and isinstance(into[key], dict)):
            return (key,)
        elif clash := _merge(into[key], value):
            return (key, *clash)
    return ()


def _refuse_syntax(error: Exception, text: str, path: Path, offset: int = 0) -> Refusal:
    """Give tomli's error with its line and key. The value is not quoted: it may be secret."""
    lines = text.rstrip("\n").split("\n")
    cause, _, where = str(error).rpartition(" (at ")
    place = re.match(r"line (\d+)(, column \d+)", where)
    number, column = (min(int(place[1]), len(lines)), place[2]) if place else (len(lines), "")
    assignment = _ASSIGNMENT.match(lines[number - 1][:2000])
    subject = assignment[1].strip()[:80] if assignment else "the line"
    message = f"{path}, line {number + offset}: {subject} is not TOML ({cause[:200]}{column})."
    return refuse(message, _SYNTAX)


def describe_error(error: Mapping[str, Any], model: type[BaseModel]) -> tuple[Key, str, str]:
    """Return the key that one of pydantic's errors is about, a sentence on it, and a hint."""
    key, keys = tuple(map(str, error["loc"])), list_keys(model)
    table = ".".join(key[:-1])
    known = f"The keys here are {', '.join(keys.get(table, ()))}."
    if isinstance(bad := error.get("ctx", {}).get("error"), BadValue):
        key, problem, hint = (*key, *bad.key), str(bad), bad.hint
    elif error["type"] == "extra_forbidden":
        problem, hint = "is not a known key", _suggest_key(keys, table, key[-1]) or known
    elif error["type"] == "missing":
        problem, hint = "is missing", known
    elif error["type"] == "model_type":
        problem, hint = "must be a table", "Write its name in [brackets], and its keys below."
    else:
        problem = f"cannot be {show(error['input'])}: {error['msg']}"
        hint = 'See `man jetspec.toml`. A fraction is 0.8 or "80%".'
    name = ".".join(part if re.fullmatch(r"[\w-]{1,60}", part) else show(part) for part in key)
    return key, f"{name or 'it'} {problem}.", hint


def list_keys(model: type[BaseModel]) -> dict[str, Key]:
    """Return the keys of each table; those of the top level are under ""."""
    tables = {"": tuple(model.model_fields)}
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            tables[name] = tuple(type(field.default).model_fields)
    return tables


def _suggest_key(tables: dict[str, Key], table: str, key: str) -> str | None:
    """Name the nearest key, in the same table if there is one."""
    word = key[:80].lower()
    homes = {name: home for home, names in tables.items() for name in names}
    close = difflib.get_close_matches(word, homes if word in homes else tables[table], 1, 0.7)
    for name in close or difflib.get_close_matches(word, homes, 1, 0.7):
        if name in tables:
            return f"Did you mean [{name}]?"
        place = f" under [{homes[name]}]" if homes[name] else " above the first [table]"
        return f"Did you mean {name}{'' if homes[name] == table else place}?"
    return None
