"""The process that runs the hooks, with this test in the agent's place."""

import json
import subprocess
import sys
from contextlib import contextmanager

import pytest

from jetspec.host.locations import Locations
from jetspec.host.requests import Requests
from jetspec.host.systemd import hook_runner
from tests.harness.box import wait_until


@contextmanager
def run_hooks(folder, before, why="trial", patience=30):
    locations = Locations(folder, folder, folder, folder)
    job = {
        "before_restart": before,
        "after_restart": ["sh", "-c", f"echo $JETSPEC_RESULT >{folder}/after"],
        "variables": {"JETSPEC_WHY": why},
        "lock": str(locations.lock),
        **{"patience": patience, "timeout": 30, "start_timeout": 30},
    }
    (folder / "job.json").write_text(json.dumps(job))
    argv = [sys.executable, "-I", "-S", hook_runner.__file__, folder]
    with Requests(locations).take_lock(), subprocess.Popen(argv) as process:
        try:
            wait_until((folder / "stage.json").exists)
            yield process, json.loads((folder / "stage.json").read_text())
        finally:
            process.terminate()


@pytest.mark.parametrize(
    ("before", "patience", "said"),
    [
        (["sh", "-c", r"printf 'one\n\377 two\n\n'; exit 3"], 30, "3: \ufffd two"),
        (["sh", "-c", "kill -9 $$"], 30, "9"),
        (["/no/such/program"], 30, "/no/such/program"),
        (["sleep", "100"], 0.1, "0 s"),
    ],
)
def test_a_refused_trial_has_no_after_restart(tmp_path, before, patience, said):
    with run_hooks(tmp_path, before, patience=patience) as (process, stage):
        assert process.wait(30) == 0
    assert stage["stage"] == "idle" and said in stage["refusal"]
    assert not (tmp_path / "after").exists()


@pytest.mark.parametrize(("before", "why"), [([], "trial"), (["false"], "revert")])
def test_after_restart_waits_for_the_result(tmp_path, before, why):
    with run_hooks(tmp_path, before, why) as (process, stage):
        assert stage["stage"] == "open" and not (tmp_path / "after").exists()
        (tmp_path / "result").write_text("serving")
        assert process.wait(30) == 0
    assert (tmp_path / "after").read_text() == "serving\n"


def test_after_restart_runs_at_a_shutdown(tmp_path):
    with run_hooks(tmp_path, ["true"]):
        pass
    assert (tmp_path / "after").read_text() == "down\n"
