"""Large records, which a journal directory stores as blobs in separate files."""

import asyncio
import os
import random
import shutil
import sys

import pytest

from raybus import JournalError, JournalUnavailable, testing
from raybus.actors.protocol import records as r
from raybus.actors.protocol.wire import GetRunRecords
from raybus.reports.journal_source import open_journal_source
from tests.apps.bank import Deposit, build_bank_app
from tests.support.journals import make_ended_record, make_started_record, open_shards


def make_large_record(run, session=None):
    return make_started_record(run, session, random.Random(run).randbytes(300_000))


def list_blob_files(directory):
    return sorted(directory.glob("*.large/*"))


@pytest.fixture
async def directory(tmp_path):
    async with open_shards(str(tmp_path)) as (journal,):
        journal.write([make_large_record("a", "ann"), make_large_record("b", "bob"), make_started_record("small")])
        assert journal.list_records("a") == [make_large_record("a", "ann")]
        await journal.sync()
    return tmp_path


async def test_blobs_are_private_and_survive_resharding(directory):
    for shards in (1, 3, 2):
        async with open_shards(str(directory), shards) as journals:
            records_by_run = {record.run: record for journal in journals for record in journal.iter_live_records()}
        assert records_by_run == {
            "a": make_large_record("a", "ann"),
            "b": make_large_record("b", "bob"),
            "small": make_started_record("small"),
        }
        assert [(path.stat().st_mode | path.parent.stat().st_mode) & 0o077 for path in list_blob_files(directory)] == [
            0,
            0,
        ]


async def test_blob_is_deleted_when_its_deletion_commits(directory):
    async with open_shards(str(directory)) as (journal,):
        journal.write([make_ended_record("a"), make_ended_record("b", time=9.0)])
        await journal.sync()
        journal.purge(5.0, 5.0)
        journal.rollback()
        journal.write([make_started_record("other")])
        await journal.sync()
        assert journal.list_records("a")[0] == make_large_record("a", "ann")
        journal.purge(5.0, 5.0)
        await journal.sync()
        assert len(list_blob_files(directory)) == 1
        journal.write([r.SessionDeleted("bob", 10.0), make_large_record("b", "eve")])
        await journal.sync()
        assert (len(list_blob_files(directory)), journal.list_records("b")) == (1, [make_large_record("b", "eve")])


async def test_next_start_deletes_blob_of_uncommitted_record(directory):
    expected_files = list_blob_files(directory)
    async with open_shards(str(directory)) as (journal,):
        journal.write([make_large_record("c")])
        assert len(list_blob_files(directory)) == 3
    async with open_shards(str(directory)):
        assert list_blob_files(directory) == expected_files


async def test_row_does_not_commit_before_its_blob_is_synced(directory, monkeypatch):
    def fail_fsync(_):
        raise OSError("No space left on device")

    async with open_shards(str(directory)) as (journal,):
        journal.write([make_large_record("c")])
        with monkeypatch.context() as patch, pytest.raises(JournalUnavailable, match="No space"):
            patch.setattr(os, "fsync", fail_fsync)
            await journal.sync()
    async with open_shards(str(directory)) as (journal,):
        assert journal.list_records("c") == []


@pytest.mark.parametrize("corrupt_file", [os.unlink, lambda path: os.truncate(path, 1000)])
async def test_start_rejects_missing_or_truncated_blob(directory, corrupt_file):
    corrupt_file(list_blob_files(directory)[0])
    with pytest.raises(JournalError, match=r"corrupt.*backup"):
        async with open_shards(str(directory)):
            pass


def make_medium_record(index):
    return make_started_record(f"m{index}", f"s{index}", random.Random(index).randbytes(5_000 + 700 * index))


def list_stored_indexes(directory):
    """Return the medium records of which any 32 bytes at the start, middle or end are in a file of `directory`."""
    content = b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())
    payloads = [make_medium_record(index).event.payload for index in range(40)]
    return [
        index
        for index, payload in enumerate(payloads)
        if any(payload[offset:][:32] in content for offset in (0, len(payload) // 2, -32))
    ]


@pytest.fixture
async def pack_path(tmp_path):
    async with open_shards(str(tmp_path)) as (journal,):
        journal.write([make_medium_record(index) for index in range(40)])
        journal.write([make_ended_record(f"m{index}", time=float(index + 1)) for index in range(40)])
        await journal.sync()
    (path,) = list_blob_files(tmp_path)
    return path


async def test_medium_records_of_one_write_share_a_pack_and_survive_resharding(tmp_path, pack_path):
    assert pack_path.stat().st_mode & 0o077 == 0
    for shards in (1, 3):
        async with open_shards(str(tmp_path), shards) as journals:
            for index in range(40):
                records = [record for journal in journals for record in journal.list_records(f"m{index}")]
                assert records[0] == make_medium_record(index)


async def test_few_medium_records_stay_in_their_rows(tmp_path):
    async with open_shards(str(tmp_path)) as (journal,):
        journal.write([make_medium_record(index) for index in range(5)])
        assert (journal.list_records("m4"), list_blob_files(tmp_path)) == ([make_medium_record(4)], [])


@pytest.mark.parametrize("platform", [sys.platform, "darwin"])
async def test_deletion_erases_only_its_records_from_a_pack(tmp_path, pack_path, monkeypatch, platform):
    remaining_indexes = list(range(40))
    async with open_shards(str(tmp_path)) as (journal,):
        monkeypatch.setattr(sys, "platform", platform)
        for index in (0, 39, 7, 9, 8, 20):
            journal.write([r.SessionDeleted(f"s{index}", 50.0)])
            await journal.sync()
            remaining_indexes.remove(index)
            assert list_stored_indexes(pack_path.parent) == remaining_indexes
        for index in remaining_indexes:
            assert journal.list_records(f"m{index}")[0] == make_medium_record(index)
        journal.purge(38.5, 50.0)
        await journal.sync()
        assert list_stored_indexes(pack_path.parent) == [38]
        if platform == "linux":
            assert pack_path.stat().st_blocks * 512 < 64_000
        journal.purge(50.0, 50.0)
        await journal.sync()
        assert list_blob_files(tmp_path) == []


async def test_next_start_erases_packed_records_whose_rows_are_deleted(tmp_path, pack_path):
    content = pack_path.read_bytes()
    async with open_shards(str(tmp_path)) as (journal,):
        journal.purge(30.5, 50.0)
        await journal.sync()
        journal.write([make_started_record(f"uncommitted{index}", None, bytes(20_000)) for index in range(20)])
        assert len(list_blob_files(tmp_path)) == 2
    pack_path.write_bytes(content)
    async with open_shards(str(tmp_path)):
        assert list_blob_files(tmp_path) == [pack_path]
        assert list_stored_indexes(pack_path.parent) == list(range(30, 40))


@pytest.mark.parametrize("size", [0, 100, 10_000])
async def test_record_in_truncated_pack_is_reported_as_corrupt(tmp_path, pack_path, size):
    os.truncate(pack_path, size)
    async with open_shards(str(tmp_path)) as (journal,):
        with pytest.raises(JournalError, match=r"corrupt.*backup"):
            journal.list_records("m30")


async def test_copied_directory_includes_blobs_for_readers_and_app(tmp_path):
    deposit = Deposit(n=1, note="é" * 200_000)
    async with testing.start(build_bank_app(), journal=tmp_path / "journal") as system:
        await system.run(deposit, id="big")
    copy = shutil.copytree(tmp_path / "journal", tmp_path / "copy")
    with open_journal_source(str(copy)) as source:
        records, _ = await source.query_shard(0, GetRunRecords(run="big"))
    assert Deposit.model_validate_json(records[0].event.payload) == deposit
    async with testing.start(build_bank_app(), journal=copy) as system:
        assert (await system.run(deposit, id="big")).output.seen == [1]


async def test_forget_and_backup_cover_packed_messages(tmp_path):
    deposits = [Deposit(n=index, note=random.Random(index).randbytes(10_000).hex()) for index in range(30)]
    async with testing.start(build_bank_app(), journal=tmp_path / "journal") as system:
        await asyncio.gather(*(system.run(deposit, f"s{deposit.n}", f"r{deposit.n}") for deposit in deposits))
        await system.forget("s7")
        await system.create_backup(tmp_path / "copy")
    for directory in (tmp_path / "journal", tmp_path / "copy"):
        packs = b"".join(path.read_bytes() for path in directory.glob("*.large/*.pack"))
        assert [deposit.n for deposit in deposits if deposit.note[:64].encode() not in packs] == [7]
    with open_journal_source(str(tmp_path / "copy")) as source:
        records, _ = await source.query_shard(0, GetRunRecords(run="r8"))
    assert Deposit.model_validate_json(records[0].event.payload) == deposits[8]
