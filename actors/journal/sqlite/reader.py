"""The queries on a SQLite journal's tables."""

import re
import sqlite3
import sys
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path

import msgspec
from zlib_ng.zlib_ng import crc32

from raybus.actors.errors import JournalError
from raybus.actors.journal.interface import STATE_CELL, PastState, make_corruption_error
from raybus.actors.journal.sqlite import state_keys
from raybus.actors.journal.sqlite.blob_store import BlobStore
from raybus.actors.journal.sqlite.dead_letter_scan import FAILURE_HEADER_SQL, group_dead_letters, scan_dead_letters
from raybus.actors.journal.sqlite.payloads import PayloadResolver
from raybus.actors.journal.sqlite.schema import NON_DEFAULT_STATUS_FILTER, make_read_error
from raybus.actors.journal.sqlite.session_listing import list_named_sessions
from raybus.actors.journal.sqlite.state_history import StateHistory
from raybus.actors.protocol.dead_letter_selection import DeadLetterFilter, DeadLetterGroupRow, DeadLetterKey
from raybus.actors.protocol.records import RunRecord
from raybus.actors.protocol.size_limits import take_page
from raybus.actors.protocol.views import DeadLetterRow, RunRow, SessionRow, measure_record, measure_row
from raybus.actors.sharding import ANONYMOUS_SESSION_PREFIX, get_session_name

_decode_record = msgspec.msgpack.Decoder(RunRecord).decode
_SEARCH_CONDITION = "(id LIKE ? ESCAPE '!' OR session LIKE ? ESCAPE '!' OR topic LIKE ? ESCAPE '!')"
_INDEX_CONDITION_BY_STATUS: dict[str | None, str] = {"done": "", "running": "AND ended IS NULL"}


class SqliteReader:
    """Implements `JournalReader` on the connection `db`."""

    def __init__(self, db: sqlite3.Connection, location: object) -> None:
        """`location` is the database's `Path` if it is in a journal directory, and otherwise a text for messages."""
        self.db = db
        self.location = location
        self.blob_store = BlobStore(location) if isinstance(location, Path) else None
        self._payloads = PayloadResolver(self.iter_numbered_records, location)

    def clear_caches(self) -> None:
        """Call this when rows are deleted or rolled back."""
        vars(self).pop("quarantine_prefixes", None)
        self._payloads.clear_caches()

    def read_verified(self, description: str, crc: int, data: bytes | int) -> bytes:
        """Return a row's `data`, or the blob that it refers to. Raise `JournalError` if its checksum is not `crc`."""
        if isinstance(data, int) and self.blob_store:
            try:
                data = self.blob_store.read(data)
            except OSError as error:
                raise make_read_error(self.location, error) from None
        if not isinstance(data, bytes) or crc32(data) != crc:
            raise make_corruption_error(self.location, f"{description} fails its checksum")
        return data

    def _query_records(
        self, from_clause: str, arguments: Iterable[object] = (), is_expanded: bool = True
    ) -> Iterator[RunRecord]:
        try:
            for crc, data in self.db.execute(f"SELECT crc, data {from_clause}", tuple(arguments)):
                record = _decode_record(self.read_verified("a record", crc, data))
                yield self._payloads.expand_record(record) if is_expanded else record
        except (sqlite3.DatabaseError, msgspec.DecodeError, UnicodeDecodeError, TypeError) as error:
            raise make_read_error(self.location, error) from None

    def iter_numbered_records(self, condition: str, arguments: tuple[object, ...]) -> Iterator[tuple[int, RunRecord]]:
        """Yield `seq` and the stored form of the record for each row that meets the SQL `condition`."""
        from_clause = f"FROM records WHERE {condition}"
        seqs = [seq for (seq,) in self.db.execute(f"SELECT seq {from_clause}", arguments)]
        return zip(seqs, self._query_records(from_clause, arguments, is_expanded=False), strict=True)

    def _query_run_records(self, condition: str, arguments: Iterable[object] = ()) -> Iterator[RunRecord]:
        seq_query = f"SELECT seq FROM runs JOIN records ON run = id WHERE {condition}"
        return self._query_records(f"FROM records WHERE seq IN ({seq_query}) ORDER BY seq", arguments)

    def iter_live_records(self) -> Iterator[RunRecord]:
        return self._query_run_records("ended IS NULL")

    def iter_live_session_records(self, session: str) -> Iterator[RunRecord]:
        """Yield the records of the runs in `session` that have work left, in write order."""
        anonymous_run_id = (
            session.removeprefix(ANONYMOUS_SESSION_PREFIX) if session.startswith(ANONYMOUS_SESSION_PREFIX) else None
        )
        # The unary plus keeps SQLite from scanning all open runs through the index on `ended`.
        return self._query_run_records("+ended IS NULL AND (session = ? OR id = ?)", (session, anonymous_run_id))

    def list_records(self, run: str) -> list[RunRecord]:
        return list(self.iter_records(run))

    def iter_records(self, run: str, offset: int = 0) -> Iterator[RunRecord]:
        return self._query_records("FROM records WHERE run = ? ORDER BY seq LIMIT -1 OFFSET ?", (run, offset))

    def get_cell(self, kind: str, owner: str, key: str) -> bytes | None:
        query = "SELECT crc, value FROM cells WHERE kind = ? AND owner = ? AND key = ?"
        try:
            rows = self.db.execute(query, (kind, owner, key)).fetchall()
        except sqlite3.DatabaseError as error:
            raise make_read_error(self.location, error) from None
        if kind != STATE_CELL:
            return self.read_verified(f"a cell of {kind}", *rows[0]) if rows else None
        if rows:
            crc, value = rows[0]
            if type(value) is bytes and crc in (
                (value_crc := crc32(value)) | state_keys.compute_key_checksum(owner.encode(), key.encode()),
                value_crc,
            ):
                return value
        elif not (self.quarantine_prefixes and state_keys.get_quarantine_prefix(owner) in self.quarantine_prefixes):
            return None
        raise JournalError(
            f"Journal {self.location} is corrupt: the {'value' if rows else 'key'} of the state fails its checksum. "
            f"Restore a backup, or reset the session with system.forget({owner!r})."
        )

    @cached_property
    def quarantine_prefixes(self) -> set[str]:
        """Identifies the sessions that have a state whose key was corrupt."""
        return state_keys.list_quarantine_prefixes(self.db)

    def list_cells(self, kind: str, owner: str) -> list[bytes]:
        rows = self.db.execute("SELECT crc, value FROM cells WHERE kind = ? AND owner = ?", (kind, owner))
        return [self.read_verified(f"a cell of {kind}", *row) for row in rows]

    def iter_cells(self, kind: str) -> Iterator[bytes]:
        rows = self.db.execute("SELECT crc, value FROM cells WHERE kind = ?", [kind])
        return (self.read_verified(f"a cell of {kind}", *row) for row in rows)

    def list_cell_keys(self, kind: str, after: tuple[str, str] | None, limit: int) -> list[tuple[str, str]]:
        query = "SELECT owner, key FROM cells WHERE kind = ? AND (owner, key) > (?, ?) ORDER BY owner, key LIMIT ?"
        return self.db.execute(query, (kind, *(after or ("", "")), limit)).fetchall()

    def list_cell_range(
        self, kind: str, start: tuple[str, str], end: tuple[str, str] | None, limit: int
    ) -> list[tuple[str, str, bytes]]:
        end_condition = "AND (owner, key) < (?, ?)" if end else ""
        rows = self.db.execute(
            f"SELECT owner, key, crc, value FROM cells WHERE kind = ? AND (owner, key) >= (?, ?) {end_condition} "
            "ORDER BY owner, key LIMIT ?",
            (kind, *start, *(end or ()), limit),
        )
        return [(owner, key, self.read_verified(f"a cell of {kind}", *row)) for owner, key, *row in rows]

    def find_past_states(
        self, session: str, run: str, offset: int, agents: Collection[str], stateful_addresses: Collection[str]
    ) -> dict[str, PastState]:
        history = StateHistory(self.db, self.iter_numbered_records)
        return history.find_past_states(session, run, offset, agents, stateful_addresses)

    def get_stateful_agents(self) -> set[str]:
        query = "SELECT DISTINCT key FROM cells WHERE kind = ? AND owner NOT GLOB ?"
        return {agent for (agent,) in self.db.execute(query, (STATE_CELL, ANONYMOUS_SESSION_PREFIX + "*"))}

    def list_runs(
        self, *, id: str | None = None, status: str | None = None, session: str | None = None,
        topic: str | None = None, before_row_id: int | None = None, limit: int | None = None, search: str | None = None,
        id_prefix: str | None = None,
    ) -> list[RunRow]:  # fmt: skip
        # SQLite uses a partial index only if the query repeats its condition.
        index_condition = _INDEX_CONDITION_BY_STATUS.get(status, f"AND {NON_DEFAULT_STATUS_FILTER}")
        filters = {
            "id = ?": id,
            "id >= ? AND id < ? || x'ff'": id_prefix,  # No byte of UTF-8 is 0xff.
            f"status = ? {index_condition}": status,
            "topic = ?": topic,
            "rowid < ?": before_row_id,
            _SEARCH_CONDITION: search and "%" + re.sub("([%_!])", r"!\1", search) + "%",
        }
        is_anonymous = session is not None and session.startswith(ANONYMOUS_SESSION_PREFIX)
        filters["(session = ? OR id = substr(?, 5))" if is_anonymous else "session = ?"] = session
        active_filters = {clause: value for clause, value in filters.items() if value is not None}
        values = [value for clause, value in active_filters.items() for _ in range(clause.count("?"))]
        rows = self.db.execute(
            "SELECT id, session, topic, status, started, ended, steps, tokens, rowid FROM runs "
            f"WHERE {' AND '.join(active_filters) or 1} ORDER BY rowid DESC LIMIT ?",
            (*values, -1 if limit is None else limit),
        )
        return [RunRow(run, get_session_name(run, session_name), *columns) for run, session_name, *columns in rows]

    def list_sessions(self, prefix: str, after: str, limit: int) -> list[SessionRow]:
        try:
            return list_named_sessions(self.db, prefix, after, limit)
        except sqlite3.DatabaseError as error:
            raise make_read_error(self.location, error) from None

    def list_dead_letters(
        self, limit: int | None = None, before_row_id: int | None = None, unhandled_only: bool = False,
        dead_letter_filter: DeadLetterFilter | None = None,
    ) -> list[DeadLetterRow]:  # fmt: skip
        rows = self.db.execute(
            f"SELECT run, time, failure, handled, rowid, {FAILURE_HEADER_SQL} FROM letters "
            f"WHERE rowid < ? {'AND handled = 0' * unhandled_only} ORDER BY rowid DESC",
            [sys.maxsize if before_row_id is None else before_row_id],
        )
        dead_letters = (
            DeadLetterRow(run, time, self._payloads.expand_failure(run, failure), bool(handled), row_id)
            for run, time, failure, handled, row_id, header in rows
            if dead_letter_filter is None or dead_letter_filter.matches_failure(time, header)
        )
        return take_page(islice(dead_letters, limit), measure_row)[0]

    def group_dead_letters(self) -> list[DeadLetterGroupRow]:
        return group_dead_letters(self.db)

    def scan_dead_letters(
        self, dead_letter_filter: DeadLetterFilter, after_row_id: int, limit: int | None
    ) -> list[DeadLetterKey]:
        try:
            return scan_dead_letters(self.db, dead_letter_filter, after_row_id, limit)
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            raise make_read_error(self.location, error) from None

    def count_unhandled_dead_letters(self) -> int:
        return int(self.db.execute("SELECT count(*) FROM letters WHERE handled = 0").fetchall()[0][0])

    def read_page(self, cursor: tuple[int, int] | None, size: int) -> tuple[list[RunRecord], tuple[int, int] | None]:
        max_seq_query = "SELECT coalesce(max(seq), 0) FROM records"
        after_seq, end_seq = cursor or (0, self.db.execute(max_seq_query).fetchall()[0][0])
        from_clause = "FROM records WHERE seq > ? AND seq <= ? ORDER BY seq LIMIT ?"
        seqs = self.db.execute(f"SELECT seq {from_clause}", (after_seq, end_seq, size)).fetchall()
        records, is_full = take_page(self._query_records(from_clause, (after_seq, end_seq, size)), measure_record)
        return records, (seqs[len(records) - 1][0], end_seq) if is_full or len(seqs) == size else None
