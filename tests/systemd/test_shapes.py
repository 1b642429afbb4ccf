"""Every shape of unit, taken by the agent to a kept change or to its refusal."""

import json
from contextlib import ExitStack
from dataclasses import replace

import pytest

from tests.command.install import install_shape
from tests.command.shapes import DOCKER, KEY, MANAGED, REFUSED, TOKEN
from tests.harness.agent import install_simulator, install_source
from tests.harness.box import Box
from tests.harness.tiers import skip_if_unavailable
from tests.systemd.rig import NGRAM, PROFILE, STARTS, Rig

pytestmark = pytest.mark.systemd

FOLDER = "/etc/systemd/system"


@pytest.fixture(scope="module")
def shared_rig():
    """One box and one agent for all shapes: each has a unit name of its own."""
    with ExitStack() as stack:
        with skip_if_unavailable():
            box = stack.enter_context(Box())
            install_source(box)
            install_simulator(box)
            rig = Rig(box.boot())
        box.write(
            f"{FOLDER}/llm-.service.d/a.conf",
            f"[Service]\nEnvironment=JETSPEC_SIM_PROFILE={PROFILE}\n",
        )
        rig.systemctl("start", "jetspec")
        yield rig


@pytest.fixture
def rig(shared_rig):
    yield shared_rig
    box = shared_rig.box
    print(box.journal(lines=80))
    box.sh(f"systemctl stop 'llm-*'; {DOCKER} rm -f vllm llm systemd-vllm || :")
    # Each kept drop-in that stays adds to the generator's work at every reload.
    box.sh(f"rm -rf {STARTS} {FOLDER}/llm-[a-z]*")


def adopt(rig, shape):
    unit = shape.unit.replace("vllm", f"llm-{shape.name}")
    install_shape(rig.box, replace(shape, unit=unit))
    rig.systemctl("start", unit)
    # The board's runtime rule would refuse one of the two images; it has tests of its own.
    speculation = {**NGRAM, "force": True}
    rig.write_config(service={"unit": unit, "inject": shape.inject}, speculation=speculation)
    rig.systemctl("reload", "jetspec")
    status = rig.wait()
    assert status["service"]["unit"] == unit
    return status, f"{FOLDER}/{unit}.d/zz-jetspec-1-kept.conf"


@pytest.mark.parametrize("shape", MANAGED, ids=lambda shape: shape.name)
def test_a_change_is_kept_and_no_secret_shows(rig, shape):
    box = rig.box
    status, kept = adopt(rig, shape)
    # A unit that already speculates spends one restart on its baseline.
    expected = ("Passed", 2 if shape.speculative else 1)
    assert (status["reason"], rig.count_restarts()) == expected, status["message"]
    given = [word for word in rig.list_starts()[-1] if "{" in word][-1]
    service = status["service"]
    assert json.loads(given[given.index("{") :]) == service["speculative_config"]
    assert service["speculative_config"]["num_speculative_tokens"] == 3
    assert service["gpu_memory_utilization"] == (shape.share or 0.92)
    # The files beside a unit are installed as private.
    assert box.path(kept).stat().st_mode & 0o777 == (0o600 if shape.files else 0o644)
    if shape.key:
        plan = rig.jetspec("plan")
        assert plan.returncode == 0, plan.stderr
        saved = [path.read_text() for path in box.path("/var/lib/jetspec").rglob("*.json")]
        shown = [str(status), plan.stdout, box.journal("jetspec"), *saved]
        assert not [text for text in shown if KEY in text or TOKEN in text]


@pytest.mark.parametrize("shape", REFUSED, ids=lambda shape: shape.name)
def test_a_refusal_says_what_to_add_and_costs_no_restart(rig, shape):
    status, kept = adopt(rig, shape)
    assert (status["reason"], rig.count_restarts()) == ("UnitNotManageable", 0)
    assert shape.hint in status["hint"] and not rig.box.exists(kept)
