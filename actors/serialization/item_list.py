"""The items of one list or dict in a cached state, each with its JSON and, if it can be reused, its decoded value.

Appending items, and removing them from either end, run no Python code for each item that stays.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import repeat
from typing import Any, Final

from msgspec import Struct
from zlib_ng.zlib_ng import crc32

from raybus.actors.protocol.delta_builder import DeltaBuilder
from raybus.actors.serialization.change_detection import Snapshot, SnapshotList, pack_addresses, take_snapshot
from raybus.actors.serialization.memory_words import WORD_BYTES

_ITEM_OVERHEAD_BYTES: Final = 180
_CHECKSUM_BYTES: Final = 4
_NO_VALUE: Final = object()


class Item(Struct, gc=False, eq=False):
    """One item of a collection."""

    data: bytes
    key: str | None = None
    unset: Any = None
    """Its subtree of `Metadata.unset`."""
    checksum: bytes = b""
    value: Any = _NO_VALUE
    snapshot: Snapshot | None = None
    """Set while `value` is the decoded `data`, and is tracked."""


class ItemMatch(Struct, gc=False):
    """A container after a turn: the old items from `start` to `stop`, followed by `tail`."""

    start: int
    stop: int
    tail: list[Item | None]
    """For each further position, its unchanged old item, or `None` if its value is new or modified."""


NO_MATCH: Final = ItemMatch(0, 0, [])


class UnsetTree:
    """The part of `Metadata.unset` that belongs to a sequence of items."""

    def __init__(self, items: Sequence[Item] = ()) -> None:
        self._runs: list[list[Any]] = []
        self._subtree_by_key: dict[str, Any] = {}
        self.item_count = 0
        """The number of items that have an unset field."""
        self.extend(items)

    def extend(self, items: Sequence[Item]) -> None:
        """Append `items`."""
        runs = self._runs
        for item in items:
            self.item_count += item.unset is not None
            if item.key is not None:
                if item.unset is not None:
                    self._subtree_by_key[item.key] = item.unset
            elif runs and runs[-1][1] == item.unset:
                runs[-1][0] += 1
            else:
                runs.append([1, item.unset])

    def remove(self, items: Sequence[Item], *, from_end: bool) -> None:
        """Remove `items`, which are the first ones, or with `from_end` the last."""
        runs, empty_count = self._runs, 0
        for item in items:
            self.item_count -= item.unset is not None
            if item.key is not None:
                self._subtree_by_key.pop(item.key, None)
            else:
                run = runs[~empty_count if from_end else empty_count]
                run[0] -= 1
                empty_count += not run[0]
        del runs[slice(len(runs) - empty_count, None) if from_end else slice(empty_count)]

    def get_tree(self) -> Any:
        """Return the tree in the form of `UnsetFieldTracker.collect`. It is valid until the next change."""
        return (self._subtree_by_key or self._runs) if self.item_count else None


class ItemList:
    """The `items` of one collection, with totals over them."""

    def __init__(self, items: Sequence[Item] = ()) -> None:
        self.items: list[Item] = []
        self.unset: UnsetTree | None = None
        """Set from the first item that has an unset field."""
        self.size = 0
        """The length of the items' JSON, joined by commas."""
        self._keys: list[str | None] = []
        self._values: list[Any] = []
        self._checksums = bytearray()
        self._snapshots = SnapshotList()
        self._decoded_count = 0
        """All items before this index have a value."""
        self._is_isolated = False
        """Whether nothing but the cache has referred to a value since the values were last checked for changes."""
        self._extend(items)

    @property
    def memory_bytes(self) -> int:
        """An estimate of the memory that the items retain, apart from their JSON."""
        return self._snapshots.memory_bytes + _ITEM_OVERHEAD_BYTES * len(self.items)

    def compute_checksum(self) -> int:
        """Return a checksum of the items' JSON."""
        return crc32(self._checksums)

    def list_chunks(self) -> list[bytes]:
        """Return the JSON of each item."""
        return [item.data for item in self.items]

    def _extend(self, items: Sequence[Item]) -> None:
        size = self.size or -1
        for item in items:
            if not item.checksum:
                item.checksum = crc32(item.data).to_bytes(_CHECKSUM_BYTES)
            self._checksums += item.checksum
            size += len(item.data) + 1
            self._keys.append(item.key)
            self._values.append(item.value)
            if item.snapshot is not None:
                self._snapshots.append(item.snapshot)
            if item.unset is not None and self.unset is None:
                self.unset = UnsetTree(self.items)
        self.size = size if items else self.size
        self.items += items
        if self.unset is not None:
            self.unset.extend(items)

    def _remove(self, count: int, *, from_end: bool) -> int:
        """Remove the first `count` items, or with `from_end` the last. Return their size with a comma for each."""
        indexes = slice(len(self.items) - count, None) if from_end else slice(count)
        items, size, snapshot_count = self.items[indexes], count, 0
        for item in items:
            size += len(item.data)
            snapshot_count += item.snapshot is not None
        self._snapshots.remove(snapshot_count, from_end=from_end)
        if self.unset is not None:
            self.unset.remove(items, from_end=from_end)
        del self.items[indexes], self._keys[indexes], self._values[indexes]
        self.size = self.size - size if self.items else 0
        if from_end:
            del self._checksums[len(self.items) * _CHECKSUM_BYTES :]
            self._decoded_count = min(self._decoded_count, len(self.items))
        else:
            del self._checksums[: count * _CHECKSUM_BYTES]
            self._decoded_count = max(self._decoded_count - count, 0)
        return size

    def check_isolation(self) -> None:
        """After `replace_items`, note whether the turn has released all values, which then cannot change."""
        self._is_isolated = not self._snapshots.has_external_references()

    def list_undecoded_items(self) -> list[Item]:
        """Discard the values that cannot be reused, and return the items that have no value."""
        if not self._is_isolated and (unusable := self._snapshots.find_unusable()):
            start = next(index for index, item in enumerate(self.items) if item.snapshot in unusable)
            items = self.items[start:]
            self._remove(len(items), from_end=True)
            for item in items:
                if item.snapshot in unusable:
                    item.value, item.snapshot = _NO_VALUE, None
            self._extend(items)
        self._is_isolated = False
        return [item for item in self.items[self._decoded_count :] if item.snapshot is None]

    def fill_container(self, container: Any, undecoded: list[Item]) -> None:
        """Track the values in `container`, which were decoded from `undecoded`, and fill it with all values."""
        start, untracked_indexes, snapshots = self._decoded_count, [], self._snapshots
        if decoded_count := len(self.items) - start - len(undecoded):
            snapshots.remove(decoded_count, from_end=True)
        _move_values(container, undecoded)
        for index in range(start, len(self.items)):
            item = self.items[index]
            self._keys[index], self._values[index] = item.key, item.value
            item.snapshot = snapshot = item.snapshot or take_snapshot(item.value)
            if snapshot is None:
                untracked_indexes.append(index)
            else:
                snapshots.append(snapshot)
        if type(container) is dict:
            container.update(zip(self._keys, self._values, strict=True))
        else:
            container += self._values
        for index in untracked_indexes:
            self.items[index].value = self._values[index] = _NO_VALUE
        self._decoded_count = untracked_indexes[0] if untracked_indexes else len(self.items)

    def match_container(self, container: Any) -> tuple[ItemMatch, Any]:
        """Find the unchanged items in `container`. Also return a container of the other values."""
        if changed := self._snapshots.find_changed():
            self._values = [_NO_VALUE if item.snapshot in changed else item.value for item in self.items]
        is_dict = type(container) is dict
        keys, values = (list(container), list(container.values())) if is_dict else ([], container)
        start, count = _find_common_run(self._keys, keys) if is_dict else _find_common_run(self._values, values)
        if is_dict:
            offset, value_count = _find_common_run(self._values[start : start + count], values)
            count = 0 if offset else value_count
        stop = start + count
        if not is_dict and {*map(id, values[count:])}.isdisjoint(map(id, self._values[:start] + self._values[stop:])):
            # No item has moved, as after an append.
            return ItemMatch(start, stop, [None] * (len(values) - count)), values[count:]
        unchanged = {
            (id(item.key), id(item.value)): item
            for item in self.items[:start] + self.items[stop:]
            if item.snapshot is not None and item.snapshot not in changed
        }
        # An item is matched once, so a value that occurs twice is loaded as two objects.
        pairs = list(zip(keys[count:] if is_dict else repeat(None), values[count:], strict=False))
        tail = [unchanged.pop((id(key), id(value)), None) for key, value in pairs]
        new_pairs = [pair for pair, item in zip(pairs, tail, strict=True) if item is None]
        return ItemMatch(start, stop, tail), dict(new_pairs) if is_dict else [value for _, value in new_pairs]

    def replace_items(self, match: ItemMatch, new_items: list[Item], builder: DeltaBuilder, offset: int) -> None:
        """Apply `match`, with `new_items` in its gaps, and add the delta to `builder`. The old JSON is at `offset`."""
        start, stop, tail = match.start, match.stop, match.tail
        items = new_items
        if len(tail) > len(new_items):
            remaining = iter(new_items)
            items = [item or next(remaining) for item in tail]
        if 0 < start < stop and self.items[0].data == self.items[start].data:  # The JSON may be unchanged.
            items, start, stop = self.items[start:stop] + items, 0, 0
        is_append = items is new_items and start < stop == len(self.items)
        old_chunks = [] if is_append or not items else self.list_chunks()
        if stop < len(self.items):
            self._remove(len(self.items) - stop, from_end=True)
        start_offset = offset + self._remove(start, from_end=False) if start else offset
        builder.add_slice(start_offset, start_offset + self.size)
        chunks = [item.data for item in items]
        if is_append:
            builder.add_literal(b",".join([b"", *chunks]))
        elif chunks:
            builder.add_literal(b"," if self.items else b"")
            builder.add_chunks(old_chunks, offset, chunks, stop)
        self._extend(items)


def _move_values(container: Any, items: list[Item]) -> None:
    """Leave `items` with the only references to the values of `container`."""
    if type(container) is dict:
        for item, key in zip(items, container, strict=True):
            item.key, item.value = key, container[key]
    else:
        for item, value in zip(items, container, strict=True):
            item.value = value
    container.clear()


def _find_common_run(old: list[Any], new: list[Any]) -> tuple[int, int]:
    """Return the index of `new[0]` in `old`, and the number of identical objects that follow from there in both."""
    old_addresses, addresses = pack_addresses(old), pack_addresses(new)
    offset = old_addresses.find(addresses[:WORD_BYTES])
    if offset % WORD_BYTES:  # Also true of -1.
        return 0, 0
    start = offset // WORD_BYTES
    limit = min(len(old) - start, len(new))
    if old_addresses.startswith(addresses[: limit * WORD_BYTES], offset):
        return start, limit
    return start, bisect_left(range(limit), True, key=partial(_has_difference, old_addresses[offset:], addresses))


def _has_difference(old_addresses: bytes, addresses: bytes, index: int) -> bool:
    return not old_addresses.startswith(memoryview(addresses)[: (index + 1) * WORD_BYTES])
