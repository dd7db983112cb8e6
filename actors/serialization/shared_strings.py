"""Keeps an encoded message without a second copy of the long strings in its decoded form.

Strings are immutable, so the payload can be restored exactly, even after the decoded message has been changed.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Final

from pydantic_core import to_json

from raybus.actors.serialization.json_encoders import SCALAR_TYPES, SEQUENCE_TYPES, get_field_values

Segments = list[bytes | str]
"""The parts of a payload in order. A `str` stands for its JSON encoding."""

_MIN_SHARED_LENGTH: Final = 256
_BYTES_PER_VISITED_VALUE: Final = 128
"""Bounds the search. A message with more values is much larger than its payload, so sharing would save little."""


def split_payload(payload: bytes, message: object) -> Segments | None:
    """Return `payload` as segments that share the long strings of `message`, or None if it has none of them."""
    segments: Segments = []
    offset = 0
    for value in islice(_iterate_values(message), len(payload) // _BYTES_PER_VISITED_VALUE):
        if type(value) is str and len(value) >= _MIN_SHARED_LENGTH:
            encoded = _encode_string(value)
            start = payload.find(encoded[:_MIN_SHARED_LENGTH], offset)
            if start < 0 or not payload.startswith(encoded, start):
                break
            segments += payload[offset:start], value
            offset = start + len(encoded)
    return [*segments, payload[offset:]] if segments else None


def join_segments(segments: Segments) -> bytes:
    """Return the payload that `split_payload` has split into `segments`."""
    return b"".join(_encode_string(segment) if isinstance(segment, str) else segment for segment in segments)


def _encode_string(text: str) -> bytes:
    return to_json(text.encode(errors="replace"))  # Given a `str`, pydantic would cache a UTF-8 copy in it.


def _iterate_values(value: object) -> Iterator[object]:
    """Yield `value` and all that it contains, in the order of its JSON."""
    yield value
    if type(value) in SCALAR_TYPES:
        return
    fields = value if isinstance(value, dict) else get_field_values(value) or {}
    for child in value if isinstance(value, SEQUENCE_TYPES) else fields.values():
        yield from _iterate_values(child)
