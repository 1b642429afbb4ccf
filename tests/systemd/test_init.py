"""First contact under a real Docker: look, take over, wait and undo. The tests share one box."""

import json
import random
import re
import shlex
import textwrap

import pytest

from tests.command.shapes import KEY, TOKEN
from tests.harness.agent import CONFIG
from tests.harness.box import wait_until
from tests.harness.engine import ORIN, UPSTREAM
from tests.harness.tiers import REPO
from tests.systemd.docked import MODEL, SERVE, Docked, list_warnings
from tests.systemd.rig import KEPT, NGRAM, UNIT, render_config, render_unit
from tests.systemd.takeover import CASES, WAYS, run_case

pytestmark = pytest.mark.systemd

SETTINGS = (
    "--runtime nvidia --ipc host -p 127.0.0.1:9100:8000 -v /srv/data:/data:ro -v /anonymous "
    "--mount type=volume,source=kept,target=/kept --tmpfs /scratch:size=1m --network lab -h llm "
    f"--cap-add SYS_NICE --ulimit stack=67108864 --device /dev/null:/dev/x -l 'a=b c' -w /data "
    f"--stop-timeout 1 --health-cmd true --health-interval 1h -e 'A=$B %n' -e HF_TOKEN={TOKEN}"
)
FOLDER = f"models--{MODEL.replace('/', '--')}"


COMPOSE = f"""\
services:
  vllm:
    image: {UPSTREAM}
    restart: unless-stopped
    command: {SERVE}
"""


@pytest.fixture(scope="module")
def shared(make_shared_box):
    return Docked(make_shared_box(engine=True))


@pytest.fixture
def scene(shared):
    config = shared.box.read(CONFIG)
    yield shared
    shared.box.sh(
        "systemctl disable --now jetspec; cd /etc/systemd/system; "
        "for unit in *llm.service; do systemctl disable --now $unit || :; done; "
        "docker ps -aq | xargs -r docker rm -fv; "
        "rm -rf *llm.service* /etc/default/*llm.env /var/lib/jetspec/*; systemctl daemon-reload"
    )
    shared.box.write(CONFIG, config)
    shared.set_profile()


def list_readme_commands():
    """Those of its section on a Jetson that run jetspec, each without its comment."""
    section = (REPO / "README.md").read_text().partition("## On a Jetson")[2].partition("\n## ")[0]
    return re.findall(r"(?m)^(?:sudo )?(jetspec [^#\n]*)", section)


def find_command(hint):
    return shlex.split(hint.split("`")[1].removeprefix("sudo "))


def describe(container):
    """All that the unit's container should have in common with the one that it was made from."""
    host = {key: value for key, value in container["HostConfig"].items() if value}
    config = {**container["Config"], "Env": sorted(container["Config"]["Env"])}
    apart = ("AutoRemove", "RestartPolicy", "Binds", "Volumes", "AttachStdout", "AttachStderr")
    return {key: value for key, value in {**host, **config}.items() if key not in apart}


def list_mounts(container):
    return {(mount["Source"], mount["Destination"], mount["RW"]) for mount in container["Mounts"]}


def test_the_readmes_path_is_look_take_over_wait_and_undo(scene):
    box = scene.box
    look, take_over, wait, undo = map(shlex.split, list_readme_commands())
    scene.engine("network", "create", "lab")
    run = f"run -d --name vllm --restart unless-stopped {SETTINGS} {UPSTREAM} {SERVE}"
    scene.engine(*shlex.split(run), "--api-key", KEY)
    scene.engine("exec", "vllm", "sh", "-c", ": >/patched.py")
    (old,) = scene.inspect()
    # The operator's own settings keep the run short, and have to survive it.
    quick = {"method": "ngram", "num_speculative_tokens": 3}
    box.write(CONFIG, mine := f"# Mine.\n{render_config(speculation=quick)}")
    scene.systemctl("enable", "--now", "jetspec")
    status = scene.wait()
    assert status["reason"] == "UnitNotFound"
    assert find_command(status["hint"]) == [word for word in take_over if word != "--enable"]

    scene.wait_for_answer(9100, KEY)
    plan = json.loads(box.run(*look, "--json").stdout)
    assert "/patched.py" in json.dumps(plan["rules"]) and not plan["waits_for"]
    assert (plan["restarts"]["likely"], plan["new_unit"]["replaces"]) == (2, "vllm")
    shown = box.run(*look).stdout
    assert not box.exists(UNIT) and box.read(CONFIG) == mine

    scene.set_profile(faults=[{"kind": "cuda_oom", "starts": [len(scene.list_starts()) + 1]}])
    done = scene.jetspec(*take_over[1:])
    assert done.returncode == 1 and "CUDA out of memory" in done.stderr
    check_undone(scene, old, mine)

    starts, done = len(scene.list_starts()), box.run(*take_over)
    (new,) = scene.inspect()
    assert describe(new) == describe(old) and list_mounts(new) > list_mounts(old)
    assert "vllm" in new["NetworkSettings"]["Networks"]["lab"]["Aliases"]
    assert box.read(UNIT) == plan["new_unit"]["text"]
    assert box.path("/etc/default/vllm.env").stat().st_mode & 0o777 == 0o600
    public = box.read(UNIT) + done.stdout + shown + json.dumps(plan)
    assert not [secret for secret in (KEY, TOKEN, "$B", "b c") if secret in public]
    box.run(*wait)
    status = scene.read_status()
    assert (status["reason"], len(scene.list_starts()) - starts) == ("Passed", 2)
    assert not list_warnings(status) & {"CacheNotMounted", "PullsAtStart", "MissingAtBoot"}

    good = scene.read_process()
    box.reboot()
    scene.wait_for_answer(9100, KEY)
    assert scene.read_process() == good and box.exists(KEPT)
    check_a_stopped_docker_stays_stopped(scene, undo)
    scene.wait_for_answer(9100, KEY)

    box.run(*undo)
    check_undone(scene, old, mine)
    assert scene.wait()["reason"] == "UnitNotFound"
    assert not box.sh("find /etc/systemd /run/systemd/system -name 'vllm*'").stdout


def check_undone(scene, old, config):
    (back,) = scene.inspect(*scene.engine("ps", "-aq").split())
    assert (back["Id"], back["HostConfig"]) == (old["Id"], old["HostConfig"])
    assert scene.box.fetch("http://127.0.0.1:9100/v1/models", KEY)
    assert not scene.box.exists(UNIT) and not scene.box.exists("/etc/default/vllm.env")
    assert scene.box.read(CONFIG) == config


def check_a_stopped_docker_stays_stopped(scene, undo):
    scene.systemctl("stop", "docker.service")
    for command in (undo[1:], ("plan", "--from-container", "vllm")):
        assert scene.jetspec(*command).returncode == 1
    # Inactive, and so not waiting to be restarted.
    assert scene.box.show("vllm", "ActiveState") in ("inactive", "failed")
    assert scene.box.show("docker", "ActiveState") == "inactive"
    scene.systemctl("start", "docker.service")


@pytest.mark.parametrize("way", WAYS)
def test_an_interrupted_takeover_loses_nothing(scene, way):
    """Each change to init's steps draws other cases. benchmarks/takeover.py runs them all."""
    draw = random.Random(way + (REPO / "agent/jetspec/cli/init_steps.py").read_text())
    case = draw.choice([case for case in CASES if case[2] == way])
    print(case)
    run_case(scene, *case)


def test_a_pasted_command_replaces_its_own_container_and_no_other(scene):
    box = scene.box
    options = f"--rm --runtime=nvidia --network host {ORIN} vllm serve {SERVE}".split()
    scene.engine("run", "-d", *options)
    (old,) = scene.inspect()
    box.write(f"/srv/data/models/huggingface/{FOLDER}/blobs/weights", "downloaded")
    scene.engine("cp", "/srv/data", f"{old['Id']}:/")
    other = scene.jetspec("init", "--now", "--model", "other/model")
    assert other.returncode == 1 and old["Name"][1:] in other.stderr and not box.exists(UNIT)

    pasted = ("--", "sudo", "docker", "run", "-it", "--pull", "always", *options)
    box.run("jetspec", "init", "--unit", "llm", *pasted)
    box.run("jetspec", "init", "--now")
    # The download outlives the container that --rm has removed.
    scene.engine("cp", f"llm:/data/models/huggingface/{FOLDER}/blobs/weights", "/srv/seen")
    assert box.read("/srv/seen") == "downloaded"

    (new,) = scene.inspect()
    for source in (pasted, ("--from-container", "llm")):
        second = scene.jetspec("init", "--instance", "vlm", "--now", *source)
        assert second.returncode == 1 and "--unit llm.service" in second.stderr
    assert [each["Id"] for each in scene.inspect()] == [new["Id"]]
    # The file names vllm.service, which is missing.
    box.write(CONFIG, render_config())
    assert "--unit llm.service`" in scene.jetspec("plan").stderr


def test_the_lines_printed_for_a_compose_project_make_it_manageable(scene):
    box, file = scene.box, "/srv/stack/compose.yml"
    box.write(file, COMPOSE)
    box.run("docker-compose", "-f", file, "up", "-d")
    (old,) = scene.inspect()
    done = scene.jetspec("init", "--from-container", old["Name"][1:], "--now")
    assert done.returncode == 1 and not box.exists(UNIT) and scene.inspect()[0]["Id"] == old["Id"]

    change, unit, commands = re.findall(r"(?m)(?:^    .*\n)+", done.stderr)
    box.write(file, COMPOSE.partition("    command:")[0] + change)
    box.write(re.search(r"/etc/\S+\.service", done.stderr)[0], textwrap.dedent(unit))
    box.sh(commands.replace("sudo ", ""))
    scene.wait_for_answer()
    plan = json.loads(box.run("jetspec", "plan", "--enable", "--json").stdout)
    assert (plan["unit"], plan["rules"][0]["result"]) == ("stack-vllm.service", "ok")
    assert not plan["waits_for"] and "address" not in [rule["rule"] for rule in plan["rules"]]


def test_no_trial_begins_while_the_way_back_lacks_its_network(scene):
    box = scene.box
    box.write("/etc/hosts", "127.0.0.1 localhost files.example\n")
    box.sh("systemd-run --unit=files python3 -m http.server -b 127.0.0.1 -d /srv/sim 8081")
    wait_until(lambda: box.fetch("http://files.example:8081/"), what="the file server")
    scene.start(render_unit(service="ExecStartPre=curl -sf http://files.example:8081/"))
    scene.wait_for(serving=1)
    starts = len(scene.list_starts())
    scene.systemctl("stop", "files")
    status = scene.settle(speculation=NGRAM)
    assert (status["reason"], status["serving"]) == ("PullsAtStart", 1)
    assert len(scene.list_starts()) == starts
    box.sh("systemd-run --unit=files python3 -m http.server -b 127.0.0.1 -d /srv/sim 8081")
    scene.wait_for(reason="Passed")
