"""The interface through which the controller creates and kills processes."""

from collections.abc import Awaitable, Collection, Sequence
from typing import Protocol

from raybus.actors.agents.agent import AgentSpec
from raybus.actors.protocol.channel import ListenerFactory
from raybus.supervision.controller.desired_state import AgentVersion
from raybus.supervision.tree.lifecycle import ProcessHandle
from raybus.supervision.tree.topology import ChildId


class Process(Protocol):
    """A spawned process, as the controller sees it."""

    id: str
    pid: int
    node_id: str

    @property
    def is_partitioned(self) -> bool:
        """Whether the process's node is unreachable."""

    async def is_node_dead(self) -> bool:
        """Return whether the cluster has declared the process's node dead."""

    def kill(self) -> Awaitable[None]:
        """Kill the process. The result completes once the process is dead, or presumed dead with its node."""


class Platform(Protocol):
    """Creates an app's processes, on Ray or in this process."""

    heartbeat_interval: float | None
    """The time in seconds within which a live process responds. `None` if processes cannot hang."""
    initial_backoff_seconds: float

    async def validate_agents(self, agents: Sequence[AgentSpec]) -> None:
        """Raise `RaybusError` if `agents` cannot all run on this platform."""

    async def spawn_process(self, child_id: ChildId, agent: AgentVersion | None) -> Process:
        """Create a process that is ready to start, a replica if `agent` is set. `SystemStopped` ends the app."""

    async def wait_for_draining_nodes(self) -> Collection[str]:
        """Wait for one polling interval, and return the ids of the nodes that are about to be removed."""

    def get_handle(self, process_id: str) -> ProcessHandle:
        """Return the handle through which a supervisor controls the process."""

    async def connect_to_broker(self, shard: int, listener_factory: ListenerFactory, /) -> None:
        """Connect to the broker of `shard`, waiting until it is available."""
