"""The desired state in force: the last valid TOML file, with the prompts and key that it names."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from jetspec.core.desired import Desired, Prompt
from jetspec.core.reasons import Finding, Refusal
from jetspec.core.tuning import digest
from jetspec.desired.file import parse_desired, read_api_key, read_bytes
from jetspec.desired.prompts import read_prompts
from jetspec.host.locations import Locations
from jetspec.host.store import Corrupt, Store, TooNew

QUIET_SECONDS = 1.5
"""A burst of saves is one change, and a file is not read while it is being written."""


@dataclass(frozen=True)
class Wish:
    desired: Desired
    prompts: tuple[Prompt, ...] | None = None
    prompts_digest: str = ""


def read_wish(desired: Desired) -> Wish:
    if desired.workload.prompts is None:
        return Wish(desired)
    sample = read_prompts(desired.workload.prompts)
    return Wish(desired, sample.prompts, sample.digest)


def read_key(desired: Desired) -> str | None:
    path = desired.service.api_key_file
    return None if path is None else read_api_key(path)


class Wishes:
    def __init__(self, locations: Locations) -> None:
        self._path = locations.config
        self._store: Store[Wish] | None = Store(locations.state_dir / "desired.json", Wish)
        self._changed_at: float | None = None
        self._saved: Wish | None = None
        self.sha256: str | None = None
        self.digest = ""
        self.error: Finding | None = None
        self.api_key: str | None = None
        try:
            self._saved = self._store.load()
        except TooNew:
            self._store = None
        except Corrupt:
            with suppress(OSError):
                self._store.set_aside()
        self.wish = self._saved
        self._named = _list_named(self.wish.desired) if self.wish else []
        self._prompts_marks: object = None
        with suppress(Refusal):
            self.api_key = read_key(self.wish.desired) if self.wish else None

    @property
    def settling(self) -> bool:
        return self._changed_at is not None

    def list_paths(self) -> list[Path]:
        return [self._path, *self._named]

    def refresh(self, now: float, at_once: bool) -> None:
        data: bytes | Refusal
        try:
            data = read_bytes(self._path)
            self.sha256 = hashlib.sha256(data).hexdigest()
        except Refusal as refusal:
            data, self.sha256 = refusal, None
        seen = self._sign()
        if seen != self.digest:
            self.digest, self._changed_at = seen, now
        if at_once or (self._changed_at is not None and now - self._changed_at >= QUIET_SECONDS):
            self._changed_at = None
            self._adopt(data, afresh=at_once)
        if self._store and self.wish and self.wish is not self._saved:
            with suppress(OSError):
                if self.wish != self._saved:
                    self._store.save(self.wish)
                self._saved = self.wish

    def _adopt(self, data: bytes | Refusal, afresh: bool) -> None:
        try:
            if isinstance(data, Refusal):
                raise data
            desired = parse_desired(data, self._path)
            self._named = _list_named(desired)
            # Signed before they are read, so that a write in between is seen next time.
            self.digest = self._sign()
            path = desired.workload.prompts
            marks = path and (path, _read_marks(Path(path)))
            # A large prompts file takes seconds to read, and most edits leave it alone.
            if self.wish and marks and marks == self._prompts_marks and not afresh:
                wish = replace(self.wish, desired=desired)
            else:
                wish = read_wish(desired)
            self.wish, self.api_key, self.error = wish, read_key(desired), None
            self._prompts_marks = marks
        except Refusal as refusal:
            self.error = refusal.finding

    def _sign(self) -> str:
        return digest(self.sha256, [_read_marks(path) for path in self._named])


def _list_named(desired: Desired) -> list[Path]:
    return [Path(path) for path in (desired.workload.prompts, desired.service.api_key_file) if path]


def _read_marks(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    # The change time, since `cp -p` and rsync put the modification time back.
    return status.st_ino, status.st_size, status.st_ctime_ns
