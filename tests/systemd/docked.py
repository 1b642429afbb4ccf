"""A scene whose vLLM runs in a container of a real engine."""

import json

from tests.harness.box import wait_until
from tests.systemd.rig import read_tuning
from tests.systemd.scenes import Scene

MODEL = "example/model"
SERVE = f"{MODEL} --gpu-memory-utilization 0.8"


class Docked(Scene):
    def __init__(self, box, engine="docker", board="thor", **options):
        super().__init__(box, board=board, **{"available_gib": 120, **options})
        self._engine = engine

    def engine(self, *argv, **options):
        return self.box.run(self._engine, *argv, **options).stdout

    def inspect(self, *names):
        """Those named, or else all that run."""
        names = names or self.engine("ps", "--quiet").split()
        return json.loads(self.engine("inspect", *names, check=False) or "[]") if names else []

    def read_process(self):
        """The speculation and the share of the one running container; None unless there is one."""
        running = self.inspect()
        if len(running) != 1:
            return None
        return read_tuning([part for word in running[0]["Args"] for part in word.split("=", 1)])

    def wait_for_answer(self, port=8000, key=None):
        wait_until(lambda: self.box.fetch(f"http://127.0.0.1:{port}/v1/models", key), what="vLLM")

    def crash(self):
        """Ends vLLM behind the engine's back."""
        (container,) = self.inspect()
        self.box.run("kill", "-KILL", container["State"]["Pid"])


def list_warnings(status):
    return {warning["reason"] for warning in status["warnings"]}
