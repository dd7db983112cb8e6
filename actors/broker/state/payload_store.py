"""Bounds the memory of the payloads that wait in a broker, by moving the excess to a temporary file.

In the projection, the `payload` of a large event and the `failure` of a large dead letter are a `HeldPayload`, which
supports only `len` and `==`. Read them with `load_payload`, `load_event` or `load_dead_letter`.
"""

import os
import tempfile
from contextlib import suppress
from typing import IO, Final, cast

from msgspec.structs import replace

from raybus.actors.errors import JournalUnavailable
from raybus.actors.protocol.records import DeadLetterEntry, Envelope

MIN_HELD_BYTES: Final = 16 * 2**10
"""The memory of smaller payloads is bounded by the limits on their count."""
MAX_RESIDENT_BYTES = 128 * 2**20


class PayloadStore:
    """Counts the held payloads in memory, and stores those beyond `MAX_RESIDENT_BYTES`.

    The file has no name and needs no sync, since a restarted broker reads every payload from the journal. A payload
    takes a slot whose size is a power of two. A released one is overwritten, so that `forget` leaves no copy of it.
    """

    def __init__(self) -> None:
        self.resident_bytes = 0
        self.spilled_count = 0
        self._file: IO[bytes] | None = None
        self._end_offset = 0
        self._free_offsets: dict[int, list[int]] = {}
        """By slot size."""

    def hold_payload(self, data: bytes) -> bytes:
        """Return the value to keep in place of `data`. Its storage is released with its last reference."""
        if len(data) < MIN_HELD_BYTES:
            return data
        if self.resident_bytes + len(data) > MAX_RESIDENT_BYTES:
            with suppress(OSError):  # Without space in a writable temporary directory, the payload stays in memory.
                return cast(bytes, HeldPayload(self, len(data), self._write_slot(data)))
        self.resident_bytes += len(data)
        return cast(bytes, HeldPayload(self, len(data), data))

    def _write_slot(self, data: bytes) -> int:
        self.spilled_count += 1  # First, because the garbage collector can release the last other payload meanwhile.
        slot_size = _get_slot_size(len(data))
        if free_offsets := self._free_offsets.get(slot_size):
            offset = free_offsets.pop()
        else:
            offset, self._end_offset = self._end_offset, self._end_offset + slot_size
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            if os.pwrite(self._file.fileno(), data, offset) < len(data):
                raise OSError("The temporary directory is full.")
        except OSError:
            self.release_slot(offset, len(data))
            raise
        return offset

    def read_slot(self, offset: int, size: int) -> bytes:
        """Return a spilled payload. Raises `JournalUnavailable`, so that the broker restarts from its journal."""
        assert self._file is not None
        try:
            return os.pread(self._file.fileno(), size, offset)
        except OSError as error:
            raise JournalUnavailable(f"Cannot read the broker's temporary file: {error}. Check TMPDIR.") from None

    def release_slot(self, offset: int, size: int) -> None:
        """Overwrite a spilled payload, and delete the file with the last one."""
        if (file := self._file) is not None:
            with suppress(OSError):
                os.pwrite(file.fileno(), bytes(size), offset)
        self._free_offsets.setdefault(_get_slot_size(size), []).append(offset)
        self.spilled_count -= 1
        if not self.spilled_count:
            self._file, self._end_offset, self._free_offsets = None, 0, {}
            if file is not None:
                file.close()


def _get_slot_size(size: int) -> int:
    return 1 << (size - 1).bit_length()


class HeldPayload:
    """A payload of `size` bytes. `content` is those bytes, or their offset in the file of `store`."""

    __slots__ = ("_content", "_size", "_store")

    def __init__(self, store: PayloadStore, size: int, content: bytes | int) -> None:
        self._store = store
        self._size = size
        self._content = content

    def __len__(self) -> int:
        return self._size

    def __eq__(self, other: object) -> bool:
        return self.load() == (other.load() if isinstance(other, HeldPayload) else other)

    def __del__(self) -> None:
        if isinstance(self._content, int):
            self._store.release_slot(self._content, self._size)
        else:
            self._store.resident_bytes -= self._size

    def load(self) -> bytes:
        """Return the payload's bytes."""
        return self._store.read_slot(self._content, self._size) if isinstance(self._content, int) else self._content


def load_payload(payload: bytes | HeldPayload) -> bytes:
    """Return the bytes of a result of `hold_payload`."""
    return payload.load() if isinstance(payload, HeldPayload) else payload


def load_event(event: Envelope) -> Envelope:
    """Return `event`, or a copy that has the bytes of its held payload."""
    return event if type(event.payload) is bytes else replace(event, payload=load_payload(event.payload))


def load_dead_letter(entry: DeadLetterEntry) -> DeadLetterEntry:
    """Return `entry`, or a copy that has the bytes of its held failure."""
    return entry if type(entry.failure) is bytes else replace(entry, failure=load_payload(entry.failure))
