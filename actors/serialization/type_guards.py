"""The fast round-trip check: a predicate on a value's exact types, compiled once for each schema.

Assigning an attribute or appending to a list bypasses validation, so every value needs a check. A value that fails its
guard may still be valid: the codec then decodes and compares it.
"""

from collections.abc import Callable
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Flag
from itertools import count
from typing import Any, Final
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic_core import TzInfo

from raybus.actors.blob import Blob, encode_reference
from raybus.actors.pydantic_internals import FIELDS_SET_ATTRIBUTE, has_private_attributes
from raybus.actors.serialization.core_schemas import (
    WRAPPER_KINDS,
    Schema,
    get_choices,
    get_definitions,
    get_fields,
    is_blob_node,
)
from raybus.actors.serialization.unset_fields import get_optional_fields

_MIN_SCANNED_LENGTH: Final = 64
"""A longer collection is first tested for scalars without a Python loop."""
_SCALAR_TYPES: Final = frozenset({str, int, float, bool, type(None)})
_MAX_DEPTH: Final = 64
_INT_LIMIT: Final = 10**600
_MINUTE: Final = timedelta(minutes=1)

_SCALAR_GUARDS: Final = {
    "none": "{0} is None",
    "bool": "type({0}) is bool",
    "str": "type({0}) is str",
    "int": "type({0}) is int and abs({0}) < INT_LIMIT",
    "float": "(type({0}) is float or type({0}) is int and abs({0}) < 2**53)",
}
_LEAF_GUARDS: Final = _SCALAR_GUARDS | {
    "bytes": "type({0}) is bytes",
    "date": "type({0}) is date",
    "datetime": "is_lossless_datetime({0})",
    "decimal": "type({0}) is Decimal and {0}.is_finite()",
    "uuid": "type({0}) is UUID",
}
_CONSTRAINT_GUARDS: Final = {
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "min_length": "len({0}) >= {1}",
    "max_length": "len({0}) <= {1}",
}
_NON_VALIDATING_KEYS: Final = frozenset(
    {
        *("type", "ref", "metadata", "strict", "schema", "schema_ref", "definitions", "config", "cls"),
        *("default", "default_factory", "default_factory_takes_data", "validate_default", "copy_default"),
        *("items_schema", "keys_schema", "values_schema", "variadic_item_index", "fail_fast"),
        *("fields", "computed_fields", "model_name", "dataclass_name", "generic_origin", "frozen", "slots"),
        *("expected", "members", "sub_type", "missing", "choices", "discriminator", "from_attributes"),
        *("microseconds_precision", "extra_behavior", "root_model", "revalidate_instances"),
    }
)
"""The schema keys that cannot reject or change a value of exactly the declared type."""


def is_json(value: Any, depth: int = 0) -> bool:
    """Return whether `value` consists only of JSON types. `depth` is its nesting level."""
    value_type = type(value)
    if value_type is dict:
        for key in value:
            if type(key) is not str:
                return False
        value = value.values()
    elif value_type is not list:
        return (
            value_type is str
            or value_type is float
            or value_type is bool
            or value is None
            or (value_type is int and abs(value) < _INT_LIMIT)
        )
    if depth > _MAX_DEPTH:
        return False
    if len(value) > _MIN_SCANNED_LENGTH and (item_types := set(map(type, value))) <= _SCALAR_TYPES:
        if int not in item_types:
            return True
        if item_types <= {int, bool}:
            return bool(min(value) > -_INT_LIMIT and max(value) < _INT_LIMIT)
    for item in value:  # noqa: SIM110 (`all` takes twice as long)
        if type(item) is not str and not is_json(item, depth + 1):
            return False
    return True


def _is_lossless_datetime(value: Any) -> bool:
    if type(value) is not datetime:
        return False
    zone = value.tzinfo
    if type(zone) is ZoneInfo:
        return zone.key is not None and zone is ZoneInfo(zone.key)
    if isinstance(zone, timezone | TzInfo):
        return not (zone.utcoffset(None) or _MINUTE) % _MINUTE
    return zone is None


class TypeGuardCompiler:
    """Compiles `schema` into the predicate `matches`.

    Two values that satisfy `matches` and have the same JSON are equal and of the same type.
    """

    def __init__(self, schema: Schema, require_all_set: bool = False) -> None:
        """With `require_all_set`, `matches` is also false if any model in the value has an unset field."""
        self._require_all_set = require_all_set
        self.needs_reload = False
        """Whether loading runs validators or constraints that `matches` does not cover."""
        self._definitions = get_definitions(schema)
        self._function_names: dict[str, str] = {}
        self._name_counter = count()
        self._namespace: dict[str, Any] = {
            "INT_LIMIT": _INT_LIMIT,
            "is_json": is_json,
            "is_lossless_datetime": _is_lossless_datetime,
        }
        self._namespace |= {"date": date, "Decimal": Decimal, "UUID": UUID, "STR_TYPES": {str}}
        self.matches: Callable[[Any], bool] = eval(
            f"lambda v, n=0: {self._compile_node(schema, 'v', 0)}", self._namespace
        )

    def _bind_name(self, value: object) -> str:
        name = f"_{next(self._name_counter)}"
        self._namespace[name] = value
        return name

    def _compile_node(self, node: Schema, expression: str, depth: int) -> str:
        """Return the source of a guard for `expression`, whose nesting level at run time is `n + depth`."""
        if is_blob_node(node) and node.get("serialization", {}).get("function") is encode_reference:
            return f"(type({expression}) is {self._bind_name(Blob)})"
        if "serialization" in node:
            return "False"
        guards = [self._compile_type(node, expression, depth)]
        for key, setting in node.items():
            if key in _CONSTRAINT_GUARDS:
                guards.append(_CONSTRAINT_GUARDS[key].format(expression, self._bind_name(setting)))
            elif key not in _NON_VALIDATING_KEYS and (setting is not False or key == "allow_inf_nan"):
                self.needs_reload = True
        if any(key.startswith("str_") or key == "allow_inf_nan" for key in node.get("config", ())):
            self.needs_reload = True
        return f"({' and '.join(guards)})"

    def _compile_type(self, node: Schema, expression: str, depth: int) -> str:
        kind = node["type"]
        if kind in _LEAF_GUARDS:
            return _LEAF_GUARDS[kind].format(expression)
        if kind in WRAPPER_KINDS or kind == "definitions":
            return self._compile_node(node["schema"], expression, depth)
        match kind:
            case "any":
                return f"is_json({expression}, n + {depth})"
            case "nullable" if node["schema"]["type"] != "any":
                return f"({expression} is None or {self._compile_node(node['schema'], expression, depth)})"
            case "literal" if {type(literal) for literal in node["expected"]} in ({str}, {int}):
                expected = node["expected"]
                type_name, values_name = type(expected[0]).__name__, self._bind_name(set(expected))
                return f"type({expression}) is {type_name} and {expression} in {values_name}"
            case "enum" if not issubclass(node["cls"], Flag):
                if {type(member.value) for member in node["members"]} in ({str}, {int}):
                    type_name, values_name = self._bind_name(node["cls"]), self._bind_name(node["members"])
                    return f"type({expression}) is {type_name} and {expression} in {values_name}"
            case "list" | "set" | "frozenset":
                item_schema = node.get("items_schema", {"type": "any"})
                return f"type({expression}) is {kind} and {self._compile_items(item_schema, expression, depth)}"
            case "tuple":
                return self._compile_tuple(node, expression, depth)
            case "dict" if "keys_schema" in node and "values_schema" in node:
                key_schema = node["keys_schema"] if node["keys_schema"]["type"] != "any" else {"type": "str"}
                if key_schema["type"] in ("str", "int"):
                    values_guard = self._compile_items(node["values_schema"], f"{expression}.values()", depth)
                    keys_guard = self._compile_items(key_schema, expression, depth)
                    return f"type({expression}) is dict and {keys_guard} and {values_guard}"
            case "union" | "tagged-union" if _is_unambiguous(node):
                return f"({' or '.join(self._compile_node(choice, expression, depth) for choice in get_choices(node))})"
            case "definition-ref":
                return f"{self._compile_definition(node['schema_ref'])}({expression}, n + {depth})"
            case "model" | "dataclass":
                return self._compile_class(node, expression, depth)
            case "model-fields" | "dataclass-args" | "typed-dict":
                return self._compile_fields(node, expression, depth)
        return "False"

    def _compile_items(self, node: Schema, items: str, depth: int) -> str:
        if node == {"type": "str"}:
            return f"STR_TYPES.issuperset(map(type, {items}))"
        item = f"v{depth}"
        return f"not [0 for {item} in {items} if not {self._compile_node(node, item, depth + 1)}]"

    def _compile_tuple(self, node: Schema, expression: str, depth: int) -> str:
        items = node["items_schema"]
        if "variadic_item_index" in node:
            return (
                f"type({expression}) is tuple and {self._compile_items(items[0], expression, depth)}"
                if len(items) == 1
                else "False"
            )
        guards = [self._compile_node(item, f"{expression}[{index}]", depth + 1) for index, item in enumerate(items)]
        return " and ".join([f"type({expression}) is tuple and len({expression}) == {len(items)}", *guards])

    def _compile_definition(self, ref: str) -> str:
        if ref not in self._function_names:
            name = self._function_names[ref] = self._bind_name(None)
            guard = self._compile_node(self._definitions[ref], "v", 0)
            # Raising aborts the whole guard. Returning False would take exponential time on a branching cycle.
            self._namespace[name] = eval(
                f"lambda v, n: {guard} if n < {_MAX_DEPTH} else {self._bind_name(_raise_recursion_error)}()",
                self._namespace,
            )
        return self._function_names[ref]

    def _compile_class(self, node: Schema, expression: str, depth: int) -> str:
        cls = node["cls"]
        if has_private_attributes(cls) or node.get("root_model") or _allows_extras(node):
            return "False"
        guard = f"type({expression}) is {self._bind_name(cls)}"
        if self._require_all_set and (optional_fields := get_optional_fields(node)):
            guard += f" and {self._bind_name(optional_fields)} <= {expression}.{FIELDS_SET_ATTRIBUTE}"
        return f"{guard} and {self._compile_node(node['schema'], expression, depth)}"

    def _compile_fields(self, node: Schema, expression: str, depth: int) -> str:
        node_fields = get_fields(node)
        kind = node["type"]
        guards = ["True"]
        if kind == "typed-dict":
            guards = [f"type({expression}) is dict and len({expression}) == {len(node_fields)}"]
        elif kind == "model-fields":  # A model defines `__getattr__`, which makes each attribute lookup slow.
            attributes, expression = f"{expression}.__dict__", f"fields{next(self._name_counter)}"
            guards = [f"({expression} := {attributes}) is not None"]
        for name, field in node_fields.items():
            is_excluded = field.get("serialization_exclude") or field.get("serialization_exclude_if")
            if is_excluded or field.get("init") is False or field.get("init_only"):
                return "False"
            if kind == "dataclass-args":
                accessor = f"getattr({expression}, {name!r})"
            elif kind == "model-fields":
                accessor = f"{expression}[{name!r}]"
            else:
                accessor = f"{expression}.get({name!r}, ...)"
            guards.append(self._compile_node(field["schema"], accessor, depth + 1))
        return " and ".join(guards)


def _raise_recursion_error() -> bool:
    raise RecursionError


def _allows_extras(node: Schema) -> bool:
    return bool(node.get("config", {}).get("extra_fields_behavior") == "allow")


def _is_unambiguous(union: Schema) -> bool:
    if union["type"] == "tagged-union":
        return isinstance(union["discriminator"], str)
    non_scalar_kinds = [
        choice["type"] for choice in get_choices(union) if len(choice) > 1 or choice["type"] not in _SCALAR_GUARDS
    ]
    # JSON syntax distinguishes scalars, one array and one object.
    return "mode" not in union and sorted(non_scalar_kinds) in (
        [],
        ["list"],
        ["dict"],
        ["model"],
        ["dict", "list"],
        ["list", "model"],
    )
