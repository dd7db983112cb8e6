"""Finds the value and the declared type at a path from the agent's state or from a context object."""

import inspect
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from types import SimpleNamespace
from typing import Annotated, Any, Final, TypeAlias, get_args, get_origin, get_type_hints

from pydantic import BaseModel
from typing_extensions import is_typeddict

from raybus.actors.serialization import compute_fingerprint
from raybus.actors.type_hints import get_union_members

MISSING: Final = object()

ObjectPath: TypeAlias = tuple[str | int, ...]
"""The name of a root, and the attribute names, keys and indexes that lead from it to a value."""


def get_label(key: object) -> str | int:
    """Return the element of an `ObjectPath` for a dict's `key`."""
    return key if type(key) is str or type(key) is int else f"#{compute_fingerprint(key)}"


class PathResolver:
    """Resolves paths in the current content of `roots`."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.roots = roots
        self._keys_by_label: dict[str | int, object] = {}
        self._labeled_keys: set[tuple[type, object]] = set()

    def find_key(self, owner: dict[Any, Any], label: str | int) -> Any:
        """Return the key of `owner` that has `label`, or `MISSING`. Each key is hashed only once."""
        if label in owner:
            return label
        if str(label).startswith("#") and label not in self._keys_by_label:
            keys = list(owner)
            new_keys = set(zip(map(type, keys), keys, strict=True)) - self._labeled_keys
            self._keys_by_label.update((get_label(key), key) for _, key in new_keys)
            self._labeled_keys |= new_keys
        key = self._keys_by_label.get(label, MISSING)
        return key if key in owner else MISSING

    def get_member(self, owner: Any, label: str | int) -> Any:
        """Return the entry, the item or the attribute `label` of `owner`, or `MISSING`."""
        if isinstance(owner, dict):
            return owner.get(self.find_key(owner, label), MISSING)
        if isinstance(label, int):
            return owner[label] if isinstance(owner, list | tuple | deque) and label < len(owner) else MISSING
        return getattr(owner, label, MISSING)

    def get_value(self, path: ObjectPath) -> Any:
        """Return the value at `path`, or `MISSING`."""
        value: Any = self.roots
        for label in path:
            value = self.get_member(value, label)
        return value

    def get_annotation(self, path: ObjectPath) -> Any:
        """Return the declared type of the value at `path`, or `Any`."""
        owner: Any = self.roots
        annotation: Any = Any
        for label in path:
            owner_annotation, annotation = annotation, Any
            with suppress(KeyError, NameError):
                if isinstance(owner, BaseModel):
                    annotation = type(owner).model_fields[str(label)].annotation
                elif isinstance(owner, dict | list | tuple | deque):
                    annotation = _get_item_annotation(owner, owner_annotation, label)
                else:
                    annotation = _get_attribute_annotation(type(owner), str(label))  # type: ignore[arg-type]
            owner = self.get_member(owner, label)
        return annotation

    def get_key_annotation(self, path: ObjectPath) -> Any:
        """Return the declared type of the keys of the dict at `path`, or `Any`."""
        return _get_item_annotation(self.get_value(path), self.get_annotation(path), None)


@lru_cache(maxsize=4096)
def _get_attribute_annotation(owner_type: type, name: str) -> Any:
    """Evaluate only the annotation of `name`. Another one may name a type that is imported under `TYPE_CHECKING`."""
    for base in owner_type.__mro__:
        if name in (annotations := inspect.get_annotations(base)):
            namespace = {**vars(base), **getattr(sys.modules.get(base.__module__), "__dict__", {})}
            with suppress(AttributeError, NameError, TypeError):
                return get_type_hints(SimpleNamespace(__annotations__={name: annotations[name]}), namespace)[name]
            break
    return Any


def _get_item_annotation(collection: object, annotation: Any, label: str | int | None) -> Any:
    """Return the type of the member `label` of `collection`, or of its keys if `label` is None."""
    for member in get_union_members(annotation):
        origin, arguments = get_origin(member), get_args(member)
        if origin is Annotated:
            return _get_item_annotation(collection, arguments[0], label)
        if is_typeddict(member) and label is not None:
            return get_type_hints(member)[str(label)]
        if isinstance(origin, type) and isinstance(collection, origin) and arguments:
            return arguments[-1] if isinstance(collection, dict) and label is not None else arguments[0]
    return Any
