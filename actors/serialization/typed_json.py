"""A codec that stores each value with its class, for annotations that do not determine the class."""

import dataclasses
import functools
import importlib
import operator
import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Set
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Final, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import from_json, to_json

from raybus.actors.errors import InvalidValue
from raybus.actors.pydantic_internals import (
    get_extra_fields,
    get_generic_metadata,
    get_model_fields,
    get_private_attributes,
    has_private_attributes,
    restore_model,
)
from raybus.actors.serialization import Codec, get_codec
from raybus.actors.serialization.blobs import find_undeclared_blobs
from raybus.actors.type_hints import has_type_variable

_ROOT_KEY: Final = "$typed"
_ROOT_PREFIX: Final = b'{"$typed":'
_CONTAINER_TYPES: Final[dict[str, Any]] = {"tuple": tuple, "set": set, "frozenset": frozenset}

_unimportable_types: "weakref.WeakValueDictionary[tuple[str, int], Any]" = weakref.WeakValueDictionary()
"""The classes of scripts and functions that this process has stored or loaded, by name and stored `id`."""


class TypedCodec(Codec[Any]):
    """Writes JSON in which every object names its class. JSON without class names is read as the declared type.

    The stored form is `{"$typed": node}`. A node is a JSON scalar, a list of nodes, or an object with one of the keys
    `dict` (string keys), `pairs`, `tuple`, `set`, `frozenset` or `class`. It may be extended, but not changed.
    """

    def __init__(self, annotation: Any, name: str | None = None) -> None:
        super().__init__(annotation, name)
        self.find_blobs = find_undeclared_blobs

    def dump(self, value: Any) -> bytes:
        """Return `value` as JSON. Raise `InvalidValue` if it would not be loaded equal and of its type."""
        try:
            return to_json({_ROOT_KEY: _encode_value(value)}, inf_nan_mode="constants")
        except InvalidValue:
            raise
        except RecursionError:
            raise InvalidValue(f"This {type(value).__name__} contains itself, or is nested too deeply.") from None
        except Exception as error:
            raise InvalidValue(f"This {type(value).__name__} cannot be written as JSON: {error}") from error

    def load(self, data: bytes) -> Any:
        """Return the stored value. Raise `InvalidValue` if one of its classes is missing or incompatible."""
        if not data.startswith(_ROOT_PREFIX):
            return super().load(data)
        return _decode_value(from_json(data)[_ROOT_KEY])


def _encode_value(value: Any) -> Any:
    value_type = type(value)
    if value_type in (NoneType, bool, int, float, str):
        return value
    if value_type is list:
        return [_encode_value(item) for item in value]
    if value_type is dict:
        if all(type(key) is str for key in value):
            return {"dict": _encode_fields(value)}
        return {"pairs": [[_encode_value(key), _encode_value(item)] for key, item in value.items()]}
    if value_type in _CONTAINER_TYPES.values():
        return {value_type.__name__: [_encode_value(item) for item in value]}
    node = {"class": _encode_type(value_type)}
    with suppress(InvalidValue):  # A field's own serializer may accept what its runtime type cannot store.
        if attributes := _encode_attributes(value):
            return node | attributes
    class_codec = get_codec(value_type)
    data = class_codec.dump(value)
    # The class's codec converts untyped items to JSON without an error.
    if has_type_variable(value_type) or isinstance(value, Mapping | tuple | list | Set | deque):
        loaded = class_codec.load(data)
        if repr(loaded) != repr(value):
            raise InvalidValue(
                f"This {value_type.__name__} would be loaded with items of other types. Call the function from one "
                "whose return annotation declares them."
            )
    return node | {"json": data.decode()}


def _encode_attributes(value: Any) -> dict[str, Any] | None:
    """Encode the fields of a model, dataclass or named tuple by their runtime types. Return `None` for other values."""
    field_names = _get_field_names(type(value))
    if isinstance(value, BaseModel):
        return {
            "fields": _encode_fields({name: vars(value)[name] for name in field_names}),
            "fields_set": sorted(value.model_fields_set),
            "extra": _encode_fields(get_extra_fields(value) or {}),
            "private": _encode_fields(get_private_attributes(value)),
        }
    if dataclasses.is_dataclass(value) or (isinstance(value, tuple) and field_names):
        attributes = getattr(value, "__dict__", {})
        extra_names = attributes.keys() - {*field_names, "__orig_class__"}
        return {
            "fields": _encode_fields({name: getattr(value, name) for name in field_names}),
            "extra": _encode_fields({name: attributes[name] for name in sorted(extra_names)}),
        }
    return None


def _encode_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: _encode_value(value) for name, value in fields.items()}


def _decode_value(node: Any) -> Any:
    if type(node) is list:
        return [_decode_value(item) for item in node]
    if type(node) is not dict:
        return node
    if "class" in node:
        return _decode_instance(node)
    ((tag, content),) = node.items()
    if tag == "dict":
        return _decode_fields(content)
    return (dict if tag == "pairs" else _CONTAINER_TYPES[tag])(_decode_value(content))


def _decode_fields(nodes: dict[str, Any]) -> dict[str, Any]:
    return {name: _decode_value(node) for name, node in nodes.items()}


def _decode_instance(node: dict[str, Any]) -> Any:
    cls = _decode_type(node["class"], node.get("fields", ()))
    if "json" in node:
        return get_codec(cls).load(node["json"].encode())
    stored = _decode_fields(node["fields"])
    fields = {name: stored[name] if name in stored else _get_default(cls, name) for name in _get_field_names(cls)}
    if issubclass(cls, tuple):
        return tuple.__new__(cls, fields.values())
    # As in unpickling, no validator runs: the values are those of an instance that already existed.
    extra = _decode_fields(node["extra"])
    if issubclass(cls, BaseModel):
        private = _decode_fields(node["private"]) if has_private_attributes(cls) else None
        return restore_model(cls, fields, fields_set=set(node["fields_set"]), extra=extra, private=private)
    instance = object.__new__(cls)
    for name, value in (fields | extra).items():
        object.__setattr__(instance, name, value)
    return instance


def _get_field_names(cls: Any) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(get_model_fields(cls) if issubclass(cls, BaseModel) else getattr(cls, "_fields", ()))


def _get_default(cls: Any, name: str) -> Any:
    """Return the default of a field that `cls` has gained since the value was stored."""
    if dataclasses.is_dataclass(cls):
        field = cls.__dataclass_fields__[name]
        if field.default_factory is not dataclasses.MISSING:
            return field.default_factory()
        if field.default is not dataclasses.MISSING:
            return field.default
    elif issubclass(cls, BaseModel):
        if not (field_info := get_model_fields(cls)[name]).is_required():
            return field_info.get_default(call_default_factory=True, validated_data={})
    elif name in cls._field_defaults:
        return cls._field_defaults[name]
    raise InvalidValue(f"{cls.__name__}.{name} is missing from the stored value. Give the field a default.")


def _encode_type(annotation: Any) -> Any:
    """Return `"module:qualname"`, `{"name", "id"}` if that cannot be imported, or `[origin, *arguments]`."""
    generic = get_generic_metadata(annotation)
    origin = generic.get("origin") or get_origin(annotation)
    if origin in (Union, UnionType):
        return ["|", *map(_encode_type, get_args(annotation))]
    if isinstance(origin, type):
        return [_encode_type(origin), *map(_encode_type, generic.get("args") or get_args(annotation))]
    if annotation is NoneType:
        return "types:NoneType"
    if isinstance(annotation, type | TypeVar):
        name = f"{annotation.__module__}:{getattr(annotation, '__qualname__', annotation.__name__)}"
        if annotation.__module__ != "__main__" and _get_attribute(name) is annotation:
            return name
        if isinstance(annotation, type):
            _unimportable_types[name, id(annotation)] = annotation
            return {"name": name, "id": id(annotation)}
    return "typing:Any"  # A type argument that has no name, such as a `Literal`.


def _decode_type(node: Any, field_names: Collection[str] = ()) -> Any:
    if isinstance(node, list):
        arguments = tuple(map(_decode_type, node[1:]))
        if node[0] == "|":
            return functools.reduce(operator.or_, arguments)
        return _decode_type(node[0], field_names)[arguments]
    if isinstance(node, str):
        return resolve_class(node, field_names)
    key = node["name"], node["id"]
    if (cls := _unimportable_types.get(key)) is None:
        cls = _unimportable_types[key] = _find_class(node["name"], field_names)
    return cls


def resolve_class(name: str, field_names: Collection[str] = ()) -> Any:
    """Return the class `"module:qualname"`, even if it was pickled by value. Raises `InvalidValue` if there is none."""
    with suppress(ImportError):
        importlib.import_module(name.partition(":")[0])
    return _get_attribute(name) or _find_class(name, field_names)


def _get_attribute(name: str) -> Any:
    module_name, _, path = name.partition(":")
    return functools.reduce(
        lambda owner, part: getattr(owner, part, None), path.split("."), sys.modules.get(module_name)
    )


def _find_class(name: str, field_names: Collection[str]) -> type:
    """Search the classes of this process for `name`. A class that was pickled by value is in no module."""
    module_name, _, path = name.partition(":")
    class_name = path.rpartition(".")[2]
    candidates = [cls for cls in _iterate_classes() if cls.__name__ == class_name]
    # A script's module is `__main__` under `python`, and has the file's name under `raybus run`.
    candidates = [cls for cls in candidates if cls.__module__ == module_name] or [
        cls for cls in candidates if _get_attribute(f"{cls.__module__}:{cls.__qualname__}") is not cls
    ]
    if not candidates:
        raise InvalidValue(f"The stored value is a {module_name}.{path}, and that class is not defined. Restore it.")
    return max(
        reversed(candidates),  # Of equally good candidates, the one that was defined last.
        key=lambda cls: (set(_get_field_names(cls)) == set(field_names), cls.__qualname__ == path),
    )


def _iterate_classes() -> Iterator[type]:
    classes: list[type] = [object]
    visited = {id(object)}
    for cls in classes:
        yield cls
        subclasses: list[type] = type.__subclasses__(cls)
        for subclass in subclasses:
            if id(subclass) not in visited:
                visited.add(id(subclass))
                classes.append(subclass)
