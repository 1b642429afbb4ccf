"""A box with the real CPU vLLM as vllm.service, driven through the TOML file alone."""

import json
from pathlib import Path

import tomli_w

from tests.harness.agent import CONFIG, apply_config, validate_status
from tests.harness.vllm_env import ensure_vllm
from tests.systemd.rig import read_tuning

EDITING, QUESTIONS = "/etc/jetspec/editing.txt", "/etc/jetspec/questions.txt"
UNIT = "/etc/systemd/system/vllm.service"
MANAGER = "/etc/systemd/system.conf.d/offline.conf"
NOTHING = "# Nothing is asked for yet.\n"
PATIENCE = 3600
# A small KV cache to fill with zeros, and no worker process that imports everything once more.
# That worker is what keeps to one thread; two would swing with whatever else the machine does.
QUICK_FLAGS = "--num-gpu-blocks-override 32"
QUICK_VARIABLES = "VLLM_ENABLE_V1_MULTIPROCESSING=0 OMP_NUM_THREADS=1"
_STARTED = "39f53479d3a045ac8e11786248231fbf"


class RealDevice:
    def __init__(self, box, model, unseen_offline=False, quick=False, flags="", vllm=None):
        """`box` has not booted yet. Returns once vLLM serves.

        `unseen_offline` sets HF_HUB_OFFLINE for all units rather than in this one, so that
        jetspec cannot know that a draft is absent, and vLLM gets to fail on it. `quick`
        shortens each start, at the price of figures that say less about an ordinary vLLM.
        `vllm` is another VllmEnv than the pinned one.
        """
        self.box = box
        extra = f"{QUICK_FLAGS} {flags}" if quick else flags
        (vllm or ensure_vllm()).install(box, model=model, extra=extra)
        if quick:
            box.write(f"{UNIT}.d/quick.conf", f"[Service]\nEnvironment={QUICK_VARIABLES}\n")
        if unseen_offline:
            box.write(UNIT, box.read(UNIT).replace('Environment="HF_HUB_OFFLINE=1"\n', ""))
            box.write(MANAGER, "[Manager]\nDefaultEnvironment=HF_HUB_OFFLINE=1\n")
        for prompts in (EDITING, QUESTIONS):
            box.write(prompts, Path(__file__).with_name(Path(prompts).name).read_text())
        box.write(CONFIG, NOTHING)
        box.boot()
        box.run("systemctl", "enable", "--now", "vllm", "jetspec")
        self.wait()

    def wait(self):
        argv = ("jetspec", "wait", "--json", f"--timeout={PATIENCE}")
        done = self.box.run(*argv, timeout=PATIENCE, check=False)
        return validate_status(json.loads(done.stdout))

    def apply(self, **tables):
        """The settled status, and the restarts that it took by systemd's count."""
        before = self.count_starts()
        status = apply_config(self.box, tomli_w.dumps(tables), timeout=PATIENCE)
        return status, self.count_starts() - before

    def count_starts(self):
        match = ("UNIT=vllm.service", f"MESSAGE_ID={_STARTED}")
        return len(self.box.run("journalctl", "--quiet", "--boot", *match).stdout.splitlines())

    def read_arguments(self):
        pid = self.box.show("vllm", "MainPID")
        return self.box.run("cat", f"/proc/{pid}/cmdline").stdout.split("\0")

    def read_speculation(self):
        return read_tuning(self.read_arguments())[0]

    def list_dropins(self):
        """Those of jetspec's that systemd has loaded."""
        return [path for path in self.box.show("vllm", "DropInPaths").split() if "jetspec" in path]

    def read_run(self, status):
        return json.loads(self.box.run("jetspec", "history", "--json", status["run"]["id"]).stdout)
