"""Starts an app on Ray, or attaches to one that is running there."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from raybus.actors.backoff import compute_backoff
from raybus.actors.errors import NotFound, RaybusError, SystemStopped
from raybus.actors.protocol.plan import Plan
from raybus.cluster import telemetry
from raybus.cluster.bootstrap.pickling import Shipment, pickle_agents
from raybus.cluster.bootstrap.ray_connection import connect_to_ray
from raybus.cluster.client import discovery
from raybus.cluster.client.rediscovery import rediscover_endpoint
from raybus.cluster.client.remote_deployment import RemoteDeployment, pack_app, pickle_child_agents
from raybus.cluster.driver.server import ControllerServer
from raybus.cluster.event_loops import run_in_background, run_on_loop
from raybus.cluster.transport.rpc import Endpoint, RpcClient
from raybus.supervision.controller.deployment import Deployment
from raybus.supervision.specs.application import AppSpec
from raybus.supervision.specs.supervisor import Child

if TYPE_CHECKING:
    from raybus.cluster.journal.factory import JournalLock

INITIAL_RECONNECT_DELAY_SECONDS = 0.25
MAX_RECONNECT_DELAY_SECONDS = 1.0


class _OwnedDeployment(RemoteDeployment):
    """A deployment whose controller runs on another thread of this process."""

    def __init__(self, app_name: str, server: ControllerServer, client: RpcClient) -> None:
        async def reject_reconnect() -> RpcClient:
            raise SystemStopped(f"The app {app_name!r} has stopped.")

        super().__init__(app_name, server.controller.shard_count, client, reject_reconnect)
        self._server = server

    @property
    def app_spec(self) -> AppSpec:
        return self._server.controller.app_spec

    async def add_child(self, child: Child) -> None:
        """Pass `child` itself to the controller, so that the spec keeps this process's classes. So does `deploy`."""
        await self._get_client()
        shipment = Shipment(b"", await asyncio.to_thread(pickle_child_agents, child))
        await run_on_loop(self._server.loop, self._server.add_loaded_child(child, shipment))

    async def deploy(self, app_spec: AppSpec, directory: str | None) -> None:
        await self._get_client()
        shipment = await asyncio.to_thread(pack_app, app_spec, directory)
        await run_on_loop(self._server.loop, self._server.deploy_loaded_app(app_spec, shipment))


@contextlib.asynccontextmanager
async def launch_app(
    app_spec: AppSpec, journal_lock: "JournalLock", address: str | None, shipment: Shipment | None = None
) -> AsyncIterator[Deployment]:
    """Run `app_spec` on Ray for the duration of the context, which is entered once every child is ready.

    `address` is as for `connect_to_ray`. `shipment` is the deploy that `app_spec` was loaded from, if any.
    """
    telemetry.install_providers(app_spec.name, is_driver=True)
    shipment = shipment or Shipment(b"", pickle_agents(app_spec.agents))
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(telemetry.flush_providers)
        server_context = ControllerServer.run_app(app_spec, journal_lock.connection_string, shipment)
        async with run_in_background("raybus-controller", server_context, connect_to_ray(address)) as server:
            journal_lock.on_loss(server.report_journal_loss)
            deployment = _OwnedDeployment(app_spec.name, server, await RpcClient.connect(server.endpoint))
            # Closed after the controller, so that clients can reach the brokers while the app drains.
            stack.push_async_callback(deployment.close)
            try:
                yield deployment
            finally:
                server.controller.grace_period = deployment.grace_period


@contextlib.asynccontextmanager
async def attach_to_app(app_name: str, address: str | None) -> AsyncIterator[Deployment]:
    """Connect to an app that another process runs, and reconnect whenever that app restarts.

    Raises `NotFound` if no app named `app_name` is reachable on the Ray cluster at `address`.
    """

    async def connect(endpoint: Endpoint) -> RpcClient:
        try:
            return await RpcClient.connect(endpoint)
        except OSError as error:
            raise NotFound(f"Cannot connect to the app {app_name!r} at {endpoint.address}: {error}") from None

    async def reconnect() -> RpcClient:
        for retry_index in itertools.count():
            await asyncio.sleep(
                compute_backoff(
                    retry_index,
                    initial_seconds=INITIAL_RECONNECT_DELAY_SECONDS,
                    max_seconds=MAX_RECONNECT_DELAY_SECONDS,
                )
            )
            with contextlib.suppress(RaybusError, OSError):
                client = await connect(await rediscover_endpoint(app_name, address))
                plan = await client.call(Plan, "get_plan")
                break
        if plan.shards != deployment.shard_count:
            await client.close()
            raise SystemStopped(f"The app {app_name!r} has restarted with shards={plan.shards}. Connect again.")
        return client

    client = await connect(await asyncio.to_thread(discovery.find_endpoint, app_name, address))
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(client.close)
        deployment = RemoteDeployment(app_name, (await client.call(Plan, "get_plan")).shards, client, reconnect)
        stack.push_async_callback(deployment.close)
        yield deployment
