import json
import os
import re
import subprocess
import sys
import time

import pytest

MAIN = "import sys; from jetspec.cli.main import main; sys.exit(main())"
# label=value[unit];warning;critical;minimum;maximum, from the Nagios plugin guidelines.
PERFORMANCE = re.compile(r"(\w+)=(-?[\d.]+)(?:s|%)?(?:;[\d.]*){0,4}")


def make_status(**changes):
    return {
        "schema_version": 1,
        "updated_at": "2026-12-25T04:00:00Z",
        "updated_at_unix": int(time.time()),
        "phase": "settled",
        "health": 0,
        "serving": 1,
        "reason": "Passed",
        "message": "It is kept.",
        "hint": None,
        "service": {"speculative_config": {"method": "ngram"}},
        "verification": {"throughput_gain": 0.52, "tpot_drop": -0.036, "acceptance_rate": None},
    } | changes


@pytest.fixture
def check(tmp_path):
    def run(content, *options):
        if content is not None:
            text = content if isinstance(content, str) else json.dumps(content)
            (tmp_path / "status.json").write_text(text)
        variables = {"JETSPEC_RUNTIME_DIR": str(tmp_path), "JETSPEC_SYSROOT": str(tmp_path)}
        variables["JETSPEC_CONFIG"] = str(tmp_path / "jetspec.toml")
        command = [sys.executable, "-c", MAIN, "check", *options]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("health", "state"), [(0, "OK"), (1, "WARNING"), (2, "CRITICAL")])
def test_health_is_the_exit_status(check, health, state):
    done = check(make_status(health=health))
    assert (done.returncode, done.stdout.split()[1]) == (health, state)


def test_a_quoted_log_line_cannot_break_the_performance_data(check):
    done = check(make_status(message="vLLM said: a | b=1\nTraceback", hint="Try x | y."))
    assert done.stdout.count("|") == 1
    data = done.stdout.splitlines()[0].partition("|")[2].split()
    values = dict(PERFORMANCE.fullmatch(item).groups() for item in data)
    assert float(values.pop("age")) < 60
    assert values == {
        "health": "0",
        "serving": "1",
        "speculating": "1",
        "throughput_gain": "52.0",
        "tpot_drop": "-3.6",
    }


def test_a_status_with_nothing_measured_is_fine(check):
    done = check(make_status(service=None, verification=None), "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["state"], result["performance"]["speculating"]) == (0, "OK", 0)


@pytest.mark.parametrize(
    "content",
    [
        None,
        "",
        '{"health": 0',
        "[]",
        "{}",
        make_status(updated_at_unix=1_000_000_000),
        make_status(phase="stopped"),
        make_status(health=7),
        make_status(verification="none"),
    ],
)
def test_what_cannot_be_trusted_is_unknown(check, content):
    done = check(content)
    assert (done.returncode, done.stderr) == (3, "")
    assert done.stdout.startswith("JETSPEC UNKNOWN - ")


@pytest.mark.parametrize(
    ("reason", "hint", "code"),
    [("Deferred", "It asks again.", 0), ("OutsideWindow", None, 0), ("OutsideWindow", "Widen", 1)],
)
def test_waiting_for_the_hook_or_a_usable_window_is_no_alert(check, reason, hint, code):
    done = check(make_status(phase="waiting", health=1, reason=reason, hint=hint))
    assert done.returncode == code and "health=1;" in done.stdout


def test_the_worst_instance_in_use_decides(check, tmp_path):
    for name, health in (("vlm", 1), ("removed", 2)):
        (tmp_path / "instances" / name).mkdir(parents=True)
        status = json.dumps(make_status(health=health))
        (tmp_path / "instances" / name / "status.json").write_text(status)
    (tmp_path / "vlm.toml").touch()
    assert check(None).returncode == 1
    assert "vlm_health=1;" in check(make_status()).stdout
    result = json.loads(check(None, "--json").stdout)
    assert (result["code"], result["performance"]["health"]) == (1, 0)
    assert list(result["instances"]) == ["vlm"]


def test_a_usage_error_is_unknown_and_not_critical(check):
    assert check(make_status(), "--warning", "5").returncode == 3


def test_live_figures_are_performance_data(check):
    live = {"since_unix": 5, "requests": 50, "tpot_ms": 28.5, "gain": 0.5, "seconds_saved": None}
    data = check(make_status(live=live)).stdout.split(" | ")[1].split()
    assert data[-3:] == ["live_requests=50c", "live_tpot_ms=28.5ms", "live_gain=50.0%"]
