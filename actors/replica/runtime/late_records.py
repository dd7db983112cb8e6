"""Delivers step records whose turn has no lease any more, across restarts of the broker."""

import asyncio
from collections.abc import Callable

from raybus.actors.protocol.wire import RecordLateStep


class LateRecordQueue:
    """The unacknowledged records for one shard. They go over the replica's own connection, after its
    `RegisterReplica`."""

    def __init__(self) -> None:
        self._pending: dict[int, tuple[RecordLateStep, asyncio.Event]] = {}
        self._call_count = 0
        self._send: Callable[[object], None] = lambda _: None

    def connect(self, send: Callable[[object], None]) -> None:
        self._send = send
        for request, _ in self._pending.values():
            send(request)

    def add(self, request: RecordLateStep) -> asyncio.Event:
        """Send `request` until a broker acknowledges it, and return the event that is set then."""
        self._call_count = request.call = self._call_count + 1
        _, acknowledged = self._pending[request.call] = (request, asyncio.Event())
        self._send(request)
        return acknowledged

    def acknowledge(self, call: int) -> None:
        if entry := self._pending.pop(call, None):
            entry[1].set()
