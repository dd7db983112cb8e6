"""Scales each agent that has a replica range according to its backlog."""

import math
from collections import defaultdict

from raybus.actors.agents.agent import AgentSpec
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.clock import Clock
from raybus.actors.errors import RaybusError
from raybus.actors.protocol.views import ShardStats
from raybus.actors.protocol.wire import GetShardStats
from raybus.supervision.controller.process_registry import ProcessRegistry
from raybus.supervision.controller.reconfiguration import Reconfigurator
from raybus.supervision.policies.autoscaling import AutoscalingPolicy

SAMPLE_INTERVAL_SECONDS = 1.0


async def run_autoscaler(
    reconfigurator: Reconfigurator, registry: ProcessRegistry, broker_client: BrokerClient, clock: Clock
) -> None:
    """Sample the mailboxes and adjust replica counts until cancelled. Idle while no agent has a replica range."""
    policies: defaultdict[str, AutoscalingPolicy] = defaultdict(AutoscalingPolicy)

    def list_scalable_agents() -> list[AgentSpec]:
        return [agent for agent in reconfigurator.state.app_spec.agents if agent.replicas[0] < agent.replicas[1]]

    while True:
        await registry.changes.wait_until(list_scalable_agents)
        await clock.sleep(SAMPLE_INTERVAL_SECONDS)
        try:
            shard_stats: list[ShardStats] = await broker_client.call_all(GetShardStats(0), ShardStats)
        except RaybusError:
            continue
        if reconfigurator.is_reconfiguring or registry.is_stopping:
            continue
        for agent in list_scalable_agents():
            state = reconfigurator.state
            replica_ids = state.build_replica_set(state.members[agent.name]).child_ids
            replica_count = len({replica_id.index for replica_id in replica_ids})
            mailboxes = [stats.mailboxes[agent.name] for stats in shard_stats if agent.name in stats.mailboxes]
            events_per_slot = min(handler.max_batch_size or 1 for handler in agent.handlers)
            desired_count = policies[agent.name].compute_replica_count(
                current_count=replica_count,
                queued_count=math.ceil(sum(mailbox.queued for mailbox in mailboxes) / events_per_slot),
                busy_count=sum(mailbox.busy for mailbox in mailboxes),
                concurrency=agent.concurrency,
            )
            desired_count = min(max(desired_count, agent.replicas[0]), agent.replicas[1])
            should_scale_up = desired_count > replica_count and all(map(registry.is_running, replica_ids))
            if should_scale_up or desired_count < replica_count:
                reconfigurator.set_replica_count(agent.name, desired_count)
