"""Commands that meet each other, a full disk, a damaged file or a secret."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from jetspec.cli.main import main
from jetspec.host.locations import find_locations
from jetspec.host.requests import Requests
from jetspec.host.systemd.dropins import Dropins, is_newer
from jetspec.host.systemd.manager import check_reload_room

FORMAT_2 = Path(__file__).parents[1] / "formats/2"


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    for name in ("STATE_DIR", "RUNTIME_DIR", "SYSROOT"):
        monkeypatch.setenv(f"JETSPEC_{name}", str(tmp_path))


def test_many_retries_at_once():
    again = "from jetspec.cli.main import main; exit(any(main(['retry']) for _ in range(20)))"
    argv = [sys.executable, "-c", again]
    children = [subprocess.Popen(argv, stdout=subprocess.DEVNULL) for _ in range(4)]
    assert [child.wait() for child in children] == [0] * 4


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_write_is_named_with_a_hint(number, tmp_path, monkeypatch, capsys):
    def fail(_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fail)
    assert main(["retry"]) == 1
    message, hint = capsys.readouterr().err.splitlines()
    assert str(tmp_path / "retry") in message and "Errno" not in message and hint


def test_a_release_that_a_read_only_disk_holds_up_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "run"))
    locations = find_locations(user=True)
    kept, daemon = Dropins(locations, "vllm.service").kept, Requests(locations)
    kept.parent.mkdir(parents=True)
    kept.write_text((FORMAT_2 / "kept.conf").read_text())
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_RDONLY))
    with daemon.take_lock():
        assert main(["release", "--user"]) == 1
    assert str(kept) in capsys.readouterr().err and daemon.read_release() is not None


@pytest.mark.parametrize(
    "damage", [{"outcome": 5}, {"attempts": [{}]}, {"id": "1"}, {"changes": 3}]
)
def test_a_damaged_record_is_passed_over(damage, tmp_path, capsys):
    record = json.loads((FORMAT_2 / "run.json").read_text())
    (tmp_path / "runs").mkdir()
    for number, changes in enumerate(({"id": 1}, {"id": 2, **damage}), 1):
        (tmp_path / f"runs/{number:06d}.json").write_text(json.dumps(record | changes))
    assert [main(["history", *run]) for run in ([], ["1"], ["2"])] == [0, 0, 1]


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_token_in_a_drafts_url_is_not_printed(options, tmp_path, capsys):
    urls = ["https://me:sesame@example.com/head", "https://example.com/head?token=sesame"]
    (tmp_path / "j.toml").write_text(f"speculation.model = {json.dumps(urls)}")
    assert main(["config", "--config", str(tmp_path / "j.toml"), *options]) == 0
    printed = capsys.readouterr().out
    assert "example.com/head" in printed and "sesame" not in printed


def test_a_drop_in_of_a_later_release_is_known_as_one():
    text = (FORMAT_2 / "kept.conf").read_text()
    assert is_newer(text.replace('"version": 2', '"version": 999')) and not is_newer(text)


def test_systemd_needs_room_to_reload(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    check_reload_room(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=15 << 20))
    with pytest.raises(OSError, match="15 MiB"):
        check_reload_room(tmp_path)
