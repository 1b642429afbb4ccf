"""What the daemon needs of a service manager. systemd is one; the demo has another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from jetspec.command.launch import (
    Launch,
    guess_endpoint,
    guess_model,
    guess_secrets,
    inspect_command,
)
from jetspec.command.restarts import Download
from jetspec.command.unit import Inject, ReadFile, UnitCommand
from jetspec.config.model import Config
from jetspec.core.facts import Deployment, Device
from jetspec.core.state.effects import Effect
from jetspec.core.state.observation import HookView, UnitView
from jetspec.host.process import Running
from jetspec.reasons import Finding, Refusal
from jetspec.tuning import digest


@dataclass(frozen=True)
class UnitReading:
    view: UnitView
    command: UnitCommand = field(default_factory=lambda: UnitCommand(()))
    """The operator's own, whatever drop-in of ours overrides it."""

    launch: Launch = field(default_factory=Launch)
    unmanageable: Finding | None = None
    warnings: tuple[Finding, ...] = ()
    downloads: tuple[Download, ...] = ()
    """What each start fetches before vLLM runs."""


@dataclass(frozen=True)
class HookSettings:
    """All that it takes to run the hooks, and to see an outage to its end with no agent."""

    before_restart: Sequence[str]
    after_restart: Sequence[str]
    timeout: float
    unit: str
    url: str
    start_timeout: float
    outage_seconds: float
    secrets: Sequence[str] = field(default=(), repr=False)
    """What to mask in the hooks' output."""


class ServiceManager(Protocol):
    def observe(self, unit: str, inject: Inject, frequent: bool = False) -> UnitReading:
        """Read the unit. With `frequent`, what is costly to ask may be a second old."""

    def observe_hooks(self) -> HookView:
        """Read how far the hooks have come. It is cheap while none runs."""

    def save_notes(self, hooks: HookSettings) -> None:
        """Store what the last observation learnt, and a later agent could not."""

    def apply(self, effect: Effect, config: Config, device: Device) -> None:
        """Carry out an effect on the unit that was last observed."""

    def check_room(self) -> None:
        """Raise OSError if a proven command could not be made durable."""

    def recover(self) -> None:
        """Leave no unproven command in force."""

    def spawn(self, argv: Sequence[str], environment: Mapping[str, str]) -> Running:
        """Run a program as the service's user, with its output on a pipe."""

    def list_paths(self) -> list[Path]:
        """List the files whose change is worth a look at the unit."""


def study_command(
    command: UnitCommand, inject: Inject, read: ReadFile
) -> tuple[Launch, Finding | None]:
    """Read a command. For one that cannot be managed, return why, and enough to watch it."""
    try:
        return inspect_command(command, inject, read), None
    except Refusal as refusal:
        url, api_key = guess_endpoint(command, read)
        model = guess_model(command, read)
        deployment = Deployment(digest(command.lines), model=model, runtime="hidden")
        secrets = guess_secrets(command, read)
        return Launch(deployment, url, api_key=api_key, secrets=secrets), refusal.finding
