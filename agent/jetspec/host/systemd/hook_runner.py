"""Runs the hooks of one outage, as a unit of its own: outside the sandbox, and whatever becomes
of the agent. Its one argument is the folder through which the two talk:

    job.json    what to run; the agent writes it
    stage.json  how far this has come
    result      how the outage ended; the agent writes it, or this does while there is no agent

It imports nothing of jetspec's, since the package may be upgraded or removed while it waits.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

POLL_SECONDS = 0.25
GRACE_SECONDS = 2.0
"""From SIGTERM to SIGKILL, for a hook that has run out of time."""

_MOST_OUTPUT = 16 << 10
_MOST_QUOTED = 200


class Outage:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._job: dict[str, Any] = json.loads((folder / "job.json").read_text())
        self._stopped = False

    def run(self) -> None:
        job = self._job
        signal.signal(signal.SIGTERM, self._stop)
        refusal = self._run_hook("before_restart", job["patience"], {})
        if refusal and job["variables"]["JETSPEC_WHY"] == "trial":
            self._report("idle", refusal)
            return
        self._report("open")
        self._run_hook("after_restart", job["timeout"], {"JETSPEC_RESULT": self._await_result()})
        self._report("idle")

    def _stop(self, *_: object) -> None:
        self._stopped = True

    def _run_hook(self, name: str, seconds: float, more: dict[str, str]) -> str | None:
        """How it failed, if it did."""
        if not self._job[name]:
            return None
        # A file, since a child that it leaves behind would keep a pipe open.
        with os.fdopen(os.memfd_create(name), "w+b") as output:
            problem = _call(
                self._job[name], seconds, self._job["variables"] | more, output.fileno()
            )
            output.seek(max(0, os.fstat(output.fileno()).st_size - _MOST_OUTPUT))
            lines = [*filter(None, output.read().decode(errors="replace").strip().splitlines())]
        print(*lines, f"{name} {problem or 'succeeded'}.", sep="\n", flush=True)
        return f"{problem}: {lines[-1].strip()[:_MOST_QUOTED]}" if problem and lines else problem

    def _await_result(self) -> str:
        late = time.monotonic() + self._job["start_timeout"]
        while not self._stopped:
            with suppress(OSError):
                return (self._folder / "result").read_text()
            with self._try_lock() as unattended:
                pass
            if unattended and (result := self._look(time.monotonic() > late)):
                # Under the lock, so that nobody restarts vLLM in the belief that this still waits.
                with self._try_lock() as unattended:
                    if unattended:
                        self._report("closing")
                        return result
            time.sleep(4 * POLL_SECONDS if unattended else POLL_SECONDS)
        return "down"

    @contextmanager
    def _try_lock(self) -> Iterator[bool]:
        """The lock that the agent, `recover` and `release` hold while they run."""
        try:
            descriptor = os.open(self._job["lock"], os.O_RDWR)
        except FileNotFoundError:
            yield True
            return
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            free = True
        except BlockingIOError:
            free = False
        try:
            yield free
        finally:
            os.close(descriptor)

    def _look(self, is_late: bool) -> str | None:
        """The result, as far as it can be told with no agent; None while vLLM is starting."""
        job = self._job
        argv = ["systemctl", job["scope"], "show", "--property=ActiveState,Job,InvocationID"]
        shown = subprocess.run([*argv, "--", job["unit"]], capture_output=True, text=True).stdout
        unit = dict(line.partition("=")[::2] for line in shown.splitlines())
        if not unit.get("Job"):
            if _is_healthy(job["url"]):
                return "cancelled" if unit.get("InvocationID") == job["invocation"] else "serving"
            if unit.get("ActiveState") in ("inactive", "failed"):
                return "down"
        return "down" if is_late else None

    def _report(self, stage: str, refusal: str | None = None) -> None:
        # With /run full or gone, the hooks must run all the same.
        with suppress(OSError):
            unfinished = self._folder / "stage.tmp"
            stage_now = {"stage": stage, "since": time.monotonic(), "refusal": refusal}
            unfinished.write_text(json.dumps(stage_now))
            unfinished.replace(self._folder / "stage.json")


def _call(argv: list[str], seconds: float, variables: dict[str, str], output: int) -> str | None:
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | variables,
            start_new_session=True,
        )
    except OSError as error:
        return f"could not be run: {argv[0]}: {error.strerror}"
    try:
        code = process.wait(seconds)
    except subprocess.TimeoutExpired:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(GRACE_SECONDS)
        return f"did not end within {seconds:.0f} s"
    if code < 0:
        return f"was killed by signal {-code}"
    return f"exited {code}" if code else None


def _is_healthy(url: str) -> bool:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        opener.open(f"{url}/health", timeout=5).close()
    except (OSError, ValueError, HTTPException):
        return False
    return True


if __name__ == "__main__":
    Outage(Path(sys.argv[1])).run()
