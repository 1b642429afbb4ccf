"""What the slow test tiers share: saying that one cannot run, and a cache of what they build."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]


class TierUnavailable(Exception):
    """This machine lacks something that a tier needs."""


@contextmanager
def skip_if_unavailable() -> Iterator[None]:
    """A missing tier skips on a laptop. In CI it fails, so that green means that it ran."""
    import pytest

    try:
        yield
    except TierUnavailable as missing:
        if os.environ.get("CI") == "true":
            pytest.fail(str(missing), pytrace=False)
        pytest.skip(str(missing))


def require_root() -> None:
    if os.geteuid() != 0:
        raise TierUnavailable("booting a container needs root")


def require_program(name: str, package: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise TierUnavailable(f"{name} is not on PATH; install {package}")
    return path


def find_cache() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jetspec-tests"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def build_once(name: str, recipe: str, build: Callable[[Path], None]) -> Path:
    """The cached folder for a recipe. Concurrent callers wait for the first one's build."""
    folder = find_cache() / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    done = folder.with_suffix(".done")
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done.exists() and folder.is_dir()):
            done.unlink(missing_ok=True)
            # Built in place, not renamed into it: a venv cannot be moved.
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            build(folder)
            done.touch()
    return folder
