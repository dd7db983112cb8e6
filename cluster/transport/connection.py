"""An asyncio protocol that implements `Channel` and `FlowControl` over TCP."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from operator import length_hint
from typing import Any, cast

from raybus.actors.protocol.channel import ChannelListener, ListenerFactory
from raybus.cluster.transport import sockets
from raybus.cluster.transport.framing import CLOSE_FRAME, FrameDecoder, InvalidItemHandler, ProtocolError, encode_frame
from raybus.cluster.transport.handshake import Handshake

HANDSHAKE_TIMEOUT_SECONDS = 5.0
MAX_WRITE_BUFFER_BYTES = 2 << 30
"""The connection is aborted if the peer leaves more than this unread."""
LINGER_SECONDS = 5.0
"""The time for which `close` waits for the peer to read pending data."""

_HIGH_WATER_MARK_BYTES = 1 << 20
_MONITOR_INTERVAL_SECONDS = 1.0

log = logging.getLogger("raybus.link")


class Connection(asyncio.Protocol):
    """One side of a connection, which passes batches of `item_type` to the listener from `listener_factory`.

    The connection is a member of `open_connections` while it is open, which prevents its garbage collection.
    """

    _transport: asyncio.Transport
    monitor_task: asyncio.Task[None]
    """Completes when the connection is lost."""

    def __init__(
        self,
        handshake: Handshake,
        item_type: Any,
        listener_factory: ListenerFactory,
        open_connections: set["Connection"],
        on_invalid_item: InvalidItemHandler | None = None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.is_congested = False
        self.received_bytes = 0
        self.handshake_finished = asyncio.Event()
        """Set when the handshake has succeeded or failed. `listener` is set only on success."""
        self.listener: ChannelListener | None = None
        self.protocol_error: ProtocolError | None = None
        """The error in the received data that closed the connection, if any."""
        self._handshake = handshake
        self._decoder = FrameDecoder(item_type, on_invalid_item)
        self._listener_factory = listener_factory
        self._open_connections = open_connections
        self._is_open = True
        self._disconnected: asyncio.Future[None] = self._loop.create_future()

    def send(self, items: list[Any]) -> None:
        """Send `items` as one batch. Does nothing once the connection is closing."""
        iterator = iter(items)
        while self.send_frame(iterator) and length_hint(iterator):
            pass

    def send_frame(self, items: Iterator[Any]) -> bool:
        """Consume and send one frame's worth of `items`. Return whether a frame was sent."""
        if not self._is_open or self._transport.is_closing():
            return False
        try:
            if self.is_congested and self._transport.get_write_buffer_size() > MAX_WRITE_BUFFER_BYTES:
                raise ProtocolError(f"the peer has left more than {MAX_WRITE_BUFFER_BYTES:,} bytes unread")
            frame = encode_frame(items)
        except ProtocolError as error:
            self._abort_with_warning(str(error))
            return False
        if frame is not None:
            self._transport.write(frame)
        return frame is not None

    def pause_reading(self) -> None:
        """Stop reading from the socket, so that TCP applies backpressure to the peer."""
        if not self._transport.is_closing():
            self._transport.pause_reading()

    def resume_reading(self) -> None:
        """Undo `pause_reading`."""
        if not self._transport.is_closing():
            self._transport.resume_reading()

    def close(self) -> None:
        """Close the connection after the peer has read the pending data, or after `LINGER_SECONDS`."""
        if not self.handshake_finished.is_set():
            self.abort()
        elif self._is_open:
            # The peer disconnects when it reads the close frame. Closing a socket that still receives data would
            # send a TCP reset, and discard the data in flight.
            self._is_open = False
            self.resume_reading()
            self._write(CLOSE_FRAME)
            self._abort_timer = self._loop.call_later(LINGER_SECONDS, self.abort)

    def abort(self) -> None:
        """Close the connection immediately, discarding pending data."""
        self._is_open = False
        if not self._disconnected.done():
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._peer_address = transport.get_extra_info("peername")
        self._socket = transport.get_extra_info("socket")
        self._open_connections.add(self)
        self._abort_timer = self._loop.call_later(HANDSHAKE_TIMEOUT_SECONDS, self.abort)
        self.monitor_task = self._loop.create_task(self._monitor_peer(), name="raybus connection monitor")
        self._transport.set_write_buffer_limits(_HIGH_WATER_MARK_BYTES)
        sockets.configure_socket(self._socket)
        self._write(self._handshake.hello_message)

    def data_received(self, data: bytes) -> None:
        self.received_bytes += len(data)
        try:
            if self.listener is None:
                data = self._advance_handshake(data)
            if self.listener is not None:
                for batch in self._decoder.feed(data):
                    if batch is None:
                        self.abort()
                    elif self._is_open:
                        self._invoke_callback(self.listener.on_items, batch)
        except ProtocolError as error:
            self.protocol_error = error
            self._abort_with_warning(str(error))

    def eof_received(self) -> None:
        self.abort()

    def pause_writing(self) -> None:
        self.is_congested = True

    def resume_writing(self) -> None:
        self.is_congested = False
        # Deferred, because the listener cannot safely send or close from inside the transport's write.
        self._loop.call_soon(self._notify_drained)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_open = False
        self._abort_timer.cancel()
        self._open_connections.discard(self)
        self._disconnected.set_result(None)
        self.handshake_finished.set()
        if self.listener is not None:
            self._invoke_callback(self.listener.on_closed)

    def _advance_handshake(self, data: bytes) -> bytes:
        """Feed `data` to the handshake, and return the bytes that follow the handshake."""
        reply, remaining_data = self._handshake.feed(data)
        self._write(reply)
        if remaining_data is not None and self._is_open:
            self._abort_timer.cancel()
            self.handshake_finished.set()
            self._invoke_callback(self._create_listener)
        return remaining_data or b""

    def _create_listener(self) -> None:
        self.listener = self._listener_factory(self)

    def _notify_drained(self) -> None:
        if self._is_open and self.listener is not None and not self.is_congested:
            self._invoke_callback(self.listener.on_drained)

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def _invoke_callback(self, callback: Callable[..., None], *arguments: Any) -> None:
        # The transport would treat a callback's OSError as a socket error, and not report it.
        try:
            callback(*arguments)
        except Exception as error:
            self.abort()
            self._loop.call_exception_handler({"message": "A connection's listener raised", "exception": error})

    def _abort_with_warning(self, reason: str) -> None:
        if self._is_open:
            log.warning("Closed the connection to %s: %s.", self._peer_address, reason)
        self.abort()

    async def _monitor_peer(self) -> None:
        try:
            # A network partition is impossible within one host.
            local_address = self._transport.get_extra_info("sockname")
            is_same_host = local_address and self._peer_address and local_address[0] == self._peer_address[0]
            while not self._disconnected.done():
                # The socket may have been closed earlier in this iteration of the event loop.
                with contextlib.suppress(OSError):
                    if not self._transport.is_closing() and sockets.is_peer_unreachable(self._socket):
                        self._abort_with_warning("its host is unreachable")
                await asyncio.wait([self._disconnected], timeout=None if is_same_host else _MONITOR_INTERVAL_SECONDS)
        finally:
            self.abort()
