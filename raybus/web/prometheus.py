"""Exposes an app's status and usage as Prometheus metrics."""

from collections.abc import AsyncIterable, Iterator, Mapping
from typing import Any

from fastapi import Response
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.registry import Collector

from raybus.actors.label_limiter import LabelLimiter
from raybus.actors.protocol.usage import ModelUsage, UsageRow
from raybus.reports.schemas import AppStatus

_MetricDefinition = tuple[str, type[CounterMetricFamily | GaugeMetricFamily], str, str]
"""The status field that holds the value, the metric's type, its name and its help text."""

_AGENT_METRICS: tuple[_MetricDefinition, ...] = (
    ("turns", CounterMetricFamily, "raybus_turns_total", "Committed turns."),
    ("seconds", CounterMetricFamily, "raybus_turn_seconds_total", "Total duration of committed turns in seconds."),
    ("failures", CounterMetricFamily, "raybus_failures_total", "Dead letters created."),
    ("tokens", CounterMetricFamily, "raybus_tokens_total", "Tokens spent."),
    ("restarts", CounterMetricFamily, "raybus_restarts_total", "Restarts of the agent's replicas."),
    ("queued", GaugeMetricFamily, "raybus_mailbox_depth", "Events that are ready to run, or open human requests."),
    ("busy", GaugeMetricFamily, "raybus_turns_running", "Turns in progress."),
    ("replicas", GaugeMetricFamily, "raybus_replicas", "Replicas that share the agent's mailbox."),
)
_APP_METRICS: tuple[_MetricDefinition, ...] = (
    ("running", GaugeMetricFamily, "raybus_runs_running", "Runs that have pending work."),
    ("waiting", GaugeMetricFamily, "raybus_runs_waiting", "Runs that wait for a timer or a human."),
    ("dead_letters", GaugeMetricFamily, "raybus_dead_letters", "Unhandled dead letters."),
    ("requests", GaugeMetricFamily, "raybus_requests", "Open human requests."),
)
_USAGE_METRICS = (
    ("request_count", "raybus_model_requests_total", "Model requests."),
    ("input_tokens", "raybus_input_tokens_total", "Input tokens, including cached ones."),
    ("output_tokens", "raybus_output_tokens_total", "Output tokens."),
    ("cached_tokens", "raybus_cached_tokens_total", "Input tokens that providers read from their caches."),
    ("cost", "raybus_cost_dollars_total", "The cost of the models that have a price, in US dollars."),
)

UsageByLabels = dict[tuple[str, str], ModelUsage]


class UsageLabels:
    """Maps tenants and models to a bounded set of label values."""

    def __init__(self) -> None:
        self._tenants = LabelLimiter()
        self._models = LabelLimiter()

    async def group_rows(self, rows: AsyncIterable[UsageRow]) -> UsageByLabels:
        """Sum `rows` by the label values of their tenant and model."""
        totals: UsageByLabels = {}
        async for row in rows:
            labels = self._tenants.limit_value(row.tenant), self._models.limit_value(row.usage.model)
            totals[labels] = totals.get(labels, ModelUsage()) + row.usage
        return totals


class _StatusCollector(Collector):
    """Converts one status report and the usage totals into metric families."""

    def __init__(self, status: AppStatus, usage: UsageByLabels) -> None:
        self._usage = usage
        self._status: Mapping[str, Any] = status

    def collect(self) -> Iterator[Metric]:
        app_name = self._status["app"]
        for field_name, family_type, metric_name, help_text in _AGENT_METRICS:
            family = family_type(metric_name, help_text, labels=["app", "agent"])
            for agent in self._status["agents"]:
                family.add_metric([app_name, agent["name"]], agent[field_name])
            yield family
        for field_name, family_type, metric_name, help_text in _APP_METRICS:
            family = family_type(metric_name, help_text, labels=["app"])
            family.add_metric([app_name], self._status[field_name])
            yield family
        for field_name, metric_name, help_text in _USAGE_METRICS:
            family = CounterMetricFamily(metric_name, help_text, labels=["app", "tenant", "model"])
            for labels, usage in self._usage.items():
                family.add_metric([app_name, *labels], float(getattr(usage, field_name)))
            yield family


def build_metrics_response(status: AppStatus, usage: UsageByLabels) -> Response:
    """Return `status` and `usage` in the Prometheus text exposition format."""
    return Response(generate_latest(_StatusCollector(status, usage)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
