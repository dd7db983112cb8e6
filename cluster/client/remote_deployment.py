"""A `Deployment` that calls the controller over RPC."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TypeVar

from raybus.actors.agents.agent import AgentSpec
from raybus.actors.errors import SystemStopped
from raybus.actors.protocol.channel import ListenerFactory
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.views import RestartInfo
from raybus.cluster.bootstrap.bundles import create_bundle
from raybus.cluster.bootstrap.pickling import Shipment, pickle_agents, pickle_child
from raybus.cluster.transport.rpc import DisconnectedError, Endpoint, RpcClient
from raybus.cluster.worker.stubs import connect_to_shard
from raybus.supervision.controller.deployment import ReplicaInfo, TreeNode
from raybus.supervision.specs.application import AppSpec
from raybus.supervision.specs.supervisor import Child, Supervisor
from raybus.supervision.tree.supervisor import GRACE_PERIOD_SECONDS

T = TypeVar("T")

RECONNECT_TIMEOUT_SECONDS = 30.0
"""The time for which a call waits for an app that is not running."""


def pickle_child_agents(child: Child) -> dict[str, bytes]:
    """Return the pickle of each agent that `child` is or contains."""
    descendants = Supervisor("parent", child).iterate_descendants()
    return pickle_agents(descendant for descendant in descendants if isinstance(descendant, AgentSpec))


def pack_app(app_spec: AppSpec, directory: str | None) -> Shipment:
    """Return the shipment for a deploy of `app_spec`. `directory` is as for `create_bundle`."""
    pickled_agents = pickle_agents(app_spec.agents)  # First, since its errors name the agent.
    return Shipment(pickle_child(replace(app_spec)), pickled_agents, create_bundle(directory))


class RemoteDeployment:
    """Implements `Deployment`. After `client` disconnects, `reconnect` must wait for the app and return a new client.

    Methods raise `SystemStopped` if the app stays unreachable for `RECONNECT_TIMEOUT_SECONDS`. `connect_to_broker` and
    `wait_for_failure` have no timeout.
    """

    def __init__(
        self, app_name: str, shard_count: int, client: RpcClient, reconnect: Callable[[], Awaitable[RpcClient]]
    ) -> None:
        self.shard_count = shard_count
        self.grace_period = GRACE_PERIOD_SECONDS
        self._app_name = app_name
        self._client = client
        self._reconnect = reconnect
        self._reconnect_lock = asyncio.Lock()
        self._is_closed = False

    @property
    def app_spec(self) -> AppSpec | None:
        return None

    async def close(self) -> None:
        """Close the connection to the controller. Later calls raise `SystemStopped`."""
        self._is_closed = True
        await self._client.close()

    async def connect_to_broker(self, shard: int, listener_factory: ListenerFactory, /) -> None:
        await connect_to_shard(self._locate_broker, shard, listener_factory)

    async def list_replicas(self) -> list[ReplicaInfo]:
        return await self._call_with_retry(list[ReplicaInfo], "list_replicas")

    async def get_tree(self) -> TreeNode:
        return await self._call_with_retry(TreeNode, "get_tree")

    async def list_restarts(self) -> list[RestartInfo]:
        return await self._call_with_retry(list[RestartInfo], "list_restarts")

    async def get_plan(self) -> Plan:
        return await self._call_with_retry(Plan, "get_plan")

    async def validate_payload(self, topic: str, payload: bytes) -> None:
        await self._call_with_retry(object, "validate_payload", topic, payload)

    async def add_child(self, child: Child) -> None:
        await self._call_once("add_child", Shipment(pickle_child(child), pickle_child_agents(child)))

    async def deploy(self, app_spec: AppSpec, directory: str | None) -> None:
        await self._call_once("deploy", await asyncio.to_thread(pack_app, app_spec, directory))

    async def remove_child(self, name: str) -> None:
        await self._call_once("remove_child", name)

    async def scale_agent(self, name: str, replicas: int | tuple[int, int]) -> None:
        await self._call_once("scale_agent", name, replicas)

    async def wait_for_failure(self) -> Exception:
        """A takeover is a failure only for the process that runs the app. A client moves to the new owner."""
        try:
            while True:
                message, is_taken_over = await self._call_with_retry(
                    tuple[str, bool], "wait_for_failure", use_timeout=False
                )
                if not is_taken_over or self.app_spec is not None:
                    return SystemStopped(message)
                await self._client.close()
        except SystemStopped as error:
            return error

    async def _locate_broker(self, shard: int) -> Endpoint:
        return await self._call_with_retry(Endpoint, "locate_broker", shard, use_timeout=False)

    async def _call_with_retry(
        self, result_type: type[T], method: str, *arguments: object, use_timeout: bool = True
    ) -> T:
        """Call a read-only method, and repeat the call if the app restarts before it responds."""
        while True:
            client = await (self._get_client_with_timeout() if use_timeout else self._get_client())
            with contextlib.suppress(DisconnectedError):
                return await client.call(result_type, method, *arguments)

    async def _call_once(self, method: str, *arguments: object) -> None:
        """Call a method that changes the app, and therefore cannot be repeated."""
        client = await self._get_client_with_timeout()
        try:
            await client.call(object, method, *arguments)
        except DisconnectedError:
            raise SystemStopped(f"The app {self._app_name!r} stopped before the change was complete.") from None

    async def _get_client(self) -> RpcClient:
        """Return a connected client, reconnecting if necessary."""
        async with self._reconnect_lock:
            if self._is_closed:
                raise SystemStopped(f"The connection to {self._app_name!r} was closed when its `async with` exited.")
            if self._client.disconnected.done():
                self._client = await self._reconnect()
        return self._client

    async def _get_client_with_timeout(self) -> RpcClient:
        try:
            async with asyncio.timeout(RECONNECT_TIMEOUT_SECONDS):
                return await self._get_client()
        except TimeoutError:
            raise SystemStopped(
                f"The app {self._app_name!r} is not running, and did not restart within "
                f"{RECONNECT_TIMEOUT_SECONDS:g} s."
            ) from None
