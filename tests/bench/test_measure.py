"""Whole measurements of the simulated server. Nothing here asserts on speed."""

import json
import re
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from pydantic import TypeAdapter

from jetspec.bench.job import MeasureJob, MeasureResult
from jetspec.bench.measure import measure
from jetspec.config.model import Verify, Workload
from jetspec.config.records import Prompt
from jetspec.core.verdict.judge import judge_as_measured, judge_soundness, judge_speculation
from jetspec.core.verdict.machine import Side
from jetspec.core.verdict.measurement import Measurement
from jetspec.core.verdict.soundness import find_bad_output
from jetspec.reasons import Reason
from jetspec.server.client import Endpoint, call_server
from jetspec.server.metrics import fetch_metrics
from jetspec.server.probe import probe_server
from tests.harness.simulator import run_simulator

QUICK = {"step_ms": 0.1, "prefill_ms": 0.1, "prefill_ms_per_token": 0}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
TOOLS = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
SECRET = "the vault code is marzipan"


def write_job(server, **changes):
    # With no time budget nothing is measured again, so a busy machine changes no count.
    endpoint, workload = Endpoint(server.url), Workload(output_tokens=24)
    job = MeasureJob(endpoint, workload, Verify(), None, str(server.folder), False, None)
    return replace(job, **{"budget_seconds": 0, **changes})


def measure_server(*flags, profile=None, speculative=None, **changes):
    with run_simulator(*flags, profile=QUICK | (profile or {}), speculative=speculative) as server:
        return measure(write_job(server, **changes))


def ask(*texts):
    return tuple(Prompt(({"role": "user", "content": text},)) for text in texts)


@pytest.fixture(scope="module")
def tool_server():
    with run_simulator(*TOOLS, profile=QUICK) as server:
        yield server


@pytest.fixture(scope="module")
def baseline(tool_server):
    return measure(write_job(tool_server, tools=True)).measurement


def list_reasons(warnings):
    """Less Unsteady, which a loaded machine may rightly give."""
    return [each.reason for each in warnings if each.reason is not Reason.UNSTEADY]


def test_a_baseline(baseline):
    assert [(e.concurrency, len(e.rounds)) for e in baseline.levels] == [(1, 2), (8, 4)]
    assert {sample.tokens for sample in baseline.levels[0].rounds[0]} == {24}
    assert {each.probe for each in baseline.answers} == {
        None,
        "easy",
        "plain",
        "tool",
        "calls",
        "json",
        "long",
        "cached",
    }
    assert (baseline.acceptance, list_reasons(baseline.warnings)) == (None, [])
    adapter = TypeAdapter(Measurement)
    assert adapter.validate_json(adapter.dump_json(baseline)) == baseline


def test_a_sound_candidate_and_what_it_cost(baseline):
    with run_simulator(*TOOLS, profile=QUICK, speculative=NGRAM) as server:
        candidate = measure(write_job(server, baseline=baseline, tools=True, full=True)).measurement
        finished = call_server(Endpoint(server.url), 30, fetch_metrics).finished
    # The model takes no images, so that probe is turned down.
    assert finished == candidate.requests - 1 >= 58
    acceptance = candidate.acceptance
    measured = sum(map(len, candidate.get_rounds(1)))
    assert (acceptance.requests, acceptance.generated_tokens) == (measured, measured * 24)
    assert sum(acceptance.accepted_per_position) == acceptance.accepted_tokens > 0
    # Tokens come from usage: several share a chunk.
    assert all(each.chunks < each.tokens for each in candidate.levels[0].rounds[0])
    result = judge_speculation(Side((baseline,)), Side((candidate,), "ngram"), Verify())
    assert result.finding.reason is not Reason.BAD_OUTPUT
    assert (result.agreement, len(result.gain_per_kind)) == (1, 6)


@pytest.mark.parametrize(
    "fault",
    [{"kind": kind} for kind in ("loop", "empty", "garble", "broken_tools")]
    + [{"kind": "garble", "past_tokens": 2048}],
    ids=str,
)
def test_broken_answers(tool_server, baseline, fault):
    tool_server.set_profile(QUICK | {"faults": [fault]})
    result = measure(write_job(tool_server, baseline=baseline, tools=True, soundness_only=True))
    verification = judge_as_measured(baseline, result.measurement, Verify())
    assert verification.finding.reason is Reason.BAD_OUTPUT


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"kind": "crash_on_decode"}, Reason.CRASHED),
        ({"kind": "crash_on_decode", "past_tokens": 2048}, Reason.CRASHED),
        ({"kind": "crash", "after_requests": 12}, Reason.CRASHED),
        ({"kind": "hang"}, Reason.HUNG),
    ],
    ids=str,
)
def test_a_server_that_fails(fault, reason):
    stall = 1 if reason is Reason.HUNG else 60
    result = measure_server(profile={"faults": [fault]}, stall_seconds=stall)
    assert (result.measurement, result.problem.reason) == (None, reason)


def test_a_flaw_on_an_only_prompt_is_followed_up_with_easy_ones():
    options = {"prompts": ask("Why is the sky blue?"), "soundness_only": True}
    baseline = measure_server(**options).measurement
    result = measure_server(profile={"faults": [{"kind": "loop"}]}, baseline=baseline, **options)
    alone = [e for e in result.measurement.answers if (e.probe, e.concurrency) == ("easy", 1)]
    assert len(alone) == 6
    assert find_bad_output(baseline.answers, alone).reason is Reason.BAD_OUTPUT


def test_a_parameter_that_only_the_candidate_turns_down(baseline):
    workload = Workload(request={"min_p": 0.1})
    result = measure_server(speculative=NGRAM, workload=workload, baseline=baseline)
    assert result.problem.reason is Reason.CONFIG_REJECTED
    assert "min_p" in result.problem.message  # A probe is not private, so the server is quoted.


def test_a_wrong_key():
    assert measure_server("--api-key", "right").problem.reason is Reason.BENCHMARK_FAILED


def test_other_prompts_than_the_baselines(tool_server, baseline):
    result = measure(write_job(tool_server, baseline=baseline, prompts=ask("Hello?")))
    assert result.problem.reason is Reason.BENCHMARK_FAILED


def test_prompts_that_do_not_fit_are_left_out_and_never_quoted():
    long = f"{SECRET} " * 100
    with run_simulator("--max-model-len", "256", profile=QUICK) as server:
        some = measure(write_job(server, prompts=ask(long, SECRET), soundness_only=True))
        none = measure(write_job(server, prompts=ask(long)))
    assert len(some.measurement.prompts) == 1
    assert list_reasons(some.measurement.warnings) == [Reason.PROMPTS_SKIPPED]
    assert none.problem.reason is Reason.BENCHMARK_FAILED
    assert "marzipan" not in repr((some, none))
    skipped = next(e for e in some.measurement.warnings if e.reason is Reason.PROMPTS_SKIPPED)
    for finding in (skipped, none.problem):
        assert finding.message.rstrip(".").endswith("HTTP 400") and "256" in finding.hint


@pytest.mark.parametrize(
    ("flags", "profile", "warnings"),
    [
        ((), {"chat_template": False}, []),
        ((), {"reasoning": True}, []),
        (("--enable-lora", "--lora-modules", "tuned=/adapter"), {}, []),
        (("--max-model-len", "128"), {}, []),
        (("--disable-log-stats",), {}, [Reason.NO_METRICS]),
    ],
)
def test_other_kinds_of_server(flags, profile, warnings):
    measurement = measure_server(*flags, profile=profile, soundness_only=True).measurement
    assert not any("empty" in each.flaws for each in measurement.answers)
    assert list_reasons(judge_soundness(None, measurement).warnings) == warnings


def test_the_workloads_own_concurrency_is_measured_and_a_throttled_board_reported(tmp_path):
    device = tmp_path / "sys/class/thermal/cooling_device0"
    device.mkdir(parents=True)
    (device / "type").write_text("cpufreq-cpu0\n")
    (device / "cur_state").write_text("2\n")
    options = {"workload": Workload(concurrency=4, output_tokens=8), "soundness_only": True}
    measurement = measure_server(sysroot=str(tmp_path), **options).measurement
    assert [run.concurrency for run in measurement.runs] == [1, 4, 8]
    assert [each.reason for each in measurement.warnings] == [Reason.UNSTEADY]


def test_a_request_that_other_traffic_touched_is_sent_again():
    seen = []
    with run_simulator("--max-model-len", "1024", profile=QUICK) as server:

        def intrude(progress):
            if progress.done == 15 and seen[-1].done == 14:
                assert probe_server(Endpoint(server.url), True, 30).state == "serving"
            seen.append(progress)

        measurement = measure(write_job(server, soundness_only=True), intrude).measurement
    assert any(each.busy for each in seen)
    assert measurement.requests == seen[-1].done + 1 == seen[-1].total + 1


def test_it_waits_while_the_server_is_never_idle():
    busy, seen = threading.Event(), []
    with run_simulator(profile=QUICK) as server:

        def keep_busy():
            while sum(each.busy for each in seen) < 4:
                probe_server(Endpoint(server.url), True, 30)
                busy.set()
            busy.clear()

        traffic = threading.Thread(target=keep_busy, daemon=True)
        traffic.start()
        busy.wait()
        result = measure(write_job(server, soundness_only=True), seen.append)
    assert not busy.is_set()
    assert result.problem is None


def test_the_child_process_speaks_json_lines():
    with run_simulator(profile=QUICK) as server:
        job = write_job(server, prompts=ask(SECRET), soundness_only=True)
        job = TypeAdapter(MeasureJob).dump_json(job)
        argv = [sys.executable, "-m", "jetspec.bench"]
        done = subprocess.run(argv, input=job, capture_output=True, check=True)
    *progress, last = map(json.loads, done.stdout.splitlines())
    assert {tuple(line["progress"]) for line in progress} == {("step", "done", "total", "busy")}
    assert TypeAdapter(MeasureResult).validate_python(last["result"]).measurement.runs
    assert b"marzipan" not in done.stdout + done.stderr


def test_the_child_process_dies_with_its_parent():
    child = "subprocess.run([sys.executable, '-m', 'jetspec.bench'])"
    argv = [sys.executable, "-c", f"import subprocess, sys; {child}"]
    with (
        run_simulator(profile={"faults": [{"kind": "hang"}]}) as server,
        subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent,
    ):
        parent.stdin.write(TypeAdapter(MeasureJob).dump_json(write_job(server)))
        parent.stdin.close()
        assert b"progress" in parent.stdout.readline()
        parent.kill()
        # The pipe closes when the child is gone; had it lived, it would have reported the hang.
        assert b"result" not in parent.stdout.read()


@pytest.mark.parametrize(("cap", "levels"), [(4, [1, 4]), (1, [1])])
def test_load_is_measured_at_what_the_queue_admits(cap, levels):
    # Slow enough that no request of a wave ends before the last has arrived.
    options = {"profile": {"prefill_ms": 100}, "prompts": ask("Why?"), "soundness_only": True}
    found = measure_server("--max-num-queued-reqs", str(cap), **options).measurement
    assert [run.concurrency for run in found.runs] == levels
    assert list_reasons(found.warnings) == [Reason.BUSY]


def test_a_server_that_is_put_to_sleep_has_not_hung():
    profile = {"faults": [{"kind": "asleep", "after_requests": 9}]}
    assert measure_server(profile=profile, stall_seconds=1).problem.reason is Reason.ASLEEP


def test_the_highest_load_fits_in_the_units_tasks(monkeypatch):
    unit = (Path(__file__).parents[2] / "systemd/jetspec.service").read_text()
    most, start = int(re.search(r"TasksMax=(\d+)", unit)[1]), threading.Thread.start

    def start_if_allowed(thread):
        if threading.active_count() >= most:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_if_allowed)
    options = {"verify": Verify(load_concurrency=256), "soundness_only": True}
    found = measure_server(profile={"answer_tokens": 2}, prompts=ask("Why?"), **options)
    assert [run.concurrency for run in found.measurement.runs] == [1, 256]
