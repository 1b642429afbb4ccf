"""The JETSPEC_* variables that move jetspec's files. The environment sets no key of the file."""

from pathlib import Path

from pydantic_settings import BaseSettings


class PathVariables(BaseSettings, env_prefix="JETSPEC_", env_ignore_empty=True):
    config: Path | None = None
    state_dir: Path | None = None
    runtime_dir: Path | None = None
    sysroot: Path | None = None
