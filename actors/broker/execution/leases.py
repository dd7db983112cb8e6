"""The lifecycle of leases. No other module creates or ends one, or changes a replica's lease counts.

A lease is active while its turn has no pending call to the broker. Only active leases count towards `prefetch_limit`.
"""

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import token_budget
from raybus.actors.broker.state.model import CLOSED, LEASED, READY, AskScope, Delivery, Lease, ReplicaState
from raybus.actors.protocol.addresses import OUTBOX_AGENT
from raybus.actors.protocol.records import ProgressRecorded, RetryScheduled
from raybus.actors.protocol.run_status import CANCELLED
from raybus.actors.protocol.wire import CancelTurn, TurnCallResult


def start_lease(lease_id: int, delivery: Delivery, replica: ReplicaState, state_bytes: int, uptime: float) -> None:
    """Lease `delivery` to `replica`. `state_bytes` is the size of the agent state that is sent with it."""
    delivery.lease = replica.leases[lease_id] = Lease(lease_id, delivery, replica, state_bytes)
    delivery.leased_at = uptime
    replica.active_lease_count += 1


def add_input_bytes(lease: Lease, size_bytes: int) -> None:
    """Count `size_bytes` of input for a `lease` that is about to be sent."""
    lease.input_bytes += size_bytes
    lease.replica.active_input_bytes += size_bytes


def end_lease(context: BrokerContext, lease: Lease, *, is_lost: bool = False) -> None:
    """Detach `lease` from its delivery and its replica, and release its tokens. The delivery's state is unchanged.

    `is_lost` means that the turn may have spent more than it has reported.
    """
    delivery, replica = lease.delivery, lease.replica
    del replica.leases[lease.id]
    delivery.lease = None
    if not lease.pending_calls:
        replica.active_lease_count -= 1
        replica.active_input_bytes -= lease.input_bytes
    elif lease.rate_wait is not None:
        lease.rate_wait.end()
    if lease.reservations or delivery.run.open_charges:
        token_budget.release_lease(context, lease, is_lost=is_lost)


def join_lease(lease: Lease, delivery: Delivery) -> None:
    """Add `delivery` to the batch of `lease`, which is about to be sent."""
    first = lease.delivery
    if lease.members is None:
        lease.members = [first]
    lease.members.append(delivery)
    delivery.lease, delivery.leased_at, delivery.input_state = lease, first.leased_at, first.input_state
    add_input_bytes(lease, len(delivery.event.payload))


def end_batch_lease(context: BrokerContext, lease: Lease) -> list[Delivery]:
    """End the `lease` of a batch, and return its open deliveries. Their states are unchanged."""
    members = [member for member in lease.members or () if member.lease is lease]
    for member in members:
        member.lease = None
    end_lease(context, lease)
    return [member for member in members if member.state is not CLOSED]


def revoke_closed_delivery(context: BrokerContext, delivery: Delivery) -> None:
    """Like `revoke_lease`, but a batch goes on without `delivery` or, if it has state, runs again without it."""
    lease = delivery.lease
    if lease is None or lease.members is None:
        revoke_lease(context, delivery)
        return
    remaining = next((member for member in lease.members if member.lease is lease and member is not delivery), None)
    if remaining is None or delivery.target.is_stateful:
        lease.replica.peer.send_buffer.append(CancelTurn(lease.id))
        context.deliveries.release_deliveries(end_batch_lease(context, lease))
    else:
        lease.delivery, delivery.lease = remaining, None


def revoke_lease(context: BrokerContext, delivery: Delivery, *, is_interrupt: bool = False) -> None:
    """End the lease of `delivery`, if it has one, and have the replica cancel the turn.

    A running `once` is cancelled too if its run is, unless `is_interrupt` is set.
    """
    if (lease := delivery.lease) is not None:
        cancels_once_steps = delivery.run.status == CANCELLED and not is_interrupt
        lease.replica.peer.send_buffer.append(CancelTurn(lease.id, cancels_once_steps))
        is_aborted = delivery.state is CLOSED and delivery.run.status != CANCELLED
        end_lease(context, lease, is_lost=is_aborted and lease.has_running_reservation)


def requeue_delivery(context: BrokerContext, lease: Lease, *, is_started: bool) -> None:
    """End `lease` and make its delivery ready again, without counting a failure. A started turn uses up its attempt."""
    if lease.members is not None:
        context.deliveries.release_deliveries(end_batch_lease(context, lease))
        return
    end_lease(context, lease, is_lost=True)
    delivery = lease.delivery
    if delivery.state is CLOSED:
        return
    if is_started:
        context.commit(
            RetryScheduled(
                delivery.run.id,
                context.now,
                delivery.id,
                turn_checksum=delivery.turn_checksum,
                attempt_seconds=measure_attempt(context, delivery),
            )
        )
    else:
        context.deliveries.enqueue_delivery(delivery)
        if delivery.state is READY:
            context.mailboxes[delivery.target.agent_name].refund(delivery)


def mark_exclusive(lease: Lease) -> None:
    """Register that the turn of `lease` is the only one running on its replica."""
    lease.replica.exclusive_lease_id = lease.id


def begin_call(lease: Lease, call_id: int, awaited: AskScope | int) -> None:
    """Register that the turn of `lease` waits for an ask or for a number of tokens."""
    if not lease.pending_calls:
        lease.pending_calls = {}
        replica = lease.replica
        replica.active_lease_count -= 1
        replica.active_input_bytes -= lease.input_bytes
        if replica.exclusive_lease_id == lease.id:
            replica.exclusive_lease_id = 0
    lease.pending_calls[call_id] = awaited


def end_call(lease: Lease, call_id: int) -> None:
    """Remove the call `call_id` of `lease`, if it is pending."""
    if lease.pending_calls and lease.pending_calls.pop(call_id, None) is not None and not lease.pending_calls:
        lease.replica.active_lease_count += 1
        lease.replica.active_input_bytes += lease.input_bytes


def complete_call(lease: Lease, result: TurnCallResult) -> None:
    """End a pending call of `lease`, and send its `result` to the replica."""
    end_call(lease, result.call)
    lease.replica.peer.send_buffer.append(result)


def measure_attempt(context: BrokerContext, delivery: Delivery) -> float | None:
    """Return the `attempt_seconds` of a record for `delivery`."""
    return context.uptime - delivery.leased_at if delivery.state is LEASED else None


def record_turn_start(context: BrokerContext, delivery: Delivery) -> None:
    """Journal that a leased turn has started, so that it still counts as a step after a broker crash.

    A delivery to the outbox is not a step and does not stream, so it needs no such record.
    """
    if delivery.state is LEASED and not delivery.is_start_recorded and delivery.target.agent_name != OUTBOX_AGENT:
        context.commit(
            ProgressRecorded(
                delivery.run.id,
                context.now,
                delivery.id,
                turn_checksum=delivery.turn_checksum,
                attempt_seconds=measure_attempt(context, delivery),
            )
        )


def record_callee_starts(context: BrokerContext, asker: Delivery) -> None:
    """Call `record_turn_start` for the turns within the open asks of `asker`, which its end is about to abort."""
    stack = [asker]
    while stack:
        for scope in (stack.pop().asks or {}).values():
            if scope.is_open:
                for member in scope.members.values():
                    record_turn_start(context, member)
                    stack.append(member)
