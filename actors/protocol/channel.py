"""The connection interface of brokers, replicas and clients, and its in-process implementation."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Protocol, runtime_checkable


class Channel(Protocol):
    """The sending half of a connection. Items arrive in order until it closes; a large batch may be split."""

    is_congested: bool
    """True while the peer reads more slowly than this end sends."""

    def send(self, items: list[Any]) -> None:
        """Send the batch `items` without blocking. After `close`, the batch is dropped."""

    def close(self) -> None:
        """Close the connection after the batches already sent. Each listener gets one `on_closed`, asynchronously."""


@runtime_checkable
class FlowControl(Protocol):
    """The further members of a `Channel` that encodes its items, with which a listener bounds its buffers."""

    received_bytes: int
    """The total since the connection opened."""

    def send_frame(self, items: Iterator[Any]) -> bool:
        """Consume and send one frame of `items`. Return `False` if there were none, or if the channel is closed."""

    def pause_reading(self) -> None:
        """Stop receiving, apart from the batches that have already arrived."""

    def resume_reading(self) -> None:
        """Undo `pause_reading`."""


class ChannelListener(Protocol):
    """The receiving half of a connection."""

    def on_items(self, items: list[Any]) -> None:
        """Handle a batch from the peer."""

    def on_drained(self) -> None:
        """Resume sending: the channel is no longer congested."""

    def on_closed(self) -> None:
        """Handle the end of the connection."""


ListenerFactory = Callable[[Channel], ChannelListener]
"""Returns the listener for a new connection."""

Connector = Callable[[int, ListenerFactory], Awaitable[None]]
"""Connects to the broker of a shard, and waits for as long as that broker is down."""


class _InProcessChannel:
    """Passes batches to its peer's listener through the event loop, without encoding them."""

    is_congested = False
    peer: "_InProcessChannel"
    listener: ChannelListener

    def __init__(self) -> None:
        self._call_soon = asyncio.get_running_loop().call_soon
        self._is_open = True

    def send(self, items: list[Any]) -> None:
        if self._is_open:
            self._call_soon(self._deliver_items, items)

    def _deliver_items(self, items: list[Any]) -> None:
        self.peer.listener.on_items(items)

    def close(self) -> None:
        if self._is_open:
            for channel in (self, self.peer):
                channel._is_open = False
                self._call_soon(channel.listener.on_closed)


def connect_in_process(server: ListenerFactory, client: ListenerFactory) -> None:
    """Connect a `server` and a `client` that share the running event loop."""
    client_channel, server_channel = _InProcessChannel(), _InProcessChannel()
    client_channel.peer, server_channel.peer = server_channel, client_channel
    server_channel.listener = server(server_channel)
    client_channel.listener = client(client_channel)
