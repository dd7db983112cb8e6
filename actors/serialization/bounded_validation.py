"""Validates JSON in time and memory that do not depend on the number of errors in it."""

from functools import cached_property
from typing import Any, Final

from pydantic_core import SchemaValidator

from raybus.actors.pydantic_internals import create_schema_validator
from raybus.actors.serialization import core_schemas
from raybus.actors.serialization.core_schemas import Schema, UnknownFieldPolicy
from raybus.actors.serialization.shape_check import ShapeChecker, is_dense

MISSING_FIELD: Final = object()
"""The `input` of an error that stands for a missing field."""

_MIN_LARGE_INPUT_BYTES: Final = 256 * 2**10
_COLLECTION_KINDS: Final = frozenset(
    {"list", "tuple", "set", "frozenset", "deque", "dict", "frozendict", "ordered-dict", "counter"}
)
_TYPE_CHECKING_KINDS: Final = _COLLECTION_KINDS | {
    *("none", "bool", "int", "float", "decimal", "str", "bytes", "date", "time", "datetime", "timedelta", "uuid"),
    *("literal", "typed-dict"),
}
"""The validators that reject `MISSING_FIELD` without calling user code."""


def _stop_at_first_item(node: Schema, config: Schema) -> Schema:
    return node | {"fail_fast": True} if node.get("type") in _COLLECTION_KINDS else node


def build_fail_fast_validator(schema: Schema) -> SchemaValidator:
    """Build pydantic's own validator for `schema`, except that each collection reports only its first invalid item."""
    return create_schema_validator(core_schemas.transform_schema(schema, _stop_at_first_item))


def _rejects_missing_field(node: Schema, definitions: dict[str, Schema]) -> bool:
    kind = node["type"]
    if kind == "definition-ref":
        return _rejects_missing_field(definitions[node["schema_ref"]], definitions)
    if kind == "union":
        return all(_rejects_missing_field(choice, definitions) for choice in core_schemas.get_choices(node))
    if kind in ("nullable", "function-after") or (kind == "model" and not node.get("custom_init")):
        return _rejects_missing_field(node["schema"], definitions)
    return kind in _TYPE_CHECKING_KINDS or kind == "model-fields"


def build_lean_validator(schema: Schema, policy: UnknownFieldPolicy) -> SchemaValidator:
    """Build a validator for `schema` whose errors hold few copies of the input.

    Each of pydantic's errors has its own copy of the JSON value that caused it: for a missing field the enclosing
    object, and for a union one for each member. Here a missing field fails on an invalid default instead, and a union
    has one error.
    """
    definitions = core_schemas.get_definitions(schema)

    def rewrite_node(node: Schema, config: Schema) -> Schema:
        kind = node.get("type")
        if kind == "union" and "custom_error_type" not in node:
            return node | {"custom_error_type": "union", "custom_error_message": "Input matches no member of the union"}
        is_required = kind == "model-field" or (kind == "typed-dict-field" and node.get("required"))
        if is_required and _rejects_missing_field(node["schema"], definitions):
            default = {"type": "default", "schema": node["schema"], "default": MISSING_FIELD, "validate_default": True}
            return node | {"schema": default} | ({"required": False} if kind == "typed-dict-field" else {})
        return _stop_at_first_item(node, config)

    return core_schemas.build_validator(core_schemas.transform_schema(schema, rewrite_node), policy)


class BoundedValidator:
    """Validates JSON against `schema`. Each collection reports only its first invalid item."""

    def __init__(self, schema: Schema, policy: UnknownFieldPolicy) -> None:
        self._schema = schema
        self._policy: UnknownFieldPolicy = policy

    @cached_property
    def _detailed_validator(self) -> SchemaValidator:
        schema = core_schemas.transform_schema(self._schema, _stop_at_first_item)
        return core_schemas.build_validator(schema, self._policy)

    @cached_property
    def _lean_validator(self) -> SchemaValidator:
        return build_lean_validator(self._schema, self._policy)

    @cached_property
    def _shape_checker(self) -> ShapeChecker:
        return ShapeChecker(self._schema)

    def validate_json(self, data: bytes) -> Any:
        """Return the value of `data`. Raises `ValidationError`."""
        if len(data) < _MIN_LARGE_INPUT_BYTES:
            return self._detailed_validator.validate_json(data)
        if self._policy == "as_declared" and is_dense(data):
            self._shape_checker.check_json(data)
        return self._lean_validator.validate_json(data)
