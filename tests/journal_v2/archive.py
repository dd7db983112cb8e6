"""An app that stores what format 2 adds to format 1. Its names and steps are stored, so they must not change."""

from raybus import Agent, App, Blob, Budget, Context, Human, Message, Rate, Schedule, State, on
from tests.journal_v1.shop import DAY, Approval, Decision, Job, Out, Worker

SCAN = b"%PDF-1.7 " * 40_000
"""Large enough for a file of its own."""


def make_page(number):
    return " ".join(f"Page {number}, line {line}." for line in range(600))


class AddPage(Message):
    number: int


class Scan(Message):
    content: Blob


class Draft(Message):
    pages: list[str]


class Order(Job): ...


class Search(Job): ...


class Index(Job): ...


class Digest(Job): ...


class Book(State):
    pages: list[str] = []


class Binder(Worker):
    @on
    async def add_page(self, page: AddPage, book: Book) -> Out:
        if page.number == 3:
            await self.world.hang()
        book.pages.append(make_page(page.number))
        return Out(text=f"{len(book.pages)} pages")

    @on
    async def read_scan(self, scan: Scan) -> Out:
        await self.world.hang()
        return Out(text=f"intact: {await scan.content.read_bytes() == SCAN}")

    @on
    async def extend_draft(self, draft: Draft) -> Draft | Out:
        if len(draft.pages) < 3:
            return Draft(pages=[*draft.pages, make_page(len(draft.pages))])
        await self.world.hang()
        return Out(text=f"intact: {draft.pages == [make_page(number) for number in range(3)]}")


class Printer(Worker):
    @on
    async def print_order(self, order: Order, ctx: Context) -> Out:
        async def charge(text: str) -> str:
            self.world.calls.append("charge")
            ctx.spend(100, cost=0.25, model="typesetter")
            return f"{len(text)} characters"

        receipt = await ctx.once("charge", charge, make_page(0))
        decision = await ctx.ask(Approval(text=order.text), Decision)
        return Out(text=f"{order.text}, {receipt}: {decision.text}")


class Librarian(Agent):
    @on
    async def search(self, search: Search, ctx: Context) -> Out:
        await ctx.throttle("searches")
        return Out(text=f"{search.text} for {ctx.tenant}")

    @on(max_batch_size=10, batch_timeout=5)
    async def index(self, items: list[Index]) -> list[Out]:
        return [Out(text=f"indexed {item.text}") for item in items]

    @on
    async def send_digest(self, digest: Digest) -> Out:
        return Out(text=digest.text)


def build_app(world, shards=2):
    return App(
        "archive",
        Binder.bind(lambda: world),
        Printer.bind(lambda: world),
        Librarian,
        Human(Approval, Decision),
        Schedule("digest", lambda time: Digest(text=time.date().isoformat()), cron="0 5 * * *"),
        outputs=[Out],
        rates={"searches": Rate(1, per=3600)},
        budget=Budget(max_cost=10, per=30 * DAY),
        shards=shards,
        keep=None,
    )
