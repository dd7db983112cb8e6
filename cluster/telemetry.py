"""Configures OpenTelemetry in the driver and in each worker, from the standard `OTEL_*` environment variables."""

import asyncio
import logging
import os
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from raybus.actors import tracing
from raybus.actors.text import format_install_hint

if TYPE_CHECKING:
    from raybus.actors.span_export import SpanExportQueue

log = logging.getLogger("raybus")

_OTLP_EXPORTERS_BY_PROTOCOL = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}

_installed_providers: list[Any] = []
_span_queues: list["SpanExportQueue"] = []


def get_worker_variables(ray_options: Mapping[str, Any]) -> dict[str, str]:
    """Return the driver's `OTEL_*` variables, except those that the `runtime_env` in `ray_options` sets."""
    overrides = (ray_options.get("runtime_env") or {}).get("env_vars") or {}
    return {name: value for name, value in os.environ.items() if name.startswith("OTEL_") and name not in overrides}


def install_providers(app_name: str, *, is_driver: bool = False) -> None:
    """Install the tracer and meter providers that the variables request, unless this process already has them.

    `app_name` is the default `service.name`. Only the driver warns about a missing exporter.
    """
    if not tracing.get_sdk_tracer_provider() and (exporters := _create_exporters("traces", warn_if_missing=is_driver)):
        from opentelemetry.trace import set_tracer_provider

        from raybus.actors.span_export import QueueingTracerProvider

        tracer_provider = QueueingTracerProvider(exporters, _create_resource(app_name))
        _span_queues.extend(tracer_provider.queues)
        set_tracer_provider(tracer_provider)
        _installed_providers.append(tracer_provider)
    if not tracing.get_sdk_meter() and (exporters := _create_exporters("metrics", warn_if_missing=is_driver)):
        from opentelemetry.metrics import set_meter_provider
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader

        readers = [
            exporter if isinstance(exporter, MetricReader) else PeriodicExportingMetricReader(exporter)
            for exporter in exporters
        ]
        meter_provider = MeterProvider(readers, _create_resource(app_name), shutdown_on_exit=False)
        set_meter_provider(meter_provider)
        _installed_providers.append(meter_provider)


def is_prometheus_enabled() -> bool:
    """Return whether the variables select the Prometheus exporter, and it is installed."""
    return "prometheus" in _get_exporter_names("metrics") and bool(
        entry_points(group="opentelemetry_metrics_exporter", name="prometheus")
    )


async def flush_providers() -> None:
    """Export this process's buffered spans and metrics. Ray kills an actor without running its exit handlers."""
    providers = dict.fromkeys([*_installed_providers, *filter(None, [tracing.get_sdk_tracer_provider()])])
    await asyncio.gather(*map(tracing.flush_provider, providers))
    for queue in _span_queues:
        queue.log_unexported_spans()


def _get_exporter_names(signal: str) -> list[str]:
    """Return the entry point names of the exporters configured for `signal`. An endpoint alone selects OTLP."""
    getenv, signal = os.environ.get, signal.upper()
    if getenv("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    endpoint = getenv(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT") or getenv("OTEL_EXPORTER_OTLP_ENDPOINT")
    protocol = (
        getenv(f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL") or getenv("OTEL_EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
    )
    names = (name.strip() for name in (getenv(f"OTEL_{signal}_EXPORTER") or ("otlp" if endpoint else "")).split(","))
    otlp_name = _OTLP_EXPORTERS_BY_PROTOCOL.get(protocol.strip(), f"otlp over {protocol}")
    return [otlp_name if name == "otlp" else name for name in names if name not in ("", "none")]


def _create_exporters(signal: str, *, warn_if_missing: bool) -> list[Any]:
    exporters = []
    for name in _get_exporter_names(signal):
        if matches := entry_points(group=f"opentelemetry_{signal}_exporter", name=name):
            if name == "prometheus":
                from raybus.cluster import prometheus_export

                exporters.append(prometheus_export.create_reader())
            else:
                exporters.append(next(iter(matches)).load()())
        elif warn_if_missing:
            grpc_hint = "Install it: pip install opentelemetry-exporter-otlp-proto-grpc"
            hint = grpc_hint if name == "otlp_proto_grpc" else format_install_hint("otel")
            log.warning(
                "The OTEL_* variables select the %s exporter %r, which is not installed, so nothing is sent to it. "
                "Check the name. Every node needs the exporter. %s", signal, name, hint,
            )  # fmt: skip
    return exporters


def _create_resource(app_name: str) -> Any:
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource

    defaults: dict[str, Any] = {"service.name": app_name, "process.pid": os.getpid()}
    return Resource.create(defaults).merge(OTELResourceDetector().detect())
