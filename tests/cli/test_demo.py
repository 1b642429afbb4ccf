"""`jetspec demo`, as a newcomer runs it."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.daemon.stage import PROFILE, SPECULATE, build_environment, write_vllm
from tests.harness.box import wait_until


def list_processes(folder):
    """The command lines of those that the demo started: each has the folder in its environment."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if f"={folder}/".encode() in (process / "environ").read_bytes():
                found.append((process / "cmdline").read_bytes())
    return found


@contextmanager
def start_demo(folder, *argv, profile=PROFILE):
    (folder / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "jetspec", "demo", *argv],
        env=build_environment(folder, profile) | {"TMPDIR": str(folder / "tmp"), "COLUMNS": "500"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as demo:
        try:
            yield demo
        finally:
            demo.terminate()
    wait_until(lambda: not list_processes(folder), 10, "the demo's processes to end")
    assert not list((folder / "tmp").iterdir())
    assert not (folder / "state").exists() and not (folder / "run").exists()


def play(folder, *argv, **options):
    with start_demo(folder, *argv, **options) as demo:
        output = demo.communicate()[0]
    print(output)
    assert "Traceback" not in output
    return demo.returncode, re.findall(r"(?m)^([A-Z][a-zA-Z]+): ", output), output


def play_command(folder, profile):
    (folder / "wish.toml").write_text(SPECULATE)
    return play(
        folder, "--config", folder / "wish.toml", "--", *write_vllm(folder), profile=profile
    )


def test_one_change_is_kept_and_one_is_put_back(tmp_path):
    code, reasons, output = play(tmp_path)
    assert (code, reasons) == (0, ["Passed", "NoGain"])
    assert "simulated" in output.splitlines()[0] and "simulated" in output.splitlines()[-1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP], ids=["ctrl-c", "hang-up"])
def test_it_leaves_nothing_behind_when_cut_short(tmp_path, number):
    with start_demo(tmp_path) as demo:
        wait_until(lambda: any(b"jetspec.bench" in line for line in list_processes(tmp_path)))
        os.killpg(demo.pid, number)
        output = demo.communicate()[0]
    assert demo.returncode == 130 and "Traceback" not in output


def test_a_command_of_ones_own_is_moved_to_the_file(tmp_path):
    code, reasons, output = play_command(tmp_path, PROFILE)
    assert (code, reasons) == (0, ["Passed"])
    assert (tmp_path / "wish.toml").read_text() == SPECULATE
    assert "--speculative-config" in output


def test_a_command_that_fails_to_start_ends_it_with_the_log(tmp_path):
    code, reasons, output = play_command(tmp_path, {"faults": [{"kind": "unknown_flag"}]})
    assert (code, reasons[0]) == (2, "NotServing")
    assert "unrecognized arguments" in output and "journalctl" not in output


@pytest.mark.parametrize(
    ("text", "program", "named"),
    [
        (None, "sh", "--config"),
        ("pawsed = true\n", "sh", "pawsed"),
        (SPECULATE, "no-such-program", "no-such-program"),
    ],
)
def test_what_cannot_be_played_is_refused(tmp_path, text, program, named):
    (tmp_path / "wish.toml").write_text(text or "")
    config = ["--config", tmp_path / "wish.toml"] if text else []
    code, _, output = play(tmp_path, *config, "--", program, "serve", "model")
    assert code == 1 and named in output
