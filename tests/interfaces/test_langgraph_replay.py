"""`run_graph` after a crash or a failed attempt."""

import asyncio
import itertools
import operator
import uuid
from typing import Annotated, TypedDict

from langchain_core.messages import RemoveMessage
from langchain_core.output_parsers import JsonOutputParser
from langchain_core.tools import tool
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, Send, interrupt

from raybus import Chunk, testing
from raybus.integrations.langgraph import InterruptAnswer, run_graph
from tests.apps import refund_graph
from tests.apps.basic import Start
from tests.support.graphs import build_sequence, create_chat_model, start_graph, wait_for_requests
from tests.support.mock_llm_server import Reply, get_displayed_text
from tests.support.mock_llm_server import server as server
from tests.support.replay import run_with_retry, yield_to_loop

QUESTION = {"messages": [("user", "Where is my order?")]}


async def test_graph_with_subgraph_tool_and_approval_recovers_from_every_crash(server, tmp_path):
    effects = refund_graph.EffectLog(tmp_path)

    async def scenario(system):
        server.script = [refund_graph.create_responder()] * 10
        server.requests.clear()
        (tmp_path / "refund").write_text("")
        run = await system.publish(refund_graph.Ticket(text="Refund order 17."), "customer-1")
        (request,) = await wait_for_requests(system)
        await system.answer(request.id, InterruptAnswer(value=True))
        resolution = (await run.result()).output
        assert (resolution.text.endswith("Order 17 is refunded. Goodbye."), resolution.message_count) == (True, 5)
        assert len(set(effects.read_lines("refund"))) == 1  # The receiver deduplicates by key.
        assert request.message.value["reason"] in str(server.requests[-1]["messages"])
        model_steps = [step for step in await run.list_steps() if step.kind == "model"]
        assert [step.status for step in model_steps].count("done") == 4
        assert len(server.requests) <= 6  # A crash can interrupt two parallel requests.

    assert len(await testing.check_recovery(refund_graph.build_app(server.url, tmp_path), scenario, timeout=60)) > 20


async def test_finished_node_is_not_run_again_and_its_chunks_are_streamed_again(server):
    server.script = ["It ships today."]
    model, tokens = create_chat_model(server), []

    async def call_model(state):
        tokens.append(uuid.uuid4().hex)
        return {"messages": [("ai", (await model.ainvoke(f"Request {tokens[-1]}")).text)]}

    def drop_earlier_messages(state):
        return {"messages": [*(RemoveMessage(message.id) for message in state["messages"]), ("ai", tokens[0])]}

    async with start_graph(build_sequence(call_model, drop_earlier_messages), fail_first_attempt=True) as system:
        run = await system.publish(Start())
        chunks = [item async for item in run.stream() if isinstance(item, Chunk)]
        assert [(await run.result()).output.text] == tokens
    assert (chunks[-1].attempt, get_displayed_text(chunks)) == (2, "It ships today.")


async def test_parallel_subgraphs_get_their_own_records_in_any_order(server):
    class Job(TypedDict):
        topic: str
        summaries: Annotated[list[str], operator.add]

    numbers = itertools.count()
    server.script = [lambda request: f"{request['messages'][0]['content']} {next(numbers)}"] * 6
    model, outputs, attempts = create_chat_model(server), [], []

    async def summarize(job):
        return {"summaries": [(await model.ainvoke(job["topic"])).text]}

    subgraph = build_sequence(summarize, schema=Job)

    async def research(job):
        async def run_subgraph(index):
            await yield_to_loop(20 * (index if len(attempts) == 1 else 2 - index))
            return (await subgraph.ainvoke({"topic": f"{job['topic']}{index}"}))["summaries"][0]

        summaries = await asyncio.gather(*map(run_subgraph, range(3)))
        outputs.append(summaries)
        if len(attempts) == 1:
            await barrier.wait()
            raise ConnectionError("The first attempt fails.")
        return {"summaries": summaries}

    barrier, graph = asyncio.Barrier(2), StateGraph(Job).add_node(research)
    graph = graph.add_conditional_edges(
        START, lambda job: [Send("research", {"topic": name}) for name in "ab"]
    ).compile()

    async def handle(ctx):
        attempts.append(ctx.attempt)
        return ",".join((await run_graph(ctx, graph, {"topic": ""}))["summaries"])

    summaries = (await run_with_retry(handle, fail_first_attempt=False)).output.text.split(",")
    assert [summary.split()[0] for summary in summaries] == ["a0", "a1", "a2", "b0", "b1", "b2"]
    assert sorted(outputs[:2]) == sorted(outputs[2:]) == [summaries[:3], summaries[3:]]
    assert len(server.requests) == 6


async def test_hand_off_to_parent_graph_is_replayed():
    calls = []

    def hand_off(state):
        calls.append("hand_off")
        return Command(graph=Command.PARENT, goto="expert", update={"messages": [("ai", "Transferring.")]})

    triage = build_sequence(hand_off)

    async def run_triage(state):
        try:
            return await triage.ainvoke(state)
        finally:
            calls.append("triage")
            if calls.count("triage") == 1:
                raise ConnectionError("The first attempt fails.")

    graph = StateGraph(MessagesState).add_node(run_triage).add_edge(START, "run_triage")
    graph = graph.add_node("expert", lambda state: {"messages": [("ai", "Solved.")]}).compile()

    async def handle(ctx):
        return " ".join(message.text for message in (await run_graph(ctx, graph, QUESTION))["messages"])

    result = await run_with_retry(handle, fail_first_attempt=False)
    assert (result.output.text, calls.count("hand_off")) == ("Where is my order? Transferring. Solved.", 1)


async def test_functional_api_runs_each_task_once_across_an_interrupt_and_a_crash():
    names = []

    @task
    def create_account(name):
        names.append(name)
        return name.upper()

    @entrypoint()
    async def onboard(graph_input):
        accounts = await asyncio.gather(create_account("ann"), create_account("bo"))
        accounts.append(await create_account(interrupt("Who else?")))
        return {"messages": [refund_graph.AIMessage(" ".join(accounts))]}

    async with start_graph(onboard) as system:
        run = await system.publish(Start())
        (request,) = await wait_for_requests(system)
        await system.crash("assistant")
        await system.answer(request.id, InterruptAnswer(value="cy"))
        assert (await run.result()).output.text == "ANN BO CY"
    assert sorted(names) == ["ann", "bo", "cy"]


async def test_response_that_failed_to_parse_is_requested_again(server):
    server.script = ["A note.", "Sure, here it is!", '{"status": "shipped"}']
    model = create_chat_model(server)

    async def take_note(state):
        return {"messages": [await model.ainvoke("Take a note.")]}

    async def get_status(state):
        return {"messages": [("ai", (await (model | JsonOutputParser()).ainvoke("Reply in JSON."))["status"])]}

    async def handle(ctx):
        return (await run_graph(ctx, build_sequence(take_note, get_status), QUESTION))["messages"][-1].text

    assert (await run_with_retry(handle, fail_first_attempt=False)).output.text == "shipped"
    assert len(server.requests) == 3


def build_payment_graph(server, pay):
    pay.metadata, model = {"raybus": "once"}, create_chat_model(server)

    async def call_model(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    return build_sequence(call_model, ToolNode([pay], handle_tool_errors=True))


async def test_parallel_once_tools_get_their_own_approvals_across_a_crash(server):
    payments = []

    @tool
    def pay(cents: int) -> str:
        """Pay an invoice."""
        if interrupt(cents):
            payments.append(cents)
        return "handled"

    server.script = [Reply(tool_calls=[("pay", {"cents": cents}) for cents in (1, 2, 3, 4)])]
    async with start_graph(build_payment_graph(server, pay)) as system:
        run = await system.publish(Start())
        requests = await wait_for_requests(system, 4)
        await system.crash("assistant")
        for request in reversed(requests):
            await system.answer(request.id, InterruptAnswer(value=request.message.value % 2 == 0))
        await run.result()
    assert sorted(payments) == [2, 4]


async def test_parallel_repeat_tools_get_their_own_approvals(server):
    payments, delays = [], {1: itertools.chain([0], itertools.repeat(200)), 2: itertools.repeat(100)}

    @tool
    async def pay(cents: int) -> str:
        """Pay an invoice."""
        await yield_to_loop(next(delays[cents]))
        if interrupt(cents):
            payments.append(cents)
        return "handled"

    async def approve_one_cent(request):
        return request.value == 1

    server.script = [Reply(tool_calls=[("pay", {"cents": 1}), ("pay", {"cents": 2})])]
    graph = build_payment_graph(server, pay)
    pay.metadata = {"raybus": "repeat"}
    async with start_graph(graph, on_interrupt=approve_one_cent) as system:
        await system.run(Start())
    assert payments == [1]


async def test_interrupted_once_tool_is_in_doubt_despite_error_handling_and_can_be_resolved(server):
    payments, has_started = [], asyncio.Event()

    @tool
    async def pay(cents: int) -> str:
        """Pay an invoice."""
        payments.append(cents)
        has_started.set()
        await asyncio.Event().wait()

    server.script = [Reply(tool_calls=[("pay", {"cents": 500})])]
    async with start_graph(build_payment_graph(server, pay)) as system:
        run = await system.publish(Start())
        await has_started.wait()
        await system.crash("assistant")
        assert [failure.reason for failure in (await run.result(check=False)).errors] == ["in_doubt"]
        await run.resolve_step("tool pay", result="paid")
        await run.retry()
        assert (await run.result()).output.text == "paid"
    assert payments == [500]
