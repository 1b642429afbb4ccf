"""The client's readers, on what a real vLLM sent."""

import json
from pathlib import Path

import anyio
import pytest

from jetspec.server.client import Broken, ServedModel, pick_model
from jetspec.server.metrics import Metrics, parse_metrics
from jetspec.server.stream import Reply, read_stream

RECORDINGS = Path(__file__).parents[1] / "recordings"
STREAM = (RECORDINGS / "chat-stream-ngram.sse").read_bytes()


def read(data, size=4096):
    async def split():
        for start in range(0, len(data), size):
            yield data[start : start + size]

    reply = Reply()
    anyio.run(read_stream, split(), reply)
    return reply


def write_events(*deltas):
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    chunks.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
    return "".join(f"data: {json.dumps(c, ensure_ascii=False)}\r\n\r\n" for c in chunks).encode()


@pytest.mark.parametrize("size", [1, 100, 100_000])
def test_tokens_come_from_usage_however_the_bytes_arrive(size):
    reply = read(STREAM, size)
    assert reply.text == "The belt sensor reported a jam in hall four this morning."
    assert (reply.tokens, reply.prompt_tokens, len(reply.arrivals)) == (13, 45, 5)


def test_reasoning_and_tool_calls_are_output_too():
    first = {"index": 0, "function": {"name": "read", "arguments": "{"}}
    second = {"index": 0, "function": {"arguments": "}"}}
    thoughts = [{"reasoning": "a\u2028"}, {"reasoning_content": "b"}]
    reply = read(write_events(*thoughts, {"tool_calls": [first]}, {"tool_calls": [second]}))
    assert (reply.text, reply.calls, len(reply.arrivals)) == ("a\u2028b", {0: ("read", "{}")}, 4)


@pytest.mark.parametrize(
    "end", [b"", b'data: {"error": {"message": "EngineCore died", "code": 500}}\n\ndata: [DONE]\n']
)
def test_a_stream_that_breaks_off(end):
    with pytest.raises(Broken):
        read(b"".join(STREAM.splitlines(keepends=True)[:4]) + end)


def test_the_metrics_of_a_speculating_server():
    metrics = parse_metrics((RECORDINGS / "metrics-ngram.prom").read_text())
    assert metrics == Metrics(0, 45, 13, 1, True, 0.25, 43520, 128, has_timings=True)
    assert metrics.counters[-5:-1] == (2, 10, 10, (2,) * 5)


@pytest.mark.parametrize(
    "line",
    [
        'vllm:spec_decode_num_verified_tokens_per_pos_total{position="0"} 9.0',  # From 0.35.
        'vllm:num_requests_waiting_by_reason{reason="capacity"} 9.0',
        'vllm:prompt_tokens_total_cached{position="7"} 9.0',
    ],
)
@pytest.mark.parametrize("page", ["metrics-ngram.prom", "metrics-plain.prom"])
def test_a_metric_with_a_similar_name_changes_nothing(page, line):
    text = (RECORDINGS / page).read_text()
    assert parse_metrics(f"{text}{line}\n") == parse_metrics(text)


def test_the_metrics_of_a_plain_server():
    assert parse_metrics((RECORDINGS / "metrics-plain.prom").read_text()).speculating is False


def test_without_vllms_own_metrics_nothing_is_known():
    metrics = parse_metrics("process_cpu_seconds_total 3.0\n")
    assert (metrics, metrics.speculating) == (Metrics(), None)


def test_an_older_cache_line_with_no_share():
    labels = 'block_size="16",num_gpu_blocks="10",gpu_memory_utilization="None"'
    metrics = parse_metrics(f"vllm:cache_config_info{{{labels}}} 1.0\n")
    assert (metrics.share, metrics.kv_cache_tokens) == (None, 160)


def test_a_lora_adapter_is_not_the_model():
    listing = json.loads((RECORDINGS / "models.json").read_text())
    listing["data"].insert(0, {"id": "tuned", "root": "/adapter", "parent": "local"})
    assert pick_model(listing) == ServedModel(
        "local", "HuggingFaceTB/SmolLM2-360M-Instruct", 1024, ("tuned",)
    )
