"""The OpenTelemetry helpers that every process uses. OpenTelemetry is imported only when it is in use.

A killed process never exports its spans, so replicas create none. The broker derives each span's id, sends it with the
turn as the parent of the user's spans, and creates the span itself once the outcome is journaled.
"""

import asyncio
import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.metrics import Meter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import SpanContext

INSTRUMENTATION_SCOPE = "raybus"
FLUSH_TIMEOUT_SECONDS = 2.0
"""How long a shutdown waits for the collector."""

TRACEPARENT_LENGTH = 55
"""An event's `trace` starts with a traceparent. An external trace id may follow, which is only propagated."""

_modules = sys.modules


def format_traceparent(trace_id: int, span_id: int, flags: int) -> str:
    return f"00-{trace_id:032x}-{span_id:016x}-{flags:02x}"


def get_current_traceparent() -> str:
    """Return the traceparent of the span that the calling code is in, if any."""
    if (trace := _modules.get("opentelemetry.trace")) is None:
        return ""
    try:
        span = trace.get_current_span()
    except AttributeError:  # Another thread is still importing it.
        return ""
    if span is trace.INVALID_SPAN or not (span_context := span.get_span_context()).is_valid:
        return ""
    return format_traceparent(span_context.trace_id, span_context.span_id, span_context.trace_flags)


def parse_traceparent(parent: str) -> "SpanContext":
    """Read a traceparent that `format_traceparent` wrote."""
    from opentelemetry.trace import SpanContext, TraceFlags

    return SpanContext(int(parent[3:35], 16), int(parent[36:52], 16), True, TraceFlags(int(parent[53:55], 16)))


class _ContextApi:
    """The parts of OpenTelemetry that each traced turn needs. An import statement costs more than their use."""

    def __init__(self) -> None:
        from opentelemetry import context, trace

        class ParentSpan(trace.NonRecordingSpan):
            """A span that parses its `traceparent` on first use, which most turns never make."""

            def __init__(self, traceparent: str) -> None:
                self._traceparent = traceparent

            @functools.cached_property
            def _context(self) -> "SpanContext":  # type: ignore[override]
                return parse_traceparent(self._traceparent)

            def get_span_context(self) -> "SpanContext":
                return self._context

        self.attach, self.detach = context.attach, context.detach
        self.context_class, self.span_class = context.Context, ParentSpan
        (self.span_key,) = trace.set_span_in_context(trace.INVALID_SPAN, context.Context())


_get_context_api = functools.cache(_ContextApi)


def build_parent_context(parent: str) -> "Context":
    """Return a context that holds only the span with the traceparent `parent`, or no span if that is empty."""
    api = _get_context_api()
    return api.context_class({api.span_key: api.span_class(parent)} if parent else {})


def attach_parent(parent: str) -> Callable[[], None]:
    """Make the span `parent` the current one, and return the function that restores the previous one."""
    api = _get_context_api()
    return functools.partial(api.detach, api.attach(build_parent_context(parent)))


def get_sdk_tracer_provider() -> "TracerProvider | None":
    """Return this process's provider, if it is the SDK's: no other takes ids that were chosen beforehand."""
    if "opentelemetry.sdk.trace" not in _modules:
        return None
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import get_tracer_provider

    provider = get_tracer_provider()
    return provider if isinstance(provider, TracerProvider) else None


def get_sdk_meter() -> "Meter | None":
    """Return raybus's meter, if this process has set the SDK's provider."""
    if "opentelemetry.sdk.metrics" not in _modules:
        return None
    from opentelemetry.metrics import get_meter_provider
    from opentelemetry.sdk.metrics import MeterProvider

    provider = get_meter_provider()
    return provider.get_meter(INSTRUMENTATION_SCOPE) if isinstance(provider, MeterProvider) else None


def count_restart(child: str, supervisor: str) -> None:
    if meter := get_sdk_meter():
        counter = meter.create_counter("raybus.restarts", "{restart}", "Children that their supervisor restarted.")
        counter.add(1, {"raybus.child": child, "raybus.supervisor": supervisor})


async def flush_provider(provider: Any, timeout: float | None = FLUSH_TIMEOUT_SECONDS) -> bool:
    """Export the provider's buffered data, and return whether that finished within `timeout` seconds.

    The SDK ignores its own timeout, so it runs in a daemon thread.
    """
    loop, flushed = asyncio.get_running_loop(), asyncio.Event()
    is_complete = False

    def run_flush() -> None:
        nonlocal is_complete
        try:
            is_complete = provider.force_flush() is not False
        finally:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(flushed.set)

    threading.Thread(target=run_flush, name="raybus-flush", daemon=True).start()
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(flushed.wait(), timeout)
    return is_complete
