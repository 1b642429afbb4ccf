"""What only a real systemd shows of a stop, a full /run, a damaged drop-in and a mask."""

import re

import pytest

from tests.harness.box import wait_until
from tests.systemd.rig import COMMAND, KEPT, NGRAM, render_unit
from tests.systemd.scenes import OWN, Scene

pytestmark = [pytest.mark.systemd, pytest.mark.timeout(600)]


def list_warnings(status):
    return [each["reason"] for each in status["warnings"]]


def test_a_stop_that_the_journal_lacks_a_damaged_drop_in_and_another_unit(box):
    scene = Scene(box)
    good = scene.keep("LogLevelMax=notice\nKillSignal=SIGKILL")
    scene.systemctl("restart", "vllm")
    assert scene.wait()["reason"] == "Passed"
    scene.systemctl("stop", "vllm")
    assert (scene.wait()["reason"], box.show("vllm", "ActiveState")) == ("UnitStopped", "failed")
    assert box.exists(KEPT)

    whole = box.read(KEPT)
    scene.systemctl("stop", "jetspec")
    damaged = whole.replace("# record: {", "# record: ")
    box.write(KEPT, damaged)
    assert (scene.jetspec("plan").returncode, box.read(KEPT)) == (1, damaged)
    scene.take_restarts()
    scene.systemctl("start", "jetspec")
    assert (scene.wait()["reason"], scene.take_restarts()) == ("UnitStopped", 0)
    assert box.read(KEPT) == whole

    # Cut after the line that empties ExecStart=, so that systemd cannot load the unit.
    scene.systemctl("stop", "jetspec")
    box.write(KEPT, whole[: whole.index("ExecStart=\n")] + "ExecStart=\n")
    box.reboot()
    scene.wait_for(phase="settled", reason="Passed")
    assert (box.read(KEPT), scene.read_process()) == (whole, good)

    newer = re.sub(r'"version": \d+', '"version": 99', whole)
    assert newer != whole
    box.write(KEPT, newer)
    assert (scene.wait()["reason"], box.read(KEPT)) == ("Passed", newer)
    box.write(KEPT, whole)

    assert list_warnings(scene.settle(service={"unit": "other"})) == ["OtherUnit"]
    assert scene.jetspec("release", "--unit", "vllm").returncode == 0
    assert (list_warnings(scene.wait()), box.exists(KEPT)) == ([], False)


def test_a_full_run_and_a_process_that_systemd_may_not_kill(box):
    scene = Scene(box)
    unit = render_unit(COMMAND, "SendSIGKILL=no\nTimeoutStopSec=0.5")
    assert list_warnings(scene.start(unit)) == ["UnitNotManageable"]

    box.sh("mount -o remount,size=$(($(df -m --output=used /run | tail -1) + 10))M /run")
    status = scene.settle(speculation=NGRAM)
    assert (status["reason"], scene.take_restarts()) == ("StorageFailed", 0)
    assert "/run" in status["message"]

    stubborn = [{"kind": kind, "when": "speculating"} for kind in ("garble", "ignore_sigterm")]
    scene.set_profile(faults=stubborn)
    box.sh("mount -o remount,size=200M /run")
    wait_until(lambda: (scene.read_process() or OWN)[0], 120, "the candidate")
    pid = box.show("vllm", "MainPID")
    assert f"PID {pid}" in scene.wait_for(reason="RevertFailed")["message"]

    box.run("kill", "-KILL", pid)
    box.sh("ln -sf /dev/null /etc/systemd/system/vllm.service; systemctl daemon-reload")
    assert "masked" in scene.wait_for(reason="NotServing", health=2)["message"]
