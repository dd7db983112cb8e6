"""What a later attempt of a turn replays from an `llm.run`, and what it requests again."""

import asyncio
import itertools
import os
from datetime import datetime

import pydantic_ai
import pytest
from fastmcp import FastMCP
from pydantic_ai import (
    ApprovalRequired,
    CallDeferred,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    RunContext,
    Tool,
)
from pydantic_ai.capabilities import AbstractCapability, ModelFallback, durable_operation
from pydantic_ai.exceptions import ModelHTTPError, UnexpectedModelBehavior
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.toolsets import FunctionToolset, WrapperToolset

from raybus import Agent, App, Context, Human, Message, llm, on, testing
from tests.support.polling import wait_until


class Question(Message):
    text: str = "Refund order 1001."


class Answer(Message):
    text: str


class Approval(Message):
    reason: str


class Decision(Message):
    approved: bool = True


def create_app(handle, retries=0):
    """Return an app whose agent answers with the result of `handle(ctx)`."""

    class Assistant(Agent):
        @on
        async def answer(self, question: Question, ctx: Context) -> Answer:
            return Answer(text=str(await handle(ctx)))

    return App("support", Assistant.options(retries=retries), Human(Approval, Decision), outputs=[Answer])


async def ask_model(ctx, agent, prompt="Refund order 1001.", **options):
    return (await llm.run(ctx, agent, prompt, **{"deps": ctx, "stream": False, **options})).output


async def run_app(handle, retries=0):
    async with testing.start(create_app(handle, retries)) as system:
        return await system.run(Question(), check=False)


async def run_with_replay(handle):
    """Run `handle` in a turn that fails after it on the first attempt, and return its result from both attempts."""
    outputs = []

    async def fail_once(ctx):
        outputs.append(await handle(ctx))
        if ctx.attempt == 1:
            raise ConnectionError

    result = await run_app(fail_once, retries=1)
    assert (result.status, len(outputs)) == ("done", 2), result.errors
    return outputs


class ScriptedModel(FunctionModel):
    """Calls `tool` and then reports its result. Every response is worded differently, by the number of its request."""

    def __init__(self, tool=None, get_arguments=lambda number: {}):
        self.request_count = 0

        async def respond(messages, info):
            self.request_count += 1
            results = [part for message in messages for part in message.parts if isinstance(part, ToolReturnPart)]
            if results and results[-1].outcome == "success":
                return ModelResponse(parts=[TextPart(f"{results[-1].content} (response {self.request_count})")])
            if tool is None:
                return ModelResponse(parts=[TextPart(f"response {self.request_count}")])
            return ModelResponse(parts=[ToolCallPart(tool, get_arguments(self.request_count))])

        super().__init__(respond)


def reword_reason(number):
    return {"reason": f"The kettle leaks, in wording number {number}."}


def get_instructions():
    return f"The time is {datetime.now().isoformat()}."


@pytest.mark.parametrize("changed", ["instructions", "system_prompt", "tools", "model_settings", "model", "prompt"])
@pytest.mark.parametrize("has_history", [False, True])
async def test_only_another_conversation_makes_a_new_request(changed, has_history):
    model, history = ScriptedModel(), llm.History()
    if has_history:
        history.messages = (await pydantic_ai.Agent(ScriptedModel(), instructions="Old.").run("Hi")).all_messages()

    async def handle(ctx):
        text = f"Version {ctx.attempt}"
        options = {
            "instructions": text,
            "system_prompt": text,
            "tools": [Tool(get_instructions, description=text)],
            "model_settings": {"max_tokens": 100 * ctx.attempt},
            "model": FunctionModel(model.function, model_name=text),
        }
        agent = pydantic_ai.Agent(**{"model": model} | {name: options[name] for name in options.keys() & {changed}})
        return await ask_model(ctx, agent, text if changed == "prompt" else "Hello", history=history.model_copy())

    assert await run_with_replay(handle) == ["response 1", "response 2" if changed == "prompt" else "response 1"]


async def test_concurrent_runs_with_one_prompt_keep_their_own_responses():
    async def handle(ctx):
        async def ask_reviewer(role, delay):
            async def respond(messages, info):
                return ModelResponse(parts=[TextPart(f"{role} in attempt {ctx.attempt}")])

            await asyncio.sleep(delay)
            agent = pydantic_ai.Agent(FunctionModel(respond), instructions=[role, get_instructions])
            return await ask_model(ctx, agent)

        delays = (0, 0.02) if ctx.attempt == 1 else (0.02, 0)
        return await asyncio.gather(*map(ask_reviewer, ("lawyer", "editor"), delays))

    assert await run_with_replay(handle) == [["lawyer in attempt 1", "editor in attempt 1"]] * 2


async def test_crash_after_a_payment_in_a_tool_pays_once():
    payments, paid = [], asyncio.Event()

    def pay(order: str) -> None:
        payments.append(order)

    async def refund(run: RunContext[Context], reason: str) -> str:
        await run.deps.once("pay", pay, "1001")
        if not paid.is_set():
            paid.set()
            await asyncio.Event().wait()
        return "Refunded"

    agent = pydantic_ai.Agent(ScriptedModel("refund", reword_reason), instructions=get_instructions, tools=[refund])
    async with testing.start(create_app(lambda ctx: ask_model(ctx, agent))) as system:
        run = await system.publish(Question())
        await paid.wait()
        await system.crash("assistant")
        assert ((await run.result()).output.text, payments) == ("Refunded (response 2)", ["1001"])


@pytest.mark.parametrize("interruption", ["long_wait", "new_instructions"])
async def test_tool_sends_one_human_request(tmp_path, interruption):
    model = ScriptedModel("refund", reword_reason)

    async def refund(run: RunContext[Context], reason: str) -> bool:
        return (await run.deps.ask(Approval(reason=reason), Decision)).approved

    def start_system(instructions):
        agent = pydantic_ai.Agent(model, instructions=[instructions, get_instructions], tools=[refund])
        return testing.start(create_app(lambda ctx: ask_model(ctx, agent)), journal=tmp_path)

    async def approve(system):
        await system.answer(request.id, Decision())
        run = await system.get("refund")
        assert (await run.result()).output.text == "True (response 2)"
        assert [event.topic for event in await run.events()].count("approval") == 1

    async with start_system("Be brief.") as system:
        await system.publish(Question(), id="refund")
        (request,) = await wait_until(lambda: system.requests(Approval))
        if interruption == "long_wait":
            await system.advance(11 * 60)
            return await approve(system)
    async with start_system("Be kind.") as system:
        await approve(system)


async def test_retry_requests_rejected_output_again():
    model = ScriptedModel("final_result", lambda number: {"response": "many" if number <= 2 else 7})
    result = await run_app(lambda ctx: ask_model(ctx, pydantic_ai.Agent(model, output_type=int)), retries=1)
    assert (result.output.text, model.request_count) == ("7", 3)
    assert result.tokens > 0


@pytest.mark.parametrize("mode", ["step", "once", "repeat"])
@pytest.mark.parametrize("cause", ["outage", "arguments"])
async def test_retry_makes_progress_after_model_retries(mode, cause):
    async def get_stock(run: RunContext[Context], request_number: int) -> str:
        if run.deps.attempt == 1 if cause == "outage" else request_number <= 2:
            raise ModelRetry("Not available.")
        return "12 left"

    model = ScriptedModel("get_stock", lambda number: {"request_number": number})
    agent = pydantic_ai.Agent(model, tools=[Tool(get_stock, metadata={"raybus": mode})])
    assert (await run_app(lambda ctx: ask_model(ctx, agent), retries=1)).output.text == "12 left (response 4)"


async def test_retry_keeps_the_response_whose_tool_had_an_effect():
    reasons, numbers = [], itertools.count(1)

    def refund(reason: str) -> None:
        reasons.append(reason)

    async def respond(messages, info):
        number = next(numbers)
        if len(messages) == 1:
            return ModelResponse(parts=[ToolCallPart("refund", reword_reason(number))])
        return ModelResponse(parts=[ToolCallPart("final_result", {"response": "many" if number <= 3 else number})])

    agent = pydantic_ai.Agent(FunctionModel(respond), output_type=int, tools=[refund])
    assert (await run_app(lambda ctx: ask_model(ctx, agent), retries=1)).output.text == "4"
    assert len(reasons) == 1


@pytest.mark.parametrize("effect", ["key", "once"])
async def test_retry_keeps_the_response_whose_tool_had_an_effect_and_then_asked_for_a_retry(effect):
    charges = set()

    async def charge(ctx: Context) -> None:
        charges.add(ctx.key)

    async def refund(run: RunContext[Context], reason: str) -> str:
        await (run.deps.once("charge", charge, run.deps) if effect == "once" else charge(run.deps))
        if run.deps.attempt == 1:
            raise ModelRetry("The receipt service is down.")
        return "Refunded"

    agent = pydantic_ai.Agent(ScriptedModel("refund", reword_reason), tools=[Tool(refund, max_retries=0)])
    result = await run_app(lambda ctx: ask_model(ctx, agent), retries=1)
    assert (result.status, len(charges)) == ("done", 1), result.errors


async def test_rejection_that_the_handler_catches_is_replayed():
    model = ScriptedModel("final_result", lambda number: {"response": "many" if number <= 2 else 7})

    async def handle(ctx):
        try:
            return await ask_model(ctx, pydantic_ai.Agent(model, output_type=int))
        except UnexpectedModelBehavior:
            return "unknown"

    assert (await run_with_replay(handle), model.request_count) == (["unknown"] * 2, 2)


@pytest.mark.parametrize("mode", ["step", "once"])
@pytest.mark.parametrize("style", ["exception", "toolset", "deferred"])
async def test_approved_tool_pays_once_across_a_restart(tmp_path, style, mode):
    payments = []

    def pay(run: RunContext, reason: str) -> str:
        if style == "exception" and not run.tool_call_approved:
            raise ApprovalRequired
        payments.append(reason)
        if style == "deferred":
            raise CallDeferred
        return "Paid"

    toolset = FunctionToolset([Tool(pay, metadata={"raybus": mode})])
    agent = pydantic_ai.Agent(
        ScriptedModel("pay", reword_reason),
        toolsets=[toolset.approval_required() if style == "toolset" else toolset],
        output_type=[str, DeferredToolRequests],
    )

    async def handle(ctx):
        history = llm.History()
        pending = await ask_model(ctx, agent, history=history)
        await ctx.ask(Approval(reason="Pay?"), Decision)
        results = DeferredToolResults(
            approvals={call.tool_call_id: True for call in pending.approvals},
            calls={call.tool_call_id: "Paid" for call in pending.calls},
        )
        output = await ask_model(ctx, agent, None, history=history, deferred_tool_results=results)
        await ctx.ask(Approval(reason="Send?"), Decision)
        return output

    async with testing.start(create_app(handle), journal=tmp_path) as system:
        await system.publish(Question(), id="payment")
        await system.settle()
    for _ in range(2):
        async with testing.start(create_app(handle), journal=tmp_path) as system:
            (request,) = await system.requests(Approval)
            await system.answer(request.id, Decision())
            await system.settle()
            if request.message.reason == "Send?":
                assert (await (await system.get("payment")).result()).output.text == "Paid (response 2)"
    assert (request.message.reason, len(payments)) == ("Send?", 1)


async def test_resolved_once_tool_returns_the_given_result():
    started = asyncio.Event()

    async def pay() -> str:
        started.set()
        await asyncio.Event().wait()

    agent = pydantic_ai.Agent(ScriptedModel("pay"), tools=[Tool(pay, metadata={"raybus": "once"})])
    async with testing.start(create_app(lambda ctx: ask_model(ctx, agent))) as system:
        run = await system.publish(Question())
        await started.wait()
        await system.crash("assistant")
        assert (await run.result(check=False)).errors[0].reason == "in_doubt"
        await run.resolve_step("tool pay", result={"receipt": 7})
        await run.retry()
        assert (await run.result()).output.text == "{'receipt': 7} (response 2)"


def create_unavailable_model(is_available, model):
    async def respond(messages, info):
        if not is_available():
            raise ModelHTTPError(401, "unavailable")
        return await model.function(messages, info)

    return FunctionModel(respond, model_name=f"model-{id(model)}")


async def test_replay_uses_the_fallback_response_after_the_primary_recovers():
    reasons, attempts = [], []

    def refund(reason: str) -> str:
        reasons.append(reason)
        return "Refunded"

    primary, fallback = ScriptedModel("refund", lambda _: {"reason": "other"}), ScriptedModel("refund", reword_reason)
    agent = pydantic_ai.Agent(
        create_unavailable_model(lambda: len(attempts) > 1, primary),
        instructions=get_instructions,
        tools=[refund],
        capabilities=[ModelFallback(fallback)],
    )

    async def handle(ctx):
        attempts.append(ctx.attempt)
        return await ask_model(ctx, agent)

    assert await run_with_replay(handle) == ["Refunded (response 2)"] * 2
    assert (primary.request_count, fallback.request_count, len(reasons)) == (0, 2, 1)


async def test_retry_asks_again_after_every_fallback_failed():
    attempts = []
    fallback = create_unavailable_model(lambda: len(attempts) > 2, ScriptedModel())
    primary = create_unavailable_model(lambda: False, ScriptedModel())

    async def handle(ctx):
        attempts.append(ctx.attempt)
        return await ask_model(ctx, pydantic_ai.Agent(primary, capabilities=[ModelFallback(fallback)]))

    assert (await run_app(handle, retries=2)).output.text == "response 1"


async def test_message_that_a_tool_enqueues_is_replayed():
    def look_up(run: RunContext) -> str:
        run.enqueue("The customer is a member.")
        return "Found"

    model = ScriptedModel("look_up")

    async def handle(ctx):
        result = await llm.run(ctx, pydantic_ai.Agent(model, tools=[look_up]), "Hello", stream=False)
        return result.output, result.all_messages_json().count(b"is a member")

    assert await run_with_replay(handle) == [("Found (response 2)", 1)] * 2


@pytest.mark.parametrize("is_dynamic", [False, True])
async def test_mcp_listing_is_replayed_after_the_server_changes(is_dynamic):
    calls, model = [], ScriptedModel("get_stock")

    def get_stock() -> str:
        calls.append("get_stock")
        return "12 left"

    async def handle(ctx):
        inventory, clock = FastMCP("inventory"), FastMCP("clock")
        inventory.tool(get_stock, name="get_stock" if ctx.attempt == 1 else "count_items")
        clock.tool(get_instructions)
        toolset = MCPToolset(inventory)
        toolsets = [MCPToolset(clock), (lambda _: toolset) if is_dynamic else toolset]
        return await ask_model(ctx, pydantic_ai.Agent(model, toolsets=toolsets))

    assert (await run_with_replay(handle), calls) == (["12 left (response 2)"] * 2, ["get_stock"])


async def test_retry_lists_a_dynamic_toolset_again_after_its_tool_changed():
    def get_old_stock() -> str:
        raise ConnectionError

    def get_new_stock(warehouse: str = "north") -> str:
        return "12 left"

    async def handle(ctx):
        toolset = FunctionToolset([Tool(get_old_stock if ctx.attempt == 1 else get_new_stock, name="get_stock")])
        return await ask_model(ctx, pydantic_ai.Agent(model, toolsets=[lambda _: toolset]))

    model = ScriptedModel("get_stock")
    assert (await run_app(handle, retries=2)).output.text == "12 left (response 2)"


async def test_binary_tool_result_is_recorded_as_base64():
    agent = pydantic_ai.Agent(ScriptedModel("read_file"), tools=[Tool(lambda: [b"\xff\xd8a"], name="read_file")])
    assert await run_with_replay(lambda ctx: ask_model(ctx, agent)) == ["['_9hh'] (response 2)"] * 2


async def test_model_toolsets_and_capabilities_of_a_run_need_no_registration():
    calls = []

    class AuditedToolset(WrapperToolset):
        async def call_tool(self, name, *arguments):
            calls.append(name)
            return await super().call_tool(name, *arguments)

    class Notifier(AbstractCapability):
        id = "notifier"

        @durable_operation("notify")
        async def notify(self, text: str) -> None:
            calls.append(text)

        async def before_run(self, ctx):
            await self.notify("started")

    model = ScriptedModel("shop_get_instructions")
    options = {
        "model": model,
        "toolsets": [AuditedToolset(FunctionToolset([get_instructions]).prefixed("shop"))],
        "capabilities": [Notifier()],
    }
    first, second = await run_with_replay(lambda ctx: ask_model(ctx, pydantic_ai.Agent(), **options))
    assert (first, calls, model.request_count) == (second, ["started", "shop_get_instructions"], 2)


def create_streaming_agent(tool_result, *chunks):
    async def stream(messages, info):
        if len(messages) == 1:
            yield {0: DeltaToolCall("read_file", "{}")}
            return
        for chunk in chunks or [ascii(messages[-1].parts[-1].content)]:
            yield chunk

    return pydantic_ai.Agent(FunctionModel(stream_function=stream), tools=[Tool(lambda: tool_result, name="read_file")])


async def test_surrogate_pair_split_between_chunks_is_joined():
    agent = create_streaming_agent("ok", "Hello \ud83d", "\ude00")
    outputs = await run_with_replay(lambda ctx: ask_model(ctx, agent, stream=True, history=llm.History()))
    assert outputs == ["Hello \U0001f600"] * 2


async def test_lone_surrogate_in_a_response_is_invalid():
    agent = create_streaming_agent("ok", "Hello \ud83d")
    (error,) = (await run_app(lambda ctx: ask_model(ctx, agent, stream=True))).errors
    assert error.reason == "invalid"
    assert "has a lone surrogate in parts[0]" in error.detail


async def test_lone_surrogate_in_a_tool_result_is_kept_but_invalid_in_a_history():
    file_name = os.fsdecode(b"caf\xe9.txt")
    agent = create_streaming_agent(file_name)
    assert await run_with_replay(lambda ctx: ask_model(ctx, agent, stream=True)) == [ascii(file_name)] * 2
    (error,) = (await run_app(lambda ctx: ask_model(ctx, agent, stream=True, history=llm.History()))).errors
    assert error.reason == "invalid"
    assert "messages[2] (tool-return read_file)" in error.detail
