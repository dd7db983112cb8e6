"""Subscriptions to topics and to runs, and the buffers of recent stream chunks for late subscribers."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping

from msgspec import msgpack
from msgspec.structs import replace

from raybus.actors.broker.state.connection import PeerState
from raybus.actors.broker.state.model import Delivery, RunState
from raybus.actors.broker.state.results import send_result
from raybus.actors.errors import make_slow_subscriber_error
from raybus.actors.protocol.records import AnyRecord, Envelope, RunRecord, RunStatusChanged, get_published_events
from raybus.actors.protocol.run_status import TERMINAL_STATUSES, WAITING
from raybus.actors.protocol.size_limits import ITEM_OVERHEAD_BYTES
from raybus.actors.protocol.wire import (
    ChunkNotification,
    ErrorResponse,
    EventNotification,
    StreamChunk,
    StreamRun,
    SuccessResponse,
)
from raybus.actors.topics import PatternIndex

Subscriber = tuple[PeerState, int]
"""A peer, and the call id of its request."""

_MAX_RUN_CHUNK_BYTES = 2 * 2**20
_MAX_TOTAL_CHUNK_BYTES = 16 * 2**20
_CHUNK_OVERHEAD_BYTES = 250


def _build_event_notification(run: RunState, call_id: int, event: Envelope) -> EventNotification:
    return EventNotification(call_id, run.id, run.session, event, run.limits.max_hops, run.origin)


def _build_waiting_notification(call_id: int) -> SuccessResponse:
    """Return the item that tells the subscriber of a run that it is waiting. The subscription continues."""
    return SuccessResponse(call_id, msgpack.encode(WAITING))


def _get_chunk_bytes(chunk: ChunkNotification) -> int:
    return len(chunk.text) + len(chunk.payload) + _CHUNK_OVERHEAD_BYTES


class _ChunkQueue:
    """The most recent chunks of one kind in one run."""

    def __init__(self) -> None:
        self.chunks: deque[tuple[int, ChunkNotification]] = deque()
        """Each with the run's `next_id` at that time, which orders it among the run's events."""
        self.size_bytes = 0

    def append(self, next_id: int, chunk: ChunkNotification) -> int:
        """Add `chunk`, evict the oldest beyond the limit, and return the change in `size_bytes`."""
        initial_bytes = self.size_bytes
        self.chunks.append((next_id, chunk))
        self.size_bytes += _get_chunk_bytes(chunk)
        while self.size_bytes > _MAX_RUN_CHUNK_BYTES and len(self.chunks) > 1:
            self.size_bytes -= _get_chunk_bytes(self.chunks.popleft()[1])
        return self.size_bytes - initial_bytes


class _ChunkBuffer:
    """The most recent chunks of one run. Text and messages are bounded separately, so that neither evicts the other."""

    def __init__(self, session: str, last_chunk: ChunkNotification) -> None:
        self.session = session
        self.last_chunk = last_chunk
        self.texts = _ChunkQueue()
        self.messages = _ChunkQueue()

    @property
    def size_bytes(self) -> int:
        return self.texts.size_bytes + self.messages.size_bytes

    def iter_chunks(self) -> Iterable[tuple[int, ChunkNotification]]:
        return heapq.merge(self.texts.chunks, self.messages.chunks, key=lambda entry: entry[1].number)


class SubscriptionRegistry:
    """Sends events, chunks and results to subscribers."""

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self._pattern_index: PatternIndex[Subscriber] = PatternIndex()
        self._pattern_by_subscriber: dict[Subscriber, str] = {}
        self._subscribers_by_run: dict[str, list[Subscriber]] = {}
        self._run_by_subscriber: dict[Subscriber, str] = {}
        self._chunk_buffers: OrderedDict[tuple[str, float], _ChunkBuffer] = OrderedDict()
        """By run id and start time, least recently used first."""
        self._size_bytes = 0

    def subscribe_topic(self, subscriber: Subscriber, pattern: str) -> None:
        """Send `subscriber` each later event whose topic matches `pattern`."""
        self._pattern_index.add(pattern, subscriber)
        self._pattern_by_subscriber[subscriber] = pattern

    def stream_run(
        self, peer: PeerState, request: StreamRun, run: RunState, records: list[RunRecord], has_more: bool
    ) -> None:
        """Send the events in `records` and the buffered chunks that follow `request.cursor`, in their order.

        With `has_more`, tell `peer` to request the next page. Otherwise subscribe it to the rest of `run`.
        """
        call_id, (last_event_id, epoch, last_chunk_number) = request.call, request.cursor
        buffer = self._chunk_buffers.get((run.id, run.entry_event.time))
        chunks = deque(
            (next_id, chunk)
            for next_id, chunk in (buffer.iter_chunks() if buffer else ())
            # A reader counts the revisions of the chunks that it already has.
            if chunk.number > last_chunk_number or chunk.epoch != epoch or chunk.revision
        )
        peer.page_bytes += len(chunks) * _CHUNK_OVERHEAD_BYTES + len(records) * ITEM_OVERHEAD_BYTES
        for event in (event for record in records for event in get_published_events(record)):
            while chunks and chunks[0][0] <= event.id:
                peer.send_buffer.append(replace(chunks.popleft()[1], call=call_id))
            peer.page_bytes += len(event.payload)
            if event.id > last_event_id:
                peer.send_buffer.append(_build_event_notification(run, call_id, event))
        next_offset = request.record_offset + len(records)
        if has_more:
            peer.send_buffer.append(SuccessResponse(call_id, msgpack.encode(next_offset)))
            return
        peer.send_buffer += (replace(chunk, call=call_id) for _, chunk in chunks)
        if run.status in TERMINAL_STATUSES:
            send_result(peer, run, call_id)
        else:
            self._subscribers_by_run.setdefault(run.id, []).append((peer, call_id))
            self._run_by_subscriber[peer, call_id] = run.id
            if run.status == WAITING:
                peer.send_buffer.append(_build_waiting_notification(call_id))

    def evict_peer(self, peer: PeerState) -> None:
        """End the subscriptions of a `peer` that is too far behind. Its run streams continue from the journal."""
        for (subscribed_peer, call_id), pattern in self._pattern_by_subscriber.items():
            if subscribed_peer is peer:
                peer.send_buffer.append(ErrorResponse.from_error(call_id, make_slow_subscriber_error(pattern)))
        peer.send_buffer += (SuccessResponse(call_id) for owner, call_id in self._run_by_subscriber if owner is peer)
        self.unsubscribe_peer(peer)

    def unsubscribe(self, subscriber: Subscriber) -> None:
        """Remove the subscription of `subscriber`, if it has one."""
        if (pattern := self._pattern_by_subscriber.pop(subscriber, None)) is not None:
            self._pattern_index.remove(pattern, subscriber)
        if (run_id := self._run_by_subscriber.pop(subscriber, None)) is not None:
            self._subscribers_by_run[run_id].remove(subscriber)
            if not self._subscribers_by_run[run_id]:
                del self._subscribers_by_run[run_id]

    def unsubscribe_peer(self, peer: PeerState) -> None:
        """Remove all subscriptions of `peer`."""
        for subscriber in [*self._pattern_by_subscriber, *self._run_by_subscriber]:
            if subscriber[0] is peer:
                self.unsubscribe(subscriber)

    def publish_chunk(self, delivery: Delivery, report: StreamChunk) -> None:
        """Buffer a chunk of the turn of `delivery`, and send it to the run's subscribers that are not congested."""
        run = delivery.run
        key = (run.id, run.entry_event.time)
        buffer = self._chunk_buffers.get(key)
        # A retried run is rebuilt without its `chunk_count`, and readers skip a number that they have seen.
        run.chunk_count = (run.chunk_count if buffer is None else buffer.last_chunk.number) + 1
        chunk = ChunkNotification(
            call=0,
            number=run.chunk_count,
            text=report.text,
            agent=delivery.target.agent_name,
            event=delivery.event.id,
            attempt=delivery.attempt,
            epoch=self._epoch,
            revision=report.revision,
            topic=report.topic,
            payload=report.payload,
        )
        for peer, call_id in self._subscribers_by_run.get(run.id, ()):
            if not peer.is_congested:
                peer.send_buffer.append(replace(chunk, call=call_id))
        if buffer is None:
            buffer = self._chunk_buffers[key] = _ChunkBuffer(run.session, chunk)
        self._chunk_buffers.move_to_end(key)
        buffer.last_chunk = chunk
        self._size_bytes += (buffer.messages if chunk.topic else buffer.texts).append(run.next_id, chunk)
        while self._size_bytes > _MAX_TOTAL_CHUNK_BYTES:
            self._size_bytes -= self._chunk_buffers.popitem(last=False)[1].size_bytes

    def delete_chunks(self, session: str) -> None:
        """Drop the buffered chunks of all runs in `session`."""
        for key in [key for key, buffer in self._chunk_buffers.items() if buffer.session == session]:
            self._size_bytes -= self._chunk_buffers.pop(key).size_bytes

    def notify_subscribers(self, records: list[AnyRecord], runs: Mapping[str, RunState]) -> None:
        """Send the events that `records` publish, the results of the runs that they end, and which runs now wait."""
        if not (self._pattern_by_subscriber or self._subscribers_by_run):
            return
        for record in records:
            run_subscribers = self._subscribers_by_run.get(record.run, [])
            if not (run_subscribers or self._pattern_by_subscriber):
                continue
            for event in get_published_events(record):
                for peer, call_id in run_subscribers + self._pattern_index.match(event.topic):
                    peer.send_buffer.append(_build_event_notification(runs[record.run], call_id, event))
            if not run_subscribers or type(record) is not RunStatusChanged:
                continue
            if record.status in TERMINAL_STATUSES:
                self._close_run_streams(runs[record.run])
            elif record.status == WAITING:
                for peer, call_id in run_subscribers:
                    peer.send_buffer.append(_build_waiting_notification(call_id))

    def _close_run_streams(self, run: RunState) -> None:
        buffer = self._chunk_buffers.get((run.id, run.entry_event.time))
        for peer, call_id in self._subscribers_by_run.pop(run.id):
            del self._run_by_subscriber[peer, call_id]
            if buffer:  # The last chunk is sent again, so that a subscriber that missed it detects the gap.
                peer.send_buffer.append(replace(buffer.last_chunk, call=call_id))
            send_result(peer, run, call_id)
