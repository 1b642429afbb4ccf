"""The desired state in force: the last valid TOML file, with the prompts and key that it names."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from jetspec.config.fields import Prompt
from jetspec.config.file import parse_config, read_api_key, read_bytes
from jetspec.config.model import Config
from jetspec.config.prompts import read_prompts
from jetspec.core.rules.requests import find_clashing_field
from jetspec.host.locations import Locations
from jetspec.host.migrations import migrate_config
from jetspec.host.store import Corrupt, Store, TooNew
from jetspec.reasons import Finding, Refusal
from jetspec.tuning import digest

QUIET_SECONDS = 1.5
"""A burst of saves is one change, and a file is not read while it is being written."""


@dataclass(frozen=True)
class LoadedConfig:
    config: Config
    prompts: tuple[Prompt, ...] | None = None
    prompts_digest: str = ""
    fields_digest: str = ""
    clashing_field: str | None = None
    """A field of the prompts' own that some releases of vLLM refuse beside speculation."""


def load_config(config: Config) -> LoadedConfig:
    if config.workload.prompts is None:
        return LoadedConfig(config)
    sample = read_prompts(config.workload.prompts)
    requests = ({**config.workload.request, **each.request} for each in sample.prompts)
    clash = next(filter(None, map(find_clashing_field, requests)), None)
    return LoadedConfig(config, sample.prompts, sample.digest, sample.fields_digest, clash)


def read_key(config: Config) -> str | None:
    path = config.service.api_key_file
    return None if path is None else read_api_key(path)


class ConfigReader:
    def __init__(self, locations: Locations) -> None:
        self._path = locations.config
        self._store: Store[LoadedConfig] | None = Store(
            locations.state_dir / "desired.json", LoadedConfig, migrate=migrate_config
        )
        self._changed_at: float | None = None
        self._unsaved: LoadedConfig | None = None
        self.loaded: LoadedConfig | None = None
        """Without its prompts, which may be many megabytes of images: see `load_prompts`."""

        self.sha256: str | None = None
        self.digest = ""
        self.error: Finding | None = None
        self.api_key: str | None = None
        try:
            self.loaded = _drop_prompts(self._store.load())
        except TooNew:
            self._store = None
        except Corrupt:
            with suppress(OSError):
                self._store.set_aside()
        self._named = _list_named(self.loaded.config) if self.loaded else []
        self._prompts_marks: object = None
        with suppress(Refusal):
            self.api_key = read_key(self.loaded.config) if self.loaded else None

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
        if self._store and self._unsaved:
            with suppress(OSError):
                self._store.save(self._unsaved)
                self._unsaved = None

    def load_prompts(self) -> tuple[Prompt, ...] | None:
        """The sample in force; None for the built-in set."""
        if self.loaded is None or self.loaded.config.workload.prompts is None:
            return None
        whole = self._unsaved
        with suppress(Corrupt, TooNew, OSError):
            whole = whole or (self._store.load() if self._store else None)
        return (whole or load_config(self.loaded.config)).prompts

    def _adopt(self, data: bytes | Refusal, afresh: bool) -> None:
        try:
            if isinstance(data, Refusal):
                raise data
            config = parse_config(data, self._path)
            self._named = _list_named(config)
            # Signed before they are read, so that a write in between is seen next time.
            self.digest = self._sign()
            path = config.workload.prompts
            marks = path and (path, _read_marks(Path(path)))
            # A large prompts file takes seconds to read, and most edits leave it alone.
            same = self.loaded and self.loaded.config.workload == config.workload
            if self.loaded and same and marks == self._prompts_marks and not afresh:
                whole = replace(self.loaded, config=config, prompts=self.load_prompts())
            else:
                whole = load_config(config)
            self.api_key, self.error = read_key(config), None
            if _drop_prompts(whole) != self.loaded:
                self.loaded, self._unsaved = _drop_prompts(whole), whole
            self._prompts_marks = marks
        except Refusal as refusal:
            self.error = refusal.finding

    def _sign(self) -> str:
        return digest(self.sha256, [_read_marks(path) for path in self._named])


def _drop_prompts(loaded: LoadedConfig | None) -> LoadedConfig | None:
    return loaded and replace(loaded, prompts=None)


def _list_named(config: Config) -> list[Path]:
    return [Path(path) for path in (config.workload.prompts, config.service.api_key_file) if path]


def _read_marks(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    # The change time, since `cp -p` and rsync put the modification time back.
    return status.st_ino, status.st_size, status.st_ctime_ns
