"""The desired state in force: the last valid TOML file, with the prompts and key that it names."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from jetspec.config.load import parse_config, read_api_key, read_bytes
from jetspec.config.model import Config
from jetspec.config.prompts import hash_prompts_file, read_prompts
from jetspec.config.records import Prompt
from jetspec.core.rules.guards import find_clashing_field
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

    prompts_file_hash: str = ""
    """Of the file that the sample was drawn from."""


def load_config(config: Config, locations: Locations | None = None) -> LoadedConfig:
    """Add the sample of prompts to the settings: given `locations`, the one the agent would use."""
    stored = None
    with suppress(Corrupt, TooNew, OSError):
        stored = _open_store(locations).load() if locations else None
    return _add_sample(config, stored)


def read_key(config: Config, last: str | None = None) -> str | None:
    """Read the API key. When switched off, `last` stands in for a file that cannot be read."""
    path = config.service.api_key_file
    try:
        return None if path is None else read_api_key(path)
    except Refusal:
        if config.is_switched_off:
            return last
        raise


def _add_sample(config: Config, stored: LoadedConfig | None) -> LoadedConfig:
    """Keep the stored sample until its file's content changes.

    Drawing it again could give another sample after an upgrade, and so cost restarts.
    """
    if config.workload.prompts is None:
        return LoadedConfig(config)
    loaded = stored or LoadedConfig(config)
    try:
        # Hashed before it is read, so that a write in between is seen next time.
        found = hash_prompts_file(Path(config.workload.prompts))
        if found != loaded.prompts_file_hash:
            new = read_prompts(config.workload.prompts)
            loaded = LoadedConfig(config, new.prompts, new.digest, new.fields_digest, None, found)
    except Refusal:
        if not config.is_switched_off:
            raise
    requests = ({**config.workload.request, **each.request} for each in loaded.prompts or ())
    clash = next(filter(None, map(find_clashing_field, requests)), None)
    return replace(loaded, config=config, clashing_field=clash)


def _open_store(locations: Locations) -> Store[LoadedConfig]:
    migrate = partial(migrate_config, state_dir=locations.state_dir)
    return Store(locations.state_dir / "desired.json", LoadedConfig, migrate)


class ConfigReader:
    def __init__(self, locations: Locations) -> None:
        self._path = locations.config
        self._store: Store[LoadedConfig] | None = _open_store(locations)
        self._changed_at: float | None = None
        self._unsaved: LoadedConfig | None = None
        self.loaded: LoadedConfig | None = None
        """Without its prompts, which may be many megabytes of images: see `load_prompts`."""

        self.sha256: str | None = None
        self.digest = ""
        self.error: Finding | None = None
        self.api_key: str | None = None
        try:
            # Saved again at the first refresh, so that a migration happens only once.
            self._unsaved = self._store.load()
            self.loaded = _drop_prompts(self._unsaved)
        except TooNew:
            self._store = None
        except Corrupt:
            with suppress(OSError):
                self._store.set_aside()
        self._named = _list_named(self.loaded.config) if self.loaded else []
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
        seen = self._digest_files()
        if seen != self.digest:
            self.digest, self._changed_at = seen, now
        if at_once or (self._changed_at is not None and now - self._changed_at >= QUIET_SECONDS):
            self._changed_at = None
            self._adopt(data)
        if self._store and self._unsaved:
            with suppress(OSError):
                self._store.save(self._unsaved)
                self._unsaved = None

    def load_prompts(self) -> tuple[Prompt, ...] | None:
        """Return the sample in force; None for the built-in set."""
        if self.loaded is None or self.loaded.config.workload.prompts is None:
            return None
        return (self._load_whole() or load_config(self.loaded.config)).prompts

    def _load_whole(self) -> LoadedConfig | None:
        with suppress(Corrupt, TooNew, OSError):
            return self._unsaved or (self._store.load() if self._store else None)
        return None

    def _adopt(self, data: bytes | Refusal) -> None:
        try:
            if isinstance(data, Refusal):
                raise data
            config = parse_config(data, self._path)
            self._named = _list_named(config)
            # Taken before the files are read, so that a write in between is seen next time.
            self.digest = self._digest_files()
            whole = _add_sample(config, self._load_whole())
            self.api_key, self.error = read_key(config, self.api_key), None
            if _drop_prompts(whole) != self.loaded:
                self.loaded, self._unsaved = _drop_prompts(whole), whole
        except Refusal as refusal:
            self.error = refusal.finding

    def _digest_files(self) -> str:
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
