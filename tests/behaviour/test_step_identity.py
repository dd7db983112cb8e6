"""Each call of a turn gets its own record and its own `ctx.key`, on every attempt and in any interleaving."""

import asyncio
import dataclasses
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel, Field, create_model

from raybus import Agent, Context, Human, Message, on
from raybus.actors.replica.runtime.asyncio_internals import is_waiting_for_tasks
from raybus.actors.serialization import compute_fingerprint
from tests.apps.basic import Out, Pong, Start
from tests.support.replay import PaymentProvider, run_with_retry, yield_to_loop
from tests.support.systems import start_system

CUSTOMERS = ["ada", "grace", "linus", "edsger"]


class Customer(BaseModel):
    name: str


class LegacyCustomer:
    def __init__(self, name):
        self.name = name


CUSTOMER_FORMS = {
    "string": (str, lambda customer: customer),
    "model": (lambda name: Customer(name=name), lambda customer: customer.name),
    "dict": (lambda name: {"name": name}, lambda customer: customer["name"]),
    "object": (LegacyCustomer, lambda customer: customer.name),
}


async def run_gather(process, items):
    return await asyncio.gather(*map(process, items))


async def run_task_group(process, items):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(process(item)) for item in items]
    return [task.result() for task in tasks]


async def run_worker_pool(process, items):
    pending, results = list(enumerate(items)), {}

    async def work():
        while pending:
            index, item = pending.pop(0)
            results[index] = await process(item)

    await asyncio.gather(work(), work())
    return [results[index] for index in range(len(items))]


RUNNERS = pytest.mark.parametrize("runner", [run_gather, run_task_group, run_worker_pool])


async def wait_in_attempt_order(ctx, name):
    """Reverse the order in which the customers' tasks arrive on every second attempt."""
    index = CUSTOMERS.index(name)
    await yield_to_loop(40 * (index if ctx.attempt % 2 else len(CUSTOMERS) - index))


@RUNNERS
async def test_concurrent_charges_keep_their_keys_when_one_fails(runner):
    provider = PaymentProvider()

    async def handle(ctx):
        async def charge(name: str) -> str:
            receipt = provider.charge(ctx.key, name)
            if name == "linus" and ctx.attempt == 1:
                raise ConnectionError("The connection was reset after the charge.")
            return receipt

        async def process(name):
            await wait_in_attempt_order(ctx, name)
            return await ctx.step("charge", charge, name)

        return " ".join(await runner(process, CUSTOMERS))

    result = await run_with_retry(handle, fail_first_attempt=False)
    assert result.output.text.split() == [f"receipt:{name}" for name in CUSTOMERS]
    assert sorted(provider.charges) == sorted(CUSTOMERS)


@RUNNERS
@pytest.mark.parametrize("form", CUSTOMER_FORMS)
@pytest.mark.parametrize("method", ["step", "once"])
async def test_closures_over_different_customers_get_their_own_records(runner, form, method):
    make_customer, get_name = CUSTOMER_FORMS[form]
    loaded_names = []

    async def handle(ctx):
        async def process(customer):
            async def load() -> str:
                loaded_names.append(get_name(customer))
                return get_name(customer).upper()

            await wait_in_attempt_order(ctx, get_name(customer))
            return await getattr(ctx, method)("load", load)

        return " ".join(await runner(process, [make_customer(name) for name in CUSTOMERS]))

    result = await run_with_retry(handle)
    assert result.output.text == "ADA GRACE LINUS EDSGER"
    assert sorted(loaded_names) == sorted(CUSTOMERS)


async def test_equal_calls_are_distinguished_by_their_tasks():
    ids_by_attempt = {}

    async def handle(ctx):
        async def process(name):
            await wait_in_attempt_order(ctx, name)
            return await ctx.step("new id", uuid.uuid4)

        ids_by_attempt[ctx.attempt] = await run_gather(process, CUSTOMERS)

    await run_with_retry(handle)
    assert ids_by_attempt[1] == ids_by_attempt[2]
    assert len(set(ids_by_attempt[1])) == len(CUSTOMERS)


@pytest.mark.parametrize("method", ["step", "once"])
async def test_a_changed_list_client_or_counter_does_not_change_a_call(method):
    history, provider, is_outage = [], PaymentProvider(), False

    async def handle(ctx):
        nonlocal is_outage
        call_count, local_history = 0, []

        async def append() -> int:
            nonlocal call_count
            call_count += 1
            history.append(provider.charge(ctx.key, str(is_outage)))
            local_history.append(call_count)
            return len(history)

        lengths = [await getattr(ctx, method)("append", append) for _ in range(3)]
        is_outage = True
        return str(lengths)

    assert (await run_with_retry(handle)).output.text == "[1, 2, 3]"
    assert len(provider.charges) == 3


async def test_a_loop_in_another_order_charges_each_customer_once():
    provider = PaymentProvider()

    async def handle(ctx):
        async def charge(name: str) -> str:
            return provider.charge(ctx.key, name)

        names = CUSTOMERS[:2] if ctx.attempt == 1 else CUSTOMERS[::-1]
        return " ".join([await ctx.step("charge", charge, name) for name in names])

    result = await run_with_retry(handle)
    assert result.output.text.split() == [f"receipt:{name}" for name in CUSTOMERS[::-1]]
    assert sorted(provider.charges) == sorted(CUSTOMERS)


async def test_indistinguishable_calls_fail_as_diverged():
    async def handle(ctx):
        for name in ["ada"] if ctx.attempt == 1 else ["grace", "ada"]:
            customer = {"name": name}
            await ctx.step("load", lambda customer=customer: customer["name"])

    (failure,) = (await run_with_retry(handle)).errors
    assert (failure.reason, "'load' cannot be told apart" in failure.detail) == ("diverged", True)


async def test_finished_steps_are_replayed_in_the_order_in_which_they_finished():
    paid_names = []

    async def look_up(name: str) -> str:
        await yield_to_loop(100 * (len(CUSTOMERS) - CUSTOMERS.index(name)))
        return name

    async def handle(ctx):
        lookups = [asyncio.create_task(ctx.step("look up", look_up, name)) for name in CUSTOMERS]
        await asyncio.sleep(0)
        for index, lookup in enumerate(asyncio.as_completed(lookups)):
            await ctx.once("pay", paid_names.append, await lookup)
            if ctx.attempt == 1 and index == 1:
                await asyncio.wait(lookups)
                raise ConnectionError

    assert (await run_with_retry(handle, fail_first_attempt=False)).status == "done"
    assert paid_names == CUSTOMERS[::-1]


async def test_new_once_behind_semaphore_does_not_match_finished_record():
    paid_names = []

    async def handle(ctx):
        semaphore = asyncio.Semaphore(2)

        async def process(name):
            await wait_in_attempt_order(ctx, name)
            async with semaphore:
                await ctx.once("pay", paid_names.append, name)

        await run_gather(process, CUSTOMERS[:1] if ctx.attempt == 1 else CUSTOMERS[:2])

    assert (await run_with_retry(handle)).status == "done"
    assert paid_names == CUSTOMERS[:2]


async def test_equal_requests_keep_their_own_answers():
    class Approval(Message):
        pass

    class Reviewer(Agent):
        @on
        async def review(self, message: Start, ctx: Context) -> Out:
            async def process(name):
                await wait_in_attempt_order(ctx, name)
                return (await ctx.ask(Approval(), Pong)).n

            return Out(text=str(await run_gather(process, CUSTOMERS)))

    async with start_system(Reviewer, Human(Approval, Pong)) as system:
        run = await system.publish(Start())
        while len(await system.requests(Approval)) < len(CUSTOMERS):
            await system.settle()
        requests = await system.requests(Approval)
        await system.answer(requests[0].id, Pong(n=0))
        await system.crash(Reviewer)
        for index, request in enumerate(requests[1:], 1):
            await system.answer(request.id, Pong(n=index))
        assert (await run.result()).output.text == "[0, 1, 2, 3]"


@pytest.mark.parametrize(
    "fields_before, fields_after",
    [
        ({}, {"note": (str, "")}),
        ({"note": (str, "none")}, {}),
        ({"id": (uuid.UUID, Field(default_factory=uuid.uuid4))},) * 2,
    ],
    ids=["added", "removed", "default_factory"],
)
async def test_waiting_turn_resumes_when_unset_field_changes(tmp_path, fields_before, fields_after):
    calls = []

    def build_children(fields):
        refund_type = create_model("Refund", __base__=Message, cents=(int, ...), **fields)

        class Support(Agent):
            @on
            async def refund(self, message: Start, ctx: Context) -> Out:
                await ctx.step("check", lambda refund: calls.append("check"), refund_type(cents=500))
                await ctx.once("hold", lambda refunds: calls.append("hold"), [refund_type(cents=500)])
                return Out(n=(await ctx.ask(refund_type(cents=500), Pong)).n)

        return Support, Human(refund_type, Pong, name="manager")

    async with start_system(*build_children(fields_before), journal_directory=tmp_path) as system:
        await system.publish(Start(), id="refund")
        await system.settle()
        (request,) = await system.requests()
    async with start_system(*build_children(fields_after), journal_directory=tmp_path) as system:
        await system.settle()
        await system.answer(request.id, Pong(n=1))
        assert (await (await system.get("refund")).result()).output.n == 1
    assert calls == ["check", "hold"]


def test_an_unset_field_counts_once_it_is_changed_in_place():
    class Cart(BaseModel):
        items: list[str] = []

    cart = Cart()
    empty_hash = compute_fingerprint(cart)
    cart.items.append("tea")
    assert compute_fingerprint(cart) != empty_hash


def test_a_defaulted_dataclass_field_does_not_count():
    before = dataclasses.make_dataclass("Order", [("cents", int)])
    after = dataclasses.make_dataclass("Order", [("cents", int), ("note", str, dataclasses.field(default=""))])
    assert compute_fingerprint(before(5)) == compute_fingerprint(after(5)) != compute_fingerprint(after(5, "gift"))


@pytest.mark.parametrize("overdue", [timedelta(0), timedelta(seconds=3), timedelta(days=3)])
async def test_overdue_timer_fires_immediately(overdue):
    due = datetime.now(UTC) - overdue

    async def handle(ctx):
        ctx.publish(Out(text="reminder"), delay=due - datetime.now(UTC))

    assert (await run_with_retry(handle, fail_first_attempt=False)).output.text == "reminder"


async def test_asyncio_still_tells_what_a_task_waits_for():
    async def wait_for_group():
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.sleep(60))

    async def wait_for_gather():
        await asyncio.gather(asyncio.sleep(60))

    async def iterate_queue():
        yield await asyncio.Queue().get()

    async def wait_for_generator():
        await anext(iterate_queue())

    waits = [wait_for_group(), wait_for_gather(), asyncio.Event().wait(), wait_for_generator(), asyncio.sleep(60)]
    tasks = [asyncio.create_task(wait) for wait in waits]
    await asyncio.sleep(0)
    assert [is_waiting_for_tasks(task) for task in tasks] == [True, True, True, True, False]
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
