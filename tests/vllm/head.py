"""A toy EAGLE-3 head, fitted once into the cache: `python -m tests.vllm.head` prints its folder."""

from pathlib import Path

from tests.harness.tiers import build_once
from tests.harness.vllm_env import SMALL_MODEL, ensure_vllm

SCRIPT = Path(__file__).with_name("fit_head.py")
PROMPTS = Path(__file__).with_name("questions.txt")
HEAD = {"method": "eagle3", "model": "/srv/head", "num_speculative_tokens": 3}
"""Its speculative config, once its folder is bound there."""


def ensure_head():
    """The head for SMALL_MODEL that has memorised the start of its answers to PROMPTS."""
    vllm = ensure_vllm()
    recipe = repr((vllm.folder.name, SCRIPT.read_text(), PROMPTS.read_text()))

    def fit(folder):
        vllm.run_python(SCRIPT, SMALL_MODEL, PROMPTS, folder)

    return build_once("head", recipe, fit)


def check_head_runs(device, status):
    """By the process, the status and the verdict alike, on the prompts that the head knows."""
    running, result = device.read_speculation(), status["verification"]
    assert (status["health"], status["serving"]) == (0, 1)
    assert HEAD.items() <= running.items()
    assert running == status["service"]["speculative_config"] == result["speculative_config"]
    assert result["acceptance_rate"] > 0.7
    assert len(result["acceptance_per_position"]) == 3


if __name__ == "__main__":
    print(ensure_head())
