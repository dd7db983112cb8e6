"""The base classes of the messages between processes, and the encoded form of a user's message."""

from typing import TYPE_CHECKING

from msgspec import Struct

from raybus.actors.protocol.blobs import BlobContents


class WireMessage(Struct, array_like=True, gc=False, tag=True):
    """The base of all messages. The tag is the class name, or one letter for the most frequent messages."""


class OutgoingMessage(Struct, array_like=True, gc=False):
    """A message that a turn publishes. Step records store it, so a field may only be added, last and with a default."""

    topic: str
    payload: bytes
    is_unvalidated: bool = False
    delay: float | None = None
    """In seconds."""
    session: str | None = None


class MessageWithBlobs(OutgoingMessage, dict=True, gc=True):
    """A message whose blobs must be stored before it is sent. It is encoded as an `OutgoingMessage`."""

    if TYPE_CHECKING:  # Not a field, so that it is neither sent nor stored.
        blob_contents: BlobContents = {}


class BrokerRequest(WireMessage):
    """The base of all requests. Each gets one `SuccessResponse` or `ErrorResponse`, unless its docstring differs.

    A pending request is sent again after a reconnect.
    """

    call: int
    """The request id, which `BrokerClient` assigns."""
