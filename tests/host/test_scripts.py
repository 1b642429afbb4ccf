"""The shell programs of the drop-ins, run through sh as the one line that a drop-in holds."""

import os
import subprocess

import pytest

from jetspec.core.facts import Device
from jetspec.core.rules.runtimes import count_looks_before_drop
from jetspec.host.systemd import scripts

GIB = 1 << 20


def run_script(script, *words, **variables):
    command = ["/bin/sh", "-c", script, "jetspec", *map(str, words)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize("script", [scripts.STAMP, scripts.PREPARE], ids=["stamp", "prepare"])
def test_each_is_one_line_with_no_comment(script):
    assert script.isprintable() and " #" not in f" {script}"


def test_the_stamp_names_the_latest_start(tmp_path):
    folder = tmp_path / "new folder"
    for invocation in ("one", "two"):
        done = run_script(scripts.STAMP, folder, "s", "trial abc", INVOCATION_ID=invocation)
        assert (done.returncode, done.stderr) == (0, "")
        assert str((folder / "s").readlink()) == f"{invocation} trial abc"
    assert folder.stat().st_mode & 0o777 == 0o755


def test_a_stamp_that_cannot_be_left_fails(tmp_path):
    (tmp_path / "file").touch()
    assert run_script(scripts.STAMP, tmp_path / "file", "s", "trial abc").returncode != 0


@pytest.fixture
def prepare(tmp_path):
    """Returns the calls of `sync` and `sleep`. Each sleep brings back `gain` KiB."""

    def run(free, gain=0, tries=40, drop="", patience=0):
        calls, meminfo = tmp_path / "calls", tmp_path / "meminfo"
        calls.touch()
        meminfo.write_text("MemFree: 1 kB\n" + (f"MemAvailable:   {free} kB\n" if free else ""))
        stand_ins = f"""
            sync() {{ echo sync >>"$CALLS"; }}
            sleep() {{
                echo sleep >>"$CALLS"
                echo "MemAvailable: $(({free or 0} + {gain} * $(grep -c sleep "$CALLS"))) kB" \
                    >"$MEMINFO"
            }}
        """
        words = (meminfo, drop, 20 * GIB, tries, patience)
        done = run_script(
            stand_ins + scripts.PREPARE, *words, CALLS=str(calls), MEMINFO=str(meminfo)
        )
        assert (done.returncode, done.stderr) == (0, "")
        return calls.read_text().split()

    return run


@pytest.mark.parametrize(
    ("situation", "sleeps"),
    [
        pytest.param({"free": 20 * GIB}, 0, id="enough"),
        pytest.param({"free": None}, 0, id="no figure"),
        pytest.param({"free": GIB, "gain": GIB}, 19, id="coming back"),
        pytest.param({"free": GIB, "gain": 100}, 11, id="no more comes"),
        pytest.param({"free": GIB, "gain": GIB, "tries": 3}, 3, id="out of tries"),
    ],
)
def test_a_start_waits_only_while_memory_is_short_and_coming_back(prepare, situation, sleeps):
    assert prepare(**situation) == ["sleep"] * sleeps


def test_the_page_cache_is_dropped_before_each_look(prepare, tmp_path):
    drop = tmp_path / "drop caches"
    assert prepare(19 * GIB, gain=GIB, drop=drop) == ["sync", "sleep", "sync"]
    assert drop.read_text() == "3\n"


@pytest.mark.parametrize(
    ("device", "free", "calls"),
    [
        (Device("thor", "38.2.0"), 20, ["sync"]),
        (Device("dgx-spark"), 20, ["sync"]),
        (Device("thor", "39.1.0"), 19, ["sleep"]),
        (Device("thor", "39.1.0"), 16, [*["sleep"] * 4, "sync"]),
        (Device(), 16, ["sleep"] * 4),
    ],
)
def test_from_r39_it_is_dropped_only_if_memory_stays_short(prepare, tmp_path, device, free, calls):
    patience = count_looks_before_drop("auto", device)
    drop = "" if patience is None else tmp_path / "drop"
    assert prepare(free * GIB, gain=GIB, drop=drop, patience=patience or 0) == calls
