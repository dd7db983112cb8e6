"""Encodings for the types that JSON lacks.

Bytes are a string if they are valid text, and `{"$base64": ...}` otherwise. A datetime has its zone after its offset,
as in RFC 9557: `2030-07-01T12:00:00+02:00[Europe/Berlin]`. A set is a sorted list.
"""

from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import datetime
from typing import Any, Final
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic_core import PydanticSerializationUnexpectedValue, to_jsonable_python

from raybus.actors.blob import Blob
from raybus.actors.pydantic_internals import get_extra_fields, get_model_fields

BASE64_KEY: Final = "$base64"
SCALAR_TYPES: Final = frozenset({str, int, float, bool, type(None)})
SECRET_TYPES: Final = (Secret, SecretStr, SecretBytes)
SEQUENCE_TYPES: Final = (list, tuple, deque)
SET_TYPES: Final = (set, frozenset)


def encode_bytes(value: object) -> object:
    """Return `value` as text if it is UTF-8 without NUL, and as a base64 object otherwise."""
    if not isinstance(value, bytes | bytearray):
        raise PydanticSerializationUnexpectedValue("expected bytes")
    if b"\0" not in value:
        with suppress(UnicodeDecodeError):
            return value.decode()
    return {BASE64_KEY: b64encode(value).decode()}


def decode_bytes(encoded: dict[str, str]) -> bytes:
    """Decode the base64 object from `encode_bytes`."""
    return b64decode(encoded[BASE64_KEY], validate=True)


def encode_datetime(value: object) -> object:
    """Append the key of a `ZoneInfo` zone. Any other datetime is left to pydantic."""
    if not isinstance(value, datetime):
        raise PydanticSerializationUnexpectedValue("expected a datetime")
    if isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
        return f"{value.isoformat()}[{value.tzinfo.key}]"
    return value


def decode_datetime(encoded: str) -> datetime:
    """Parse a datetime with a zone suffix. Raise `ValueError` if the zone is unknown."""
    text, _, key = encoded.removesuffix("]").partition("[")
    parsed = datetime.fromisoformat(text)
    try:
        zone = ZoneInfo(key)
    except (ZoneInfoNotFoundError, OSError):
        raise ValueError(f"this machine has no time zone {key!r}; check the name or install tzdata") from None
    # `astimezone` alone would shift a time that falls in a daylight saving gap.
    for fold in (0, 1):
        local = parsed.replace(tzinfo=zone, fold=fold)
        if parsed.utcoffset() in (None, local.utcoffset()):
            return local
    return parsed.astimezone(zone)


def encode_set(value: object, encode_items: Callable[[object], Any]) -> object:
    """Return the encoded items of a set, in an order that is the same in every process."""
    if not isinstance(value, SET_TYPES):
        raise PydanticSerializationUnexpectedValue("expected a set")
    return sorted(encode_items(value), key=repr)


def encode_untyped(value: Any) -> Any:
    """Convert a value without a declared type to its JSON equivalent."""
    if type(value) in SCALAR_TYPES:
        return value
    if isinstance(value, dict):
        return {key: encode_untyped(item) for key, item in value.items()}
    if isinstance(value, SEQUENCE_TYPES):
        return list(map(encode_untyped, value))
    if isinstance(value, SET_TYPES):
        return sorted(map(encode_untyped, value), key=repr)
    if isinstance(value, bytes | bytearray):
        return encode_bytes(value)
    if isinstance(value, SECRET_TYPES):
        raise ValueError("a secret would be loaded as asterisks")
    if isinstance(value, Blob):
        raise ValueError("a Blob needs a field or a return annotation that declares it as one")
    if isinstance(value, BaseModel):
        return encode_untyped(value.model_dump(round_trip=True, by_alias=False, warnings=False))
    if (field_values := get_field_values(value)) is not None:
        return encode_untyped(field_values)
    return to_jsonable_python(value, inf_nan_mode="constants")


def get_field_values(value: Any) -> dict[str, Any] | None:
    """Return the field values of a model or dataclass by name, or `None` for any other value."""
    if isinstance(value, BaseModel):
        attributes = vars(value)
        field_values = {name: attributes[name] for name in get_model_fields(type(value)) if name in attributes}
        return field_values if isinstance(value, RootModel) else field_values | (get_extra_fields(value) or {})
    if is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in fields(value) if hasattr(value, field.name)}
    return None
