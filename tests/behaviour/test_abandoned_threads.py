"""A synchronous handler that is cancelled while it blocks does not hold up later runs."""

import asyncio
import threading

import pytest

from raybus import Agent, on
from raybus.actors.replica.abandoned_threads import MIN_GRACE_SECONDS
from tests.apps.basic import NumberLog, Out, Start
from tests.support.polling import wait_until
from tests.support.systems import start_system


class Blocker(Agent):
    """Blocks on a negative number until `may_return` is set. Each output tells whether its thread built the agent."""

    def __init__(self, may_return, blocked_numbers):
        self.may_return, self.blocked_numbers = may_return, blocked_numbers
        self.thread = threading.current_thread()

    @on
    def handle(self, start: Start, log: NumberLog) -> Out:
        log.numbers.append(start.n)
        if start.n < 0:
            self.blocked_numbers.append(start.n)
            self.may_return.wait()
            self.blocked_numbers.remove(start.n)
        return Out(n=len(log.numbers), text=str(self.thread is threading.current_thread()))


@pytest.fixture
def may_return():
    yield (event := threading.Event())
    event.set()


async def cancel_blocked_run(system, blocked_numbers, n=-1):
    run = await system.publish(Start(n=n), session="a")
    await wait_until(lambda: n in blocked_numbers)
    await run.cancel()


async def wait_until_queued(run):
    async def is_queued():
        return await run.waits_for() == ["'start' waits for blocker to have a free slot"]

    await wait_until(is_queued)


async def test_agent_with_one_slot_restarts_and_the_next_run_does_not_see_the_cancelled_state(may_return):
    blocked_numbers = []
    async with start_system(Blocker.bind(may_return, blocked_numbers)) as system:
        await cancel_blocked_run(system, blocked_numbers)
        run = await system.publish(Start(n=1), session="a")
        await wait_until_queued(run)
        assert (await asyncio.wait_for(run.result(), 10)).output == Out(n=1, text="True")
        assert blocked_numbers == [-1]
        may_return.set()
        await wait_until(lambda: not blocked_numbers)
        assert (await system.state(Blocker, "a", NumberLog)).numbers == [1]
        assert len(await system.restarts()) == 1


@pytest.mark.parametrize("is_needed", [False, True])
async def test_agent_does_not_restart_if_its_thread_returns_in_time_or_is_not_needed(is_needed, may_return):
    blocked_numbers = []
    async with start_system(Blocker.bind(may_return, blocked_numbers)) as system:
        await cancel_blocked_run(system, blocked_numbers)
        if is_needed:
            await wait_until_queued(await system.publish(Start(n=1), session="b"))
        else:
            await system.advance(10 * MIN_GRACE_SECONDS)
        may_return.set()
        assert (await system.run(Start(n=1), session="a")).output == Out(n=1, text="True")
        await system.advance(10 * MIN_GRACE_SECONDS)
        assert not await system.restarts()


async def test_thread_safe_agent_abandons_at_most_concurrency_threads_before_it_restarts(may_return):
    blocked_numbers = []
    async with start_system(Blocker.options(concurrency=2).bind(may_return, blocked_numbers)) as system:
        for n in (-1, -2):
            await cancel_blocked_run(system, blocked_numbers, n)
        assert (await system.run(Start(n=1), session="a")).output.n == 1
        assert not await system.restarts()
        await cancel_blocked_run(system, blocked_numbers, -3)
        await system.advance(0)
        assert (await asyncio.wait_for(system.run(Start(n=2), session="a"), 10)).output.n == 2
        assert len(await system.restarts()) == 1
