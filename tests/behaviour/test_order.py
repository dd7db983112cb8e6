"""Delivery order within a session, fairness between sessions, and mailbox backpressure."""

import asyncio
import random

import pytest

from raybus import Agent, Context, Overloaded, on
from tests.apps.basic import NumberLog, Out, Ping, Start
from tests.support.polling import wait_until
from tests.support.systems import create_events, get_failure_reasons, start_system


@pytest.mark.parametrize("shards", [1, 3])
async def test_session_order_is_preserved_across_replicas_retries_and_restarts(shards):
    generator = random.Random(1)

    class RandomDelay(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> Ping:
            await asyncio.sleep(generator.random() / 1000)
            if message.n == 7 and ctx.attempt == 1:
                raise RuntimeError
            return Ping(n=message.n)

    class Recorder(Agent):
        @on
        async def record(self, message: Ping, log: NumberLog) -> None:
            log.numbers.append(message.n)

    async with start_system(
        RandomDelay.options(replicas=3, retries=1), Recorder.options(replicas=2), shards=shards
    ) as system:
        for n in range(30):
            await asyncio.gather(*(system.publish(Start(n=n), session=session) for session in "abcd"))
            if n % 10 == 5:
                await system.crash(["random_delay", "broker", "recorder"][n // 10])
        await system.settle()
        for session in "abcd":
            assert (await system.state(Recorder, session, NumberLog)).numbers == list(range(30))


@pytest.mark.parametrize(("ordered", "expected_concurrency"), [(False, 5), (True, 1)])
async def test_events_of_one_run_are_concurrent_unless_handler_is_ordered(ordered, expected_concurrency):
    active_numbers, concurrency_samples = set(), []

    class FanOut(Agent):
        @on
        async def fan_out(self, message: Start) -> list[Ping]:
            return [Ping(n=message.n * 5 + n) for n in range(5)]

    class Worker(Agent):
        @on(ordered=ordered)
        async def work(self, message: Ping) -> None:
            active_numbers.add(message.n)
            await asyncio.sleep(0.002)
            concurrency_samples.append((len(active_numbers), len({n // 5 for n in active_numbers})))
            active_numbers.remove(message.n)

    async with start_system(FanOut, Worker) as system:
        await asyncio.gather(*(system.run(Start(n=n), session="s") for n in range(3)))
    assert max(concurrency_samples) == (expected_concurrency, 1)


async def test_a_busy_session_does_not_starve_another():
    handled_numbers, events = [], create_events()

    class FanOut(Agent):
        @on
        async def fan_out(self, message: Start) -> list[Ping]:
            return [Ping(n=message.n) for _ in range(message.n)]

    class Slow(Agent):
        @on
        async def work(self, message: Ping) -> None:
            await events["release"].wait()
            handled_numbers.append(message.n)

    async with start_system(FanOut, Slow.options(concurrency=1)) as system:
        await system.publish(Start(n=500))
        await system.publish(Start(n=1))
        await wait_until(lambda: has_queued_count(system, 500))
        events["release"].set()
        await system.settle()
    assert (len(handled_numbers), handled_numbers.index(1)) == (501, 2)


async def has_queued_count(system, count):
    return sum(agent.queued for agent in await system.agents()) == count


def make_blocking_agents(release_event, handled_numbers):
    class Forwarder(Agent):
        @on
        async def handle(self, message: Start) -> Ping:
            return Ping(n=message.n)

    class Blocking(Agent):
        @on
        async def work(self, message: Ping) -> Out:
            await release_event.wait()
            handled_numbers.append(message.n)
            return Out(n=message.n)

    return Forwarder, Blocking


async def test_full_mailbox_blocks_external_publishes_that_can_reach_it():
    release_event, handled_numbers = asyncio.Event(), []
    forwarder, blocking_agent = make_blocking_agents(release_event, handled_numbers)
    async with start_system(forwarder, blocking_agent.options(concurrency=1, mailbox=2)) as system:
        runs = [await system.publish(Ping(n=n)) for n in range(3)]
        blocked_publish, cancelled_publish = (asyncio.create_task(system.publish(Start(n=n))) for n in (3, 4))
        with pytest.raises(Overloaded, match="mailbox of blocking"):
            await system.publish(Start(n=5), block=False)
        assert (await system.run(Out(n=9))).output == Out(n=9)
        assert not blocked_publish.done()
        cancelled_publish.cancel()
        await runs[2].cancel()
        await blocked_publish
        release_event.set()
        await system.settle()
    assert sorted(handled_numbers) == [0, 1, 3]


async def test_drop_oldest_dead_letters_the_dropped_events():
    release_event, handled_numbers = asyncio.Event(), []
    _, blocking_agent = make_blocking_agents(release_event, handled_numbers)
    async with start_system(blocking_agent.options(concurrency=1, mailbox=2, overflow="drop_oldest")) as system:
        runs = [await system.publish(Ping(n=n)) for n in range(6)]
        release_event.set()
        results = [await run.result(check=False) for run in runs]
    assert handled_numbers == [0, 4, 5]
    assert [get_failure_reasons(result) for result in results] == [[], *[["overflow"]] * 3, [], []]


async def test_long_session_queue_blocks_only_that_session():
    release_event, handled_numbers = asyncio.Event(), []
    _, blocking_agent = make_blocking_agents(release_event, handled_numbers)
    async with start_system(blocking_agent) as system:
        await asyncio.gather(*(system.publish(Ping(n=n), session="hot") for n in range(1001)))
        blocked_publishes = [asyncio.create_task(system.publish(Ping(n=n), session="hot")) for n in (1001, 1002)]
        await system.publish(Ping(n=-1), session="cold")
        await system.runs(limit=1)
        assert not any(task.done() for task in blocked_publishes)
        release_event.set()
        await asyncio.gather(*blocked_publishes)
        await system.settle()
    assert [n for n in handled_numbers if n >= 0] == list(range(1003))


async def test_concurrency_limit_applies_across_shards_and_after_ask():
    active_numbers, concurrency_samples = set(), []

    class Asker(Agent):
        @on
        async def handle(self, message: Start, ctx: Context) -> None:
            for _ in range(2):
                active_numbers.add(message.n)
                await asyncio.sleep(0.001)
                concurrency_samples.append(len(active_numbers))
                active_numbers.remove(message.n)
                await ctx.ask(Ping(n=len(concurrency_samples)), Out)

    class Callee(Agent):
        @on
        async def serve(self, message: Ping) -> Out:
            return Out()

    async with start_system(Asker.options(concurrency=2), Callee, shards=3) as system:
        await asyncio.gather(*(system.run(Start(n=n)) for n in range(30)))
    assert (len(concurrency_samples), max(concurrency_samples)) == (60, 2)
