"""The SQLite journal's tables, and the functions that open and check its database."""

import sqlite3
from pathlib import Path

from raybus.actors.errors import JournalError, JournalUnavailable
from raybus.actors.journal.interface import FORMAT_VERSION, check_format, make_corruption_error
from raybus.actors.journal.sqlite.blob_tables import CREATE_BLOB_TABLES

_APPLICATION_ID = 0x52425553

NON_DEFAULT_STATUS_FILTER = "status <> 'running' AND status <> 'done'"
"""Selects the runs that are indexed by status. The others, which are nearly all, add no index entry."""
BLOB_RECORD_FILTER = "typeof(data) = 'integer'"
"""Selects the records whose data is in the blob store."""

_CREATE_TABLES = f"""
BEGIN;
CREATE TABLE records (seq INTEGER PRIMARY KEY, run TEXT NOT NULL, crc INTEGER NOT NULL, data BLOB NOT NULL);
CREATE INDEX records_by_run ON records (run);
CREATE INDEX records_annexed ON records (run) WHERE {BLOB_RECORD_FILTER};
CREATE TABLE runs (
    id TEXT NOT NULL UNIQUE, session TEXT, topic TEXT NOT NULL, status TEXT NOT NULL DEFAULT 'running',
    started REAL NOT NULL, ended REAL, steps INTEGER NOT NULL DEFAULT 0, tokens INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX runs_by_end ON runs (ended);
CREATE INDEX runs_by_session ON runs (session) WHERE session IS NOT NULL;
CREATE INDEX runs_by_trouble ON runs (status) WHERE {NON_DEFAULT_STATUS_FILTER};
CREATE TABLE letters (
    run TEXT NOT NULL, id INTEGER NOT NULL, time REAL NOT NULL, handled INTEGER NOT NULL DEFAULT 0,
    failure BLOB NOT NULL, UNIQUE (run, id)
);
CREATE INDEX letters_unhandled ON letters (handled) WHERE handled = 0;
CREATE TABLE cells (
    kind TEXT NOT NULL, owner TEXT NOT NULL, key TEXT NOT NULL, time REAL NOT NULL,
    crc INTEGER NOT NULL, value BLOB NOT NULL, UNIQUE (kind, owner, key)
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


def make_read_error(location: object, cause: object) -> JournalError:
    """Return the error for a failed read. A full disk or a lock can fail a read too, which is not corruption."""
    if isinstance(cause, sqlite3.OperationalError) and cause.sqlite_errorcode != sqlite3.SQLITE_ERROR:
        return JournalUnavailable(
            f"Cannot read journal {location}: {cause}. Check free disk space and file permissions."
        )
    return make_corruption_error(location, cause)


def check_database(db: sqlite3.Connection, location: object) -> bool:
    """Return whether `db` contains a journal. Raise `JournalError` unless it is empty or a readable journal."""
    try:
        (application_id,), (version,), (table_count,) = (
            db.execute(query).fetchone()
            for query in (
                "PRAGMA application_id",
                "PRAGMA user_version",
                "SELECT count(*) FROM sqlite_master",
            )
        )
    except sqlite3.DatabaseError as error:
        raise make_read_error(location, error) from None
    if table_count and application_id != _APPLICATION_ID:
        raise make_corruption_error(location, "it is another program's database")
    check_format(version, location)
    return bool(table_count)


def open_for_reading(path: Path) -> sqlite3.Connection:
    """Open the database at `path` read-only."""
    # SQLite creates a WAL and its index even to read. A database without a WAL is complete and has no writer.
    is_immutable = int(not path.with_name(f"{path.name}-wal").exists())
    return sqlite3.connect(
        f"{path.absolute().as_uri()}?mode=ro&immutable={is_immutable}", uri=True, check_same_thread=False
    )


def open_for_writing(path: Path | str, *, is_durable: bool = True) -> sqlite3.Connection:
    """Open the database at `path`, creating its tables if it is empty. Without `is_durable`, commits skip `fsync`."""
    db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    try:
        has_tables = check_database(db, path)
        db.execute(f"PRAGMA synchronous = {'FULL' if is_durable else 'OFF'}")
        if not has_tables:
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")  # This has no effect once the mode is WAL.
        db.executescript(f"""
            PRAGMA journal_mode = WAL;
            PRAGMA fullfsync = ON;
            PRAGMA secure_delete = FAST;
            PRAGMA cache_size = -16384;
            PRAGMA journal_size_limit = {32 * 2**20};
        """)
        if not has_tables:
            db.executescript(_CREATE_TABLES)
            db.executescript(CREATE_BLOB_TABLES)
    except BaseException:
        db.close()
        raise
    return db
