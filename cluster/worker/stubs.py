"""Client stubs for the controller, the process registry and other workers."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

import ray
from ray.exceptions import ActorUnavailableError, OutOfMemoryError, RayActorError

from raybus.actors.protocol.channel import ListenerFactory
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.wire import FromBroker
from raybus.cluster.event_loops import run_on_loop
from raybus.cluster.transport import endpoints
from raybus.cluster.transport.rpc import Endpoint, RpcClient
from raybus.cluster.worker.exit_status import ExitStatusReader
from raybus.supervision.tree.lifecycle import (
    ExitReason,
    HealthStatus,
    ProcessDiedError,
    ProcessStatus,
    TerminationResult,
)
from raybus.supervision.tree.topology import ChildId, SupervisorConfig

T = TypeVar("T")

RAY_NAMESPACE = "raybus"
HEARTBEAT_INTERVAL_SECONDS = 2.0
INITIAL_BACKOFF_SECONDS = 0.1
RETRY_DELAY_SECONDS = 0.05


async def connect_to_shard(
    locate_broker: Callable[[int], Awaitable[Endpoint]], shard: int, listener_factory: ListenerFactory
) -> None:
    """Connect to the broker of `shard`, retrying with a new result of `locate_broker` until a connection succeeds."""
    while True:
        endpoint = await locate_broker(shard)
        try:
            return await endpoints.connect(endpoint.address, endpoint.secret, FromBroker, listener_factory)
        except OSError:
            await asyncio.sleep(RETRY_DELAY_SECONDS)


class WorkerStub:
    """Implements `ProcessHandle` for the Ray actor named `process_id`."""

    def __init__(self, process_id: str) -> None:
        self._actor_name = process_id
        self._actor: Any = None
        self._exit_status: ExitStatusReader | None = None

    async def start(self) -> ProcessStatus:
        return await self._call_actor("start")

    async def poll_status(self) -> ProcessStatus:
        return await self._call_actor("poll_status")

    async def stop(self, grace_period: float) -> ProcessStatus:
        return await self._call_actor("stop", grace_period)

    async def _call_actor(self, method: str, *arguments: object) -> ProcessStatus:
        try:
            self._actor = self._actor or await asyncio.to_thread(ray.get_actor, self._actor_name, RAY_NAMESPACE)
        except ValueError:
            raise ProcessDiedError("its process died") from None
        while True:
            try:
                self._exit_status = self._exit_status or ExitStatusReader(*await self._actor.get_identity.remote())
                status: ProcessStatus = await getattr(self._actor, method).remote(*arguments)
                return status
            except ActorUnavailableError:
                # Ray has not yet determined whether the actor is dead. The supervisor sees an unresponsive process.
                await asyncio.sleep(RETRY_DELAY_SECONDS)
            except OutOfMemoryError:
                raise ProcessDiedError("Ray killed it, because its node was running out of memory") from None
            except RayActorError:
                cause = await self._exit_status.describe_exit() if self._exit_status else None
                raise ProcessDiedError(cause or "its process died") from None


class RegistryStub:
    """Implements `RegistryClient` over RPC."""

    def __init__(self, client: RpcClient) -> None:
        self._call = client.call

    async def wait_for_config(self, supervisor_id: ChildId, known_config: SupervisorConfig | None) -> SupervisorConfig:
        return await self._call(SupervisorConfig, "wait_for_config", supervisor_id, known_config)

    async def list_started_children(self, supervisor_id: ChildId) -> list[ChildId]:
        return await self._call(list[ChildId], "list_started_children", supervisor_id)

    async def acquire_process(self, child_id: ChildId) -> str:
        return await self._call(str, "acquire_process", child_id)

    async def mark_running(self, process_id: str) -> None:
        await self._call(object, "mark_running", process_id)

    async def get_health(self, process_id: str) -> HealthStatus:
        return await self._call(HealthStatus, "get_health", process_id)

    async def release_process(
        self, process_id: str, exit_reason: ExitReason, include_descendants: bool
    ) -> TerminationResult:
        result = await self._call(str, "release_process", process_id, exit_reason, include_descendants)
        return cast(TerminationResult, result)

    async def record_restart(
        self, child_id: ChildId, supervisor_id: ChildId, cause: str, is_counted: bool, include_descendants: bool
    ) -> None:
        await self._call(object, "record_restart", child_id, supervisor_id, cause, is_counted, include_descendants)


class ControllerStub:
    """Implements `ControllerClient` over RPC. Create it on the event loop of `client`, and call it from any loop."""

    def __init__(self, client: RpcClient) -> None:
        self._client = client
        self._client_loop = asyncio.get_running_loop()

    async def connect_to_broker(self, shard: int, listener_factory: ListenerFactory, /) -> None:
        await connect_to_shard(self._locate_broker, shard, listener_factory)

    async def get_broker_plan(self) -> Plan:
        return await self._call(Plan, "get_broker_plan")

    async def admit_replica(self, child_id: ChildId) -> None:
        await self._call(object, "admit_replica", child_id)

    async def register_broker(self, process_id: str, shard: int, address: endpoints.Address) -> None:
        """Report that the worker `process_id` serves `shard` at `address`."""
        await self._call(object, "register_broker", process_id, shard, address)

    async def _locate_broker(self, shard: int) -> Endpoint:
        return await self._call(Endpoint, "locate_broker", shard)

    async def _call(self, result_type: type[T], method: str, *arguments: object) -> T:
        return await run_on_loop(self._client_loop, self._client.call(result_type, method, *arguments))
