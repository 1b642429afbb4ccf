"""The events that `jetspec history` lists, from histories in virtual time."""

import json

from jetspec.cli import wait
from jetspec.cli.main import main
from jetspec.daemon.publisher import Publisher
from jetspec.daemon.state_file import StateFile
from jetspec.host.locations import find_locations
from tests.core.driver import Driver
from tests.core.world import World

NGRAM = {"enabled": True, "method": "ngram", "num_speculative_tokens": 3}
DAY = 86400


class Recorded(Driver):
    """A driver whose turns are recorded and published, each time as by a new agent."""

    def turn(self, most_seconds=61):
        before, locations = self.state, find_locations()
        super().turn(most_seconds)
        publisher, obs = Publisher(locations), self.last_observation
        StateFile(locations).save(self.state)
        publisher.record_events(before, self.decision, obs)
        self.status = publisher.publish(self.decision, obs, None, None, ())


def move_paths(monkeypatch, folder):
    for name in ("JETSPEC_STATE_DIR", "JETSPEC_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(folder))


def test_a_wait_an_outage_and_two_deaths_days_apart_leave_a_trace(tmp_path, monkeypatch, capsys):
    move_paths(monkeypatch, tmp_path)
    window = {"restart_window": "01:00-05:00"}
    driver = Recorded(World(restarts_itself=True), speculation=NGRAM, service=window)
    driver.settle()
    driver.minute = 60
    driver.settle()
    for _ in range(2):
        driver.world.crash()
        driver.turn()
        driver.kill_agent()
        driver.settle()
        driver.world.advance(2 * DAY)
    assert [each.reason for each in driver.status.warnings].count("Crashed") == 1
    assert "jetspec_kept_deaths 2" in (tmp_path / "jetspec.prom").read_text()

    capsys.readouterr()
    assert main(["history", "--json"]) == 0
    (run,) = json.loads(capsys.readouterr().out)
    assert [each["kind"] for each in run["events"]] == ["deferral", "outage", "death", "death"]
    assert run["outage_seconds"] == driver.status.outage_seconds_total > 0
    assert main(["history"]) == 0 and capsys.readouterr().out.count("Crashed") == 2

    driver.world.advance(7 * DAY)
    driver.turn()
    assert "Crashed" not in [each.reason for each in driver.status.warnings]


def test_wait_gives_up_on_a_stopped_agent(tmp_path, monkeypatch, capsys):
    move_paths(monkeypatch, tmp_path)
    monkeypatch.setattr(wait, "STOPPED_SECONDS", 0.1)
    driver = Recorded()
    driver.turn()
    stopped = driver.status.model_copy(update={"phase": "stopped"})
    (tmp_path / "status.json").write_text(stopped.model_dump_json())
    assert main(["wait", "--timeout=30"]) == 3
    assert "not running" in capsys.readouterr().err
