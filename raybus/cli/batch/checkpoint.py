"""Records the run id of each message in a batch, so that the batch can be resumed.

A checkpoint file holds a random id prefix, followed by one digest per message, written before the message's run starts.
A run id is the prefix plus the digest's index. The nth copy of a message gets the run id of the nth equal digest,
wherever the message is in the input.
"""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from decimal import Decimal
from hashlib import blake2b
from pathlib import Path
from secrets import token_hex
from typing import BinaryIO

import msgspec

_ENTRY_SIZE_BYTES = 16
"""The size of the id prefix and of each digest."""
_decode_json = msgspec.json.Decoder(float_hook=Decimal).decode
_encode_canonical_json = msgspec.json.Encoder(decimal_format="number", order="sorted").encode


def _compute_digest(message: bytes) -> bytes:
    """Return a digest of `message` that ignores whitespace, escapes and key order."""
    try:
        message = _encode_canonical_json(_decode_json(message))
    except (ValueError, ArithmeticError, RecursionError):  # For example NaN, which pydantic accepts.
        message = message.strip()
    return blake2b(message, digest_size=_ENTRY_SIZE_BYTES).digest()


class BatchCheckpoint:
    """Assigns run ids to messages. Create one with `open_checkpoint`.

    `unclaimed_entries` is a database of the previous batch's digests that no message of this batch has matched yet.
    """

    def __init__(
        self,
        file: BinaryIO | None,
        id_prefix: str,
        *,
        entry_count: int = 0,
        unclaimed_entries: sqlite3.Connection | None = None,
    ) -> None:
        self.is_resumed = unclaimed_entries is not None
        self._file = file
        self._id_prefix = id_prefix
        self._entry_count = entry_count
        self._unclaimed_entries = unclaimed_entries

    def assign_run_ids(self, messages: list[bytes]) -> list[tuple[str, bool]]:
        """Return `(run_id, is_new_id)` for each message. New ids are durable when this returns."""
        assignments, new_digests = [], []
        for digest in map(_compute_digest, messages):
            index = None if self._unclaimed_entries is None else _claim_entry(self._unclaimed_entries, digest)
            if is_new_id := index is None:
                index, self._entry_count = self._entry_count, self._entry_count + 1
                new_digests.append(digest)
            assignments.append((f"{self._id_prefix}-{index:07x}", is_new_id))
        if new_digests and self._file:
            _write_durably(self._file, b"".join(new_digests))
        return assignments


def _claim_entry(database: sqlite3.Connection, digest: bytes) -> int | None:
    """Remove the first unclaimed entry with `digest`, and return its index, or `None` if there is none."""
    cursor = database.execute("SELECT min(entry_index) FROM unclaimed WHERE digest = ?", (digest,))
    index: int | None = cursor.fetchone()[0]
    database.execute("DELETE FROM unclaimed WHERE digest = ? AND entry_index = ?", (digest, index))
    return index


def _write_durably(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def open_checkpoint(directory: Path | None, batch_key: object, *, resume: bool) -> Iterator[BatchCheckpoint]:
    """Open the checkpoint of the batch that `batch_key` identifies.

    Without `resume`, an existing checkpoint is discarded. If `directory` is `None`, nothing is stored.
    """
    id_prefix = f"{int(time.time()):08x}{token_hex(4)}"
    if directory is None:
        yield BatchCheckpoint(None, id_prefix)
        return
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = directory / blake2b(ascii(batch_key).encode(), digest_size=_ENTRY_SIZE_BYTES).hexdigest()
    path.touch(mode=0o600)
    with ExitStack() as stack:
        file = stack.enter_context(path.open("r+b"))
        entry_count = path.stat().st_size // _ENTRY_SIZE_BYTES - 1 if resume else -1
        file.truncate((entry_count + 1) * _ENTRY_SIZE_BYTES)  # This also drops a partially written last entry.
        if entry_count < 0:
            _write_durably(file, id_prefix.encode())
            yield BatchCheckpoint(file, id_prefix)
            return
        id_prefix = file.read(_ENTRY_SIZE_BYTES).decode()
        # An unnamed database spills to a temporary file, so memory use stays constant.
        database = stack.enter_context(closing(sqlite3.connect("")))
        database.execute(
            "CREATE TABLE unclaimed (digest, entry_index, PRIMARY KEY (digest, entry_index)) WITHOUT ROWID"
        )
        entries = ((file.read(_ENTRY_SIZE_BYTES), index) for index in range(entry_count))
        database.executemany("INSERT INTO unclaimed VALUES (?, ?)", entries)
        yield BatchCheckpoint(file, id_prefix, entry_count=entry_count, unclaimed_entries=database)
