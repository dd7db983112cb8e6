"""A standby waits for the journal's lock."""

import asyncio

import pytest

from raybus import JournalError
from raybus.cluster.journal.factory import lock_journal, open_backend
from raybus.cluster.journal.ownership import OwnershipLease
from tests.support.polling import wait_until

pytestmark = pytest.mark.usefixtures("short_heartbeat_interval")


@pytest.fixture(params=["directory", "redis_server", "nats_server"])
def location(request, tmp_path):
    return str(tmp_path) if request.param == "directory" else request.getfixturevalue(request.param).url


async def test_standbys_take_over_one_at_a_time(location, caplog):
    owners = asyncio.Queue()

    async def run_standby():
        async with lock_journal(location, "bank", 1, is_standby=True):
            await owners.put(asyncio.current_task())
            await asyncio.Event().wait()

    async with lock_journal(location, "bank", 1, is_standby=True):
        standby_tasks = {asyncio.create_task(run_standby()) for _ in range(3)}
        await wait_until(lambda: caplog.text.count("is on standby") == 3)
        assert owners.empty()
    for _ in range(2):
        owner_task = await owners.get()
        with pytest.raises(JournalError, match="standby=True"):
            async with lock_journal(location, "bank", 1):
                pass
        assert owners.empty()
        standby_tasks.remove(owner_task)
        owner_task.cancel()
        await asyncio.wait([owner_task])
    standby_tasks.pop().cancel()
    await asyncio.wait(asyncio.all_tasks() - {asyncio.current_task()})


async def test_standby_outlasts_a_server_outage_and_takes_over_from_a_dead_owner(redis_server, monkeypatch, caplog):
    async def take_over():
        async with lock_journal(redis_server.url, "bank", 1, is_standby=True):
            return await dead_lease.renew_until_lost()

    monkeypatch.setattr("raybus.cluster.journal.ownership.LEASE_TIMEOUT_SECONDS", 0.2)
    backend = await open_backend(redis_server.url)
    dead_lease = OwnershipLease(backend, "bank")
    await dead_lease.acquire()
    redis_server.kill()
    standby_task = asyncio.create_task(take_over())
    await wait_until(lambda: "cannot be reached" in caplog.text)
    redis_server.start()
    assert "took over" in str(await standby_task)
    await backend.close()


async def test_standby_on_memory_journal_is_rejected():
    with pytest.raises(JournalError, match='got journal="memory"'):
        async with lock_journal("memory", "bank", 1, is_standby=True):
            pass
