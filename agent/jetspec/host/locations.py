"""Where jetspec's files are. Light to import, since `jetspec status` is polled."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

INSTANCE = re.compile(r"(?!jetspec$)[A-Za-z0-9][\w-]{0,31}", re.ASCII)
"""An instance's name is part of a unit's and of a file's, beside jetspec.toml."""


class Locations(NamedTuple):
    config: Path
    state_dir: Path
    runtime_dir: Path
    sysroot: Path
    user: bool = False
    unit_dir: Path = Path("/etc/systemd/system")
    runtime_unit_dir: Path = Path("/run/systemd/system")
    instance: str = ""
    """Empty for the agent of jetspec.service."""

    @property
    def agent(self) -> str:
        return name_agent(self.instance)

    @property
    def lease_dir(self) -> Path:
        """The one folder that all instances have in common."""
        return (self.runtime_dir.parents[1] if self.instance else self.runtime_dir) / "leases"

    @property
    def lock(self) -> Path:
        return self.runtime_dir / "lock"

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


def name_agent(instance: str) -> str:
    return f"jetspec@{instance}.service" if instance else "jetspec.service"


def aim_commands(text: str, instance: str) -> str:
    """The commands that a hint names would otherwise act on another instance."""
    if not instance:
        return text
    text = re.sub(r"`jetspec (?!demo)([a-z]+)", rf"`jetspec \1 --instance {instance}", text)
    return re.sub(r"(`(?:systemctl \w+|journalctl -u) jetspec)`", rf"\1@{instance}`", text)


def find_locations(
    user: bool = False,
    config: str | None = None,
    environ: Mapping[str, str] = os.environ,
    instance: str = "",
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
    default_config = default_config.with_name(f"{instance}.toml") if instance else default_config
    below = f"instances/{instance}" if instance else ""
    return Locations(
        config=Path(config).absolute() if config else default_config,
        state_dir=choose("JETSPEC_STATE_DIR", state / "jetspec") / below,
        runtime_dir=choose("JETSPEC_RUNTIME_DIR", run / "jetspec") / below,
        sysroot=choose("JETSPEC_SYSROOT", Path("/")),
        user=user,
        unit_dir=etc / units,
        runtime_unit_dir=run / units,
        instance=instance,
    )
