"""From a running container, or a pasted command, to a kept change that survives a reboot."""

import json
import shlex

import pytest

from tests.command.shapes import KEY, TOKEN
from tests.harness.agent import CONFIG
from tests.harness.engine import ORIN, UPSTREAM
from tests.systemd.docked import MODEL, SERVE, Docked, list_warnings
from tests.systemd.rig import NGRAM, UNIT

pytestmark = pytest.mark.systemd

SETTINGS = (
    "--runtime nvidia --ipc host -p 127.0.0.1:9100:8000 -v /srv/data:/data:ro -v /anonymous "
    "--mount type=volume,source=kept,target=/kept --tmpfs /scratch:size=1m --network lab -h llm "
    f"--cap-add SYS_NICE --ulimit stack=67108864 --device /dev/null:/dev/x -l 'a=b c' -w /data "
    f"--stop-timeout 1 --health-cmd true --health-interval 1h -e 'A=$B %n' -e HF_TOKEN={TOKEN}"
)
FOLDER = f"models--{MODEL.replace('/', '--')}"


def check_kept_through_a_reboot(scene, port=8000, key=None):
    status = scene.settle(speculation=NGRAM)
    assert (status["reason"], status["run"]["restarts"]) == ("Passed", 1), status["message"]
    assert not list_warnings(status) & {"CacheNotMounted", "PullsAtStart"}
    good = scene.read_process()
    scene.box.reboot()
    scene.wait_for_answer(port, key)
    status = scene.wait()
    assert (status["reason"], status["serving"], scene.read_process()) == ("Passed", 1, good)


def describe(container):
    """All that the unit's container should have in common with the one that it was made from."""
    host = {key: value for key, value in container["HostConfig"].items() if value}
    config = {**container["Config"], "Env": sorted(container["Config"]["Env"])}
    apart = ("AutoRemove", "RestartPolicy", "Binds", "Volumes", "AttachStdout", "AttachStderr")
    return {key: value for key, value in {**host, **config}.items() if key not in apart}


def list_mounts(container):
    return {(mount["Source"], mount["Destination"], mount["RW"]) for mount in container["Mounts"]}


def test_a_running_container_is_taken_over_or_put_back(make_box):
    scene = Docked(make_box(engine=True))
    box = scene.box
    scene.engine("network", "create", "lab")
    run = f"run -d --name vllm --restart unless-stopped {SETTINGS} {UPSTREAM} {SERVE}"
    scene.engine(*shlex.split(run), "--api-key", KEY)
    (old,) = scene.inspect()
    shipped = box.read(CONFIG)
    scene.systemctl("enable", "--now", "jetspec")
    status = scene.wait()
    command = shlex.split(status["hint"].split("`")[1])
    assert status["reason"] == "UnitNotFound"
    assert command == ["sudo", "jetspec", "init", "--from-container", "vllm", "--now"]

    scene.wait_for_answer(9100, KEY)
    scene.set_profile(faults=[{"kind": "cuda_oom", "starts": [2]}])
    done = scene.jetspec(*command[2:], "--enable")
    assert done.returncode == 1 and "CUDA out of memory" in done.stderr
    (back,) = scene.inspect()
    assert (back["Id"], back["HostConfig"]) == (old["Id"], old["HostConfig"])
    assert not box.exists(UNIT) and not box.exists("/etc/default/vllm.env")
    assert box.read(CONFIG) == shipped

    done = box.run(*command[1:])
    assert box.fetch("http://127.0.0.1:9100/v1/models", KEY)
    (new,) = scene.inspect()
    assert describe(new) == describe(old) and list_mounts(new) > list_mounts(old)
    assert "vllm" in new["NetworkSettings"]["Networks"]["lab"]["Aliases"]
    assert box.path("/etc/default/vllm.env").stat().st_mode & 0o777 == 0o600
    assert not [secret for secret in (KEY, TOKEN) if secret in box.read(UNIT) + done.stdout]

    check_kept_through_a_reboot(scene, 9100, KEY)
    (left,) = scene.inspect("vllm")
    assert (left["Id"], left["State"]["Running"]) == (old["Id"], False)
    assert left["HostConfig"]["RestartPolicy"]["Name"] == "no"


def test_a_pasted_command_takes_the_place_of_its_own_container(make_box):
    scene = Docked(make_box(engine=True), board="orin-agx", l4t="36.4.3")
    box = scene.box
    options = f"--rm --runtime=nvidia --network host {ORIN} vllm serve {SERVE}".split()
    scene.engine("run", "-d", *options)
    (old,) = scene.inspect()
    box.write(f"/srv/made/{FOLDER}/blobs/weights", "downloaded")
    box.sh("mkdir -p /srv/data/models; mv /srv/made /srv/data/models/huggingface")
    scene.engine("cp", "/srv/data", f"{old['Id']}:/")
    scene.systemctl("enable", "--now", "jetspec")

    pasted = ("sudo", "docker", "run", "-it", "--pull", "always", *options)
    box.run("jetspec", "init", "--now", "--", *pasted)
    # The download outlives the container that --rm has removed, and so does a copy of that.
    scene.engine("cp", f"vllm:/data/models/huggingface/{FOLDER}/blobs/weights", "/srv/seen")
    (saved,) = scene.engine("ps", "-aq", "--filter=status=created").split()
    scene.engine("cp", f"{saved}:/data/models/huggingface/{FOLDER}/blobs/weights", "/srv/saved")
    assert box.read("/srv/seen") == box.read("/srv/saved") == "downloaded"
    assert scene.inspect(saved)[0]["Args"] == old["Args"]

    check_kept_through_a_reboot(scene)


def test_the_recipe_is_started_later_and_found_again(make_box):
    scene = Docked(make_box(engine=True), board="orin-agx", l4t="36.4.3")
    box = scene.box
    unpublished = scene.jetspec("init", "--now", "--", "docker", "run", UPSTREAM, MODEL)
    assert unpublished.returncode == 1 and not box.exists(UNIT) and scene.inspect() == []
    box.run("jetspec", "init", "--model", MODEL, "--unit", "llm", "--", "--port", "8100")
    box.run("jetspec", "init", "--now")
    assert box.fetch("http://127.0.0.1:8100/v1/models")
    plan = json.loads(scene.jetspec("plan", "--json").stdout)
    assert plan["unit"] == "llm.service"
    assert "CacheNotMounted" not in [rule["reason"] for rule in plan["rules"]]
