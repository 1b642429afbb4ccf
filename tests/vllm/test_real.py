"""A real EAGLE-3 head on the real vLLM. Starts are slow, so `benchmarks.real` has the other runs.

The head knows its prompts by heart, which puts the gain far beyond any change of the machine's
speed between two starts.
"""

import json

import pytest

from tests.harness.tiers import skip_if_unavailable
from tests.harness.vllm_env import SMALL_MODEL
from tests.systemd.rig import KEPT
from tests.vllm.device import QUESTIONS, UNIT, RealDevice
from tests.vllm.head import HEAD, check_head_runs, ensure_head

pytestmark = pytest.mark.vllm

SETTINGS = {
    # The first token, and three whole steps. The head knows only the greedy answers.
    "workload": {"prompts": QUESTIONS, "output_tokens": 13, "request": {"temperature": 0}},
    "verify": {"load_concurrency": 2},
}


def test_a_head_is_kept_on_its_own_prompts(make_box):
    box = make_box(simulator=False, boot=False)
    with skip_if_unavailable():
        box.bind(ensure_head(), HEAD["model"])
        device = RealDevice(box, SMALL_MODEL, quick=True)
    unit = box.read(UNIT)

    status, restarts = device.apply(speculation={"enabled": True, **HEAD}, **SETTINGS)
    print(json.dumps(status, indent=1))
    assert (status["reason"], restarts) == ("Passed", 1), status["message"]
    check_head_runs(device, status)
    assert status["service"]["vllm_version"].startswith("0.32")
    assert (device.list_dropins(), box.read(UNIT)) == ([KEPT], unit)
    for side in ("baseline", "candidate"):
        assert [run["concurrency"] for run in status["verification"][side]["runs"]] == [1, 2]
    (attempt,) = device.read_run(status)["attempts"]
    running = status["service"]["speculative_config"]
    assert (attempt["reason"], attempt["speculative_config"]) == ("Passed", running)
