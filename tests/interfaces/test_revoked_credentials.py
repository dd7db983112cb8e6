"""An open stream or long poll sends no more data once `authenticate` stops accepting its request."""

import asyncio
from contextlib import asynccontextmanager

import httpx
import pytest

from raybus import Agent, App, Context, Message, on, testing
from raybus.web import Principal, authorized_sender, listen
from tests.support.polling import wait_until


class Prompt(Message):
    text: str


class Reply(Message):
    text: str


def build_rpc_body(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


A2A_MESSAGE = {"messageId": "m1", "role": "ROLE_USER", "parts": [{"text": "hi"}]}
MCP_META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
    "progressToken": 1,
}
HEADERS = {
    "Accept": "application/json, text/event-stream",
    "A2A-Version": "1.0",
    "MCP-Protocol-Version": "2026-07-28",
    "Mcp-Method": "tools/call",
    "Mcp-Name": "prompt",
}
BODIES_BY_PATH = {
    "/runs/r1/events": None,
    "/a2a": build_rpc_body("SendStreamingMessage", message=A2A_MESSAGE),
    "/mcp": build_rpc_body("tools/call", name="prompt", arguments={"text": "hi"}, _meta=MCP_META),
    "/ag-ui": {"threadId": "t1", "runId": "r1", "messages": [{"id": "m1", "role": "user", "content": "hi"}]},
}
ADA = Principal("ada", "approver", topics=[Prompt])


@asynccontextmanager
async def start_gateway(monkeypatch):
    """Yield the system, a client, and a function that changes the client's principal and lets the run continue."""
    principals, is_changed = [ADA], asyncio.Event()

    class Assistant(Agent):
        @on
        async def reply(self, prompt: Prompt, ctx: Context) -> Reply:
            ctx.stream("public")
            await is_changed.wait()
            ctx.stream("confidential")
            return Reply(text="confidential")

    async def authenticate(request):
        return principals[-1]

    def change_principal(principal):
        principals.append(principal)
        monkeypatch.setattr(authorized_sender, "REAUTHENTICATION_SECONDS", 0)
        is_changed.set()

    async with (
        testing.start(App("assistant", Assistant, outputs=[Reply])) as system,
        listen(system, port=0, authenticate=authenticate, mcp=Prompt, a2a=Prompt, ag_ui=Prompt) as url,
        httpx.AsyncClient(base_url=url, headers=HEADERS, trust_env=False, verify=False, timeout=60) as http,
    ):
        yield system, http, change_principal


@pytest.mark.parametrize(
    ("path", "principal"),
    [
        *((path, None) for path in BODIES_BY_PATH),
        *(("/runs/r1/events", principal) for principal in (ADA, Principal("ada"), Principal("bob", "approver"))),
    ],
)
async def test_stream_ends_unless_its_principal_is_unchanged(monkeypatch, path, principal):
    async with start_gateway(monkeypatch) as (system, http, change_principal):
        if (body := BODIES_BY_PATH[path]) is None:
            await http.post("/topics/prompt", json={"text": "hi"}, headers={"Idempotency-Key": "r1"})
        text = ""
        async with http.stream("GET" if body is None else "POST", path, json=body) as response:
            async for part in response.aiter_text():
                text += part
                if "public" in text:
                    change_principal(principal)
        assert ("confidential" in text) == (principal is ADA)
        assert ("RUN_ERROR" in text) == (path == "/ag-ui")
        [run] = await system.runs()
        assert (await run.result()).status == "done"


async def test_long_poll_gets_403_instead_of_the_result(monkeypatch):
    async with start_gateway(monkeypatch) as (system, http, change_principal):
        request = asyncio.create_task(http.post("/topics/prompt?wait=60", json={"text": "hi"}))
        await wait_until(system.runs)
        change_principal(None)
        response = await request
        assert response.status_code == 403
        assert "no longer valid" in response.json()["detail"]
