"""Runs an app's whole supervision tree on the current event loop. Each simulated process is a set of tasks."""

import asyncio
import contextlib
import functools
import itertools
import os
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from typing import TYPE_CHECKING

from raybus.actors.agents.agent import AgentSpec
from raybus.actors.async_utils import ChangeNotifier
from raybus.actors.clock import Clock
from raybus.actors.errors import NotFound
from raybus.actors.protocol.channel import Connector, ListenerFactory, connect_in_process
from raybus.supervision.controller.controller import Controller
from raybus.supervision.controller.desired_state import AgentVersion
from raybus.supervision.specs.application import AppSpec
from raybus.supervision.tree.lifecycle import ProcessHandle, Service
from raybus.supervision.tree.service_runner import ServiceRunner
from raybus.supervision.tree.services import BrokerService, ReplicaService
from raybus.supervision.tree.supervisor import SupervisorService
from raybus.supervision.tree.topology import ChildId, iterate_descendants

if TYPE_CHECKING:
    from raybus.actors.journal.interface import Journal

ConnectorWrapper = Callable[[Connector], Connector]


class _InProcessWorker:
    """Implements `Process`."""

    node_id = "local"
    is_partitioned = False

    def __init__(self, process_id: str, child_id: ChildId, runner: ServiceRunner) -> None:
        self.id = process_id
        self.child_id = child_id
        self.pid = os.getpid()
        self.runner = runner

    async def is_node_dead(self) -> bool:
        return False

    async def kill(self) -> None:
        await self.runner.kill("it was killed")


class _InProcessPlatform:
    """Implements `Platform`."""

    heartbeat_interval: float | None = None
    initial_backoff_seconds = 0.001
    controller: Controller

    def __init__(self, journals: "Sequence[Journal]", clock: Clock, wrap_connector: ConnectorWrapper | None) -> None:
        self.workers = weakref.WeakValueDictionary[str, _InProcessWorker]()
        self.draining_node_polls = asyncio.Queue[Collection[str]]()
        """Empty, unless a test simulates a draining node."""
        self._journals = journals
        self._clock = clock
        self._connector = wrap_connector(self._open_channel) if wrap_connector else self._open_channel
        self._started_at = clock.utc()
        self._process_numbers = itertools.count(1)
        self._broker_listener_factories: dict[int, ListenerFactory] = {}
        self._changes = ChangeNotifier()

    async def validate_agents(self, agents: Sequence[AgentSpec]) -> None:
        """Accept every agent, because Ray options have no effect in this process."""

    async def spawn_process(self, child_id: ChildId, agent: AgentVersion | None) -> _InProcessWorker:
        process_id = f"{self._started_at}/{child_id}#{next(self._process_numbers)}"
        service: Service
        if agent and isinstance(spec := agent.spec, AgentSpec):
            service = ReplicaService(
                child_id=child_id,
                process_id=process_id,
                load_spec=lambda: spec,
                shard_count=self.controller.shard_count,
                controller=self.controller,
                clock=self._clock,
                use_watchdog=False,
            )
        elif child_id.kind == "broker":
            service = BrokerService(
                shard=child_id.index,
                controller=self.controller,
                clock=self._clock,
                open_journal=functools.partial(self._get_journal, child_id.index),
                serve_connections=functools.partial(self._serve_connections, child_id.index),
                keep_journal_open=True,
            )
        else:
            service = SupervisorService(child_id, self.controller.environment)
        runner = ServiceRunner(service, self._clock, self.heartbeat_interval)
        worker = self.workers[process_id] = _InProcessWorker(process_id, child_id, runner)
        return worker

    async def wait_for_draining_nodes(self) -> Collection[str]:
        return await self.draining_node_polls.get()

    def get_handle(self, process_id: str) -> ProcessHandle:
        return self.workers[process_id].runner

    async def connect_to_broker(self, shard: int, listener_factory: ListenerFactory, /) -> None:
        await self._connector(shard, listener_factory)

    async def _open_channel(self, shard: int, listener_factory: ListenerFactory) -> None:
        await self._changes.wait_until(lambda: shard in self._broker_listener_factories)
        connect_in_process(self._broker_listener_factories[shard], listener_factory)

    async def _get_journal(self, shard: int) -> "Journal":
        return self._journals[shard]

    async def _serve_connections(self, shard: int, listener_factory: ListenerFactory) -> None:
        self._broker_listener_factories[shard] = listener_factory
        self._changes.notify()
        try:
            await asyncio.Event().wait()
        finally:
            del self._broker_listener_factories[shard]


class InProcessDeployment(Controller):
    """A controller whose children run in this process, with crash injection for tests."""

    def __init__(self, app_spec: AppSpec, platform: _InProcessPlatform, clock: Clock) -> None:
        super().__init__(app_spec, {}, platform, clock)
        self._workers = platform.workers
        platform.controller = self

    async def crash(self, name: str, *, index: int | None = None, counted: bool | None = False) -> None:
        """Kill the agent, the supervisor or the `"broker"` called `name`, and return once every child runs again.

        `index` selects one replica or shard. `"root"` selects the root supervisor, and so does the app's name unless
        a child has that name. `counted` says whether the restart counts towards `max_restarts`; `None` applies the
        rule for a real crash. Raises `NotFound` if nothing matches, and `SystemStopped` if the root escalates.
        """
        registry, root_id = self.registry, self.root_id

        def is_tree_running() -> bool:
            return all(map(registry.is_running, (root_id, *iterate_descendants(registry.topology, root_id))))

        await self.wait_until(is_tree_running)
        child_ids = [child_id for child_id in iterate_descendants(registry.topology, root_id) if child_id.name == name]
        if not child_ids and name in ("root", root_id.name):
            child_ids = [root_id]
        targets = {
            child_id: registry.get_process(child_id) for child_id in child_ids if index in (None, child_id.index)
        }
        if not targets:
            index_label = "" if index is None else f" with index {index}"
            raise NotFound(f'No child named {name!r}{index_label} is running. Name an agent, a supervisor or "broker".')
        runners = [self._workers[process.id].runner for process in targets.values() if process]
        await asyncio.gather(*(runner.kill("a crash was injected", counted) for runner in runners))

        def are_targets_replaced() -> bool:
            return all(registry.get_process(child_id) is not process for child_id, process in targets.items())

        await self.wait_until(lambda: are_targets_replaced() and is_tree_running())

    async def crash_replica(self, process_id: str) -> None:
        """Call `crash` for the replica whose process has the id `process_id`, unless that process has ended."""
        if (worker := self._workers.get(process_id)) and self.registry.get_process(worker.child_id) is worker:
            await self.crash(worker.child_id.name, index=worker.child_id.index)


@contextlib.asynccontextmanager
async def run_in_process(
    app_spec: AppSpec, journals: "Sequence[Journal]", clock: Clock, wrap_connector: ConnectorWrapper | None = None
) -> AsyncIterator[InProcessDeployment]:
    """Run `app_spec` for the duration of the context, with one of `journals` per shard. The journals stay open.

    `wrap_connector` is called once, and the connector that it returns opens every broker connection.
    """
    deployment = InProcessDeployment(app_spec, _InProcessPlatform(journals, clock, wrap_connector), clock)
    try:
        await deployment.start()
        yield deployment
    finally:
        await deployment.close()
