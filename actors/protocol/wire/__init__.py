"""The messages between a broker and its replicas, clients and supervisors, in one namespace.

A change to these messages needs a new `PROTOCOL_VERSION`, which the transport's handshake compares.
"""

# ruff: noqa: F403, F405

from typing import Final, get_args

import msgspec

from raybus.actors.protocol.wire.base import *
from raybus.actors.protocol.wire.control import *
from raybus.actors.protocol.wire.queries import *
from raybus.actors.protocol.wire.requests import *
from raybus.actors.protocol.wire.responses import *
from raybus.actors.protocol.wire.turns import *

PROTOCOL_VERSION: Final = 2
"""Release 0.1.0 has version 1."""

ToBroker = FromReplica | FromClient | AnyQuery | FromSupervisor
FromBroker = ToReplica | ToClient


class InvalidRequest(BrokerRequest):
    """Replaces a request that the broker's transport cannot decode, so that only that request fails. Never sent."""

    reason: str


class _RequestHeader(msgspec.Struct, array_like=True):
    tag: str
    call: int


def parse_invalid_request(encoded: msgspec.Raw, error: msgspec.ValidationError) -> InvalidRequest:
    """Return the replacement for the message `encoded`, whose decoding as `ToBroker` raised `error`.

    Raises `msgspec.ValidationError` if the message has no request id to respond to.
    """
    header = msgspec.msgpack.decode(encoded, type=_RequestHeader)
    if any(header.tag == message_type.__struct_config__.tag for message_type in get_args(FromReplica | FromBroker)):
        raise error
    return InvalidRequest(header.call, f"The request {header.tag!r:.80} is unknown or malformed: {error!s:.200}.")
