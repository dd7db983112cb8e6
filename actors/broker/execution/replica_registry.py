"""Registers replicas, and recovers the turns of a replica that has disconnected or been fenced."""

from collections import OrderedDict

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import batch_reports, dead_letters, leases
from raybus.actors.broker.execution.timers import TimerService
from raybus.actors.broker.state.connection import PeerState
from raybus.actors.broker.state.model import CLOSED, READY, Delivery, Lease, ReplicaState
from raybus.actors.protocol.records import RetryScheduled
from raybus.actors.protocol.views import ReplicaStats
from raybus.actors.protocol.wire import FenceReplica, GetReplicaStats, RegisterReplica, RetireReplica

_FENCE_TIMEOUT_SECONDS = 15
"""How long the leases of a disconnected replica are kept, for its supervisor to report the cause."""
_MAX_UNATTRIBUTED_CRASHES = 7
"""The crashes that are not attributed to a waiting turn. Only one of its background tasks could have caused them."""
_MAX_FENCED_REPLICAS = 10_000


class ReplicaRegistry:
    """The replicas that are connected, or that are disconnected and still have leases."""

    def __init__(self, context: BrokerContext, timers: TimerService) -> None:
        self._context = context
        self._timers = timers
        self.replicas_by_peer: dict[PeerState, ReplicaState] = {}
        self._replicas_by_id: dict[str, ReplicaState] = {}
        self._fence_deadlines: dict[ReplicaState, float] = {}
        """For each disconnected replica, the UTC time at which its turns are requeued. Earliest first."""
        self._fenced_ids: OrderedDict[str, None] = OrderedDict()

    @property
    def next_due(self) -> float | None:
        """The UTC time at which `remove_expired_replicas` has work."""
        return next(iter(self._fence_deadlines.values()), None)

    def register_replica(self, peer: PeerState, message: RegisterReplica) -> None:
        """Add a replica to its agent's pool, in place of a registration from an earlier connection."""
        if message.replica in self._fenced_ids:
            return
        if existing := self._replicas_by_id.get(message.replica):
            if existing.peer.sequence_number > peer.sequence_number:
                return
            self._remove_replica(existing)
        replica = ReplicaState(
            id=message.replica,
            agent_name=message.agent,
            peer=peer,
            prefetch_limit=0,
            version=message.version,
            default_state=message.default_state,
            requested_limit=message.prefetch_limit,
        )
        self.replicas_by_peer[peer] = self._replicas_by_id[replica.id] = replica
        self._apply_plan_to(replica)

    def apply_plan(self) -> None:
        """Give turns to exactly those replicas that have their agent's version in the current plan."""
        for replica in self.replicas_by_peer.values():
            if replica.peer.is_connected:
                self._apply_plan_to(replica)

    def _apply_plan_to(self, replica: ReplicaState) -> None:
        """A replica may register before its agent is in the plan, and stays in the pool while it has leases."""
        is_current = self._is_current(replica)
        replica.prefetch_limit = replica.requested_limit if is_current else 0
        if agent := self._context.agents.get(replica.agent_name):
            if replica not in agent.pool.replicas:
                agent.pool.replicas.append(replica)
            if is_current:
                agent.pool.default_state = replica.default_state

    def _is_current(self, replica: ReplicaState) -> bool:
        version = self._context.routing.plan.versions.get(replica.agent_name, 0)
        return replica.version == version and not replica.is_retired

    def retire_replica(self, _: PeerState, request: RetireReplica) -> int:
        if (replica := self._replicas_by_id.get(request.replica)) is None:
            return 0
        replica.is_retired, replica.prefetch_limit = True, 0
        for run in dict.fromkeys(lease.delivery.run for lease in replica.leases.values() if lease.pending_calls):
            self._timers.suspend_turns(run)
        return len(replica.leases)

    def is_sole_replica(self, replica_id: str) -> bool:
        """Return whether the replica gets turns, and has no connected sibling of the same or an earlier version."""
        replica = self._replicas_by_id.get(replica_id)
        if replica is None or not self._is_current(replica) or replica.agent_name not in self._context.agents:
            return False
        siblings = self._context.agents[replica.agent_name].pool.replicas
        return all(sibling is replica or sibling.version > replica.version for sibling in siblings)

    def set_prefetch_limit(self, peer: PeerState, prefetch_limit: int) -> None:
        """Set the limit of the replica on `peer`, if it is registered."""
        if replica := self.replicas_by_peer.get(peer):
            replica.requested_limit = prefetch_limit
            replica.prefetch_limit = prefetch_limit if self._is_current(replica) else 0

    def on_disconnect(self, peer: PeerState) -> None:
        """Stop dispatching to the replica on `peer`. Its leases remain until it is fenced, reconnects or expires."""
        if replica := self.replicas_by_peer.get(peer):
            if replica.leases:
                self._remove_from_pool(replica)
                self._fence_deadlines[replica] = self._context.now + _FENCE_TIMEOUT_SECONDS
            else:
                self._remove_replica(replica)

    def remove_expired_replicas(self) -> None:
        """Requeue the turns of the disconnected replicas that were not fenced in time."""
        while (deadline := self.next_due) is not None and deadline <= self._context.now:
            self._remove_replica(next(iter(self._fence_deadlines)))

    def on_clock_jump(self, jump_seconds: float) -> None:
        """Keep the remaining time of each disconnected replica."""
        self._fence_deadlines = {replica: due_at + jump_seconds for replica, due_at in self._fence_deadlines.items()}

    def is_alive(self, replica_id: str) -> bool | None:
        """Return whether a replica is registered or may reconnect, or `None` if it is unknown to this broker."""
        return replica_id in self._replicas_by_id or (False if replica_id in self._fenced_ids else None)

    def get_replica_stats(self, _: PeerState, request: GetReplicaStats) -> ReplicaStats:
        replica = self._replicas_by_id.get(request.replica)
        if replica is None:
            return ReplicaStats(False, 0, 0, 0, 0)
        timeouts = [lease.delivery.timeout for lease in replica.leases.values()]
        return ReplicaStats(
            is_attached=replica.peer.is_connected,
            busy_count=replica.active_lease_count,
            lease_count=len(replica.leases),
            max_timeout=None if None in timeouts else max(filter(None, timeouts), default=0),
            seconds_since_last_message=self._context.uptime - replica.peer.last_message_at,
        )

    def fence_replica(self, _: PeerState, request: FenceReplica) -> None:
        """Reject a terminated replica from now on. Fail the turns that caused its termination, and requeue the rest."""
        self._fenced_ids[request.replica] = None
        if len(self._fenced_ids) > _MAX_FENCED_REPLICAS:
            self._fenced_ids.popitem(last=False)
        replica = self._replicas_by_id.get(request.replica)
        if replica is None:
            return
        candidates = [] if request.termination_kind == "no_fault" else _select_crash_candidates(replica)
        isolated_lease = None
        if len(candidates) == 1 and (request.is_exclusive or candidates[0].id == replica.exclusive_lease_id):
            isolated_lease = candidates[0]
        exposed_deliveries = [lease.delivery for lease in candidates if lease.members is None]
        for lease in list(replica.leases.values()):
            if lease.members is not None:
                if lease.id in request.overdue:
                    batch_reports.dissolve_batch(self._context, lease)
                elif lease in candidates:
                    exposed_deliveries += batch_reports.dissolve_batch(self._context, lease)
            elif lease.id in request.overdue or (lease is isolated_lease and request.termination_kind == "hang"):
                self._record_timeout(lease)
            elif lease is isolated_lease and (
                not lease.pending_calls or lease.delivery.crash_exposure_count >= _MAX_UNATTRIBUTED_CRASHES
            ):
                self._record_crash(lease)
        self._remove_replica(replica)
        self._isolate_candidates([delivery for delivery in exposed_deliveries if delivery.state is READY])

    def _remove_from_pool(self, replica: ReplicaState) -> None:
        agent = self._context.agents.get(replica.agent_name)
        if agent is not None and replica in agent.pool.replicas:
            agent.pool.replicas.remove(replica)
            if agent.pool.isolation_replica is replica:
                agent.pool.isolation_replica = None

    def _remove_replica(self, replica: ReplicaState) -> None:
        self._remove_from_pool(replica)
        self._fence_deadlines.pop(replica, None)
        self.replicas_by_peer.pop(replica.peer, None)
        del self._replicas_by_id[replica.id]
        for lease in list(replica.leases.values()):
            leases.requeue_delivery(self._context, lease, is_started=True)

    def _record_timeout(self, lease: Lease) -> None:
        context, delivery = self._context, lease.delivery
        leases.end_lease(context, lease, is_lost=True)
        if delivery.state is not CLOSED:
            cause = context.policy.describe_violation(delivery.run, "timeout", delivery)
            detail = f"{cause.detail} It blocked, so its actor was killed."
            dead_letters.fail_attempt(context, delivery, cause._replace(detail=detail))

    def _record_crash(self, lease: Lease) -> None:
        context, delivery = self._context, lease.delivery
        leases.end_lease(context, lease, is_lost=True)
        if delivery.state is CLOSED:
            return
        if cause := context.policy.check_crash_limit(delivery):
            dead_letters.dead_letter_delivery(context, delivery, cause)
        else:
            context.commit(
                RetryScheduled(
                    delivery.run.id,
                    context.now,
                    delivery.id,
                    is_crash=True,
                    turn_checksum=delivery.turn_checksum,
                    attempt_seconds=leases.measure_attempt(context, delivery),
                )
            )

    def _isolate_candidates(self, candidates: list[Delivery]) -> None:
        context = self._context
        for group in reversed(context.policy.split_isolation_groups(candidates)):
            for delivery in group:
                context.deliveries.withhold_delivery(delivery)
            context.agents[group[0].target.agent_name].pool.isolation_groups.appendleft(group)
        for delivery in candidates:
            delivery.crash_exposure_count += 1


def _select_crash_candidates(replica: ReplicaState) -> list[Lease]:
    """Return the leases that may have caused a crash: the exclusive one, or else the active ones, or else all."""
    if exclusive_lease := replica.leases.get(replica.exclusive_lease_id):
        return [exclusive_lease]
    return [lease for lease in replica.leases.values() if not lease.pending_calls] or list(replica.leases.values())
