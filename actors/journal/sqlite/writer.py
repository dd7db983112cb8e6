"""The SQLite journal: one row for each record, and tables that index runs, dead letters and cells."""

import asyncio
import logging
import math
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from raybus.actors.errors import JournalError, JournalUnavailable
from raybus.actors.journal.interface import (
    STATE_CELL,
    make_corruption_error,
)
from raybus.actors.journal.sqlite import version_retention
from raybus.actors.journal.sqlite.blob_store import MIN_PACKED_BYTES
from raybus.actors.journal.sqlite.blob_tables import BlobTables, list_chunk_files
from raybus.actors.journal.sqlite.checkpointer import Checkpointer
from raybus.actors.journal.sqlite.commit_marker import CommitMarker
from raybus.actors.journal.sqlite.deletion import PurgeOperation, RowDeleter
from raybus.actors.journal.sqlite.pages import PageScrubber
from raybus.actors.journal.sqlite.payloads import FailureRecord
from raybus.actors.journal.sqlite.reader import SqliteReader
from raybus.actors.journal.sqlite.references import ReferenceIndex
from raybus.actors.journal.sqlite.schema import BLOB_RECORD_FILTER, open_for_reading, open_for_writing
from raybus.actors.journal.sqlite.snapshot import SqliteSnapshot
from raybus.actors.journal.sqlite.state_keys import compute_key_checksum
from raybus.actors.journal.state_versions import iter_version_cells
from raybus.actors.journal.usage_ledger import iter_ledger_updates
from raybus.actors.protocol import records as r
from raybus.actors.protocol.payload_deltas import MIN_DELTA_PAYLOAD_BYTES, strip_payloads
from raybus.actors.protocol.state_deltas import is_reference

log = logging.getLogger("raybus")

_encode = msgspec.msgpack.Encoder().encode

_STORAGE_ERRORS = (sqlite3.DatabaseError, OSError)
_MAX_FREE_PAGES = 16_384
"""Free pages beyond this count are returned to the file system."""
_VACUUM_BATCH_SIZE = 2_000
SCRUB_POLL_SECONDS = 0.02
_BLOCKED_WARNING_SECONDS = 5

_INSERT_RECORD = "INSERT OR FAIL INTO records (run, crc, data) VALUES (?, ?, ?)"
_INSERT_RUN = "INSERT OR FAIL INTO runs (id, session, topic, started) VALUES (?, ?, ?, ?)"
_INSERT_BATCH_SIZE = 32
_BULK_INSERTS = {
    query: query + f", {query.partition('VALUES ')[2]}" * (_INSERT_BATCH_SIZE - 1)
    for query in (_INSERT_RECORD, _INSERT_RUN)
}
"""A multi-row statement takes half the time of one statement for each row. With `OR FAIL`, it needs no
statement journal: after an error, the whole transaction is rolled back."""
_UPDATE_RUN = "UPDATE runs SET status = ?, ended = ?, steps = ?, tokens = ? WHERE id = ?"
_UPSERT_CELL = (
    "INSERT INTO cells VALUES (?, ?, ?, ?, ?, ?) "
    "ON CONFLICT (kind, owner, key) DO UPDATE SET time = excluded.time, crc = excluded.crc, value = excluded.value"
)


def _make_commit_error(location: object, error: Exception) -> JournalUnavailable:
    return JournalUnavailable(
        f"Commit to journal {location} failed: {error}. Check free disk space and file permissions."
    )


class SqliteJournal(SqliteReader):
    """Implements `Journal` on the connection `db`. `location` is as for `SqliteReader`.

    - `release_lock` is called by `close`.
    - `commit_marker` makes the commits, if their loss is to be detected. It requires `checkpointer`.
    - `scrubber` erases the database's unused bytes. By default, one is created if `location` is a `Path`.
    - `make_io_error(location, error)` builds the exception for a failed write.
    """

    def __init__(
        self,
        db: sqlite3.Connection,
        location: object,
        *,
        release_lock: Callable[[], object] | None = None,
        commit_marker: CommitMarker | None = None,
        checkpointer: Checkpointer | None = None,
        scrubber: PageScrubber | None = None,
        make_io_error: Callable[[object, Exception], JournalUnavailable] = _make_commit_error,
    ) -> None:
        super().__init__(db, location)
        self._release_lock = release_lock
        self._commit_marker = commit_marker
        self._checkpointer = checkpointer
        self._has_open_snapshot = False
        self._make_io_error = make_io_error
        self._references = ReferenceIndex(self)
        self._scrubber = scrubber
        self._warn_blocked_at: float | None = None
        self._deleted_blob_ids: list[int] = []
        """The blobs of the records that the current transaction deletes."""
        self._may_have_orphaned_blobs = False
        self._large_record_indexes: list[int] = []
        """The pending rows of `records` whose data may go to the blob store."""
        self._blob_tables = tables = BlobTables(db, location, self.blob_store, self._release_files)
        self._deleter = RowDeleter(self, self._references, tables, self._release_files)
        self.has_blob, self.is_blob_held, self.read_blob_chunk = tables.has_blob, tables.is_held, tables.read_chunk
        self._pending_rows: dict[str, list[tuple[Any, ...]]] = {
            query: [] for query in (_INSERT_RECORD, _INSERT_RUN, _UPDATE_RUN, _UPSERT_CELL)
        }
        with self._translate_errors():
            self._delete_orphaned_blobs()

    def _release_files(self, blob_ids: Iterable[int]) -> None:
        self._deleted_blob_ids += blob_ids

    def begin(self) -> None:
        if not self.db.in_transaction:
            try:
                self.db.execute("BEGIN IMMEDIATE")
            except _STORAGE_ERRORS as error:
                raise self._make_write_error(error) from None

    def write(self, records: list[r.AnyRecord]) -> None:
        record_rows, started_rows, status_rows, cell_rows = self._pending_rows.values()
        self.begin()
        try:
            for record in records:
                if type(record) is r.DeliveryCompleted:
                    if record.state is not None:
                        session, agent, state = record.state
                        crc = crc32(state) | compute_key_checksum(session.encode(), agent.encode())
                        cell_rows.append((STATE_CELL, session, agent, record.time, crc, state))
                        if record.state_delta or is_reference(record.input_state):
                            cell_rows += (
                                (kind, session, key, record.time, crc32(value), value)
                                for kind, key, value in iter_version_cells(record)
                            )
                        record = replace(record, state=None, state_delta=None)
                    if record.handled:
                        self._mark_handled(record)
                elif type(record) is r.RunStarted:
                    started_rows.append((record.run, record.session, record.event.topic, record.time))
                elif type(record) is r.RunStatusChanged:
                    end_time = None if record.is_live else record.time
                    status_rows.append((record.status, end_time, record.steps, record.tokens, record.run))
                elif isinstance(record, FailureRecord):
                    record = self._index_failure(record)
                elif not self._index_record(record):
                    continue
                data = _encode(record)
                if len(data) >= MIN_DELTA_PAYLOAD_BYTES and (stripped := strip_payloads(record)) is not record:
                    data = _encode(stripped)
                if len(data) < MIN_PACKED_BYTES:  # `sqlite3` binds a bytearray without looking for an adapter.
                    record_rows.append((record.run, crc32(data), bytearray(data)))
                else:
                    self._large_record_indexes.append(len(record_rows))
                    record_rows.append((record.run, crc32(data), data))
            self._flush_rows()
        except _STORAGE_ERRORS as error:
            raise self._make_write_error(error) from None

    def _store_large_records(self) -> None:
        indexes, rows = self._large_record_indexes, self._pending_rows[_INSERT_RECORD]
        if self.blob_store:
            for index, value in zip(indexes, self.blob_store.put_batch([rows[i][-1] for i in indexes]), strict=True):
                rows[index] = (*rows[index][:-1], value)
        indexes.clear()

    def _flush_rows(self) -> None:
        if self._large_record_indexes:
            self._store_large_records()
        for query, rows in self._pending_rows.items():
            if rows:
                bulk_row_count = len(rows) // _INSERT_BATCH_SIZE * _INSERT_BATCH_SIZE if query in _BULK_INSERTS else 0
                for start in range(0, bulk_row_count, _INSERT_BATCH_SIZE):
                    self.db.execute(
                        _BULK_INSERTS[query], [*chain.from_iterable(rows[start : start + _INSERT_BATCH_SIZE])]
                    )
                self.db.executemany(query, rows[bulk_row_count:])
                rows.clear()

    def _mark_handled(self, record: r.DeliveryCompleted | r.DeliveryFailed) -> None:
        rows = [(record.run, dead_letter_id) for dead_letter_id in record.handled]
        self.db.executemany("UPDATE letters SET handled = 1 WHERE run = ? AND id = ?", rows)

    def _index_failure(self, record: FailureRecord) -> FailureRecord:
        """Update `letters` for `record`, and return the record's stored form."""
        self._flush_rows()
        record = self._payloads.compact_failure(record)
        if isinstance(dead_letter := record.dead_letter, r.DeadLetterEntry):
            row = (record.run, dead_letter.id, record.time, dead_letter.failure)
            self.db.execute("INSERT INTO letters (run, id, time, failure) VALUES (?, ?, ?, ?)", row)
        if isinstance(record, r.DeliveryFailed):
            self._mark_handled(record)
        return record

    def _index_record(self, record: r.AnyRecord) -> bool:
        """Update the tables for a less frequent type of record. Return whether it also belongs in `records`."""
        db = self.db
        match record:
            case r.EventsReplayed():
                self._flush_rows()
                db.execute("UPDATE runs SET ended = NULL WHERE id = ?", (record.run,))
            case r.RunRetried() | r.Reopened() | r.DeadLettersDiscarded():
                self._flush_rows()
                if isinstance(record, r.RunRetried):
                    db.execute("UPDATE runs SET ended = NULL, status = ? WHERE id = ?", (record.status, record.run))
                db.executemany(
                    "DELETE FROM letters WHERE run = ? AND id = ?",
                    [(record.run, dead_letter_id) for dead_letter_id in record.dead_letter_ids],
                )
                return not isinstance(record, r.DeadLettersDiscarded)
            case r.CellsUpdated():
                for key, value in record.cells.items():
                    if value is None:
                        self._flush_rows()
                        query = "DELETE FROM cells WHERE kind = ? AND owner = ? AND key = ?"
                        db.execute(query, (record.kind, record.run, key))
                    else:
                        crc = crc32(value)
                        if record.kind == STATE_CELL:
                            crc |= compute_key_checksum(record.run.encode(), key.encode())
                        self._pending_rows[_UPSERT_CELL].append((record.kind, record.run, key, record.time, crc, value))
                return False
            case r.UsageRecorded(usage=usage) if usage is not None:
                for kind, key, value in iter_ledger_updates(self, record):
                    db.execute(_UPSERT_CELL, (kind, record.tenant, key, record.time, crc32(value), value))
                return bool(record.run)
            case r.SessionDeleted():
                self._flush_rows()
                self._deleter.delete_session(record.run)
                return False
            case r.UserAnonymized():
                self._flush_rows()
                self._deleter.anonymize_user(record.run, record.pseudonym)
                return False
            case r.AgentStateDeleted():
                self._flush_rows()
                db.execute("DELETE FROM cells WHERE kind = ? AND key = ?", (STATE_CELL, record.run))
                version_retention.delete_agent_versions(db, record.run)
                self._blob_tables.release_agent(record.run)
                return False
            case r.BlobChunkWritten():
                self._blob_tables.write_chunk(record)
                return False
            case r.BlobHoldersUpdated():
                self._blob_tables.update_holders(record)
                return False
        return True

    def index_references(self) -> bool:
        with self._translate_errors():
            return self._references.extend()

    def list_descendants(self, session: str) -> list[str]:
        with self._translate_errors():
            return [
                record.run for _, record in self._references.find_redactions(session) if type(record) is r.RunStarted
            ]

    def list_undelivered_messages(self, session: str) -> list[tuple[str, int]]:
        with self._translate_errors():
            return self._references.list_undelivered_messages(session)

    def list_user_runs(self, tenant: str) -> list[str]:
        with self._translate_errors():
            redactions = self._references.find_user_redactions(tenant, "")
            return [record.run for _, record in redactions if type(record) is r.RunStarted]

    def scrub(self) -> float | None:
        with self._translate_errors():
            if self._scrubber is None:
                if not isinstance(self.location, Path):
                    return None
                self._scrubber = PageScrubber(self.db, self.location)
            if self._checkpointer is not None:
                self._checkpointer.wait_until_idle()
            if not self._scrubber.run_step():
                self._warn_if_blocked()
                return SCRUB_POLL_SECONDS
            self._warn_blocked_at = None
            if self._scrubber.is_mid_pass:
                return 0
            if self.blob_store:
                if self._may_have_orphaned_blobs or self._deleted_blob_ids:
                    self._delete_orphaned_blobs()
                self.blob_store.sync_directory()
            return None

    def _warn_if_blocked(self) -> None:
        if self._warn_blocked_at is None:
            self._warn_blocked_at = time.monotonic() + _BLOCKED_WARNING_SECONDS
        elif time.monotonic() > self._warn_blocked_at:
            self._warn_blocked_at = math.inf
            log.warning("forget is waiting for another connection to end its read transaction on %s.", self.location)

    def _delete_orphaned_blobs(self) -> None:
        if self.blob_store:
            rows = self.db.execute(f"SELECT data FROM records WHERE {BLOB_RECORD_FILTER}")
            self.blob_store.delete_orphans([*(blob_id for (blob_id,) in rows), *list_chunk_files(self.db)])
            self._may_have_orphaned_blobs = False

    def purge(self, before: float, now: float) -> bool:
        operation = self.plan_purge(before, now)
        self.apply_purge(operation)
        return self.release_free_pages() or operation.is_full_batch

    def plan_purge(self, before: float, now: float) -> PurgeOperation:
        """Return the next batch for `apply_purge`. The arguments are those of `purge`."""
        with self._translate_errors():
            return self._deleter.plan_purge(before, now)

    def apply_purge(self, operation: PurgeOperation) -> bool:
        """Delete the runs and cells of `operation`. Return whether any row was deleted."""
        initial_change_count = self.db.total_changes
        self.begin()
        with self._translate_errors():
            self._deleter.apply_purge(operation)
        return self.db.total_changes != initial_change_count

    def release_free_pages(self) -> bool:
        """Return a batch of the free pages beyond `_MAX_FREE_PAGES` to the file system. Return whether more remain."""
        if self._scrubber is not None and self._scrubber.is_mid_pass:
            return False  # Vacuuming could move an unscrubbed page into the scrubbed range.
        with self._translate_errors():
            excess_page_count: int = self.db.execute("PRAGMA freelist_count").fetchall()[0][0] - _MAX_FREE_PAGES
            for _ in range(min(excess_page_count, _VACUUM_BATCH_SIZE)):
                self.db.execute("PRAGMA incremental_vacuum(1)").fetchall()
        if excess_page_count > 0 and self._commit_marker is not None:
            self._commit_marker.mark_changed()
        return excess_page_count > _VACUUM_BATCH_SIZE

    async def sync(self) -> None:
        if self.db.in_transaction:
            try:
                if (blob_store := self.blob_store) and blob_store.unsynced_paths:
                    await asyncio.to_thread(blob_store.sync)
                if self._commit_marker is None or self._checkpointer is None:
                    self.db.execute("COMMIT")
                else:
                    self._checkpointer.before_commit()
                    if self._commit_marker.commit():
                        self._checkpointer.after_commit()
                if blob_store and (blob_ids := self._deleted_blob_ids) and not self._has_open_snapshot:
                    self._deleted_blob_ids = []
                    await asyncio.to_thread(blob_store.remove, blob_ids)
            except _STORAGE_ERRORS as error:
                raise self._make_write_error(error) from None

    def open_snapshot(self) -> SqliteSnapshot:
        def release_snapshot() -> None:
            self._has_open_snapshot = False
            db.close()

        try:
            if isinstance(self.location, Path):
                db = open_for_reading(self.location)
            else:  # A database in memory has only one connection, and cannot be copied during a transaction.
                self.db.commit()
                db = sqlite3.connect(":memory:", check_same_thread=False)
                self.db.backup(db)
            snapshot = SqliteSnapshot(db, self.location, release_snapshot)
        except _STORAGE_ERRORS as error:
            raise JournalError(f"Cannot open a snapshot of journal {self.location}: {error}.") from None
        self._has_open_snapshot = True
        return snapshot

    def rollback(self) -> None:
        for rows in self._pending_rows.values():
            rows.clear()
        self._large_record_indexes.clear()
        self._deleted_blob_ids, self._may_have_orphaned_blobs = [], True
        self._references.invalidate()
        self.clear_caches()
        if self._scrubber is not None:
            self._scrubber.reset()
        self.db.rollback()

    async def close(self) -> None:
        (self._checkpointer or self.db).close()
        if self._commit_marker is not None:
            self._commit_marker.close()
        if self._scrubber is not None:
            self._scrubber.close()
        if self._release_lock is not None:
            self._release_lock()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except _STORAGE_ERRORS as error:
            raise self._make_write_error(error) from None

    def _make_write_error(self, error: Exception) -> Exception:
        if isinstance(error, sqlite3.OperationalError | OSError):
            return self._make_io_error(self.location, error)
        return make_corruption_error(self.location, error)


def create_memory_journal() -> SqliteJournal:
    """Return an empty journal that is not durable."""
    return SqliteJournal(open_for_writing(":memory:"), "in memory")
