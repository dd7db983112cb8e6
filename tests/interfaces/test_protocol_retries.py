"""What a client's repeated or late request does, in each protocol."""

from contextlib import aclosing, asynccontextmanager
from uuid import uuid4

import pytest
from pydantic import Field

from raybus import Agent, App, Context, Human, Limits, Message, on, testing
from raybus.model_calls.tool_messages import ToolApproval, ToolDecision
from raybus.web import Principal, gateway
from raybus.web.backend import Backend
from raybus.web.callers import Caller
from raybus.web.protocols.tasks import Task, TaskOutput, TextDelta
from tests.support.callers import create_client
from tests.support.polling import wait_until

APPROVAL = {"approved": True}


class Instruction(Message, topic="bank.instruction"):
    text: str
    reference: str = Field(default_factory=lambda: uuid4().hex)


class Statement(Message, topic="bank.statement"):
    text: str


class Teller(Agent):
    """Asks for the approval of a payment to each word after `pay`, one after another."""

    has_failed = False

    @on
    async def follow_instruction(self, instruction: Instruction, ctx: Context) -> Statement:
        command, *payees = instruction.text.split()
        ctx.stream("Checking. ")
        if command == "fail" and not self.has_failed:
            self.has_failed = True
            raise ConnectionError("The ledger is unavailable.")
        for payee in payees if command == "pay" else ():
            await ctx.ask(ToolApproval(id=payee, name="pay"), ToolDecision)
        return Statement(text="Done.")


def build_app():
    agents = Teller.options(retries=0), Human(ToolApproval, ToolDecision)
    return App("bank", *agents, outputs=[Statement], limits=Limits(max_bytes=10_000))


@asynccontextmanager
async def start_gateway(journal=None, authenticate=None, token=None):
    protocols = dict.fromkeys(("mcp", "a2a", "ag_ui"), Instruction)
    async with (
        testing.start(build_app(), journal=journal) as system,
        create_client(gateway(system, authenticate=authenticate, **protocols), token) as http,
    ):
        yield system, http


async def send_a2a_message(http, part, headers=None, **fields):
    message = {"messageId": uuid4().hex, "role": "ROLE_USER", "parts": [part], **fields}
    body = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
    return (await http.post("/a2a", json=body, headers={"A2A-Version": "1.0", **(headers or {})})).json()


async def call_mcp_tool(http, meta=None, **params):
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}},
        **(meta or {}),
    }
    headers = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": "2026-07-28"}
    headers |= {"Mcp-Method": "tools/call", "Mcp-Name": Instruction.__topic__}
    params = {"name": Instruction.__topic__, "_meta": meta, **params}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    return (await http.post("/mcp", json=body, headers=headers)).json()


async def run_ag_ui_agent(http, text, thread_id="payments", message_id="m1", history=(), **fields):
    messages = [*history, {"id": message_id, "role": "user", "content": text}]
    return await http.post("/ag-ui", json={"threadId": thread_id, "runId": "r1", "messages": messages, **fields})


async def list_open_payees(system):
    return [request.message.id for request in await wait_until(system.requests)]


async def test_repeated_a2a_answer_does_not_answer_the_next_request(tmp_path):
    async with start_gateway(tmp_path) as (_, http):
        task_id = (await send_a2a_message(http, {"text": "pay ada bob"}))["result"]["task"]["id"]
        first_response = await send_a2a_message(http, {"data": APPROVAL}, taskId=task_id, messageId="first")
    async with start_gateway(tmp_path) as (system, http):
        response = await send_a2a_message(http, {"data": APPROVAL}, taskId=task_id, messageId="first")
        assert response == first_response
        assert await list_open_payees(system) == ["bob"]
        fields = {"messageId": "second", "metadata": {"requestId": (await system.requests())[0].id}}
        for _ in range(2):
            response = await send_a2a_message(http, {"data": APPROVAL}, taskId=task_id, **fields)
            assert response["result"]["task"]["status"]["state"] == "TASK_STATE_COMPLETED"


@pytest.mark.parametrize("first_sender", ["console", "eve", "ada"])
async def test_a2a_answer_with_a_new_message_id_does_not_answer_the_next_request(first_sender):
    def authenticate(request):
        return Principal(request.headers["authorization"], role="operator")

    async with start_gateway(authenticate=authenticate, token="ada") as (system, http):
        task_id = (await send_a2a_message(http, {"text": "pay ada bob"}))["result"]["task"]["id"]
        if first_sender == "console":
            await system.answer((await system.requests())[0].id, ToolDecision(approved=True))
        else:
            await send_a2a_message(
                http, {"data": APPROVAL}, {"Authorization": f"Bearer {first_sender}"}, taskId=task_id
            )
        [request] = await wait_until(system.requests)
        response = await send_a2a_message(http, {"data": APPROVAL}, taskId=task_id)
        assert "metadata.requestId" in response["error"]["message"]
        assert await list_open_payees(system) == ["bob"]
        response = await send_a2a_message(http, {"data": APPROVAL}, taskId=task_id, metadata={"requestId": request.id})
        assert response["result"]["task"]["status"]["state"] == "TASK_STATE_COMPLETED"


async def test_repeated_mcp_answer_does_not_answer_the_next_request():
    async with start_gateway() as (system, http):
        result = (await call_mcp_tool(http, arguments={"text": "pay ada bob"}))["result"]
        responses = dict.fromkeys(result["inputRequests"], {"action": "accept", "content": APPROVAL})  # noqa: RUF024
        for _ in range(2):
            response = await call_mcp_tool(http, requestState=result["requestState"], inputResponses=responses)
            assert response["result"]["resultType"] == "input_required"
            assert await list_open_payees(system) == ["bob"]


async def test_repeated_ag_ui_answer_does_not_answer_the_next_request():
    async with start_gateway() as (system, http):
        await run_ag_ui_agent(http, "pay ada bob")
        resume = [{"interruptId": (await system.requests())[0].id, "status": "resolved", "payload": APPROVAL}]
        for run_id in ("r1", "r1", "r2"):
            assert (
                '"toolCallId":"bob"' in (await run_ag_ui_agent(http, "pay ada bob", resume=resume, runId=run_id)).text
            )
            assert await list_open_payees(system) == ["bob"]


@pytest.mark.parametrize("protocol", ["http", "mcp", "a2a", "ag_ui"])
async def test_repeated_message_with_a_generated_default_gets_its_run(protocol):
    async def send_text(text):
        key = {"Idempotency-Key": "order-7"}
        if protocol == "http":
            return (await http.post("/topics/bank.instruction?wait=30", json={"text": text}, headers=key)).text
        if protocol == "mcp":
            return str(await call_mcp_tool(http, {"raybus/runId": "order-7"}, arguments={"text": text}))
        if protocol == "a2a":
            return str(await send_a2a_message(http, {"text": text}, key))
        return (await run_ag_ui_agent(http, text)).text

    async with start_gateway() as (system, http):
        for _ in range(2):
            assert "Done." in await send_text("balance")
        assert "exists with another" in await send_text("statement")
        assert len(await system.runs()) == 1


async def test_ag_ui_ids_with_a_separator_name_different_runs():
    async with start_gateway() as (system, http):
        for thread_id, message_id in (("user:1", "2"), ("user", "1:2"), ("user", "1%3A2")):
            assert (await run_ag_ui_agent(http, "balance", thread_id, message_id)).status_code == 200
        assert [run.session for run in await system.runs()] == ["user:1", "user", "user"]


async def test_ag_ui_history_does_not_count_towards_max_bytes():
    history = [{"id": f"h{index}", "role": "assistant", "content": "Your balance. " * 100} for index in range(20)]
    async with start_gateway() as (system, http):
        assert (await run_ag_ui_agent(http, "balance " * 2_000)).status_code == 413
        assert "Done." in (await run_ag_ui_agent(http, "balance", history=history)).text
        assert len(await system.runs()) == 1


async def test_follow_ends_with_a_result_if_the_run_is_retried_meanwhile():
    async with testing.start(build_app()) as system:
        run = await system.publish(Instruction(text="fail"))
        await run.result(check=False)
        task = await Task.load(Caller(Backend(system)), run.id)
        async with aclosing(task.follow()) as updates:
            assert isinstance(await anext(updates), TextDelta)
            await run.retry()
            *other_updates, status = [update async for update in updates]
        assert status.state == "completed"
        assert TaskOutput(0, "bank.statement", {"text": "Done."}) in other_updates


@pytest.mark.parametrize(("path", "error_key"), [("/mcp", "error"), ("/a2a", "error"), ("/ag-ui", "code")])
async def test_wrong_method_gets_the_protocols_error(path, error_key):
    async with start_gateway() as (_, http):
        for method in ("GET", "PUT"):
            response = await http.request(method, path)
            assert (response.status_code, response.headers["allow"]) == (405, "POST")
            assert error_key in response.json()


@pytest.mark.parametrize("role", ["user", "operator"])
async def test_repeated_first_a2a_message_returns_its_task(role):
    async def start_task(user="ada", text="balance", **fields):
        fields = {"messageId": "m1", **fields}
        return (await send_a2a_message(http, {"text": text}, {"User": user}, **fields))["result"]["task"]

    def authenticate(request):
        return Principal(request.headers["user"], role, topics=[Instruction])

    async with start_gateway(authenticate=authenticate) as (system, http):
        assert await start_task() == await start_task()
        assert len(await system.runs()) == 1
        for difference in ({"user": "bob"}, {"text": "statement"}, {"messageId": "m2"}, {"contextId": "other"}):
            await start_task(**difference)
        assert len(await system.runs()) == 5
