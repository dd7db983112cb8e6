"""The wait graph: what each delivery waits for, and whether a run can make progress."""

from enum import Enum, auto

from raybus.actors.broker.state.model import (
    BLOCKED,
    BUFFERED,
    DEFERRED,
    LEASED,
    SCHEDULED,
    SUSPENDED,
    AskScope,
    Delivery,
    Lease,
    RunState,
)


class RunActivity(Enum):
    """What a run needs in order to make progress."""

    ACTIVE = auto()
    """Nothing: one of its turns is ready, running or in backoff."""
    BLOCKED = auto()
    """Another run in its session has to make progress first."""
    AWAITING_EXTERNAL = auto()
    """A timer or a human."""
    QUIESCENT = auto()
    """A decision of the broker: firing a join, or rejecting a token reservation."""


def list_awaited_asks(delivery: Delivery) -> list[AskScope]:
    """Return the asks that the turn of `delivery` waits for."""
    if delivery.state is SUSPENDED:
        return [scope for scope in (delivery.asks or {}).values() if scope.is_open]
    return [awaited for awaited in (delivery.pending_calls or {}).values() if isinstance(awaited, AskScope)]


def classify_run_activity(run: RunState) -> RunActivity:
    """Return what `run` needs in order to make progress."""
    if run.budget is not None and not all(_is_waiting(lease.delivery) for lease in run.budget.holders):
        return RunActivity.ACTIVE  # Without a scan of all the turns that wait for those reservations.
    blocked_deliveries = []
    for delivery in reversed(run.open_deliveries.values()):
        queue = delivery.session_queue if delivery.state is BLOCKED else None
        queue_head = delivery if queue is None else next(iter(queue.active))
        if not _is_waiting(queue_head):
            return RunActivity.ACTIVE if queue_head.run is run else RunActivity.BLOCKED
        if queue_head.run is not run:
            blocked_deliveries.append(delivery)
    if blocked_deliveries:
        return _classify_blocked_run(run, blocked_deliveries)
    return RunActivity.AWAITING_EXTERNAL if run.scheduled_deliveries else RunActivity.QUIESCENT


def _classify_blocked_run(run: RunState, stack: list[Delivery]) -> RunActivity:
    """Traverse the wait graph from the deliveries in `stack`, which are queued behind other runs.

    Such a delivery is still going to run, unless the other run in turn waits for `run` to become quiescent.
    """
    awaits_external, awaits_quiescence = bool(run.scheduled_deliveries), False
    visited: set[object] = {run}
    while stack:
        delivery = stack.pop()
        if delivery in visited:
            continue
        visited.add(delivery)
        state, queue, delivery_run = delivery.state, delivery.session_queue, delivery.run
        if state is BLOCKED and queue is not None:
            if queue not in visited:
                visited.add(queue)
                stack += queue.active
        elif state is SCHEDULED:
            awaits_external = True
        elif state not in (BUFFERED, DEFERRED) and not _is_waiting(delivery):
            return RunActivity.BLOCKED
        elif asks := list_awaited_asks(delivery):
            stack += (member for scope in asks for member in scope.members.values())
        elif delivery_run is run:  # A join input or a reservation, which waits for all other work in its run.
            awaits_quiescence = True
        elif delivery_run not in visited:
            visited.add(delivery_run)
            stack += (*delivery_run.open_deliveries.values(), *delivery_run.scheduled_deliveries.values())
    if awaits_external:
        return RunActivity.AWAITING_EXTERNAL
    return RunActivity.QUIESCENT if awaits_quiescence else RunActivity.BLOCKED


def _is_waiting(delivery: Delivery) -> bool:
    """Return whether the turn of `delivery` cannot continue before the broker answers one of its calls."""
    lease = delivery.lease
    if lease is None:
        return delivery.state is SUSPENDED
    if not lease.pending_calls or lease.budget_wait_count or lease.rate_wait or delivery.state is not LEASED:
        return False
    return not (delivery.run.has_pending_reservations and _can_spend_tokens(lease))


def _can_spend_tokens(lease: Lease) -> bool:
    """Return whether a task of the turn has reserved tokens and is running, or has been sent all that it awaits."""
    if lease.granted_count > lease.blocked_count:
        return True
    pending_call_ids = (lease.pending_calls or {}).keys()
    return lease.blocked_count > 0 and any(map(pending_call_ids.isdisjoint, lease.blocking_calls))
