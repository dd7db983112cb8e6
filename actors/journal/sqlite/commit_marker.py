"""Detects lost commits. SQLite silently ignores a write-ahead log (WAL) from its first missing or invalid byte on.

After each commit, its position is written to a memory-mapped file beside the database. That file is never synced: a
power failure can only leave it with an earlier position or an invalid checksum, and neither is reported as a loss.
"""

import mmap
import sqlite3
import struct
from pathlib import Path
from zlib import crc32

from raybus.actors.errors import JournalError
from raybus.actors.journal.sqlite.schema import make_read_error

_Position = tuple[int, int]
"""An epoch and the last record's `seq`. It increases with every commit.

The epoch is incremented only by a commit that does not increase `seq`, so nearly all commits write no extra page.
"""

_POSITION_FORMAT = struct.Struct(">qq")
_MARKER_BYTES = _POSITION_FORMAT.size + 4
_SELECT_LAST_SEQ = "SELECT max(seq) FROM records"


def _get_marker_path(shard_path: Path) -> Path:
    return shard_path.with_suffix(".commit")


def get_wal_path(shard_path: Path) -> Path:
    """Return the path of the WAL of the database at `shard_path`."""
    return shard_path.with_name(f"{shard_path.name}-wal")


def _encode_position(position: _Position) -> bytes:
    data = _POSITION_FORMAT.pack(*position)
    return data + crc32(data).to_bytes(4)


def _query_position(db: sqlite3.Connection) -> _Position:
    has_epoch = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'commit_epoch'").fetchall()
    epoch = db.execute("SELECT max(epoch) FROM commit_epoch").fetchall()[0][0] if has_epoch else 0
    return epoch or 0, db.execute(_SELECT_LAST_SEQ).fetchall()[0][0] or 0


def reset_marker(shard_path: Path) -> None:
    """Write a marker without a position. A copy of the directory then replaces any marker that it is restored over."""
    _get_marker_path(shard_path).touch(mode=0o600)
    with _get_marker_path(shard_path).open("r+b") as file:
        file.write(bytes(_MARKER_BYTES))


def check_last_commit(db: sqlite3.Connection, shard_path: Path) -> None:
    """Raise `JournalError` if `db`, the database at `shard_path`, lacks a commit that its marker records."""
    marker_path, wal_path = _get_marker_path(shard_path), get_wal_path(shard_path)
    marker = marker_path.read_bytes() if marker_path.exists() else b""
    if len(marker) != _MARKER_BYTES or marker != _encode_position(expected := _POSITION_FORMAT.unpack_from(marker)):
        return
    try:
        actual = _query_position(db)
    except sqlite3.DatabaseError as error:
        raise make_read_error(shard_path, error) from None
    if actual < expected:
        loss = f"last {expected[1] - actual[1]:,} records" if actual[1] < expected[1] else "last commits"
        raise JournalError(
            f"Journal {shard_path.parent} has lost the {loss} of {shard_path.name}, because {wal_path.name} is "
            f"{'truncated or corrupt' if wal_path.exists() else 'missing'}. Put that file back intact, or restore a "
            f"backup. To continue without the lost commits, delete {marker_path}: the runs that they started are "
            "then gone, and the turns that they completed run again, ctx.once steps included."
        )


class CommitMarker:
    """Records the commits of `db`, the only writer of the database at `shard_path`."""

    def __init__(self, db: sqlite3.Connection, shard_path: Path) -> None:
        self._db = db
        self._shard_path = shard_path
        db.execute("CREATE TABLE IF NOT EXISTS commit_epoch (id INTEGER PRIMARY KEY, epoch INTEGER NOT NULL)")
        # This position is not written: its commit may have been recovered from a WAL that was never synced.
        self._position = _query_position(db)
        self._change_count = db.total_changes
        marker_path = _get_marker_path(shard_path)
        if not marker_path.exists() or marker_path.stat().st_size < _MARKER_BYTES:
            reset_marker(shard_path)
        with marker_path.open("r+b") as file:
            file.truncate(_MARKER_BYTES)
            self._marker = mmap.mmap(file.fileno(), _MARKER_BYTES)

    def mark_changed(self) -> None:
        """Register a change in the open transaction that SQLite does not count, because it changes no row."""
        self._change_count = -1

    def commit(self) -> bool:
        """Commit the open transaction, and then record its position. Return whether it has added frames to the WAL."""
        db = self._db
        if db.total_changes == self._change_count:
            db.execute("COMMIT")
            return False
        epoch, last_seq = self._position[0], db.execute(_SELECT_LAST_SEQ).fetchall()[0][0] or 0
        if last_seq <= self._position[1]:
            epoch += 1
            db.execute("INSERT OR REPLACE INTO commit_epoch VALUES (1, ?)", [epoch])
        db.execute("COMMIT")
        self._position, self._change_count = (epoch, last_seq), db.total_changes
        self._marker[:] = _encode_position(self._position)
        return True

    def close(self) -> None:
        """Call after closing `db`. The position is cleared if SQLite has moved the WAL's commits to the database."""
        if not self._marker.closed:
            if not get_wal_path(self._shard_path).exists():
                self._marker[:] = bytes(_MARKER_BYTES)
            self._marker.close()
