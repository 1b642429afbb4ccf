"""The shipped catalogue against what experts publish, and recognising a served model in it."""

import json
from pathlib import Path

import pytest

from jetspec.core.drafts.checkpoints import parse_card, parse_model_config
from jetspec.core.facts import Device, ModelCard, ModelConfig, ModelReport, Shape
from jetspec.core.forecast import forecast_run
from jetspec.core.run.search import open_option
from jetspec.core.run.situation import describe_situation
from tests.core.driver import CATALOGUE, Driver
from tests.core.world import World

SETTINGS = json.loads(Path(__file__).with_name("settings.json").read_text())
QWEN, LLAMA = Shape("qwen3", 4096, 36, 151936), Shape("llama", 4096, 32, 128256)
GEMMA, QWEN_27B = Shape("gemma4", 5376, 60, 262144), Shape("qwen3_5", 5120, 64, 248320)
HEAD = "RedHatAI/Qwen3-8B-speculator.eagle3"


def plan(row, version="0.35.0"):
    """The candidates as `plan` lists them, each with its first command. No config can be read."""
    world = World()
    world.model, world.shown = row["target"], {"version": version}
    driver = Driver(world, speculation={"enabled": True})
    driver.device = Device(row["board"] if "or" in row["board"] else "thor", "39.2.0")
    driver.run_until(lambda: driver.state.trial)
    forecast = forecast_run(driver.state, driver.last_observation)
    situation = describe_situation(driver.state, driver.last_observation)
    return [(each, open_option(situation, each).tuning) for each, _ in forecast.options]


@pytest.mark.parametrize("row", SETTINGS, ids=lambda row: f"{row['target']}-{row['board']}")
def test_the_experts_choice_is_among_the_first_three(row):
    found = {(each.method, each.model): (each, tuning) for each, tuning in plan(row)[:3]}
    option, tuning = found[row["method"], row.get("draft")]
    assert (option.refusal, option.is_doubtful) == (None, False)
    assert row.get("extra", {}).items() <= tuning.speculative.items()
    if row["source"].startswith(("NVIDIA", "vllm-project")):
        assert tuning.depth == row.get("depth", tuning.depth)


@pytest.mark.parametrize(("version", "depth"), [("0.20.2", 8), ("0.27.1", 8), ("0.28.0", 15)])
def test_dflash_starts_no_deeper_than_the_release_can(version, depth):
    commands = (tuning for _, tuning in plan({"target": "Qwen/Qwen3-8B", "board": "thor"}, version))
    assert next(each.depth for each in commands if each.method == "dflash") == depth


def find(model, shape=None, card=None):
    """Each draft that is found, and whether the match is sure."""
    report = ModelReport(model, "local", ModelConfig(shape=shape), card=card)
    return {each.entry.model: each.is_sure for each in CATALOGUE.find(report)}


def test_every_entry_has_a_source_and_is_found_for_its_targets():
    for entry in CATALOGUE.entries:
        assert entry.source
        for target in entry.targets:
            assert find(f"org/{target}-FP8", CATALOGUE.shapes.get(target))[entry.model]
    assert set(CATALOGUE.shapes) <= {name for each in CATALOGUE.entries for name in each.targets}


@pytest.mark.parametrize(
    ("model", "card"),
    [
        ("Qwen/Qwen3-8B-AWQ", None),
        ("RedHatAI/Qwen3-8B-quantized.w4a16", None),
        ("google/Qwen3-8B-qat-w4a16-ct", None),
        ("unsloth/Qwen3-8B-unsloth-bnb-4bit", None),
        ("unsloth/Qwen3-8B-GGUF:Q4_K_M", None),
        ("/models/qwen3_8b-gptq-int4/", None),
        ("/models/Qwen--Qwen3-8B", None),
        ("/root/.cache/huggingface/hub/models--Qwen--Qwen3-8B-FP8/snapshots/abc123", None),
        ("/model", ModelCard("Qwen/Qwen3-8B", is_quantized=True)),
    ],
)
@pytest.mark.parametrize("shape", [QWEN, None])
def test_a_build_or_a_copy_is_a_sure_match(model, card, shape):
    assert find(model, shape, card)[HEAD] is True


@pytest.mark.parametrize(
    ("model", "shape", "card"),
    [
        ("/data/Qwen3-8B-v2", QWEN, None),
        ("/data/Qwen3-8B-v2", None, None),
        ("/model", QWEN, None),
        ("/data/qwen-8b", QWEN, None),
        ("/model", QWEN, ModelCard("Qwen/Qwen3-8B-Base", is_quantized=False)),
        ("me/support-bot", None, ModelCard("Qwen/Qwen3-8B", is_quantized=False)),
        ("/data/Qwen3-8B", Shape("qwen3", 4096, 30, 151936), None),
    ],
)
def test_a_fine_tune_or_a_bare_folder_is_a_doubtful_match(model, shape, card):
    found = find(model, shape, card)
    assert HEAD in found
    assert not any(found.values())


@pytest.mark.parametrize(
    ("model", "shape", "card"),
    [
        # Base models.
        ("Qwen/Qwen3-8B-Base", QWEN, None),
        ("meta-llama/Llama-3.1-8B", LLAMA, None),
        ("google/gemma-4-31B", GEMMA, None),
        ("/model", QWEN, ModelCard("Qwen/Qwen3-8B-Base", is_quantized=True)),
        # Other sizes.
        ("Qwen/Qwen3-0.6B", Shape("qwen3", 1024, 28, 151936), None),
        ("/data/Qwen3-8B-pruned", Shape("qwen3", 3072, 36, 151936), None),
        ("meta-llama/Llama-3.1-405B-Instruct", None, None),
        # Other families, some of the very same shape.
        ("meta-llama/Meta-Llama-3-8B-Instruct", LLAMA, None),
        ("Qwen/Qwen3.7-27B", QWEN_27B, None),
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B", Shape("nemotron_h", 2688, 52, 131072), None),
        ("/model", Shape("mistral", 4096, 32, 32768), None),
        ("google/gemma-3-12b-it", Shape("gemma3", 3840, 48, 262208), None),
        ("/", None, None),
        ("", None, None),
    ],
)
def test_no_match(model, shape, card):
    assert find(model, shape, card) == {}


def test_a_name_tells_models_of_one_shape_apart():
    assert all("3.6" in draft for draft in find("/data/Qwen3.6-27B-v2", QWEN_27B) if draft)


def test_a_multimodal_config_gives_the_language_models_shape():
    inner = {"model_type": "x", "hidden_size": 5376, "num_hidden_layers": 60, "vocab_size": 262144}
    assert parse_model_config({"model_type": "gemma4", "text_config": inner}).shape == GEMMA


@pytest.mark.parametrize(
    ("text", "card"),
    [
        ("---\nbase_model: a/b\ndate: 2026-99-99\n---\n# Title", ModelCard("a/b", False)),
        (
            "\ufeff---\r\nbase_model:\r\n- a/b\r\nbase_model_relation: quantized\r\n---\r\n",
            ModelCard("a/b", True),
        ),
        ("---\nbase_model: [a/b, c/d]\n---\n", None),
        ("---\nbase_model: [\n---\n", None),
        ("# Title\nbase_model: a/b\n", None),
    ],
)
def test_a_card(text, card):
    assert parse_card(text) == card
