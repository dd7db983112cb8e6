"""Builds and splits the JSON of a `Failure`: a header object whose last key, `payload`, holds the failed message.

The message is spliced in as bytes and never decoded, because it may be large or nested too deeply for a decoder.
"""

from typing import Final

import msgspec

from raybus.actors.protocol.metadata import strip_metadata

_PAYLOAD_KEY: Final = b',"payload":'
"""Cannot occur inside the header, where every quote within a string is escaped."""


def build_failure_payload(
    *, reason: str, agent: str, topic: str, event_id: str, detail: str, attempts: int, payload: bytes
) -> bytes:
    """Return the JSON of a `Failure` for the stored message `payload`. The key order is part of the journal format."""
    header = {
        "reason": reason, "agent": agent, "topic": topic, "event": event_id, "detail": detail, "attempts": attempts,
    }  # fmt: skip
    return b"".join((msgspec.json.encode(header)[:-1], _PAYLOAD_KEY, strip_metadata(payload), b"}"))


def split_failure_payload(failure: bytes) -> tuple[bytes, bytes]:
    """Return the JSON of the header, and the JSON of the failed message."""
    header, _, remainder = failure.partition(_PAYLOAD_KEY)
    return header + b"}", remainder[:-1]
