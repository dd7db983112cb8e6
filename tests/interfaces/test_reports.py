import asyncio
import json
import math

import pytest

from raybus import (
    Agent,
    AlreadyAnswered,
    App,
    Context,
    Limits,
    Message,
    NotFound,
    SystemStopped,
    offline,
    on,
    reports,
    testing,
)
from raybus.actors.journal.sqlite.reader import SqliteReader
from raybus.reports import journal_source
from tests.apps.help_desk import Ticket, build_app
from tests.apps.retried_join import Start
from tests.apps.retried_join import build_app as build_retried_join_app
from tests.support.polling import wait_until


class Count(Message):
    n: int = 0
    value: float = 0


def list_tree_rows(report):
    return [(node["depth"], node["kind"], node["topic"], node["agent"], node["status"]) for node in report["tree"]]


async def test_run_report_shows_the_causal_tree():
    async with testing.start(build_app()) as system:
        result = await system.run(Ticket(text="hello"))
        await system.settle()
        report = await reports.run(system, result.id)
        edges = [(edge["source"], edge["topic"], edge["target"]) for edge in (await reports.status(system))["wiring"]]
    assert edges[:3] == [
        (None, "ticket", "triage.classify_ticket"),
        ("triage.classify_ticket", "lookup", "accounts.find_account"),
        ("triage.classify_ticket", "search", "librarian.search_articles"),
    ]
    assert list_tree_rows(report) == [
        (0, "turn", "ticket", "triage", "done"),
        (1, "turn", "lookup", "accounts", "done"),
        (2, "reply", "account", None, "done"),
        (1, "turn", "search", "librarian", "done"),
        (2, "part", "article", "writer", "done"),
        (1, "turn", "search", "librarian", "done"),
        (2, "part", "article", "writer", "done"),
        (3, "join", "profile, article", "writer", "done"),
        (4, "output", "reply", None, "done"),
        (4, "observer", "reply", "audit", "done"),
        (1, "part", "profile", "writer", "done"),
    ]
    assert [node["tokens"] for node in report["tree"] if node["tokens"]] == [120, 800]
    assert (
        report["outputs"] == result.to_dict()["outputs"] == [{"topic": "reply", "payload": result.output.model_dump()}]
    )


async def test_a_failure_stays_in_the_tree_after_its_retry():
    class Flaky(Agent):
        @on
        async def handle_count(self, count: Count, ctx: Context) -> None:
            if ctx.attempt < 3:
                raise KeyError("not yet")

    async with testing.start(App("flaky", Flaky.options(retries=1))) as system:
        run = await system.publish(Count())
        await system.advance(60)
        before, dead_letter_page = await reports.run(system, run.id), await reports.dead_letters(system)
        await run.retry()
        await run.result()
        after = await reports.run(system, run.id)
        assert (await reports.status(system))["dead_letters"] == 0
    assert [
        (report["retryable"], report["tree"][0]["status"], report["tree"][0]["tries"]) for report in (before, after)
    ] == [
        (True, "failed", 2),
        (False, "done", 3),
    ]
    assert dead_letter_page["dead_letters"] == [{"run": run.id, **before["tree"][0]["failures"][0]}]
    (failure,) = after["tree"][0]["failures"]
    assert failure["state"] == "retried"
    assert "KeyError" in failure["detail"]


async def test_deep_tree_shows_timers_spawns_and_limit_failures():
    class Chain(Agent):
        @on
        async def handle_count(self, count: Count, ctx: Context) -> None:
            if count.n == 0:
                ctx.publish(Count(n=-1), session="other")
                ctx.publish(Count(n=-1), delay=100)
            if count.n >= 0:
                ctx.publish(Count(n=count.n + 1))

    async with testing.start(App("chain", Chain, limits=Limits(max_hops=None, max_steps=1200))) as system:
        report = await reports.run(system, (await system.run(Count(), check=False)).id)
        spawn, timer = report["tree"][1:3]
        child = await reports.run(system, spawn["spawned"])
    assert (child["session"], child["origin"]) == ("other", f"{report['id']}/1")
    assert (timer["kind"], timer["status"]) == ("timer", "stopped")
    (failed,) = [node for node in report["tree"] if node["status"] == "failed"]
    assert (failed["depth"], failed["failures"][0]["reason"]) == (1200, "steps")


async def test_payloads_are_strict_json_and_can_be_clipped():
    async with testing.start(App("echo", outputs=[Count, Ticket])) as system:
        for message in (Count(value=math.inf), Ticket(text="NaN", extra=[math.nan])):
            result = await system.run(message)
            report = await reports.run(system, result.id)
            json.dumps([report, result.to_dict()], allow_nan=False)
        assert report["tree"][0]["payload"] == {"text": "NaN", "extra": ["NaN"]}
        (node,) = (await reports.run(system, result.id, clip=7))["tree"]
    assert (node["payload"], node["clipped"]) == ('{"text"', True)


@pytest.mark.parametrize("shards", [1, 3])
async def test_pages_list_each_run_once_despite_equal_start_times(shards):
    async with testing.start(App("echo", outputs=[Count, Ticket], shards=shards)) as system:
        ids = [result.id async for result in system.map(Count(n=n) for n in range(40))]
        await system.run(Ticket(text="other"), session="s")
        listed_ids, cursor = [], None
        while True:
            page = await reports.runs(system, topic="count", status="done", limit=7, cursor=cursor)
            listed_ids += [run["id"] for run in page["runs"]]
            if not (cursor := page["next"]):
                break
        assert sorted(listed_ids) == sorted(ids)
        assert [run["topic"] for run in (await reports.runs(system, session="s"))["runs"]] == ["ticket"]
        with pytest.raises(ValueError, match="not a cursor"):
            await reports.runs(system, cursor="next")


async def test_request_is_answered_with_a_dict():
    async with testing.start(build_app()) as system:
        run = await system.publish(Ticket(text="refund"))
        await system.settle()
        (request,) = await reports.requests(system)
        assert request["id"] in (await reports.run(system, run.id))["waits_for"][0]
        with pytest.raises(ValueError, match="approved"):
            await reports.answer(system, request["id"], {})
        await reports.answer(system, request["id"], {"approved": True})
        assert (await run.result()).output.text == "approved"
        with pytest.raises(AlreadyAnswered):
            await reports.answer(system, request["id"], {"approved": True})
        with pytest.raises(NotFound):
            await reports.answer(system, "nonsense", {"approved": True})


async def test_offline_reports_equal_live_reports_and_leave_files_unchanged(tmp_path):
    outage = asyncio.Event()
    outage.set()

    async def read_reports(system):
        runs = await reports.runs(system)
        status = await reports.status(system)
        return [
            runs, [await reports.run(system, run["id"]) for run in runs["runs"]],
            [len((await reports.runs(system, status=name))["runs"]) for name in ("done", "failed", "waiting")],
            [status[key] for key in ("waiting", "dead_letters", "requests", "entries")],
            await reports.dead_letters(system), await reports.requests(system),
        ]  # fmt: skip

    async with testing.start(build_app(outage, shards=2), journal=tmp_path) as system:
        for text in ("hello", "invoice", "refund"):
            await system.publish(Ticket(text=text), id=text)
        await system.settle()
        live = await read_reports(system)
    assert live[2:4] == [[1, 1, 1], [1, 1, 1, ["ticket", "lookup"]]]
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    async with offline.read("helpdesk", tmp_path) as system:
        assert await read_reports(system) == live
        with pytest.raises(SystemStopped, match="not running"):
            await (await system.get("refund")).cancel()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    with pytest.raises(NotFound, match="no journal"):
        async with offline.read("helpdesk", tmp_path / "other"):
            pass


async def test_live_journal_directory_is_read_by_replaying_only_the_relevant_runs(tmp_path, monkeypatch):
    entered = asyncio.Event()

    class Blocking(Agent):
        @on
        async def handle_count(self, count: Count, ctx: Context) -> None:
            ctx.publish(Ticket(text="next"))

        @on
        async def block_forever(self, ticket: Ticket) -> None:
            entered.set()
            await asyncio.Event().wait()

    async def get_waits(source, run_id):
        return (await reports.run(source, run_id))["waits_for"]

    async with testing.start(App("blocking", Blocking), journal=tmp_path) as system:
        await system.publish(Count(), id="first", session="s")
        await entered.wait()
        await system.publish(Count(), id="second", session="s")
        await wait_until(lambda: get_waits(system, "second"))
        monkeypatch.delattr(SqliteReader, "iter_live_records")
        with journal_source.open_journal_source(str(tmp_path), is_live=True) as source:
            assert await get_waits(source, "first") == ["blocking has yet to finish 'ticket'"]
            assert await get_waits(source, "second") == ["'count' waits for blocking to finish 'ticket' of run first"]
            assert await reports.runs(source) == await reports.runs(system)
            assert [run["steps"] for run in (await reports.runs(source))["runs"]] == [0, 1]
            for run_id in ("first", "second"):
                await (await system.get(run_id)).cancel()
            assert await get_waits(source, "first") == []


async def test_join_that_fires_again_after_a_retry_has_two_nodes():
    async with testing.start(build_retried_join_app()) as system:
        run = await system.publish(Start())
        await run.result(check=False)
        await run.retry()
        await run.result()
        tree = (await reports.run(system, run.id))["tree"]
    assert sorted(len(node["joins"]) for node in tree if node["kind"] == "join") == [1, 2]
    assert {(node["status"], node["tries"]) for node in tree if node["kind"] in ("part", "join")} == {("done", 1)}
