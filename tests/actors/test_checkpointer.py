"""A directory journal's checkpoints run on a thread, keep the write-ahead log bounded, and lose no commit."""

import errno
import os
import shutil
import threading

import pytest

from raybus.actors.errors import JournalUnavailable
from raybus.actors.journal.sqlite import checkpointer, writer
from tests.support.journals import make_ended_record, make_started_record, open_shards

PAGE_BYTES = 4_096
CHECKPOINT_FRAME_COUNT = 50


def write_run(journal, index):
    run_id = f"r{index}"
    journal.write([make_started_record(run_id, f"s{index % 7}", os.urandom(3_000)), make_ended_record(run_id)])


async def test_wal_stays_bounded_and_every_synced_commit_survives_a_crash(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "CHECKPOINT_FRAME_COUNT", CHECKPOINT_FRAME_COUNT)
    async with open_shards(str(tmp_path / "live")) as (journal,):
        for index in range(120):
            write_run(journal, index)
            await journal.sync()
            journal.begin()  # An open transaction prevents a restart of the WAL after a background pass.
            journal._checkpointer.wait_until_idle()
        assert (tmp_path / "live" / "shard-0-of-1.db-wal").stat().st_size < 2 * CHECKPOINT_FRAME_COUNT * PAGE_BYTES
        shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    async with open_shards(str(tmp_path / "crashed")) as (journal,):
        assert [len(journal.list_records(f"r{index}")) for index in range(120)] == [2] * 120


async def test_commits_that_only_vacuum_are_checkpointed(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "CHECKPOINT_FRAME_COUNT", 1)
    monkeypatch.setattr(writer, "_MAX_FREE_PAGES", 0)
    monkeypatch.setattr(writer, "_VACUUM_BATCH_SIZE", 20)
    database_path = tmp_path / "shard-0-of-1.db"
    async with open_shards(str(tmp_path)) as (journal,):
        for index in range(200):
            write_run(journal, index)
        await journal.sync()
        journal._checkpointer.wait_until_idle()
        assert database_path.stat().st_size > 200 * PAGE_BYTES
        has_more = True
        while has_more:
            has_more = journal.purge(before=10, now=10)
            await journal.sync()
            journal._checkpointer.wait_until_idle()
        assert database_path.stat().st_size < 50 * PAGE_BYTES


async def test_commits_and_erasure_during_checkpoints_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "CHECKPOINT_FRAME_COUNT", 5)
    async with open_shards(str(tmp_path)) as (journal,):
        for index in range(400):
            write_run(journal, index)
            await journal.sync()
            if index % 37 == 0:
                assert journal.scrub() is None
    async with open_shards(str(tmp_path)) as (journal,):
        assert journal.db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert [len(journal.list_records(f"r{index}")) for index in range(400)] == [2] * 400


async def test_commits_continue_during_a_checkpoint_and_its_failed_sync_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer, "CHECKPOINT_FRAME_COUNT", 1)
    can_fail = threading.Event()

    def fail_when_allowed(_):
        can_fail.wait(30)
        raise OSError(errno.EIO, "Input/output error")

    async with open_shards(str(tmp_path)) as (journal,):
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fail_when_allowed)
            for index in range(5):
                write_run(journal, index)
                await journal.sync()
            background_pass = journal._checkpointer._background_pass
            assert not background_pass.done()
            can_fail.set()
            background_pass.exception()
        write_run(journal, 5)
        with pytest.raises(JournalUnavailable, match="Input/output error"):
            await journal.sync()
    async with open_shards(str(tmp_path)) as (journal,):
        assert len(journal.list_runs()) == 5
