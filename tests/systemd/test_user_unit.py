"""A user's own vLLM, under their own manager, with the shipped user unit and generator."""

import json

import pytest

from tests.harness.agent import validate_status
from tests.harness.box import wait_until
from tests.systemd.rig import COMMAND, NGRAM, Rig, render_config, render_unit

pytestmark = pytest.mark.systemd

UNIT = "/home/ops/.config/systemd/user/vllm.service"
KEPT = f"{UNIT}.d/zz-jetspec-1-kept.conf"


def test_a_user_unit_is_kept_edited_and_released(box):
    def sh(script, **options):
        return box.sh(script, user="ops", **options).stdout

    def ask(*argv):
        done = rig.jetspec(*argv, "--user", "--json", user="ops")
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def wait():
        return validate_status(ask("wait", "--timeout=100"))

    rig = Rig(box)
    box.sh("useradd -m ops; chown ops /srv/sim; loginctl enable-linger ops")
    box.sh("systemctl start user@$(id -u ops)")
    sh("mkdir -p ~/.config/systemd/user ~/.config/jetspec")
    sh(f"cat >{UNIT}", input=render_unit().replace("multi-user", "default"))
    sh("cat >~/.config/jetspec/jetspec.toml", input=render_config(speculation=NGRAM))
    sh("systemctl --user enable --now vllm jetspec")
    status = wait()
    assert (status["reason"], rig.count_restarts()) == ("Passed", 1)
    assert status["service"]["speculative_config"] == rig.read_running()[0]
    assert box.exists(KEPT) and box.exists("/home/ops/.local/state/jetspec/state.json")
    assert not box.exists("/run/jetspec") and not box.exists("/var/lib/jetspec")
    assert ask("plan")["outcome"]["reason"] == ask("history", "1")["outcome"]["reason"] == "Passed"

    box.reboot()
    box.sh("systemctl start user@$(id -u ops)")
    assert (wait()["reason"], rig.count_restarts()) == ("Passed", 2)
    assert rig.read_running()[0]["method"] == "ngram"

    sh("systemctl --user stop jetspec")
    edited = render_unit(COMMAND.replace("0.8", "0.7"))
    sh(f"cat >{UNIT}; systemctl --user daemon-reload; systemctl --user restart vllm", input=edited)
    wait_until(lambda: rig.count_restarts() == 3)
    assert rig.read_running() == (None, 0.7)
    sh("systemctl --user start jetspec")
    assert (wait()["reason"], rig.count_restarts(), rig.read_running()[1]) == ("Passed", 4, 0.7)

    sh("jetspec release --user")
    assert wait()["reason"] == "Released" and not box.exists(KEPT)
