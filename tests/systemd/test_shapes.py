"""Every shape of unit under a real systemd: read by the agent, and started with other settings.

A run is the same whatever the shape, so only one shape of each kind is taken through it.
"""

import json
from dataclasses import replace

import pytest

from jetspec.command.launch import guess_endpoint
from jetspec.command.rewrite import retune_command
from jetspec.command.unit import format_directives
from jetspec.tuning import Tuning
from tests.command.install import install_shape, read_command
from tests.command.shapes import DOCKER, KEY, MANAGED, MODEL, REFUSED, TOKEN
from tests.command.units import parse_shape
from tests.harness.box import wait_until
from tests.harness.engine import PACKAGES
from tests.systemd.rig import NGRAM, PROFILE, STARTS, Rig

pytestmark = pytest.mark.systemd

FOLDER = "/etc/systemd/system"
HOSTILE = "org/a b\n'\"%n $(id) ${HOME} `id`; *\\"
# The board's runtime rule would refuse one of the two images; it has tests of its own.
SPECULATION = {**NGRAM, "force": True, "extra": {"revision": HOSTILE}}
TUNING = Tuning({"method": "ngram", "num_speculative_tokens": 3, "revision": HOSTILE}, 0.55)
RUNNABLE = [shape for shape in MANAGED if shape.name != "podman" or "podman" in PACKAGES]
# On the unit's own line with a key and speculation, in a container, and through variables.
WHOLE_RUN = ("extra", "docker", "wrapper")


@pytest.fixture(scope="module")
def shared_rig(make_shared_box):
    """One box and one agent for all shapes: each has a unit name of its own."""
    rig = Rig(make_shared_box(engine=True))
    rig.box.write(
        f"{FOLDER}/llm-.service.d/a.conf",
        f"[Service]\nEnvironment=JETSPEC_SIM_PROFILE={PROFILE}\n",
    )
    rig.systemctl("start", "jetspec")
    return rig


@pytest.fixture
def rig(shared_rig):
    yield shared_rig
    box = shared_rig.box
    print(box.journal(lines=80))
    box.sh(f"systemctl stop 'llm-*'; {DOCKER} rm -f vllm llm || :")
    # Each kept drop-in that stays adds to the generator's work at every reload.
    box.sh(f"rm -rf {STARTS} {FOLDER}/llm-[a-z]* /etc/vllm.env /srv/llm")


def start(rig, shape):
    """The shape under its own unit name, once it answers where it says."""
    shape = replace(shape, unit=shape.unit.replace("vllm", f"llm-{shape.name}"))
    install_shape(rig.box, shape)
    rig.systemctl("start", shape.unit)
    wait_for_answer(rig, shape)
    return shape


def wait_for_answer(rig, shape):
    wait_until(lambda: rig.box.fetch(f"{shape.url}/v1/models", shape.key), what=shape.url)


def ask(rig, shape, **tables):
    rig.write_config(service={"unit": shape.unit, "inject": shape.inject}, **tables)
    rig.systemctl("reload", "jetspec")
    status = rig.wait()
    assert status["service"]["unit"] == shape.unit
    return status


def find_kept(rig, shape):
    return rig.box.path(f"{FOLDER}/{shape.unit}.d/zz-jetspec-1-kept.conf")


def list_others(argv):
    """The arguments less our two settings, in the spellings that the shapes use."""
    words, others = iter(argv), []
    for word in words:
        if not word.startswith(("--spec", "-sc", "--gpu")):
            others.append(word)
        elif "=" not in word:
            next(words)
    return others


def read_speculation(rig):
    word = [word for word in rig.list_starts()[-1] if "{" in word][-1]
    return json.loads(word[word.index("{") :])


def check_serving(rig, shape, speculating, share):
    """Checks the server's own account, and that no start had any other argument changed."""
    metrics = rig.box.fetch(f"{shape.url}/metrics")
    assert ("vllm:spec_decode" in metrics) == speculating
    assert f'gpu_memory_utilization="{share}"' in metrics
    original, *later = map(list_others, rig.list_starts())
    assert later and later == [original] * len(later)


def check_no_secret_shows(rig, status):
    plan = rig.jetspec("plan")
    assert plan.returncode == 0, plan.stderr
    saved = [path.read_text() for path in rig.box.path("/var/lib/jetspec").rglob("*.json")]
    shown = [str(status), plan.stdout, rig.box.journal("jetspec"), *saved]
    assert not [text for text in shown if KEY in text or TOKEN in text]


@pytest.mark.parametrize("shape", RUNNABLE, ids=lambda shape: shape.name)
def test_a_shape_is_read_and_starts_with_only_the_tuning_changed(rig, shape):
    shape = start(rig, shape)
    unit = read_command(rig.box, shape.unit)
    assert [line.argv for line in unit.lines] == [line.argv for line in parse_shape(shape).lines]
    status = ask(rig, shape)
    assert (status["reason"], status["serving"]) == ("Observing", 1), status["message"]
    service = status["service"]
    assert (service["model"], service["speculative_config"]) == (MODEL, shape.speculative)

    tuned = retune_command(unit, shape.inject, shape.files.get, TUNING)
    lines = ["[Service]", *format_directives(unit, tuned), ""]
    rig.box.write(f"{FOLDER}/{shape.unit}.d/tuned.conf", "\n".join(lines))
    rig.box.sh(f"systemctl daemon-reload; systemctl restart {shape.unit}")
    wait_until(lambda: rig.count_restarts() == 1, what="the second start")
    wait_for_answer(rig, shape)
    assert read_speculation(rig) == TUNING.speculative
    check_serving(rig, shape, speculating=True, share=TUNING.share)


@pytest.mark.parametrize("name", WHOLE_RUN)
def test_a_change_is_kept_and_undone_and_no_secret_shows(rig, name):
    (shape,) = [shape for shape in MANAGED if shape.name == name]
    shape = start(rig, shape)
    status = ask(rig, shape, speculation=SPECULATION, memory={"gpu_memory_utilization": 0.55})
    # A unit that already speculates spends one restart on its baseline.
    restarts = 2 if shape.speculative else 1
    assert (status["reason"], rig.count_restarts()) == ("Passed", restarts), status["message"]
    given = read_speculation(rig)
    assert given == status["service"]["speculative_config"]
    assert (given["num_speculative_tokens"], given["revision"]) == (3, HOSTILE)
    check_serving(rig, shape, speculating=True, share=0.55)
    assert status["service"]["gpu_memory_utilization"] == 0.55
    # The files beside a unit are installed as private.
    assert find_kept(rig, shape).stat().st_mode & 0o777 == 0o600
    if shape.key:
        check_no_secret_shows(rig, status)

    # This trial starts with the kept drop-in in place, and must undo all of it.
    status = ask(rig, shape, speculation={"enabled": False})
    assert (status["reason"], rig.count_restarts()) == ("Applied", restarts + 1), status["message"]
    check_serving(rig, shape, speculating=False, share=shape.share)
    assert status["service"]["gpu_memory_utilization"] == shape.share
    assert find_kept(rig, shape).exists() == bool(shape.speculative)


@pytest.mark.parametrize("shape", REFUSED, ids=lambda shape: shape.name)
def test_a_refusal_says_what_to_add_and_costs_no_restart(rig, shape):
    shape = start(rig, shape)
    url, key = guess_endpoint(read_command(rig.box, shape.unit), shape.files.get)
    assert MODEL in rig.box.fetch(f"{url}/v1/models", key)

    status = ask(rig, shape, speculation=SPECULATION)
    assert (status["reason"], rig.count_restarts()) == ("UnitNotManageable", 0)
    assert shape.hint in status["hint"] and not find_kept(rig, shape).exists()
