"""Where jetspec's files are. Light to import, since `jetspec status` is polled."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class Locations(NamedTuple):
    config: Path
    state_dir: Path
    runtime_dir: Path
    sysroot: Path
    user: bool = False
    unit_dir: Path = Path("/etc/systemd/system")
    runtime_unit_dir: Path = Path("/run/systemd/system")

    @property
    def status(self) -> Path:
        return self.runtime_dir / "status.json"

    @property
    def metrics(self) -> Path:
        return self.runtime_dir / "jetspec.prom"

    @property
    def catalogue_dir(self) -> Path:
        return self.config.parent / "catalogue.d"

    @property
    def history_dir(self) -> Path:
        return self.state_dir / "runs"


def find_locations(
    user: bool = False, config: str | None = None, environ: Mapping[str, str] = os.environ
) -> Locations:
    def choose(variable: str, default: Path) -> Path:
        return Path(environ.get(variable) or default).absolute()

    etc, state, run = Path("/etc"), Path("/var/lib"), Path("/run")
    if user:
        home = Path(environ.get("HOME") or Path.home())
        etc = choose("XDG_CONFIG_HOME", home / ".config")
        state = choose("XDG_STATE_HOME", home / ".local/state")
        run = choose("XDG_RUNTIME_DIR", Path(f"/run/user/{os.getuid()}"))
    units = "systemd/user" if user else "systemd/system"
    default_config = choose("JETSPEC_CONFIG", etc / "jetspec/jetspec.toml")
    return Locations(
        config=Path(config).absolute() if config else default_config,
        state_dir=choose("JETSPEC_STATE_DIR", state / "jetspec"),
        runtime_dir=choose("JETSPEC_RUNTIME_DIR", run / "jetspec"),
        sysroot=choose("JETSPEC_SYSROOT", Path("/")),
        user=user,
        unit_dir=etc / units,
        runtime_unit_dir=run / units,
    )
