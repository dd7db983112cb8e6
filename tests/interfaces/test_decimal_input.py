"""A JSON number in external input reaches a `Decimal` field with all its digits."""

from dataclasses import dataclass
from decimal import Decimal
from io import BytesIO
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import quote

import httpx
import pytest
from pydantic import BaseModel, Field

from raybus import Agent, App, Human, InvalidValue, Message, on, testing
from raybus.actors.serialization import get_codec
from raybus.actors.serialization.envelopes import encode_message
from raybus.cli.batch.input_parser import iter_record_batches
from raybus.client import validation
from raybus.cluster.bridges import envelope
from raybus.web import gateway

DIGITS = "12345678901234567.89"
EXACT_AMOUNT = Decimal(DIGITS)


class Transfer(Message):
    amount: Decimal
    rate: float = 0
    note: Any = None


class Fee(BaseModel, strict=True):
    kind: Literal["fee"]
    value: Decimal = Field(alias="feeValue")


class Weight(BaseModel):
    kind: Literal["weight"]
    value: float = Field(alias="feeValue")


class Quote(NamedTuple):
    rate: float
    price: Decimal


@dataclass
class Ledger:
    balance: Decimal
    children: list["Ledger"]


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (
            list[Decimal],
            "[1.10, 1.1, 2.0, 1e400, 7]",
            [Decimal(digits) for digits in ("1.10", "1.1", "2.0", "1e400", "7")],
        ),
        (Decimal, "1" * 40, Decimal("1" * 40)),
        (dict[str, Decimal | None], '{"a": N, "b": null}', {"a": EXACT_AMOUNT, "b": None}),
        (int | Decimal, "N", EXACT_AMOUNT),
        (float | Decimal, "1.50", 1.5),
        (tuple[float, Decimal], "[N, N]", (float(DIGITS), EXACT_AMOUNT)),
        (Quote, "[N, N]", Quote(float(DIGITS), EXACT_AMOUNT)),
        (Annotated[Decimal, Field(decimal_places=2, gt=12345678901234567)], "N", EXACT_AMOUNT),
        (Weight | Fee, '{"kind": "fee", "feeValue": N}', Fee(kind="fee", feeValue=EXACT_AMOUNT)),
        (
            Ledger,
            '{"balance": 0, "children": [{"balance": N, "children": []}]}',
            Ledger(Decimal(0), [Ledger(EXACT_AMOUNT, [])]),
        ),
        (Transfer, '{"amount": N, "rate": 0.10, "note": 2.50}', Transfer(amount=EXACT_AMOUNT, rate=0.1, note=2.5)),
    ],
)
def test_number_is_read_exactly(annotation, text, expected):
    assert repr(get_codec(annotation).load_strict(text.replace("N", DIGITS).encode())) == repr(expected)


@pytest.mark.parametrize("data", [b'{"amount": 1.10', b'{"amount": 1.10, "note": "\\ud800"}', b"[" * 9999])
def test_invalid_json_is_reported(data):
    with pytest.raises(InvalidValue, match="Invalid JSON"):
        get_codec(Transfer).load_strict(data)


def test_digits_are_preserved_without_message_class():
    encoded = encode_message(
        validation.parse_message("transfer", None, f'{{"amount": {DIGITS}, "rate": Infinity}}'.encode())
    )
    assert get_codec(Transfer).load_strict(encoded.payload) == Transfer(amount=EXACT_AMOUNT, rate=float("inf"))


def test_digits_are_preserved_in_batch_file():
    (((_, data),),) = filter(None, iter_record_batches(BytesIO(f'[{{"amount": {DIGITS}}}]'.encode()).read, 1000))
    assert validation.parse_message("transfer", Transfer, data) == Transfer(amount=EXACT_AMOUNT)


def test_digits_are_preserved_in_bridge_entry():
    entry = envelope.parse_envelope(
        f'{{"event_id": "1", "event_type": "transfer", "payload": {{"amount": {DIGITS}}}}}'.encode()
    )
    assert get_codec(Transfer).load_strict(bytes(entry.payload)) == Transfer(amount=EXACT_AMOUNT)


class TransferRequest(Message):
    pass


@pytest.mark.parametrize("route", ["topic", "rpc", "answer"])
async def test_gateway_delivers_all_digits(route):
    received = []

    class Bank(Agent):
        @on
        async def record_transfer(self, transfer: Transfer) -> None:
            received.append(transfer.amount)

    body = f'{{"amount": {DIGITS}}}'
    async with (
        testing.start(App("bank", Bank, Human(TransferRequest, Transfer))) as system,
        httpx.AsyncClient(transport=httpx.ASGITransport(gateway(system)), base_url="http://127.0.0.1") as http,
    ):
        path = "/topics/transfer"
        if route == "rpc":
            path, body = "/rpc", f'{{"jsonrpc": "2.0", "id": 1.50, "method": "transfer", "params": {body}}}'
        elif route == "answer":
            await system.publish(TransferRequest())
            await system.settle()
            path = f"/requests/{quote((await system.requests())[0].id, safe='')}/answer"
        response = await http.post(path, content=body, headers={"content-type": "application/json"})
        assert response.is_success, response.text
        await system.settle()
    assert received == [EXACT_AMOUNT]
