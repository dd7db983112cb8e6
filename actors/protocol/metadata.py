"""The stored form of a value: its JSON, optionally followed by a NUL byte and a JSON object of metadata.

JSON cannot contain an unescaped NUL, so neither a value nor external input can forge the separator.
"""

from typing import Any, Final

import msgspec

from raybus.actors.errors import InvalidValue

SEPARATOR: Final = b"\0"


class Metadata(msgspec.Struct, omit_defaults=True, gc=False):
    """The properties of a value that its JSON does not express."""

    unset: Any = None
    """The fields that are not in `model_fields_set`, as a tree from `UnsetFieldTracker.collect`."""
    renamed: dict[str, list[str]] | None = None
    """The former names of renamed fields, so that an older version of the class can read the value."""
    removed: list[str] | None = None
    """The fields that were declared as removed, so that an older version does not read their absence as a rename."""
    unvalidated: bool = False
    """Whether the value has SDK objects that violate their annotations, and must be built without validation."""
    blobs: list[str] | None = None
    """For a message: the ids of its blobs."""


encode_metadata: Final = msgspec.json.Encoder().encode
_decode_json: Final = msgspec.json.Decoder(Metadata).decode


def decode_metadata(trailer: bytes) -> Metadata:
    """Parse the bytes after the separator. Raise `InvalidValue` if they are corrupt."""
    try:
        return _decode_json(trailer)
    except ValueError as error:
        raise InvalidValue(f"The metadata of a stored value is corrupt: {error}") from error


def list_blob_ids(payload: bytes) -> list[str]:
    """Return the ids of the blobs in a stored message."""
    trailer = payload.partition(SEPARATOR)[2]
    return (decode_metadata(trailer).blobs or []) if trailer else []


def add_blob_ids(payload: bytes, blob_ids: list[str]) -> bytes:
    """Return a stored message with `blob_ids` in its metadata."""
    body, _, trailer = payload.partition(SEPARATOR)
    metadata = decode_metadata(trailer) if trailer else Metadata()
    metadata.blobs = blob_ids
    return body + SEPARATOR + encode_metadata(metadata)


def strip_metadata(payload: bytes) -> bytes:
    """Return only the JSON of a stored value. These are the bytes that journal format 1 stores for it."""
    return payload.partition(SEPARATOR)[0]
