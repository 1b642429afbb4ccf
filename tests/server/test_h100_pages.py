"""The reader of metrics, on the pages of vLLM's CUDA build."""

from pathlib import Path

import pytest

from jetspec.server.metrics import parse_metrics

PAGES = Path(__file__).parents[1] / "recordings/h100"


@pytest.mark.parametrize(
    ("name", "share", "cache", "generated", "accepted"),
    [
        ("plain", 0.8, 487744, 1669, ()),
        ("eagle3", 0.03, 8864, 732, (197, 158, 128)),
        ("ngram", 0.03, 9152, 1821, (243, 201, 172, 144, 108)),
    ],
)
def test_a_page(name, share, cache, generated, accepted):
    metrics = parse_metrics((PAGES / f"metrics-{name}.prom").read_text())
    assert (metrics.share, metrics.kv_cache_tokens) == (share, cache)
    assert (metrics.speculating, metrics.usage.generated_tokens) == (bool(accepted), generated)
    assert metrics.usage.is_timed and metrics.usage.accepted_per_position == accepted
