"""What a cancelled `run_graph` leaves in its thread."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool

from raybus.model_calls.interruption_notes import MISSING_RESULT_CONTENT
from tests.apps.basic import Start
from tests.support.graphs import ThreadState, build_sequence, create_chat_model, start_graph
from tests.support.mock_llm_server import Reply
from tests.support.mock_llm_server import server as server
from tests.support.polling import wait_until

QUESTION = "Where is my order?"


async def test_interrupted_turns_keep_their_prompts_and_finished_calls(server):
    @tool
    def get_status() -> str:
        """Return the status of the order."""
        return "Shipped."

    @tool
    async def call_carrier() -> str:
        """Call the carrier."""
        await asyncio.Event().wait()

    async def has_finished_tool():
        return any(step.name == "node tools" and step.status == "done" for step in await run.list_steps())

    server.script = [
        Reply(tool_calls=[("get_status", {}), ("call_carrier", {})]),
        Reply("It is", interruption="hang"),
        "It has shipped.",
    ]
    async with start_graph(create_agent(create_chat_model(server), [get_status, call_carrier])) as system:
        run = await system.publish(Start(), "ana")
        await wait_until(has_finished_tool)
        await system.publish(Start(), "ana", if_busy="interrupt")
        await wait_until(lambda: len(server.requests) == 2)
        assert (await system.run(Start(), "ana", if_busy="interrupt")).output.text == "It has shipped."
        assert (await system.state("assistant", "ana", ThreadState)).checkpoints.cancelled_runs == []
    contents = [message["content"] for message in server.requests[-1]["messages"]]
    assert contents == [QUESTION, None, "Shipped.", MISSING_RESULT_CONTENT, QUESTION, QUESTION]


@pytest.mark.parametrize("finished_turn_count", [0, 1])
async def test_cancelled_turns_whose_subgraph_returns_the_whole_thread_add_each_message_once(finished_turn_count):
    threads = []

    async def wait_for_cancel(state):
        threads.append([message.text for message in state["messages"]])
        if finished_turn_count < len(threads) <= finished_turn_count + 2:
            await asyncio.Event().wait()

    subgraph = build_sequence(lambda state: {"messages": [("ai", f"Reply {len(state['messages']) // 2}")]})
    async with start_graph(build_sequence(subgraph, wait_for_cancel), fail_first_attempt=True) as system:
        for index in range(finished_turn_count + 3):
            run = await system.publish(Start(), "ana")
            await wait_until(lambda index=index: len(threads) > index)
            await (run.cancel() if finished_turn_count <= index < finished_turn_count + 2 else run.result())
    assert threads[-1] == [text for index in range(finished_turn_count + 3) for text in (QUESTION, f"Reply {index}")]
