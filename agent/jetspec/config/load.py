"""Read the TOML file and the API key file, and word each mistake with its line."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli
from pydantic import BaseModel, ValidationError

from jetspec.config.files import decode_text, read_small, refuse
from jetspec.config.model import Config
from jetspec.config.values import BadValue, show
from jetspec.reasons import Finding, Reason, Refusal

Key = tuple[str, ...]

TABLE_HEADER = re.compile(r"""[ \t]*\[\[?([\w."' \t-]+)\]\]?[ \t]*(?:#.*)?$""")
_ASSIGNMENT = re.compile(r"""[ \t]*([\w."'-][\w."' \t-]*)=(.*)""")
_SYNTAX = (
    "Write [table] or key = value, with text in straight quotes, true and false in lower case, "
    "numbers like 0.8, and # before a comment."
)
_MAX_KEY_BYTES = 16 << 10
_MAX_PROBLEMS = 20
PATH_KEYS = (("service", "api_key_file"), ("workload", "prompts"))
_LOOKS_SECRET = re.compile(r"(sk-|hf_|nvapi-)[\w-]{6,}|(?=.*\d)[\w+=-]{24,}")


class InvalidFile(Refusal):
    """Every problem with the file's keys. The first is the finding."""

    def __init__(self, findings: list[Finding]) -> None:
        super().__init__(Reason.INVALID_CONFIG, findings[0].message, findings[0].hint)
        self.findings = findings


def read_bytes(path: Path) -> bytes:
    return read_small(
        path, fix="Create it with `jetspec init`, or name another file with --config."
    )


def read_config(path: Path) -> Config:
    return parse_config(read_bytes(path), path)


def parse_config(data: bytes, path: Path) -> Config:
    """Check a file's contents. `path` names it in messages, and anchors relative paths."""
    if not (text := decode_text(data)):
        hint = "Write your settings, or one comment line if every default is meant."
        raise refuse(f"{path} is empty, as a save that was cut short would leave it.", hint)
    tables = parse_toml(text, path)
    problems = _anchor_paths(tables, path.absolute().parent)
    try:
        config = Config.model_validate(tables)
        if not problems:
            return config
    except ValidationError as error:
        problems += [describe_error(each, Config) for each in error.errors()[:_MAX_PROBLEMS]]
    located = sorted((find_line(text, key) or 1, problem, hint) for key, problem, hint in problems)
    raise InvalidFile(
        [
            Finding(Reason.INVALID_CONFIG, f"{path}, line {line}: {problem}", hint)
            for line, problem, hint in located
        ]
    )


def read_api_key(path: str | Path) -> str:
    fix = "Put the key in that file, or correct api_key_file under [service]."
    text = decode_text(read_small(path, _MAX_KEY_BYTES, fix))
    lines = [line for line in map(str.strip, text.split("\n")) if line and line[0] != "#"]
    if len(lines) != 1:
        raise refuse(f"{path} has {len(lines)} lines where one API key is expected.", fix)
    key = re.sub(r"^(export\s+)?(VLLM|OPENAI)_API_KEY\s*=\s*", "", lines[0])
    key = re.sub(r"""^(["'])(.*)\1$""", r"\2", key)
    if not re.fullmatch(r"[!-~]+", key):
        message = f"The key in {path} is empty, or has a space or a character outside ASCII."
        raise refuse(message, "Put the key alone on one line.")
    return key


def _anchor_paths(tables: dict[str, Any], folder: Path) -> list[tuple[Key, str, str]]:
    """Make the named files' paths absolute, and return the problems with them."""
    problems: list[tuple[Key, str, str]] = []
    for name, key in PATH_KEYS:
        table = tables.get(name)
        value = table.get(key) if isinstance(table, dict) else None
        if not isinstance(value, str) or not (value := value.strip()):
            continue
        if key == "api_key_file" and _LOOKS_SECRET.fullmatch(value):
            hint = "Put the key in a file that only root can read, and give that file's whole path."
            problems.append(((name, key), f"{name}.{key} looks like a key, not a path.", hint))
        elif value.startswith("~"):
            problem = f"{name}.{key} is {show(value)}, and ~ would differ from user to user."
            problems.append(((name, key), problem, "Write the whole path."))
        tables[name][key] = str(folder / value)
    return problems


def use_installed_files(config: Config, copy: Path, installed: Path) -> tuple[Config, list[str]]:
    """Look beside the installed file for each relative path that is not beside the copy.

    Also returns a note for each such file.
    """
    folder, notes = copy.absolute().parent, []
    for name, key in PATH_KEYS:
        table = getattr(config, name)
        named = getattr(table, key)
        if not named or not Path(named).is_relative_to(folder) or os.access(named, os.F_OK):
            continue
        beside = installed.absolute().parent / Path(named).relative_to(folder)
        if os.access(beside, os.F_OK):
            notes.append(f"{named} does not exist, so {beside} was checked in its place.")
            config = config.model_copy(update={name: table.model_copy(update={key: str(beside)})})
    return config, notes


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
        if header := TABLE_HEADER.match(line):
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
    starts = [0, *(index for index, line in enumerate(lines) if TABLE_HEADER.match(line))]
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
