"""A LangGraph graph with parallel branches, a subgraph, tools and an approval, and an app that runs it unchanged."""

import functools
import itertools
import operator
import time
from typing import Annotated

from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import interrupt

from raybus import Agent, App, Context, Human, Message, State, on
from raybus.integrations.langgraph import Checkpoints, InterruptAnswer, InterruptRequest, get_context, run_graph
from tests.support.effect_log import EffectLog
from tests.support.mock_llm_server import Reply


class Ticket(Message):
    text: str


class Resolution(Message):
    text: str
    message_count: int


class Conversation(State):
    checkpoints: Checkpoints = Checkpoints()


class TicketState(MessagesState):
    notes: Annotated[list[str], operator.add]


@functools.cache  # An in-process crash then does not compile it again.
def build_graph(url, directory):
    model, effects = ChatOpenAI(model="gpt-4o-mini", base_url=url, api_key="none"), EffectLog(directory)

    @tool
    def refund_order(order_id: int, reason: str) -> str:
        """Refund an order."""
        if not interrupt({"order_id": order_id, "reason": reason, "asked_at": time.time()}):
            return "The refund was denied."
        effects.append("refund", get_context().key)
        return f"Order {order_id} is refunded."

    async def assess_tone(state):
        return {"notes": [(await model.ainvoke("Assess the tone.")).text]}

    def assess_risk(state):
        return {"notes": [model.invoke("Assess the risk.").text]}

    async def call_model(state):
        prompt = [("system", f"It is {time.time()}."), ("user", " ".join(state["notes"])), *state["messages"]]
        return {"messages": [await model.bind_tools([refund_order]).ainvoke(prompt)]}

    async def close_ticket(state):
        return {"messages": [AIMessage(f"{state['messages'][-1].text} Goodbye.")]}

    billing = StateGraph(TicketState).add_node("model", call_model).add_node("tools", ToolNode([refund_order]))
    billing.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    graph = StateGraph(TicketState).add_node(assess_tone).add_node(assess_risk).add_node(close_ticket)
    graph.add_node("billing", billing.compile()).add_edge(START, "assess_tone").add_edge(START, "assess_risk")
    graph.add_edge(["assess_tone", "assess_risk"], "billing").add_edge("billing", "close_ticket")
    return graph.compile(checkpointer=InMemorySaver())


def create_responder():
    """Return a script entry for the mock server, which words each of its replies differently."""
    numbers = itertools.count()

    def respond(request):
        last_message, number = request["messages"][-1], next(numbers)
        if last_message["role"] == "tool":
            return f"Done, in wording {number}: {last_message['content']}"
        if "tools" in request:
            return Reply(tool_calls=[("refund_order", {"order_id": 17, "reason": f"Damaged, in wording {number}."})])
        return f"The assessment in wording {number}."

    return respond


class Support(Agent):
    def __init__(self, url, directory):
        self.graph = build_graph(url, directory)

    @on
    async def resolve_ticket(self, ticket: Ticket, conversation: Conversation, ctx: Context) -> Resolution:
        graph_input = {"messages": [("user", ticket.text)]}
        state = await run_graph(ctx, self.graph, graph_input, checkpoints=conversation.checkpoints)
        return Resolution(text=state["messages"][-1].text, message_count=len(state["messages"]))


def build_app(url, directory):
    human = Human(InterruptRequest, InterruptAnswer)
    return App("refunds", Support.bind(url, str(directory)), human, outputs=[Resolution])
