"""What a user, an approver and an operator can do and read through the gateway."""

import asyncio
import contextlib
import logging
import threading
from urllib.parse import quote

import pytest
from fastapi import FastAPI, HTTPException
from starlette.middleware.cors import CORSMiddleware

from raybus import Agent, App, Budget, Context, on, testing
from raybus.web import Principal, gateway
from tests.apps.concierge import INTERNAL_TEXT, Inquiry, build_app
from tests.support.callers import OPERATOR_TOKEN, authenticate, create_client
from tests.support.polling import wait_until

ORIGIN = "https://chat.example"


@contextlib.asynccontextmanager
async def start_gateway(*tokens, app=None, authenticate=authenticate, **options):
    """Yield the system and a client for each of `tokens`."""
    async with testing.start(app or build_app()) as system, contextlib.AsyncExitStack() as stack:
        asgi_app = gateway(system, authenticate=authenticate, **options)
        yield system, *[await stack.enter_async_context(create_client(asgi_app, token)) for token in tokens]


async def publish_inquiry(http, text, key=None, **parameters):
    headers = {} if key is None else {"Idempotency-Key": key}
    return await http.post("/topics/inquiry", params={"wait": 30, **parameters}, json={"text": text}, headers=headers)


async def call_method(http, method, params, **parameters):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return (await http.post("/rpc", params=parameters, json=body)).json()


async def test_users_have_separate_sessions_and_idempotency_keys():
    async with start_gateway("alice", "bob") as (system, alice, bob):
        for http, text in ((alice, "towels"), (bob, "taxi"), (alice, "towels")):
            result = (await publish_inquiry(http, text, key="first", session="stay")).json()
            assert (result["id"], result["session"], result["output"]["history"]) == ("first", "stay", [text])
        conflict = await publish_inquiry(alice, "soap", key="first", session="stay")
        assert conflict.status_code == 409 and "@user" not in conflict.text
        assert [session.name for session in await system.list_sessions()] == ["@user:alice:stay", "@user:bob:stay"]


@pytest.mark.parametrize("session", ["run:first", "run:@user:alice:first", "shared"])
async def test_user_cannot_join_an_anonymous_or_an_operator_session(session):
    async with start_gateway("alice", "bob") as (system, alice, bob):
        await publish_inquiry(alice, "towels", key="first")
        await system.run(Inquiry(text="audit"), session="shared")
        assert (await publish_inquiry(bob, "taxi", session=session)).json()["output"]["history"] == ["taxi"]


async def test_separator_in_a_name_does_not_merge_users():
    async with start_gateway(
        "a",
        "a:b",
        "a%3Ab",
        authenticate=lambda request: Principal(request.headers["authorization"][7:], topics="inquiry"),
    ) as (_, *clients):
        for http, name, session in zip(clients, ("a", "a:b", "a%3Ab"), ("b:c", "c", "c"), strict=True):
            output = (await publish_inquiry(http, name, session=session)).json()["output"]
            assert (output["history"], output["user"]) == ([name], name)


async def test_run_list_has_only_the_users_runs():
    async with start_gateway("alice", "bob") as (_, alice, bob):
        for index in range(3):
            await publish_inquiry(alice, "towels", key=f"Order-{index}")
            await publish_inquiry(bob, "taxi", key=f"@user:alice:Order-{index}")

        async def list_ids(**parameters):
            page = (await alice.get("/runs", params=parameters)).json()
            return [run["id"] for run in page["runs"]], page["next"]

        ids, cursor = await list_ids(limit=2)
        assert ids == ["Order-2", "Order-1"]
        assert await list_ids(limit=2, cursor=cursor) == (["Order-0"], None)
        assert await list_ids(search="order-1") == (["Order-1"], None)
        assert await list_ids(search="alice") == ([], None)


async def test_tenant_and_priority_are_the_principals():
    async with start_gateway("alice", "bob", "dave") as (system, alice, bob, dave):
        for parameters in ({"tenant": "acme"}, {"priority": 5}):
            assert (await publish_inquiry(alice, "towels", **parameters)).status_code == 403
            assert (await call_method(alice, "inquiry", {"text": "towels"}, **parameters))["error"]["code"] == -32005
        assert not await system.runs()
        responses = [await publish_inquiry(http, "taxi") for http in (alice, bob)]
        responses.append(await publish_inquiry(dave, "taxi", tenant="globex", priority=5))
        outputs = [response.json()["output"] for response in responses]
        identities = [(output["user"], output["tenant"]) for output in outputs]
        assert identities == [("alice", "@user:alice"), ("bob", "acme"), (None, "globex")]


async def test_user_does_not_share_the_budget_and_usage_of_a_tenant_with_their_name():
    class Spender(Agent):
        @on
        async def spend_tokens(self, inquiry: Inquiry, ctx: Context) -> None:
            ctx.spend(100)

    def authenticate_name(request):
        name = request.headers["authorization"].removeprefix("Bearer ")
        return Principal(name, tenant="acme" if name == "bob" else None, topics=[Inquiry])

    app = App("hotel", Spender, budget=Budget(max_tokens=100))
    async with start_gateway("acme", "bob", app=app, authenticate=authenticate_name) as (system, namesake, member):
        results = [(await publish_inquiry(http, "taxi")).json() for http in (namesake, namesake, member)]
        assert [result["errors"] for result in results] == [[], [{"reason": "budget"}], []]
        assert [(await system.get_usage(tenant)).total_tokens for tenant in ("@user:acme", "acme")] == [100, 100]
        assert (await publish_inquiry(namesake, "taxi", tenant="acme")).status_code == 403


async def test_if_busy_affects_only_the_users_own_session():
    async with start_gateway("alice", "bob") as (system, alice, bob):
        await publish_inquiry(alice, "a refund", key="claim", session="stay", wait=0)
        await wait_until(system.requests)
        assert (await publish_inquiry(bob, "taxi", session="stay", if_busy="interrupt")).status_code == 200
        assert (await publish_inquiry(alice, "towels", session="stay", if_busy="replace")).status_code == 422
        assert (await publish_inquiry(alice, "towels", session="stay", if_busy="reject")).status_code == 429
        assert (await alice.get("/runs/claim")).json()["status"] == "waiting"
        assert "result" in await call_method(alice, "inquiry", {"text": "towels"}, session="stay", if_busy="interrupt")
        assert (await alice.get("/runs/claim")).json()["status"] == "cancelled"


async def test_internal_topics_are_indistinguishable_from_absent_ones():
    async with start_gateway("alice") as (system, alice):
        for topic in ("completion", "completions", "refund_decision"):
            response = await alice.post(f"/topics/{topic}", json={"prompt": "Answer: hi"})
            assert response.status_code == 403 and response.text.count("_") == topic.count("_")
            assert (await call_method(alice, topic, {"prompt": "Answer: hi"}))["error"]["code"] == -32005
        assert not await system.runs()
        assert list((await alice.get("/topics")).json()) == ["inquiry"]
        document = await alice.get("/openapi.json")
        assert "/topics/inquiry" in document.json()["paths"] and "/status" not in document.json()["paths"]
        assert "completion" not in document.text.lower() and "refund" not in document.text.lower()


async def test_wildcard_topics_do_not_allow_a_forged_answer():
    async with start_gateway("alice", authenticate=lambda _: Principal("alice", topics="#")) as (system, alice):
        assert (await alice.post("/topics/refund_decision", json={"approved": True})).status_code == 403
        assert not await system.runs()


async def test_approver_is_recorded_with_the_answer():
    async with start_gateway("alice", "carol") as (system, alice, carol):
        await publish_inquiry(alice, "a refund", key="claim", wait=0)
        await wait_until(system.requests)
        (request,) = (await carol.get("/requests")).json()
        path = f"/requests/{quote(request['id'], safe='')}"
        assert (await carol.post(f"{path}/answer?by=dave", json={"approved": True})).status_code == 204
        assert (await carol.get(path)).json()["answer"]["by"] == "carol"
        assert (await alice.get("/runs/claim/result?wait=30")).json()["output"]["text"] == "approved"


async def test_approver_role_on_a_protocols_path_answers_only_own_requests():
    def authenticate_chat(request):
        role = "approver" if request.scope["path"] == "/ag-ui" else "user"
        return Principal(request.headers["authorization"].removeprefix("Bearer "), role, topics=[Inquiry])

    async with start_gateway("alice", "bob", authenticate=authenticate_chat, ag_ui=Inquiry) as (system, alice, bob):
        await publish_inquiry(alice, "a refund", key="claim", session="stay", wait=0)
        [request] = await wait_until(system.requests)
        resume = [{"interruptId": request.id, "status": "resolved", "payload": {"approved": True}}]
        body = {"threadId": "stay", "runId": "r1", "messages": [], "resume": resume}
        assert (await bob.get("/requests")).status_code == 403
        assert (await bob.post("/ag-ui", json=body)).status_code == 404
        assert len(await system.requests()) == 1
        assert (await alice.post("/ag-ui", json=body)).status_code == 200
        assert (await alice.get("/runs/claim/result")).json()["output"]["text"] == "approved"


async def test_concurrent_streams_are_not_shared_between_callers():
    async with start_gateway("alice", "bob", "dave") as (system, alice, bob, dave):
        for http, text in ((alice, "a refund for towels"), (bob, "a refund for the taxi")):
            await publish_inquiry(http, text, key="claim", wait=0)
        paths = {dave: "/runs/@user:alice:claim/events", alice: "/runs/claim/events", bob: "/runs/claim/events"}
        responses = asyncio.gather(*(http.get(path) for http, path in paths.items()))
        for _ in range(2):
            request, *_ = await wait_until(system.requests)
            await dave.post(f"/requests/{request.id}/answer", json={"approved": False})
        operator_text, alice_text, bob_text = (response.text for response in await responses)
        assert INTERNAL_TEXT in operator_text
        assert "A refund for towels" in alice_text and "taxi" not in alice_text and "towels" not in bob_text
        event_names = [line for line in alice_text.splitlines() if line.startswith("event:")]
        assert event_names == ["event: chunk", "event: event", "event: end"]
        for hidden_text in (INTERNAL_TEXT, "concierge", "drafter", "refund_", "@user"):
            assert hidden_text not in alice_text


async def test_failure_shows_a_user_only_its_reason():
    async with start_gateway("alice", app=build_app(outputs=["response", "error.#"])) as (_, alice):
        response = await publish_inquiry(alice, "a crash", key="first")
        assert (response.json()["status"], response.json()["errors"]) == ("failed", [{"reason": "error"}])
        texts = [response.text, str(await call_method(alice, "inquiry", {"text": "a crash"}))]
        texts += [(await alice.get(f"/runs/first{suffix}")).text for suffix in ("", "/result", "/events")]
        for text in texts:
            assert "failed" in text and INTERNAL_TEXT not in text and "RuntimeError" not in text


async def test_token_is_an_operator_beside_authenticate():
    async with start_gateway(OPERATOR_TOKEN, "bob", token=OPERATOR_TOKEN) as (_, operator, bob):
        assert (await operator.get("/me")).json()["role"] == "operator"
        expected_principal = {"name": "bob", "role": "user", "tenant": "acme", "topics": ["inquiry"]}
        assert (await bob.get("/me")).json() == expected_principal


async def test_failing_authenticate_denies_the_request(caplog):
    def authenticate_in_thread(request):
        assert threading.current_thread() is not threading.main_thread()
        token = request.headers["authorization"].removeprefix("Bearer ")
        if token == "expired":
            raise HTTPException(401, "Sign in again.", {"WWW-Authenticate": 'Bearer error="invalid_token"'})
        return {"truthy": True}[token]

    tokens = "expired", "truthy", "unknown"
    async with start_gateway(*tokens, authenticate=authenticate_in_thread) as (system, expired, *other_clients):
        response = await publish_inquiry(expired, "towels")
        assert (response.status_code, response.json()["detail"]) == (401, "Sign in again.")
        assert "invalid_token" in response.headers["www-authenticate"]
        with caplog.at_level(logging.ERROR, "raybus"):
            for http in other_clients:
                response = await publish_inquiry(http, "towels")
                assert response.status_code == 500 and "unknown" not in response.text
        assert "must return a Principal or None, got bool" in caplog.text and "KeyError" in caplog.text
        assert not await system.runs()


@pytest.mark.parametrize(
    ("arguments", "parameter"),
    [
        ({"name": ""}, "name"),
        ({"name": "x" * 257}, "name"),
        ({"role": "admin"}, "role"),
        ({"tenant": ""}, "tenant"),
        ({"tenant": "@user:bob"}, "tenant"),
    ],
)
def test_invalid_principal_names_the_parameter(arguments, parameter):
    with pytest.raises(ValueError, match=parameter):
        Principal(**{"name": "alice", **arguments})


async def test_only_allowed_origins_get_cors_headers():
    preflight_headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    async with start_gateway(None, "alice", origins=[ORIGIN]) as (system, anonymous, alice):
        response = await anonymous.options("/topics/inquiry", headers={"Origin": ORIGIN, **preflight_headers})
        assert (response.status_code, response.headers["access-control-allow-headers"]) == (200, "authorization")
        for http, expected_status in ((anonymous, 401), (alice, 202)):
            response = await http.post("/topics/inquiry", json={"text": "towels"}, headers={"Origin": ORIGIN})
            assert (response.status_code, response.headers["access-control-allow-origin"]) == (expected_status, ORIGIN)
        assert "Location" in response.headers["access-control-expose-headers"]

        async with create_client(gateway(system, authenticate=authenticate), "alice") as default_client:
            for http, origin in ((alice, "https://other.example"), (default_client, ORIGIN)):
                response = await http.get("/runs", headers={"Origin": origin})
                assert response.status_code == 403 and "access-control-allow-origin" not in response.headers


async def test_host_apps_cors_middleware_does_not_duplicate_headers():
    async with testing.start(build_app()) as system:
        api = FastAPI()
        api.add_middleware(CORSMiddleware, allow_origins=[ORIGIN])
        api.mount("/agents", gateway(system, origins=[ORIGIN]))
        async with create_client(api) as http:
            response = await http.get("/agents/runs", headers={"Origin": ORIGIN})
        assert response.headers.get_list("access-control-allow-origin") == [ORIGIN]
