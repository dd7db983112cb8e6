"""Behaviour specific to journals on Redis and NATS: fencing, snapshots and data loss on the server."""

import asyncio
import contextlib
import random
import resource
import shutil
import traceback

import psutil
import pytest

from raybus import JournalError, JournalUnavailable, SystemStopped
from raybus.actors.journal.interface import STATE_CELL
from raybus.actors.protocol import records as r
from raybus.cluster.journal import fenced_log as logs
from raybus.cluster.journal.factory import lock_journal, open_backend, open_journal
from raybus.cluster.journal.ownership import OwnershipLease
from raybus.cluster.server_clients import connect_nats, connect_redis
from tests.apps.bank import Deposit, build_bank_app
from tests.support.journals import (
    dump_journals,
    make_ended_record,
    make_failed_record,
    make_started_record,
    make_state_record,
    open_shards,
    run_app,
)
from tests.support.polling import wait_until
from tests.support.preconditions import skip_unless
from tests.support.servers import NatsServer, RedisServer

pytestmark = pytest.mark.usefixtures("short_heartbeat_interval")


@pytest.fixture(params=["redis", "nats"])
def server(request):
    return request.getfixturevalue(f"{request.param}_server")


@contextlib.asynccontextmanager
async def open_and_close(awaitable):
    opened = await awaitable
    try:
        yield opened
    finally:
        await opened.close()


async def commit(journal, *records):
    journal.write(list(records))
    await journal.sync()


async def read_log_bytes(journal):
    log = journal._log
    pages = [
        await log.backend.read(log.name, first_seq, first_seq + 31) for first_seq in range(1, log.last_seq + 1, 32)
    ]
    return b"".join(entry for page in pages for entry in page)


def list_run_ids(journal):
    return sorted(row.id for row in journal.list_runs())


async def test_new_broker_fences_previous_broker(server):
    async with (
        lock_journal(server.url, "bank", 1) as lock,
        open_and_close(open_journal(lock.connection_string, 0, 1)) as old_journal,
    ):
        await commit(old_journal, make_started_record("kept"))
        async with open_and_close(open_journal(lock.connection_string, 0, 1)) as new_journal:
            for _ in range(2):
                with pytest.raises(JournalUnavailable, match="another writer"):
                    await commit(old_journal, r.SessionDeleted("s", 1.0))
            await commit(new_journal, make_started_record("new"))
    async with open_shards(server.url) as (journal,):
        assert list_run_ids(journal) == ["kept", "new"]


async def test_system_with_expired_lease_cannot_write_or_reopen(server, monkeypatch):
    monkeypatch.setattr("raybus.cluster.journal.ownership.LEASE_TIMEOUT_SECONDS", 0.1)
    async with open_and_close(open_backend(server.url)) as backend:
        lease = OwnershipLease(backend, "bank")
        await lease.acquire()
        await lease.prepare_shards(1)
        async with open_and_close(open_journal(f"{server.url}#bank#{lease.token}", 0, 1)) as old_journal:
            await commit(old_journal, make_started_record("kept"))
            async with lock_journal(server.url, "bank", 1):
                with pytest.raises(JournalUnavailable, match="another writer"):
                    await commit(old_journal, make_started_record("late"))
                with pytest.raises(JournalError, match=r"'bank' in .* took over"):
                    await open_journal(f"{server.url}#bank#{lease.token}", 0, 1)
                assert "took over" in str(await lease.renew_until_lost())
    async with open_shards(server.url) as (journal,):
        assert list_run_ids(journal) == ["kept"]


async def test_backend_request_is_cancellable_at_any_await(server):
    async def poll_forever():
        while True:
            await backend.get_last_seq("bank:head")

    async with open_and_close(open_backend(server.url)) as backend:
        for yield_count in range(1, 60):
            task = asyncio.create_task(poll_forever())
            for _ in range(yield_count):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task], timeout=10)
            assert task.cancelled()


async def test_apps_on_one_server_are_isolated(server):
    async with (
        open_shards(server.url) as (first_journal,),
        open_shards(server.url, app_name="bänk-2") as (second_journal,),
    ):
        await commit(first_journal, make_started_record("a"))
        await commit(second_journal, make_started_record("b"))
    async with open_shards(server.url, app_name="bänk-2") as (second_journal,):
        assert list_run_ids(second_journal) == ["b"]


async def test_append_with_lost_response_is_stored_once(server, monkeypatch):
    async with open_shards(server.url) as (journal,):
        backend = journal._log.backend
        append = backend.append

        async def append_and_lose_response(*arguments):
            monkeypatch.setattr(backend, "append", append)
            await append(*arguments)
            raise JournalUnavailable("no answer")

        monkeypatch.setattr(backend, "append", append_and_lose_response)
        await commit(journal, make_started_record("a"))
    async with open_shards(server.url) as (journal,):
        assert journal.list_records("a") == [make_started_record("a")]


async def test_partially_appended_batch_is_discarded(server, monkeypatch):
    async with open_shards(server.url) as (journal,):
        backend = journal._log.backend
        append, failing_seq = backend.append, journal._log.last_seq + 2

        async def append_until_failure(name, expected_last_seq, entry):
            if expected_last_seq == failing_seq:
                raise EOFError
            return await append(name, expected_last_seq, entry)

        monkeypatch.setattr(backend, "append", append_until_failure)
        with pytest.raises(EOFError):
            await commit(journal, make_started_record("small"), make_started_record("large", payload=bytes(2**21)))
    async with open_shards(server.url) as (journal,):
        await commit(journal, make_started_record("next"))
    async with open_shards(server.url) as (journal,):
        assert list_run_ids(journal) == ["next"]


async def test_snapshots_bound_log_size_and_write_amplification(server, monkeypatch):
    monkeypatch.setattr("raybus.cluster.journal.remote_journal.COMPACTION_THRESHOLD_BYTES", 100_000)
    generator, written_bytes, sent_bytes = random.Random(1), 0, 0
    async with open_shards(server.url) as (journal,):
        append = journal._log.backend.append

        async def append_and_count(name, expected_last_seq, entry):
            nonlocal sent_bytes
            sent_bytes += len(entry)
            return await append(name, expected_last_seq, entry)

        monkeypatch.setattr(journal._log.backend, "append", append_and_count)
        await commit(
            journal,
            make_started_record("mine", "me", b"private"),
            make_state_record("mine", "me", b"private"),
            make_ended_record("mine"),
        )
        await commit(journal, r.SessionDeleted("me", 3.0), make_started_record("failed"), make_failed_record("failed"))
        for n in range(400):
            run, state = f"r{n}", generator.randbytes(30_000)
            written_bytes += len(state)
            journal.write(
                [
                    make_started_record(run, f"s{n % 20}"),
                    make_state_record(run, f"s{n % 20}", state),
                    make_ended_record(run, float(n)),
                ]
            )
            journal.purge(n - 50, n)
            await journal.sync()
        await journal._snapshot_task
        log_bytes, expected, expected_runs = await read_log_bytes(journal), dump_journals(journal), journal.list_runs()
    assert len(log_bytes) < written_bytes / 4
    assert written_bytes < sent_bytes < 2 * written_bytes
    assert b"private" not in log_bytes
    server.kill()
    server.start()
    async with open_shards(server.url) as (journal,):
        assert (dump_journals(journal), journal.list_runs()) == (expected, expected_runs)
        assert journal.get_cell(STATE_CELL, "s19", "keeper") == state


async def test_interrupted_snapshot_is_ignored_and_redone_at_next_start(server, monkeypatch):
    async with open_shards(server.url) as (journal,):
        for n in range(12):
            await commit(journal, r.CellsUpdated(f"s{n % 3}", 1.0, STATE_CELL, {"keeper": bytes([n]) * 300_000}))
        last_seq, snapshot = journal._log.last_seq, asyncio.create_task(journal.write_snapshot())
        while journal._log.last_seq == last_seq:
            await asyncio.sleep(0)
        snapshot.cancel()
        await asyncio.wait([snapshot])
        await commit(journal, make_started_record("after"))
        expected = dump_journals(journal)
    monkeypatch.setattr("raybus.cluster.journal.remote_journal.COMPACTION_THRESHOLD_BYTES", 0)
    for _ in range(2):
        async with open_shards(server.url) as (journal,):
            assert dump_journals(journal) == expected
            assert len(await read_log_bytes(journal)) < 1_000_000


@pytest.mark.parametrize("data", ["none", "older"])
async def test_data_loss_on_server_stops_commits_and_reopening(server, data, tmp_path):
    async with (
        lock_journal(server.url, "bank", 1) as lock,
        open_and_close(open_journal(lock.connection_string, 0, 1)) as journal,
    ):
        loss = asyncio.get_running_loop().create_future()
        lock.on_loss(loss.set_result)
        with server.pause():
            shutil.copytree(server.data_directory, tmp_path / "backup")
        await commit(journal, make_started_record("acknowledged"))
        backend = journal._log.backend
        heartbeat_seq = await backend.get_last_seq("bank:head")
        while await backend.get_last_seq("bank:head") < heartbeat_seq + 2:
            await asyncio.sleep(0.05)
        server.delete_data()
        if data == "older":
            shutil.copytree(tmp_path / "backup", server.data_directory, dirs_exist_ok=True)
        server.start()
        with pytest.raises(JournalError, match="restarted empty, or with older data"):
            await commit(journal, make_started_record("next"))
        assert "restarted empty, or with older data" in str(await loss)
        with pytest.raises(JournalError, match="restarted empty") as caught:
            await open_journal(lock.connection_string, 0, 1)
        assert not isinstance(caught.value, JournalUnavailable)


async def test_app_stops_when_broker_detects_data_loss(server):
    async with run_app(build_bank_app(), server.url) as system:
        log = system._deployment._platform._journals[0]._log
        await log.backend.delete(log.name)
        with pytest.raises(SystemStopped, match=r"stopped\. Journal .* has lost entries"):
            await system.run(Deposit(n=1))


@pytest.mark.parametrize(
    ("corruption", "expected_error"),
    [("missing", "is missing"), ("gap", "lacks some"), ("garbage", "checksum"), ("newer", "Upgrade raybus")],
)
async def test_corrupt_log_is_rejected(server, corruption, expected_error):
    async with open_shards(server.url) as (journal,):
        await commit(journal, make_started_record("a"))
        log = journal._log
        if corruption == "missing":
            await log.backend.delete(log.name)
        elif corruption == "gap":
            await log.backend.trim(log.name, log.last_seq)
        elif corruption == "garbage":
            await log.backend.append(log.name, log.last_seq, b"not an entry")
        else:
            log.format += 1
            await commit(journal, make_started_record("b"))
    with pytest.raises(JournalError, match=expected_error):
        async with open_shards(server.url):
            pass


@pytest.mark.parametrize(
    ("setting", "value", "expected_hint"),
    [("appendonly", "no", "appendonly yes"), ("maxmemory-policy", "allkeys-lru", "maxmemory-policy noeviction")],
)
async def test_non_durable_redis_is_rejected_and_unmodified(redis_server, setting, value, expected_hint):
    async with await connect_redis(redis_server.url) as client:
        await client.config_set(setting, value)
        with pytest.raises(JournalError, match=expected_hint):
            async with build_bank_app().start(redis_server.url):
                pass
        assert await client.dbsize() == 0


async def test_redis_acknowledgement_on_full_disk_is_not_a_commit(redis_server, monkeypatch):
    skip_unless(hasattr(resource, "prlimit"), "needs Linux")
    monkeypatch.setattr(logs, "APPEND_TIMEOUT_SECONDS", 0)
    async with open_shards(redis_server.url) as (journal,):
        resource.prlimit(redis_server.process.pid, resource.RLIMIT_FSIZE, (100_000, -1))
        with pytest.raises(JournalUnavailable, match="cannot write its append-only file"):
            await commit(journal, make_started_record("a", payload=bytes(200_000)))
        redis_server.kill()
        redis_server.start()
        monkeypatch.setattr(logs, "APPEND_TIMEOUT_SECONDS", 10)
        await journal.sync()
    async with open_shards(redis_server.url) as (journal,):
        assert list_run_ids(journal) == ["a"]


async def test_nats_stream_that_can_drop_entries_is_rejected(nats_server):
    async with await connect_nats(nats_server.url) as client:
        await client.jetstream().add_stream(name="raybus_bank_head", subjects=["x"], max_age=3600)
    with pytest.raises(JournalError, match="no limit on age"):
        async with build_bank_app().start(nats_server.url):
            pass


async def test_record_larger_than_nats_max_payload_is_stored(tmp_path):
    with NatsServer(tmp_path, "max_payload: 4096") as server:
        async with open_shards(server.url) as (journal,):
            await commit(journal, make_started_record("a", payload=bytes(100_000)))
        async with open_shards(server.url) as (journal,):
            assert journal.list_records("a") == [make_started_record("a", payload=bytes(100_000))]


@pytest.mark.parametrize("server_class", [RedisServer, NatsServer])
async def test_password_and_tls_work_and_password_is_never_shown(server_class, tmp_path, caplog):
    caplog.set_level("DEBUG")
    error_lines = []

    async def assert_start_fails(url, expected_error):
        with pytest.raises(JournalError, match=expected_error) as caught:
            async with build_bank_app().start(url):
                pass
        error_lines.extend(traceback.format_exception(caught.value))

    with server_class(tmp_path, password="s3cret", tls=True) as server:
        async with run_app(build_bank_app(), server.url) as system:
            assert (await system.run(Deposit(n=1))).output.seen == [1]
            await assert_start_fails(server.url, "is locked by")
        await assert_start_fails(server.url.replace("s3cret", "s3cret2"), "rejected the password")
        await wait_until(
            lambda: all(connection.raddr[1:] != (server.port,) for connection in psutil.Process().net_connections())
        )
    await assert_start_fails(server.url, "Cannot connect")
    await assert_start_fails("postgres://me:s3cret@127.0.0.1", "unknown scheme")
    await assert_start_fails(server.url.replace("s3cret", "s3cret#/"), "percent-encoded")
    assert "s3cret" not in "".join(error_lines) + caplog.text
