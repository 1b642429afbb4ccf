"""One run against the real vLLM. The machine's speed decides the verdict, so none is expected:
what is checked is that the verdict follows from the figures, and what runs from the verdict."""

import pytest

from tests.harness.tiers import skip_if_unavailable
from tests.harness.vllm_env import SMALL_MODEL
from tests.vllm.device import EDITING, RealDevice

pytestmark = pytest.mark.vllm


def expect_reasons(result):
    gain, drop = result["throughput_gain"], result["tpot_drop"]
    at_one = "Passed" if gain >= 0.3 and drop >= 0.2 else "Marginal" if gain >= 0.1 else "NoGain"
    return {at_one, "LoadRegression"} if result["load_throughput_gain"] < 0 else {at_one}


def test_ngram_is_applied_measured_and_judged(make_box):
    with skip_if_unavailable():
        device = RealDevice(make_box(simulator=False, boot=False), SMALL_MODEL)
    status, restarts = device.apply(
        # No restart is left for a second trial, which would double the time.
        service={"max_restarts": 2},
        speculation={"enabled": True, "method": "ngram", "num_speculative_tokens": 4},
        workload={"prompts": EDITING, "output_tokens": 24},
    )
    result = status["verification"]
    assert result, status
    assert status["reason"] in expect_reasons(result)
    assert result["acceptance_rate"] > 0
    assert len(result["acceptance_per_position"]) == 4
    for side in ("baseline", "candidate"):
        assert [run["concurrency"] for run in result[side]["runs"]] == [1, 8]
    kept = status["reason"] == "Passed"
    assert restarts == (1 if kept else 2)
    assert device.read_speculation() == (result["speculative_config"] if kept else None)
    assert status["service"]["speculative_config"] == device.read_speculation()
    assert (status["serving"], status["service"]["vllm_version"][:4]) == (1, "0.32")
