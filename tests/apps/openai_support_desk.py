"""An OpenAI Agents SDK agent with a hand-off, parallel tools, an agent tool and an approval, and a model for it."""

import asyncio
import itertools
import json
import random
import ssl
from dataclasses import dataclass, field

import agents
import httpx2
from openai import AsyncOpenAI

from raybus import Agent, App, Context, Human, Message, State, on
from raybus.integrations.openai_agents import History, ToolApproval, ToolDecision, run_agent
from tests.support.effect_log import EffectLog
from tests.support.mock_llm_server import Reply

REQUEST_COUNT = 6
_reply_numbers = itertools.count()


class Ticket(Message):
    text: str = "Orders 17 and 18 arrived broken."


class Resolution(Message):
    text: str
    agent: str
    refunds: list[int]


class Customer(State):
    history: History = History()


@dataclass
class Case:
    prices: dict[str, int] = field(default_factory=dict)
    refunds: list[int] = field(default_factory=list)


def create_model(url):
    # The default client loads the CA certificates, which would take most of a test's time.
    http_client = httpx2.AsyncClient(verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), trust_env=False)
    return agents.OpenAIChatCompletionsModel(
        "gpt-4o", AsyncOpenAI(base_url=url, api_key="none", http_client=http_client)
    )


class Desk(Agent):
    def __init__(self, url, log_directory):
        log = EffectLog(log_directory)

        @agents.function_tool
        async def get_price(run: agents.RunContextWrapper[Case], order: int) -> int:
            for _ in range(random.randrange(20)):
                await asyncio.sleep(0)
            log.append("prices", order)
            run.context.prices[str(order)] = order * 2
            return order * 2

        @agents.function_tool(needs_approval=True)
        def refund(run: agents.RunContextWrapper[Case], reason: str) -> str:
            log.append("refunds", reason)
            run.context.refunds.append(sum(run.context.prices.values()))
            return "Refunded."

        model = create_model(url)
        cashier = agents.Agent(name="Cashier", instructions="cashier", model=model, tools=[refund])
        tools = [get_price, cashier.as_tool("ask_cashier", "Pays refunds.")]
        billing = agents.Agent(name="Billing", instructions="billing", model=model, tools=tools)
        self.triage = agents.Agent(name="Triage", instructions="triage", model=model, handoffs=[billing])

    @on
    async def resolve(self, ticket: Ticket, customer: Customer, ctx: Context) -> Resolution:
        case = Case()
        result = await run_agent(
            ctx,
            self.triage,
            ticket.text,
            context=case,
            history=customer.history,
            approval=(ToolApproval, ToolDecision),
            tool_modes={"refund": "once"},
        )
        return Resolution(text=result.final_output, agent=result.last_agent.name, refunds=case.refunds)


def build_app(url, log_directory):
    return App("desk", Desk.bind(url, log_directory), Human(ToolApproval, ToolDecision), outputs=[Resolution])


def build_reply(request):
    """Return the next reply of the agent that sent `request`. No text or free-form argument is ever repeated."""
    role, last_message = request["messages"][0]["content"], request["messages"][-1]
    reference = f"(ref. {next(_reply_numbers)})"
    if role == "triage":
        return Reply(f"Billing will help {reference}.", [("transfer_to_billing", {})])
    if role == "cashier":
        is_paid = last_message["role"] == "tool"
        return Reply(f"Paid {reference}.") if is_paid else Reply("", [("refund", {"reason": f"Broken {reference}"})])
    if last_message["content"] == json.dumps({"assistant": "Billing"}):
        return Reply(f"Checking {reference}.", [("get_price", {"order": order}) for order in (17, 18)])
    if last_message["content"] == "36":
        return Reply("", [("ask_cashier", {"input": f"Refund both {reference}."})])
    return Reply(f"You are refunded {reference}.")
