"""The real CPU vLLM in a real Docker container, from a pasted command to a verdict.

    python -m benchmarks.container

As root, with nothing else running. It takes about five minutes on two cores.
"""

import json
import shlex
import subprocess
import sys
import time

import tomli_w

from tests.harness.agent import CONFIG, install_source
from tests.harness.box import Box
from tests.harness.engine import ensure_engine_image
from tests.harness.vllm_env import SMALL_MODEL, ensure_vllm
from tests.vllm.device import PATIENCE, QUESTIONS, QUICK_FLAGS, QUICK_VARIABLES, UNIT
from tests.vllm.head import HEAD, PROMPTS, ensure_head
from tests.vllm.test_real import SETTINGS

IMAGE = "local/vllm-cpu"


def make_image(box, vllm):
    """The box's own Debian. vLLM's libraries are mounted, since they would take minutes to copy."""
    variables = {**vllm.environment, "PATH": f"{vllm.program.parent}:/usr/bin"}
    settings = [*(f"{name}={value}" for name, value in variables.items()), *QUICK_VARIABLES.split()]
    changes = shlex.join(f"--change=ENV {setting}" for setting in settings)
    files = (
        "--one-file-system --exclude='*docker*' --exclude='containerd*' bin etc lib lib64 tmp usr"
    )
    box.sh(f"tar -C / -c {files} | docker import {changes} - {IMAGE}", timeout=600)


def main():
    vllm, head = ensure_vllm(), ensure_head()
    with Box(ensure_engine_image()) as box:
        install_source(box)
        for folder in (*vllm.binds, head):
            box.bind(folder)
        box.write(QUESTIONS, PROMPTS.read_text())
        box.boot()
        make_image(box, vllm)
        box.run("systemctl", "enable", "--now", "jetspec")
        mounts = " ".join(f"-v {folder}:{folder}:ro" for folder in vllm.binds)
        pasted = (
            "sudo docker run -it --rm --pull always --runtime=nvidia --network host --ipc host "
            f"{mounts} -v {head}:{HEAD['model']}:ro "
            f"{IMAGE} vllm serve {SMALL_MODEL} --max-model-len 1024 "
            f"--gpu-memory-utilization 0.25 --enforce-eager --dtype float32 {QUICK_FLAGS}"
        )
        began = time.monotonic()
        done = box.run("jetspec", "init", "--now", "--", *pasted.split(), timeout=PATIENCE)
        serving = time.monotonic()
        print(done.stdout, box.read(UNIT), f"Serving after {serving - began:.0f} s.", sep="\n")
        box.write(CONFIG, tomli_w.dumps({"speculation": {"enabled": True, **HEAD}, **SETTINGS}))
        subprocess.run(box.command("jetspec", "wait"), timeout=PATIENCE)
        status = json.loads(box.run("jetspec", "status", "--json").stdout)
        restarts, outage = status["run"]["restarts"], status["outage_seconds_total"]
        print(f"{status['reason']} after another {time.monotonic() - serving:.0f} s.")
        print(f"Restarts: {restarts}, with {outage:.0f} s of outage.")
        print(box.run("docker", "inspect", "--format={{json .Args}}", "vllm").stdout)
    return status["reason"] != "Passed"


if __name__ == "__main__":
    sys.exit(main())
