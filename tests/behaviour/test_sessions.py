"""`system.list_sessions` and `ctx.get_state`, on one shard and across several."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from raybus import Agent, App, Context, Message, RunFailed, State, offline, on, testing
from tests.support.journals import make_ended_record, make_started_record, make_state_record, open_shards


class AddItem(Message):
    item: str


class Ping(Message):
    pass


class ReadCarts(Message):
    sessions: list[str]
    agent: str = ""
    is_failing: bool = False


class CartContents(Message):
    items: list[list[str]]


class Cart(State):
    items: list[str] = []


class Shop(Agent):
    @on
    async def add_item(self, message: AddItem, cart: Cart) -> None:
        cart.items.append(message.item)


class Auditor(Agent):
    is_broken = False

    @on
    async def accept_ping(self, _: Ping) -> None: ...

    @on
    async def read_carts(self, message: ReadCarts, ctx: Context) -> CartContents:
        carts = await asyncio.gather(*(ctx.get_state(message.agent or Shop, name, Cart) for name in message.sessions))
        contents = CartContents(items=[list(cart.items) for cart in carts])
        carts[0].items.append("local change")
        if message.is_failing and Auditor.is_broken:
            raise ConnectionError("the audit log is down")
        return contents


def build_app(**options):
    return App("shop", Shop, Auditor, outputs=[CartContents], **options)


async def list_names(system, *args, **kwargs):
    return [session.name for session in await system.list_sessions(*args, **kwargs)]


@pytest.mark.parametrize("shard_count", [1, 3])
async def test_sessions_are_listed_by_name_with_prefix_and_cursor(shard_count, tmp_path, monkeypatch):
    monkeypatch.setattr("raybus.client.system._SESSION_PAGE_SIZE", 2)
    names = sorted(["user-1", "user-10", "user-2", "User-3", "100%", "a*b", "run", "run;", "żółw", "🛒"])
    async with testing.start(build_app(shards=shard_count), journal=tmp_path) as system:
        for index, name in enumerate(names):
            await system.run(AddItem(item="tea") if index % 2 else Ping(), session=name)
            await system.run(AddItem(item="anonymous"))
        assert await list_names(system) == names
        assert await list_names(system, "user-1") == ["user-1", "user-10"]
        assert await list_names(system, "run") == ["run", "run;"]
        assert await list_names(system, "%") == await list_names(system, limit=0) == []
        assert await list_names(system, limit=3) == names[:3]
        assert await list_names(system, limit=5, cursor=names[2]) == names[3:8]
        assert await list_names(system, "user-", cursor="user-10") == ["user-2"]
        await system.forget(names.pop(1))
        assert await list_names(system) == names
        with pytest.raises(TypeError, match="prefix must be a string"):
            await system.list_sessions(None)
    async with offline.read("shop", tmp_path) as stopped_system:
        assert await list_names(stopped_system) == names


async def test_session_with_state_outlives_its_runs_and_reports_its_last_update():
    async with testing.start(build_app(keep=timedelta(hours=1))) as system:
        await system.run(Ping(), session="stateless")
        await system.run(AddItem(item="tea"), session="ann")
        await system.advance(600)
        await system.run(AddItem(item="jam"), session="ann")
        await system.advance(timedelta(hours=2))
        assert await system.runs() == []
        (session,) = await system.list_sessions()
    assert session.name == "ann"
    assert 540 < (session.updated_at - datetime.now(UTC)).total_seconds() <= 601


async def test_listing_cost_is_independent_of_the_run_count():
    async with open_shards("memory") as (journal,):
        for index in range(2_000):
            run_id = f"r{index}"
            journal.write([make_started_record(run_id, "zoe"), make_ended_record(run_id)])
            journal.write([make_state_record(run_id, f"run:{run_id}", b"{}")])
        instructions = []
        journal.db.set_progress_handler(lambda: instructions.append(None), 1)
        assert [(row.name, row.updated_at) for row in journal.list_sessions("", "", 10)] == [("zoe", 2.0)]
        assert len(instructions) < 1_000


async def test_get_state_reads_copies_from_every_shard():
    names = [f"user-{index}" for index in range(6)]
    async with testing.start(build_app(shards=3)) as system:
        for name in names:
            await system.run(AddItem(item=f"tea for {name}"), session=name)
        result = await system.run(ReadCarts(sessions=[*names, "unknown", names[0]]))
        assert result.output.items == [*([f"tea for {name}"] for name in names), [], ["tea for user-0"]]
        assert (await system.state(Shop, names[0], Cart)).items == ["tea for user-0"]
        assert await list_names(system) == names


async def test_later_attempt_gets_the_recorded_state(monkeypatch):
    monkeypatch.setattr(Auditor, "is_broken", True)
    async with testing.start(build_app(shards=2)) as system:
        await system.run(AddItem(item="tea"), session="ann")
        run = await system.publish(ReadCarts(sessions=["ann", "bob"], is_failing=True))
        assert (await run.result(check=False)).status == "failed"
        for name in ("ann", "bob"):
            await system.run(AddItem(item="jam"), session=name)
        await system.crash("broker")
        Auditor.is_broken = False
        await run.retry()
        assert (await run.result()).output.items == [["tea"], []]


async def test_get_state_of_unknown_agent_names_the_known_ones():
    async with testing.start(build_app()) as system:
        with pytest.raises(RunFailed, match=r"no agent named 'store'.*shop"):
            await system.run(ReadCarts(sessions=["ann"], agent="store"))
