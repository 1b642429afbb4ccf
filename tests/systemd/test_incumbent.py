"""A unit that already speculates, and edits that would get round the limit."""

import json
import time

import pytest

from tests.systemd.rig import COMMAND, KEPT, render_unit
from tests.systemd.scenes import OWN, Scene

pytestmark = [pytest.mark.systemd, pytest.mark.timeout(900)]

FAST = {"method": "eagle3", "model": "example/head", "num_speculative_tokens": 6}
SPECULATING = f"{COMMAND} --speculative-config '{json.dumps(FAST)}'"
FLAG = "--per-request-spec-decode-metrics"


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
