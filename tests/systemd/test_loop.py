"""Edit the file, and the service is changed, measured and kept."""

import pytest

from tests.harness.agent import apply_config
from tests.harness.box import SYSROOT
from tests.systemd.rig import KEPT, NGRAM, TRIAL, UNIT, Rig, render_config, render_unit

pytestmark = pytest.mark.systemd


def test_a_change_is_kept_outlives_a_reboot_and_is_switched_off(box):
    rig = Rig(box)
    assert rig.start()["reason"] == "Observing"

    kept = rig.apply(speculation=NGRAM)
    assert (kept["reason"], kept["health"], rig.count_restarts()) == ("Passed", 0, 1)
    assert kept["service"]["speculative_config"] == rig.read_running()[0]
    assert box.exists(KEPT) and not box.exists(TRIAL)
    assert box.read(f"{SYSROOT}/proc/sys/vm/drop_caches") == "3\n"

    commented = apply_config(box, "# a remark\n" + render_config(speculation=NGRAM))
    assert commented["generation"] > kept["generation"]
    rig.systemctl("restart", "jetspec")
    assert (rig.wait()["reason"], rig.count_restarts()) == ("Passed", 1)

    box.reboot()
    again = rig.wait()
    assert (again["reason"], again["verification"]) == ("Passed", kept["verification"])
    assert (rig.read_running()[0]["method"], rig.count_restarts()) == ("ngram", 2)

    off = rig.apply(speculation={"enabled": False})
    assert (off["reason"], rig.read_running(), rig.count_restarts()) == ("Applied", (None, 0.8), 3)
    assert not box.exists(KEPT)
    assert box.read(UNIT) == render_unit()
