"""Measurements that stand for what real clients send, on the simulated server."""

import json
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest

from jetspec.bench.measure import measure
from jetspec.config.model import Verify, Workload
from jetspec.config.prompts import read_prompts
from jetspec.core.verdict.judge import judge_as_measured
from jetspec.reasons import Reason
from jetspec.server import stream
from jetspec.server.client import Endpoint, call_server
from tests.bench.test_measure import NGRAM, QUICK, TOOLS, list_reasons, write_job
from tests.harness.simulator import MODEL, run_simulator

EVERYTHING = (*TOOLS, "--enable-lora", "--lora-modules", "tuned=/one", "terse=/two")
VISION = QUICK | {"vision": True}
SAMPLING = Workload(output_tokens=16, request={"temperature": 0.7})


def measure_everything(*flags, faults=(), drafts=None, **changes):
    profile = VISION | {"faults": list(faults), "drafts": drafts or {}}
    speculative = NGRAM if "baseline" in changes else None
    with run_simulator(*EVERYTHING, *flags, profile=profile, speculative=speculative) as server:
        return measure(write_job(server, **{"tools": True, "workload": SAMPLING, **changes}))


@pytest.fixture(scope="module")
def baseline():
    return measure_everything().measurement


def judge(baseline, *flags, **options):
    result = measure_everything(*flags, baseline=baseline, soundness_only=True, **options)
    return result.problem or judge_as_measured(baseline, result.measurement, Verify())


def test_a_sound_server_with_every_feature_on_takes_at_most_130_requests(baseline):
    candidate = measure_everything(baseline=baseline).measurement
    kinds = {None, "easy", "plain", "long", "cached", "tool", "calls", "json", "image", "adapter"}
    assert {each.probe for each in candidate.answers} == kinds
    # Each side is also asked for a few tokens to see that it is ready.
    assert baseline.requests + candidate.requests + 2 <= 130
    result = judge_as_measured(baseline, candidate, Verify())
    assert result.finding.reason is not Reason.BAD_OUTPUT
    assert (result.agreement, list_reasons(result.warnings)) == (1, [])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"kind": "loop", "feature": "cache_hit"}, Reason.BAD_OUTPUT),
        ({"kind": "error", "feature": "response_format"}, Reason.BAD_OUTPUT),
        ({"kind": "crash", "feature": "adapter"}, Reason.CRASHED),
        ({"kind": "crash", "feature": "image"}, Reason.CRASHED),
        ({"kind": "lost_arguments"}, Reason.BAD_OUTPUT),
        ({"kind": "leaked_tools"}, Reason.BAD_OUTPUT),
    ],
    ids=str,
)
def test_it_must_answer_whatever_the_baseline_answered(baseline, fault, reason):
    found = judge(baseline, faults=[fault])
    assert getattr(found, "finding", found).reason is reason


def test_what_the_baseline_failed_too_is_not_the_changes_fault():
    faults = [
        {"kind": "error", "feature": "response_format"},
        {"kind": "loop", "feature": "cache_hit"},
    ]
    broken = measure_everything(faults=faults, soundness_only=True).measurement
    assert judge(broken, faults=faults).finding.reason is not Reason.BAD_OUTPUT


def test_a_default_of_the_servers_that_speculation_rules_out(baseline):
    flags = ("--override-generation-config", '{"temperature":0.7,"min_p":0.05}')
    greedy = Workload(output_tokens=16, request={"temperature": 0})
    assert judge(baseline, *flags, workload=greedy).reason is Reason.CONFIG_REJECTED


def test_cache_hits_that_are_lost_are_a_warning(baseline):
    result = judge(baseline, faults=[{"kind": "no_cache_hits"}])
    assert list_reasons(result.warnings) == [Reason.CACHE_HITS_LOST]


def test_a_record_is_sent_whole_and_a_bare_one_gets_the_servers_defaults(tmp_path):
    tool = {"type": "function", "function": {"name": "park", "parameters": {}}}
    frame = {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64," + "A" * 3_000_000}}
    records = {
        "tools": {"tools": [tool], "tool_choice": "required", "top_k": 5, "model": "tuned"},
        "json": {"response_format": {"type": "json_object"}, "max_tokens": 200, "model": "gpt"},
        "bare": {},
    }
    rows = [{"prompt": name, **fields} for name, fields in records.items()]
    rows.append({"messages": [{"role": "user", "content": [frame]}], "temperature": 0})
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    log, prompts = tmp_path / "requests", read_prompts(tmp_path / "p.jsonl").prompts
    with run_simulator(*EVERYTHING, profile=VISION | {"requests_file": str(log)}) as server:
        job = write_job(server, prompts=prompts, soundness_only=True)
        job = replace(job, workload=Workload(output_tokens=24, request={"top_k": 9}))
        assert (
            len(measure(replace(job, verify=Verify(load_concurrency=2))).measurement.prompts) == 4
        )
    bodies = [json.loads(line) for line in log.read_text().splitlines()]

    def list_sent(name):
        return [each for each in bodies if each["messages"][0]["content"] == name]

    assert records["tools"].items() <= list_sent("tools")[0].items()
    assert {**records["json"], "model": MODEL}.items() <= list_sent("json")[0].items()
    first, *_ = list_sent("bare")
    assert ("temperature" in first, first["top_k"], first["max_tokens"]) == (False, 9, 24)
    assert list_sent([frame]) and any(each.get("temperature") == 0 for each in list_sent("bare"))


@contextmanager
def send_traffic(server):
    """Two clients that never pause."""
    done, begun = threading.Event(), threading.Event()
    question = [{"role": "user", "content": "What is in hall four?"}]

    def send():
        body = stream.build_body(stream.CHAT, MODEL, question, 40, {})
        while not done.is_set():
            call_server(
                Endpoint(server.url), 30, stream.generate, stream.CHAT, body, stream.Reply()
            )
            begun.set()

    threads = [threading.Thread(target=send, daemon=True) for _ in range(2)]
    for thread in threads:
        thread.start()
    begun.wait()
    yield
    done.set()
    for thread in threads:
        thread.join()


def write_live_job(server, **changes):
    verify = Verify(watch_interval=0.2, load_concurrency=2)
    return write_job(
        server, **{"verify": verify, "source": "auto", "budget_seconds": 600, **changes}
    )


def test_auto_turns_to_traffic_and_still_probes_and_loads_the_server():
    seen = []
    with run_simulator(profile=QUICK | {"step_ms": 1}) as server, send_traffic(server):
        found = measure(write_live_job(server), seen.append).measurement
    assert (found.source, len(found.slices), found.get_rounds(1)) == ("traffic", 24, ())
    assert [run.concurrency for run in found.runs] == [1, 2]
    assert {None, "long", "json"} <= {each.probe for each in found.answers}
    # Only the client's requests are in it.
    assert {each.prompt_tokens / each.requests for each in found.slices} == {5}
    assert not any(each.busy for each in seen)

    with run_simulator(profile=QUICK, speculative=NGRAM) as server:
        quiet = measure(write_live_job(server, baseline=found, budget_seconds=0)).measurement
    assert quiet.source == "benchmark"
    assert judge_as_measured(found, quiet, Verify()).source == "benchmark"


def test_traffic_as_the_source_notices_a_hang():
    profile = QUICK | {"faults": [{"kind": "hang", "after_requests": 5}]}
    with run_simulator(profile=profile) as server:
        job = write_live_job(server, source="traffic", stall_seconds=1)
        assert measure(job).problem.reason is Reason.HUNG
