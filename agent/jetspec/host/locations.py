"""Where jetspec's files are, by default and as the environment moves them."""

import os
import re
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

    @property
    def events(self) -> Path:
        return self.state_dir / "events.json"

    def find_invocation_link(self, unit: str) -> Path:
        """Return the link that systemd makes as a unit starts, and removes as it ends."""
        return self.runtime_unit_dir.parent / "units" / f"invocation:{unit}"


def name_agent(instance: str) -> str:
    return f"jetspec@{instance}.service" if instance else "jetspec.service"


def list_instances(locations: Locations) -> list[Locations]:
    """List the instances that a command covers: the one named, or else all that are in use.

    One is in use if it has run since the boot, and its file has not been removed.
    """
    if locations.instance:
        return [locations]
    names = sorted(
        path.parent.name for path in locations.runtime_dir.glob("instances/*/status.json")
    )
    others = (find_locations(locations.user, instance=name) for name in names)
    found = [each for each in others if os.access(each.config, os.F_OK)]
    return [locations, *found] if os.access(locations.status, os.F_OK) or not found else found


def aim_commands(text: str, instance: str) -> str:
    """Add the instance to the commands in a hint, which would otherwise act on another instance."""
    if not instance:
        return text
    text = re.sub(r"`jetspec (?!demo)([a-z]+)", rf"`jetspec \1 --instance {instance}", text)
    return re.sub(r"(`(?:systemctl \w+|journalctl -u) jetspec)`", rf"\1@{instance}`", text)


def find_locations(
    user: bool = False,
    config: str | None = None,
    instance: str = "",
) -> Locations:
    """Work out an instance's paths, from the options and the environment."""
    etc, state, run = Path("/etc"), Path("/var/lib"), Path("/run")
    if user:
        home = Path(os.environ.get("HOME") or Path.home())
        etc = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config").absolute()
        state = Path(os.environ.get("XDG_STATE_HOME") or home / ".local/state").absolute()
        run = Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}").absolute()
    moved = _read_moved_paths()
    units = "systemd/user" if user else "systemd/system"
    default_config = moved.get("config", etc / "jetspec/jetspec.toml")
    default_config = default_config.with_name(f"{instance}.toml") if instance else default_config
    below = f"instances/{instance}" if instance else ""
    return Locations(
        config=Path(config).absolute() if config else default_config,
        state_dir=moved.get("state_dir", state / "jetspec") / below,
        runtime_dir=moved.get("runtime_dir", run / "jetspec") / below,
        sysroot=moved.get("sysroot", Path("/")),
        user=user,
        unit_dir=etc / units,
        runtime_unit_dir=run / units,
        instance=instance,
    )


def _read_moved_paths() -> dict[str, Path]:
    if not any(name.startswith("JETSPEC_") for name in os.environ):
        return {}
    # Importing pydantic-settings takes longer than all the rest of `jetspec status`.
    from jetspec.host.variables import PathVariables

    return {name: path.absolute() for name, path in PathVariables() if path}
