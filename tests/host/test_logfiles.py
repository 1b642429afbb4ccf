"""A death is explained from that run's part of a log file, whenever the agent first saw the run."""

import os
import time

import pytest

from jetspec.host.systemd.lifecycle import Life, Lifecycle
from jetspec.host.systemd.logfiles import LogFile
from tests.harness.tiers import REPO
from tests.standins.journal import SilentJournal


def read_recording(name):
    return (REPO / "tests/recordings" / f"start-{name}.log").read_text()


# The older failure is the one that wins if both are read.
OLDER, OURS = read_recording("share-too-high"), read_recording("share-too-low")


class Unit:
    def __init__(self, path, older=OLDER):
        self._path, self._lifecycle = path, Lifecycle(SilentJournal())
        path.write_text(older)
        os.utime(path, (time.time() - 3600,) * 2)

    def log(self, text):
        with self._path.open("a") as file:
            file.write(text)

    def look(self, state, invocation, uptime=0):
        properties = {
            "Id": "vllm.service",
            "InvocationID": invocation,
            "StateChangeTimestampMonotonic": 1,
            "ExecMainExitTimestampMonotonic": 0,
            "NRestarts": 1,
        }
        life, logs = Life(state, invocation, uptime), [LogFile(str(self._path), appended=True)]
        ending = self._lifecycle.find_ending(properties, life, logs, ())
        return ending and ending.failure


def test_a_unit_that_is_dead_at_first_sight(tmp_path):
    assert Unit(tmp_path / "alone").look("dead", "a").remedy == "lower"
    assert Unit(tmp_path / "both", OLDER + OURS).look("dead", "a").remedy == "raise"


@pytest.mark.parametrize("then", [("dead", "b"), ("up", "c")], ids=["stays down", "restarts"])
@pytest.mark.parametrize("follows", [False, True], ids=["new agent", "crash loop"])
def test_a_run_may_have_logged_any_part_of_its_failure_when_first_seen(tmp_path, follows, then):
    lines = OURS.splitlines(keepends=True)
    for seen in sorted({*range(12), *range(0, len(lines), 10), len(lines)}):
        unit = Unit(tmp_path / "vllm.log", "" if follows else OLDER)
        if follows:
            unit.look("up", "a")
            unit.log(OLDER)
            unit.look("up", "a")
        unit.log("".join(lines[:seen]))
        unit.look("up", "b")
        unit.log("".join(lines[seen:-1]))
        unit.look("up", "b")
        assert unit.look(*then).remedy == "raise", seen


@pytest.mark.parametrize("then", [("dead", "a"), ("up", "b")], ids=["stays down", "restarts"])
def test_a_run_that_never_logs_its_version_is_not_given_an_older_failure(tmp_path, then):
    unit = Unit(tmp_path / "vllm.log")
    unit.look("up", "a")
    unit.log("vllm: error: unrecognized arguments: --fast\n")
    assert unit.look(*then).finding.reason == "ConfigRejected"


def test_with_no_banner_an_earlier_runs_failure_is_not_read_again(tmp_path):
    unit = Unit(tmp_path / "vllm.log", "torch.OutOfMemoryError: CUDA out of memory.\n")
    assert unit.look("dead", "a").finding.reason == "OutOfMemory"
    unit.look("up", "b")
    unit.log("RuntimeError: no kernel image\n")
    assert unit.look("dead", "b").line == "RuntimeError: no kernel image"

    (tmp_path / "vllm.log").write_text("RuntimeError: rotated\n")
    unit.look("up", "c")
    assert unit.look("dead", "c").line == "RuntimeError: rotated"


def test_the_next_runs_banner_does_not_hide_a_failure(tmp_path):
    unit = Unit(tmp_path / "vllm.log")
    unit.look("up", "a")
    unit.log(OURS + OLDER)
    assert unit.look("up", "b", uptime=60).remedy == "raise"
