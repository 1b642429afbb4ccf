"""A stand-in for systemd: vLLM is a child process, and the drop-ins live in memory."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from jetspec.command.expand import expand_line
from jetspec.command.redact import redact
from jetspec.command.rewrite import retune_command
from jetspec.command.unit import ExecLine, Inject, UnitCommand, escape_literal
from jetspec.config.model import Config
from jetspec.core.facts import Device
from jetspec.core.state.effects import Effect, Restamp, Restart, SetKept, SetOverride
from jetspec.core.state.model import Kept
from jetspec.core.state.observation import Ending, HookView, KeptFile, Stamp, UnitView
from jetspec.host.files import read_text
from jetspec.host.process import Running, keep_tail, start_program, stop_afterwards
from jetspec.host.service import HookSettings, UnitReading, study_command
from jetspec.host.systemd.journal import Exit
from jetspec.host.systemd.lifecycle import explain_exit
from jetspec.host.systemd.logfiles import read_from
from jetspec.reasons import Reason, Refusal
from jetspec.tuning import Tuning

STOP_SECONDS = 30.0


class ChildService:
    def __init__(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str],
        logs: Path,
        directory: Path | None = None,
    ) -> None:
        line = ExecLine(argv[0], tuple(map(escape_literal, argv)))
        where = str(directory or Path.cwd())
        self.command = UnitCommand((line,), environment, (), where, "", str(Path.home()))
        self._logs = logs
        self._inject: Inject = "auto"
        self._launch, self._unmanageable = study_command(self.command, self._inject, read_text)
        self._kept: Kept | None = None
        self._override: tuple[Stamp, Tuning] | None = None
        self._stamp: Stamp | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._starts, self._started_at = 0, 0.0

    @property
    def log(self) -> Path:
        return self._logs / f"vllm-{self._starts}.log"

    def start_first(self, config: Config) -> None:
        """Start the server, or refuse a command that the agent could never follow."""
        self._study(config.service.inject)
        if problem := self._unmanageable:
            raise Refusal(problem.reason, problem.message, problem.hint)
        if _is_listening(self._launch.url):
            message = f"Something already listens on {self._launch.url}."
            raise Refusal(Reason.BUSY, message, "Stop it, or give the command another --port.")
        self._start()

    def read_log(self) -> str:
        """Return the latest process's log, with secrets masked."""
        return redact(self._read_raw_log(), self._launch.secrets)

    def observe(self, unit: str, inject: Inject, frequent: bool = False) -> UnitReading:
        self._study(inject)
        if self._process is None:
            self._start()
        ending = self._read_ending()
        view = UnitView(
            unit,
            "dead" if ending else "up",
            str(self._starts),
            time.monotonic() - self._started_at,
            stamp=self._stamp,
            ending=ending,
            kept=KeptFile(self._kept) if self._kept else None,
            override=self._override and self._override[0],
        )
        return UnitReading(view, self.command, self._launch, self._unmanageable)

    def apply(self, effect: Effect, config: Config, device: Device) -> None:
        match effect:
            case SetKept(kept):
                self._kept = kept
            case SetOverride(tuning, kind):
                self._override = (Stamp(kind, tuning.token), tuning) if tuning else None
            case Restamp(kind) if self._stamp:
                self._stamp = Stamp(kind, self._stamp.token)
            case Restart():
                self.recover()
                self._start()

    def observe_hooks(self) -> HookView:
        """Report no hooks: they are about the device's real server."""
        return HookView()

    def save_notes(self, hooks: HookSettings) -> None:
        """Save nothing: no later agent finds this server."""

    def check_room(self) -> None:
        """Never fail: the drop-ins are in memory."""

    def recover(self) -> None:
        """Stop the server, which is the demo's own."""
        if process := self._process:
            for number in (signal.SIGTERM, signal.SIGKILL):
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(STOP_SECONDS)

    def spawn(self, argv: Sequence[str], environment: Mapping[str, str]) -> Running:
        return stop_afterwards(start_program(argv, env=environment))

    def list_paths(self) -> list[Path]:
        return []

    def _study(self, inject: Inject) -> None:
        if inject != self._inject:
            self._inject = inject
            self._launch, self._unmanageable = study_command(self.command, inject, read_text)

    def _start(self) -> None:
        kept = self._kept and (Stamp("kept", self._kept.tuning.token), self._kept.tuning)
        command, self._stamp = self.command, None
        if dropin := self._override or kept:
            self._stamp = dropin[0]
            command = retune_command(command, self._inject, read_text, dropin[1])
        self._starts, self._started_at = self._starts + 1, time.monotonic()
        with self.log.open("wb") as log:
            self._process = start_program(
                expand_line(command.lines[0], command.environment),
                env=command.environment,
                cwd=command.working_directory,
                stdout=log,
                start_new_session=True,
            )

    def _read_ending(self) -> Ending | None:
        code = self._process.poll() if self._process else None
        if code is None:
            return None
        exit = Exit(False, code if code >= 0 else None, -code if code < 0 else None)
        return explain_exit(str(self._starts), exit, self._read_raw_log(), self._launch.secrets)

    def _read_raw_log(self) -> str:
        return keep_tail([read_from(str(self.log))])


def _is_listening(url: str) -> bool:
    parts = urlsplit(url)
    try:
        with socket.create_connection((parts.hostname, parts.port or 80), timeout=1):
            return True
    except OSError:
        return False
