"""The client's interface to a running app, whether the app runs on Ray or in this process."""

from typing import TYPE_CHECKING, Literal, Protocol

from msgspec import Struct

from raybus.actors.protocol.channel import ListenerFactory
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.views import RestartInfo
from raybus.supervision.tree.topology import ChildKind

if TYPE_CHECKING:
    from raybus.supervision.specs.application import AppSpec
    from raybus.supervision.specs.supervisor import Child

ChildStatus = Literal["starting", "running", "restarting"]


class ReplicaInfo(Struct, frozen=True):
    """One replica of the agent `name`."""

    name: str
    index: int
    pid: int
    """The operating system's process id, or 0 while the replica has no process."""
    node: str
    restarts: int


class TreeNode(Struct, frozen=True):
    """A supervisor, a broker or one replica of an agent. `index` is the shard or the replica index."""

    kind: ChildKind
    name: str
    index: int
    pid: int
    node: str
    status: ChildStatus
    restarts: int
    strategy: str | None = None
    children: tuple["TreeNode", ...] = ()


class Deployment(Protocol):
    """A running app."""

    shard_count: int
    grace_period: float
    """The seconds that running turns and observers are allowed when the system stops."""

    @property
    def app_spec(self) -> "AppSpec | None":
        """The current spec, in the process that runs the app. Otherwise `None`."""

    async def connect_to_broker(self, shard: int, listener_factory: ListenerFactory, /) -> None:
        """Connect to the broker of `shard`. Call it on the event loop that entered the deployment's context."""

    async def list_replicas(self) -> list[ReplicaInfo]:
        """Return every replica of every agent, in start order."""

    async def get_tree(self) -> TreeNode:
        """Return the root supervisor, whose first children are the brokers."""

    async def list_restarts(self) -> list[RestartInfo]:
        """Return the most recent restarts, oldest first."""

    async def get_plan(self) -> Plan:
        """Return the plan that the brokers currently route by."""

    async def validate_payload(self, topic: str, payload: bytes) -> None:
        """Raise `InvalidValue` if the JSON `payload` does not match the app's message class for `topic`."""

    async def add_child(self, child: "Child") -> None:
        """Start `child` under the root and route to it. If it cannot start, raise and leave the app unchanged."""

    async def deploy(self, app_spec: "AppSpec", directory: str | None) -> None:
        """Move the app to `app_spec`, shipping `directory`. If it cannot start, raise and leave the app unchanged."""

    async def remove_child(self, name: str) -> None:
        """Stop routing to the child `name`, wait for its open deliveries, and stop it."""

    async def scale_agent(self, name: str, replicas: int | tuple[int, int]) -> None:
        """Set the replica count, or the (minimum, maximum) range, of the agent `name`."""

    async def wait_for_failure(self) -> Exception:
        """Wait until the root supervisor escalates a failure, and return the `SystemStopped` that describes it."""
