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
from tests.vllm.head import ensure_head

pytestmark = pytest.mark.vllm

EAGLE3 = {"method": "eagle3", "model": "/srv/head", "num_speculative_tokens": 3}
SETTINGS = {
    # The first token, and three whole steps. The head knows only the greedy answers.
    "workload": {"prompts": QUESTIONS, "output_tokens": 13, "request": {"temperature": 0}},
    "verify": {"load_concurrency": 2},
}


def test_a_head_is_kept_on_its_own_prompts(make_box):
    box = make_box(simulator=False, boot=False)
    with skip_if_unavailable():
        box.bind(ensure_head(), EAGLE3["model"])
        device = RealDevice(box, SMALL_MODEL, quick=True)
    unit = box.read(UNIT)

    status, restarts = device.apply(speculation={"enabled": True, **EAGLE3}, **SETTINGS)
    print(json.dumps(status, indent=1))
    assert (status["reason"], restarts) == ("Passed", 1), status["message"]
    assert (status["health"], status["serving"]) == (0, 1)
    assert status["service"]["vllm_version"].startswith("0.32")
    assert (device.list_dropins(), box.read(UNIT)) == ([KEPT], unit)
    running, result = device.read_speculation(), status["verification"]
    assert EAGLE3.items() <= running.items()
    assert running == status["service"]["speculative_config"] == result["speculative_config"]
    assert result["acceptance_rate"] > 0.7
    assert len(result["acceptance_per_position"]) == 3
    for side in ("baseline", "candidate"):
        assert [run["concurrency"] for run in result[side]["runs"]] == [1, 2]
    (attempt,) = device.read_run(status)["attempts"]
    assert (attempt["reason"], attempt["speculative_config"]) == ("Passed", running)
