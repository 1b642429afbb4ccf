"""The GPU tier's own code, run against the simulator. It shows nothing about a GPU."""

import json
import subprocess
import sys

import pytest

from tests.gpu.checks import check_case
from tests.harness.tiers import REPO


def run_tier(*words, **variables):
    argv = [sys.executable, "-m", "tests.gpu", *map(str, words)]
    return subprocess.run(argv, cwd=REPO, env=variables or None, capture_output=True, text=True)


def test_cases_take_turns_and_end_as_they_should(tmp_path):
    cases = ["sweep-1", "regression", "memory"]
    done = run_tier("--rehearse", "--output", tmp_path, "--seconds", 280, *cases)
    (folder,) = tmp_path.iterdir()
    records = {name: json.loads((folder / name / "record.json").read_text()) for name in cases}
    checks = [check for name in cases for check in check_case(name, records)]
    assert [each for each in checks if not each.holds and not each.is_timed] == [], done.stdout
    assert done.returncode == (not all(each.holds for each in checks))
    report = (folder / "report.md").read_text()
    assert all(each.text in report for each in checks)
    assert str(tmp_path) not in report
    assert not list(folder.glob("*/server.pid"))


def test_a_case_that_runs_out_of_time_fails(tmp_path):
    done = run_tier("--rehearse", "--output", tmp_path, "--seconds", 1, "head")
    assert done.returncode == 1
    assert "FAILED: head" in done.stdout


@pytest.mark.parametrize("words", [(), ("--python", "/bin/false")])
def test_it_fails_with_no_gpu_or_no_vllm(tmp_path, words):
    done = run_tier("--output", tmp_path, *words, PATH=str(tmp_path), HOME=str(tmp_path))
    assert done.returncode == 1
    assert "needs a CUDA GPU" in done.stderr
    assert "Traceback" not in done.stderr
