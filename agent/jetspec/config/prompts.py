"""Read the operator's prompts, and keep a fixed sample of them."""

import hashlib
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from jetspec.config.model import Prompt
from jetspec.config.opening import detect_encoding, open_regular, refuse
from jetspec.config.records import BadRecord, stream_json, stream_lines
from jetspec.tuning import digest

MAX_BYTES = 64 << 20
SAMPLE_SIZE = 64
_SAMPLE_BYTES = 4 << 20
_FORMATS = 'Write one JSON object a line, with "messages" or "prompt", or plain text, one a line.'
_OTHER_FORMATS = (".csv", ".tsv", ".yaml", ".yml", ".toml", ".xlsx", ".parquet", ".gz", ".zip")
_STARTS_AS_JSON = re.compile(r"""[\s\ufeff]*(```json|\{\s*["'\u201c]|\[\s*[\[\]{"\u201c])""")
_TEXT_KEYS = ("prompt", "instruction", "question", "text")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant"),
    **{role: role for role in ("system", "developer", "tool")},
}


@dataclass(frozen=True)
class PromptSet:
    prompts: tuple[Prompt, ...]
    digest: str
    """Of the sample alone: format, order and repeats do not change it."""

    total: int


def read_prompts(path: str | Path) -> PromptSet:
    path = Path(path)
    sample = _Sample()
    fix = "Correct prompts under [workload], or remove it to use the built-in set."
    with open_regular(path, MAX_BYTES, fix) as raw:
        head = raw.read(4096) or b""
        raw.seek(0)
        encoding = detect_encoding(head)
        start = head.decode(encoding, errors="replace")
        if path.suffix.lower() in _OTHER_FORMATS or "\0" in start:
            raise refuse(f"{path} is neither JSON nor plain text.", _FORMATS)
        errors = "surrogateescape" if encoding == "utf-8-sig" else "replace"
        with io.TextIOWrapper(raw, encoding, errors) as file:
            is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
            _fill_sample(sample, file, path, is_json or bool(_STARTS_AS_JSON.match(start)))
    if not sample.total:
        raise refuse(f"{path} holds no prompt.", _FORMATS)
    return sample.finish()


class _Sample:
    """The prompts with the lowest hashes: a fair draw that no reordering of the file changes."""

    def __init__(self) -> None:
        self.total = 0
        self._kept: dict[bytes, bytes] = {}
        self._ceiling = b"\xff" * 33

    def add(self, prompt: Prompt) -> None:
        self.total += 1
        data = _CANONICAL.encode([prompt.messages, prompt.kind]).encode()
        if (rank := hashlib.sha256(data).digest()) >= self._ceiling or rank in self._kept:
            return
        self._kept[rank] = data
        while len(self._kept) > SAMPLE_SIZE or sum(map(len, self._kept.values())) > _SAMPLE_BYTES:
            self._ceiling = max(self._kept)
            del self._kept[self._ceiling]

    def finish(self) -> PromptSet:
        ranks = sorted(self._kept)
        rows = (json.loads(self._kept[rank]) for rank in ranks)
        prompts = tuple(Prompt(tuple(messages), kind) for messages, kind in rows)
        return PromptSet(prompts, digest([rank.hex() for rank in ranks]), self.total)


_CANONICAL = json.JSONEncoder(sort_keys=True, ensure_ascii=False, allow_nan=False)


def _fill_sample(sample: _Sample, file: TextIO, path: Path, is_json: bool) -> None:
    line = 0
    try:
        for line, record in stream_json(file) if is_json else stream_lines(file):  # noqa: B007
            for prompt in _list_prompts(record):
                sample.add(prompt)
    except BadRecord as bad:
        raise refuse(f"{path}, line {bad.line or line} {bad}.", bad.hint) from None
    except UnicodeError:
        raise refuse(f"{path}, line {line} is not UTF-8 text.", "Save it as UTF-8.") from None
    except (ValueError, RecursionError):
        raise refuse(f"{path}, line {line} cannot be sent as JSON.", _FORMATS) from None


def _list_prompts(record: Any) -> Iterator[Prompt]:
    if isinstance(record, str):
        if record.strip():
            yield Prompt(({"role": "user", "content": record.strip()},))
        return
    if isinstance(record, list):
        record = {"messages": record}
    if not isinstance(record, dict):
        raise BadRecord("is neither text nor an object", _FORMATS)
    fields = {key.strip().lower(): value for key, value in record.items() if value is not None}
    if isinstance(body := fields.get("body"), dict):  # A request in OpenAI's batch format.
        yield from _list_prompts(body)
    elif isinstance(inner := fields.get("prompts", fields.get("data")), list):
        for item in inner:
            yield from _list_prompts(item)
    elif messages := _read_messages(fields):
        yield Prompt(tuple(messages), _read_kind(fields.get("kind", "")))


def _read_kind(value: Any) -> str:
    """A label shows in status, so anything long enough to be private text is turned down."""
    label = "-".join(re.findall(r"\w+", unicodedata.normalize("NFKC", str(value)).lower()))
    if len(label) > 24:
        raise BadRecord('has a "kind" of over 24 characters', 'Use a short label, such as "code".')
    return label or "own"


def _read_messages(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """Empty for a record with nothing to ask, of which public data sets have a few."""
    turns = next((fields[k] for k in ("messages", "conversations") if k in fields), None)
    if turns is None:
        turns = next((fields[key] for key in _TEXT_KEYS if key in fields), None)
    if isinstance(turns, str) and "messages" not in fields:
        if "instruction" in fields and isinstance(fields.get("input"), str):
            turns = f"{turns}\n\n{fields['input']}"
        turns = [{"role": "user", "content": turns}]
    if not isinstance(turns, list):
        raise BadRecord('has no "messages" list and no "prompt" text', _FORMATS)
    messages = [_read_turn(turn) for turn in turns]
    if isinstance(system := fields.get("system"), str) and system.strip():
        messages.insert(0, {"role": "system", "content": system.strip()})
    # The recorded answer is what the server is to write, so the prompt ends before it.
    while messages and not (messages[-1]["role"] in ("user", "tool") and messages[-1]["content"]):
        messages.pop()
    while messages and messages[0]["role"] == "assistant":
        messages.pop(0)
    return messages


def _read_turn(turn: Any) -> dict[str, Any]:
    hint = 'Write each as {"role": "user", "content": "..."}.'
    if not isinstance(turn, dict):
        raise BadRecord("has a message that is not an object", hint)
    role = _ROLES.get(str(turn.get("role", turn.get("from"))).strip().lower())
    if role is None:
        raise BadRecord("has a message whose role is not system, user, assistant or tool", hint)
    content = turn.get("content", turn.get("value"))
    if not isinstance(content, str | list) and not turn.get("tool_calls"):
        raise BadRecord("has a message with no content", hint)
    rest = {key: turn[key] for key in ("name", "tool_calls", "tool_call_id") if turn.get(key)}
    content = content.strip() if isinstance(content, str) else content
    return {"role": role, "content": content, **rest}
