"""Whatever happens to the agent, the power or the disk, no unproven command stays in force."""

import json
from contextlib import contextmanager

import pytest

from benchmarks import chaos
from tests.harness.box import wait_until
from tests.systemd.rig import KEPT, TRIAL
from tests.systemd.scenes import OWN, STATE, Scene

pytestmark = [pytest.mark.systemd, pytest.mark.timeout(900)]


def test_a_trial_does_not_outlive_the_agent_or_the_power(box):
    scene = Scene(box)
    good = scene.keep()

    scene.hold_trial()
    scene.kill("jetspec")
    wait_until(lambda: scene.count_restarts() == 4, 120, "the way back, and the second try")
    scene.wait_for_trial()
    scene.kill("jetspec")
    status = scene.wait_for(phase="settled", reason="Interrupted")
    assert (scene.read_process(), status["run"]["restarts"], scene.take_restarts()) == (good, 4, 4)

    scene.hold_trial()
    scene.systemctl("stop", "jetspec")
    status = scene.read_status()
    assert (status["phase"], status["service"]["speculative_config"]) == ("stopped", None)
    scene.wait_for_process(good)
    assert scene.jetspec("recover").returncode == 0
    assert not box.exists(TRIAL) and scene.take_restarts() == 2

    scene.systemctl("start", "jetspec")
    scene.wait_for_trial()
    scene.take_restarts()
    box.cut()
    scene.set_profile()
    box.boot()
    status = scene.wait()
    assert (status["reason"], scene.read_process(), scene.take_restarts()) == (
        ("Interrupted", good, 1)
    )
    scene.systemctl("restart", "jetspec")
    assert (scene.wait()["reason"], scene.take_restarts()) == ("Interrupted", 0)
    scene.jetspec("retry")
    assert scene.wait()["reason"] == "Passed"


@contextmanager
def fill(box, folder):
    box.sh(f"cat /dev/zero >{folder}/filler 2>/dev/null || true")
    yield
    box.path(f"{folder}/filler").unlink()


@contextmanager
def freeze(box, folder):
    box.run("mount", "-o", "remount,ro", folder)
    yield
    box.run("mount", "-o", "remount,rw", folder)


def test_a_bad_disk_begins_no_trial_and_never_blocks_the_way_back(box):
    state, units = "/var/lib/jetspec", "/etc/systemd/system"
    for folder in (state, units):
        box.sh(f"mkdir -p {folder}; mount -t tmpfs -o size=2m,mode=755 disk {folder}")
    scene = Scene(box)
    good = scene.keep()

    for spoil, folder in [(freeze, state), (fill, units)]:
        with spoil(box, folder):
            status = scene.settle(speculation=scene.make_candidate())
            seen = (status["reason"], scene.read_process(), scene.take_restarts())
            assert seen == ("StorageFailed", good, 0), (spoil, folder)
        scene.wait_for(phase="settled", reason="Passed")
        assert scene.take_restarts() == 1
        good = scene.read_process()

    scene.hold_trial(service={"drain_timeout": 0})
    with fill(box, state):
        scene.jetspec("abort")
        assert (scene.wait()["serving"], scene.read_process(), scene.take_restarts()) == (
            (1, good, 2)
        )

    # The kept drop-in cannot be removed, so one under /run overrides it.
    with freeze(box, state), freeze(box, units):
        scene.set_profile(faults=[{"kind": "crash", "when": "speculating"}])
        scene.wait_for(phase="settled", reason="Crashed", serving=1)
        assert (scene.read_process(), scene.take_restarts()) == (OWN, 1)
        assert box.exists(KEPT)
    with freeze(box, state):
        released = scene.jetspec("release")
        assert released.returncode == 0 and released.stderr
        assert scene.wait()["reason"] == "Released" and not box.exists(KEPT)


def test_damaged_state_is_rebuilt_and_newer_state_is_left_alone(box):
    scene = Scene(box)
    good = scene.keep()

    def restart_on(text):
        scene.systemctl("stop", "jetspec")
        box.write(STATE, text)
        scene.systemctl("start", "jetspec")
        return scene.wait()

    torn = box.read(STATE)[:200]
    status = restart_on(torn)
    assert (status["reason"], scene.read_process(), scene.take_restarts()) == ("Passed", good, 0)
    assert "StateRebuilt" in [warning["reason"] for warning in status["warnings"]]
    assert box.read(f"{STATE}.corrupt") == torn
    assert [run["id"] for run in scene.read_history()] == [1, 2]

    newer = json.dumps({"version": 99, "data": {"unheard": "of"}})
    assert restart_on(newer)["reason"] == "Passed"
    status = scene.settle(speculation=scene.make_candidate())
    assert (status["reason"], scene.read_process()) == ("StorageFailed", good)
    scene.systemctl("stop", "jetspec")
    assert (box.read(STATE), box.exists(KEPT), scene.take_restarts()) == (newer, True, 0)


def test_the_chaos_benchmarks_rounds_that_change_the_unit(box):
    phases = {"restarting", "keeping", "reverting"}
    rounds = [each for each in chaos.plan_rounds(len(chaos.PHASES), seed=0) if each.phase in phases]
    assert {each.kind for each in rounds} == set(chaos.KINDS)
    device = chaos.Device(box)
    try:
        results = [device.play(each) for each in rounds]
    finally:
        device.reader.stop()
    assert {result.round.phase for result in results} == phases
    assert [result for result in results if result.problem] == []
    assert device.reader.reads
