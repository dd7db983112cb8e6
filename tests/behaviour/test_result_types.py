"""A step's result has its real type, however its function is annotated."""

from __future__ import annotations

import asyncio
import collections
import dataclasses
import decimal
import enum
import functools
import json
import math
import threading
import xmlrpc.client
from collections.abc import AsyncIterator, Sized
from datetime import date
from typing import TYPE_CHECKING, Generic, NamedTuple, Self, TypeVar

import httpx
import pytest
from pydantic import BaseModel, ConfigDict, PrivateAttr, RootModel, create_model

from raybus import Agent, Context, on
from raybus.actors.errors import InvalidValue
from raybus.actors.replica.runtime.result_types import get_result_codec
from raybus.actors.serialization import typed_json
from tests.apps.basic import Out, Start
from tests.support.systems import start_system

if TYPE_CHECKING:
    from decimal import Decimal
    from socket import socket

    from uninstalled_stubs import Response

T = TypeVar("T")
SizedT = TypeVar("SizedT", bound=Sized)


class Score(BaseModel):
    points: int
    comment: str = ""

    def copy_score(self) -> Self:
        return self


class Page(BaseModel, Generic[T]):
    model_config = ConfigDict(extra="allow")
    items: list[T]
    _cursor: int = PrivateAttr(0)


@dataclasses.dataclass(frozen=True)
class Box(Generic[T]):
    content: T


class Point(NamedTuple):
    x: object


class Color(enum.StrEnum):
    RED = "red"


def return_generic(value: T) -> T:
    return value


def return_sized(value: SizedT) -> SizedT:
    return value


def return_page(value) -> Page[T]:
    return value


def return_decimals(value) -> list[Decimal]:
    return value


def return_response(value) -> Response:
    return value


def return_socket() -> socket | None: ...


def return_stream() -> AsyncIterator[T]: ...


def return_score_or_stream(value) -> Score | AsyncIterator[str]:
    return value


class Decorator:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, *args): ...


def round_trip(function, value):
    codec = get_result_codec("step", function)
    return codec.load(codec.dump(value))


PRICE = decimal.Decimal("1.10")


@pytest.mark.parametrize("function", [return_generic, return_response])
@pytest.mark.parametrize(
    "value",
    [
        None,
        {"class": "text", "$typed": [1, 2.0, True, math.inf, 10**30]},
        {(1, 2): {PRICE}, 3: frozenset({b"\xff"})},
        [date(2030, 1, 1), Color.RED, Point(PRICE), Box(Score(points=1))],
        Page(items=[Score(points=1)], total=PRICE),
        Page[list[int | None]](items=[[1]]),
        RootModel[list[int]]([1]),
        collections.OrderedDict(a=1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_result_keeps_its_runtime_type(function, value):
    loaded = round_trip(function, value)
    assert (loaded, type(loaded), repr(loaded)) == (value, type(value), repr(value))


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (return_sized, (PRICE,)),
        (return_page, Page(items=[Score(points=1)])),
        (return_decimals, [PRICE]),
        (Decorator(return_decimals), [PRICE]),
        (functools.cache(return_decimals), [PRICE]),
        (return_score_or_stream, Score(points=1)),
        (Score(points=1).copy_score, Score(points=1)),
        (asyncio.sleep, None),
        (xmlrpc.client.ServerProxy("http://127.0.0.1").get_items, [1]),
        (httpx.Response(200).json, {"items": [1]}),
        (httpx.Response(200).aread, b"\xff"),
    ],
    ids=lambda parameter: type(parameter).__name__,
)
def test_a_library_style_annotation_gives_the_real_type(function, value):
    assert repr(round_trip(function, value)) == repr(value)


def test_a_model_keeps_its_unset_fields_and_private_attributes():
    page = Page(items=[Score(points=1)])
    page._cursor = 7
    loaded = round_trip(return_page, page)
    assert (loaded._cursor, loaded.items[0].model_fields_set) == (7, {"points"})


def test_a_result_without_an_annotation_is_plain_json():
    assert round_trip(lambda: None, (PRICE,)) == ["1.10"]


@pytest.mark.parametrize("function", [return_socket, return_stream, httpx.get])
def test_an_unstorable_return_type_is_rejected_before_the_call(function):
    with pytest.raises(InvalidValue, match="'step' was not started"):
        get_result_codec("step", function)


@pytest.mark.parametrize("value", [threading.Lock(), Box(iter([])), collections.OrderedDict(color=Color.RED)])
def test_a_value_that_would_change_is_rejected(value):
    with pytest.raises(InvalidValue):
        get_result_codec("step", return_generic).dump(value)


def test_a_record_without_class_names_is_loaded_as_the_declared_type():
    assert get_result_codec("step", return_page).load(b'{"items":[1]}') == Page(items=[1])
    assert get_result_codec("step", return_response).load(b'{"id":1}') == {"id": 1}


def test_a_stored_record_is_loaded_after_its_class_has_changed():
    def load_score(class_name, fields):
        node = {"class": f"{__name__}:{class_name}", "fields": fields, "fields_set": [], "extra": {}, "private": {}}
        return get_result_codec("step", return_generic).load(json.dumps({"$typed": node}).encode())

    assert load_score("Score", {"points": 3, "removed": 1}).model_dump() == {"points": 3, "comment": ""}
    with pytest.raises(InvalidValue, match=r"Score\.points is missing"):
        load_score("Score", {})
    with pytest.raises(InvalidValue, match="RenamedScore, and that class is not defined"):
        load_score("RenamedScore", {})


def test_unimportable_classes_of_one_name_are_distinguished():
    values = [create_model("Extraction", city=str)(city="Oslo"), create_model("Extraction", year=int)(year=2030)]
    codec = get_result_codec("step", return_generic)
    data = codec.dump(values)
    assert codec.load(data) == values
    typed_json._unimportable_types.clear()  # As in a new process.
    assert codec.load(data) == values


async def test_a_generic_result_is_replayed_with_its_type():
    results = []

    class Worker(Agent):
        @on
        async def work(self, message: Start, ctx: Context) -> Out:
            results.append(await ctx.once("score", return_generic, Score(points=3)))
            if ctx.attempt == 1:
                raise ConnectionError
            return Out()

    async with start_system(Worker.options(retries=1)) as system:
        await system.run(Start())
    assert results == [Score(points=3)] * 2
