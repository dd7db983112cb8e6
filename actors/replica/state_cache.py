"""The large states that a replica keeps between turns."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Final, NamedTuple

from raybus.actors.protocol.wire import EvictState
from raybus.actors.serialization.cached_state import CachedState

MAX_CACHE_BYTES = 256 * 2**20

_Send = Callable[[object], None]


class _Entry(NamedTuple):
    state: CachedState
    lease: int
    """The lease of the turn that last used `state`."""
    memory_bytes: int
    send: _Send
    """Sends on the connection of `lease`."""


class StateCache:
    """States by session, within `MAX_CACHE_BYTES`. The least recently used is evicted first.

    A turn takes its state out, and only its completion puts it back. So a failed or cancelled turn leaves no entry.
    """

    def __init__(self) -> None:
        self._entries: Final[OrderedDict[str, _Entry]] = OrderedDict()
        self.memory_bytes = 0

    def take_state(self, session: str, lease: int) -> CachedState | None:
        """Remove the entry of `session`. Return its state if the turn of `lease` left it."""
        entry = self._entries.pop(session, None)
        if entry is None:
            return None
        self.memory_bytes -= entry.memory_bytes
        return entry.state if entry.lease == lease else None

    def put_state(self, session: str, lease: int, state: CachedState, send: _Send) -> None:
        """Keep the `state` that the turn of `lease` has reported. `send` notifies its broker of an eviction."""
        self.take_state(session, lease)
        entry = self._entries[session] = _Entry(state, lease, state.memory_bytes, send)
        self.memory_bytes += entry.memory_bytes
        while self.memory_bytes > MAX_CACHE_BYTES:
            evicted_session, evicted = self._entries.popitem(last=entry.memory_bytes > MAX_CACHE_BYTES)
            self.memory_bytes -= evicted.memory_bytes
            evicted.send(EvictState(evicted_session, evicted.lease))

    def evict_connection(self, send: _Send) -> None:
        """Remove the entries that were put with `send`, because lease ids are valid on only one connection."""
        for session in [session for session, entry in self._entries.items() if entry.send == send]:
            self.take_state(session, 0)
