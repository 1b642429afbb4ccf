"""The service has users and an operator, and jetspec gives way to both."""

import time

import pytest

from tests.harness.box import wait_until
from tests.systemd.rig import KEPT, NGRAM, TRIAL
from tests.systemd.scenes import ALWAYS, OWN, Scene

pytestmark = [pytest.mark.systemd, pytest.mark.timeout(900)]

DEPENDENT = "[Unit]\nRequires=vllm.service\nAfter=vllm.service\n[Service]\nExecStart=sleep 9999\n"


def write_window(box, opens, closes):
    """From so many hours from now, in the box's own time."""
    hour = int(box.run("date", "+%H").stdout)
    return f"{(hour + opens) % 24:02d}:00-{(hour + closes) % 24:02d}:00"


def test_a_restart_waits_for_requests_the_window_and_a_pause(box):
    scene = Scene(box)
    good = scene.keep()
    box.write("/etc/systemd/system/app.service", DEPENDENT)
    scene.systemctl("start", "app")

    with scene.hold_request(tokens=3000) as client:
        scene.ask(speculation=scene.make_candidate())
        assert client.wait(60) == 0
    assert (scene.wait()["reason"], scene.take_restarts()) == ("Passed", 1)
    assert box.show("app", "ActiveState") == "active"

    good, candidate = scene.read_process(), scene.make_candidate()
    scene.set_profile(step_ms=50)
    with scene.hold_request() as client:
        scene.ask(speculation=candidate, service={"drain_timeout": 1})
        assert scene.wait_for(phase="waiting", reason="Busy")["health"] == 1
        assert scene.jetspec("wait", "--timeout=1").returncode == 3
        assert client.poll() is None
        scene.ask(speculation=candidate, service={"restart_window": write_window(box, 3, 6)})
    scene.set_profile()
    scene.wait_for(phase="waiting", reason="OutsideWindow")
    assert scene.jetspec("wait", "--timeout=1").returncode == 3

    scene.ask(paused=True, speculation=candidate)
    assert scene.wait()["phase"] == "paused"
    assert (scene.read_process(), scene.take_restarts()) == (good, 0)

    # All but one hour of the day, which is across midnight at all but one hour of the day.
    status = scene.settle(
        speculation=candidate, service={"restart_window": write_window(box, 4, 3)}
    )
    assert (status["reason"], scene.take_restarts()) == ("Passed", 1)
    assert box.show("app", "ActiveState") == "active"


def test_a_stopped_unit_stays_stopped(box):
    scene = Scene(box)
    scene.keep(f"{ALWAYS}\nTimeoutStopSec=4")
    # Slow to stop, it is killed and reads "failed", like one that crashed.
    scene.set_profile(faults=[{"kind": "ignore_sigterm"}])
    scene.systemctl("stop", "vllm")
    scene.set_profile()
    assert box.show("vllm", "ActiveState") == "failed"
    status = scene.settle(speculation=scene.make_candidate())
    assert (status["reason"], status["health"], scene.take_restarts()) == ("UnitStopped", 2, 0)
    assert scene.jetspec("wait").returncode == 2 and box.exists(KEPT)

    scene.systemctl("start", "vllm")
    assert (scene.wait()["reason"], scene.take_restarts()) == ("Passed", 2)

    good = scene.read_process()
    scene.hold_trial()
    scene.systemctl("stop", "vllm")
    scene.wait_for(phase="settled", reason="UnitStopped")
    assert not box.exists(TRIAL)
    scene.systemctl("restart", "jetspec")
    assert (scene.wait()["reason"], scene.take_restarts()) == ("UnitStopped", 1)

    scene.systemctl("stop", "jetspec")
    scene.systemctl("start", "vllm")
    scene.wait_for_process(good)


def test_abort_retry_history_a_restart_in_a_trial_and_a_burst_of_saves(box):
    scene = Scene(box)
    good = scene.keep()
    assert scene.jetspec("wait").returncode == 0
    for command in ("run", "recover"):
        refused = scene.jetspec(command)
        assert refused.returncode == 1 and "Traceback" not in refused.stderr

    scene.hold_trial(service={"drain_timeout": 0})
    assert scene.jetspec("abort").returncode == 0
    aborted = scene.wait()
    assert (aborted["reason"], scene.read_process(), scene.take_restarts()) == ("Aborted", good, 2)
    assert scene.jetspec("wait").returncode == 1

    scene.set_profile()
    assert scene.jetspec("retry").returncode == 0
    status = scene.wait()
    assert status["reason"] == "Passed" and status["generation"] > aborted["generation"]

    box.write("/var/lib/jetspec/runs/000000.json", '{"attempts": []}')
    runs = scene.read_history()
    assert [run["outcome"]["reason"] for run in runs] == ["Passed", "Aborted", "Passed"]
    assert scene.read_history(2) == runs[1] and runs[1]["restarts"] == 2
    assert "Aborted" in scene.jetspec("history").stdout
    assert "token  4" in scene.jetspec("history", 3).stdout
    assert scene.jetspec("history", 9).returncode == 1

    # The operator's own restart starts a trial over, and is no verdict on it.
    scene.take_restarts()
    scene.hold_trial()
    scene.systemctl("restart", "vllm")
    scene.set_profile()
    assert (scene.wait()["reason"], scene.take_restarts()) == ("Passed", 2)

    # A burst of saves is one run, of the last.
    run = scene.read_status()["run"]["id"]
    burst = [scene.make_candidate(3) for _ in range(6)]
    for candidate in burst:
        scene.write_config(speculation=candidate)
        time.sleep(0.1)
    assert (scene.wait()["run"]["id"], scene.take_restarts()) == (run + 1, 1)
    assert scene.read_process()[0].items() >= burst[-1]["extra"].items()


def test_release(box):
    scene = Scene(box)
    good = scene.keep()
    assert scene.jetspec("release").returncode == 0
    assert "speculative" not in box.show("vllm", "ExecStart") and not box.exists(KEPT)
    status = scene.settle(speculation=scene.make_candidate())
    assert (status["reason"], scene.read_process(), scene.take_restarts()) == ("Released", good, 0)

    assert scene.jetspec("release", "--restart").returncode == 0
    status = scene.wait()
    assert (status["reason"], scene.read_process(), scene.take_restarts()) == ("Released", OWN, 1)

    scene.jetspec("retry")
    assert (scene.wait()["reason"], scene.take_restarts()) == ("Passed", 1)

    # In a trial, what runs is unproven: it is replaced though no restart was asked for.
    scene.hold_trial(service={"drain_timeout": 0})
    assert scene.jetspec("release").returncode == 0
    status = scene.wait()
    assert (status["reason"], scene.read_process(), scene.take_restarts()) == ("Released", OWN, 2)

    scene.ask(speculation=NGRAM)
    scene.jetspec("retry")
    assert (scene.wait()["reason"], scene.take_restarts()) == ("Passed", 1)

    scene.systemctl("stop", "jetspec")
    assert scene.jetspec("wait", "--timeout=0.5").returncode == 3
    box.write("/etc/jetspec/jetspec.toml", "[speculation")
    assert scene.jetspec("release", "--restart").returncode == 0
    scene.wait_for_process(OWN)
    box.reboot()
    status = scene.wait()
    assert (status["reason"], scene.read_process(), scene.take_restarts()) == ("Released", OWN, 2)
    wait_until(lambda: "jetspec" not in box.show("vllm", "DropInPaths"))
