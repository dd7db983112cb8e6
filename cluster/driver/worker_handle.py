"""The driver's handle to one worker: its Ray actor and its control connection."""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayError

from raybus.actors.async_utils import wait_for_any
from raybus.actors.clock import Clock
from raybus.cluster.driver.placement import find_live_node
from raybus.cluster.transport.rpc import Endpoint, RpcServer
from raybus.cluster.worker.actor import WorkerActor, WorkerAssignment
from raybus.cluster.worker.stubs import RAY_NAMESPACE
from raybus.supervision.tree.topology import ChildId

if TYPE_CHECKING:
    from prometheus_client import Metric

METRICS_TIMEOUT_SECONDS = 3.0
DEATH_DETECTION_SECONDS = 1.5
"""The time within which Ray reports the death of a process on a live node."""
KILL_TIMEOUT_SECONDS = 10.0
"""The maximum wait for a killed process to exit. Ray waits 5 s for a hung process before it sends SIGKILL."""


@functools.cache
def _get_actor_class() -> Any:
    # Ray schedules an actor without resource requirements through a random node, which may be unreachable.
    return ray.remote(num_cpus=0, memory=1)(WorkerActor)


class WorkerHandle:
    """Creates a Ray actor named `process_id`, and implements `Process` for it.

    `node_id` is the requested node, or empty if Ray chooses, until `initialize` sets the actual node. `on_kill` is
    called when the first `kill` begins.
    """

    def __init__(
        self,
        *,
        process_id: str,
        controller_endpoint: Endpoint,
        ray_options: dict[str, Any],
        node_id: str,
        driver_node_id: str,
        on_kill: Callable[["WorkerHandle"], None],
    ) -> None:
        self.id = process_id
        self.pid = 0
        self.node_id = node_id
        self.child_id: ChildId | None = None
        self.kill_task: asyncio.Task[None] | None = None
        self._actor: Any = None
        self._on_kill = on_kill
        self._driver_node_id = driver_node_id
        self._control_connection: RpcServer | None = None
        self._disconnected_at: float | None = None
        self._create_task = asyncio.create_task(asyncio.to_thread(self._create_actor, controller_endpoint, ray_options))

    @property
    def is_partitioned(self) -> bool:
        return (
            self.node_id != self._driver_node_id
            and self._disconnected_at is not None
            and time.monotonic() - self._disconnected_at > DEATH_DETECTION_SECONDS
        )

    async def initialize(self) -> None:
        """Wait until the actor has connected to the controller, and set `pid` and `node_id`. Raises `RayError`."""
        await asyncio.shield(self._create_task)
        self.pid, self.node_id = await self._actor.initialize.remote()

    async def preload_modules(self) -> None:
        """Make the initialized worker import the modules of every service. Raises `RayError`."""
        await self._actor.preload_modules.remote()

    async def assign_service(self, assignment: WorkerAssignment) -> None:
        """Send `assignment` to the worker, initializing it first if necessary. Raises `RayError`."""
        if not self.pid:
            await self.initialize()
        await self._actor.assign_service.remote(assignment)

    async def collect_metrics(self) -> "list[Metric]":
        """Return the worker's Prometheus metrics, or none if it is dead or does not respond."""
        try:
            async with asyncio.timeout(METRICS_TIMEOUT_SECONDS):
                metrics: list[Metric] = await self._actor.collect_metrics.remote()
        except (RayError, TimeoutError):
            return []
        return metrics

    def set_control_connection(self, connection: RpcServer) -> None:
        """Use `connection` to detect the worker's exit or a network partition."""

        def record_disconnect(_: object) -> None:
            self._disconnected_at = time.monotonic()

        self._control_connection = connection
        connection.disconnected.add_done_callback(record_disconnect)

    async def is_node_dead(self) -> bool:
        return self.node_id != self._driver_node_id and await find_live_node(self.node_id) is None

    def kill(self) -> "asyncio.Future[None]":
        """Start killing the actor immediately. The kill completes even if the returned future is cancelled."""
        if not self.kill_task:
            self.kill_task = asyncio.create_task(self._kill_actor())
            self._on_kill(self)
        return asyncio.shield(self.kill_task)

    def _create_actor(self, controller_endpoint: Endpoint, ray_options: dict[str, Any]) -> None:
        self._actor = (
            _get_actor_class()
            .options(**ray_options, name=self.id, namespace=RAY_NAMESPACE, enable_task_events=False)
            .remote(self.id, controller_endpoint)
        )

    async def _kill_actor(self) -> None:
        await asyncio.wait([self._create_task])
        if self._actor is not None:
            await asyncio.to_thread(ray.kill, self._actor)
        if self._control_connection:
            await wait_for_any(Clock(), KILL_TIMEOUT_SECONDS, self._control_connection.disconnected)
            self._control_connection.channel.close()
