"""Computes the `Delta` between two encodings of a value."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Final

from raybus.actors.protocol.state_deltas import Delta

_MIN_COMPARED_BYTES: Final = 128
"""A shorter chunk that has changed is stored whole."""
_PROBE_BYTES: Final = 48
"""The length of the shortest match that is searched for."""
_MIN_MATCH_LIMIT: Final = 32
_BYTES_PER_MATCH: Final = 4_096
"""One further match is allowed for each such length, which bounds the time for a value that changes throughout."""
_PRECISION_BYTES: Final = 16
_ANCHOR_BYTES: Final = 512
"""Longer than the JSON that the items of a list have in common."""


class DeltaBuilder:
    """Collects the pieces of a new version in order, and merges adjacent slices."""

    def __init__(self) -> None:
        self.delta: Delta = []

    def add_literal(self, data: bytes) -> None:
        """Append `data` itself."""
        if data:
            self.delta.append(data)

    def add_slice(self, start: int, stop: int) -> None:
        """Append the bytes from `start` to `stop` of the old version."""
        delta = self.delta
        if delta and type(last := delta[-1]) is tuple and last[1] == start:
            delta[-1] = (last[0], stop)
        elif start < stop:
            delta.append((start, stop))

    def add_difference(self, old: bytes, offset: int, new: bytes) -> None:
        """Append `new`, reusing the parts that it shares with `old` in the same order. `old` is at `offset`."""
        if old == new:
            self.add_slice(offset, offset + len(old))
            return
        if min(len(old), len(new)) < _MIN_COMPARED_BYTES:
            self.add_literal(new)
            return
        old_index = new_index = _measure_forward(old, 0, new, 0)
        self.add_slice(offset, offset + old_index)
        for _ in range(_MIN_MATCH_LIMIT + len(new) // _BYTES_PER_MATCH):
            if (match := _find_match(old, old_index, new, new_index)) is None:
                break
            old_start, new_start = match
            before = _measure_backward(old, old_start, new, new_start, min(old_start, new_start - new_index))
            after = _measure_forward(old, old_start, new, new_start, _PROBE_BYTES)
            self.add_literal(new[new_index : new_start - before])
            self.add_slice(offset + old_start - before, offset + old_start + after)
            old_index, new_index = old_start + after, new_start + after
        suffix = _measure_backward(old, len(old), new, len(new), min(len(old), len(new) - new_index))
        self.add_literal(new[new_index : len(new) - suffix])
        self.add_slice(offset + len(old) - suffix, offset + len(old))

    def add_shifted_difference(self, old: bytes, new: bytes) -> None:
        """Like `add_difference`, but first align the middle of `old`, which moves when a conversation is trimmed."""
        old_start = len(old) // 2
        anchor = old[old_start : old_start + _ANCHOR_BYTES]
        if new.startswith(anchor, old_start) or (new_start := new.find(anchor)) < 0:
            self.add_difference(old, 0, new)
            return
        before = _measure_backward(old, old_start, new, new_start, min(old_start, new_start))
        after = _measure_forward(old, old_start, new, new_start, len(anchor))
        self.add_difference(old[: old_start - before], 0, new[: new_start - before])
        self.add_slice(old_start - before, old_start + after)
        self.add_difference(old[old_start + after :], old_start + after, new[new_start + after :])

    def add_chunks(self, old: Sequence[bytes], offset: int, new: Sequence[bytes], index: int = 0) -> None:
        """Append `new` joined by commas, reusing the chunks of `old`, which is joined likewise at `offset`.

        `index` is that of the old chunk which most likely corresponds to `new[0]`.
        """
        sizes, old_count = list(accumulate(map(len, old), initial=offset)), len(old)
        index_by_chunk: dict[bytes, int] = {}
        position, new_count = 0, len(new)
        while position < new_count:
            if position and 0 < index < old_count:
                self.add_slice(sizes[index] + index - 1, sizes[index] + index)
            elif position:
                self.add_literal(b",")
            if index >= old_count or old[index] != new[position]:
                index_by_chunk = index_by_chunk or dict(zip(reversed(old), reversed(range(old_count)), strict=True))
                index = index_by_chunk.get(new[position], index)
            start = index
            while index < old_count and position < new_count and old[index] == new[position]:
                index, position = index + 1, position + 1
            if index > start:
                self.add_slice(sizes[start] + start, sizes[index] + index - 1)
                continue
            if index < old_count:
                self.add_difference(old[index], sizes[index] + index, new[position])
            else:
                self.add_literal(new[position])
            index, position = index + 1, position + 1


def _find_match(old: bytes, old_index: int, new: bytes, new_index: int) -> tuple[int, int] | None:
    """Return the indexes of `_PROBE_BYTES` common bytes after the given ones, searching at growing distances."""
    growth, distance = max(0, len(new) - len(old)), 0
    while (old_start := old_index + distance) + _PROBE_BYTES <= len(old):
        search_stop = new_index + growth + 2 * (distance + _MIN_COMPARED_BYTES)
        if (new_start := new.find(old[old_start : old_start + _PROBE_BYTES], new_index, search_stop)) >= 0:
            return old_start, new_start
        distance = 2 * distance + _PROBE_BYTES
    return None


def _measure_forward(old: bytes, old_start: int, new: bytes, new_start: int, known_length: int = 0) -> int:
    """Return the length of the match that begins at the given indexes, which is at least `known_length`."""
    old_start, view = old_start + known_length, memoryview(new)[new_start + known_length :]
    limit = min(len(old) - old_start, len(view))
    return known_length + _measure_match(limit, lambda start, stop: old.startswith(view[start:stop], old_start + start))


def _measure_backward(old: bytes, old_stop: int, new: bytes, new_stop: int, limit: int) -> int:
    """Return the length, up to `limit`, of the match that ends at the given indexes."""
    view = memoryview(new)
    return _measure_match(
        limit, lambda start, stop: old.startswith(view[new_stop - stop : new_stop - start], old_stop - stop)
    )


def _measure_match(limit: int, is_equal: Callable[[int, int], bool]) -> int:
    """Return the length of a match, up to `limit` and within `_PRECISION_BYTES`. `is_equal` compares one range."""
    low, high = 0, limit
    if not is_equal(0, min(limit, _PRECISION_BYTES)):
        return 0
    while high - low > _PRECISION_BYTES:
        middle = (low + high + 1) // 2
        if is_equal(low, middle):
            low = middle
        else:
            high = middle - 1
    return low
