"""The real CPU vLLM with what real clients send: constant traffic, a shared prefix, camera frames.

    python -m benchmarks.real_clients [traffic] [prefix] [vision]

As root, with nothing else running. A part takes under 10 minutes on two cores.
"""

import json
import time
from pathlib import Path
from statistics import mean

from benchmarks import frames
from benchmarks.real import NGRAM, make_workload, run_parts, try_edit
from tests.harness.agent import read_status
from tests.harness.box import wait_until
from tests.harness.vllm_env import DOWNLOAD, SMALL_MODEL, ensure_vllm
from tests.vllm import client
from tests.vllm.device import EDITING, QUESTIONS, RealDevice
from tests.vllm.head import HEAD, ensure_head

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ASKED, LOG = "/srv/asked.txt", "/srv/client.log"
WATCHED_SECONDS = 30
PASSES = 4


def time_client(box):
    """Its own time for whole requests over the next while, in ms a token."""
    began = time.time()
    time.sleep(WATCHED_SECONDS)
    return find_pace(a for a in map(json.loads, box.read(LOG).splitlines()) if a["at"] >= began)


def find_pace(answers):
    seconds, tokens = zip(*((each["seconds"], each["tokens"]) for each in answers), strict=True)
    return 1000 * sum(seconds) / sum(tokens)


def run_prefix(box):
    """Copy-editing after a system prompt that fills most of the window of 1,024 tokens."""
    device = RealDevice(box, SMALL_MODEL, quick=True)
    rules = " ".join(f"Rule {n}: keep the words of part {n} as they are." for n in range(1, 44))
    conversations = [
        [{"role": "system", "content": rules}, {"role": "user", "content": line}]
        for line in box.read(EDITING).splitlines()
    ]
    box.write(
        "/etc/jetspec/shared.jsonl", "\n".join(json.dumps({"messages": e}) for e in conversations)
    )
    box.write("/srv/client.py", Path(client.__file__).read_text())
    box.run("cp", EDITING, ASKED)

    def time_pass(number):
        """The first answer caches this pass's own prefix; the others are to the eight prompts."""
        box.write("/srv/rules.txt", rules.replace("Rule 1:", f"Rule {number}:"))
        argv = ("python3", "/srv/client.py", SMALL_MODEL, ASKED, LOG, "/srv/rules.txt", "8")
        box.run(*argv, timeout=300)
        return find_pace(map(json.loads, box.read(LOG).splitlines()[-8:]))

    def time_passes():
        """One pass takes seconds, over which a shared machine's speed varies by 10% or more."""
        paces = [time_pass(number) for number in range(2, 2 + PASSES)]
        print(f"the client's passes, in ms a token: {', '.join(f'{p:.1f}' for p in paces)}")
        return mean(paces)

    before = time_passes()
    try_edit(
        device,
        "a shared prefix",
        speculation={**NGRAM, "num_speculative_tokens": 5},
        workload=make_workload("shared.jsonl", client.TOKENS_WITH_SYSTEM),
        verify={"load_concurrency": 2, "on_marginal": "keep"},
    )
    result, after = read_status(box)["verification"], time_passes()
    timed = before / after - 1
    print(f"  the client timed {before:.1f} -> {after:.1f} ms a token, a gain of {timed:+.0%}")
    print(f"  expected for the clients: {result['client_throughput_gain']}")
    return [abs(result["throughput_gain"] - timed) <= 0.15]


def run_traffic(box):
    box.bind(ensure_head(), HEAD["model"])
    device = RealDevice(box, SMALL_MODEL, quick=True)
    box.write("/srv/client.py", Path(client.__file__).read_text())
    box.run("cp", QUESTIONS, ASKED)
    box.run("systemd-run", "python3", "/srv/client.py", SMALL_MODEL, ASKED, LOG)
    time.sleep(10)
    before = time_client(box)
    passed = try_edit(
        device,
        "a client that never pauses",
        ["Passed"],
        1,
        speculation={"enabled": True, **HEAD},
        service={"drain_timeout": "10s"},
        workload=make_workload(QUESTIONS, 16),
        verify={"watch_interval": "4s", "regression_after": "40s", "load_concurrency": 2},
    )
    after, status = time_client(box), read_status(box)
    if not passed:
        return [False]
    source, live, timed = status["verification"]["source"], status["live"], before / after - 1
    print(f"  source {source}; live {live}")
    print(f"  the client timed {before:.1f} -> {after:.1f} ms a token, a gain of {timed:+.0%}")

    box.sh(f"cp {EDITING} {ASKED}.new && mv {ASKED}.new {ASKED}")
    began, slow = time.monotonic(), time_client(box)
    wait_until(lambda: read_status(box)["reason"] != "Passed", 600, "a regression", interval=2)
    took, status = time.monotonic() - began, device.wait()
    print(f"\nother prompts: {slow:.1f} ms a token; {status['reason']} after {took:.0f} s")
    print(f"  {status['message']}\n  then {time_client(box):.1f} ms a token")
    went_back = status["reason"] == "Regressed" and device.read_speculation() is None
    return [source == "traffic", abs(live["gain"] - timed) <= 0.15, went_back]


def run_vision(box):
    download = f"import os; os.environ['HF_HUB_OFFLINE'] = '0'\n{DOWNLOAD}"
    ensure_vllm().run_python("-c", download, VISION_MODEL)
    # One tile a frame, or a CPU spends all its time before the first token.
    flags = "--mm-processor-kwargs.do_image_splitting false"
    device = RealDevice(box, VISION_MODEL, quick=True, flags=flags)
    box.write("/etc/jetspec/frames.jsonl", frames.write_prompts(4))
    try_edit(
        device,
        "camera frames",
        speculation={**NGRAM, "num_speculative_tokens": 3},
        workload=make_workload("frames.jsonl", 32),
        verify={"load_concurrency": 2},
    )
    memory = box.sh("grep VmRSS /proc/$(systemctl show -P MainPID jetspec)/status").stdout
    print(f"  the agent afterwards: {' '.join(memory.split())}")
    return [read_status(box)["verification"] is not None]


if __name__ == "__main__":
    run_parts({"traffic": run_traffic, "prefix": run_prefix, "vision": run_vision}, __doc__)
