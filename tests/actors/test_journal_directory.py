"""A journal directory that cannot be resumed is rejected unmodified, before Ray starts."""

import json
import os
import sqlite3
from contextlib import closing

import pytest

from raybus import App, JournalError, JournalUnavailable
from raybus.actors.journal.sqlite.directory import lock_directory
from raybus.actors.journal.sqlite.schema import check_database
from tests.apps.bank import Clerk, Keeper, Receipt, build_bank_app
from tests.support.journals import dump_journals, execute_sql, make_started_record, make_state_record, open_shards

SHARD_FILE_NAME = "shard-1-of-2.db"


@pytest.fixture
async def directory(tmp_path):
    async with open_shards(str(tmp_path / "journal"), 2) as journals:
        journals[1].write([make_started_record(f"r{n}", payload=bytes(1000)) for n in range(100)])
        await journals[1].sync()
    return tmp_path / "journal"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.suffix in (".db", ".json")}


def edit_manifest(directory, **changes):
    path = directory / "journal.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


async def assert_start_fails(app, journal, expected_error):
    with pytest.raises(JournalError, match=expected_error):
        async with app.start(journal):
            pass


CORRUPTIONS = {
    "garbage": (lambda directory: (directory / SHARD_FILE_NAME).write_bytes(b"garbage" * 1000), "corrupt.*backup"),
    "truncated": (lambda directory: os.truncate(directory / SHARD_FILE_NAME, 50_000), "corrupt.*backup"),
    "emptied": (
        lambda directory: os.truncate(directory / SHARD_FILE_NAME, 0),
        f"{SHARD_FILE_NAME} is missing or empty",
    ),
    "missing": (lambda directory: (directory / SHARD_FILE_NAME).unlink(), f"{SHARD_FILE_NAME} is missing"),
    "bad record": (
        lambda directory: execute_sql(directory / SHARD_FILE_NAME, "UPDATE records SET data = x'c1' WHERE seq = 7"),
        "corrupt",
    ),
    "foreign": (
        lambda directory: execute_sql(directory / SHARD_FILE_NAME, "PRAGMA application_id = 1"),
        "another program's database",
    ),
    "newer shard": (
        lambda directory: execute_sql(directory / SHARD_FILE_NAME, "PRAGMA user_version = 99"),
        "format 99.*Upgrade",
    ),
    "newer manifest": (lambda directory: edit_manifest(directory, format=99, shards="many"), "format 99.*Upgrade"),
    "no manifest": (lambda directory: (directory / "journal.json").unlink(), "journal.json is missing"),
    "bad manifest": (
        lambda directory: (directory / "journal.json").write_bytes(b"\xff{"),
        "journal.json cannot be parsed",
    ),
    "wrong count": (lambda directory: edit_manifest(directory, shards=3), "shard-0-of-3.db is missing"),
    "no count": (lambda directory: edit_manifest(directory, shards=0), "shards=0"),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
async def test_corrupt_directory_is_rejected_and_unmodified(directory, corruption):
    corrupt_directory, expected_error = CORRUPTIONS[corruption]
    corrupt_directory(directory)
    expected = read_files(directory)
    await assert_start_fails(build_bank_app(shards=4), directory, expected_error)
    assert read_files(directory) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_other_app_is_rejected_until_manifest_has_its_name(directory, encoding):
    await assert_start_fails(
        App("shop", Clerk, Keeper, outputs=[Receipt]), directory, "belongs to the app 'bank', not to 'shop'"
    )
    path = directory / "journal.json"
    path.write_text("\n" + path.read_text().replace("bank", "shop"), encoding=encoding, newline="\r\n")
    async with open_shards(str(directory), 2, "shop") as journals:
        assert len(journals[1].list_runs()) == 100


@pytest.mark.parametrize("relative_path", ["", "journal"])
async def test_file_instead_of_directory_is_rejected(tmp_path, relative_path):
    (tmp_path / "file").write_text("mine")
    await assert_start_fails(build_bank_app(), tmp_path / "file" / relative_path, "expected a directory")
    assert (tmp_path / "file").read_text() == "mine"


async def test_unwritable_directory_is_rejected(tmp_path):
    tmp_path.chmod(0o500)
    # Permissions do not apply to root, so use a file system that cannot create directories.
    await assert_start_fails(
        build_bank_app(), "/proc/journal" if os.getuid() == 0 else tmp_path / "journal", "cannot be written"
    )


async def test_resharding_on_full_disk_leaves_journal_unchanged(directory, monkeypatch):
    def raise_disk_full(sources, targets):
        raise sqlite3.OperationalError("database or disk is full")

    async with open_shards(str(directory), 2) as journals:
        expected = dump_journals(*journals)
    monkeypatch.setattr("raybus.actors.journal.sqlite.directory.copy_to_shards", raise_disk_full)
    await assert_start_fails(build_bank_app(shards=3), directory, "disk is full.*free some space")
    assert not list(directory.glob("*-of-3*"))
    async with open_shards(str(directory), 2) as journals:
        assert dump_journals(*journals) == expected


def test_locked_database_is_not_reported_as_corrupt(directory):
    with (
        closing(sqlite3.connect(directory / SHARD_FILE_NAME)) as locking_connection,
        closing(sqlite3.connect(directory / SHARD_FILE_NAME, timeout=0)) as db,
    ):
        locking_connection.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        with pytest.raises(JournalUnavailable, match="locked"):
            check_database(db, directory)


async def test_files_are_private_to_their_owner(directory):
    async with open_shards(str(directory), 3):
        assert {path.stat().st_mode & 0o077 for path in (directory, *directory.iterdir())} == {0}


def test_interrupted_first_start_is_redone(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("raybus.actors.journal.sqlite.directory._delete_obsolete_shards", lambda *_: None)
        patch.setattr("raybus.actors.journal.sqlite.directory.copy_to_shards", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError), lock_directory(str(tmp_path), "bank", 2):
            pass
    with lock_directory(str(tmp_path), "bank", 1):
        assert [path.name for path in tmp_path.glob("shard-*")] == ["shard-0-of-1.db"]


async def test_corrupt_state_fails_its_checksum(directory):
    async with open_shards(str(directory), 2) as journals:
        journals[1].write([make_state_record("r1", "ann", b'{"seen":[1]}')])
        await journals[1].sync()
    execute_sql(directory / SHARD_FILE_NAME, """UPDATE cells SET value = CAST('{"seen":[7]}' AS BLOB)""")
    async with open_shards(str(directory), 2) as journals:
        with pytest.raises(JournalError, match="state fails its checksum"):
            journals[1].get_cell("state", "ann", "keeper")
