"""Accounts for the turns that wait for a rate: they hold no slot, pause deadlines and count towards backpressure."""

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import leases
from raybus.actors.broker.execution.deadlines import DeadlineTracker
from raybus.actors.broker.state.model import Lease, RateWait

_RATE_CALL_ID = -1
"""The key of a wait for a rate in `Lease.pending_calls`. A replica's call ids are positive."""


def set_turn_throttled(context: BrokerContext, deadlines: DeadlineTracker, lease: Lease, rate: str | None) -> None:
    """Register that the turn of `lease` waits for `rate` or, if that is `None`, no longer waits."""
    if lease.rate_wait is not None:
        leases.end_call(lease, _RATE_CALL_ID)
        lease.rate_wait.end()
    if rate is None:
        return
    deliveries = list(lease.members or [lease.delivery])
    mailbox = context.mailboxes[lease.delivery.target.agent_name]

    def end_wait() -> None:
        lease.rate_wait = None
        for delivery in deliveries:
            mailbox.update_throttled(delivery, -1)
            deadlines.end_pause(delivery)

    lease.rate_wait = RateWait(rate, end_wait)
    leases.begin_call(lease, _RATE_CALL_ID, 0)
    for delivery in deliveries:
        mailbox.update_throttled(delivery, 1)
        deadlines.begin_pause(delivery)
