"""The broker's end of one connection, with the flow control that bounds what the broker buffers for it."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from raybus.actors.broker.state.connection import PeerState
from raybus.actors.protocol.channel import Channel, FlowControl
from raybus.actors.protocol.size_limits import ITEM_OVERHEAD_BYTES
from raybus.actors.protocol.wire import EventNotification

MAX_BATCH_SIZE = 256
"""A longer list of received messages is split, so that it can be spread over several commits."""
READ_WINDOW_BYTES = 16 * 2**20
"""After this many bytes, a connection is not read until the broker has processed its messages."""
MAX_UNSENT_EVENT_BYTES = 256 * 2**20
"""A peer that is further behind loses its subscriptions."""


def _measure_event(message: object) -> int:
    return len(message.event.payload) + ITEM_OVERHEAD_BYTES if type(message) is EventNotification else 0


def _build_message(message: Any) -> Any:
    return message() if callable(message) else message


class PeerConnection:
    """The `ChannelListener` of one peer. It passes received batches, and `None` on close, to `enqueue_messages`."""

    def __init__(
        self, channel: Channel, enqueue_messages: Callable[["PeerConnection", list[Any] | None], None]
    ) -> None:
        self.channel = channel
        self.peer = PeerState()
        self.backlog: deque[Any] = deque()
        """The messages that wait for the peer to read. Unlike encoded ones, they share their payloads."""
        self.last_batch_of_window: list[Any] | None = None
        """Set while reading is paused."""
        self._enqueue_messages = enqueue_messages
        self._flow_control = channel if isinstance(channel, FlowControl) else None
        self._window_end = READ_WINDOW_BYTES
        self._unsent_event_bytes = 0

    def on_items(self, items: list[Any]) -> None:
        if len(items) <= MAX_BATCH_SIZE:
            self._enqueue_messages(self, batch := items)
        else:
            for offset in range(0, len(items), MAX_BATCH_SIZE):
                self._enqueue_messages(self, batch := items[offset : offset + MAX_BATCH_SIZE])
        if (flow_control := self._flow_control) and flow_control.received_bytes > self._window_end:
            self.last_batch_of_window = batch
            flow_control.pause_reading()

    def resume_reading(self) -> None:
        """Open the next window. Call this once `last_batch_of_window` has been processed."""
        assert self._flow_control is not None
        self.last_batch_of_window = None
        self._window_end = self._flow_control.received_bytes + READ_WINDOW_BYTES
        self._flow_control.resume_reading()

    def on_drained(self) -> None:
        self._send_backlog()
        self._enqueue_messages(self, [])

    def on_closed(self) -> None:
        self.backlog.clear()
        self._enqueue_messages(self, None)

    def flush(self) -> bool:
        """Send the peer's `send_buffer`, whose records must be durable. Return whether the peer is too far behind."""
        peer, channel, flow_control = self.peer, self.channel, self._flow_control
        messages, peer.send_buffer = peer.send_buffer, []
        is_too_far_behind = self._unsent_event_bytes > MAX_UNSENT_EVENT_BYTES
        if flow_control is None:
            channel.send([*map(_build_message, messages)] if peer.has_deferred_messages else messages)
        else:
            unsent_messages = iter(messages)
            if not (self.backlog or channel.is_congested or peer.has_deferred_messages):
                flow_control.send_frame(unsent_messages)
            for message in unsent_messages:
                self.backlog.append(message)
                self._unsent_event_bytes += _measure_event(message)
        peer.has_deferred_messages = False
        if self.backlog:
            self._send_backlog()
        peer.is_congested = channel.is_congested
        return is_too_far_behind

    def close(self) -> None:
        """Close the channel, after the backlog if the peer is reading."""
        self._send_backlog()
        self.channel.close()

    def _send_backlog(self) -> None:
        while self.backlog and self._flow_control and not self.channel.is_congested:
            if not self._flow_control.send_frame(self._pop_backlog()):
                self.backlog.clear()
        self.peer.is_congested = self.channel.is_congested

    def _pop_backlog(self) -> Iterator[Any]:
        while self.backlog:
            message = self.backlog.popleft()
            self._unsent_event_bytes -= _measure_event(message)
            yield _build_message(message)
