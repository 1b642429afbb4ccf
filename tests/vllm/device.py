"""A box with the real CPU vLLM as vllm.service, driven through the TOML file alone."""

import json
from pathlib import Path

import tomli_w

from tests.harness.agent import CONFIG, apply_config
from tests.harness.vllm_env import ensure_vllm

EDITING, QUESTIONS = "/etc/jetspec/editing.txt", "/etc/jetspec/questions.txt"
UNIT = "/etc/systemd/system/vllm.service"
MANAGER = "/etc/systemd/system.conf.d/offline.conf"
PATIENCE = 3600
_STARTED = "39f53479d3a045ac8e11786248231fbf"


class RealDevice:
    def __init__(self, box, model, unseen_offline=False):
        """`box` has not booted yet. Returns once vLLM serves.

        `unseen_offline` sets HF_HUB_OFFLINE for all units rather than in this one, so that
        jetspec cannot know that a draft is absent, and vLLM gets to fail on it.
        """
        self.box = box
        ensure_vllm().install(box, model=model)
        if unseen_offline:
            box.write(UNIT, box.read(UNIT).replace('Environment="HF_HUB_OFFLINE=1"\n', ""))
            box.write(MANAGER, "[Manager]\nDefaultEnvironment=HF_HUB_OFFLINE=1\n")
        for prompts in (EDITING, QUESTIONS):
            box.write(prompts, Path(__file__).with_name(Path(prompts).name).read_text())
        box.write(CONFIG, "# Nothing is asked for yet.\n")
        box.boot()
        box.run("systemctl", "enable", "--now", "vllm", "jetspec")
        box.run("jetspec", "wait", f"--timeout={PATIENCE}", timeout=PATIENCE)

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
        argv, flag = self.read_arguments(), "--speculative-config"
        return json.loads(argv[argv.index(flag) + 1]) if flag in argv else None

    def read_run(self, status):
        return json.loads(self.box.run("jetspec", "history", "--json", status["run"]["id"]).stdout)
