"""Defines the Prometheus metrics that `/metrics` reports."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rollmesh._engine import core

_SECONDS_BUCKETS = [digit * 10.0**power for power in range(-3, 4) for digit in (1, 2.5, 5)]
_STAGE_METRICS = {
    "replicas": "Replicas that are loaded.",
    "queued_requests": "Requests that wait for a replica.",
    "running_requests": "Requests that are assigned to a replica.",
    "input_bytes": "Bytes that are reserved for the replicas' inputs.",
    "output_bytes": "Bytes of outputs that the next stage has not yet fetched.",
    "buffers": "Inputs and outputs that each replica's first worker holds or is fetching.",
    "kv_pages": "Pages of the KV cache that requests are using.",
    "busy_seconds_total": "Time in which replicas were working.",
    "lost_replicas_total": "Replicas that died, froze or failed.",
    "replays_total": "Requests that began again because a replica was lost.",
}


class _StageCollector(Collector):
    """Reads the router's gauges and counters for each stage whenever `/metrics` is scraped."""

    def __init__(self, service: core.RouterService, names: Sequence[str]) -> None:
        self._service, self._names = service, names

    def collect(self) -> Iterator[Metric]:
        statuses = self._service.status()
        for metric, description in _STAGE_METRICS.items():
            kind = CounterMetricFamily if metric.endswith("_total") else GaugeMetricFamily
            family = kind(f"rollmesh_{metric}", description, labels=["stage"])
            for name, status in zip(self._names, statuses, strict=True):
                family.add_metric([name], status.metrics[metric])
            yield family


class ServerMetrics:
    def __init__(
        self, service: core.RouterService | None = None, stages: Sequence[str] = ()
    ) -> None:
        self._registry = registry = prometheus_client.CollectorRegistry()
        if service:
            registry.register(_StageCollector(service, stages))
        prometheus_client.ProcessCollector(registry=registry)
        self.responses = prometheus_client.Counter(
            "rollmesh_responses",
            "Responses by HTTP status. The status is 499 if the client disconnected.",
            ["status"],
            registry=registry,
        )
        self.tokens = prometheus_client.Counter(
            "rollmesh_tokens",
            "Prompt tokens, cached prompt tokens and completion tokens.",
            ["kind"],
            registry=registry,
        )
        self.first_token = prometheus_client.Histogram(
            "rollmesh_first_token_seconds",
            "Time from a request's submission to its first token.",
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )
        self._stage_seconds = prometheus_client.Histogram(
            "rollmesh_stage_seconds",
            "A request's time in a stage.",
            ["stage", "phase"],
            buckets=_SECONDS_BUCKETS,
            registry=registry,
        )

    def add_timing(self, timing: Mapping[str, Any]) -> None:
        for phase in ("waiting", "transfer", "compute"):
            self._stage_seconds.labels(timing["stage"], phase).observe(timing[phase])

    def render(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)
