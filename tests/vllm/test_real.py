"""A real EAGLE-3 head on the real vLLM. Starts are slow, so the second test follows on the first.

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
    # One restart is held back for going back, so no search of depths follows.
    "service": {"max_restarts": 2},
    # The first token, and three whole steps. The head knows only the greedy answers.
    "workload": {"prompts": QUESTIONS, "output_tokens": 13, "request": {"temperature": 0}},
    "verify": {"load_concurrency": 2},
}


@pytest.fixture(scope="module")
def device(make_shared_box):
    box = make_shared_box(simulator=False, boot=False)
    with skip_if_unavailable():
        box.bind(ensure_head(), EAGLE3["model"])
        return RealDevice(box, SMALL_MODEL, quick=True)


@pytest.fixture(scope="module")
def first_run(device):
    return device.apply(speculation={"enabled": True, **EAGLE3}, **SETTINGS)


def check_head_runs(device, status):
    running = device.read_speculation()
    assert running == status["service"]["speculative_config"]
    assert EAGLE3.items() <= running.items()
    assert (status["health"], status["serving"]) == (0, 1)
    result = status["verification"]
    assert result["speculative_config"] == running
    assert result["acceptance_rate"] > 0.7
    assert len(result["acceptance_per_position"]) == 3


def test_a_head_is_kept_on_its_own_prompts(device, first_run):
    status, restarts = first_run
    print(json.dumps(status, indent=1))
    assert (status["reason"], restarts) == ("Passed", 1), status["message"]
    check_head_runs(device, status)
    assert KEPT in device.list_dropins()
    assert status["service"]["vllm_version"].startswith("0.32")
    for side in ("baseline", "candidate"):
        assert [run["concurrency"] for run in status["verification"][side]["runs"]] == [1, 2]
    (attempt,) = device.read_run(status)["attempts"]
    assert attempt["reason"] == "Passed"
    assert attempt["speculative_config"] == device.read_speculation()


@pytest.mark.usefixtures("first_run")
def test_a_unit_that_already_runs_the_head_ends_on_its_own_command(device):
    own, arguments = device.read_speculation(), device.read_arguments()
    assert own, "the first run did not keep the head"
    found = device.hand_over()
    assert (found["reason"], found["service"]["speculative_config"]) == ("Observing", own)
    unit = device.box.read(UNIT)

    status, restarts = device.apply(speculation={"enabled": True}, **SETTINGS)
    print(json.dumps(status, indent=1))
    roles = [each["role"] for each in device.read_run(status)["measurements"]]
    assert roles == ["incumbent", "plain"]
    # One to measure without speculation, and one to come back.
    assert (status["reason"], restarts) == ("Passed", 2), status["message"]
    check_head_runs(device, status)
    assert (device.read_arguments(), device.box.read(UNIT)) == (arguments, unit)
    assert device.list_dropins() == [] and not device.box.exists(KEPT)
