"""Implements `OTEL_METRICS_EXPORTER=prometheus`.

The exporter would listen on the same port in every process. Instead each process only collects its metrics, and the
driver serves those of all processes.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.registry import Collector

log = logging.getLogger("raybus")

_PROCESS_LABEL = "raybus_process"
_process_registry = CollectorRegistry()


def create_reader() -> PrometheusMetricReader:
    """Return the reader that `collect_process_metrics` reads."""
    return PrometheusMetricReader(registry=_process_registry)


def collect_process_metrics() -> list[Metric]:
    return list(_process_registry.collect())


class _MergingCollector(Collector):
    def __init__(self, collect_worker_metrics: Callable[[], Mapping[str, list[Metric]]]) -> None:
        self._collect_worker_metrics = collect_worker_metrics

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for process, metrics in {**self._collect_worker_metrics(), "@driver": collect_process_metrics()}.items():
            for metric in metrics:
                family = families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
                family.samples += [
                    sample._replace(labels={**sample.labels, _PROCESS_LABEL: process}) for sample in metric.samples
                ]
        return families.values()


@contextlib.contextmanager
def serve_metrics(collect_worker_metrics: Callable[[], Mapping[str, list[Metric]]]) -> Iterator[None]:
    """Serve `/metrics` during the block. Each scrape calls `collect_worker_metrics`, on a thread of its own."""
    host = os.environ.get("OTEL_EXPORTER_PROMETHEUS_HOST") or "localhost"
    port = os.environ.get("OTEL_EXPORTER_PROMETHEUS_PORT") or "9464"
    registry = CollectorRegistry()
    registry.register(_MergingCollector(collect_worker_metrics))
    with contextlib.ExitStack() as stack:
        try:
            server, _ = start_http_server(int(port), host, registry)
        except (OSError, ValueError, OverflowError) as error:
            log.warning(
                "Prometheus metrics are not served on %s port %s: %s. Change OTEL_EXPORTER_PROMETHEUS_PORT.",
                host, port, error,
            )  # fmt: skip
        else:
            stack.enter_context(server)
            stack.callback(server.shutdown)
        yield
