"""`system.create_backup` copies a running app's journal of any kind to a directory."""

import asyncio
import sqlite3

import pytest

from raybus import Agent, App, Context, JournalError, Message, State, on, testing
from raybus.actors.journal.sqlite import snapshot
from raybus.actors.protocol import records as r
from raybus.actors.protocol.wire import AdvanceBackup
from raybus.actors.sharding import get_shard
from tests.apps.bank import Deposit, DepositLog, Keeper, build_bank_app
from tests.support.journals import dump_journals, make_ended_record, make_started_record, open_shards, run_app

LARGE_NOTE = "0123456789" * 120_000


class Token(Message):
    chain: int
    hop: int


class Visits(State):
    tokens: list[tuple[int, int]] = []


class Relay(Agent):
    @on
    async def forward_token(self, token: Token, visits: Visits, ctx: Context) -> None:
        visits.tokens.append((token.chain, token.hop))
        if token.hop + 1 < len(RELAY_SESSIONS):
            ctx.publish(Token(chain=token.chain, hop=token.hop + 1), session=RELAY_SESSIONS[token.hop + 1])


RELAY_SESSIONS = [f"relay-{index}" for index in range(8)]


@pytest.fixture(params=["memory", "directory", "redis", "nats"])
def location(request, tmp_path):
    if request.param in ("redis", "nats"):
        return request.getfixturevalue(f"{request.param}_server").url
    return "memory" if request.param == "memory" else str(tmp_path / "journal")


async def test_backup_has_state_dead_letters_and_open_runs(location, tmp_path):
    app = build_bank_app(shards=2)
    async with run_app(app, location) as system:
        for n, session in enumerate(["ann", "bob", "eve", "dan"]):
            await system.run(Deposit(n=n, note=LARGE_NOTE * (n == 0)), session=session, id=session)
        await system.run(Deposit(n=5, note="bad"), check=False)
        await system.publish(Deposit(n=6, note="later"), session="ann")
        for name in ("first", "second"):
            await system.create_backup(tmp_path / name)
            await system.run(Deposit(n=7), session="bob")
        await system.forget("eve")
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "first").rglob("*")} == {0}
    for name, expected in (("first", [1]), ("second", [1, 7])):
        async with testing.start(app, journal=tmp_path / name) as system:
            await system.advance(3600)
            assert (await system.state(Keeper, "ann", DepositLog)).seen == [0, 6]
            assert (await system.state(Keeper, "bob", DepositLog)).seen == expected
            assert (await system.run(Deposit(n=0, note=LARGE_NOTE), session="ann", id="ann")).output.seen == [0]
            assert len(await system.dead_letters()) == 1


async def test_snapshot_ignores_later_commits_and_keeps_deleted_files(location, tmp_path):
    async with open_shards(location) as (journal,):
        journal.write([make_started_record("a", "ann", LARGE_NOTE.encode()), make_ended_record("a")])
        await journal.sync()
        expected, source = dump_journals(journal), journal.open_snapshot()
        journal.write([r.SessionDeleted("ann", 3.0), make_started_record("b")])
        await journal.sync()
        async with open_shards(str(tmp_path / "copy")):
            pass
        writer = snapshot.SnapshotWriter(tmp_path / "copy" / "shard-0-of-1.db")
        while chunk := source.read_chunk():
            writer.write_chunk(chunk)
        writer.finish()
        source.close()
    async with open_shards(str(tmp_path / "copy")) as (copy,):
        assert dump_journals(copy) == expected


async def test_runs_spawned_during_a_backup_start_exactly_once(tmp_path, monkeypatch):
    app, chain_count = App("relay", Relay, shards=3), 4
    assert {get_shard(session, 3) for session in RELAY_SESSIONS} == {0, 1, 2}
    async with testing.start(app) as system:
        call = system._client.call

        async def call_with_skew(shard, request, result_type=None):
            """Open the shards' snapshots at different times, while tokens could travel between them."""
            if isinstance(request, AdvanceBackup) and request.phase == "open":
                for _ in range(30 * (shard + attempt) % 90):
                    await asyncio.sleep(0)
            return await call(shard, request, result_type)

        monkeypatch.setattr(system._client, "call", call_with_skew)
        for attempt in range(3):
            tokens = [Token(chain=attempt * chain_count + index, hop=0) for index in range(chain_count)]
            await asyncio.gather(*(system.publish(token, session=RELAY_SESSIONS[0]) for token in tokens))
            await system.create_backup(tmp_path / str(attempt))
            await system.settle()
    for attempt in range(3):
        async with testing.start(app, journal=tmp_path / str(attempt)) as system:
            await system.settle()
            for hop, session in enumerate(RELAY_SESSIONS):
                expected = [(chain, hop) for chain in range((attempt + 1) * chain_count)]
                assert sorted((await system.state(Relay, session, Visits)).tokens) == expected


async def test_path_in_use_is_rejected_and_unmodified(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    async with testing.start(build_bank_app(), journal=tmp_path / "journal") as system:
        await system.create_backup(tmp_path / "backup")
        expected = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
        for name in ("", "notes.txt", "journal", "backup"):
            with pytest.raises(JournalError, match="the path is in use"):
                await system.create_backup(tmp_path / name)
        with pytest.raises(ValueError, match="must name a directory"):
            await system.create_backup("redis://localhost")
        assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == expected
        outcomes = await asyncio.gather(*map(system.create_backup, [tmp_path / "same"] * 2), return_exceptions=True)
        assert [type(outcome) for outcome in outcomes] == [type(None), JournalError]


@pytest.mark.parametrize("fault", ["full disk", "broker crash", "cancellation"])
async def test_failed_backup_leaves_nothing_and_can_be_repeated(tmp_path, monkeypatch, fault):
    async with testing.start(build_bank_app(shards=2), journal=tmp_path / "journal") as system:
        await system.run(Deposit(n=1), session="ann")
        loop = asyncio.get_running_loop()

        def inject_fault(writer, chunk):
            if fault == "full disk":
                raise sqlite3.OperationalError("database or disk is full")
            if fault == "broker crash":
                asyncio.run_coroutine_threadsafe(system.crash("broker"), loop).result()
            else:
                loop.call_soon_threadsafe(backup.cancel)

        with monkeypatch.context() as patch:
            patch.setattr(snapshot.SnapshotWriter, "write_chunk", inject_fault)
            backup = asyncio.create_task(system.create_backup(tmp_path / "backup"))
            with pytest.raises(asyncio.CancelledError if fault == "cancellation" else JournalError):
                await backup
        assert not (tmp_path / "backup").exists()
        await system.forget("bob")
        await system.create_backup(tmp_path / "backup")


async def test_abandoned_backup_resumes_the_outbox():
    async with testing.start(App("relay", Relay)) as system:
        await system._client.call(0, AdvanceBackup(0, "abandoned", "pause"))
        await system.publish(Token(chain=0, hop=0), session=RELAY_SESSIONS[0])
        await system.advance(1)
        assert (await system.state(Relay, RELAY_SESSIONS[1], Visits)).tokens == []
        await system.advance(5)
        await system.settle()
        assert (await system.state(Relay, RELAY_SESSIONS[-1], Visits)).tokens == [(0, len(RELAY_SESSIONS) - 1)]
