"""`Run.list_steps`: what is listed, and how recorded arguments are stored, purged and erased."""

import asyncio
import dataclasses
import functools
import random
import sqlite3
import threading
from contextlib import closing
from datetime import timedelta

import pydantic_ai
import pytest
from pydantic import BaseModel, SecretStr
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from raybus import Agent, App, Context, Message, State, llm, on, reports, testing
from raybus.reports.steps import read_step_page, read_turn_state


class Question(Message):
    text: str


class Answer(Message):
    text: str


class Lookup(Message):
    term: str


class Definition(Message):
    text: str


class Conversation(State):
    lines: list[str] = []
    history: llm.History = llm.History()


def generate_text(seed, word_count=200):
    generator = random.Random(seed)
    return " ".join(f"{generator.getrandbits(32):x}" for _ in range(word_count))


def build_app(handle_question, *children, retries=0, **options):
    class Assistant(Agent):
        @on
        async def answer(self, question: Question, state: Conversation, ctx: Context) -> Answer:
            return Answer(text=await handle_question(question, state, ctx))

    return App("steps", Assistant.options(retries=retries), *children, outputs=[Answer], **options)


async def ask_question(system, text, session=None):
    run = await system.publish(Question(text=text), session)
    await run.result(check=False)
    return run


async def count_lines(lines: list[str]) -> int:
    return len(lines)


async def extend_conversation(question, state, ctx):
    state.lines.append(question.text)
    return str(await ctx.step("count", count_lines, [f"user: {line}" for line in state.lines]))


def measure_recorded_bytes(directory):
    with closing(sqlite3.connect(directory / "shard-0-of-1.db")) as db:
        query = "SELECT coalesce(sum(length(value) + length(key)), 0) FROM cells WHERE kind = 'arguments'"
        return db.execute(query).fetchone()[0] + db.execute("SELECT sum(length(data)) FROM records").fetchone()[0]


class Dictionary(Agent):
    @on
    async def define(self, lookup: Lookup) -> Definition:
        return Definition(text=lookup.term.upper())


async def test_steps_are_listed_in_order_with_each_attempts_error():
    async def handle(question, state, ctx):
        async def search(query: str, limit: int) -> list[str]:
            ctx.spend(30, cost=0.5, model="small")
            return [(await ctx.ask(Lookup(term=query), Definition)).text] * limit

        async def store(rows: list[str]) -> int:
            if ctx.attempt == 1:
                raise ConnectionError("the database is down")
            return len(rows)

        rows = await ctx.step("search", search, question.text, limit=2)
        await ctx.step("store", store, rows)
        return str(await ctx.once("notify", len, rows))

    async with testing.start(build_app(handle, Dictionary, retries=1)) as system:
        run = await system.publish(Question(text="ray"))
        await system.advance(60)
        steps, events = await run.list_steps(), await run.events()
        attempts = (await reports.run(system, run.id))["tree"][0]["attempts"]
    assert [(s.attempt, s.kind, s.name, s.status, s.arguments, s.result, s.error) for s in steps] == [
        (1, "step", "search", "done", {"query": "ray", "limit": 2}, ["RAY", "RAY"], None),
        (1, "ask", "lookup", "done", {"term": "ray"}, {"text": "RAY"}, None),
        (1, "step", "store", "failed", {"rows": ["RAY", "RAY"]}, None, "ConnectionError: the database is down"),
        (2, "step", "store", "done", {"rows": ["RAY", "RAY"]}, 2, None),
        (2, "once", "notify", "done", {"1": ["RAY", "RAY"]}, 2, None),
    ]
    assert {(step.agent, step.event) for step in steps} == {("assistant", events[0].id)}
    assert [step.parent for step in steps] == [None, steps[0].id, None, None, None]
    assert [(step.usage.total_tokens, step.usage.cost) for step in steps[:2]] == [(30, 0.5), (0, 0)]
    assert all(step.started_at and step.duration >= 0 for step in steps)
    assert [(attempt["status"], attempt["reason"]) for attempt in attempts] == [("failed", "error"), ("done", None)]
    assert "the database is down" in attempts[0]["detail"]


async def test_cancelled_step_and_retried_turn_have_their_true_times():
    async def handle(question, state, ctx):
        if question.text == "hang":
            await ctx.once("charge", asyncio.Event().wait)
        if ctx.attempt == 1:
            raise ValueError("first attempt")
        return "done"

    async with testing.start(build_app(handle)) as system:
        retried = await ask_question(system, "fail")
        await system.advance(100)
        await retried.retry()
        await retried.result()
        first, second = (await reports.run(system, retried.id))["tree"][0]["attempts"]
        assert (second["offset"] >= 100, first["seconds"] < 5, second["seconds"] < 5) == (True, True, True)

        cancelled = await system.publish(Question(text="hang"))
        while not await cancelled.list_steps():
            await asyncio.sleep(0.01)
        assert (await cancelled.list_steps())[0].status == "running"
        system._clock.advance_by(9)
        await cancelled.cancel()
        (attempt,) = (await reports.run(system, cancelled.id))["tree"][0]["attempts"]
        (step,) = await cancelled.list_steps()
    assert (attempt["status"], step.status) == ("stopped", "in_doubt")
    assert 9 <= attempt["seconds"] < 14
    assert 9 <= step.duration < 14


async def test_model_step_has_the_request_as_it_was_sent():
    requests = []

    def respond(messages, info):
        requests.append(ModelMessagesTypeAdapter.dump_python(messages, mode="json"))
        if messages[-1].parts[0].content == "reject":
            raise ModelHTTPError(400, "function", "prompt is too long")
        is_answered = messages[-1].parts[0].part_kind == "tool-return"
        return ModelResponse(
            parts=[TextPart("It is mild.") if is_answered else ToolCallPart("forecast", {"city": "Oslo"})]
        )

    def forecast(city: str) -> dict[str, int]:
        """Return the weather."""
        return {"celsius": 11}

    settings = {"temperature": 0.5, "max_tokens": 99, "extra_headers": {"X-Auth": "hunter2"}}
    agent = pydantic_ai.Agent(
        FunctionModel(respond), instructions="Be brief.", tools=[forecast], model_settings=settings
    )

    async def handle(question, state, ctx):
        return (await llm.run(ctx, agent, question.text, history=state.history, stream=False)).output

    async with testing.start(build_app(handle)) as system:
        texts = [*(generate_text(seed, 600) for seed in range(3)), "reject"]
        runs = [await ask_question(system, text, "chat") for text in texts]
        steps = [step for run in runs for step in await run.list_steps()]
    assert [step.arguments["messages"] for step in steps if step.kind == "model"] == requests
    request, tool_call, response = steps[:3]
    assert request.arguments["instructions"] == ["Be brief."]
    assert request.arguments["settings"] == {"temperature": 0.5, "max_tokens": 99}
    assert request.arguments["tools"][0]["description"] == "Return the weather."
    assert (tool_call.kind, tool_call.arguments, tool_call.result) == ("tool", {"city": "Oslo"}, {"celsius": 11})
    assert response.result["parts"][0]["content"] == "It is mild."
    assert (response.usage.request_count, response.usage.input_tokens > 600) == (1, True)
    assert (steps[-1].status, "prompt is too long" in steps[-1].error) == ("failed", True)


@pytest.mark.parametrize("record_arguments", [True, False])
async def test_secrets_and_clients_are_not_stored(tmp_path, record_arguments):
    class Account(BaseModel):
        user: str
        pin: SecretStr

    @dataclasses.dataclass
    class Settings:
        region: str
        signature: str = dataclasses.field(repr=False)

    cycle = [float("nan"), "\ud800"]
    cycle.append(cycle)

    async def call(account, api_key, client, options) -> None: ...

    async def handle(question, state, ctx):
        options = {"headers": {"Authorization": "hunter2"}, "dsn": "postgres://app:hunter2@db/app", 1: cycle}
        options |= {"settings": Settings("eu-north", "hunter2"), "image": bytes(10**6)}
        await ctx.step("call", call, Account(user="ada", pin="hunter2"), "hunter2", threading.Lock(), options)
        return "done"

    async with testing.start(build_app(handle, record_arguments=record_arguments), journal=tmp_path) as system:
        (step,) = await (await ask_question(system, "go")).list_steps()
    expected_options = {"headers": {"Authorization": "str"}, "dsn": "str", "1": ["nan", "\\ud800", "list"]}
    expected_options |= {"settings": {"region": "eu-north", "signature": "str"}, "image": "bytes"}
    expected = {"account": {"user": "ada", "pin": "SecretStr"}, "api_key": "str", "client": "lock"}
    assert step.arguments == (expected | {"options": expected_options} if record_arguments else None)
    assert len(step.arguments_hash) == 32
    stored_bytes = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert (b"hunter2" in stored_bytes, b"eu-north" in stored_bytes) == (False, record_arguments)


async def test_secrets_in_containers_urls_and_decorated_calls_are_not_stored(tmp_path):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args) -> None: ...

        return wrapper

    def log_in(user, password) -> None: ...

    class Client:
        def __call__(self, user, password) -> None: ...

    def fetch(**options) -> None: ...

    def reset_password(password: str) -> None: ...

    agent = pydantic_ai.Agent(FunctionModel(lambda *_: ModelResponse(parts=[TextPart("ok")])), tools=[reset_password])
    options = {
        "credentials": ({"user": "ada", "pin": ["hunter2"]}, {"user": "str", "pin": ["str"]}),
        "cookies": ({"sid": "hunter2"}, {"sid": "str"}),
        "auth": (("ada", "hunter2"), ["str", "str"]),
        "api_keys": (["hunter2"], ["str"]),
        "headers": ([("Authorization", "Bearer " + "hunter2" * 3)], [["Authorization", "str"]]),
        "urls": (
            ["https://a.test/?q=1&api_key=hunter2", "https://a.test/?q=token"],
            ["str", "https://a.test/?q=token"],
        ),
        "tokens": (["Bearer bonds"], ["Bearer bonds"]),
    }

    async def handle(question, state, ctx):
        for function in (decorate(decorate(log_in)), Client()):
            await ctx.step("log_in", function, "ada", "hunter2")
        await ctx.step("fetch", fetch, **{name: value for name, (value, _) in options.items()})
        return (await llm.run(ctx, agent, question.text, stream=False)).output

    async with testing.start(build_app(handle), journal=tmp_path) as system:
        *log_in_steps, fetch_step, request = await (await ask_question(system, "go")).list_steps()
    assert [step.arguments for step in log_in_steps] == [{"user": "ada", "password": "str"}] * 2
    assert fetch_step.arguments == {name: expected for name, (_, expected) in options.items()}
    assert request.arguments["tools"][0]["parameters"]["properties"] == {"password": {"type": "string"}}
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


async def test_concurrent_conversations_within_a_turn_are_stored_once(tmp_path):
    async def converse(ctx, seed):
        lines = []
        for index in range(40):
            lines.append(generate_text(f"{seed} {index}"))
            await ctx.step("count", count_lines, lines)
        return lines

    async def handle(question, state, ctx):
        conversations.extend(await asyncio.gather(*(converse(ctx, seed) for seed in range(3))))
        return "done"

    conversations = []
    async with testing.start(build_app(handle), journal=tmp_path) as system:
        run = await ask_question(system, "go")
        steps = await run.list_steps()
        first_page = await read_step_page(system, run.id)
        second_page = await read_step_page(system, run.id, cursor=first_page["next"])
    expected = [lines[:count] for lines in conversations for count in range(1, 41)]
    assert sorted(step.arguments["lines"] for step in steps) == sorted(expected)
    assert [view["id"] for view in first_page["steps"] + second_page["steps"]] == [step.id for step in steps]
    assert (second_page["steps"] != [], second_page["next"]) == (True, None)
    assert measure_recorded_bytes(tmp_path) < 2 * sum(len(line) for lines in conversations for line in lines)


async def test_arguments_across_turns_grow_linearly_and_survive_the_purge_of_earlier_runs(tmp_path):
    app, texts = build_app(extend_conversation, keep=timedelta(days=1)), [generate_text(seed) for seed in range(61)]
    async with testing.start(app, journal=tmp_path) as system:
        for text in texts[:60]:
            await ask_question(system, text, "chat")
    # The questions take one copy, and the arguments one. Whole arguments would take thirty.
    assert measure_recorded_bytes(tmp_path) < 3.5 * sum(map(len, texts))
    async with testing.start(app, journal=tmp_path) as system:
        await system.advance(timedelta(hours=20))
        last_run = await ask_question(system, texts[-1], "chat")
        await system.advance(timedelta(hours=10))
        assert [run.id for run in await system.runs()] == [last_run.id]
        assert (await last_run.list_steps())[0].arguments == {"lines": [f"user: {text}" for text in texts]}
        assert measure_recorded_bytes(tmp_path) < 1.5 * sum(map(len, texts))
        await system.advance(timedelta(days=1))
    with closing(sqlite3.connect(tmp_path / "shard-0-of-1.db")) as db:
        assert db.execute("SELECT key FROM cells WHERE kind = 'arguments'").fetchall() == []


async def test_trimmed_history_adds_only_its_new_messages(tmp_path):
    requests = []

    async def respond(messages, info):
        requests.append(ModelMessagesTypeAdapter.dump_python(messages, mode="json"))
        return ModelResponse(parts=[TextPart(generate_text(f"response {len(requests)}"))])

    async def handle(question, state, ctx):
        await llm.run(
            ctx, pydantic_ai.Agent(FunctionModel(respond)), question.text, history=state.history, stream=False
        )
        state.history.trim(8)
        return "done"

    async with testing.start(build_app(handle), journal=tmp_path) as system:
        sizes, runs = [], []
        for seed in range(14):
            runs.append(await ask_question(system, generate_text(seed), "chat"))
            sizes.append(measure_recorded_bytes(tmp_path))
        assert [(await run.list_steps())[0].arguments["messages"] for run in runs] == requests
    assert sizes[13] - sizes[10] < 1.2 * (sizes[7] - sizes[4])


async def test_forget_erases_recorded_arguments(tmp_path):
    def find_marker():
        return any(b"user: " in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    async with testing.start(build_app(extend_conversation), journal=tmp_path) as system:
        for seed in range(8):
            await ask_question(system, generate_text(seed), "chat")
        assert find_marker()
        await system.forget("chat")
        assert not find_marker()
        run = await ask_question(system, generate_text(0, 2_000), "chat")
        assert (await run.list_steps())[0].arguments == {"lines": [f"user: {generate_text(0, 2_000)}"]}


async def test_state_before_and_after_each_turn():
    texts = [generate_text(seed) for seed in range(8)]
    async with testing.start(build_app(extend_conversation)) as system:
        runs = [await ask_question(system, text, "chat") for text in texts]
        for index, run in enumerate(runs):
            (turn,) = (node["id"] for node in (await reports.run(system, run.id))["tree"] if node["has_state"])
            state = await read_turn_state(system, run.id, turn)
            assert (state["before"]["payload"]["lines"] if index else state["before"] or []) == texts[:index]
            assert state["after"]["payload"]["lines"] == texts[: index + 1]
