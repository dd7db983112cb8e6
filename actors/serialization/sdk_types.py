"""The types of generated API clients, such as the OpenAI and Anthropic SDKs.

These clients build responses with their own recursive `model_construct`, and send TypedDicts as given. Neither is
validated, so a value that an SDK accepts can violate its annotations, as a new `finish_reason` does.
"""

import sys
from functools import partial
from typing import Any, Literal, get_args, get_origin

from pydantic_core import PydanticSerializationUnexpectedValue
from pydantic_core import core_schema as cs

from raybus.actors.pydantic_internals import get_model_fields
from raybus.actors.serialization import core_schemas
from raybus.actors.serialization.core_schemas import Schema
from raybus.actors.serialization.json_encoders import encode_untyped


def is_sdk_node(node: Schema) -> bool:
    """Return whether a schema node is an SDK's response model or request TypedDict."""
    if node.get("type") == "model":
        return core_schemas.has_custom_construct(node["cls"])
    if node.get("type") == "typed-dict" and "cls" in node:
        package = sys.modules.get(node["cls"].__module__.partition(".")[0])
        base = getattr(package, "BaseModel", None)
        return isinstance(base, type) and core_schemas.has_custom_construct(base)
    return False


def disable_validation(schema: Schema) -> Schema:
    """Return a copy of `schema` that builds SDK types as their SDK does. All other types are still validated."""

    def replace_node(node: Schema, config: Schema) -> Schema:
        if not is_sdk_node(node):
            return node
        if node["type"] == "typed-dict":
            return dict(cs.dict_schema(cs.str_schema(), cs.any_schema(), ref=node.get("ref")))
        return dict(
            cs.no_info_plain_validator_function(
                partial(_construct_model, node["cls"]),
                ref=node.get("ref"),
                serialization=cs.plain_serializer_function_ser_schema(_serialize_model),
            )
        )

    return core_schemas.transform_schema(schema, replace_node)


def _construct_model(cls: Any, data: object) -> object:
    if not isinstance(data, dict):
        raise ValueError(f"expected a JSON object for {cls.__name__}")
    # The SDKs distinguish the members of a union by `type`.
    tag = get_model_fields(cls).get("type")
    if tag and get_origin(tag.annotation) is Literal and data.get("type") not in get_args(tag.annotation):
        raise ValueError(f"type={data.get('type')!r} does not identify a {cls.__name__}")
    return cls.model_construct(**data)


def _serialize_model(value: Any) -> object:
    if not core_schemas.has_custom_construct(type(value)):
        raise PydanticSerializationUnexpectedValue("expected an SDK model")
    # This is the SDK's own wire format, which its `model_construct` reads.
    return encode_untyped(value.model_dump(by_alias=True, exclude_unset=True, warnings=False))
