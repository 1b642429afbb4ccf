"""What the cases run on: a CUDA vLLM with the toy models or, to rehearse, the simulator."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from jetspec.demo.simulator.timing import H100
from jetspec.host.board import read_device
from tests.harness.simulator import write_profile
from tests.harness.tiers import TierUnavailable, find_cache

TOY = Path(__file__).with_name("toy")


class Stage:
    """A folder with a `vllm` to run, the models' files, and `machine`, which describes them."""

    variables: dict
    server_gib: float
    """The most memory that one server takes."""

    def __init__(self, folder):
        self.folder, self.cache, self.models = folder, folder, folder / "models"
        self.models.mkdir()
        self.began = time.monotonic()

    @property
    def share(self):
        """With a KV cache of a given size, this is only what must be free when vLLM starts."""
        return round(min(2 * self.server_gib / self.machine["memory_gib"], 0.8), 2)

    def count_side_by_side(self):
        fitting = int(self.machine["memory_gib"] / self.server_gib) - 1
        return max(1, min(fitting, os.cpu_count() * 7 // 8))

    def _write_launcher(self, python, module):
        launcher = self.folder / "vllm"
        launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(python)} -m {module} "$@"\n')
        launcher.chmod(0o755)


class GpuStage(Stage):
    def __init__(self, folder, python=None):
        super().__init__(folder)
        self._python = python or find_vllm_python()
        self.cache = find_cache() / "gpu"
        try:
            subprocess.run([self._python, TOY / "prepare.py", self.models], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            message = f"This needs a CUDA GPU, and a vLLM that {self._python} can run on it."
            raise TierUnavailable(message) from error
        device = read_device(Path("/"))
        self.machine = json.loads((self.models / "machine.json").read_text())
        self.machine |= {"board": device.board, "l4t": device.l4t, "power_mode": device.power_mode}
        # A Jetson's GPU memory also holds vLLM's own processes.
        self.server_gib = 8.0 if self.machine["integrated"] else 5.25
        self._write_launcher(self._python, "vllm.entrypoints.cli.main")
        plugin = folder / "plugin/jetspec_toy-0.dist-info"
        plugin.mkdir(parents=True)
        shutil.copy(TOY / "jetspec_toy.py", plugin.parent)
        (plugin / "METADATA").write_text("Name: jetspec-toy\nVersion: 0\n")
        (plugin / "entry_points.txt").write_text(
            "[vllm.general_plugins]\ntoy = jetspec_toy:register"
        )
        paths = filter(None, [str(plugin.parent), os.environ.get("PYTHONPATH")])
        self.variables = {
            "PYTHONPATH": os.pathsep.join(paths),
            "HF_HUB_OFFLINE": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "TRITON_CACHE_DIR": str(self.cache / "triton"),
            # Saves importing vLLM a second time in each start.
            "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        }

    def list_variables(self, case_folder):
        return self.variables

    @contextmanager
    def take_memory(self, case_folder):
        """Leave room for one server, but less than its share, as another program might."""
        argv = [self._python, TOY / "occupy.py", str(1.4 * self.server_gib)]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as neighbour:
            if not neighbour.stdout.readline():
                raise RuntimeError("The GPU's memory could not be taken.")
            yield

    def set_copying(self, case_folder, is_copying):
        """Do nothing: the prompts alone decide what a real ngram finds."""


class SimulatedStage(Stage):
    """It tests the tier's own code. Its figures say nothing about a GPU."""

    server_gib = 4.0

    def __init__(self, folder):
        super().__init__(folder)
        self.machine = {
            "gpu": "none: simulated",
            "memory_gib": 64.0,
            "vllm": H100["version"],
            "layers": 8,
        }
        self._write_launcher(sys.executable, "jetspec.demo.simulator")
        words = [f"word{number}" for number in range(1000)]
        (self.models / "words.json").write_text(json.dumps([words[:384], words[384:]]))
        llama = {"architectures": ["LlamaForCausalLM"], "vocab_size": 8192, "hidden_size": 4096}
        head = llama | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 8192}
        for name, config in {"target": llama, "head": head, "draft": llama}.items():
            (self.models / name).mkdir()
            (self.models / name / "config.json").write_text(json.dumps(config))
            (self.models / name / "model.safetensors").write_text("simulated")

    def count_side_by_side(self):
        return 4

    def list_variables(self, case_folder):
        self._set_profile(case_folder)
        return {"JETSPEC_SIM_PROFILE": str(case_folder / "profile.json")}

    @contextmanager
    def take_memory(self, case_folder):
        self._set_profile(case_folder, free_share=0.7 * self.share)
        yield

    def set_copying(self, case_folder, is_copying):
        self._set_profile(case_folder, matching=0.95 * is_copying)

    def _set_profile(self, case_folder, matching=0.0, free_share=1.0):
        ngram = H100["drafts"]["ngram"] | {"drafting": matching, "acceptance": 0.95}
        head = H100["drafts"]["eagle3"] | {"acceptance": 0.8, "cost": 0.1}
        faster = {"step_ms": 3.0, "prefill_ms": 7.0, "prefill_ms_per_token": 0.01}
        memory = {"free_share": free_share, "tokens_per_gib": 32768}
        rest = {
            "drafts": H100["drafts"] | {"ngram": ngram, "eagle3": head},
            "memory": memory,
            "copy": matching,
        }
        write_profile(case_folder / "profile.json", H100 | faster | rest)


def find_vllm_python():
    """Return the interpreter named in the first line of the `vllm` on PATH."""
    program = shutil.which("vllm")
    if program is None:
        raise TierUnavailable(
            "This needs a CUDA GPU and vLLM, and there is no vllm on PATH. "
            "Name the Python that has it: make test-gpu ARGS=--python=/path/to/bin/python"
        )
    with Path(program).open(errors="replace") as script:
        return script.readline().removeprefix("#!").split()[-1]
