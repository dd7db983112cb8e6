"""The `Service` implementations for a broker and for a replica."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Protocol

from raybus.actors.async_utils import BackgroundTasks
from raybus.actors.clock import Clock
from raybus.actors.errors import JournalError, JournalUnavailable, WiringError
from raybus.actors.journal.location import OwnershipLostError
from raybus.actors.protocol.channel import ListenerFactory
from raybus.actors.protocol.plan import Plan
from raybus.supervision.tree.lifecycle import RESTART_REQUEST_KIND, ProcessFailure, ProcessFailureError, describe_error
from raybus.supervision.tree.topology import ChildId

if TYPE_CHECKING:
    from raybus.actors.agents.agent import AgentSpec
    from raybus.actors.broker.server import BrokerServer
    from raybus.actors.journal.interface import Journal
    from raybus.actors.replica.replica import Replica, RestartRequest


class ControllerClient(Protocol):
    """The controller's methods that brokers and replicas call."""

    async def connect_to_broker(self, shard: int, listener_factory: ListenerFactory, /) -> None:
        """Connect to the broker of `shard`, waiting until it is available."""

    async def get_broker_plan(self) -> Plan:
        """Return the plan for a broker that is starting."""

    async def admit_replica(self, child_id: ChildId) -> None:
        """Wait until the brokers are ready for a new process of the replica `child_id`."""


class BrokerService:
    """Runs the broker of `shard` on the journal that `open_journal` returns.

    `serve_connections` accepts connections for the broker until it is cancelled. With `keep_journal_open`, stopping
    the broker does not close the journal.
    """

    stalled_seconds = 0.0

    def __init__(
        self,
        *,
        shard: int,
        controller: ControllerClient,
        clock: Clock,
        open_journal: "Callable[[], Awaitable[Journal]]",
        serve_connections: Callable[[ListenerFactory], Awaitable[None]],
        keep_journal_open: bool,
    ) -> None:
        self._shard = shard
        self._controller = controller
        self._clock = clock
        self._open_journal = open_journal
        self._serve_connections = serve_connections
        self._keep_journal_open = keep_journal_open
        self._server: BrokerServer | None = None
        self._tasks = BackgroundTasks()

    async def start(self, on_failure: Callable[[ProcessFailure], None]) -> None:
        # Lazy imports: each process loads only its own service's modules, which shortens its start.
        from raybus.actors.broker.server import BrokerServer
        from raybus.supervision.policies.limit_checks import DefaultSupervisionPolicy

        plan = await self._controller.get_broker_plan()
        try:
            journal = await self._open_journal()
            server = self._server = BrokerServer(
                plan, self._shard, journal, DefaultSupervisionPolicy(), self._controller.connect_to_broker, self._clock
            )
            await server.start()
        except Exception as error:
            await self.abort()
            raise ProcessFailureError(_describe_broker_error(error)) from error

        async def serve_connections() -> None:
            await self._serve_connections(server.accept)

        self._tasks = BackgroundTasks(on_error=lambda error: on_failure(_describe_broker_error(error)))
        self._tasks.start(server.serve())
        self._tasks.start(serve_connections())
        await asyncio.sleep(0)

    async def stop(self, grace_period: float) -> None:
        await self.abort()

    async def abort(self) -> None:
        server, self._server = self._server, None
        await self._tasks.close()
        if server:
            await server.close(keep_journal=self._keep_journal_open)


def _describe_broker_error(error: BaseException) -> ProcessFailure:
    """Convert `error` to a failure, without a traceback if its message is addressed to the user."""
    for error_type in (WiringError, JournalUnavailable, JournalError):
        if isinstance(error, error_type):
            return ProcessFailure(error_type.__name__, str(error), is_takeover=isinstance(error, OwnershipLostError))
    return describe_error(error)


class ReplicaService:
    """Runs one replica of the agent that `load_spec` returns. `use_watchdog` enables the replica's watchdog thread."""

    def __init__(
        self,
        *,
        child_id: ChildId,
        process_id: str,
        load_spec: "Callable[[], AgentSpec]",
        shard_count: int,
        controller: ControllerClient,
        clock: Clock,
        use_watchdog: bool,
    ) -> None:
        self._child_id = child_id
        self._process_id = process_id
        self._load_spec = load_spec
        self._shard_count = shard_count
        self._controller = controller
        self._clock = clock
        self._use_watchdog = use_watchdog
        self._replica: Replica | None = None
        self._is_admitted = False

    @property
    def stalled_seconds(self) -> float:
        replica = self._replica
        return replica.stalled_seconds if replica else 0.0

    async def start(self, on_failure: Callable[[ProcessFailure], None]) -> None:
        from raybus.actors.replica.replica import Replica

        def on_restart_request(request: "RestartRequest") -> None:
            on_failure(ProcessFailure(RESTART_REQUEST_KIND, request.cause, request.overdue))

        child_id = self._child_id
        self._replica = Replica(
            spec=self._load_spec(),
            id=self._process_id,
            shard_count=self._shard_count,
            connect=self._connect_to_broker,
            clock=self._clock,
            on_restart_request=on_restart_request,
            has_watchdog=self._use_watchdog,
            role=f"{child_id}.{child_id.version}.{child_id.relocation_count}",
            version=child_id.version,
        )
        try:
            await self._replica.start()
        except BaseException:
            await self.abort()
            raise

    async def stop(self, grace_period: float) -> None:
        if self._replica:
            await self._replica.stop(grace_period)

    async def abort(self) -> None:
        replica, self._replica = self._replica, None
        if replica:
            replica.abort()

    async def _connect_to_broker(self, shard: int, listener_factory: ListenerFactory) -> None:
        if not self._is_admitted:
            await self._controller.admit_replica(self._child_id)
            self._is_admitted = True
        await self._controller.connect_to_broker(shard, listener_factory)
