"""Steps, states and forks, through the command line and the gateway."""

import asyncio
import contextlib
import json
from decimal import Decimal

import httpx
from click.testing import CliRunner

from raybus import Agent, App, Context, Message, State, on, testing
from raybus.cli import app_discovery, main
from raybus.web import gateway


class Deposit(Message):
    amount: Decimal
    note: str = ""


class Balance(Message):
    total: Decimal


class Account(State):
    total: Decimal = Decimal(0)


def add_amount(total: Decimal, amount: Decimal, note: str) -> Decimal:
    return total + amount


class Teller(Agent):
    @on
    async def deposit(self, deposit: Deposit, account: Account, ctx: Context) -> Balance:
        account.total = await ctx.step("add", add_amount, account.total, deposit.amount, deposit.note)
        await ctx.step("audit", repr, deposit.note)
        return Balance(total=account.total)


@contextlib.asynccontextmanager
async def start_bank(journal=None):
    async with testing.start(App("bank", Teller, outputs=[Balance]), journal=journal) as system:
        await system.run(Deposit(amount=5), session="ada")
        await system.run(Deposit(amount=2, note="[red]rent\x1b[2J"), session="ada", id="a/b")
        yield system


async def invoke_cli(*arguments):
    return await asyncio.to_thread(CliRunner().invoke, main, arguments, catch_exceptions=False)


async def test_commands_fork_a_run_and_show_the_steps_of_a_stopped_app(monkeypatch, tmp_path):
    loop = asyncio.get_running_loop()
    async with start_bank(tmp_path) as system:
        with monkeypatch.context() as patch:
            patch.setattr(app_discovery, "open_app", lambda **_: contextlib.nullcontext(system))
            patch.setattr(asyncio, "run", lambda call: asyncio.run_coroutine_threadsafe(call, loop).result())
            result = await invoke_cli("fork", "a/b", "--message", '{"amount": 0.10000000000000000001}', "--wait")
            assert json.loads(result.stdout)["output"] == {"total": "5.10000000000000000001"}
            result = await invoke_cli("fork", "a/b", "--message", '{"amount": "many"}')
            assert (result.exit_code, "amount" in result.stderr) == (1, True)
            fork_id = (await invoke_cli("fork", "a/b", "a/b/1", "--step", "audit", "--id", "trial")).stdout.strip()
            assert fork_id == "trial"
            await system.settle()
    monkeypatch.setattr(app_discovery, "_list_running_apps", lambda _: asyncio.sleep(0, []))
    assert "forked at a/b/1" in (await invoke_cli("show", fork_id, "--journal", str(tmp_path))).stdout
    lines = (await invoke_cli("show", fork_id, "--steps", "--journal", str(tmp_path))).stdout.splitlines()
    assert lines[:4] == [
        f"teller  event {fork_id}/1, attempt 1",
        "  2.1 add  done  step, reused",
        '    arguments {"total": "5", "amount": "2", "note": "[red]rent\\u001b[2J"}',
        '    result "7"',
    ]
    page = json.loads((await invoke_cli("show", "a/b", "--steps", "--json", "--journal", str(tmp_path))).stdout)
    assert [step["name"] for step in page["steps"]] == ["add", "audit"]


async def test_operations_list_steps_read_states_and_fork():
    async with (
        start_bank() as system,
        httpx.AsyncClient(transport=httpx.ASGITransport(gateway(system)), base_url="http://127.0.0.1") as http,
    ):
        first_page = (await http.get("/runs/a%2Fb/steps?limit=1&clip=10")).json()
        last_page = (await http.get(f"/runs/a%2Fb/steps?cursor={first_page['next']}")).json()
        (step,) = first_page["steps"]
        assert (step["arguments"]["payload"], step["arguments"]["clipped"]) == ('{"total":"', True)
        assert ([step["name"] for step in last_page["steps"]], last_page["next"]) == (["audit"], None)
        state = (await http.get(f"/runs/a%2Fb/turns/{step['turn']}/state")).json()
        assert (state["before"]["payload"], state["after"]["payload"]) == ({"total": "5"}, {"total": "7"})
        for path, expected_status in [("a%2Fb/steps?cursor=x", 422), ("c/steps", 404), ("a%2Fb/turns/9/state", 404)]:
            assert (await http.get(f"/runs/{path}")).status_code == expected_status

        for body, expected_status in [
            ({"event": "a/b/9"}, 404),
            ({"event": step["event"], "message": {"amount": "many"}}, 422),
            ({"event": step["event"], "message": [1]}, 422),
            ({"event": step["event"], "session": "ada"}, 422),
            ({"event": step["event"], "session": ""}, 422),
            ({"evnet": step["event"]}, 422),
        ]:
            assert (await http.post("/runs/a%2Fb/fork", json=body)).status_code == expected_status, body
        for key, amount, expected_status in [("", 30, 422), ("k", 30, 202), ("k", 31, 409), ("k", 30, 202)]:
            body = {"event": step["event"], "message": {"amount": amount}}
            response = await http.post("/runs/a%2Fb/fork", json=body, headers={"Idempotency-Key": key})
            assert response.status_code == expected_status
        location = response.headers["Location"]
        assert (location, len(await system.runs())) == ("/runs/k", 3)
        assert (await http.get(f"{location}/result?wait=5")).json()["output"] == {"total": "35"}
        assert (await http.get(location)).json()["fork"]["event"] == step["event"]
        paths = (await http.get("/openapi.json")).json()["paths"]
        assert {"/runs/{id}/steps", "/runs/{id}/fork", "/runs/{id}/turns/{turn}/state"} <= paths.keys()
