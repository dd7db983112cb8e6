"""Returns the results of concurrent finished steps in the order in which they first finished.

`as_completed`, `wait` and a pool of workers then take the same path as in the attempt that made the records.
"""

import asyncio
import heapq
from collections.abc import Iterable

_MAX_IDLE_PASSES = 8
"""Passes of the event loop for which a result waits for an earlier one that no task has asked for yet."""


class ReplayOrder:
    """Orders the finished steps of one frame."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._indexes = {key: index for index, key in enumerate(keys)}
        self._next_index = 0
        self._waiters: list[tuple[int, asyncio.Future[None]]] = []
        self._idle_pass_count = 0

    def skip(self, key: str) -> None:
        """Count a result that is returned at once, since the turn has no other task."""
        self._next_index = max(self._next_index, self._indexes.get(key, -1) + 1)

    async def wait_for_predecessors(self, key: str) -> None:
        loop = asyncio.get_running_loop()
        if not self._waiters:
            loop.call_soon(self._release_next)
        future: asyncio.Future[None] = loop.create_future()
        heapq.heappush(self._waiters, (self._indexes[key], future))
        self._idle_pass_count = 0
        await future

    def _release_next(self) -> None:
        self._idle_pass_count += 1
        if self._waiters[0][0] <= self._next_index or self._idle_pass_count > _MAX_IDLE_PASSES:
            index, future = heapq.heappop(self._waiters)
            self._next_index, self._idle_pass_count = max(self._next_index, index + 1), 0
            if not future.done():
                future.set_result(None)
        if self._waiters:
            asyncio.get_running_loop().call_soon(self._release_next)
