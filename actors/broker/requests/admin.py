"""Handles the supervisor's requests about a whole shard: statistics, draining and plan updates."""

import msgspec

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import plan_changes
from raybus.actors.broker.execution.dispatcher import Dispatcher
from raybus.actors.broker.execution.replica_registry import ReplicaRegistry
from raybus.actors.broker.requests.outcomes import POLL_AGAIN
from raybus.actors.broker.state.connection import PeerState
from raybus.actors.broker.state.model import BACKOFF, CLOSED, LEASED, READY
from raybus.actors.errors import WiringError
from raybus.actors.journal.interface import PLAN_CELL, RESTART_CELL
from raybus.actors.journal.restart_cells import build_restart_cells
from raybus.actors.protocol import wire
from raybus.actors.protocol.records import CellsUpdated
from raybus.actors.protocol.views import MailboxStats, ShardStats


class AdminHandler:
    """Reports the shard's load, and changes what the shard dispatches and routes."""

    def __init__(self, context: BrokerContext, dispatcher: Dispatcher, replicas: ReplicaRegistry) -> None:
        self._replicas = replicas
        self._context = context
        self._dispatcher = dispatcher

    def get_shard_stats(self, _: PeerState, request: wire.GetShardStats) -> object:
        """Return `ShardStats`, or `POLL_AGAIN` if `request.when_settled` is set and the shard is not settled."""
        context, is_settled = self._context, self._is_settled()
        if request.when_settled and not is_settled:
            return POLL_AGAIN
        backlog = context.passivation.observer_backlog.waiting_keys
        mailbox_stats = {
            name: MailboxStats(
                queued=agent.queued_count + len(backlog.get(name, ())),
                busy=agent.pool.active_lease_count,
                turns=agent.metrics.turn_count,
                failures=agent.metrics.failure_count,
                tokens=agent.metrics.token_count,
                seconds=agent.metrics.turn_seconds,
                throttled=agent.mailbox.throttled_count,
            )
            for name, agent in context.agents.items()
        }
        return ShardStats(mailbox_stats, len(context.projection.runs) + len(context.passivation.runs), is_settled)

    def store_restarts(self, _: PeerState, request: wire.StoreRestarts) -> None:
        """Add `request.restarts` to the journal."""
        context = self._context
        cells = build_restart_cells(context.journal, request.restarts)
        context.append_record(CellsUpdated("", context.now, RESTART_CELL, cells))

    def drain_shard(self, _: PeerState, __: wire.DrainShard) -> object:
        """Stop dispatching new turns, and return `POLL_AGAIN` while any turn is active."""
        self._dispatcher.is_draining = True
        return POLL_AGAIN if self._has_active_turns() else None

    def drain_agent(self, _: PeerState, request: wire.DrainAgent) -> object:
        """Stop routing to `request.agent`, and return `POLL_AGAIN` while it has open work."""
        routing, agent = self._context.routing, self._context.agents.get(request.agent)
        if agent is None:
            return None
        if request.agent not in routing.draining_agents:
            routing.stop_routing_to(request.agent)
        has_leases = any(replica.leases for replica in agent.pool.replicas)
        is_busy = agent.mailbox.depth or has_leases or request.agent in self.find_busy_agents()
        return POLL_AGAIN if is_busy else None

    def await_sole_replica(self, _: PeerState, request: wire.AwaitSoleReplica) -> object:
        return None if self._replicas.is_sole_replica(request.replica) else POLL_AGAIN

    def update_plan(self, _: PeerState, request: wire.UpdatePlan) -> None:
        """Install and record `request.plan`. Raises `WiringError` if an agent that it removes has open work."""
        routing = self._context.routing
        removed_agents = {agent.name for agent in routing.plan.agents} - {agent.name for agent in request.plan.agents}
        if removed_agents and (busy_agents := sorted(removed_agents & self.find_busy_agents())):
            raise WiringError(
                f"{', '.join(busy_agents)} still has open work. Wait for those runs or cancel them first."
            )
        plan_changes.install_plan(self._context, request.plan)
        self._replicas.apply_plan()
        self.record_plan()

    def record_plan(self) -> None:
        """Store the current plan in the journal, for offline reads."""
        context = self._context
        encoded_plan = msgspec.msgpack.encode(context.routing.plan)
        context.append_record(CellsUpdated("", context.now, PLAN_CELL, {"": encoded_plan}))

    def _has_active_turns(self) -> bool:
        return any(agent.has_active_turns for agent in self._context.agents.values())

    def _is_settled(self) -> bool:
        backlog = self._context.deliveries.observer_backlog
        if self._context.accounts.awaits_other_shards or backlog.changed_keys or backlog.waiting_keys:
            return False
        return not self._has_active_turns() and not any(
            delivery.state in (BACKOFF, READY)
            or delivery.rate_wait
            or (delivery.state is LEASED and not (delivery.lease and delivery.lease.replica.peer.is_connected))
            for run in self._context.projection.runs.values()
            for delivery in (*run.open_deliveries.values(), *run.observer_deliveries.values())
        )

    def find_busy_agents(self) -> set[str]:
        """Return the names of the agents that have open work."""
        context = self._context
        targets = {
            delivery.target
            for run in context.projection.runs.values()
            for delivery in (*run.list_pending_deliveries(), *run.observer_deliveries.values())
            if delivery.state is not CLOSED
        }
        return {target.agent.name for target in (*targets, *context.passivation.count_pending_deliveries())}
