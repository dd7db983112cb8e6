"""Typed values as strings within the JSON of a record."""

from typing import Any

from raybus.actors.errors import InvalidValue
from raybus.actors.protocol.blobs import REFERENCE_KEY
from raybus.actors.serialization import compute_fingerprint, get_codec


def encode_value(annotation: Any, value: object) -> str:
    """Return the stored form of `value`. Raises `InvalidValue` unless it round-trips as an `annotation`."""
    codec = get_codec(annotation)
    text = codec.dump(value).decode(errors="surrogateescape")
    if codec.find_blobs and REFERENCE_KEY in text:
        raise InvalidValue("It contains a Blob, whose content is not stored with the record.")
    # The codec converts what it finds under `Any`, for example a model to a dict.
    if compute_fingerprint(decode_value(annotation, text)) != compute_fingerprint(value):
        raise InvalidValue(f"It would not be read back unchanged as {annotation!r}.")
    return text


def decode_value(annotation: Any, text: str) -> Any:
    """Return the value that `encode_value` stored. Raises `InvalidValue` if it is no `annotation`."""
    return get_codec(annotation).load(text.encode(errors="surrogateescape"))
