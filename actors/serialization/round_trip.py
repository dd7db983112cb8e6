"""The exhaustive round-trip check: validates a value before encoding, then compares it with the decoded copy."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Any, Final

from pydantic import BaseModel

from raybus.actors.pydantic_internals import (
    ValidatorIterator,
    get_consumed_count,
    get_generic_metadata,
    get_generic_origin,
    get_private_attributes,
)
from raybus.actors.serialization.core_schemas import FIELD_CONTAINER_KINDS, Schema, get_fields, unwrap_options
from raybus.actors.serialization.json_encoders import (
    SCALAR_TYPES,
    SECRET_TYPES,
    SEQUENCE_TYPES,
    SET_TYPES,
    get_field_values,
)

MAX_DEPTH: Final = 128
"""The maximum nesting depth of a value."""

_MAX_LAZY_ITEMS: Final = 1_000_000
_ABSENT: Final = object()


class RoundTripError(Exception):
    """A part of a value cannot be stored. Each enclosing level prepends its segment to `path`."""

    def __init__(self, reason: str, *path: object) -> None:
        super().__init__(reason)
        self.path = list(path)


def check_serializable(value: object, check_leaf: Callable[[object], object] | None = None, depth: int = 0) -> None:
    """Raise `RoundTripError` for an iterator, a cycle, excessive nesting, or a leaf for which `check_leaf` raises."""
    children = _get_children(value)
    if children is None:
        if isinstance(value, Iterator):
            raise RoundTripError("an iterator can be read only once. Use a list, and declare it as one")
        if check_leaf:
            try:
                check_leaf(value)
            except Exception as error:
                raise RoundTripError(f"this {type(value).__name__} cannot be written as JSON ({error})") from error
        return
    if depth >= MAX_DEPTH:
        raise RoundTripError(f"it contains itself, or is nested more than {MAX_DEPTH} deep. Flatten it")
    for segment, child in children:
        try:
            if type(child) is ValidatorIterator:
                child = _materialize_iterable(value, segment, child)
            if check_leaf and isinstance(value, dict):
                check_serializable(segment, check_leaf, depth + 1)
            if check_leaf or type(child) not in SCALAR_TYPES:
                check_serializable(child, check_leaf, depth + 1)
        except RoundTripError as error:
            error.path.insert(0, segment)
            raise


def _materialize_iterable(owner: object, key: Any, iterator: Any) -> object:
    """Replace the lazy iterator that pydantic builds for an `Iterable` field of `owner` with a list of its items."""
    attributes = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
    if get_consumed_count(iterator) or key not in attributes:
        return iterator
    items = attributes[key] = list(islice(iterator, _MAX_LAZY_ITEMS + 1))
    if len(items) > _MAX_LAZY_ITEMS:
        attributes[key] = iterator
    return attributes[key]


def _get_children(value: object) -> Iterable[tuple[object, object]] | None:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, SEQUENCE_TYPES + SET_TYPES):
        return enumerate(value)
    field_values = get_field_values(value)
    return None if field_values is None else field_values.items()


class SchemaCursor:
    """The schemas that apply at one path in a value, resolved only far enough to detect `Any`."""

    def __init__(self, schemas: Iterable[Schema], definitions: dict[str, Schema]) -> None:
        self._definitions = definitions
        self._options = [option for schema in schemas for option in self._unwrap(schema)]
        self._children: dict[object, SchemaCursor] = {}
        self.is_any = any(option["type"] == "any" for option in self._options)
        self.tuple_length = max(
            (len(option["items_schema"]) for option in self._options if option["type"] == "tuple"), default=0
        )

    def _unwrap(self, node: Schema) -> list[Schema]:
        return unwrap_options(node, self._definitions)

    def get_child(self, value_type: type, segment: object) -> "SchemaCursor":
        """Return the cursor for a child of a `value_type`. `segment` is a field name, an index, or `None` for a key."""
        if isinstance(segment, str) and segment not in self._field_names:
            segment = ""  # Other names share one entry, so that data cannot grow the cache.
        if (child_cursor := self._children.get((value_type, segment))) is None:
            child_schemas = [
                child for option in self._options for child in self._get_child_schemas(option, value_type, segment)
            ]
            child_cursor = self._children[value_type, segment] = SchemaCursor(child_schemas, self._definitions)
        return child_cursor

    @cached_property
    def _field_names(self) -> set[str]:
        classes = [node for node in self._options if node["type"] in ("model", "dataclass")]
        field_containers = [inner for node in classes for inner in self._unwrap(node["schema"])] + self._options
        return {name for node in field_containers if node["type"] in FIELD_CONTAINER_KINDS for name in get_fields(node)}

    def _get_child_schemas(self, node: Schema, value_type: type, segment: object) -> list[Schema]:
        if node["type"] in ("model", "dataclass"):
            if node["cls"] is not value_type:
                return []
            if node.get("root_model"):
                return [node["schema"]]
            return [_get_field_schema(inner, segment) for inner in self._unwrap(node["schema"]) if "fields" in inner]
        if issubclass(value_type, dict):
            if node["type"] == "typed-dict":
                return [] if segment is None else [_get_field_schema(node, segment)]
            key = "keys_schema" if segment is None else "values_schema"
            return [node[key]] if key in node else []
        if not isinstance(segment, int):
            return []
        if node["type"] == "named-tuple":
            return [field["schema"] for field in node["fields"][segment : segment + 1]]
        items = node.get("items_schema", [])
        return [items] if isinstance(items, dict) else items[segment : segment + 1] or items[-1:]


def _get_field_schema(node: Schema, name: object) -> Schema:
    field = get_fields(node).get(str(name))
    return field["schema"] if field else node.get("extras_schema", {"type": "any"})  # type: ignore[no-any-return]


def check_round_trip(original: Any, decoded: Any, cursor: SchemaCursor) -> None:
    """Raise `RoundTripError` unless `decoded` equals `original` and has its type, at every depth."""
    if cursor.is_any:
        return
    value_type = type(decoded)
    if type(original) is not value_type and not _is_allowed_conversion(original, decoded):
        raise RoundTripError(
            f"this {_get_type_name(original)} would be loaded as {_get_type_name(decoded)}. "
            "Declare exactly its type, and distinguish a union's members by a Literal field"
        )
    pairs = None if value_type in SCALAR_TYPES else _pair_children(original, decoded, cursor)
    if pairs is None:
        return _compare_leaves(original, decoded)
    for segment, child, decoded_child, child_cursor in pairs:
        if type(child) is type(decoded_child) and type(child) in SCALAR_TYPES and child == decoded_child:
            continue
        try:
            check_round_trip(child, decoded_child, child_cursor)
        except RoundTripError as error:
            error.path.insert(0, segment)
            raise


def _get_type_name(value: object) -> str:
    return "missing field" if value is _ABSENT else type(value).__name__


def _is_allowed_conversion(original: object, decoded: object) -> bool:
    """Allow `int` to load as `float`, and `Page` as `Page[int]`, as a type checker does."""
    if isinstance(decoded, BaseModel):
        origin, generic = get_generic_origin(type(decoded)), get_generic_metadata(type(original))
        # `Page[T]`, with its parameter unbound, is what a generic function builds.
        return type(original) is origin or bool(
            generic and generic["parameters"] and origin and generic["origin"] is origin
        )
    return type(original) is int and type(decoded) is float


def _pair_children(
    original: Any, decoded: Any, cursor: SchemaCursor
) -> Iterable[tuple[object, object, object, SchemaCursor]] | None:
    value_type = type(decoded)
    if isinstance(decoded, (dict, *SEQUENCE_TYPES, *SET_TYPES)) and len(original) != len(decoded):
        raise RoundTripError(f"its {len(original)} items would be loaded as {len(decoded)}")
    if isinstance(decoded, dict):
        return _pair_dict_items(original, decoded, cursor)
    if isinstance(decoded, SET_TYPES):
        decoded_items = {item: item for item in decoded}
        changed_items = iter(decoded - original)
        child_cursor = cursor.get_child(value_type, 0)
        return (
            (index, item, decoded_items[item] if item in decoded_items else next(changed_items), child_cursor)
            for index, item in enumerate(original)
        )
    if isinstance(decoded, SEQUENCE_TYPES):
        max_index = len(getattr(decoded, "_fields", ())) or cursor.tuple_length
        return (
            (index, item, decoded[index], cursor.get_child(value_type, min(index, max_index)))
            for index, item in enumerate(original)
        )
    field_values, decoded_field_values = get_field_values(original), get_field_values(decoded)
    if field_values is None or decoded_field_values is None:
        return None
    pairs = [
        (
            name,
            field_values.get(name, _ABSENT),
            decoded_field_values.get(name, _ABSENT),
            cursor.get_child(value_type, name),
        )
        for name in field_values | decoded_field_values
    ]
    if isinstance(decoded, BaseModel) and (private := get_private_attributes(original)):
        for name, private_value in private.items():
            if not _are_equal(private_value, get_private_attributes(decoded).get(name, _ABSENT)):
                raise RoundTripError("a private attribute is not stored. Make it a field", name)
    return pairs


def _pair_dict_items(
    original: Any, decoded: Any, cursor: SchemaCursor
) -> Iterator[tuple[object, object, object, SchemaCursor]]:
    value_type = type(decoded)
    decoded_keys = {key: key for key in decoded}
    changed_keys = (key for key in decoded if key not in original)
    key_cursor = cursor.get_child(value_type, None)
    for key, item in original.items():
        decoded_key = decoded_keys[key] if key in decoded_keys else next(changed_keys)
        yield key, key, decoded_key, key_cursor
        yield key, item, decoded[decoded_key], cursor.get_child(value_type, key if type(key) is str else "")


def _compare_leaves(original: Any, decoded: Any) -> None:
    if isinstance(original, datetime) and _get_zone_identity(original) != _get_zone_identity(decoded):
        raise RoundTripError("its time zone would be lost. Use zoneinfo.ZoneInfo or a fixed offset")
    if _are_equal(original, decoded):
        return
    if isinstance(original, SECRET_TYPES):
        raise RoundTripError("a secret would be loaded as asterisks. Pass its name, and look it up in the agent")
    raise RoundTripError(
        "it would be loaded changed. Validators run again at each load and must be idempotent, "
        "and serializers and `exclude` must lose nothing"
    )


def _get_zone_identity(time: datetime) -> object:
    zone = time.tzinfo
    if zone is None:
        return None
    if key := getattr(zone, "key", None):
        return key
    return zone if zone.utcoffset(None) is None else zone.utcoffset(None)


def _are_equal(original: Any, decoded: Any) -> bool:
    # NaN is the only value that differs from itself. Arrays compare element-wise.
    is_equal = (original == decoded) | ((original != original) & (decoded != decoded))
    return bool(is_equal.all() if hasattr(is_equal, "all") else is_equal)
