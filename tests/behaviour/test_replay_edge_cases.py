"""Replay of steps that capture nested objects, clients, credentials and large values."""

import asyncio
import threading
from unittest.mock import Mock

import pytest
from pydantic import BaseModel

from raybus import Agent, App, Context, Message, on, testing
from raybus.actors.replica.runtime import captures, matching
from tests.apps.basic import Out, Start
from tests.support.replay import PaymentProvider, make_worker, run_with_retry
from tests.support.systems import get_failure_reasons, start_system


class Box:
    def __init__(self, content, client=None):
        self.content, self.client = content, client


class SlottedBox:
    __slots__ = ("content",)

    def __init__(self, content):
        self.content = content


class MailClient(BaseModel):
    sent_count: int = 0

    async def send(self, address: str) -> None:
        self.sent_count += 1


CONTAINERS = {
    "nested object": (lambda name: Box(Box(name)), lambda box: box.content.content),
    "slots": (SlottedBox, lambda box: box.content),
    "object in a dict": (lambda name: {"box": Box(name)}, lambda row: row["box"].content),
    "wide dict": (lambda name: dict.fromkeys(range(40), 0) | {"name": name}, lambda row: row["name"]),
    "long text": (lambda name: ["preamble " * 200 + name], lambda texts: texts[0][-3:]),
}


@pytest.mark.parametrize("container", CONTAINERS)
async def test_reordered_calls_are_distinguished_by_nested_values(container):
    wrap_name, get_name = CONTAINERS[container]
    provider = PaymentProvider()

    async def handle(ctx):
        async def charge(name):
            holder = wrap_name(name)
            return await ctx.step("charge", lambda: provider.charge(ctx.key, get_name(holder)))

        return " ".join([await charge(name) for name in (["ada", "bob"] if ctx.attempt == 1 else ["bob", "ada"])])

    assert (await run_with_retry(handle)).output.text == "receipt:bob receipt:ada"
    assert provider.charges == ["ada", "bob"]


@pytest.mark.parametrize(("later_names", "text"), [(["bob", "ada"], "bob ada"), (["eve", "ada", "bob"], None)])
async def test_a_changed_nested_client_does_not_hide_what_separates_calls(later_names, text):
    async def handle(ctx):
        async def load(name):
            holder = Box(name, client=Box(ctx.attempt))
            return await ctx.step("load", lambda: holder.content)

        return " ".join([await load(name) for name in (["ada", "bob"] if ctx.attempt == 1 else later_names)])

    result = await run_with_retry(handle)
    assert (get_failure_reasons(result), [output.text for output in result.outputs]) == (
        ([], [text]) if text else (["diverged"], [])
    )


async def test_a_client_that_is_a_model_may_change_between_attempts():
    class Mailer(Agent):
        def __init__(self):
            self.client = MailClient()

        @on
        async def notify(self, message: Start, ctx: Context) -> Out:
            await ctx.once("send", self.client.send, "ada@example.com")
            if ctx.attempt == 1:
                raise ConnectionError
            return Out(n=self.client.sent_count)

    async with start_system(Mailer.options(retries=1)) as system:
        assert (await system.run(Start())).output.n == 1


async def test_a_captured_or_passed_credential_is_not_written_to_the_journal(tmp_path):
    async def handle(ctx):
        password = "correct-horse"
        await ctx.once("log in", lambda account, token: len(password), 5550123, "battery-staple")

    async with testing.start(App("test", make_worker(handle), outputs=[Out]), journal=tmp_path) as system:
        await system.run(Start(), check=False)
    content = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"5550123" in content
    assert b"correct-horse" not in content
    assert b"battery-staple" not in content


class UnconnectedProxy:
    __slots__ = ()

    def __getattr__(self, name):
        raise ConnectionError(name)


async def test_a_step_can_capture_any_object():
    async def handle(ctx):
        event, loop = asyncio.Event(), asyncio.get_running_loop()
        waiter = asyncio.create_task(event.wait())
        await asyncio.sleep(0)
        objects = [event, waiter, loop, loop.create_future(), UnconnectedProxy(), Mock(), threading.local(), iter("ab")]
        for index, captured in enumerate([*objects, objects, Box(objects)]):
            assert await ctx.step(f"read {index}", lambda captured=captured: captured is not None)
        event.set()

    assert (await run_with_retry(handle)).status == "done"


async def test_a_timeout_cuts_a_once_off_after_a_handled_exception_of_a_sibling():
    started, raised = asyncio.Event(), asyncio.Event()

    async def hang() -> None:
        started.set()
        await asyncio.Event().wait()

    async def fail():
        await started.wait()
        raise ConnectionError

    async def handle(ctx):
        async def pay():
            async with asyncio.timeout(None) as timeout:
                sibling.add_done_callback(lambda _: (raised.set(), timeout.reschedule(0)))
                await ctx.once("pay", hang)

        sibling = asyncio.create_task(fail())
        errors = await asyncio.gather(pay(), sibling, return_exceptions=True)
        return " ".join(type(error).__name__ for error in errors)

    result = await run_with_retry(handle, fail_first_attempt=False)
    assert (result.output.text, raised.is_set()) == ("TimeoutError ConnectionError", True)


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)

    def record_call(*args, **kwargs):
        calls.append(None)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, record_call)
    return calls


async def test_a_captured_message_is_hashed_once_for_all_its_steps(monkeypatch):
    class Batch(Message):
        items: tuple[int, ...]

    item_count = 200
    calls = count_calls(monkeypatch, captures, "_get_immutable_parts")

    async def handle(ctx):
        batch = Batch(items=tuple(range(item_count)))

        async def get_item(index: int) -> int:
            return batch.items[index]

        return str(sum([await ctx.step("get", get_item, index) for index in range(item_count)]))

    assert (await run_with_retry(handle)).output.text == str(sum(range(item_count)))
    assert len(calls) < 10 * item_count


@pytest.mark.parametrize("change", ["order", "content"])
async def test_matching_inexact_calls_takes_linear_time(monkeypatch, change):
    row_count = 200
    calls = count_calls(monkeypatch, matching._Group, "_get_variant")

    async def handle(ctx):
        async def process(row):
            async def get_index() -> int:
                return row["index"]

            return await ctx.step("get", get_index) == row["index"]

        rows = [{"index": index, "time": ctx.attempt * (change == "content")} for index in range(row_count)]
        if change == "order" and ctx.attempt > 1:
            rows.reverse()
        return str(all(await asyncio.gather(*map(process, rows))))

    assert (await run_with_retry(handle)).output.text == "True"
    assert len(calls) < 50 * row_count


@pytest.mark.parametrize("is_nested", [False, True])
async def test_allowing_divergence_does_not_repeat_a_once_whose_captured_object_changed(is_nested):
    payments = []
    holder = Box(Box(payments)) if is_nested else Box(payments)

    async def handle(ctx):
        await ctx.once("pay", lambda order: (holder.content if is_nested else holder).content.append(order), "1001")
        if ctx.attempt == 1:
            await ctx.once("notify", lambda: None)

    async with start_system(make_worker(handle).options(retries=1)) as system:
        run = await system.publish(Start())
        assert get_failure_reasons(await run.result(check=False)) == ["diverged"]
        await run.retry(allow_divergence=True)
        assert ((await run.result()).status, payments) == ("done", ["1001"])


@pytest.mark.parametrize("container", ["nested object", "slots", "object in a dict"])
async def test_allowing_divergence_separates_calls_that_were_confused(container):
    wrap_name, get_name = CONTAINERS[container]
    paid_names = []

    async def handle(ctx):
        async def pay(name):
            holder = wrap_name(name)
            await ctx.once("pay", lambda: paid_names.append(get_name(holder)))

        for name in ["ada"] if ctx.attempt == 1 else ["eve", "ada"]:
            await pay(name)

    async with start_system(make_worker(handle).options(retries=1)) as system:
        run = await system.publish(Start())
        assert get_failure_reasons(await run.result(check=False)) == ["diverged"]
        await run.retry(allow_divergence=True)
        assert ((await run.result()).status, paid_names) == ("done", ["ada", "eve"])


async def test_reordered_calls_are_distinguished_by_objects_inside_an_argument():
    async def handle(ctx):
        names = ["ada", "bob"] if ctx.attempt == 1 else ["bob", "ada"]
        return " ".join([await ctx.step("load", lambda boxes: boxes[0].content, [Box(name)]) for name in names])

    assert (await run_with_retry(handle)).output.text == "bob ada"
