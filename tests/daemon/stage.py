"""A real daemon process and a simulated vLLM, in one temporary folder."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from jetspec.daemon.process import WATCH_STEP_MS
from tests.harness.agent import validate_status
from tests.harness.boards import make_sysroot
from tests.harness.box import wait_until
from tests.harness.simulator import MODEL, find_free_port, write_profile

# Far from every threshold, so that a loaded machine cannot change a verdict.
PROFILE = {"step_ms": 5, "drafts": {"ngram": {"acceptance": 0.95, "cost": 0.02, "drafting": 1.0}}}
SPECULATE = """\
[speculation]
enabled = true
method = "ngram"
num_speculative_tokens = 3
[workload]
output_tokens = 16
"""
STEP_SECONDS = WATCH_STEP_MS / 1000
INHERITED = ("JETSPEC_", "NOTIFY_SOCKET", "JOURNAL_STREAM", "WATCHDOG_", "VLLM_")


def write_vllm(folder):
    program = folder / "vllm"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m jetspec.demo.simulator "$@"\n')
    program.chmod(0o755)
    return [str(program), "serve", MODEL, "--port", str(find_free_port())]


def build_environment(folder, profile=PROFILE):
    write_profile(folder / "profile.json", profile)
    return {name: value for name, value in os.environ.items() if not name.startswith(INHERITED)} | {
        "JETSPEC_CONFIG": str(folder / "etc/jetspec.toml"),
        "JETSPEC_STATE_DIR": str(folder / "state"),
        "JETSPEC_RUNTIME_DIR": str(folder / "run"),
        "JETSPEC_SYSROOT": str(make_sysroot(folder / "board", "orin-agx")),
        "JETSPEC_SIM_PROFILE": str(folder / "profile.json"),
        "HF_HUB_OFFLINE": "1",
    }


def hash_text(text):
    return hashlib.sha256(text.encode()).hexdigest()


class Stage:
    def __init__(self, folder):
        self.folder, self.process = folder, None
        self.config = folder / "etc/jetspec.toml"
        self.config.parent.mkdir()
        self.command, self.environment = write_vllm(folder), build_environment(folder)
        self._log = folder / "daemon.log"
        self._log.touch()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        print(self.log)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def log_stream(self):
        """As systemd names a journal's stream."""
        return f"{self._log.stat().st_dev}:{self._log.stat().st_ino}"

    def start(self, phase="settled", **variables):
        self.launch(**variables)
        return self.wait_for(phase=phase)

    def launch(self, **variables):
        driver = Path(__file__).with_name("driver.py")
        (self.folder / "statuses.jsonl").write_text("")
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, driver, self.folder, *self.command],
                env=self.environment | variables,
                stdin=subprocess.DEVNULL,
                stderr=log,
            )

    def stop(self):
        if self.process:
            self.process.terminate()
            assert self.process.wait(60) == 0, self.log
            self.process = None

    def reload(self):
        self.process.send_signal(signal.SIGHUP)

    def save(self, text, path=None):
        path = path or self.config
        path.with_suffix(".new").write_text(text)
        path.with_suffix(".new").replace(path)

    def apply(self, text):
        self.save(text)
        self.reload()
        return self.wait_for_file(text)

    def list_statuses(self):
        """Every one that this process has published."""
        lines = (self.folder / "statuses.jsonl").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]

    def wait_for(self, accept=lambda status: True, timeout=90, **fields):
        def probe():
            assert self.process.poll() is None, self.log
            for status in self.list_statuses()[-1:]:
                if all(status[key] == fields[key] for key in fields) and accept(status):
                    return validate_status(status)
            return None

        return wait_until(probe, timeout, f"a status with {fields}", interval=0.05)

    def wait_until_asleep(self):
        """Past the cycle that follows the setting up of a watch."""
        return self.wait_for(lambda s: time.time() - s["observed_at_unix"] > 4 * STEP_SECONDS)

    def wait_for_file(self, text, phase="settled", **options):
        sha256 = None if text is None else hash_text(text)
        return self.wait_for(lambda s: s["config"]["sha256"] == sha256, phase=phase, **options)

    def jetspec(self, *argv):
        command = [sys.executable, "-m", "jetspec", *argv]
        return subprocess.run(command, env=self.environment, capture_output=True, text=True)
