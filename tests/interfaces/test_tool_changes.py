"""A replay restores what a skipped tool has changed in the state and in `deps`."""

import asyncio
import functools
import json
import threading
from collections import deque
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from types import ModuleType
from typing import TYPE_CHECKING

import pydantic_ai
import pytest
from pydantic import BaseModel, SecretStr, model_validator
from pydantic_ai.capabilities import Hooks
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from raybus import Agent, App, Context, State, llm, on, testing
from raybus.model_calls import object_paths
from tests.apps.basic import Out, Start
from tests.behaviour.test_forget import find_leaks
from tests.support.polling import wait_until
from tests.support.systems import start_system

if TYPE_CHECKING:
    import httpx


class Line(BaseModel):
    name: str
    count: int = 1


class Cart(State):
    notes: list[str] = []
    lines: list[Line] = [Line(name="tea"), Line(name="rice"), Line(name="salt")]
    selected: Line | None = None
    by_name: dict[str, list[Line]] | None = {"old": [], "new": []}
    by_day: dict[date, Line] = {date(2027, 1, 1): Line(name="jam")}
    tags: set[str] = {"old"}
    recent: deque[int] = deque([1])
    history: llm.History = llm.History()


class Basket:
    def __init__(self):
        self.names = []


@dataclass(slots=True)
class Deps:
    basket: Basket = field(default_factory=Basket)
    shared_log: list[str] = field(default_factory=list)
    count: int = 0


async def run_tools(ctx, *responses, **options):
    """Run an agent whose model calls the tools of each of `responses` in parallel."""

    async def respond(messages, info):
        tools = (*responses, [])[len(messages) // 2]
        return ModelResponse(
            [ToolCallPart(getattr(tool, "name", None) or tool.__name__) for tool in tools] or [TextPart("Done.")]
        )

    tools = list({id(tool): tool for response in responses for tool in response}.values())
    agent = pydantic_ai.Agent(FunctionModel(respond), tools=tools)
    await llm.run(ctx, agent, "Shop.", stream=False, **options)


def create_shop(handle, *, fail_first_attempt=True):
    class Shop(Agent):
        def __init__(self):
            self.log = []

        @on
        async def answer(self, message: Start, cart: Cart, ctx: Context) -> Out:
            text = repr(await handle(self, cart, ctx))
            if fail_first_attempt and ctx.attempt == 1:
                raise ConnectionError("The first attempt fails.")
            return Out(text=text)

    return Shop.options(retries=1)


async def run_shop(handle):
    async with start_system(create_shop(handle)) as system:
        return await system.run(Start(), "ana", check=False), await system.state("shop", "ana", Cart)


def edit_cart(cart):
    cart.lines[2].count = 4
    cart.lines[:2] = [Line(name="oil")]
    cart.selected = cart.lines[0]
    cart.by_name["new"].append(Line(name="fig"))
    del cart.by_name["old"]
    cart.by_day[date(2027, 1, 1)].count += 1
    cart.by_day[date(2027, 1, 2)] = Line(name="egg")
    cart.tags ^= {"old", "new"}
    cart.recent.appendleft(0)


async def test_changes_to_the_state_through_a_closure_are_restored():
    attempts = []

    async def handle(shop, cart, ctx):
        def edit() -> None:
            attempts.append(ctx.attempt)
            edit_cart(cart)

        async def edit_alias() -> None:
            cart.selected.count += 1
            await run_tools(ctx, history=cart.history)

        await run_tools(ctx, [edit], [edit_alias])

    _, cart = await run_shop(handle)
    expected = Cart(history=cart.history)
    edit_cart(expected)
    expected.selected.count += 1
    assert (cart, len(cart.history.entries), attempts) == (expected, 2, [1])


@pytest.mark.parametrize("holder", ["agent", "library"])
async def test_changes_to_deps_are_restored_except_in_objects_that_outlive_the_turn(holder):
    get_cached_log = functools.partial(getattr, Basket(), "names")

    def add_tea(run: pydantic_ai.RunContext[Deps]) -> None:
        run.deps.basket.names.append("tea")
        run.deps.shared_log.append("tea")
        run.deps.count += 1

    async def handle(shop, cart, ctx):
        deps = Deps(shared_log=shop.log if holder == "agent" else get_cached_log())
        deps.basket.names = cart.notes
        await run_tools(ctx, [add_tea], deps=deps)
        return deps.basket.names, deps.shared_log, deps.count

    result, cart = await run_shop(handle)
    assert (result.output.text, cart.notes) == ("(['tea'], ['tea'], 1)", ["tea"])


async def test_change_by_an_arguments_validator_is_restored():
    async def handle(shop, cart, ctx):
        def look() -> None: ...

        tool = pydantic_ai.Tool(look, args_validator=lambda run: cart.notes.append("validated"))
        await run_tools(ctx, [tool])

    assert (await run_shop(handle))[1].notes == ["validated"]


async def test_parallel_synchronous_tools_each_change_the_state_once():
    async def handle(shop, cart, ctx):
        barrier = threading.Barrier(3, timeout=60)

        def add_note() -> None:
            cart.notes.append("tea")
            barrier.wait()

        await run_tools(ctx, [add_note] * 3)

    assert (await run_shop(handle))[1].notes == ["tea"] * 3


async def test_interrupted_synchronous_tool_fails_rather_than_repeat_a_change_that_another_record_has():
    has_started, has_written, may_finish = threading.Event(), threading.Event(), threading.Event()

    async def handle(shop, cart, ctx):
        def look() -> None:
            has_started.set()
            has_written.wait(60)

        def add_note() -> None:
            has_started.wait(60)
            cart.notes.append("tea")
            has_written.set()
            may_finish.wait(60)

        await run_tools(ctx, [look, add_note])

    async def has_recorded_look():
        return any(step.name == "tool look" and step.status == "done" for step in await run.list_steps())

    async with start_system(create_shop(handle, fail_first_attempt=False)) as system:
        run = await system.publish(Start(), "ana")
        await wait_until(has_recorded_look)
        await system.crash("shop")
        may_finish.set()
        assert "may both have changed state.notes" in (await run.result(check=False)).errors[0].detail


@pytest.mark.parametrize("writer", ["handler", "coroutine", "task"])
async def test_change_beside_other_tasks_of_the_handler_is_made_once_or_fails(writer):
    async def handle(shop, cart, ctx):
        has_started, may_finish = asyncio.Event(), asyncio.Event()

        async def add_note() -> None:
            has_started.set()
            await may_finish.wait()
            cart.notes += ["tea"] * (writer == "coroutine")
            await asyncio.create_task(add_in_task())

        async def add_in_task():
            cart.notes += ["tea"] * (writer == "task")

        async def run_beside():
            if ctx.attempt == 1:
                await has_started.wait()
            cart.notes += ["tea"] * (writer == "handler")
            may_finish.set()

        await asyncio.gather(run_tools(ctx, [add_note]), run_beside())

    result, cart = await run_shop(handle)
    if writer == "task":
        assert "state.notes changed while 'add_note' and other tasks" in result.errors[0].detail
    else:
        assert cart.notes == ["tea"]


async def test_change_by_a_hook_during_a_parallel_tool_is_not_restored():
    async def handle(shop, cart, ctx):
        hooks, has_started, has_hooked = Hooks(), asyncio.Event(), asyncio.Event()

        @hooks.on.after_tool_execute
        async def count_call(run, *, call, tool_def, args, result):
            cart.notes.append("call")
            has_hooked.set()
            return result

        async def look() -> None:
            await has_started.wait()

        async def wait() -> None:
            has_started.set()
            await has_hooked.wait()

        await run_tools(ctx, [look, wait], capabilities=[hooks])

    assert (await run_shop(handle))[1].notes == ["call"] * 2


async def test_change_that_cannot_be_stored_fails_only_the_replay():
    def replace_basket(run: pydantic_ai.RunContext[Deps]) -> None:
        run.deps.basket = Basket()

    async def handle(shop, cart, ctx):
        await run_tools(ctx, [replace_basket], deps=Deps())
        finished_attempts.append(ctx.attempt)

    finished_attempts = []
    result, _ = await run_shop(handle)
    assert "'replace_basket' changed deps.basket, which a replay cannot restore" in result.errors[0].detail
    assert finished_attempts == [1]


@dataclass(frozen=True)
class Settings:
    api_key: str
    page: int = 1


@dataclass
class Services:
    client: "httpx.AsyncClient | None" = None
    settings: Settings | None = None
    token: SecretStr | None = None
    headers: dict[str, str] = field(default_factory=dict)
    keys_by_day: dict[date, str] = field(default_factory=dict)
    lines: "list[Line]" = field(default_factory=list)
    locks: list[object] = field(default_factory=list)


async def test_unchanged_secrets_are_not_journaled_and_forget_erases_the_changes(tmp_path):
    def build_services():
        headers = {"Page": "1", "Authorization": "sk-header"}
        return Services(settings=Settings("sk-settings"), headers=headers, keys_by_day={date.min: "sk-day"})

    def edit(run: pydantic_ai.RunContext[Services]) -> None:
        edit_services(run.deps)
        run.deps.token = SecretStr("sk-token")

    def edit_services(deps):
        deps.settings = replace(deps.settings, page=2)
        deps.headers = {**deps.headers, "Cursor": "next-cursor"}
        deps.headers["Page"] = deps.headers.pop("Page")
        deps.keys_by_day[date.max] = "none"

    async def handle(shop, cart, ctx):
        deps, expected = build_services(), build_services()
        edit_services(expected)
        await run_tools(ctx, [edit], deps=deps)
        return ctx.attempt, repr(deps) == repr(expected)

    async with testing.start(App("shop", create_shop(handle), outputs=[Out]), journal=tmp_path) as system:
        assert (await system.run(Start(), "ana")).output.text == "(2, True)"
        assert find_leaks(tmp_path, ["sk-header", "sk-settings", "sk-day", "sk-token"]) == []
        assert find_leaks(tmp_path, ["next-cursor"]) != []
        await system.forget("ana")
        assert find_leaks(tmp_path, ["next-cursor"]) == []


async def test_replay_accepts_an_unresolvable_annotation_and_a_list_of_resources():
    def add_line(run: pydantic_ai.RunContext[Services]) -> None:
        run.deps.lines.append(Line(name="tea"))
        run.deps.locks.append(threading.Lock())

    async def handle(shop, cart, ctx):
        await run_tools(ctx, [add_line], deps=(deps := Services()))
        return deps.lines

    assert (await run_shop(handle))[0].output.text == repr([Line(name="tea")])


async def test_column_that_an_orm_expires_is_not_deleted_in_a_replay():
    updates = []

    class Column:
        def __get__(self, row, owner):
            return vars(row).setdefault("email", "ana@example.com")

        def __delete__(self, row):
            updates.append("SET email = NULL")

    class Customer:
        email = Column()

    def commit(run: pydantic_ai.RunContext[Customer]) -> None:
        vars(run.deps).clear()

    async def handle(shop, cart, ctx):
        customer = Customer()
        assert customer.email
        await run_tools(ctx, [commit], deps=customer)

    assert ((await run_shop(handle))[0].status, updates) == ("done", [])


async def test_replay_does_not_validate_the_state_between_two_assignments():
    class Stay(BaseModel, validate_assignment=True):
        start: int = 1
        end: int = 2

        @model_validator(mode="after")
        def check_order(self):
            assert self.start < self.end
            return self

    def postpone(run: pydantic_ai.RunContext[Stay]) -> None:
        run.deps.end, run.deps.start = 9, 8

    async def handle(shop, cart, ctx):
        await run_tools(ctx, [postpone], deps=(stay := Stay()))
        return stay.model_dump(exclude_unset=True)

    assert (await run_shop(handle))[0].output.text == "{'start': 8, 'end': 9}"


@pytest.mark.parametrize("holder", ["module", "function", "cache"])
async def test_replay_does_not_rewind_a_counter_that_another_module_shares(holder):
    services = ModuleType("services")
    services.catalog = {number: [] for number in range(3000)}
    exec("import functools\ndef get_counts(): return counts\n@functools.cache\ndef load(): return {}", vars(services))
    services.counts = {}
    source = {"module": services, "function": services.get_counts, "cache": services.load}[holder]

    def count_call(run: pydantic_ai.RunContext[dict]) -> None:
        run.deps["calls"] = 1

    async def handle(shop, cart, ctx):
        counts = source.counts if holder == "module" else source()
        await run_tools(ctx, [count_call], deps=counts)
        counts["calls"] += 10
        return counts["calls"]

    assert (await run_shop(handle))[0].output.text == "21"


async def test_record_of_a_tool_that_extends_a_history_has_only_the_new_messages(monkeypatch):
    records = []
    loads = json.loads
    monkeypatch.setattr(json, "loads", lambda text, **options: records.append(text) or loads(text, **options))

    async def handle(shop, cart, ctx):
        agent = pydantic_ai.Agent(FunctionModel(lambda messages, info: ModelResponse([TextPart("Yes.")])))

        async def consult() -> None:
            await llm.run(ctx, agent, "Second question", history=cart.history, stream=False)

        await llm.run(ctx, agent, "First question", history=cart.history, stream=False)
        await run_tools(ctx, [consult])

    _, cart = await run_shop(handle)
    (record,) = {record for record in records if "object_changes" in str(record)}
    assert ("First question" in record, "Second question" in record, len(cart.history.entries)) == (False, True, 4)


async def test_keys_are_hashed_a_constant_number_of_times(monkeypatch):
    days, hashed_keys = [date(2027, 1, 1) + timedelta(offset) for offset in range(50)], []
    fingerprint = object_paths.compute_fingerprint
    monkeypatch.setattr(object_paths, "compute_fingerprint", lambda key: hashed_keys.append(key) or fingerprint(key))

    async def handle(shop, cart, ctx):
        def double_counts() -> None:
            for line in cart.by_day.values():
                line.count *= 2

        cart.by_day = {day: Line(name="jam") for day in days}
        await run_tools(ctx, [double_counts])

    assert [line.count for line in (await run_shop(handle))[1].by_day.values()] == [2] * len(days)
    assert len(hashed_keys) <= 4 * len(days)
