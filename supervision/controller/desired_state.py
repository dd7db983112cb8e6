"""What a running app should consist of, from which its supervision tree and its brokers' plan are derived."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from msgspec.structs import replace as replace_fields

from raybus.actors.agents.agent import AgentSpec, Human
from raybus.actors.protocol.plan import AgentPlan, Plan
from raybus.supervision.specs.application import AppSpec
from raybus.supervision.specs.supervisor import Supervisor
from raybus.supervision.tree.topology import DRIVER_ID, ChildId, ReplicaSet, SupervisorConfig, Topology, make_broker_id

CodeByAgent = Mapping[str, Any]
"""For each agent's name, its code in the form that the platform ships. The controller only passes it on."""


class AgentVersion(NamedTuple):
    """One version of an agent or a human."""

    spec: AgentSpec | Human
    version: int
    code: Any


@dataclass(frozen=True)
class DesiredState:
    """An app's spec, with the versions of its members and the members that are entering or leaving it."""

    app_spec: AppSpec
    members: Mapping[str, AgentVersion]
    """The members of `app_spec`, by name."""
    provisional_names: tuple[str, ...] = ()
    """The children of the root that are being added."""
    staged_members: Mapping[str, AgentVersion] = field(default_factory=dict)
    """The members of a deploy, which start beside the current ones and get no turns yet."""
    retiring_members: Mapping[str, AgentVersion] = field(default_factory=dict)
    """The members that a deploy has removed, which finish their open work."""
    replica_counts: Mapping[str, int] = field(default_factory=dict)
    """The autoscaler's choices."""
    relocations: Mapping[ChildId, tuple[int, ...]] = field(default_factory=dict)
    """For each replica that has left a node, the `relocation_count` of each of its processes."""

    @staticmethod
    def assign_version(app_spec: AppSpec, version: int, code: CodeByAgent) -> dict[str, AgentVersion]:
        """Return the members of `app_spec`, all with `version`."""
        return {member.name: AgentVersion(member, version, code.get(member.name)) for member in app_spec.members}

    @property
    def root_id(self) -> ChildId:
        return ChildId("supervisor", self.app_spec.name)

    def with_spec(self, app_spec: AppSpec, version: int = 0, code: CodeByAgent | None = None) -> "DesiredState":
        """Return a copy with `app_spec`. Existing members keep their version and code, and new ones get those given."""
        members = {
            name: self.members[name]._replace(spec=member.spec) if name in self.members else member
            for name, member in self.assign_version(app_spec, version, code or {}).items()
        }
        retiring_members = {name: member for name, member in self.retiring_members.items() if name not in members}
        return replace(self, app_spec=app_spec, members=members, retiring_members=retiring_members)

    def promote_staged(self, app_spec: AppSpec) -> "DesiredState":
        """Return the state in which `app_spec`, whose members are staged, has replaced the current app."""
        retiring_members = {
            name: member
            for name, member in {**self.retiring_members, **self.members}.items()
            if name not in self.staged_members
        }
        return replace(
            self, app_spec=app_spec, members=self.staged_members, staged_members={}, retiring_members=retiring_members
        )

    def find_member(self, child_id: ChildId) -> AgentVersion | None:
        """Return the version that the replica `child_id` runs, or `None` for any other child."""
        groups = (self.members, self.staged_members, self.retiring_members) if child_id.kind == "agent" else ()
        candidates = filter(None, (group.get(child_id.name) for group in groups))
        return next((member for member in candidates if member.version == child_id.version), None)

    def build_broker_plan(self, removed_agents: Iterable[AgentPlan] = ()) -> Plan:
        """Return the app's plan with the retiring members, the versions, and `removed_agents` without handlers."""
        plan, members = self.app_spec.build_plan(), {**self.retiring_members, **self.members}
        retiring_agents = (member.spec.build_plan() for member in self.retiring_members.values())
        empty_agents = (replace_fields(agent, handlers=()) for agent in removed_agents if agent.name not in members)
        return replace_fields(
            plan,
            agents=(*plan.agents, *retiring_agents, *empty_agents),
            versions={name: member.version for name, member in members.items() if member.version},
            retiring=tuple(self.retiring_members),
        )

    def build_replica_set(self, member: AgentVersion, *, is_provisional: bool = False) -> ReplicaSet:
        """Return the replicas of `member`, which for a human are none."""
        spec = member.spec
        min_count, max_count = spec.replicas if isinstance(spec, AgentSpec) else (0, 0)
        count = min(max(self.replica_counts.get(spec.name, min_count), min_count), max_count)
        replica_ids = [ChildId("agent", spec.name, index, version=member.version) for index in range(count)]
        # The additional process of a relocation comes last, so that no sibling waits for its start.
        process_ids = [
            replace_fields(replica_id, relocation_count=relocation_count)
            for part in (slice(1), slice(1, None))
            for replica_id in replica_ids
            for relocation_count in self.relocations.get(replica_id, (0,))[part]
        ]
        return ReplicaSet(tuple(process_ids), min_count, is_provisional)

    def build_topology(self) -> Topology:
        """Return the configuration of every supervisor, with the driver's first."""
        root_set = ReplicaSet((self.root_id,), min_started_count=1)
        topology = {
            DRIVER_ID: SupervisorConfig("one_for_one", max_restarts=0, window_seconds=1, replica_sets=(root_set,))
        }

        def add_supervisor(supervisor_id: ChildId, supervisor: Supervisor) -> None:
            replica_sets = []
            for child in supervisor.children:
                is_provisional = child.name in self.provisional_names
                if isinstance(child, Supervisor):
                    nested_id = ChildId("supervisor", child.name, depth=supervisor_id.depth + 1)
                    add_supervisor(nested_id, child)
                    replica_sets.append(ReplicaSet((nested_id,), 1, is_provisional))
                elif isinstance(child, AgentSpec):
                    replica_sets.append(self.build_replica_set(self.members[child.name], is_provisional=is_provisional))
            if supervisor_id == self.root_id:
                broker_ids = tuple(map(make_broker_id, range(self.app_spec.shards)))
                replica_sets.insert(0, ReplicaSet(broker_ids, len(broker_ids)))
                for member in (*self.retiring_members.values(), *self.staged_members.values()):
                    replica_sets.append(self.build_replica_set(member, is_provisional=True))
            topology[supervisor_id] = SupervisorConfig(
                supervisor.strategy, supervisor.max_restarts, supervisor.within, tuple(replica_sets)
            )

        add_supervisor(self.root_id, self.app_spec.root)
        return topology
