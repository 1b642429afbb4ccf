"""The process that runs the hooks, with this test in the agent's place."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from jetspec.host.locations import Locations
from jetspec.host.requests import Requests
from jetspec.host.systemd.hooks import build_runner_command
from tests.harness.box import wait_until


@contextmanager
def run_hooks(folder, before, why="trial", patience=30):
    locations = Locations(folder, folder, folder, folder)
    job = {
        "before_restart": before,
        "after_restart": ["sh", "-c", f"echo $JETSPEC_RESULT >{folder}/after"],
        "variables": {"JETSPEC_WHY": why},
        "secrets": ["open-sesame"],
        "lock": str(locations.lock),
        **{"patience": patience, "timeout": 30, "start_timeout": 30},
    }
    (folder / "job.json").write_text(json.dumps(job))
    argv = build_runner_command(folder)
    with Requests(locations).take_lock(), subprocess.Popen(argv) as process:
        try:
            wait_until((folder / "stage.json").exists)
            yield process, json.loads((folder / "stage.json").read_text())
        finally:
            process.terminate()


@pytest.mark.parametrize(
    ("before", "said"),
    [
        (["sh", "-c", r"printf 'one\n\377 two\n\n'; exit 3"], "3: \ufffd two"),
        (["sh", "-c", "kill -9 $$"], "9"),
        (["/no/such/program"], "/no/such/program"),
    ],
)
def test_a_refused_trial_has_no_after_restart(tmp_path, before, said):
    with run_hooks(tmp_path, before) as (process, stage):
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


def test_after_restart_follows_a_before_restart_that_timed_out(tmp_path):
    with run_hooks(tmp_path, ["sleep", "100"], patience=0.1) as (process, _):
        assert process.wait(30) == 0
    stage = json.loads((tmp_path / "stage.json").read_text())
    assert stage["stage"] == "idle" and "0 s" in stage["refusal"]
    assert (tmp_path / "after").read_text() == "cancelled\n"


def test_output_is_bounded_and_has_no_secret(tmp_path, capfd):
    (tmp_path / "last").write_text("no: open-sesame and HF_TOKEN=abc123")
    script = f"yes open-sesame | head -c 30000000; cat {tmp_path}/last; exit 1"
    with run_hooks(tmp_path, ["sh", "-c", script]) as (process, stage):
        assert process.wait(30) == 0
    assert stage["refusal"] == "exited 1: no: [redacted] and HF_TOKEN=[redacted]"
    journal = capfd.readouterr().out
    assert len(journal) < 20_000
    assert set(journal.splitlines()[:-2]) == {"[redacted]"} and "abc123" not in journal


def test_a_child_left_in_the_background_holds_nothing_up_and_may_print(tmp_path):
    waits = f"until [ -e {tmp_path}/go ]; do sleep 0.05; done"
    script = f"({waits}; echo late && touch {tmp_path}/printed) &"
    with run_hooks(tmp_path, ["sh", "-c", script]) as (_, stage):
        (tmp_path / "go").touch()
        wait_until((tmp_path / "printed").exists)
    assert stage["stage"] == "open"


def test_after_restart_runs_at_a_shutdown(tmp_path):
    with run_hooks(tmp_path, ["true"]):
        pass
    assert (tmp_path / "after").read_text() == "down\n"
