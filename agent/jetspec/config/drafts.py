"""Read a catalogue of drafts: the one that ships, or one of the operator's in catalogue.d."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from jetspec.config import spellings
from jetspec.config.file import MAX_BYTES
from jetspec.config.model import KNOWN_METHODS, Speculation, Text
from jetspec.config.opening import decode_text, open_regular, refuse
from jetspec.config.spellings import BadValue, show
from jetspec.config.syntax import parse_toml
from jetspec.reasons import Refusal
from jetspec.tuning import loads_weights

_METHODS = [each for each in KNOWN_METHODS if each != "auto" and loads_weights(each)]


def _parse_model(value: object) -> str:
    models = spellings.parse_models(value)
    if len(models) != 1:
        raise BadValue("must be one repo id or path", "Give each draft an entry of its own.")
    return models[0]


def _parse_targets(value: object) -> tuple[str, ...]:
    names = tuple(map(spellings.parse_text, value if isinstance(value, list) else [value]))
    if not names or not all(re.fullmatch(r"[\w./:+@ -]*[^\W_][\w./:+@ -]*", n) for n in names):
        raise BadValue("must name the served models", 'List them, as in ["Qwen3-8B", "/model"].')
    return names


def _parse_release(value: object) -> str:
    # As a TOML number, 0.30 would arrive as 0.3.
    if not (isinstance(value, str) and re.fullmatch(r"v?\d+\.\d+(\.\d+)?", value.strip())):
        raise BadValue(f"cannot be {show(value)}", 'Write it in quotes, as in "0.28".')
    return value.strip()


def _parse_extra(value: object) -> dict[str, Any]:
    try:
        return Speculation.model_validate({"extra": value}).extra
    except ValidationError as error:
        bad = error.errors()[0]["ctx"]["error"]
        hint = "Set it in the entry itself." if "set by jetspec" in str(bad) else bad.hint
        raise BadValue(str(bad), hint, *bad.key) from None


def _count(high: int) -> BeforeValidator:
    return BeforeValidator(lambda value: spellings.parse_count(value, 1, high))


class Draft(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    targets: Annotated[tuple[str, ...], BeforeValidator(_parse_targets)]
    model: Annotated[str, BeforeValidator(_parse_model)] | None = None
    num_speculative_tokens: Annotated[int, _count(64)] | None = None
    extra: Annotated[dict[str, Any], BeforeValidator(_parse_extra)] = {}
    min_vllm_version: Annotated[str, BeforeValidator(_parse_release)] | None = None
    rank: Annotated[int, _count(9)] | None = None
    source: Text | None = None


def read_drafts(path: Path) -> list[tuple[str, Draft]]:
    with open_regular(path, MAX_BYTES, "Remove the link, or put the file back.") as file:
        text = decode_text(file.read(MAX_BYTES + 1) or b"")
    return parse_drafts(parse_toml(text, path), path)


def parse_drafts(tables: dict[str, Any], path: Path) -> list[tuple[str, Draft]]:
    """Each draft with its method."""
    drafts = []
    for name, rows in tables.items():
        method = _parse_method(name, path)
        for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
            place = f"{path}, entry {number} of [[{method}]]"
            try:
                draft = Draft.model_validate(row)
            except ValidationError as error:
                raise _explain(place, error) from None
            if "\ufffd" in f"{draft.model}{draft.targets}{draft.extra}":
                raise refuse(f"{place} is not UTF-8 text.", "Save the file as UTF-8.")
            if draft.model is None and method != "mtp":
                raise refuse(f"{place}: model is missing.", "Name the draft's repo id or path.")
            drafts.append((method, draft))
    return drafts


def _parse_method(name: str, path: Path) -> str:
    try:
        if (method := spellings.parse_method(name)) in _METHODS:
            return method
    except BadValue:
        pass
    hint = f"Begin each entry with its method, as in [[eagle3]]: {', '.join(_METHODS)}."
    raise refuse(f"{path}: {show(name)} is not a method that takes a draft.", hint)


def _explain(place: str, error: ValidationError) -> Refusal:
    # A misspelt key is also a missing one, and says more.
    first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
    key, keys = str(next(iter(first["loc"]), "")), f"The keys are {', '.join(Draft.model_fields)}."
    if isinstance(bad := first.get("ctx", {}).get("error"), BadValue):
        return refuse(f"{place}: {'.'.join((key, *bad.key))} {bad}.", bad.hint)
    if first["type"] == "extra_forbidden":
        return refuse(f"{place}: {show(key)} is not a known key.", keys)
    return refuse(f"{place}: {key} is missing." if key else f"{place} is not a table.", keys)
