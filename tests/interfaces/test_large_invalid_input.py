"""Large invalid input, by every way in. The error count stands for the time and memory that rejection takes."""

import json
import subprocess
import sys
from datetime import datetime
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, OnErrorOmit, ValidationError, create_model

from raybus import Agent, App, Event, InvalidValue, Message, on, testing
from raybus.actors.protocol.wire import StartRun
from raybus.actors.serialization import get_codec
from raybus.actors.serialization.shape_check import ShapeChecker, is_dense
from raybus.client.validation import parse_message
from raybus.web import gateway
from raybus.web.protocols.ag_ui.inputs import parse_input
from tests.interfaces.test_gateway import start_asgi_gateway
from tests.support.callers import create_client

ITEM_COUNT = 100_000
FIELDS = {"words": [1] * ITEM_COUNT}
BODY = json.dumps(FIELDS).encode()
EXPECTED_MESSAGE = "Essay.words[0]: Input should be a valid string; Essay.title: Field required"


class Essay(Message):
    words: list[str]
    title: str


class Reader(Agent):
    @on
    async def read_essay(self, essay: Essay) -> None: ...


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (list[list[str]], [[1, 2]] * 1_000),
        (tuple[str, ...], [1] * 1_000),
        (set[str], list(range(1_000))),
        (dict[str, str], dict.fromkeys(map(str, range(1_000)), 1)),
        (list[Essay], [{}] * 1_000),
        (list[str] | list[bool] | dict[str, Any], [7] * ITEM_COUNT),
    ],
)
@pytest.mark.parametrize("method", ["load", "load_strict"])
def test_collection_reports_only_its_first_invalid_item(annotation, value, method):
    with pytest.raises(InvalidValue) as caught:
        getattr(get_codec(annotation), method)(json.dumps(value).encode())
    assert isinstance(caught.value.__cause__, ValidationError)
    assert caught.value.__cause__.error_count() <= 2


def test_many_unknown_fields_are_counted_and_not_listed():
    fields = {"words": [], "title": "", **dict.fromkeys(map(str, range(20_000)))}
    with pytest.raises(InvalidValue, match="20,000 fields are unknown or invalid"):
        get_codec(Essay).load_strict(json.dumps(fields).encode())


async def test_every_way_in_names_the_first_invalid_item():
    async with start_asgi_gateway(App("essays", Reader)) as (system, http):
        response = await http.post("/topics/essay", content=BODY)
        assert (response.status_code, response.json()) == (422, {"detail": EXPECTED_MESSAGE})
        response = await http.post("/rpc", json={"jsonrpc": "2.0", "id": 1, "method": "essay", "params": FIELDS})
        assert response.json()["error"] == {"code": -32602, "message": EXPECTED_MESSAGE}
        with pytest.raises(InvalidValue) as from_event:
            await system.run(Event(topic="essay", payload=FIELDS))
        with pytest.raises(InvalidValue) as from_command_line:
            parse_message("essay", Essay, BODY)
        assert str(from_event.value) == str(from_command_line.value) == EXPECTED_MESSAGE
        # A bridge publishes without validation, so the handler's load rejects the message.
        await system.publisher.publish(0, StartRun(0, "bridged", "essay", BODY, False, False, is_unvalidated=True))
        (failure,) = (await (await system.get("bridged")).result(check=False)).errors
        assert (failure.reason, failure.detail.strip()) == ("invalid", EXPECTED_MESSAGE)


async def test_a2a_refuses_too_many_values_before_the_sdk_converts_them():
    message = {"messageId": "a", "role": "ROLE_USER", "parts": [{"data": FIELDS}]}
    call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
    async with testing.start(App("essays", Reader)) as system, create_client(gateway(system, a2a=Essay)) as http:
        response = await http.post("/a2a", json=call, headers={"A2A-Version": "1.0"})
    assert response.status_code == 413
    assert "more than 50,000 JSON values" in response.json()["error"]["message"]


def test_ag_ui_input_reports_only_its_first_invalid_message():
    body = json.dumps({"threadId": "a", "runId": "b", "messages": [1] * 1_000, "tools": [], "context": []})
    with pytest.raises(InvalidValue, match=r"not a RunAgentInput\. messages\.0: [^;]*$"):
        parse_input(body.encode())


class Outline(Message):
    heading: str = Field("", alias="Heading")
    essays: list[Essay] = []
    notes: dict[str, str | list[str]] | None = None
    parent: "Outline | None" = None
    sources: list[Essay | dict[str, str]] = []
    year: int = 0


@pytest.mark.parametrize(
    ("template", "expected_message"),
    [
        (b'{"essays":[{"words":["a",%b]}]}', "Outline.essays[0].words[1]: Input should be a valid string"),
        (b'{"essays":[{"words":[],"title":[%b]}]}', "Outline.essays[0].title: Input should be a valid string"),
        (b'{"essays":[{"words":[]},%b]}', "Outline.essays[0].title: Field required"),
        (b'{"notes":{"a":[%b]}}', "Outline.notes['...'][0]: Input should be a valid string"),
        (b'{"Heading":"a","esays":[%b]}', "Outline.esays: no such field; check its spelling"),
        (b'{"Heading":[%b]}', "Outline.Heading: Input should be a valid string"),
        (b'{"sources":[%b]}', "Outline.sources[0]: Input should be a valid dictionary"),
        (b'{"year":[%b]}', "Outline.year: Input has the wrong type"),
    ],
)
def test_dense_input_of_the_wrong_shape_is_rejected_without_a_parse_tree(template, expected_message, monkeypatch):
    codec = get_codec(Outline)
    monkeypatch.setattr(codec._external_validator, "_lean_validator", None)
    with pytest.raises(InvalidValue) as caught:
        codec.load_strict(template % (b"1," * 2**19 + b"1"))
    assert str(caught.value) == expected_message


class LenientLabel(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, extra="ignore")
    text: str


@pytest.mark.parametrize(
    ("annotation", "data"),
    [
        (Annotated[list[str], BeforeValidator(lambda items: list(map(str, items)))], b"[1]"),
        (list[OnErrorOmit[str]], b'[1,"a"]'),
        (list[LenientLabel], b'[{"text":1,"color":[1]}]'),
        (list[Essay | LenientLabel], b'[{"text":1}]'),
        (tuple[str, list[str] | None], b'["a",null]'),
        (Literal["a", 1], b"1"),
        (list[datetime], b"[1]"),
        (list[Any], b"[1,[]]"),
        (float, b"NaN"),
        (float, b"1e999"),
        (int, b'"7"'),
        (int, b"1" * 30),
        (Outline, b'{"Heading":"a","parent":{"heading":"b","notes":{"a":"b","c":[]}}}'),
    ],
)
def test_shape_check_passes_what_pydantic_accepts(annotation, data):
    codec, document = get_codec(create_model("Form", value=annotation)), b'{"value":%b}' % data
    expected = codec.load_strict(document)
    ShapeChecker(codec.schema).check_json(document)
    assert expected.model_fields_set == {"value"}


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        (b"1,", True),
        (b"[],", True),
        (b"12345,", True),
        (b'"a",', False),
        (b'{"id":7},', False),
        (b"Yes, it is so. ", False),
    ],
)
def test_ordinary_input_skips_the_shape_check(item, expected):
    assert is_dense(b"[" + item * (2**22 // len(item))) is expected


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss has another unit")
def test_missing_fields_do_not_copy_the_body():
    script = """
import resource, pydantic
from raybus.actors.errors import InvalidValue
from raybus.actors.serialization import get_codec
codec = get_codec(pydantic.create_model("Form", words=list[str], **{f"field_{index}": int for index in range(30)}))
body = b'{"words":[' + b"1," * 500_000 + b"1]}"
initial_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for load in (codec.load, codec.load_strict):
    try:
        load(body)
    except InvalidValue:
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_kib)
"""
    growths_kib = subprocess.check_output([sys.executable, "-c", script]).split()
    assert [int(growth_kib) < 60_000 for growth_kib in growths_kib] == [True, True]


@pytest.mark.parametrize("path", ["/topics/essay", "/rpc"])
async def test_type_error_in_the_gateway_is_not_a_client_error(monkeypatch, path):
    async with start_asgi_gateway(App("essays", Reader)) as (system, http):
        monkeypatch.setattr(system, "publish_and_wait", None)
        fields = {"words": [], "title": ""}
        call = {"jsonrpc": "2.0", "id": 1, "method": "essay", "params": fields}
        with pytest.raises(TypeError, match="not callable"):
            await http.post(path, json=call if path == "/rpc" else fields)
