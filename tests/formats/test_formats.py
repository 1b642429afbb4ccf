"""Files that an earlier release left on a device must open whole.

Each numbered folder holds what the agent wrote in that format, against the simulator, with a
command kept and another on trial. Never edit one: when the format changes, add the next.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from jetspec.cli.main import main
from jetspec.core.state import State
from jetspec.daemon.memory import Memory
from jetspec.daemon.wishes import Wish
from jetspec.host.dropins import read_record
from jetspec.host.history import read_records
from jetspec.host.locations import find_locations
from jetspec.host.store import FORMAT_VERSION, Store
from jetspec.report.document import RunRecord

FORMATS = sorted(path for path in Path(__file__).parent.iterdir() if path.name.isdecimal())
each_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)


def list_losses(old, new, path=""):
    """Where `new` lacks or alters something in `old`. It may add keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(key, value, new.get(key, ...)) for key, value in old.items()]
    elif isinstance(old, list) and isinstance(new, list | tuple) and len(old) == len(new):
        pairs = list(zip(range(len(old)), old, new, strict=True))
    else:
        return [] if old == new else [path]
    return [loss for key, a, b in pairs for loss in list_losses(a, b, f"{path}/{key}")]


def read_data(path):
    return json.loads(path.read_text())["data"]


def test_the_current_format_is_pinned():
    assert str(FORMAT_VERSION) in [folder.name for folder in FORMATS]


@each_format
@pytest.mark.parametrize(("name", "kind"), [("state.json", State), ("desired.json", Wish)])
def test_nothing_is_lost_by_loading_and_saving(folder, name, kind, tmp_path):
    Store(tmp_path / name, kind).save(Store(folder / name, kind).load())
    assert list_losses(read_data(folder / name), read_data(tmp_path / name)) == []


@each_format
def test_the_agent_takes_up_the_state_and_the_drop_in_agrees(folder, tmp_path):
    shutil.copy(folder / "state.json", tmp_path)
    memory = Memory(find_locations(environ={"JETSPEC_STATE_DIR": str(tmp_path)}))
    state = memory.load()
    assert (memory.notices, memory.too_new) == ([], None)
    assert state.trial and state.baseline and state.kept.proof.verification.verdict == "pass"

    record = read_record(folder / "kept.conf")
    assert (record.kept.tuning, record.kept.fallback) == (state.kept.tuning, state.kept.fallback)
    # The token in the drop-in's own script is how a running process is known to be this command.
    text = (folder / "kept.conf").read_text()
    assert f"kept {record.stamp.token}" in text
    written = json.loads(text.split("# record: ")[1].splitlines()[0])
    assert list_losses(written, {"version": written["version"], **asdict(record)}) == []


@each_format
def test_a_run_record_is_shown(folder, tmp_path, monkeypatch, capsys):
    written = json.loads((folder / "run.json").read_text())
    assert list_losses(written, RunRecord(**written).model_dump(mode="json")) == []
    (tmp_path / "runs").mkdir()
    shutil.copy(folder / "run.json", tmp_path / f"runs/{written['id']:06d}.json")
    assert read_records(tmp_path / "runs") == [written]
    monkeypatch.setenv("JETSPEC_STATE_DIR", str(tmp_path))
    monkeypatch.setenv("JETSPEC_SYSROOT", str(tmp_path))
    assert main(["history", str(written["id"])]) == 0
    shown = capsys.readouterr().out
    assert "OutOfMemory" in shown and "Passed" in shown
