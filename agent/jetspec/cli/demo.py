"""`jetspec demo`: the daemon's own code, with a child process in place of a systemd unit."""

import argparse
import hashlib
import json
import os
import shlex
import shutil
import signal
import tempfile
import textwrap
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from jetspec.cli.views import make_console, show_headline, show_verification
from jetspec.config.load import read_config
from jetspec.config.model import Config
from jetspec.daemon.config_reader import load_config
from jetspec.daemon.logs import configure_logs
from jetspec.daemon.process import Daemon
from jetspec.demo.child import ChildService
from jetspec.demo.stage import Edit, list_edits, set_stage
from jetspec.host.files import write_file
from jetspec.host.locations import Locations
from jetspec.reasons import FINAL_PHASES, Reason, Refusal
from jetspec.report.document import Status
from jetspec.tuning import count

LOG_LINES = 12

_UNIT_COMMANDS = ("journalctl", "systemctl", "jetspec retry")
"""A hint that names one of these is for a real unit, and the demo hides it."""

_SIMULATED = (
    "The server and the board here are simulated, and so is every figure. The daemon, its "
    "benchmark and its verdicts are the real ones."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "server",
        nargs="*",
        metavar="-- COMMAND",
        help="a real `vllm serve ...` to start, tune as --config asks, and stop",
    )


def run(args: argparse.Namespace) -> int:
    console = make_console()
    configure_logs("error", with_status=False)
    if args.server and not args.config:
        raise Refusal(
            Reason.INVALID_CONFIG,
            "A real command needs a desired-state file.",
            "Run `jetspec demo --config FILE -- vllm serve MODEL`.",
        )
    loaded = load_config(read_config(args.locations.config) if args.config else Config())
    with tempfile.TemporaryDirectory(prefix="jetspec-demo-") as name:
        folder = Path(name)
        config = args.locations.config if args.config else folder / "jetspec.toml"
        sysroot = args.locations.sysroot if args.server else folder / "board"
        locations = Locations(config, folder / "state", folder / "run", sysroot)
        if args.server:
            argv = [_find_program(args.server[0]), *args.server[1:]]
            service = ChildService(argv, dict(os.environ), folder)
        else:
            console.print(_SIMULATED, style="bold")
            service = ChildService(*set_stage(folder), folder, directory=folder)
        try:
            service.start_first(loaded.config)
            last = _Operator(
                console, locations, service, [] if args.config else list_edits()
            ).play()
        finally:
            service.recover()
    if last is None:
        console.print("The demo was cut short, and its server is stopped.")
        return 130
    if args.server:
        _show_ending(console, last)
    else:
        console.print("\nThose figures were simulated.", style="bold")
    return last.health if args.config or last.health == 2 else 0


def _show_ending(console: Console, last: Status) -> None:
    service = last.service
    if last.health or not last.verification:
        return
    console.print("\nThe server is stopped. To run it so again, give it:")
    flags = {
        "--speculative-config": service.speculative_config
        and json.dumps(service.speculative_config),
        "--gpu-memory-utilization": service.gpu_memory_utilization,
    }
    words = [str(word) for flag in flags.items() if flag[1] for word in flag]
    console.print(f"    {shlex.join(words)}", style="cyan", soft_wrap=True)


def _find_program(name: str) -> str:
    path = shutil.which(name)
    if path is None:
        raise Refusal(Reason.UNIT_NOT_FOUND, f"There is no program named {name}.", "Give its path.")
    return str(Path(path).absolute())


class _Operator:
    """Makes an edit, follows the status until it settles, and makes the next."""

    def __init__(
        self, console: Console, locations: Locations, service: ChildService, edits: list[Edit]
    ) -> None:
        self._console, self._config, self._edits = console, locations.config, edits
        self._service, self._daemon = service, Daemon(locations, service)
        columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn())
        self._progress = Progress(*columns, console=console, transient=True)
        self._task = self._progress.add_task("", total=None)
        self._sha256: str | None = None
        self._said = ""
        self._last: Status | None = None

    def play(self) -> Status | None:
        """Run the daemon, and return its last status; None if the demo was interrupted."""
        if self._edits:
            self._make_edit()
        with self._progress:
            self._daemon.run(self._follow)
        return self._last

    def _make_edit(self) -> None:
        edit = self._edits.pop(0)
        self._console.print(f"\n{edit.title}:", style="bold")
        self._console.print(textwrap.indent(edit.text, "    "), style="cyan")
        write_file(self._config, edit.text.encode(), durable=False)
        self._sha256 = hashlib.sha256(edit.text.encode()).hexdigest()

    def _follow(self, status: Status) -> None:
        # To a daemon it means "reload". Here it means that the terminal has gone.
        signal.signal(signal.SIGHUP, lambda *_: self._daemon.stop())
        if self._last or self._sha256 not in (None, status.config.sha256):
            return
        if status.phase not in FINAL_PHASES:
            self._show_progress(status)
            return
        self._show_outcome(status)
        if self._edits and status.health < 2:
            self._make_edit()
        else:
            self._last = status
            self._daemon.stop()

    def _show_outcome(self, status: Status) -> None:
        console, document = self._console, status.model_dump(mode="json")
        if document["verification"]:
            show_verification(console, document["verification"])
        if status.health == 2:
            console.print("\nThe server's log ends:", style="bold")
            tail = "\n".join(self._service.read_log().splitlines()[-LOG_LINES:])
            console.print(textwrap.indent(tail, "    "), style="dim", soft_wrap=True)
        if any(word in (status.hint or "") for word in _UNIT_COMMANDS):
            document["hint"] = None
        console.print()
        show_headline(console, document)
        for warning in status.warnings:
            console.print(f"  Warning: {warning.message}", style="yellow")
        if restarts := status.run.restarts if status.run else 0:
            console.print(f"That took {count(restarts, 'restart')} of vLLM.")

    def _show_progress(self, status: Status) -> None:
        step = status.progress
        counted = step if step and step.total else None
        self._progress.update(
            self._task,
            description=counted.step if counted else status.phase,
            completed=(counted and counted.done) or 0,
            total=(counted and counted.total) or 1,
        )
        line = "Going back to the kept command." if status.phase == "reverting" else status.message
        if line != self._said and status.reason != Reason.PREPARING.value:
            self._said = line
            self._console.print(f"  {line}")
