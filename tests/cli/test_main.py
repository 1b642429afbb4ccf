"""What all commands share, and `jetspec status`."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from jetspec import __version__
from jetspec.cli.main import COMMANDS, main

KEPT = json.loads((Path(__file__).parents[1] / "report/kept.json").read_text())


@pytest.fixture
def status_file(tmp_path, monkeypatch):
    monkeypatch.setenv("JETSPEC_RUNTIME_DIR", str(tmp_path))
    path = tmp_path / "status.json"
    path.write_text(json.dumps(KEPT | {"updated_at_unix": int(time.time())}))
    return path


def exit_of(*argv):
    with pytest.raises(SystemExit) as ended:
        main(argv)
    return ended.value.code


@pytest.mark.parametrize(
    "argv",
    [
        *([name, "--no-such-flag"] for name in COMMANDS),
        *([], ["nonsense"], ["--json"], ["status", "--config"], ["wait", "--timeout", "soon"]),
    ],
    ids=" ".join,
)
def test_a_usage_error_exits_3(argv, capsys):
    assert exit_of(*argv) == 3
    out, err = capsys.readouterr()
    assert not out and "usage:" in err


def test_help_and_version_exit_0(capsys):
    assert {exit_of(name, "--help") for name in COMMANDS} == {0}
    assert (exit_of("--help"), exit_of("--version")) == (0, 0)
    assert capsys.readouterr().out.endswith(f"jetspec {__version__}\n")


def test_status_prints_the_file_or_its_figures(status_file, capsys):
    assert main(["status", "--json"]) == 0
    out, err = capsys.readouterr()
    assert (json.loads(out), err) == (json.loads(status_file.read_text()), "")
    assert main(["status"]) == 0
    out = capsys.readouterr().out
    assert all(word in out for word in ("Passed", "org/model", "org/head", "+52%", "StateRebuilt"))


def test_status_warns_of_a_silent_agent(status_file, capsys):
    status_file.write_text(json.dumps(KEPT | {"updated_at_unix": 0}))
    assert main(["status", "--json"]) == 0
    assert KEPT["updated_at"] in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", [None, "", "{", "[]", '{"schema_version": 2}', '{"schema_version": 1}']
)
def test_status_without_a_usable_file_exits_3(status_file, capsys, text):
    status_file.unlink()
    if text is not None:
        status_file.write_text(text)
    assert main(["status"]) == 3
    out, err = capsys.readouterr()
    assert not out and str(status_file) in err


def test_status_loads_nothing_of_the_daemons(status_file):
    code = "import sys; from jetspec.cli.main import main; main(['status', '--json']); "
    code += "sys.exit(sorted({'httpx', 'structlog', 'watchfiles'} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)


def test_a_reader_that_has_gone_causes_no_traceback(status_file):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "jetspec", "status", "--json"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")
