"""A rate is a fair queue, whose waiting turns hold no slot and use up no deadline."""

import asyncio
import time
from collections import Counter

import pytest
from msgspec import msgpack

from raybus import Agent, Context, Limits, Overloaded, Rate, on, testing
from raybus.actors.broker.state import mailbox
from raybus.actors.client.broker_client import _ShardConnection
from raybus.actors.journal.interface import RATE_CELL
from raybus.actors.journal.sqlite.directory import open_directory_shard
from raybus.actors.protocol.records import CellsUpdated
from tests.apps.basic import NumberLog, Out, Ping, Start
from tests.support.polling import wait_until
from tests.support.systems import get_failure_reasons, start_system


@pytest.fixture(autouse=True)
def shorten_turn_wait(monkeypatch):
    monkeypatch.setattr(testing, "_TURN_WAIT_TIMEOUT_SECONDS", 0.1)


def make_caller(**options):
    """Return an agent that makes `Start.n` throttled calls in a turn, and the list of the calls' contexts."""
    calls = []

    class Caller(Agent):
        @on
        async def call_api(self, message: Start, ctx: Context) -> None:
            async def make_call():
                await ctx.throttle("api")
                calls.append(ctx)

            await asyncio.gather(*(make_call() for _ in range(message.n)))

        @on
        async def answer_locally(self, message: Ping) -> Out:
            return Out(n=message.n)

    return Caller.options(**options), calls


async def publish_many(system, count, **options):
    return await asyncio.gather(*(system.publish(Start(n=1), **options) for _ in range(count)))


async def wait_for_throttled_count(system, count):
    async def has_count():
        shards = await system.get_shard_stats()
        return sum(mailbox.throttled for shard in shards for mailbox in shard.mailboxes.values()) == count

    await wait_until(has_count)


async def test_cancelled_waiters_use_no_permits():
    caller, calls = make_caller()
    async with start_system(caller, rates={"api": Rate(5, per=60)}, shards=2) as system:
        runs = await publish_many(system, 55)
        await wait_for_throttled_count(system, 50)
        await asyncio.gather(*(run.cancel() for run in runs))
        await system.publish(Start(n=1), "next")
        await wait_for_throttled_count(system, 1)
        await system.advance(61)
        assert [ctx.session for ctx in calls[5:]] == ["next"]


@pytest.mark.parametrize("process", ["caller", "broker"])
async def test_restart_neither_books_nor_forgets_permits(process):
    caller, calls = make_caller()
    async with start_system(caller, rates={"api": Rate(5, per=60)}) as system:
        await publish_many(system, 55)
        await wait_for_throttled_count(system, 50)
        await system.crash(process)
        await system.publish(Start(n=1), tenant="chat")
        await wait_for_throttled_count(system, 51)
        assert len(calls) == 5
        await system.advance(61)
        assert Counter(ctx.tenant for ctx in calls) == {None: 9, "chat": 1}


async def test_sessions_take_turns():
    caller, calls = make_caller()
    async with start_system(caller, rates={"api": Rate(4, per=60)}) as system:
        await system.publish(Start(n=600), "bulk")
        await wait_for_throttled_count(system, 1)
        run = await system.publish(Start(n=1), "chat")
        await wait_for_throttled_count(system, 2)
        assert await run.waits_for() == ["caller waits for the rate 'api'"]
        await system.advance(61)
        assert Counter(ctx.session for ctx in calls[4:]) == {"bulk": 3, "chat": 1}


async def test_waiting_turns_hold_no_slot():
    caller, _ = make_caller(concurrency=2)
    async with start_system(caller, rates={"api": Rate(1, per=3600)}) as system:
        await publish_many(system, 101)
        await wait_for_throttled_count(system, 100)
        assert (await system.run(Ping(n=7))).output == Out(n=7)


async def test_tenants_share_a_rate_and_a_lower_priority_keeps_a_tenth():
    caller, calls = make_caller(replicas=2)
    async with start_system(caller, rates={"api": Rate(40, per=60)}, shards=2) as system:
        await system.run(Start(n=40))
        await publish_many(system, 30, tenant="low", priority=-1)
        await publish_many(system, 90, tenant="large")
        await publish_many(system, 30, tenant="small")
        await wait_for_throttled_count(system, 150)
        await system.advance(61)
        assert Counter(ctx.tenant for ctx in calls[40:]) == {"large": 18, "small": 18, "low": 4}


async def test_each_tenant_has_the_whole_count_with_per_tenant_across_a_broker_crash():
    caller, calls = make_caller()
    async with start_system(caller, rates={"api": Rate(2, per=60, per_tenant=True)}) as system:
        for tenant in ("a", "b", None):
            await publish_many(system, 3, tenant=tenant)
        await wait_for_throttled_count(system, 3)
        await system.crash("broker")
        await system.run(Start(n=2), tenant="c")
        await wait_for_throttled_count(system, 3)
        assert Counter(ctx.tenant for ctx in calls) == {"a": 2, "b": 2, "c": 2, None: 2}
        await system.advance(61)
        assert len(calls) == 11
    with pytest.raises(ValueError, match="per_tenant of a Rate must be True or False"):
        Rate(1, per_tenant="a")


async def test_permit_of_a_turn_that_waits_for_a_slot_counts_from_its_use():
    call_count, is_released = 0, asyncio.Event()

    class Caller(Agent):
        @on
        async def call_api(self, message: Start, ctx: Context) -> None:
            nonlocal call_count
            await ctx.throttle("api")
            call_count += 1

        @on
        async def hold_slot(self, message: Ping) -> None:
            await is_released.wait()

    async with start_system(Caller.options(concurrency=1), rates={"api": Rate(1, per=60)}) as system:
        await publish_many(system, 4)
        await wait_for_throttled_count(system, 3)
        await system.publish(Ping())
        await system.advance(200)
        is_released.set()
        call_counts = []
        for _ in range(3):
            await system.advance(60)
            call_counts.append(call_count)
        assert call_counts == [2, 3, 4]


async def test_permits_that_reach_a_paused_replica_are_not_used_together(monkeypatch):
    caller, calls = make_caller()
    delayed_batches, is_paused = [], False
    on_items = _ShardConnection.on_items

    def delay_responses_to_replicas(connection, items):
        if is_paused and connection._client is not system._client:
            delayed_batches.append((connection, items))
        else:
            on_items(connection, items)

    monkeypatch.setattr(_ShardConnection, "on_items", delay_responses_to_replicas)
    async with start_system(caller, rates={"api": Rate(1, per=60)}) as system:
        await publish_many(system, 20)
        await wait_for_throttled_count(system, 19)
        is_paused = True
        await system.advance(8 * 60 + 30)
        is_paused = False
        assert (len(calls), len(delayed_batches)) == (1, 8)
        for connection, items in delayed_batches:
            on_items(connection, items)
        await system.publish(Start(n=1), tenant="chat", priority=1)
        await wait_for_throttled_count(system, 12)
        await system.advance(1)
        assert len(calls) == 2
        await system.advance(60)
        assert [ctx.tenant for ctx in calls] == [None, None, "chat"]


async def test_waiting_turns_cause_backpressure_for_their_tenant_only(monkeypatch):
    monkeypatch.setattr(mailbox, "MIN_THROTTLED_CAPACITY", 10)
    caller, _ = make_caller(mailbox=10)
    async with start_system(caller, rates={"api": Rate(1, per=60)}) as system:
        await system.run(Start(n=1))
        await publish_many(system, 10)
        await wait_for_throttled_count(system, 10)
        with pytest.raises(Overloaded):
            await system.publish(Start(n=1), block=False)
        blocked_publish = asyncio.create_task(system.publish(Start(n=1)))
        await system.run(Ping(), tenant="chat")
        await system.advance(61)
        await blocked_publish


@pytest.mark.parametrize("session", [None, "shared"])
async def test_wait_for_a_rate_does_not_count_towards_the_deadline(session):
    class Caller(Agent):
        @on
        async def call_api(self, message: Start, log: NumberLog, ctx: Context) -> Ping:
            await ctx.throttle("api")
            return Ping(n=message.n)

    class Finisher(Agent):
        @on
        async def finish(self, message: Ping) -> None:
            if message.n == 3:
                await asyncio.Event().wait()

    options = {"rates": {"api": Rate(1, per=86_400)}, "limits": Limits(deadline=3_600, timeout=None)}
    async with start_system(Caller, Finisher, **options) as system:
        runs = [await system.publish(Start(n=n), session) for n in range(4)]
        await wait_for_throttled_count(system, 1 if session else 3)
        await system.advance(86_400 * 3 + 1_000)
        await system.crash("broker")
        await system.advance(1_000)
        assert [await run.status() for run in runs] == ["done", "done", "done", "running"]
        await system.advance(3_600)
        assert get_failure_reasons(await runs[3].result(check=False)) == ["deadline"]


async def test_format_1_cells_count_and_their_future_bookings_expire_after_one_window(tmp_path):
    caller, calls = make_caller()
    options = {"rates": {"api": Rate(3, per=60)}, "journal_directory": tmp_path}
    async with start_system(caller, **options):
        pass
    journal, now = open_directory_shard(tmp_path, 0, 1), time.time()
    grants = [(7, now - 30, 1), (8, now + 500, 1), (9, now + 540, 1)]
    journal.write([CellsUpdated("api", now, RATE_CELL, {str(grant[0] % 3): msgpack.encode(grant) for grant in grants})])
    await journal.sync()
    await journal.close()
    async with start_system(caller, **options) as system:
        await publish_many(system, 3)
        await wait_for_throttled_count(system, 3)
        await system.advance(35)
        assert len(calls) == 1
        await system.advance(30)
        assert len(calls) == 3
    journal = open_directory_shard(tmp_path, 0, 1)
    assert [len(msgpack.decode(cell)) for cell in journal.list_cells(RATE_CELL, "api")] == [4, 4, 4]
    await journal.close()
