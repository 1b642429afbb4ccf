"""The counters of a real vLLM 0.32, after one request of 45 prompt tokens and 13 more."""

import re
from pathlib import Path

import pytest

from jetspec.server.metrics import parse_metrics

PAGE = (Path(__file__).parents[1] / "recordings/metrics-ngram.prom").read_text()


@pytest.mark.parametrize("missing", ["nothing", "inter_token_latency"])
def test_either_set_of_timings_gives_the_same_usage(missing):
    usage = parse_metrics(re.sub(f".*{missing}.*\n", "", PAGE)).usage
    assert (usage.requests, usage.prompt_tokens, usage.decoded, usage.steps) == (1, 45, 12, 2)
    assert (usage.batch, usage.decode_seconds) == (1, pytest.approx(0.777, abs=0.001))
    assert usage.prefill_seconds == pytest.approx(4.5, abs=0.1)


def test_a_server_with_no_timings_has_no_usage():
    assert parse_metrics(re.sub(".*_seconds.*\n", "", PAGE)).usage is None
