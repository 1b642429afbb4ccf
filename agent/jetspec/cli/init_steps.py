"""What `jetspec init` does to a device, as steps that each have an inverse.

An inverse works from any point of its step, and can be repeated.
"""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from jetspec.cli.init_unit import check_vacant, recreate_run
from jetspec.command.inspected import Inspected, find_server
from jetspec.command.unit import Inject
from jetspec.config.edit import Settings, edit_config
from jetspec.config.load import parse_config, read_bytes
from jetspec.config.model import Service
from jetspec.host.engine import Engine, EngineError
from jetspec.host.files import read_text, remove_file, write_file
from jetspec.host.locations import Locations
from jetspec.host.systemd.containers import check_engine_awake
from jetspec.host.systemd.manager import Systemd, SystemdError
from jetspec.host.systemd.recovery import release_units
from jetspec.host.systemd.survey import Survey
from jetspec.reasons import Reason, Refusal
from jetspec.server.client import Endpoint
from jetspec.server.probe import probe_server

POLL_SECONDS = 0.25
PROBE_SECONDS = 60.0


class _Step(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    begun: bool = False


class CreateFile(_Step):
    """Write a new file. One that the operator has edited since is set aside, not deleted."""

    kind: Literal["file"] = "file"
    path: Path
    mode: int
    data: bytes = Field(b"", exclude=True)
    sha256: str
    is_unit: bool = False
    """systemd loads it."""

    def do(self, locations: Locations) -> None:
        _write(self.path, self.data, self.mode)

    def undo(self, locations: Locations) -> None:
        if not self.begun:
            return
        systemd, unit = Systemd(locations.user), self.path.name
        if self.is_unit and self.path.exists():
            _stop_unit(locations, unit)
            systemd.control("disable", "--", unit)
        remove_file(self.path.with_name(f"{unit}.tmp"))
        if (
            self.path.is_file()
            and hashlib.sha256(self.path.read_bytes()).hexdigest() != self.sha256
        ):
            say(f"Kept your edits as {self.path.replace(f'{self.path}.edited')}.")
        elif remove_file(self.path):
            say(f"Removed {self.path}.")
        if self.is_unit:
            # With the unit gone first, the agent cannot write its drop-ins again.
            systemd.reload()
            release_units(locations, False, [unit])
            with suppress(SystemdError):
                systemd.control("reset-failed", "--", unit)


class EnableUnit(_Step):
    """Enable the unit before the old container is touched, so that one of them starts at boot."""

    kind: Literal["enable"] = "enable"
    unit: str

    def do(self, locations: Locations) -> None:
        Systemd(locations.user).control("enable", "--", self.unit)

    def undo(self, locations: Locations) -> None:
        systemd = Systemd(locations.user)
        if self.begun and systemd.read_command(self.unit):
            systemd.control("disable", "--", self.unit)


class _ContainerStep(_Step):
    client: tuple[str, ...]
    id: str
    name: str
    copy_image: str
    """The image that a container with --rm is saved as."""

    @property
    def engine(self) -> Engine:
        check_engine_awake(self.client)
        return Engine(self.client)

    @property
    def copy_name(self) -> str:
        return f"{self.name}-saved-{self.id[:6]}"

    def find(self) -> tuple[Inspected | None, Inspected | None]:
        """Return the container and its copy, where they exist."""
        found = self.engine.inspect(self.id, self.copy_name, self.name)
        copies = (each for each in found if each.document["Config"]["Image"] == self.copy_image)
        original = next((each for each in found if each.id == self.id), None)
        return original, next((each for each in copies if each.id != self.id), None)


class CopyContainer(_ContainerStep):
    """Save a container that its --rm would remove. The copy also holds on to its volumes."""

    kind: Literal["copy"] = "copy"

    def do(self, locations: Locations) -> None:
        engine = self.engine
        say(f"Saving {self.name} as {self.copy_name}, since its --rm removes it when it stops.")
        run = recreate_run(engine, engine.inspect(self.id)[0]).add(("--name", self.copy_name))
        engine.ask("commit", self.id, self.copy_image, timeout=None)
        # Through the image, which holds them already, its secrets stay off the command line.
        options = [option for option in run.options if option[0] != "--env"]
        run = replace(run, client=(), options=options, image=self.copy_image)
        engine.ask(*run.spell("create"), timeout=None)

    def undo(self, locations: Locations) -> None:
        # The engine finishes a commit whose client has gone, and pauses the container meanwhile.
        while (original := self.find()[0]) and original.document["State"].get("Paused"):
            time.sleep(POLL_SECONDS)
        if original and (copy := self.find()[1]):
            self.engine.ask("rm", copy.id, timeout=None)
        if original and self.engine.inspect_image(self.copy_image):
            self.engine.ask("rmi", self.copy_image, timeout=None)


class StopContainer(_ContainerStep):
    """Stop the old container, and keep the engine from starting it again."""

    kind: Literal["stop"] = "stop"
    policy: str
    started: float | None
    """When the process that init found had started; None if it was not running."""

    def do(self, locations: Locations) -> None:
        say(f"Stopping {self.name}; `jetspec init --undo` brings it back.")
        if self.policy != "no":
            self.engine.ask("update", "--restart=no", self.id)
        self.engine.ask("stop", self.id, timeout=None)

    def undo(self, locations: Locations) -> None:
        original, copy = self.find()
        if self.begun and original and original.running and original.started == self.started:
            # The engine finishes a stop whose client has gone, and ignores a start meanwhile.
            try:
                self.engine.ask("stop", self.id, timeout=None)
            except EngineError:
                if self.find()[0]:  # Otherwise its --rm has just removed it.
                    raise
        while (original := self.find()[0]) and original.is_removed_at_stop and not original.running:
            with suppress(EngineError):  # The engine is removing it already.
                self.engine.ask("rm", self.id, timeout=None)
            time.sleep(POLL_SECONDS)
        if (old := original or copy) is None:
            say(f"The container {self.name} is gone, so it cannot be started again.")
            return
        if old.policy != self.policy:
            self.engine.ask("update", f"--restart={self.policy}", old.id)
        if old.name == self.copy_name and not self.engine.inspect(self.name):
            self.engine.ask("rename", old.id, self.name)
        if self.started is not None and not old.running:
            self.engine.ask("start", old.id, timeout=None)

    def await_serving(self) -> None:
        """Wait for the container that `undo` has started, and say how it ended."""
        original, copy = self.find()
        if (old := original or copy) is None or self.started is None:
            return
        server = find_server(old, read_text)
        if server is None or not server.url_known:
            say(f"{old.name} is started, with the restart policy {old.policy}.")
            return
        say(f"Waiting for {old.name} to serve; Ctrl-C ends only this wait.")
        for _ in _poll(f"{old.name} did not serve at {server.url}", f"`docker logs {old.name}`"):
            if probe_server(Endpoint(server.url, server.api_key), False, 10).state != "down":
                say(f"{old.name} serves at {server.url}, with the restart policy {old.policy}.")
                return
            if not any(c.running and c.started == old.started for c in self.engine.inspect(old.id)):
                message = f"{old.name} was started again, and has ended."
                raise Refusal(Reason.NOT_SERVING, message, f"See `docker logs {old.name}`.")


class StartUnit(_Step):
    """Start a unit that is not running, and wait until it serves."""

    kind: Literal["start"] = "start"
    unit: str
    inject: Inject

    def do(self, locations: Locations) -> None:
        survey = Survey(locations, self.unit)
        survey.systemd.reload()
        reading = survey.look(self.inject)
        check_vacant(reading.launch)
        survey.systemd.restart(self.unit, revive=True)
        await_unit(survey, self.inject, reading.view.invocation)

    def undo(self, locations: Locations) -> None:
        # Also if this step never began: after a power cut, the boot has started the unit.
        _stop_unit(locations, self.unit)


class EditConfig(_Step):
    """Set keys in the TOML file. This comes last, since the agent acts on the file at once."""

    kind: Literal["config"] = "config"
    path: Path
    before: bytes
    """The file as init found it, or a new one that only names the unit."""

    settings: Settings
    previous: Settings

    def do(self, locations: Locations) -> None:
        self._save(edit_config(self._read(), self.settings))

    def undo(self, locations: Locations) -> None:
        if not self.begun or not self.path.exists() or (now := self._read()) == self.before:
            return
        untouched = now == edit_config(self.before, self.settings)
        self._save(self.before if untouched else edit_config(now, self.previous))

    def _read(self) -> bytes:
        data = read_bytes(self.path) if os.path.lexists(self.path) else self.before
        parse_config(data, self.path)
        return data

    def _save(self, data: bytes) -> None:
        parse_config(data, self.path)
        path = self.path.resolve()
        status = path.stat() if path.exists() else None
        _write(path, data, status.st_mode & 0o777 if status else 0o644)
        if status:
            with suppress(PermissionError):
                os.chown(path, status.st_uid, status.st_gid)


Step = Annotated[
    CreateFile | EnableUnit | CopyContainer | StopContainer | StartUnit | EditConfig,
    Field(discriminator="kind"),
]


def create_file(path: Path, text: str, mode: int, is_unit: bool = False) -> CreateFile:
    data = text.encode(errors="surrogateescape")
    sha256 = hashlib.sha256(data).hexdigest()
    return CreateFile(path=path.absolute(), mode=mode, data=data, sha256=sha256, is_unit=is_unit)


def replace_container(engine: Engine, old: Inspected) -> tuple[list[Step], Step]:
    """Return the steps that must come before all others, and the one that stops the container."""
    # Under its image's own name, from which jetspec tells what a container runs.
    image = old.document["Config"]["Image"].partition("@")[0].replace("sha256:", "vllm:")
    image += f"{'-' if ':' in image.rpartition('/')[2] else ':'}saved-{old.id[:6]}"
    copy = CopyContainer(client=engine.client, id=old.id, name=old.name, copy_image=image)
    started = old.started if old.running or old.restarting else None
    stop = StopContainer(**copy.model_dump(exclude={"kind"}), policy=old.policy, started=started)
    return [copy] if old.is_removed_at_stop else [], stop


def await_unit(survey: Survey, inject: Inject, earlier: str | None = None) -> None:
    """Wait until the unit serves. An end of the `earlier` invocation is no failure."""
    unit, log = survey.unit, f"`journalctl -u {survey.unit}`"
    say(f"Waiting for {unit} to serve; `journalctl -fu {unit}` shows how far it is.")
    for _ in _poll(f"{unit} did not serve", log):
        reading = survey.look(inject)
        view, launch = reading.view, reading.launch
        if view.ending and view.ending.invocation != earlier and not view.ending.asked:
            cause = view.ending.failure.finding
            raise Refusal(cause.reason, f"{unit} did not start: {cause.message}", f"See {log}.")
        if view.state == "stopped":
            raise Refusal(Reason.UNIT_STOPPED, f"{unit} was stopped.", f"See {log}.")
        probe = probe_server(Endpoint(launch.url, launch.api_key), True, PROBE_SECONDS)
        if view.state == "up" and probe.state in ("serving", "busy", "refused"):
            say(f"{unit} serves at {launch.url}.")
            return


def say(text: str) -> None:
    """Print a line, unless the terminal has gone."""
    with suppress(OSError):
        print(text, flush=True)


def _stop_unit(locations: Locations, unit: str) -> None:
    systemd = Systemd(locations.user)
    if systemd.read_command(unit) is None:
        return
    systemd.control("stop", "--no-block", "--", unit)
    while (now := systemd.read_unit(unit))["Job"][0] or now["ActiveState"] == "deactivating":
        time.sleep(POLL_SECONDS)
    # A container outlives a client that was killed, or that was still creating it.
    container = Survey(locations, unit).look("auto").launch.container
    if container and container.name:
        with suppress(EngineError):
            check_engine_awake(container.client)
            verb = ("rm", "--force") if container.has_switch("--rm") else ("stop",)
            Engine(container.client).ask(*verb, container.name, timeout=None)


def _poll(failure: str, log: str) -> Iterator[None]:
    """Yield a few times a second, and refuse once a start has had its time."""
    limit = Service().start_timeout
    deadline = time.monotonic() + limit
    while time.monotonic() < deadline:
        yield
        time.sleep(POLL_SECONDS)
    raise Refusal(Reason.START_TIMEOUT, f"{failure} within {limit:.0f} s.", f"See {log}.")


def _write(path: Path, data: bytes, mode: int) -> None:
    try:
        write_file(path, data, mode)
    except OSError as error:
        raise Refusal(
            Reason.STORAGE_FAILED,
            f"Cannot write {path}: {error.strerror}.",
            "Run it with sudo, or add --user for a user unit.",
        ) from None
    say(f"Wrote {path}.")
