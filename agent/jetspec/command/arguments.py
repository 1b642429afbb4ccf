"""Read vLLM's own arguments the way its parser does, in every spelling."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from jetspec.command.unit import Unmanageable
from jetspec.command.words import Word, make_word
from jetspec.core.rules.guards import find_clashing_field
from jetspec.core.verdict.flaws import read_object

SPECULATIVE = "--speculative-config"
SHARE = "--gpu-memory-utilization"

_ALIASES = {"-sc": SPECULATIVE, "--device-memory-utilization": SHARE}
# argparse takes any unambiguous start of a name.
_SHORTEST_PREFIXES = {
    SPECULATIVE: "--specu",
    SHARE: "--gpu",
    "--device-memory-utilization": "--device-m",
    "--max-model-len": "--max-mod",
    "--api-key": "--api-k",
    "--download-dir": "--down",
}
# Flags that each set one key of the speculative config.
_KEY_FLAGS = {
    "--spec-method": "method",
    "--spec-model": "model",
    "--spec-tokens": "num_speculative_tokens",
    "--speculative-model": "model",
    "--num-speculative-tokens": "num_speculative_tokens",
    "--speculative-draft-tensor-parallel-size": "draft_tensor_parallel_size",
    "--speculative-max-model-len": "max_model_len",
    "--speculative-model-quantization": "quantization",
    "--speculative-disable-by-batch-size": "disable_by_batch_size",
    "--ngram-prompt-lookup-max": "prompt_lookup_max",
    "--ngram-prompt-lookup-min": "prompt_lookup_min",
}
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


@dataclass(frozen=True)
class Flag:
    """One of vLLM's flags, with its values."""

    name: str
    """The usual spelling; empty for the words before the first flag."""

    keys: tuple[str, ...] = ()
    """What follows the dots in `--speculative-config.method`."""

    values: tuple[str, ...] = field(default=(), repr=False)
    words: tuple[Word, ...] = field(default=(), repr=False)
    """The flag and its first value; none if it is from the --config file."""

    @property
    def speculates(self) -> bool:
        return self.name == SPECULATIVE or self.name in _KEY_FLAGS

    @property
    def yields_to_later(self) -> bool:
        """Whether a later plain flag replaces it; vLLM applies dotted and one-key flags last."""
        return not self.keys and self.name not in _KEY_FLAGS


def parse_flags(words: Sequence[Word]) -> list[Flag]:
    """Group vLLM's arguments into flags. The first, with no name, holds the positional ones."""
    groups: list[list[Word]] = [[make_word("")]]
    for word in words:
        if word.text == "--":
            raise Unmanageable(
                "vLLM's arguments hold `--`, after which no flag counts.", "Remove the `--`."
            )
        if re.match(r"--?[A-Za-z][^\s=]*(=|\Z)", word.text):
            groups.append([])
        groups[-1].append(word)
    flags = []
    for first, *rest in groups:
        spelling, equals, value = first.text.partition("=")
        name, *keys = spelling.split(".")
        values = [value] * bool(equals) + [word.text for word in rest]
        own = (first,) if equals else (first, *rest[:1])
        flags.append(Flag(_normalize(name), tuple(keys), tuple(values), own))
    return flags


def parse_config_file(path: str, text: str) -> list[Flag]:
    """Read the flags that a --config file sets."""
    try:
        document = yaml.safe_load(text) or {}
    except (yaml.YAMLError, ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise Unmanageable(
            f"vLLM's --config file {path} is not a YAML mapping.",
            "Correct it: vLLM would not start again with it either.",
        )
    flags = []
    for key, value in document.items():
        name, *keys = f"--{key}".split(".")
        items = [] if value is True else value if isinstance(value, list) else [value]
        values = [json.dumps(v, default=str) if isinstance(v, dict) else str(v) for v in items]
        if value is not False:
            flags.append(Flag(_normalize(name), tuple(keys), tuple(values)))
    return flags


def has_flag(flags: Iterable[Flag], *names: str) -> bool:
    return any(flag.name in names for flag in flags)


def find_flag(flags: Sequence[Flag], name: str) -> str | None:
    """Return a flag's value. Of several, the last wins."""
    values = [flag.values for flag in flags if flag.name == name and not flag.keys]
    return values[-1][0] if values and values[-1] else None


def read_speculation(flags: Sequence[Flag]) -> dict[str, Any] | None:
    """Return the speculative config that the flags add up to, or None."""
    for flag in flags:
        if flag.speculates and not flag.values:
            raise Unmanageable(
                f"The unit's {flag.name} has no value.", "Give it one, or remove it."
            )
    config = _merge_dotted(flag for flag in flags if flag.name == SPECULATIVE and flag.keys)
    config = config or _parse_json(find_flag(flags, SPECULATIVE))
    for name, key in _KEY_FLAGS.items():
        value = find_flag(flags, name)
        if value == "[ngram]":
            config["method"] = "ngram"
        elif value not in (None, "", "None"):
            config[key] = int(value) if value.isdecimal() and key != "model" else value
    return config or None


def has_default_min_p(flags: Sequence[Flag]) -> bool:
    """Whether a request that sets no sampling of its own gets a min_p."""
    name = "--override-generation-config"
    config = _merge_dotted(f for f in flags if f.name == name and f.keys and f.values)
    config = config or read_object(find_flag(flags, name) or "") or {}
    return find_clashing_field(config) == "min_p"


def read_share(flags: Sequence[Flag]) -> float | None:
    if not has_flag(flags, SHARE):
        return None
    text = find_flag(flags, SHARE) or ""
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    if not 0 < share <= 1:
        raise Unmanageable(
            f"The unit's {SHARE} is {text!r}, not a number above 0 and at most 1.",
            "Correct it, or the variable that it comes from.",
        )
    return share


def read_port(flags: Sequence[Flag]) -> int:
    text = (find_flag(flags, "--port") or "") if has_flag(flags, "--port") else "8000"
    if not re.fullmatch(r"\s*[0-9]{1,5}\s*", text) or int(text) > 65535:
        raise Unmanageable(
            f"The unit's --port is {text!r}, not a port number.",
            "Correct it, or the variable that it comes from.",
        )
    return int(text)


def read_size(flags: Sequence[Flag], name: str) -> int | None:
    """Return a count such as 8192 or 8K; None if the flag is absent, `auto` or -1."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?)([kKmM]?)", find_flag(flags, name) or "")
    return int(float(match[1]) * _MULTIPLIERS[match[2]]) if match else None


def read_model(flags: Sequence[Flag]) -> str | None:
    return find_flag(flags, "") or find_flag(flags, "--model")


def _normalize(name: str) -> str:
    name = name.replace("_", "-")
    for full, shortest in _SHORTEST_PREFIXES.items():
        if full.startswith(name) and name.startswith(shortest):
            name = full
    return _ALIASES.get(name, name)


def _parse_json(text: str | None) -> dict[str, Any]:
    if text is None or text in ("", "None", "null"):
        return {}
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise Unmanageable(
            f"The unit's {SPECULATIVE} arrives as {text[:80]!r}, which is not a JSON object.",
            "Put single quotes around the JSON; systemd and shells remove bare double quotes.",
        )
    return value


def _merge_dotted(flags: Iterable[Flag]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for flag in flags:
        *parents, key = flag.keys
        target = config
        for parent in parents:
            if not isinstance(target.get(parent), dict):
                target[parent] = {}
            target = target[parent]
        if key.endswith("+"):
            target[key[:-1]] = [*target.get(key[:-1], ()), *flag.values[0].split(",")]
            continue
        try:
            target[key] = json.loads(flag.values[0])
        except (ValueError, RecursionError):
            target[key] = flag.values[0]
    return config
