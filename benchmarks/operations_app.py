"""The app of `operations.py`. Each result names the versions of this module that produced it."""

from raybus import Agent, App, Context, Human, Message, State, Supervisor, on

APP_NAME = "operations"
VERSION = 0


class Order(Message):
    number: int


class Quote(Message):
    number: int


class Price(Message):
    cents: int
    version: int


class Receipt(Message):
    earlier_order_count: int
    cents: int
    versions: set[int]


class Refund(Message):
    number: int


class Approval(Message):
    number: int


class Decision(Message):
    number: int


class Payout(Message):
    number: int


class Account(State):
    order_count: int = 0


class Cashier(Agent):
    @on
    async def take_order(self, order: Order, account: Account, ctx: Context) -> Receipt:
        account.order_count += 1
        price = await ctx.ask(Quote(number=order.number), Price)
        return Receipt(
            earlier_order_count=account.order_count - 1, cents=price.cents, versions={VERSION, price.version}
        )

    @on
    async def refund(self, refund: Refund, ctx: Context) -> Payout:
        return Payout(number=(await ctx.ask(Approval(number=refund.number), Decision)).number)


class Pricer(Agent):
    @on
    async def price(self, quote: Quote) -> Price:
        return Price(cents=7 * quote.number, version=VERSION)


def build_app() -> App:
    return App(
        APP_NAME,
        Cashier.options(replicas=3),
        Supervisor("pricing", Pricer),
        Human(Approval, Decision),
        outputs=[Receipt, Payout],
        keep=60,
    )
