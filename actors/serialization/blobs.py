"""Finds the blobs in a value."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import BaseModel

from raybus.actors.blob import Blob, encode_reference, get_blob_id, get_local_content
from raybus.actors.errors import InvalidValue
from raybus.actors.protocol.blobs import BlobContents
from raybus.actors.pydantic_internals import get_extra_fields, get_generic_origin, get_private_attributes
from raybus.actors.serialization import core_schemas
from raybus.actors.serialization.core_schemas import Schema
from raybus.actors.serialization.json_encoders import SCALAR_TYPES, SEQUENCE_TYPES, SET_TYPES, get_field_values


class BlobFinder:
    """Visits only the fields of a value in which `schema` allows a `Blob`.

    Raises `InvalidValue` if an annotation replaces the validator of a blob, whose content would then not be stored.
    """

    def __init__(self, schema: Schema) -> None:
        self._definitions = core_schemas.get_definitions(schema)
        for node in core_schemas.iterate_nodes(schema, self._definitions):
            if self._can_serialize_blob(node) and not self._can_contain_blob(node):
                raise InvalidValue(
                    "A Blob cannot be stored under SkipValidation or PlainValidator. Remove that annotation from the "
                    "field, or use AfterValidator."
                )
        self.is_needed = self._can_contain_blob(schema)
        """False if no value of the schema can contain a blob."""
        self._fields_by_class: dict[type, dict[str, None]] = {}
        for node in core_schemas.find_nodes(schema, "model", "dataclass") if self.is_needed else ():
            fields = core_schemas.get_class_fields(node)
            self._fields_by_class.setdefault(_get_origin(node["cls"]), {}).update(
                (name, None) for name, field in fields.items() if self._can_contain_blob(field["schema"])
            )

    def _can_contain_blob(self, schema: Schema) -> bool:
        return any(map(core_schemas.is_blob_node, core_schemas.iterate_nodes(schema, self._definitions)))

    def _can_serialize_blob(self, node: Schema) -> bool:
        serializer = node.get("serialization", {})
        return serializer.get("function") is encode_reference or self._can_contain_blob(serializer.get("schema", {}))

    def find_blobs(self, value: object) -> BlobContents:
        """Return the blobs in `value`, at any depth."""
        return _find_blobs(value, self._list_declared_values)

    async def preload_blobs(self, value: object) -> None:
        """Await `__preload_blobs__` of each model in `value` that gives synchronous access to its blobs' content."""
        instances: list[Any] = []

        def list_children(instance: object) -> list[object]:
            instances.append(instance)
            return self._list_declared_values(instance)

        _find_blobs(value, list_children)
        for instance in instances:
            if hasattr(type(instance), "__preload_blobs__"):
                await instance.__preload_blobs__()

    def _list_declared_values(self, instance: object) -> list[object]:
        if (field_names := self._fields_by_class.get(_get_origin(type(instance)))) is None:
            return []
        extra_fields = get_extra_fields(instance) if isinstance(instance, BaseModel) else None
        return [*(getattr(instance, name, None) for name in field_names), *(extra_fields or {}).values()]


def find_undeclared_blobs(value: object) -> BlobContents:
    """Return the blobs in any attribute of `value`, which has no schema and no cycle."""
    return _find_blobs(value, _list_attribute_values)


def _list_attribute_values(instance: object) -> list[object]:
    if (field_values := get_field_values(instance)) is None:
        return []
    other_values = get_private_attributes(instance) if isinstance(instance, BaseModel) else {}
    return [*(getattr(instance, "__dict__", {}) | field_values).values(), *other_values.values()]


def _find_blobs(value: object, list_children: Callable[[object], list[object]]) -> BlobContents:
    contents: BlobContents = {}
    pending: list[Any] = [value]
    for item in pending:
        if type(item) in SCALAR_TYPES:
            continue
        if type(item) is Blob:
            if contents.get(blob_id := get_blob_id(item)) is None:
                contents[blob_id] = get_local_content(item)
        elif isinstance(item, Mapping):
            pending += [*item, *item.values()]
        elif isinstance(item, SEQUENCE_TYPES + SET_TYPES):
            pending += item
        else:
            pending += list_children(item)
    return contents


def _get_origin(cls: type) -> type:
    return (get_generic_origin(cls) or cls) if BaseModel in cls.__mro__ else cls
