"""A shop's support chat. It streams, calls the tools of an MCP server, remembers each customer across conversations,
and has a member of staff approve refunds.

    pip install '.[llm,mcp]' 'pydantic-ai-slim[mcp]'
    python examples/support_chat.py                                    # a scripted conversation
    python examples/support_chat.py --user customer-1 "Refund 1001"    # stored in the journal, so later:
    python examples/support_chat.py --user customer-1 /approve "What did I ask first?"

To serve it, set a secret token for each caller in CUSTOMER_1_TOKEN, CUSTOMER_2_TOKEN and STAFF_TOKEN:

    raybus serve examples/support_chat.py --authenticate authenticate
    curl -H "Authorization: Bearer $CUSTOMER_1_TOKEN" --json '{"text": "Where is order 1002?"}' \\
        'localhost:8470/topics/said?session=monday&if_busy=interrupt&wait=30'

A rule-based stub replaces the model unless --model or SUPPORT_MODEL names one, such as openai:gpt-6.1-terra.
"""

import argparse
import asyncio
import json
import os
import re
import sys
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from secrets import compare_digest, token_hex

from raybus import Agent, App, Chunk, Context, Human, Message, Rate, RaybusError, State, System, llm, on
from raybus.web import Principal

# isort: split
import pydantic_ai
from mcp.server import MCPServer
from pydantic_ai import RunContext
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.messages import ModelMessage, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel
from starlette.requests import Request

ORDERS = {
    "customer-1": {"1001": ("kettle", 40, "was delivered"), "1002": ("teapot", 25, "is on its way")},
    "customer-2": {"2001": ("lamp", 60, "is being packed")},
}
POLICIES = {
    "returns": "Returns are free for 30 days after delivery.",
    "shipping": "Orders ship within two working days.",
}
MAX_NOTE_COUNT = 20
DEMO_CONVERSATION = [
    ("customer-1", "Where is order 1002?"),
    ("customer-1", "Order 1001 leaks. I want a refund."),
    ("customer-2", "Where is order 1002?"),
    ("customer-1", "Any news on 1001?"),
    ("customer-1", "/approve"),
    ("customer-1", "And now?"),
    ("customer-1", "What did I ask first?"),
    ("customer-1", "What is your policy on returns?"),
    ("customer-1", "Remember that I prefer email."),
    ("customer-1", "/new"),
    ("customer-1", "What do you know about me?"),
    ("customer-2", "What do you know about me?"),
]


class Said(Message):
    text: str


class Reply(Message):
    text: str


class Approval(Message):
    order: str
    dollars: int


class Decision(Message):
    approved: bool


class Refund(Message):
    order: str
    dollars: int


class Settled(Message):
    order: str
    outcome: str


class RefundRequested(Message):
    order: str


class Note(Message):
    text: str


class Conversation(State):
    history: llm.History = llm.History()


class Account(State):
    """What all conversations of one customer share. It is kept in a session of its own."""

    notes: list[str] = []
    refunds: dict[str, str] = {}


def get_account_session(customer: str) -> str:
    return f"account/{customer}"


def get_customer(ctx: Context) -> str:
    """Each customer is a tenant. Unlike `ctx.user`, that is inherited by the runs in other sessions."""
    if ctx.tenant is None:
        raise ValueError("The run has no customer. Publish it as a user of the gateway, or with tenant=.")
    return ctx.tenant


def build_policy_server() -> MCPServer:
    """Return the shop's MCP server. `MCPToolset` takes the URL of a remote one in the same way."""
    server = MCPServer("policies", log_level="WARNING")

    @server.tool()
    async def read_policy(subject: str) -> str:
        """Return the shop's policy on `returns` or on `shipping`."""
        return POLICIES.get(subject, f"There are policies only on {' and '.join(POLICIES)}.")

    return server


@dataclass
class ToolDependencies:
    ctx: Context
    customer: str
    account: Account


def describe_order(customer: str, order: str, refund_status: str | None) -> str:
    if (order_details := ORDERS.get(customer, {}).get(order)) is None:
        return f"You have no order {order}."
    item, _, status = order_details
    return f"Your {item} {status}." + (f" Its refund {refund_status}." if refund_status else "")


async def look_up(run: RunContext[ToolDependencies], order: str) -> str:
    """Return the delivery status and the refund status of one of the customer's orders."""
    return describe_order(run.deps.customer, order, run.deps.account.refunds.get(order))


async def ask_for_refund(run: RunContext[ToolDependencies], order: str) -> str:
    """Ask a person to approve the refund of one of the customer's orders."""
    run.deps.ctx.publish(RefundRequested(order=order), session=get_account_session(run.deps.customer))
    return describe_order(run.deps.customer, order, run.deps.account.refunds.get(order, "waits for approval"))


async def remember(run: RunContext[ToolDependencies], fact: str) -> str:
    """Keep a fact about the customer for their later conversations."""
    run.deps.ctx.publish(Note(text=fact), session=get_account_session(run.deps.customer))
    return "I will remember that."


def select_stub_tool(prompts: list[str]) -> tuple[str, dict[str, str]] | None:
    prompt, orders = prompts[-1], re.findall(r"\b\d{4}\b", " ".join(prompts))
    if match := re.match(r"Remember that (.*)", prompt, re.IGNORECASE):
        return "remember", {"fact": match[1]}
    if match := re.search(r"policy on (\w+)", prompt):
        return "read_policy", {"subject": match[1]}
    if orders:
        return "ask_for_refund" if "refund" in prompt.lower() else "look_up", {"order": orders[-1]}
    return None


async def stream_stub_response(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[str | DeltaToolCalls]:
    """Stub model: choose a tool by keyword, and stream the tool's result."""
    prompts = [str(part.content) for message in messages for part in message.parts if isinstance(part, UserPromptPart)]
    if isinstance(last_part := messages[-1].parts[-1], ToolReturnPart):
        text = str(last_part.content)
    elif "first" in prompts[-1].lower():
        text = f'You asked: "{prompts[0]}"'
    elif "about me" in prompts[-1].lower():
        text = (info.instructions or "").splitlines()[-1]
    elif tool_call := select_stub_tool(prompts):
        yield {0: DeltaToolCall(tool_call[0], json.dumps(tool_call[1]))}
        return
    else:
        text = "Which order is it about?"
    for word in re.findall(r"\S+\s*", text):
        yield word


def get_instructions(run: RunContext[ToolDependencies]) -> str:
    """The time differs on every attempt of a turn. A resumed turn still uses its recorded responses."""
    return (
        "You work at a shop's help desk. Use the tools, answer briefly, and promise no refund. "
        f"The time is {datetime.now().astimezone().isoformat()}.\n"
        f"Notes from earlier conversations: {json.dumps(run.deps.account.notes, ensure_ascii=False)}"
    )


def build_assistant(model: str | None) -> pydantic_ai.Agent[ToolDependencies, str]:
    return pydantic_ai.Agent(
        model or FunctionModel(stream_function=stream_stub_response),
        deps_type=ToolDependencies,
        instructions=get_instructions,
        tools=[look_up, ask_for_refund, remember],
        toolsets=[MCPToolset(build_policy_server())],
    )


class Chat(Agent):
    def __init__(self, model: str | None) -> None:
        self.assistant = build_assistant(model)

    @on
    async def reply(self, said: Said, conversation: Conversation, ctx: Context) -> Reply:
        customer, history = get_customer(ctx), conversation.history
        account = await ctx.get_state(Accounts, get_account_session(customer), Account)
        history.trim(20)
        dependencies = ToolDependencies(ctx, customer, account)
        result = await llm.run(ctx, self.assistant, said.text, history=history, deps=dependencies, rate="model")
        return Reply(text=result.output)


class Accounts(Agent):
    """Runs in the account's session, so an order is refunded once however many conversations ask for it."""

    @on
    async def add_note(self, note: Note, account: Account) -> None:
        account.notes = [*account.notes, note.text][-MAX_NOTE_COUNT:]

    @on
    async def open_refund(self, request: RefundRequested, account: Account, ctx: Context) -> Refund | None:
        order_details = ORDERS.get(get_customer(ctx), {}).get(request.order)
        if order_details is None or request.order in account.refunds:
            return None
        account.refunds[request.order] = "waits for approval"
        return Refund(order=request.order, dollars=order_details[1])

    @on
    async def close_refund(self, settled: Settled, account: Account) -> Reply:
        account.refunds[settled.order] = settled.outcome
        return Reply(text=f"The refund of order {settled.order} {settled.outcome}.")


def pay(order: str, dollars: int) -> None:
    print(f"bank: paid ${dollars} for order {order}")


class Cashier(Agent):
    """Waits for the human's decision, in a run that no new message blocks or interrupts."""

    @on
    async def refund(self, refund: Refund, ctx: Context) -> Settled:
        decision = await ctx.ask(Approval(order=refund.order, dollars=refund.dollars), Decision)
        if decision.approved:
            await ctx.once("pay", pay, refund.order, refund.dollars)
        return Settled(order=refund.order, outcome="was paid" if decision.approved else "was declined")


def build_app(model: str | None = None) -> App:
    agents = (Chat.bind(model), Accounts, Cashier, Human(Approval, Decision))
    return App("support_chat", *agents, outputs=[Reply], rates={"model": Rate(500, per=60)})


app = build_app(os.environ.get("SUPPORT_MODEL"))

PRINCIPALS_BY_VARIABLE = {
    "CUSTOMER_1_TOKEN": Principal("customer-1", tenant="customer-1", topics=[Said]),
    "CUSTOMER_2_TOKEN": Principal("customer-2", tenant="customer-2", topics=[Said]),
    "STAFF_TOKEN": Principal("staff", role="approver"),
}


def authenticate(request: Request) -> Principal | None:
    """Return the caller whose token the request has. A real shop verifies its login cookie or JWT here."""
    header = request.headers.get("authorization", "").encode()
    for variable, principal in PRINCIPALS_BY_VARIABLE.items():
        if (token := os.environ.get(variable)) and compare_digest(header, f"Bearer {token}".encode()):
            return principal
    return None


def print_escaped(text: str, end: str = "\n") -> None:
    """Print `text` with its control characters escaped."""
    print(
        "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text), end=end, flush=True
    )


async def send_message(system: System, user: str, session: str, text: str) -> None:
    """Send `text`, stream the reply, and wait until the account has what the reply's tools sent it."""
    print_escaped(f"{user}: {text}\nassistant: ", end="")
    run, attempt = await system.publish(Said(text=text), session, tenant=user, if_busy="interrupt"), 0
    async for item in run.stream():
        if isinstance(item, Chunk) and item.data is None:
            print_escaped(f"\nassistant, again: {item.text}" if 0 < attempt < item.attempt else item.text, end="")
            attempt = item.attempt
    print_escaped("")
    await run.result()
    while await system.runs("running", session=get_account_session(user)):
        await asyncio.sleep(0.02)


async def decide_refund(system: System, user: str, approved: bool) -> None:
    """Answer the user's oldest open approval request, as the staff."""
    session = get_account_session(user)
    while not (requests := await system.requests(Approval, session=session)):
        if not await system.runs("running", session=session) and not await system.runs("waiting", session=session):
            return print_escaped(f"staff: {user} has no refund to decide on.")
        await asyncio.sleep(0.05)
    request = requests[0]
    print_escaped(
        f"staff: {'approves' if approved else 'declines'} ${request.message.dollars} for {request.message.order}"
    )
    await system.answer(request.id, Decision(approved=approved))
    result = await (await system.get(request.run)).result()
    print_escaped(f"assistant, to {user}: {result.one(Reply).text}")


async def run_conversation(system: System, lines: list[tuple[str, str]]) -> None:
    sessions: dict[str, str] = {}
    for user, text in lines:
        if text in ("/approve", "/decline"):
            await decide_refund(system, user, text == "/approve")
        elif text == "/new":
            print_escaped(f"{user} starts a new conversation.")
            sessions[user] = f"{user}/{token_hex(4)}"
        else:
            await send_message(system, user, sessions.get(user, user), text)


async def main() -> None:
    parser = argparse.ArgumentParser(description="A support chat with memory, tools and approvals.")
    parser.add_argument("lines", nargs="*", help="what the user says, /new, or the staff's /approve or /decline")
    parser.add_argument("--user", default="customer-1", choices=ORDERS)
    parser.add_argument(
        "--model", default=os.environ.get("SUPPORT_MODEL"), help="a Pydantic AI model, such as openai:gpt-6.1-terra"
    )
    args = parser.parse_intermixed_args()
    try:
        build_assistant(args.model)
    except (ImportError, RuntimeError, ValueError) as error:
        parser.error(f"--model: {error}")
    async with build_app(args.model).start(journal=None if args.lines else "memory") as system:
        await run_conversation(system, [(args.user, line) for line in args.lines] or DEMO_CONVERSATION)


if __name__ == "__main__":
    try:
        asyncio.run(main())
    except RaybusError as error:
        sys.exit(str(error))
