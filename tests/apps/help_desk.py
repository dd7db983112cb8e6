"""A help desk app that uses every feature that the reports, the gateway and the console display."""

import asyncio
from typing import Any, Literal

from pydantic import Field

from raybus import Agent, App, Context, Event, Human, Message, Supervisor, on


class Ticket(Message):
    """A customer's question."""

    text: str
    extra: Any = None


class Search(Message):
    query: str


class Article(Message):
    title: str


class Lookup(Message):
    text: str


class Account(Message):
    plan: str


class Profile(Message):
    plan: str


class Approval(Message):
    draft: str
    amount: float


class Decision(Message):
    approved: bool
    priority: Literal["low", "normal", "high"] = "normal"
    limit: int | None = Field(default=None, ge=0, description="The maximum refund.")
    note: str = ""
    tags: list[str] = []


class Reply(Message):
    text: str
    extra: Any = None


class Triage(Agent):
    @on
    async def classify_ticket(self, ticket: Ticket, ctx: Context) -> list[Search | Profile]:
        account = await ctx.ask(Lookup(text=ticket.text), Account)
        ctx.spend(120)
        return [Search(query=ticket.text), Search(query="policy"), Profile(plan=account.plan)]


class Accounts(Agent):
    def __init__(self, outage: asyncio.Event) -> None:
        self.outage = outage

    @on
    async def find_account(self, lookup: Lookup) -> Account:
        if "invoice" in lookup.text and self.outage.is_set():
            raise ConnectionError("the billing service is down")
        return Account(plan="team")


class Librarian(Agent):
    @on
    async def search_articles(self, search: Search) -> Article:
        return Article(title=search.query)


class Writer(Agent):
    @on
    async def draft_reply(self, articles: list[Article], profile: Profile, ctx: Context) -> Reply | Approval:
        ctx.spend(800)
        text = articles[0].title
        return Approval(draft=text, amount=49.5) if "refund" in text else Reply(text=text)


class Sender(Agent):
    @on
    async def send_decision(self, decision: Decision) -> Reply:
        return Reply(text="approved" if decision.approved else "declined", extra=decision.model_dump())


class Audit(Agent):
    @on("reply", observe=True)
    async def observe_reply(self, event: Event) -> None: ...


def build_app(outage=None, **options):
    """Return the app. A ticket about an invoice fails while `outage` is set; one about a refund needs approval."""
    accounts, librarian = Accounts.bind(outage or asyncio.Event()), Librarian.options(replicas=2)
    return App(
        "helpdesk", Triage, Supervisor("research", accounts, librarian, strategy="one_for_all"), Writer,
        Human(Approval, Decision, name="manager"), Sender, Audit, outputs=[Reply], **options,
    )  # fmt: skip
