"""Tenant, priority and usage in model requests, reports, the command line, the gateway and metrics."""

import asyncio
import json
from decimal import Decimal

import pydantic_ai
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from raybus import Agent, App, Budget, Chunk, Context, Limits, Message, Price, llm, on, testing
from raybus.actors import label_limiter
from raybus.cli import main
from tests.interfaces.test_gateway import start_asgi_gateway
from tests.support.mock_llm_server import ErrorResponse, Reply, create_model, server  # noqa: F401


class Order(Message):
    model: str = "m"


class Shop(Agent):
    @on
    async def sell(self, order: Order, ctx: Context) -> None:
        ctx.spend(30, cost=0.25, model=order.model, output_tokens=10)


class Assistant(Agent):
    def __init__(self, url):
        self.agent, delegate = pydantic_ai.Agent(create_model(url)), pydantic_ai.Agent(create_model(url))

        @self.agent.tool_plain
        async def consult() -> str:
            return (await delegate.run("Advise.")).output

    @on
    async def answer(self, _: Order, ctx: Context) -> None:
        await llm.run(ctx, self.agent, "Hello", model_settings={"max_tokens": 500})


async def wait_for_text(run, text):
    async for item in run.stream():
        if isinstance(item, Chunk) and text in item.text:
            return


async def test_failed_delegated_and_lost_requests_count_and_replayed_ones_do_not(server):  # noqa: F811
    server.script += [ErrorResponse(500, {"Retry-After": "0"}), Reply(tool_calls=[("consult", {})]), "Advice."]
    server.script += [Reply("Half", interruption="hang"), "Done."]
    app = App("usage", Assistant.bind(server.url), prices={"openai:mock": Price(input=0, output=100)})
    async with testing.start(app) as system:
        run = await system.publish(Order())
        await wait_for_text(run, "Half")
        await system.crash("broker")
        usage = (await run.result()).usage
        assert usage == await system.get_usage()
    assert usage.request_count == len(server.requests) == 5
    assert (usage.output_tokens, usage.cost, [*usage.by_model]) == (30, Decimal("0.003"), ["mock"])
    assert usage.input_tokens > 60


async def test_cancelled_request_counts_its_estimate_and_forfeits_its_reservation(server):  # noqa: F811
    server.script += [Reply("Half", interruption="hang")]
    async with testing.start(App("usage", Assistant.bind(server.url), budget=Budget(max_tokens=1_000))) as system:
        run = await system.publish(Order())
        await wait_for_text(run, "Half")
        await run.cancel()
        result = await run.result(check=False)
        assert (result.usage.request_count, result.usage.total_tokens, result.usage.cost) == (1, result.tokens, None)
        assert [error.reason for error in (await system.run(Order(), check=False)).errors] == ["budget"]
        assert await system.get_usage() == result.usage


async def test_request_to_an_unpriced_model_is_not_sent_under_a_cost_limit(server):  # noqa: F811
    async with testing.start(App("usage", Assistant.bind(server.url), limits=Limits(max_cost=1))) as system:
        result = await system.run(Order(), check=False)
    assert "'mock' has no known price" in result.errors[0].detail
    assert (server.requests, result.usage.request_count) == ([], 0)


async def test_gateway_takes_tenant_and_priority_and_pages_usage():
    async with start_asgi_gateway(App("usage", Shop, shards=2)) as (_, http):
        for tenant, model in [("b", "m"), ("a", "m"), ("a", "n"), ("a", "m")]:
            response = await http.post(f"/topics/order?wait=5&tenant={tenant}&priority=-3", json={"model": model})
        assert response.json()["usage"]["by_model"]["m"]["cost"] == "0.25"
        report = (await http.get(f"/runs/{response.json()['id']}")).json()
        assert (report["tenant"], report["priority"], report["usage"]) == ("a", -3, response.json()["usage"])
        await http.post("/rpc?tenant=c", json={"jsonrpc": "2.0", "id": 1, "method": "order"})
        await http.post("/topics/order?wait=5", json={})

        first = (await http.get("/usage?limit=3")).json()
        second = (await http.get("/usage", params={"limit": 3, "cursor": first["next"]})).json()
        assert [(row["tenant"], row["model"], row["cost"]) for row in first["usage"] + second["usage"]] == [
            (None, "m", "0.25"), ("a", "m", "0.5"), ("a", "n", "0.25"), ("b", "m", "0.25"), ("c", "m", "0.25"),
        ]  # fmt: skip
        assert (first["total"]["cost"], second["total"], second["next"]) == ("1.5", None, None)
        assert (await http.get("/usage?tenant=b&since=2020-01-01T00:00:00Z")).json()["total"]["request_count"] == 1
        assert (await http.get("/usage?since=2999-01-01T00:00:00Z")).json()["usage"] == []

        assert (await http.get("/usage?cursor=nonsense")).status_code == 422
        for query in ("priority=high", "priority=1.5", "priority=9999999", "tenant="):
            response = await http.post(f"/topics/order?{query}", json={})
            assert response.status_code == 422
            assert query.partition("=")[0] in response.json()["detail"]
        parameters = (await http.get("/openapi.json")).json()["paths"]["/topics/order"]["post"]["parameters"]
        assert {"tenant", "priority"} <= {parameter["name"] for parameter in parameters}


async def test_metrics_have_a_bounded_number_of_tenants(monkeypatch):
    monkeypatch.setattr(label_limiter, "MAX_LABEL_VALUES", 2)
    async with start_asgi_gateway(App("usage", Shop)) as (system, http):
        for tenants in ("bcd", "ab"):
            for tenant in tenants:
                await system.run(Order(), tenant=tenant)
            families = text_string_to_metric_families((await http.get("/metrics")).text)
    (costs,) = (family for family in families if family.name == "raybus_cost_dollars")
    assert {sample.labels["tenant"]: sample.value for sample in costs.samples} == {"b": 0.5, "c": 0.25, "_other": 0.5}


def test_command_line_shows_usage_of_a_stopped_app(tmp_path):
    async def run_orders():
        async with testing.start(App("usage", Shop), journal=tmp_path) as system:
            await system.run(Order(), tenant="zenith")
            await system.run(Order(), tenant="acme", priority=2)

    def run_command(*arguments):
        return CliRunner().invoke(main, [*arguments, "--journal", str(tmp_path)])

    asyncio.run(run_orders())
    assert [line.split() for line in run_command("usage", "--since", "2h").stdout.splitlines()][1:] == [
        ["acme", "m", "1", "20", "10", "0", "$0.25"],
        ["zenith", "m", "1", "20", "10", "0", "$0.25"],
        ["(total)", "2", "40", "20", "0", "$0.5"],
    ]
    assert json.loads(run_command("usage", "--tenant", "acme", "--json").stdout)["total"]["cost"] == "0.25"
    assert "as in 24h" in run_command("usage", "--since", "lately").stderr
    assert "tenant acme, priority 2, cost $0.25" in run_command("show").stdout
