"""A temporary SQLite database with the state that a remote log describes, and snapshots of its rows."""

import contextlib
import sqlite3
import tempfile
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import msgspec

from raybus.actors.errors import JournalUnavailable
from raybus.actors.journal.sqlite.pages import PageScrubber
from raybus.actors.journal.sqlite.schema import open_for_writing
from raybus.actors.journal.sqlite.snapshot import SqliteSnapshot, fetch_encoded_rows
from raybus.actors.journal.sqlite.writer import SqliteJournal

_decode_chunk = msgspec.msgpack.Decoder(tuple[str, list[str], list[list[Any]]]).decode
_encode = msgspec.msgpack.Encoder().encode


def _make_view_error(location: object, error: Exception) -> JournalUnavailable:
    return JournalUnavailable(
        f"Cannot write the local view of journal {location}: {error}. Free some space in the temporary directory, "
        "or choose another with TMPDIR."
    )


@contextlib.contextmanager
def translate_view_errors(location: object) -> Iterator[None]:
    """Convert an I/O error in the block to `JournalUnavailable` for the journal at `location`."""
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        raise _make_view_error(location, error) from None


class MaterializedView:
    """The local database of the journal at `location`, accessed through `journal`.

    Its files are unlinked as soon as they are open, so even `kill -9` leaves nothing on disk.
    """

    def __init__(self, location: object) -> None:
        with tempfile.TemporaryDirectory(prefix="raybus-", ignore_cleanup_errors=True) as directory:
            path = Path(directory) / "view.db"
            self._db = open_for_writing(path, is_durable=False)
            self._snapshot_connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            tables = self._snapshot_connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
            self._backup_connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._backup_connection.execute("SELECT count(*) FROM sqlite_master").fetchall()  # Opens the WAL.
            scrubber = PageScrubber(self._db, path)
        self.journal = SqliteJournal(self._db, location, scrubber=scrubber, make_io_error=_make_view_error)
        self._table_names: list[str] = [name for (name,) in tables]

    def get_size_bytes(self) -> int:
        """Return the size of the pages in use."""
        page_count, free_page_count, page_size = (
            self._db.execute(f"PRAGMA {name}").fetchall()[0][0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        return int((page_count - free_page_count) * page_size)

    def open_backup_snapshot(self) -> SqliteSnapshot:
        """Implement `Journal.open_snapshot`. It is independent of the snapshots that are written to the log."""
        return SqliteSnapshot(self._backup_connection, self.journal.location, self._backup_connection.rollback)

    def begin_snapshot(self) -> None:
        """Open a read transaction, so that `iter_snapshot_chunks` sees no later write until `end_snapshot`."""
        self._snapshot_connection.execute("BEGIN")
        self._snapshot_connection.execute("SELECT count(*) FROM sqlite_master").fetchall()

    def end_snapshot(self) -> None:
        """End the read transaction of `begin_snapshot`."""
        self._snapshot_connection.rollback()

    def iter_snapshot_chunks(self, get_chunk_bytes: Callable[[], int]) -> Generator[bytes, None, None]:
        """Yield all rows in encoded chunks. `get_chunk_bytes` is called for the approximate size of each."""
        for table in self._table_names:
            cursor = self._snapshot_connection.execute(f"SELECT rowid AS _rowid_, * FROM {table} ORDER BY rowid")
            try:
                columns = [column[0] for column in cursor.description]
                while rows := fetch_encoded_rows(cursor, get_chunk_bytes()):
                    yield _encode((table, columns, rows))
            finally:
                cursor.close()

    def load_snapshot_chunk(self, chunk: bytes) -> None:
        """Insert and commit the rows of a chunk from `iter_snapshot_chunks`."""
        table, columns, rows = _decode_chunk(chunk)
        if not all(name.isidentifier() for name in (table, *columns)):
            raise msgspec.ValidationError("a snapshot has a table or column name that is not an identifier")
        self._db.execute("BEGIN")
        self._db.executemany(f"INSERT INTO {table} ({', '.join(columns)}) VALUES (?{', ?' * (len(columns) - 1)})", rows)
        self._db.execute("COMMIT")

    async def close(self) -> None:
        """Close the database, which frees its disk space."""
        self._snapshot_connection.close()
        self._backup_connection.close()
        await self.journal.close()
