"""`jetspec demo`, installed with pip and run far from the checkout."""

import os
import subprocess
import sys

import pytest

from tests.harness.tiers import REPO

pytestmark = pytest.mark.package


def test_the_demo_runs_from_an_install(tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables["JETSPEC_SYSROOT"] = str(tmp_path / "sysroot")

    def run(*argv):
        done = subprocess.run(argv, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    wanted = f"git+file://{REPO}"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    python = tmp_path / "venv/bin/python"
    # With the dependencies that pyproject.toml declares, which is what a user's pip would get.
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", wanted)

    assert run(python, "-c", "import jetspec; print(jetspec.__file__)").startswith(str(tmp_path))
    shown = run(tmp_path / "venv/bin/jetspec", "demo")
    assert "simulated" in shown.lower()
    assert shown.index("Passed") < shown.rindex("NoGain")
