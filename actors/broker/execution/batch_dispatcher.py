"""Dispatches the mailbox of an agent that has a batch handler.

A batch is one lease, so it takes one slot. Its first delivery starts as an ordinary turn, which loads the state, and
the others join that lease. A batch of one therefore is an ordinary turn, and only such a turn is ever charged with the
failure of a call.
"""

import math
from collections.abc import Callable, Iterable

from msgspec.structs import astuple
from zlib_ng.zlib_ng import crc32

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import leases
from raybus.actors.broker.execution.tenant_budgets import TenantBudgets
from raybus.actors.broker.hooks import FailureCause
from raybus.actors.broker.state.agent_runtime import AgentRuntime
from raybus.actors.broker.state.model import WITHHELD, Delivery, Lease, ReplicaState
from raybus.actors.broker.state.open_batches import MAX_BATCH_PAYLOAD_BYTES, OpenBatch, can_share_call
from raybus.actors.broker.state.payload_store import load_event
from raybus.actors.protocol.metadata import strip_metadata
from raybus.actors.protocol.run_status import RUNNING
from raybus.actors.protocol.state_deltas import decode_reference
from raybus.actors.protocol.wire import StartBatch, StartTurn


class BatchDispatcher:
    """Gathers deliveries into batches while a replica has a free slot, and starts those that are full or due."""

    def __init__(
        self,
        context: BrokerContext,
        budgets: TenantBudgets,
        start_turn: Callable[[Delivery, ReplicaState], int],
        reject_delivery: Callable[[Delivery, FailureCause], None],
    ) -> None:
        """`start_turn` starts an ordinary turn, unless a limit forbids it, and returns the bytes sent."""
        self._context = context
        self._budgets = budgets
        self._start_turn = start_turn
        self._reject_delivery = reject_delivery

    def dispatch_mailbox(self, agent: AgentRuntime, *, is_draining: bool) -> float:
        """Fill the replicas of `agent`. Return the UTC time of the next dispatch that needs no new message."""
        context, mailbox, batches = self._context, agent.mailbox, agent.open_batches
        assert batches is not None
        while context.deliveries.extended_queues:
            target, queue = context.deliveries.extended_queues.popitem()[0]
            if (owner := context.agents.get(target.agent_name)) and owner.open_batches:
                owner.open_batches.recount_successors(target, queue)
        if mailbox.depth:  # Any number of sessions can have a batch, so the mailbox decides which is next.
            for delivery in batches.pop_stateful_deliveries(context.now):
                if delivery.state is WITHHELD:
                    context.deliveries.enqueue_delivery(delivery)
        sent_bytes, replicas = 0, _list_free_replicas(agent)
        while replicas:
            if sent_bytes > MAX_BATCH_PAYLOAD_BYTES:
                return 0
            must_flush = is_draining or batches.delivery_count >= mailbox.agent.mailbox
            if batch := batches.pop_batch(math.inf if must_flush else context.now, has_backlog=bool(mailbox.depth)):
                sent_bytes += self._start_batch(agent, batch, replicas, is_draining)
            elif not mailbox.depth:
                return batches.next_due
            elif (delivery := mailbox.pop()).target.max_batch_size and can_share_call(delivery):
                if not self._defer_for_budget(delivery):
                    context.deliveries.mark_withheld(delivery)
                    batches.add_delivery(delivery, context.now)
                continue
            else:
                sent_bytes += self._start_turn(delivery, _select_replica(replicas, delivery))
            replicas = _list_free_replicas(agent)
        return math.inf

    def _is_budgeted(self, delivery: Delivery) -> bool:
        return self._context.routing.plan.budget is not None and delivery.target.counts_as_step

    def _defer_for_budget(self, delivery: Delivery) -> bool:
        return self._is_budgeted(delivery) and self._budgets.defer_turn(delivery)

    def _start_batch(
        self, agent: AgentRuntime, batch: OpenBatch, replicas: list[ReplicaState], is_draining: bool
    ) -> int:
        """Start the deliveries of `batch` that are still open, on one of `replicas`. Return the bytes sent."""
        lease, sent_bytes, state_digest = None, 0, b""
        turns: list[StartTurn] = []
        for delivery in batch.deliveries:
            if delivery.state is not WITHHELD:
                continue
            if lease is None:
                sent_bytes += self._start_turn(delivery, _select_replica(replicas, delivery))
                if not is_draining and (lease := delivery.lease) and batch.target.is_stateful:
                    state_digest = _get_state_digest(delivery.input_state or agent.pool.default_state)
            elif self._defer_for_budget(delivery):
                continue
            elif cause := self._add_to_lease(lease, delivery, state_digest, turns):
                self._reject_delivery(delivery, cause)
            else:
                sent_bytes += len(delivery.event.payload)
        if lease is None:
            return sent_bytes
        payload_bytes = sum(len(delivery.event.payload) for delivery in batch.deliveries)
        for queue in dict.fromkeys(member.session_queue for member in lease.members or [lease.delivery]):
            if queue is None or not queue.waiting or any(active.lease is not lease for active in queue.active):
                continue
            for delivery in batch.iter_successors(queue):
                if (
                    len(turns) + 1 >= batch.max_size
                    or payload_bytes >= MAX_BATCH_PAYLOAD_BYTES
                    or (self._is_budgeted(delivery) and not self._budgets.has_recent_figures(delivery))
                    or self._add_to_lease(lease, delivery, state_digest, turns)
                ):
                    break
                payload_bytes += len(delivery.event.payload)
                sent_bytes += len(delivery.event.payload)
        if turns:
            _replace_start_message(lease, turns)
        return sent_bytes

    def _add_to_lease(
        self, lease: Lease, delivery: Delivery, state_digest: bytes, turns: list[StartTurn]
    ) -> FailureCause | None:
        """Add `delivery` to `lease` and its request to `turns`, or return the limit violation that prevents it."""
        context, run, target, event = self._context, delivery.run, delivery.target, load_event(delivery.event)
        checksum = 0
        if target.counts_as_step:
            checksum = crc32(state_digest, crc32(strip_metadata(event.payload), target.checksum_seed))
            checksum = crc32(event.topic.encode(), checksum) or 1
            if cause := context.policy.check_turn_limits(delivery, checksum):
                return cause
            if context.routing.plan.budget and (cause := self._budgets.check_turn(delivery)):
                return cause
            if run.status != RUNNING:
                context.dirty_runs[run] = None
        context.deliveries.mark_leased(delivery, checksum)
        leases.join_lease(lease, delivery)
        if event.trace:
            context.get_trace_context(delivery)  # Starts the span of this attempt.
        limits = run.limits
        turns.append(
            StartTurn(
                lease.id, target.handler.name, run.id, run.session, event, delivery.attempt, delivery.timeout,
                limits.max_bytes, limits.max_hops, delivery=delivery.id,
            )
        )  # fmt: skip
        return None


def _list_free_replicas(agent: AgentRuntime) -> list[ReplicaState]:
    return [
        replica
        for replica in agent.pool.replicas
        if replica.active_lease_count < replica.prefetch_limit
        and not replica.is_saturated
        and replica is not agent.pool.isolation_replica
    ]


def _select_replica(replicas: Iterable[ReplicaState], delivery: Delivery) -> ReplicaState:
    """Return the replica that has cached the state for `delivery`, or else the least loaded one."""
    session = delivery.run.session if delivery.target.is_stateful else None
    return min(replicas, key=lambda replica: (session not in replica.cached_versions, replica.active_lease_count))


def _get_state_digest(stored_state: bytes) -> bytes:
    """Return the bytes that represent `stored_state` in a turn's checksum."""
    version = decode_reference(stored_state)
    return strip_metadata(stored_state) if version is None else version.checksum.to_bytes(4)


def _replace_start_message(lease: Lease, turns: list[StartTurn]) -> None:
    """Extend the unsent `StartTurn` of `lease` with `turns`. The batch gets the shortest of their timeouts."""
    send_buffer = lease.replica.peer.send_buffer
    first_turn = send_buffer[-1]
    assert type(first_turn) is StartTurn and first_turn.lease == lease.id
    first_turn.timeout = min(filter(None, (turn.timeout for turn in (first_turn, *turns))), default=None)
    send_buffer[-1] = batch = StartBatch(*astuple(first_turn))
    batch.other_turns = turns
