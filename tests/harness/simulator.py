"""A simulated vLLM on a free loopback port, for the length of a `with` block."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

MODEL = "example/target-8b"
COMMAND = (sys.executable, "-m", "jetspec.demo.simulator")


def find_free_port(host="127.0.0.1"):
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        return probe.getsockname()[1]


def write_profile(path, profile):
    """Replace the file in one step, since a running server may read it at any moment."""
    fresh = Path(f"{path}.new")
    fresh.write_text(json.dumps(profile))
    fresh.replace(path)


@dataclass
class Simulator:
    url: str
    port: int
    process: subprocess.Popen
    folder: Path

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def set_profile(self, profile):
        """It holds from the next request on, and within 50 ms for those under way."""
        write_profile(self.folder / "profile.json", profile)

    def wait_until_ready(self, timeout=60):
        deadline = time.monotonic() + timeout
        while "Application startup complete" not in self.log:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The simulator did not start:\n{self.log}")
            time.sleep(0.01)


@contextmanager
def run_simulator(
    *flags, profile=None, speculative=None, model=MODEL, host="127.0.0.1", env=None, wait=True
):
    """`speculative` is the value of --speculative-config; `wait=False` is for failing starts."""
    port = find_free_port(host)
    argv = [*COMMAND, "serve", model, "--host", host, "--port", str(port), *flags]
    if speculative is not None:
        argv += ["--speculative-config", json.dumps(speculative)]
    with tempfile.TemporaryDirectory(prefix="jetspec-simulator-") as name:
        folder = Path(name)
        write_profile(folder / "profile.json", profile or {})
        environ = {key: value for key, value in os.environ.items() if key != "VLLM_API_KEY"}
        environ |= {"JETSPEC_SIM_PROFILE": str(folder / "profile.json"), **(env or {})}
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(argv, env=environ, stdout=log, stderr=log)
        try:
            address = f"[{host}]" if ":" in host else host
            simulator = Simulator(f"http://{address}:{port}", port, process, folder)
            if wait:
                simulator.wait_until_ready()
            yield simulator
        finally:
            process.kill()
            process.wait()
