"""A least-recently-used cache that is bounded in bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

_MAX_CACHED_BYTES = 32 * 2**20

V = TypeVar("V")


class SizedCache(Generic[V]):
    """Holds the latest value, and earlier ones up to `_MAX_CACHED_BYTES` in total."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[V, int]] = OrderedDict()
        self._total_bytes = 0

    def get(self, key: Hashable) -> V | None:
        """Return the value of `key`, or `None` if it is not cached."""
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def put(self, key: Hashable, value: V, size_bytes: int) -> None:
        """Store `value`, which retains `size_bytes` of memory, under `key`."""
        self._total_bytes += size_bytes - self._entries.pop(key, (value, 0))[1]
        while self._entries and self._total_bytes > _MAX_CACHED_BYTES:
            self._total_bytes -= self._entries.popitem(last=False)[1][1]
        self._entries[key] = value, size_bytes
