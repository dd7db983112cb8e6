"""Converts between users' messages and their encoded forms, `OutgoingMessage` and `Envelope`."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from raybus.actors.errors import InvalidValue
from raybus.actors.messages import Event, Failure, Message, RunEnded
from raybus.actors.protocol.addresses import format_event_id
from raybus.actors.protocol.metadata import add_blob_ids
from raybus.actors.protocol.records import FLAG_UNVALIDATED, Envelope, RunOrigin
from raybus.actors.protocol.wire import MessageWithBlobs, OutgoingMessage
from raybus.actors.serialization import dump_untyped, get_codec, load_untyped
from raybus.actors.serialization.codecs import get_class_codec
from raybus.actors.serialization.fingerprint import compute_fingerprint
from raybus.actors.topics import check_user_topic
from raybus.actors.tracing import TRACEPARENT_LENGTH

M = TypeVar("M", bound=Message)


class TopicOverride(NamedTuple):
    """A message to publish or ask on `topic` instead of the topic of its class."""

    topic: str
    message: Message


@lru_cache(maxsize=4096)
def _get_message_encoder(cls: type) -> tuple[str, Callable[[Any], bytes]] | None:
    """Return the topic and the encoder of `cls` if it is a publishable `Message` class that cannot contain a blob."""
    if not issubclass(cls, Message):
        return None
    if cls is Failure or cls is RunEnded or cls is Message:
        raise TypeError(f"A {cls.__name__} cannot be published. Wrap it in a Message subclass of your own.")
    codec = get_codec(cls)
    return (cls.__topic__, codec.dump) if codec.find_blobs is None else None


def encode_message(message: object) -> OutgoingMessage:
    """Encode a `Message`, `Event` or `TopicOverride`. An `OutgoingMessage` is returned unchanged.

    Raises `TypeError` for any other value, and `InvalidValue` if the message would not round-trip.
    """
    message_type: Any = type(message)
    if (encoder := _get_message_encoder(message_type)) is not None:
        topic, dump = encoder
        return OutgoingMessage(topic, dump(message))
    if isinstance(message, Message):
        return encode_message_for_topic(message_type.__topic__, message_type, message)
    if isinstance(message, Event):
        return OutgoingMessage(check_user_topic(message.topic), dump_untyped(message.payload), is_unvalidated=True)
    if isinstance(message, TopicOverride):
        return encode_message_for_topic(message.topic, type(message.message), message.message)
    if isinstance(message, OutgoingMessage):
        return message
    if isinstance(message, type) and issubclass(message, Message):
        raise TypeError(f"{message.__name__} is a class, not a message. Create one with {message.__name__}(...).")
    if hasattr(message, "__await__"):
        raise TypeError(f"A {type(message).__name__} is not a message. Is an `await` missing?")
    raise TypeError(
        f"A {type(message).__name__} is not a message. Use an instance of a Message subclass, "
        "or Event(topic=..., payload={...})."
    )


def encode_message_for_topic(topic: str, message_type: type[M], message: M) -> OutgoingMessage:
    """Encode `message` as a `message_type` for `topic`. A handler may publish, ask or return the result."""
    codec = get_codec(message_type)
    payload = codec.dump(message)
    if codec.find_blobs is None or not (contents := codec.find_blobs(message)):
        return OutgoingMessage(topic, payload)
    outgoing = MessageWithBlobs(topic, add_blob_ids(payload, sorted(contents)))
    outgoing.blob_contents = contents
    return outgoing


def decode_message(envelope: Envelope, message_type: type[M]) -> M:
    """Decode the payload of `envelope`, strictly if it is unvalidated. Raise `InvalidValue` on a type mismatch."""
    if envelope.flags & FLAG_UNVALIDATED:
        return get_codec(message_type).load_strict(envelope.payload)
    return get_class_codec(message_type).load(envelope.payload)


def are_payloads_equal(first_payload: bytes, second_payload: bytes, message_type: type[Message] | None) -> bool:
    """Return whether two payloads decode to equal messages, regardless of key order and omitted defaults.

    A field that both leave unset is ignored, since its default may be generated, as a timestamp or a UUID is.
    """
    load = load_untyped if message_type is None else get_codec(message_type).load
    try:
        first, second = load(first_payload), load(second_payload)
    except InvalidValue:
        return False
    return bool(first == second) or compute_fingerprint(first) == compute_fingerprint(second)


def build_event(
    envelope: Envelope, run: str, session: str, max_hops: int | None, origin: RunOrigin | None = None
) -> Event:
    """Build the public `Event` for `envelope`. `origin` supplies the parent of a spawned run's first event."""
    parent = format_event_id(run, envelope.parent) if envelope.parent else origin.parent if origin else None
    return Event(
        topic=envelope.topic,
        payload=load_untyped(envelope.payload),
        id=format_event_id(run, envelope.alias or envelope.id),
        run=run,
        session=session,
        source=envelope.source,
        parent=parent,
        hop=envelope.hop,
        max_hops=max_hops,
        time=datetime.fromtimestamp(envelope.time, UTC),
        traceparent=envelope.trace[:TRACEPARENT_LENGTH] or None,
    )
