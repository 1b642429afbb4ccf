"""The readers, on what old releases sent. The CPU build of 0.20.0 cannot speculate."""

import json
from pathlib import Path

import pytest

from jetspec.reasons import Reason
from jetspec.server.client import ServedModel, pick_model
from jetspec.server.failures import read_failure
from jetspec.server.metrics import Metrics, parse_metrics
from tests.server.test_recordings import read as read_reply

RECORDINGS = Path(__file__).parents[1] / "recordings"
each_release = pytest.mark.parametrize("version", ["0.20.0", "0.21.0"])


def read(version, name):
    return (RECORDINGS / version / name).read_text()


@pytest.mark.parametrize(
    ("version", "name", "chunks"),
    [("0.20.0", "plain", 12), ("0.21.0", "plain", 12), ("0.21.0", "ngram", 5)],
)
def test_a_stream(version, name, chunks):
    reply = read_reply(read(version, f"chat-stream-{name}.sse").encode())
    assert reply.text == "The belt sensor reported a jam in hall four this morning."
    assert (reply.tokens, reply.prompt_tokens, len(reply.arrivals)) == (12, 46, chunks)


def test_the_metrics_of_a_speculating_server():
    metrics = parse_metrics(read("0.21.0", "metrics-ngram.prom"))
    assert metrics == Metrics(0, 1996, 584, 19, True, 0.25, 32 * 128, 128, has_timings=True)
    assert metrics.usage.is_timed and metrics.usage[-5:-1] == (79, 395, 296, (63, 60, 59, 58, 56))


@each_release
def test_the_metrics_of_a_plain_server(version):
    metrics = parse_metrics(read(version, "metrics-plain.prom"))
    assert (metrics.speculating, metrics.share, metrics.usage.is_timed) == (False, 0.25, True)


@each_release
def test_the_model(version):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert pick_model(json.loads(read(version, "models.json"))) == ServedModel(name, name, 1024)


@each_release
def test_a_failed_start(version):
    failure = read_failure(read(version, "start-unknown-key.log"), 1, None)
    assert failure.finding.reason is Reason.CONFIG_REJECTED
    assert "no_such_key" in failure.line
