"""A kept command is watched, and gives way when it stops being good; but only then."""

import time

import pytest

from tests.harness.boards import make_sysroot
from tests.harness.box import SYSROOT, wait_until
from tests.systemd.rig import COMMAND, KEPT, NGRAM, render_unit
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


def test_a_kept_command_that_dies_hangs_or_no_longer_starts(box):
    scene = Scene(box)
    scene.keep()
    scene.set_profile(faults=when_speculating("crash", exit_code=0))
    expect_fall_back(scene, "Crashed")
    assert scene.take_restarts() == 1

    keep_again(scene)
    scene.set_profile(faults=when_speculating("hang"))
    expect_fall_back(scene, "Hung")
    assert scene.take_restarts() == 1

    keep_again(scene)
    scene.set_profile(version="0.35.0", faults=when_speculating("invalid_config"))
    scene.systemctl("restart", "vllm")
    status = expect_fall_back(scene, "ConfigRejected")
    assert (status["service"]["vllm_version"], scene.take_restarts()) == ("0.35.0", 2)


def test_what_is_no_cause_to_fall_back(box):
    scene = Scene(box)
    good = scene.keep(unit=render_unit(f"{COMMAND} --max-num-seqs 8"))

    # Every seat is taken for longer than three probes wait, but tokens flow.
    scene.set_profile(step_ms=40)
    with scene.hold_request(streams=8):
        began = scene.wait()["updated_at_unix"]
        status = scene.wait_for(lambda status: status["updated_at_unix"] > began + 20)
    assert (status["reason"], status["serving"], scene.take_restarts()) == ("Passed", 1, 0)
    scene.set_profile()

    make_sysroot(box.path(SYSROOT), "orin-agx", power_mode="MODE_30W", available_gib=60)
    stale = scene.wait_for(lambda status: status["verification"]["stale"], phase="settled")
    assert "StaleVerdict" in [warning["reason"] for warning in stale["warnings"]]
    assert (stale["reason"], stale["run"], scene.take_restarts()) == ("Passed", status["run"], 0)

    # A new version needs a new baseline: the operator's restart, and two of ours.
    scene.set_profile(version="0.35.0")
    scene.systemctl("restart", "vllm")
    again = scene.wait_for(lambda s: s["run"]["id"] > status["run"]["id"], phase="settled")
    assert (again["reason"], again["verification"]["stale"]) == ("Passed", False)
    assert again["verification"]["verified_at_unix"] > status["verification"]["verified_at_unix"]
    assert (scene.read_process(), scene.take_restarts()) == (good, 3)


def test_two_boots_lost_in_a_row_end_a_kept_command(box):
    scene = Scene(box)
    good = scene.keep(verify={"watch_interval": 60})
    # The first cut ends the boot in which it was proven, which does not count against it.
    for _ in range(2):
        box.cut()
        box.boot()
        assert (scene.wait()["reason"], scene.read_process()) == ("Passed", good)
    box.cut()
    box.boot()
    expect_fall_back(scene, "Crashed")
