"""Files that an earlier release left on a device must open whole.

Each numbered folder holds what the agent wrote in that format, against the simulator, with a
command kept and another on trial. Never edit one: when the format changes, add the next.
"""

import json
import re
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from jetspec.cli.main import main
from jetspec.core.usage import Usage
from jetspec.core.verdict.result import Interval
from jetspec.daemon.config_reader import ConfigReader, LoadedConfig
from jetspec.daemon.state_file import StateFile, open_store
from jetspec.host.history import read_records
from jetspec.host.locations import find_locations
from jetspec.host.migrations import FORMAT_VERSION
from jetspec.host.store import Store
from jetspec.host.systemd.dropins import read_record
from jetspec.report.document import RunRecord

FORMATS = sorted(path for path in Path(__file__).parent.iterdir() if path.name.isdecimal())
each_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
# A stored verdict's workings, which nothing read and which the ledger gives again.
NEVER_READ = re.compile(r"/loads/\d+/(interval|regressed)$")


def list_losses(old, new, path=""):
    """Where `new` lacks or alters something in `old`. It may add keys."""
    if path.endswith("/acceptance") and isinstance(old, dict):
        new = Usage(*new)._asdict()
    elif path.endswith("_interval") and isinstance(old, dict):
        new = Interval(*new)._asdict()
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(key, value, new.get(key, ...)) for key, value in old.items()]
    elif isinstance(old, list) and isinstance(new, list | tuple) and len(old) == len(new):
        pairs = list(zip(range(len(old)), old, new, strict=True))
    else:
        return [] if old == new else [path]
    losses = (loss for key, a, b in pairs for loss in list_losses(a, b, f"{path}/{key}"))
    return [loss for loss in losses if not NEVER_READ.search(loss)]


def read_data(path):
    return json.loads(path.read_text())["data"]


def test_the_current_format_is_pinned():
    assert str(FORMAT_VERSION) in [folder.name for folder in FORMATS]


@each_format
def test_the_last_valid_file_is_loaded_whole(folder, tmp_path):
    shutil.copy(folder / "desired.json", tmp_path)
    reader = ConfigReader(find_locations()._replace(state_dir=tmp_path))
    Store(tmp_path / "saved", LoadedConfig).save(
        replace(reader.loaded, prompts=reader.load_prompts())
    )
    stored = read_data(folder / "desired.json")
    stored["config"] = stored.pop("desired", None) or stored["config"]
    assert list_losses(stored, read_data(tmp_path / "saved")) == []


def load_and_save(folder, tmp_path):
    shutil.copy(folder / "state.json", tmp_path)
    store = open_store(find_locations()._replace(state_dir=tmp_path))
    store.save(store.load())
    return read_data(folder / "state.json"), read_data(store.path)


def restore_verdicts(value):
    """Put each verdict's figures back where formats 1 and 2 had them."""
    if not isinstance(value, dict):
        return list(map(restore_verdicts, value)) if isinstance(value, list) else value
    value = {key: restore_verdicts(each) for key, each in value.items()}
    if "verification" in value:
        value |= {"kv_cache_tokens_before": None, "kv_cache_tokens_after": None}
    if not (result := value.get("verification")):
        return value
    before, after = result["baseline"], result["candidate"]
    result["baseline"], result["candidate"] = before["runs"], after["runs"]
    kinds = result["gain_per_kind"].items()
    result["gain_per_kind"] = [{"kind": kind, "throughput_gain": gain} for kind, gain in kinds]
    loads = result["gain_per_concurrency"].items()
    result["loads"] = [{"concurrency": int(n), "throughput_gain": gain} for n, gain in loads]
    value["kv_cache_tokens_before"] = before["kv_cache_tokens"]
    value["kv_cache_tokens_after"] = after["kv_cache_tokens"]
    return value


def test_a_state_of_format_2_is_loaded_whole(tmp_path):
    old, new = load_and_save(FORMATS[1], tmp_path)
    new = restore_verdicts(new)
    assert [entry.pop("verdict") for entry in old["ledger"]] == [None] * len(new["ledger"])
    assert list_losses(old.pop("activity"), new["activity"] | new["activity"]["trial"]) == []
    assert list_losses(old, new) == []


def test_a_state_of_format_3_is_loaded_whole(tmp_path):
    assert list_losses(*load_and_save(FORMATS[2], tmp_path)) == []


def test_a_state_of_format_1_has_all_its_facts_in_the_ledger(tmp_path):
    def omit(record, *keys):
        return {key: value for key, value in record.items() if key not in keys}

    def list_lost(attempt, verdict):
        assert verdict["conditions"] == {"command": f"format 1: {attempt['context']}"}
        return list_losses(omit(attempt, "context", "timeouts"), verdict)

    old, new = load_and_save(FORMATS[0], tmp_path)
    new = restore_verdicts(new)
    reshaped = ("kept", "baseline", "remembered", "run", "trial", "move", "steady")
    assert list_losses(omit(old, *reshaped, "displaced", "stranded", "blamed"), new) == []
    assert list_losses({"trial": old["trial"], "intent": old["move"]}, new["activity"]) == []
    assert list_losses(omit(old["run"], "key", "identity", "attempts"), new["run"]) == []
    assert list_lost(old["kept"]["proof"], new["kept"]["proof"]) == []
    baseline, *entries = new["ledger"]
    assert list_losses(omit(old["baseline"], "fingerprint"), baseline) == []
    assert len(entries) == len(old["remembered"]) > 1
    for attempt in old["remembered"]:
        [entry] = [each for each in entries if each["at_unix"] == attempt["at_unix"]]
        if result := attempt["verification"]:
            assert list_losses(result["candidate"], entry["measurement"]["runs"]) == []
            assert entry["problem"] == (attempt["finding"] if result["verdict"] == "fail" else None)
        else:
            assert entry["problem"] == attempt["finding"]
            assert list_losses(attempt["failure"], entry["failure"]) == []


@each_format
def test_the_agent_takes_up_the_state_and_the_drop_in_agrees(folder, tmp_path):
    shutil.copy(folder / "state.json", tmp_path)
    memory = StateFile(find_locations()._replace(state_dir=tmp_path))
    state = memory.load()
    assert (memory.notices, memory.too_new) == ([], None)
    assert state.trial and state.ledger and state.kept.proof.verification.verdict == "pass"

    record = read_record(folder / "kept.conf")
    assert (record.kept.tuning, record.kept.fallbacks) == (state.kept.tuning, state.kept.fallbacks)
    assert record.kept.fallbacks and record.kept.conditions
    assert record.kept.conditions == state.kept.conditions or folder.name == "1"
    # The token in the drop-in's own script is how a running process is known to be this command.
    text = (folder / "kept.conf").read_text()
    assert f"kept {record.stamp.token}" in text
    written = json.loads(text.split("# record: ")[1].splitlines()[0])
    assert list_losses(written, {**written, **asdict(record), "kept": written["kept"]}) == []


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
