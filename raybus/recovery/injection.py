"""A proxy on every connection to a broker, which crashes one process at one operation."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from raybus.actors.protocol import wire as p
from raybus.actors.protocol.channel import Channel, ChannelListener, Connector, ListenerFactory
from raybus.recovery.operations import CrashPoint, Lease, Operation, OperationLog
from raybus.supervision.controller.in_process import InProcessDeployment

_ONCE_TIMEOUT_SECONDS = 1.0
"""How long a crash is postponed for a running `once` in its process, before the crash is abandoned."""
_BARRIER_CALL = -1
"""The call number of the `GetReplicaStats` whose answer shows that a broker has committed all earlier items."""


class CrashInjector:
    """Observes one execution of a scenario, and crashes it at `target`, if that is not None.

    With `match_by_position`, the target is found by its `position_key` instead of its `name_key`.
    """

    deployment: InProcessDeployment

    def __init__(self, target: CrashPoint | None, *, match_by_position: bool = False) -> None:
        self.log = OperationLog()
        self.operations: list[Operation] = []
        """The operations up to the target."""
        self.crash_point: CrashPoint | None = None
        """The target in this execution's terms, once its process has been crashed."""
        self.crash_task: asyncio.Task[None] | None = None
        self.has_replay_failure = asyncio.Event()
        self.connections: list[ConnectionProxy] = []
        self.deferred_stats_requests: list[tuple[Channel, p.GetShardStats]] | None = None
        """A list during the crash: `settle` and `advance` must not mistake a crashed process for an idle one."""
        self._target = target
        self._match_by_position = match_by_position
        self._pending: tuple[CrashPoint, ConnectionProxy] | None = None
        self._is_disconnected = asyncio.Event()

    def wrap_connector(self, connect: Connector) -> Connector:
        async def connect_through_proxy(shard: int, create_listener: ListenerFactory) -> None:
            await connect(shard, lambda channel: ConnectionProxy(self, shard, channel, create_listener))

        return connect_through_proxy

    def match_target(self, operation: Operation | None) -> CrashPoint | None:
        """Record `operation`, and return its crash point if it is the target."""
        if operation is None or self.crash_task is not None:
            return None
        self.operations.append(operation)
        if (target := self._target) is None or (target.process, target.timing) not in operation.crashes:
            return None
        if self._match_by_position:
            is_target = operation.position_key == target.operation.position_key
        else:
            is_target = operation.name_key == target.operation.name_key
        return target._replace(operation=operation) if is_target else None

    def start_crash(self, point: CrashPoint, source: "ConnectionProxy") -> None:
        """Pause `source`, and crash the process of `point` as soon as no `once` is running in it."""
        self._pending = point, source
        self.deferred_stats_requests = []
        source.paused_items = []
        self.crash_task = asyncio.create_task(self._crash_process(point, source))
        self.disconnect_if_ready()

    def disconnect_if_ready(self) -> None:
        """Drop all further traffic of the target process. This is synchronous, whereas a kill takes several ticks."""
        if self._pending is None:
            return
        point, source = self._pending
        if point.process == "broker":
            affected = [connection for connection in self.connections if connection.shard == source.shard]
        else:
            affected = [connection for connection in self.connections if connection.replica == source.replica]
        if not any(lease.running_once_keys for connection in affected for lease in connection.leases.values()):
            for connection in affected:
                connection.is_dropping = True
            self._pending = None
            self._is_disconnected.set()

    async def _crash_process(self, point: CrashPoint, source: "ConnectionProxy") -> None:
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_disconnected.wait(), _ONCE_TIMEOUT_SECONDS)
            if not self._is_disconnected.is_set():
                self._pending = None
                source.resume_traffic()
                return
            self.crash_point = point
            with _suppress_restart_warnings():
                if point.process == "broker":
                    await source.wait_for_commit()
                    await self.deployment.crash("broker", index=source.shard)
                else:
                    await self.deployment.crash_replica(source.replica)
        finally:
            deferred_requests, self.deferred_stats_requests = self.deferred_stats_requests or [], None
            for channel, request in deferred_requests:
                channel.send([request])


@contextlib.contextmanager
def _suppress_restart_warnings() -> Iterator[None]:
    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger("raybus")
    logger.addFilter(is_error)
    try:
        yield
    finally:
        logger.removeFilter(is_error)


class ConnectionProxy:
    """The `Channel` of a replica or a caller, and the `ChannelListener` of the broker's items for it."""

    is_congested = False

    def __init__(self, injector: CrashInjector, shard: int, channel: Channel, create_listener: ListenerFactory) -> None:
        self.shard = shard
        self.replica = ""
        self.leases: dict[int, Lease] = {}
        self.is_dropping = False
        self.paused_items: list[tuple[Callable[[Any], None], Any]] | None = None
        self._agent = ""
        self._injector = injector
        self._channel = channel
        self._is_committed = asyncio.Event()
        injector.connections.append(self)
        self._listener: ChannelListener = create_listener(self)

    def send(self, items: list[Any]) -> None:
        for item in items:
            if isinstance(item, p.RegisterReplica):
                self._agent, self.replica = item.agent, item.replica
            self._intercept_item(item, self._forward_to_broker)

    def on_items(self, items: list[Any]) -> None:
        for item in items:
            if isinstance(item, p.SuccessResponse) and item.call == _BARRIER_CALL:
                self._is_committed.set()
                continue
            if isinstance(item, p.StartTurn) and not self.is_dropping:
                self.leases[item.lease] = self._injector.log.open_lease(self._agent, item)
            self._intercept_item(item, self._forward_to_client)

    def _intercept_item(self, item: Any, forward: Callable[[Any], None]) -> None:
        if self.is_dropping:
            return
        injector, lease = self._injector, self.leases.get(getattr(item, "lease", 0))
        operation = injector.log.record_turn_item(lease, item) if lease else injector.log.record_client_item(item)
        point = injector.match_target(operation)
        if point is not None and point.timing == "before":
            injector.start_crash(point, self)
        if self.is_dropping:
            return
        if self.paused_items is not None and not _is_needed_by_once(lease, item):
            self.paused_items.append((forward, item))
        else:
            forward(item)
        if point is not None and point.timing == "after":
            injector.start_crash(point, self)
        injector.disconnect_if_ready()

    def _forward_to_broker(self, item: Any) -> None:
        if isinstance(item, p.GetShardStats) and self._injector.deferred_stats_requests is not None:
            self._injector.deferred_stats_requests.append((self._channel, item))
            return
        if isinstance(item, p.RecordStep) and item.lease in self.leases:
            self.leases[item.lease].apply_step_record(item)
        elif isinstance(item, p.CompleteTurn | p.FailTurn | p.RequeueTurn):
            lease = self.leases.pop(item.lease, None)
            if lease is not None and lease.turn.replay_failure is item:
                self._injector.has_replay_failure.set()
        self._channel.send([item])

    def _forward_to_client(self, item: Any) -> None:
        if isinstance(item, p.CancelTurn):
            self.leases.pop(item.lease, None)
        self._listener.on_items([item])

    def resume_traffic(self) -> None:
        paused_items, self.paused_items = self.paused_items or [], None
        for forward, item in paused_items:
            forward(item)

    async def wait_for_commit(self) -> None:
        """Return when the broker has committed every item forwarded so far, or has closed the connection."""
        self._channel.send([p.GetReplicaStats(_BARRIER_CALL, "")])
        await self._is_committed.wait()

    def close(self) -> None:
        self._channel.close()

    def on_drained(self) -> None:
        self._listener.on_drained()

    def on_closed(self) -> None:
        self._injector.connections.remove(self)
        self._is_committed.set()
        self._listener.on_closed()
        self._injector.disconnect_if_ready()


def _is_needed_by_once(lease: Lease | None, item: object) -> bool:
    """Return whether a running `once` may be unable to finish unless `item` is forwarded."""
    if lease is None or not lease.running_once_keys or isinstance(item, p.CompleteTurn | p.FailTurn):
        return False
    return lease.is_inside_once(item.key) if isinstance(item, p.RecordStep | p.StartAsk) else True
