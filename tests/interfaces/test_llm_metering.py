"""Tokens, rates and timeouts of requests that are delegated, cancelled or sent to a fallback."""

import asyncio

import pydantic_ai
import pytest
from pydantic_ai import RunContext
from pydantic_ai.models.fallback import FallbackModel

from raybus import Agent, App, Chunk, Context, Rate, llm, on, testing
from tests.interfaces.test_llm import Answer, Prompt, collect_result, fail_first_attempt, start_chat_app
from tests.support.mock_llm_server import TOKENS_PER_REPLY, ErrorResponse, Reply, create_model, get_displayed_text
from tests.support.mock_llm_server import server as server
from tests.support.polling import wait_until


@pytest.mark.parametrize("style", ["run", "run_stream", "thread"])
async def test_delegated_requests_are_counted_and_throttled(server, style):
    async def research(run: RunContext) -> str:
        delegate = pydantic_ai.Agent(create_model(server.url))
        if style == "run_stream":
            async with delegate.run_stream("Research", usage=run.usage) as stream:
                return await stream.get_output()
        if style == "thread":
            return (await asyncio.to_thread(asyncio.run, delegate.run("Research"))).output
        return (await delegate.run("Research", usage=run.usage)).output

    server.script += [Reply(tool_calls=[("research", {})]), "Findings.", "Summary."]
    rates = {"model": Rate(1, per=100)}
    async with start_chat_app(
        server, research, handle=fail_first_attempt, retries=1, rates=rates, rate="model"
    ) as system:
        run = await system.publish(Prompt())
        for count in (1, 2):
            await wait_until(lambda count=count: len(server.requests) >= count)
            await system.advance(50)
            assert len(server.requests) == count
            await system.advance(51)
        result = await run.result()
    assert (result.output.text, result.tokens, len(server.requests)) == ("Summary.", 3 * TOKENS_PER_REPLY, 3)


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_each_retry_of_a_delegated_request_takes_a_unit_of_the_rate(server, is_streamed):
    async def research() -> str:
        delegate = pydantic_ai.Agent(create_model(server.url))
        if not is_streamed:
            return (await delegate.run("Research")).output
        async with delegate.run_stream("Research") as stream:
            return await stream.get_output()

    async def is_waiting_for_rate():
        return any("rate" in sentence for sentence in await run.waits_for())

    server.script += [Reply(tool_calls=[("research", {})]), ErrorResponse(429, {"Retry-After": "0"}), "Found.", "Done."]
    async with start_chat_app(server, research, rates={"model": Rate(2, per=3600)}, rate="model") as system:
        run = await system.publish(Prompt())
        await wait_until(is_waiting_for_rate)
        assert len(server.requests) == 2
        await system.advance(3600)
        assert (await run.result()).usage.request_count == 4


@pytest.mark.parametrize("cause", ["run_cancel", "task_cancel", "turn_timeout"])
async def test_request_cancelled_in_mid_stream_is_counted(server, cause):
    tasks = []

    class Writer(Agent):
        @on
        async def write(self, prompt: Prompt, ctx: Context) -> Answer:
            tasks.append(asyncio.create_task(llm.run(ctx, pydantic_ai.Agent(create_model(server.url)), prompt.text)))
            await asyncio.gather(*tasks, return_exceptions=True)
            return Answer(text="Cancelled.")

    server.script.append(Reply("word " * 79 + "last", interruption="hang"))
    async with testing.start(App("writer", Writer.options(timeout=60), outputs=[Answer])) as system:
        run = await system.publish(Prompt(text="word " * 80))
        async for item in run.stream():
            if isinstance(item, Chunk) and item.text == "last":
                if cause == "task_cancel":
                    tasks[0].cancel()
                else:
                    await (run.cancel() if cause == "run_cancel" else system.advance(61))
        assert 180 <= (await run.result(check=False)).tokens <= 220


@pytest.mark.parametrize("setting", ["first_event_timeout", "request_timeout"])
async def test_timeout_setting_ends_a_silent_stream(server, setting):
    server.script += [Reply(interruption="hang"), "Never."]
    async with start_chat_app(server, model_settings={setting: 0.2}) as system:
        result, _ = await collect_result(system)
    assert "ModelRequestTimeout" in result.errors[0].detail
    assert setting in result.errors[0].detail


@pytest.mark.parametrize("stream", [True, False])
async def test_timeout_settings_exclude_the_wait_for_a_rate(server, stream):
    async def handle(ctx, run):
        await ctx.throttle("model")
        return await run()

    server.script.append("In time.")
    options = {"model_settings": {"request_timeout": 2, "first_event_timeout": 2}, "stream": stream}
    async with start_chat_app(
        server, handle=handle, rates={"model": Rate(1, per=3)}, rate="model", **options
    ) as system:
        assert (await system.run(Prompt())).output.text == "In time."


async def test_request_timeout_covers_all_attempts(server):
    server.script += [ErrorResponse(503, {"Retry-After": "30"}), "Too late."]
    async with start_chat_app(server, model_settings={"request_timeout": 20}) as system:
        result, _ = await collect_result(system)
    assert (result.status, len(server.requests)) == ("failed", 1)


@pytest.mark.parametrize("stream", [True, False])
async def test_fallback_model_applies_its_response_handlers(server, stream):
    def is_refusal(response: pydantic_ai.ModelResponse) -> bool:
        return "cannot" in response.text

    server.script += ["I cannot help.", "Here it is."]
    model = FallbackModel(create_model(server.url), create_model(server.url), fallback_on=is_refusal)
    async with start_chat_app(server, model=model, stream=stream, handle=fail_first_attempt, retries=1) as system:
        result, chunks = await collect_result(system)
    assert (result.output.text, result.tokens, len(server.requests)) == ("Here it is.", 2 * TOKENS_PER_REPLY, 2)
    assert get_displayed_text([chunk for chunk in chunks if chunk.attempt <= 2]) == ("Here it is." if stream else "")
