"""Records and restores `model_fields_set` at any depth of a value.

The record is a tree with the value's structure, without the branches in which every field is set:

- A model or dataclass is an object that maps field names to subtrees. The key `""` lists its unset fields.
- A dict is an object that maps keys to subtrees. A key that is not a string is replaced by its index.
- A set is an object that maps each member's digest to its subtree.
- A sequence is a run-length encoded array of `[count, subtree]`.
"""

from collections.abc import Iterable, Iterator
from hashlib import blake2b
from itertools import chain, groupby, repeat
from typing import Any, Final, NamedTuple

from pydantic import BaseModel
from pydantic_core import to_json

from raybus.actors.pydantic_internals import get_extra_fields, get_fields_set, get_generic_origin, get_model_fields
from raybus.actors.serialization import core_schemas
from raybus.actors.serialization.core_schemas import Schema
from raybus.actors.serialization.json_encoders import SEQUENCE_TYPES, SET_TYPES, encode_untyped

_UNSET_KEY: Final = ""


class _ClassLayout(NamedTuple):
    optional_fields: frozenset[str]
    """The fields that can be unset."""
    nested_fields: frozenset[str]
    """The fields whose values can contain a model with unset fields."""
    names_by_alias: dict[str, str]
    allows_extras: bool


class UnsetFieldTracker:
    """Visits only the parts of a value where its schema allows an unset field."""

    def __init__(self, schema: Schema) -> None:
        self._definitions = core_schemas.get_definitions(schema)
        self._layouts: dict[type, _ClassLayout] = {}
        self.is_needed = self._can_contain_unset(schema)
        """False if no value of the schema can have an unset field."""
        for node in core_schemas.iterate_nodes(schema, self._definitions) if self.is_needed else ():
            if node["type"] in ("model", "dataclass"):
                self._add_layout(node)

    def _can_contain_unset(self, schema: Schema) -> bool:
        nodes = core_schemas.iterate_nodes(schema, self._definitions)
        return any(get_optional_fields(node) or _allows_extras(node) for node in nodes)

    def _add_layout(self, node: Schema) -> None:
        fields = core_schemas.get_class_fields(node)
        layout = _ClassLayout(
            get_optional_fields(node),
            frozenset(name for name, field in fields.items() if self._can_contain_unset(field["schema"])),
            {
                alias: name
                for name, field in fields.items()
                for alias in core_schemas.get_aliases(field) - fields.keys()
            },
            _allows_extras(node),
        )
        # All parametrizations of a generic class share the layout of its origin.
        origin = _get_origin(node["cls"])
        if existing_layout := self._layouts.get(origin):
            layout = layout._replace(nested_fields=layout.nested_fields | existing_layout.nested_fields)
        self._layouts[origin] = layout

    def collect(self, value: Any) -> Any:
        """Return the tree of the unset fields in `value`, or `None` if there are none."""
        if layout := self._layouts.get(type(value)) or self._layouts.get(_get_origin(type(value))):
            optional_fields, nested_fields, _, allows_extras = layout
            if allows_extras and (extra_fields := get_extra_fields(value)):
                optional_fields = optional_fields.union(extra_fields)
                nested_fields = nested_fields.union(extra_fields)
            tree = None
            if nested_fields:
                tree = self._collect_children((name, getattr(value, name, None)) for name in sorted(nested_fields))
            if optional_fields and not optional_fields <= (fields_set := get_fields_set(value)):
                tree = tree or {}
                tree[_UNSET_KEY] = sorted(optional_fields - fields_set)
            return tree
        if isinstance(value, SEQUENCE_TYPES):
            subtrees = list(map(self.collect, value))
            return [[len(list(run)), subtree] for subtree, run in groupby(subtrees)] if any(subtrees) else None
        if isinstance(value, dict):
            return self._collect_children(_label_items(value))
        if isinstance(value, SET_TYPES):
            members = {_digest_member(member): subtree for member in value if (subtree := self.collect(member))}
            return dict(sorted(members.items())) or None
        return None

    def _collect_children(self, children: Iterable[tuple[str, object]]) -> dict[str, Any] | None:
        return {label: subtree for label, child in children if (subtree := self.collect(child))} or None

    def restore(self, value: Any, tree: Any) -> None:
        """Mark the fields in `tree` as unset. Branches that the current classes lack are skipped."""
        if type(tree) is list:
            if isinstance(value, SEQUENCE_TYPES):
                subtrees = chain.from_iterable(repeat(subtree, count) for count, subtree in tree)
                for item, subtree in zip(value, subtrees, strict=False):
                    if subtree:
                        self.restore(item, subtree)
        elif layout := self._layouts.get(type(value)) or self._layouts.get(_get_origin(type(value))):
            names = layout.names_by_alias
            for name, subtree in tree.items():
                if name != _UNSET_KEY:
                    self.restore(getattr(value, names.get(name, name), None), subtree)
                elif layout.optional_fields or layout.allows_extras:
                    get_fields_set(value).difference_update(map(names.get, subtree, subtree) if names else subtree)
        elif isinstance(value, (dict, *SET_TYPES)):
            children = (
                _label_items(value)
                if isinstance(value, dict)
                else ((_digest_member(member), member) for member in value)
            )
            for label, child in children:
                if subtree := tree.get(label):
                    self.restore(child, subtree)


def _get_origin(cls: Any) -> Any:
    return (get_generic_origin(cls) or cls) if BaseModel in cls.__mro__ else cls


def get_optional_fields(node: Schema) -> frozenset[str]:
    """Return the fields that can be unset in the model of `node`. Any other node has none."""
    if node["type"] != "model":
        return frozenset()
    fields = get_model_fields(node["cls"])
    # An SDK's `model_construct` also leaves required fields unset, if a response omits them.
    is_constructed = core_schemas.has_custom_construct(node["cls"])
    return frozenset(name for name, field in fields.items() if is_constructed or not field.is_required())


def _allows_extras(node: Schema) -> bool:
    return bool(node["type"] == "model" and node["cls"].model_config.get("extra") == "allow")


def _label_items(mapping: dict[Any, Any]) -> Iterator[tuple[str, object]]:
    return ((key if type(key) is str else str(index), item) for index, (key, item) in enumerate(mapping.items()))


def _digest_member(member: object) -> str:
    return blake2b(to_json(encode_untyped(member)), digest_size=8).hexdigest()
