"""Stored values whose classes have renamed or removed fields."""

from contextlib import suppress
from dataclasses import dataclass

import pytest
from pydantic import AliasChoices, BaseModel, Field, create_model

from raybus import Agent, App, Context, Event, Human, InvalidValue, Message, RaybusError, State, on, testing
from raybus.actors.serialization import dump_state, get_codec, load_state, load_untyped


class OldLine(BaseModel, frozen=True):
    amount: int = 0


class UndeclaredLine(BaseModel, frozen=True):
    total: int = 0


class RenamedLine(BaseModel, frozen=True):
    total: int = Field(0, validation_alias="amount")


@dataclass
class UndeclaredRecord:
    total: int = 0


CONTAINERS = {
    "bare": (lambda cls: cls, lambda line: line),
    "list": (lambda cls: list[cls | None], lambda line: [None, line]),
    "dict": (lambda cls: dict[int, tuple[cls]], lambda line: {1: (line,)}),
    "set": (lambda cls: frozenset[cls], lambda line: frozenset({line})),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_rename_is_invalid_until_declared_and_then_rolls_back(container):
    annotate, wrap = CONTAINERS[container]
    stored = get_codec(annotate(OldLine)).dump(wrap(OldLine(amount=500)))
    with pytest.raises(InvalidValue, match="unknown field 'amount' and lacks 'total'"):
        get_codec(annotate(UndeclaredLine)).load(stored)
    renamed = get_codec(annotate(RenamedLine)).load(stored)
    assert renamed == wrap(RenamedLine(amount=500))
    assert get_codec(annotate(OldLine)).load(get_codec(annotate(RenamedLine)).dump(renamed)) == wrap(
        OldLine(amount=500)
    )


def test_undeclared_rename_in_dataclass_is_invalid():
    with pytest.raises(InvalidValue, match="__removed_fields__"):
        get_codec(UndeclaredRecord).load(b'{"amount":500}')


def test_undeclared_rename_below_declared_rename_is_invalid():
    class Invoice(Message):
        entry: UndeclaredLine = Field(validation_alias="line")

    with pytest.raises(InvalidValue, match=r'removed_fields=\["entry.amount"\]'):
        get_codec(Invoice).load(b'{"line":{"amount":500}}')


def test_state_survives_rename_rollback_and_second_upgrade():
    class OldAccount(State):
        balance: int = 0

    class NewAccount(State):
        credit: int = Field(0, validation_alias="balance")

    data = dump_state(OldAccount(balance=100), None)
    for cls, name, expected in [(NewAccount, "credit", 100), (OldAccount, "balance", 120), (NewAccount, "credit", 140)]:
        account, unknown_fields = load_state(cls, data)
        assert getattr(account, name) == expected
        setattr(account, name, expected + 20)
        data = dump_state(account, unknown_fields)
        assert load_untyped(data) == {name: expected + 20}


def test_twice_renamed_field_rolls_back_to_either_name_and_stays_unset():
    class Latest(Message):
        third: int = Field(7, validation_alias=AliasChoices("second", "first"))

    for name in ("first", "second"):
        previous = get_codec(create_model("Previous", **{name: (int, 0)}))
        assert previous.load(get_codec(Latest).dump(Latest(third=5))).model_dump(exclude_unset=True) == {name: 5}
        loaded = previous.load(get_codec(Latest).dump(Latest()))
        assert (getattr(loaded, name), loaded.model_fields_set) == (7, set())


def test_declared_removal_loads_and_rolls_back():
    class OldCart(State):
        coupon: str = ""
        lines: list[OldLine] = []

    class NewCart(State, removed_fields=["coupon", "lines.amount"]):
        currency: str = "USD"
        lines: list[UndeclaredLine] = []

    class DerivedCart(NewCart):
        pass

    original = OldCart(coupon="SAVE", lines=[OldLine(amount=3)])
    cart, unknown_fields = load_state(DerivedCart, dump_state(original, None))
    assert cart == DerivedCart(lines=[UndeclaredLine()])
    assert load_state(OldCart, dump_state(cart, unknown_fields))[0] == original
    assert load_state(OldCart, dump_state(NewCart(currency="EUR"), None))[0] == OldCart()


def test_removal_covers_only_the_declared_path():
    class Cart(State, removed_fields=["amount"]):
        lines: list[UndeclaredLine] = []

    with pytest.raises(InvalidValue, match="A stored UndeclaredLine"):
        load_state(Cart, b'{"lines":[{"amount":3}]}')


@pytest.mark.parametrize("base", [Message, State])
@pytest.mark.parametrize(
    ("names", "expected"), [("coupon", "must be a list"), ([1], "must be a list"), (["total"], "is still a field")]
)
def test_invalid_removed_fields_are_rejected(base, names, expected):
    with pytest.raises(TypeError, match=expected):

        class Basket(base, removed_fields=names):
            total: int = 0


class PaymentApproval(Message):
    pass


class PaymentDecision(Message):
    pass


def build_payment_app(field_name, field, storage, paid):
    """Build one version of an app that keeps an amount in `storage` while it waits for a human."""
    base = {"message": Message, "state": State, "step": BaseModel}
    payment_class, wallet_class, quote_class = (
        create_model(name, __base__=base[kind], **({field_name: (int, field)} if kind == storage else {}))
        for name, kind in [("Payment", "message"), ("Wallet", "state"), ("Quote", "step")]
    )
    initial = {field_name: 500}

    async def fetch_quote() -> quote_class:
        return quote_class(**initial)

    class Payer(Agent):
        @on("deposit")
        async def deposit(self, event: Event, wallet: wallet_class) -> None:
            setattr(wallet, field_name, 500)

        @on
        async def pay(self, payment: payment_class, wallet: wallet_class, ctx: Context) -> None:
            quote = await ctx.step("quote", fetch_quote)
            await ctx.ask(PaymentApproval(), PaymentDecision)
            paid.append(getattr({"message": payment, "state": wallet, "step": quote}[storage], field_name))

    return App("payments", Payer, Human(PaymentApproval, PaymentDecision))


@pytest.mark.parametrize("storage", ["message", "state", "step"])
async def test_open_payment_is_not_paid_with_a_default(storage, tmp_path):
    paid = []
    async with testing.start(build_payment_app("amount", 0, storage, paid), journal=tmp_path) as system:
        if storage == "state":
            await system.run(Event(topic="deposit"), session="ann")
        payload = {"amount": 500} if storage == "message" else {}
        await system.publish(Event(topic="payment", payload=payload), id="payment", session="ann")
        await system.settle()
        (request,) = await system.requests()

    async with testing.start(build_payment_app("total", 0, storage, paid), journal=tmp_path) as system:
        with suppress(RaybusError):  # The turn may already have failed, which withdraws the request.
            await system.answer(request.id, PaymentDecision())
        (failure,) = (await (await system.get("payment")).result(check=False)).errors
    assert (failure.reason, paid) == ("invalid", [])
    assert "unknown field 'amount' and lacks 'total'" in failure.detail

    declared = build_payment_app("total", Field(0, validation_alias="amount"), storage, paid)
    async with testing.start(declared, journal=tmp_path) as system:
        run = await system.get("payment")
        await run.retry()
        await system.settle()
        for request in await system.requests():
            await system.answer(request.id, PaymentDecision())
        await run.result()
    assert paid == [500]
