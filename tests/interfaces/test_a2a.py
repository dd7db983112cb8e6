"""A2A, through the official client and a loopback socket."""

import asyncio
from contextlib import aclosing, asynccontextmanager
from uuid import uuid4

import httpx
import pytest
from a2a import types
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.helpers.proto_helpers import get_artifact_text, get_data_parts, get_message_text, new_data_part
from a2a.utils import errors

from raybus.web.protocols.a2a.events import EventConverter
from raybus.web.protocols.tasks import TaskOutput, TextDelta
from tests.apps import refund_chat
from tests.apps.refund_chat import Question, Quote, authenticate, events, refunded_orders
from tests.support.polling import wait_until

State = types.TaskState


@pytest.fixture(autouse=True)
def reset_state():
    refund_chat.reset_state()


def serve_chat(journal=None, **options):
    return refund_chat.serve_chat(journal, a2a=[Question, Quote], **options)


def create_http_client(url, token=None, **headers):
    headers |= {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.AsyncClient(base_url=url, headers=headers, trust_env=False, timeout=30)


@asynccontextmanager
async def connect(url, token=None, version="1.0", headers=(), **config):
    async with create_http_client(url, token, **dict(headers)) as http:
        card = await A2ACardResolver(http, url).get_agent_card()
        [interface] = [interface for interface in card.supported_interfaces if interface.protocol_version == version]
        del card.supported_interfaces[:]
        card.supported_interfaces.append(interface)
        yield ClientFactory(ClientConfig(httpx_client=http, **config)).create(card)


def build_request(content, **fields):
    part = types.Part(text=content) if isinstance(content, str) else new_data_part(content)
    message = types.Message(message_id=uuid4().hex, role=types.Role.ROLE_USER, parts=[part], **fields)
    return types.SendMessageRequest(message=message)


class StreamedTask:
    """The task that a client builds from the events of a stream."""

    def __init__(self):
        self.texts = {}
        self.text_history = []

    def apply_event(self, event):
        if event.HasField("task"):
            self.id, self.context_id, self.status = event.task.id, event.task.context_id, event.task.status
            self.artifacts = event.task.artifacts
            self.texts = {artifact.artifact_id: get_artifact_text(artifact) for artifact in self.artifacts}
        elif event.HasField("status_update"):
            self.status = event.status_update.status
        else:
            self.apply_artifact_update(event.artifact_update)

    def apply_artifact_update(self, update):
        previous_text = self.texts[update.artifact.artifact_id] if update.append else ""
        self.texts[update.artifact.artifact_id] = previous_text + get_artifact_text(update.artifact)
        self.text_history.append("|".join(self.texts.values()))

    async def read_stream(self, stream):
        async with aclosing(stream):
            async for event in stream:
                self.apply_event(event)
        return self

    @property
    def requests(self):
        return get_data_parts(self.status.message.parts)


async def send(client, content, **fields):
    return await StreamedTask().read_stream(client.send_message(build_request(content, **fields)))


@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_text_streams_before_the_output_replaces_it(version):
    async with serve_chat() as (system, url), connect(url, version=version) as client:
        task = StreamedTask()
        reader = asyncio.create_task(task.read_stream(client.send_message(build_request("pause"))))
        await wait_until(lambda: task.text_history == ["Your parcel "])
        assert task.status.state == State.TASK_STATE_WORKING
        events["pause"].set()
        await reader

        assert task.status.state == State.TASK_STATE_COMPLETED
        assert task.texts == {"output-0": "Your parcel arrives on Monday."}
        assert (await system.get(task.id)).session == task.context_id
        [artifact] = (await client.get_task(types.GetTaskRequest(id=task.id))).artifacts
        assert (artifact.artifact_id, artifact.name) == ("output-0", "chat.reply")


async def test_retried_attempt_replaces_its_text():
    async with serve_chat() as (_, url), connect(url) as client:
        task = StreamedTask()
        reader = asyncio.create_task(task.read_stream(client.send_message(build_request("retry"))))
        await wait_until(lambda: task.text_history)
        events["retry"].set()
        await reader
    assert task.text_history[:3] == ["Your parcel is lost", "", "Your parcel "]
    assert task.texts == {"output-0": "Your parcel arrives on Monday."}


def test_concurrent_turns_keep_their_text_apart():
    task = StreamedTask()
    converter = EventConverter(type("Task", (), {"id": "run", "session": "context"}))
    for update in (
        TextDelta("slow", "Flights "),
        TextDelta("fast", "Hotels"),
        TaskOutput(0, "hotels", {"text": "Two hotels"}),
        TextDelta("slow", "to Oslo"),
    ):
        for event in converter.convert_update(update):
            task.apply_artifact_update(event)
    assert task.texts == {"output-0": "Two hotels", "preview-fast": "Hotels", "output-1": "Flights to Oslo"}


@pytest.mark.parametrize("streaming", [True, False])
async def test_approval_continues_a_task_after_a_restart(tmp_path, streaming):
    async with serve_chat(tmp_path, authenticate=authenticate) as (_, url):  # noqa: SIM117
        async with connect(url, "ada:approver", streaming=streaming) as client:
            task = await send(client, "refund 7", context_id="orders")
    assert task.status.state == State.TASK_STATE_INPUT_REQUIRED
    [request] = task.requests
    assert request["payload"] == {"id": "call_7", "name": "refund", "arguments": {"order": 7}}
    assert request["answers"]["llm.tool_decision"]["required"] == ["approved"]
    assert refunded_orders == []

    async with serve_chat(tmp_path, authenticate=authenticate) as (_, url):  # noqa: SIM117
        async with connect(url, "ada:approver", streaming=streaming) as client:
            stored_task = await client.get_task(types.GetTaskRequest(id=task.id))
            assert (stored_task.context_id, stored_task.status) == ("orders", task.status)
            resumed_task = await send(client, {"approved": True}, task_id=task.id)
            with pytest.raises(errors.UnsupportedOperationError, match="completed"):
                await send(client, {"approved": True}, task_id=task.id)
    assert (resumed_task.id, resumed_task.status.state) == (task.id, State.TASK_STATE_COMPLETED)
    assert resumed_task.texts == {"output-0": "Order 7 is refunded."}
    assert refunded_orders == [7]


async def test_answer_reaches_only_the_request_that_it_names():
    async with serve_chat() as (system, url), connect(url) as client:
        task = await send(client, "refund 7 8")
        request_ids = {request["payload"]["id"]: request["requestId"] for request in task.requests}
        metadata = {"requestId": request_ids["call_8"]}
        for content, fields, expected_error in [
            ({"approved": True}, {}, "2 open requests"),
            ("yes", {"metadata": metadata}, '"approved"'),
            ({"aproved": True}, {"metadata": metadata}, "aproved"),
            ({"approved": True}, {"metadata": metadata, "context_id": "other"}, "contextId"),
        ]:
            with pytest.raises(errors.InvalidParamsError, match=expected_error):
                await send(client, content, task_id=task.id, **fields)
        assert len(await system.requests()) == 2

        task = await send(client, {"approved": True}, task_id=task.id, metadata=metadata)
        assert [request["requestId"] for request in task.requests] == [request_ids["call_7"]]
        with pytest.raises(errors.InvalidParamsError, match="no open request"):
            await send(client, {"approved": True}, task_id=task.id, metadata=metadata)
        task = await send(client, '{"approved": false}', task_id=task.id)
    assert task.texts == {"output-0": "Order 7 is not refunded. Order 8 is refunded."}


async def test_user_resubscribes_and_waits_for_an_approver():
    async with serve_chat(authenticate=authenticate) as (system, url):
        async with connect(url, "bob:user", streaming=False, polling=True) as client:
            task_id = (await send(client, "refund 7")).id
        [request] = await wait_until(system.requests)
        async with connect(url, "bob:user") as client:
            task = StreamedTask()
            reader = asyncio.create_task(task.read_stream(client.subscribe(types.SubscribeToTaskRequest(id=task_id))))
            await wait_until(lambda: task.text_history)
            assert (task.status.state, task.requests) == (State.TASK_STATE_WORKING, [])
            with pytest.raises(errors.A2AError, match="role 'approver'"):
                await send(client, {"approved": True}, task_id=task_id)
            await system.answer(request.id, refund_chat.ToolDecision(approved=True))
            await reader
            assert task.texts == {"output-0": "Order 7 is refunded."}
            with pytest.raises(errors.UnsupportedOperationError):
                await StreamedTask().read_stream(client.subscribe(types.SubscribeToTaskRequest(id=task_id)))


async def test_cancel_and_list():
    async with serve_chat() as (_, url), connect(url) as client:
        completed_ids = [(await send(client, "where", context_id="parcels")).id for _ in range(3)]
        cancelled_id, waiting_id = [(await send(client, "refund 7")).id for _ in range(2)]
        cancelled_task = await client.cancel_task(types.CancelTaskRequest(id=cancelled_id))
        assert cancelled_task.status.state == State.TASK_STATE_CANCELED
        with pytest.raises(errors.TaskNotCancelableError):
            await client.cancel_task(types.CancelTaskRequest(id=completed_ids[0]))

        async def list_ids(**filters):
            request, task_ids = types.ListTasksRequest(page_size=2, **filters), []
            while True:
                page = await client.list_tasks(request)
                task_ids += (task.id for task in page.tasks)
                if not page.next_page_token:
                    assert page.total_size == len(task_ids)
                    return task_ids
                request.page_token = page.next_page_token

        assert await list_ids(context_id="parcels") == completed_ids[::-1]
        assert await list_ids(status=State.TASK_STATE_COMPLETED) == completed_ids[::-1]
        assert await list_ids(status=State.TASK_STATE_INPUT_REQUIRED) == [waiting_id]
        assert await list_ids(status=State.TASK_STATE_WORKING) == []
        assert await list_ids(status_timestamp_after=cancelled_task.status.timestamp) == [cancelled_id]
        page = await client.list_tasks(types.ListTasksRequest(context_id="parcels", include_artifacts=True))
        assert [len(task.artifacts) for task in page.tasks] == [1, 1, 1]


async def test_data_part_selects_its_skill_and_keeps_integers_exact():
    async with serve_chat() as (_, url), connect(url, streaming=False) as client:
        task = await send(client, {"sku": "A-1", "quantity": 2**52})
        assert get_data_parts(task.artifacts[0].parts) == [{"sku": "A-1", "cents": str(2**52 * 250)}]
        task = await send(client, '{"sku": "A-1", "quantity": 2}', metadata={"skill": "chat.quote"})
        assert get_data_parts(task.artifacts[0].parts) == [{"sku": "A-1", "cents": 500}]
        with pytest.raises(errors.InvalidParamsError, match="as a string"):
            await send(client, {"sku": "A-1", "quantity": 2**53 + 1})


async def test_idempotency_key_starts_one_task():
    async with serve_chat() as (system, url), connect(url, headers={"Idempotency-Key": "order-7"}) as client:
        for _ in range(2):
            assert (await send(client, "where")).texts == {"output-0": "Your parcel arrives on Monday."}
        assert [run.id for run in await system.runs()] == ["order-7"]


async def test_users_see_only_their_own_tasks_and_no_exception():
    async with (
        serve_chat(authenticate=authenticate) as (_, url),
        connect(url, "bob:user") as bob,
        connect(url, "eve:approver") as eve,
    ):
        task = await send(bob, "fail", context_id="orders")
        assert task.status.state == State.TASK_STATE_FAILED
        assert "password" not in get_message_text(task.status.message)
        for task_id in (task.id, f"@user:bob:{task.id}"):
            for call in (
                eve.get_task(types.GetTaskRequest(id=task_id)),
                eve.cancel_task(types.CancelTaskRequest(id=task_id)),
                StreamedTask().read_stream(eve.subscribe(types.SubscribeToTaskRequest(id=task_id))),
                send(eve, {"approved": True}, task_id=task_id),
            ):
                with pytest.raises(errors.TaskNotFoundError):
                    await call
        assert list((await eve.list_tasks(types.ListTasksRequest(context_id="orders"))).tasks) == []
        assert [item.id for item in (await bob.list_tasks(types.ListTasksRequest())).tasks] == [task.id]


async def test_card_is_public_and_has_the_external_url():
    async with serve_chat(authenticate=authenticate, root_path="/agents") as (_, url), create_http_client(url) as http:
        response = await http.get("/.well-known/agent-card.json", headers={"X-Forwarded-Proto": "https"})
    card = response.json()
    assert response.headers["cache-control"] == "private, max-age=300"
    assert card["supportedInterfaces"][0]["url"] == url.replace("http:", "https:") + "/agents/a2a"
    assert [skill["id"] for skill in card["skills"]] == ["chat.question", "chat.quote"]
    assert '"required": ["sku", "quantity"]' in card["skills"][1]["description"]
    assert list(card["securitySchemes"]) == ["bearer"]


async def test_invalid_request_gets_a_json_rpc_error_and_starts_nothing():
    def build_call(method="SendMessage", parts=({"text": "where"},), **fields):
        message = {"messageId": "1", "role": "ROLE_USER", "parts": list(parts), **fields}
        return {"json": {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"message": message}}}

    cases = [
        (None, build_call(), 401, -32600),
        ("guest:user", build_call(), 403, -32600),
        ("guest:user", build_call("SendStreamingMessage"), 403, -32600),
        ("bob:user", {"content": b'{"jsonrpc": '}, 200, -32700),
        ("bob:user", {"content": b'{"jsonrpc": "2.0", "id": "\\ud800", "method": "GetTask"}'}, 200, -32700),
        ("bob:user", {"json": []}, 200, -32600),
        ("bob:user", build_call("Unknown"), 200, -32601),
        ("bob:user", build_call(parts=[]), 200, -32602),
        ("bob:user", build_call(parts=[{}]), 200, -32602),
        ("bob:user", build_call(parts=[{"data": {"sku": "A-1"}}]), 200, -32602),
        ("bob:user", build_call(parts=[{"text": "two"}, {"data": {"sku": "A-1", "quantity": 2}}]), 200, -32602),
        ("bob:user", build_call(metadata={"skill": "chat.reply"}), 200, -32602),
        ("bob:user", build_call(contextId="c" * 5_000), 200, -32602),
        ("bob:user", build_call(parts=[{"raw": "aGk="}]), 200, -32005),
        ("bob:user", build_call(taskId="absent"), 200, -32001),
    ]
    async with serve_chat(authenticate=authenticate) as (system, url), create_http_client(url) as http:
        for token, body, status_code, error_code in cases:
            headers = {"A2A-Version": "1.0", "Authorization": f"Bearer {token}"}
            response = await http.post("/a2a", headers=headers, **body)
            assert (response.status_code, response.json()["error"]["code"]) == (status_code, error_code), body
        assert await system.runs() == []
