"""Parse vLLM's command line the way vLLM does."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Given = dict[str, list[str]]

_ALIASES = {
    "-sc": "--speculative-config",
    "--device-memory-utilization": "--gpu-memory-utilization",
}
_SHORTHANDS = {
    "--spec-method": "method",
    "--spec-model": "model",
    "--spec-tokens": "num_speculative_tokens",
}
_LEGACY = {"--speculative-model": "model", "--num-speculative-tokens": "num_speculative_tokens"}
_SPECULATION = {"--speculative-config", *_SHORTHANDS}
_SPEC_METRICS = "--per-request-spec-decode-metrics"
_LISTS = {"--served-model-name", "--api-key", "--lora-modules", "--cudagraph-capture-sizes"}
_SWITCH = re.compile(
    r"--(enable-|disable-|no-|skip-|trust-|enforce-|async-scheduling|language-model-only|headless)"
)
_FLAG = re.compile(r"--?[A-Za-z]")
_UNITS = {"k": 1000, "m": 1000**2, "g": 1000**3, "K": 1024, "M": 1024**2, "G": 1024**3}


class UsageError(Exception):
    """A command line that argparse would reject."""


@dataclass(frozen=True)
class Flags:
    model: str
    names: tuple[str, ...]
    host: str
    port: int
    share: float | None
    max_model_len: int
    max_num_seqs: int | None
    max_num_batched_tokens: int | None
    async_scheduling: bool
    kv_cache_bytes: int | None
    speculative: dict[str, Any] | None
    api_keys: tuple[str, ...]
    loras: dict[str, str]
    tools: bool
    chat_template: bool
    log_stats: bool
    prefix_caching: bool
    token_details: bool
    spec_metrics: bool
    max_queued: int | None
    keep_alive_seconds: float | None
    sampling: dict[str, Any]


def parse_flags(argv: Sequence[str], environ: Mapping[str, str], version: Sequence[int]) -> Flags:
    given, positional = _split(argv[1:] if argv and argv[0] == "serve" else argv)
    if "--config" in given:
        given = {**_read_config(given["--config"][0]), **given}
    known = _SPECULATION | set(_LEGACY) if tuple(version) < (0, 9) else _SPECULATION
    if tuple(version) >= (0, 32):
        known = known | {_SPEC_METRICS}
    strays = positional[1:] + [
        " ".join([name, *values])
        for name, values in given.items()
        if "spec" in name.split(".")[0].replace("special", "") and name.split(".")[0] not in known
    ]
    if strays:
        raise UsageError(f"unrecognized arguments: {' '.join(strays)}")
    model = (positional or given.get("--model") or ["Qwen/Qwen3-0.6B"])[0]
    key = environ.get("VLLM_API_KEY")
    return Flags(
        model=model,
        names=tuple(given.get("--served-model-name", [model])),
        # vLLM listens on every address by default; a simulator has no business there.
        host=_value(given, "--host", str) or "127.0.0.1",
        port=_value(given, "--port", int) or 8000,
        share=_value(given, "--gpu-memory-utilization", float),
        max_model_len=_value(given, "--max-model-len", _size) or 8192,
        max_num_seqs=_value(given, "--max-num-seqs", int),
        max_num_batched_tokens=_value(given, "--max-num-batched-tokens", _size),
        async_scheduling="--async-scheduling" in given,
        kv_cache_bytes=_value(given, "--kv-cache-memory-bytes", _size),
        speculative=_speculative_config(given, model),
        api_keys=tuple(given.get("--api-key", [key] if key else [])),
        loras=dict(_lora(module) for module in given.get("--lora-modules", [])),
        tools="--enable-auto-tool-choice" in given and "--tool-call-parser" in given,
        chat_template="--chat-template" in given,
        log_stats="--disable-log-stats" not in given,
        prefix_caching="--no-enable-prefix-caching" not in given,
        token_details="--enable-prompt-tokens-details" in given,
        spec_metrics=bool(_value(given, _SPEC_METRICS, _is_metrics_on)),
        max_queued=_value(given, "--max-num-queued-reqs", int),
        keep_alive_seconds=_value(given, "--sse-keep-alive-interval", float),
        sampling=_value(given, "--override-generation-config", json.loads) or {},
    )


def _canonical(flag: str) -> str:
    name, dot, key = flag.partition(".")
    name = name.replace("_", "-")
    return _ALIASES.get(name, name) + dot + key


def _split(argv: Sequence[str]) -> tuple[Given, list[str]]:
    """Return the flags with their values, and the other words. The last repeat of a flag wins."""
    given: Given = {}
    positional = []
    words = list(argv)
    while words:
        word = words.pop(0)
        if not _FLAG.match(word):
            positional.append(word)
            continue
        flag, equals, value = word.partition("=")
        name = _canonical(flag)
        values = [value] if equals else []
        takes_more = not equals and not _SWITCH.match(name)
        while takes_more and words and not _FLAG.match(words[0]):
            values.append(words.pop(0))
            takes_more = name in _LISTS
        if not values and name.startswith("--") and not _SWITCH.match(name) and _needs_value(name):
            raise UsageError(f"argument {name}: expected one argument")
        given[name] = values
    return given, positional


def _needs_value(name: str) -> bool:
    return name in _LISTS or name.startswith(("--spec", "--num-", "--config", "--model"))


def _read_config(path: str) -> Given:
    import yaml

    try:
        document = yaml.safe_load(Path(path).read_text()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Unable to read the config file at {path}: {error}") from error
    if not isinstance(document, dict):
        raise UsageError(f"The config file at {path} is not a mapping.")
    given: Given = {}
    for key, value in document.items():
        name = _canonical(f"--{key}")
        if isinstance(value, list):
            given[name] = [str(item) for item in value]
        elif isinstance(value, dict):
            given[name] = [json.dumps(value)]
        elif value is not False:
            given[name] = [] if value is True else [str(value)]
    return given


def _value(given: Given, name: str, convert: Callable[[str], T | None]) -> T | None:
    if name not in given:
        return None
    if not given[name]:
        raise UsageError(f"argument {name}: expected one argument")
    try:
        return convert(given[name][0])
    except ValueError as error:
        raise UsageError(
            f"argument {name}: Value {given[name][0]} cannot be converted to {convert}."
        ) from error


def _size(text: str) -> int | None:
    if text in ("auto", "-1"):
        return None
    return int(float(text[:-1]) * _UNITS[text[-1]]) if text[-1:] in _UNITS else int(text)


def _is_metrics_on(level: str) -> bool:
    if level not in ("none", "summary", "detailed"):
        raise UsageError(f"argument {_SPEC_METRICS}: invalid choice: {level!r}")
    return level != "none"


def _lora(module: str) -> tuple[str, str]:
    name, equals, path = module.partition("=")
    if equals and not module.startswith("{"):
        return name, path
    try:
        fields = json.loads(module)
        return fields["name"], fields["path"]
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"Invalid JSON format for --lora-modules: {module}") from error


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _speculative_config(given: Given, model: str) -> dict[str, Any] | None:
    dotted = {
        name.partition(".")[2]: _json_or_text(values[0])
        for name, values in given.items()
        if name.startswith("--speculative-config.")
    }
    # vLLM gathers dotted keys into one flag at the end of the line, so they replace the JSON.
    config = dotted or _value(given, "--speculative-config", _json_object)
    for name, key in {**_SHORTHANDS, **_LEGACY}.items():
        if name not in given:
            continue
        if config and key in config:
            raise UsageError(f"{name} and --speculative-config['{key}'] are mutually exclusive")
        config = {**(config or {}), key: _json_or_text(given[name][0])}
    if config is None and "-speculator." in model:
        return {"method": model.rpartition(".")[2], "model": model, "num_speculative_tokens": 3}
    return config


def _json_object(text: str) -> dict[str, Any] | None:
    value = None if text in ("", "None") else json.loads(text)
    if value is not None and not isinstance(value, dict):
        raise ValueError(text)
    return value
