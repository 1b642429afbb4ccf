"""Read a catalogue of drafts: the one that ships, or one of the operator's in catalogue.d."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from jetspec.config import values
from jetspec.config.files import decode_text, read_small, refuse
from jetspec.config.load import describe_error, parse_toml
from jetspec.config.model import KNOWN_METHODS, Text, free_table, whole_number
from jetspec.config.values import BadValue, show
from jetspec.tuning import loads_weights

_METHODS = [each for each in KNOWN_METHODS if each != "auto" and loads_weights(each)]
_NOT_IN_EXTRA = dict.fromkeys(
    ("method", "model", "num_speculative_tokens"), "Set it in the entry itself."
)


def _parse_model(value: object) -> str:
    models = values.parse_models(value)
    if len(models) != 1:
        raise BadValue("must be one repo id or path", "Give each draft an entry of its own.")
    return models[0]


def _parse_targets(value: object) -> tuple[str, ...]:
    names = tuple(map(values.parse_text, value if isinstance(value, list) else [value]))
    if not names or not all(re.fullmatch(r"[\w./:+@ -]*[^\W_][\w./:+@ -]*", n) for n in names):
        raise BadValue("must name the served models", 'List them, as in ["Qwen3-8B", "/model"].')
    return names


def _parse_release(value: object) -> str:
    # As a TOML number, 0.30 would arrive as 0.3.
    if not (isinstance(value, str) and re.fullmatch(r"v?\d+\.\d+(\.\d+)?", value.strip())):
        raise BadValue(f"cannot be {show(value)}", 'Write it in quotes, as in "0.28".')
    return value.strip()


class Draft(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    targets: Annotated[tuple[str, ...], BeforeValidator(_parse_targets)]
    model: Annotated[str, BeforeValidator(_parse_model)] | None = None
    num_speculative_tokens: Annotated[int, whole_number(1, 64)] | None = None
    extra: Annotated[dict[str, Any], free_table(_NOT_IN_EXTRA)] = {}
    min_vllm_version: Annotated[str, BeforeValidator(_parse_release)] | None = None
    rank: Annotated[int, whole_number(1, 9)] | None = None
    source: Text | None = None


def read_drafts(path: Path) -> list[tuple[str, Draft]]:
    text = decode_text(read_small(path, fix="Remove the link, or put the file back."))
    return parse_drafts(parse_toml(text, path), path)


def parse_drafts(tables: dict[str, Any], path: Path) -> list[tuple[str, Draft]]:
    """Return each draft with its method."""
    drafts = []
    for name, rows in tables.items():
        method = _parse_method(name, path)
        for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
            place = f"{path}, entry {number} of [[{method}]]"
            try:
                draft = Draft.model_validate(row)
            except ValidationError as error:
                # A misspelt key is also a missing one, and says more.
                first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
                _, problem, hint = describe_error(first, Draft)
                raise refuse(f"{place}: {problem}", hint) from None
            if draft.model is None and method != "mtp":
                raise refuse(f"{place}: model is missing.", "Name the draft's repo id or path.")
            drafts.append((method, draft))
    return drafts


def _parse_method(name: str, path: Path) -> str:
    try:
        if (method := values.parse_method(name)) in _METHODS:
            return method
    except BadValue:
        pass
    hint = f"Begin each entry with its method, as in [[eagle3]]: {', '.join(_METHODS)}."
    raise refuse(f"{path}: {show(name)} is not a method that takes a draft.", hint)
