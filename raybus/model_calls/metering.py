"""Usage, budgets, rates, streaming and provider retries for model requests.

This module imports no agent framework and records no step, so every framework's adapter can use it.
"""

import asyncio
import logging
import math
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from raybus.actors.agents.context import Context
from raybus.actors.backoff import compute_backoff
from raybus.actors.protocol.usage import ModelUsage, UsageReport
from raybus.actors.replica.runtime.checkpoints import Checkpoint
from raybus.actors.replica.runtime.pricing import build_priced_report
from raybus.actors.replica.runtime.spending import MeteredRequest

T = TypeVar("T")

log = logging.getLogger("raybus")

BYTES_PER_TOKEN = 4
"""The ratio by which tokens are estimated."""
DEFAULT_OUTPUT_TOKENS = 1000
"""Tokens reserved for a response when the request sets no maximum."""
INITIAL_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 8.0
MAX_RETRY_AFTER_SECONDS = 60.0
"""A provider that asks for a longer delay gets no retry."""
_ESTIMATE_REPORT_RATIO = 1.05
"""The growth after which the estimate of a streaming request is reported again."""


@dataclass
class RequestPolicy:
    """The settings and streaming state that the model requests of one agent run share."""

    ctx: Context
    rate: str | None
    max_attempts: int
    has_streamed_text: bool = False
    """Whether an earlier response streamed text, which the next response is separated from."""
    checkpoint: Checkpoint | None = None
    """Keeps the streamed text of the current response, in case the run is cancelled."""
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    """The turn's event loop."""


class RequestUsage:
    """What one sending of a request to `model` has used: the provider's figures, or else an estimate."""

    def __init__(self, model: str, provider: str) -> None:
        """`provider` is an id that `genai-prices` knows, such as `openai`, or else empty."""
        self._model = "".join(filter(str.isprintable, model))
        self._provider = provider
        self.report: UsageReport | None = None
        """`None` if the request got no response."""

    def set_tokens(
        self, input_tokens: int, output_tokens: int, cached_tokens: int = 0, details: Mapping[str, int] | None = None
    ) -> None:
        """Set the figures of the response. `input_tokens` includes `cached_tokens`. See `build_priced_report`."""
        self.report = self.build_report(input_tokens, output_tokens, min(cached_tokens, input_tokens), details)

    def build_report(
        self, input_tokens: int, output_tokens: int, cached_tokens: int = 0, details: Mapping[str, int] | None = None
    ) -> UsageReport:
        """Return the priced report of one request with these figures."""
        usage = ModelUsage(self._model, input_tokens, output_tokens, cached_tokens, request_count=1)
        return build_priced_report(usage, self._provider, details)


@dataclass
class _RequestInFlight:
    request: MeteredRequest
    usage: RequestUsage
    input_tokens: int
    output_tokens: float = 0
    reported_tokens: float = 0

    def build_estimate(self) -> UsageReport:
        self.reported_tokens = self.input_tokens + self.output_tokens
        return self.usage.build_report(self.input_tokens, math.ceil(self.output_tokens))


class RequestMeter:
    """Throttles, counts, streams and retries one model request, which may be sent several times."""

    def __init__(self, policy: RequestPolicy, *, streams_text: bool) -> None:
        self._policy = policy
        self._streams_text = streams_text
        self._has_streamed_text = False
        self._queued_seconds = 0.0
        self._in_flight: _RequestInFlight | None = None

    @asynccontextmanager
    async def admit_request(
        self, model: str, provider: str, input_tokens: int, max_output_tokens: int | None
    ) -> AsyncIterator[RequestUsage]:
        """Wait for the budgets and the rate, then let the block send the request, of about `input_tokens`, once.

        The block calls `set_tokens` on the yielded usage, which is spent however the block ends.
        """
        policy, usage, loop = self._policy, RequestUsage(model, provider), asyncio.get_running_loop()
        self.retract_text()
        queued_at, is_sent = loop.time(), False
        in_flight = self._in_flight = _RequestInFlight(MeteredRequest(policy.ctx), usage, input_tokens)
        output_tokens = DEFAULT_OUTPUT_TOKENS if max_output_tokens is None else max_output_tokens
        admission = self._wait_for_capacity(in_flight, output_tokens)
        try:
            if loop is policy.loop:
                await admission
            else:  # A synchronous tool runs an agent on a loop of its own.
                await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(admission, policy.loop))
            self._queued_seconds += loop.time() - queued_at
            is_sent = True
            in_flight.request.update_estimate(in_flight.build_estimate())
            yield usage
        except asyncio.CancelledError:
            usage.report = usage.report or in_flight.build_estimate()
            raise
        finally:
            in_flight.request.finish((usage.report or usage.build_report(0, 0)) if is_sent else None)

    def count_output(self, text: str) -> None:
        """Add a piece of the response, of any kind, to the estimate that counts if the turn is cancelled or lost."""
        in_flight = self._in_flight
        assert in_flight is not None
        in_flight.output_tokens += len(text.encode(errors="replace")) / BYTES_PER_TOKEN
        if in_flight.input_tokens + in_flight.output_tokens > in_flight.reported_tokens * _ESTIMATE_REPORT_RATIO:
            in_flight.request.update_estimate(in_flight.build_estimate())

    async def _wait_for_capacity(self, in_flight: _RequestInFlight, max_output_tokens: int) -> None:
        await in_flight.request.reserve(in_flight.usage.build_report(in_flight.input_tokens, max_output_tokens))
        if self._policy.rate is not None:
            await self._policy.ctx.throttle(self._policy.rate)
        await in_flight.request.start(in_flight.build_estimate())

    async def send_with_retries(
        self,
        model_name: str,
        send_request: Callable[[float | None], Awaitable[T]],
        get_retry_delay: Callable[[Exception, int], float | None],
        timeout: float | None = None,
    ) -> T:
        """Call `send_request` until it succeeds, at most `max_attempts` times, and raise its last error otherwise.

        `get_retry_delay(error, attempt)` returns the seconds before the next attempt, or None for a permanent error.
        `timeout` is in seconds, and covers all attempts and delays but no wait for the budget or the rate.
        `send_request` gets the remaining part of it, and enforces it.
        """
        loop, attempt = asyncio.get_running_loop(), 0
        deadline = loop.time() + (math.inf if timeout is None else timeout)
        remaining_seconds = timeout
        while True:
            attempt += 1
            try:
                response = await send_request(remaining_seconds)
            except Exception as error:
                self.retract_text()
                delay = get_retry_delay(error, attempt)
                available_seconds = deadline + self._queued_seconds - loop.time()
                if delay is None or delay >= available_seconds or attempt >= self._policy.max_attempts:
                    raise
                log.warning("Retrying the request to %s in %.1f s after %r", model_name, delay, error)
                remaining_seconds = None if timeout is None else available_seconds - delay
            else:
                return response
            await asyncio.sleep(delay)

    def stream_text(self, text: str) -> None:
        """Send a piece of the response's text to the run's readers."""
        if text and self._streams_text:
            needs_separator = self._policy.has_streamed_text and not self._has_streamed_text
            stream = self._policy.ctx.stream if self._policy.checkpoint is None else self._policy.checkpoint.stream_text
            stream(f"\n\n{text}" if needs_separator else text)
            self._has_streamed_text = True

    def retract_text(self) -> None:
        """Retract the text of a response that failed or was rejected."""
        if self._has_streamed_text:
            self._policy.ctx.retract()
            if self._policy.checkpoint is not None:
                self._policy.checkpoint.discard_text()
            self._has_streamed_text = False

    def accept_text(self) -> None:
        """Mark the streamed text as final, so that the next response is separated from it."""
        self._policy.has_streamed_text |= self._has_streamed_text


def stream_complete_text(policy: RequestPolicy, text: str) -> None:
    """Stream the text of a response that has already ended."""
    meter = RequestMeter(policy, streams_text=True)
    meter.stream_text(text)
    meter.accept_text()


def compute_retry_delay(attempt: int, retry_after: float | None) -> float | None:
    """Return the seconds to wait after a transient error in `attempt` (from 1), or None if that is too long."""
    if retry_after is not None:
        return max(retry_after, 0) if retry_after <= MAX_RETRY_AFTER_SECONDS else None
    delay_seconds = compute_backoff(
        attempt - 1, initial_seconds=INITIAL_BACKOFF_SECONDS, max_seconds=MAX_BACKOFF_SECONDS
    )
    return delay_seconds * random.uniform(0.75, 1)
