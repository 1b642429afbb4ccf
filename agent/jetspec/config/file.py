"""Read the desired-state file, and the API key file that it names."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jetspec.config.keys import suggest_key
from jetspec.config.model import Config
from jetspec.config.opening import decode_text, open_regular, refuse
from jetspec.config.spellings import BadValue, show
from jetspec.config.syntax import find_line, parse_toml
from jetspec.reasons import Finding, Reason, Refusal

MAX_BYTES = 1 << 20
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
    fix = "Create it with `jetspec init`, or name another file with --config."
    with open_regular(path, MAX_BYTES, fix) as file:
        return file.read(MAX_BYTES + 1) or b""


def read_config(path: Path) -> Config:
    return parse_config(read_bytes(path), path)


def parse_config(data: bytes, path: Path) -> Config:
    """`path` names the file in messages, and its folder anchors relative paths."""
    if len(data) > MAX_BYTES:
        raise refuse(f"{path} is over the limit of 1 MiB.", "Check that it is the right file.")
    if not (text := decode_text(data)):
        hint = "Write your settings, or one comment line if every default is meant."
        raise refuse(f"{path} is empty, as a save that was cut short would leave it.", hint)
    tables = parse_toml(text, path)
    problems = [*_find_undecoded(tables, ()), *_anchor_paths(tables, path.absolute().parent)]
    try:
        config = Config.model_validate(tables)
        if not problems:
            return config
    except ValidationError as error:
        problems += map(_describe_error, error.errors()[:_MAX_PROBLEMS])
    located = [(find_line(text, key), key, bad) for key, bad in problems[:_MAX_PROBLEMS]]
    located.sort(key=lambda problem: problem[0] or 0)
    raise InvalidFile([_write_finding(path, *problem) for problem in located])


def read_api_key(path: str | Path) -> str:
    fix = "Put the key in that file, or correct api_key_file under [service]."
    with open_regular(Path(path), _MAX_KEY_BYTES, fix) as file:
        text = decode_text(file.read(_MAX_KEY_BYTES) or b"")
    lines = [line for line in map(str.strip, text.split("\n")) if line and line[0] != "#"]
    if len(lines) != 1:
        raise refuse(f"{path} has {len(lines)} lines where one API key is expected.", fix)
    key = re.sub(r"^(export\s+)?(VLLM|OPENAI)_API_KEY\s*=\s*", "", lines[0])
    key = re.sub(r"""^(["'])(.*)\1$""", r"\2", key)
    if not re.fullmatch(r"[!-~]+", key):
        message = f"The key in {path} is empty, or has a space or a character outside ASCII."
        raise refuse(message, "Put the key alone on one line.")
    return key


_Problem = tuple[tuple[str, ...], BadValue]


def _find_undecoded(value: object, key: tuple[str, ...]) -> list[_Problem]:
    """Bytes of another encoding do no harm in a comment, but would change a value."""
    if isinstance(value, dict) and len(key) < 3:
        return [bad for name, item in value.items() for bad in _find_undecoded(item, (*key, name))]
    if isinstance(value, str | list) and "\ufffd" in str(value):
        return [(key, BadValue("is not UTF-8 text", "Save the file as UTF-8."))]
    return []


def _anchor_paths(tables: dict[str, Any], folder: Path) -> list[_Problem]:
    problems: list[_Problem] = []
    for name, key in PATH_KEYS:
        table = tables.get(name)
        value = table.get(key) if isinstance(table, dict) else None
        if not isinstance(value, str) or not (value := value.strip()):
            continue
        if key == "api_key_file" and _LOOKS_SECRET.fullmatch(value):
            hint = "Put the key in a file that only root can read, and give that file's whole path."
            problems.append(((name, key), BadValue("looks like a key, not a file's name", hint)))
        elif value.startswith("~"):
            problem = f"is {show(value)}, and ~ would differ from user to user"
            problems.append(((name, key), BadValue(problem, "Write the whole path.")))
        tables[name][key] = str(folder / value)
    return problems


def _describe_error(error: Mapping[str, Any]) -> _Problem:
    key, context = tuple(map(str, error["loc"])), error.get("ctx", {})
    if isinstance(bad := context.get("error"), BadValue):
        return (*key, *bad.key), bad
    if error["type"] == "extra_forbidden":
        return key, BadValue("is not a known key", suggest_key(".".join(key[:-1]), key[-1]))
    if error["type"] == "model_type":
        return key, BadValue("must be a table", f"Write [{key[0]}] on a line, and its keys below.")
    if error["type"] == "literal_error":
        choices = context["expected"].replace("'", '"')
        return key, BadValue(f"cannot be {show(error['input'])}", f"Use {choices}.")
    return key, BadValue(f"is not valid: {error['msg']}")


def _write_finding(path: Path, line: int | None, key: tuple[str, ...], bad: BadValue) -> Finding:
    name = ".".join(part if re.fullmatch(r"[\w-]{1,60}", part) else show(part) for part in key)
    place = f"{path}, line {line}" if line else path
    return Finding(Reason.INVALID_CONFIG, f"{place}: {name} {bad}.", bad.hint)
