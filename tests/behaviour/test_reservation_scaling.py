"""Branches that contend for a run's tokens cause work in proportion to their number."""

import asyncio
import cProfile

import pytest

from raybus import Agent, App, Context, Limits, Message, on, testing

RESERVED_TOKENS = 100_000


class FanOut(Message):
    count: int
    uses_tasks: bool


class Branch(Message):
    index: int


async def pay(ctx):
    await ctx.reserve(RESERVED_TOKENS)
    ctx.spend(1)


class Payer(Agent):
    @on
    async def fan_out(self, request: FanOut, ctx: Context) -> list[Branch]:
        if request.uses_tasks:
            await asyncio.gather(*(pay(ctx) for _ in range(request.count)))
            return []
        return [Branch(index=index) for index in range(request.count)]

    @on
    async def pay_in_branch(self, _: Branch, ctx: Context) -> None:
        await pay(ctx)


async def count_function_calls(count, uses_tasks):
    limits = Limits(max_steps=None, max_tokens=10 * RESERVED_TOKENS + count)
    async with testing.start(App("contention", Payer.options(mailbox=count), limits=limits)) as system:
        with cProfile.Profile() as profile:
            assert (await system.run(FanOut(count=count, uses_tasks=uses_tasks))).tokens == count
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("uses_tasks", [False, True])
async def test_ten_times_the_branches_make_at_most_twelve_times_the_calls(uses_tasks):
    assert await count_function_calls(3_000, uses_tasks) <= 12 * await count_function_calls(300, uses_tasks)
