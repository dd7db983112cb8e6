"""The handler gets exactly what a form shows."""

from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

from playwright.async_api import expect
from pydantic import BaseModel, Field

from raybus import Agent, App, Context, Human, Message, on
from raybus.graph import END, Graph
from tests.console.support import MARKUP, browser_loop, click_button, expect_no_markup, lose_response

pytestmark = browser_loop


class Line(BaseModel):
    product: str
    price: Decimal
    parts: list["Line"] = []


class Card(BaseModel):
    kind: Literal["card"] = "card"
    number: str


class Invoice(BaseModel):
    kind: Literal["invoice"] = "invoice"
    days: int


class Order(Message):
    customer: str
    due: date
    reference: str | None = Field(default_factory=lambda: "generated")
    quantity: int = 3
    note: str = "fragile"
    extra: Any = None
    lines: list[Line] = []
    gift: Line | None = None
    payment: Annotated[Card | Invoice, Field(discriminator="kind")] | None = None
    discounts: dict[str, Decimal] = {}


class Review(Message): ...


class Consent(Message): ...


def build_shop(orders):
    class Shop(Agent):
        @on
        async def take_order(self, order: Order, ctx: Context) -> None:
            orders.append(order)
            if not order.quantity:
                await ctx.ask(Review(), Consent)

    return App("shop", Shop, Human(Review, Consent))


async def fill_fields(page, **texts_by_label):
    for label, text in texts_by_label.items():
        await page.get_by_label(label, exact=True).fill(text)


async def test_form_sends_what_it_shows_at_any_depth(open_console):
    async with open_console(build_shop(orders := [])) as (_, page):
        await page.goto("/#/publish")
        for texts, error in [
            ({"Due": "20300131", "Quantity": ""}, "Customer is required."),
            ({"Customer": "Ada"}, "Due must have the form 2030-01-31."),
            ({"Due": "2030-01-31"}, "Quantity needs a value."),
        ]:
            await fill_fields(page, **texts)
            await click_button(page, "Publish")
            await expect(page.locator(".error")).to_have_text(error)
        await expect(page.get_by_label("Type of Reference")).to_have_value("-1")
        await fill_fields(page, Quantity=str(2**63 + 1), Note="", Extra='{"ratio": 1.0}')
        for label in ("Add to Lines", "Add to Lines", "Add to Lines 2 / Parts", "Add to Discounts"):
            await click_button(page, label)
        await page.get_by_label("Type of Gift", exact=True).select_option("Line")
        await page.get_by_label("Type of Payment").select_option("Invoice")
        texts = {"Payment / Days": "30", "Discounts / Key 1": "spring", "Discounts / Value 1": "0.10"}
        for label, product, price in [
            ("Lines 2", "desk", "1.10"),
            ("Lines 2 / Parts 1", "leg", "1e2"),
            ("Gift", "pen", "0"),
        ]:
            texts |= {f"{label} / Product": product, f"{label} / Price": price}
        await fill_fields(page, **texts)
        await click_button(page, "Remove Lines 1")
        await page.get_by_label("Customer").press("Enter")
        await expect(page.locator("h1 .pill")).to_have_text("done")

        (order,) = orders
        assert order == Order(
            customer="Ada", due=date(2030, 1, 31), quantity=2**63 + 1, note="", extra={"ratio": 1.0},
            lines=[Line(product="desk", price="1.10", parts=[Line(product="leg", price=100)])],
            gift=Line(product="pen", price=0), payment=Invoice(days=30), discounts={"spring": "0.10"},
        )  # fmt: skip
        assert [str(order.lines[0].price), str(order.discounts["spring"]), str(order.extra["ratio"])] == [
            "1.10",
            "0.10",
            "1.0",
        ]
        assert "reference" not in order.model_fields_set


async def test_publish_after_a_lost_response_starts_one_run(open_console):
    async with open_console(build_shop(orders := [])) as (system, page):
        await page.goto("/#/publish")
        await expect(page.get_by_label("Topic").locator("option")).to_have_text(["order", "review"])
        await fill_fields(page, Customer="Ada", Due="2030-01-31")
        await page.route("**/topics/order", lose_response, times=1)
        await click_button(page, "Publish")
        await expect(page.locator(".error")).to_contain_text("did not respond")
        await page.reload()
        await click_button(page, "Publish")
        await expect(page.locator("h1 .pill")).to_have_text("done")
        assert len(orders) == len(await system.runs()) == 1


class Author(BaseModel):
    name: str
    senior: bool | None = None


class Document(Message):
    title: str
    body: str
    number: int
    score: float
    author: Author
    due: datetime
    data: bytes
    price: Decimal | None = None


async def test_answer_preserves_unedited_fields_and_renders_markup_as_text(open_console):
    graph = Graph("review", Document)
    graph.add(lambda document: document, name="draft", then="sign_off")
    graph.human("sign_off", then=END)
    document = Document(
        title="first", body=f"{MARKUP}\r\n\x1b[2J", number=2**63 + 1, score=float("inf"), author=Author(name=""),
        due=datetime(2030, 1, 1, tzinfo=UTC), data=b"\xff",
    )  # fmt: skip
    async with open_console(App("review", graph, outputs=[Document])) as (system, page):
        run = await system.publish(document)
        await system.settle()
        await page.goto("/#/inbox")
        await page.locator(".requests > a").click()
        await expect(page.locator(".payload")).to_contain_text(f"{MARKUP} \\u001b[2J")
        await expect(page.locator(".payload")).to_contain_text(str(document.number))
        await expect_no_markup(page)
        await page.get_by_label("Type of Price").select_option("Decimal")
        await fill_fields(page, Title="second", Price=(price := "0.12345678901234567890"))
        await click_button(page, "Send answer")
        await expect(page.locator(".outcome")).to_contain_text("Answered")
        assert (await run.result()).output == document.model_copy(update={"title": "second", "price": Decimal(price)})
