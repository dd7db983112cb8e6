"""The decoded messages of a session's histories, which a replica keeps with the session's cached state."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from pydantic_ai.messages import ModelMessage

from raybus.actors.serialization.change_detection import Snapshot, find_changed_snapshots

_MAX_HISTORY_COUNT: Final = 4


class DecodedEntry(NamedTuple):
    """An entry of a history, the message that was decoded from it, and the snapshot of that message."""

    entry: str
    message: ModelMessage
    snapshot: Snapshot


def filter_unchanged(decoded_entries: Sequence[DecodedEntry]) -> list[DecodedEntry]:
    """Return those of `decoded_entries` whose messages have not been modified, at any depth."""
    changed = find_changed_snapshots([decoded.snapshot for decoded in decoded_entries])
    return [decoded for decoded in decoded_entries if decoded.snapshot not in changed]


class MessageCache:
    """The decoded entries of the most recently used histories. A run takes them out, so no two runs share a message."""

    def __init__(self) -> None:
        self._histories: list[list[DecodedEntry]] = []

    @property
    def memory_bytes(self) -> int:
        """An estimate of the memory that the messages retain."""
        return sum([decoded.snapshot.memory_bytes for history in self._histories for decoded in history])

    def take_messages(self, entries: Sequence[str]) -> dict[str, DecodedEntry]:
        """Remove the cached history whose last entry is in `entries`. Return its unmodified messages by entry."""
        for index, history in enumerate(self._histories):
            if history[-1].entry in reversed(entries):
                del self._histories[index]
                return {decoded.entry: decoded for decoded in filter_unchanged(history)}
        return {}

    def put_messages(self, history: list[DecodedEntry]) -> None:
        """Keep the decoded entries of one history."""
        if history:
            self._histories = [history, *self._histories[: _MAX_HISTORY_COUNT - 1]]
