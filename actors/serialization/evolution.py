"""Reconciles a stored value with classes whose fields have been added, removed or renamed since it was written."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from pydantic import BaseModel, RootModel
from pydantic_core import to_json

from raybus.actors.errors import InvalidValue
from raybus.actors.serialization import core_schemas
from raybus.actors.serialization.core_schemas import Schema
from raybus.actors.serialization.json_encoders import SEQUENCE_TYPES, SET_TYPES, get_field_values

Path = tuple[object, ...] | None
"""The fields and keys that lead to an object. It is `None` inside a list or set, where indexes shift."""
Ancestors = tuple[tuple[type, str], ...]
"""The classes that enclose an object, outermost first, each with the field that leads to it."""


class ObjectNode(NamedTuple):
    """A model, dataclass or dict within a value, paired with its JSON."""

    value: object
    path: Path
    ancestors: Ancestors
    attributes: dict[Any, Any]
    stored: dict[str, Any]


class UnknownEntry(NamedTuple):
    """The stored fields that one object's class lacks."""

    value: object
    path: Path
    fields: dict[str, Any]


def get_declared_renames(schema: Schema) -> dict[str, list[str]]:
    """Return the former names of each field in `schema`. An `alias=` also applies to output, so it is no rename."""
    renames: dict[str, set[str]] = {}
    for node in core_schemas.find_nodes(schema, *core_schemas.FIELD_CONTAINER_KINDS):
        for name, field in core_schemas.get_fields(node).items():
            if former_names := core_schemas.get_aliases(field) - {name, field.get("serialization_alias")}:
                renames.setdefault(name, set()).update(former_names)
    return {name: sorted(renames[name]) for name in sorted(renames)}


def get_declared_removals(schema: Schema) -> list[str]:
    """Return the names of the fields that the classes in `schema` declare as removed."""
    classes = [node["cls"] for node in core_schemas.find_nodes(schema, "model", "dataclass")]
    return sorted({path.rpartition(".")[2] for cls in classes for path in _get_removed_fields(cls)})


def revert_renames(schema: Schema, renames: Mapping[str, Sequence[str]]) -> Schema:
    """Return a copy of `schema` whose fields also accept the names that a newer version gave them."""

    def add_aliases(node: Schema, config: Schema) -> Schema:
        if node.get("type") in core_schemas.FIELD_CONTAINER_KINDS:
            fields = core_schemas.get_fields(node)
            for new_name in renames.keys() - fields.keys():
                for name in fields.keys() & renames[new_name]:
                    fields[name]["validation_alias"] = [*core_schemas.get_alias_paths(fields[name]), [new_name]]
        return node

    return core_schemas.transform_schema(schema, add_aliases)


class ObjectWalker:
    """Walks the values of one schema side by side with their JSON."""

    def __init__(self, schema: Schema, load_member: Callable[[type, bytes], object]) -> None:
        """`load_member(cls, data)` loads one member of a set."""
        self._load_member = load_member
        nodes = core_schemas.find_nodes(schema, "model", "dataclass")
        self._fields = {node["cls"]: core_schemas.get_class_fields(node) for node in nodes}
        self._keys = {
            cls: {
                name: [name, *(path[0] for path in core_schemas.get_alias_paths(field))]
                for name, field in fields.items()
            }
            for cls, fields in self._fields.items()
        }

    def walk(self, value: Any, stored: Any, path: Path = (), ancestors: Ancestors = ()) -> Iterator[ObjectNode]:
        """Yield each object in `value`, whose parsed JSON is `stored`."""
        if isinstance(value, RootModel):
            yield from self.walk(value.root, stored, path, ancestors)
        elif isinstance(stored, dict):
            field_values = value if isinstance(value, dict) else get_field_values(value)
            if field_values is None:
                return
            yield ObjectNode(value, path, ancestors, field_values, stored)
            keys = self._keys.get(type(value), {})
            # Keys that are not strings were written as strings, in the same order.
            is_paired_by_order = len(field_values) == len(stored) and any(
                type(name) is not str for name in field_values
            )
            for name, key in zip(field_values, stored if is_paired_by_order else field_values, strict=True):
                stored_child = next((stored[alias] for alias in keys.get(name, (key,)) if alias in stored), None)
                if isinstance(stored_child, dict | list):
                    child_ancestors = ancestors if field_values is value else (*ancestors, (type(value), name))
                    yield from self.walk(
                        field_values[name], stored_child, None if path is None else (*path, name), child_ancestors
                    )
        elif isinstance(stored, list) and isinstance(value, SEQUENCE_TYPES) and len(value) == len(stored):
            for item, stored_child in zip(value, stored, strict=True):
                yield from self.walk(item, stored_child, None, ancestors)
        elif isinstance(stored, list) and isinstance(value, SET_TYPES):
            # A set has no order to pair its members by, so each is loaded again to find its own JSON.
            members = {member: member for member in value if get_field_values(member) is not None}
            for cls, stored_child in product({type(member) for member in members}, stored):
                with suppress(InvalidValue):
                    yield from self.walk(
                        members.get(self._load_member(cls, to_json(stored_child))), stored_child, None, ancestors
                    )

    def find_unknown_fields(
        self, value: object, stored: Any, rejected_keys: set[object], removed_by_writer: Sequence[str]
    ) -> list[UnknownEntry]:
        """Return the fields of `stored` that `value` lacks. Raise `InvalidValue` if they look like a rename.

        `rejected_keys` are the keys that validation reported as unknown, at any depth. `removed_by_writer` are the
        fields that the version that wrote the value had declared as removed.
        """
        entries = []
        for node in self.walk(value, stored):
            accepted_keys = {key for keys in self._keys.get(type(node.value), {}).values() for key in keys}
            other_keys = node.stored.keys() - node.attributes.keys() - accepted_keys
            if unknown_fields := {
                key: item for key, item in node.stored.items() if key in other_keys and key in rejected_keys
            }:
                entries.append(UnknownEntry(node.value, node.path, unknown_fields))
                undeclared_keys = [key for key in unknown_fields if not _is_declared_removed(node, key)]
                missing_fields = self._find_missing_fields(node, is_migrated=len(other_keys) > len(unknown_fields))
                if undeclared_keys and (
                    missing_fields := [name for name in missing_fields if name not in removed_by_writer]
                ):
                    raise InvalidValue(_describe_rename(node, undeclared_keys, missing_fields))
        return entries

    def _find_missing_fields(self, node: ObjectNode, is_migrated: bool) -> list[str]:
        """Return the fields that took their default. With `is_migrated`, a validator consumed some stored keys."""
        cls = type(node.value)
        supplied_fields = node.value.model_fields_set if is_migrated and isinstance(node.value, BaseModel) else set()
        return [
            name
            for name, field in self._fields.get(cls, {}).items()
            if field["schema"]["type"] == "default"
            and not (field.get("serialization_exclude") or field.get("serialization_exclude_if"))
            and name not in supplied_fields
            and node.stored.keys().isdisjoint(self._keys[cls][name])
        ]


def _get_removed_fields(cls: type) -> Sequence[str]:
    return getattr(cls, "__removed_fields__", ())


def _list_declarers(node: ObjectNode, key: str) -> list[tuple[type, str]]:
    """Return each class that can declare the removal of `key`, innermost first, with the dotted path it would use."""
    declarers = [(type(node.value), key)]
    for cls, name in reversed(node.ancestors):
        declarers.append((cls, f"{name}.{declarers[-1][1]}"))
    return declarers


def _is_declared_removed(node: ObjectNode, key: str) -> bool:
    return any(path in _get_removed_fields(cls) for cls, path in _list_declarers(node, key))


def _describe_rename(node: ObjectNode, unknown_fields: list[str], missing_fields: list[str]) -> str:
    class_name = type(node.value).__name__
    removal_hint = f'`__removed_fields__ = ["{unknown_fields[0]}"]` in the body of {class_name}'
    for cls, path in _list_declarers(node, unknown_fields[0]):
        if hasattr(cls, "__removed_fields__"):
            removal_hint = f'`class {cls.__name__}(..., removed_fields=["{path}"])`'
            break
    return (
        f"A stored {class_name} has the unknown field {', '.join(map(repr, unknown_fields))} and lacks "
        f"{', '.join(map(repr, missing_fields))}, which looks like a rename. Declare a rename with "
        f'`Field(default, validation_alias="{unknown_fields[0]}")`, or a removal with {removal_hint}'
    )
