"""One shard's journal on Redis or NATS: a log of the writes on the server, and a local view that serves the reads."""

import asyncio
import contextlib
import sqlite3
from typing import Self

import msgspec

from raybus.actors.errors import JournalError
from raybus.actors.journal.sqlite.deletion import PurgeOperation
from raybus.actors.journal.sqlite.schema import make_read_error
from raybus.actors.journal.sqlite.writer import SCRUB_POLL_SECONDS
from raybus.actors.protocol.payload_deltas import strip_payloads
from raybus.actors.protocol.records import AnyRecord
from raybus.cluster.journal.fenced_log import FencedLog, LogEntryKind
from raybus.cluster.journal.materialized_view import MaterializedView, translate_view_errors

COMPACTION_THRESHOLD_BYTES = 16 * 2**20
"""A log is replaced by a snapshot once its size exceeds twice that of the view by this much."""
_CHUNK_BYTES = 2**18
_COMPACTION_CHECK_INTERVAL_COMMITS = 16

_encode = msgspec.msgpack.Encoder().encode
_decode_batch = msgspec.msgpack.Decoder(list[list[AnyRecord] | PurgeOperation]).decode


class RemoteJournal:
    """Implements `Journal`. A batch whose `sync` failed stays in the view, and the next `sync` stores it first."""

    def __init__(self, log: FencedLog) -> None:
        """Create an empty journal that appends to `log`. Use `recover` for a log that has entries."""
        self.location: object = log.backend.location
        with translate_view_errors(self.location):
            self._view = MaterializedView(self.location)
        self.local = local = self._view.journal
        """The view's journal. A direct write to it reaches the server only with the next snapshot."""
        self._log = log
        self._batch: list[msgspec.Raw] = []
        self._unchecked_commit_count = 0
        self._snapshot_task: asyncio.Task[None] | None = None
        self._server_scrub_task: asyncio.Task[None] | None = None
        """The server phase of the current scrub pass. The view is scrubbed after it."""

        # These methods of `Journal` do not involve the log. Binding them saves a forwarding call on each use.
        self.begin = local.begin
        self.open_snapshot = self._view.open_backup_snapshot
        self.iter_live_records = local.iter_live_records
        self.list_records = local.list_records
        self.iter_records = local.iter_records
        self.get_cell = local.get_cell
        self.list_cells = local.list_cells
        self.list_cell_keys = local.list_cell_keys
        self.list_cell_range = local.list_cell_range
        self.iter_cells = local.iter_cells
        self.find_past_states = local.find_past_states
        self.get_stateful_agents = local.get_stateful_agents
        self.list_runs = local.list_runs
        self.list_sessions = local.list_sessions
        self.list_dead_letters = local.list_dead_letters
        self.group_dead_letters = local.group_dead_letters
        self.scan_dead_letters = local.scan_dead_letters
        self.count_unhandled_dead_letters = local.count_unhandled_dead_letters
        self.read_page = local.read_page
        self.index_references = local.index_references
        self.list_descendants = local.list_descendants
        self.list_undelivered_messages = local.list_undelivered_messages
        self.list_user_runs = local.list_user_runs
        self.has_blob = local.has_blob
        self.is_blob_held = local.is_blob_held
        self.read_blob_chunk = local.read_blob_chunk

    @classmethod
    async def recover(cls, log: FencedLog) -> Self:
        """Rebuild the view from `log`, which has just been fenced. Raise `JournalError` if it is corrupt."""
        journal = cls(log)
        try:
            with translate_view_errors(journal.location):
                await journal._replay_log()
            await log.backend.trim(log.name, log.snapshot_seq + 1)
            # A short-lived app would never finish a snapshot in the background.
            if journal._needs_compaction():
                await journal.write_snapshot()
        except BaseException as error:
            await journal.close_view()
            if isinstance(error, sqlite3.DatabaseError | ValueError | OverflowError):
                raise make_read_error(journal.location, error) from None
            raise
        return journal

    async def _replay_log(self) -> None:
        log = self._log
        if log.snapshot_seq:
            async for entry in log.iter_entries():
                if entry.kind is LogEntryKind.ROWS and entry.rows_snapshot_seq == log.snapshot_seq:
                    self._view.load_snapshot_chunk(entry.data)
                elif entry.kind is LogEntryKind.SNAPSHOT and entry.snapshot_seq == log.snapshot_seq:
                    break
        async for entry in log.iter_entries():
            for operation in _decode_batch(entry.data) if entry.kind is LogEntryKind.BATCH else ():
                if isinstance(operation, PurgeOperation):
                    self.local.apply_purge(operation)
                else:
                    self.local.write(operation)
        await self.local.sync()

    def write(self, records: list[AnyRecord]) -> None:
        records = list(map(strip_payloads, records))
        self._batch.append(msgspec.Raw(_encode(records)))
        self.local.write(records)

    def purge(self, before: float, now: float) -> bool:
        operation = self.local.plan_purge(before, now)
        if self.local.apply_purge(operation):
            self._batch.append(msgspec.Raw(_encode(operation)))
            self._unchecked_commit_count = _COMPACTION_CHECK_INTERVAL_COMMITS
        return self.local.release_free_pages() or operation.is_full_batch

    async def sync(self) -> None:
        await self.local.sync()
        if self._batch:
            self._log.enqueue(LogEntryKind.BATCH, _encode(self._batch))
            self._batch.clear()
            self._unchecked_commit_count += 1
            if (
                self._unchecked_commit_count >= _COMPACTION_CHECK_INTERVAL_COMMITS
                or self._log.last_queued_seq > self._log.last_seq + 1
            ):
                self._unchecked_commit_count = 0
                if (self._snapshot_task is None or self._snapshot_task.done()) and self._needs_compaction():
                    self._snapshot_task = asyncio.create_task(self._try_write_snapshot())
        await self._log.flush()

    def scrub(self) -> float | None:
        if self._server_scrub_task is None:
            if self._snapshot_task is not None and not self._snapshot_task.done():
                return SCRUB_POLL_SECONDS
            self._snapshot_task = self._server_scrub_task = asyncio.create_task(self._scrub_server())
        if not self._server_scrub_task.done():
            return SCRUB_POLL_SECONDS
        task, self._server_scrub_task = self._server_scrub_task, None
        task.result()
        delay_seconds = self.local.scrub()
        if delay_seconds is not None:
            self._server_scrub_task = task
        return delay_seconds

    async def _scrub_server(self) -> None:
        """Pad the log so that no segment has both deleted and retained entries, then replace it by a snapshot."""
        log = self._log
        for _ in range(0, log.backend.segment_bytes, _CHUNK_BYTES):
            log.enqueue(LogEntryKind.FENCE, bytes(_CHUNK_BYTES))
            await log.flush()
        await self.write_snapshot()
        await log.backend.compact()

    def _needs_compaction(self) -> bool:
        return self._log.size_bytes > 2 * self._view.get_size_bytes() + COMPACTION_THRESHOLD_BYTES

    async def _try_write_snapshot(self) -> None:
        # An error that fails a snapshot also fails commits, and they report it.
        with contextlib.suppress(JournalError):
            await self.write_snapshot()

    async def write_snapshot(self) -> None:
        """Append the view's rows, interleaved with concurrent batches, then trim the entries that the rows cover."""
        log, view = self._log, self._view
        if not log.last_queued_seq:
            log.enqueue(LogEntryKind.FENCE)
        snapshot_seq, covered_bytes = log.last_queued_seq, log.size_bytes
        bytes_at_last_chunk = covered_bytes

        def get_chunk_bytes() -> int:
            # Twice the batches since the last chunk, so that a busy log cannot grow faster than its snapshot.
            return max(_CHUNK_BYTES, 2 * (log.size_bytes - bytes_at_last_chunk))

        view.begin_snapshot()
        try:
            with (
                translate_view_errors(self.location),
                contextlib.closing(view.iter_snapshot_chunks(get_chunk_bytes)) as chunks,
            ):
                for chunk in chunks:
                    log.enqueue(LogEntryKind.ROWS, chunk, rows_snapshot_seq=snapshot_seq)
                    bytes_at_last_chunk = log.size_bytes
                    await log.flush()
        finally:
            view.end_snapshot()
        log.snapshot_seq = snapshot_seq
        log.enqueue(LogEntryKind.SNAPSHOT)
        log.size_bytes -= covered_bytes
        await log.flush()
        await log.backend.trim(log.name, snapshot_seq + 1)

    def rollback(self) -> None:
        self._batch.clear()
        self._server_scrub_task = None
        self.local.rollback()

    async def close_view(self) -> None:
        """Close the view, and leave the connection to the server open."""
        if self._snapshot_task is not None:
            self._snapshot_task.cancel()
            await asyncio.gather(self._snapshot_task, return_exceptions=True)
        await self._view.close()

    async def close(self) -> None:
        await self.close_view()
        await self._log.backend.close()
