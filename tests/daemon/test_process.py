"""The daemon as a process: signals, systemd's socket, its log, and its environment."""

import os
import re
import signal
import socket

import pytest

from tests.daemon.stage import Stage, hash_text


@pytest.fixture
def stage(tmp_path):
    with Stage(tmp_path) as stage:
        stage.save("paused = false\n")
        yield stage


@pytest.fixture
def manager():
    """An abstract socket, since a temporary folder's path may be too long for one."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0jetspec-test-{os.urandom(8).hex()}")
        listener.settimeout(60)
        yield listener


def test_sighup_takes_up_a_change_that_no_watch_reports(stage):
    # A write through another hard link raises no event in the file's own folder.
    (other := stage.folder / "board/other-name").hardlink_to(stage.config)
    stage.start()
    stage.wait_until_asleep()
    seen = len(stage.list_statuses())
    other.write_text("paused = true\n")
    stage.reload()
    stage.wait_for(phase="paused")
    first = stage.list_statuses()[seen]
    assert (first["phase"], first["config"]["sha256"]) == ("paused", hash_text("paused = true\n"))


def test_systemd_hears_ready_and_the_watchdog_whatever_the_message_holds(stage, manager):
    stage.save('"速度" = 1\n')
    address = "@" + manager.getsockname()[1:].decode()
    stage.launch(NOTIFY_SOCKET=address, WATCHDOG_USEC="400000")

    def hear():
        return dict(line.split("=", 1) for line in manager.recv(4096).decode().split("\n"))

    assert hear()["READY"] == "1"
    while not (heard := hear())["STATUS"].startswith("InvalidConfig"):
        pass
    assert "速度" in stage.wait_for(reason="InvalidConfig")["message"]
    # Far more than the idle poll would send before the socket's patience ends.
    assert [hear()["WATCHDOG"] for _ in range(10)] == ["1"] * 10

    stage.process.send_signal(signal.SIGINT)
    while "STOPPING" not in heard:
        heard = hear()
    assert stage.process.wait(60) == 0
    assert '"phase": "stopped"' in (stage.folder / "run/status.json").read_text()


def test_the_journal_gets_a_priority_on_each_line(stage):
    stage.start(JOURNAL_STREAM=stage.log_stream)
    stage.apply("paused = maybe\n")
    lines = stage.log.splitlines()
    assert all(re.match(r"<[346]>\S", line) for line in lines)
    priorities = {line.rpartition("reason=")[2]: line[1] for line in lines}
    assert (priorities["Observing"], priorities["InvalidConfig"]) == ("6", "4")


def test_other_output_gets_a_time_though_it_inherits_the_journals_variable(stage):
    stage.start(JOURNAL_STREAM="8:1")
    lines = stage.log.splitlines()
    assert lines and all(re.match(r"\d\d:\d\d:\d\d \[(info|warning)", line) for line in lines)
    assert "\x1b" not in stage.log


def test_a_second_daemon_is_turned_away(stage):
    stage.start()
    second = stage.jetspec("run")
    assert second.returncode == 1 and str(stage.folder / "run") in second.stderr
    assert stage.process.poll() is None


def test_a_bad_log_level_is_named(stage):
    stage.environment["JETSPEC_LOG_LEVEL"] = "loud"
    done = stage.jetspec("run")
    assert done.returncode == 1
    assert "JETSPEC_LOG_LEVEL" in done.stderr and "'loud'" in done.stderr
