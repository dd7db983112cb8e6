"""The only Ray actor class: a generic worker to which the driver assigns a supervisor, a broker or a replica.

Ray's event loop serves the supervisor's calls and the control connection to the driver. A broker or replica runs on a
second event loop, so the worker still responds while that loop is blocked.
"""

import asyncio
import contextlib
import functools
import importlib
import os
import pickle
import threading
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING

from msgspec import Struct

from raybus.actors.async_utils import run_with_timeout
from raybus.actors.clock import Clock
from raybus.actors.protocol.channel import ListenerFactory
from raybus.actors.protocol.wire import ToBroker, parse_invalid_request
from raybus.cluster import telemetry
from raybus.cluster.bootstrap.ray_connection import get_node_id, get_node_ip
from raybus.cluster.bootstrap.ray_internals import get_bundle_directory, get_worker_log_paths
from raybus.cluster.bootstrap.worker_modules import MODULES_BY_CHILD_KIND, SERVICE_MODULES
from raybus.cluster.event_loops import create_event_loop, run_on_loop
from raybus.cluster.transport import endpoints
from raybus.cluster.transport.rpc import Endpoint, RpcClient
from raybus.cluster.worker.exit_status import get_pid_namespace
from raybus.cluster.worker.gc_tuning import tune_garbage_collector
from raybus.cluster.worker.log_forwarding import LogConfig
from raybus.cluster.worker.output_forwarding import OutputForwarder
from raybus.cluster.worker.stubs import (
    HEARTBEAT_INTERVAL_SECONDS,
    INITIAL_BACKOFF_SECONDS,
    ControllerStub,
    RegistryStub,
    WorkerStub,
)
from raybus.supervision.tree.health_monitor import SupervisorEnvironment
from raybus.supervision.tree.lifecycle import (
    ProcessFailure,
    ProcessFailureError,
    ProcessStatus,
    Service,
    describe_error,
)
from raybus.supervision.tree.service_runner import ServiceRunner
from raybus.supervision.tree.services import BrokerService, ReplicaService
from raybus.supervision.tree.supervisor import SupervisorService
from raybus.supervision.tree.topology import ChildId

if TYPE_CHECKING:
    from prometheus_client import Metric

    from raybus.actors.agents.agent import AgentSpec
    from raybus.actors.journal.interface import Journal


class WorkerAssignment(Struct, frozen=True):
    """The child that a worker runs, with its configuration."""

    child_id: ChildId
    shard_count: int
    log_config: LogConfig
    connection_string: str = ""
    """The journal of a broker."""
    pickled_spec: bytes = b""
    """The `AgentSpec` of a replica."""
    bundle: bytes = b""
    """The source files that were deployed with that spec."""
    app_name: str = ""
    otel_variables: dict[str, str] = {}
    forward_log_files: bool = False
    """Whether to forward what is written directly to file descriptors 1 and 2."""


class WorkerActor:
    """A worker process. The driver calls `initialize` and `assign_service`; a supervisor uses it as `ProcessHandle`."""

    _client: RpcClient
    _output_forwarder: OutputForwarder
    _runner: ServiceRunner

    def __init__(self, process_id: str, controller_endpoint: Endpoint) -> None:
        self._process_id = process_id
        self._controller_endpoint = controller_endpoint
        self._clock = Clock()

    async def initialize(self) -> tuple[int, str]:
        """Open the control connection, whose loss terminates this process. Return the pid and the node id."""
        self._client = await RpcClient.connect(self._controller_endpoint)
        self._client.disconnected.add_done_callback(lambda _: os._exit(1))
        self._output_forwarder = OutputForwarder(self._client)
        await self._client.call(object, "register_worker", self._process_id)
        return os.getpid(), get_node_id()

    async def get_identity(self) -> tuple[int, str]:
        """Return the arguments of `ExitStatusReader` for this process."""
        return os.getpid(), get_pid_namespace()

    async def contact(self) -> SimpleNamespace:
        """Return the controller's endpoint, in standard types only, for a client that has found this actor by name.

        Clients of every release call this method, so its name and result must not change. A client of another
        protocol version then reaches the handshake, which reports the mismatch.
        """
        endpoint = self._controller_endpoint
        address = SimpleNamespace(host=endpoint.address.host, port=endpoint.address.port)
        return SimpleNamespace(address=address, secret=endpoint.secret)

    async def preload_modules(self) -> None:
        """Import the modules of every service, so that a later assignment starts quickly."""
        for module_name in SERVICE_MODULES:
            importlib.import_module(module_name)

    async def assign_service(self, assignment: WorkerAssignment) -> None:
        """Create the service for `assignment` without starting it."""
        self._output_forwarder.install(assignment.log_config)
        if assignment.forward_log_files:
            self._output_forwarder.tail_files(*get_worker_log_paths())
        os.environ.update(assignment.otel_variables)
        if assignment.bundle:
            from raybus.cluster.bootstrap.bundles import install_bundle

            await asyncio.to_thread(install_bundle, assignment.bundle, get_bundle_directory())
        service: Service
        if assignment.child_id.kind == "supervisor":
            environment = SupervisorEnvironment(
                registry=RegistryStub(self._client),
                get_handle=WorkerStub,
                clock=self._clock,
                heartbeat_interval=HEARTBEAT_INTERVAL_SECONDS,
                initial_backoff_seconds=INITIAL_BACKOFF_SECONDS,
            )
            service = SupervisorService(assignment.child_id, environment)
        else:
            service = self._create_threaded_service(assignment)
        self._runner = ServiceRunner(service, self._clock, HEARTBEAT_INTERVAL_SECONDS)

    async def start(self) -> ProcessStatus:
        return await self._flush_if_final(await self._runner.start())

    async def poll_status(self) -> ProcessStatus:
        return await self._flush_if_final(await self._runner.poll_status())

    async def stop(self, grace_period: float) -> ProcessStatus:
        return await self._flush_if_final(await self._runner.stop(grace_period))

    async def collect_metrics(self) -> "list[Metric]":
        """Return this process's metrics, for the driver's Prometheus endpoint."""
        from raybus.cluster.prometheus_export import collect_process_metrics

        return collect_process_metrics()

    async def _flush_if_final(self, status: ProcessStatus) -> ProcessStatus:
        """Return `status`. If it reports completion or failure, first forward the pending output."""
        if status.is_done or status.failure:
            await run_with_timeout(self._clock, HEARTBEAT_INTERVAL_SECONDS, self._output_forwarder.flush())
        return status

    def _create_threaded_service(self, assignment: WorkerAssignment) -> Service:
        controller, child_id = ControllerStub(self._client), assignment.child_id
        load_spec = functools.cache(functools.partial(_unpickle_spec, child_id, assignment.pickled_spec))

        async def open_shard_journal() -> "Journal":
            from raybus.cluster.journal.factory import open_journal

            return await open_journal(assignment.connection_string, child_id.index, assignment.shard_count)

        async def serve_connections(listener_factory: ListenerFactory) -> None:
            listener = await endpoints.listen(
                get_node_ip(), self._controller_endpoint.secret, ToBroker, listener_factory, parse_invalid_request
            )
            try:
                await controller.register_broker(self._process_id, child_id.index, listener.address)
                await asyncio.Event().wait()
            finally:
                await listener.close()

        def preload_service() -> None:
            """Import modules while earlier children start. An error here recurs, and is reported, in `start`."""
            with contextlib.suppress(Exception, SystemExit):
                for module_name in MODULES_BY_CHILD_KIND[child_id.kind]:
                    importlib.import_module(module_name)
                if assignment.pickled_spec:
                    load_spec()
                    assignment.log_config.apply_levels()  # The script may have changed a level that an import sets.
            # Runs after the agent's module is imported, because that module may install its own provider.
            telemetry.install_providers(assignment.app_name)

        service: Service
        if child_id.kind == "broker":
            service = BrokerService(
                shard=child_id.index,
                controller=controller,
                clock=self._clock,
                open_journal=open_shard_journal,
                serve_connections=serve_connections,
                keep_journal_open=False,
            )
        else:
            service = ReplicaService(
                child_id=child_id,
                process_id=self._process_id,
                load_spec=load_spec,
                shard_count=assignment.shard_count,
                controller=controller,
                clock=self._clock,
                use_watchdog=True,
            )
        return _ThreadedService(service, preload_service)


def _unpickle_spec(child_id: ChildId, pickled_spec: bytes) -> "AgentSpec":
    # A failed start is retried in this process, and Python has cached which import directories did not exist.
    importlib.invalidate_caches()
    try:
        spec: AgentSpec = pickle.loads(pickled_spec)
    except ModuleNotFoundError as error:
        message = (
            f"Agent {child_id.name!r} needs the module {error.name!r}, which the node at {get_node_ip()} lacks. "
            "Install it on every node, or upload it with `ray job submit --working-dir` or a runtime_env."
        )
        raise ProcessFailureError(ProcessFailure("ModuleNotFoundError", message)) from None
    return spec


class _ThreadedService:
    """Runs `service` on a dedicated thread and event loop, which first calls `preload`."""

    def __init__(self, service: Service, preload: Callable[[], None]) -> None:
        self._service = service
        self._loop = create_event_loop()
        self._loop.call_soon(preload)
        threading.Thread(target=self._run_loop, name="raybus-service", daemon=True).start()

    @property
    def stalled_seconds(self) -> float:
        return self._service.stalled_seconds

    async def start(self, on_failure: Callable[[ProcessFailure], None]) -> None:
        await run_on_loop(self._loop, self._start_service(on_failure))

    async def stop(self, grace_period: float) -> None:
        await run_on_loop(self._loop, self._service.stop(grace_period))
        await telemetry.flush_providers()

    async def abort(self) -> None:
        os._exit(1)

    async def _start_service(self, on_failure: Callable[[ProcessFailure], None]) -> None:
        try:
            await self._service.start(on_failure)
        except (Exception, SystemExit) as error:
            raise ProcessFailureError(describe_error(error)) from None
        tune_garbage_collector(loop_may_block=isinstance(self._service, ReplicaService))

    def _run_loop(self) -> None:
        """Run the event loop. It returns only if user code stops it or exits, which counts as a crash."""
        try:
            asyncio.set_event_loop(self._loop)
            self._loop.run_forever()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
