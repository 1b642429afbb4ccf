"""What ends the loop's sleep. Each way of saving a file is in test_saving.py."""

import errno
import os

import pytest

from jetspec.daemon import watcher as module

FOR_EVER = 1e6


@pytest.fixture
def alarm():
    ends = os.pipe()
    yield ends
    for end in ends:
        os.close(end)


@pytest.fixture
def watcher(monkeypatch):
    monkeypatch.setattr(module, "SETTLE_SECONDS", 0.001)
    monkeypatch.setattr(module, "POLL_SECONDS", 0.001)
    made = module.Watcher()
    yield made
    made.close()


def test_only_a_followed_file_or_the_alarm_ends_it(watcher, alarm, tmp_path):
    earlier, followed = tmp_path / "a/earlier", tmp_path / "b/followed"
    for path in (earlier, followed):
        path.parent.mkdir()
        watcher.follow([path])
        assert watcher.sleep(FOR_EVER, alarm[0]), "a change may have come before the watch"
    earlier.touch()
    followed.with_name("neighbour").touch()
    assert not watcher.sleep(0.05, alarm[0])
    followed.touch()
    assert watcher.sleep(FOR_EVER, alarm[0])
    assert not watcher.sleep(0.05, alarm[0])
    os.write(alarm[1], b"!")
    assert watcher.sleep(FOR_EVER, alarm[0])


def test_with_no_watch_to_be_had_it_polls(watcher, alarm, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "The limit on watches is reached")

    monkeypatch.setattr(module.INotify, "add_watch", refuse)
    watcher.follow([tmp_path / "file"])
    assert watcher.sleep(FOR_EVER, alarm[0]) and watcher.sleep(FOR_EVER, alarm[0])
