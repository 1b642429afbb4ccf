"""Read the operator's prompts, and keep a fixed sample of them."""

import hashlib
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from jetspec.config.fields import FORMATS, Leftovers, Prompt, list_prompts
from jetspec.config.layout import HEAD, Format, Layout, find_layout
from jetspec.config.opening import open_regular, refuse
from jetspec.config.records import BadRecord, stream_json, stream_lines, stream_separated
from jetspec.config.request_log import stream_requests
from jetspec.tuning import digest

MAX_BYTES = 64 << 20
SAMPLE_SIZE = 64
_SAMPLE_BYTES = 4 << 20
_LEAST_SAMPLED = 4
"""However large they are."""

_OTHER_FORMATS = (".csv", ".tsv", ".yaml", ".yml", ".toml", ".xlsx", ".parquet", ".gz", ".zip")
_STREAMS: dict[Format, Callable[[TextIO], Iterator[tuple[int, Any]]]] = {
    "json": stream_json,
    "lines": stream_lines,
    "separated": stream_separated,
    "vllm-log": stream_requests,
}


class Lengths(NamedTuple):
    """In characters of text, over the whole file."""

    shortest: int
    mean: int
    longest: int


@dataclass(frozen=True)
class PromptSet:
    prompts: tuple[Prompt, ...]
    digest: str
    """Of the sample's messages alone: format, order and repeats do not change it."""

    fields_digest: str
    """Of their request fields; empty if they have none."""

    total: int
    lengths: Lengths
    layout: Layout = field(compare=False)
    left: Leftovers = field(compare=False)


def read_prompts(path: str | Path) -> PromptSet:
    path = Path(path)
    fix = "Correct prompts under [workload], or remove it to use the built-in set."
    with open_regular(path, MAX_BYTES, fix) as raw:
        head = raw.read(4096) or b""
        raw.seek(0)
        encoding = json.detect_encoding(head)
        start = head.decode(encoding, errors="replace")
        if path.suffix.lower() in _OTHER_FORMATS or "\0" in start:
            raise refuse(f"{path} is neither JSON nor plain text.", FORMATS)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        with io.TextIOWrapper(raw, encoding, errors) as file:
            return _read_file(file, path)


def _read_file(file: TextIO, path: Path) -> PromptSet:
    sample, left, line = _Sample(), Leftovers(), 0
    try:
        layout = find_layout(file.read(HEAD), path.suffix.lower())
        file.seek(0)
        for line, record in _STREAMS[layout.format](file):  # noqa: B007
            for prompt in list_prompts(record, left):
                sample.add(prompt)
    except BadRecord as bad:
        raise refuse(f"{path}, line {bad.line or line} {bad}.", bad.hint) from None
    except UnicodeError:
        raise refuse(f"{path}, line {line} is not UTF-8 text.", "Save it as UTF-8.") from None
    except (ValueError, RecursionError):
        raise refuse(f"{path}, line {line} cannot be sent as JSON.", FORMATS) from None
    if not sample.total:
        raise refuse(f"{path} holds no prompt.", FORMATS)
    return sample.finish(layout, left)


class _Sample:
    """The prompts with the lowest hashes: a fair draw that no reordering of the file changes."""

    def __init__(self) -> None:
        self.total = 0
        self._shortest, self._longest, self._characters = MAX_BYTES, 0, 0
        self._kept: dict[bytes, bytes] = {}
        self._requests: dict[bytes, str] = {}
        self._ceiling = b"\xff" * 33

    def add(self, prompt: Prompt) -> None:
        self.total += 1
        length = sum(_count_characters(message["content"]) for message in prompt.messages)
        self._shortest, self._longest = min(self._shortest, length), max(self._longest, length)
        self._characters += length
        data = _CANONICAL.encode([prompt.messages, prompt.kind]).encode()
        if (rank := hashlib.sha256(data).digest()) >= self._ceiling:
            return
        request = _CANONICAL.encode(prompt.request)
        # Of a prompt's repeats, the same one counts in any order.
        self._kept[rank], self._requests[rank] = (
            data,
            min(request, self._requests.get(rank, request)),
        )
        while len(self._kept) > SAMPLE_SIZE or self._is_too_large():
            self._ceiling = max(self._kept)
            del self._kept[self._ceiling], self._requests[self._ceiling]

    def _is_too_large(self) -> bool:
        size = sum(map(len, self._kept.values()))
        return len(self._kept) > _LEAST_SAMPLED and size > _SAMPLE_BYTES

    def finish(self, layout: Layout, left: Leftovers) -> PromptSet:
        ranks = sorted(self._kept)
        requests = [json.loads(self._requests[rank]) for rank in ranks]
        rows = zip((json.loads(self._kept.pop(rank)) for rank in ranks), requests, strict=True)
        prompts = tuple(Prompt(tuple(messages), kind, each) for (messages, kind), each in rows)
        lengths = Lengths(self._shortest, round(self._characters / self.total), self._longest)
        named = digest([rank.hex() for rank in ranks])
        fields = digest(requests) if any(requests) else ""
        return PromptSet(prompts, named, fields, self.total, lengths, layout, left)


_CANONICAL = json.JSONEncoder(sort_keys=True, ensure_ascii=False, allow_nan=False)


def _count_characters(content: Any) -> int:
    if isinstance(content, list):
        return sum(len(str(part.get("text", ""))) for part in content if isinstance(part, dict))
    return len(content) if isinstance(content, str) else 0
