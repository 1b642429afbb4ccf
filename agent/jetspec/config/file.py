"""Read the desired-state file, and the API key file that it names."""

import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jetspec.config.model import Config
from jetspec.config.opening import decode_text, read_small, refuse
from jetspec.config.spellings import show
from jetspec.config.syntax import Key, describe_error, find_line, parse_toml
from jetspec.reasons import Finding, Reason, Refusal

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
