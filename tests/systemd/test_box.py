"""The harness itself: the scenarios mean nothing if its reboot or power cut is not one."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.box import SYSROOT, wait_until
from tests.harness.tiers import REPO

pytestmark = pytest.mark.systemd

WITNESS = """\
[Service]
ExecStart=sleep infinity
ExecStopPost=touch /var/stopped-cleanly
"""


@pytest.fixture
def bare(make_box):
    return make_box(source=False, simulator=False)


def test_a_power_cut_runs_no_stop_job_and_a_reboot_does(bare):
    bare.write("/etc/systemd/system/witness.service", WITNESS)
    bare.sh("systemctl start witness; touch /run/mark")
    bare.cut()
    bare.boot()
    assert not bare.exists("/run/mark")
    assert not bare.exists("/var/stopped-cleanly")

    bare.run("systemctl", "start", "witness")
    bare.reboot()
    assert bare.exists("/var/stopped-cleanly")


def test_every_unit_and_command_has_the_sysroot(bare):
    bare.sh("useradd -m ops; loginctl enable-linger ops; systemctl start user@$(id -u ops)")
    ask = ("printenv", "JETSPEC_SYSROOT")
    answers = [
        bare.run(*ask),
        bare.run("systemd-run", "--pipe", "--quiet", *ask),
        bare.run("systemd-run", "--user", "--pipe", "--quiet", *ask, user="ops"),
    ]
    assert [answer.stdout.strip() for answer in answers] == [SYSROOT] * 3


def test_a_killed_test_leaves_no_box_behind(bare):
    script = (
        "from tests.harness.box import Box\n"
        "box = Box().boot()\n"
        "print(box.init_pid, box.folder, flush=True)\n"
        "input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], cwd=REPO, **pipes) as test:
        pid, folder = test.stdout.readline().split()
        test.send_signal(signal.SIGKILL)
    wait_until(lambda: not Path(folder).exists(), what="the box's folder to go")
    assert not Path("/proc", pid).exists()
    assert bare.show("dbus.service", "ActiveState") == "active"
