"""What follows a failed start, and the quantized head, in whole runs of the real core."""

import pytest

from jetspec.core.drafts.checkpoints import parse_model_config
from jetspec.core.drafts.options import QUANTIZED_HEAD, get_head_format
from jetspec.core.export import pin_kept
from jetspec.core.usage import Usage
from jetspec.reasons import Reason
from jetspec.tuning import Tuning
from tests.core import world as worlds
from tests.core.driver import Driver
from tests.core.scenario import EAGLE, HEAD, OWN, find_warning, list_restarts, settle
from tests.core.world import World

MTP = {"enabled": True, "method": "mtp", "num_speculative_tokens": 3}


def serve_mtp(version="0.33.0", quantized="faster", config=None, speculation=MTP):
    def find_fate(tuning):
        return quantized if get_head_format(tuning) else "fast" if tuning.speculative else "plain"

    world = World(find_fate)
    world.version = world.process.version = version
    driver = Driver(world, speculation=speculation)
    driver.configs = {
        world.model: parse_model_config({"num_nextn_predict_layers": 1, **(config or {})})
    }
    return driver


def list_heads(driver):
    return [get_head_format(tuning) for tuning in driver.world.starts[1:]]


@pytest.mark.parametrize(
    ("setting", "head"),
    [
        ({}, "nvfp4"),
        ({"version": "0.32.0"}, None),
        ({"config": {"torch_dtype": "float32"}}, None),
        ({"config": {"hidden_size": 1000}}, None),
        ({"config": {"quantization_config": {"quant_method": "gptq", "lm_head": True}}}, None),
        ({"config": {"quantization_config": {"quant_method": "modelopt", "ignore": []}}}, None),
        (
            {
                "config": {
                    "quantization_config": {"quant_method": "modelopt", "ignore": ["lm_head"]}
                }
            },
            "nvfp4",
        ),
        ({"speculation": {**MTP, "extra": {QUANTIZED_HEAD: "fp8"}}}, "fp8"),
        ({"speculation": {**MTP, "extra": {QUANTIZED_HEAD: False}}}, None),
    ],
)
def test_mtp_gets_a_quantized_head_where_that_can_work(setting, head):
    driver = serve_mtp(**setting)
    assert (settle(driver), list_heads(driver)) == (Reason.PASSED, [head])
    assert (QUANTIZED_HEAD in driver.world.process.tuning.speculative) == bool(head)


@pytest.mark.parametrize(
    "fate", ["no_quantized_head", "crashes_at_start", "crashes", "never_ready"]
)
def test_a_failure_with_it_is_followed_by_one_try_without(fate):
    driver = serve_mtp(quantized=fate)
    assert (settle(driver), list_heads(driver)) == (Reason.PASSED, ["nvfp4", None])
    assert pin_kept(driver.state, driver.observe())["speculation"]["extra"] == {
        QUANTIZED_HEAD: False
    }


def test_so_is_poor_acceptance(monkeypatch):
    poor = Usage(
        requests=12,
        generated_tokens=1300,
        drafts=1000,
        draft_tokens=3000,
        accepted_tokens=300,
        accepted_per_position=(300, 0, 0),
    )
    monkeypatch.setattr(worlds, "count_accepted", lambda depth: poor)
    driver = serve_mtp(quantized="deeper")
    assert (settle(driver), list_heads(driver)) == (Reason.PASSED, ["nvfp4", None])


def test_an_error_that_is_not_about_it_costs_no_second_start():
    driver = serve_mtp(quantized="rejected", speculation={**MTP, "num_speculative_tokens": "auto"})
    assert (settle(driver), len(list_restarts(driver))) == (Reason.CONFIG_REJECTED, 2)


def test_a_kept_change_is_offered_it_and_not_restarted_for_it():
    driver = serve_mtp("0.32.0", speculation={"enabled": True})
    driver.world.ngram_ceiling = 0.0
    settle(driver)
    starts = driver.world.upgrade("0.33.0")
    assert (settle(driver), len(driver.world.starts)) == (Reason.PASSED, starts)
    assert QUANTIZED_HEAD in find_warning(driver, Reason.UNTRIED).message
    driver.ask_retry()
    assert (settle(driver), get_head_format(driver.world.process.tuning)) == (
        Reason.PASSED,
        "nvfp4",
    )
    assert find_warning(driver, Reason.UNTRIED) is None


@pytest.mark.parametrize(
    ("depth", "works_up_to", "depths", "reason"),
    [
        ("auto", 2, [5, 1], Reason.PASSED),
        ("auto", 0, [5, 1, None], Reason.CRASHED),
        (5, 2, [5, None], Reason.CRASHED),
    ],
)
def test_a_crash_at_the_first_depth_gets_one_try_at_the_least(depth, works_up_to, depths, reason):
    def find_fate(tuning):
        return (
            "plain"
            if not tuning.depth
            else "fast"
            if tuning.depth <= works_up_to
            else "crashes_at_start"
        )

    driver = Driver(World(find_fate), speculation={**EAGLE, "num_speculative_tokens": depth})
    assert (settle(driver), [each for _, each, _ in list_restarts(driver)]) == (reason, depths)


def test_a_vllm_that_reports_no_share_is_given_one_after_a_lack_of_memory():
    world = World(
        lambda t: "plain" if not t.speculative else "fast" if t.share else "too_high", Tuning()
    )
    world.shown = {"share": None}
    driver = Driver(world, speculation=EAGLE)
    assert (settle(driver), [share for *_, share in list_restarts(driver)]) == (
        Reason.PASSED,
        [None, 0.85],
    )


def test_with_a_fixed_kv_cache_no_restart_or_hint_goes_to_the_share():
    driver = Driver(World({HEAD: "too_high"}), speculation=EAGLE)
    driver.world.fixed_kv_cache = True
    assert (settle(driver), list_restarts(driver)) == (
        Reason.OUT_OF_MEMORY,
        [("eagle3", 5, 0.8), OWN],
    )
    assert "--kv-cache-memory-bytes" in driver.summary.finding.hint


@pytest.mark.parametrize(("memory", "share"), [({}, 0.135), ({"draft_reserve": 0.05}, 0.1)])
def test_by_default_a_draft_takes_at_most_a_tenth_of_the_share(memory, share):
    driver = Driver(World(own=Tuning(None, 0.15)), speculation=EAGLE, memory=memory)
    assert (settle(driver), list_restarts(driver)) == (Reason.PASSED, [("eagle3", 5, share)])
