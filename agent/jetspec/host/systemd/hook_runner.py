"""Run the hooks of one outage, in a unit of their own that outlives the agent and has no sandbox.

The agent and this process talk through a folder:

    job.json    what to run; the agent writes it
    stage.json  how far this has come
    result      how the outage ended; the agent writes it

Everything is imported at the start, since the package may be upgraded or removed while it waits.
"""

import json
import os
import signal
import subprocess
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

from jetspec.command.redact import find_secrets, redact
from jetspec.host.files import lock_file, write_file
from jetspec.host.process import keep_tail, read_output, run_program, start_program

POLL_SECONDS = 0.25
GRACE_SECONDS = 2.0
"""From SIGTERM to SIGKILL, for a hook that has run out of time."""

_MOST_OUTPUT = 16 << 10
_MOST_QUOTED = 200


class Outage:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._job: dict[str, Any] = json.loads((self._folder / "job.json").read_text())
        self._stopped = False

    def run(self) -> None:
        job = self._job
        signal.signal(signal.SIGTERM, self._stop)
        problem, timed_out = self._run_hook("before_restart", job["patience"], {})
        refusal = problem if job["variables"]["JETSPEC_WHY"] == "trial" else None
        # A hook that was cut off may have done half of its work, which after_restart undoes.
        if timed_out or not refusal:
            self._report("closing" if refusal else "open", refusal)
            result = "cancelled" if refusal else self._await_result()
            self._run_hook("after_restart", job["timeout"], {"JETSPEC_RESULT": result})
        self._report("idle", refusal)

    def _stop(self, *_: object) -> None:
        self._stopped = True

    def _run_hook(self, name: str, seconds: float, more: dict[str, str]) -> tuple[str | None, bool]:
        """Run a hook and log its output. Return how it failed, and whether by running too long."""
        if not (argv := self._job[name]):
            return None, False
        problem, timed_out, output = _call(argv, seconds, self._job["variables"] | more)
        secrets = [*self._job["secrets"], *find_secrets(os.environ, [" ".join(argv)])]
        lines = [*filter(None, redact(output, secrets).strip().splitlines())]
        print(*lines, f"{name} {problem or 'succeeded'}.", sep="\n", flush=True)
        quoted = f": {lines[-1].strip()[:_MOST_QUOTED]}" if lines else ""
        return problem and problem + quoted, timed_out

    def _await_result(self) -> str:
        """Wait for the agent to say how the outage ended, or find out while there is no agent."""
        attended_at = time.monotonic()
        while not self._stopped:
            with suppress(OSError):
                return (self._folder / "result").read_text()
            with self._try_lock() as unattended:
                pass
            # A search can outlast start_timeout, so that counts from the agent's end.
            attended_at = attended_at if unattended else time.monotonic()
            is_late = time.monotonic() - attended_at > self._job["start_timeout"]
            if unattended and (result := self._observe_result(is_late)):
                # Under the lock, so that nobody restarts vLLM in the belief that this still waits.
                with self._try_lock() as unattended:
                    if unattended:
                        self._report("closing")
                        return result
            time.sleep(4 * POLL_SECONDS if unattended else POLL_SECONDS)
        return "down"

    @contextmanager
    def _try_lock(self) -> Iterator[bool]:
        """Try the lock that the agent, `recover` and `release` hold while they run."""
        with ExitStack() as stack:
            try:
                free = stack.enter_context(lock_file(Path(self._job["lock"])))
            except FileNotFoundError:  # The package was removed, with its folder.
                free = True
            yield free

    def _observe_result(self, is_late: bool) -> str | None:
        """Return the result as systemd and vLLM tell it, or None while it may still change."""
        job = self._job
        argv = ["systemctl", job["scope"], "show", "-pActiveState,Job,InvocationID,DropInPaths"]
        shown = run_program([*argv, "--", job["unit"]], timeout=None).stdout
        unit = dict(line.partition("=")[::2] for line in shown.splitlines())
        # After a kill of the agent, `recover` has yet to take the lock and end the trial.
        if not unit.get("Job") and (is_late or job["trial"] not in unit.get("DropInPaths", "")):
            if _is_healthy(job["url"]):
                return "cancelled" if unit.get("InvocationID") == job["invocation"] else "serving"
            if unit.get("ActiveState") in ("inactive", "failed"):
                return "down"
        return "down" if is_late else None

    def _report(self, stage: str, refusal: str | None = None) -> None:
        # With /run full or gone, the hooks must run all the same.
        with suppress(OSError):
            now = {"stage": stage, "since": time.monotonic(), "refusal": refusal}
            if self._folder.is_dir():
                write_file(self._folder / "stage.json", json.dumps(now).encode(), durable=False)


def _call(
    argv: list[str], seconds: float, variables: dict[str, str]
) -> tuple[str | None, bool, str]:
    """Run a program. Return how it failed, whether it timed out, and the end of its output."""
    try:
        process = start_program(argv, variables, start_new_session=True)
    except OSError as error:
        return f"could not be run: {argv[0]}: {error.strerror}", False, ""
    tail = bytearray()
    # A thread, since a child that the hook leaves behind keeps the pipe open and may write to it.
    reader = threading.Thread(target=_keep_end, args=(process, tail), daemon=True)
    reader.start()
    try:
        code, timed_out = process.wait(seconds), False
        problem = (
            f"was killed by signal {-code}" if code < 0 else f"exited {code}" if code else None
        )
    except subprocess.TimeoutExpired:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(GRACE_SECONDS)
        problem, timed_out = f"did not end within {seconds:.0f} s", True
    reader.join(POLL_SECONDS)
    output = bytes(tail)
    # The first line may have been cut within a secret, which could then not be masked.
    whole = output if len(output) < _MOST_OUTPUT else output.partition(b"\n")[2]
    return problem, timed_out, keep_tail([whole])


def _keep_end(process: subprocess.Popen[bytes], tail: bytearray) -> None:
    for block in read_output(process):
        tail[:] = (tail + block)[-_MOST_OUTPUT:]


def _is_healthy(url: str) -> bool:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        opener.open(f"{url}/health", timeout=5).close()
    except (OSError, ValueError, HTTPException):
        return False
    return True
