"""The app of `chaos.py`. An order takes four turns, with state, an ask and a join."""

import zlib

from raybus import Agent, App, Blob, Context, Event, Message, State, Supervisor, on

APP_NAME = "chaos"
VERSION = 0
TURNS_PER_RUN = 4
RETAINED_NOTE_COUNT = 50


class Order(Message):
    customer: int
    number: int
    note: str = ""
    label: Blob | None = None


class Quote(Message):
    number: int


class Price(Message):
    cents: int


class Pack(Message):
    number: int
    note: str
    label: Blob | None


class Parcel(Message):
    number: int
    note: str
    label: Blob | None


class Charge(Message):
    number: int
    cents: int


class Receipt(Message):
    customer: str
    parcel: int
    charge: int
    cents: int
    earlier_order_count: int
    note: str
    label_text: str
    version: int


class OrderHistory(State):
    order_count: int = 0
    checksum: int = 0
    """Depends on the numbers of all orders, and on their order."""
    notes: list[str] = []
    last_label: Blob | None = None

    def add_order(self, order: Order | Pack | Parcel) -> None:
        self.order_count += 1
        self.checksum = update_checksum(self.checksum, order.number)
        if order.note:
            self.notes = [*self.notes, order.note][-RETAINED_NOTE_COUNT:]
        self.last_label = order.label


def update_checksum(checksum: int, number: int) -> int:
    return zlib.crc32(number.to_bytes(8), checksum)


async def read_label(label: Blob | None) -> str:
    return "" if label is None else (await label.read_bytes()).decode()


class OrderTaker(Agent):
    @on
    async def take_order(self, order: Order, history: OrderHistory, ctx: Context) -> tuple[Pack, Charge]:
        history.add_order(order)
        price = await ctx.ask(Quote(number=order.number), Price)
        pack = Pack(number=order.number, note=order.note, label=order.label)
        return pack, Charge(number=order.number, cents=price.cents)


class Pricer(Agent):
    @on
    async def price(self, quote: Quote) -> Price:
        return Price(cents=7 * quote.number)

    @on("ping.pricer")
    async def ping(self, event: Event) -> None: ...


class Packer(Agent):
    @on
    async def pack(self, pack: Pack, history: OrderHistory) -> Parcel:
        history.add_order(pack)
        label = pack.label and Blob.from_bytes((await pack.label.read_bytes()).upper())
        return Parcel(number=pack.number, note=pack.note, label=label)

    @on("ping.packer")
    async def ping(self, event: Event) -> None: ...


class Biller(Agent):
    @on
    async def bill(self, parcel: Parcel, charge: Charge, history: OrderHistory, ctx: Context) -> Receipt:
        earlier_order_count = history.order_count
        history.add_order(parcel)
        return Receipt(
            customer=ctx.session,
            parcel=parcel.number,
            charge=charge.number,
            cents=charge.cents,
            earlier_order_count=earlier_order_count,
            note=parcel.note,
            label_text=await read_label(parcel.label),
            version=VERSION,
        )

    @on("ping.biller")
    async def ping(self, event: Event) -> None: ...


SINGLE_REPLICA_AGENTS = ("pricer", "packer", "biller")
"""The agents with one replica, whose next turn has to wait for a restart."""


def build_app(shard_count: int, keep_seconds: float | None) -> App:
    # A frozen agent looks like a slow turn until its timeout. A turn that ran exclusively in it is retried.
    order_taker, pricer, packer, biller = (
        agent.options(timeout=5, retries=5) for agent in (OrderTaker, Pricer, Packer, Biller)
    )
    fulfilment = Supervisor("fulfilment", packer, biller, max_restarts=1_000)
    return App(
        APP_NAME,
        order_taker.options(replicas=2),
        pricer,
        fulfilment,
        outputs=[Receipt],
        max_restarts=1_000,
        shards=shard_count,
        keep=keep_seconds,
    )
