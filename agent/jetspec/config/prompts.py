"""Read the operator's prompts, and keep a fixed sample of them."""

import hashlib
import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from jetspec.config.files import open_regular, open_text, refuse
from jetspec.config.formats import Format, Unreadable, open_records
from jetspec.config.records import Leftovers, Prompt, Unsendable, list_prompts
from jetspec.tuning import digest

MAX_BYTES = 64 << 20
SAMPLE_SIZE = 64
_SAMPLE_BYTES = 4 << 20
_LEAST_SAMPLED = 4
"""However large they are."""

_MAX_REQUEST_BYTES = 512 << 10
_REQUEST_WEIGHT = 4
"""Tools and schemas take many times their size once parsed, unlike a text or an image."""

_ENOUGH_TEXTS = 12
"""As many different prompts as the benchmark times."""

_OTHER_FORMATS = (".yaml", ".yml", ".toml", ".xlsx", ".parquet", ".gz", ".zip")
_FORMATS = (
    'Write one JSON object a line, with "messages" or "prompt"; or plain text, one prompt a line, '
    "in a .txt file; or a .csv file with a prompt column."
)
_FIX = "Correct prompts under [workload], or remove it to use the built-in set."
_UNDECODED = re.compile("[\udc80-\udcff]")
"""What surrogateescape leaves of another encoding, which spoils more than one record."""

_CANONICAL = json.JSONEncoder(sort_keys=True, ensure_ascii=False, allow_nan=False)


class Lengths(NamedTuple):
    """In characters of text, over the whole file."""

    shortest: int
    mean: int
    longest: int


@dataclass(frozen=True)
class PromptSet:
    prompts: tuple[Prompt, ...]
    digest: str
    """Of the sample's messages and labels: format, order and repeats do not change it."""

    fields_digest: str
    """Of their request fields; empty if they have none."""

    total: int
    lengths: Lengths
    format: Format = field(compare=False)
    notes: list[str] = field(compare=False)
    left: Leftovers = field(compare=False)


def hash_prompts_file(path: Path) -> str:
    """Hash all that a sample depends on: the file's bytes, and the suffix that sets its format."""
    hashed = hashlib.sha256(path.suffix.lower().encode())
    with open_regular(path, MAX_BYTES, _FIX) as file:
        while chunk := file.read(1 << 20):
            hashed.update(chunk)
    return hashed.hexdigest()


def read_prompts(path: str | Path) -> PromptSet:
    path = Path(path)
    with open_regular(path, MAX_BYTES, _FIX) as raw, open_text(raw, "surrogateescape") as file:
        try:
            if path.suffix.lower() in _OTHER_FORMATS:
                raise refuse(f"{path} is not JSON, plain text or CSV.", _FORMATS)
            if "\0" in file.read(4096):
                raise refuse(f"{path} holds a zero byte, so it is damaged or not text.", _FORMATS)
            return _draw_sample(file, path)
        except Unreadable as bad:
            raise refuse(f"{path}, line {bad.line} {bad}.", bad.hint) from None
        except UnicodeError:
            raise refuse(f"{path} is not UTF-8 or UTF-16 text.", "Save it as UTF-8.") from None


def _draw_sample(file: TextIO, path: Path) -> PromptSet:
    sample, left = _Sample(), Leftovers()
    notes: list[str] = []
    file_format, records = open_records(file, path.suffix.lower(), notes)
    for line, record in records:
        for prompt in list_prompts(record, left):
            if cause := (sample.add(prompt, line) if isinstance(prompt, Prompt) else prompt):
                left.add_record(line, cause)
        del record  # Or two large ones would be in memory at once.
    if not sample.total:
        causes = [f": line {line} {cause}" for cause, (line, _) in left.skipped.items()]
        raise refuse(f"{path} holds no prompt{''.join(causes[:1])}.", _FORMATS)
    repeats = max(sample.repeats.values())
    if len(sample.repeats) < _ENOUGH_TEXTS and repeats >= max(20, 0.9 * sample.total):
        message = f"{path} has one text in {repeats} of its {sample.total} records."
        hint = "If that is a placeholder, fill the data set in. If clients send it, keep one copy."
        raise refuse(message, hint)
    return sample.finish(file_format, notes + left.list_notes(), left)


class _Sample:
    """The prompts with the lowest hashes: a fair draw that no reordering of the file changes."""

    def __init__(self) -> None:
        self.total = 0
        self.repeats: Counter[int] = Counter()
        """How often each text occurs, counted until there are enough different ones."""

        self._shortest, self._longest, self._characters = MAX_BYTES, 0, 0
        self._kept: dict[bytes, tuple[bytes, bytes]] = {}
        self._ceiling = b"\xff" * 33

    def add(self, prompt: Prompt, line: int) -> Unsendable | None:
        """Offer a prompt to the sample, or return why it cannot be sent."""
        try:
            messages = _CANONICAL.encode(prompt.messages).encode()
            request = _CANONICAL.encode(prompt.request).encode()
        except ValueError as error:
            if isinstance(error, UnicodeEncodeError) and _UNDECODED.match(
                error.object, error.start
            ):
                raise Unreadable(line, "is not UTF-8 text", "Save it as UTF-8.") from None
            return Unsendable("holds NaN, Infinity or half a character, which JSON cannot")
        if len(request) > _MAX_REQUEST_BYTES:
            return Unsendable(f"has over {_MAX_REQUEST_BYTES >> 10} KiB of request fields")
        self.total += 1
        length = sum(_count_characters(message["content"]) for message in prompt.messages)
        self._shortest, self._longest = min(self._shortest, length), max(self._longest, length)
        self._characters += length
        if len(self.repeats) < _ENOUGH_TEXTS:
            self.repeats[hash(messages)] += 1
        data = b"[%s, %s]" % (messages, _CANONICAL.encode(prompt.kind).encode())
        if (rank := hashlib.sha256(data).digest()) < self._ceiling:
            # Of a prompt's repeats, the same one counts in any order.
            self._kept[rank] = min((data, request), self._kept.get(rank, (data, request)))
            while len(self._kept) > SAMPLE_SIZE or self._is_too_large():
                self._ceiling = max(self._kept)
                del self._kept[self._ceiling]
        return None

    def _is_too_large(self) -> bool:
        size = sum(
            len(data) + _REQUEST_WEIGHT * len(request) for data, request in self._kept.values()
        )
        return len(self._kept) > _LEAST_SAMPLED and size > _SAMPLE_BYTES

    def finish(self, file_format: Format, notes: list[str], left: Leftovers) -> PromptSet:
        prompts: dict[str, Prompt] = {}
        for rank in sorted(self._kept):
            (messages, kind), request = map(json.loads, self._kept.pop(rank))
            # One text under several labels is still one prompt.
            if all(each.messages != tuple(messages) for each in prompts.values()):
                prompts[rank.hex()] = Prompt(tuple(messages), kind, request)
        requests = [each.request for each in prompts.values()]
        digests = digest(list(prompts)), digest(requests) if any(requests) else ""
        lengths = Lengths(self._shortest, round(self._characters / self.total), self._longest)
        return PromptSet(
            tuple(prompts.values()), *digests, self.total, lengths, file_format, notes, left
        )


def _count_characters(content: Any) -> int:
    if isinstance(content, list):
        return sum(len(str(part.get("text", ""))) for part in content if isinstance(part, dict))
    return len(content) if isinstance(content, str) else 0
