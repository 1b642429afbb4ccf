"""The surroundings of a process: its variables, its folder, and the files that it sees."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from jetspec.command.container import Container
from jetspec.command.unit import ReadFile
from jetspec.command.words import UNKNOWN

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Context:
    environment: Mapping[str, str] = field(repr=False)
    directory: str
    home: str
    container: Container | None = None

    runner: tuple[str, ...] = ()
    """A command that runs a program in the same Python environment, such as `uv run`."""

    virtualenv: str | None = None
    complete: bool = True
    """False once something that could not be followed may have set more variables."""

    required: bool = True
    """False for a command that a script may skip, or whose failure it handles."""

    def export(self, variables: Mapping[str, str]) -> "Context":
        return replace(self, environment={**self.environment, **variables})

    def enter(self, directory: str) -> "Context":
        return replace(self, directory=self.resolve(directory))

    def resolve(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.directory, path))

    def read(self, path: str, read: ReadFile) -> str | None:
        mounts = self.container.mounts if self.container else None
        found = find_host_path(path, self.directory, mounts)
        return None if found is None else read(found)


def find_mount(path: str, mounts: tuple[tuple[str, str], ...]) -> tuple[str, str] | None:
    """Return the innermost mount that holds a path."""
    holding = [mount for mount in mounts if f"{path}/".startswith(mount[1].rstrip("/") + "/")]
    return max(holding, key=lambda mount: len(mount[1]), default=None)


def find_host_path(
    path: str, directory: str, mounts: tuple[tuple[str, str], ...] | None
) -> str | None:
    """Translate a process's path to the host's. `mounts` is None outside a container."""
    path = posixpath.normpath(posixpath.join(directory, path))
    if mounts is not None:
        mount = find_mount(path, mounts)
        if mount is None:
            return None
        path = posixpath.normpath(f"{mount[0]}/{path[len(mount[1]) :]}").replace("//", "/")
    return path if path.startswith("/") and UNKNOWN not in path else None
