"""The supervision tree as serializable data. A running supervisor knows nothing else about the app."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

ChildKind = Literal["supervisor", "broker", "agent"]


class ChildId(Struct, frozen=True):
    """Identifies a child in the supervision tree, across restarts of its process."""

    kind: ChildKind
    name: str
    index: int = 0
    """The shard of a broker, or the replica index of an agent."""
    depth: int = 0
    """The number of ancestors of a supervisor."""
    version: int = 0
    """Identifies a replica's code. Each deploy and each added child has the next number."""
    relocation_count: int = 0
    """The number of times that a replica has left a draining node. It runs on both nodes for a moment."""

    def __str__(self) -> str:
        return f"{self.name}[{self.index}]" if self.index else self.name


DRIVER_ID = ChildId("supervisor", "driver", depth=-1)
"""The process that started the app. Its only child is the root supervisor."""


def make_broker_id(shard: int) -> ChildId:
    """Return the id of the broker of `shard`."""
    return ChildId("broker", "broker", shard)


class ReplicaSet(Struct, frozen=True):
    """One declared child of a supervisor: an agent's replicas, all brokers, or a nested supervisor."""

    child_ids: tuple[ChildId, ...]
    min_started_count: int
    """The number of `child_ids` that must have started before the next replica set starts."""
    is_provisional: bool = False
    """The set is being added to a running app, so its failures neither count nor restart its siblings."""


class SupervisorConfig(Struct, frozen=True):
    """The restart policy and the desired children of one supervisor."""

    strategy: str
    max_restarts: int
    window_seconds: float
    replica_sets: tuple[ReplicaSet, ...]

    @property
    def child_ids(self) -> list[ChildId]:
        """The ids of all direct children, in start order."""
        return [child_id for replica_set in self.replica_sets for child_id in replica_set.child_ids]


Topology = dict[ChildId, SupervisorConfig]


def iterate_descendants(topology: Topology, parent_id: ChildId) -> Iterator[ChildId]:
    """Yield the descendants of `parent_id` in start order."""
    if parent_id in topology:
        for child_id in topology[parent_id].child_ids:
            yield child_id
            yield from iterate_descendants(topology, child_id)
