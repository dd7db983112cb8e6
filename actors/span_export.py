"""The tracer provider that raybus installs, and its export queue. Importing this module imports the OpenTelemetry SDK.

The queue replaces the SDK's `BatchSpanProcessor`, which does not count the spans that it drops, cannot take encoded
spans, and does not return from a flush while spans keep arriving.
"""

import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from raybus.actors.log_throttling import WINDOW_SECONDS
from raybus.actors.opentelemetry_internals import get_otlp_sender, suppress_instrumentation
from raybus.actors.otlp_encoding import RequestEncoder
from raybus.actors.tracing import FLUSH_TIMEOUT_SECONDS, get_sdk_meter

log = logging.getLogger("raybus")

SpanT = TypeVar("SpanT")

_MAX_QUEUE_SIZE = 65_536
_SCHEDULE_DELAY_MILLISECONDS = 5000
_SDK_BATCH_SIZE = 512
_ENCODED_BATCH_SIZE = 2048
_MAX_BATCH_BYTES = 1_000_000
"""The limit on the encoded spans of one request. Proxies commonly reject a body of more than 1 MiB."""

_ADVICE_BY_DROP_REASON = {
    "queue_full": "the export queue was full. Raise OTEL_BSP_MAX_QUEUE_SIZE, or sample fewer with OTEL_TRACES_SAMPLER",
    "export_failed": "their export failed. Check that the collector is running and accepts them",
}


class SpanExportQueue(SpanProcessor):
    """A bounded queue that a thread drains into `exporter`. It counts and logs every span that it drops.

    `resource` is the resource of the encoded spans. The `OTEL_BSP_*` variables set the sizes and the delay.
    """

    def __init__(self, exporter: SpanExporter, resource: Resource) -> None:
        self._exporter = exporter
        self._send_request = get_otlp_sender(exporter)
        self._request_encoder = RequestEncoder(resource) if self._send_request else None
        self._max_queue_size = _read_positive_integer("OTEL_BSP_MAX_QUEUE_SIZE") or _MAX_QUEUE_SIZE
        self._delay_seconds = (_read_positive_integer("OTEL_BSP_SCHEDULE_DELAY") or _SCHEDULE_DELAY_MILLISECONDS) / 1000
        batch_size = _read_positive_integer("OTEL_BSP_MAX_EXPORT_BATCH_SIZE")
        half_queue_size = math.ceil(self._max_queue_size / 2)
        self._sdk_batch_size = min(batch_size or _SDK_BATCH_SIZE, half_queue_size)
        self._encoded_batch_size = min(batch_size or _ENCODED_BATCH_SIZE, half_queue_size)
        self._is_closed = False
        self._start_empty()
        os.register_at_fork(after_in_child=self._start_empty)

    def _start_empty(self) -> None:
        """Initialize the state of this process. A forked child inherits neither the thread nor the queued spans."""
        self._condition = threading.Condition()
        self._wakeup_event = threading.Event()
        self._thread: threading.Thread | None = None
        self._sdk_spans: list[ReadableSpan] = []
        self._encoded_spans: list[bytes] = []
        self._accepted_count = 0
        self._finished_count = 0
        """The number of accepted spans whose export has succeeded or failed."""
        self._flushed_count = 0
        """The length of the longest prefix of the accepted spans that is known to be finished."""
        self._reserved_until_count = 0
        """Accepted spans up to this number do not count against the queue's size."""
        self._unlogged_drop_counts: Counter[str] = Counter()
        self._next_log_at = 0.0

    @property
    def accepts_encoded_spans(self) -> bool:
        return self._send_request is not None

    def on_end(self, span: ReadableSpan) -> None:
        """Queue `span`, if it is sampled."""
        if span.context and span.context.trace_flags.sampled:
            with self._condition:
                dropped_count = self._enqueue([span], self._sdk_spans, self._sdk_batch_size)
            self._count_dropped_spans(dropped_count, "queue_full")

    def put_encoded_spans(self, spans: list[bytes]) -> None:
        """Queue `spans`, which come from `otlp_encoding.encode_span`. Requires `accepts_encoded_spans`."""
        with self._condition:
            dropped_count = self._enqueue(spans, self._encoded_spans, self._encoded_batch_size)
        self._count_dropped_spans(dropped_count, "queue_full")

    def reserve_capacity(self, span_count: int) -> None:
        """Accept the next `span_count` spans regardless of the queue's size."""
        with self._condition:
            self._reserved_until_count = self._accepted_count + span_count

    def _enqueue(self, spans: list[SpanT], queue: list[SpanT], batch_size: int) -> int:
        """Append as many of `spans` to `queue` as fit, and return the number of the others."""
        if self._is_closed:
            return 0
        if self._thread is None:
            self._thread = threading.Thread(target=self._run_export_loop, name="raybus-spans", daemon=True)
            self._thread.start()
        capacity = max(self._finished_count, self._reserved_until_count) + self._max_queue_size - self._accepted_count
        accepted_spans = spans[:capacity]
        queue += accepted_spans
        self._accepted_count += len(accepted_spans)
        if len(queue) >= batch_size:
            self._wakeup_event.set()
        return len(spans) - len(accepted_spans)

    def _run_export_loop(self) -> None:
        suppress_instrumentation()
        while not self._is_closed:
            self._wakeup_event.wait(self._delay_seconds)
            self._wakeup_event.clear()
            self._export_queued_spans()
            self._log_dropped_spans()

    def _export_queued_spans(self) -> None:
        with self._condition:
            sdk_spans, encoded_spans, accepted_count = self._sdk_spans, self._encoded_spans, self._accepted_count
            self._sdk_spans, self._encoded_spans = [], []
        for sdk_batch in _take_batches(sdk_spans, self._sdk_batch_size, lambda _: 0):
            self._export_batch(self._send_sdk_spans, sdk_batch)
        for encoded_batch in _take_batches(encoded_spans, self._encoded_batch_size, len):
            self._export_batch(self._send_encoded_spans, encoded_batch)
        with self._condition:
            self._flushed_count = accepted_count
            self._condition.notify_all()

    def _send_sdk_spans(self, spans: list[ReadableSpan]) -> bool:
        return self._exporter.export(spans) is not SpanExportResult.FAILURE

    def _send_encoded_spans(self, spans: list[bytes]) -> bool:
        assert self._send_request is not None
        assert self._request_encoder is not None
        return self._send_request(self._request_encoder.encode_request(spans))

    def _export_batch(self, send_spans: Callable[[list[SpanT]], bool], spans: list[SpanT]) -> None:
        try:
            is_exported = send_spans(spans)
        except Exception:
            is_exported = False
            if time.monotonic() >= self._next_log_at:
                log.exception("The span exporter %s raised an exception.", type(self._exporter).__name__)
        with self._condition:
            self._finished_count += len(spans)
        if not is_exported:
            self._count_dropped_spans(len(spans), "export_failed")

    def _count_dropped_spans(self, span_count: int, reason: str) -> None:
        if not span_count:
            return
        if meter := get_sdk_meter():
            counter = meter.create_counter("raybus.spans.dropped", "{span}", "Spans that were not exported.")
            counter.add(span_count, {"error.type": reason})
        with self._condition:
            self._unlogged_drop_counts[reason] += span_count
        self._log_dropped_spans()

    def _log_dropped_spans(self, *, is_throttled: bool = True) -> None:
        with self._condition:
            if not self._unlogged_drop_counts or (is_throttled and time.monotonic() < self._next_log_at):
                return
            drop_counts, self._unlogged_drop_counts = self._unlogged_drop_counts, Counter()
            self._next_log_at = time.monotonic() + WINDOW_SECONDS
        for reason, span_count in drop_counts.items():
            log.warning("Dropped %d span(s), because %s.", span_count, _ADVICE_BY_DROP_REASON[reason])

    def log_unexported_spans(self) -> None:
        """Log the drops that throttling has deferred, and the number of spans still queued. Call it before an exit."""
        self._log_dropped_spans(is_throttled=False)
        if span_count := self._accepted_count - self._finished_count:
            log.warning("Stopping with %d span(s) not exported. Check that the collector is running.", span_count)

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        """Export the spans queued so far, and return whether that finished within `timeout_millis`."""
        with self._condition:
            accepted_count = self._accepted_count
            self._wakeup_event.set()
            return self._condition.wait_for(lambda: self._flushed_count >= accepted_count, timeout_millis / 1000)

    def shutdown(self) -> None:
        """Export the queued spans within `FLUSH_TIMEOUT_SECONDS`, then stop the thread and the exporter."""
        if self._is_closed:
            return
        self.force_flush(int(FLUSH_TIMEOUT_SECONDS * 1000))
        self._is_closed = True
        self._wakeup_event.set()
        self.log_unexported_spans()
        self._exporter.shutdown()


class QueueingTracerProvider(TracerProvider):
    """An SDK provider with one `SpanExportQueue` for each of `exporters`."""

    def __init__(self, exporters: Sequence[SpanExporter], resource: Resource) -> None:
        super().__init__(resource=resource)
        self.queues = [SpanExportQueue(exporter, resource) for exporter in exporters]
        for queue in self.queues:
            super().add_span_processor(queue)
        self.accepts_encoded_spans = all(queue.accepts_encoded_spans for queue in self.queues) and _are_limits_default()
        """Whether queueing an encoded span has the same result as creating it through the SDK."""

    def add_span_processor(self, span_processor: SpanProcessor) -> None:
        """Add `span_processor`. It needs SDK spans, so encoded spans are no longer accepted."""
        self.accepts_encoded_spans = False
        super().add_span_processor(span_processor)


def _are_limits_default() -> bool:
    """Return whether the `OTEL_*_LIMIT` variables leave every span of a broker whole. Only the SDK truncates spans."""
    limits = SpanLimits()
    counts = (limits.max_span_attributes, limits.max_links)
    return limits.max_span_attribute_length is None and all(count is None or count >= 128 for count in counts)


def _take_batches(spans: list[SpanT], max_count: int, get_size: Callable[[Any], int]) -> Iterator[list[SpanT]]:
    """Remove and yield consecutive batches of at most `max_count` spans and, unless of one span, `_MAX_BATCH_BYTES`."""
    while spans:
        batch = spans[:max_count]
        while len(batch) > 1 and sum(map(get_size, batch)) > _MAX_BATCH_BYTES:
            del batch[len(batch) * 3 // 4 :]
        del spans[: len(batch)]
        yield batch


def _read_positive_integer(variable_name: str) -> int | None:
    if not (text := os.environ.get(variable_name, "").strip()):
        return None
    if text.isdecimal():
        return max(int(text), 1)
    log.warning("%s must be a positive integer, got %r. Using the default.", variable_name, text)
    return None
