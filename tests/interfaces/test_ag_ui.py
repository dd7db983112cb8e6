"""AG-UI, through the official client in Node and a loopback socket."""

import asyncio
import json
import shutil
import subprocess
from pathlib import Path
from uuid import uuid4

import httpx
import pytest
from ag_ui import core

from raybus import Gap, Message
from raybus.actors.errors import InvalidValue
from raybus.model_calls.tool_messages import ToolDecision
from raybus.web import listen
from raybus.web.protocols.ag_ui.client_messages import ClientMessages
from raybus.web.protocols.ag_ui.transcript import Transcript
from raybus.web.protocols.answers import parse_answer
from raybus.web.protocols.tasks import InputRequest, TaskOutput, TextDelta, TypedChunk
from tests.apps import refund_chat
from tests.apps.refund_chat import Question, authenticate, events, refunded_orders
from tests.support.polling import wait_until
from tests.support.preconditions import skip_unless

CLIENT_DIRECTORY = Path(__file__).parents[1] / "ag_ui_client"
PARCEL_REPLY = ("assistant", "Your parcel arrives on Monday.")
REFUND_MESSAGES = [("user", "refund 7"), ("assistant", "Let me check. "), ("assistant", 'refund({"order": 7})')]


@pytest.fixture(autouse=True)
def reset_state():
    refund_chat.reset_state()


@pytest.fixture(scope="module")
def driver():
    skip_unless(
        shutil.which("node") and (CLIENT_DIRECTORY / "node_modules/@ag-ui/client").exists(),
        "AG-UI's client is not installed. It requires Node and `make install-ag-ui-client`.",
    )
    command = ["node", CLIENT_DIRECTORY / "driver.js"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process
        process.kill()


def serve_chat(journal=None, **options):
    return refund_chat.serve_chat(journal, ag_ui=Question, **options)


def describe_message(message):
    calls = [f"{call['function']['name']}({call['function']['arguments']})" for call in message.get("toolCalls", ())]
    return message["role"], message.get("content") or " ".join(calls)


class Client:
    """One `HttpAgent` in the driver's process, on the thread `orders`."""

    def __init__(self, driver, token=None, path="/ag-ui"):
        self._path = path
        self._driver = driver
        self._options = {"name": uuid4().hex, "threadId": "orders", "token": token}
        self.events = []

    async def run(self, url, text=None, **options):
        self.events = []
        print(json.dumps({**self._options, "url": url + self._path, "text": text, **options}), file=self._driver.stdin)
        self._driver.stdin.flush()
        while "event" in (line := json.loads(await asyncio.to_thread(self._driver.stdout.readline))):
            self.events.append(line["event"])
        self.error, self.interrupts = line["error"], line["interrupts"]
        self.messages = list(map(describe_message, line["messages"]))

    async def resume(self, url, *payloads, text=None):
        """Answer the interrupts in their order. The payload `None` cancels one."""
        entries = [
            {"interruptId": interrupt["id"], "status": "resolved" if payload else "cancelled"}
            | ({"payload": payload} if payload else {})
            for interrupt, payload in zip(self.interrupts, payloads, strict=True)
        ]
        await self.run(url, text, resume=entries)

    @property
    def event_types(self):
        return [event["type"] for event in self.events]


async def test_text_streams_and_the_output_does_not_repeat_it(driver):
    client = Client(driver)
    async with serve_chat() as (system, url):
        reader = asyncio.create_task(client.run(url, "pause"))
        await wait_until(lambda: "TEXT_MESSAGE_CONTENT" in client.event_types)
        events["pause"].set()
        await reader
        assert [event["delta"] for event in client.events if "delta" in event] == ["Your parcel ", "arrives on Monday."]
        assert client.events[-1]["result"] == {"text": PARCEL_REPLY[1]}
        await client.run(url, "where")
        assert [run.session for run in await system.runs()] == ["orders", "orders"]
    assert client.error is None
    assert client.messages == [("user", "pause"), PARCEL_REPLY, ("user", "where"), PARCEL_REPLY]


async def test_retried_attempt_replaces_its_text_and_tool_calls(driver):
    client = Client(driver)
    async with serve_chat() as (_, url):
        await client.run(url, "where")
        reader = asyncio.create_task(client.run(url, "retry"))
        await wait_until(lambda: "TOOL_CALL_END" in client.event_types)
        events["retry"].set()
        await reader
    assert client.error is None
    assert client.messages == [("user", "where"), PARCEL_REPLY, ("user", "retry"), PARCEL_REPLY]


async def test_reconnected_client_gets_only_the_rest(driver):
    client = Client(driver)
    async with serve_chat() as (system, url):
        await client.run(url, "pause", abortAfter="TEXT_MESSAGE_CONTENT")
        events["pause"].set()
        await client.run(url)
        assert len(await system.runs()) == 1
    assert [event["delta"] for event in client.events if "delta" in event] == ["arrives on Monday."]
    assert client.messages == [("user", "pause"), PARCEL_REPLY]


async def test_stopped_gateway_reports_an_error_and_the_client_reconnects(driver):
    client = Client(driver)
    async with serve_chat() as (system, _):
        async with listen(system, port=0, ag_ui=Question) as url:
            reader = asyncio.create_task(client.run(url, "pause"))
            await wait_until(lambda: "TEXT_MESSAGE_CONTENT" in client.event_types)
        await reader
        assert client.events[-1]["code"] == "service_unavailable"
        events["pause"].set()
        async with listen(system, port=0, ag_ui=Question) as url:
            await client.run(url)
    assert client.messages == [("user", "pause"), PARCEL_REPLY]


async def test_new_message_interrupts_the_abandoned_run(driver):
    client = Client(driver, path="/ag-ui?if_busy=interrupt")
    async with serve_chat() as (system, url):
        await client.run(url, "pause", abortAfter="TEXT_MESSAGE_CONTENT")
        await client.run(url, "where")
        assert await (await system.get("orders:message-0")).status() == "cancelled"
    assert client.messages[-2:] == [("user", "where"), PARCEL_REPLY]


async def test_approval_continues_a_run_after_a_restart(driver, tmp_path):
    client = Client(driver, "ada:approver")
    async with serve_chat(tmp_path, authenticate=authenticate) as (_, url):
        await client.run(url, "refund 7")
    [interrupt] = client.interrupts
    assert (interrupt["reason"], interrupt["toolCallId"]) == ("tool_call", "call_7")
    assert interrupt["responseSchema"]["required"] == ["approved"]
    assert (client.messages, refunded_orders) == (REFUND_MESSAGES, [])

    async with serve_chat(tmp_path, authenticate=authenticate) as (_, url):
        await client.resume(url, {"approved": True})
    assert (client.error, client.interrupts, refunded_orders) == (None, [], [7])
    assert client.messages == [*REFUND_MESSAGES, ("tool", "refunded"), ("assistant", "Order 7 is refunded.")]
    assert not {"TOOL_CALL_START", "MESSAGES_SNAPSHOT"} & set(client.event_types)


async def test_invalid_entry_answers_no_interrupt(driver):
    client = Client(driver)
    async with serve_chat() as (system, url):
        await client.run(url, "refund 7 8")
        await client.resume(url, {"approved": True}, {"aproved": True})
        assert (client.error["status"], client.error["payload"]["type"]) == (422, "RUN_ERROR")
        assert len(await system.requests()) == 2
        await client.resume(url, {"approved": True}, None, text="where")
    assert (client.error, refunded_orders) == (None, [7])
    assert ("tool", '{"error": "denied"}') in client.messages
    assert client.messages[-2:] == [("assistant", "Order 7 is refunded. Order 8 is not refunded."), PARCEL_REPLY]


async def test_repeated_answer_is_accepted_and_a_different_one_is_not(driver):
    client = Client(driver)
    async with serve_chat() as (system, url):
        await client.run(url, "refund 7")
        await system.answer(client.interrupts[0]["id"], ToolDecision(approved=True))
        await client.resume(url, {"approved": False})
        assert client.error["status"] == 409
        await client.resume(url, {"approved": True})
    assert (client.error, client.messages[-1]) == (None, ("assistant", "Order 7 is refunded."))


async def test_new_message_shows_the_interrupt_that_a_reloaded_page_has_lost(driver):
    async with serve_chat() as (_, url), httpx.AsyncClient(trust_env=False) as http:
        await http.post(f"{url}/ag-ui", json=build_input("refund 7"))
        await (client := Client(driver)).run(url, "where")
        await client.resume(url, {"approved": True})
    assert client.messages[-2:] == [("assistant", "Order 7 is refunded."), PARCEL_REPLY]


async def test_user_waits_for_an_approver_and_sees_no_exception(driver):
    client = Client(driver, "bob:user")
    async with serve_chat(authenticate=authenticate) as (system, url):
        reader = asyncio.create_task(client.run(url, "refund 7"))
        await wait_until(lambda: any(event.get("name") == "raybus.waiting" for event in client.events))
        [request] = await system.requests()
        resume = [{"interruptId": request.id, "status": "resolved", "payload": {"approved": True}}]
        async with httpx.AsyncClient(trust_env=False) as http:
            for token, status_code in [("bob:user", 403), ("eve:approver", 404)]:
                headers = {"Authorization": f"Bearer {token}"}
                response = await http.post(f"{url}/ag-ui", headers=headers, json=build_input("where", resume=resume))
                assert response.status_code == status_code
        await system.answer(request.id, ToolDecision(approved=False))
        await reader
        assert client.messages[-1] == ("assistant", "Order 7 is not refunded.")
        await client.run(url, "fail")
        assert len(await system.runs()) == 2
    assert (client.events[-1]["type"], client.events[-1]["code"]) == ("RUN_ERROR", "run_failed")
    assert "password" not in json.dumps(client.events)


def build_input(content, role="user", **fields):
    return {"threadId": "orders", "runId": "1", "messages": [{"id": "m", "role": role, "content": content}], **fields}


async def test_invalid_request_gets_a_run_error_and_starts_nothing():
    image = {"type": "image", "source": {"type": "data", "value": "aGk=", "mimeType": "image/png"}}
    cases = [
        (None, build_input("where"), 401),
        ("guest:user", build_input("where"), 403),
        ("ada:approver", [], 422),
        ("ada:approver", build_input("\ud800"), 422),
        ("ada:approver", build_input("where", threadId=""), 422),
        ("ada:approver", build_input("where", messages=[]), 422),
        ("ada:approver", build_input("where", "assistant"), 422),
        ("ada:approver", build_input([{"type": "text", "text": "What is this?"}, image]), 422),
        ("ada:approver", build_input("where", resume=[{"interruptId": "absent", "status": "cancelled"}]), 404),
    ]
    async with serve_chat(authenticate=authenticate) as (system, url), httpx.AsyncClient(trust_env=False) as http:
        for token, body, status_code in cases:
            headers = {"Authorization": f"Bearer {token}"}
            response = await http.post(f"{url}/ag-ui", headers=headers, content=json.dumps(body))
            assert (response.status_code, response.json()["type"]) == (status_code, "RUN_ERROR"), body
        assert await system.runs() == []


def build_text(text, stream_id="run/1"):
    return TextDelta(stream_id, text)


def build_call(name):
    return TypedChunk("run/1", "llm.tool_call", {"id": "call_0", "name": name, "arguments": {}})


def build_output(text, index=0):
    return TaskOutput(index, "chat.reply", {"text": text})


RESULT = TypedChunk("run/1", "llm.tool_result", {"id": "call_0", "name": "track", "result": "late", "error": None})
FIRST_CONNECTION = [build_text("Checking."), build_call("track")]


@pytest.mark.parametrize(
    ("connections", "expected_contents"),
    [
        pytest.param([[build_output("Done")], [build_output("Done")]], ["Done"], id="output without chunks"),
        pytest.param([FIRST_CONNECTION, [build_text("Check"), build_text("ed")]], ["Checked"], id="reworded attempt"),
        pytest.param([FIRST_CONNECTION, [build_text("Check")]], ["Check"], id="shorter attempt"),
        pytest.param([FIRST_CONNECTION, [build_call("find")]], ["find({})"], id="other tool call"),
        pytest.param([[build_text("It is")], [build_output("It is late")]], ["It is late"], id="discarded chunks"),
        pytest.param(
            [[build_text("It"), Gap(1), build_text(" late"), build_output("It is late")]], ["It is late"], id="gap"
        ),
        pytest.param(
            [FIRST_CONNECTION, [Gap(2), RESULT, build_text("\n\nLate."), build_output("Late.")]],
            ["Checking.", "track({})", "late", "Late."],
            id="evicted chunks",
        ),
        pytest.param(
            [FIRST_CONNECTION, [Gap(2), *FIRST_CONNECTION]], ["Checking.", "track({})"], id="retry after eviction"
        ),
        pytest.param(
            [[build_text("The"), build_text("The end", "run/2"), build_output("The end"), build_text(" start")]],
            ["The start", "The end"],
            id="concurrent turns",
        ),
    ],
)
def test_connections_converge_on_the_last_updates(connections, expected_contents):
    messages = []
    for updates in connections:
        client_messages = ClientMessages(messages)
        transcript = Transcript(client_messages, "run")
        for update in updates:
            list(transcript.write_update(update))
        list(transcript.finish())
        [snapshot] = client_messages.revise((), {})
        messages = snapshot.messages
    assert [describe_message(message.model_dump(by_alias=True))[1] for message in messages] == expected_contents


def test_reused_tool_call_id_does_not_overwrite_the_earlier_call():
    transcript = Transcript(ClientMessages([]), "run")
    updates = [build_call("find"), RESULT, build_call("track"), RESULT]
    call_ids = [
        event.tool_call_id
        for update in updates
        for event in transcript.write_update(update)
        if isinstance(event, core.ToolCallStartEvent | core.ToolCallResultEvent)
    ]
    assert call_ids == ["call_0", "call_0", "run/1/2", "run/1/2"]


class Accepted(Message, topic="answers.accepted"):
    approved: bool = True
    reason: str = ""


class Rejected(Message, topic="answers.rejected"):
    reason: str = ""


def test_ambiguous_answer_is_refused():
    answer_types = {"accepted": Accepted, "rejected": Rejected}
    request = InputRequest("run/2", "review", {}, answer_types, None)
    with pytest.raises(InvalidValue, match="valid as accepted and rejected"):
        parse_answer(request, {"reason": "too late"})
    with pytest.raises(InvalidValue, match="must be a JSON object"):
        parse_answer(request, "no", "accepted")
    answer = parse_answer(request, "too late")
    assert (answer.topic, answer.payload) == ("rejected", {"reason": "too late"})
