"""Builds the trace of a run: one span for the run, one for each event and one for each attempt.

Every span id is stored in the records or derived from them. So a span can be a parent before it exists, and a new
broker can rebuild the spans that its predecessor did not export.
"""

import functools
import os
from hashlib import blake2b
from random import Random

from opentelemetry.sdk.trace import Tracer, TracerProvider
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import SpanKind

from raybus.actors.broker.state.model import Delivery, RunState
from raybus.actors.broker.state.routing import TargetKind
from raybus.actors.broker.telemetry.attempts import Attempt, summarize_failure
from raybus.actors.broker.telemetry.emitter import PendingSpan, SpanEmitter, SpanTemplate
from raybus.actors.protocol import records
from raybus.actors.protocol.addresses import OUTBOX_ADDRESS, format_event_id, is_internal_agent
from raybus.actors.protocol.metadata import strip_metadata
from raybus.actors.protocol.plan import RUN_ENDED_TOPIC
from raybus.actors.protocol.run_status import RUNNING, TERMINAL_STATUSES
from raybus.actors.protocol.usage import ModelUsage, format_cost
from raybus.actors.text import truncate_middle
from raybus.actors.tracing import (
    INSTRUMENTATION_SCOPE,
    TRACEPARENT_LENGTH,
    build_parent_context,
    format_traceparent,
)

CAPTURE_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_MAX_PAYLOAD_LENGTH = 16_000
_MAX_LINK_COUNT = 128
_TEMPLATE_CACHE_SIZE = 4096


def _derive_traceparent(base_traceparent: str, run_id: str, span_key: str) -> str:
    """Return the traceparent of the span that `span_key` identifies in a run, given any other in the same trace.

    `span_key` is the `repr` of a tuple, without its parentheses. Journals store the result, so it must never change.
    """
    span_id = blake2b(f"('{base_traceparent[3:35]}', {run_id!r}, ({span_key}))".encode(), digest_size=8).hexdigest()
    return f"{base_traceparent[:36]}{span_id}{base_traceparent[52:]}"


# The records of one commit share their time, and formatting a float costs as much as the hash.
_format_time = functools.lru_cache(maxsize=1024, typed=True)(repr)


def _derive_run_traceparent(run: RunState) -> str:
    return _derive_traceparent(run.entry_event.trace, run.id, f"'run', {_format_time(run.entry_event.time)}")


def _derive_event_traceparent(base_traceparent: str, run_id: str, event: records.Envelope) -> str:
    """Return the traceparent of the entry event `event`. That its id is derived marks the run as traced."""
    return _derive_traceparent(base_traceparent, run_id, f"'send', {event.id}, {_format_time(event.time)}")


def _derive_attempt_traceparent(delivery: Delivery, attempt: int) -> str:
    run = delivery.run
    span_key = f"'process', {delivery.id}, {attempt}, {_format_time(run.entry_event.time)}"
    return _derive_traceparent(run.entry_event.trace, run.id, span_key)


def _build_messaging_attributes(topic: str, operation: str) -> dict[str, str | int]:
    return {
        "messaging.system": "raybus",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": topic,
    }


def _build_tenant_attributes(run: RunState) -> dict[str, str | int]:
    attributes: dict[str, str | int] = {"raybus.priority": run.priority}
    return attributes if run.tenant is None else attributes | {"raybus.tenant": run.tenant}


def _build_usage_attributes(usage: ModelUsage) -> dict[str, str | int]:
    """The names are not those of the GenAI conventions, which a backend would add to the spans of the requests."""
    attributes: dict[str, str | int] = {
        "raybus.usage.input_tokens": usage.input_tokens,
        "raybus.usage.output_tokens": usage.output_tokens,
        "raybus.usage.cached_tokens": usage.cached_tokens,
        "raybus.usage.request_count": usage.request_count,
    }
    return attributes if usage.unpriced_count else attributes | {"raybus.usage.cost": format_cost(usage.cost)}


@functools.lru_cache(_TEMPLATE_CACHE_SIZE)
def _get_send_template(topic: str) -> SpanTemplate:
    return SpanTemplate(f"send {topic}", SpanKind.PRODUCER, _build_messaging_attributes(topic, "send"))


@functools.lru_cache(_TEMPLATE_CACHE_SIZE)
def _get_process_template(
    operation: str, topic: str, agent_name: str, handler_name: str, attempt_number: int, outcome: str
) -> SpanTemplate:
    """Return the template of an attempt's span. `handler_name` is empty for an internal agent."""
    attributes = _build_messaging_attributes(topic, "process")
    attributes["raybus.attempt"] = attempt_number
    attributes["raybus.outcome"] = outcome
    if handler_name:
        attributes["messaging.consumer.group.name"] = attributes["gen_ai.agent.name"] = agent_name
        attributes["gen_ai.operation.name"] = "invoke_agent"
        attributes["raybus.handler"] = handler_name
    return SpanTemplate(f"{operation} {topic}", SpanKind.CONSUMER, attributes)


@functools.lru_cache(_TEMPLATE_CACHE_SIZE)
def _get_run_template(operation: str, app_name: str, status: str) -> SpanTemplate:
    attributes = {"gen_ai.operation.name": "invoke_workflow", "gen_ai.workflow.name": app_name, "raybus.status": status}
    return SpanTemplate(f"{operation} {app_name}", SpanKind.INTERNAL, attributes)


def is_run_traced(run: RunState) -> bool:
    """Return whether `run` started with tracing on and was sampled. Any other run only propagates its traceparent."""
    if run.is_traced is None:
        entry_event, trace = run.entry_event, run.entry_event.trace
        run.is_traced = bool(
            trace and int(trace[53:55], 16) & 1 and trace == _derive_event_traceparent(trace, run.id, entry_event)
        )
    return run.is_traced


def derive_trace_context(delivery: Delivery) -> str:
    """Return the traceparent for the spans that the handler creates in the current attempt of `delivery`."""
    if not is_run_traced(delivery.run):
        return delivery.event.trace
    delivery.traceparent = _derive_attempt_traceparent(delivery, delivery.attempt)
    return delivery.traceparent


class SpanBuilder:
    """Buffers the spans of the app `app_name` in `pending`, and emits them to `provider`."""

    def __init__(self, provider: TracerProvider, tracer: Tracer, app_name: str) -> None:
        self.provider = provider
        self.pending: list[PendingSpan] = []
        self._app_name = app_name
        self._run_span_name = f"invoke_workflow {app_name}"
        self._get_random_bits = Random().getrandbits  # Seeded by the OS, whatever seed user code sets.
        capture_mode = os.environ.get(CAPTURE_CONTENT_VARIABLE, "").lower()
        self._should_capture_payloads = capture_mode in ("true", "span_only", "span_and_event")
        self.emitter = SpanEmitter(provider, tracer, captures_content=self._should_capture_payloads)
        self._start_records: dict[str, records.RunStarted | records.RunRetried] = {}

    @classmethod
    def from_provider(cls, provider: TracerProvider, app_name: str) -> "SpanBuilder | None":
        """Return a builder for `provider`, or `None` if the SDK is disabled."""
        tracer = provider.get_tracer(INSTRUMENTATION_SCOPE)
        return cls(provider, tracer, app_name) if isinstance(tracer, Tracer) else None

    def start_trace(self, record: records.RunStarted) -> bool:
        """Assign a trace to the new run of `record`, under its caller's span if any. Return whether it is sampled."""
        event = record.event
        caller_traceparent = record.trace = event.trace
        trace_id = int(caller_traceparent[3:35], 16) if caller_traceparent else self._get_random_bits(128) or 1
        context = build_parent_context(caller_traceparent)
        sampling_result = self.provider.sampler.should_sample(context, trace_id, self._run_span_name)
        is_sampled = sampling_result.decision is Decision.RECORD_AND_SAMPLE
        event.trace = _derive_event_traceparent(
            format_traceparent(trace_id, 1, is_sampled) + caller_traceparent[TRACEPARENT_LENGTH:], record.run, event
        )
        return is_sampled

    def set_event_traces(self, run: RunState, record: records.RunRecord, ended_attempt: Attempt | None) -> None:
        """Set `Envelope.trace` on the events of `record`, before it is applied."""
        if isinstance(record, records.EventsReplayed) or not is_run_traced(run):
            return
        for event in _list_output_events(record):
            if not event.alias:
                event.trace = (
                    self._generate_send_traceparent(run)
                    if _has_send_span(event)
                    else _derive_cause_traceparent(run, record, ended_attempt)
                )

    def _generate_send_traceparent(self, run: RunState) -> str:
        entry_trace = run.entry_event.trace
        return f"{entry_trace[:36]}{(self._get_random_bits(64) or 1).to_bytes(8).hex()}{entry_trace[52:]}"

    def observe_completion(self, run: RunState, record: records.DeliveryCompleted, attempt: Attempt) -> None:
        """Do the work of `set_event_traces` and `observe_record` in one pass, for a `record` that ends only `attempt`.

        `run` must be traced, and `record` not yet applied.
        """
        traceparent = self._add_process_span(run, attempt)
        for event in record.events:
            if event.alias:
                continue
            if _has_send_span(event):
                event.trace = self._generate_send_traceparent(run)
                self._add_send_span(run, event, traceparent)
            else:
                event.trace = traceparent

    def observe_start(self, run: RunState, record: records.RunStarted) -> None:
        """Buffer the span of the entry event of `run`, after `record` has been applied."""
        if is_run_traced(run):
            self._start_records[run.id] = record
            if not record.event.alias and _has_send_span(record.event):
                self._add_send_span(run, record.event, _derive_run_traceparent(run))

    def observe_record(
        self, run: RunState, record: records.RunRecord, ended_attempt: Attempt | None, aborted_attempts: list[Attempt]
    ) -> None:
        """Buffer the spans that end with `record`, which is not a `RunStarted`, after it has been applied."""
        if not is_run_traced(run):
            return
        cause_traceparent = self._add_process_span(run, ended_attempt) if ended_attempt else ""
        for attempt in aborted_attempts:
            self._add_process_span(run, attempt)
        if not isinstance(record, records.EventsReplayed):
            for event in _list_output_events(record):
                if not event.alias and _has_send_span(event):
                    self._add_send_span(run, event, cause_traceparent or _derive_cause_traceparent(run, record, None))
        if isinstance(record, records.RunRetried) and record.status == RUNNING:
            self._start_records[run.id] = record
        elif (
            isinstance(record, records.RunStatusChanged)
            and record.status in TERMINAL_STATUSES
            and (start_record := self._start_records.pop(run.id, None))
        ):
            self._add_run_span(run, start_record, record)

    def _add_send_span(self, run: RunState, event: records.Envelope, parent: str) -> None:
        attributes: dict[str, str | int] = {
            "messaging.message.id": format_event_id(run.id, event.id),
            "messaging.message.conversation_id": run.session,
            "raybus.run": run.id,
            "messaging.message.body.size": len(strip_metadata(event.payload)),
        }
        if self._should_capture_payloads:
            attributes["raybus.payload"] = truncate_middle(
                strip_metadata(event.payload).decode(errors="replace"), _MAX_PAYLOAD_LENGTH
            )
        time = event.time
        self.pending.append(PendingSpan(_get_send_template(event.topic), event.trace, parent, time, time, attributes))

    def _add_process_span(self, run: RunState, attempt: Attempt) -> str:
        """Buffer the span of `attempt`, and return its traceparent."""
        delivery = attempt.delivery
        event, target = delivery.event, delivery.target
        attributes: dict[str, str | int] = {
            "messaging.message.id": format_event_id(run.id, event.alias or event.id),
            "messaging.message.conversation_id": run.session,
            "raybus.run": run.id,
        }
        if run.tenant or run.priority:
            attributes |= _build_tenant_attributes(run)
        handler_name = ""
        if not is_internal_agent(target.agent.name):
            attributes["gen_ai.conversation.id"], handler_name = run.session, target.handler.name
        operation = (
            "delay" if target.kind is TargetKind.TIMER else "relay" if target.address == OUTBOX_ADDRESS else "process"
        )
        parent = event.trace
        links: tuple[str, ...] = ()
        if parts := delivery.parts:
            ask = run.scopes.get(event.scope)
            parent = ask.question.trace if ask else _derive_run_traceparent(run)
            attributes["messaging.batch.message_count"] = len(parts)
            links = tuple(part.event.trace for part in parts[:_MAX_LINK_COUNT] if part.event.trace)
        pending_span = PendingSpan(
            _get_process_template(
                operation, event.topic, target.agent.name, handler_name, attempt.number, attempt.outcome
            ),
            (attempt.was_leased and delivery.traceparent) or _derive_attempt_traceparent(delivery, attempt.number),
            parent or _derive_run_traceparent(run),
            attempt.start_time,
            attempt.end_time,
            attributes,
            attempt.failure,
            links,
        )
        self.pending.append(pending_span)
        return pending_span.traceparent

    def _add_run_span(
        self, run: RunState, start_record: records.RunStarted | records.RunRetried, record: records.RunStatusChanged
    ) -> None:
        """Buffer the span of `run`. A retried run has emitted its span already, so the retry gets a child span."""
        traceparent, operation = _derive_run_traceparent(run), "invoke_workflow"
        if isinstance(start_record, records.RunStarted):
            parent = start_record.trace
        else:
            parent, operation = traceparent, "retry"
            traceparent = _derive_traceparent(parent, run.id, f"'retry', {start_record.token!r}")
        attributes: dict[str, str | int] = {
            "gen_ai.conversation.id": run.session,
            "raybus.run": run.id,
            "raybus.steps": record.steps,
            "raybus.tokens": record.tokens,
        }
        if run.tenant or run.priority:
            attributes |= _build_tenant_attributes(run)
        if run.usage:
            attributes |= _build_usage_attributes(sum(run.usage.values(), ModelUsage()))
        failure = None
        if record.status == "failed":
            dead_letters = (run.dead_letters[dead_letter_id] for dead_letter_id in run.retryable_deliveries)
            failure = summarize_failure(next(entry for entry in dead_letters if not entry.is_observer))
        template = _get_run_template(operation, self._app_name, record.status)
        self.pending.append(
            PendingSpan(template, traceparent, parent, start_record.time, record.time, attributes, failure)
        )

    def emit_pending_spans(self) -> None:
        """Queue the buffered spans for export, and clear the buffer."""
        pending_spans, self.pending = self.pending, []
        self.emitter.emit_spans(pending_spans)


def _has_send_span(event: records.Envelope) -> bool:
    return not (event.flags & records.FLAG_DEFERRED or event.topic == RUN_ENDED_TOPIC)


def _list_output_events(record: records.RunRecord) -> list[records.Envelope]:
    return [record.event] if isinstance(record, records.AskStarted) else getattr(record, "events", [])


def _derive_cause_traceparent(run: RunState, record: records.RunRecord, ended_attempt: Attempt | None) -> str:
    """Return the traceparent of the span that caused the events of `record`."""
    if ended_attempt is not None:
        return _derive_attempt_traceparent(ended_attempt.delivery, ended_attempt.number)
    if isinstance(record, records.AskStarted):
        asker = run.get_delivery(record.delivery)
        return _derive_attempt_traceparent(asker, asker.attempt)
    return (
        run.scopes[record.scope].question.trace
        if isinstance(record, records.AskFailed)
        else _derive_run_traceparent(run)
    )
