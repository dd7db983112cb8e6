"""The contract of every journal backend: memory, directory, Redis and NATS."""

import asyncio
import os
import random

import pytest

from raybus import JournalError
from raybus.actors.journal.interface import CLAIM_CELL, PLAN_CELL, RATE_CELL, SPAWN_COUNT_CELL, STATE_CELL
from raybus.actors.protocol import records as r
from raybus.actors.sharding import get_session_name, get_shard
from raybus.cluster.journal.factory import lock_journal
from tests.apps.bank import Deposit, DepositLog, Keeper, build_bank_app
from tests.support.journals import (
    dump_journals,
    make_ended_record,
    make_failed_record,
    make_started_record,
    make_state_record,
    open_shards,
    run_app,
)
from tests.support.processes import spawn_script

durable_backends = pytest.mark.parametrize("location", ["directory", "redis", "nats"], indirect=True)


@pytest.fixture(params=["memory", "directory", "redis", "nats"])
def location(request, tmp_path):
    if request.param in ("redis", "nats"):
        return request.getfixturevalue(f"{request.param}_server").url
    return "memory" if request.param == "memory" else str(tmp_path / "journal")


async def test_reads_see_unsynced_writes_and_rollback_discards_them(location):
    async with open_shards(location) as (journal,):
        journal.write([make_started_record("a", "s"), make_state_record("a", "s", b"1")])
        await journal.sync()
        journal.write([make_started_record("b"), make_state_record("a", "s", b"2"), make_failed_record("a")])
        assert [row.id for row in journal.list_runs()] == ["b", "a"]
        assert (journal.get_cell(STATE_CELL, "s", "keeper"), len(journal.list_dead_letters())) == (b"2", 1)
        journal.rollback()
        await journal.sync()
        assert [row.id for row in journal.list_runs()] == ["a"]
        assert (journal.get_cell(STATE_CELL, "s", "keeper"), journal.list_dead_letters()) == (b"1", [])


async def test_live_records_exclude_ended_runs_and_keep_write_order(location):
    async with open_shards(location) as (journal,):
        journal.write(
            [
                make_started_record("b"),
                make_started_record("gone"),
                make_started_record("a"),
                make_ended_record("gone"),
                make_failed_record("b"),
            ]
        )
        assert list(journal.iter_live_records()) == [
            make_started_record("b"),
            make_started_record("a"),
            make_failed_record("b"),
        ]
        assert journal.list_records("gone") == [make_started_record("gone"), make_ended_record("gone")]


async def test_each_turn_commits_once_across_broker_crashes(location):
    async with run_app(build_bank_app(shards=2), location) as system:
        runs = [await system.publish(Deposit(n=n), session=f"s{n % 4}") for n in range(4)]
        for n in range(4, 60):
            runs.append(await system.publish(Deposit(n=n), session=f"s{n % 4}"))
            if n % 10 == 0:
                await system._deployment.crash("broker")
        assert {(await run.result()).steps for run in runs} == {2}
        for n in range(4):
            assert (await system.state(Keeper, f"s{n}", DepositLog)).seen == list(range(n, 60, 4))


@durable_backends
async def test_restart_recovers_only_synced_writes(location):
    large_payload = random.Random(0).randbytes(3 * 2**20)
    async with open_shards(location) as (journal,):
        journal.write(
            [
                make_started_record("a", "s", large_payload),
                make_state_record("a", "s", b"1"),
                make_failed_record("a"),
                r.CellsUpdated("r", 1, RATE_CELL, {"0": b"x"}),
            ]
        )
        await journal.sync()
        journal.write([make_started_record("rolled back")])
        journal.rollback()
        journal.write([make_started_record("b")])
        await journal.sync()
        expected = dump_journals(journal)
        journal.write([make_started_record("unsynced")])
    async with open_shards(location) as (journal,):
        assert dump_journals(journal) == expected
        assert journal.list_records("a")[0].event.payload == large_payload


@durable_backends
async def test_purged_and_forgotten_data_stays_deleted_after_restart(location):
    async with open_shards(location) as (journal,):
        journal.write(
            [
                make_started_record("old"),
                make_state_record("old", "run:old", b"1"),
                make_ended_record("old"),
                make_started_record("new"),
                make_ended_record("new", 9),
            ]
        )
        journal.write(
            [
                make_started_record("failed"),
                make_failed_record("failed"),
                make_ended_record("failed"),
                make_started_record("open"),
            ]
        )
        journal.write(
            [make_started_record("mine", "me"), make_state_record("mine", "me", b"1"), make_ended_record("mine", 9)]
        )
        journal.write([r.CellsUpdated("run:x", 1, CLAIM_CELL, {"": b"s"})])
        await journal.sync()
        journal.purge(5, 10_000)
        journal.write([r.SessionDeleted("me", 10), make_started_record("old", "again")])
        await journal.sync()
    async with open_shards(location) as (journal,):
        assert [row.id for row in journal.list_runs()] == ["old", "open", "failed", "new"]
        assert journal.list_records("old") == [make_started_record("old", "again")]
        assert dump_journals(journal)["cells"] == []


@durable_backends
async def test_start_on_locked_journal_reports_owner_and_leaves_it_running(location, short_heartbeat_interval):
    async with run_app(build_bank_app(), location) as system:
        with pytest.raises(JournalError, match=f"locked by the app 'bank'.*process {os.getpid()}"):
            async with lock_journal(location, "bank", 3):
                pass
        assert (await system.run(Deposit(n=1))).output.seen == [1]


async def populate_journal(location, shards):
    async with open_shards(location, shards) as journals:
        for n in range(40):
            run, session = f"r{n}", f"s{n % 7}" if n % 3 else None
            session_name = get_session_name(run, session)
            records = [
                make_started_record(run, session, time=100 - n),
                make_state_record(run, session_name, b"%d" % n),
                make_failed_record(run),
            ]
            records += [make_ended_record(run)] * (n % 2) + [
                r.CellsUpdated(session_name, 1, SPAWN_COUNT_CELL, {run: b"1"})
            ]
            journals[get_shard(session_name, shards)].write(records)
            journals[get_shard(f"run:{run}", shards)].write(
                [r.CellsUpdated(f"run:{run}", 1, CLAIM_CELL, {"": session_name.encode()})]
            )
        journals[0].write([r.CellsUpdated(name, 1, RATE_CELL, {"0": b"x"}) for name in "abc"])
        for journal in journals:
            journal.write([r.CellsUpdated("", 1, PLAN_CELL, {"": b"plan"})])
            await journal.sync()
        return dump_journals(*journals)


@durable_backends
async def test_resharding_moves_every_row_to_its_shard(location):
    expected = await populate_journal(location, 2)
    for shards in (5, 1):
        async with open_shards(location, shards) as journals:
            assert dump_journals(*journals) == expected
            for shard, journal in enumerate(journals):
                rows = dump_journals(journal)
                assert {get_shard(row.session, shards) for row in journal.list_runs()} <= {shard}
                assert {*rows["records"], *(row[0] for row in rows["letters"])} == {row[0] for row in rows["runs"]}
                assert {0 if kind == RATE_CELL else get_shard(owner, shards) for kind, owner, *_ in rows["cells"]} == {
                    shard
                }
                assert journal.get_cell(PLAN_CELL, "", "") == b"plan"
            # The clock went backwards at every run, but a session's runs keep their write order.
            live_run_ids = [
                record.run for record in journals[get_shard("s1", shards)].iter_live_records() if record.time > 2
            ]
            assert [run for run in live_run_ids if run in ("r8", "r22")] == ["r8", "r22"]


@durable_backends
async def test_app_resumes_sessions_after_resharding(location):
    async with run_app(build_bank_app(), location) as system:
        await asyncio.gather(*(system.run(Deposit(n=n), session=f"s{n}", id=f"r{n}") for n in range(8)))
        await system.run(Deposit(n=0, note="bad"), check=False)
        await system.publish(Deposit(n=0, note="later"), id="timer")
    async with run_app(build_bank_app(shards=3), location) as system:
        for n in range(8):
            assert (await system.run(Deposit(n=n), session=f"s{n}", id=f"r{n}")).output.seen == [n]
            assert (await system.run(Deposit(n=9), session=f"s{n}")).output.seen == [n, 9]
        assert len(await system.dead_letters()) == 1
        timer = await system.get("timer")
        await timer.cancel()
        assert await timer.status() == "cancelled"


@durable_backends
async def test_resharding_killed_at_any_step_loses_no_data(location, monkeypatch, tmp_path):
    monkeypatch.setattr("raybus.cluster.journal.ownership.LEASE_TIMEOUT_SECONDS", 0)
    expected, shards = await populate_journal(location, 2), 2
    script = os.path.join(os.path.dirname(os.path.dirname(__file__)), "scripts", "interrupted_resharding.py")
    (temporary_directory := tmp_path / "tmp").mkdir()
    with spawn_script(script, location, env={"TMPDIR": temporary_directory}, stderr=None) as process:
        for step in range(1, 100):
            print(step, 5 - shards, file=process.stdin, flush=True)
            exit_code = process.stdout.readline().strip()
            # If the killed resharding had committed, this reshards back to the old count.
            async with open_shards(location, shards) as journals:
                assert dump_journals(*journals) == expected
            if exit_code != "-9":
                break
    assert (exit_code, step > 8) == ("0", True)
    assert not list(temporary_directory.iterdir())
    if "://" not in location:
        assert sorted(name for name in os.listdir(location) if "of-3" in name) == []
