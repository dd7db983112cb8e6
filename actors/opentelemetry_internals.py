"""The private APIs of OpenTelemetry that raybus uses. Each is an optimization, and is skipped if it is missing."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any


class _Measurement:
    """The only field of the SDK's `Measurement` that an aggregation reads when it samples no exemplar."""

    value = 0.0


def record_histogram_values(histogram: Any, values: Sequence[float], attributes: Mapping[str, str]) -> None:
    """Record the finite, non-negative `values` in the SDK's `histogram`. Only the first can become an exemplar.

    Most of the cost of `histogram.record` is to validate and hash `attributes`, which this does once for all values.
    """
    histogram.record(values[0], attributes)
    if len(values) == 1:
        return
    try:
        streams = _list_histogram_streams(histogram, attributes)
    except (AttributeError, ImportError):
        for value in values[1:]:
            histogram.record(value, attributes)
        return
    measurement = _Measurement()
    for lock, get_aggregation, aggregation_key, stream_attributes in streams:
        with lock:
            aggregate = get_aggregation(aggregation_key, stream_attributes).aggregate
            for measurement.value in values[1:]:
                aggregate(measurement, False)


def _list_histogram_streams(histogram: Any, attributes: Mapping[str, str]) -> list[tuple[Any, Any, Any, Any]]:
    """Return for each reader and view of `histogram`: its lock, its aggregation lookup, and the lookup's arguments."""
    from opentelemetry.sdk.metrics._internal._view_instrument_match import _hash_attributes

    streams = []
    for storage in histogram._measurement_consumer._reader_storages.values() if histogram._is_enabled() else ():
        for match in storage._get_or_init_view_instrument_match(histogram):
            keys = match._attribute_keys
            view_attributes = {key: value for key, value in attributes.items() if keys is None or key in keys}
            aggregation_key = _hash_attributes(view_attributes)
            streams.append((match._lock, match._get_or_create_aggregation, aggregation_key, view_attributes))
    return streams


def get_otlp_sender(exporter: object) -> Callable[[bytes], bool] | None:
    """Return the function that posts a serialized request through `exporter`, and returns whether that succeeded.

    It applies the exporter's endpoint, headers, compression, timeout, certificates and retries. Return `None` unless
    `exporter` is the SDK's OTLP/HTTP span exporter.
    """
    module = sys.modules.get("opentelemetry.exporter.otlp.proto.http.trace_exporter")
    if module is None or type(exporter) is not module.OTLPSpanExporter:
        return None
    export = getattr(getattr(exporter, "_client", None), "export", None)
    return None if export is None else lambda request: bool(export(request).success)


def suppress_instrumentation() -> None:
    """Make instrumented libraries, such as an exporter's HTTP client, create no spans in the current context."""
    from opentelemetry import context

    if key := getattr(context, "_SUPPRESS_INSTRUMENTATION_KEY", None):
        context.attach(context.set_value(key, True))
