"""Rejects external JSON of the wrong shape before pydantic parses it.

Pydantic builds a tree of the whole input first, with about 60 bytes for each value, so an array of digits takes 30
times its size. msgspec checks types while it parses, and stops at the first mismatch.
"""

import functools
import operator
import re
from collections import Counter
from typing import Any, Final, get_origin

import msgspec
from pydantic_core import PydanticCustomError, ValidationError

from raybus.actors.serialization import core_schemas
from raybus.actors.serialization.core_schemas import Schema

Shape = frozenset[Any] | None
"""The msgspec types of the JSON values that a schema may accept, or None if it may accept any."""

_MIN_DENSE_BYTES: Final = 2**20
_BYTES_PER_SAMPLE: Final = 2**14
_GOLDEN_RATIO: Final = (1 + 5**0.5) / 2
_MAX_BYTES_PER_DENSE_VALUE: Final = 8
_ARRAY_KINDS: Final = ("list", "set", "frozenset", "deque", "tuple")
_NUMBER_KINDS: Final = ("int", "float", "decimal", "bool")
_SCALAR_KINDS: Final = ("int", "float", "bool", "str", "none", "date", "time", "datetime", "timedelta", "uuid")
_REQUIRED_KINDS: Final = (*_SCALAR_KINDS, *_ARRAY_KINDS, "dict", "model")
"""A field of one of these kinds has no default, not even inside a wrapper."""
_SCALAR_SHAPE: Final = frozenset({str, int, float, bool, type(None)})
_ANY_OBJECT: Final = msgspec.defstruct("AnyObject", [], gc=False)
_MISMATCH_PATTERN: Final = re.compile(
    r"(Expected|Object missing required field|Object contains unknown field) `(.*?)`(?:, got `\w+`)?(?: - at `\$(.*)`)?"
)
_ERROR_TYPES_BY_EXPECTED_TYPE: Final = {"str": "string_type", "array": "list_type", "object": "dict_type"}
_PATH_SEGMENT_PATTERN: Final = re.compile(r"\[(\d+)\]|([^.\[\]]+|\.\.\.)")


def is_dense(data: bytes) -> bool:
    """Estimate from a sample whether `data` is large, and made of short values other than strings or fields."""
    if len(data) < _MIN_DENSE_BYTES or b"[" not in data:
        return False
    # The offsets are irregular, since a fixed stride can be a multiple of the length of an array's items.
    indexes = range(len(data) // _BYTES_PER_SAMPLE)
    sample = bytes(data[int(index * _GOLDEN_RATIO % 1 * len(data))] for index in indexes)
    value_count = sample.count(b",") + sample.count(b"[") + sample.count(b"{") - sample.count(b'"') // 2
    return value_count * _MAX_BYTES_PER_DENSE_VALUE > len(sample)


class ShapeChecker:
    """Checks JSON against the parts of `schema` that no user code can bypass. It may pass invalid JSON."""

    def __init__(self, schema: Schema) -> None:
        self._definitions = core_schemas.get_definitions(schema)
        self._shapes_by_ref: dict[str, Shape] = {}
        # With an array of numbers, valid input is as dense, so the check would cost time and lower no bound.
        has_number_array = any(map(self._is_number_array, core_schemas.find_nodes(schema, *_ARRAY_KINDS)))
        shape = None if has_number_array else self._build_shape(schema, {})
        self._decoder = None if shape is None else msgspec.json.Decoder(_build_type(shape))

    def check_json(self, data: bytes) -> None:
        """Raise `ValidationError` if `data` has a value of the wrong type, or a wrong set of fields."""
        if self._decoder is None:
            return
        try:
            self._decoder.decode(data)
        except (ValueError, RecursionError) as error:
            # Pydantic decides on the other errors, since it accepts more than msgspec, such as NaN.
            if isinstance(error, msgspec.ValidationError) and (match := _MISMATCH_PATTERN.fullmatch(str(error))):
                raise _build_validation_error(*match.groups("")) from None

    def _is_number_array(self, array: Schema) -> bool:
        items = array.get("items_schema", [])
        return any(
            option["type"] in _NUMBER_KINDS
            for item in (items if isinstance(items, list) else [items])
            for option in core_schemas.unwrap_options(item, self._definitions)
        )

    def _build_shape(self, node: Schema, config: Schema) -> Shape:
        kind = node["type"]
        if kind == "definition-ref":
            if (ref := node["schema_ref"]) not in self._shapes_by_ref:
                self._shapes_by_ref[ref] = None  # A recursive reference accepts any value.
                # A type alias takes the config of each of its users, so this assumes the most lenient one.
                self._shapes_by_ref[ref] = self._build_shape(self._definitions[ref], {"coerce_numbers_to_str": True})
            return self._shapes_by_ref[ref]
        if kind in ("model", "dataclass") and not node.get("custom_init"):
            return self._build_shape(node["schema"], node.get("config", {}))
        if kind in ("definitions", "function-after", "default") and node.get("on_error", "raise") == "raise":
            return self._build_shape(node["schema"], config)
        if kind == "nullable":
            return _merge_shapes([self._build_shape(node["schema"], config), frozenset({type(None)})])
        if kind in ("union", "tagged-union"):
            return _merge_shapes([self._build_shape(choice, config) for choice in core_schemas.get_choices(node)])
        if kind == "str" and not node.get("coerce_numbers_to_str", config.get("coerce_numbers_to_str")):
            return frozenset({str})
        if kind == "literal" and all(isinstance(value, str) for value in node["expected"]):
            return frozenset({str})
        if kind in _SCALAR_KINDS:
            return _SCALAR_SHAPE
        if kind in _ARRAY_KINDS or kind == "dict":
            return self._build_collection_shape(node, config)
        if kind in core_schemas.FIELD_CONTAINER_KINDS:
            return self._build_object_shape(node, node.get("config", config))
        return None

    def _build_collection_shape(self, node: Schema, config: Schema) -> Shape:
        is_dict = node["type"] == "dict"
        items = node.get("values_schema" if is_dict else "items_schema") or []
        shape = _merge_shapes(
            [self._build_shape(item, config) for item in (items if isinstance(items, list) else [items])]
        )
        if not shape:  # msgspec would allocate a `Raw` for each item.
            return None
        item_type = _build_type(shape)
        return frozenset({dict[str, item_type] if is_dict else list[item_type]})  # type: ignore[valid-type]

    def _build_object_shape(self, node: Schema, config: Schema) -> Shape:
        declared = core_schemas.get_fields(node)
        keys_by_name = {
            name: {name, *(path[0] for path in core_schemas.get_alias_paths(field))} for name, field in declared.items()
        }
        key_counts = Counter(key for keys in keys_by_name.values() for key in keys)
        if not all(isinstance(key, str) and key.isidentifier() for key in key_counts):
            return None
        fields: dict[str, tuple[Any, ...]] = dict.fromkeys(key_counts, (msgspec.Raw, None))
        for name, field in declared.items():
            keys, paths = keys_by_name[name], core_schemas.get_alias_paths(field)
            if (
                field.get("init", True)
                and all(key_counts[key] == 1 for key in keys)
                and max(map(len, paths), default=1) == 1
            ):
                field_type = _build_type(self._build_shape(field["schema"], config))
                is_required = not paths and field["schema"]["type"] in _REQUIRED_KINDS and field.get("required", True)
                fields |= dict.fromkeys(keys, (field_type,) if is_required else (field_type, None))
        policy = node.get("extra_behavior") or config.get("extra_fields_behavior") or "forbid"
        declarations: list[Any] = [(f"field_{index}", *field) for index, field in enumerate(fields.values())]
        struct = msgspec.defstruct(
            "Shape",
            declarations,
            rename={f"field_{index}": key for index, key in enumerate(fields)},
            forbid_unknown_fields=policy == "forbid",
            kw_only=True,
            gc=False,
        )
        return frozenset({struct})


def _build_validation_error(mismatch: str, subject: str, path: str) -> ValidationError:
    """Return the error that pydantic has for the groups of `_MISMATCH_PATTERN`."""
    location = tuple(name or int(index) for index, name in _PATH_SEGMENT_PATTERN.findall(path))
    error_type: str | PydanticCustomError
    if mismatch == "Expected":
        other_type = PydanticCustomError("wrong_type", "Input has the wrong type")
        error_type = _ERROR_TYPES_BY_EXPECTED_TYPE.get(subject.removesuffix(" | null"), other_type)
    else:
        location, error_type = (*location, subject), "missing" if "missing" in mismatch else "extra_forbidden"
    return ValidationError.from_exception_data("JSON", [{"type": error_type, "loc": location, "input": None}])


def _merge_shapes(shapes: list[Shape]) -> Shape:
    """Return the union of `shapes`. msgspec takes at most one array type and one object type in a union."""
    members = frozenset(member for shape in shapes for member in shape or ())
    arrays = {member for member in members if get_origin(member) is list}
    if None in shapes or len(arrays) > 1:
        return None
    objects = members - arrays - _SCALAR_SHAPE
    return members if len(objects) <= 1 else members - objects | {_ANY_OBJECT}


def _build_type(shape: Shape) -> Any:
    return msgspec.Raw if shape is None else functools.reduce(operator.or_, sorted(shape, key=repr))
