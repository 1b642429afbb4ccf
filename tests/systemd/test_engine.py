"""The promises, for each way in which a unit can run a container of a real engine."""

import json

import pytest

from tests.harness.box import wait_until
from tests.harness.engine import ORIN, PACKAGES, UPSTREAM
from tests.systemd.docked import MODEL, SERVE, Docked, list_warnings
from tests.systemd.rig import NGRAM, UNIT, render_config, render_unit
from tests.systemd.scenes import OWN, on_trial

pytestmark = pytest.mark.systemd

BOOT = f"{UNIT}.d/zz-jetspec-0-boot.conf"
ONESHOT = "Type=oneshot\nRemainAfterExit=yes"
COMPOSE = {
    "image": UPSTREAM,
    "restart": "unless-stopped",
    "stop_grace_period": "1s",
    "ports": ["8000:8000"],
    "command": [
        MODEL,
        "--speculative-config=${JETSPEC_SPECULATIVE_CONFIG:-null}",
        "--gpu-memory-utilization=${JETSPEC_GPU_MEMORY_UTILIZATION:-0.8}",
    ],
}
# Each with its ExecStart=, and the rest of its [Service].
SHAPES = {
    "foreground": (
        f"docker run --rm --name vllm --network host {UPSTREAM} {SERVE}",
        "ExecStartPre=-docker rm -f vllm\nTimeoutStopSec=1",
    ),
    "unnamed": (f"docker run --rm -p 8000:8000 {UPSTREAM} {SERVE}", "TimeoutStopSec=1"),
    "detached": (
        f"docker run -d --rm --name vllm --network host {UPSTREAM} {SERVE}",
        f"{ONESHOT}\nExecStop=docker stop -t 1 vllm",
    ),
    "policy": (
        f"docker run -d --restart always --name vllm --network host {UPSTREAM} {SERVE}",
        f"{ONESHOT}\nExecStartPre=-docker rm -f vllm",
    ),
    "compose": ("docker-compose up -d", f"{ONESHOT}\nWorkingDirectory=/srv/My.LLM"),
}
PODMAN = f"--network host docker.io/{UPSTREAM} {SERVE}"
QUADLET = f"""[Container]
Image=docker.io/{UPSTREAM}
Network=host
StopTimeout=1
Exec={SERVE}
[Service]
Restart=always
[Install]
WantedBy=multi-user.target
"""
needs_podman = pytest.mark.skipif(
    "podman" not in PACKAGES, reason="JETSPEC_BOX_SUITE=trixie has it"
)


def keep(box, shape):
    """Returns the scene, the command that passed, and the tables that every later file needs."""
    scene = Docked(box)
    box.write("/srv/My.LLM/compose.yaml", json.dumps({"services": {"llm": COMPOSE}}))
    tables = {"service": {"inject": "environment" if shape == "compose" else "auto"}}
    status = scene.start(render_unit(*SHAPES[shape]), speculation=NGRAM, **tables)
    assert (status["reason"], scene.count_restarts()) == ("Passed", 1), status["message"]
    good = scene.read_process()
    assert good == (status["service"]["speculative_config"], 0.8) and good[0]
    return scene, good, tables


def check_failed_start(scene, good, tables):
    scene.set_profile(faults=[on_trial("invalid_config")])
    status = scene.settle(speculation=scene.make_candidate(), **tables)
    assert (status["reason"], status["run"]["restarts"]) == ("ConfigRejected", 2), status["message"]
    assert "validation error" in status["message"]
    assert (status["serving"], scene.read_process()) == (1, good)


def check_hang(scene, good, tables):
    """It will not end when asked either, so only its removal frees the port."""
    scene.set_profile(faults=[on_trial("hang"), on_trial("ignore_sigterm")])
    status = scene.settle(speculation=scene.make_candidate(), **tables)
    assert (status["reason"], status["run"]["restarts"]) == ("Hung", 2), status["message"]
    assert (status["serving"], scene.read_process()) == (1, good)


def check_power_cut(scene, good, tables):
    """With no agent at the next boot."""
    scene.systemctl("disable", "jetspec")
    scene.hold_trial(**tables)
    scene.box.cut()
    scene.box.boot()
    wait_until(lambda: scene.read_process() == good, what="the kept command")
    scene.systemctl("start", "jetspec")
    status = scene.wait_for(phase="settled", serving=1)
    assert (status["reason"], scene.read_process()) == ("Interrupted", good)
    assert status["service"]["speculative_config"] == good[0] and not scene.box.exists(BOOT)


def check_restart_by_engine(scene, good, tables):
    """Its client stays, so systemd sees nothing, and it takes more than three probes to load."""
    before = scene.read_status()
    scene.set_profile(start_seconds=5)
    scene.engine("restart", "vllm")
    scene.wait_for(reason="Starting")
    scene.set_profile()
    status = scene.wait_for(phase="settled", serving=1)
    assert (status["reason"], scene.read_process()) == ("Passed", good)
    assert status["restarts_total"] == before["restarts_total"]


# A failed start is read from the journal or from the engine. A hung container is found by its name,
# without one, or through Compose. After a power cut its name is taken, or the engine starts it.
# The next test has the failed start of a detached container.
CHECKS = {
    "foreground": [check_restart_by_engine, check_power_cut],
    "unnamed": [check_failed_start, check_hang],
    "detached": [check_hang],
    "compose": [check_failed_start, check_hang, check_power_cut],
}


@pytest.mark.parametrize("shape", CHECKS)
def test_a_pass_and_then_a_failed_start_a_hang_or_a_power_cut(make_box, shape):
    scene, good, tables = keep(make_box(engine=True), shape)
    assert "UnnamedContainer" not in list_warnings(scene.read_status())
    if shape == "compose":
        scene.systemctl("disable", "vllm")  # Its restart policy is what starts it at boot.
    for check in CHECKS[shape]:
        check(scene, good, tables)


def test_a_container_that_its_engine_restarts(make_box):
    scene, _, tables = keep(make_box(engine=True), "policy")
    scene.set_profile(faults=[on_trial("cuda_oom", min_share=0.78)])
    tables["speculation"] = scene.make_candidate()
    status = scene.settle(**tables)
    good = scene.read_process()
    assert (status["reason"], status["run"]["restarts"], good[1]) == ("Passed", 2, 0.75)

    # The engine starts it at boot, and systemd knows nothing of that.
    scene.systemctl("disable", "vllm")
    scene.box.reboot()
    scene.wait_for_answer()
    status = scene.wait()
    assert (status["reason"], status["serving"], status["run"]["restarts"]) == ("Passed", 1, 2)
    assert status["conditions"]["Verified"]["status"]
    assert scene.box.show("vllm", "ActiveState") == "inactive"

    # None of these is a death, and what someone stopped stays so.
    scene.engine("restart", "vllm")
    scene.wait_for_answer()
    scene.engine("stop", "vllm")
    assert scene.wait_for(reason="UnitStopped") and scene.inspect() == []
    scene.engine("start", "vllm")
    assert scene.wait()["reason"] == "Passed"

    # All three fall between two looks of the agent's.
    scene.kill("jetspec", "STOP")
    for _ in range(3):
        scene.crash()
        scene.wait_for_answer()
    scene.kill("jetspec", "CONT")
    status = scene.wait_for(phase="settled", health=1, serving=1)
    assert (status["reason"], scene.read_process()) == ("OutOfMemory", OWN)


def test_what_cannot_work_is_said_at_once(make_box):
    scene = Docked(make_box(engine=True))
    box = scene.box
    scene.engine("create", "--name=made", "-p9100:8000", UPSTREAM, MODEL)
    status = scene.start(render_unit("docker start -a made"))
    assert status["reason"] == "UnitNotManageable" and "--from-container" in status["hint"]
    assert scene.settle(service={"unit": "dbus"})["reason"] == "UnitNotManageable"
    scene.systemctl("stop", "vllm")

    # This image keeps its models elsewhere, and the pull may fail only because of its `-`.
    run = f"docker run --rm --name llm --network host -v /srv/cache:/root/.cache {ORIN}"
    box.write(UNIT, render_unit(f"{run} vllm serve {SERVE}", f"ExecStartPre=-docker pull {ORIN}"))
    box.sh("systemctl daemon-reload; systemctl start vllm")
    status = scene.settle(speculation=NGRAM)
    assert (status["reason"], status["run"]["restarts"]) == ("WrongRuntime", 0)
    assert "PullsAtStart" not in list_warnings(status)
    (lost,) = [each for each in status["warnings"] if each["reason"] == "CacheNotMounted"]
    assert ":/data/models/huggingface" in lost["hint"] and "vllm" not in lost["hint"]

    box.write(UNIT, box.read(UNIT).replace("=-docker pull", "=docker pull"))
    box.write("/etc/jetspec/jetspec.toml", render_config())
    box.sh("systemctl daemon-reload; systemctl restart vllm || :")
    scene.wait_for(lambda status: "PullsAtStart" in list_warnings(status))
    rules = json.loads(scene.jetspec("plan", "--json").stdout)["rules"]
    assert {"CacheNotMounted", "PullsAtStart"} <= {rule["reason"] for rule in rules}


@needs_podman
@pytest.mark.parametrize("shape", ["quadlet", "detached"])
def test_podman(make_box, shape):
    scene = Docked(make_box(engine=True), "podman")
    if shape == "quadlet":
        scene.box.write("/etc/containers/systemd/vllm.container", QUADLET)
    else:
        start = f"podman run -d --replace --name vllm {PODMAN}"
        scene.box.write(UNIT, render_unit(start, f"{ONESHOT}\nExecStop=podman stop -t 1 vllm"))
        scene.systemctl("enable", "vllm")
    scene.box.sh("systemctl daemon-reload; systemctl start vllm; systemctl enable --now jetspec")
    status = scene.settle(speculation=NGRAM)
    assert (status["reason"], status["run"]["restarts"]) == ("Passed", 1), status["message"]
    assert "CacheNotMounted" in list_warnings(status)
    good = scene.read_process()
    for check in (check_failed_start, check_hang, check_power_cut):
        check(scene, good, {})
    if shape == "detached":
        scene.engine("stop", "vllm")
        scene.wait_for(reason="UnitStopped")
