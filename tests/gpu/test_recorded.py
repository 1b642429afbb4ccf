"""What the GPU tier recorded on an H100, put through today's checks, judge and cost model."""

import gzip
import json
from copy import deepcopy
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from jetspec.config.model import Verify
from jetspec.core.usage import Usage
from jetspec.core.verdict.cost import fit_costs
from jetspec.core.verdict.judge import judge_speculation
from jetspec.core.verdict.machine import Side
from jetspec.core.verdict.measurement import Measurement
from jetspec.server.failures import read_failure
from jetspec.server.metrics import parse_metrics
from tests.gpu.checks import TOLERANCE, check_case, find_gain
from tests.gpu.rig import describe_start

FOLDER = Path(__file__).parents[1] / "recordings/h100/tier"
RECORDS = json.loads(gzip.decompress((FOLDER / "records.json.gz").read_bytes()))
MEASUREMENTS = TypeAdapter(dict[str, list[Measurement]]).validate_json(
    gzip.decompress((FOLDER / "measurements.json.gz").read_bytes())
)


def judge(case):
    """Judge a case's last measurement against its first. Return that, and its server's record."""
    start = [each for each in RECORDS[case]["starts"] if each["speculative"]][-1]
    plain, *_, last = MEASUREMENTS[case]
    sides = Side((plain,)), Side((last,), start["speculative"]["method"])
    return judge_speculation(*sides, Verify()), start


def list_failures(case, records):
    return [each.text for each in check_case(case, records) if not each.holds]


@pytest.mark.parametrize("case", MEASUREMENTS)
def test_the_judge_agrees_with_the_plain_client(case):
    result, start = judge(case)
    assert result.throughput_gain == pytest.approx(find_gain(RECORDS[case], start), abs=0.05)
    assert result.finding.reason.value == ("NoGain" if case == "loser" else "Passed")
    assert result.machine_change is None


@pytest.mark.parametrize(
    ("cached", "new"), [(0, 100), (0, 2000), (0, 8000), (2000, 20), (8000, 20), (15000, 20)]
)
def test_the_cost_model_predicts_prompts_that_it_was_not_fitted_to(cached, new):
    costs = fit_costs(judge("memory")[0], MEASUREMENTS["memory"][-1].prefill_fraction)
    plain, head = (
        RECORDS[name]["starts"][0]["timings"][f"cached {cached}, new {new}, batch 1"]
        for name in ("costs-plain", "costs-eagle3-3")
    )
    first, step = plain["first_token_ms"] / 1000, plain["step_ms"] / 1000
    asked = Usage(1, 1, plain["prompt_tokens"], cached, 32, first, 31 * step, iterations=32)
    seen = head["tok_s"] / plain["tok_s"]
    assert costs.predict_speedup(asked) == pytest.approx(seen, abs=TOLERANCE)


@pytest.mark.parametrize("case", MEASUREMENTS)
def test_a_case_passes_as_recorded_and_fails_if_the_client_disagrees(case):
    assert list_failures(case, RECORDS) == []
    records = deepcopy(RECORDS)
    records[case]["starts"][0]["timings"]["workload"]["tok_s"] *= 1.3
    assert list_failures(case, records)


def test_a_search_fails_if_the_sweep_is_faster_or_did_not_finish():
    records = deepcopy(RECORDS)
    records["sweep-2"]["starts"][-1]["timings"]["workload"]["tok_s"] *= 1.1
    assert len(list_failures("search", records)) == 1
    assert len(list_failures("search", RECORDS | {"sweep-1": {}})) == 1


@pytest.mark.parametrize(("name", "misses", "seconds"), [("miss", 2, 29.3), ("hit", 0, 2.5)])
def test_a_log_tells_whether_the_compile_cache_was_missed(name, misses, seconds):
    log = (FOLDER / f"start-cache-{name}.log").read_text()
    start = describe_start(["--gpu-memory-utilization", "0.1"], log)
    assert (start["cache_misses"], start["compile_seconds"]) == (misses, seconds)
    assert start["cache_keys"] == ["a0e3cc74", "7db1f835"]


def test_the_share_that_the_log_asks_for_is_the_one_that_started():
    failure = read_failure((FOLDER / "start-memory-taken.log").read_text(), 1, None)
    assert failure.remedy == "lower"
    assert failure.fitting_share == RECORDS["memory"]["starts"][-1]["share"]


def test_the_counters_show_the_steps_that_the_client_saw():
    usage = parse_metrics((FOLDER / "metrics-eagle3.prom").read_text()).usage
    seen = RECORDS["sweep-3"]["starts"][1]["timings"]["workload"]
    assert usage.tokens_per_step == pytest.approx(seen["tokens_per_step"], rel=0.1)
    assert 1000 * usage.step_seconds == pytest.approx(seen["step_ms"], rel=0.1)
