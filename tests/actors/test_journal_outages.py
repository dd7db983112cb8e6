"""While commits to a journal fail, callers get an error and no accepted event is lost."""

import asyncio
import contextlib

import pytest

from raybus import JournalUnavailable
from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.clock import Clock
from raybus.actors.journal.sqlite.writer import create_memory_journal
from raybus.client.system import System, open_system
from raybus.cluster.server_clients import connect_nats, connect_redis
from raybus.supervision.controller.in_process import run_in_process
from tests.apps.bank import Deposit, DepositLog, Keeper, build_bank_app
from tests.support.journals import run_app


@contextlib.contextmanager
def shorten_response_timeout(system, seconds=0.15):
    """Replace the client's response timeout of 30 s with `seconds` for the block."""
    client: BrokerClient = system._client
    original_timeout, client.response_timeout = client.response_timeout, seconds
    for connection in client._connections.values():
        if connection._liveness_timer:
            connection._liveness_timer.cancel()
            connection._check_liveness()
    yield
    client.response_timeout = original_timeout


@contextlib.asynccontextmanager
async def run_app_on(journal):
    app_spec = build_bank_app().spec
    async with (
        contextlib.AsyncExitStack() as stack,
        run_in_process(app_spec, [journal], Clock()) as deployment,
        open_system(System(deployment, app_spec, Clock())) as system,
    ):
        stack.push_async_callback(journal.close)
        yield system


async def assert_call_fails_during_outage_only(system, outage):
    await system.run(Deposit(n=1), session="s")
    large_deposit = Deposit(n=2, note="x" * 200_000)
    async with outage:
        with shorten_response_timeout(system), pytest.raises(JournalUnavailable, match="Accepted events remain"):
            await system.run(large_deposit, session="s", id="second")
    await system.run(large_deposit, session="s", id="second")
    assert (await system.state(Keeper, "s", DepositLog)).seen == [1, 2]


async def test_calls_fail_while_broker_restarts_on_full_disk():
    journal = create_memory_journal()

    @contextlib.asynccontextmanager
    async def fill_disk():
        journal.db.execute("PRAGMA max_page_count = 30")
        yield
        journal.db.execute("PRAGMA max_page_count = 100000")

    async with run_app_on(journal) as system:
        await assert_call_fails_during_outage_only(system, fill_disk())


async def test_calls_fail_while_commit_hangs(monkeypatch):
    journal, sync_allowed = create_memory_journal(), asyncio.Event()
    sync = journal.sync

    async def slow_sync():
        await sync_allowed.wait()
        await sync()

    @contextlib.asynccontextmanager
    async def block_sync():
        sync_allowed.clear()
        yield
        sync_allowed.set()

    sync_allowed.set()
    monkeypatch.setattr(journal, "sync", slow_sync)
    async with run_app_on(journal) as system:
        await assert_call_fails_during_outage_only(system, block_sync())


async def test_idle_run_is_awaited_beyond_response_timeout():
    async with run_app_on(create_memory_journal()) as system:
        run = await system.publish(Deposit(n=1, note="later"))
        with shorten_response_timeout(system, 0.08), pytest.raises(TimeoutError):
            await asyncio.wait_for(run.result(), 0.32)


@pytest.mark.parametrize("fault", ["killed", "paused", "full"])
@pytest.mark.parametrize("server_kind", ["redis", "nats"])
async def test_calls_fail_while_server_is_down_or_full(server_kind, fault, request, monkeypatch):
    monkeypatch.setattr("raybus.cluster.journal.fenced_log.APPEND_TIMEOUT_SECONDS", 0.05)
    server = request.getfixturevalue(f"{server_kind}_server")

    async def set_storage_full(is_full):
        if server_kind == "redis":
            async with await connect_redis(server.url) as client:
                await client.config_set("maxmemory", int(is_full))
            return
        async with await connect_nats(server.url) as client:
            for stream in await client.jetstream().streams_info():
                await client.jetstream().update_stream(stream.config, max_bytes=100_000 if is_full else -1)

    @contextlib.asynccontextmanager
    async def outage():
        if fault == "killed":
            server.kill()
            yield
            server.start()
        elif fault == "paused":
            with server.pause():
                yield
        else:
            await set_storage_full(True)
            yield
            await set_storage_full(False)

    async with run_app(build_bank_app(), server.url) as system:
        await assert_call_fails_during_outage_only(system, outage())
    async with run_app(build_bank_app(), server.url) as system:
        assert (await system.state(Keeper, "s", DepositLog)).seen == [1, 2]
