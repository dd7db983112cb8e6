"""Builds LangGraph graphs, and runs them in an agent."""

from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph

from raybus import Agent, Context, Human, State, on
from raybus.integrations.langgraph import Checkpoints, InterruptAnswer, InterruptRequest, run_graph
from tests.apps.basic import Out, Start
from tests.support.polling import wait_until
from tests.support.systems import start_system


class ThreadState(State):
    checkpoints: Checkpoints = Checkpoints()


def create_chat_model(server, **options):
    return ChatOpenAI(model="gpt-4o-mini", base_url=server.url, api_key="none", **options)


def build_sequence(*nodes, schema=MessagesState, **options):
    graph = StateGraph(schema).add_sequence([(f"node_{index}", node) for index, node in enumerate(nodes)])
    return graph.add_edge(START, "node_0").compile(**options)


def start_graph(graph, *children, app_options=None, fail_first_attempt=False, create_input=None, **options):
    """Start an app whose agent `assistant` runs `graph` on its session's thread, and outputs the last message."""

    class Assistant(Agent):
        @on
        async def answer(self, message: Start, state: ThreadState, ctx: Context) -> Out:
            graph_input = create_input() if create_input else {"messages": [("user", "Where is my order?")]}
            output = await run_graph(ctx, graph, graph_input, checkpoints=state.checkpoints, **options)
            if fail_first_attempt and ctx.attempt == 1:
                raise ConnectionError("The first attempt fails.")
            return Out(text=output["messages"][-1].text)

    assistant = Assistant.options(retries=int(fail_first_attempt))
    return start_system(assistant, Human(InterruptRequest, InterruptAnswer), *children, **(app_options or {}))


async def wait_for_requests(system, count=1):
    async def has_requests():
        return len(await system.requests()) >= count

    await wait_until(has_requests)
    return await system.requests()
