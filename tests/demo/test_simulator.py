import json
import re
import signal
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.harness.simulator import MODEL, run_simulator

RECORDINGS = Path(__file__).parents[1] / "recordings"
NGRAM = {"method": "ngram", "num_speculative_tokens": 5}
EAGLE = {"method": "eagle3", "model": "example/head", "num_speculative_tokens": 3}
PER_BATCH = "num_speculative_tokens_per_batch_size"
INSTANT = {"step_ms": 0, "prefill_ms": 0}
HTTP = httpx.Client(timeout=30, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))
TOOL = {"name": "stop", "parameters": {"properties": {"belt": {"type": "integer"}}}}


def chat(prompt="Why is the belt slow?", **fields):
    return {"messages": [{"role": "user", "content": prompt}], "max_tokens": 24, **fields}


def ask(simulator, timeout=30, **fields):
    return HTTP.post(f"{simulator.url}/v1/chat/completions", json=chat(**fields), timeout=timeout)


def say(simulator, **fields):
    return ask(simulator, **fields).json()["choices"][0]["message"]["content"]


def read_chunks(text):
    *events, last = [event.removeprefix("data: ") for event in text.strip().split("\n\n")]
    assert last == "[DONE]"
    return [json.loads(event) for event in events]


def read_samples(text):
    return [s for family in text_string_to_metric_families(text) for s in family.samples]


def count(simulator, name):
    samples = read_samples(HTTP.get(f"{simulator.url}/metrics").text)
    return [sample.value for sample in samples if sample.name == f"vllm:{name}"]


def hold_streams(stack, simulator, streams):
    """Requests that are known to be running, and that outlast the test."""
    for _ in range(streams):
        body = chat(stream=True, max_tokens=8000, ignore_eos=True)
        url = f"{simulator.url}/v1/chat/completions"
        lines = stack.enter_context(HTTP.stream("POST", url, json=body)).iter_lines()
        stack.callback(lines.close)
        next(lines)


def list_paths(value, path=""):
    """Every path to a value that is not null, with its type."""
    if isinstance(value, dict):
        return {p for key, item in value.items() for p in list_paths(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {p for item in value for p in list_paths(item, f"{path}[]")}
    return set() if value is None else {(path, type(value))}


@pytest.mark.parametrize(("name", "speculative"), [("plain", None), ("ngram", NGRAM)])
def test_it_speaks_like_the_recordings(name, speculative):
    options = {"include_usage": True, "continuous_usage_stats": True}
    with run_simulator(profile=INSTANT, speculative=speculative) as simulator:
        ours = read_chunks(ask(simulator, stream=True, stream_options=options).text)
        metrics = read_samples(HTTP.get(f"{simulator.url}/metrics").text)
        models = HTTP.get(f"{simulator.url}/v1/models").json()
        assert (
            HTTP.get(f"{simulator.url}/version").text == (RECORDINGS / "version.json").read_text()
        )
    real = read_chunks((RECORDINGS / f"chat-stream-{name}.sse").read_text())
    for at in (0, 1, -2, -1):
        assert list_paths(ours[at]) == list_paths(real[at]) - {(".system_fingerprint", str)}
    assert ours[-1]["usage"]["completion_tokens"] == 24
    assert (len(ours) < 24) == bool(speculative)

    recorded = read_samples((RECORDINGS / f"metrics-{name}.prom").read_text())
    labels = {sample.name: set(sample.labels) for sample in recorded}
    assert all(set(sample.labels) <= labels[sample.name] for sample in metrics)
    wanted = re.compile(r"vllm:spec_decode.*_total|vllm:cache_config|vllm:num_requests_running")
    assert set(filter(wanted.match, labels)) <= {sample.name for sample in metrics}
    real_models = json.loads((RECORDINGS / "models.json").read_text())
    assert list_paths(models) == {p for p in list_paths(real_models) if "permission" not in p[0]}


@pytest.mark.parametrize(
    ("name", "flags", "change", "fault", "pattern"),
    [
        ("unknown-flag", ["--speculative-model", "x"], {}, None, r"vllm: error: .*"),
        ("unknown-key", [], {"lookup": 2}, None, r"pydantic_core\..*\n.*\n.*"),
        ("unknown-method", [], {"method": "eagle9"}, None, r"'dspark' \[type.*"),
        ("missing-draft", [], {"model": "example/missing-head"}, "missing_draft", r"  Value e.*"),
        ("share-too-high", [], {}, "share_too_high", r"RuntimeError: Engine core init.*"),
        ("share-too-low", [], {}, "cpu_kv_negative", r"GiB\) on kv cache allocation[^(]*\(-"),
    ],
)
def test_it_fails_like_the_recordings(name, flags, change, fault, pattern):
    profile = {"faults": [{"kind": fault}] if fault else []}
    with run_simulator(*flags, profile=profile, speculative=EAGLE | change, wait=False) as server:
        assert server.process.wait(30) > 0
        assert re.search(pattern, (RECORDINGS / f"start-{name}.log").read_text())[0] in server.log


def test_answers_depend_on_the_prompt_alone():
    with run_simulator() as plain, run_simulator(speculative=EAGLE) as fast:
        chunks = read_chunks(ask(fast, stream=True).text)
        assert say(plain) == "".join(c["choices"][0]["delta"]["content"] for c in chunks)
        assert say(plain) != say(plain, prompt="Where is the pallet?")


def test_counters_follow_the_profile():
    profile = INSTANT | {"drafts": {"example/head": {"acceptance": [0.9, 0.5]}}}
    with run_simulator(profile=profile, speculative=EAGLE) as simulator:
        say(simulator, max_tokens=2000, ignore_eos=True)
        [drafts] = count(simulator, "spec_decode_num_drafts_total")
        accepted = count(simulator, "spec_decode_num_accepted_tokens_per_pos_total")
        assert [n / drafts for n in accepted] == pytest.approx([0.9, 0.45, 0.225], abs=0.01)
        assert count(simulator, "spec_decode_num_draft_tokens_total") == [3 * drafts]
        assert count(simulator, "generation_tokens_total") == [2000]


def test_a_real_lookup_gains_only_where_the_answer_copies():
    profile = INSTANT | {"drafts": {"ngram": {"lookup": True}}}
    prompt = " ".join(f"word{n}" for n in range(60))
    with run_simulator(profile=profile, speculative=NGRAM | {"prompt_lookup_min": 2}) as simulator:
        say(simulator, prompt="Hello", max_tokens=60)
        assert count(simulator, "spec_decode_num_accepted_tokens_total") == [0]
        say(simulator, prompt=prompt, max_tokens=60)
        assert count(simulator, "spec_decode_num_accepted_tokens_total")[0] > 15


def test_large_batches_can_be_left_unspeculated():
    speculative = EAGLE | {PER_BATCH: [[1, 1, 3], [2, 256, 0]]}
    with run_simulator(speculative=speculative) as simulator, ExitStack() as stack:
        assert len(read_chunks(ask(simulator, stream=True).text)) < 20
        hold_streams(stack, simulator, 2)
        assert len(read_chunks(ask(simulator, stream=True).text)) == 25
    with run_simulator(profile={"version": "0.20.2"}, speculative=speculative, wait=False) as old:
        assert old.process.wait(30) == 1


def test_names_keys_and_limits():
    flags = ["--served-model-name", "local", "--lora-modules", "sql=/l", "--max-model-len", "64"]
    with run_simulator(*flags, "--disable-log-stats", env={"VLLM_API_KEY": "k"}) as simulator:
        assert ask(simulator).status_code == 401
        assert HTTP.get(f"{simulator.url}/health").status_code == 200
        assert "vllm:" not in HTTP.get(f"{simulator.url}/metrics").text
        headers = {"Authorization": "Bearer k"}
        cards = HTTP.get(f"{simulator.url}/v1/models", headers=headers).json()["data"]
        assert [(card["id"], card["root"]) for card in cards] == [("local", MODEL), ("sql", "/l")]
        bodies = [chat(model="sql"), chat(model=MODEL), chat(max_tokens=60), {}, [], chat(3)]
        url = f"{simulator.url}/v1/chat/completions"
        statuses = [HTTP.post(url, json=body, headers=headers).status_code for body in bodies]
        assert statuses == [200, 404, 400, 400, 400, 400]


def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 loopback")
    with run_simulator(host="::1") as simulator:
        assert say(simulator)


def test_base_and_reasoning_models():
    with run_simulator(profile={"chat_template": False}) as simulator:
        assert ask(simulator).status_code == 400
        reply = HTTP.post(f"{simulator.url}/v1/completions", json={"prompt": "Once"}).json()
        assert reply["choices"][0]["text"]
        assert reply["usage"]["completion_tokens"] == 16
        simulator.set_profile({"reasoning": True})
        message = ask(simulator).json()["choices"][0]["message"]
        assert (message["content"], bool(message["reasoning"])) == (None, True)


def test_tool_calls_whole_and_broken():
    def call(simulator):
        reply = ask(simulator, tools=[{"type": "function", "function": TOOL}]).json()
        return json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"])

    with run_simulator("--enable-auto-tool-choice", "--tool-call-parser", "hermes") as simulator:
        assert call(simulator) == {"belt": 4}
        simulator.set_profile({"faults": [{"kind": "broken_tools"}]})
        with pytest.raises(json.JSONDecodeError):
            call(simulator)


def test_a_fault_strikes_only_where_it_is_aimed():
    aims = [
        ({"when": "plain"}, False),
        ({"when": "speculating"}, True),
        ({"draft": "example/other"}, False),
        ({"draft": "example/head"}, True),
        ({"draft": "eagle3", "min_depth": 4}, False),
        ({"min_share": 0.95}, False),
        ({"after_seconds": 3600}, False),
        ({"after_requests": 100}, False),
        ({"min_batch": 2}, False),
    ]
    with run_simulator(speculative=EAGLE) as simulator:
        for aim, strikes in aims:
            simulator.set_profile({"faults": [{"kind": "empty", **aim}]})
            assert (say(simulator) == "") is strikes, aim


def test_bad_answers_under_load():
    with run_simulator() as simulator, ExitStack() as stack:
        hold_streams(stack, simulator, 1)
        simulator.set_profile({"faults": [{"kind": "loop", "min_batch": 2}]})
        assert len(set(say(simulator).split())) <= 3
        simulator.set_profile({"faults": [{"kind": "garble", "min_batch": 2}]})
        assert "\ufffd" in say(simulator)


@pytest.mark.parametrize(
    ("fault", "harmless", "fatal"),
    [
        ({"exit_code": 0}, {"max_tokens": 1}, {}),
        ({"past_tokens": 2048, "exit_code": 1}, {}, {"prompt": "word " * 2040}),
        ({"after_requests": 1, "exit_code": 1}, {}, {}),
    ],
)
def test_dying_on_a_decode(fault, harmless, fatal):
    with run_simulator(profile={"faults": [{"kind": "crash_on_decode", **fault}]}) as simulator:
        assert say(simulator, **harmless)
        with pytest.raises(httpx.TransportError):
            ask(simulator, **fatal)
        assert simulator.process.wait(30) == fault["exit_code"]


def test_a_running_server_hangs_recovers_and_crashes():
    with run_simulator() as simulator:
        simulator.set_profile({"faults": [{"kind": "hang"}]})
        with pytest.raises(httpx.ReadTimeout):
            ask(simulator, timeout=0.3)
        assert HTTP.get(f"{simulator.url}/health").status_code == 200
        assert count(simulator, "generation_tokens_total") == [0]
        simulator.set_profile({})
        assert say(simulator)
        simulator.set_profile({"faults": [{"kind": "crash", "exit_code": 3}]})
        assert simulator.process.wait(30) == 3


def test_never_ready_and_ignoring_the_flag_and_sigterm():
    faults = [{"kind": "ignore_speculation"}, {"kind": "ignore_sigterm"}]
    profile = {"faults": [*faults, {"kind": "never_ready"}]}
    with run_simulator(profile=profile, speculative=EAGLE, wait=False) as simulator:
        with pytest.raises(RuntimeError):
            simulator.wait_until_ready(timeout=0.5)
        simulator.set_profile({"faults": faults})
        simulator.wait_until_ready()
        assert count(simulator, "spec_decode_num_drafts_total") == []
        simulator.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            simulator.process.wait(0.3)
        simulator.process.send_signal(signal.SIGINT)
        assert simulator.process.wait(30) == 0


def test_a_draft_is_paid_for_inside_the_share():
    def read_cache_size(speculative):
        with run_simulator("--gpu-memory-utilization=0.2", speculative=speculative) as simulator:
            info = read_samples(HTTP.get(f"{simulator.url}/metrics").text)[-1].labels
            assert info["gpu_memory_utilization"] == "0.2"
            return int(info["kv_cache_size_tokens"])

    assert read_cache_size(EAGLE) / read_cache_size(NGRAM) == pytest.approx(0.7, abs=0.01)


def test_starts_are_counted(tmp_path):
    starts = tmp_path / "starts"
    profile = {"starts_file": str(starts), "faults": [{"kind": "memory_profiling", "starts": [1]}]}
    with run_simulator(profile=profile, wait=False) as first:
        assert first.process.wait(30) == 1
    with run_simulator("--enforce-eager", profile=profile) as second:
        assert say(second)
    lines = [json.loads(line) for line in starts.read_text().splitlines()]
    assert ["--enforce-eager" in argv for argv in lines] == [False, True]
