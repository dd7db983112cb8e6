"""Commits the turns of a batch, or splits a failed batch until each failure belongs to one turn."""

import logging
from collections.abc import Callable
from typing import Any

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import leases, turn_reports
from raybus.actors.broker.state.model import WITHHELD, Delivery, Lease, SessionQueue
from raybus.actors.protocol.wire import CompleteBatch, CompleteTurn, FailTurn

log = logging.getLogger("raybus")


def complete_batch(context: BrokerContext, lease: Lease, report: CompleteBatch) -> None:
    """Commit or fail each turn of the batch, in order. All records go into one journal transaction."""
    members, replica, tracker = lease.members or [], lease.replica, context.deliveries
    open_members = dict.fromkeys(leases.end_batch_lease(context, lease))
    if lease.delivery.target.is_stateful:
        if len(open_members) < len(members):  # The state includes the changes of a cancelled turn.
            tracker.release_deliveries(open_members)
            return
        last_report = report.turn_reports[-1]
        assert isinstance(last_report, CompleteTurn)
        last_report.state, last_report.state_summary = report.state, report.state_summary
        last_report.state_blobs = report.state_blobs
    # The session queues in which a turn of this batch has to run again, and therefore the later ones too.
    stalled_queues: set[SessionQueue | None] = set()
    for delivery, turn_report in zip(members, report.turn_reports, strict=True):
        if delivery not in open_members:
            continue
        queue, is_complete = delivery.session_queue, isinstance(turn_report, CompleteTurn)
        if queue is not None and delivery not in queue.active and (queue in stalled_queues or not is_complete):
            tracker.release_deliveries([delivery])
        else:
            leases.start_lease(lease.id, delivery, replica, 0, delivery.leased_at)
            turn_reports.REPORT_HANDLERS[type(turn_report)](context, replica.leases[lease.id], turn_report)
        if delivery.session_queue is not None:
            stalled_queues.add(queue)


def fail_turn_or_batch(context: BrokerContext, lease: Lease, report: FailTurn) -> None:
    """Fail a turn. A batch runs again in halves or, since each failure then costs a timeout, as separate turns."""
    if lease.members is None:
        turn_reports.fail_turn(context, lease, report)
        return
    target, members = lease.delivery.target, leases.end_batch_lease(context, lease)
    batches = context.agents[target.agent_name].open_batches
    assert batches is not None
    if (target, report.reason) not in batches.logged_failures:
        batches.logged_failures.add((target, report.reason))
        log.warning(
            "%s failed on a batch of %d events (%s), which runs again in smaller batches. Further splits for this "
            "reason are not logged. %s",
            target.address, len(lease.members), report.reason, report.detail,
        )  # fmt: skip
    for delivery in members:
        delivery.split_size = 1 if report.reason == "timeout" else (len(members) + 1) // 2
    context.deliveries.release_deliveries(members, withhold=True)
    if unblocked_members := [delivery for delivery in members if delivery.state is WITHHELD]:
        batches.add_split(unblocked_members)


def dissolve_batch(context: BrokerContext, lease: Lease) -> list[Delivery]:
    """End a batch that may have crashed or blocked its replica. Return its deliveries, which now run separately."""
    members = leases.end_batch_lease(context, lease)
    for delivery in members:
        delivery.split_size = 1
    context.deliveries.release_deliveries(members)
    return members


REPORT_HANDLERS: dict[type, Callable[[BrokerContext, Lease, Any], None]] = {
    **turn_reports.REPORT_HANDLERS,
    CompleteBatch: complete_batch,
    FailTurn: fail_turn_or_batch,
}
"""The handlers of all reports, whether their lease has one turn or a batch."""
