"""The gateway's MCP endpoint, through the official client over a loopback socket."""

import asyncio
import contextlib
from decimal import Decimal
from typing import Any, Literal

import httpx
import httpx2
import pytest
from mcp import Client, MCPError, Method, types
from mcp.client.extension import ClientExtension, ResultClaim
from mcp.client.streamable_http import streamable_http_client
from pydantic import Field

from raybus import Agent, App, Context, Human, Limits, Message, on, testing
from raybus.web import Principal, gateway, listen
from raybus.web.protocols.mcp import tool_calls
from tests.support.polling import wait_until

TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
WORDS = ["Your ", "parcel ", "left ", "Zürich ", "on\n", "Monday. ", "📦"] * 10


class ParcelQuestion(Message):
    """Ask where a parcel is."""

    text: str


class RefundClaim(Message):
    amounts: list[int]


class RefundReview(Message):
    amount: int


class RefundDecision(Message):
    approved: bool
    urgency: Literal["low", "high"] = "low"
    limit: int | None = Field(default=None, ge=0)
    fee: Decimal = Decimal(0)
    tags: list[str] = []


class Dispute(Message):
    subject: str
    related: "list[Dispute]" = []


class DisputeReview(Message):
    subject: str


class Settlement(Message):
    amount: int


class Dismissal(Message):
    reason: str


class CarrierLookup(Message):
    carrier: str


class DeskReply(Message):
    text: str


class Receipt(Message):
    decisions: list[RefundDecision]


class ParcelDesk(Agent):
    def __init__(self, release):
        self.release = release

    @on
    async def answer_question(self, question: ParcelQuestion, ctx: Context) -> DeskReply:
        if question.text == "fail":
            raise KeyError("secret-password")
        if question.text == "revise":
            ctx.stream("A draft.")
            ctx.retract()
            ctx.stream(CarrierLookup(carrier="DHL"))
        for word in WORDS:
            ctx.stream(word)
            await asyncio.sleep(0)
        if question.text == "block":
            await self.release.wait()
        return DeskReply(text="".join(WORDS))

    @on
    async def refund_claim(self, claim: RefundClaim, ctx: Context) -> Receipt:
        ctx.stream("Checking. ")
        reviews = (ctx.ask(RefundReview(amount=amount), RefundDecision) for amount in claim.amounts)
        decisions = await asyncio.gather(*reviews)
        ctx.stream("Done.")
        return Receipt(decisions=decisions)

    @on
    async def resolve_dispute(self, dispute: Dispute, ctx: Context) -> DeskReply:
        return DeskReply(text=repr(await ctx.ask(DisputeReview(subject=dispute.subject), Settlement | Dismissal)))


TOOLS = [ParcelQuestion, RefundClaim, Dispute]
PRINCIPALS = {
    "ada": Principal("ada", topics=[ParcelQuestion, RefundClaim]),
    "bo": Principal("bo", topics=[ParcelQuestion, RefundClaim]),
    "lead": Principal("lead", role="approver", topics=TOOLS),
}


async def authenticate(request):
    return PRINCIPALS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


def build_app(release=None):
    return App(
        "parcels",
        ParcelDesk.bind(release or asyncio.Event()),
        Human(RefundReview, RefundDecision),
        Human(DisputeReview, Settlement | Dismissal, name="arbiter"),
        outputs=[DeskReply, Receipt],
        limits=Limits(max_bytes=10_000),
    )


@contextlib.asynccontextmanager
async def start_gateway(release=None, journal=None):
    async with (
        testing.start(build_app(release), journal=journal) as system,
        listen(system, port=0, authenticate=authenticate, mcp=TOOLS) as url,
    ):
        yield system, f"{url}/mcp"


@contextlib.asynccontextmanager
async def connect_client(url, user, **options):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {user}"}, trust_env=False, timeout=60) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


class TaskParams(types.RequestParams):
    task_id: str
    input_responses: dict[str, Any] | None = None


class TaskView(types.Result):
    task_id: str
    status: str
    ttl_ms: int | None
    status_message: str | None = None


class CreatedTask(TaskView):
    result_type: Literal["task"]


class DetailedTask(TaskView):
    input_requests: dict[str, types.ElicitRequest] | None = None
    result: types.CallToolResult | None = None


GET_TASK = Method("tasks/get", TaskParams, DetailedTask, name_param="taskId")
UPDATE_TASK = Method("tasks/update", TaskParams, types.EmptyResult, name_param="taskId")
CANCEL_TASK = Method("tasks/cancel", TaskParams, types.EmptyResult, name_param="taskId")


async def reject_callback(*_):
    raise AssertionError("The test handles tasks and forms itself.")


class TasksExtension(ClientExtension):
    identifier = TASKS_EXTENSION

    def claims(self):
        return [ResultClaim(result_type="task", model=CreatedTask, resolve=reject_callback)]


def connect_task_client(url, user):
    return connect_client(url, user, extensions=[TasksExtension()], elicitation_callback=reject_callback)


async def create_task(client, name, arguments):
    task = await client.session.call_tool(name, arguments, allow_claimed=True)
    assert isinstance(task, CreatedTask)
    return task.task_id


async def poll_task(client, task_id, is_expected):
    async with asyncio.timeout(60):
        while not is_expected(task := await client.request(GET_TASK, TaskParams(task_id=task_id))):
            await asyncio.sleep(0.01)
    return task


async def update_task(client, task_id, key, action="accept", **content):
    responses = {key: {"action": action, "content": content}}
    await client.request(UPDATE_TASK, TaskParams(task_id=task_id, input_responses=responses))


class ProgressLog(list):
    async def __call__(self, progress, total, message):
        self.append((progress, message))

    def get_text(self):
        return "".join(message or "" for _, message in self)


async def post_request(url, user, method, params, **capabilities):
    """Send one request of protocol version 2026-07-28 without the SDK's checks."""
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": capabilities,
    }
    headers = {
        "Authorization": f"Bearer {user}",
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": "2026-07-28",
        "Mcp-Method": method,
        "Mcp-Name": params.get("name") or params.get("taskId") or "",
    }
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params | {"_meta": meta | params.get("_meta", {})}}
    async with httpx.AsyncClient(trust_env=False, timeout=60, verify=False) as http:
        return await http.post(url, json=body, headers=headers)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_tool_call_streams_chunks_before_run_ends(mode):
    release, progress = asyncio.Event(), ProgressLog()
    async with start_gateway(release) as (_, url), connect_client(url, "ada", mode=mode) as client:
        question_tool, claim_tool = (await client.list_tools()).tools
        assert (question_tool.description, question_tool.input_schema["required"]) == (ParcelQuestion.__doc__, ["text"])
        assert claim_tool.name == RefundClaim.__topic__
        call = asyncio.create_task(client.call_tool(question_tool.name, {"text": "block"}, progress_callback=progress))
        await wait_until(lambda: progress.get_text() == "".join(WORDS))
        assert not call.done()
        release.set()
        result = await call
    assert [number for number, _ in progress] == list(range(1, len(progress) + 1))
    assert ([content.text for content in result.content], result.is_error) == (["".join(WORDS)], False)
    assert result.structured_content["output"] == {"text": "".join(WORDS)}


async def test_progress_metadata_has_retractions_and_typed_chunks():
    notifications = []

    async def record_message(message):
        notifications.append(message.params.meta["raybus/update"])

    async with start_gateway() as (_, url), connect_client(url, "ada", message_handler=record_message) as client:
        await client.call_tool(ParcelQuestion.__topic__, {"text": "revise"}, progress_callback=ProgressLog())
    updates = [(update["type"], update.get("payload")) for update in notifications]
    assert updates[:4] == [("text", None), ("retraction", None), ("data", {"carrier": "DHL"}), ("text", None)]
    assert len({update["stream"] for update in notifications}) == 1


async def test_task_with_approvals_outlives_restart_of_app_and_gateway(tmp_path):
    async with start_gateway(journal=tmp_path) as (_, url), connect_task_client(url, "lead") as client:
        task_id = await create_task(client, RefundClaim.__topic__, {"amounts": [30, 70]})
        before = await poll_task(client, task_id, lambda task: task.status == "input_required")
        keys = {request.params.message: key for key, request in before.input_requests.items()}
        first_key, second_key = (keys[f'{RefundReview.__topic__}: {{"amount": {amount}}}'] for amount in (30, 70))
        await update_task(client, task_id, second_key, "decline")
    async with start_gateway(journal=tmp_path) as (system, url), connect_task_client(url, "lead") as client:
        after = await poll_task(client, task_id, lambda task: task.status == "input_required")
        assert after.input_requests == {first_key: before.input_requests[first_key]}
        for invalid_content in ({"approved": "perhaps"}, {"approved": True, "tags": "[late"}, {}):
            with pytest.raises(MCPError, match=r"approved|tags") as error:
                await update_task(client, task_id, first_key, **invalid_content)
            assert error.value.code == types.INVALID_PARAMS
        with pytest.raises(MCPError, match="elicitation result"):
            await update_task(client, task_id, first_key, "approve")
        await update_task(client, task_id, second_key, "approve")  # An answered key is ignored.
        await update_task(client, task_id, first_key, approved=True, fee="0.10", tags='["late"]')
        task = await poll_task(client, task_id, lambda task: task.status == "completed")
        assert len(await system.runs()) == 1
    first, second = task.result.structured_content["output"]["decisions"]
    assert first == {"approved": True, "urgency": "low", "limit": None, "fee": "0.10", "tags": ["late"]}
    assert second["approved"] is False


async def test_client_without_tasks_answers_form_and_gets_each_chunk_once():
    forms, progress = [], ProgressLog()

    async def fill_form(_, params):
        forms.append(params.requested_schema)
        return types.ElicitResult(action="accept", content={"approved": True, "limit": 5})

    async with start_gateway() as (_, url), connect_client(url, "lead", elicitation_callback=fill_form) as client:
        result = await client.call_tool(RefundClaim.__topic__, {"amounts": [30]}, progress_callback=progress)
    assert (result.structured_content["output"]["decisions"][0]["limit"], progress.get_text()) == (5, "Checking. Done.")
    (form,) = forms
    assert form["required"] == ["approved"]
    assert {name: field["type"] for name, field in form["properties"].items()} == {
        "approved": "boolean",
        "urgency": "string",
        "limit": "integer",
        "fee": "string",
        "tags": "string",
    }
    assert (form["properties"]["urgency"]["enum"], form["properties"]["limit"]["minimum"]) == (["low", "high"], 0)


async def test_form_selects_one_of_several_answer_types():
    dismissal = {"answer": Dismissal.__topic__, f"{Dismissal.__topic__}.reason": "late"}
    responses = [
        types.ElicitResult(action="accept", content=dismissal | {f"{Settlement.__topic__}.amount": 0}),
        types.ElicitResult(action="decline"),
        types.ElicitResult(action="cancel"),
    ]

    async def fill_form(_, params):
        assert set(dismissal) < set(params.requested_schema["properties"])
        return responses.pop(0)

    async with start_gateway() as (system, url), connect_client(url, "lead", elicitation_callback=fill_form) as client:
        assert (await client.list_tools()).tools[2].input_schema["required"] == ["subject"]
        accepted, declined, dismissed = [await client.call_tool(Dispute.__topic__, {"subject": "x"}) for _ in range(3)]
        assert accepted.content[0].text == repr(Dismissal(reason="late"))
        assert (declined.is_error, declined.structured_content["status"]) == (True, "cancelled")
        assert dismissed.is_error and len(await system.requests()) == 1


async def test_answer_type_that_gateway_has_not_imported_is_entered_as_json(monkeypatch):
    async def fill_form(_, params):
        assert params.requested_schema["required"] == ["json"]
        return types.ElicitResult(action="accept", content={"json": '{"approved": true, "tags": ["late"]}'})

    monkeypatch.setattr("raybus.web.backend.Backend.get_message_type", lambda *_: None)
    async with start_gateway() as (_, url), connect_client(url, "lead", elicitation_callback=fill_form) as client:
        result = await client.call_tool(RefundClaim.__topic__, {"amounts": [30]})
    assert result.structured_content["output"]["decisions"][0]["tags"] == ["late"]


async def test_user_neither_sees_nor_answers_request_and_others_cannot_reach_task():
    async with (
        start_gateway() as (system, url),
        connect_task_client(url, "ada") as client,
        connect_task_client(url, "bo") as other_client,
    ):
        task_id = await create_task(client, RefundClaim.__topic__, {"amounts": [30]})
        task = await poll_task(client, task_id, lambda task: task.status_message)
        assert (task.status, task.input_requests) == ("working", None)
        (request,) = await system.requests()
        approval = {request.id: types.ElicitResult(action="accept", content={"approved": True})}
        with pytest.raises(MCPError, match="approver"):
            await update_task(client, task_id, request.id, approved=True)
        with pytest.raises(MCPError, match="approver"):
            await client.call_tool(RefundClaim.__topic__, request_state=f"0-0-0:{task_id}", input_responses=approval)
        for other_id in (task_id, request.run):
            for method in (GET_TASK, UPDATE_TASK, CANCEL_TASK):
                with pytest.raises(MCPError) as error:
                    await other_client.request(method, TaskParams(task_id=other_id, input_responses={}))
                assert (error.value.code, error.value.data) == (types.INVALID_PARAMS, {"status": 404})
            with pytest.raises(MCPError) as error:
                await other_client.call_tool(RefundClaim.__topic__, request_state=f"0-0-0:{other_id}")
            assert error.value.data == {"status": 404}
        await system.answer(request.id, RefundDecision(approved=False))
        task = await poll_task(client, task_id, lambda task: task.status == "completed")
        assert task.result.structured_content["output"]["decisions"][0]["approved"] is False


async def test_call_without_tasks_or_right_to_answer_waits_for_approver():
    async with start_gateway() as (system, url), connect_client(url, "ada", mode="legacy") as client:
        call = asyncio.create_task(client.call_tool(RefundClaim.__topic__, {"amounts": [30]}))
        await wait_until(system.requests)
        await system.answer((await system.requests())[0].id, RefundDecision(approved=True))
        assert (await call).structured_content["output"]["decisions"][0]["approved"] is True


async def test_slow_run_becomes_task_that_can_be_cancelled(monkeypatch):
    monkeypatch.setattr(tool_calls, "TASK_THRESHOLD_SECONDS", 0.01)
    async with start_gateway() as (_, url), connect_task_client(url, "ada") as client:
        task_id = await create_task(client, ParcelQuestion.__topic__, {"text": "block"})
        await client.request(CANCEL_TASK, TaskParams(task_id=task_id))
        task = await client.request(GET_TASK, TaskParams(task_id=task_id))
        assert (task.status, task.result) == ("cancelled", None)


async def test_closed_call_cancels_run_unless_it_has_run_id():
    release = asyncio.Event()
    async with start_gateway(release) as (system, url), connect_client(f"{url}?session=chat", "ada") as client:

        async def call_tool(**options):
            return await client.call_tool(ParcelQuestion.__topic__, {"text": "block"}, **options)

        async def list_statuses():
            return sorted([await run.status() for run in await system.runs()])

        async def has_cancelled_run():
            return "cancelled" in await list_statuses()

        for meta in ({"raybus/runId": "order-7", "raybus/session": "other"}, None):
            progress = ProgressLog()
            call = asyncio.create_task(call_tool(progress_callback=progress, meta=meta))
            await wait_until(progress.get_text)
            call.cancel()
        await wait_until(has_cancelled_run)
        release.set()
        result = (await call_tool(meta={"raybus/runId": "order-7", "raybus/session": "other"})).structured_content
        assert (result["id"], result["session"], await list_statuses()) == ("order-7", "other", ["cancelled", "done"])
        assert (await call_tool()).structured_content["session"] == "chat"


async def test_stopping_gateway_leaves_run_of_open_call_running(monkeypatch):
    monkeypatch.setattr("raybus.web.server._SHUTDOWN_GRACE_SECONDS", 0.05)
    async with testing.start(build_app()) as system:
        async with listen(system, port=0, mcp=TOOLS) as url:
            params = {"name": ParcelQuestion.__topic__, "arguments": {"text": "block"}}
            call = asyncio.create_task(post_request(f"{url}/mcp", "any", "tools/call", params))
            await wait_until(system.runs)
        assert (await call).json()["error"]["data"] == {"status": 503}
        assert [await run.status() for run in await system.runs()] == ["running"]


async def test_failed_run_is_tool_error_without_exception_text():
    async with start_gateway() as (_, url), connect_client(url, "ada") as client:
        result = await client.call_tool(ParcelQuestion.__topic__, {"text": "fail"})
    assert (result.is_error, result.content[0].text) == (True, "The run failed: error")
    assert "secret-password" not in result.model_dump_json()


async def test_malformed_or_unauthorized_request_gets_mcp_error_and_starts_nothing():
    call = {"name": ParcelQuestion.__topic__, "arguments": {"text": "Where is it?"}}
    cases = [
        ("", "nobody", "tools/call", call, 401, types.INVALID_REQUEST),
        ("", "ada", "tools/call", {"name": Dispute.__topic__, "arguments": {"subject": "x"}}, 200, -32602),
        ("", "lead", "tools/call", {"name": RefundDecision.__topic__, "arguments": {"approved": True}}, 200, -32602),
        ("", "ada", "tools/call", call | {"arguments": [1]}, 200, types.INVALID_PARAMS),
        ("", "ada", "tools/call", call | {"arguments": {"text": "x" * 20_000}}, 413, types.INVALID_PARAMS),
        ("", "ada", "tools/call", call | {"_meta": {"raybus/session": 7}}, 200, types.INVALID_PARAMS),
        ("", "ada", "tools/call", call | {"_meta": {"raybus/runId": ""}}, 200, types.INVALID_PARAMS),
        ("", "ada", "tools/call", call | {"requestState": "invalid"}, 200, types.INVALID_PARAMS),
        ("", "ada", "tools/call", call | {"inputResponses": {"a": {"action": "decline"}}}, 200, types.INVALID_PARAMS),
        ("?sesion=a", "ada", "tools/call", call, 422, types.INVALID_PARAMS),
        ("?session=", "ada", "tools/call", call, 422, types.INVALID_PARAMS),
        ("", "ada", "tasks/get", {"taskId": "x"}, 400, types.MISSING_REQUIRED_CLIENT_CAPABILITY),
        ("", "ada", "tasks/list", {}, 404, types.METHOD_NOT_FOUND),
    ]
    async with start_gateway() as (system, url):
        for query, user, method, params, *expected in cases:
            response = await post_request(url + query, user, method, params)
            assert [response.status_code, response.json()["error"]["code"]] == expected, (user, params)
        for arguments in ({}, {"text": 7}, {"text": "Where is it?", "txet": "x"}):
            result = (await post_request(url, "ada", "tools/call", call | {"arguments": arguments})).json()["result"]
            assert result["isError"] and ParcelQuestion.__name__ in result["content"][0]["text"]
        assert await system.runs() == []


async def test_gateway_without_lifespan_reports_parse_error():
    async with testing.start(build_app()) as system:
        transport = httpx.ASGITransport(gateway(system, mcp=ParcelQuestion))
        headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1", headers=headers) as http:
            assert (await http.post("/mcp", content=b'{"jsonrpc"')).json()["error"]["code"] == types.PARSE_ERROR
            assert (await http.get("/mcp")).json()["error"]["data"] == {"status": 405}
