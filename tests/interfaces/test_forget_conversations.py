"""`forget` erases the conversations of each agent framework, with their interrupted exchanges."""

import base64
import contextlib

import agents
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool

from raybus import Agent, App, Chunk, Context, Message, State, llm, on, testing
from raybus.integrations import openai_agents
from raybus.integrations.langgraph import Checkpoints, run_graph
from tests.apps import openai_support_desk
from tests.behaviour.test_forget import SESSION, find_leaks
from tests.support.graphs import create_chat_model
from tests.support.mock_llm_server import Reply, create_model
from tests.support.mock_llm_server import server as server

PROMPT = "Was I diagnosed with Fabry disease?"
ARGUMENT = "insurance number 756.9217.0769.85"
TOOL_RESULT = "alpha-galactosidase activity is low"
REPLY = "your-test-was-positive-in-March"
PARTIAL_REPLY = "enzyme-replacement-therapy-is"
FILE_CONTENT = "scan of the laboratory report "


class Say(Message):
    text: str


class Conversation(State):
    chat: llm.History = llm.History()
    history: openai_agents.History = openai_agents.History()
    checkpoints: Checkpoints = Checkpoints()


async def read_record(patient: str) -> str:
    """Return a patient's record."""
    return TOOL_RESULT * 500


def create_llm_runner(server):
    agent = pydantic_ai.Agent(create_model(server.url), tools=[read_record])

    def run_exchange(ctx, text, conversation):
        files = [pydantic_ai.BinaryContent(FILE_CONTENT.encode() * 1000, media_type="image/png")] * (text == PROMPT)
        return llm.run(ctx, agent, [text, *files], history=conversation.chat)

    return run_exchange


def create_openai_agents_runner(server):
    model = openai_support_desk.create_model(server.url)
    agent = agents.Agent(name="Doctor", model=model, tools=[agents.function_tool(read_record)])
    return lambda ctx, text, conversation: openai_agents.run_agent(ctx, agent, text, history=conversation.history)


def create_langgraph_runner(server):
    graph = create_agent(create_chat_model(server), [tool(read_record)])
    return lambda ctx, text, conversation: run_graph(
        ctx, graph, {"messages": [("user", text)]}, checkpoints=conversation.checkpoints
    )


def list_encodings(text):
    """Return `text`, and what its base64 has at each alignment, since a thread is stored in base64."""
    return [text, *(base64.b64encode(text.encode()[offset:]).decode()[:-4] for offset in range(3))]


@pytest.mark.parametrize("ending", ["interrupt", "cancel", "forget"])
@pytest.mark.parametrize("create_runner", [create_llm_runner, create_openai_agents_runner, create_langgraph_runner])
async def test_forget_erases_finished_and_interrupted_exchanges(server, tmp_path, create_runner, ending):
    run_exchange = create_runner(server)

    class Doctor(Agent):
        @on
        async def reply(self, say: Say, conversation: Conversation, ctx: Context) -> None:
            await run_exchange(ctx, say.text, conversation)

    texts = [SESSION, PROMPT, ARGUMENT, TOOL_RESULT, REPLY, PARTIAL_REPLY, FILE_CONTENT]
    needles = [needle for text in texts for needle in list_encodings(text)]
    tool_call = Reply(tool_calls=[("read_record", {"patient": ARGUMENT})])
    server.script = [tool_call, REPLY, "Hello.", tool_call, Reply(PARTIAL_REPLY, interruption="hang"), *["Hello."] * 3]
    async with testing.start(App("clinic", Doctor), journal=tmp_path) as system:
        await system.run(Say(text=PROMPT), SESSION)
        await system.run(Say(text="Good morning."), "other")
        run = await system.publish(Say(text=PROMPT), SESSION)
        async with contextlib.aclosing(run.stream()) as items:
            while not (isinstance(item := await anext(items), Chunk) and PARTIAL_REPLY in item.text):
                pass
        if ending == "interrupt":
            await system.run(Say(text="Stop."), SESSION, if_busy="interrupt")
        elif ending == "cancel":
            await run.cancel()
            await run.result(check=False)
        assert {needle for _, needle in find_leaks(tmp_path, texts)} >= set(texts[:5])
        await system.forget(SESSION, cancel=True)
        assert find_leaks(tmp_path, needles) == []
        await system.run(Say(text="Good evening."), "other")
        assert len(server.requests[-1]["messages"]) == 3
    assert find_leaks(tmp_path, needles) == []
