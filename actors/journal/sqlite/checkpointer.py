"""Copies a shard's write-ahead log (WAL) to its database on a thread. SQLite's own checkpoints would block the broker.

The WAL's layout is that of https://sqlite.org/fileformat2.html.
"""

import os
import sqlite3
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from raybus.actors.journal.sqlite.commit_marker import get_wal_path
from raybus.actors.journal.sqlite.pages import FRAME_HEADER_BYTES, WAL_HEADER_BYTES, read_at

CHECKPOINT_FRAME_COUNT = 2_000
_BACKGROUND_PASS_COUNT = 2
"""Each pass copies the frames that were committed during the previous one, and so takes a fraction of its time."""
_SALT_BYTES = 8
_HEADER_SALT_OFFSET, _FRAME_SALT_OFFSET = 16, 8


def _copy_frames(db: sqlite3.Connection) -> None:
    with suppress(sqlite3.OperationalError):  # As after a failed automatic checkpoint, the frames stay in the WAL.
        db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()


class Checkpointer:
    """Replaces the automatic checkpoints of `db`, the only writer of the database at `shard_path`.

    A pass starts only after a commit that followed the previous pass. The WAL then cannot be restarted while a pass
    begins, which could corrupt it before SQLite 3.51.3 (https://sqlite.org/wal.html#walresetbug).
    """

    def __init__(self, db: sqlite3.Connection, shard_path: Path) -> None:
        self._db = db
        self._shard_path = shard_path
        db.execute("PRAGMA wal_autocheckpoint = 0")
        frame_bytes = FRAME_HEADER_BYTES + db.execute("PRAGMA page_size").fetchall()[0][0]
        self._last_salt_offset = WAL_HEADER_BYTES + (CHECKPOINT_FRAME_COUNT - 1) * frame_bytes + _FRAME_SALT_OFFSET
        with ExitStack() as stack:
            self._wal = stack.enter_context(get_wal_path(shard_path).open("rb")).fileno()
            self._database = stack.enter_context(shard_path.open("r+b")).fileno()
            self._files = stack.pop_all()
        self._executor = ThreadPoolExecutor(1, "raybus-checkpoint")
        self._background_pass: Future[None] | None = None
        self._pass_count = 0

    def before_commit(self) -> None:
        """Collect a background pass that has ended. Raises `OSError` if it could not sync the database."""
        if self._background_pass is not None and self._background_pass.done():
            self.wait_until_idle()

    def after_commit(self) -> None:
        """After a commit that has added frames, start the next pass if the WAL is full.

        The last pass blocks, because the WAL is restarted only if no commit has happened during that pass.
        """
        if self._background_pass is not None:
            return
        salt = read_at(self._wal, _HEADER_SALT_OFFSET, _SALT_BYTES)  # Each restart changes it.
        if read_at(self._wal, self._last_salt_offset, _SALT_BYTES) != salt:
            self._pass_count = 0
        elif self._pass_count < _BACKGROUND_PASS_COUNT:
            self._pass_count += 1
            self._background_pass = self._executor.submit(self._run_background_pass)
        else:
            self._pass_count = 0
            _copy_frames(self._db)

    def _run_background_pass(self) -> None:
        with suppress(sqlite3.OperationalError), closing(sqlite3.connect(self._shard_path)) as db:
            db.execute("PRAGMA fullfsync = ON")
            _copy_frames(db)
        os.fsync(self._database)  # If there have been further commits, SQLite leaves this to the last pass.

    def wait_until_idle(self) -> None:
        """Block until the background pass has ended. Raises as `before_commit` does."""
        background_pass, self._background_pass = self._background_pass, None
        if background_pass is not None:
            background_pass.result()

    def close(self) -> None:
        """Close `db`, and only then the files: closing any descriptor of a database drops the process's locks on it."""
        self._executor.shutdown()
        self._db.close()
        self._files.close()
