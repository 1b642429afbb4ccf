from dataclasses import replace

import pytest

from jetspec.config.model import Config
from jetspec.core.drafts.checkpoints import choose_weights, parse_model_config
from jetspec.core.drafts.options import Option, build_speculative, list_options, models_to_check
from jetspec.core.facts import Device, ModelConfig, ModelReport
from jetspec.host.models.catalogue import read_catalogue
from jetspec.reasons import Reason
from tests.standins import hub

QWEN, QWEN_HEAD, QWEN_SMALL = (
    "Qwen/Qwen3-8B",
    "RedHatAI/Qwen3-8B-speculator.eagle3",
    "Qwen/Qwen3-0.6B",
)
TARGET, HEAD = parse_model_config(hub.TARGET), parse_model_config(hub.HEAD)
SMALL = replace(TARGET, hidden_size=1024)
THOR = Device("thor", "38.2.0")
LARGE = [THOR, Device("orin-agx", "36.4.3"), Device("orin-agx", "39.2.0"), Device()]


def options(*reports, device=THOR, target=QWEN, served=TARGET, version="0.32.0", **asked):
    config = Config(speculation={"enabled": True, **asked})
    known = {r.model: r for r in (ModelReport(target, "local", served), *reports)}
    return list_options(config, device, target, 8192, version, read_catalogue(), known)


def only(config, state="local", **asked):
    (option,) = options(ModelReport("a/draft", state, config), model="a/draft", **asked)
    return option


def refused(option):
    assert option.refusal is None or option.refusal.hint
    return option.refusal and option.refusal.reason


def warned(option):
    return [warning.reason for warning in option.warnings]


@pytest.mark.parametrize("device", LARGE)
def test_auto_tries_head_then_mtp_then_small_model_then_ngram(device):
    reports = ModelReport(QWEN_HEAD, "remote", HEAD), ModelReport(QWEN_SMALL, "local", SMALL)
    assert options(*reports, device=device, served=replace(TARGET, has_mtp=True)) == [
        Option("eagle3", QWEN_HEAD, needs_fetch=True),
        Option("mtp"),
        Option("draft_model", QWEN_SMALL),
        Option("ngram"),
    ]


@pytest.mark.parametrize("served", [TARGET, None])
@pytest.mark.parametrize("force", [False, True])
def test_auto_falls_back_to_ngram_for_an_unknown_model(served, force):
    found = options(target="me/mine", served=served, force=force)
    assert [refused(option) for option in found] == [Reason.NO_DRAFT] * 3 + [None]


@pytest.mark.parametrize("board", ["orin-nx", "orin-nano"])
@pytest.mark.parametrize(
    ("force", "allowed"), [(False, ["ngram"]), (True, ["mtp", "draft_model", "ngram"])]
)
def test_small_boards(board, force, allowed):
    found = options(device=Device(board), served=replace(TARGET, has_mtp=True), force=force)
    assert [option.method for option in found if not option.refusal] == allowed
    for option in found[:3]:
        assert Reason.UNSUPPORTED_BOARD in [refused(option), *warned(option)]


@pytest.mark.parametrize(
    "target",
    [
        "Qwen/Qwen3-8B-AWQ",
        "nvidia/Qwen3-8B-NVFP4",
        "RedHatAI/Qwen3-8B-quantized.w4a16",
        "unsloth/Qwen3-8B-unsloth-bnb-4bit",
        "unsloth/Qwen3-8B-GGUF:Q4_K_M",
        "/models/qwen3_8b-gptq-int4/",
        "/models/Qwen--Qwen3-8B",
        "/root/.cache/huggingface/hub/models--Qwen--Qwen3-8B-FP8/snapshots/abc123",
    ],
)
def test_builds_and_copies_of_a_target_match_it(target):
    assert options(target=target, method="eagle3")[0].model == QWEN_HEAD


@pytest.mark.parametrize(
    "target",
    ["Qwen/Qwen3-8B-Base", "deepseek-ai/DeepSeek-R1-0528-Qwen3-8B", "Qwen/Qwen3.8-27B", "/", ""],
)
@pytest.mark.parametrize("method", ["eagle3", "draft_model"])
def test_other_weights_have_no_draft(target, method):
    assert [refused(o) for o in options(target=target, method=method)] == [Reason.NO_DRAFT]


def test_each_listed_target_finds_exactly_its_own_draft():
    catalogue = read_catalogue()
    for entry in catalogue.entries:
        for target in entry.targets:
            assert catalogue.find(entry.method, f"org/{target}-FP8") == (entry.model,)
    assert catalogue.find("eagle3", "RedHatAI/Meta-Llama-3.1-8B-Instruct-FP8-dynamic")


@pytest.mark.parametrize(
    ("asked", "drafts"),
    [
        ({}, (QWEN_HEAD, QWEN_SMALL)),
        ({"method": "draft_model"}, (QWEN_SMALL,)),
        ({"model": ["b/b", "a/a"]}, ("b/b", "a/a")),
        ({"method": "ngram", "model": "left/over"}, ()),
    ],
)
def test_the_models_checked_are_the_models_tried(asked, drafts):
    assert models_to_check(Config(speculation=asked), QWEN, read_catalogue()) == (QWEN, *drafts)
    assert tuple(option.model for option in options(**asked) if option.model) == drafts


@pytest.mark.parametrize(
    ("method", "config", "fits"),
    [
        ("eagle3", HEAD, True),
        ("eagle3", replace(HEAD, hidden_size=4095), False),
        ("eagle3", replace(HEAD, hidden_size=2048, target_hidden_size=4096), True),
        ("eagle3", replace(HEAD, target_hidden_size=5120), False),
        ("eagle3", replace(HEAD, vocab_size=151936), False),
        ("eagle3", TARGET, False),
        ("eagle3", ModelConfig(), True),
        ("draft_model", SMALL, True),
        ("draft_model", replace(SMALL, vocab_size=128257), False),
        ("draft_model", HEAD, False),
        ("novel", replace(SMALL, vocab_size=7), True),
    ],
)
@pytest.mark.parametrize("force", [False, True])
def test_a_draft_must_fit_its_target(method, config, fits, force):
    option = only(config, method=method, force=force)
    assert refused(option) == (None if fits else Reason.DRAFT_UNAVAILABLE)


def test_vocabularies_may_differ_when_vllm_is_told_to_map_them():
    extra = {"use_heterogeneous_vocab": True}
    assert refused(only(replace(SMALL, vocab_size=7), extra=extra)) is None


def test_where_a_draft_is_decides_what_follows():
    assert refused(only(None, "absent")) == refused(only(None, "gated")) == Reason.DRAFT_UNAVAILABLE
    unknown = only(None, "unknown")
    assert (refused(unknown), warned(unknown)) == (None, [Reason.DRAFT_UNCHECKED])
    assert warned(only(HEAD, served=None)) == [Reason.DRAFT_UNCHECKED]
    assert only(HEAD, "remote").needs_fetch
    assert not only(HEAD, "remote", device=Device("orin-nano")).needs_fetch
    assert not only(HEAD, "remote", extra={"revision": "v2"}).needs_fetch


def test_a_short_window_is_a_warning():
    assert warned(only(replace(HEAD, window=8192))) == []
    assert warned(only(replace(HEAD, window=8191))) == [Reason.DRAFT_WINDOW]


def test_a_list_mixes_methods_and_keeps_its_refused_members():
    reports = ModelReport("a/gone", "absent"), ModelReport("a/small", "local", SMALL)
    found = options(*reports, model=["a/gone", "a/X-EAGLE3", "a/small"])
    assert [option.method for option in found if not option.refusal] == ["eagle3", "draft_model"]
    assert refused(found[0]) == Reason.DRAFT_UNAVAILABLE


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"method": "mtp"}, Reason.NO_DRAFT),
        ({"method": "mtp", "force": True}, None),
        ({"method": "mtp", "served": None}, None),
        ({"method": "novel"}, None),
        ({"method": "dflash"}, Reason.NO_DRAFT),
        ({"method": "draft_model", "version": "0.13.0"}, Reason.WRONG_RUNTIME),
        ({"method": "draft_model", "version": "0.20.2"}, None),
        ({"method": "dspark", "version": "0.20.2"}, Reason.WRONG_RUNTIME),
        ({"method": "dspark"}, None),
        ({"method": "ngram", "served": HEAD}, Reason.UNIT_NOT_MANAGEABLE),
    ],
)
def test_explicit_methods(asked, reason):
    assert [refused(option) for option in options(**asked)] == [reason]


def test_the_operators_depth_beats_the_drafts():
    block = ModelConfig("dflash", fixed_depth=15)
    assert only(block).fixed_depth == 15
    assert only(block, num_speculative_tokens=4).fixed_depth == 4


def test_the_flag():
    assert build_speculative(Option("eagle3", "a/b"), 5, {"quantization": "fp8"}) == {
        "method": "eagle3",
        "model": "a/b",
        "num_speculative_tokens": 5,
        "draft_tensor_parallel_size": 1,
        "quantization": "fp8",
    }
    assert build_speculative(Option("mtp"), 3, {}) == {"method": "mtp", "num_speculative_tokens": 3}


@pytest.mark.parametrize(
    ("extra", "lookup"),
    [
        ({}, (2, 4)),
        ({"prompt_lookup_max": 8}, (2, 8)),
        ({"prompt_lookup_max": 1}, (1, 1)),
        ({"prompt_lookup_min": 6}, (6, 6)),
    ],
)
def test_the_lookup_range_is_never_upside_down(extra, lookup):
    flag = build_speculative(Option("ngram"), 3, extra)
    assert (flag["prompt_lookup_min"], flag["prompt_lookup_max"]) == lookup


def speculator(kind):
    return {
        "speculators_model_type": kind,
        "speculators_config": {"proposal_methods": [{"speculative_tokens": 7}]},
        "transformer_layer_config": {"hidden_size": 64, "vocab_size": 99},
        "target_hidden_size": None,
    }


@pytest.mark.parametrize(
    ("config", "meant"),
    [
        (speculator("eagle3"), ModelConfig("eagle3", 99, 64)),
        (speculator("dflash"), ModelConfig("dflash", 99, 64, fixed_depth=7)),
        (
            {"architectures": ["DFlashDraftModel"], "block_size": 16},
            ModelConfig("dflash", fixed_depth=15),
        ),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, ModelConfig("eagle3")),
        ({"num_hidden_layers": 1, "draft_vocab_size": 32000}, ModelConfig("eagle3")),
        ({"num_hidden_layers": 1}, ModelConfig()),
        (
            {"text_config": {"num_hidden_layers": 40, "mtp_num_hidden_layers": 1}},
            ModelConfig("draft_model", has_mtp=True),
        ),
        ({"num_nextn_predict_layers": 0, "vocab_size": "many", "text_config": 1}, ModelConfig()),
    ],
)
def test_a_config_tells_its_method(config, meant):
    assert parse_model_config(config) == meant


def test_only_the_files_that_vllm_loads_are_chosen():
    names = ["a.safetensors", "b.safetensors", "p.bin", "training_args.bin", "onnx/m.safetensors"]
    assert choose_weights(names, None) == ["a.safetensors", "b.safetensors"]
    assert choose_weights(names, {"weight_map": {"x": "b.safetensors"}}) == ["b.safetensors"]
    assert choose_weights(names[2:], None) == ["p.bin"]
