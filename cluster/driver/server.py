"""The controller's RPC server in the driver process."""

import asyncio
import contextlib
import hashlib
import logging
import secrets
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import msgspec

from raybus.actors.async_utils import BackgroundTasks, ChangeNotifier, cancel_and_wait
from raybus.actors.clock import Clock
from raybus.actors.errors import JournalError
from raybus.actors.journal.location import OwnershipLostError
from raybus.actors.protocol.channel import Channel
from raybus.cluster import telemetry
from raybus.cluster.bootstrap.bundles import replace_modules
from raybus.cluster.bootstrap.pickling import Shipment, build_agent_code, load_shipment
from raybus.cluster.bootstrap.ray_connection import get_node_ip
from raybus.cluster.bootstrap.ray_internals import get_bundle_directory
from raybus.cluster.driver.ray_platform import RayPlatform
from raybus.cluster.transport import endpoints
from raybus.cluster.transport.rpc import Endpoint, RpcCancel, RpcMethod, RpcRequest, RpcServer
from raybus.cluster.worker.log_forwarding import handle_record
from raybus.cluster.worker.output_forwarding import StreamName, write_to_stream
from raybus.supervision.controller.controller import Controller
from raybus.supervision.controller.reconfiguration import make_concurrent_deploy_error
from raybus.supervision.specs.application import AppSpec
from raybus.supervision.specs.supervisor import Child
from raybus.supervision.tree.lifecycle import ProcessFailure
from raybus.supervision.tree.topology import iterate_descendants

if TYPE_CHECKING:
    from prometheus_client import Metric

log = logging.getLogger("raybus")

PROGRESS_LOG_INTERVAL_SECONDS = 10.0


class ControllerServer:
    """Runs an app's controller on Ray, and serves it to workers and clients at `endpoint`. Create it with `run_app`."""

    controller: Controller
    endpoint: Endpoint
    _platform: RayPlatform

    def __init__(self, output_executor: ThreadPoolExecutor, shipment: Shipment) -> None:
        self.loop = asyncio.get_running_loop()
        self._output_executor = output_executor
        self._last_deploy = shipment
        self._deploys = ChangeNotifier()
        self._tasks = BackgroundTasks()
        self._deploy_lock = asyncio.Lock()
        self._close_task: asyncio.Task[None] | None = None

    @classmethod
    @contextlib.asynccontextmanager
    async def run_app(
        cls, app_spec: AppSpec, connection_string: str, shipment: Shipment
    ) -> AsyncIterator["ControllerServer"]:
        """Run `app_spec` on the journal `connection_string` for the duration of the context. Ray must be connected."""
        async with contextlib.AsyncExitStack() as stack:
            # A single thread preserves the order of worker output, and a full pipe cannot block the controller.
            server = cls(stack.enter_context(ThreadPoolExecutor(1, "raybus-output")), shipment)
            secret = secrets.token_bytes(32)
            listener = await endpoints.listen(get_node_ip(), secret, RpcRequest | RpcCancel, server._accept_connection)
            stack.push_async_callback(listener.close)
            server.endpoint = Endpoint(listener.address, secret)
            server._platform = RayPlatform(
                app_name=app_spec.name,
                shard_count=app_spec.shards,
                connection_string=connection_string,
                controller_endpoint=server.endpoint,
            )
            stack.push_async_callback(server._platform.close)
            await server._platform.detect_unavailable_nodes()
            if telemetry.is_prometheus_enabled():
                from raybus.cluster.prometheus_export import serve_metrics

                stack.enter_context(
                    serve_metrics(
                        lambda: asyncio.run_coroutine_threadsafe(server._collect_metrics(), server.loop).result()
                    )
                )
            server.controller = Controller(
                app_spec, build_agent_code(shipment.pickled_agents, shipment.bundle), server._platform, Clock()
            )
            stack.push_async_callback(server._close_controller)
            stack.push_async_callback(server._tasks.close)
            progress_task = asyncio.create_task(server._log_start_progress())
            try:
                await server.controller.start()
            finally:
                await cancel_and_wait(progress_task)
            server._platform.enable_standby_worker()
            server._tasks.start(server._close_after_takeover())
            yield server

    async def add_child(self, shipment: Shipment) -> None:
        """Add a child that another process has pickled. Raises `WiringError` if one of its modules is missing."""
        await self.add_loaded_child(await asyncio.to_thread(load_shipment, shipment), shipment)

    async def add_loaded_child(self, child: Child, shipment: Shipment) -> None:
        """Add `child`, whose modules are those of the last deploy."""
        await self.controller.add_child(child, build_agent_code(shipment.pickled_agents, self._last_deploy.bundle))

    async def deploy(self, shipment: Shipment) -> None:
        """Deploy an app that another process has pickled."""
        await self.deploy_loaded_app(None, shipment)

    async def deploy_loaded_app(self, app_spec: AppSpec | None, shipment: Shipment) -> None:
        """Deploy `app_spec`, or else the app in `shipment`. The deploy continues if its caller disconnects."""

        async def run_deploy() -> None:
            async with self._deploy_lock:
                with contextlib.ExitStack() as stack:
                    if app_spec is None:
                        modules = replace_modules(shipment.bundle, get_bundle_directory())
                        await asyncio.to_thread(stack.enter_context, modules)
                    spec = app_spec or await asyncio.to_thread(load_shipment, shipment)
                    await self.controller.deploy(spec, code=build_agent_code(shipment.pickled_agents, shipment.bundle))
                self._last_deploy = shipment
                self._deploys.notify()

        if self._deploy_lock.locked():
            raise make_concurrent_deploy_error(self.controller.root_id.name)
        await asyncio.shield(self._tasks.start(run_deploy()))

    async def wait_for_deploy(self, known_digest: bytes | None) -> tuple[bytes, Shipment]:
        """Return the digest and the shipment of the last deploy, once that digest is not `known_digest`."""

        def compute_digest() -> bytes:
            return hashlib.sha256(msgspec.msgpack.encode(self._last_deploy)).digest()

        await self._deploys.wait_until(lambda: compute_digest() != known_digest)
        return compute_digest(), self._last_deploy

    async def wait_for_failure(self) -> tuple[str, bool]:
        """Wait until the app fails. Return the error message, and whether another system has taken over."""
        return str(await self.controller.wait_for_failure()), self.controller.is_taken_over

    def report_journal_loss(self, error: JournalError) -> None:
        """Fail the app if `error` is a takeover, which an idle broker would never detect. Call it from any thread."""
        if isinstance(error, OwnershipLostError) and not self.loop.is_closed():
            failure = ProcessFailure("JournalError", str(error), is_takeover=True)
            self.loop.call_soon_threadsafe(self.controller.record_failure, failure)

    async def write_output(self, stream_name: StreamName, text: str) -> None:
        """Write a worker's `text` to the driver's stream `stream_name`."""
        await asyncio.shield(asyncio.wrap_future(self._output_executor.submit(write_to_stream, stream_name, text)))

    async def emit_log_record(self, encoded_record: bytes) -> None:
        """Pass a worker's log record to the driver's handlers."""
        await asyncio.shield(asyncio.wrap_future(self._output_executor.submit(handle_record, encoded_record)))

    def _close_controller(self) -> "asyncio.Task[None]":
        self._close_task = self._close_task or asyncio.create_task(self.controller.close())
        return self._close_task

    async def _close_after_takeover(self) -> None:
        """Remove the actors even if the script continues, so that clients find only the new owner."""
        await self.controller.registry.changes.wait_until(lambda: self.controller.is_taken_over)
        await asyncio.wait([self._close_controller()])
        await self._platform.close()  # The controller does not know the standby worker.

    async def _collect_metrics(self) -> "dict[str, list[Metric]]":
        workers = [worker for worker in self._platform.workers.values() if worker.child_id and worker.pid]
        metrics = await asyncio.gather(*(worker.collect_metrics() for worker in workers))
        return {f"{worker.child_id}/{worker.pid}": families for worker, families in zip(workers, metrics, strict=True)}

    def _accept_connection(self, channel: Channel) -> RpcServer:
        controller, registry, platform = self.controller, self.controller.registry, self._platform

        async def register_worker(process_id: str) -> None:
            platform.workers[process_id].set_control_connection(connection)

        methods: list[RpcMethod] = [
            # Called by supervisors.
            registry.wait_for_config,
            registry.list_started_children,
            registry.acquire_process,
            registry.mark_running,
            registry.get_health,
            registry.release_process,
            registry.record_restart,
            # Called by workers.
            register_worker,
            controller.get_broker_plan,
            controller.admit_replica,
            platform.register_broker,
            platform.locate_broker,
            self.write_output,
            self.emit_log_record,
            # Called by clients.
            controller.list_replicas,
            controller.get_tree,
            controller.list_restarts,
            controller.get_plan,
            controller.validate_payload,
            controller.remove_child,
            controller.scale_agent,
            self.add_child,
            self.deploy,
            self.wait_for_deploy,
            self.wait_for_failure,
        ]
        connection = RpcServer(channel, {method.__name__: method for method in methods})
        return connection

    async def _log_start_progress(self) -> None:
        registry, root_id = self.controller.registry, self.controller.root_id
        while True:
            await asyncio.sleep(PROGRESS_LOG_INTERVAL_SECONDS)
            child_ids = list(iterate_descendants(registry.topology, root_id))
            if pending_ids := [child_id for child_id in child_ids if not registry.is_running(child_id)]:
                next_id = next((child_id for child_id in pending_ids if child_id.kind != "supervisor"), pending_ids[0])
                log.warning(
                    "Starting %r: %d of %d actors are ready, and %r is next.",
                    *(root_id.name, len(child_ids) - len(pending_ids), len(child_ids), str(next_id)),
                )
