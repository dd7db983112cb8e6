"""The operations that change a running app: add, remove, scale, deploy and the relocation of replicas."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace

from msgspec.structs import replace as replace_fields

from raybus.actors.async_utils import BackgroundTasks, run_with_timeout
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.errors import JournalUnavailable, RaybusError, WiringError
from raybus.actors.protocol.plan import AgentPlan, Plan
from raybus.actors.protocol.wire import DrainAgent, ListBusyAgents, UpdatePlan
from raybus.supervision.controller.desired_state import CodeByAgent, DesiredState
from raybus.supervision.controller.platform import Platform
from raybus.supervision.controller.process_registry import ProcessRegistry
from raybus.supervision.controller.retirement import ProcessRetirement
from raybus.supervision.specs.application import AppSpec
from raybus.supervision.specs.supervisor import Child
from raybus.supervision.tree.health_monitor import SupervisorEnvironment
from raybus.supervision.tree.topology import ChildId, iterate_descendants

MAX_START_ATTEMPTS = 5
"""The number of failed starts of one replica or supervisor after which an add or a deploy raises."""
DEPLOY_START_TIMEOUT_SECONDS = 900.0
_NO_VERSION = -1
"""A version that no replica has, and so pauses an agent."""


def make_concurrent_deploy_error(app_name: str) -> RaybusError:
    return RaybusError(f"Another deploy of {app_name!r} is in progress. Deploy again when it has finished.")


class Reconfigurator:
    """Owns the `DesiredState`, and applies it to the supervision tree and to the brokers' routes.

    `tasks` runs the background stops of removed processes. `wait_until` is `Controller.wait_until`.
    """

    def __init__(
        self,
        *,
        app_spec: AppSpec,
        code: CodeByAgent,
        platform: Platform,
        registry: ProcessRegistry,
        environment: SupervisorEnvironment,
        broker_client: BrokerClient,
        tasks: BackgroundTasks,
        wait_until: Callable[[Callable[[], object]], Awaitable[None]],
    ) -> None:
        self.state = DesiredState(app_spec, DesiredState.assign_version(app_spec, 0, code))
        self.routed_state = self.state
        """The state that the brokers route by. It lags while a child is being added."""
        self._platform = platform
        self._registry = registry
        self._clock = environment.clock
        self._broker_client = broker_client
        self._tasks = tasks
        self._wait_until = wait_until
        self._retirement = ProcessRetirement(
            registry=registry, environment=environment, broker_client=broker_client, tasks=tasks
        )
        self._removed_agents: dict[str, AgentPlan] = {}
        """The agents that are gone from the plan. A new broker would report their state as that of a renamed agent."""
        self._versions = itertools.count(1)
        self._removal_task: asyncio.Task[None] | None = None
        self._is_deploying = False
        self._spec_lock = asyncio.Lock()
        self._plan_lock = asyncio.Lock()

    @property
    def is_reconfiguring(self) -> bool:
        """Whether an operation is changing the spec."""
        return self._spec_lock.locked()

    def list_child_ids(self) -> list[ChildId]:
        """Return all descendants of the root, in start order."""
        return list(iterate_descendants(self._registry.topology, self.state.root_id))

    def build_broker_plan(self) -> Plan:
        """Return the plan for a broker that is starting."""
        return self.routed_state.build_broker_plan(self._removed_agents.values())

    def apply_state(self, state: DesiredState) -> "asyncio.Task[None]":
        """Publish the supervisors' configurations for `state`. Return the task that stops the processes it omits."""
        old_state, self.state = self.state, state
        return self._retirement.stop_processes(self._registry.set_topology(state.build_topology()), old_state)

    def set_replica_count(self, name: str, replica_count: int) -> None:
        """Run `replica_count` replicas of the agent `name`, clamped to the range in its spec."""
        self.apply_state(replace(self.state, replica_counts={**self.state.replica_counts, name: replica_count}))

    async def route_provisional_agent(self, name: str) -> None:
        """Add the routes of the agent `name` if it is being added. Call it once its constructor has succeeded."""
        if self.state.provisional_names and name not in self.routed_state.members:
            await self._update_routes(self.state)

    async def add_child(self, child: Child, code: CodeByAgent) -> None:
        """Start `child` under the root. Raises `RaybusError` after `MAX_START_ATTEMPTS` failed starts."""
        async with self._spec_lock:
            old_state = self.state
            new_spec = old_state.app_spec.add_child(child)
            await self._platform.validate_agents(new_spec.agents)
            state = old_state.with_spec(new_spec, next(self._versions), code)
            added_children = new_spec.root.children[len(old_state.app_spec.root.children) :]
            try:
                await self._start_children(
                    replace(state, provisional_names=tuple(added.name for added in added_children))
                )
                await self._update_routes(state)
            except RaybusError:
                # Brokers reject the rollback if the child has deliveries. It then stays, and is supervised as usual.
                with contextlib.suppress(RaybusError):
                    await self._update_routes(old_state)
                    state = old_state
                raise
            finally:
                stop_task = self.apply_state(state)
        await stop_task

    async def remove_child(self, name: str) -> None:
        """Drain and stop the child `name`. Raises `NotFound` if there is none."""
        while True:
            remaining_names = {member.name for member in self.state.app_spec.remove_child(name).members}
            for member_name in self.state.members:
                if member_name not in remaining_names:
                    await self._broker_client.call_all(DrainAgent(0, member_name), None)
            async with self._spec_lock:
                state = self.state.with_spec(self.state.app_spec.remove_child(name))
                try:
                    await self._update_routes(state)
                except WiringError:
                    # A broker restarted after the drain, and has routed new deliveries to the child.
                    await self._clock.sleep(self._platform.initial_backoff_seconds)
                    continue
                stop_task = self.apply_state(state)
            return await stop_task

    async def scale_agent(self, name: str, replicas: int | tuple[int, int]) -> None:
        """Set the agent's replica count or range. Return once the minimum is running and any excess has stopped."""
        async with self._spec_lock:
            new_spec = self.state.app_spec.scale_agent(name, replicas)
            await self._platform.validate_agents(new_spec.agents)
            stop_task = self.apply_state(self.state.with_spec(new_spec))
            replica_set = self.state.build_replica_set(self.state.members[new_spec.get_agent(name).name])
            required_ids = replica_set.child_ids[: replica_set.min_started_count]
            await self._wait_until(lambda: all(map(self._registry.is_running, required_ids)))
        await stop_task

    async def deploy(self, app_spec: AppSpec, code: CodeByAgent) -> None:
        """Start every agent of `app_spec` beside the current ones, and then give all new turns to them.

        The old replicas stop in the background. Raises `RaybusError` and changes nothing if a new one cannot start.
        """
        app_spec.check_replaces(self.state.app_spec.plan)
        if self._is_deploying:
            raise make_concurrent_deploy_error(app_spec.name)
        self._is_deploying = True
        try:
            async with self._spec_lock:
                await self._stage_version(app_spec, code)
                state = self.state.promote_staged(app_spec)
                await self._switch_routes(state)
                self.apply_state(state)
        finally:
            self._is_deploying = False
        if not self._removal_task or self._removal_task.done():
            self._removal_task = self._tasks.start(self._remove_retired_members())

    async def relocate_replicas(self, node_ids: Collection[str]) -> None:
        """Start a second process for each replica on one of `node_ids`, and stop the first once the second runs."""
        async with self._spec_lock:
            registry, relocations = self._registry, {}
            for child_id in self.list_child_ids():
                replica_id, count = replace_fields(child_id, relocation_count=0), child_id.relocation_count
                process = registry.get_process(child_id)
                is_leaving = child_id.kind == "agent" and process is not None and process.node_id in node_ids
                if replica_id not in relocations:
                    relocations[replica_id] = (count, count + 1) if is_leaving else (count,)
                elif registry.is_running(child_id) or len(relocations[replica_id]) == 1:
                    relocations[replica_id] = (count,)
            relocations = {replica_id: counts for replica_id, counts in relocations.items() if counts != (0,)}
            if relocations != self.state.relocations:
                self.apply_state(replace(self.state, relocations=relocations))

    async def _stage_version(self, app_spec: AppSpec, code: CodeByAgent) -> None:
        old_state = self.state
        await self._platform.validate_agents(app_spec.agents)
        try:
            await self._platform.validate_agents((*old_state.app_spec.agents, *app_spec.agents))
        except RaybusError as error:
            raise RaybusError(
                f"A deploy runs the old and the new replicas at once, which do not fit. {error}"
            ) from None
        staged_members = DesiredState.assign_version(app_spec, next(self._versions), code)
        starting = self._start_children(replace(old_state, staged_members=staged_members))
        try:
            if not await run_with_timeout(self._clock, DEPLOY_START_TIMEOUT_SECONDS, starting):
                raise RaybusError(f"The new replicas did not start within {DEPLOY_START_TIMEOUT_SECONDS:g} s.")
        except RaybusError as error:
            await self.apply_state(old_state)
            raise type(error)(f"The deploy has changed nothing. {error}") from None

    async def _start_children(self, state: DesiredState) -> bool:
        """Apply `state`, and return True once the children that it adds are running."""
        registry, old_ids = self._registry, set(self.list_child_ids())
        self.apply_state(state)
        new_ids = [child_id for child_id in self.list_child_ids() if child_id not in old_ids]

        def has_failed_child() -> bool:
            return any(registry.restart_counts[child_id] >= MAX_START_ATTEMPTS for child_id in new_ids)

        await self._wait_until(lambda: has_failed_child() or all(map(registry.is_running, new_ids)))
        if has_failed_child():
            failed_id = next(child_id for child_id in new_ids if child_id in registry.restart_causes)
            raise RaybusError(f"{failed_id.name!r} could not be started: {registry.restart_causes[failed_id]}")
        return True

    async def _update_routes(self, state: DesiredState) -> None:
        """Install the plan of `state`. Raises `WiringError` if an agent that it removes has open work."""
        async with self._plan_lock:
            old_plan, plan = self.routed_state.build_broker_plan(), state.build_broker_plan()
            if plan != old_plan:
                await self._broker_client.call_all(UpdatePlan(0, plan), None)
                self._removed_agents |= {agent.name: agent for agent in old_plan.agents}
                self.routed_state = state
                # Repeated for a broker that restarted with the old plan while another shard was responding.
                await self._broker_client.call_all(UpdatePlan(0, plan), None)

    async def _switch_routes(self, state: DesiredState) -> None:
        """Install the plan of a deploy. It removes no agent, so no broker can reject it, and there is no rollback."""
        async with self._plan_lock:
            plans = [state.build_broker_plan()]
            if state.app_spec.shards > 1 and state.app_spec.build_plan() != self.routed_state.app_spec.build_plan():
                # New code must not run until every shard has the routes for what it sends to other sessions.
                plans.insert(0, replace_fields(plans[0], versions=dict.fromkeys(state.members, _NO_VERSION)))
            self.routed_state = state
            while plans:
                with contextlib.suppress(JournalUnavailable):
                    await self._broker_client.call_all(UpdatePlan(0, plans[0]), None)
                    del plans[0]

    async def _remove_retired_members(self) -> None:
        """Remove the retiring members once none has open work, and no replica that is stopping can create more."""
        for poll_index in itertools.count():
            if not self.state.retiring_members:
                return
            await self._retirement.sleep_between_polls(poll_index)
            async with self._spec_lock:
                with contextlib.suppress(WiringError, JournalUnavailable):
                    if self._retirement.pending_count:
                        continue
                    busy_names = await self._broker_client.call_all(ListBusyAgents(0), set[str])
                    if not any(names & self.state.retiring_members.keys() for names in busy_names):
                        await self._update_routes(state := replace(self.state, retiring_members={}))
                        self.apply_state(state)
