"""Schedules, bulk changes to dead letters and `resolve_step`, through the command line and the gateway."""

import asyncio
import contextlib
import json

import httpx
import pytest
from click.testing import CliRunner

from raybus import Agent, App, Context, Message, Schedule, on, testing
from raybus.cli import app_discovery, main
from raybus.web import gateway
from tests.support.commands import connect_cli


class Payment(Message):
    pass


class Receipt(Message):
    number: int


class Cashier(Agent):
    def __init__(self, outages):
        self.outages = outages

    @on
    async def charge(self, payment: Payment, ctx: Context) -> Receipt:
        return Receipt(number=await ctx.once("charge", self.charge_card))

    async def charge_card(self) -> int:
        if self.outages:
            raise ConnectionError("the response was lost")
        return 1


def build_app(outages):
    schedule = Schedule("yearly", Payment(), cron="0 9 29 2 *", timezone="Asia/Tokyo")
    return App("shop", Cashier.bind(outages), schedule, outputs=[Receipt])


@contextlib.asynccontextmanager
async def start_with_steps_in_doubt():
    outages = [True]
    async with testing.start(build_app(outages)) as system:
        for run_id in "abc":
            await system.run(Payment(), id=run_id, check=False)
        outages.clear()
        yield system


async def get_receipt_numbers(system):
    return [(await (await system.get(run_id)).result()).output.number for run_id in "ab"]


async def test_commands_resolve_retry_and_discard():
    async with start_with_steps_in_doubt() as system:
        with connect_cli(system) as invoke_cli:
            for command, expected_text in [
                ("discard-dead", "Give either filters"),
                ("retry-dead --all --run a", "Give either filters"),
                ("resolve-step a charge", "Give either --result"),
                ('resolve-step a charge --result "seven"', "does not match the result type"),
                ("resolve-step a charge --result seven", "JSON"),
            ]:
                result = await invoke_cli(command)
                assert result.exit_code and expected_text in result.stderr
            assert (await invoke_cli("resolve-step a charge --result 7")).exit_code == 0
            assert (await invoke_cli("resolve-step b charge --rerun")).exit_code == 0
            assert (await invoke_cli("discard-dead --run c")).stdout == "1\n"
            assert (await invoke_cli("retry-dead --agent cashier --topic payment --since 1h")).stdout == "2\n"
        assert await get_receipt_numbers(system) == [7, 1]
        assert await system.dead_letters() == []


async def test_schedules_command_reads_a_stopped_app(tmp_path):
    async with testing.start(build_app([]), journal=tmp_path) as system:
        (schedule,) = await system.list_schedules()
    arguments = ["schedules", "--journal", str(tmp_path)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(app_discovery, "_list_running_apps", lambda _: asyncio.sleep(0, []))
        table, report = [
            await asyncio.to_thread(CliRunner().invoke, main, arguments + flags) for flags in ([], ["--json"])
        ]
    assert "yearly" in table.stdout and "0 9 29 2 *" in table.stdout and "-02-29 09:00:00+09:00" in table.stdout
    assert json.loads(report.stdout)[0]["next_at"] == schedule.next_at.isoformat()


async def test_operations_resolve_retry_and_discard():
    async with (
        start_with_steps_in_doubt() as system,
        httpx.AsyncClient(transport=httpx.ASGITransport(gateway(system)), base_url="http://127.0.0.1") as http,
    ):
        for run_id, body, expected_status in [
            ("a", {"name": "charge"}, 422),
            ("a", {"name": "charge", "rerun": False}, 422),
            ("a", {"name": "charge", "result": "seven"}, 422),
            ("a", {"name": "refund", "rerun": True}, 409),
            ("unknown", {"name": "charge", "rerun": True}, 404),
            ("a", {"name": "charge", "result": 7}, 204),
            ("b", {"name": "charge", "rerun": True}, 204),
        ]:
            assert (await http.post(f"/runs/{run_id}/resolve-step", json=body)).status_code == expected_status
        for query in ("agnet=cashier", "topic=a.>.b", "since=yesterday", "run="):
            assert (await http.post(f"/dead-letters/discard?{query}")).status_code == 422
        assert (await http.post("/dead-letters/discard?run=c")).json() == {"count": 1}
        assert (await http.post("/dead-letters/retry?agent=cashier&since=2020-01-01T00:00:00Z")).json() == {"count": 2}
        assert await get_receipt_numbers(system) == [7, 1]

        (schedule,) = (await http.get("/schedules")).json()
        assert (schedule["name"], schedule["next_at"][4:], schedule["last_run"]) == (
            "yearly", "-02-29T09:00:00+09:00", None,
        )  # fmt: skip
        paths = (await http.get("/openapi.json")).json()["paths"]
        assert {"/schedules", "/dead-letters/retry", "/dead-letters/discard", "/runs/{id}/resolve-step"} <= paths.keys()
        assert [path for path in paths if path.startswith("/topics/")] == ["/topics/payment", "/topics/receipt"]
