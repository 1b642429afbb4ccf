"""A unit that already speculates, a new vLLM, and edits that would get round the limit."""

import json
import time

import pytest

from tests.systemd.rig import COMMAND, KEPT, NGRAM, render_unit
from tests.systemd.scenes import OWN, Scene

pytestmark = [pytest.mark.systemd, pytest.mark.timeout(900)]

FAST = {"method": "eagle3", "model": "example/head", "num_speculative_tokens": 6}
SPECULATING = f"{COMMAND} --speculative-config '{json.dumps(FAST)}'"
FLAG = "--per-request-spec-decode-metrics"


def list_warnings(status):
    return [warning["reason"] for warning in status["warnings"]]


def test_the_units_own_setting_wins_unless_another_is_named(box):
    scene = Scene(box)
    auto = {"speculation": {"enabled": True}, "service": {"max_restarts": 2}}
    status = scene.start(render_unit(SPECULATING), {"step_ms": 15}, **auto)
    assert (status["reason"], scene.take_restarts()) == ("Passed", 2), status["message"]
    assert (scene.read_process(), box.exists(KEPT)) == ((FAST, 0.8), False)
    assert status["conditions"]["Verified"]["status"]
    result = status["verification"]
    assert result["throughput_gain"] <= result["throughput_gain_ceiling"]
    roles = [each["role"] for each in scene.read_record(status)["measurements"]]
    assert roles == ["incumbent", "plain"]

    # A new vLLM is verified in place. It is faster, so that a loaded machine cannot slow it.
    scene.set_profile(version="0.33.0", step_ms=10)
    scene.systemctl("restart", "vllm")
    status = scene.wait_for(lambda each: each["run"]["changes"], phase="settled", serving=1)
    assert (status["reason"], scene.take_restarts()) == ("Passed", 1), status["message"]
    change = {"name": "vllm_version", "before": "0.32.0", "after": "0.33.0"}
    assert status["run"]["changes"] == [change]
    assert "0.33.0" in scene.jetspec("history", status["run"]["id"]).stdout

    status = scene.settle(speculation={**NGRAM, "num_speculative_tokens": 2})
    assert (status["reason"], scene.read_process()[0]["method"]) == ("Passed", "ngram")
    assert "Slower" in list_warnings(status)
    assert status["verification"]["incumbent"]["speculative_config"] == FAST
    assert scene.jetspec("status").returncode == 0


def test_a_unit_that_cannot_start_without_speculation_gets_it_back(box):
    scene = Scene(box)
    scene.start(render_unit(f"{SPECULATING} {FLAG} summary"))
    status = scene.settle(speculation={"enabled": False})
    assert (status["reason"], status["health"], scene.take_restarts()) == ("ConfigRejected", 1, 2)
    assert FLAG in status["hint"]
    assert (scene.read_process(), box.exists(KEPT)) == ((FAST, 0.8), False)


def test_saves_that_each_cut_a_trial_short_share_one_limit(box):
    scene = Scene(box)
    limit = {"max_restarts": 2, "drain_timeout": 0}
    scene.start(service=limit)
    scene.hold_trial(service=limit)
    for _ in range(4):
        scene.wait_for(scene.ask(speculation=scene.make_candidate(), service=limit))
        time.sleep(0.5)
    status = scene.wait()
    assert (status["reason"], scene.take_restarts()) == ("RestartLimit", 2)
    assert (status["run"]["inherited_restarts"], scene.read_process()) == (2, OWN)


def test_looking_at_a_unit_changes_nothing_and_the_agent_repairs_a_damaged_drop_in(box):
    scene = Scene(box)
    scene.keep()
    scene.systemctl("stop", "jetspec")
    whole = box.read(KEPT)
    damaged = whole.replace("# record: {", "# record: ")
    box.write(KEPT, damaged)
    assert scene.jetspec("plan").returncode == 1
    assert box.read(KEPT) == damaged

    scene.systemctl("start", "jetspec")
    assert (scene.wait()["reason"], scene.take_restarts(), box.read(KEPT)) == ("Passed", 0, whole)
