"""A jump of the wall clock changes no deadline, rate, reservation or backoff."""

import asyncio

import pytest

from raybus import Agent, Budget, Context, Limits, Rate, on, testing
from tests.apps.basic import Start
from tests.support.polling import wait_until
from tests.support.systems import get_failure_reasons, start_system

pytestmark = [
    pytest.mark.parametrize("jump_seconds", [2 * 86_400, -3_600]),
    pytest.mark.parametrize("crashes_broker", [False, True]),
]


@pytest.fixture(autouse=True)
def shorten_turn_wait(monkeypatch):
    monkeypatch.setattr(testing, "_TURN_WAIT_TIMEOUT_SECONDS", 0.05)


async def jump_wall_clock(system, seconds, crashes_broker):
    clock = system._adjustable_clock
    get_utc = clock.utc
    clock.utc = lambda: get_utc() + seconds
    await system.agents()
    if crashes_broker:
        await system.crash("broker")


async def test_deadline_keeps_its_remaining_time(jump_seconds, crashes_broker):
    class Stuck(Agent):
        @on
        async def wait_forever(self, message: Start) -> None:
            await asyncio.Event().wait()

    async with start_system(Stuck, limits=Limits(deadline=100)) as system:
        run = await system.publish(Start())
        await system.advance(60)
        await jump_wall_clock(system, jump_seconds, crashes_broker)
        await system.advance(30)
        assert await run.status() == "running"
        await system.advance(20)
        assert await run.status() == "failed"
        assert get_failure_reasons(await run.result(check=False)) == ["deadline"]


async def test_rate_keeps_its_window(jump_seconds, crashes_broker):
    class Caller(Agent):
        @on
        async def call_api(self, message: Start, ctx: Context) -> None:
            await ctx.throttle("api")

    async with start_system(Caller, rates={"api": Rate(1, per=60)}) as system:
        await system.run(Start())
        run = await system.publish(Start())
        await jump_wall_clock(system, jump_seconds, crashes_broker)
        await system.advance(50)
        assert await run.status() == "running"
        await system.advance(15)
        assert await run.status() == "done"


async def test_reservation_keeps_waiting_for_its_budget(jump_seconds, crashes_broker):
    sessions, is_released = [], asyncio.Event()

    class Buyer(Agent):
        @on
        async def buy(self, message: Start, ctx: Context) -> None:
            await ctx.reserve(60)
            sessions.append(ctx.session)
            await is_released.wait()
            ctx.spend(10)

    async with start_system(Buyer, budget=Budget(max_tokens=100, per=30 * 86_400)) as system:
        if crashes_broker:  # Before the reservations, which a crash would forfeit.
            await system.crash("broker")
        runs = [await system.publish(Start()) for _ in range(2)]
        await system.advance(1)
        await jump_wall_clock(system, jump_seconds, crashes_broker=False)
        await system.advance(1)
        assert len(sessions) == 1
        is_released.set()
        assert [(await run.result(check=False)).status for run in runs] == ["done", "done"]


async def test_backoff_ends_on_time(jump_seconds, crashes_broker):
    attempts = []

    class Flaky(Agent):
        @on
        async def fail_once(self, message: Start, ctx: Context) -> None:
            attempts.append(ctx.attempt)
            if ctx.attempt == 1:
                raise RuntimeError

    async with start_system(Flaky.options(retries=1)) as system:
        run = await system.publish(Start())
        await wait_until(lambda: attempts)
        await jump_wall_clock(system, jump_seconds, crashes_broker)
        await system.advance(10)
        await wait_until(lambda: attempts == [1, 2], timeout=5)
        assert (await run.result()).status == "done"
