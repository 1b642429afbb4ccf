"""A trial harms nothing else: units that need vLLM, a saved edit, and a health watchdog."""

import pytest

from tests.harness.box import wait_until
from tests.systemd.rig import COMMAND, UNIT, render_unit
from tests.systemd.scenes import Scene, on_trial

pytestmark = pytest.mark.systemd

APPS = {"bound": "BindsTo", "needy": "Requires", "stopped": "BindsTo"}
APP = "[Unit]\n{}=vllm.service\nAfter=vllm.service\n[Service]\nExecStart=/bin/sleep infinity\n"
# The unit is active only once vLLM answers, so a failed start also stops a unit with Requires=.
READY = """\
EnvironmentFile=/etc/vllm.env
ExecStartPost=sh -c 'until /srv/is-healthy; do kill -0 $MAINPID || exit 1; sleep 0.1; done'
"""
IS_HEALTHY = """\
#!/bin/bash
exec 2>/dev/null 3<>/dev/tcp/127.0.0.1/8000 || exit 1
printf 'GET /health HTTP/1.0\\r\\n\\r\\n' >&3 && head -1 <&3 | grep -q 200
"""
WATCHDOG = """\
[Service]
ExecStart=sh -c 'while sleep 3; do /srv/is-healthy || systemctl restart vllm; done'
"""


def test_going_back_revives_dependents_and_deploys_no_edit_even_with_no_agent(box):
    scene = Scene(box)
    box.write("/srv/is-healthy", IS_HEALTHY, mode=0o755)
    box.write("/etc/vllm.env", "NAME=old\n")
    for name, link in APPS.items():
        box.write(f"/etc/systemd/system/{name}.service", APP.format(link))
    unit = render_unit(f"{COMMAND} --served-model-name ${{NAME}}", READY)
    kept = scene.keep(unit=unit)
    served = scene.list_starts()[-1]
    scene.systemctl("start", "bound", "needy")

    def check_apps():
        def list_active():
            return [name for name in APPS if box.show(name, "ActiveState") == "active"]

        wait_until(lambda: list_active() == ["bound", "needy"], what="the applications")

    scene.set_profile(faults=[on_trial("invalid_config")])
    status = scene.settle(speculation=scene.make_candidate())
    assert (status["reason"], scene.read_process()) == ("ConfigRejected", kept)
    check_apps()

    # The trial dies while the agent is frozen, and each kind of file has an edit.
    scene.hold_trial()
    scene.kill("jetspec", "STOP")
    scene.kill("vllm")
    wait_until(lambda: box.show("bound", "ActiveState") == "inactive")
    box.write("/etc/vllm.env", "NAME=new\n")
    box.write(UNIT, unit.replace("example/model", "example/other"))
    box.write(f"{UNIT}.d/override.conf", "[Service]\nNice=3\n")
    box.write("/run/systemd/system/jetspec.service.d/once.conf", "[Service]\nRestart=no\n")
    scene.systemctl("daemon-reload")
    scene.take_restarts()
    scene.kill("jetspec")
    check_apps()
    assert (scene.take_restarts(), scene.list_starts()[-1]) == (1, served)
    assert box.run("ps", "-o", "ni=", box.show("vllm", "MainPID")).stdout.strip() == "0"

    scene.systemctl("start", "jetspec")
    scene.wait_for(reason="UnitEdited", serving=1)
    scene.systemctl("stop", "jetspec")
    scene.systemctl("restart", "vllm")
    assert scene.take_restarts() == 1
    assert {"example/other", "new"} <= set(scene.list_starts()[-1])


def test_a_health_watchdog_cannot_keep_a_trial_going(box):
    scene = Scene(box)
    box.write("/srv/is-healthy", IS_HEALTHY, mode=0o755)
    box.write("/etc/systemd/system/watchdog.service", WATCHDOG)
    kept = scene.keep()
    scene.set_profile(faults=[on_trial("never_ready")])
    is_asked = scene.ask(speculation=scene.make_candidate(), service={"start_timeout": 10})
    scene.wait_for(is_asked, phase="restarting")
    scene.systemctl("start", "watchdog")
    scene.wait_for(phase="reverting")
    scene.systemctl("stop", "watchdog")
    status = scene.wait_for(phase="settled", serving=1)
    assert (status["reason"], scene.read_process()) == ("StartTimeout", kept)
    assert "something else restarted" in status["message"]
