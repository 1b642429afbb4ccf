"""A unit under another name, and with drop-ins from every folder that systemd reads for it."""

import pytest

from tests.harness.box import wait_until
from tests.systemd.rig import COMMAND, NGRAM, Rig, render_unit

pytestmark = pytest.mark.systemd

FOLDER = "/etc/systemd/system"
KEPT = "zz-jetspec-1-kept.conf"


def check_unmasked(rig, unit, path, text, share):
    before = rig.count_restarts()
    script = f"mkdir -p $(dirname {path}); cat >{path}; systemctl daemon-reload"
    rig.box.sh(f"{script}; systemctl restart {unit}", input=text)
    wait_until(lambda: rig.count_restarts() > before)
    assert rig.list_starts()[before + 1][-2:] == ["--gpu-memory-utilization", str(share)]
    assert (rig.wait()["reason"], rig.count_restarts()) == ("Passed", before + 2)
    assert rig.read_running()[1] == share


def test_an_alias_and_then_an_instance_of_a_linked_template(box):
    rig = Rig(box)
    box.write(f"{FOLDER}/llm.service", render_unit() + "Alias=vllm.service\n", mode=0o600)
    rig.write_config(speculation=NGRAM)
    rig.systemctl("enable", "--now", "llm", "jetspec")
    assert (rig.wait()["reason"], rig.count_restarts()) == ("Passed", 1)
    assert box.path(f"{FOLDER}/vllm.service.d/{KEPT}").stat().st_mode & 0o077 == 0
    override = "[Service]\nExecStart=\nExecStart=" + COMMAND.replace("0.8", "0.7")
    check_unmasked(rig, "llm", f"{FOLDER}/llm.service.d/override.conf", override, 0.7)

    rig.systemctl("stop", "llm")
    box.write("/srv/big-llm@.service", render_unit(f"{COMMAND} --served-model-name %i"))
    rig.systemctl("link", "/srv/big-llm@.service")
    rig.systemctl("start", "big-llm@a.service")
    status = rig.apply(service={"unit": "big-llm@a"}, speculation=NGRAM)
    assert (status["reason"], rig.count_restarts()) == ("Passed", 5)
    assert box.path(f"{FOLDER}/big-llm@a.service.d/{KEPT}").stat().st_mode & 0o777 == 0o644
    box.run("chmod", "640", "/srv/big-llm@.service")
    assert (rig.wait()["reason"], rig.count_restarts()) == ("Passed", 5)
    assert box.path(f"{FOLDER}/big-llm@a.service.d/{KEPT}").stat().st_mode & 0o777 == 0o600
    check_unmasked(rig, "big-llm@a", f"{FOLDER}/big-llm@.service.d/10.conf", override, 0.7)
