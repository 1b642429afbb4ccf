"""Hooks, and two servers on one device, under the shipped units."""

import json

import pytest

from tests.harness.agent import wait_for_status
from tests.harness.box import wait_until
from tests.systemd.rig import COMMAND, KEPT, NGRAM, TRIAL, render_config, render_unit
from tests.systemd.scenes import Scene

pytestmark = pytest.mark.systemd

# /srv is read-only in the agent's sandbox.
HOOK = """\
#!/bin/sh
echo "$1|$JETSPEC_WHY|${JETSPEC_RESULT:-}|$(wc -l </srv/sim/starts.jsonl)" >>/srv/calls
env | grep ^JETSPEC_ >/srv/variables
[ "$1" = "after all" ] || . /srv/answer
"""
HOOKS = {
    "before_restart": "/srv/hook 'before $1 %i'",
    "after_restart": ["/srv/hook", "after all"],
    "timeout": 3,
}
APP = "[Unit]\nRequires=vllm.service\n[Service]\nExecStart=tail -f /dev/null\n"
VLM = "/run/jetspec/instances/vlm/status.json"


def take_calls(box):
    """Each hook's name, why, result, and the starts of vLLM by then."""
    lines = box.sh("cat /srv/calls; : >/srv/calls").stdout.splitlines()
    return [line.replace("before $1 %i", "before").replace("after all", "after") for line in lines]


def test_a_hook_defers_allows_and_encloses_and_cannot_keep_a_rejected_command(box):
    scene = Scene(box)
    box.write("/srv/hook", HOOK, mode=0o755)
    box.write("/srv/answer", "echo not docked; exit 1")
    box.write("/etc/systemd/system/vllm.service", render_unit())
    box.write("/etc/systemd/system/app.service", APP)
    scene.write_config(speculation=NGRAM, hooks=HOOKS)
    scene.systemctl("enable", "--now", "vllm", "jetspec")
    scene.systemctl("start", "app")
    deferred = scene.wait_for(reason="Deferred", phase="waiting")
    assert "not docked" in deferred["message"]
    wait_until(lambda: len(box.read("/srv/calls").splitlines()) >= 2)
    assert (set(take_calls(box)), scene.count_restarts()) == ({"before|trial||1"}, 0)
    outage = json.loads(scene.jetspec("plan", "--json").stdout)["outage"]
    assert (outage["units"], outage["minutes"]["if_rejected"]) == (["app.service"], 16)
    variables = set(box.read("/srv/variables").splitlines())
    assert {"JETSPEC_UNIT=vllm.service", "JETSPEC_OUTAGE_SECONDS=480"} <= variables

    box.write("/srv/answer", "")
    assert scene.wait_for(phase="settled")["reason"] == "Passed"
    assert take_calls(box)[-2:] == ["before|trial||1", "after|trial|serving|2"]
    kept = scene.read_process()

    # The trial and the way back are one outage, so the hook is not asked again and cannot refuse.
    scene.hold_trial(hooks=HOOKS)
    box.write("/srv/answer", "exit 1")
    scene.jetspec("abort")
    assert scene.wait_for(phase="settled")["reason"] == "Aborted"
    assert scene.read_process() == kept
    assert take_calls(box) == ["before|trial||2", "after|trial|serving|4"]

    # With the agent killed and none to follow it, after_restart still waits for the way back.
    box.write("/srv/answer", "")
    scene.hold_trial(hooks=HOOKS)
    box.write("/run/systemd/system/jetspec.service.d/once.conf", "[Service]\nRestart=no\n")
    scene.systemctl("daemon-reload")
    scene.kill("jetspec")
    wait_until(lambda: "after" in box.read("/srv/calls"))
    assert scene.read_process() == kept
    assert take_calls(box) == ["before|trial||4", "after|trial|serving|6"]

    # A release does not wait for a hook that hangs.
    box.write("/srv/answer", "sleep 1000")
    scene.jetspec("release", "--restart")
    wait_until(lambda: "after" in box.read("/srv/calls"))
    assert take_calls(box) == ["before|revert||6", "after|revert|serving|7"]
    assert box.run("pgrep", "-x", "sleep", check=False).stdout == ""


def test_two_instances_take_turns_through_a_kill_and_keep_to_their_own_units(box):
    scene = Scene(box)
    box.write("/srv/hook", HOOK, mode=0o755)
    box.write("/srv/answer", "")
    box.write("/etc/systemd/system/vlm.service", render_unit(f"{COMMAND} --port 8001"))
    scene.start()
    scene.systemctl("start", "vlm")
    wait_until(lambda: scene.count_restarts() == 1)

    def list_restarted():
        return ["vlm" if "8001" in argv else "vllm" for argv in scene.list_starts()[2:]]

    def wait_for_vlm(**fields):
        return wait_for_status(box, path=VLM, **fields)

    # The first start of the first agent's candidate never ends, so its trial lasts.
    scene.set_profile(faults=[{"kind": "never_ready", "starts": [3]}])
    scene.ask(speculation=NGRAM, hooks={"after_restart": HOOKS["after_restart"]})
    wait_until(lambda: list_restarted() == ["vllm"])
    box.write("/etc/jetspec/vlm.toml", render_config(speculation=NGRAM))
    scene.systemctl("start", "jetspec@vlm")
    assert "jetspec.service" in wait_for_vlm(reason="UnitNotManageable")["message"]

    box.write("/etc/jetspec/vlm.toml", render_config(speculation=NGRAM, service={"unit": "vlm"}))
    scene.systemctl("restart", "jetspec@vlm")  # Which runs its `recover`.
    wait_for_vlm(reason="Deferred")
    assert box.exists(TRIAL) and list_restarted() == ["vllm"]

    scene.kill("jetspec")
    done = scene.jetspec("wait", "--instance", "vlm", "--json", "--timeout=240", timeout=270)
    assert (json.loads(done.stdout)["reason"], scene.wait()["reason"]) == ("Passed", "Passed")
    assert list_restarted() == ["vllm", "vllm", "vllm", "vlm"]
    assert take_calls(box)[0].startswith("after|trial|serving|")
    warnings = (*scene.read_status()["warnings"], *wait_for_vlm()["warnings"])
    assert "OtherUnit" not in {warning["reason"] for warning in warnings}
    assert 'jetspec_health{jetspec_instance="vlm"} 0' in box.read(
        VLM.replace("status.json", "jetspec.prom")
    )

    # The drop-in is a claim even with its agent stopped.
    scene.systemctl("stop", "jetspec@vlm")
    assert "jetspec@vlm" in wait_for_vlm(phase="stopped")["hint"]
    claim = scene.settle(speculation={"enabled": False}, service={"unit": "vlm"})
    assert claim["reason"] == "UnitNotManageable"
    assert scene.jetspec("release", "--unit", "vlm").returncode == 1
    assert box.exists(KEPT.replace("vllm", "vlm"))
    assert scene.jetspec("release", "--instance", "vlm").returncode == 0
    assert not box.exists(KEPT.replace("vllm", "vlm")) and box.exists(KEPT)
