"""Converts a protocol's text or JSON to a message, and a message's payload to text."""

import inspect
import json
from collections.abc import Mapping, Sequence
from typing import Any

from raybus.actors.errors import InvalidValue
from raybus.actors.messages import Message
from raybus.actors.serialization import dump_untyped, get_codec
from raybus.client.validation import parse_fields


def get_description(message_type: type[Message]) -> str:
    """Return the class's own docstring, or a sentence with its name if it has none."""
    return inspect.cleandoc(message_type.__doc__ or f"Send {message_type.__name__} to the app and return its outputs.")


def find_text_field(message_type: type[Message]) -> str | None:
    """Return the `str` field that plain text fills: the only required field or, if none is required, the first."""
    fields = message_type.model_fields
    required_names = [name for name, field in fields.items() if field.is_required()]
    if len(required_names) > 1:
        return None
    return next((name for name in required_names or fields if fields[name].annotation is str), None)


def parse_data(message_types: Sequence[type[Message]], data: object) -> Message:
    """Return the JSON object `data` as the first of `message_types` for which it is valid.

    Raises `InvalidValue` with the error of each type if it is valid for none.
    """
    if not isinstance(data, Mapping):
        raise InvalidValue(f"{_join_names(message_types)} must be a JSON object, got {data!r:.80}.")
    encoded_data, errors = dump_untyped(data), []
    for message_type in message_types:
        try:
            return get_codec(message_type).load_strict(encoded_data)
        except InvalidValue as error:
            errors.append(str(error))
    raise InvalidValue("\n".join(errors))


def parse_text(message_types: Sequence[type[Message]], text: str) -> Message:
    """Return `text` as the first of `message_types` that has a text field, or else parse it as a JSON object.

    Text that looks like JSON stays text if any type takes text. Raises `InvalidValue` if no type accepts `text`.
    """
    for message_type in message_types:
        if (field_name := find_text_field(message_type)) is not None:
            return parse_data([message_type], {field_name: text})
    try:
        data = parse_fields(text.encode(errors="surrogatepass"))
    except InvalidValue:
        example = ", ".join(f'"{name}": ...' for name in message_types[0].model_fields)
        raise InvalidValue(
            f"{_join_names(message_types)} has no single text field. Send a JSON object, as in {{{example}}}."
        ) from None
    return parse_data(message_types, data)


def find_payload_text(payload: Mapping[str, Any]) -> str | None:
    """Return the value of a payload whose only field is a string. For any other payload, return `None`."""
    value = next(iter(payload.values())) if len(payload) == 1 else None
    return value if isinstance(value, str) else None


def format_payload(payload: Mapping[str, Any]) -> str:
    """Return a payload as text: the result of `find_payload_text`, or else its JSON."""
    text = find_payload_text(payload)
    return json.dumps(payload, ensure_ascii=False) if text is None else text


def _join_names(message_types: Sequence[type[Message]]) -> str:
    return " or ".join(message_type.__name__ for message_type in message_types)
