"""A faster encoder for models of plain data. pydantic takes four times as long as msgspec to escape text."""

from collections.abc import Callable
from typing import Any

import msgspec

from raybus.actors.serialization.core_schemas import Schema, get_fields

Encoder = Callable[[Any], bytes]


def select_encoder(schema: Schema, general_encoder: Encoder) -> Encoder:
    """Return the fastest function that equals `general_encoder` on the values that pass the type guard of `schema`."""
    field_counts: dict[type, int] = {}
    if schema["type"] != "model" or not _is_encoded_alike(schema, field_counts):
        return general_encoder
    field_count = field_counts[schema["cls"]]

    def get_nested_fields(model: Any) -> object:
        if len(model.__dict__) != field_counts[type(model)]:
            raise KeyError(type(model))
        return model.__dict__

    encode_json = msgspec.json.Encoder(enc_hook=get_nested_fields).encode

    def encode_model(model: Any) -> bytes:
        fields = model.__dict__  # A `cached_property` adds an entry that is not a field.
        try:
            return encode_json(fields) if len(fields) == field_count else general_encoder(model)
        except KeyError:
            return general_encoder(model)

    return encode_model


def _is_encoded_alike(node: Schema, field_counts: dict[type, int]) -> bool:
    """Return whether both libraries encode the values of `node` as the same bytes. They format floats differently.

    The number of fields of each model is added to `field_counts`.
    """
    match node:
        case {"type": "str" | "int" | "bool" | "none" | "literal"}:
            return True
        case {"type": "default" | "nullable", "schema": child} | {"type": "list", "items_schema": child}:
            return _is_encoded_alike(child, field_counts)
        case {"type": "dict", "keys_schema": {"type": "str"}, "values_schema": child}:
            return _is_encoded_alike(child, field_counts)
        case {"type": "model", "schema": {"type": "model-fields"}}:
            fields = get_fields(node["schema"]).values()
            field_counts[node["cls"]] = len(fields)
            return all(_is_encoded_alike(field["schema"], field_counts) for field in fields)
    return False
