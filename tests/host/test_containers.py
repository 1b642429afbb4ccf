"""A container's starts and ends, with a real process and a stand-in for the engine."""

import subprocess
from dataclasses import replace

import pytest

from jetspec.command.inspected import End, Inspected, make_literal_unit
from jetspec.command.launch import inspect_command
from jetspec.host.systemd import containers
from jetspec.host.systemd.lifecycle import Life
from tests.standins.journal import SilentJournal

UP = Life("up", "unit", 9999.0)
PROPERTIES = {
    "InactiveExitTimestamp": 1,
    "StateChangeTimestampMonotonic": 1,
    "ActiveState": "active",
    "MainPID": 0,
}


class StandIn:
    def __init__(self, process):
        # The engine's clock was years behind when the container started.
        state = {"State": {"Pid": process.pid}}
        self.process, self.ends, self.looks = process, [], 0
        self.found = [Inspected("id", "vllm", True, False, 10.0, 10.0, 0.0, document=state)]

    def inspect(self, name):
        self.looks += 1
        return self.found

    def read_ends(self, name, since):
        return self.ends

    def read_log(self, name, end):
        return ""

    def end(self, asked, status):
        self.process.kill()
        self.process.wait()
        self.ends = [End(asked, status, 10.0, 20.0)]


@pytest.fixture
def engine(monkeypatch):
    with subprocess.Popen(["sleep", "100"]) as process:
        engine = StandIn(process)
        monkeypatch.setattr(containers, "open_engine", lambda launch, user: engine)
        monkeypatch.setattr(containers, "Journal", lambda user: SilentJournal())
        yield engine
        process.kill()


def follow(command):
    words = f"{command} --name vllm --network host vllm/vllm-openai model".split()
    launch = inspect_command(make_literal_unit(words), "auto", lambda path: None)
    followed = containers.Containers(user=False)
    return lambda life=UP, ending=None: followed.follow(PROPERTIES, life, ending, launch, False)


@pytest.mark.parametrize("command", ["docker run -d", "docker run"])
def test_a_start_is_timed_by_the_kernel_and_the_engine_is_asked_once(engine, command):
    look = follow(command)
    assert all(0 <= look()[0].uptime < UP.uptime for _ in range(3))
    assert engine.looks == 1


def test_a_restart_under_the_same_client_is_a_new_start_and_no_death(engine):
    look = follow("docker run")
    look()
    engine.end(asked=True, status=0)
    engine.found = [replace(engine.found[0], started=21.0)]
    life, ending = look()
    assert (life.state, ending.asked) == ("up", True)
    assert life.invocation != ending.invocation and life.uptime < UP.uptime


@pytest.mark.parametrize("asked", [True, False])
def test_the_engine_says_whether_a_client_that_exits_was_stopped(engine, asked):
    look = follow("docker run")
    look()
    engine.end(asked, status=0)
    exited = containers.explain_exit("unit", containers.Exit(False, 0), "", ())
    assert look(Life("dead", "unit", retrying=True), exited)[1].asked == asked


@pytest.mark.parametrize(("status", "state"), [(0, "stopped"), (143, "stopped"), (1, "dead")])
def test_a_stop_that_podman_did_not_log(engine, status, state):
    look = follow("podman run -d --rm")
    look()
    engine.end(asked=False, status=status)
    engine.found = []
    life, ending = look()
    assert (life.state, ending.asked) == (state, state == "stopped")
