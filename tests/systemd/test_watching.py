"""A kept command is watched, and gives way when it stops being good; but only then."""

import time

import pytest

from tests.harness.box import wait_until
from tests.systemd.rig import KEPT, NGRAM
from tests.systemd.scenes import ALWAYS, OWN, Scene

pytestmark = [pytest.mark.systemd, pytest.mark.timeout(900)]


def when_speculating(kind, **conditions):
    return [{"kind": kind, "when": "speculating", **conditions}]


def expect_fall_back(scene, reason):
    status = scene.wait_for(phase="settled", reason=reason, serving=1)
    assert (status["health"], scene.read_process()) == (1, OWN)
    assert not scene.box.exists(KEPT)
    return status


def keep_again(scene):
    scene.set_profile()
    scene.jetspec("retry")
    assert scene.wait()["reason"] == "Passed"
    scene.take_restarts()


def test_restarts_by_the_operator_are_no_crashes_but_a_crash_loop_is(box):
    scene = Scene(box)
    good = scene.keep(f"{ALWAYS}\nExecStartPre=sh -c '[ ! -e /run/slow ] || sleep 999'")
    for _ in range(3):
        scene.systemctl("restart", "vllm")
        assert scene.wait()["reason"] == "Passed"
    # Nor are restarts that cut a start short, of which the journal tells differently.
    box.write("/run/slow", "")
    for _ in range(4):
        scene.systemctl("restart", "--no-block", "vllm")
        wait_until(lambda: box.show("vllm", "SubState") == "start-pre")
        now = time.time()
        scene.wait_for(lambda status, now=now: status["observed_at_unix"] > now, reason="Starting")
    box.path("/run/slow").unlink()
    scene.systemctl("restart", "vllm")
    assert scene.wait()["reason"] == "Passed"
    assert (scene.read_process(), scene.take_restarts()) == (good, 4)

    scene.kill("vllm")
    wait_until(lambda: scene.read_process() and scene.count_restarts() == 6)
    assert scene.wait_for(phase="settled", serving=1)["reason"] == "Passed"

    # Between these deaths the unit reads "active", and each exits 0 as vLLM's API server can.
    scene.set_profile(faults=when_speculating("crash", after_seconds=1.5, exit_code=0))
    status = expect_fall_back(scene, "Crashed")
    assert "illegal memory access" in status["message"]

    # The verdict stands: another run does not bring the command back.
    scene.take_restarts()
    status = scene.settle(speculation=NGRAM, service={"max_restarts": 7})
    assert (status["reason"], scene.take_restarts()) == ("Crashed", 0)


def test_a_kept_command_that_dies_or_no_longer_starts(box):
    scene = Scene(box)
    scene.keep()
    scene.set_profile(faults=when_speculating("crash", exit_code=0))
    expect_fall_back(scene, "Crashed")
    assert scene.take_restarts() == 1

    keep_again(scene)
    scene.set_profile(version="0.35.0", faults=when_speculating("invalid_config"))
    scene.systemctl("restart", "vllm")
    status = expect_fall_back(scene, "ConfigRejected")
    assert (status["service"]["vllm_version"], scene.take_restarts()) == ("0.35.0", 2)
