"""Every shape's rewritten command, run by a real systemd, as the simulated vLLM receives it."""

import json
from contextlib import ExitStack

import pytest

from jetspec.command.directives import format_directives
from jetspec.command.launch import guess_endpoint, inspect_command
from jetspec.command.rewrite import retune_command
from jetspec.tuning import Tuning
from tests.command.install import install_docker, install_shape, read_command, reload_and_run
from tests.command.shapes import DOCKER, MANAGED, MODEL, REFUSED, UPSTREAM
from tests.command.units import parse_shape
from tests.harness.agent import install_simulator, install_source
from tests.harness.box import Box, wait_until
from tests.harness.tiers import skip_if_unavailable

pytestmark = pytest.mark.systemd

STARTS = "/run/starts.jsonl"
HOSTILE = "org/a b\n'\"%n $(id) ${HOME} `id`; *\\"
FETCH = """
import sys, urllib.request
headers = {"Authorization": "Bearer " + sys.argv[2]}
print(urllib.request.urlopen(urllib.request.Request(sys.argv[1], headers=headers)).read().decode())
"""


@pytest.fixture(scope="module")
def shared_box():
    """One for all shapes, since making a box takes longer than trying a shape."""
    with ExitStack() as stack:
        with skip_if_unavailable():
            box = stack.enter_context(Box())
            install_source(box)
            install_simulator(box)
            box.boot()
        yield box


@pytest.fixture
def box(shared_box):
    yield shared_box
    print(shared_box.journal(lines=60))
    shared_box.sh(
        f"systemctl stop 'vllm*.service'; {DOCKER} rm -f vllm llm systemd-vllm; "
        "rm -rf /etc/systemd/system/vllm* /run/systemd/system/vllm* /etc/vllm.env /srv/llm"
    )


def fetch(box, url, key=None):
    return box.run("python3", "-c", FETCH, url, key or "", check=False).stdout


def start(box, shape):
    """The arguments that vLLM got, once it answers where the shape says."""
    box.path(STARTS).unlink(missing_ok=True)
    reload_and_run(box, shape.unit)
    wait_until(lambda: fetch(box, f"{shape.url}/v1/models", shape.key), what=shape.url)
    return json.loads(box.read(STARTS))


def install(box, shape):
    install_shape(box, shape)
    box.write("/etc/profile.json", json.dumps({"starts_file": STARTS}))
    setting = "[Service]\nEnvironment=JETSPEC_SIM_PROFILE=/etc/profile.json\n"
    box.write(f"/etc/systemd/system/{shape.unit}.d/simulator.conf", setting)


def list_others(argv):
    """The arguments less our two settings, in the spellings that the shapes use."""
    words, others = iter(argv), []
    for word in words:
        if not word.startswith(("--spec", "-sc", "--gpu")):
            others.append(word)
        elif "=" not in word:
            next(words)
    return others


@pytest.mark.parametrize("shape", MANAGED, ids=lambda shape: shape.name)
def test_only_the_tuning_changes(box, shape):
    install(box, shape)
    original = start(box, shape)
    unit, read = read_command(box, shape.unit), shape.files.get
    assert [line.argv for line in unit.lines] == [line.argv for line in parse_shape(shape).lines]
    assert inspect_command(unit, shape.inject, read).url == shape.url

    def apply(name, tuning):
        lines = format_directives(unit, retune_command(unit, shape.inject, read, tuning))
        path = f"/run/systemd/system/{shape.unit}.d/{name}.conf"
        box.write(path, "\n".join(["[Service]", *lines, ""]))
        argv = start(box, shape)
        assert list_others(argv) == list_others(original)
        return argv, fetch(box, f"{shape.url}/metrics")

    config = {"method": "eagle3", "model": HOSTILE, "num_speculative_tokens": 3}
    argv, metrics = apply("zz-1", Tuning(config, 0.55))
    last = [word for word in argv if "{" in word][-1]
    assert json.loads(last[last.index("{") :]) == config
    assert "vllm:spec_decode" in metrics
    assert 'gpu_memory_utilization="0.55"' in metrics

    # A trial of the baseline must undo all of an earlier drop-in.
    _, metrics = apply("zz-2", Tuning())
    assert "vllm:spec_decode" not in metrics
    assert f'gpu_memory_utilization="{shape.share or 0.92}"' in metrics


@pytest.mark.parametrize("shape", REFUSED, ids=lambda shape: shape.name)
def test_a_refused_shape_serves_where_it_is_looked_for(box, shape):
    install(box, shape)
    start(box, shape)
    url, key = guess_endpoint(read_command(box, shape.unit), shape.files.get)
    assert MODEL in fetch(box, f"{url}/v1/models", key)


def test_the_stand_in_container_outlives_its_unit(box):
    install_docker(box)
    run = f"{DOCKER} run --rm --name vllm -p 9100:8000 {UPSTREAM} {MODEL}"
    box.write("/etc/systemd/system/vllm.service", f"[Service]\nExecStart={run}\n")
    reload_and_run(box, "vllm.service")
    url = "http://127.0.0.1:9100/v1/models"
    wait_until(lambda: fetch(box, url))
    box.run("systemctl", "kill", "--signal=KILL", "vllm.service")
    wait_until(lambda: box.show("vllm.service", "ActiveState") == "failed")
    assert fetch(box, url)
    assert box.run(*run.split(), check=False).returncode == 125
    box.run(DOCKER, "rm", "-f", "vllm")
    assert not fetch(box, url)
