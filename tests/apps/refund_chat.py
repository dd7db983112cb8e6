"""A chat for the tests of A2A and AG-UI. The text of a `Question` selects what its turn does."""

import asyncio
from collections import defaultdict
from contextlib import asynccontextmanager

from raybus import Agent, App, Context, Human, Message, on, testing
from raybus.model_calls.tool_messages import ToolApproval, ToolCall, ToolDecision, ToolResult
from raybus.web import Principal, listen

events = defaultdict(asyncio.Event)
"""The events by which a test releases a turn."""
refunded_orders = []


class Question(Message, topic="chat.question"):
    """Answers questions about orders."""

    text: str


class Reply(Message, topic="chat.reply"):
    text: str


class Quote(Message, topic="chat.quote"):
    """Prices an order."""

    sku: str
    quantity: int


class Price(Message, topic="chat.price"):
    sku: str
    cents: int


def record_refund(order):
    refunded_orders.append(order)


async def refund_order(ctx, order):
    call = {"id": f"call_{order}", "name": "refund", "arguments": {"order": order}}
    ctx.stream(ToolCall(**call))
    decision = await ctx.ask(ToolApproval(**call), ToolDecision)
    if decision.approved:
        await ctx.once("refund", record_refund, order)
    result = {"result": "refunded"} if decision.approved else {"error": "denied"}
    ctx.stream(ToolResult(id=call["id"], name="refund", **result))
    return f"Order {order} is {'refunded' if decision.approved else 'not refunded'}."


class ChatAgent(Agent):
    @on
    async def answer_question(self, question: Question, ctx: Context) -> Reply:
        command, *orders = question.text.split()
        if command == "fail":
            raise KeyError("database password")
        if command == "refund":
            ctx.stream("Let me check. ")
            text = " ".join(await asyncio.gather(*(refund_order(ctx, int(order)) for order in orders)))
            ctx.stream(text)
            return Reply(text=text)
        if command == "retry" and ctx.attempt == 1:
            ctx.stream("Your parcel is lost")
            ctx.stream(ToolCall(id="call_stale", name="reorder"))
            await events["retry"].wait()
            raise ConnectionError("The provider closed the stream.")
        ctx.stream("Your parcel ")
        if command == "pause":
            await events["pause"].wait()
        ctx.stream("arrives on Monday.")
        return Reply(text="Your parcel arrives on Monday.")

    @on
    async def quote_price(self, quote: Quote) -> Price:
        return Price(sku=quote.sku, cents=quote.quantity * 250)


def authenticate(request):
    """Accept `Bearer NAME:ROLE`. Only `guest` has no topics."""
    name, _, role = request.headers.get("authorization", "").removeprefix("Bearer ").partition(":")
    return Principal(name, role, topics=[] if name == "guest" else [Question, Quote]) if role else None


def reset_state():
    events.clear()
    refunded_orders.clear()


@asynccontextmanager
async def serve_chat(journal=None, **gateway_options):
    """Start the app and a gateway on a loopback port, and yield the system and the URL."""
    app = App("chat", ChatAgent.options(retries=1), Human(ToolApproval, ToolDecision), outputs=[Reply, Price])
    async with testing.start(app, journal=journal) as system, listen(system, port=0, **gateway_options) as url:
        yield system, url
