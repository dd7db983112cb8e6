"""raybus running the graphs of the LangGraph adapters with `run_graph`, each session's thread in its journal."""

import contextlib
from pathlib import Path

from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from harness import SystemUnderTest
from raybus import Agent, App, Context, Message, State, on
from raybus.integrations.langgraph import Checkpoints, run_graph
from systems import langgraph_chat
from systems.langgraph import GRAPH_BUILDERS
from systems.raybus_streaming import start_streaming_app
from workloads import WORKLOADS, Entry, Workload


class Question(Message):
    text: str


class Answer(Message):
    n: int = 0


class ThreadState(State):
    checkpoints: Checkpoints = Checkpoints()


class GraphRunner(Agent):
    def __init__(self, shape: str) -> None:
        saver = InMemorySaver(serde=JsonPlusSerializer(allowed_msgpack_modules=[Entry]))  # Only `serde` is used.
        self.graph = GRAPH_BUILDERS[shape](WORKLOADS[shape]).compile(checkpointer=saver)

    @on
    async def answer(self, question: Question, state: ThreadState, ctx: Context) -> Answer:
        job = await run_graph(ctx, self.graph, {"n": 0, "text": question.text}, checkpoints=state.checkpoints)
        return Answer(n=job["n"])


class Assistant(Agent):
    def __init__(self) -> None:
        self.graph = langgraph_chat.build_graph().compile()

    @on
    async def answer(self, question: Question, state: ThreadState, ctx: Context) -> Answer:
        await run_graph(ctx, self.graph, {"messages": [HumanMessage(question.text)]}, checkpoints=state.checkpoints)
        return Answer()


@contextlib.asynccontextmanager
async def start_graph(workload: Workload, directory: Path):
    """Start the `state` or the `conversation` workload."""
    texts = workload.iterate_texts()
    async with App("bench", GraphRunner.bind(workload.shape), outputs=[Answer]).start(directory) as system:

        async def run(session: str, n: int) -> int:
            return (await system.run(Question(text=next(texts)), session)).output.n

        yield SystemUnderTest(run, max_in_flight=128)


def start_chat(workload: Workload, directory: Path):
    return start_streaming_app(App("bench", Assistant, outputs=[Answer]), Question, workload, directory)
