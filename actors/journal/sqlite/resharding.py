"""Copies a journal's rows to a different number of shards."""

import heapq
import sqlite3
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import msgspec

from raybus.actors.journal.interface import RATE_CELL, USAGE_LEDGER_CELLS
from raybus.actors.journal.sqlite.blob_tables import BlobTables
from raybus.actors.journal.sqlite.reader import SqliteReader
from raybus.actors.journal.sqlite.schema import make_read_error
from raybus.actors.journal.usage_ledger import add_origin
from raybus.actors.protocol.records import StoredStruct
from raybus.actors.sharding import get_session_name, get_shard


class _RecordHeader(StoredStruct):
    """The fields that every record begins with."""

    tag: int
    run: str
    time: float


_decode_header = msgspec.msgpack.Decoder(_RecordHeader).decode

# Each row starts with its time, its run and its run's session. The columns to copy follow.
_RECORDS_TABLE = "records (run, crc, data)"
_RUN_TABLE_QUERIES = {
    "runs (id, session, topic, status, started, ended, steps, tokens)": (
        "SELECT started, id, session, id, session, topic, status, started, ended, steps, tokens "
        "FROM runs ORDER BY rowid"
    ),
    _RECORDS_TABLE: (
        "SELECT NULL, run, session, run, crc, data FROM records LEFT JOIN runs ON runs.id = run ORDER BY seq"
    ),
    "letters (run, id, time, handled, failure)": (
        "SELECT time, run, session, run, letters.id, time, handled, failure "
        "FROM letters LEFT JOIN runs ON runs.id = run ORDER BY letters.rowid"
    ),
}
_SELECT_CELLS = "SELECT time, kind, owner, key, crc, value FROM cells"
_CELLS_QUERY = f"{_SELECT_CELLS} WHERE kind NOT IN {USAGE_LEDGER_CELLS} ORDER BY time"
_LEDGER_QUERY = f"{_SELECT_CELLS} WHERE kind IN {USAGE_LEDGER_CELLS}"


def _iter_rows(source: SqliteReader, query: str) -> Iterator[tuple[Any, ...]]:
    try:
        for row in source.db.execute(query):
            if row[0] is None:
                data = source.read_verified("a record", *row[-2:])
                row = (_decode_header(data).time, *row[1:-1], data)
            yield row
    except (sqlite3.DatabaseError, msgspec.DecodeError, UnicodeDecodeError, TypeError) as error:
        raise make_read_error(source.location, error) from None


def _merge_rows(sources: Sequence[SqliteReader], query: str) -> Iterator[tuple[Any, ...]]:
    """Merge the rows of `sources` by time. Each source keeps its own order, even where its clock went backwards."""
    return heapq.merge(*(_iter_rows(source, query) for source in sources), key=itemgetter(0))


def copy_to_shards(sources: Sequence[SqliteReader], targets: Sequence[SqliteReader]) -> None:
    """Copy each row of `sources` to its shard among the empty `targets`, and commit. `sources` are not modified."""
    shard_count = len(targets)
    for target in targets:
        target.db.execute("BEGIN IMMEDIATE")
    for table, query in _RUN_TABLE_QUERIES.items():
        insert = f"INSERT INTO {table} VALUES (?{', ?' * table.count(',')})"
        for _, run, session, *row in _merge_rows(sources, query):
            target = targets[get_shard(get_session_name(run, session), shard_count)]
            if table == _RECORDS_TABLE and target.blob_store:
                row[-1] = target.blob_store.put(row[-1])
            target.db.execute(insert, row)
    for time, kind, owner, key, *crc_and_value in _merge_rows(sources, _CELLS_QUERY):
        # Shard 0 owns the rate cells. A cell without an owner is copied to every shard, and the oldest version wins.
        for target in (
            targets[:1] if kind == RATE_CELL else [targets[get_shard(owner, shard_count)]] if owner else targets
        ):
            insert = "INSERT OR IGNORE INTO cells VALUES (?, ?, ?, ?, ?, ?)"
            target.db.execute(insert, (kind, owner, key, time, *crc_and_value))
    for source_shard, source in enumerate(sources):
        for time, kind, tenant, key, *crc_and_value in _iter_rows(source, _LEDGER_QUERY):
            row = [kind, tenant, add_origin(key, source_shard), time, *crc_and_value]
            targets[get_shard(tenant, shard_count)].db.execute("INSERT INTO cells VALUES (?, ?, ?, ?, ?, ?)", row)
    target_tables = [BlobTables(target.db, target.location, target.blob_store) for target in targets]
    for source in sources:
        BlobTables(source.db, source.location, source.blob_store).copy_to_shards(target_tables)
    for target in targets:
        if target.blob_store:
            target.blob_store.sync()
        target.db.execute("COMMIT")
