"""`jetspec config`: print the effective settings, as TOML that reads back the same."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import tomli_w
from pydantic import BaseModel

from jetspec.command.redact import mask_urls
from jetspec.config.load import read_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the settings as JSON")


def run(args: argparse.Namespace) -> int:
    path = args.locations.config
    config = read_config(path)
    models = tuple(mask_urls(model) for model in config.speculation.model)
    if models != config.speculation.model:
        speculation = config.speculation.model_copy(update={"model": models})
        config = config.model_copy(update={"speculation": speculation})
    if args.json:
        print(config.model_dump_json(indent=2))
    else:
        print(f"# {json.dumps(str(path))}, with defaults filled in. Durations are in seconds.")
        print("\n".join(_write_table(config)))
    return 0


def _write_table(table: BaseModel) -> Iterator[str]:
    for key, value in table:
        if isinstance(value, BaseModel):
            yield f"\n[{key}]"
            yield from _write_table(value)
        elif value is None or value in ((), {}):
            yield f"# {key} is not set"
        else:
            line = f"{key} = {_write_value(value)}"
            yield line if key in table.model_fields_set else f"{line:<32}  # default"


def _write_value(value: Any) -> str:
    """On one line, which tomli-w does not offer for tables and arrays."""
    if isinstance(value, dict):
        pairs = (f"{_write_value(key)} = {_write_value(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_write_value, value))}]"
    return tomli_w.dumps({"v": value}).removeprefix("v = ").rstrip("\n")
