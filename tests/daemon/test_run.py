"""One whole run to a kept change, as everyone outside the daemon sees it."""

import json
import threading
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.daemon.stage import SPECULATE, Stage, hash_text
from tests.harness.agent import validate_status

KEY = "sk-private-0123456789"
PRIVATE = "Zanzibar"
ASKED = f'{SPECULATE}prompts = "prompts.jsonl"\n[service]\napi_key_file = "key"\n'


def poll(path, stop, seen):
    while not stop.wait(0.0005):
        try:
            seen.add(path.read_bytes())
        except OSError as error:
            seen.add(str(error).encode())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with Stage(tmp_path_factory.mktemp("run")) as stage:
        # As many kinds as there are prompts, each with as long a name as is allowed.
        rows = ({"prompt": f"Plan day {n} in {PRIVATE}.", "kind": f"{n:種>24}"} for n in range(80))
        stage.config.with_name("prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
        stage.config.with_name("key").write_text(KEY)
        stage.command += ["--api-key", KEY]
        stage.save("paused = false\n")
        stage.start(JETSPEC_LOG_LEVEL="debug")
        stop, polled = threading.Event(), set()
        reader = threading.Thread(
            target=poll, args=(stage.folder / "run/status.json", stop, polled)
        )
        reader.start()
        try:
            stage.save(ASKED)
            last = stage.wait_for_file(ASKED)
        finally:
            stop.set()
            reader.join()
        metrics = (stage.folder / "run/jetspec.prom").read_text()
        shown = stage.jetspec("status")
    statuses = stage.list_statuses()
    return SimpleNamespace(
        stage=stage, last=last, polled=polled, statuses=statuses, metrics=metrics, shown=shown
    )


def check_every_read_is_whole_valid_and_small(run):
    phases = {validate_status(json.loads(data))["phase"] for data in run.polled}
    assert {"measuring", "restarting"} <= phases
    assert max(map(len, run.polled)) < 16 << 10
    for status in run.statuses:
        validate_status(status)


def check_settled_comes_with_the_new_hash_only_at_the_end(run):
    new = [status for status in run.statuses if status["config"]["sha256"] == hash_text(ASKED)]
    assert {(s["reason"], s["restarts_total"]) for s in new if s["phase"] == "settled"} == {
        ("Passed", 1)
    }


def check_planned_work_raises_no_alarm(run):
    new = [status for status in run.statuses if status["config"]["sha256"] == hash_text(ASKED)]
    assert not [status["message"] for status in new if status["health"]]


def check_prompts_and_key_stay_private(run):
    folder = run.stage.folder
    records = [path.read_text() for path in (folder / "state/runs").iterdir()]
    assert records and "Restarting" in run.stage.log
    public = [json.dumps(run.statuses), run.stage.log, run.metrics, run.shown.stdout, *records]
    assert not [text for text in public if KEY in text or PRIVATE in text]
    for path in (folder / "state").glob("*.json"):
        assert KEY not in path.read_text() and path.stat().st_mode & 0o077 == 0


def check_the_metrics_and_the_command_agree_with_the_status(run):
    families = text_string_to_metric_families(run.metrics)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    assert values["jetspec_throughput_gain_ratio"] == run.last["verification"]["throughput_gain"]
    assert (values["jetspec_speculating"], values["jetspec_restarts_total"]) == (1, 1)
    assert run.shown.returncode == 0 and run.shown.stdout.startswith("Passed")


def test_a_whole_run_seen_from_outside(run):
    """One test, so that parallel workers do not each make a run of their own."""
    check_every_read_is_whole_valid_and_small(run)
    check_settled_comes_with_the_new_hash_only_at_the_end(run)
    check_prompts_and_key_stay_private(run)
    check_the_metrics_and_the_command_agree_with_the_status(run)
    check_planned_work_raises_no_alarm(run)
