"""Dispatches ready deliveries to replicas."""

import math
from collections.abc import Sequence

import msgspec
from zlib_ng.zlib_ng import crc32

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import agent_states, cancellation, dead_letters, forks, joins, reruns
from raybus.actors.broker.execution.batch_dispatcher import BatchDispatcher
from raybus.actors.broker.execution.leases import add_input_bytes, record_turn_start, start_lease
from raybus.actors.broker.execution.tenant_budgets import TenantBudgets
from raybus.actors.broker.hooks import FailureCause
from raybus.actors.broker.state.agent_runtime import AgentRuntime, ReplicaPool
from raybus.actors.broker.state.mailbox import Mailbox
from raybus.actors.broker.state.model import WITHHELD, AskScope, Delivery, PendingViolation, ReplicaState
from raybus.actors.broker.state.payload_store import MIN_HELD_BYTES, load_event, load_payload
from raybus.actors.errors import JournalError, JournalUnavailable
from raybus.actors.journal.interface import STATE_CELL
from raybus.actors.journal.state_versions import resolve_state
from raybus.actors.protocol.addresses import OUTBOX_AGENT, format_event_id
from raybus.actors.protocol.metadata import strip_metadata
from raybus.actors.protocol.records import RunOrigin
from raybus.actors.protocol.run_status import RUNNING
from raybus.actors.protocol.size_limits import ITEM_OVERHEAD_BYTES, describe_excess
from raybus.actors.protocol.state_deltas import decode_reference
from raybus.actors.protocol.wire import EarlierAsk, StartTurn

_MAX_BATCH_BYTES = 16 * 2**20
"""The bytes that one pass sends to a replica, so that a slow replica shows as congested before it is sent more."""
_AFFINITY_EXTRA_TURNS = 4
"""A replica that has a turn's state may have this many turns more than 1.5 times an even share."""

_TurnState = tuple[bytes | None, bytes, int, int, bool]
"""`StartTurn.state`, the state's part of the turn's checksum, its size in bytes, `cached_lease` and `accepts_delta`."""
_NO_STATE: _TurnState = (None, b"", 0, 0, False)


class Dispatcher:
    """Moves deliveries from mailboxes to replicas, subject to prefetch limits and to the supervision policy."""

    def __init__(self, context: BrokerContext, budgets: TenantBudgets) -> None:
        self._context = context
        self._budgets = budgets
        self._last_lease_id = 0
        self.is_draining = False
        """While set, the only steps that start are those within an ask."""
        self.has_pending_work = False
        """Whether the last `dispatch_ready` stopped at `_MAX_BATCH_BYTES`."""
        self.batch_due_at = math.inf
        """The UTC time at which a partial batch of a batch handler is due."""
        self._batch_dispatcher = BatchDispatcher(context, budgets, self._dispatch_delivery, self._reject_delivery)

    def dispatch_ready(self) -> None:
        """Fill the replicas up to their prefetch limits. All committed agent states must be flushed to the journal."""
        self.has_pending_work, self.batch_due_at = False, math.inf
        for agent in self._context.agents.values():
            pool = agent.pool
            if agent.open_batches is not None:
                self._dispatch_batches(agent)
            elif agent.mailbox.depth or pool.isolation_groups or pool.isolation_replica:
                self._dispatch_mailbox(agent.mailbox, pool)

    def _dispatch_batches(self, agent: AgentRuntime) -> None:
        if agent.pool.isolation_groups or agent.pool.isolation_replica:
            self._dispatch_isolation_groups(agent.pool)
        due_at = self._batch_dispatcher.dispatch_mailbox(agent, is_draining=self.is_draining)
        self.batch_due_at = min(self.batch_due_at, due_at)
        self.has_pending_work |= not due_at
        self._drop_overflow(agent.mailbox)

    def _dispatch_mailbox(self, mailbox: Mailbox, pool: ReplicaPool) -> None:
        replicas = pool.replicas
        if pool.isolation_groups or pool.isolation_replica:
            self._dispatch_isolation_groups(pool)
            replicas = [replica for replica in replicas if replica is not pool.isolation_replica]
        if len(replicas) == 1:
            self._dispatch_to_replica(mailbox, replicas[0], mailbox.depth)
        else:
            # Least loaded first, each up to an even share. A replica that is served moves to the back, to break ties.
            replicas_by_load = sorted(replicas, key=lambda replica: replica.active_lease_count)
            total_load = mailbox.depth + sum(replica.active_lease_count for replica in replicas)
            even_share = -(-total_load // max(1, len(replicas)))
            cache_holders = [replica for replica in replicas if replica.cached_versions]
            for target_load in (even_share, even_share + mailbox.depth):
                for replica in replicas_by_load:
                    if (
                        mailbox.depth
                        and not self.has_pending_work
                        and self._dispatch_to_replica(
                            mailbox, replica, target_load - replica.active_lease_count, cache_holders, even_share
                        )
                    ):
                        pool.replicas.remove(replica)
                        pool.replicas.append(replica)
        if mailbox.depth:
            if self._context.routing.plan.shards > 1:
                self._dispatch_new_flows(mailbox, replicas)
            self._drop_overflow(mailbox)

    def _dispatch_new_flows(self, mailbox: Mailbox, replicas: list[ReplicaState]) -> None:
        """Send the first turn of a tenant or a priority beyond the prefetch limit.

        The turns of this shard may be queued in a replica behind those of other shards, and free no slot for long.
        """
        while replicas and mailbox.is_new_flow_next and not self.has_pending_work:
            replica = min(replicas, key=lambda replica: replica.active_lease_count - replica.prefetch_limit)
            if replica.is_saturated or replica.active_lease_count >= 2 * replica.prefetch_limit:
                return
            self._dispatch_delivery(mailbox.pop(), replica)

    def _drop_overflow(self, mailbox: Mailbox) -> None:
        while mailbox.agent.overflow == "drop_oldest" and mailbox.is_overflowing and not self.has_pending_work:
            self._drop_oldest(mailbox)

    def _drop_oldest(self, mailbox: Mailbox) -> None:
        detail = (
            f"The mailbox of {mailbox.agent.name} was full (mailbox={mailbox.agent.mailbox}), so its oldest event was "
            'dropped. Raise mailbox= or replicas=, or choose overflow="block".'
        )
        delivery = mailbox.pop_oldest()
        self._context.deliveries.mark_withheld(delivery)
        dead_letters.dead_letter_delivery(self._context, delivery, FailureCause("overflow", detail))

    def _dispatch_to_replica(
        self,
        mailbox: Mailbox,
        replica: ReplicaState,
        max_turn_count: int,
        cache_holders: Sequence[ReplicaState] = (),
        even_share: int = 0,
    ) -> bool:
        """Start up to `max_turn_count` turns on `replica`. Return whether any started.

        A turn goes instead to the one of `cache_holders` that has its state, unless that is far above `even_share`.
        """
        initial_count = replica.active_lease_count
        lease_limit = 0 if replica.is_saturated else min(replica.prefetch_limit, initial_count + max_turn_count)
        sent_bytes = 0
        while mailbox.depth and replica.active_lease_count < lease_limit:
            if sent_bytes > _MAX_BATCH_BYTES:
                self.has_pending_work = True
                break
            delivery = mailbox.pop()
            holder = _find_cache_holder(delivery, cache_holders, even_share) if cache_holders else None
            sent_bytes += self._dispatch_delivery(delivery, holder or replica)
        return replica.active_lease_count > initial_count

    def _dispatch_isolation_groups(self, pool: ReplicaPool) -> None:
        """Reserve a replica, and send it the next group of crash candidates whenever it has no active lease."""
        if pool.isolation_replica is None:
            pool.isolation_replica = next((replica for replica in pool.replicas if replica.prefetch_limit), None)
        if (replica := pool.isolation_replica) is None:
            return
        send_buffer = replica.peer.send_buffer
        while pool.isolation_groups and not replica.active_lease_count and replica.prefetch_limit:
            initial_length = len(send_buffer)
            for delivery in pool.isolation_groups.popleft():
                if delivery.state is WITHHELD:
                    self._dispatch_delivery(delivery, replica)
            if len(send_buffer) == initial_length + 1:
                # Other shards also dispatch to this replica, so only the replica can enforce exclusivity.
                send_buffer[-1].is_exclusive = True
        if not replica.active_lease_count:
            pool.isolation_replica = None

    def _dispatch_delivery(self, delivery: Delivery, replica: ReplicaState) -> int:
        """Start the turn of a dequeued `delivery`, unless a limit forbids it. Return the bytes sent."""
        context, run, target, event = self._context, delivery.run, delivery.target, delivery.event
        if run.fork is not None and not forks.admit_delivery(context, run.fork, delivery):
            return 0
        has_extra_input = delivery.parts or delivery.step_records or delivery.asks
        if has_extra_input and (excess := _check_input_size(delivery)):
            self._reject_delivery(delivery, FailureCause("size", excess))
            return 0
        if type(event.payload) is not bytes:
            event = load_event(event)
        if not target.is_stateful:
            agent_state, state_digest, state_bytes, cached_lease, accepts_delta = _NO_STATE
        elif turn_state := self._load_state(delivery, replica):
            agent_state, state_digest, state_bytes, cached_lease, accepts_delta = turn_state
        else:
            return 0
        step_records, joined_events, checksum = delivery.step_records, None, 0
        if target.counts_as_step and not delivery.is_finalizing:
            if self.is_draining and delivery.scope is None:
                context.deliveries.mark_withheld(delivery)
                return 0
            if delivery.parts:
                joined_events = [load_event(part.event) for part in delivery.parts]
                checksum = target.checksum_seed
                for joined_event in joined_events:
                    checksum = crc32(strip_metadata(joined_event.payload), checksum)
            else:
                checksum = crc32(strip_metadata(event.payload), target.checksum_seed)
            checksum = crc32(state_digest + event.topic.encode(), checksum) or 1
            cause = joins.check_missing_inputs(delivery) if joined_events else None
            cause = cause or context.policy.check_turn_limits(delivery, checksum)
            if context.routing.plan.budget and not cause:
                if self._budgets.defer_turn(delivery):
                    return 0
                cause = self._budgets.check_turn(delivery)
            if cause:
                self._reject_delivery(delivery, cause)
                return 0
            if run.status != RUNNING:
                context.dirty_runs[run] = None
        elif target.agent_name == OUTBOX_AGENT:
            step_records = {OUTBOX_AGENT: _encode_spawn_context(delivery)}
        self._last_lease_id = lease_id = self._last_lease_id + 1
        context.deliveries.mark_leased(delivery, checksum)
        start_lease(lease_id, delivery, replica, state_bytes, context.uptime)
        limits = run.limits
        replica.peer.send_buffer.append(
            StartTurn(
                lease_id, target.handler.name, run.id, run.session, event, delivery.attempt,
                target.agent.timeout or limits.timeout, limits.max_bytes, limits.max_hops, agent_state, joined_events,
                step_records and dict(step_records), delivery.crash_exposure_count > 0,
                event.trace and context.get_trace_context(delivery), delivery.id, run.journal_format,
                _list_earlier_asks(delivery.asks) if delivery.asks else None, delivery.waived_keys, False,
                cached_lease, accepts_delta, run.tenant, run.priority, context.routing.plan.record_arguments,
            )
        )  # fmt: skip
        if run.fork is not None:
            forks.add_source_turn(run.fork, delivery.target.address, replica.peer.send_buffer[-1])
        if delivery.is_finalizing:
            cancellation.convert_to_finalization(replica.peer.send_buffer[-1], delivery)
        input_bytes = delivery.measure_input_bytes() if joined_events or step_records else len(event.payload)
        if input_bytes >= MIN_HELD_BYTES and delivery.lease is not None:
            add_input_bytes(delivery.lease, input_bytes)
        return input_bytes + (0 if cached_lease else state_bytes)

    def _load_state(self, delivery: Delivery, replica: ReplicaState) -> _TurnState | None:
        """Return the state for `delivery`. If it is corrupt, dead-letter `delivery`, so that other sessions go on."""
        journal, session, agent_name = self._context.journal, delivery.run.session, delivery.target.agent_name
        pool = self._context.agents[agent_name].pool
        try:
            state = journal.get_cell(STATE_CELL, session, agent_name)
            delivery.input_state = state or b""
            if delivery.prior_commit:
                state = reruns.get_input_state(delivery.prior_commit, state)
            if not (state and (version := decode_reference(state))):
                return state, strip_metadata(state or pool.default_state), len(state or b""), 0, False
            cached_lease = agent_states.claim_cached_state(pool.replicas, replica, session, state)
            state = None if cached_lease else resolve_state(journal, session, agent_name, state)
        except JournalUnavailable:
            raise
        except JournalError as error:
            detail = f"{agent_name} cannot load its state in session {session!r}. {error}"
            self._reject_delivery(delivery, FailureCause("invalid", detail))
            return None
        accepts_delta = not (delivery.prior_commit or agent_states.needs_snapshot(version))
        return state, version.checksum.to_bytes(4), version.size, cached_lease, accepts_delta

    def _reject_delivery(self, delivery: Delivery, cause: FailureCause) -> None:
        context, run = self._context, delivery.run
        context.deliveries.mark_withheld(delivery)
        if not cause.stops_run:
            dead_letters.dead_letter_delivery(context, delivery, cause)
            return
        if run.pending_violation is None:
            run.pending_violation = PendingViolation(delivery, cause.reason, cause.detail)
            for open_delivery in run.open_deliveries.values():
                record_turn_start(context, open_delivery)
        context.dirty_runs[run] = None


def _check_input_size(delivery: Delivery) -> str | None:
    """Return the error message if the `StartTurn` of `delivery`, apart from its state, would be too large."""
    size_bytes = delivery.measure_input_bytes()
    size_bytes += sum(len(ask.question.payload) for ask in (delivery.asks or {}).values() if ask.has_effect)
    size_bytes += ITEM_OVERHEAD_BYTES * sum(len(items or ()) for items in (delivery.parts, delivery.step_records))
    if delivery.parts:
        size_bytes += len(delivery.event.payload)
    return describe_excess(f"the input of {delivery.target.address}", size_bytes)


def _find_cache_holder(delivery: Delivery, replicas: Sequence[ReplicaState], even_share: int) -> ReplicaState | None:
    """Return the one of `replicas` that has cached the state for `delivery`, if it can accept another turn."""
    for replica in replicas if delivery.target.is_stateful else ():
        if delivery.run.session in replica.cached_versions:
            lease_limit = min(replica.prefetch_limit, even_share * 3 // 2 + _AFFINITY_EXTRA_TURNS)
            return replica if replica.active_lease_count < lease_limit and not replica.is_saturated else None
    return None


def _encode_spawn_context(delivery: Delivery) -> bytes:
    """Encode the origin, limit overrides and `max_spawns` with which the outbox relay starts a child run."""
    run = delivery.run
    root_id, root_session = (run.origin.root, run.origin.root_session) if run.origin else (run.id, run.session)
    origin = RunOrigin(root_id, root_session, format_event_id(run.id, delivery.event.parent))
    return msgspec.msgpack.encode((origin, run.overrides, run.limits.max_spawns))


def _list_earlier_asks(asks: dict[str, AskScope]) -> list[EarlierAsk]:
    return [
        EarlierAsk(
            key=key,
            topic=ask.question.topic,
            position=ask.position,
            has_effect=ask.has_effect,
            payload=load_payload(ask.question.payload) if ask.has_effect else b"",
        )
        for key, ask in asks.items()
    ]
