"""Lost commits are reported at the start, and a corrupt state fails only its own session."""

import os
import shutil

import pytest

from raybus import JournalError, testing
from raybus.actors.protocol import records as r
from tests.apps.bank import Deposit, build_bank_app
from tests.support.journals import execute_sql, make_ended_record, make_started_record, open_shards

DATABASE_NAME = "shard-0-of-1.db"
WAL_NAME = "shard-0-of-1.db-wal"
MARKER_NAME = "shard-0-of-1.commit"
RUN_COUNT = 20


def flip_bit(path, offset, mask=1):
    data = bytearray(path.read_bytes())
    data[offset] ^= mask
    path.write_bytes(data)


async def commit_runs(journal, prefix="r"):
    for index in range(RUN_COUNT):
        journal.write([make_started_record(f"{prefix}{index}", prefix), make_ended_record(f"{prefix}{index}")])
        await journal.sync()


async def count_runs(directory):
    async with open_shards(str(directory)) as (journal,):
        return len(journal.list_runs())


@pytest.fixture
async def crashed_directory(tmp_path):
    """The files of an open journal, which are what `kill -9` leaves."""
    async with open_shards(str(tmp_path / "live")) as (journal,):
        await commit_runs(journal)
        return shutil.copytree(tmp_path / "live", tmp_path / "crashed")


WAL_CORRUPTIONS = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: os.truncate(path, 0),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "last byte missing": lambda path: os.truncate(path, path.stat().st_size - 1),
    "flipped header": lambda path: flip_bit(path, 17),
    "flipped frame": lambda path: flip_bit(path, path.stat().st_size // 2),
}


@pytest.mark.parametrize("corruption", WAL_CORRUPTIONS)
async def test_corrupt_wal_is_reported_until_the_loss_is_accepted(crashed_directory, corruption):
    WAL_CORRUPTIONS[corruption](crashed_directory / WAL_NAME)
    for _ in range(2):
        with pytest.raises(JournalError, match=rf"lost the last \d+ records.*{WAL_NAME}.*delete .*{MARKER_NAME}"):
            await count_runs(crashed_directory)
    (crashed_directory / MARKER_NAME).unlink()
    assert await count_runs(crashed_directory) < RUN_COUNT


async def test_wal_can_be_put_back_after_a_rejected_start(crashed_directory, tmp_path):
    (crashed_directory / WAL_NAME).rename(tmp_path / WAL_NAME)
    with pytest.raises(JournalError, match=f"lost the last {2 * RUN_COUNT} records.*is missing"):
        await count_runs(crashed_directory)
    (tmp_path / WAL_NAME).rename(crashed_directory / WAL_NAME)
    assert await count_runs(crashed_directory) == RUN_COUNT


@pytest.mark.parametrize("is_wal_intact", [True, False])
async def test_deletion_counts_as_a_commit(tmp_path, is_wal_intact):
    async with open_shards(str(tmp_path / "live")) as (journal,):
        await commit_runs(journal)
        assert journal.scrub() is None
        journal.write([r.SessionDeleted("r", 3.0)])
        await journal.sync()
        directory = shutil.copytree(tmp_path / "live", tmp_path / "crashed")
        assert journal.scrub() is None
        scrubbed_directory = shutil.copytree(tmp_path / "live", tmp_path / "scrubbed")
    if is_wal_intact:
        assert await count_runs(directory) == await count_runs(scrubbed_directory) == 0
    else:
        (directory / WAL_NAME).unlink()
        with pytest.raises(JournalError, match="lost the last commits"):
            await count_runs(directory)


@pytest.mark.parametrize("marker", ["stale", "torn", "empty"])
async def test_unsynced_marker_after_a_power_failure_is_no_loss(crashed_directory, tmp_path, marker):
    stale_marker = (crashed_directory / MARKER_NAME).read_bytes()
    async with open_shards(str(crashed_directory)) as (journal,):
        await commit_runs(journal, "later")
        directory = shutil.copytree(crashed_directory, tmp_path / "after power failure")
    markers = {"stale": stale_marker, "torn": b"\x7f" * 8 + stale_marker[8:], "empty": b""}
    (directory / MARKER_NAME).write_bytes(markers[marker])
    assert await count_runs(directory) == 2 * RUN_COUNT


async def test_restoring_a_stopped_copy_is_no_loss(crashed_directory, tmp_path):
    async with open_shards(str(tmp_path / "stopped")) as (journal,):
        journal.write([make_started_record("only")])
        await journal.sync()
    (crashed_directory / WAL_NAME).unlink()
    shutil.copytree(tmp_path / "stopped", crashed_directory, dirs_exist_ok=True)
    assert await count_runs(crashed_directory) == 1
    shutil.copy(tmp_path / "stopped" / DATABASE_NAME, tmp_path / "live")
    assert await count_runs(tmp_path / "live") == 1


SESSIONS = ["alice", "carol", "erika", "grace"]


def flip_stored_bit(path, pattern, occurrence, offset, mask=1):
    data = path.read_bytes()
    assert data.count(pattern) in (1, 2)
    flip_bit(path, (data.rindex if occurrence else data.index)(pattern) + offset, mask)


def update_state(path, assignment):
    execute_sql(path, f"UPDATE cells SET {assignment} WHERE owner = 'carol'")


CELL_KEY = b"statecarolkeeper"
STATE_CORRUPTIONS = {
    "value": lambda path: update_state(path, """value = CAST('{"seen":[3]}' AS BLOB)"""),
    "kind": lambda path: flip_stored_bit(path, CELL_KEY, 0, 2),
    "session": lambda path: flip_stored_bit(path, CELL_KEY, 0, 7),
    "session as invalid UTF-8": lambda path: flip_stored_bit(path, CELL_KEY, 0, 5, 0x80),
    "agent": lambda path: flip_stored_bit(path, CELL_KEY, 0, 12),
    "session in row and index": lambda path: update_state(path, "owner = 'carom'"),
    "key checksum": lambda path: update_state(path, "crc = (crc | (1 << 50)) - (crc & (1 << 50))"),
    "format 1 row": lambda path: (update_state(path, "crc = crc & 4294967295"), flip_stored_bit(path, CELL_KEY, 1, 7)),
}


@pytest.fixture
async def state_directory(tmp_path):
    async with testing.start(build_bank_app(), journal=tmp_path) as system:
        for session in SESSIONS:
            await system.run(Deposit(n=1), session=session)
    return tmp_path


@pytest.mark.parametrize("corruption", STATE_CORRUPTIONS)
async def test_corrupt_state_fails_only_its_session(state_directory, corruption):
    STATE_CORRUPTIONS[corruption](state_directory / DATABASE_NAME)
    expected = [1]
    for shard_count in (1, 2):
        expected.append(shard_count)
        async with testing.start(build_bank_app(shards=shard_count), journal=state_directory) as system:
            (failure,) = (await system.run(Deposit(n=9), session="carol", check=False)).errors
            assert failure.reason == "invalid"
            assert "system.forget('carol')" in failure.detail
            for session in set(SESSIONS) - {"carol"}:
                assert (await system.run(Deposit(n=shard_count), session=session)).output.seen == expected
            assert (await system.run(Deposit(n=5), session=f"new-{shard_count}")).output.seen == [5]
            assert await system.restarts() == []
            if shard_count == 2:
                await system.forget("carol")
                assert (await system.run(Deposit(n=7), session="carol")).output.seen == [7]


@pytest.mark.parametrize("assignment", ["value = CAST(replace(value, '7', '6') AS BLOB)", "owner = 'carom'"])
async def test_corrupt_snapshot_of_a_large_state_fails_only_its_session(tmp_path, assignment):
    async with testing.start(build_bank_app(), journal=tmp_path) as system:
        for session in ("alice", "carol"):
            for _ in range(4):
                await system.run(Deposit(n=7**4000), session=session)
    execute_sql(tmp_path / DATABASE_NAME, f"UPDATE cells SET {assignment} WHERE owner = 'carol' AND kind = 'version'")
    async with testing.start(build_bank_app(), journal=tmp_path) as system:
        (failure,) = (await system.run(Deposit(n=1), session="carol", check=False)).errors
        assert (failure.reason, "session 'carol'" in failure.detail) == ("invalid", True)
        assert (await system.run(Deposit(n=1), session="alice")).output.seen == [7**4000, 7**4000, 1]


@pytest.mark.parametrize("offset", [2, 5, 12])
async def test_corrupt_index_entry_is_rebuilt_from_its_row(state_directory, offset):
    flip_stored_bit(state_directory / DATABASE_NAME, CELL_KEY, 1, offset, 0x10)
    async with testing.start(build_bank_app(), journal=state_directory) as system:
        for session in SESSIONS:
            assert (await system.run(Deposit(n=2), session=session)).output.seen == [1, 2]
