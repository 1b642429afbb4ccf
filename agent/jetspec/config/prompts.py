"""Read the operator's prompts, and keep a fixed sample of them."""

import hashlib
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from jetspec.config.fields import FORMATS, Leftovers, list_prompts
from jetspec.config.layout import HEAD, Format, Layout, find_layout
from jetspec.config.model import Prompt
from jetspec.config.opening import detect_encoding, open_regular, refuse
from jetspec.config.records import BadRecord, stream_json, stream_lines, stream_separated
from jetspec.config.request_log import stream_requests
from jetspec.tuning import digest

MAX_BYTES = 64 << 20
SAMPLE_SIZE = 64
_SAMPLE_BYTES = 4 << 20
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
    """Of the sample alone: format, order and repeats do not change it."""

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
        encoding = detect_encoding(head)
        start = head.decode(encoding, errors="replace")
        if path.suffix.lower() in _OTHER_FORMATS or "\0" in start:
            raise refuse(f"{path} is neither JSON nor plain text.", FORMATS)
        errors = "surrogateescape" if encoding == "utf-8-sig" else "replace"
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
        self._ceiling = b"\xff" * 33

    def add(self, prompt: Prompt) -> None:
        self.total += 1
        length = sum(_count_characters(message["content"]) for message in prompt.messages)
        self._shortest, self._longest = min(self._shortest, length), max(self._longest, length)
        self._characters += length
        data = _CANONICAL.encode([prompt.messages, prompt.kind]).encode()
        if (rank := hashlib.sha256(data).digest()) >= self._ceiling or rank in self._kept:
            return
        self._kept[rank] = data
        while len(self._kept) > SAMPLE_SIZE or sum(map(len, self._kept.values())) > _SAMPLE_BYTES:
            self._ceiling = max(self._kept)
            del self._kept[self._ceiling]

    def finish(self, layout: Layout, left: Leftovers) -> PromptSet:
        ranks = sorted(self._kept)
        rows = (json.loads(self._kept[rank]) for rank in ranks)
        prompts = tuple(Prompt(tuple(messages), kind) for messages, kind in rows)
        lengths = Lengths(self._shortest, round(self._characters / self.total), self._longest)
        named = digest([rank.hex() for rank in ranks])
        return PromptSet(prompts, named, self.total, lengths, layout, left)


_CANONICAL = json.JSONEncoder(sort_keys=True, ensure_ascii=False, allow_nan=False)


def _count_characters(content: Any) -> int:
    if isinstance(content, list):
        return sum(len(str(part.get("text", ""))) for part in content if isinstance(part, dict))
    return len(content) if isinstance(content, str) else 0
