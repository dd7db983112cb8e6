"""The controller in the driver: starts and stops the app, supervises the root, and serves the `Deployment` API."""

import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from raybus.actors.async_utils import BackgroundTasks, run_with_timeout, wait_for_any
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.clock import Clock
from raybus.actors.errors import JournalError, RaybusError, SystemStopped, WiringError, rebuild_error
from raybus.actors.protocol.channel import ListenerFactory
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.views import RestartInfo
from raybus.actors.protocol.wire import DrainShard, ListRestarts, StoreRestarts
from raybus.actors.serialization import get_codec
from raybus.supervision.controller.autoscaler import run_autoscaler
from raybus.supervision.controller.deployment import ReplicaInfo, TreeNode
from raybus.supervision.controller.desired_state import CodeByAgent
from raybus.supervision.controller.platform import Platform, Process
from raybus.supervision.controller.process_registry import ProcessRegistry
from raybus.supervision.controller.reconfiguration import Reconfigurator
from raybus.supervision.specs.application import AppSpec
from raybus.supervision.specs.supervisor import Child
from raybus.supervision.tree.health_monitor import SupervisorEnvironment
from raybus.supervision.tree.lifecycle import ProcessFailure, ProcessFailureError, describe_error
from raybus.supervision.tree.supervisor import GRACE_PERIOD_SECONDS, SupervisorService
from raybus.supervision.tree.topology import DRIVER_ID, ChildId


class Controller:
    """Runs `app_spec` on `platform`. Implements `Deployment` for its own event loop, and `ControllerClient`."""

    def __init__(self, app_spec: AppSpec, code: CodeByAgent, platform: Platform, clock: Clock) -> None:
        self.shard_count = app_spec.shards
        self.grace_period = GRACE_PERIOD_SECONDS
        self._platform = platform
        self._clock = clock
        self._broker_client = BrokerClient(platform.connect_to_broker, self.shard_count, clock)
        self.registry = ProcessRegistry(self._spawn_process, self._broker_client, self.shard_count, clock)
        self.environment = SupervisorEnvironment(
            registry=self.registry,
            get_handle=platform.get_handle,
            clock=clock,
            heartbeat_interval=platform.heartbeat_interval,
            initial_backoff_seconds=platform.initial_backoff_seconds,
        )
        self._driver_supervisor = SupervisorService(DRIVER_ID, self.environment)
        self._tasks = BackgroundTasks(on_error=lambda error: self.record_failure(describe_error(error)))
        self._reconfiguration_tasks = BackgroundTasks()
        self._reconfigurator = Reconfigurator(
            app_spec=app_spec,
            code=code,
            platform=platform,
            registry=self.registry,
            environment=self.environment,
            broker_client=self._broker_client,
            tasks=self._tasks,
            wait_until=self.wait_until,
        )
        self.root_id = self._reconfigurator.state.root_id
        self.is_taken_over = False
        """Whether the app has failed because another system has taken over its journal."""
        self._has_started = False
        self._failure: Exception | None = None

    @property
    def app_spec(self) -> AppSpec:
        return self._reconfigurator.state.app_spec

    async def start(self) -> None:
        """Return once every child is ready. Call `close` afterwards, even if this raises."""
        await self._platform.validate_agents(self.app_spec.agents)
        await self._broker_client.start()
        self._reconfigurator.apply_state(self._reconfigurator.state)
        self._tasks.start(self._driver_supervisor.start(self.record_failure))
        await self.wait_until(lambda: self.registry.is_running(self.root_id))
        self._has_started = True
        self._tasks.start(self._store_restarts())
        self._tasks.start(run_autoscaler(self._reconfigurator, self.registry, self._broker_client, self._clock))
        self._tasks.start(self._evacuate_draining_nodes())

    async def close(self) -> None:
        """Drain the brokers for up to `grace_period` seconds, then stop every process."""
        try:
            await self._reconfiguration_tasks.close()
            if self._has_started and not self._failure:
                with contextlib.suppress(RaybusError):
                    draining = self._broker_client.call_all(DrainShard(0), None)
                    await run_with_timeout(self._clock, self.grace_period, draining)
            self.registry.is_stopping = True
            await self._driver_supervisor.stop(0)
        finally:
            await self._tasks.close()
            await self._driver_supervisor.abort()
            await self.registry.close()
            await self._broker_client.close()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()`, a predicate on the registry, is true. If the app fails first, raise its error."""
        await self.registry.changes.wait_until(lambda: self._failure or condition())
        if self._failure:
            raise self._failure

    async def connect_to_broker(self, shard: int, listener_factory: ListenerFactory, /) -> None:
        await self._platform.connect_to_broker(shard, listener_factory)

    async def get_broker_plan(self) -> Plan:
        return self._reconfigurator.build_broker_plan()

    async def admit_replica(self, child_id: ChildId) -> None:
        await self.registry.wait_until_fenced(child_id.name)
        await self._reconfigurator.route_provisional_agent(child_id.name)

    async def list_replicas(self) -> list[ReplicaInfo]:
        child_ids = self._reconfigurator.list_child_ids()
        nodes = [self.registry.build_tree_node(child_id) for child_id in child_ids if child_id.kind == "agent"]
        return [ReplicaInfo(node.name, node.index, node.pid, node.node, node.restarts) for node in nodes]

    async def get_tree(self) -> TreeNode:
        return self.registry.build_tree_node(self.root_id)

    async def list_restarts(self) -> list[RestartInfo]:
        return list(self.registry.history.entries)

    async def validate_payload(self, topic: str, payload: bytes) -> None:
        if message_type := self.app_spec.message_types.get(topic):
            get_codec(message_type).load_strict(payload)

    async def get_plan(self) -> Plan:
        return self._reconfigurator.routed_state.app_spec.plan

    async def wait_for_failure(self) -> Exception:
        await self.registry.changes.wait_until(lambda: self._failure)
        assert self._failure
        return self._failure

    def record_failure(self, failure: ProcessFailure) -> None:
        """Mark the app as failed. The first failure is the one that callers receive."""
        error = rebuild_error(failure.kind, failure.message)
        if self._has_started or not isinstance(error, WiringError | JournalError):
            outcome = "has stopped" if self._has_started else "could not start"
            error = SystemStopped(f"The app {self.root_id.name!r} {outcome}. {failure.message}")
        self._failure = self._failure or error
        self.is_taken_over |= failure.is_takeover
        self.registry.is_stopping = True
        self.registry.changes.notify()

    async def add_child(self, child: Child, code: CodeByAgent | None = None) -> None:
        await self._run_reconfiguration(self._reconfigurator.add_child(child, code or {}))

    async def deploy(self, app_spec: AppSpec, directory: str | None = None, code: CodeByAgent | None = None) -> None:
        """In this process nothing is shipped, so `directory` has no effect."""
        await self._run_reconfiguration(self._reconfigurator.deploy(app_spec, code or {}))

    async def remove_child(self, name: str) -> None:
        await self._run_reconfiguration(self._reconfigurator.remove_child(name))

    async def scale_agent(self, name: str, replicas: int | tuple[int, int]) -> None:
        await self._run_reconfiguration(self._reconfigurator.scale_agent(name, replicas))

    async def _run_reconfiguration(self, reconfiguration: Coroutine[Any, Any, None]) -> None:
        """Run `reconfiguration` in its own task, so that cancelling the caller cannot leave it partially applied."""
        task = self._reconfiguration_tasks.start(reconfiguration)
        failure_task = self._reconfiguration_tasks.start(self.wait_for_failure())
        try:
            await wait_for_any(self._clock, None, task, failure_task)
        finally:
            failure_task.cancel()
        if not task.done() or task.cancelled():
            raise self._failure or SystemStopped("The system stopped before the change was complete.")
        task.result()

    async def _store_restarts(self) -> None:
        """Load the restarts of earlier starts from the journal, and then write each new one to it."""
        history = self.registry.history
        history.restore_entries(await self._broker_client.query_shard(0, ListRestarts()))
        while True:
            await self.registry.changes.wait_until(lambda: history.unstored_entries)
            request = StoreRestarts(0, list(history.unstored_entries))
            history.unstored_entries.clear()
            with contextlib.suppress(JournalError):  # The log has them, and the broker's supervisor handles an outage.
                await self._broker_client.call(0, request)

    async def _evacuate_draining_nodes(self) -> None:
        while True:
            await self._reconfigurator.relocate_replicas(await self._platform.wait_for_draining_nodes())

    async def _spawn_process(self, child_id: ChildId) -> Process:
        try:
            return await self._platform.spawn_process(child_id, self._reconfigurator.state.find_member(child_id))
        except SystemStopped as error:
            failure = ProcessFailure("SystemStopped", str(error))
            self.record_failure(failure)
            raise ProcessFailureError(failure) from None
