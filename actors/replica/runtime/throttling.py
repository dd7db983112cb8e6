"""Implements `ctx.throttle`.

A permit counts from its grant. One that its turn can use only later is renewed, so that calls do not bunch up.
"""

from typing import NamedTuple

from msgspec.structs import replace

from raybus.actors.protocol.rates import RateGrant
from raybus.actors.protocol.wire import AcquireRatePermit, SetTurnThrottled
from raybus.actors.replica.runtime.turn_runtime import TurnRuntime
from raybus.actors.validation import require_int, require_key

_MAX_SLOT_WAIT_SECONDS = 0.0005
_MAX_ROUND_TRIP_SECONDS = 0.02
"""Beyond the time in the rate's queue. A longer one means that the permit may have reached a paused replica."""
_MAX_RENEWAL_COUNT = 3
"""Guarantees progress if every round trip outlasts the rate's window."""


class _ReceivedGrant(NamedTuple):
    grant: RateGrant
    usable_until: float
    """The monotonic time after which the permit needs a renewal."""


async def wait_for_rate(runtime: TurnRuntime, name: str, n: int) -> None:
    runtime.check_callable()
    turn, scheduler = runtime.turn, runtime.scheduler
    request = AcquireRatePermit(
        0, require_key("The name of a rate", name), require_int("n", n), runtime.request.session,
        runtime.request.tenant, runtime.request.priority,
    )  # fmt: skip
    scheduler.timeouts.pause(turn)
    try:
        # The first request keeps the slot, so a rate with free units does not let further turns start.
        if (await runtime.client.call(0, request, RateGrant)).permit_id:
            return
        request.wait = True
        grant, usable_until = await scheduler.wait_without_slot(turn, _wait_in_queue(runtime, request))
        for _ in range(_MAX_RENEWAL_COUNT):
            if runtime.client.clock.monotonic() <= usable_until:
                break
            grant, usable_until = await _request_permit(runtime, replace(request, renews=grant.permit_id))
            if not grant.queued_seconds:
                break
    finally:
        scheduler.timeouts.resume(turn)
        if runtime.reservation_tracker is not None:
            runtime.reservation_tracker.on_change()


async def _request_permit(runtime: TurnRuntime, request: AcquireRatePermit) -> _ReceivedGrant:
    sent_at = runtime.client.clock.monotonic()
    grant = await runtime.client.call(0, request, RateGrant)
    slot_deadline = runtime.client.clock.monotonic() + _MAX_SLOT_WAIT_SECONDS
    return _ReceivedGrant(grant, min(slot_deadline, sent_at + grant.queued_seconds + _MAX_ROUND_TRIP_SECONDS))


async def _wait_in_queue(runtime: TurnRuntime, request: AcquireRatePermit) -> _ReceivedGrant:
    lease = runtime.request.lease
    runtime.throttled_task_count += 1
    if runtime.throttled_task_count == 1:
        runtime.turn.send(SetTurnThrottled(lease, request.name))
    try:
        return await _request_permit(runtime, request)
    finally:
        runtime.throttled_task_count -= 1
        if not runtime.throttled_task_count:
            runtime.turn.send(SetTurnThrottled(lease, None))
