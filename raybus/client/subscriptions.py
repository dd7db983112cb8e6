"""Live streams of the events that match a pattern, and of one run's events and chunks."""

import asyncio
import contextlib
import weakref
from collections import deque
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple, Self

from msgspec import msgpack

from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.errors import InvalidValue, Overloaded, SystemStopped, make_slow_subscriber_error
from raybus.actors.messages import Chunk, Event, Gap, Message, find_known_type
from raybus.actors.protocol.records import FLAG_OUTPUT
from raybus.actors.protocol.run_status import WAITING
from raybus.actors.protocol.wire import (
    ChunkNotification,
    EventNotification,
    RunResultResponse,
    StreamRun,
    SubscribeTopic,
    SuccessResponse,
)
from raybus.actors.serialization import get_codec, load_untyped
from raybus.actors.serialization.envelopes import build_event
from raybus.client.results import MessageTypes

_MAX_BUFFERED_EVENT_BYTES = 256 * 2**20
_MAX_BUFFERED_STREAM_BYTES = 8 * 2**20
_ITEM_OVERHEAD_BYTES = 300


def decode_notification(notification: EventNotification) -> Event:
    return build_event(
        notification.event, notification.run, notification.session, notification.max_hops, notification.origin
    )


class _StreamQueue:
    """The received items that have not been read. `size_bytes` is their total size, which the producer limits."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._items: deque[tuple[Any, int]] = deque()
        self._has_items = asyncio.Event()

    def put(self, item: object, size_bytes: int = 0) -> None:
        self._items.append((item, size_bytes))
        self.size_bytes += size_bytes
        self._has_items.set()

    async def get(self, timeout: float | None = None) -> Any:
        """Return the next item, or None after `timeout` seconds without one. A queued exception is raised."""
        while not self._items:
            self._has_items.clear()
            try:
                async with asyncio.timeout(timeout):
                    await self._has_items.wait()
            except TimeoutError:
                return None
        item, size_bytes = self._items[0]
        if isinstance(item, Exception):
            raise item
        self._items.popleft()
        self.size_bytes -= size_bytes
        return item


class Subscription:
    """An async iterator of the events that match `pattern`, from its creation until it is closed or the system stops.

    Iteration raises `Overloaded` if more than 256 MiB of events are unread.
    """

    def __init__(self, client: BrokerClient, pattern: str) -> None:
        queue = self._queue = _StreamQueue()
        requests = [SubscribeTopic(0, pattern) for _ in range(client.shard_count)]
        loop = asyncio.get_running_loop()

        def unsubscribe(error: Exception) -> None:
            queue.put(error)
            for shard, request in enumerate(requests):
                client.cancel_request(shard, request)

        def on_item(item: object) -> None:
            if isinstance(item, EventNotification):
                queue.put(item, len(item.event.payload) + _ITEM_OVERHEAD_BYTES)
                if queue.size_bytes > _MAX_BUFFERED_EVENT_BYTES:
                    unsubscribe(make_slow_subscriber_error(pattern))
            elif isinstance(item, Overloaded):
                unsubscribe(item)
            elif not isinstance(item, SuccessResponse):
                queue.put(StopAsyncIteration() if isinstance(item, SystemStopped) and client.is_stopped else item)

        def on_finalize() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(unsubscribe, StopAsyncIteration())

        for shard, request in enumerate(requests):
            client.send_request(shard, request, on_item)
        self._finalizer = weakref.finalize(self, on_finalize)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        return decode_notification(await self._queue.get())

    async def aclose(self) -> None:
        """End the subscription."""
        self._finalizer()


class StreamCursor(NamedTuple):
    """A position in a run's stream: the last event, and the last chunk as numbered by the broker of `epoch`."""

    event_id: int = 0
    epoch: int = 0
    chunk_number: int = 0


StreamItem = tuple[StreamCursor, Event | Chunk | Gap | None]


def _decode_chunk_data(chunk: ChunkNotification, message_types: MessageTypes) -> Message | Event:
    if (message_type := message_types.get(chunk.topic) or find_known_type(chunk.topic)) is not None:
        with contextlib.suppress(InvalidValue):  # A preview that another version of the class wrote ends no stream.
            return get_codec(message_type).load(chunk.payload)
    return Event(topic=chunk.topic, payload=load_untyped(chunk.payload))


async def stream_run(
    client: BrokerClient,
    shard: int,
    run_id: str,
    after: StreamCursor,
    idle_timeout: float | None,
    message_types: MessageTypes,
    outputs_only: bool = False,
) -> AsyncGenerator[StreamItem]:
    """Implement `Run.stream_from`.

    When the buffer of a slow reader is full, the request is cancelled, and sent again once the reader has caught up.
    The chunks that the broker has dropped by then are replaced by a `Gap`.
    """
    queue = _StreamQueue()

    def on_item(item: object) -> None:
        if isinstance(item, ChunkNotification | EventNotification):
            if queue.size_bytes <= _MAX_BUFFERED_STREAM_BYTES:
                size_bytes = len(
                    item.text or item.payload if isinstance(item, ChunkNotification) else item.event.payload
                )
                queue.put(item, size_bytes + _ITEM_OVERHEAD_BYTES)
                return
            item = SuccessResponse(request.call)
        if isinstance(item, SuccessResponse) and msgpack.decode(item.body) == WAITING:
            item = None
        elif isinstance(item, SuccessResponse):
            client.cancel_request(shard, request)
        queue.put(item)

    request = StreamRun(0, run_id, 0, (*after,))
    client.send_request(shard, request, on_item)
    event_id, epoch, chunk_number = after
    revisions: dict[tuple[str, int], dict[int, int]] = {}
    try:
        # After a reconnection the broker resends the items of the request, so yielded items are skipped.
        while not isinstance(item := await queue.get(idle_timeout), RunResultResponse):
            if item is None:
                yield StreamCursor(event_id, epoch, chunk_number), None
                continue
            if isinstance(item, SuccessResponse):
                record_offset = msgpack.decode(item.body) or request.record_offset
                request = StreamRun(0, run_id, record_offset, (event_id, epoch, chunk_number))
                client.send_request(shard, request, on_item)
                continue
            if isinstance(item, EventNotification):
                if item.event.id > event_id:
                    event_id = item.event.id
                    is_omitted = outputs_only and not item.event.flags & FLAG_OUTPUT
                    yield StreamCursor(event_id, epoch, chunk_number), None if is_omitted else decode_notification(item)
                continue
            if item.epoch != epoch:
                epoch, chunk_number = item.epoch, 0
            if item.revision:  # A reader sees each retraction within an attempt as one more attempt.
                revisions.setdefault((item.agent, item.event), {})[item.attempt] = item.revision
            if item.number > chunk_number + 1:
                yield StreamCursor(event_id, epoch, item.number - 1), Gap(item.number - chunk_number - 1)
            if item.number > chunk_number:
                chunk_number = item.number
                attempt = item.attempt + sum(revisions.get((item.agent, item.event), {}).values())
                data = _decode_chunk_data(item, message_types) if item.topic else None
                yield (
                    StreamCursor(event_id, epoch, chunk_number),
                    Chunk(item.text, item.agent, f"{run_id}/{item.event}", attempt, data),
                )
    finally:
        client.cancel_request(shard, request)
