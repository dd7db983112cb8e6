"""The requests that a supervisor or the controller sends to a broker."""

from typing import Literal

from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.views import (
    RestartInfo,
)
from raybus.actors.protocol.wire.base import BrokerRequest


class StoreRestarts(BrokerRequest):
    """Adds `restarts` to those that the journal keeps."""

    restarts: list[RestartInfo]


class GetReplicaStats(BrokerRequest):
    """Returns `views.ReplicaStats`."""

    replica: str


class FenceReplica(BrokerRequest):
    """Revokes the leases of a replica that is dead or has been declared dead."""

    replica: str
    termination_kind: Literal["no_fault", "crash", "hang"]
    """`no_fault` attributes the termination to no turn: a stop, a sibling's restart, a lost node or a known cause."""
    is_exclusive: bool = False
    """Whether exactly one turn was busy, over all shards."""
    overdue: tuple[int, ...] = ()
    """The leases that are known to have exceeded their timeout."""


class GetShardStats(BrokerRequest):
    """Returns `views.ShardStats`. With `when_settled`, the response waits until `is_settled` is true."""

    when_settled: bool = False


class UpdatePlan(BrokerRequest):
    """Installs a new plan. Fails with `WiringError` if an agent that `plan` omits has open work."""

    plan: Plan


class DrainShard(BrokerRequest):
    """Stops dispatching, except for the asks of running turns. Responds when those turns and the observers are done."""


class RetireReplica(BrokerRequest):
    """Gives `replica` no more turns, and suspends those in waiting runs. Returns the number of its remaining leases."""

    replica: str


class AwaitSoleReplica(BrokerRequest):
    """Responds once `replica` gets turns, and no sibling of the same or an earlier version is connected."""

    replica: str


class ListBusyAgents(BrokerRequest):
    """Returns the names of the agents that have open work."""


class DrainAgent(BrokerRequest):
    """Stops routing new events to `agent`. Responds when it has no open work."""

    agent: str


FromSupervisor = (
    StoreRestarts | GetReplicaStats | FenceReplica | GetShardStats | UpdatePlan | DrainShard | RetireReplica
    | AwaitSoleReplica | ListBusyAgents | DrainAgent
)  # fmt: skip
