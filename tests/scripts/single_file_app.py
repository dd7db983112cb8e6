"""An app in one file, whose annotations, globals and log records must behave on Ray as they do in one process."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import json
import logging
import os
import threading
from dataclasses import dataclass
from decimal import Decimal
from typing import TYPE_CHECKING, NewType, TypeVar

import pydantic_ai
from logging_agents import AuditAgent, AuditRequest
from pydantic import BaseModel
from pydantic_ai import RunContext

from raybus import Agent, App, Context, Message, llm, on

if TYPE_CHECKING:
    from socket import socket

T = TypeVar("T")
Sku = NewType("Sku", str)
LOCK = threading.Lock()
TENANT = contextvars.ContextVar("tenant", default="public")


class Request(Message):
    pass


class Report(Message):
    values: dict[str, str]


class Invoice(BaseModel):
    customer: Customer


class Customer(BaseModel):
    name: str


@dataclass
class LineItem:
    sku: Sku
    price: Decimal


INVOICES = [Invoice.model_construct(customer=Customer(name="Ada"))]
LINE_ITEM = LineItem(Sku("tea"), Decimal("1.10"))


async def list_invoices() -> list[Invoice]:
    return INVOICES


def get_line_item() -> LineItem:
    return LINE_ITEM


def get_first(items: list[T]) -> T:
    return items[0]


def open_socket() -> socket:
    raise AssertionError("The step must not start.")


@functools.cache
def compute_factorial(number: int) -> int:
    return number * compute_factorial(number - 1) if number else 1


async def get_session(run: RunContext[Context]) -> str:
    return run.deps.session


class Shop(Agent):
    def __init__(self) -> None:
        self.assistant = pydantic_ai.Agent("test", tools=[get_session])

    @on
    async def report(self, request: Request, ctx: Context) -> Report:
        async def get_price() -> Decimal:
            return LINE_ITEM.price

        with LOCK:
            values = {"factorial": compute_factorial(5), "tenant": TENANT.get()}
        values["invoices"] = await ctx.step("invoices", list_invoices)
        values["line_item"] = await ctx.step("line_item", get_line_item)
        values["price"] = await ctx.step("price", get_price)
        values["first"] = await ctx.step("first", get_first, INVOICES)
        values["tool"] = json.loads((await llm.run(ctx, self.assistant, "Hello", deps=ctx)).output)
        try:
            await ctx.step("socket", open_socket)
        except Exception as error:
            values["socket"] = type(error).__name__
        return Report(values={name: repr(value) for name, value in values.items()})


class ExtraPrinter(logging.Handler):
    def emit(self, record):
        if hasattr(record, "usage"):
            print("usage", repr(record.usage))


async def main():
    logging.getLogger("audit").addHandler(ExtraPrinter())
    logging.getLogger("audit").setLevel(logging.DEBUG)
    app = App("shop", Shop, AuditAgent.bind(os.path.abspath("replica.log")), outputs=[Report])
    async with app.start(journal="memory") as system:
        report = (await system.run(Request(), session="ada")).output
        await system.run(AuditRequest())
    print(json.dumps(report.values))


asyncio.run(main())
