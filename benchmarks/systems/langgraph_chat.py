"""LangGraph with SQLite checkpoints: a streaming chat with a scripted model and a tool."""

import contextlib
from pathlib import Path

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.outputs import ChatGenerationChunk
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from harness import SystemUnderTest
from workloads import CHAT_EXCHANGE_COUNT, Workload, parse_chat_reply, split_chat_reply

_MESSAGES_PER_EXCHANGE = 4


class ScriptedModel(BaseChatModel):
    @property
    def _llm_type(self) -> str:
        return "scripted"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        raise NotImplementedError("ScriptedModel only streams")

    async def _astream(self, messages, stop=None, run_manager=None, **options):
        prompts = [message for message in messages if isinstance(message, HumanMessage)]
        if isinstance(messages[-1], ToolMessage):
            for chunk in split_chat_reply(prompts[-1].content, messages[-1].content):
                yield ChatGenerationChunk(message=AIMessageChunk(chunk))
        else:
            call = {"name": "double_number", "args": {"number": len(prompts)}, "id": prompts[-1].id}
            yield ChatGenerationChunk(message=AIMessageChunk("", tool_calls=[call]))


async def double_number(number: int) -> int:
    """Return twice the number."""
    return 2 * number


def build_graph() -> StateGraph:
    model = ScriptedModel()

    async def call_model(state: MessagesState) -> MessagesState:
        response = await model.ainvoke(state["messages"])
        if response.tool_calls:
            return {"messages": [response]}
        expired_messages = [*state["messages"], response][: -CHAT_EXCHANGE_COUNT * _MESSAGES_PER_EXCHANGE]
        return {"messages": [response, *(RemoveMessage(id=message.id) for message in expired_messages)]}

    graph = StateGraph(MessagesState).add_node("model", call_model).add_node("tools", ToolNode([double_number]))
    return graph.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")


@contextlib.asynccontextmanager
async def start_chat(workload: Workload, directory: Path):
    async with AsyncSqliteSaver.from_conn_string(str(directory / "checkpoints.db")) as saver:
        graph, texts = build_graph().compile(checkpointer=saver), workload.iterate_texts()

        async def run(session: str, n: int) -> int:
            stream = graph.astream(
                {"messages": [HumanMessage(next(texts))]},
                {"configurable": {"thread_id": session}},
                stream_mode="messages",
            )
            return parse_chat_reply([item.content async for item, _ in stream if isinstance(item, AIMessageChunk)])

        yield SystemUnderTest(run)
