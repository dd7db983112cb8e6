"""Which call gets a step record, or a result given to `resolve_step`, when an attempt makes other calls."""

import asyncio
import contextlib
import itertools

import pytest

from raybus import Agent, Context, on
from tests.apps.basic import Out, Start
from tests.support.systems import get_failure_reasons, start_system


@pytest.mark.parametrize("identity", ["argument", "capture", "position"])
async def test_resolved_result_is_not_given_to_a_new_sibling_call(identity):
    charges = []

    class Shop(Agent):
        @on
        async def order(self, _: Start, ctx: Context) -> Out:
            async def pay(item):
                async def charge(*_) -> str:
                    charges.append(item)
                    return item

                async def charge_without_capture(*_) -> str:
                    charges.append("ba"[len(charges)])
                    return charges[-1]

                function = charge_without_capture if identity == "position" else charge
                return await ctx.once("charge", function, f"memo {ctx.attempt}", *[item] * (identity == "argument"))

            async def pay_unless_first_attempt(item):
                return None if (item, ctx.attempt) == ("a", 1) else await pay(item)

            receipts = await asyncio.gather(*map(pay_unless_first_attempt, "ab"))
            if ctx.attempt == 1:
                raise ConnectionError
            return Out(text="".join(receipts))

    async with start_system(Shop.options(retries=1)) as system:
        run = await system.publish(Start())
        assert get_failure_reasons(await run.result(check=False)) == ["in_doubt"]
        await run.resolve_step("charge", result="b")
        await run.retry()
        assert ((await run.result()).output.text, charges) == ("ab", ["b", "a"])


async def test_new_call_does_not_take_the_record_of_a_task_that_waits_at_an_earlier_step():
    client, receipt_numbers = {"request_count": 0}, itertools.count(1)

    async def look_up(connection=client) -> None:
        connection["request_count"] += 1

    async def charge() -> int:
        return next(receipt_numbers)

    class Shop(Agent):
        @on
        async def order(self, _: Start, ctx: Context) -> Out:
            async def pay(item):
                if item == "b":
                    await ctx.step("look up", look_up)
                elif ctx.attempt == 1:
                    return None
                return await ctx.step("charge", charge)

            receipts = await asyncio.gather(pay("a"), pay("b"))
            if ctx.attempt == 1:
                raise ConnectionError
            return Out(text=str(receipts))

    async with start_system(Shop.options(retries=1)) as system:
        assert (await system.run(Start())).output.text == "[2, 1]"


async def test_allow_divergence_lets_a_turn_skip_a_resolved_once():
    async def charge() -> None:
        raise ConnectionError

    class Shop(Agent):
        @on
        async def order(self, _: Start, ctx: Context) -> Out:
            if ctx.attempt < 3:
                await ctx.once("charge", charge)
            return Out()

    async with start_system(Shop.options(retries=1)) as system:
        run = await system.publish(Start())
        assert get_failure_reasons(await run.result(check=False)) == ["in_doubt"]
        await run.resolve_step("charge", result=None)
        await run.retry()
        assert get_failure_reasons(await run.result(check=False)) == ["diverged"]
        await run.retry(allow_divergence=True)
        assert (await run.result()).status == "done"


async def test_keyed_step_under_an_equal_enclosing_step_is_no_divergence():
    keys, call_numbers = [], itertools.count()

    async def charge(ctx) -> None:
        keys.append(ctx.key)

    async def check_out(ctx) -> None:
        if next(call_numbers) == 0:
            raise ConnectionError
        await ctx.step("charge", charge, ctx)
        if ctx.attempt == 1:
            raise ConnectionError

    class Shop(Agent):
        @on
        async def order(self, _: Start, ctx: Context) -> Out:
            for _item in range(2):
                with contextlib.suppress(ConnectionError):
                    await ctx.step("checkout", check_out, ctx)
            if ctx.attempt == 1:
                raise ConnectionError
            return Out()

    async with start_system(Shop.options(retries=1)) as system:
        assert (await system.run(Start())).status == "done"
    assert len(set(keys)) == len(keys) == 2


async def test_step_that_ran_again_under_allow_divergence_is_replayed_afterwards():
    client = {"request_count": 0}

    async def look_up(connection=client) -> None:
        connection["request_count"] += 1

    class Shop(Agent):
        @on
        async def order(self, _: Start, ctx: Context) -> Out:
            async def run_task(index):
                if index == 0 or ctx.attempt == 1:
                    await ctx.step("look up", look_up if index == 0 else (lambda: None))

            await asyncio.gather(*map(run_task, range(2)))
            if ctx.attempt == 1:
                await ctx.once("charge", int)
            if ctx.attempt in (1, 3):
                raise ConnectionError
            return Out()

    async with start_system(Shop.options(retries=1)) as system:
        run = await system.publish(Start())
        assert get_failure_reasons(await run.result(check=False)) == ["diverged"]
        await run.retry(allow_divergence=True)
        assert (await run.result()).status == "done"
