"""Intercepts a broker's records, and derives spans and metrics from them."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from itertools import chain

import msgspec

from raybus.actors import tracing
from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.state.model import CLOSED, Delivery, RunState
from raybus.actors.broker.state.projection import RunProjection
from raybus.actors.broker.state.routing import RoutingTable
from raybus.actors.broker.telemetry.attempts import (
    COMMITTED,
    build_attempt,
    find_ended_attempt,
    list_abortable_attempts,
)
from raybus.actors.broker.telemetry.metrics import BrokerMetrics
from raybus.actors.broker.telemetry.spans import SpanBuilder, derive_trace_context, is_run_traced
from raybus.actors.errors import JournalError
from raybus.actors.journal.interface import EXPORT_WATERMARK_CELL
from raybus.actors.protocol.records import CellsUpdated, DeliveryCompleted, RunRecord, RunStarted, RunStatusChanged

_EXPORT_INTERVAL_SECONDS = 2.0
_MAX_RECOVERED_RUNS = 20_000
"""The number of recent runs that a new broker scans for those that ended with unexported spans."""


class TelemetryInterceptor:
    """The `RecordInterceptor` that feeds the process's OpenTelemetry providers."""

    def __init__(self, context: BrokerContext) -> None:
        """Install the interceptor in `context`, which must have recovered and flushed all its records."""
        app_name, provider, meter = context.routing.plan.app, tracing.get_sdk_tracer_provider(), tracing.get_sdk_meter()
        self._context = context
        self._spans = SpanBuilder.from_provider(provider, app_name) if provider else None
        self._metrics = BrokerMetrics(meter, app_name) if meter else None
        self._emitted_at = self._export_watermark = 0.0
        self._recover_spans()
        context.interceptor = self

    def get_trace_context(self, delivery: Delivery) -> str:
        """Return the traceparent for the spans that the handler of `delivery` creates."""
        return derive_trace_context(delivery) if self._spans else delivery.event.trace

    def apply_record(self, record: RunRecord) -> RunState:
        """Apply the new `record` to the broker's projection, and return its run."""
        projection, uptime = self._context.projection, self._context.uptime
        if type(record) is DeliveryCompleted:
            run = projection.runs[record.run]
            delivery = run.get_delivery(record.delivery)
            # The most frequent record. Without asks it aborts no other attempt, and it has no tokens or dead letter.
            if not delivery.asks:
                attempt = build_attempt(delivery, record.time, uptime, COMMITTED)
                if self._metrics:
                    self._metrics.observe_attempt(attempt)
                if self._spans and is_run_traced(run):
                    self._spans.observe_completion(run, record, attempt)
                return projection.apply_record(record)
        return self._apply_and_observe(projection, record, uptime)

    def _apply_and_observe(self, projection: RunProjection, record: RunRecord, uptime: float) -> RunState:
        """Apply `record` to `projection`. `uptime` is zero for a record that is replayed from the journal."""
        spans = self._spans
        if isinstance(record, RunStarted):
            is_sampled = spans.start_trace(record) if spans and uptime else None
            run = projection.apply_record(record)
            run.is_traced = is_sampled
            if spans:
                spans.observe_start(run, record)
            return run
        run = projection.runs[record.run]
        if not (self._metrics or is_run_traced(run)):
            return projection.apply_record(record)
        if (run.tenant or run.priority) and self._metrics and uptime and isinstance(record, RunStatusChanged):
            self._metrics.observe_status(run, record)
        ended_attempt = find_ended_attempt(run, record, uptime)
        abortable_attempts = list_abortable_attempts(run, record, ended_attempt, uptime)
        if spans and uptime:
            spans.set_event_traces(run, record, ended_attempt)
        run = projection.apply_record(record)
        aborted_attempts = [
            attempt
            for attempt in abortable_attempts
            if attempt.delivery.state is CLOSED or attempt.delivery.is_finalizing
        ]
        if spans:
            spans.observe_record(run, record, ended_attempt, aborted_attempts)
        if self._metrics and uptime:
            attempts = aborted_attempts if ended_attempt is None else [ended_attempt, *aborted_attempts]
            self._metrics.observe_record(run, record, attempts)
        return run

    def _recover_spans(self) -> None:
        """Replay the open and recently ended runs, to rebuild the spans that the previous broker may not have sent."""
        if not (spans := self._spans):
            return
        journal = self._context.journal
        cell = journal.get_cell(EXPORT_WATERMARK_CELL, "", "")
        watermark: float = msgspec.msgpack.decode(cell) if cell else 0.0
        recent_rows = journal.list_runs(limit=_MAX_RECOVERED_RUNS)
        unexported_run_ids = (row.id for row in recent_rows if row.ended is not None and row.ended > watermark)
        histories: Iterable[Iterable[RunRecord]] = chain(
            [journal.iter_live_records()], map(journal.list_records, unexported_run_ids)
        )
        for records in histories:
            projection = RunProjection(RoutingTable(self._context.routing.plan))
            for record in records:
                span_count = len(spans.pending)
                self._apply_and_observe(projection, record, uptime=0)
                if record.time <= watermark:
                    del spans.pending[span_count:]
        spans.emitter.reserve_capacity(len(spans.pending))

    def on_journal_synced(self) -> None:
        """Emit the buffered metrics and spans, now that their records are durable."""
        if self._metrics:
            self._metrics.flush_metrics(self._context.mailboxes)
        if self._spans and (self._spans.pending or not self._emitted_at):
            self._spans.emit_pending_spans()
            self._emitted_at = self._context.now

    async def _export_spans(self, timeout: float | None) -> CellsUpdated | None:
        """Export the emitted spans within `timeout` seconds. Return the new watermark's record, if there is one."""
        emitted_at = self._emitted_at
        if self._spans is None or emitted_at == self._export_watermark:
            return None
        if not await tracing.flush_provider(self._spans.provider, timeout):
            return None
        return CellsUpdated("", emitted_at, EXPORT_WATERMARK_CELL, {"": msgspec.msgpack.encode(emitted_at)})

    async def run_export_loop(self, wake_broker: Callable[[], None]) -> None:
        """Export spans periodically until cancelled, and call `wake_broker` to commit each new watermark."""
        while self._spans:
            await asyncio.sleep(_EXPORT_INTERVAL_SECONDS)
            if record := await self._export_spans(None):
                self._context.append_record(record)
                self._export_watermark = record.time
                wake_broker()

    async def close(self) -> None:
        """Reset the mailbox depths, export the remaining spans, and try to commit the final watermark."""
        if self._metrics:
            self._metrics.flush_metrics({})
        self._export_watermark = 0.0  # The last watermark may not have been committed.
        if record := await self._export_spans(tracing.FLUSH_TIMEOUT_SECONDS):
            with contextlib.suppress(JournalError, TimeoutError):
                async with asyncio.timeout(tracing.FLUSH_TIMEOUT_SECONDS):
                    self._context.journal.rollback()
                    self._context.journal.write([record])
                    await self._context.journal.sync()
