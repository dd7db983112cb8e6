"""A read-only `System` over the journal directory of a stopped app. Ray is not needed."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NoReturn

import msgspec

from raybus.actors.clock import Clock
from raybus.actors.errors import SystemStopped
from raybus.actors.journal.location import resolve_location
from raybus.actors.protocol import wire
from raybus.actors.protocol.channel import Channel, ListenerFactory, connect_in_process
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.views import RestartInfo
from raybus.client.system import System, open_system
from raybus.reports import journal_source
from raybus.reports.journal_source import JournalSource, ShardReader
from raybus.supervision.controller.deployment import ReplicaInfo


class StoppedSystem(System):
    """The system that `read` yields. A call that writes or waits for a run raises `SystemStopped`."""

    is_live = False


def _make_stopped_error(plan: Plan) -> SystemStopped:
    return SystemStopped(f"The app {plan.app!r} is not running, so its journal can only be read. Start it first.")


class _ReadOnlyBroker:
    """Answers the queries for one shard from its journal, and rejects all other requests."""

    def __init__(self, reader: ShardReader, plan: Plan) -> None:
        self._reader = reader
        self._plan = plan

    def attach_channel(self, channel: Channel) -> "_ReadOnlyBroker":
        self._channel = channel
        return self

    def on_items(self, requests: list[Any]) -> None:
        self._channel.send([self._build_response(request) for request in requests])

    def _build_response(self, request: wire.BrokerRequest) -> wire.SuccessResponse | wire.ErrorResponse:
        try:
            return wire.SuccessResponse(request.call, msgspec.msgpack.encode(self._execute_request(request)))
        except Exception as error:
            return wire.ErrorResponse.from_error(request.call, error)

    def _execute_request(self, request: wire.BrokerRequest) -> object:
        if isinstance(request, wire.Query):
            return self._reader.execute_query(request)
        if isinstance(request, wire.GetShardStats):
            return self._reader.get_stats()
        raise _make_stopped_error(self._plan)

    def on_drained(self) -> None: ...

    def on_closed(self) -> None: ...


class _ReadOnlyDeployment:
    """Implements `Deployment` with no processes."""

    grace_period = 0.0
    app_spec = None

    def __init__(self, source: JournalSource, plan: Plan) -> None:
        self.shard_count = source.shard_count
        self._source = source
        self._plan = plan
        self._brokers = [_ReadOnlyBroker(reader, plan) for reader in source.shard_readers]

    async def connect_to_broker(self, shard: int, create_listener: ListenerFactory, /) -> None:
        connect_in_process(self._brokers[shard].attach_channel, create_listener)

    async def get_plan(self) -> Plan:
        return self._plan

    async def list_replicas(self) -> list[ReplicaInfo]:
        return []

    async def list_restarts(self) -> list[RestartInfo]:
        return await self._source.query_shard(0, wire.ListRestarts())

    async def wait_for_failure(self) -> Exception:
        return await asyncio.Future[Exception]()

    async def _raise_stopped(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _make_stopped_error(self._plan)

    get_tree = validate_payload = add_child = remove_child = scale_agent = deploy = _raise_stopped


@asynccontextmanager
async def open_stopped_system(source: JournalSource) -> AsyncIterator[StoppedSystem]:
    """Yield a read-only system over `source`."""
    deployment = _ReadOnlyDeployment(source, await source.get_plan())
    async with open_system(StoppedSystem(deployment, None, Clock())) as system:
        yield system


@asynccontextmanager
async def read(name: str, journal: str | os.PathLike[str] | None = None) -> AsyncIterator[StoppedSystem]:
    """Open the journal of the app `name` for reading, within an `async with` block.

    `journal` is its directory, if that is not the default. Raises `NotFound` if there is no journal, and `JournalError`
    if it is unreadable or on a server.
    """
    with journal_source.open_journal_source(resolve_location(name, journal)) as source:
        async with open_stopped_system(source) as system:
            yield system
