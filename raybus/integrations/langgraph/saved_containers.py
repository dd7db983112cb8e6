"""Undoes a node's in-place changes to the objects that it is given."""

from dataclasses import is_dataclass
from itertools import compress
from operator import not_
from typing import Any

from pydantic import BaseModel

from raybus.integrations.langgraph.checkpoints import Checkpoints
from raybus.integrations.langgraph.run_saver import RunSaver
from raybus.integrations.langgraph.values import DecodedItem, decode_value

_SCALAR_TYPES = frozenset({str, int, float, bool, bytes, type(None)})


class SavedContainers:
    """Shallow copies of the collections, models and dataclasses in `value`, at any depth.

    Every node pays for this. So an item that `saver` has stored is not copied, but decoded again if it has been
    modified.
    """

    def __init__(self, saver: RunSaver, value: object) -> None:
        self._saver = saver
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._items: list[DecodedItem] = []
        pending = [value]
        while pending:
            container = _get_container(pending.pop())
            if container is None or id(container) in self._copies:
                continue
            original = container if isinstance(container, tuple) else container.copy()
            self._copies[id(container)] = (container, original)
            members = original.values() if isinstance(original, dict) else original
            if _SCALAR_TYPES.issuperset(map(type, members)):
                continue
            if type(original) is list and saver.tracker.has_items:
                items = saver.tracker.match_items(original)
                self._items += filter(None, items)
                members = compress(original, map(not_, items))
            pending += [member for member in members if type(member) not in _SCALAR_TYPES]

    def restore(self) -> None:
        """Undo the changes. An unchanged container is not written, since a parallel node may be reading it."""
        for container, original in self._copies.values():
            if _differs(container, original):
                _replace_members(container, original)
        current_items = self._saver.tracker.match_items(item.value for item in self._items)
        for item in compress(self._items, map(not_, current_items)):
            if (container := _get_container(item.value)) is not None:
                _replace_members(container, _get_container(decode_value(self._saver.serde, item.text)))


def _get_container(value: object) -> Any:
    """Return the collection that has the members of `value`, or None if it is no data or is raybus's to change."""
    if isinstance(value, list | dict | set | tuple):
        return value
    if isinstance(value, BaseModel) or is_dataclass(type(value)):
        return None if isinstance(value, Checkpoints) else getattr(value, "__dict__", None)
    return None


def _differs(container: Any, original: Any) -> bool:
    if isinstance(container, set):
        return bool(container != original)
    return _list_member_ids(container) != _list_member_ids(original)


def _list_member_ids(container: Any) -> list[int]:
    return list(map(id, (*container, *container.values()) if isinstance(container, dict) else container))


def _replace_members(container: Any, original: Any) -> None:
    if isinstance(container, list):
        container[:] = original
    else:
        container.clear()
        container.update(original)
