"""A log with fencing: a writer's append succeeds only if no other writer has appended since its previous one."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator
from enum import IntEnum
from typing import Self
from zlib import crc32

import msgspec

from raybus.actors.errors import JournalError, JournalUnavailable
from raybus.actors.journal.interface import FORMAT_VERSION, check_format, make_corruption_error
from raybus.cluster.journal.backend import LogBackend

APPEND_TIMEOUT_SECONDS = 10.0
"""How long a failing append is retried."""
_RETRY_DELAY_SECONDS = 0.1
_READ_BATCH_SIZE = 32
_MAX_ENTRY_OVERHEAD_BYTES = 64
"""The maximum size of an encoded entry beyond its data."""
_MIN_ENTRY_SIZE_BYTES = 4096
"""The minimum size that is counted for an entry, since reading one costs about as much as this many bytes."""


class LogEntryKind(IntEnum):
    """The content of an entry. The numbers are part of the format."""

    FENCE = 0  # A new writer's first entry, or padding.
    BATCH = 1  # The writes of one commit.
    ROWS = 2  # A chunk of a snapshot.
    SNAPSHOT = 3  # Completes a snapshot.
    HEAD = 4  # An `OwnershipRecord`.


class LogEntry(msgspec.Struct, array_like=True):
    """One entry of a log. The order of its fields is part of the format."""

    kind: LogEntryKind
    writer_id: bytes
    snapshot_seq: int
    """The sequence number up to which the latest complete snapshot covers the log."""
    rows_snapshot_seq: int
    """In a `ROWS` entry, the sequence number up to which its snapshot covers the log."""
    has_continuation: bool
    """Whether `data` continues in the next entry."""
    data: bytes


class FencedError(JournalUnavailable):
    """Another writer has appended to the log."""


class DataLossError(JournalError):
    """The server no longer has entries that it acknowledged."""


def make_data_loss_error(location: str) -> DataLossError:
    """Return the error for a server whose log is shorter than what it acknowledged."""
    return DataLossError(
        f"Journal {location} has lost entries that it had acknowledged: its server restarted empty, or with older "
        "data. Restore the server's data, or start the app again to continue without those entries."
    )


_decode_entry = msgspec.msgpack.Decoder(LogEntry).decode


def _pack_entry(entry: LogEntry, version: int) -> bytes:
    body = msgspec.msgpack.encode(entry)
    return b"".join((crc32(body, version).to_bytes(4), version.to_bytes(), body))


class FencedLog:
    """A reader and writer of the log `name` on `backend`."""

    def __init__(self, backend: LogBackend, name: str) -> None:
        """Represent a log that does not exist yet. Use `open` for one that may exist."""
        self.backend = backend
        self.name = name
        self.last_seq = 0
        """The sequence number of the last entry that the server is known to have."""
        self.snapshot_seq = 0
        self.last_entry: LogEntry | None = None
        """The last entry, as of `open`."""
        self.format = FORMAT_VERSION
        """The format that new entries are marked with. `open` takes it from the last entry."""
        self.size_bytes = 0
        """The total size of the entries that were read or enqueued."""
        self._writer_id = secrets.token_bytes(8)
        self._queue: deque[bytes] = deque()
        self._flush_lock = asyncio.Lock()

    @classmethod
    async def open(cls, backend: LogBackend, name: str) -> Self:
        """Read the end of a log. Raise `JournalError` if its last entry is corrupt or has a newer format."""
        log = cls(backend, name)
        log.last_seq = await backend.get_last_seq(name)
        if log.last_seq:
            (packed_entry,) = await log._read(log.last_seq, log.last_seq)
            log.last_entry = log._unpack_entry(packed_entry)
            log.snapshot_seq, log.format = log.last_entry.snapshot_seq, packed_entry[4]
        return log

    @property
    def last_queued_seq(self) -> int:
        """The sequence number that the last enqueued entry will have."""
        return self.last_seq + len(self._queue)

    def enqueue(self, kind: LogEntryKind, data: bytes = b"", rows_snapshot_seq: int = 0) -> None:
        """Queue `data` for `flush`, split into as many entries as the backend requires."""
        chunk_bytes = self.backend.max_entry_bytes - _MAX_ENTRY_OVERHEAD_BYTES
        for start in range(0, len(data) or 1, chunk_bytes):
            chunk = data[start : start + chunk_bytes]
            entry = LogEntry(
                kind, self._writer_id, self.snapshot_seq, rows_snapshot_seq, start + chunk_bytes < len(data), chunk
            )
            self._queue.append(_pack_entry(entry, self.format))
            self.size_bytes += max(len(chunk), _MIN_ENTRY_SIZE_BYTES)

    async def flush(self) -> None:
        """Append the queued entries. If this fails or is cancelled, the next call resumes where it stopped.

        Raises `FencedError`, `DataLossError`, or `JournalUnavailable` after `APPEND_TIMEOUT_SECONDS`.
        """
        target_seq = self.last_queued_seq
        while self.last_seq < target_seq:
            async with self._flush_lock:
                if self.last_seq < target_seq:
                    await self._append_with_retry(self._queue[0])
                    self._queue.popleft()
                    self.last_seq += 1

    async def _append_with_retry(self, entry: bytes) -> None:
        deadline = time.monotonic() + APPEND_TIMEOUT_SECONDS
        while True:
            try:
                return await self._append(entry)
            except JournalUnavailable as error:
                if isinstance(error, FencedError) or time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(_RETRY_DELAY_SECONDS)

    async def _append(self, entry: bytes) -> None:
        backend, name, expected_last_seq = self.backend, self.name, self.last_seq
        if await backend.append(name, expected_last_seq, entry):
            return
        actual_last_seq = await backend.get_last_seq(name)
        if actual_last_seq < expected_last_seq:
            raise make_data_loss_error(backend.location)
        if actual_last_seq == expected_last_seq:
            raise JournalUnavailable(f"Commit to journal {backend.location} failed. See its server's log.")
        # An attempt that got no response may have been stored.
        if await backend.read(name, expected_last_seq + 1, expected_last_seq + 1) != [entry]:
            raise FencedError(f"Journal {backend.location} has been taken over by another writer.")

    async def _read(self, first_seq: int, last_seq: int) -> list[bytes]:
        entries = await self.backend.read(self.name, first_seq, last_seq)
        if len(entries) == last_seq - first_seq + 1:
            return entries
        actual_last_seq = await self.backend.get_last_seq(self.name)
        if actual_last_seq < self.last_seq:
            raise make_data_loss_error(self.backend.location)
        if actual_last_seq > self.last_seq:
            raise FencedError(f"Journal {self.backend.location} is in use.")
        raise make_corruption_error(
            self.backend.location, f"the log {self.name} lacks some of its entries {first_seq} to {last_seq}"
        )

    def _unpack_entry(self, packed_entry: bytes) -> LogEntry:
        version, body = int.from_bytes(packed_entry[4:5]), memoryview(packed_entry)[5:]
        if not body or crc32(body, version) != int.from_bytes(packed_entry[:4]):
            raise make_corruption_error(self.backend.location, f"an entry of the log {self.name} fails its checksum")
        check_format(version, self.backend.location)
        try:
            return _decode_entry(body)
        except (ValueError, RecursionError) as error:
            raise make_corruption_error(
                self.backend.location, f"an entry of the log {self.name} cannot be decoded: {error}"
            ) from None

    async def iter_entries(self) -> AsyncIterator[LogEntry]:
        """Yield the entries after `snapshot_seq`, reassembling split data. Partially appended data is skipped."""
        chunks: list[bytes] = []
        writer_id, self.size_bytes = b"", 0
        for first_seq in range(self.snapshot_seq + 1, self.last_seq + 1, _READ_BATCH_SIZE):
            packed_entries = await self._read(first_seq, min(first_seq + _READ_BATCH_SIZE - 1, self.last_seq))
            for entry in map(self._unpack_entry, packed_entries):
                self.size_bytes += max(len(entry.data), _MIN_ENTRY_SIZE_BYTES)
                if entry.kind is LogEntryKind.FENCE or not writer_id:
                    chunks, writer_id = [], entry.writer_id
                elif entry.writer_id != writer_id:
                    continue  # The server lost this writer's last entries, and a later writer reused their numbers.
                chunks.append(entry.data)
                if not entry.has_continuation:
                    entry.data, chunks = b"".join(chunks), []
                    yield entry
