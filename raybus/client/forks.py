"""Implements `Run.fork`."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec import msgpack

from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.client.publisher import Publisher, get_blob_contents
from raybus.actors.errors import NotFound, TooLarge, make_id_conflict_error
from raybus.actors.messages import Event, Message, find_known_type
from raybus.actors.protocol import records
from raybus.actors.protocol.blobs import BlobContents, find_blob_references
from raybus.actors.protocol.plan import Plan
from raybus.actors.protocol.size_limits import describe_excess
from raybus.actors.protocol.views import make_run_not_found_error
from raybus.actors.protocol.wire import GetRunRecords, ListRuns, OutgoingMessage, StartFork
from raybus.actors.serialization.envelopes import are_payloads_equal, encode_message
from raybus.actors.sharding import get_session_name
from raybus.client.erasure import forget_session
from raybus.client.fork_point import ForkPoint
from raybus.client.results import MessageTypes
from raybus.client.validation import parse_message
from raybus.reports.run_index import read_run_index


@dataclass(frozen=True)
class ForkSource:
    """The arguments of the `Run.fork` call that started a run, on the run whose id is `run`."""

    run: str
    event: str
    step: str | None
    allow_effects: bool


def get_fork_source(record: records.RunStarted) -> ForkSource | None:
    """Return the source of the run that `record` starts, or `None` if it is not a fork."""
    origin = record.fork
    return None if origin is None else ForkSource(origin.run, origin.event, origin.step, origin.allow_effects)


@dataclass(frozen=True)
class JsonMessage:
    """A replacement message from the command line or the gateway, which is parsed as the forked event's class."""

    data: bytes


@dataclass(frozen=True)
class ForkStarter:
    """Starts forks through `client`, for the runs of one `System`."""

    client: BrokerClient
    publisher: Publisher
    message_types: MessageTypes
    get_plan: Callable[[], Awaitable[Plan]]

    async def start_fork(
        self,
        source: ForkSource,
        source_shard: int,
        message: Message | Event | JsonMessage | None,
        session: str | None,
        run_id: str | None,
    ) -> tuple[str, str]:
        """Return the id and the session of the new run, once it is durable. Raises as `Run.fork` does."""
        index, plan = await read_run_index(self.client, source.run, source_shard), await self.get_plan()
        point = ForkPoint(index, plan, source.event, source.step)
        event = point.build_event(point.event)
        if isinstance(message, JsonMessage):
            message = parse_message(event.topic, self._find_type(event.topic), message.data)
        if message is not None:
            _check_topic(message, event.topic, plan)
        outgoing = OutgoingMessage(event.topic, event.payload) if message is None else message
        shard, request = self.publisher.build_request(outgoing, session, run_id, None, False)
        await self.publisher.prepare_request(request)
        if message is not None:
            event.payload, event.flags = request.payload, records.FLAG_UNVALIDATED * request.is_unvalidated
        event.trace, start = request.trace, index.start_record
        *_, limits = (
            record.limits for record in index.records if isinstance(record, records.RunStarted | records.RunRetried)
        )
        record = records.RunStarted(
            request.run, 0, event, request.session, limits, format=start.format, tenant=start.tenant,
            priority=start.priority, fork=point.build_origin(allow_effects=source.allow_effects),
        )  # fmt: skip
        session = get_session_name(request.run, session)
        if run_id is not None and await self._check_existing_run(shard, record):
            return run_id, session
        states = await self.client.query_shard(source_shard, point.build_state_query())
        fork_request = StartFork(0, record, states, point.list_join_inputs())
        await self._store_blobs(shard, session, fork_request, get_blob_contents(request))
        await self.client.call(shard, fork_request)
        if run_id is not None:  # A concurrent call may have taken the id.
            await self._check_existing_run(shard, record)
        if not await self.client.query_shard(source_shard, ListRuns(id=source.run)):
            await forget_session(self.client, session, cancel=True)  # A concurrent `forget` may have missed the fork.
            raise make_run_not_found_error(source.run)
        return request.run, session

    async def _check_existing_run(self, shard: int, record: records.RunStarted) -> bool:
        """Return whether the fork of `record` exists. Raises `RunIdConflict` if its id belongs to another run."""
        run_records, _ = await self.client.query_shard(shard, GetRunRecords(run=record.run))
        if not (run_records and isinstance(existing := run_records[0], records.RunStarted)):
            return False
        if get_fork_source(existing) != get_fork_source(record):
            raise make_id_conflict_error(record.run, "source run, event, step or allow_effects")
        if existing.session != record.session:
            raise make_id_conflict_error(record.run, "session")
        if not are_payloads_equal(existing.event.payload, record.event.payload, self._find_type(record.event.topic)):
            raise make_id_conflict_error(record.run, "message")
        return True

    def _find_type(self, topic: str) -> type[Message] | None:
        return self.message_types.get(topic) or find_known_type(topic)

    async def _store_blobs(self, shard: int, session: str, request: StartFork, new_contents: BlobContents) -> None:
        """Store in `shard` the blobs that `request` refers to. Raises `TooLarge` if it cannot be sent."""
        encoded_request, transfer = msgpack.encode(request), self.publisher.blob_transfer
        if excess := describe_excess("the fork's states and records", len(encoded_request)):
            raise TooLarge(excess)
        await transfer.store_blobs(shard, session, "", new_contents)
        for blob_id in find_blob_references(encoded_request) - new_contents.keys():
            with contextlib.suppress(NotFound):  # A dict can imitate a reference.
                await transfer.store_blobs(shard, session, "", {blob_id: None})


def _check_topic(message: Message | Event, expected_topic: str, plan: Plan) -> None:
    """Raise `TypeError` unless `message` has the class of the messages on `expected_topic`."""
    class_topic = plan.aliases.get(expected_topic, expected_topic)
    if (topic := encode_message(message).topic) not in (expected_topic, class_topic):
        raise TypeError(
            f"message must have the type of the forked event ({class_topic!r}), got a {type(message).__name__} "
            f"({topic!r}). To start from another message, publish it."
        )
