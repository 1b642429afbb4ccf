"""status.json and the Prometheus text are contracts: both are pinned, and bounded."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from jetspec.config.model import Config
from jetspec.core.drafts.catalogue import Catalogue
from jetspec.core.facts import Device, ServerFacts
from jetspec.core.ledger.conditions import RUN, Change
from jetspec.core.ledger.entries import Candidate, Verdict
from jetspec.core.state.effects import Decision, Summary
from jetspec.core.state.model import (
    Activity,
    Health,
    Identity,
    Kept,
    Live,
    Run,
    Running,
    State,
    Tally,
    Trial,
)
from jetspec.core.state.observation import Observation, UnitView
from jetspec.core.usage import Usage
from jetspec.core.verdict.measurement import RunSummary
from jetspec.core.verdict.result import IncumbentGain, Interval, SideSummary, Verification
from jetspec.daemon.publisher import Publisher
from jetspec.host.locations import Locations
from jetspec.reasons import Finding, Reason
from jetspec.report.status import JobProgress
from jetspec.tuning import Tuning
from tests.harness.agent import validate_status

PINNED = Path(__file__).parent
NOW = 1798171200
EAGLE = {"method": "eagle3", "model": "org/head", "num_speculative_tokens": 3}
PASSED = Finding(Reason.PASSED, "eagle3 with 3 tokens is kept.")
SETTLED = Summary("settled", 0, PASSED)
RESULT = Verification(
    "pass",
    PASSED,
    baseline=SideSummary(
        (RunSummary(1, 25, 40, 90, 120, 40, 44, 5170), RunSummary(8, 150, 50, 1, 2, 3, 4, 5)),
        200000,
    ),
    candidate=SideSummary(
        (RunSummary(1, 38, 26, 95, 130, 70, 80, 3400), RunSummary(8, 156, 48, 1, 2, 3, 4, 5)),
        180000,
    ),
    throughput_gain=0.52,
    tpot_drop=0.35,
    load_throughput_gain=0.04,
    acceptance=Usage(
        drafts=100,
        draft_tokens=300,
        accepted_tokens=189,
        accepted_per_position=(80, 62, 47),
        generated_tokens=289,
        requests=12,
    ),
    acceptance_rate=0.63,
    acceptance_per_position=(0.8, 0.62, 0.47),
    throughput_gain_interval=Interval(0.49, 0.55),
    tpot_drop_interval=Interval(0.33, 0.37),
    load_throughput_gain_interval=Interval(-0.01, 0.09),
    gain_per_kind={"chat": 0.41, "code": 0.63},
    agreement=0.75,
    throughput_gain_ceiling=1.8,
)
OBSERVATION = Observation(
    now=500,
    now_unix=NOW + 0.25,
    minute_of_day=240,
    boot="boot",
    agent="agent",
    config=Config(),
    unit=UnitView("vllm.service", "up", "one"),
    catalogue=Catalogue(),
    device=Device("thor", "38.2.0", "MAXN", 122, 21.404),
)


def make_state(config=EAGLE, result=RESULT, model="org/model", version="0.32.0"):
    tuning, identity = Tuning(config, 0.8), Identity(model, version)
    proof = Verdict(
        Candidate(tuning, "speculate"),
        PASSED,
        {"model": model, "vllm_version": version},
        verification=result,
        power_mode="MAXN",
        at_unix=NOW - 3600,
    )
    facts = ServerFacts(model, share=0.8, kv_cache_tokens=180000, speculating=True)
    return State(
        unit="vllm.service",
        generation=7,
        identity=identity,
        running=Running("one", tuning),
        kept=Kept(tuning, (Tuning(),), {}, proof),
        run=Run(
            3, {}, NOW - 4000, changes=(Change("speculation.enabled", None, True),), restarts=1
        ),
        restarts_total=4,
        outage_seconds_total=612.34,
        tally=Tally(
            tuning.token, NOW - 3600, Usage(3600, 50, 0, 0, 5050, 4, 140, 0, 2000, 6000, 3000)
        ),
        live=Live(Health("one", 10, 490, "serving", facts)),
    )


@pytest.fixture
def publish(tmp_path):
    """Each call is a new agent's, which has only the last file to go by."""
    locations = Locations(Path("/etc/jetspec/jetspec.toml"), tmp_path, tmp_path, tmp_path)

    def publish(state, obs=OBSERVATION, summary=SETTLED, step=None, notices=()):
        Publisher(locations).publish(
            Decision(state, summary), obs, "ab" * 32, step and JobProgress(*step), notices
        )
        return validate_status(json.loads(locations.status.read_text()))

    return publish


def test_the_status_and_the_metrics_are_as_pinned(publish, tmp_path):
    notice = Finding(Reason.STATE_REBUILT, "The state was rebuilt.")
    assert publish(make_state(), notices=[notice]) == json.loads((PINNED / "kept.json").read_text())
    assert (tmp_path / "jetspec.prom").read_text() == (PINNED / "kept.prom").read_text()
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o644}


def test_metrics_of_a_verdict_are_absent_until_there_is_one(publish, tmp_path):
    assert publish(State(unit="vllm.service"))["verification"] is None
    metrics = (tmp_path / "jetspec.prom").read_text()
    assert "jetspec_serving 0.0" in metrics and "ratio" not in metrics


def test_a_condition_keeps_its_time_until_it_changes(publish):
    first = publish(make_state())["conditions"]
    device = replace(OBSERVATION.device, power_mode="MODE_15W")
    later = publish(make_state(), replace(OBSERVATION, now_unix=NOW + 60, device=device))
    assert later["conditions"]["Serving"] == first["Serving"]
    assert later["conditions"]["Verified"] == {
        "status": False,
        "reason": "StaleVerdict",
        "since": later["updated_at"],
    }


@pytest.mark.parametrize("left", ["{", "[]", '{"schema_version": 1, "conditions": 5}'])
def test_a_damaged_status_is_written_over(publish, tmp_path, left):
    (tmp_path / "status.json").write_text(left)
    assert publish(make_state())["reason"] == "Passed"


def nest(depth):
    return [nest(depth - 1)] if depth else 1


@pytest.mark.parametrize("letter", ["x", '"', "\\", "\x01", "種", "𠮷", "\udcff"], ids=ascii)
def test_the_longest_inputs_keep_it_under_32_kib(publish, tmp_path, letter):
    text = letter * 50_000
    findings = [Finding(reason, text, text) for reason in Reason]
    result = replace(
        RESULT,
        baseline=SideSummary(RESULT.baseline.runs * 2),
        candidate=SideSummary(RESULT.candidate.runs * 2),
        acceptance_per_position=(0.1429,) * 1000,
        gain_per_kind={f"{n}{'𠮷' * 23}": 0.3333 for n in range(64)},
    )
    obs = replace(OBSERVATION, config_error=findings[0], device=Device("thor", text, text))
    for config in (
        {"method": text, "model": text, "num_speculative_tokens": 3},
        {**EAGLE, "num_speculative_tokens": [1] * 9999},
        {**EAGLE, "list": [1] * 450},
        {**EAGLE, "deep": nest(200)},
        {**EAGLE, "note": "x" * 1300},
        {**EAGLE, "note": letter},
    ):
        result = replace(result, incumbent=IncumbentGain(config, 1 / 3, 1 / 3))
        state = make_state(config, result, model=text, version=text)
        run = replace(state.run, changes=tuple(Change(name, text, text) for name in RUN))
        trial = Trial(state.kept.proof.candidate, "agent", 0)
        state = replace(state, unit="u" * 255, run=run, activity=Activity("trial", trial=trial))
        summary = Summary("measuring", 0, findings[1])
        status = publish(state, obs, summary, (text, 1, 2), findings)
        assert (tmp_path / "status.json").stat().st_size < 32 << 10
        assert status["service"]["speculative_config"]["method"]
