"""The agent's side of the hooks: starting hook_runner.py, and reading how far it has come."""

import json
import sys
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from jetspec.command.unit import escape_literal
from jetspec.core.state.effects import Announce, Conclude
from jetspec.core.state.observation import HookView
from jetspec.host.files import describe_error, read_text, write_file
from jetspec.host.locations import Locations
from jetspec.host.service import HookSettings
from jetspec.host.systemd.dropins import TRIAL
from jetspec.host.systemd.manager import Systemd, SystemdError, run_tool
from jetspec.host.systemd.transient import name_transient, stop_transient

RECOVERY_SECONDS = 60.0
"""The longest that `recover` waits for a hook: the agent's unit has two minutes to stop."""

_RUNNER = """\
import sys; sys.path[:0] = sys.argv[2:]; \
from jetspec.host.systemd.hook_runner import Outage; Outage(sys.argv[1]).run()"""


class HookControl:
    def __init__(self, locations: Locations) -> None:
        self._locations, self._systemd = locations, Systemd(locations.user)
        self._unit = name_transient(locations, "hook")
        self._folder = folder = locations.runtime_dir / "hooks"
        self._job, self._result = folder / "job.json", folder / "result"
        self._stage = folder / "stage.json"
        self._note = folder / "settings.json"
        self._settings: HookSettings | None = None
        self._ended_view: HookView | None = None
        """How the last outage ended, where its runner could not say."""

    def note_settings(self, settings: HookSettings) -> None:
        """Save the settings for `recover`, which reads neither the TOML file nor the state."""
        if settings == self._settings:
            return
        self._settings = settings
        with suppress(OSError):
            if settings.before_restart or settings.after_restart:
                write_file(self._note, json.dumps(asdict(settings)).encode(), durable=False)
            else:
                self._note.unlink()

    def observe(self) -> HookView:
        view = self._ended_view or self._read_view()
        if view.stage == "idle" or self._is_running():
            return view
        view = self._read_view()  # It may have ended since.
        if view.stage != "idle":
            refusal = "was cut short" if view.stage == "asking" else None
            view = self._ended_view = replace(
                view, stage="idle", since=time.monotonic(), refusal=refusal
            )
        return view

    def list_paths(self) -> list[Path]:
        return [self._stage] if self._folder.is_dir() else []

    def announce(self, effect: Announce, invocation: str) -> None:
        """Start the runner. If that fails, it counts as a refusal by before_restart."""
        try:
            self._start_runner(effect, invocation)
            self._ended_view = None
        except (OSError, SystemdError) as error:
            cause = describe_error(error) if isinstance(error, OSError) else error
            refusal = f"could not be run: {cause}"
            self._ended_view = HookView(
                True, "idle", effect.why, invocation, time.monotonic(), refusal
            )

    def conclude(self, effect: Conclude) -> None:
        """Tell the runner how the outage ended, so that it runs after_restart."""
        try:
            write_file(self._result, effect.result.encode(), durable=False)
        except OSError:
            # Being stopped makes it run after_restart too.
            self._systemd.control("stop", "--no-block", self._unit)
            raise

    def warn_of_recovery(self, unit: str, invocation: str, command: str) -> None:
        """Ask before_restart with no agent. The runner then sees to after_restart by itself."""
        try:
            settings = HookSettings(**_read_json(self._note))
        except TypeError:
            return
        if settings.unit != unit:
            return
        self._settings, asked = settings, False
        deadline = time.monotonic() + min(settings.timeout, RECOVERY_SECONDS)
        with suppress(SystemdError):
            while (left := deadline - time.monotonic()) > 0:
                view = self.observe()
                if view.stage == "open" or (view.stage == "idle" and asked):
                    return
                if view.stage == "asking":
                    deadline = min(deadline, view.since + settings.timeout)
                if view.stage == "idle":
                    self.announce(Announce("revert", command, left), invocation)
                    asked = True
                time.sleep(0.1)

    def _read_view(self) -> HookView:
        job, stage = _read_json(self._job), _read_json(self._stage)
        if not (job and stage):
            return HookView(available=True)
        view = HookView(True, why=job["variables"]["JETSPEC_WHY"], invocation=job["invocation"])
        view = replace(view, **stage)
        concluded = view.stage == "open" and self._result.exists()
        return replace(view, stage="closing") if concluded else view

    def _is_running(self) -> bool:
        if self._locations.find_invocation_link(self._unit).is_symlink():
            return True
        return self._systemd.read_unit(self._unit)["ActiveState"] not in ("inactive", "failed")

    def _start_runner(self, effect: Announce, invocation: str) -> None:
        settings, locations = self._settings, self._locations
        assert settings is not None
        variables = {
            "JETSPEC_WHY": effect.why,
            "JETSPEC_UNIT": settings.unit,
            "JETSPEC_INSTANCE": locations.instance,
            "JETSPEC_COMMAND": effect.command,
            "JETSPEC_OUTAGE_SECONDS": f"{settings.outage_seconds:.0f}",
        }
        job = asdict(settings) | {"variables": variables, "patience": effect.patience}
        job |= {"invocation": invocation, "lock": str(locations.lock), "scope": self._systemd.scope}
        job["trial"] = TRIAL
        # The last refusal stands until there is another answer, so that the status does too.
        refusal = self._read_view().refusal if effect.why == "trial" else None
        stage = {"stage": "asking", "since": time.monotonic(), "refusal": refusal}
        stop_transient(self._systemd, self._unit)
        self._result.unlink(missing_ok=True)
        write_file(self._job, json.dumps(job).encode(), durable=False)
        write_file(self._stage, json.dumps(stage).encode(), durable=False)
        command = [
            "systemd-run",
            self._systemd.scope,
            "--quiet",
            "--collect",
            f"--unit={self._unit}",
        ]
        command += ["--description=jetspec's hooks for a restart of vLLM"]
        # At a shutdown only the runner is signalled, and has the time to run after_restart.
        properties = ["KillMode=mixed", f"TimeoutStopSec={settings.timeout + 5:.0f}"]
        command += [f"--property={each}" for each in (*properties, "SyslogIdentifier=jetspec-hook")]
        argv = build_runner_command(self._folder)
        run_tool([*command, "--", *map(escape_literal, argv)])


def build_runner_command(folder: Path) -> list[str]:
    # Not PYTHONPATH, which the hooks would inherit.
    return [sys.executable, "-IS", "-Xutf8", "-c", _RUNNER, str(folder), *filter(None, sys.path)]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(read_text(path) or ""))
    except (ValueError, TypeError):
        return {}
