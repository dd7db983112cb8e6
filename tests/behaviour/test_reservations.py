"""Tasks that share a token budget wait for each other's reservations, and a deadlock among them fails the run."""

import asyncio

import pytest

from raybus import Agent, App, Context, Limits, Message, on, testing


class Begin(Message):
    pass


class Subtask(Message):
    is_free: bool = False


class Receipt(Message):
    pass


async def pay(ctx: Context) -> None:
    await ctx.reserve(80)
    await asyncio.sleep(0.01)
    ctx.spend(5)


async def pay_in_tasks(ctx):
    await asyncio.gather(*(pay(ctx) for _ in range(3)))


async def pay_in_steps(ctx):
    await asyncio.gather(*(ctx.step("pay", pay, ctx) for _ in range(3)))


async def pay_concurrently_with_asks(ctx):
    await asyncio.gather(pay(ctx), ctx.gather([Subtask(), Subtask()], Receipt))


async def reserve_across_ask(ctx):
    async def hold_reservation():
        await ctx.reserve(80)
        await ctx.ask(Subtask(is_free=True), Receipt)
        ctx.spend(5)

    await asyncio.gather(hold_reservation(), pay(ctx), pay(ctx))


async def reserve_across_several_asks(ctx):
    async def hold_reservation() -> None:
        await ctx.reserve(80)
        await ctx.gather([Subtask(is_free=True)] * 3, Receipt)
        ctx.spend(5)

    await asyncio.gather(*(ctx.step("hold", hold_reservation) for _ in range(3)))


async def pay_while_parent_reserves(ctx):
    await ctx.reserve(80)
    child = asyncio.create_task(pay(ctx))
    await asyncio.sleep(0.05)
    ctx.spend(10)
    await child


async def spend_in_child_task(ctx):
    async def call() -> None:
        await asyncio.sleep(0.05)
        ctx.spend(10)

    await ctx.reserve(80)
    await asyncio.gather(ctx.step("call", call), ctx.ask(Subtask(), Receipt))


async def reserve_in_finished_task(ctx):
    for _ in range(3):
        await asyncio.create_task(ctx.reserve(80))
        ctx.spend(5)


async def pay_within_one_step(ctx):
    async def pay_thrice() -> None:
        for _ in range(3):
            await pay(ctx)

    await ctx.step("pay", pay_thrice)


async def pay_after_cancelled_reservation(ctx):
    reservation_task = asyncio.create_task(ctx.reserve(80))
    await asyncio.sleep(0)
    reservation_task.cancel()
    await ctx.ask(Subtask(is_free=True), Receipt)
    await pay_in_tasks(ctx)


async def deadlock_on_own_reservation(ctx):
    await ctx.reserve(80)
    await pay(ctx)


async def deadlock_on_parent(ctx):
    await ctx.reserve(80)
    await pay_in_tasks(ctx)


async def deadlock_on_asker(ctx):
    await ctx.reserve(80)
    await ctx.ask(Subtask(), Receipt)


async def deadlock_in_one_of_several_asks(ctx):
    await ctx.reserve(80)
    await ctx.gather([Subtask(is_free=True), Subtask()], Receipt)


async def deadlock_on_unspent_reservation(ctx):
    await asyncio.gather(ctx.reserve(80), pay(ctx))


async def deadlock_on_own_step(ctx):
    async def overspend() -> None:
        ctx.spend(30)
        await pay(ctx)

    await ctx.step("pay", overspend)


async def deadlock_on_earlier_task(ctx):
    earlier_task = asyncio.create_task(ctx.ask(Subtask(), Receipt))
    await ctx.reserve(80)
    await earlier_task


async def deadlock_on_sibling_event(ctx):
    paid = asyncio.Event()

    async def hold_reservation():
        await ctx.reserve(80)
        await paid.wait()

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(hold_reservation())
        tasks.create_task(pay(ctx)).add_done_callback(lambda _: paid.set())


def start_payer(handle):
    class Payer(Agent):
        @on
        async def begin(self, _: Begin, ctx: Context) -> None:
            await handle(ctx)

        @on
        async def run_subtask(self, subtask: Subtask, ctx: Context) -> Receipt:
            if not subtask.is_free:
                await pay(ctx)
            return Receipt()

    return testing.start(App("pay", Payer, limits=Limits(max_tokens=100)))


async def run_payer(handle):
    async with start_payer(handle) as system, asyncio.timeout(10):
        return await system.run(Begin(), check=False)


@pytest.mark.parametrize(
    "handle",
    [
        pay_in_tasks,
        pay_in_steps,
        pay_concurrently_with_asks,
        reserve_across_ask,
        reserve_across_several_asks,
        pay_while_parent_reserves,
        spend_in_child_task,
        reserve_in_finished_task,
        pay_within_one_step,
        pay_after_cancelled_reservation,
    ],
)
async def test_task_waits_for_tokens_that_another_task_will_release(handle):
    result = await run_payer(handle)
    assert (result.status, result.tokens) == ("done", 15)


@pytest.mark.parametrize(
    "handle",
    [
        deadlock_on_own_reservation,
        deadlock_on_parent,
        deadlock_on_asker,
        deadlock_in_one_of_several_asks,
        deadlock_on_unspent_reservation,
        deadlock_on_own_step,
        deadlock_on_earlier_task,
    ],
)
async def test_reservation_deadlock_fails_the_run(handle):
    assert [error.reason for error in (await run_payer(handle)).errors] == ["tokens"]


async def test_untraceable_reservation_deadlock_fails_the_run_after_turn_timeout():
    async with start_payer(deadlock_on_sibling_event) as system:
        run = await system.publish(Begin())
        await system.advance(290)
        assert await run.status() == "running"
        await system.advance(20)
        assert await run.status() == "failed"
        assert [error.reason for error in (await run.result(check=False)).errors] == ["tokens"]
