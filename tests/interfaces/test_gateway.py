import asyncio
import contextlib
import json
import math
import subprocess
import sys
from urllib.parse import quote

import httpx
import pytest
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families

from raybus import Agent, App, Context, Human, Limits, Message, RaybusError, on, testing
from raybus.graph import END, Graph
from raybus.web import gateway, listen
from tests.apps.help_desk import Approval, Decision, Reply, Ticket, build_app
from tests.support.polling import wait_until

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"


class EchoAgent(Agent):
    @on
    async def echo_ticket(self, ticket: Ticket) -> Reply:
        if ticket.text == "fail":
            raise KeyError("requested failure")
        if ticket.text == "hang":
            await asyncio.Event().wait()
        return Reply(text=ticket.text, extra=ticket.extra)


def build_echo_app(agent=EchoAgent, **options):
    return App("echo", agent, outputs=[Reply], **options)


def create_client(app, url="http://127.0.0.1", **options):
    """Return an HTTP client that calls the ASGI `app` in this process, without a socket."""
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=url, **options)


@contextlib.asynccontextmanager
async def start_asgi_gateway(app):
    async with testing.start(app) as system, create_client(gateway(system)) as http:
        yield system, http


@contextlib.asynccontextmanager
async def start_http_gateway(app):
    async with (
        testing.start(app) as system,
        listen(system, port=0) as url,
        httpx.AsyncClient(base_url=url, trust_env=False, timeout=30) as http,
    ):
        yield system, http


def parse_strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


async def iter_sse_frames(response):
    frame = {}
    async for line in response.aiter_lines():
        if line:
            name, _, value = line.partition(": ")
            frame[name] = value
        else:
            yield frame["id"], frame["event"], parse_strict_json(frame["data"])


async def test_publish_returns_result_or_run_location():
    async with start_asgi_gateway(build_echo_app()) as (_, http):
        response = await http.post("/topics/ticket?wait=30&session=s", json={"text": "hi"})
        assert (response.status_code, response.json()["session"], response.json()["output"]["text"]) == (200, "s", "hi")
        failed_result = (await http.post("/topics/ticket?wait=30", json={"text": "fail"})).json()
        assert (failed_result["status"], failed_result["errors"][0]["reason"]) == ("failed", "error")
        for wait in (0, 0.01):
            accepted = await http.post(f"/topics/ticket?wait={wait}", json={"text": "hang"})
            location = accepted.headers["location"]
            assert accepted.status_code == (await http.get(f"{location}/result")).status_code == 202
            assert (await http.post(f"{location}/retry")).status_code == 409
            assert (await http.post(f"{location}/cancel")).status_code == 204
            assert (await http.get(f"{location}/result")).json()["status"] == "cancelled"
        assert len((await http.get("/runs")).json()["runs"]) == 4


@pytest.mark.parametrize("key", ["order-1", "logs/a b/result", "50%2F?#"])
async def test_repeated_idempotency_key_starts_one_run(key):
    async with start_asgi_gateway(build_echo_app()) as (system, http):
        headers = {"Idempotency-Key": key}
        responses = [
            await http.post("/topics/ticket", json={"text": text}, headers=headers) for text in ("a", "a", "b")
        ]
        assert [response.status_code for response in responses] == [202, 202, 409]
        assert [run.id for run in await system.runs()] == [key]
        assert (await http.get(responses[0].headers["location"])).json()["id"] == key


async def test_full_mailbox_returns_429_until_drained():
    async with start_asgi_gateway(build_echo_app(EchoAgent.options(mailbox=2, concurrency=1))) as (system, http):
        responses = [await http.post("/topics/ticket", json={"text": "hang"}) for _ in range(8)]
        assert (responses[0].status_code, responses[-1].status_code) == (202, 429)
        assert responses[-1].headers["retry-after"]
        assert (await http.post("/topics/ticket?wait=30", json={"text": "hi"})).status_code == 429
        for run in await system.runs():
            await run.cancel()
        assert (await http.post("/topics/ticket?wait=30", json={"text": "hi"})).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "expected_status", "expected_text"),
    [
        ("/topics/tickets", b"{}", 404, "'ticket'"),
        ("/topics/error.ticket", b"{}", 404, "Nothing"),
        ("/topics/ticket", b'{"txt": "a"}', 422, "Ticket.txt"),
        ("/topics/ticket", b'{"text": 1}', 422, "Ticket.text"),
        ("/topics/ticket", b"", 422, "JSON"),
        ("/topics/ticket", b'{"text": "\xff"}', 422, "JSON"),
        ("/topics/ticket", b'{"text": "\\ud800"}', 422, "JSON"),
        ("/topics/ticket", b'{"text": "", "extra": ' + b"[" * 5000 + b"]" * 5000 + b"}", 422, "recursion"),
        ("/topics/ticket", b'{"text": "' + b"a" * 20_000 + b'"}', 413, "max_bytes=20,000"),
        ("/topics/ticket?wait=yes", b'{"text": ""}', 422, "seconds"),
        ("/topics/ticket?sesion=a", b'{"text": ""}', 422, "session"),
        ("/topics/ticket", b"text=hi", 422, '{"text": ...'),
        ("/ticket", b"{}", 404, "POST /topics/"),
        ("/runs", b"{}", 405, "not POST"),
        ("/runs/a/retry?max_hops=20", b"", 422, "no parameter 'max_hops'"),
        ("/requests/a/2/answer", b"[]", 422, "object"),
        ("/requests/a/2/answer", b"{}", 404, "no request"),
    ],
    ids=range(17),
)
async def test_invalid_request_returns_status_and_cause(path, body, expected_status, expected_text):
    async with start_asgi_gateway(build_echo_app(limits=Limits(max_bytes=20_000))) as (system, http):
        response = await http.post(path, content=body)
        assert (response.status_code, await system.runs()) == (expected_status, [])
        assert expected_text in response.json()["detail"]


@pytest.mark.parametrize(
    ("method", "path", "expected_text"),
    [
        ("POST", "/topics/ticket?session=", "session"),
        ("POST", "/topics/ticket?session=%00", "NUL"),
        ("POST", "/topics/events.a%20b", "'events.a b'"),
        ("POST", "/topics/events.*", "wildcard"),
        ("POST", "/requests/a/2/answer?topic=a%20b", "'a b'"),
        ("GET", "/runs?cursor=x", "cursor"),
        ("GET", "/runs?id=%00", "NUL"),
        ("GET", "/runs/" + "a" * 5000, "characters"),
    ],
    ids=range(8),
)
async def test_malformed_key_topic_or_cursor_returns_422(method, path, expected_text):
    async with start_asgi_gateway(App("echo", EchoAgent, outputs=[Reply, "events.>"])) as (_, http):
        response = await http.request(method, path, json={"text": ""})
    assert response.status_code == 422
    assert expected_text in response.json()["detail"]


async def test_internal_value_error_is_a_server_error(monkeypatch):
    async def raise_value_error(*args, **kwargs):
        raise ValueError("internal failure")

    async with testing.start(build_echo_app()) as system:
        monkeypatch.setattr(system, "publish_and_wait", raise_value_error)
        transport = httpx.ASGITransport(gateway(system), raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as http:
            assert (await http.post("/topics/ticket", json={"text": ""})).status_code == 500


async def test_json_rpc_reports_run_id_conflict():
    async with start_asgi_gateway(build_echo_app()) as (_, http):
        for text in ("first", "second"):
            call = {"jsonrpc": "2.0", "id": 1, "method": "ticket", "params": {"text": text}}
            response = await http.post("/rpc", json=call, headers={"Idempotency-Key": "key"})
    assert response.json()["error"]["code"] == -32003


async def test_unknown_query_parameter_is_rejected_except_on_health_check():
    async with start_asgi_gateway(build_echo_app()) as (_, http):
        assert "Did you mean 'status'?" in (await http.get("/runs?staus=failed")).json()["detail"]
        assert (await http.get("/health?probe=1")).status_code == 200


async def test_request_body_is_read_only_up_to_max_bytes():
    async def generate_endless_body():
        while True:
            yield b" " * 1000

    async with start_asgi_gateway(build_echo_app(limits=Limits(max_bytes=20_000))) as (_, http):
        assert (await http.post("/topics/ticket", content=generate_endless_body())).status_code == 413


async def test_responses_are_strict_json_and_request_bom_is_ignored():
    async with start_asgi_gateway(build_echo_app()) as (system, http):
        body = b'\xef\xbb\xbf\r\n{"text": "",\r\n"extra": [NaN, -Infinity]}\r\n\r\n'
        result = parse_strict_json((await http.post("/topics/ticket?wait=30", content=body)).text)
        run = parse_strict_json((await http.get(f"/runs/{result['id']}")).text)
        streamed = [data async for _, _, data in iter_sse_frames(await http.get(f"/runs/{result['id']}/events"))]
        assert math.isnan((await (await system.get(result["id"])).result()).output.extra[0])
    for payload in (result["output"], run["tree"][0]["payload"], streamed[0]["payload"], streamed[-1]["output"]):
        assert payload["extra"] == ["NaN", "-Infinity"]


async def test_human_request_accepts_one_answer_of_allowed_type():
    app = App("ask", Human(Approval, Decision | Reply), outputs=[Decision, Reply])
    async with start_asgi_gateway(app) as (_, http):
        await http.post("/topics/approval", json={"draft": "", "amount": 1}, headers={"Idempotency-Key": "a/b"})
        (request,) = (await http.get("/requests")).json()
        for request_id, query, body, expected_status in [
            (request["id"], "", {"approved": True}, 422),
            (request["id"], "?topic=decision", {"approved": "perhaps"}, 422),
            (request["id"], "?topic=approval", {"draft": "", "amount": 1}, 422),
            (quote(request["id"], safe=""), "?topic=decision", {"approved": True}, 204),
            (request["id"], "", {"approved": False}, 409),
        ]:
            assert (await http.post(f"/requests/{request_id}/answer{query}", json=body)).status_code == expected_status
        assert (await http.get("/runs/a%2Fb/result?wait=30")).json()["output"]["approved"] is True


async def test_graph_human_request_is_listed_and_answered_by_message_type():
    graph = Graph("review", Ticket)
    graph.add(lambda ticket: ticket, name="open", then="sign_off")
    graph.human("sign_off", then=END)
    async with start_asgi_gateway(App("review", graph, outputs=[Ticket])) as (system, http):
        location = (await http.post("/topics/ticket", json={"text": "draft"})).headers["location"]
        await system.settle()
        assert (await http.get("/status")).json()["entries"] == ["ticket"]
        (request,) = (await http.get("/requests?topic=ticket")).json()
        assert [ticket_request.id for ticket_request in await system.requests(Ticket)] == [request["id"]]
        assert (await http.get("/topics")).json()[request["answers"][0]]["required"] == ["text"]
        await http.post(f"/requests/{request['id']}/answer", json={"text": "final"})
        assert (await http.get(f"{location}/result?wait=30")).json()["output"]["text"] == "final"


async def test_resumed_stream_delivers_each_chunk_once_in_order():
    may_finish = asyncio.Event()

    class StreamingAgent(Agent):
        @on
        async def stream_chunks(self, ticket: Ticket, ctx: Context) -> Reply:
            for number in range(200):
                ctx.stream(f"{number}\n\ndata: \r")
            await may_finish.wait()
            return Reply(text="finished")

    async with start_http_gateway(build_echo_app(StreamingAgent)) as (_, http):
        location = (await http.post("/topics/ticket", json={"text": ""})).headers["location"] + "/events"
        received, headers = [], {}
        for disconnect_after_count in (37, 38, 150, None):
            async with (
                http.stream("GET", location, headers=headers) as response,
                contextlib.aclosing(iter_sse_frames(response)) as frames,
            ):
                async for id, name, data in frames:
                    headers = {"Last-Event-ID": id}
                    received.append(data["text"] if name == "chunk" else data.get("topic", name))
                    if len(received) == disconnect_after_count:
                        break
            if disconnect_after_count == 150:
                may_finish.set()
        assert received == ["ticket", *(f"{number}\n\ndata: \r" for number in range(200)), "reply", "end"]
        assert (await http.get(location, headers=headers)).status_code == 204
        assert (await http.get(location, headers={"Last-Event-ID": "7"})).status_code == 422


async def test_stream_resumes_after_broker_restart():
    class StreamingAgent(Agent):
        @on
        async def stream_chunks(self, ticket: Ticket, ctx: Context) -> Reply:
            ctx.stream("a")
            ctx.stream("b")
            if ctx.attempt == 1:
                await asyncio.Event().wait()
            return Reply(text="finished")

    async with start_http_gateway(build_echo_app(StreamingAgent)) as (system, http):
        location = (await http.post("/topics/ticket", json={"text": ""})).headers["location"] + "/events"
        async with http.stream("GET", location) as response, contextlib.aclosing(iter_sse_frames(response)) as frames:
            last_event_id, _, _ = [await anext(frames) for _ in range(3)][-1]
        await system.crash("broker")
        remaining_frames = [
            frame async for frame in iter_sse_frames(await http.get(location, headers={"Last-Event-ID": last_event_id}))
        ]
    assert [name for _, name, _ in remaining_frames] == ["chunk", "chunk", "event", "end"]
    assert [(data["text"], data["attempt"]) for _, _, data in remaining_frames[:2]] == [("a", 2), ("b", 2)]


async def test_shutdown_ends_open_requests_and_keeps_runs(caplog):
    async with testing.start(build_echo_app()) as system, httpx.AsyncClient(trust_env=False, timeout=30) as http:
        async with listen(system, port=0) as url:
            publish_task = asyncio.create_task(http.post(f"{url}/topics/ticket?wait=600", json={"text": "hang"}))
            (run,) = await wait_until(system.runs)
            stream = await http.send(http.build_request("GET", f"{url}/runs/{run.id}/events"), stream=True)
        assert (await publish_task).status_code == 503
        assert b"event: end" not in await stream.aread()
        assert await run.status() == "running"
    assert not [record for record in caplog.records if record.name.startswith("uvicorn") and record.levelname != "INFO"]


async def test_request_that_arrives_during_shutdown_is_cancelled_too():
    async with testing.start(build_echo_app()) as system, create_client(asgi_app := gateway(system)) as http:
        asgi_app.cancel_requests_after(0)
        assert (await http.post("/topics/ticket?wait=30", json={"text": "hang"})).status_code == 503


async def test_json_rpc_publishes_on_method_topic():
    def build_call(id, method="ticket", **params):
        return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}

    async with start_asgi_gateway(build_echo_app()) as (system, http):
        response = await http.post("/rpc", json=build_call(0, text="hi"))
        assert response.json() == {"jsonrpc": "2.0", "id": 0, "result": {"text": "hi", "extra": None}}
        notification = {"jsonrpc": "2.0", "method": "ticket", "params": {"text": "hang"}}
        assert (await http.post("/rpc", json=notification)).status_code == 204
        batch = [
            build_call(None, text="a"),
            notification,
            build_call(2, "other"),
            build_call(3),
            build_call(4, text="fail"),
            1,
            build_call(True),
        ]
        for _ in range(2):
            batch_response = (await http.post("/rpc", json=batch, headers={"Idempotency-Key": "k"})).json()
            assert [(entry["id"], entry.get("error", {}).get("code")) for entry in batch_response] == [
                (None, None), (2, -32601), (3, -32602), (4, -32000), (None, -32600), (None, -32600),
            ]  # fmt: skip
        assert len(await system.runs()) == 5
        timeout_error = (await http.post("/rpc?wait=0.01", json=build_call(1, text="hang"))).json()["error"]
        assert (timeout_error["code"], await (await system.get(timeout_error["data"]["id"])).status()) == (
            -32001,
            "running",
        )
        for body, expected_code in ((b"{", -32700), (b"[]", -32600), (b"[" * 100_000, -32700)):
            assert (await http.post("/rpc", content=body)).json()["error"]["code"] == expected_code


async def test_metrics_parse_as_prometheus_text():
    async with start_asgi_gateway(build_app()) as (system, http):
        await system.publish(Ticket(text="refund"))
        await system.settle()
        families = text_string_to_metric_families((await http.get("/metrics")).text)
    values = {
        (sample.name, sample.labels.get("agent")): sample.value for family in families for sample in family.samples
    }
    assert values["raybus_turns_total", "librarian"] == 2
    assert values["raybus_tokens_total", "writer"] == 800
    assert values["raybus_mailbox_depth", "manager"] == values["raybus_runs_waiting", None] == 1


async def test_run_joins_trace_from_traceparent_header():
    async with start_asgi_gateway(build_echo_app()) as (_, http):
        headers = {"traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01"}
        response = await http.post("/topics/ticket", json={"text": ""}, headers=headers)
        assert (await http.get(response.headers["location"])).json()["trace_id"] == TRACE_ID


@pytest.mark.parametrize(
    ("options", "headers", "expected_status"),
    [
        ({}, {"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({}, {"Host": "[::1]:1"}, 200),
        ({}, {"Host": "other.example"}, 403),
        ({}, {"Host": "localhost.other.example"}, 403),
        ({}, {"Origin": "http://other.example"}, 403),
        ({}, {"Origin": "http://127.0.0.1:3000"}, 403),
        ({}, {"Origin": "null"}, 403),
        ({"hosts": ["Own.example"]}, {"Host": "own.example", "Origin": "https://own.example"}, 200),
        ({"origins": ["https://ui.example"]}, {"Origin": "https://ui.example"}, 200),
        ({"token": "t"}, {}, 401),
        ({"token": "t"}, {"Authorization": "Bearer u"}, 401),
        ({"token": "t"}, {"Authorization": "bearer t"}, 200),
        ({"token": "t"}, {"Authorization": "Bearer t", "Host": "other.example"}, 403),
    ],
)
async def test_access_control_checks_host_origin_and_token(options, headers, expected_status):
    async with (
        testing.start(build_echo_app()) as system,
        create_client(gateway(system, **options), headers=headers) as http,
    ):
        assert (await http.post("/topics/ticket?wait=30", json={"text": ""})).status_code == expected_status
        assert (await http.get("/runs")).status_code == expected_status
        assert (await http.get("/health")).status_code == (403 if expected_status == 403 else 200)
        assert len(await system.runs()) == (expected_status == 200)


async def test_non_loopback_address_requires_token():
    async with testing.start(build_echo_app()) as system:
        for host, token in (("0.0.0.0", None), ("", None), ("127.0.0.1", "")):
            with pytest.raises(ValueError, match="token"):
                await listen(system, host, 0, token).__aenter__()
        # The transport makes no connection. It only reports this server address to the app.
        for options, expected_status in (({}, 403), ({"token": "t"}, 200), ({"guarded": True}, 200)):
            async with create_client(gateway(system, **options), "http://192.0.2.1") as http:
                response = await http.get("/runs", headers={"Host": "localhost", "Authorization": "Bearer t"})
                assert response.status_code == expected_status
        async with listen(system, port=0) as url:
            with pytest.raises(RaybusError, match="in use"):
                await listen(system, port=int(url.rpartition(":")[2])).__aenter__()


async def test_mounted_gateway_follows_host_app_lifespan():
    mounted_gateway = gateway(lambda: testing.start(build_echo_app()))
    api = FastAPI(lifespan=mounted_gateway.lifespan)
    api.mount("/agents", mounted_gateway)
    async with create_client(api) as http:
        assert "lifespan" in (await http.get("/agents/health")).json()["detail"]
        async with api.router.lifespan_context(api):
            response = await http.post("/agents/topics/ticket", json={"text": "hi"}, headers={"Idempotency-Key": "a/b"})
            assert (await http.get(response.headers["location"] + "/result?wait=30")).json()["output"]["text"] == "hi"
            assert (await http.get("/agents/openapi.json")).json()["servers"] == [{"url": "/agents"}]
            assert "default-src 'none'" in (await http.get("/agents/")).headers["content-security-policy"]
        assert (await http.get("/agents/health")).status_code == 503


@pytest.mark.parametrize("forwarded_prefix", ["", "/run"])
async def test_gateway_behind_proxy_reports_locations_under_root_path(forwarded_prefix):
    async with testing.start(build_echo_app()) as system, create_client(gateway(system, root_path="/run/")) as http:
        headers = {"Idempotency-Key": "a/b"}
        response = await http.post(f"{forwarded_prefix}/topics/ticket", json={"text": "hi"}, headers=headers)
        assert response.headers["location"] == "/run/runs/a%2Fb"
        assert (await http.get(f"{forwarded_prefix}/runs/a%2Fb/result?wait=30")).json()["output"]["text"] == "hi"
        assert (await http.get(f"{forwarded_prefix}/openapi.json")).json()["servers"] == [{"url": "/run"}]
        with pytest.raises(ValueError, match="root_path must be a URL path"):
            gateway(system, root_path="agents")


async def test_openapi_message_schemas_do_not_collide_with_gateway_schemas():
    class RunResultView(Message):
        score: float = math.inf

    async with start_asgi_gateway(App("names", outputs=[RunResultView])) as (_, http):
        document = parse_strict_json((await http.get("/openapi.json")).text)
    body = document["paths"]["/topics/run_result_view"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    schemas = document["components"]["schemas"]
    assert list(schemas[body["$ref"].rpartition("/")[2]]["properties"]) == ["score"]
    assert "status" in schemas["RunResultView"]["properties"]


async def test_openapi_omits_publish_operation_for_answer_only_topic():
    class TicketAgent(Agent):
        @on
        async def handle_ticket(self, ticket: Ticket, ctx: Context) -> None: ...

    async with start_asgi_gateway(App("echo", TicketAgent, Human(Approval, Decision))) as (_, http):
        paths = (await http.get("/openapi.json")).json()["paths"]
        assert ("/topics/ticket" in paths, "/topics/decision" in paths) == (True, False)


def test_missing_web_extra_error_includes_install_command():
    source = "import sys; sys.modules['fastapi'] = None; import raybus.web"
    assert (
        "pip install 'path/to/clone[web]'"
        in subprocess.run([sys.executable, "-c", source], capture_output=True, text=True).stderr
    )
