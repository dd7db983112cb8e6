"""The tables for `Blob` values: their chunks, and the runs, states and uploads that hold them.

A blob's chunks are deleted in the transaction that deletes its last holder.
"""

import json
import sqlite3
from collections.abc import Callable, Iterable, Sequence
from typing import Final
from zlib import crc32

import msgspec

from raybus.actors.errors import JournalError
from raybus.actors.journal.sqlite.blob_store import BlobStore
from raybus.actors.protocol import records as r
from raybus.actors.protocol.blobs import get_blob_digest, get_chunk_count
from raybus.actors.sharding import ANONYMOUS_SESSION_PREFIX, get_shard

CREATE_BLOB_TABLES: Final = """
BEGIN;
CREATE TABLE IF NOT EXISTS blob_chunks (
    blob TEXT NOT NULL, position INTEGER NOT NULL, crc INTEGER NOT NULL, data BLOB NOT NULL, UNIQUE (blob, position)
);
CREATE TABLE IF NOT EXISTS blob_holders (
    kind TEXT NOT NULL, name TEXT NOT NULL, session TEXT NOT NULL, blob TEXT NOT NULL, time REAL NOT NULL,
    delivery INTEGER NOT NULL, UNIQUE (kind, name, session, blob, delivery)
);
CREATE INDEX IF NOT EXISTS blob_holders_by_blob ON blob_holders (blob);
CREATE INDEX IF NOT EXISTS blob_holders_by_session ON blob_holders (session);
COMMIT;
"""
_CHUNK_FILES_QUERY: Final = "SELECT data FROM blob_chunks WHERE typeof(data) = 'integer'"
UPLOAD_TTL_SECONDS: Final = 3_600
"""How long a caller's upload is retained without the publish that it was made for."""

_RUN_HOLDER: Final = "run"
_STATE_HOLDER: Final = "state"
_UPLOAD_HOLDER: Final = "upload"
_UPSERT_HOLDER = (
    "INSERT INTO blob_holders VALUES (?, ?, ?, ?, ?, ?) "
    "ON CONFLICT (kind, name, session, blob, delivery) DO UPDATE SET time = excluded.time"
)
_HOLDER_CONDITION = "kind = ? AND name = ? AND session = ? AND blob = ?"


def has_blob_tables(db: sqlite3.Connection) -> bool:
    """Return whether `db` has the tables. A shard of format 1 gets them when a broker first opens it."""
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'blob_holders'").fetchall())


def list_chunk_files(db: sqlite3.Connection) -> list[int]:
    """Return the ids of the files in the `BlobStore` of `db` that contain chunks."""
    return [file_id for (file_id,) in db.execute(_CHUNK_FILES_QUERY)] if has_blob_tables(db) else []


class BlobTables:
    """Reads and writes the blobs in `db`, the database of the journal at `location`.

    Large chunks are in `file_store`, if that is set. `delete_files` removes files from it after the next commit.
    """

    def __init__(
        self,
        db: sqlite3.Connection,
        location: object,
        file_store: BlobStore | None,
        delete_files: Callable[[Iterable[int]], None] = lambda file_ids: None,
    ) -> None:
        self._db = db
        self._location = location
        self._file_store = file_store
        self._delete_files = delete_files
        self._corrupt_chunks: set[tuple[str, int]] = set()
        """The chunks that failed a read. They count as missing, so that storing the blob again repairs it."""

    def has_blob(self, blob_id: str) -> bool:
        """Return whether every chunk of the blob is stored."""
        query = "SELECT position, CASE typeof(data) WHEN 'integer' THEN data END FROM blob_chunks WHERE blob = ?"
        rows = self._db.execute(query, [blob_id]).fetchall()
        return len(rows) == get_chunk_count(blob_id) and not any(
            (blob_id, position) in self._corrupt_chunks
            or (file_id is not None and not (self._file_store and self._file_store.has_file(file_id)))
            for position, file_id in rows
        )

    def is_held(self, blob_id: str) -> bool:
        """Return whether the blob has a holder."""
        return bool(self._db.execute("SELECT 1 FROM blob_holders WHERE blob = ? LIMIT 1", [blob_id]).fetchall())

    def read_chunk(self, blob_id: str, position: int) -> bytes | None:
        """Return a chunk, or None if it is not stored. Raises `JournalError` if it is corrupt or its file is gone."""
        query = "SELECT crc, data FROM blob_chunks WHERE blob = ? AND position = ?"
        try:
            if not (rows := self._db.execute(query, (blob_id, position)).fetchall()):
                return None
            crc, data = rows[0]
            if isinstance(data, int) and self._file_store:
                data = self._file_store.read(data)
            if isinstance(data, bytes) and crc32(data) == crc:
                return data
            cause = f"chunk {position} fails its checksum"
        except FileNotFoundError as error:
            cause = f"its file {error.filename} is missing"
        except (OSError, sqlite3.DatabaseError) as error:
            cause = f"chunk {position} cannot be read ({error})"
        self._corrupt_chunks.add((blob_id, position))
        raise JournalError(
            f"The blob {blob_id} in journal {self._location} is corrupt: {cause}. Restore the journal from a backup, "
            "or publish the same bytes again, which repairs the blob."
        )

    def write_chunk(self, record: r.BlobChunkWritten) -> None:
        """Store or replace a chunk."""
        key = (record.run, record.position)
        self._delete_chunks("blob = ? AND position = ?", key)
        self._insert_chunk(*key, crc32(record.data), record.data)
        self._corrupt_chunks.discard(key)

    def _insert_chunk(self, blob_id: str, position: int, crc: int, data: bytes) -> None:
        value = self._file_store.put(data) if self._file_store else data
        self._db.execute("INSERT INTO blob_chunks VALUES (?, ?, ?, ?)", (blob_id, position, crc, value))

    def update_holders(self, record: r.BlobHoldersUpdated) -> None:
        """Add and remove the holders that `record` describes."""
        db, session = self._db, record.session

        def add_holders(kind: str, name: str) -> None:
            rows = [(kind, name, session, blob_id, record.time, record.delivery) for blob_id in record.added]
            db.executemany(_UPSERT_HOLDER, rows)

        if record.agent:
            add_holders(_STATE_HOLDER, record.agent)
            db.executemany(
                f"UPDATE OR REPLACE blob_holders SET kind = ?, name = ? WHERE {_HOLDER_CONDITION}",
                [
                    (_RUN_HOLDER, record.run, _STATE_HOLDER, record.agent, session, blob_id)
                    for blob_id in record.removed
                ],
            )
        elif record.run:
            add_holders(_RUN_HOLDER, record.run)
            db.executemany(
                f"DELETE FROM blob_holders WHERE {_HOLDER_CONDITION}",
                [(_UPLOAD_HOLDER, "", session, blob_id) for blob_id in record.added],
            )
        else:
            add_holders(_UPLOAD_HOLDER, "")
            self.release_uploads(record.time - UPLOAD_TTL_SECONDS)

    def release_uploads(self, before: float) -> None:
        """Delete the holders of the uploads that began before the Unix time `before`."""
        self._delete_holders("kind = ? AND time < ?", (_UPLOAD_HOLDER, before))

    def release_runs(self, run_ids_json: str) -> None:
        """Delete the holders of the runs in a JSON array, which were just deleted, and of their anonymous sessions."""
        self._delete_holders("kind = ? AND name IN (SELECT value FROM json_each(?))", (_RUN_HOLDER, run_ids_json))
        self._delete_holders(
            "+kind = ? AND session IN (SELECT ? || value FROM json_each(?)) "
            "AND NOT EXISTS (SELECT 1 FROM runs WHERE runs.session = blob_holders.session)",
            (_STATE_HOLDER, ANONYMOUS_SESSION_PREFIX, run_ids_json),
        )

    def release_session(self, session: str) -> None:
        """Delete every holder in `session`."""
        self._delete_holders("session = ?", [session])

    def release_agent(self, agent: str) -> None:
        """Delete the holders of the state of `agent`, in every session."""
        self._delete_holders("kind = ? AND name = ?", (_STATE_HOLDER, agent))

    def list_run_blobs(self, run_id: str, records: Callable[[str], list[r.RunRecord]]) -> set[str]:
        """Return the blobs that a run holds and that occur in `records(run_id)`."""
        rows = self._db.execute("SELECT blob FROM blob_holders WHERE kind = ? AND name = ?", (_RUN_HOLDER, run_id))
        held_ids = [blob_id for (blob_id,) in rows]
        data = msgspec.msgpack.encode(records(run_id)) if held_ids else b""
        return {blob_id for blob_id in held_ids if get_blob_digest(blob_id).encode() in data}

    def release_run_blobs(self, run_id: str, blob_ids: Iterable[str], completed_ids: set[int]) -> None:
        """Delete the holders of `blob_ids` that the deliveries `completed_ids` of a run have added.

        Any other delivery may be about to commit a reference, and a holder without one is for an earlier state.
        """
        self._delete_holders(
            "kind = ? AND name = ? AND +blob IN (SELECT value FROM json_each(?)) "
            "AND +delivery IN (SELECT value FROM json_each(?))",
            (_RUN_HOLDER, run_id, json.dumps(list(blob_ids)), json.dumps(list(completed_ids))),
        )

    def _delete_holders(self, condition: str, arguments: Sequence[object]) -> None:
        if rows := self._db.execute(f"SELECT DISTINCT blob FROM blob_holders WHERE {condition}", arguments).fetchall():
            self._db.execute(f"DELETE FROM blob_holders WHERE {condition}", arguments)
            for (blob_id,) in rows:
                if not self.is_held(blob_id):
                    self._delete_chunks("blob = ?", [blob_id])

    def _delete_chunks(self, condition: str, arguments: Sequence[object]) -> None:
        self._delete_files(
            file_id for (file_id,) in self._db.execute(f"{_CHUNK_FILES_QUERY} AND {condition}", arguments)
        )
        self._db.execute(f"DELETE FROM blob_chunks WHERE {condition}", arguments)

    def copy_to_shards(self, targets: Sequence["BlobTables"]) -> None:
        """Copy each holder and its blob to the shard of its session. A corrupt chunk stays corrupt in the copy."""
        if not has_blob_tables(self._db):
            return
        for holder in self._db.execute("SELECT * FROM blob_holders ORDER BY rowid"):
            session, blob_id = holder[2:4]
            target = targets[get_shard(session, len(targets))]
            target._db.execute(_UPSERT_HOLDER, holder)
            if target.has_blob(blob_id):
                continue
            for (position,) in self._db.execute("SELECT position FROM blob_chunks WHERE blob = ?", [blob_id]):
                key = (blob_id, position)
                if key in target._corrupt_chunks:
                    target._delete_chunks("blob = ? AND position = ?", key)
                    target._corrupt_chunks.discard(key)
                elif target._db.execute("SELECT 1 FROM blob_chunks WHERE blob = ? AND position = ?", key).fetchall():
                    continue
                try:
                    data = self.read_chunk(*key) or b""
                    target._insert_chunk(*key, crc32(data), data)
                except JournalError:
                    target._insert_chunk(*key, -1, b"")
                    target._corrupt_chunks.add(key)
