"""Versioned JSON files in the state folder."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter

from jetspec.host.files import write_file
from jetspec.host.migrations import FORMAT_VERSION, Json

T = TypeVar("T")


class Corrupt(Exception):
    """The file cannot be read back."""


class TooNew(Exception):
    """A later release wrote it; writing over it would lose what this one cannot read."""


class Store(Generic[T]):
    def __init__(
        self,
        path: Path,
        kind: type[T],
        migrate: Callable[[Json, int], Json] = lambda data, _: data,
        volatile: set[str] | None = None,
    ) -> None:
        self.path = path
        self._adapter = TypeAdapter(kind)
        self._volatile, self._migrate = volatile, migrate

    def load(self) -> T | None:
        try:
            document = json.loads(self.path.read_bytes())
            if document["version"] > FORMAT_VERSION:
                raise TooNew(f"{self.path} has format version {document['version']}")
            data = self._migrate(document["data"], document["version"])
            return self._adapter.validate_json(json.dumps(data))
        except FileNotFoundError:
            return None
        except PermissionError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise Corrupt(f"{self.path} is damaged") from error

    def save(self, value: T) -> None:
        data = self._adapter.dump_json(value, exclude=self._volatile)
        write_file(self.path, b'{"version":%d,"data":%s}\n' % (FORMAT_VERSION, data))

    def set_aside(self) -> Path:
        return self.path.replace(self.path.with_name(self.path.name + ".corrupt"))
