"""What a person, or a pipe, is shown."""

import json
import time
from pathlib import Path
from unittest.mock import ANY

import pytest

from jetspec.cli.main import main
from jetspec.cli.wait import ProgressView
from jetspec.report.status import build_status
from jetspec.tuning import Tuning
from tests.core.driver import Driver
from tests.core.scenario import EAGLE
from tests.core.world import START_SECONDS, World

KEPT = json.loads((Path(__file__).parents[1] / "report/kept.json").read_text())


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JETSPEC_RUNTIME_DIR", str(tmp_path))

    def run(status, *argv):
        fresh = {"observed_at_unix": time.time() + 60, "updated_at_unix": int(time.time())}
        (tmp_path / "status.json").write_text(json.dumps(status | fresh))
        return main(argv or ["status"]), capsys.readouterr().out

    return run


def read_status(driver):
    parts = (driver.decision, driver.last_observation)
    return build_status(*parts, None, None, (), None).model_dump(mode="json")


def test_a_pipe_gets_whole_messages_and_no_padding(show):
    warning = {"reason": "Unsteady", "message": "Word " * 60 + "end.", "hint": None}
    _, text = show(KEPT | {"message": "Long " * 60 + "one.", "warnings": [warning]})
    assert warning["message"] in text and "Long " * 60 in text
    assert all(line == line.rstrip() for line in text.splitlines())


def test_the_table_has_the_verdicts_own_gains(show):
    result = KEPT["verification"] | {"throughput_gain": 0.92, "gain_per_concurrency": {"8": 0.11}}
    rows = [row.split() for row in show(KEPT | {"verification": result})[1].splitlines()]
    assert [row[-1] for row in rows if "tok/s," in row] == ["+92%", "+11%"]


def test_a_refusal_after_a_baseline_shows_what_was_measured(show):
    driver = Driver(speculation=EAGLE, workload={"output_tokens": 8})
    driver.settle()
    status = read_status(driver)
    assert (status["reason"], status["baseline"]["runs"][0]["ttft_ms_p50"]) == ("PrefillBound", 90)
    assert "90.0" in show(status)[1]


def test_a_status_that_lacks_a_field_is_unknown(show):
    assert show({key: value for key, value in KEPT.items() if key != "live"}) == (3, ANY)


def test_wait_refuses_a_file_that_no_agent_reads(show):
    paths = (KEPT["config"]["path"], "/etc/jetspec/other.toml")
    assert [show(KEPT, "wait", "--config", path)[0] for path in paths] == [0, 1]


def test_a_start_has_the_time_left_that_the_last_one_took():
    driver = Driver(World({EAGLE["model"]: "slow"}), speculation=EAGLE)
    driver.run_until(lambda: len(driver.world.starts) == 3)
    driver.turn()
    assert START_SECONDS <= read_status(driver)["progress"]["seconds_left"] <= START_SECONDS + 62


@pytest.mark.parametrize("terminal", [False, True])
def test_a_long_measurement_shows_how_far_it_has_come(terminal, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    view = ProgressView()
    for done in range(60):
        progress = {"step": "measuring", "done": done, "total": 60, "seconds_left": 8 * (60 - done)}
        view.show({"phase": "measuring", "message": "Measuring.", "progress": progress})
    view.close()
    shown = capsys.readouterr().err
    assert "59 of 60, about 8 s left" in shown if terminal else shown.count("min left") == 4


def test_one_token_is_singular():
    assert Tuning({"method": "mtp", "num_speculative_tokens": 1}).describe() == "mtp with 1 token"
