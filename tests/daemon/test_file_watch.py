"""What ends the loop's sleep. Each way of saving a file is in test_saving.py."""

import errno
import os
import threading

import pytest

from jetspec.daemon import process


class Sleeper:
    def __init__(self):
        self._woken = threading.Semaphore(0)
        self.watch = process.FileWatch(self._woken.release)

    def wakes(self, within=30):
        return self._woken.acquire(timeout=within)

    def follow(self, path):
        self.watch.follow([path])
        assert self.wakes(), "a change may have come before the watch"
        while self.wakes(0.1):
            pass


@pytest.fixture
def sleeper(monkeypatch):
    monkeypatch.setattr(process, "WATCH_STEP_MS", 5)
    monkeypatch.setattr(process, "WATCH_RETRY_SECONDS", 0.005)
    made = Sleeper()
    yield made
    made.watch.close()


def test_only_a_followed_file_ends_it(sleeper, tmp_path):
    earlier, followed = tmp_path / "a/earlier", tmp_path / "b/followed"
    for path in (earlier, followed):
        path.parent.mkdir()
        sleeper.follow(path)
    earlier.touch()
    followed.with_name("neighbour").touch()
    assert not sleeper.wakes(0.1)
    followed.touch()
    assert sleeper.wakes()


def test_a_folder_that_does_not_exist_yet_is_awaited(sleeper, tmp_path):
    sleeper.follow(tmp_path / "a/b/file")
    (tmp_path / "a").mkdir()
    assert sleeper.wakes()


def test_a_link_to_nothing_is_followed(sleeper, tmp_path):
    """As systemd marks a unit that runs."""
    sleeper.follow(link := tmp_path / "invocation:vllm.service")
    link.symlink_to("0123")
    assert sleeper.wakes()
    sleeper.follow(link)
    link.unlink()
    assert sleeper.wakes()


def test_a_neighbour_whose_name_is_not_text_does_not_end_the_watch(sleeper, tmp_path):
    sleeper.follow(tmp_path / "file")
    (tmp_path / os.fsdecode(b"caf\xe9")).touch()
    while sleeper.wakes(0.2):
        pass
    (tmp_path / "file").touch()
    assert sleeper.wakes()


def test_with_no_watch_to_be_had_it_polls(sleeper, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "The limit on watches is reached")

    monkeypatch.setattr(process.watchfiles, "watch", refuse)
    sleeper.watch.follow([tmp_path / "file"])
    assert sleeper.wakes() and sleeper.wakes()
