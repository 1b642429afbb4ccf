"""A toy EAGLE-3 head, fitted once into the cache: `python -m tests.vllm.head` prints its folder."""

from pathlib import Path

from tests.harness.tiers import build_once
from tests.harness.vllm_env import SMALL_MODEL, ensure_vllm

SCRIPT = Path(__file__).with_name("fit_head.py")
PROMPTS = Path(__file__).with_name("questions.txt")


def ensure_head():
    """The head for SMALL_MODEL that has memorised the start of its answers to PROMPTS."""
    vllm = ensure_vllm()
    recipe = repr((vllm.folder.name, SCRIPT.read_text(), PROMPTS.read_text()))

    def fit(folder):
        vllm.run_python(SCRIPT, SMALL_MODEL, PROMPTS, folder)

    return build_once("head", recipe, fit)


if __name__ == "__main__":
    print(ensure_head())
