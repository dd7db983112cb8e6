"""Implements `ctx.spend` and `ctx.reserve`, and the accounting of model requests for the adapters of frameworks."""

from decimal import Decimal
from functools import partial
from typing import cast

from msgspec.structs import replace

from raybus.actors.agents.context import Context
from raybus.actors.protocol.usage import ModelUsage, UsageReport
from raybus.actors.protocol.wire import RecordTokenUsage, ReserveTokens, StartModelRequest
from raybus.actors.replica.runtime.frames import StepFrame
from raybus.actors.replica.runtime.pricing import build_priced_report
from raybus.actors.replica.runtime.token_reservations import ReservationTracker
from raybus.actors.replica.runtime.turn_runtime import TurnRuntime
from raybus.actors.validation import require_cost, require_int, require_model_name

_MAX_TOKENS = 2**40


def spend_tokens(
    runtime: TurnRuntime,
    tokens: int,
    cost: float | Decimal | None,
    model: str | None,
    output_tokens: int,
    cached_tokens: int,
) -> None:
    """Implement `ctx.spend`."""
    report = _build_report(tokens, cost, model, output_tokens, cached_tokens)
    is_empty = not tokens and cost is None and model is None  # It only releases a reservation.
    _record_spending(runtime, None if is_empty else report)


async def reserve_tokens(runtime: TurnRuntime, tokens: int, cost: float | Decimal | None, model: str | None) -> None:
    """Implement `ctx.reserve`. The tokens are priced as output, which is the dearest kind."""
    await _reserve(runtime, _build_report(tokens, cost, model, tokens, 0), is_for_request=False)


class MeteredRequest:
    """One sending of a model request in the turn of `ctx`. Call `reserve`, `start` and, in any case, `finish`."""

    def __init__(self, ctx: Context) -> None:
        self._runtime = cast(TurnRuntime, ctx._runtime)
        self._reservation_call = 0
        self._start_message: StartModelRequest | None = None

    async def reserve(self, quote: UsageReport) -> None:
        """Wait until the run's limits and the tenant's budget cover `quote`, the most that the request can use."""
        self._reservation_call = await _reserve(self._runtime, quote, is_for_request=True)

    async def start(self, estimate: UsageReport) -> None:
        """Journal the request, which is sent next. From now on it counts as `estimate` if the turn is lost."""
        self._runtime.check_callable()
        turn = self._runtime.turn
        if not turn.is_finished:  # Otherwise it is in a `once` that has outlived its lease.
            self._start_message = StartModelRequest(turn.request.lease, 0, self._reservation_call, estimate)
            await turn.call(self._start_message)

    def update_estimate(self, estimate: UsageReport) -> None:
        """From any thread: state what the request has used so far."""
        if self._start_message is not None:
            step = self._runtime.get_current_frame().get_active_frame().prefix
            lease, tokens = self._start_message.lease, estimate.usage.amount.tokens
            call = self._start_message.call
            self._runtime.send(RecordTokenUsage(lease, tokens, call, step, estimate, is_estimate=True))

    def finish(self, report: UsageReport | None) -> None:
        """From any thread: count `report`, which is `None` if nothing was sent, and release the reservation."""
        _record_spending(self._runtime, report, 0 if self._start_message is None else self._start_message.call)


def _build_report(
    tokens: int, cost: float | Decimal | None, model: str | None, output_tokens: int, cached_tokens: int
) -> UsageReport:
    tokens = require_int("tokens", tokens, minimum=0, maximum=_MAX_TOKENS)
    output_tokens = require_int("output_tokens", output_tokens, minimum=0, maximum=tokens)
    cached_tokens = require_int("cached_tokens", cached_tokens, minimum=0, maximum=tokens - output_tokens)
    model = "" if model is None else require_model_name(model)
    usage = ModelUsage(model, tokens - output_tokens, output_tokens, cached_tokens, request_count=1)
    if cost is None:
        return build_priced_report(usage)
    return UsageReport(replace(usage, cost=require_cost("cost", cost)), has_explicit_cost=True)


def _record_spending(runtime: TurnRuntime, report: UsageReport | None, request_call: int = 0) -> None:
    frame = runtime.get_current_frame().get_active_frame()
    reservation_calls: list[int] = []
    if runtime.reservation_tracker is not None:
        reservation_calls, names = runtime.reservation_tracker.release()
        frame.reservations += names
        runtime.run_on_loop(runtime.reservation_tracker.on_change)
    runtime.run_on_loop(partial(_send_usage, frame, report, tuple(reservation_calls), request_call))


def _send_usage(
    frame: StepFrame, report: UsageReport | None, reservation_calls: tuple[int, ...], request_call: int
) -> None:
    tokens = 0 if report is None else report.usage.input_tokens + report.usage.output_tokens
    frame.tokens += tokens
    request = frame.turn.request
    # Sent even if the turn has ended, since the provider charges for it all the same.
    frame.turn.connection.send(
        RecordTokenUsage(
            request.lease, frame.tokens if frame.prefix else tokens, request_call, frame.prefix, report,
            reservation_calls, False, request.run, request.tenant,
        )
    )  # fmt: skip


async def _reserve(runtime: TurnRuntime, quote: UsageReport, *, is_for_request: bool) -> int:
    """Reserve `quote` for the current task. Return the id of the call, or zero if no reservation is needed."""
    runtime.check_callable()
    request = ReserveTokens(runtime.request.lease, 0, quote, is_for_request)
    frame, turn = runtime.get_current_frame(), runtime.turn
    name = f"{frame.prefix}reserve#{frame.count_occurrence('reserve')}"
    # A `once` that has outlived its lease cannot reserve, and is not cut off for that.
    if runtime.is_observer or turn.is_finished or (runtime.replay is not None and name in runtime.replay.reservations):
        return 0
    try:
        await runtime.wait_for_broker(turn.call(request))
    except BaseException:
        turn.cancel_call(request.call, is_reservation=True)
        raise
    runtime.reservation_tracker = runtime.reservation_tracker or ReservationTracker(
        turn, runtime.waiting_tasks, runtime.client.clock
    )
    runtime.reservation_tracker.add(request.call, name)
    return request.call
