"""Preserves the digits of external JSON numbers for `Decimal` fields. Pydantic would parse them as floats first."""

import json
from typing import Any, Final, Self

import msgspec

from raybus.actors.serialization import core_schemas
from raybus.actors.serialization.core_schemas import Schema

_OTHER_NUMBER_READERS: Final = frozenset({"float", "any", "str"})
"""In a union with one of these, a number stays a number, so that pydantic selects the same member."""


class FloatLiteral(float):
    """A float with the JSON text that it was parsed from."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


def _parse_float(text: str) -> float:
    return number if repr(number := float(text)) == text else FloatLiteral(text)


def parse_exact(data: bytes) -> Any:
    """Parse JSON. A number whose text a float does not reproduce becomes a `FloatLiteral`."""
    return json.loads(data.decode(), parse_float=_parse_float, parse_constant=FloatLiteral)


def encode_exact(document: object) -> bytes:
    """Encode a result of `parse_exact`, with each number's original text."""
    return msgspec.json.encode(document, enc_hook=lambda number: msgspec.Raw(number.text))


def contains_float_literal(document: object) -> bool:
    """Return whether `document` contains a `FloatLiteral` at any depth."""
    if isinstance(document, dict | list):
        return any(map(contains_float_literal, document.values() if isinstance(document, dict) else document))
    return type(document) is FloatLiteral


class DecimalQuoter:
    """Rewrites the numbers that one schema reads as `Decimal` into strings, which pydantic parses exactly."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._definitions = core_schemas.get_definitions(schema)
        self._options: dict[int, tuple[bool, list[Schema]]] = {}

    def quote_decimals(self, data: bytes) -> bytes:
        """Return `data` with those numbers quoted. Invalid JSON is returned unchanged, for the validator to report."""
        if not self._resolve_node(self._schema)[0]:
            return data
        try:
            return encode_exact(self._quote_value(parse_exact(data), [self._schema]))
        except (ValueError, RecursionError):
            return data

    def _resolve_node(self, node: Schema) -> tuple[bool, list[Schema]]:
        """Return whether `node` can contain a `Decimal`, and the alternatives that it accepts."""
        if id(node) not in self._options:
            has_decimal = any(
                child["type"] == "decimal" for child in core_schemas.iterate_nodes(node, self._definitions)
            )
            options = []
            for option in core_schemas.unwrap_options(node, self._definitions):
                is_class = option["type"] in ("model", "dataclass")
                options += self._resolve_node(option["schema"])[1] if is_class else [option]
            self._options[id(node)] = has_decimal, options
        return self._options[id(node)]

    def _quote_value(self, value: Any, nodes: list[Schema]) -> Any:
        if not isinstance(value, float | dict | list):
            return value
        resolved = [self._resolve_node(node) for node in nodes]
        if not any(has_decimal for has_decimal, _ in resolved):
            return value
        options = [option for _, alternatives in resolved for option in alternatives]
        if isinstance(value, list):
            return [self._quote_value(item, _select_item_nodes(options, index)) for index, item in enumerate(value)]
        if isinstance(value, dict):
            if len(options) > 1:
                options = [option for option in options if self._can_match(option, value)] or options
            return {key: self._quote_value(item, _select_field_nodes(options, key)) for key, item in value.items()}
        kinds = {option["type"] for option in options}
        if "decimal" in kinds and kinds.isdisjoint(_OTHER_NUMBER_READERS):
            return value.text if isinstance(value, FloatLiteral) else repr(value)
        return value

    def _can_match(self, option: Schema, value: dict[str, Any]) -> bool:
        """Return whether `value` has the required fields and the literal tags of one member of a union."""
        for name, field in (
            core_schemas.get_fields(option).items() if option["type"] in core_schemas.FIELD_CONTAINER_KINDS else ()
        ):
            key = next((key for key in (name, *core_schemas.get_aliases(field)) if key in value), None)
            if key is None:
                if field["schema"]["type"] != "default" and field.get("required", True):
                    return False
            elif all(
                child["type"] == "literal" and value[key] not in child["expected"]
                for child in self._resolve_node(field["schema"])[1]
            ):
                return False
        return True


def _select_item_nodes(options: list[Schema], index: int) -> list[Schema]:
    nodes: list[Schema] = []
    for option in options:
        is_named = option["type"] == "named-tuple"
        items = [field["schema"] for field in option["fields"]] if is_named else option.get("items_schema", [])
        nodes += [items] if isinstance(items, dict) else items[index : index + 1] or items[-1:]
    return nodes


def _select_field_nodes(options: list[Schema], key: str) -> list[Schema]:
    nodes = []
    for option in options:
        fields = core_schemas.get_fields(option) if "fields" in option else {}
        field = fields.get(key) or next(
            (candidate for candidate in fields.values() if key in core_schemas.get_aliases(candidate)), None
        )
        if node := field["schema"] if field else option.get("values_schema") or option.get("extras_schema"):
            nodes.append(node)
    return nodes
