"""The interface that a server implements in order to store a journal."""

from typing import Protocol

from raybus.actors.errors import JournalUnavailable

REQUEST_TIMEOUT_SECONDS = 10


class LogBackend(Protocol):
    """Named append-only logs, whose sequence numbers start at 1. A transient failure raises `JournalUnavailable`."""

    location: str
    """The server's redacted URL, for messages."""
    max_entry_bytes: int
    segment_bytes: int
    """The server frees a log's storage in segments. Appending this much data ends the current segment."""

    async def append(self, name: str, expected_last_seq: int, entry: bytes) -> bool:
        """Append `entry` only if the log ends at `expected_last_seq`, and return whether it did. 0 creates the log."""

    async def get_last_seq(self, name: str) -> int:
        """Return the last sequence number, or 0. Raise `JournalError` if the server's settings could lose the log."""

    async def read(self, name: str, first_seq: int, last_seq: int) -> list[bytes]:
        """Return the entries that exist from `first_seq` to `last_seq`, inclusive."""

    async def trim(self, name: str, first_seq: int) -> None:
        """Delete the entries before `first_seq`."""

    async def compact(self) -> None:
        """Make the server rewrite the files that still contain trimmed entries, and wait until it has."""

    async def delete(self, name: str) -> None:
        """Delete the log, if it exists."""

    async def close(self) -> None:
        """Close the connection."""


def make_unavailable_error(location: str, error: BaseException) -> JournalUnavailable:
    """Return the error for a request to the server that failed with `error`."""
    cause = str(error) or "no response"
    return JournalUnavailable(
        f"Commit to journal {location} failed: {cause}. Start its server, or free some space on it."
    )
