"""The readers, on what vLLM 0.21.0 sent: the oldest release whose CPU build can speculate."""

import json
from pathlib import Path

import pytest

from jetspec.reasons import Reason
from jetspec.server.client import ServedModel, pick_model
from jetspec.server.failures import read_failure
from jetspec.server.metrics import Drafting, Metrics, parse_metrics
from jetspec.server.stream import Reply, read_stream

RECORDINGS = Path(__file__).parents[1] / "recordings/0.21.0"


def read(name):
    return (RECORDINGS / name).read_text()


@pytest.mark.parametrize(("name", "chunks"), [("plain", 12), ("ngram", 5)])
def test_a_stream(name, chunks):
    reply = Reply()
    read_stream([read(f"chat-stream-{name}.sse").encode()], reply)
    assert reply.text == "The belt sensor reported a jam in hall four this morning."
    assert (reply.tokens, reply.prompt_tokens, len(reply.arrivals)) == (12, 46, chunks)


def test_the_metrics():
    metrics = parse_metrics(read("metrics-ngram.prom"))
    drafting = Drafting(79, 395, 296, (63, 60, 59, 58, 56))
    assert metrics == Metrics(0, 1996, 584, 19, drafting, 0.25, 32 * 128)
    assert metrics.usage.is_timed and metrics.usage.accepted == 296
    plain = parse_metrics(read("metrics-plain.prom"))
    assert (plain.speculating, plain.usage.tokens_per_step) == (False, 1)


def test_the_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert pick_model(json.loads(read("models.json"))) == ServedModel(name, name, 1024)


def test_a_failed_start():
    failure = read_failure(read("start-unknown-key.log"), 1, None)
    assert failure.finding.reason is Reason.CONFIG_REJECTED
    assert "no_such_key" in failure.line
