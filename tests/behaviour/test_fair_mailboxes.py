"""Mailboxes share their capacity between priorities, tenants and sessions, and block only those that fill them."""

import asyncio
import gc
from collections import Counter, deque
from types import SimpleNamespace

import pytest

from raybus import Agent, App, Context, Message, Overloaded, on
from raybus.actors.broker.state import mailbox, occupancy
from raybus.actors.broker.state.passivation import PassivationManager
from raybus.actors.broker.state.payload_store import HeldPayload
from raybus.actors.replica import scheduler
from raybus.actors.replica.turn_order import insert_turn
from tests.apps.basic import Out, Ping, Start
from tests.support.polling import wait_until
from tests.support.systems import start_system


class Work(Message):
    text: str = ""


class FanOut(Agent):
    @on
    async def fan_out(self, message: Start, ctx: Context) -> list[Work]:
        return [Work(text="x" * 1000)] * message.n


def make_gated_worker(**options):
    """Return an agent with one slot, the list of the contexts that it has started, and a semaphore that ends turns."""
    contexts, permits = [], asyncio.Semaphore(0)

    class Worker(Agent):
        @on
        async def work(self, message: Work, ctx: Context) -> None:
            contexts.append(ctx)
            await permits.acquire()

    return Worker.options(concurrency=1, **options), contexts, permits


def release_turns(permits, count=20_000):
    for _ in range(count):
        permits.release()


async def publish_many(system, count, **options):
    return await asyncio.gather(*(system.publish(Work(), **options) for _ in range(count)))


async def wait_for_queued_count(system, name, count):
    async def has_count():
        return [agent.queued for agent in await system.agents() if agent.name == name] == [count]

    await wait_until(has_count)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("options", [{"tenant": "chat"}, {"tenant": "batch", "priority": 1}])
async def test_other_tenant_or_higher_priority_waits_only_for_the_running_turn(shards, options):
    worker, contexts, permits = make_gated_worker(mailbox=10)
    async with start_system(worker, shards=shards) as system:
        flood = asyncio.ensure_future(publish_many(system, 100, tenant="batch"))
        await wait_for_queued_count(system, "worker", 10 * shards)
        with pytest.raises(Overloaded, match="mailbox of worker"):
            await system.publish(Work(), tenant="batch", block=False)
        run = await system.publish(Work(), block=False, **options)
        await system.agents()
        release_turns(permits)
        await flood
        await system.settle()
    assert ([ctx.run for ctx in contexts].index(run.id), len(contexts)) == (1, 101)


def test_turn_overtakes_prefetched_turns_of_a_lower_priority_or_a_flooding_tenant():
    def make_turn(tenant, priority):
        return SimpleNamespace(request=SimpleNamespace(tenant=tenant, priority=priority), overtake_count=0)

    for priority, expected in [(1, "bbbbbbbbbabaa"), (0, "bababa" + "b" * 7), (-1, "aaa" + "b" * 10)]:
        queue = deque(make_turn("a", 0) for _ in range(3))
        for _ in range(10):
            turn = make_turn("b", priority)
            insert_turn(queue, turn) if queue[-1].request.tenant == "a" else queue.append(turn)
        assert "".join(turn.request.tenant for turn in queue) == expected


async def test_tenants_share_equally_and_a_lower_priority_keeps_a_tenth(monkeypatch):
    monkeypatch.setattr(scheduler, "_MAX_PREFETCH_COUNT", 0)
    worker, contexts, permits = make_gated_worker()
    async with start_system(worker) as system:
        await publish_many(system, 41, tenant="low", priority=-1)
        await publish_many(system, 300, tenant="large")
        await publish_many(system, 100, tenant="small")
        release_turns(permits)
        await system.settle()
    assert Counter(ctx.tenant for ctx in contexts[1:201]) == {"large": 90, "small": 90, "low": 20}


async def test_priority_does_not_reorder_a_session():
    worker, contexts, permits = make_gated_worker()
    async with start_system(worker) as system:
        for priority in range(5):
            await system.publish(Work(), "chat", priority=priority)
        release_turns(permits)
        await system.settle()
    assert [ctx.priority for ctx in contexts] == [0, 1, 2, 3, 4]


async def test_full_mailbox_admits_each_tenant_up_to_its_share():
    worker, _, permits = make_gated_worker(mailbox=12)
    async with start_system(worker) as system:
        await publish_many(system, 13, tenant="a")
        for tenant, share in [("b", 6), ("c", 4)]:
            await publish_many(system, share, tenant=tenant, block=False)
            with pytest.raises(Overloaded):
                await system.publish(Work(), tenant=tenant, block=False)
        release_turns(permits)


async def test_cancelled_blocked_publishes_leave_nothing_in_the_broker():
    worker, contexts, permits = make_gated_worker(mailbox=1)
    work = Work(text="x" * 17_000)

    def count_stored_requests():
        return sum(type(item) is HeldPayload and len(item) // 100 == 170 for item in gc.get_objects())

    async with start_system(worker) as system:
        await publish_many(system, 2)
        publishes = [asyncio.create_task(system.publish(work, name)) for name in [None, "a", "b"] * 20]
        await wait_for_queued_count(system, "worker", 1)
        kept_publish = publishes.pop()
        for publish in publishes:
            publish.cancel()
        await asyncio.wait(publishes)
        del publishes, publish
        await wait_for_queued_count(system, "worker", 1)
        assert count_stored_requests() == 1
        release_turns(permits)
        await (await kept_publish).result()
    assert [ctx.session for ctx in contexts[2:]] == ["b"]


async def test_deploy_with_a_larger_mailbox_admits_blocked_publishes():
    worker, _, permits = make_gated_worker(mailbox=2)
    async with start_system(worker) as system:
        flood = asyncio.ensure_future(publish_many(system, 6))
        await wait_for_queued_count(system, "worker", 2)
        deploy = asyncio.create_task(system.deploy(App("test", worker.options(mailbox=50), outputs=[Out])))
        await flood
        release_turns(permits)
        await deploy


async def test_drop_oldest_drops_from_the_tenant_with_the_most_events():
    worker, contexts, permits = make_gated_worker(mailbox=3, overflow="drop_oldest")
    async with start_system(worker) as system:
        await publish_many(system, 2, tenant="quiet")
        await publish_many(system, 10, tenant="noisy")
        release_turns(permits)
        await system.settle()
    assert Counter(ctx.tenant for ctx in contexts) == {"quiet": 2, "noisy": 2}


@pytest.mark.parametrize(("capacity", "max_bytes"), [(100, 2**28), (10_000, 100_000)])
async def test_fan_out_blocks_only_its_own_session(monkeypatch, capacity, max_bytes):
    for module in (mailbox, occupancy):
        monkeypatch.setattr(module, "MAX_MAILBOX_BYTES", max_bytes)
    worker, contexts, permits = make_gated_worker(mailbox=capacity)
    async with start_system(FanOut, worker) as system:
        await system.publish(Start(n=300), "bulk")
        await wait_for_queued_count(system, "worker", 299)
        with pytest.raises(Overloaded):
            await system.publish(Start(n=1), "bulk", block=False)
        blocked_publish = asyncio.create_task(system.publish(Start(n=1), "bulk"))
        await system.publish(Work(), "other", block=False)
        release_turns(permits)
        await blocked_publish
        await system.settle()
    assert ([ctx.session for ctx in contexts].index("other"), len(contexts)) == (2, 302)


async def test_many_fan_outs_still_cause_backpressure():
    worker, _, permits = make_gated_worker(mailbox=100)
    async with start_system(FanOut, worker) as system:
        for index in range(10):
            await system.publish(Start(n=20), block=False)
            await wait_for_queued_count(system, "worker", 20 * index + 19)
        with pytest.raises(Overloaded):
            await system.publish(Start(n=1), block=False)
        release_turns(permits)


@pytest.mark.parametrize("crashes_broker", [False, True])
async def test_backlog_of_a_hung_observer_waits_on_disk_and_keeps_its_order(monkeypatch, crashes_broker):
    managers, initialize = [], PassivationManager.__init__
    monkeypatch.setattr(
        PassivationManager, "__init__", lambda self, *args: (managers.append(self), initialize(self, *args))[1]
    )
    observed, is_released = [], asyncio.Event()

    class Echo(Agent):
        @on
        async def echo(self, message: Ping) -> Out:
            return Out(n=message.n)

    class Auditor(Agent):
        @on(observe=True)
        async def record_event(self, event: Ping | Out, ctx: Context) -> None:
            await is_released.wait()
            observed.append((ctx.session, type(event), event.n))

    async with start_system(Echo, Auditor.options(concurrency=1, mailbox=20)) as system:
        for n, session in enumerate([*(f"s{index}" for index in range(200)), "s150", "s150"]):
            await (await system.publish(Ping(n=n), session, block=False)).result()
        if crashes_broker:
            await system.crash("broker")
        await wait_for_queued_count(system, "auditor", 199)
        assert len(managers[-1]._projection.runs) < 20
        is_released.set()
        await system.settle()
        assert not managers[-1].runs
    assert len(observed) == len(set(observed)) == 404
    assert [entry[1:] for entry in observed if entry[0] == "s150"] == [
        (message_type, n) for n in (150, 200, 201) for message_type in (Ping, Out)
    ]
