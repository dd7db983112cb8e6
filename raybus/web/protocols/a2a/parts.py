"""Converts between A2A's parts and raybus's messages."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from a2a import types
from a2a.helpers.proto_helpers import get_data_parts, new_data_part
from a2a.utils.errors import ContentTypeNotSupportedError

from raybus.actors.errors import InvalidValue
from raybus.actors.messages import Message
from raybus.web.protocols.a2a.card import JSON_MEDIA_TYPE
from raybus.web.protocols.message_mapping import find_payload_text, parse_data, parse_text

_MAX_EXACT_INTEGER = 2**53 - 1
"""The numbers of a data part are doubles, which round a larger integer."""


def _map_scalars(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _map_scalars(item, convert) for key, item in value.items()}
    return [_map_scalars(item, convert) for item in value] if isinstance(value, list) else convert(value)


def _encode_scalar(value: object) -> object:
    return str(value) if isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER else value


def _decode_scalar(value: object) -> object:
    if not isinstance(value, float) or not value.is_integer():
        return value
    if abs(value) > _MAX_EXACT_INTEGER:
        raise InvalidValue(f"A data part rounds numbers above {_MAX_EXACT_INTEGER:,}. Send {value:g} as a string.")
    return int(value)


def build_data_part(data: Mapping[str, Any]) -> types.Part:
    """Return a data part. An integer that a double cannot represent becomes a string."""
    return new_data_part(_map_scalars(data, _encode_scalar), JSON_MEDIA_TYPE)


def build_payload_part(payload: Mapping[str, Any]) -> types.Part:
    """Return a text part if the only field of `payload` is a string, and otherwise a data part."""
    text = find_payload_text(payload)
    return build_data_part(payload) if text is None else types.Part(text=text)


def get_metadata(message: types.Message, key: str) -> object:
    """Return the entry `key` in the metadata of `message`, or `None`."""
    return message.metadata[key] if key in message.metadata else None


def read_content(message: types.Message) -> object:
    """Return the joined text parts of `message`, or its only data part."""
    part_kinds = [part.WhichOneof("content") for part in message.parts]
    if "raw" in part_kinds or "url" in part_kinds:
        raise ContentTypeNotSupportedError("This agent takes no file parts. Send text parts or one data part.")
    if set(part_kinds) == {"text"}:
        return "\n".join(part.text for part in message.parts)
    if part_kinds != ["data"]:
        raise InvalidValue("message.parts must be text parts or one data part. Put all fields in the data part.")
    return _map_scalars(get_data_parts(message.parts)[0], _decode_scalar)


def parse_message(message_types: Sequence[type[Message]], message: types.Message, content: object) -> Message:
    """Return the `content` of `message` as the type that its `skill` metadata names, or else as the first valid one."""
    skill = get_metadata(message, "skill")
    candidates = [message_type for message_type in message_types if skill in (None, message_type.__topic__)]
    if not candidates:
        skills = " or ".join(message_type.__topic__ for message_type in message_types)
        raise InvalidValue(f"message.metadata.skill must be {skills}, got {skill!r:.80}.")
    return parse_text(candidates, content) if isinstance(content, str) else parse_data(candidates, content)
