from dataclasses import replace

import pytest

from jetspec.config.model import Config
from jetspec.core.drafts.catalogue import Catalogue, CatalogueEntry
from jetspec.core.drafts.checkpoints import choose_weights, parse_model_config
from jetspec.core.drafts.options import Option, build_speculative, list_options, models_to_check
from jetspec.core.facts import Deployment, Device, ModelConfig, ModelReport
from jetspec.reasons import Reason
from jetspec.tuning import Tuning
from tests.standins import hub

QWEN, QWEN_HEAD, QWEN_SMALL = "Qwen/Qwen3-8B", "an/eagle3-head", "Qwen/Qwen3-0.6B"
CATALOGUE = Catalogue(
    (
        CatalogueEntry("eagle3", QWEN_HEAD, ("Qwen3-8B",)),
        CatalogueEntry("draft_model", QWEN_SMALL, ("Qwen3-8B",)),
    )
)
TARGET, HEAD = parse_model_config(hub.TARGET), parse_model_config(hub.HEAD)
SMALL = replace(TARGET, hidden_size=1024)
TWO_LAYERS = replace(TARGET, mtp_layers=2)
THOR = Device("thor", "38.2.0")
LARGE = [THOR, Device("orin-agx", "36.4.3"), Device("orin-agx", "39.2.0"), Device()]


def options(*reports, device=THOR, target=QWEN, served=TARGET, version="0.32.0", **asked):
    unit = Deployment(
        **{key: asked.pop(key) for key in vars(Deployment()) if key != "model" and key in asked}
    )
    config = Config(speculation={"enabled": True, **asked})
    known = {r.model: r for r in (ModelReport(target, "local", served), *reports)}
    return list_options(config, device, target, 8192, version, CATALOGUE, known, (), unit)


def only(config, state="local", **asked):
    (option,) = options(ModelReport("a/draft", state, config), model="a/draft", **asked)
    return option


def refused(option):
    assert option.refusal is None or option.refusal.hint
    return option.refusal and option.refusal.reason


def warned(option):
    return [warning.reason for warning in option.warnings]


@pytest.mark.parametrize("device", LARGE)
def test_auto_lists_heads_then_small_model_then_ngram(device):
    reports = ModelReport(QWEN_HEAD, "remote", HEAD), ModelReport(QWEN_SMALL, "local", SMALL)
    assert options(*reports, device=device, served=replace(TARGET, mtp_layers=1)) == [
        Option("mtp"),
        Option("eagle3", QWEN_HEAD, needs_fetch=True),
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
    ("force", "allowed"), [(False, ["mtp", "ngram"]), (True, ["mtp", "draft_model", "ngram"])]
)
def test_small_boards(board, force, allowed):
    found = options(device=Device(board), served=replace(TARGET, mtp_layers=1), force=force)
    assert [option.method for option in found if not option.refusal] == allowed
    assert found[0].warnings == ()
    assert "jetson-inference-mem-tune" in found[1].refusal.hint
    for option in found[1:3]:
        assert Reason.UNSUPPORTED_BOARD in [refused(option), *warned(option)]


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
    served = ModelReport(QWEN, "unknown")
    assert models_to_check(Config(speculation=asked), served, CATALOGUE) == (QWEN, *drafts)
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
        ({"method": "draft_model", "version": "0.14.1"}, Reason.WRONG_RUNTIME),
        ({"method": "draft_model", "version": "0.15.0"}, None),
        ({"method": "dspark", "version": "0.24.0"}, Reason.WRONG_RUNTIME),
        ({"method": "dspark", "version": "0.25.0"}, None),
        ({"method": "dflash", "model": "a/b", "version": "0.19.1"}, Reason.WRONG_RUNTIME),
        ({"method": "medusa", "model": "a/b", "version": "0.32.0"}, None),
        ({"method": "medusa", "model": "a/b", "version": "0.33.0"}, Reason.WRONG_RUNTIME),
        ({"method": "ngram", "async_scheduling": True}, Reason.WRONG_RUNTIME),
        ({"method": "ngram", "async_scheduling": True, "version": "0.35.0"}, None),
        ({"method": "ngram_gpu", "async_scheduling": True}, None),
        ({"method": "mtp", "served": TWO_LAYERS, "num_speculative_tokens": 1}, None),
        ({"method": "mtp", "served": TWO_LAYERS, "num_speculative_tokens": 4}, None),
        (
            {"method": "mtp", "served": TWO_LAYERS, "num_speculative_tokens": 3},
            Reason.CONFIG_REJECTED,
        ),
        ({"method": "ngram", "served": HEAD}, Reason.UNIT_NOT_MANAGEABLE),
    ],
)
def test_explicit_methods(asked, reason):
    assert [refused(option) for option in options(**asked)] == [reason]


def test_auto_takes_the_lookup_that_works_with_async_scheduling():
    found = options(target="me/mine", async_scheduling=True)
    assert [option.method for option in found if not option.refusal] == ["ngram_gpu"]


def test_only_the_operator_fixes_a_depth():
    block = ModelConfig("dflash", block=15)
    assert (only(block).fixed_depth, only(block).block) == (None, 15)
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
        (speculator("dflash"), ModelConfig("dflash", 99, 64, block=7)),
        (
            {"architectures": ["DFlashDraftModel"], "block_size": 16},
            ModelConfig("dflash", block=15),
        ),
        ({"dflash_config": {"block_size": 8}}, ModelConfig("dflash", block=7)),
        (
            {"model_type": "muse_glimmer_assistant", "block_size": 16},
            ModelConfig("dflash", block=15),
        ),
        ({"model_type": "gemma4_assistant"}, ModelConfig("mtp")),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, ModelConfig("eagle3")),
        ({"num_hidden_layers": 1, "draft_vocab_size": 32000}, ModelConfig("eagle3")),
        ({"num_hidden_layers": 1}, ModelConfig()),
        (
            {"text_config": {"num_hidden_layers": 40, "mtp_num_hidden_layers": 1}},
            ModelConfig("draft_model", mtp_layers=1),
        ),
        ({"num_nextn_predict_layers": 0, "vocab_size": "many", "text_config": 1}, ModelConfig()),
    ],
)
def test_a_config_tells_its_method(config, meant):
    assert replace(parse_model_config(config), shares_plain_head=True) == meant


def test_only_the_files_that_vllm_loads_are_chosen():
    names = ["a.safetensors", "b.safetensors", "p.bin", "training_args.bin", "onnx/m.safetensors"]
    assert choose_weights(names, None) == ["a.safetensors", "b.safetensors"]
    assert choose_weights(names, {"weight_map": {"x": "b.safetensors"}}) == ["b.safetensors"]
    assert choose_weights(names[2:], None) == ["p.bin"]


@pytest.mark.parametrize(
    ("tools", "extra", "lookup"),
    [
        (False, {}, (2, 4)),
        (True, {}, (8, 8)),
        (True, {"prompt_lookup_max": 5}, (5, 5)),
        (True, {"prompt_lookup_min": 3}, (3, 4)),
    ],
)
def test_ngram_waits_for_a_longer_match_where_tools_are_on(tools, extra, lookup):
    (option,) = options(method="ngram", tools=tools)
    config = build_speculative(option, 3, extra)
    assert (config["prompt_lookup_min"], config["prompt_lookup_max"]) == lookup


@pytest.mark.parametrize(
    ("version", "reason"), [("0.32.0", None), ("0.34.0", Reason.CONTEXT_REDUCED)]
)
def test_a_draft_model_that_would_shorten_the_context_is_refused(version, reason):
    assert (
        refused(only(replace(SMALL, window=4096), method="draft_model", version=version)) is reason
    )


DFLASH, DSPARK = ModelConfig("dflash", block=15), ModelConfig("dspark", block=7)


def test_a_draft_is_used_as_the_method_that_its_config_shows_or_refused_unfetched():
    report = ModelReport(QWEN_HEAD, "remote", DSPARK)
    [auto] = [each for each in options(report) if each.model == QWEN_HEAD]
    assert (auto.method, refused(auto), auto.needs_fetch) == ("dspark", None, True)
    [named] = options(report, method="eagle3")
    assert (refused(named), named.needs_fetch) == (Reason.DRAFT_UNAVAILABLE, False)
    assert refused(only(DSPARK, method="dflash")) is Reason.DRAFT_UNAVAILABLE
    assert refused(only(DSPARK, method="dflash", force=True)) is None


@pytest.mark.parametrize(
    ("keys", "last_refused", "first_allowed"),
    [
        ({"layer_types": ["sliding_attention", "full_attention"]}, "0.25.1", "0.26.0"),
        ({"layer_types": ["sliding_attention"]}, "0.24.0", "0.25.0"),
        ({"dflash_config": {"use_swa": True}}, "0.24.0", "0.25.0"),
        ({"layer_types": ["full_attention"], "sliding_window": 4096}, "0.19.1", "0.20.0"),
    ],
)
def test_dflash_with_sliding_windows_needs_a_newer_vllm(keys, last_refused, first_allowed):
    config = parse_model_config({"architectures": ["DFlashDraftModel"], **keys})
    assert refused(only(config, version=last_refused)) is Reason.WRONG_RUNTIME
    assert refused(only(config, version=first_allowed)) is None


@pytest.mark.parametrize(
    ("config", "setting", "ceiling"),
    [
        (DFLASH, {}, 8),
        (DSPARK, {}, 8),
        (HEAD, {"extra": {"parallel_drafting": True}}, 8),
        (HEAD, {}, None),
        (DFLASH, {"version": "0.28.0"}, None),
        (DFLASH, {"max_num_seqs": 200}, 11),
        (DFLASH, {"max_num_batched_tokens": 4096}, 16),
        (DFLASH, {"max_num_batched_tokens": 4096, "device": Device("thor", "", "", 122.0)}, 4),
    ],
)
def test_the_batch_limits_cap_a_parallel_drafts_depth_up_to_0_27(config, setting, ceiling):
    setting = {"version": "0.27.1", **setting}
    assert only(config, **setting).ceiling == ceiling
    assert refused(only(config, num_speculative_tokens=ceiling or 16, **setting)) is None
    if ceiling and ceiling < 16:
        too_deep = only(config, num_speculative_tokens=ceiling + 1, **setting)
        assert refused(too_deep) is Reason.CONFIG_REJECTED


@pytest.mark.parametrize(("sampling", "lossy"), [("fly", 1), ("synthetic", 1), ("block", 0)])
def test_sampling_that_changes_answers_is_a_warning(sampling, lossy):
    key = {"rejection_sample_method": sampling}
    own = Tuning({"method": "eagle3", "model": "other/head", **key})
    for option in (only(HEAD, extra=key), only(HEAD, own=own)):
        assert warned(option) == [Reason.ANSWERS_UNCHECKED] * lossy
