"""Emits pending spans: as encoded OTLP if the provider accepts that, and otherwise through the SDK."""

import copy

import msgspec
from opentelemetry.sdk.trace import Tracer, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Link, SpanKind, StatusCode

from raybus.actors.broker.telemetry.attempts import FailureSummary
from raybus.actors.otlp_encoding import Attributes, encode_shared_fields, encode_span
from raybus.actors.span_export import QueueingTracerProvider
from raybus.actors.text import redact_traceback, summarize_traceback
from raybus.actors.tracing import build_parent_context, parse_traceparent


class SpanTemplate:
    """The `name`, `kind` and `attributes` that many spans share."""

    def __init__(self, name: str, kind: SpanKind, attributes: Attributes) -> None:
        self.name = name
        self.kind = kind
        self.attributes = attributes
        self.encoded_fields = encode_shared_fields(name, kind, attributes)


class PendingSpan(msgspec.Struct, gc=False):
    """A span that is emitted once its record is durable. The times are UTC timestamps in seconds."""

    template: SpanTemplate
    traceparent: str
    parent_traceparent: str
    start_time: float
    end_time: float
    attributes: Attributes
    """The attributes that are not in `template`."""
    failure: FailureSummary | None = None
    links: tuple[str, ...] = ()


class _PresetIdGenerator(IdGenerator):
    """Makes the SDK use the ids in `traceparent` for the next span."""

    traceparent = ""

    def generate_trace_id(self) -> int:
        return int(self.traceparent[3:35], 16)

    def generate_span_id(self) -> int:
        return int(self.traceparent[36:52], 16)


class SpanEmitter:
    """Passes spans to `provider`. Those that need the SDK are created by a copy of `tracer`.

    A failure's message can quote a payload, so it is exported only with `captures_content`.
    """

    def __init__(self, provider: TracerProvider, tracer: Tracer, *, captures_content: bool) -> None:
        self._captures_content = captures_content
        self._provider = provider if isinstance(provider, QueueingTracerProvider) else None
        self._id_generator = _PresetIdGenerator()
        # Sampling is decided once for a run, when it starts.
        self._tracer = copy.copy(tracer)
        self._tracer.id_generator, self._tracer.sampler = self._id_generator, ALWAYS_ON

    def reserve_capacity(self, span_count: int) -> None:
        """Make the export queues accept the next `span_count` spans regardless of their size."""
        for queue in self._provider.queues if self._provider else ():
            queue.reserve_capacity(span_count)

    def emit_spans(self, spans: list[PendingSpan]) -> None:
        """Queue `spans` for export."""
        queues = self._provider.queues if self._provider and self._provider.accepts_encoded_spans else ()
        encoded_spans = []
        for span in spans:
            start_nanoseconds, end_nanoseconds = int(span.start_time * 1e9), int(span.end_time * 1e9)
            if queues and span.failure is None:
                encoded_span = encode_span(
                    span.template.encoded_fields, span.traceparent, span.parent_traceparent,
                    start_nanoseconds, end_nanoseconds, span.attributes, span.links,
                )  # fmt: skip
                encoded_spans.append(encoded_span)
            else:
                self._create_sdk_span(span, start_nanoseconds, end_nanoseconds)
        for queue in queues:
            queue.put_encoded_spans(encoded_spans)

    def _create_sdk_span(self, pending_span: PendingSpan, start_nanoseconds: int, end_nanoseconds: int) -> None:
        self._id_generator.traceparent, template = pending_span.traceparent, pending_span.template
        span = self._tracer.start_span(
            template.name,
            build_parent_context(pending_span.parent_traceparent),
            template.kind,
            {**template.attributes, **pending_span.attributes},
            [Link(parse_traceparent(link)) for link in pending_span.links],
            start_nanoseconds,
        )
        if failure := pending_span.failure:
            detail = failure.detail if self._captures_content else redact_traceback(failure.detail)
            summary = summarize_traceback(detail) or failure.reason
            span.set_attribute("error.type", failure.reason)
            span.set_status(StatusCode.ERROR, summary)
            details = {"exception.type": failure.reason, "exception.message": summary}
            span.add_event("exception", {**details, "exception.stacktrace": detail}, end_nanoseconds)
        span.end(end_nanoseconds)
