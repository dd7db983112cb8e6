"""The `Platform` for Ray. The driver owns every actor, so Ray removes all of them if the driver dies."""

import asyncio
import contextlib
import itertools
import logging
import math
import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ray.exceptions import RayError

from raybus.actors.agents.agent import AgentSpec
from raybus.actors.async_utils import BackgroundTasks, ChangeNotifier, cancel_and_wait, wait_for_any
from raybus.actors.backoff import compute_backoff
from raybus.actors.clock import Clock
from raybus.actors.errors import SystemStopped
from raybus.actors.journal.location import MEMORY, is_directory_location
from raybus.actors.protocol.channel import ListenerFactory
from raybus.cluster import telemetry
from raybus.cluster.bootstrap.pickling import AgentCode
from raybus.cluster.bootstrap.ray_connection import get_node_id
from raybus.cluster.bootstrap.ray_internals import is_worker_output_printed
from raybus.cluster.driver import placement
from raybus.cluster.driver.capacity import check_capacity
from raybus.cluster.driver.node_monitor import NodeMonitor
from raybus.cluster.driver.worker_handle import WorkerHandle
from raybus.cluster.transport.endpoints import Address
from raybus.cluster.transport.rpc import Endpoint
from raybus.cluster.worker.actor import WorkerAssignment
from raybus.cluster.worker.log_forwarding import get_log_config
from raybus.cluster.worker.stubs import (
    HEARTBEAT_INTERVAL_SECONDS,
    INITIAL_BACKOFF_SECONDS,
    WorkerStub,
    connect_to_shard,
)
from raybus.supervision.controller.desired_state import AgentVersion
from raybus.supervision.tree.lifecycle import ProcessFailure, ProcessFailureError, ProcessHandle
from raybus.supervision.tree.topology import ChildId

log = logging.getLogger("raybus")

MAX_CONCURRENT_SPAWNS = 4
"""More concurrent spawns only slow each other down."""
SLOW_SPAWN_WARNING_SECONDS = 10.0
"""The wait for an actor after which the first warning is logged."""
STANDBY_SPAWN_DELAY_SECONDS = 1.0
"""An immediate standby spawn would slow down a short script, or the restart that used the previous standby."""
_SLOW_OPTION_NAMES = {"runtime_env", "label_selector", "scheduling_strategy"}


class RayPlatform:
    """Runs each process as a Ray actor that connects to `controller_endpoint`."""

    heartbeat_interval: float | None = HEARTBEAT_INTERVAL_SECONDS
    initial_backoff_seconds = INITIAL_BACKOFF_SECONDS

    def __init__(
        self,
        *,
        app_name: str,
        shard_count: int,
        connection_string: str,
        controller_endpoint: Endpoint,
    ) -> None:
        self.workers: dict[str, WorkerHandle] = {}
        self._actor_name_prefix = f"{app_name}/{secrets.token_hex(6)}"
        self._app_name = app_name
        self._shard_count = shard_count
        self._connection_string = connection_string
        self._has_remote_journal = connection_string != MEMORY and not is_directory_location(connection_string)
        self._controller_endpoint = controller_endpoint
        self._clock = Clock()
        self._driver_node_id = get_node_id()
        self._worker_numbers = itertools.count()
        self._spawn_semaphore = asyncio.Semaphore(MAX_CONCURRENT_SPAWNS)
        self._tasks = BackgroundTasks()
        self._changes = ChangeNotifier()
        self._brokers: dict[int, tuple[WorkerHandle, Address]] = {}
        self._node_monitor = NodeMonitor(self._tasks)
        self._standby_worker: WorkerHandle | None = None

    async def detect_unavailable_nodes(self) -> None:
        """Call it before the first spawn. A standby starts just after a node is lost, and must not wait for it."""
        nodes = await placement.list_live_nodes()
        await self._node_monitor.probe_nodes(node for node in nodes if node.id != self._driver_node_id)
        await self._node_monitor.refresh_draining_ids()

    async def validate_agents(self, agents: Sequence[AgentSpec]) -> None:
        check_capacity(agents, await placement.list_live_nodes())

    async def spawn_process(self, child_id: ChildId, agent: AgentVersion | None) -> WorkerHandle:
        if self._connection_string == MEMORY and self._is_broker_restart(child_id):
            raise SystemStopped(
                f'Broker shard {child_id.index} exited and journal="memory" is not durable, so its open runs are lost. '
                "Use a directory as the journal to survive a broker crash."
            )
        ray_options = agent.spec.ray_options if agent and isinstance(agent.spec, AgentSpec) else {}
        code: AgentCode = agent.code if agent else AgentCode(b"")
        assignment = WorkerAssignment(
            child_id=child_id,
            shard_count=self._shard_count,
            log_config=get_log_config(),
            connection_string=self._connection_string if child_id.kind == "broker" else "",
            pickled_spec=code.pickled_spec,
            bundle=code.bundle,
            app_name=self._app_name,
            otel_variables=telemetry.get_worker_variables(ray_options),
            forward_log_files=child_id.kind == "agent" and not is_worker_output_printed(),
        )
        while not (worker := await self._try_spawn(assignment, ray_options)):
            await self._clock.sleep(INITIAL_BACKOFF_SECONDS)
        return worker

    async def wait_for_draining_nodes(self) -> Collection[str]:
        await self._clock.sleep(HEARTBEAT_INTERVAL_SECONDS)
        return await self._node_monitor.refresh_draining_ids()

    def get_handle(self, process_id: str) -> ProcessHandle:
        return WorkerStub(process_id)

    async def connect_to_broker(self, shard: int, listener_factory: ListenerFactory, /) -> None:
        await connect_to_shard(self.locate_broker, shard, listener_factory)

    async def register_broker(self, process_id: str, shard: int, address: Address) -> None:
        """Record that the worker `process_id` serves `shard` at `address`."""
        self._brokers[shard] = self.workers[process_id], address
        self._changes.notify()

    async def locate_broker(self, shard: int) -> Endpoint:
        """Wait until `shard` has a broker that is not being killed, and return its endpoint."""
        await self._changes.wait_until(lambda: shard in self._brokers and not self._brokers[shard][0].kill_task)
        return Endpoint(self._brokers[shard][1], self._controller_endpoint.secret)

    def enable_standby_worker(self) -> None:
        """Keep one unassigned worker ready from now on, so that a restart does not wait for Python to start."""
        self._tasks.start(self._maintain_standby_worker())

    async def close(self) -> None:
        """Kill every worker."""
        await self._tasks.close()
        await asyncio.gather(*(worker.kill() for worker in list(self.workers.values())))

    async def _maintain_standby_worker(self) -> None:
        while True:
            await self._clock.sleep(STANDBY_SPAWN_DELAY_SECONDS)
            async with self._spawn_semaphore:
                if (node_id := self._driver_node_id) in self._node_monitor.draining_ids:
                    continue
                worker = self._create_worker(placement.build_affinity_options(node_id), node_id)
                try:
                    await worker.initialize()
                    await worker.preload_modules()
                except RayError:
                    await worker.kill()
                    continue
            self._standby_worker = worker
            await self._changes.wait_until(lambda: not self._standby_worker)

    async def _try_spawn(self, assignment: WorkerAssignment, ray_options: Mapping[str, Any]) -> WorkerHandle | None:
        """Return a worker that has accepted `assignment`, or `None` if the standby or the selected node has failed."""
        async with contextlib.AsyncExitStack() as spawn_permit:
            await spawn_permit.enter_async_context(self._spawn_semaphore)
            known_draining_ids = self._node_monitor.draining_ids
            worker = await self._acquire_worker(assignment.child_id, ray_options)
            worker.child_id = assignment.child_id
            was_standby = bool(worker.pid)
            assign_task = asyncio.create_task(worker.assign_service(assignment))
            is_assigned = False
            try:
                if was_standby:
                    has_responded = await wait_for_any(self._clock, HEARTBEAT_INTERVAL_SECONDS, assign_task)
                else:
                    has_responded = await self._wait_for_placement(worker, ray_options, assign_task, spawn_permit)
                if not has_responded:
                    return None
                assign_task.result()
                is_assigned = True
                return worker
            except RayError as error:
                if was_standby or (worker.node_id and await worker.is_node_dead()):
                    return None
                if (
                    worker.node_id not in known_draining_ids
                    and worker.node_id in await self._node_monitor.refresh_draining_ids()
                ):
                    return None
                failure = ProcessFailure("RayError", f"Ray could not start its process. {error}")
                raise ProcessFailureError(failure) from None
            finally:
                if not is_assigned:
                    worker.kill()
                    await cancel_and_wait(assign_task)

    async def _acquire_worker(self, child_id: ChildId, ray_options: Mapping[str, Any]) -> WorkerHandle:
        """Select a node for the child, and return the standby worker or a new worker on that node."""
        if placement.has_constraints(ray_options):
            spread_options = placement.build_spread_options(ray_options, self._node_monitor.unreachable_ids)
            return self._create_worker(spread_options, node_id="")
        node_id = self._driver_node_id
        # A shard is unavailable without its broker, so a restarting broker uses the standby instead of its old node.
        prefers_standby = self._is_broker_restart(child_id) and self._standby_worker
        draining_ids = self._node_monitor.draining_ids
        must_leave = node_id in draining_ids and (child_id.kind != "broker" or self._has_remote_journal)
        if must_leave or (self._should_spread(child_id) and not prefers_standby):
            live_nodes = await placement.list_live_nodes()
            nodes = [node for node in live_nodes if node.id not in self._node_monitor.unreachable_ids | draining_ids]
            placements = [
                (worker.child_id, worker.node_id)
                for worker in self.workers.values()
                if worker.child_id and self._should_spread(worker.child_id) and not worker.kill_task
            ]
            node_id = placement.select_least_loaded_node(nodes, self._driver_node_id, child_id, placements)
            if node_id in draining_ids:  # No other node is left, so Ray places the actor when one joins.
                return self._create_worker(placement.build_spread_options(ray_options, draining_ids), node_id="")
        if self._standby_worker and node_id == self._driver_node_id and not ray_options:
            worker, self._standby_worker = self._standby_worker, None
            self._changes.notify()
            return worker
        return self._create_worker({**ray_options, **placement.build_affinity_options(node_id)}, node_id)

    def _is_broker_restart(self, child_id: ChildId) -> bool:
        return child_id.kind == "broker" and child_id.index in self._brokers

    def _should_spread(self, child_id: ChildId) -> bool:
        """Return whether the child benefits from other nodes. The rest stay with the driver, whose loss is fatal."""
        is_spread_broker = child_id.kind == "broker" and self._shard_count > 1 and self._has_remote_journal
        return child_id.kind == "agent" or is_spread_broker

    def _create_worker(self, ray_options: dict[str, Any], node_id: str) -> WorkerHandle:
        process_id = f"{self._actor_name_prefix}/{next(self._worker_numbers)}"
        worker = self.workers[process_id] = WorkerHandle(
            process_id=process_id,
            controller_endpoint=self._controller_endpoint,
            ray_options=ray_options,
            node_id=node_id,
            driver_node_id=self._driver_node_id,
            on_kill=self._on_worker_kill,
        )
        return worker

    def _on_worker_kill(self, worker: WorkerHandle) -> None:
        if worker.is_partitioned:
            self._node_monitor.mark_unreachable(worker.node_id)
        assert worker.kill_task
        worker.kill_task.add_done_callback(lambda _: self.workers.pop(worker.id))

    async def _wait_for_placement(
        self,
        worker: WorkerHandle,
        ray_options: Mapping[str, Any],
        assign_task: "asyncio.Task[None]",
        spawn_permit: contextlib.AsyncExitStack,
    ) -> bool:
        """Wait for `assign_task`, with warnings at doubling intervals. Return False if placement must be repeated."""
        excluded_node_ids, started_at, warning_count = self._node_monitor.unreachable_ids, time.monotonic(), 0
        while not await wait_for_any(self._clock, HEARTBEAT_INTERVAL_SECONDS, assign_task):
            if not worker.node_id:
                if self._node_monitor.unreachable_ids != excluded_node_ids:
                    return False
            elif worker.node_id != self._driver_node_id and await self._node_monitor.is_unreachable(worker.node_id):
                return False
            warn_after_seconds = compute_backoff(
                warning_count, initial_seconds=SLOW_SPAWN_WARNING_SECONDS, max_seconds=math.inf
            )
            if time.monotonic() - started_at >= warn_after_seconds:
                log.warning(
                    "%r has waited %.0f s for Ray to provide its %s.",
                    *(str(worker.child_id), warn_after_seconds, _describe_requirements(ray_options)),
                )
                warning_count += 1
                # An actor with options can wait indefinitely. Without options, the cause is load on the node.
                if ray_options:
                    await spawn_permit.aclose()
        return True


def _describe_requirements(ray_options: Mapping[str, Any]) -> str:
    resources = placement.format_resources(placement.get_required_resources(ray_options))
    return " and its ".join(filter(None, [resources, *sorted(ray_options.keys() & _SLOW_OPTION_NAMES)])) or "process"
