"""A broker's state for one agent: its mailbox, its replicas and its counters."""

from collections import deque

from msgspec import Struct, field

from raybus.actors.broker.state.mailbox import Mailbox
from raybus.actors.broker.state.model import Delivery, ReplicaState
from raybus.actors.broker.state.open_batches import OpenBatches
from raybus.actors.protocol.plan import AgentPlan


class ReplicaPool(Struct, eq=False):
    """The connected replicas of an agent."""

    replicas: list[ReplicaState] = []
    default_state: bytes = b""
    """The encoded state of a session that has stored none."""
    isolation_groups: deque[list[Delivery]] = field(default_factory=deque)
    """Crash candidates, in groups that each run with no other turn on the replica."""
    isolation_replica: ReplicaState | None = None
    """The replica that is reserved for `isolation_groups`."""

    @property
    def active_lease_count(self) -> int:
        return sum(replica.active_lease_count for replica in self.replicas)


class AgentMetrics(Struct):
    """An agent's totals since the broker started."""

    turn_count: int = 0
    failure_count: int = 0
    token_count: int = 0
    turn_seconds: float = 0.0


class AgentRuntime(Struct, eq=False):
    mailbox: Mailbox
    pool: ReplicaPool = field(default_factory=ReplicaPool)
    metrics: AgentMetrics = field(default_factory=AgentMetrics)
    open_batches: OpenBatches | None = None
    """Set if the agent has a batch handler."""

    def __post_init__(self) -> None:
        self.set_plan(self.mailbox.agent, keeps_batches=False)

    def set_plan(self, plan: AgentPlan, *, keeps_batches: bool) -> None:
        """Apply the agent's options. Unless it `keeps_batches`, the caller must requeue their deliveries."""
        self.mailbox.set_plan(plan)
        if not (keeps_batches and self.open_batches):
            self.open_batches = OpenBatches() if any(handler.max_batch_size for handler in plan.handlers) else None

    @property
    def queued_count(self) -> int:
        """The number of deliveries that wait for a slot, or for their batch to fill."""
        return self.mailbox.depth + (self.open_batches.delivery_count if self.open_batches else 0)

    @property
    def has_active_turns(self) -> bool:
        """Whether a turn is ready to run, or is running and not waiting for the broker."""
        return bool(self.queued_count or self.pool.isolation_groups or self.pool.active_lease_count)
