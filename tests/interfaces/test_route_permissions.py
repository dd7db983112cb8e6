"""Tries every route and JSON-RPC method with every role, on the runs, the session and the request of the user alice."""

import contextlib
import json
from typing import Any, NamedTuple
from urllib.parse import quote

import pytest
from a2a.server.routes.jsonrpc_dispatcher import JSONRPC03Adapter, JsonRpcDispatcher
from fastapi.routing import iter_route_contexts

from raybus import testing
from raybus.web import gateway
from raybus.web.protocols.mcp.server import McpServer
from tests.apps.concierge import INTERNAL_TEXT, Inquiry, build_app
from tests.support.callers import OPERATOR_TOKEN, authenticate, create_client
from tests.support.polling import wait_until

PRIVATE_TEXT = "room 4417"
"""Occurs in each of alice's messages."""
PREFIX = "@user:alice:"
INQUIRY = {"text": "Is breakfast included?"}
APPROVAL = {"approved": True}


class Statuses(NamedTuple):
    """The expected status for each caller. The gateway's token must give that of `operator`."""

    anonymous: int
    owner: int
    other_user: int
    approver: int
    operator: int


class Case(NamedTuple):
    """A request. `{run}` stands for the id of alice's run `run`, and `{session}` and `{request}` for hers too."""

    url: str
    statuses: Statuses
    body: Any = None
    run: str = "done"
    headers: dict[str, str] | None = None


PUBLIC = Statuses(200, 200, 200, 200, 200)
AUTHENTICATED = Statuses(401, 200, 200, 200, 200)


UNSUPPORTED = Statuses(401, 501, 501, 501, 501)
PUSH_CONFIG = {"url": "http://127.0.0.1/notify"}
UNSUPPORTED_A2A_CALLS = {
    "CreateTaskPushNotificationConfig": {"taskId": "{run}", **PUSH_CONFIG},
    "GetTaskPushNotificationConfig": {"taskId": "{run}", "id": "c1"},
    "ListTaskPushNotificationConfigs": {"taskId": "{run}"},
    "DeleteTaskPushNotificationConfig": {"taskId": "{run}", "id": "c1"},
    "tasks/pushNotificationConfig/set": {"taskId": "{run}", "pushNotificationConfig": PUSH_CONFIG},
    "tasks/pushNotificationConfig/get": {"id": "{run}", "pushNotificationConfigId": "c1"},
    "tasks/pushNotificationConfig/list": {"id": "{run}"},
    "tasks/pushNotificationConfig/delete": {"id": "{run}", "pushNotificationConfigId": "c1"},
}


def allow_owner(status=200):
    return Statuses(401, status, 404, 404, status)


def allow_approver(status=200):
    return Statuses(401, 403, 403, status, status)


def allow_operator(status=200):
    return Statuses(401, 403, 403, 403, status)


def build_call(method, params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def build_mcp_case(method, statuses, params, run="done"):
    capabilities = {"elicitation": {"form": {}}, "extensions": {"io.modelcontextprotocol/tasks": {}}}
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": capabilities,
    }
    headers = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": "2026-07-28"}
    headers |= {"Mcp-Method": method, "Mcp-Name": params.get("name") or params.get("taskId", "")}
    return Case("/mcp?session={session}", statuses, build_call(method, {**params, "_meta": meta}), run, headers)


def build_legacy_mcp_case(method, params):
    return Case(
        "/mcp", AUTHENTICATED, build_call(method, params), headers={"Accept": "application/json, text/event-stream"}
    )


def build_a2a_case(method, statuses, params, run="done", url="/a2a"):
    return Case(url, statuses, build_call(method, params), run, {"A2A-Version": "0.3" if "/" in method else "1.0"})


def build_a2a_message(data, **fields):
    return {"message": {"messageId": "m1", "role": "ROLE_USER", "parts": [{"data": data}], **fields}}


def build_a2a_0_3_message(data, **fields):
    return {"message": {"messageId": "m1", "role": "user", "parts": [{"kind": "data", "data": data}], **fields}}


def build_ag_ui_case(statuses, **fields):
    body = {"threadId": "{session}", "runId": "r1", "messages": [], "tools": [], "context": [], **fields}
    return Case("/ag-ui", statuses, body)


# A key is a method and a path. For a route that has several operations, a third word names one.
CASES = {
    "GET /": Case("/", PUBLIC),
    "GET /console/{name}": Case("/console/main.js", PUBLIC),
    "GET /health": Case("/health", PUBLIC),
    "GET /me": Case("/me", AUTHENTICATED),
    "GET /topics": Case("/topics", AUTHENTICATED),
    "GET /openapi.json": Case("/openapi.json", AUTHENTICATED),
    "POST /topics/{topic}": Case("/topics/inquiry?wait=30&session={session}", AUTHENTICATED, INQUIRY),
    "POST /rpc": Case("/rpc?session={session}", AUTHENTICATED, build_call("inquiry", INQUIRY)),
    "GET /runs": Case("/runs?id={run}", AUTHENTICATED),
    "GET /runs/{id}": Case("/runs/{run}", allow_owner(), run="failed"),
    "GET /runs/{id}/result": Case("/runs/{run}/result", allow_owner(), run="failed"),
    "GET /runs/{id}/events": Case("/runs/{run}/events", allow_owner(), run="failed"),
    "POST /runs/{id}/cancel": Case("/runs/{run}/cancel", allow_owner(204), run="waiting"),
    "GET /requests": Case("/requests", allow_approver()),
    "GET /inbox": Case("/inbox", allow_approver()),
    "GET /requests/{id}": Case("/requests/{request}", allow_approver()),
    "POST /requests/{id:path}/answer": Case("/requests/{request}/answer", allow_approver(204), APPROVAL),
    "POST /runs/{id}/retry": Case("/runs/{run}/retry", allow_operator(204), run="failed"),
    "POST /runs/{id}/resolve-step": Case(
        "/runs/{run}/resolve-step", allow_operator(409), {"name": "charge", "rerun": True}, run="failed"
    ),
    "POST /runs/{id}/fork": Case("/runs/{run}/fork", allow_operator(202), {"event": "{run}/1"}),
    "GET /runs/{id}/steps": Case("/runs/{run}/steps", allow_operator()),
    "GET /runs/{id}/turns/{turn}/state": Case("/runs/{run}/turns/{turn}/state", allow_operator()),
    "GET /dead-letters": Case("/dead-letters", allow_operator()),
    "GET /dead-letters/groups": Case("/dead-letters/groups", allow_operator()),
    "POST /dead-letters/retry": Case("/dead-letters/retry?run={run}", allow_operator(), run="failed"),
    "POST /dead-letters/discard": Case("/dead-letters/discard?run={run}", allow_operator(), run="failed"),
    "GET /sessions": Case("/sessions", allow_operator()),
    "GET /sessions/{id}": Case("/sessions/{session}", allow_operator()),
    "DELETE /sessions/{id}": Case("/sessions/{session}?cancel=true", allow_operator(204)),
    "GET /schedules": Case("/schedules", allow_operator()),
    "GET /usage": Case("/usage", allow_operator()),
    "GET /status": Case("/status", allow_operator()),
    "GET /metrics": Case("/metrics", allow_operator()),
    "POST /deploy": Case("/deploy", allow_operator(409)),
    "POST /deploy/check": Case("/deploy/check", allow_operator(409)),
    "POST /mcp initialize": build_legacy_mcp_case(
        "initialize",
        {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}},
    ),
    "POST /mcp ping": build_legacy_mcp_case("ping", {}),
    "POST /mcp server/discover": build_mcp_case("server/discover", AUTHENTICATED, {}),
    "POST /mcp tools/list": build_mcp_case("tools/list", AUTHENTICATED, {}),
    "POST /mcp tools/call": build_mcp_case("tools/call", AUTHENTICATED, {"name": "inquiry", "arguments": INQUIRY}),
    "POST /mcp tasks/get": build_mcp_case("tasks/get", allow_owner(), {"taskId": "{run}"}, "failed"),
    "POST /mcp tasks/cancel": build_mcp_case("tasks/cancel", allow_owner(), {"taskId": "{run}"}, "waiting"),
    "POST /mcp tasks/update": build_mcp_case(
        "tasks/update",
        Statuses(401, 403, 404, 404, 200),
        {"taskId": "{run}", "inputResponses": {"{request}": {"action": "accept", "content": APPROVAL}}},
        "waiting",
    ),
    "GET /.well-known/agent-card.json": Case("/.well-known/agent-card.json", PUBLIC),
    "POST /a2a SendMessage": build_a2a_case(
        "SendMessage", AUTHENTICATED, build_a2a_message(INQUIRY, contextId="{session}")
    ),
    "POST /a2a SendStreamingMessage": build_a2a_case(
        "SendStreamingMessage",
        Statuses(401, 403, 404, 404, 200),
        build_a2a_message(APPROVAL, taskId="{run}"),
        "waiting",
    ),
    "POST /a2a GetTask": build_a2a_case("GetTask", allow_owner(), {"id": "{run}"}, "failed"),
    "POST /a2a CancelTask": build_a2a_case("CancelTask", allow_owner(), {"id": "{run}"}, "waiting"),
    "POST /a2a SubscribeToTask": build_a2a_case("SubscribeToTask", allow_owner(409), {"id": "{run}"}),
    "POST /a2a/ ListTasks": build_a2a_case("ListTasks", AUTHENTICATED, {"includeArtifacts": True}, url="/a2a/"),
    "POST /a2a message/send": build_a2a_case(
        "message/send", AUTHENTICATED, build_a2a_0_3_message(INQUIRY, contextId="{session}")
    ),
    "POST /a2a message/stream": build_a2a_case(
        "message/stream", Statuses(401, 403, 404, 404, 200), build_a2a_0_3_message(APPROVAL, taskId="{run}"), "waiting"
    ),
    "POST /a2a tasks/get": build_a2a_case("tasks/get", allow_owner(), {"id": "{run}"}, "failed"),
    "POST /a2a tasks/cancel": build_a2a_case("tasks/cancel", allow_owner(), {"id": "{run}"}, "waiting"),
    "POST /a2a tasks/resubscribe": build_a2a_case("tasks/resubscribe", allow_owner(409), {"id": "{run}"}),
    **{
        f"POST /a2a {method}": build_a2a_case(method, UNSUPPORTED, params)
        for method, params in UNSUPPORTED_A2A_CALLS.items()
    },
    **{
        f"POST /a2a {method}": build_a2a_case(method, Statuses(401, 409, 409, 409, 409), {})
        for method in ("GetExtendedAgentCard", "agent/getAuthenticatedExtendedCard")
    },
    "POST /ag-ui message": build_ag_ui_case(
        AUTHENTICATED, messages=[{"id": "m1", "role": "user", "content": INQUIRY["text"]}]
    ),
    "POST /ag-ui resume": build_ag_ui_case(
        Statuses(401, 403, 403, 404, 200),
        resume=[{"interruptId": "{request}", "status": "resolved", "payload": APPROVAL}],
    ),
}
STATUSES_BY_A2A_CODE = {-32001: 404, -32003: 501, -32004: 409, -32600: 403}


@pytest.fixture(scope="module")
def asgi_app():
    """A gateway that starts a new system in each `lifespan`."""
    protocols = dict.fromkeys(("mcp", "a2a", "ag_ui"), Inquiry)
    return gateway(lambda: testing.start(build_app()), token=OPERATOR_TOKEN, authenticate=authenticate, **protocols)


@contextlib.asynccontextmanager
async def start_with_runs(asgi_app):
    """Start a system in which alice has three runs, and yield the ids of her request and of her first turn."""
    async with asgi_app.lifespan(), create_client(asgi_app, "alice") as http:
        for run_id, text, wait in (("done", "Towels", 30), ("failed", "A crash", 30), ("waiting", "A refund", 0)):
            url, headers = f"/topics/inquiry?session=stay&wait={wait}", {"Idempotency-Key": run_id}
            (await http.post(url, json={"text": f"{text} in {PRIVATE_TEXT}"}, headers=headers)).raise_for_status()
        (request,) = await wait_until(asgi_app.system.requests)
        report = await http.get(f"/runs/{PREFIX}done", headers={"Authorization": "Bearer dave"})
        yield {"request": request.id, "turn": str(report.json()["tree"][0]["id"])}


async def read_private_state(system):
    runs = [await run.get_summary() for run in await system.runs(session=f"{PREFIX}stay")]
    return runs, len(await system.dead_letters()), len(await system.requests())


def fill_ids(value, ids):
    if isinstance(value, dict):
        return {fill_ids(key, ids): fill_ids(item, ids) for key, item in value.items()}
    if isinstance(value, list):
        return [fill_ids(item, ids) for item in value]
    return value.format_map(ids) if isinstance(value, str) else value


async def send_request(asgi_app, route, token, prefix, ids):
    """Return the text of the response and its status, or for a JSON-RPC error the status that has its meaning."""
    case = CASES[route]
    ids = {**ids, "run": prefix + case.run, "session": f"{prefix}stay"}
    url = case.url.format_map({name: quote(value, safe="") for name, value in ids.items()})
    async with create_client(asgi_app, token) as http:
        body, headers = fill_ids(case.body, ids), fill_ids(case.headers, ids)
        response = await http.request(route.split()[0], url, json=body, headers=headers)
    if response.status_code == 200 and "jsonrpc" in (body or ()):
        last_message = json.loads(response.text.rpartition("data: ")[2])
        if error := last_message.get("error"):
            return response.text, STATUSES_BY_A2A_CODE.get(error["code"], error) if "a2a" in url else error["data"][
                "status"
            ]
    return response.text, response.status_code


def test_table_has_every_route(asgi_app):
    routes = {
        f"{method} {route.path}"
        for role in ("user", "approver", "operator")
        for route in iter_route_contexts(asgi_app._get_api(role).routes)
        for method in route.methods - {"HEAD"}
    }
    assert routes == {" ".join(key.split()[:2]) for key in CASES}


def test_table_has_every_json_rpc_method():
    def collect_methods(path):
        return {case.body["method"] for case in CASES.values() if case.url.startswith(path)}

    mcp_server = McpServer([Inquiry])._server
    assert collect_methods("/mcp") == {"initialize", *mcp_server._request_handlers, *mcp_server._notification_handlers}
    assert collect_methods("/a2a") == {*JsonRpcDispatcher.METHOD_TO_MODEL, *JSONRPC03Adapter.METHOD_TO_MODEL}


@pytest.mark.parametrize("route", CASES)
async def test_route_enforces_roles(asgi_app, route):
    statuses = CASES[route].statuses
    other_callers = {None: statuses.anonymous, "mallory": statuses.anonymous, "bob": statuses.other_user}
    entitled_callers = [("alice", "", statuses.owner), ("carol", PREFIX, statuses.approver)]
    entitled_callers += [(token, PREFIX, statuses.operator) for token in ("dave", OPERATOR_TOKEN)]

    async with contextlib.AsyncExitStack() as stack:
        ids = await stack.enter_async_context(start_with_runs(asgi_app))
        initial_state = await read_private_state(asgi_app.system)
        for token, expected_status in other_callers.items():
            for prefix in ("", PREFIX):
                text, status = await send_request(asgi_app, route, token, prefix, ids)
                assert status == expected_status, (token, prefix, text)
                assert PRIVATE_TEXT not in text and INTERNAL_TEXT not in text
        assert await read_private_state(asgi_app.system) == initial_state

        for token, prefix, expected_status in entitled_callers:
            text, status = await send_request(asgi_app, route, token, prefix, ids)
            assert status == expected_status, (token, text)
            if token in ("alice", "carol"):
                assert INTERNAL_TEXT not in text and "Traceback" not in text
            if token == "carol" and statuses.other_user == statuses.approver:
                assert PRIVATE_TEXT not in text
            if status >= 400:
                assert await read_private_state(asgi_app.system) == initial_state
            elif not route.startswith("GET") and token != OPERATOR_TOKEN:
                await stack.aclose()
                ids = await stack.enter_async_context(start_with_runs(asgi_app))
                initial_state = await read_private_state(asgi_app.system)
