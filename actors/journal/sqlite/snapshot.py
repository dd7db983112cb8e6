"""Reads a fixed version of a shard in bounded chunks, and writes those chunks to a new shard.

Neither side knows the tables or the files' names, so both work for any schema.
"""

import os
import sqlite3
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from raybus.actors.errors import JournalError
from raybus.actors.journal.sqlite.commit_marker import reset_marker
from raybus.actors.journal.sqlite.manifest import fsync_directory
from raybus.actors.journal.sqlite.schema import make_read_error, open_for_writing

CHUNK_BYTES = 2**19
"""The approximate size of a chunk, which bounds the delay to turns."""
_MAX_FILE_CHUNK_BYTES = 2 * CHUNK_BYTES


class _SchemaChunk(msgspec.Struct, array_like=True, tag=True):
    statements_by_name: dict[str, str]


class _RowsChunk(msgspec.Struct, array_like=True, tag=True):
    table: str
    columns: list[str]
    rows: list[Any]


class _FileChunk(msgspec.Struct, array_like=True, tag=True):
    """Bytes to append to the file `name`, in the directory that has the shard's name and `directory_suffix`."""

    directory_suffix: str
    name: str
    data: bytes


_encode = msgspec.msgpack.Encoder().encode
_decode_chunk = msgspec.msgpack.Decoder(_SchemaChunk | _RowsChunk | _FileChunk).decode


def fetch_encoded_rows(cursor: sqlite3.Cursor, remaining_bytes: int) -> list[msgspec.Raw]:
    """Return the next rows of `cursor` as msgpack, up to the one that reaches `remaining_bytes` in total."""
    rows = []
    for row in cursor:
        data = _encode(row)
        rows.append(msgspec.Raw(data))
        remaining_bytes -= len(data)
        if remaining_bytes <= 0:
            break
    return rows


class SqliteSnapshot:
    """Implements `JournalSnapshot` by a read transaction on `db`, which `on_close` must end.

    If `location` is a `Path`, the shard's files are included, and none may be deleted until `close`.
    """

    def __init__(self, db: sqlite3.Connection, location: object, on_close: Callable[[], object]) -> None:
        self._db = db
        self._location = location
        self._on_close = on_close
        db.execute("BEGIN")
        self._schema = db.execute("SELECT type, name, sql FROM sqlite_master WHERE name NOT GLOB 'sqlite_*'").fetchall()
        self._chunks = self._iter_chunks()

    def read_chunk(self) -> bytes | None:
        try:
            chunk = next(self._chunks, None)
        except (sqlite3.DatabaseError, OSError) as error:
            # Not `JournalUnavailable`, which would stop the broker.
            raise JournalError(str(make_read_error(self._location, error))) from None
        return None if chunk is None else _encode(chunk)

    def _iter_chunks(self) -> Generator[object, None, None]:
        yield _SchemaChunk({name: statement for _, name, statement in self._schema})
        for table in [name for kind, name, _ in self._schema if kind == "table"]:
            with closing(self._db.execute(f"SELECT rowid AS _rowid_, * FROM {table} ORDER BY rowid")) as cursor:
                columns = [column[0] for column in cursor.description]
                while rows := fetch_encoded_rows(cursor, CHUNK_BYTES):
                    yield _RowsChunk(table, columns, rows)
        if isinstance(self._location, Path):
            yield from _iter_file_chunks(self._location)

    def close(self) -> None:
        self._chunks.close()
        self._on_close()


def _iter_file_chunks(shard_path: Path) -> Iterator[_FileChunk]:
    """A file that is newer than the snapshot has no row in it, so the copy's first start deletes it."""
    for directory in filter(Path.is_dir, shard_path.parent.glob(f"{shard_path.stem}.*")):
        for name in os.listdir(directory):
            try:
                file = (directory / name).open("rb")
            except FileNotFoundError:
                continue
            with file:
                while data := file.read(_MAX_FILE_CHUNK_BYTES):
                    yield _FileChunk(directory.suffix, name, data)


class SnapshotWriter:
    """Creates the shard `shard_path` from the chunks of a `SqliteSnapshot`. Raises `OSError` and `sqlite3.Error`."""

    def __init__(self, shard_path: Path) -> None:
        self._shard_path = shard_path
        self._file_paths: set[Path] = set()
        shard_path.touch(mode=0o600)
        reset_marker(shard_path)
        self._db = open_for_writing(shard_path, is_durable=False)

    def write_chunk(self, data: bytes) -> None:
        """Apply the next chunk."""
        db, chunk = self._db, _decode_chunk(data)
        if isinstance(chunk, _SchemaChunk):
            existing_names = {name for (name,) in db.execute("SELECT name FROM sqlite_master")}
            for name, statement in chunk.statements_by_name.items():
                if name not in existing_names:
                    db.execute(statement)
        elif isinstance(chunk, _RowsChunk):
            placeholders = ", ".join("?" * len(chunk.columns))
            db.execute("BEGIN")
            db.executemany(
                f"INSERT INTO {chunk.table} ({', '.join(chunk.columns)}) VALUES ({placeholders})", chunk.rows
            )
            db.execute("COMMIT")
        else:
            path = self._shard_path.with_suffix(chunk.directory_suffix) / Path(chunk.name).name
            path.parent.mkdir(mode=0o700, exist_ok=True)
            path.touch(mode=0o600)
            with path.open("ab") as file:
                file.write(chunk.data)
            self._file_paths.add(path)

    def finish(self) -> None:
        """Close the shard, and make its files durable."""
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()  # `close` would ignore a full disk.
        self.close()
        for path in (self._shard_path, *self._file_paths):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        for directory in {path.parent for path in self._file_paths}:
            fsync_directory(directory)

    def close(self) -> None:
        """Close the database."""
        self._db.close()
