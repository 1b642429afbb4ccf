"""Interrupt `jetspec init --now` at a chosen step, and check that nothing is lost.

test_init.py runs a few of these cases, and benchmarks/takeover.py runs them all.
"""

import os
import signal
import subprocess
import time
from contextlib import contextmanager

from tests.harness.agent import CONFIG
from tests.harness.box import wait_until
from tests.harness.engine import UPSTREAM
from tests.systemd.docked import SERVE

WAYS = ("SIGINT", "SIGKILL", "cut")
# Each step as it is about to act, and the slow ones in the middle too.
_SHARED = ["file", "unit", "enable", "stop", "stopping", "start", "starting", "config"]
MOMENTS = {"--restart=always": _SHARED, "--rm": ["copy", "copying", *_SHARED]}
# A power cut removes a container with --rm, so it is lost if init has not copied it yet.
_UNSAVED = [("--rm", "copy", "cut"), ("--rm", "copying", "cut")]
CASES = [
    (kind, moment, way)
    for kind, moments in MOMENTS.items()
    for moment in moments
    for way in WAYS
    if (kind, moment, way) not in _UNSAVED
]
# vLLM ignores this signal, so a stop lasts long enough to be interrupted.
_SLOW_STOP = "--stop-signal SIGWINCH --stop-timeout 1"
_TRACES = (
    "find /etc/systemd/system /run/systemd/system /etc/default /var/lib/jetspec -name 'vllm*' "
    "-o -name 'init.json*' 2>/dev/null || :"
)
# The real command, which says when it reaches the moment, and goes no further than that step.
_HALTING = """\
import sys, time, typing
sys.path.insert(0, "/usr/lib/jetspec")
from jetspec.cli import init_steps, main
moment = sys.argv[1]
def halt(do):
    def halting(step, locations):
        name = "unit" if getattr(step, "is_unit", False) else step.kind
        if moment.startswith(name):
            print("reached", flush=True)
        if moment != name:
            do(step, locations)
        time.sleep(600 if moment.startswith(name) else 0)
    return halting
for step in typing.get_args(typing.get_args(init_steps.Step)[0]):
    step.do = halt(step.do)
sys.exit(main.main(sys.argv[2:]))
"""


def run_case(scene, kind, moment, way):
    """Return what served after the interruption: "old", "unit", or "undo" if neither did."""
    box = scene.box
    old = _start_old(scene, kind)
    volumes, config = scene.engine("volume", "ls", "--quiet"), box.read(CONFIG)
    since = time.time()
    with _halt_init(scene, moment) as (process, group):
        if moment == "copying":
            wait_until(lambda: _has_event(scene, "pause", since), what="the commit")
        elif moment == "stopping":
            wait_until(lambda: _has_event(scene, "kill", since), what="the stop")
        elif moment == "starting":
            wait_until(lambda: scene.inspect("vllm-service"), what="the unit's container")
        if way == "cut":
            box.cut()
        else:
            os.killpg(group, getattr(signal, way))
        said = process.communicate(timeout=120)[0]
    if way == "cut":
        box.boot()
        if kind != "--rm" or box.show("vllm", "UnitFileState") == "enabled":
            scene.wait_for_answer()  # With nobody there to undo anything.
    names = {each["Name"] for each in scene.inspect()}
    if way == "SIGINT":
        assert names == {"/vllm"}, said
    else:
        box.run("jetspec", "init", "--undo")

    assert box.fetch("http://127.0.0.1:8000/v1/models"), said
    (back,) = scene.inspect(*scene.engine("ps", "--all", "--quiet").split())
    assert (back["Name"], back["Args"], back["State"]["Running"]) == ("/vllm", old["Args"], True)
    assert back["HostConfig"]["RestartPolicy"] == old["HostConfig"]["RestartPolicy"]
    assert back["Id"] == old["Id"] or kind == "--rm"
    assert back["Config"]["Env"] == old["Config"]["Env"]
    scene.engine("exec", "vllm", "sh", "-c", "[ -e /data/kept ] && [ -e /kept ]")
    assert scene.engine("volume", "ls", "--quiet") == volumes
    assert (box.sh(_TRACES).stdout, box.read(CONFIG)) == ("", config)
    if kind == "--rm" and not back["HostConfig"]["AutoRemove"]:
        scene.engine("rm", "--force", "--volumes", "vllm")
    return "unit" if "/vllm-service" in names else "old" if names else "undo"


def _start_old(scene, kind):
    """Reuse the container that the last case left, if it is of this kind."""
    found = scene.inspect("vllm")
    if found and found[0]["HostConfig"]["AutoRemove"] == (kind == "--rm"):
        return found[0]
    scene.engine("rm", "--force", "--volumes", "vllm", check=False)
    options = f"{kind} --name vllm --network host -v /data -e REDIS_PASS=x {_SLOW_STOP}"
    scene.engine("run", "--detach", *options.split(), UPSTREAM, *SERVE.split())
    scene.engine("exec", "vllm", "sh", "-c", ": >/data/kept; : >/kept")
    scene.wait_for_answer()
    return scene.inspect("vllm")[0]


@contextmanager
def _halt_init(scene, moment):
    """Yield init's process and its group, which a terminal would send Ctrl-C to."""
    words = ("init", "--from-container", "vllm", "--now", "--enable")
    # A shell leaves SIGINT ignored in what it starts in the background, as CI may be.
    python = ("env", "--default-signal=INT", "python3", "-IS", "-c", _HALTING)
    command = scene.box.command(*python, moment, *words)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as process:
        try:
            lines = []
            while (line := process.stdout.readline()) != "reached\n":
                assert line, "".join(lines)
                lines.append(line)
            yield process, process.pid
        finally:
            process.kill()


def _has_event(scene, action, since):
    span = (f"--since={since:.3f}", f"--until={time.time():.3f}")
    return scene.engine("events", *span, f"--filter=event={action}", "--filter=type=container")
