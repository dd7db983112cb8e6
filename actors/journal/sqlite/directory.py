"""A SQLite journal in a directory: its lock, its format upgrade, and one database file for each shard."""

import os
import re
import shutil
import socket
import sqlite3
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from raybus.actors.errors import JournalError, JournalUnavailable
from raybus.actors.journal.interface import FORMAT_VERSION, UpgradeCheck, make_corruption_error
from raybus.actors.journal.location import describe_owner, log_resharding, log_upgrade, make_locked_error
from raybus.actors.journal.sqlite import manifest
from raybus.actors.journal.sqlite.blob_tables import CREATE_BLOB_TABLES
from raybus.actors.journal.sqlite.checkpointer import Checkpointer
from raybus.actors.journal.sqlite.commit_marker import CommitMarker, check_last_commit
from raybus.actors.journal.sqlite.reader import SqliteReader
from raybus.actors.journal.sqlite.resharding import copy_to_shards
from raybus.actors.journal.sqlite.schema import check_database, make_read_error, open_for_reading, open_for_writing
from raybus.actors.journal.sqlite.state_keys import quarantine_corrupt_keys
from raybus.actors.journal.sqlite.writer import SqliteJournal

LOCK_FILE_NAME = "system.lock"
_OWNER_FILE_NAME = "holder"
_SHARD_LOCK_TIMEOUT_SECONDS = 60
"""How long a broker waits for the previous broker of its shard to exit."""


def get_shard_path(directory: str, shard: int, shard_count: int) -> Path:
    """Return the path of a shard's database."""
    return Path(directory) / f"shard-{shard}-of-{shard_count}.db"


def list_shard_paths(directory: str) -> list[Path]:
    """Return the databases in `directory` in shard order, if any. Raise `JournalError` if one is missing."""
    stored_manifest = manifest.read_manifest(Path(directory))
    shard_count = (stored_manifest and stored_manifest.shards) or 0
    return [_require_shard_file(get_shard_path(directory, shard, shard_count)) for shard in range(shard_count)]


def _require_shard_file(shard_path: Path) -> Path:
    if not shard_path.is_file() or not shard_path.stat().st_size:
        raise make_corruption_error(shard_path.parent, f"{shard_path.name} is missing or empty")
    return shard_path


def _make_unwritable_error(directory: object, cause: object) -> JournalError:
    return JournalError(
        f"Journal {directory} cannot be written: {cause}. Fix its permissions or free some space, or choose "
        "another directory with journal= or RAYBUS_JOURNAL."
    )


def create_directory_lock(directory: Path) -> BaseFileLock:
    """Return the unacquired lock that excludes other systems from `directory`."""
    return FileLock(directory / LOCK_FILE_NAME, mode=0o600, thread_local=False)


@contextmanager
def lock_directory(
    location: str, app: str, shard_count: int, check_upgrade: UpgradeCheck | None = None
) -> Iterator[None]:
    """Lock a journal directory for the block, after validating it, upgrading its format and resharding it."""
    directory = Path(location)
    lock = create_directory_lock(directory)
    owner_path = directory / _OWNER_FILE_NAME
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        owner = owner_path.read_text(errors="replace") if owner_path.exists() else "another system"
        raise make_locked_error(directory, owner, app) from None
    except (FileExistsError, NotADirectoryError):
        raise JournalError(
            f"journal={location!r} is a file or is under one; expected a directory. Move the file, or choose another "
            "directory with journal= or RAYBUS_JOURNAL."
        ) from None
    except OSError as error:
        raise _make_unwritable_error(directory, error.strerror) from None
    try:
        try:
            stored_shard_count = _validate_directory(directory, app)
            owner_path.touch(mode=0o600)
            owner_path.write_text(describe_owner(app), errors="replace")
            _upgrade_format(directory, check_upgrade)
            _ensure_shard_count(directory, app, stored_shard_count, shard_count)
        except (OSError, sqlite3.OperationalError) as error:
            raise _make_unwritable_error(directory, getattr(error, "strerror", error)) from None
        yield
    finally:
        lock.release()


def _validate_directory(directory: Path, app: str) -> int:
    """Return the stored shard count. Raise `JournalError` unless `app` can resume from the journal."""
    stored_manifest = manifest.read_manifest(directory)
    if stored_manifest and stored_manifest.app != app:
        raise JournalError(
            f"Journal {directory} belongs to the app {stored_manifest.app!r}, not to {app!r}. Give each app its own "
            "directory with journal= or RAYBUS_JOURNAL. If you have renamed the app, change its name in "
            f"{directory / manifest.MANIFEST_FILE_NAME}."
        )
    shard_paths = list_shard_paths(str(directory))
    for path in shard_paths:
        if not os.access(path, os.R_OK | os.W_OK):
            raise _make_unwritable_error(directory, f"no permission for {path.name}")
        with closing(open_for_reading(path)) as db:
            if not check_database(db, path):
                raise make_corruption_error(path, "it has no tables")
            check_last_commit(db, path)
            deque(SqliteReader(db, path).iter_live_records(), maxlen=0)
    return len(shard_paths)


def _upgrade_format(directory: Path, check_upgrade: UpgradeCheck | None) -> None:
    """Upgrade to `FORMAT_VERSION`. Replacing the manifest is the commit; each broker then marks its own shard."""
    stored_manifest = manifest.read_manifest(directory)
    if stored_manifest is None or stored_manifest.format == FORMAT_VERSION:
        return
    if check_upgrade is not None:
        for shard, shard_path in enumerate(list_shard_paths(str(directory))):
            with ExitStack() as stack:
                stack.callback(_lock_shard(shard_path).release)
                db = stack.enter_context(closing(_open_verified(shard_path)))
                check_upgrade(shard, SqliteJournal(db, shard_path))
    log_upgrade(directory, stored_manifest.format)
    manifest.write_manifest(directory, stored_manifest.app, stored_manifest.shards)


def _ensure_shard_count(directory: Path, app: str, stored_shard_count: int, shard_count: int) -> None:
    """Reshard if the counts differ. The old files are valid until the manifest is replaced, and the new ones after."""
    if not stored_shard_count:
        manifest.write_manifest(directory, app, None)
    _delete_obsolete_shards(directory, stored_shard_count)
    if stored_shard_count == shard_count:
        return
    if stored_shard_count:
        log_resharding(directory, stored_shard_count, shard_count)
    try:
        with ExitStack() as stack:
            sources, targets = [], []
            for shard in range(stored_shard_count):
                shard_path = get_shard_path(str(directory), shard, stored_shard_count)
                stack.callback(_lock_shard(shard_path).release)
                sources.append(SqliteReader(stack.enter_context(closing(_open_verified(shard_path))), shard_path))
            for shard in range(shard_count):
                shard_path = get_shard_path(str(directory), shard, shard_count)
                shard_path.touch(mode=0o600)
                targets.append(SqliteReader(stack.enter_context(closing(open_for_writing(shard_path))), shard_path))
            copy_to_shards(sources, targets)
    except BaseException:
        _delete_obsolete_shards(directory, stored_shard_count)
        raise
    manifest.write_manifest(directory, app, shard_count)
    _delete_obsolete_shards(directory, shard_count)


def _delete_obsolete_shards(directory: Path, shard_count: int) -> None:
    for path in directory.iterdir():
        name_match = re.fullmatch(r"shard-\d+-of-(\d+)\.(lock|commit|large|db|db-wal|db-shm|db-journal)", path.name)
        if name_match and int(name_match[1]) != shard_count:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def _open_verified(shard_path: Path) -> sqlite3.Connection:
    """Open a locked shard for writing, and quarantine the states whose keys are corrupt."""
    db = open_for_writing(shard_path)
    try:
        quarantine_corrupt_keys(db, shard_path)
    except sqlite3.DatabaseError as error:
        db.close()
        raise make_read_error(shard_path, error) from None
    return db


def _lock_shard(shard_path: Path) -> BaseFileLock:
    """Acquire a shard's lock, blocking until the previous broker has released it."""
    # SQLite's locks are released when any descriptor of the database closes, so this lock is a separate file.
    lock = FileLock(shard_path.with_suffix(".lock"), mode=0o600, thread_local=False)
    try:
        lock.acquire(timeout=_SHARD_LOCK_TIMEOUT_SECONDS)
    except Timeout:
        raise JournalError(
            f"Journal {shard_path} is still locked by a broker of an earlier start. Stop that process."
        ) from None
    return lock


def is_locked(directory: Path) -> bool:
    """Return whether a running system has locked `directory`."""
    try:
        with FileLock(directory / LOCK_FILE_NAME, mode=0o600, blocking=False):
            return False
    except OSError as error:
        return isinstance(error, Timeout)


def is_locked_locally(directory: Path) -> bool:
    """Return whether a broker on this host has `directory` open. Only then can its WAL be read concurrently."""
    if not (any(directory.glob("shard-0-of-*.db-wal")) and is_locked(directory)):
        return False
    return (directory / _OWNER_FILE_NAME).read_text(errors="replace").endswith(f" on {socket.gethostname()}")


def open_directory_shard(directory: str, shard: int, shard_count: int) -> SqliteJournal:
    """Open one shard of a locked directory, blocking until its previous broker has released it.

    Raises `JournalUnavailable` if the shard cannot be written, and `JournalError` if it is corrupt or stays locked.
    """
    shard_path = get_shard_path(directory, shard, shard_count)
    try:
        with ExitStack() as stack:
            lock = _lock_shard(_require_shard_file(shard_path))
            stack.callback(lock.release)
            with closing(open_for_reading(shard_path)) as db:  # Closing a writable connection would delete the WAL.
                check_last_commit(db, shard_path)
            db = stack.enter_context(closing(_open_verified(shard_path)))
            db.executescript(CREATE_BLOB_TABLES)
            if db.execute("PRAGMA user_version").fetchall() != [(FORMAT_VERSION,)]:
                db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            marker = CommitMarker(db, shard_path)
            checkpointer = stack.enter_context(closing(Checkpointer(db, shard_path)))
            journal = SqliteJournal(
                db, shard_path, release_lock=lock.release, commit_marker=marker, checkpointer=checkpointer
            )
            stack.pop_all()
            return journal
    except (OSError, sqlite3.OperationalError) as error:
        raise JournalUnavailable(str(_make_unwritable_error(shard_path, error))) from None
