"""The stored form of one change to a container, and how a replay makes that change again."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import takewhile
from typing import Any, Literal, NamedTuple, TypeAlias

from msgspec import Struct, structs
from pydantic import BaseModel

from raybus.actors.errors import InvalidValue
from raybus.actors.serialization import compute_fingerprint
from raybus.actors.serialization.fingerprint import is_data
from raybus.model_calls.object_paths import MISSING, ObjectPath, PathResolver, get_label
from raybus.model_calls.object_snapshots import copy_members, is_public, is_resource
from raybus.model_calls.stored_values import decode_value, encode_value

_MemberGetter: TypeAlias = Callable[[object, object], tuple[Any, Any] | None]
"""Returns the members of a replaced container and of its replacement, if they are known."""

_MAX_COPY_DEPTH = 4
"""Ends the comparison of two containers that have cycles."""
_MAX_ENTRY_CHANGES = 256
"""A dict with more changes is stored whole."""


class Change(Struct, omit_defaults=True):
    """A change to the container at `path`. Journals store it."""

    path: ObjectPath
    action: Literal["set", "delete", "copy", "splice", "replace"]
    """`splice` applies to the items from `start` to `stop` of a list, and the first three to the member `label`.

    `copy` assigns a shallow copy of the member, which further changes edit. So what it retains is not stored.
    """
    length: int
    """The container's member count before the change."""
    old_hash: str
    """The fingerprint of what the change has replaced, or for `copy` the name of its type."""
    label: str | int = ""
    start: int = 0
    stop: int = 0
    key: str = ""
    """The key in a dict, if `label` is its hash."""
    value: str = ""
    is_untyped: bool = False
    """Whether `value` is JSON that does not match the declared type."""
    error: str = ""
    """Why `value` could not be stored."""
    id: tuple[str, int] = ("", 0)
    """The observing tracker, and a sequence number. The paths of one container share it."""
    writer_ids: tuple[str, ...] = ()
    """The parallel calls that may have made it, if it is not known which one did."""
    is_unattributed: bool = False
    """Whether code outside the call may have made it, which a replay runs again. It then has no `value`."""

    @property
    def target(self) -> ObjectPath:
        """The path of the changed value."""
        return (*self.path, self.label) if self.action in ("set", "delete", "copy") else self.path

    @property
    def is_append(self) -> bool:
        return self.action == "splice" and self.start == self.length


class ObservedChange(NamedTuple):
    change: Change
    value: object = None
    hashed_key: object = MISSING


def compare_members(
    container: Any, old: Any, new: Any, get_members: _MemberGetter, path: ObjectPath = ()
) -> Iterator[ObservedChange]:
    """Yield the changes between two results of `copy_members(container)`. Their paths start with `path`."""
    if isinstance(container, list):
        start, suffix_length = _count_retained_items(old, new)
        stop, items = len(old) - suffix_length, new[start : len(new) - suffix_length]
        if not all(map(is_resource, old[start:stop] + items)):
            old_hash = compute_fingerprint(old[start:stop])
            if len(old) != len(new) or old_hash != compute_fingerprint(items):
                yield ObservedChange(Change(path, "splice", len(old), old_hash, start=start, stop=stop), items)
    elif isinstance(old, list) or (isinstance(container, dict) and _count_entry_changes(old, new) > _MAX_ENTRY_CHANGES):
        if not all(map(is_resource, [*old, *new])):
            yield ObservedChange(Change(path, "replace", len(old), _hash_members(container, old)), container.copy())
    else:
        yield from _compare_entries(container, old, new, get_members, path)


def _compare_entries(
    container: Any, old: dict[Any, Any], new: dict[Any, Any], get_members: _MemberGetter, path: ObjectPath
) -> Iterator[ObservedChange]:
    is_dict = isinstance(container, dict)
    moved_keys = _find_moved_keys(old, new) if is_dict else set()
    container_type: type = type(container)
    for key in [*(key for key in old if key not in new), *new]:
        old_value, value, is_moved = old.get(key, MISSING), new.get(key, MISSING), key in moved_keys
        if (value is old_value and not is_moved) or not (is_dict or is_public(container_type, key)):
            continue
        if value is not MISSING and is_resource(value):
            continue
        label = get_label(key)
        if value is MISSING or is_moved:
            yield ObservedChange(Change(path, "delete", len(old), compute_fingerprint(old_value), label))
            old_value = MISSING
        if value is MISSING:
            continue
        members = get_members(old_value, value) if len(path) < _MAX_COPY_DEPTH else None
        if members and type(value) is type(old_value) and _is_edited_copy(value, *members):
            if edits := list(compare_members(value, members[0], members[1], get_members, (*path, label))):
                yield ObservedChange(Change(path, "copy", len(old), type(value).__name__, label))
                yield from edits
        elif (old_hash := compute_fingerprint(old_value)) != _hash_new_value(value):
            hashed_key = MISSING if label is key else key
            yield ObservedChange(Change(path, "set", len(old), old_hash, label), value, hashed_key)


def _is_same(old_value: object, value: object) -> bool:
    """Compare strings by content, since an `llm.History` replaces its entries with equal ones."""
    return old_value is value or (type(old_value) is str and type(value) is str and old_value == value)


def _count_retained_items(old: list[object], new: list[object]) -> tuple[int, int]:
    """Return the lengths of the common prefix and of the common suffix after it."""
    start = sum(takewhile(bool, map(_is_same, old, new)))
    return start, sum(takewhile(bool, map(_is_same, reversed(old[start:]), reversed(new[start:]))))


def _is_edited_copy(value: object, old: Any, new: Any) -> bool:
    """Return whether `value`, with the members `new`, is a list, a dict or a dataclass that retains some of `old`."""
    if type(value) is list:
        return any(_count_retained_items(old, new))
    if type(value) is not dict and not is_dataclass(value):
        return False
    edited_keys = {key for key in old | new if not _is_same(old.get(key, MISSING), new.get(key, MISSING))}
    value_type: type = type(value)
    is_restorable = value_type is dict or all(is_public(value_type, key) for key in edited_keys)
    return is_restorable and not edited_keys.issuperset(old)


def _find_moved_keys(old: dict[Any, Any], new: dict[Any, Any]) -> set[Any]:
    """Return the keys to delete and insert again, so that `old` gets the order of `new`."""
    old_keys = iter(old)
    ordered_count = sum(1 for _ in takewhile(lambda key: key in old_keys, new))
    return old.keys() & list(new)[ordered_count:]


def _count_entry_changes(old: dict[Any, Any], new: dict[Any, Any]) -> int:
    change_count = sum(old.get(key, MISSING) is not new.get(key, MISSING) for key in old | new)
    return change_count + len(_find_moved_keys(old, new))


def _hash_members(container: object, members: Any) -> str:
    return compute_fingerprint(set(members) if isinstance(container, set) else members)


def _hash_new_value(value: object) -> str | None:
    """Return the fingerprint of `value`, or None if that does not cover its content."""
    return compute_fingerprint(value) if is_data(value) else None


def encode_change(resolver: PathResolver, observed: ObservedChange) -> Change:
    """Return the change with the stored form of its key and its value, or with an `error`."""
    change, value, hashed_key = observed
    if change.action in ("delete", "copy"):
        return change
    try:
        if hashed_key is not MISSING:
            change = structs.replace(change, key=encode_value(resolver.get_key_annotation(change.path), hashed_key))
        with suppress(InvalidValue, TypeError):
            return structs.replace(change, value=encode_value(resolver.get_annotation(change.target), value))
        return structs.replace(change, value=encode_value(Any, value), is_untyped=True)
    except (InvalidValue, TypeError) as error:
        return structs.replace(change, error=str(error))


def find_container(resolver: PathResolver, change: Change) -> Any:
    """Return the container that `change` applies to, or None if there is none of its kind."""
    container = resolver.get_value(change.path)
    if change.action == "splice":
        return container if isinstance(container, list) else None
    return None if container is MISSING or is_resource(container) else container


def has_old_value(resolver: PathResolver, container: Any, change: Change) -> bool:
    """Return whether `container`, a result of `find_container`, has what `change` has replaced."""
    if container is None:
        return False
    if change.action == "splice":
        old_hash = compute_fingerprint(container[change.start : change.stop])
        return len(container) == change.length and old_hash == change.old_hash
    if change.action == "replace":
        return _hash_members(container, copy_members(container)) == change.old_hash
    member = resolver.get_member(container, change.label)
    return (type(member).__name__ if change.action == "copy" else compute_fingerprint(member)) == change.old_hash


def has_appended_items(resolver: PathResolver, container: list[Any], change: Change) -> bool:
    """Return whether `container` has the items of the append `change` already, at their index."""
    items = _decode_change(resolver, change)
    return compute_fingerprint(container[change.start : change.start + len(items)]) == compute_fingerprint(items)


def _decode_change(resolver: PathResolver, change: Change) -> Any:
    return decode_value(Any if change.is_untyped else resolver.get_annotation(change.target), change.value)


def apply_change(resolver: PathResolver, container: Any, change: Change) -> None:
    """Make `change` to `container`, in place. Raises `InvalidValue` if its value no longer has the declared type."""
    if change.action == "delete":
        if isinstance(container, dict):
            container.pop(resolver.find_key(container, change.label), None)
        elif hasattr(container, str(change.label)):
            delattr(container, str(change.label))
        return
    is_copy = change.action == "copy"
    value = copy.copy(resolver.get_member(container, change.label)) if is_copy else _decode_change(resolver, change)
    if change.is_append:
        container.extend(value)
    elif change.action == "splice":
        container[change.start : change.stop] = value
    elif change.action == "replace":
        container.clear()
        (container.extend if isinstance(container, deque) else container.update)(value)
    elif isinstance(container, dict):
        container[_decode_key(resolver, container, change)] = value
    else:
        _set_attribute(container, str(change.label), value)


def _decode_key(resolver: PathResolver, container: dict[Any, Any], change: Change) -> Any:
    if change.key:
        return decode_value(resolver.get_key_annotation(change.path), change.key)
    key = resolver.find_key(container, change.label)
    return change.label if key is MISSING else key


def _set_attribute(owner: Any, name: str, value: object) -> None:
    """Bypass validators: `value` has passed them, and they could reject a state between two changes."""
    if isinstance(owner, BaseModel) and name in type(owner).model_fields:
        vars(owner)[name] = value
        owner.model_fields_set.add(name)
    else:
        (object.__setattr__ if is_dataclass(owner) else setattr)(owner, name, value)
