"""The status as Prometheus text, for node_exporter's textfile collector."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jetspec.reasons import Reason
from jetspec.report.document import Status
from jetspec.report.events import DEATH_DAYS


class _StatusCollector(Collector):
    def __init__(self, status: Status, instance: str, deaths: int) -> None:
        self._status, self._deaths = status, deaths
        # Prometheus has its own use for the label "instance".
        self._labels = {"jetspec_instance": instance} if instance else {}

    def collect(self) -> Iterator[Metric]:
        for metric in self._list_metrics():
            metric.samples = [s._replace(labels=s.labels | self._labels) for s in metric.samples]
            yield metric

    def _list_metrics(self) -> Iterator[Metric]:
        status, result = self._status, self._status.verification
        info = GaugeMetricFamily(
            "jetspec_status_info", "The phase and the reason.", labels=("phase", "reason")
        )
        info.add_metric((status.phase, status.reason), 1)
        yield info
        speculating = status.service.speculative_config is not None
        reasons = [status.reason, *(warning.reason for warning in status.warnings)]
        gauges: list[tuple[str, str, float | None]] = [
            ("health", "0 as asked, 1 not as asked, 2 vLLM is down.", status.health),
            ("serving", "1 while vLLM answers.", status.serving),
            ("speculating", "1 while vLLM runs with speculation.", speculating),
            ("updated_timestamp_seconds", "When the agent wrote this.", status.updated_at_unix),
            ("regressed", "1 if speculation has stopped paying.", Reason.REGRESSED in reasons),
            ("kept_deaths", f"Deaths of the kept command in {DEATH_DAYS} days.", self._deaths),
        ]
        if result:
            gauges += [
                ("verified_timestamp_seconds", "When it was measured.", result.verified_at_unix),
                ("throughput_gain_ratio", "The gain at concurrency 1.", result.throughput_gain),
                ("tpot_drop_ratio", "The fall in time per output token.", result.tpot_drop),
                ("acceptance_ratio", "Accepted over drafted tokens.", result.acceptance_rate),
            ]
        if live := status.live:
            tpot = live.tpot_ms and live.tpot_ms / 1000
            gauges += [
                ("live_since_timestamp_seconds", "When the command was kept.", live.since_unix),
                ("live_tpot_seconds", "Clients' mean time per output token.", tpot),
                ("live_acceptance_ratio", "Accepted over drafted tokens.", live.acceptance_rate),
                ("live_tokens_per_step", "The tokens that a step yields.", live.tokens_per_step),
                ("live_gain_ratio", "Of whole requests, over no speculation.", live.gain),
                ("live_saved_seconds", "Clients' waiting that was saved.", live.seconds_saved),
            ]
            yield CounterMetricFamily("jetspec_live_requests", "Clients' requests.", live.requests)
            yield CounterMetricFamily("jetspec_live_tokens", "Tokens for clients.", live.tokens)
        for name, meaning, value in gauges:
            if value is not None:
                yield GaugeMetricFamily(f"jetspec_{name}", meaning, value)
        yield CounterMetricFamily(
            "jetspec_restarts", "Restarts of vLLM that jetspec caused.", status.restarts_total
        )
        yield CounterMetricFamily(
            "jetspec_outage_seconds", "Time that those restarts took.", status.outage_seconds_total
        )


def render_metrics(status: Status, instance: str = "", deaths: int = 0) -> bytes:
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status, instance, deaths))
    return generate_latest(registry)
