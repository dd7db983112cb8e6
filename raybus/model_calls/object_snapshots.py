"""Shallow copies of all containers that a tool can reach from the agent's state and from its context object."""

import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from functools import lru_cache
from itertools import chain, groupby
from operator import is_
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, Final, Literal, TypeAlias

from pydantic import BaseModel

from raybus.actors.agents.context import Context
from raybus.actors.serialization.fingerprint import IMMUTABLE_SCALAR_TYPES, get_record_fields, is_data
from raybus.model_calls.object_paths import ObjectPath, get_label

STATE_ROOT: Final = "state"

_Kind: TypeAlias = Literal["collection", "dict", "object", "slots"]

SCALAR_TYPES: Final = frozenset({str, int, float, bool, bytes, type(None)})
_RESOURCE_METHODS: Final = ("close", "aclose", "__enter__", "__aenter__", "__call__", "get_secret_value")
_MAX_PATHS_PER_CONTAINER: Final = 4
"""An object that is referred to twice may be two objects in a replay. The limit ends the search at a cycle."""


def is_resource(value: object) -> bool:
    """Return whether `value` is a client, a lock, a secret or the like, which is neither entered nor restored."""
    return not is_data(value) and _is_resource_type(type(value))


def _is_resource_type(value_type: type) -> bool:
    return value_type is not SimpleNamespace and (
        issubclass(value_type, Context)
        or value_type.__module__.partition(".")[0] in sys.stdlib_module_names
        or any(name in vars(base) for base in value_type.__mro__ for name in _RESOURCE_METHODS)
    )


@lru_cache(maxsize=4096)
def _get_kind(value_type: type) -> _Kind | None:
    if issubclass(value_type, IMMUTABLE_SCALAR_TYPES):
        return None
    if issubclass(value_type, list | tuple | set | deque):
        return "collection"
    if issubclass(value_type, dict):
        return "dict"
    if issubclass(value_type, BaseModel):
        return "slots" if value_type.model_config.get("extra") == "allow" else "object"
    if not is_dataclass(value_type) and _is_resource_type(value_type):
        return None
    return "object" if value_type.__dictoffset__ else "slots"


def _read_slots(value: object) -> dict[str, Any]:
    if (fields := get_record_fields(value)) is not None:
        return fields
    names = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def _copy_group(kind: _Kind, values: Iterable[Any]) -> list[Any]:
    if kind == "collection":
        return list(map(list, values))
    return list(
        map(_read_slots, values) if kind == "slots" else map(dict, values if kind == "dict" else map(vars, values))
    )


def copy_members(value: Any) -> Any:
    """Return a list of the items of `value`, a dict of its entries or attributes, or None if it is no container."""
    kind = _get_kind(type(value))  # type: ignore[arg-type]
    return kind and _copy_group(kind, [value])[0]


@lru_cache(maxsize=4096)
def is_public(owner_type: type, name: str) -> bool:
    """Return False for a private attribute, and for one that a descriptor manages, as a cached property or an ORM does.

    An ORM removes a column from `__dict__` when it expires. A replay that deleted the attribute would store NULL.
    """
    attribute_type = type(next((vars(base)[name] for base in owner_type.__mro__ if name in vars(base)), None))
    is_field = attribute_type is MemberDescriptorType or attribute_type.__module__.startswith("pydantic.")
    return not str(name).startswith("_") and (is_field or not hasattr(attribute_type, "__get__"))


def _list_public_members(owner_type: type, copies: list[dict[str, Any]]) -> list[object]:
    if hidden_names := {name for name in set(chain.from_iterable(copies)) if not is_public(owner_type, name)}:
        return [member for copy in copies for name, member in copy.items() if name not in hidden_names]
    return list(chain.from_iterable(map(dict.values, copies)))


def _drop_scalars(values: list[object]) -> list[object]:
    return [] if SCALAR_TYPES.issuperset(map(type, values)) else [v for v in values if type(v) not in SCALAR_TYPES]


class ObjectSnapshot:
    """The members of each container in `roots` at one time. Those with `excluded_ids` are not entered."""

    def __init__(self, roots: Mapping[str, object], excluded_ids: Mapping[str, set[int]]) -> None:
        """`excluded_ids` is by the name of the root. The state must be the first root."""
        self._roots = roots
        self._containers: dict[int, Any] = {}
        self._copies: dict[int, Any] = {}
        """The result of `copy_members` by the container's `id`. Further objects for each would trigger collections."""
        self.is_state_in_context = False
        self._groups: dict[str, tuple[list[Any], list[Any]]] = {
            kind: ([], []) for kind in ("collection", "dict", "object", "slots")
        }
        state_ids: set[int] = set()
        for name, root in roots.items():
            self._copy_containers(root, excluded_ids[name], state_ids)
            if name == STATE_ROOT and len(roots) > 1:
                state_ids = {key for key, value in self._containers.items() if type(value) is not tuple}
        self._lengths, self._members = _flatten(*(copies for _, copies in self._groups.values()))

    def _copy_containers(self, root: object, excluded_ids: set[int], state_ids: set[int]) -> None:
        """Copy one level at a time, so that a run of values of one type takes no Python code for each."""
        level = [root]
        while level:
            values_by_id, level = dict(zip(map(id, level), level, strict=True)), []
            self.is_state_in_context |= not state_ids.isdisjoint(values_by_id)
            for key in (values_by_id.keys() & self._copies.keys()) | excluded_ids.intersection(values_by_id):
                del values_by_id[key]
            for value_type, group in groupby(values_by_id.values(), type):
                if (kind := _get_kind(value_type)) is None:
                    continue
                copies = _copy_group(kind, values := list(group))
                self._containers.update(zip(map(id, values), values, strict=True))
                self._copies.update(zip(map(id, values), copies, strict=True))
                group_values, group_copies = self._groups[kind]
                group_values += values
                group_copies += copies
                if kind in ("object", "slots"):
                    members = _list_public_members(value_type, copies)
                else:
                    members = list(chain.from_iterable(copies if kind == "collection" else map(dict.values, copies)))
                level += _drop_scalars(members)

    def is_current(self) -> bool:
        """Return whether each container still has the same members. It runs no Python code for most containers."""
        collections, dicts, objects, slotted = (originals for originals, _ in self._groups.values())
        lengths, members = _flatten(collections, dicts, list(map(vars, objects)), list(map(_read_slots, slotted)))
        return lengths == self._lengths and all(map(is_, members, self._members))

    def get_replaced_members(self, later: "ObjectSnapshot", old_value: object, value: object) -> tuple[Any, Any] | None:
        """Return the members of `old_value`, which `later` no longer has, and those of its replacement `value`."""
        if id(old_value) in self._copies and id(old_value) not in later._copies and id(value) in later._copies:
            return self._copies[id(old_value)], later._copies[id(value)]
        return None

    def iter_changed(self, later: "ObjectSnapshot") -> Iterator[tuple[list[ObjectPath], Any, Any, Any]]:
        """Yield the paths, the container and the old and new members of each that differs, innermost first."""
        changed = {
            key: (self._containers[key], old, new)
            for key, old in self._copies.items()
            if (new := later._copies.get(key)) is not None and not _has_same_members(old, new)
        }
        paths: dict[int, list[ObjectPath]] = {}
        visit_counts: Counter[int] = Counter()
        pending: list[tuple[ObjectPath, object]] = [((name,), root) for name, root in self._roots.items()]
        for path, value in pending if changed else ():
            key = id(value)
            visit_counts[key] += 1
            if key not in self._copies or visit_counts[key] > _MAX_PATHS_PER_CONTAINER:
                continue
            if value is self._roots.get(STATE_ROOT) and path != (STATE_ROOT,):
                continue
            if key in changed:
                paths.setdefault(key, []).append(path)
            members = self._copies[key]
            pending += [
                ((*path, get_label(label)), member)
                for label, member in (members.items() if isinstance(members, dict) else enumerate(members))
                if id(member) in self._copies and not isinstance(value, set)
            ]
        for key in reversed(paths):
            yield sorted(paths[key], key=lambda path: path[0] != STATE_ROOT), *changed[key]


def _flatten(collections: list[Any], *dict_groups: list[Any]) -> tuple[list[int], list[object]]:
    dicts = list(chain(*dict_groups))
    members = chain.from_iterable(chain(collections, dicts, map(dict.values, dicts)))
    return list(map(len, chain(collections, dicts))), list(members)


def _has_same_members(old: Any, new: Any) -> bool:
    is_same = len(old) == len(new) and all(map(is_, old, new))
    return is_same and (type(old) is list or all(map(is_, old.values(), new.values())))
