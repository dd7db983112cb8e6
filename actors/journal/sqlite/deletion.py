"""Deletes expired runs and cells, sessions, and the names of users from a SQLite journal's tables."""

from collections.abc import Callable

import msgspec
from zlib_ng.zlib_ng import crc32

from raybus.actors.journal.interface import (
    CLAIM_CELL,
    FORK_CELL,
    RATE_CELL,
    RECENT_USAGE_CELL,
    SPAWN_COUNT_CELL,
    STATE_CELL,
    USAGE_LEDGER_CELLS,
)
from raybus.actors.journal.sqlite import argument_retention, version_retention
from raybus.actors.journal.sqlite.blob_tables import UPLOAD_TTL_SECONDS, BlobTables
from raybus.actors.journal.sqlite.reader import SqliteReader
from raybus.actors.journal.sqlite.references import ReferenceIndex
from raybus.actors.journal.sqlite.schema import BLOB_RECORD_FILTER
from raybus.actors.journal.sqlite.state_keys import delete_quarantined_states
from raybus.actors.journal.usage_ledger import RECENT_CHECKPOINT_SECONDS
from raybus.actors.protocol.records import RunRecord
from raybus.actors.sharding import ANONYMOUS_SESSION_PREFIX

_PURGE_BATCH_SIZE = 2_000
"""The maximum number of runs that one transaction deletes, which bounds the delay to turns."""
_SPAWN_COUNT_TTL_SECONDS = 86_400
_CLAIM_TTL_SECONDS = 3_600
_DELETE_OWNED_CELLS = f"""
WITH RECURSIVE kinds (kind) AS (
    SELECT min(kind) FROM cells
    UNION ALL SELECT (SELECT min(kind) FROM cells WHERE kind > kinds.kind) FROM kinds WHERE kind IS NOT NULL
)
DELETE FROM cells WHERE kind IN (SELECT kind FROM kinds WHERE kind NOT IN {(RATE_CELL, *USAGE_LEDGER_CELLS)})
AND owner = ?
"""
"""Listing the kinds first lets SQLite use the index. The excluded kinds belong to a rate or a tenant, not a session."""


class PurgeOperation(msgspec.Struct):
    """The rows that one `purge` call deletes. Remote logs store it as a map."""

    run_ids: list[str] = msgspec.field(name="runs")
    expiry_by_cell_kind: dict[str, float] = msgspec.field(name="expired")
    """For each kind of cell, the Unix time before which its cells are deleted."""
    upload_expiry: float = 0
    """The Unix time before which an upload of blobs that no publish has followed is deleted."""

    @property
    def is_full_batch(self) -> bool:
        return len(self.run_ids) == _PURGE_BATCH_SIZE


class RowDeleter:
    """Deletes rows in the open transaction of `reader`. `release_files` receives the ids of their large records."""

    def __init__(
        self,
        reader: SqliteReader,
        references: ReferenceIndex,
        blob_tables: BlobTables,
        release_files: Callable[[list[int]], None],
    ) -> None:
        self._reader = reader
        self._db = reader.db
        self._references = references
        self._blob_tables = blob_tables
        self._release_files = release_files
        self._cells_expired_at = 0.0

    def plan_purge(self, before: float, now: float) -> PurgeOperation:
        """Select a batch of the runs that ended before the Unix time `before`, and periodically the expired cells."""
        rows = self._db.execute(
            "SELECT id FROM runs WHERE ended < ? "
            "AND NOT EXISTS (SELECT 1 FROM letters WHERE run = runs.id AND NOT handled) LIMIT ?",
            (before, _PURGE_BATCH_SIZE),
        ).fetchall()
        expiry_by_cell_kind: dict[str, float] = {}
        if now - self._cells_expired_at > _CLAIM_TTL_SECONDS / 10:
            self._cells_expired_at = now
            expiry_by_cell_kind = {
                SPAWN_COUNT_CELL: min(before, now - _SPAWN_COUNT_TTL_SECONDS),
                CLAIM_CELL: now - _CLAIM_TTL_SECONDS,
                RECENT_USAGE_CELL: now - RECENT_CHECKPOINT_SECONDS,
            }
        return PurgeOperation([run_id for (run_id,) in rows], expiry_by_cell_kind, now - UPLOAD_TTL_SECONDS)

    def apply_purge(self, operation: PurgeOperation) -> None:
        """Delete the runs, cells and uploads of `operation`."""
        if operation.run_ids:
            self._delete_runs(operation.run_ids)
        self._db.executemany("DELETE FROM cells WHERE kind = ? AND time < ?", operation.expiry_by_cell_kind.items())
        self._blob_tables.release_uploads(operation.upload_expiry)

    def delete_session(self, session: str) -> None:
        """Delete the ended runs and the cells of `session`, and redact its messages in the runs of others."""
        db = self._db
        runs = self._reader.list_runs(session=session)
        self._delete_runs([run.id for run in runs if run.ended is not None and run.session == session])
        db.execute(_DELETE_OWNED_CELLS, [session])
        delete_quarantined_states(db, session)
        self._reader.clear_caches()
        db.execute("DELETE FROM cells WHERE kind = ? AND value = ?", (CLAIM_CELL, session.encode()))
        self._blob_tables.release_session(session)
        blob_ids_by_run: dict[str, set[str]] = {}
        for seq, record in self._references.find_redactions(session):
            if record.run not in blob_ids_by_run:
                blob_ids_by_run[record.run] = self._blob_tables.list_run_blobs(record.run, self._reader.list_records)
            self._replace_record(seq, record)
        for run_id, blob_ids in blob_ids_by_run.items():
            if blob_ids:  # Those that only the redacted messages referred to are the session's data.
                remaining_ids = self._blob_tables.list_run_blobs(run_id, self._reader.list_records)
                completed_ids = self._references.list_completed_deliveries(run_id)
                self._blob_tables.release_run_blobs(run_id, blob_ids - remaining_ids, completed_ids)

    def anonymize_user(self, tenant: str, pseudonym: str) -> None:
        """Replace a user's default `tenant` with `pseudonym` in the usage ledger and in records."""
        query = f"UPDATE OR REPLACE cells SET owner = ? WHERE kind IN {USAGE_LEDGER_CELLS} AND owner = ?"
        self._db.execute(query, (pseudonym, tenant))
        for prefix in (tenant, ANONYMOUS_SESSION_PREFIX + tenant):  # These cells can outlive their session's runs.
            query = "DELETE FROM cells WHERE kind IN (?, ?) AND owner >= ? AND owner < ?"
            self._db.execute(query, (CLAIM_CELL, SPAWN_COUNT_CELL, f"{prefix}:", f"{prefix};"))
        for seq, record in self._references.find_user_redactions(tenant, pseudonym):
            self._replace_record(seq, record)

    def _replace_record(self, seq: int, record: RunRecord) -> None:
        blob_rows = self._db.execute(f"SELECT data FROM records WHERE seq = ? AND {BLOB_RECORD_FILTER}", [seq])
        self._release_files([blob_id for (blob_id,) in blob_rows])
        data = msgspec.msgpack.encode(record)
        data_or_blob_id = self._reader.blob_store.put(data) if self._reader.blob_store else data
        self._db.execute("UPDATE records SET crc = ?, data = ? WHERE seq = ?", (crc32(data), data_or_blob_id, seq))

    def _delete_runs(self, run_ids: list[str]) -> None:
        arguments = (msgspec.json.encode(run_ids).decode(),)
        self._references.remove_runs(*arguments)
        argument_retention.release_runs(self._db, *arguments)
        versioned_sessions = version_retention.find_versioned_sessions(self._db, *arguments)
        self._reader.clear_caches()
        blob_query = f"SELECT data FROM records WHERE {BLOB_RECORD_FILTER} AND run IN (SELECT value FROM json_each(?))"
        self._release_files([blob_id for (blob_id,) in self._db.execute(blob_query, arguments)])
        for table, column in (("records", "run"), ("letters", "run"), ("runs", "id")):
            self._db.execute(f"DELETE FROM {table} WHERE {column} IN (SELECT value FROM json_each(?))", arguments)
        self._blob_tables.release_runs(*arguments)
        # A run's anonymous session is deleted with it, unless later runs were published to it by name.
        self._db.execute(
            f"DELETE FROM cells WHERE kind IN ('{STATE_CELL}', '{FORK_CELL}') "
            f"AND owner IN (SELECT '{ANONYMOUS_SESSION_PREFIX}' || value FROM json_each(?)) "
            "AND NOT EXISTS (SELECT 1 FROM runs WHERE session = owner)",
            arguments,
        )
        version_retention.delete_unused_versions(self._db, versioned_sessions)
