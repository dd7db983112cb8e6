"""Opens authenticated `Channel`s between processes: `listen` on one side and `connect` on the other.

`item_type` is the type of the items that this side receives: a union of tagged msgspec structs.
"""

import asyncio
from typing import Any

from msgspec import Struct

from raybus.actors.protocol.channel import ListenerFactory
from raybus.cluster.transport import sockets
from raybus.cluster.transport.connection import HANDSHAKE_TIMEOUT_SECONDS, Connection
from raybus.cluster.transport.framing import InvalidItemHandler
from raybus.cluster.transport.handshake import Handshake, ProtocolVersionError

_outgoing_connections: set[Connection] = set()


class Address(Struct, frozen=True):
    """A TCP host and port."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Listener:
    """A listening socket at `address`, with its accepted connections."""

    def __init__(self, address: Address, server: asyncio.Server, connections: set[Connection]) -> None:
        self.address = address
        self._server = server
        self._connections = connections

    async def close(self) -> None:
        """Stop listening, and close every connection after its pending data has been delivered."""
        self._server.close()
        await asyncio.sleep(0)
        while connections := list(self._connections):
            for connection in connections:
                connection.close()
            await asyncio.wait([connection.monitor_task for connection in connections])


async def listen(
    host: str,
    secret: bytes,
    item_type: Any,
    listener_factory: ListenerFactory,
    on_invalid_item: InvalidItemHandler | None = None,
) -> Listener:
    """Listen on the interface `host`, and call `listener_factory` for each peer that authenticates with `secret`.

    An item that is not an `item_type` is passed to `on_invalid_item` or, without one, closes its connection.
    Raises `OSError` if no port is free, and `ValueError` for invalid port or TLS environment variables.
    """
    connections: set[Connection] = set()
    tls_context = sockets.create_tls_context(is_client=False)
    server_socket = sockets.create_server_socket(host)
    address = Address(host, server_socket.getsockname()[1])
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(
            Handshake(secret, is_client=False), item_type, listener_factory, connections, on_invalid_item
        ),
        sock=server_socket,
        backlog=1024,
        ssl=tls_context,
        ssl_handshake_timeout=HANDSHAKE_TIMEOUT_SECONDS if tls_context else None,
    )
    return Listener(address, server, connections)


async def connect(address: Address, secret: bytes, item_type: Any, listener_factory: ListenerFactory) -> None:
    """Connect to `address`, authenticate with `secret`, and call `listener_factory`.

    Raises `OSError` if that fails or takes longer than `HANDSHAKE_TIMEOUT_SECONDS`.
    """
    connection = Connection(Handshake(secret, is_client=True), item_type, listener_factory, _outgoing_connections)
    tls_context = sockets.create_tls_context(is_client=True)
    try:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_SECONDS):
            loop = asyncio.get_running_loop()
            await loop.create_connection(lambda: connection, address.host, address.port, ssl=tls_context)
            try:
                await connection.handshake_finished.wait()
            except asyncio.CancelledError:
                connection.abort()
                raise
    except TimeoutError:
        raise TimeoutError(f"{address} did not respond within {HANDSHAKE_TIMEOUT_SECONDS:g} s.") from None
    if isinstance(connection.protocol_error, ProtocolVersionError):
        raise ConnectionRefusedError(f"Cannot connect to {address}: {connection.protocol_error}.")
    if connection.listener is None:
        raise ConnectionRefusedError(
            f"{address} rejected the handshake. Both sides need the same secret and TLS setting, and the same "
            "raybus version."
        )
