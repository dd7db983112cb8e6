import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from datetime import date

import pydantic_ai
import pytest
from pydantic import BaseModel, Field
from pydantic_ai import BinaryContent, ModelRetry, RunContext, Tool, ToolReturn
from pydantic_ai.models.fallback import FallbackModel

from raybus import Agent, App, Chunk, Context, Limits, Message, Rate, State, llm, on, testing
from tests.support.mock_llm_server import TOKENS_PER_REPLY, ErrorResponse, Reply, create_model, get_displayed_text
from tests.support.mock_llm_server import server as server
from tests.support.polling import wait_until

RETRY_IMMEDIATELY = {"Retry-After": "0"}
PICTURE = BinaryContent(b"\x89PNG\xff" * 100_000, media_type="image/png")


class Prompt(Message):
    text: str = "Hi"


class Answer(Message):
    text: str


class Memory(State):
    chat: llm.History = llm.History()
    notes: list[str] = []


@pytest.fixture(autouse=True)
def shorten_backoff(monkeypatch):
    monkeypatch.setattr("raybus.model_calls.metering.INITIAL_BACKOFF_SECONDS", 0.01)


def start_chat_app(server, *tools, model=None, agent=None, handle=None, retries=0, rates=None, **options):
    """Start an app whose agent sends each prompt to `server`. `handle(ctx, run)` wraps its call of `llm.run`."""

    class Assistant(Agent):
        async def start(self):
            self.agent = pydantic_ai.Agent(model or create_model(server.url), tools=tools, **(agent or {}))

        @on
        async def answer(self, prompt: Prompt, memory: Memory, ctx: Context) -> Answer:
            async def run(text=prompt.text, history=memory.chat):
                return str((await llm.run(ctx, self.agent, text, history=history, deps=memory, **options)).output)

            return Answer(text=await (handle(ctx, run) if handle else run()))

    return testing.start(App("chat", Assistant.options(retries=retries), outputs=[Answer], rates=rates))


async def collect_result(system, **options):
    run = await system.publish(Prompt(), **options)
    chunks = [item async for item in run.stream() if isinstance(item, Chunk)]
    return await run.result(check=False), chunks


async def fail_first_attempt(ctx, run):
    """Fail after `run` on the first attempt, so that the second attempt replays it."""
    text = await run()
    if ctx.attempt == 1:
        raise RuntimeError("Once more.")
    return text


@pytest.mark.parametrize("stream", [True, False])
async def test_tool_loop_answers_and_counts_reported_tokens(server, stream):
    def add(a: int, b: int) -> int:
        return a + b

    server.script += [Reply("Let me see.", [("add", {"a": 2, "b": 3})]), "It is 5."]
    async with start_chat_app(server, add, stream=stream) as system:
        result, chunks = await collect_result(system)
    assert (result.output, result.tokens) == (Answer(text="It is 5."), 2 * TOKENS_PER_REPLY)
    assert server.requests[1]["messages"][-1]["content"] == "5"
    texts = [chunk.text for chunk in chunks if chunk.data is None]
    assert texts == (["Let ", "me ", "see.", "\n\nIt ", "is ", "5."] if stream else [])


async def test_later_attempt_repeats_no_request_or_tool_and_streams_the_same_text(server):
    calls = []

    class Day(BaseModel):
        day: date = Field(serialization_alias="Day")

    async def look_up(subject: str) -> object:
        calls.append(subject)
        if subject == "bad":
            raise ModelRetry("Not that.")
        return Day(day=date(2020, 1, 2)) if subject == "day" else ToolReturn("See it.", content=[PICTURE])

    server.script += [
        Reply("Looking.", [("look_up", {"subject": subject}) for subject in ("day", "bad", "picture")]),
        "Done.",
    ]
    rates = {"model": Rate(2, per=3600)}
    agent = {"instructions": "Be brief.", "system_prompt": "You look."}
    async with start_chat_app(
        server, look_up, agent=agent, handle=fail_first_attempt, retries=1, rates=rates, rate="model"
    ) as system:
        result, chunks = await collect_result(system, limits=Limits(max_tokens=3000))
    assert (result.output, result.tokens) == (Answer(text="Done."), 2 * TOKENS_PER_REPLY)
    assert (calls, len(server.requests)) == (["day", "bad", "picture"], 2)
    assert '{"Day":"2020-01-02"}' in [message["content"] for message in server.requests[1]["messages"]]
    assert PICTURE.data_uri in str(server.requests[1])
    assert (chunks[-1].attempt, get_displayed_text(chunks)) == (2, "Looking.\n\nDone.")


async def test_structured_output_is_requested_until_valid(server):
    server.script += [Reply(tool_calls=[("final_result", {"response": value})]) for value in ("many", 7)]
    async with start_chat_app(server, agent={"output_type": int}, handle=fail_first_attempt, retries=1) as system:
        assert (await system.run(Prompt())).output.text == "7"
    assert len(server.requests) == 2


async def test_history_is_stored_in_state_per_session(server):
    async def handle(ctx, run):
        return await run(["Grüße 🐝", PICTURE] if len(server.requests) == 0 else "Again")

    server.script += ["One.", "Two.", "Other."]
    async with start_chat_app(server, handle=handle) as system:
        for session in ("a", "a", "b"):
            await system.run(Prompt(), session=session)
            await system.crash("assistant")
        messages = (await system.state("assistant", "a", Memory)).chat.messages
    assert [len(request["messages"]) for request in server.requests] == [1, 3, 1]
    assert server.requests[1]["messages"][0] == server.requests[0]["messages"][0]
    text, picture = messages[0].parts[0].content
    assert (text, picture.data, messages[3].text) == ("Grüße 🐝", PICTURE.data, "Two.")


async def test_trim_keeps_system_prompt_and_complete_tool_calls(server):
    def get_time() -> str:
        return "noon"

    server.script += ["One.", Reply(tool_calls=[("get_time", {})]), "Two."]
    async with start_chat_app(server, get_time, agent={"system_prompt": "Be kind."}) as system:
        for text in ("first", "second"):
            await system.run(Prompt(text=text), session="a")
        chat = (await system.state("assistant", "a", Memory)).chat
    chat.trim(1)
    part_kinds = [part.part_kind for message in chat.messages for part in message.parts]
    assert part_kinds == ["system-prompt", "user-prompt", "tool-call", "tool-return", "text"]
    assert chat.messages[0].parts[1].content == "second"


async def test_retry_waits_for_retry_after_header(server):
    server.script += ["Warm.", ErrorResponse(429, {"Retry-After": "1"}), "Now."]
    async with start_chat_app(server) as system:
        await system.run(Prompt())
        started_at = time.monotonic()
        result = await system.run(Prompt())
    assert time.monotonic() - started_at >= 0.99
    assert (result.output.text, result.tokens) == ("Now.", TOKENS_PER_REPLY)


async def test_server_errors_are_retried_and_skipped_on_replay(server):
    server.script += [ErrorResponse(500), ErrorResponse(503, RETRY_IMMEDIATELY), "Up."]
    async with start_chat_app(server, handle=fail_first_attempt, retries=1) as system:
        result = await system.run(Prompt(), limits=Limits(max_tokens=1100))
    assert (result.output.text, result.tokens, len(server.requests)) == ("Up.", TOKENS_PER_REPLY, 3)


async def test_request_attempts_are_limited_per_turn_attempt(server):
    server.script += [ErrorResponse(502, RETRY_IMMEDIATELY)] * 9
    async with start_chat_app(server, tries=2, retries=1) as system:
        result, _ = await collect_result(system)
    assert (result.status, result.tokens, len(server.requests)) == ("failed", 0, 4)
    assert "502" in result.errors[0].detail


@pytest.mark.parametrize(
    "error_response",
    [
        ErrorResponse(400),
        ErrorResponse(401),
        ErrorResponse(429, code="insufficient_quota"),
        ErrorResponse(429, {"Retry-After": "3600"}),
        ErrorResponse(500, {"x-should-retry": "false"}),
    ],
)
async def test_permanent_error_is_not_retried(server, error_response):
    server.script += [error_response, "Never."]
    async with start_chat_app(server) as system:
        result, _ = await collect_result(system)
    assert (result.status, len(server.requests)) == ("failed", 1)
    assert str(error_response.status) in result.errors[0].detail


async def test_fallback_model_is_retried_after_all_its_models_fail(server):
    server.script += [ErrorResponse(503, RETRY_IMMEDIATELY), ErrorResponse(401), "Up."]
    async with start_chat_app(
        server, model=FallbackModel(create_model(server.url), create_model(server.url))
    ) as system:
        assert (await system.run(Prompt())).output.text == "Up."


@pytest.mark.parametrize("interruption", ["reset", "clean"])
async def test_interrupted_stream_is_retracted_counted_and_retried(server, interruption):
    async def handle(ctx, run):
        ctx.stream("> ")
        return await run()

    def get_time() -> str:
        return "noon"

    server.script += [Reply("Wait.", [("get_time", {})]), Reply("It is mid", interruption=interruption), "Noon."]
    async with start_chat_app(server, get_time, handle=handle) as system:
        result, chunks = await collect_result(system)
    assert result.output.text == "Noon."
    assert "mid" in [chunk.text for chunk in chunks]
    assert get_displayed_text(chunks) == "> Wait.\n\nNoon."
    assert result.tokens > 2 * TOKENS_PER_REPLY


async def test_later_turn_attempt_replaces_chunks_of_interrupted_stream(server):
    server.script += [Reply("Half", interruption="reset"), "Whole."]
    async with start_chat_app(server, handle=fail_first_attempt, retries=1) as system:
        _, chunks = await collect_result(system)
    assert [(chunk.attempt, chunk.text) for chunk in chunks] == [(1, "Half"), (2, ""), (2, "Whole."), (3, "Whole.")]


@pytest.mark.parametrize("stream", [True, False])
async def test_missing_usage_is_estimated(server, stream):
    server.script.append(Reply("word " * 80, has_usage=False))
    async with start_chat_app(server, stream=stream) as system:
        assert 200 <= (await system.run(Prompt(text="word " * 80))).tokens <= 220


async def test_request_over_token_budget_is_not_sent(server):
    async with start_chat_app(server, model_settings={"max_tokens": 500}) as system:
        result, _ = await collect_result(system, limits=Limits(max_tokens=500))
    assert ([error.reason for error in result.errors], server.requests) == (["tokens"], [])


async def test_concurrent_requests_share_a_budget_that_fits_one_reservation(server):
    async def handle(ctx, run):
        return " ".join(await asyncio.gather(*(run(text, None) for text in "abc")))

    server.script += ["Yes."] * 3
    async with start_chat_app(server, handle=handle, stream=False) as system:
        assert (await system.run(Prompt(), limits=Limits(max_tokens=1200))).tokens == 3 * TOKENS_PER_REPLY


async def test_every_request_attempt_is_rate_limited(server):
    server.script += [ErrorResponse(503, RETRY_IMMEDIATELY), "Up."]
    async with start_chat_app(server, rates={"model": Rate(1, per=100)}, rate="model") as system:
        run = await system.publish(Prompt())
        await wait_until(lambda: server.requests)
        await system.advance(50)
        assert len(server.requests) == 1
        await system.advance(51)
        assert (await run.result()).output.text == "Up."


@pytest.mark.parametrize("mode", ["step", "repeat"])
async def test_state_change_in_a_tool_is_never_lost(server, mode):
    async def add_note(run: RunContext[Memory], text: str) -> None:
        run.deps.notes.append(text)

    server.script += [Reply(tool_calls=[("add_note", {"text": "tea"})]), "Noted."]
    async with start_chat_app(
        server, Tool(add_note, metadata={"raybus": mode}), handle=fail_first_attempt, retries=1
    ) as system:
        result, _ = await collect_result(system, session="a")
        assert (result.errors, (await system.state("assistant", "a", Memory)).notes) == ([], ["tea"])


async def test_interrupted_once_tool_is_in_doubt(server):
    started = []

    async def pay() -> None:
        started.append(1)
        await asyncio.Event().wait()

    server.script.append(Reply(tool_calls=[("pay", {})]))
    async with start_chat_app(server, Tool(pay, metadata={"raybus": "once"})) as system:
        run = await system.publish(Prompt())
        await wait_until(lambda: started)
        await system.crash("assistant")
        result = await run.result(check=False)
    assert (started, [error.reason for error in result.errors]) == ([1], ["in_doubt"])


def test_a_missing_extra_is_named_with_its_install_command():
    code = "import sys; sys.modules['openai'] = None; from raybus import llm"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'path/to/clone[llm]'" in process.stderr


class Researcher(Agent):
    def __init__(self, url, log_path):
        def look_up(topic: str) -> str:
            with log_path.open("a") as file:
                print(topic, file=file)
            return topic.upper()

        self.agent = pydantic_ai.Agent(create_model(url), tools=[look_up])

    @on
    async def research(self, prompt: Prompt, ctx: Context) -> Answer:
        return Answer(text=(await llm.run(ctx, self.agent, prompt.text)).output)


async def test_a_killed_agent_repeats_no_finished_request_or_tool(server, tmp_path, ray_cluster):
    server.script += [Reply(f"On {topic}.", [("look_up", {"topic": topic})]) for topic in ("bees", "tea")]
    server.script += [Reply("Half", interruption="hang"), "Both are fine."]
    app = App("research", Researcher.bind(server.url, tmp_path / "log"), outputs=[Answer])
    async with app.start() as system:
        (replica,) = await system.agents()
        run, chunks = await system.publish(Prompt()), []
        async with contextlib.aclosing(run.stream()) as items:
            async for item in items:
                if isinstance(item, Chunk):
                    chunks.append(item)
                    if "Half" in item.text:
                        os.kill(replica.pid, signal.SIGKILL)
        result = await run.result()
    assert (result.output.text, result.tokens) == ("Both are fine.", 3 * TOKENS_PER_REPLY)
    assert [len(request["messages"]) for request in server.requests] == [1, 3, 5, 5]
    assert server.requests[2] == server.requests[3]
    assert (tmp_path / "log").read_text().split() == ["bees", "tea"]
    assert get_displayed_text(chunks) == "On bees.\n\nOn tea.\n\nBoth are fine."
