"""An effect is never silently repeated, dropped or interrupted, and each such failure can be resolved."""

import asyncio
import contextlib
import itertools
import re
import time
from decimal import Decimal

import pytest
from pydantic import BaseModel, field_validator

from raybus import Agent, Context, Human, InvalidValue, Message, on
from tests.apps.basic import Out, Ping, Pong, Start
from tests.support.polling import wait_until
from tests.support.replay import PaymentProvider, make_worker, run_with_retry, yield_to_loop
from tests.support.systems import create_events, get_failure_reasons, start_system

WORDINGS = ["The parcel arrived with a cracked lid.", "The lid was cracked on arrival.", "It came broken."]


class Approval(Message):
    order: str
    reason: str


class Receipt(BaseModel):
    number: int
    amount: Decimal

    @field_validator("number")
    @classmethod
    def check_number(cls, number):
        if number == 13:
            raise ValueError("receipt numbers skip 13")
        return number


async def change_enclosing_step(ctx, pay):
    async def refund(reason: str) -> None:
        await ctx.once("pay", pay, "1001")

    await ctx.step("refund", refund, WORDINGS[min(ctx.attempt, 2)])


async def change_captured_value(ctx, pay):
    order = f"100{min(ctx.attempt, 2)}"
    await ctx.once("pay", lambda: pay(order))


async def change_name(ctx, pay):
    await ctx.once("pay" if ctx.attempt == 1 else "pay out", pay, "1001")


async def skip_once(ctx, pay):
    if ctx.attempt == 1:
        await ctx.once("pay", pay, "1001")


async def skip_nested_once(ctx, pay):
    async def refund() -> None:
        if ctx.attempt == 1:
            await ctx.once("pay", pay, "1001")
            raise ConnectionError

    await ctx.step("refund", refund)


async def suppress_divergence(ctx, pay):
    with contextlib.suppress(Exception):
        await change_enclosing_step(ctx, pay)


async def reword_keyed_step(ctx, pay):
    await ctx.step("pay", lambda order, reason: pay(ctx.key), "1001", WORDINGS[min(ctx.attempt, 2) - 1])


@pytest.mark.parametrize(
    ("body", "difference", "payment_count"),
    [
        (change_enclosing_step, "the enclosing step 'refund'", 2),
        (change_captured_value, "captured variable order", 2),
        (change_name, "its name, now 'pay out'", 2),
        (skip_once, "ends without it", 1),
        (skip_nested_once, "ends without it", 1),
        (suppress_divergence, "the enclosing step 'refund'", 2),
        (reword_keyed_step, "argument 2", 2),
    ],
)
async def test_a_changed_effect_diverges_until_that_is_allowed(body, difference, payment_count):
    payments = []
    async with start_system(make_worker(lambda ctx: body(ctx, payments.append)).options(retries=3)) as system:
        run = await system.publish(Start())
        for _ in range(2):
            (failure,) = (await run.result(check=False)).errors
            assert (failure.reason, len(payments)) == ("diverged", 1)
            assert "'pay'" in failure.detail
            assert difference in failure.detail
            await run.retry()
        await run.result(check=False)
        await run.retry(allow_divergence=True)
        assert ((await run.result()).status, len(payments)) == ("done", payment_count)


async def test_a_keyed_step_that_is_replaced_by_another_fails_the_commit():
    provider = PaymentProvider()

    async def handle(ctx):
        await ctx.step("charge", lambda cents: provider.charge(ctx.key, cents), 500 + ctx.attempt)

    assert get_failure_reasons(await run_with_retry(handle)) == ["diverged"]


@pytest.mark.parametrize("is_answered", [False, True])
async def test_a_reworded_request_is_not_made_twice(is_answered):
    events = create_events()

    async def handle(ctx):
        await ctx.ask(Approval(order="1001", reason=WORDINGS[min(ctx.attempt, 2)]), Pong)
        if ctx.attempt == 1:
            await events["never"].wait()

    async with start_system(make_worker(handle, fail_first_attempt=False), Human(Approval, Pong)) as system:
        run = await system.publish(Start())
        await system.settle()
        if is_answered:
            await system.answer((await system.requests())[0].id, Pong())
        await system.crash("worker")
        (failure,) = (await run.result(check=False)).errors
        assert (failure.reason, "What differs: field reason." in failure.detail) == ("diverged", True)
        assert [event.topic for event in await run.events()].count("approval") == 1

        await run.retry(allow_divergence=True)
        await system.settle()
        (request,) = await system.requests()
        assert request.message.reason == WORDINGS[2]
        await system.answer(request.id, Pong())
        assert (await run.result()).status == "done"


async def test_a_changed_ask_whose_callee_had_an_effect_diverges():
    payments = []

    class Cashier(Agent):
        @on
        async def pay(self, ping: Ping, ctx: Context) -> Pong:
            await ctx.once("pay", payments.append, "1001")
            return Pong()

    worker = make_worker(lambda ctx: ctx.ask(Ping(n=ctx.attempt), Pong)).options(retries=1)
    async with start_system(worker, Cashier) as system:
        assert (get_failure_reasons(await system.run(Start(), check=False)), payments) == (["diverged"], ["1001"])


async def test_a_turn_that_waits_for_days_is_not_run_again():
    async def handle(ctx):
        await ctx.ask(Approval(order="1001", reason=f"Requested at {time.time()}"), Pong)
        return str(ctx.attempt)

    async with start_system(make_worker(handle, fail_first_attempt=False), Human(Approval, Pong)) as system:
        run = await system.publish(Start())
        await system.settle()
        await system.advance(3 * 86_400)
        await system.answer((await system.requests())[0].id, Pong())
        assert (await run.result()).output.text == "1"


async def raise_in_gather(first, second):
    await asyncio.gather(first(), second())


async def raise_in_task_group(first, second):
    async with asyncio.TaskGroup() as group:
        group.create_task(first())
        group.create_task(second())


async def raise_in_task_group_body(first, second):
    async with asyncio.TaskGroup() as group:
        group.create_task(first())
        await second()


@pytest.mark.parametrize("runner", [raise_in_gather, raise_in_task_group, raise_in_task_group_body])
@pytest.mark.parametrize("restart_on", [(), (Exception,)])
async def test_a_once_finishes_when_its_sibling_raises(runner, restart_on):
    events, payments = create_events(), []

    async def pay() -> None:
        events["started"].set()
        await events["raised"].wait()
        await yield_to_loop(200)
        payments.append("1001")

    async def handle(ctx):
        async def fail_first_attempt():
            if ctx.attempt == 1:
                await events["started"].wait()
                events["raised"].set()
                raise ConnectionError

        await runner(lambda: ctx.once("pay", pay), fail_first_attempt)

    async with start_system(
        make_worker(handle, fail_first_attempt=False).options(retries=1, restart_on=restart_on)
    ) as system:
        assert ((await system.run(Start())).status, payments) == ("done", ["1001"])


@pytest.mark.parametrize("replica_count", [1, 3])
async def test_once_steps_finish_across_restarts_of_the_broker(replica_count):
    events, started_runs = create_events(), []

    async def handle(ctx):
        async def pay() -> str:
            started_runs.append(ctx.run)
            await events["restarted"].wait()
            ctx.publish(Out(text="paid"))
            return await ctx.once("notify", str, ctx.run)

        return await ctx.once("pay", pay)

    async with start_system(make_worker(handle, fail_first_attempt=False).options(replicas=replica_count)) as system:
        runs = [await system.publish(Start()) for _ in range(200)]
        await wait_until(lambda: len(started_runs) == len(runs))
        await system.crash("broker")
        await system.crash("broker")
        events["restarted"].set()
        for run in runs:
            assert [output.text for output in (await run.result()).outputs] == ["paid", run.id]
    assert sorted(started_runs) == sorted(run.id for run in runs)


@pytest.mark.parametrize("cause", ["wait_for", "turn timeout", "cancel", "turn timeout after a broker restart"])
async def test_timeout_or_cancel_interrupts_once(cause):
    events = create_events()

    async def hang() -> None:
        events["started"].set()
        try:
            await events["never"].wait()
        finally:
            events["cancelled"].set()

    async def handle(ctx):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ctx.once("pay", hang), 0.05 if cause == "wait_for" else None)

    async with start_system(make_worker(handle, fail_first_attempt=False).options(timeout=60)) as system:
        run = await system.publish(Start())
        await events["started"].wait()
        if cause == "cancel":
            await run.cancel()
        elif cause != "wait_for":
            if "broker" in cause:
                await system.crash("broker")
            await system.advance(61)
        await events["cancelled"].wait()
        expected_reasons = {"turn timeout": ["timeout"], "turn timeout after a broker restart": ["in_doubt"]}
        assert get_failure_reasons(await run.result(check=False)) == expected_reasons.get(cause, [])


@contextlib.asynccontextmanager
async def start_run_in_doubt(payments, orders=("1001",)):
    async def pay(order: str) -> Receipt:
        payments.append(order)
        if payments.count(order) == 1:
            raise ConnectionError
        return Receipt(number=2, amount=Decimal("9.90"))

    async def handle(ctx):
        await ctx.step("check", str.upper, "order")
        return repr(await asyncio.gather(*(ctx.once("pay", pay, order) for order in orders)))

    async with start_system(make_worker(handle, fail_first_attempt=False).options(retries=1)) as system:
        run = await system.publish(Start())
        assert get_failure_reasons(await run.result(check=False)) == ["in_doubt"]
        yield system, run


@pytest.mark.parametrize(
    ("resolution", "number", "payment_count"),
    [({"result": Receipt(number=7, amount=Decimal("9.90"))}, 7, 1), ({"rerun": True}, 2, 2)],
)
async def test_retry_continues_after_resolve_step(resolution, number, payment_count):
    payments = []
    async with start_run_in_doubt(payments) as (system, run):
        await run.resolve_step("pay", **resolution)
        with pytest.raises(ValueError, match="No step named 'pay' is in doubt"):
            await run.resolve_step("pay", rerun=True)
        await system.crash("broker")
        await run.retry()
        assert (await run.result()).output.text == repr([Receipt(number=number, amount=Decimal("9.90"))])
    assert len(payments) == payment_count


async def test_invalid_resolution_is_rejected_and_changes_nothing():
    payments = []
    async with start_run_in_doubt(payments) as (_, run):
        for name, arguments, error_type, text in [
            ("check", {"result": "ORDER"}, ValueError, "No step named 'check' is in doubt.*In doubt: 'pay'"),
            ("pay", {"result": "paid"}, InvalidValue, "does not match the result type of the step 'pay'"),
            ("pay", {"result": None}, InvalidValue, "does not match"),
            ("pay", {"result": {"number": "seven", "amount": "1"}}, InvalidValue, r"result\.number"),
            ("pay", {}, TypeError, "either result="),
            ("pay", {"result": 1, "rerun": True}, TypeError, "either result="),
        ]:
            with pytest.raises(error_type, match=text):
                await run.resolve_step(name, **arguments)
        await run.retry()
        assert get_failure_reasons(await run.result(check=False)) == ["in_doubt"]

        await run.resolve_step("pay", result={"number": 13, "amount": "1"})
        await run.retry()
        assert "receipt numbers skip 13" in (await run.result(check=False)).errors[0].detail
        await run.resolve_step("pay", result={"number": 14, "amount": "1"})
        await run.retry()
        assert "number=14" in (await run.result()).output.text
    assert payments == ["1001"]


async def test_several_steps_in_doubt_are_resolved_by_id():
    payments = []
    async with start_run_in_doubt(payments, orders=("1001", "1002")) as (_, run):
        with pytest.raises(ValueError, match="2 steps named 'pay' are in doubt") as raised:
            await run.resolve_step("pay", rerun=True)
        ids = {order: step_id for step_id, order in re.findall(r"'(pay#\w+)' for \('(\d+)'\)", str(raised.value))}
        await run.resolve_step(ids["1001"], result=Receipt(number=7, amount=1))
        await run.resolve_step(ids["1002"], rerun=True)
        await run.retry()
        assert re.findall(r"number=(\d+)", (await run.result()).output.text) == ["7", "2"]
    assert sorted(payments) == ["1001", "1002", "1002"]


@pytest.mark.parametrize(("resolution", "text"), [({"result": "resolved"}, "resolved"), ({"rerun": True}, "paid 2")])
async def test_a_once_whose_arguments_keep_changing_can_be_resolved(resolution, text):
    payment_numbers = itertools.count(1)

    def pay(time: float) -> str:
        return f"paid {next(payment_numbers)}"

    async with start_system(make_worker(lambda ctx: ctx.once("pay", pay, time.time())).options(retries=1)) as system:
        run = await system.publish(Start())
        (failure,) = (await run.result(check=False)).errors
        assert (failure.reason, "other arguments (argument 1)" in failure.detail) == ("in_doubt", True)
        await run.resolve_step("pay", **resolution)
        await run.retry()
        assert (await run.result()).output.text == text
