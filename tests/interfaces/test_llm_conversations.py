"""`llm.run` streams tool calls, asks for approval, and keeps a cancelled exchange in its `History`."""

import asyncio
import json
import random

import pydantic_ai
import pytest
from pydantic_ai import BinaryContent, ModelRetry, Tool
from pydantic_ai.capabilities import Hooks
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.toolsets import FunctionToolset

from raybus import Agent, App, Blob, Chunk, Context, Human, Limits, Message, State, llm, on, testing
from tests.support.mock_llm_server import Reply, create_model, server  # noqa: F401
from tests.support.polling import wait_until
from tests.support.systems import create_events

APPROVAL = (llm.ToolApproval, llm.ToolDecision)


class Say(Message):
    text: str
    file: Blob | None = None


class Said(Message):
    text: str


class Conversation(State):
    history: llm.History = llm.History()
    threads: dict[str, llm.History] = {}
    prompt_count: int = 0


def build_app(assistant, get_history=lambda conversation: conversation.history, **options):
    class Chat(Agent):
        @on
        async def reply(self, say: Say, conversation: Conversation, ctx: Context) -> Said:
            conversation.prompt_count += 1
            prompt = say.text
            if say.file:
                prompt = [prompt, BinaryContent(await say.file.read_bytes(), media_type="application/pdf")]
            result = await llm.run(ctx, assistant, prompt, history=get_history(conversation), **options)
            return Said(text=result.output)

    return App("support", Chat, Human(*APPROVAL), outputs=[Said])


def create_scripted_model(script):
    """Reply by prompt: first with its tool calls, if it has any, and then with its text. `...` hangs the stream."""

    async def stream_response(messages, _):
        prompts = [part.content for message in messages for part in message.parts if part.part_kind == "user-prompt"]
        calls, words = script.get(prompts[-1] if isinstance(prompts[-1], str) else prompts[-1][0], ([], ["Fine."]))
        if calls and messages[-1].parts[-1].part_kind != "tool-return":
            yield {
                index: DeltaToolCall(name, json.dumps(arguments), tool_call_id=f"call_{index}")
                for index, (name, arguments) in enumerate(calls)
            }
            return
        for word in words:
            yield await asyncio.Event().wait() if word is ... else word

    return FunctionModel(stream_function=stream_response)


async def read_until(run, predicate):
    async for item in run.stream():
        if isinstance(item, Chunk) and predicate(item):
            return
    raise AssertionError("The run ended without the expected chunk.")


async def list_typed_chunks(run):
    return [item.data async for item in run.stream() if isinstance(item, Chunk) and item.data is not None]


def describe_history(history):
    return [
        (part.part_kind, getattr(part, "content", None) or part.tool_name)
        for message in history.messages
        for part in message.parts
    ]


async def read_history(system):
    return describe_history((await system.state("chat", "ada", Conversation)).history)


def look_up(order: int) -> str:
    return f"Order {order} has shipped."


async def test_provider_gets_the_prompt_finished_calls_and_partial_text_of_interrupted_exchanges(server):  # noqa: F811
    async def wait_forever() -> str:
        return await asyncio.Event().wait()

    assistant = pydantic_ai.Agent(create_model(server.url), system_prompt="Be brief.", tools=[look_up, wait_forever])
    server.script += [
        Reply("Checking.", [("wait_forever", {}), ("look_up", {"order": 7})]),
        Reply("Once upon a ", interruption="hang"),
        "Bye.",
    ]
    async with testing.start(build_app(assistant)) as system:
        first = await system.publish(Say(text="Where is 7?"), "ada")
        await read_until(first, lambda chunk: isinstance(chunk.data, llm.ToolResult))
        second = await system.publish(Say(text="Tell a story."), "ada", if_busy="interrupt")
        await read_until(second, lambda chunk: chunk.text == "a ")
        await system.run(Say(text="Stop."), "ada", if_busy="interrupt")
        conversation = await system.state("chat", "ada", Conversation)
    sent = server.requests[-1]["messages"]
    assert [(message["role"], message["content"]) for message in sent] == [
        ("system", "Be brief."),
        ("user", "Where is 7?"),
        ("assistant", "Checking."),
        ("tool", "The tool call was interrupted before a result was produced."),
        ("tool", "Order 7 has shipped."),
        ("user", "Tell a story."),
        ("assistant", "Once upon a"),
        ("user", "Stop."),
    ]
    assert [call["id"] for call in sent[2]["tool_calls"]] == [message["tool_call_id"] for message in sent[3:5]]
    assert len(describe_history(conversation.history)) == 11
    assert conversation.prompt_count == 1  # The other changes of a cancelled turn are discarded.


async def test_cancelled_exchange_survives_every_crash_point():
    model = create_scripted_model({"Where is 7?": ([("look_up", {"order": 7})], ["It ", "has ", ...])})

    async def scenario(system):
        run = await system.publish(Say(text="Where is 7?"), "ada")
        await read_until(run, lambda chunk: chunk.text == "has ")
        await system.run(Say(text="Thanks."), "ada", if_busy="interrupt")
        history = await read_history(system)
        # A crash before the interrupt restarts the response, so any prefix of its text may have been streamed.
        partial_texts = [content for _, content in history[3:-2]]
        assert partial_texts in ([], ["It"], ["It has"])
        assert history[:3] + history[-2:] == [
            ("user-prompt", "Where is 7?"),
            ("tool-call", "look_up"),
            ("tool-return", "Order 7 has shipped."),
            ("user-prompt", "Thanks."),
            ("text", "Fine."),
        ]

    assert await testing.check_recovery(build_app(pydantic_ai.Agent(model, tools=[look_up])), scenario)


def create_paying_agent(events, payments, **options):
    async def pay(dollars: int) -> str:
        events["paying"].set()
        await events["may pay"].wait()
        payments.append(dollars)
        return "Paid with card 4242."

    model = create_scripted_model({"Pay.": ([("pay", {"dollars": 5})], ["Done."])})
    return pydantic_ai.Agent(model, tools=[Tool(pay, metadata={"raybus": "once"})], **options)


REDACTING_HOOKS = Hooks(after_tool_execute=lambda ctx, *, result, **_: result.replace("4242", "****"))


@pytest.mark.parametrize(
    ("crashed", "capabilities", "expected_payments", "expected_result"),
    [
        (None, [], [5], "Paid with card 4242."),
        ("broker", [], [5], "Paid with card 4242."),
        ("chat", [], [], "The tool call was interrupted after it had started. It may have taken effect."),
        (None, [REDACTING_HOOKS], [5], "The tool call finished after an interruption. Its result is not available."),
    ],
)
async def test_history_has_the_outcome_of_a_once_tool_that_was_running(
    crashed, capabilities, expected_payments, expected_result
):
    events, payments = create_events(), []
    async with testing.start(build_app(create_paying_agent(events, payments, capabilities=capabilities))) as system:
        await system.publish(Say(text="Pay."), "ada")
        await events["paying"].wait()
        run = await system.publish(Say(text="Wait."), "ada", if_busy="interrupt")
        if crashed:
            await system.crash(crashed)
        events["may pay"].set()
        await run.result()
        assert (await read_history(system))[2:4] == [("tool-return", expected_result), ("user-prompt", "Wait.")]
        assert payments == expected_payments
        assert await system.dead_letters() == []


async def test_cancel_keeps_text_and_files_in_a_history_that_the_turn_created():
    content = random.Random(0).randbytes(100_000)
    assistant = pydantic_ai.Agent(create_scripted_model({"Read.": ([], ["It ", "says ", ...])}))
    app = build_app(assistant, lambda conversation: conversation.threads.setdefault("taxes", llm.History()))
    async with testing.start(app) as system:
        run = await system.publish(Say(text="Read.", file=Blob.from_bytes(content)), "ada")
        await read_until(run, lambda chunk: chunk.text == "says ")
        await run.cancel()
        history = (await system.state("chat", "ada", Conversation)).threads["taxes"]
        request, response = history.messages
        assert (request.parts[0].content[1].data, response.text, len(history.files)) == (content, "It says", 1)
        await system.forget("ada")
        assert await system.list_sessions() == []


async def test_queued_run_and_fork_start_from_the_right_history_after_a_cancel():
    script = {"Tell a story.": ([], ["Once ", ...])}
    async with testing.start(build_app(pydantic_ai.Agent(create_scripted_model(script)))) as system:
        story = await system.publish(Say(text="Tell a story."), "ada")
        queued = await system.publish(Say(text="Hello."), "ada")
        await read_until(story, lambda chunk: chunk.text == "Once ")
        await story.cancel()
        await queued.result()
        assert [content for _, content in await read_history(system)] == ["Tell a story.", "Once", "Hello.", "Fine."]
        script.clear()
        await (await story.fork((await story.events())[0].id, session="copy")).result()
        history = (await system.state("chat", "copy", Conversation)).history
        assert [content for _, content in describe_history(history)] == ["Tell a story.", "Fine."]


async def test_exchange_that_exceeds_max_bytes_is_a_dead_letter_and_the_session_continues():
    assistant = pydantic_ai.Agent(create_scripted_model({"Go on.": ([], [*["word " * 100] * 20, "end", ...])}))
    async with testing.start(build_app(assistant)) as system:
        run = await system.publish(Say(text="Go on."), "ada", limits=Limits(max_bytes=5_000))
        await read_until(run, lambda chunk: chunk.text == "end")
        await system.run(Say(text="Stop."), "ada", if_busy="interrupt")
        assert [(letter.run, letter.failure.reason) for letter in await system.dead_letters()] == [(run.id, "size")]
        assert [content for _, content in await read_history(system)] == ["Stop.", "Fine."]
        await run.retry(Limits(max_bytes=50_000))
        await system.settle()
        assert (await run.status(), (await read_history(system))[2]) == ("cancelled", ("user-prompt", "Go on."))


async def test_prompt_cancelled_while_a_toolset_connects_is_kept_and_gets_the_system_prompt():
    events = create_events()

    class SlowToolset(FunctionToolset):
        async def __aenter__(self):
            if not events["connecting"].is_set():
                events["connecting"].set()
                await asyncio.Event().wait()
            return self

    assistant = pydantic_ai.Agent(create_scripted_model({}), system_prompt="Be brief.", toolsets=[SlowToolset()])
    async with testing.start(build_app(assistant)) as system:
        await system.publish(Say(text="Hello."), "ada")
        await events["connecting"].wait()
        await system.run(Say(text="Anyone?"), "ada", if_busy="interrupt")
        assert [content for _, content in await read_history(system)] == ["Be brief.", "Hello.", "Anyone?", "Fine."]


async def test_model_is_told_that_a_cancel_discarded_what_a_tool_published():
    async def file_ticket(run: pydantic_ai.RunContext[Context]) -> str:
        run.deps.publish(Said(text="ticket"))
        return "Filed."

    model = create_scripted_model({"File it.": ([("file_ticket", {})], ["It ", ...])})

    class Chat(Agent):
        @on
        async def reply(self, say: Say, conversation: Conversation, ctx: Context) -> None:
            assistant = pydantic_ai.Agent(model, tools=[file_ticket])
            await llm.run(ctx, assistant, say.text, history=conversation.history, deps=ctx)

    async with testing.start(App("support", Chat, outputs=[Said])) as system:
        run = await system.publish(Say(text="File it."), "ada")
        await read_until(run, lambda chunk: chunk.text == "It ")
        await run.cancel()
        assert (await run.result(check=False)).outputs == []
        assert (await read_history(system))[2][1].startswith("Filed.\n\nThe conversation was interrupted afterwards")


async def test_tool_calls_and_results_are_streamed_according_to_their_visibility():
    def fail() -> str:
        raise ModelRetry("The password is hunter2.")

    tools = [
        look_up,
        fail,
        Tool(look_up, name="redacted", ui_visibility="redacted"),
        Tool(look_up, name="private", ui_visibility="private"),
    ]
    calls = [("look_up", {"order": 1}), ("fail", {}), ("redacted", {"order": 2}), ("private", {"order": 3})]
    assistant = pydantic_ai.Agent(create_scripted_model({"Go.": (calls, ["Done."])}), tools=tools)
    async with testing.start(build_app(assistant)) as system:
        chunks = await list_typed_chunks(await system.publish(Say(text="Go."), "ada"))
    assert sorted(chunks, key=lambda chunk: chunk.id) == [
        llm.ToolCall(id="call_0", name="look_up", arguments={"order": 1}),
        llm.ToolResult(id="call_0", name="look_up", result="Order 1 has shipped."),
        llm.ToolCall(id="call_1", name="fail"),
        llm.ToolResult(id="call_1", name="fail", error="The tool call failed."),
        llm.ToolCall(id="call_2", name="redacted", arguments={"order": 2}),
        llm.ToolResult(id="call_2", name="redacted"),
    ]


def build_refund_app(refunds, dollar_amounts):
    async def refund(dollars: int) -> str:
        refunds.append(dollars)
        return f"Refunded ${dollars}."

    model = create_scripted_model({"Refund.": ([("refund", {"dollars": n}) for n in dollar_amounts], ["Done."])})
    tool = Tool(refund, requires_approval=True, metadata={"raybus": "once"})
    return build_app(pydantic_ai.Agent(model, tools=[tool]), approval=APPROVAL)


async def wait_for_requests(system, count):
    async def list_requests():
        requests = await system.requests(llm.ToolApproval)
        return len(requests) == count and sorted(requests, key=lambda request: request.message.id)

    return await wait_until(list_requests)


async def test_human_approves_edits_and_denies_concurrent_calls_across_a_crash():
    refunds = []
    async with testing.start(build_refund_app(refunds, [5, 50, 500])) as system:
        run = await system.publish(Say(text="Refund."), "ada")
        requests = await wait_for_requests(system, 3)
        assert requests[0].message == llm.ToolApproval(id="call_0", name="refund", arguments={"dollars": 5})
        await system.answer(requests[2].id, llm.ToolDecision(approved=False, reason="Over the limit."))
        await system.crash("chat")
        await system.answer(requests[1].id, llm.ToolDecision(approved=True, arguments={"dollars": 20}))
        await system.answer(requests[0].id, llm.ToolDecision(approved=True))
        await run.result()
        assert sorted(refunds) == [5, 20]
        assert [content for kind, content in await read_history(system) if kind == "tool-return"] == [
            "Refunded $5.",
            "Refunded $20.",
            "The tool call was denied. Reason: Over the limit.",
        ]
        assert llm.ToolResult(id="call_2", name="refund", error="The tool call was denied.") in (
            await list_typed_chunks(run)
        )


async def test_interrupt_withdraws_an_approval_of_a_suspended_turn_after_a_restart(tmp_path):
    refunds = []
    app = build_refund_app(refunds, [5])
    async with testing.start(app, journal=tmp_path) as system:
        await system.publish(Say(text="Refund."), "ada")
        await wait_for_requests(system, 1)
        await system.advance(3600)
    async with testing.start(app, journal=tmp_path) as system:
        await system.run(Say(text="Never mind."), "ada", if_busy="interrupt")
        assert [kind for kind, _ in await read_history(system)] == [
            *("user-prompt", "tool-call", "tool-return", "user-prompt", "text")
        ]
        assert (await system.requests(), refunds) == ([], [])


async def test_invalid_approval_option_fails_before_any_request():
    async with testing.start(build_app(pydantic_ai.Agent(create_scripted_model({})), approval=Said)) as system:
        run = await system.publish(Say(text="Hello."), "ada")
        await system.advance(60)
        assert "approval must be (ToolApproval, ToolDecision)" in (await run.result(check=False)).errors[0].detail
