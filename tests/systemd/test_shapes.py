"""Every shape of unit, taken by the agent to a kept change or to its refusal."""

import pytest

from tests.command.install import install_shape
from tests.command.shapes import KEY, MANAGED, REFUSED, TOKEN
from tests.systemd.rig import NGRAM, PROFILE, Rig

pytestmark = pytest.mark.systemd


def adopt(box, shape):
    rig = Rig(box)
    install_shape(box, shape)
    setting = f"[Service]\nEnvironment=JETSPEC_SIM_PROFILE={PROFILE}\n"
    box.write(f"/etc/systemd/system/{shape.unit}.d/simulator.conf", setting)
    # The board's runtime rule would refuse one of the two images; it has tests of its own.
    speculation = {**NGRAM, "force": True}
    rig.write_config(service={"unit": shape.unit, "inject": shape.inject}, speculation=speculation)
    rig.systemctl("daemon-reload")
    rig.systemctl("start", shape.unit, "jetspec")
    return rig, rig.wait()


@pytest.mark.parametrize("shape", MANAGED, ids=lambda shape: shape.name)
def test_a_change_is_kept_and_no_secret_shows(box, shape):
    rig, status = adopt(box, shape)
    assert status["reason"] == "Passed", status["message"]
    assert status["service"]["speculative_config"]["num_speculative_tokens"] == 3
    # A unit that already speculates spends one restart on its baseline.
    assert rig.count_restarts() == (2 if shape.speculative else 1)
    assert box.exists(f"/etc/systemd/system/{shape.unit}.d/zz-jetspec-1-kept.conf")

    shown = [str(status), box.journal("jetspec")]
    shown += [rig.jetspec(*argv).stdout for argv in (["plan"], ["history", "--json"])]
    assert not [text for text in shown if KEY in text or TOKEN in text]


@pytest.mark.parametrize("shape", REFUSED, ids=lambda shape: shape.name)
def test_a_refusal_says_what_to_add_and_costs_no_restart(box, shape):
    rig, status = adopt(box, shape)
    assert (status["reason"], rig.count_restarts()) == ("UnitNotManageable", 0)
    assert shape.hint in status["hint"]
