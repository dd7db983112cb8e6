"""What a standby does while it waits: it stays connected to Ray, and follows the deploys of the running app."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from raybus.actors.async_utils import cancel_and_wait
from raybus.actors.errors import RaybusError
from raybus.cluster.bootstrap.bundles import replace_modules
from raybus.cluster.bootstrap.pickling import Shipment, load_shipment, pickle_agents
from raybus.cluster.bootstrap.ray_connection import connect_to_ray
from raybus.cluster.bootstrap.ray_internals import get_bundle_directory
from raybus.cluster.client import discovery
from raybus.cluster.event_loops import run_in_background
from raybus.cluster.transport.rpc import Endpoint, RpcClient
from raybus.supervision.specs.application import AppSpec

_RETRY_SECONDS = 1.0


class Standby:
    """Holds the code that a takeover starts: that of the running app's last deploy, or else the standby's own."""

    def __init__(self, app_spec: AppSpec) -> None:
        self._app_spec = app_spec
        self._shipment = Shipment(b"", pickle_agents(app_spec.agents))
        self._follow_task: asyncio.Task[None] | None = None

    @classmethod
    @contextlib.asynccontextmanager
    async def prepare(cls, app_spec: AppSpec, address: str | None) -> AsyncIterator["Standby"]:
        """Stay connected to Ray during the block. Raises `WiringError` if `app_spec` cannot be pickled."""
        standby, endpoint = cls(app_spec), None
        # Before this process joins its own cluster, it can also find an app on another local one.
        with contextlib.suppress(RaybusError, OSError):
            endpoint = await asyncio.to_thread(discovery.find_endpoint, app_spec.name, address)
        async with run_in_background("raybus-standby", contextlib.nullcontext(), connect_to_ray(address)):
            standby._follow_task = asyncio.create_task(standby._follow_deploys(endpoint))
            try:
                yield standby
            finally:
                await cancel_and_wait(standby._follow_task)

    def take_over(self) -> tuple[AppSpec, Shipment]:
        """Stop following, and return the app to launch. Raises `WiringError` if a deploy cannot be loaded here."""
        assert self._follow_task is not None
        self._follow_task.cancel()
        if not self._shipment.pickled_spec:
            return self._app_spec, self._shipment
        with replace_modules(self._shipment.bundle, get_bundle_directory()):
            return load_shipment(self._shipment), self._shipment

    async def _follow_deploys(self, endpoint: Endpoint | None) -> None:
        known_digest = None
        while True:
            with contextlib.suppress(RaybusError, OSError):
                endpoint = endpoint or await asyncio.to_thread(discovery.find_endpoint, self._app_spec.name, None)
                async with contextlib.AsyncExitStack() as stack:
                    stack.push_async_callback((client := await RpcClient.connect(endpoint)).close)
                    while True:
                        known_digest, shipment = await client.call(
                            tuple[bytes, Shipment], "wait_for_deploy", known_digest
                        )
                        if shipment.pickled_spec:
                            self._shipment = shipment
            endpoint = None
            await asyncio.sleep(_RETRY_SECONDS)
