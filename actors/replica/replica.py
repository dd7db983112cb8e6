"""The lifecycle of a replica: build and start the agent, register with the brokers, drain and stop."""

import asyncio
import contextlib
import contextvars
import inspect
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from raybus.actors.agents.agent import Agent, AgentSpec
from raybus.actors.client.blob_transfer import BlobTransfer
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.clock import Clock
from raybus.actors.protocol import blob_sources
from raybus.actors.protocol.addresses import format_step_owner
from raybus.actors.protocol.channel import Channel, Connector
from raybus.actors.protocol.checkpoints import FINALIZATION_PREFIX
from raybus.actors.protocol.wire import RegisterReplica, RequeueTurn
from raybus.actors.replica.batch_invoker import BatchInvoker
from raybus.actors.replica.broker_connection import BrokerConnection
from raybus.actors.replica.finalization import FinalizationInvoker
from raybus.actors.replica.invoker import HandlerInvoker
from raybus.actors.replica.runtime.frames import track_tasks
from raybus.actors.replica.runtime.handler_runtime import HandlerRuntime
from raybus.actors.replica.runtime.late_records import LateRecordQueue
from raybus.actors.replica.scheduler import TurnScheduler
from raybus.actors.replica.turn import Turn
from raybus.actors.serialization import dump_state

log = logging.getLogger("raybus")

_UNWIND_SECONDS = 1.0


class RestartRequest(NamedTuple):
    """The reason to kill a replica, and the leases, by shard, that have exceeded their timeout."""

    cause: str
    overdue: dict[int, tuple[int, ...]]


class Replica:
    """One instance of an agent, connected to every shard's broker."""

    def __init__(
        self,
        *,
        spec: AgentSpec,
        id: str,
        shard_count: int,
        connect: Connector,
        clock: Clock,
        on_restart_request: Callable[[RestartRequest], None],
        has_watchdog: bool,
        role: str,
        version: int,
    ) -> None:
        self._version = version
        self._owner = format_step_owner(id, role)
        self._spec = spec
        self._id = id
        self._shard_count = shard_count
        self._connect = connect
        self._clock = clock
        self._on_restart_request = on_restart_request
        self._has_watchdog = has_watchdog
        self._scheduler = TurnScheduler(
            spec.concurrency,
            spec.restart_on,
            clock,
            request_restart=self._request_restart,
            on_loop_blocked=self._on_loop_blocked,
        )
        self._client = BrokerClient(connect, shard_count, clock, response_timeout=None)
        self._blob_transfer = BlobTransfer(self._client)
        self._late_records = [LateRecordQueue() for _ in range(shard_count)]
        self._agent: Agent | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self._default_state = b""
        self._stuck_turns: list[Turn] = []
        self._is_closed = False

    @property
    def stalled_seconds(self) -> float:
        return self._scheduler.timeouts.stalled_seconds

    async def _call_lifecycle_method(self, function: Callable[[], Any]) -> Any:
        """Call the constructor, `start` or `stop` in the handlers' thread, for objects that are tied to one thread."""
        if all(handler.is_sync for handler in self._spec.handlers) and not inspect.iscoroutinefunction(function):
            return await self._scheduler.thread_pool.run(function)
        result = function()
        return await result if inspect.isawaitable(result) else result

    async def start(self) -> None:
        """Build and start the agent, and return once it is registered with every broker."""
        spec, scheduler = self._spec, self._scheduler
        started_at = self._clock.monotonic()
        agent = await self._call_lifecycle_method(spec.build)
        await self._call_lifecycle_method(agent.start)
        scheduler.abandoned_threads.startup_seconds = self._clock.monotonic() - started_at
        # An agent that starts runs itself, such as a bridge, gets the client and returns the task that uses it.
        if attach := getattr(agent, "__raybus_attach__", None):
            self._tasks.append(await attach(self._client, self._id))
        self._agent = agent
        scheduler.context = contextvars.copy_context()
        scheduler.context.run(blob_sources.current_source.set, self._blob_transfer)
        blob_sources.register_source(self._blob_transfer)
        create_runtime = partial(HandlerRuntime, spec.name, scheduler, self._client)
        for handler in spec.handlers:
            invoker_type = BatchInvoker if handler.max_batch_size else HandlerInvoker
            invoker = scheduler.invokers[handler.name] = invoker_type(handler, agent, create_runtime)
            scheduler.invokers[FINALIZATION_PREFIX + handler.name] = FinalizationInvoker(
                invoker, scheduler, self._client
            )
            if handler.state_parameter is not None:
                self._default_state = dump_state(handler.state_parameter[1](), None)
            if handler.context_parameter is not None:
                track_tasks(scheduler.loop)
        if self._has_watchdog:
            scheduler.timeouts.start_watchdog(lambda: scheduler.is_busy or bool(scheduler.queue))
        for shard in range(self._shard_count):
            await self._connect(shard, partial(self._attach, shard))
            self._tasks.append(asyncio.create_task(self._maintain_connection(shard)))

    def _attach(self, shard: int, channel: Channel) -> BrokerConnection:
        scheduler = self._scheduler
        connection = scheduler.connections[shard] = BrokerConnection(
            shard, channel, scheduler, self._owner, self._late_records[shard], self._blob_transfer
        )
        connection.prefetch_limit = scheduler.prefetch_limit
        if self._is_closed:
            asyncio.get_running_loop().call_soon(channel.close)
        else:
            connection.send(
                RegisterReplica(self._spec.name, self._id, scheduler.prefetch_limit, self._default_state, self._version)
            )
            connection.late_records.connect(connection.send)
        return connection

    async def _maintain_connection(self, shard: int) -> None:
        try:
            while True:
                await self._scheduler.connections[shard].disconnected.wait()
                await self._connect(shard, partial(self._attach, shard))
        except Exception as error:
            self._on_restart_request(RestartRequest(f"it could not reach its broker ({error})", {}))

    def _begin_drain(self) -> asyncio.Event:
        """Accept no more turns. The returned event is set once every remaining turn is waiting or stuck."""
        scheduler, drained = self._scheduler, asyncio.Event()
        previous_callback = scheduler.on_drain_progress
        busy_turn: Turn | None = None

        def is_busy(turn: Turn) -> bool:
            is_running = turn in scheduler.timeouts.running_turns and turn not in self._stuck_turns
            return is_running and (turn.has_slot or turn.has_active_once)

        def check_drained() -> None:
            """Scan the turns only when the last busy one has ended, since every waiting turn that ends calls this."""
            nonlocal busy_turn
            if previous_callback is not None:
                previous_callback()
            if drained.is_set() or (busy_turn is not None and is_busy(busy_turn)):
                return
            if (busy_turn := next(filter(is_busy, reversed(scheduler.timeouts.running_turns)), None)) is None:
                drained.set()

        scheduler.on_drain_progress = check_drained
        scheduler.set_prefetch_limit(0)
        scheduler.requeue_prefetched()
        asyncio.get_running_loop().call_soon(check_drained)
        return drained

    def _request_restart(self, cause: str, stuck_turn: Turn | None) -> None:
        if stuck_turn is not None:
            self._stuck_turns.append(stuck_turn)
        if self._scheduler.on_drain_progress is None:
            self._tasks.append(asyncio.create_task(self._drain_and_restart(cause, self._begin_drain())))

    async def _drain_and_restart(self, cause: str, drained: asyncio.Event) -> None:
        await drained.wait()
        await self._requeue_unfinished()
        self._on_restart_request(RestartRequest(cause, {}))

    def _on_loop_blocked(self, turn: Turn) -> None:
        overdue_leases: dict[int, tuple[int, ...]] = (
            {} if turn.is_finished else {turn.connection.shard: (turn.request.lease,)}
        )
        self._on_restart_request(
            RestartRequest(f"a turn on {turn.request.event.topic!r} blocked it past its timeout", overdue_leases)
        )

    async def _requeue_unfinished(self) -> None:
        """Requeue the unfinished turns, and wait until the brokers have processed every report."""
        connections = [
            connection for connection in self._scheduler.connections.values() if not connection.disconnected.is_set()
        ]
        for connection in connections:
            for turn in list(connection.turns.values()):
                turn.send_report(RequeueTurn(turn.request.lease, is_started=turn.task is not None))
                turn.cancel()
            connection.request_flush_acknowledgement()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(5 * _UNWIND_SECONDS):
                for connection in connections:
                    await connection.flushed.wait()

    async def stop(self, grace_period: float) -> None:
        """Give running turns `grace_period` seconds to finish, requeue the rest, and call the agent's `stop`."""
        drained = self._begin_drain()
        timer = self._clock.call_later(grace_period, drained.set)
        try:
            await drained.wait()
            await self._requeue_unfinished()
            if workers := self._scheduler.workers:
                await asyncio.wait(workers, timeout=_UNWIND_SECONDS)
            if self._agent is not None:
                await self._call_lifecycle_method(self._agent.stop)
        except Exception:
            log.exception("%s raised in stop().", self._spec.name)
        finally:
            timer.cancel()
            self.abort()

    def abort(self) -> None:
        """Close the connections and cancel every turn, without calling the agent's `stop`."""
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        for connection in self._scheduler.connections.values():
            connection.channel.close()
        self._scheduler.close()
        blob_sources.unregister_source(self._blob_transfer)
        self._client.abort()
