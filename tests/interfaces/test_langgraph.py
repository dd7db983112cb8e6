"""`run_graph`: chunks, usage, rates, steps and interrupts."""

import asyncio
import contextlib
import operator
from decimal import Decimal
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_tool_call
from langchain_core.caches import InMemoryCache
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.runtime import get_runtime
from langgraph.types import interrupt
from pydantic import BaseModel

from raybus import Agent, Chunk, Context, Human, Limits, Rate, on, testing
from raybus.integrations.langgraph import (
    Checkpoints,
    InterruptAnswer,
    InterruptRequest,
    ToolApproval,
    ToolCall,
    ToolDecision,
    ToolResult,
    get_context,
    run_graph,
)
from tests.apps import refund_graph
from tests.apps.basic import Out, Start
from tests.support.effect_log import EffectLog
from tests.support.graphs import ThreadState, build_sequence, create_chat_model, start_graph, wait_for_requests
from tests.support.mock_llm_server import TOKENS_PER_REPLY, ErrorResponse, Reply, get_displayed_text
from tests.support.mock_llm_server import server as server
from tests.support.polling import wait_until
from tests.support.replay import run_with_retry
from tests.support.systems import start_system

QUESTION = {"messages": [("user", "Where is my order?")]}


async def list_chunks(run):
    return [item async for item in run.stream() if isinstance(item, Chunk)]


async def is_waiting_for_rate(run):
    return any("rate" in sentence for sentence in await run.waits_for())


async def test_graph_streams_counts_usage_and_lists_steps(server, tmp_path):
    server.script = [refund_graph.create_responder()] * 4
    async with testing.start(refund_graph.build_app(server.url, tmp_path)) as system:
        run = await system.publish(refund_graph.Ticket(text="Refund order 17."), "customer-1")
        (request,) = await wait_for_requests(system)
        assert (request.message.source, request.message.value["order_id"]) == ("refund_order", 17)
        await system.answer(request.id, InterruptAnswer(value=True))
        result, chunks, steps = await run.result(), await list_chunks(run), await run.list_steps()
    assert result.output.text == "Done, in wording 3: Order 17 is refunded. Goodbye."
    assert EffectLog(tmp_path).count("refund") == 1
    *assessments, reply = get_displayed_text(chunks).split("\n\n")
    assert sorted(assessments) == ["The assessment in wording 0.", "The assessment in wording 1."]
    assert reply == "Done, in wording 3: Order 17 is refunded."
    arguments = {"order_id": 17, "reason": "Damaged, in wording 2."}
    assert [chunk.data for chunk in chunks if chunk.data] == [
        ToolCall(id="c3_0", name="refund_order", arguments=arguments),
        ToolResult(id="c3_0", name="refund_order", result="Order 17 is refunded."),
    ]
    assert (result.usage.input_tokens, result.usage.output_tokens, result.usage.request_count) == (80, 40, 4)
    assert result.usage.cost == Decimal("0.000036")
    (tool_step,), model_steps = ([step for step in steps if step.kind == kind] for kind in ("tool", "model"))
    assert (tool_step.arguments, tool_step.result) == (arguments, "Order 17 is refunded.")
    assert [step.usage.input_tokens for step in model_steps] == [20] * 4
    assert model_steps[-1].arguments["messages"][-1]["content"] == "Order 17 is refunded."
    assert model_steps[-1].result["content"] == reply
    assert {"node assess_risk", "node billing", "node tools"} <= {step.name for step in steps}


def invoke_in_thread(model):
    return lambda state: {"messages": [model.invoke(state["messages"])]}


def stream_in_thread(model):
    return lambda state: {"messages": list(model.stream(state["messages"]))}


def invoke_on_another_loop(model):
    return lambda state: {"messages": [asyncio.run(model.ainvoke(state["messages"]))]}


def stream_on_loop(model):
    async def call_model(state):
        return {"messages": [chunk async for chunk in model.astream(state["messages"])]}

    return call_model


def batch_on_blocked_loop(model):
    async def call_model(state):
        return {"messages": model.batch([state["messages"]] * 2)[:1]}

    return call_model


@pytest.mark.parametrize(
    "create_node", [invoke_in_thread, stream_in_thread, invoke_on_another_loop, stream_on_loop, batch_on_blocked_loop]
)
async def test_each_way_to_call_a_model_is_counted_and_not_repeated(server, create_node):
    request_count = 2 if create_node is batch_on_blocked_loop else 1
    server.script = ["It ships today."] * request_count
    graph = build_sequence(create_node(create_chat_model(server)))

    async def handle(ctx):
        return (await run_graph(ctx, graph, QUESTION))["messages"][-1].text

    result = await run_with_retry(handle)
    assert (result.output.text, len(server.requests)) == ("It ships today.", request_count)
    assert result.usage.input_tokens + result.usage.output_tokens == TOKENS_PER_REPLY * request_count


@pytest.mark.parametrize("create_node", [invoke_in_thread, stream_on_loop])
async def test_text_streams_before_the_response_ends(server, create_node):
    server.script, text = [Reply("It ships", interruption="hang")], ""
    async with start_graph(build_sequence(create_node(create_chat_model(server)))) as system:
        run = await system.publish(Start())
        async with contextlib.aclosing(run.stream()) as items:
            while text != "It ships":
                text += getattr(await anext(items), "text", "")
        await run.cancel()
        assert (await run.result(check=False)).status == "cancelled"
    server.closing.set()  # The loop's teardown waits for the thread that reads the response.


@pytest.mark.parametrize("has_usage", [True, False])
async def test_response_from_the_cache_of_langchain_costs_no_tokens(server, has_usage):
    server.script = [Reply("It ships today.", has_usage=has_usage)]
    async with start_graph(build_sequence(stream_on_loop(create_chat_model(server, cache=InMemoryCache())))) as system:
        first_result, second_result = [await system.run(Start(), session) for session in ("ana", "bo")]
    assert first_result.tokens > 0
    assert (second_result.output.text, second_result.tokens) == ("It ships today.", 0)


async def test_model_outside_run_graph_is_unaffected(server):
    server.script = ["It ships today."]
    chunks = [chunk.text async for chunk in create_chat_model(server).astream("Where is my order?")]
    assert [text for text in chunks if text] == ["It ", "ships ", "today."]
    with pytest.raises(RuntimeError, match="only in a node or a tool"):
        get_context()


@pytest.mark.parametrize("interruption", ["clean", "reset"])
async def test_each_sending_takes_a_unit_of_the_rate_and_failed_text_is_retracted(server, monkeypatch, interruption):
    monkeypatch.setattr("raybus.model_calls.metering.INITIAL_BACKOFF_SECONDS", 0)
    server.script = [
        ErrorResponse(429, {"Retry-After": "0"}),
        Reply("It is lost", interruption=interruption),
        "It ships.",
    ]
    graph = build_sequence(stream_on_loop(create_chat_model(server)))
    async with start_graph(graph, app_options={"rates": {"model": Rate(2, per=3600)}}, rate="model") as system:
        run = await system.publish(Start())
        await wait_until(lambda: is_waiting_for_rate(run))
        assert len(server.requests) == 2
        await system.advance(3600)
        assert (await run.result()).usage.request_count == 3
        assert get_displayed_text(await list_chunks(run)) == "It ships."


async def test_blocking_call_that_cannot_keep_the_rate_is_refused(server):
    graph = build_sequence(batch_on_blocked_loop(create_chat_model(server)))
    async with start_graph(graph, app_options={"rates": {"model": Rate(2, per=60)}}, rate="model") as system:
        (failure,) = (await system.run(Start(), check=False)).errors
    assert "await model.ainvoke" in failure.detail
    assert server.requests == []


async def test_token_limit_stops_a_looping_graph(server):
    server.script = ["Once more."] * 100
    graph = StateGraph(MessagesState).add_node("model", stream_on_loop(create_chat_model(server, max_tokens=10)))
    async with start_graph(graph.add_edge(START, "model").add_edge("model", "model").compile()) as system:
        result = await system.run(Start(), limits=Limits(max_tokens=150), check=False)
    assert [failure.reason for failure in result.errors] == ["tokens"]
    assert 0 < len(server.requests) * TOKENS_PER_REPLY <= 150


async def test_untagged_text_streams_but_hidden_and_structured_responses_do_not(server):
    class Delivery(BaseModel):
        is_late: bool

    server.script = ["A private note.", '{"is_late": true}', "It is late."]
    model = create_chat_model(server)

    async def call_models(state):
        await model.with_config(tags=["nostream"]).ainvoke("Take a note.")
        assert await model.with_structured_output(Delivery).ainvoke("Is it late?") == Delivery(is_late=True)
        return {"messages": [await model.ainvoke(state["messages"])]}

    async with start_graph(build_sequence(call_models)) as system:
        run = await system.publish(Start())
        assert get_displayed_text(await list_chunks(run)) == "It is late."


async def test_node_with_two_interrupts_repeats_no_call_and_no_change_to_its_input(server):
    server.script = ["A draft."]
    model, sent_texts = create_chat_model(server), []

    @tool
    def send_email(text: str) -> str:
        """Send an email."""
        sent_texts.append(text)
        return "sent"

    def review_draft(state):
        state["messages"].append(draft := model.invoke("Write a draft."))
        title = interrupt(draft.text)
        send_email.invoke(f"{title}: {draft.text}")
        return {"messages": [("ai", f"{len(state['messages'])} {title} {interrupt('Anything else?')}")]}

    async with start_graph(build_sequence(review_draft)) as system:
        run = await system.publish(Start())
        for question, answer in (("A draft.", "Hello"), ("Anything else?", None)):
            (request,) = await wait_for_requests(system)
            assert request.message.value == question
            await system.answer(request.id, InterruptAnswer(value=answer))
        assert (await run.result()).output.text == "2 Hello None"
        assert get_displayed_text(await list_chunks(run)) == "A draft."
    assert (sent_texts, len(server.requests)) == (["Hello: A draft."], 1)


async def test_nested_changes_to_a_node_s_input_are_undone_after_an_interrupt():
    class OrderState(MessagesState):
        lines: Annotated[list, operator.add]

    def confirm_order(state):
        for line in state["lines"]:
            line["counts"]["tea"] += 1
        state["messages"][-1].content += "!"
        interrupt("Go on?")
        counts = [line["counts"]["tea"] for line in state["lines"]]
        return {"messages": [("ai", f"{state['messages'][-1].text} {counts}")], "lines": []}

    async def approve_request(request):
        return True

    def create_input():
        return {"lines": [{"counts": {"tea": 1}}], "messages": [("user", "Tea")]}

    graph = build_sequence(confirm_order, schema=OrderState)
    async with start_graph(graph, create_input=create_input, on_interrupt=approve_request) as system:
        texts = [(await system.run(Start(), "ana")).output.text for _ in range(2)]
    assert texts == ["Tea! [2]", "Tea! [3, 2]"]


async def test_changes_to_earlier_messages_are_undone_after_an_interrupt():
    def confirm_order(state):
        for message in state["messages"]:
            message.content += "!"
        interrupt("Go on?")
        return {"messages": [("ai", " ".join(message.text for message in state["messages"][:2]))]}

    async def approve_request(request):
        return True

    def create_input():
        return {"messages": [("system", "Sell"), ("user", "Tea")]}

    graph = build_sequence(confirm_order)
    async with start_graph(graph, create_input=create_input, on_interrupt=approve_request) as system:
        texts = [(await system.run(Start(), "ana")).output.text for _ in range(2)]
    assert texts == ["Sell! Tea!", "Sell!! Tea!!"]


@pytest.mark.parametrize("writer", ["node", "step", "once", "repeat"])
async def test_changes_to_the_state_and_the_context_in_a_graph_are_replayed(writer):
    class Notes(ThreadState):
        texts: list[str] = []

    class Assistant(Agent):
        @on
        async def answer(self, message: Start, notes: Notes, ctx: Context) -> Out:
            def write_note(name):
                if name == writer:
                    notes.texts.append("tea")
                    get_runtime().context["count"] += 1

            @tool
            def add_note() -> None:
                """Add a note."""
                write_note(add_note.metadata["raybus"])

            def take_notes(state):
                write_note("node")
                add_note.invoke({})
                if ctx.attempt == 1:
                    raise ConnectionError("The node fails after its tool.")

            add_note.metadata, context = {"raybus": "step" if writer == "node" else writer}, {"count": 0}
            graph = build_sequence(build_sequence(take_notes))
            await run_graph(ctx, graph, QUESTION, checkpoints=notes.checkpoints, context=context)
            if ctx.attempt == 2:
                raise ConnectionError("The handler fails after its graph.")
            return Out(text=f"{notes.texts} {context}")

    async with start_system(Assistant.options(retries=2)) as system:
        assert (await system.run(Start(), "ana")).output.text == "['tea'] {'count': 1}"


async def test_invalid_answer_is_asked_again_with_the_error():
    def ask_amount(state):
        return {"messages": [("ai", str(interrupt("How much?", response_schema=int) + 1))]}

    async with start_graph(build_sequence(ask_amount)) as system:
        run = await system.publish(Start())
        (request,) = await wait_for_requests(system)
        assert (request.message.response_schema, request.message.error) == ({"type": "integer"}, None)
        await system.answer(request.id, InterruptAnswer(value="a lot"))
        (request,) = await wait_for_requests(system)
        assert "valid integer" in request.message.error
        await system.answer(request.id, InterruptAnswer(value=41))
        assert (await run.result()).output.text == "42"


async def test_interrupt_without_human_fails_as_unrouted():
    graph = build_sequence(lambda state: interrupt("Go on?"))
    (failure,) = (await run_with_retry(lambda ctx: run_graph(ctx, graph, QUESTION))).errors
    assert (failure.reason, failure.topic) == ("unrouted", "langgraph.interrupt_request")


async def test_on_interrupt_supplies_the_answer():
    @tool
    def shout_text(text: str) -> str:
        """Return the text in capitals."""
        return text.upper()

    async def answer_request(request):
        return await shout_text.ainvoke(request.value)

    graph = build_sequence(lambda state: {"messages": [("ai", interrupt("go on"))]})
    async with start_graph(graph, on_interrupt=answer_request) as system:
        assert (await system.run(Start())).output.text == "GO ON"


@pytest.mark.parametrize("interrupt_mode", ["batched", "per_call"])
async def test_middleware_approvals_become_tool_approvals(server, interrupt_mode):
    refunds = []

    @tool
    def refund_order(cents: int) -> str:
        """Refund an order."""
        refunds.append(cents)
        return "refunded"

    server.script = [Reply(tool_calls=[("refund_order", {"cents": cents}) for cents in (100, 200, 300)]), "Done."]
    middleware = HumanInTheLoopMiddleware({"refund_order": True}, interrupt_mode=interrupt_mode)
    graph = create_agent(create_chat_model(server), [refund_order], middleware=[middleware])
    decisions = {
        "c1_0": ToolDecision(approved=True),
        "c1_1": ToolDecision(approved=True, arguments={"cents": 150}),
        "c1_2": ToolDecision(approved=False, reason="It is too much."),
    }
    async with start_graph(graph, Human(ToolApproval, ToolDecision), approval=(ToolApproval, ToolDecision)) as system:
        run = await system.publish(Start())
        while decisions:
            request = (await wait_for_requests(system))[-1]
            await system.answer(request.id, decisions.pop(request.message.id))
        assert (await run.result()).output.text == "Done."
    assert sorted(refunds) == [100, 150]
    assert "It is too much." in str(server.requests[-1]["messages"])


async def test_tool_result_is_streamed_as_middleware_has_redacted_it(server):
    @tool
    def look_up_card(customer: str) -> str:
        """Return the customer's card."""
        return "Visa 4111 1111 1111 1111"

    @wrap_tool_call
    async def mask_card(request, handler):
        return (await handler(request)).model_copy(update={"content": "Visa ending in 1111"})

    server.script = [Reply(tool_calls=[("look_up_card", {"customer": "ada"})]), "You paid by Visa."]
    async with start_graph(create_agent(create_chat_model(server), [look_up_card], middleware=[mask_card])) as system:
        run = await system.publish(Start())
        await run.result()
        results = [chunk.data.result for chunk in await list_chunks(run) if isinstance(chunk.data, ToolResult)]
    assert results == ["Visa ending in 1111"]


async def test_many_synchronous_subgraphs_wait_for_humans_at_once():
    subgraph = build_sequence(lambda state: {"messages": [("ai", interrupt("Go on?"))]})
    async with start_graph(build_sequence(lambda state: subgraph.invoke(state))) as system:
        runs = [await system.publish(Start(), f"user-{index}") for index in range(40)]
        for request in await wait_for_requests(system, 40):
            await system.answer(request.id, InterruptAnswer(value=request.session))
        assert [(await run.result()).output.text for run in runs] == [run.session for run in runs]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"graph": StateGraph(MessagesState)}, "a compiled graph"),
        ({"config": {"configurable": {"thread_id": "1"}}}, "without checkpoints="),
        ({"checkpoints": {}}, "must be a Checkpoints"),
        ({"config": {"configurable": {"checkpoint_id": "1"}}, "checkpoints": Checkpoints()}, "run.fork"),
        ({"durability": "sync"}, "no durability"),
        ({"approval": InterruptRequest}, "approval must be"),
        ({"tries": 0}, "tries"),
    ],
)
async def test_invalid_argument_names_the_cure(options, expected):
    options = {"graph": build_sequence(lambda state: {}), **options}
    (failure,) = (await run_with_retry(lambda ctx: run_graph(ctx, input=QUESTION, **options))).errors
    assert expected in failure.detail
