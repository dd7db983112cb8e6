"""A journal from an earlier release must resume. If a test here fails, the format has changed."""

import shutil
import time
from decimal import Decimal
from pathlib import Path

import pytest

from raybus import testing
from raybus.actors.sharding import get_shard
from raybus.cluster.journal.fenced_log import LogEntry, LogEntryKind, _pack_entry
from tests.journal_v1 import shop
from tests.journal_v2 import archive

FORMAT_1_DIRECTORY = Path(shop.__file__).with_name("stored")
FORMAT_2_DIRECTORY = Path(archive.__file__).with_name("stored")

EXPECTED_KEYS = "803027ee5eaba483e9f9ad40e5052805 c6d1043bb6a61a42a1d386ec71331c87"
"""`ctx.key` of a turn, and of a step in it."""
FORMAT_2_KEYS = "803027ee5eaba483e9f9ad40e5052805 af8d966ec5d4a5c25d4eaf79b5357917"
SPAWNED_RUN_ID = "2048ebfda57984eae718f093"
"""The id of the run that a pending spawn starts."""

EXPECTED_OUTPUTS = {
    "state": ["apple"],
    "running": ["apple pear"],
    "queued": ["apple pear plum"],
    "ask": ["same1 same2 slow0"],
    "steps": ["from a step", f"6.00 {EXPECTED_KEYS}"],
    "once": [],
    "join": ["left right"],
    "timer": ["reminder"],
    "request": ["request: yes"],
    "dormant": ["petition: yes"],
    "spawn": [],
    SPAWNED_RUN_ID: ["fig lime"],
    "backoff": ["try 2"],
    "letter": ["mended"],
}


async def finish_stored_runs(system):
    """Supply the answers, the retry and the time that the stored runs wait for."""
    await system.settle()
    for request in await system.requests(shop.Approval):
        await system.answer(request.id, shop.Decision(text="yes"))
    await (await system.get("letter")).retry()
    await system.advance(2 * shop.DAY)
    await system.settle()


def set_clock(monkeypatch, seconds_since_creation):
    clock_offset_seconds = shop.MADE + seconds_since_creation - time.monotonic()
    monkeypatch.setattr(time, "time", lambda: time.monotonic() + clock_offset_seconds)


@pytest.mark.parametrize(("years", "shards"), [(0, 2), (100, 2), (1, 3)])
@pytest.mark.parametrize(
    ("directory", "keys"), [(FORMAT_1_DIRECTORY, EXPECTED_KEYS), (FORMAT_2_DIRECTORY / "shop", FORMAT_2_KEYS)], ids="12"
)
async def test_open_runs_resume_without_repeating_finished_work(tmp_path, monkeypatch, directory, keys, years, shards):
    set_clock(monkeypatch, 602 + years * 365 * shop.DAY)
    world = shop.World()
    async with testing.start(shop.shop(world, shards), journal=shutil.copytree(directory, tmp_path / "copy")) as system:
        await finish_stored_runs(system)
        statuses = {run.id: await run.status() for run in await system.runs()}
        assert {run_id: status for run_id, status in statuses.items() if status != "done"} == {"once": "failed"}
        results = {run.id: await run.result(check=False) for run in await system.runs()}
        assert {
            run_id: [output.text for output in results[run_id].outputs]
            for run_id in EXPECTED_OUTPUTS
            if run_id in results
        } == EXPECTED_OUTPUTS | {"steps": ["from a step", f"6.00 {keys}"]}
        assert (await system.state(shop.Keeper, "ann", shop.Basket)).items == ["apple", "pear", "plum"]
        assert [(dead_letter.run, dead_letter.failure.reason) for dead_letter in await system.dead_letters()] == [
            ("once", "in_doubt")
        ]
    assert results["steps"].tokens == 50
    assert sorted(world.calls) == ["answer slow", "audit one", "audit two"]
    assert world.calls.index("audit one") < world.calls.index("audit two")


@pytest.mark.parametrize("shards", [2, 3])
async def test_data_that_format_2_adds_resumes(tmp_path, monkeypatch, shards):
    set_clock(monkeypatch, shop.DAY + 1)
    world, directory = shop.World(), shutil.copytree(FORMAT_2_DIRECTORY / "archive", tmp_path / "copy")
    async with testing.start(archive.build_app(world, shards), journal=directory) as system:
        await system.advance(10)
        assert await (await system.get("search-second")).status() != "done"
        for request in await system.requests(shop.Approval):
            await system.answer(request.id, shop.Decision(text="yes"))
        await system.advance(shop.DAY)
        assert sorted([(await run.result()).output.text for run in await system.runs()]) == sorted(
            [
                *(f"{count} pages" for count in (1, 2, 3, 4)),
                *("intact: True", "intact: True", "indexed a", "indexed b", "first for None", "second for acme"),
                *(f"{text}, {len(archive.make_page(0))} characters: yes" for text in ("hardback", "paperback")),
                *("2020-01-01", "2020-01-02"),
            ]
        )
        book = await system.state(archive.Binder, "ada", archive.Book)
        assert book.pages == [archive.make_page(number) for number in range(4)]
        fork = await (await system.get("page-2")).fork("1")
        assert (await fork.result()).output.text == "3 pages"
        charge, _ = await (await system.get("order")).list_steps()
        assert charge.arguments == {"text": archive.make_page(0)}
        assert (await system.get_usage("acme")).cost == Decimal("0.25")
    assert world.calls == []


def test_session_to_shard_mapping_is_unchanged():
    assert [get_shard(session, n) for session in ("ann", "run:1", "検索") for n in (2, 7, 1000)] == [
        1,
        4,
        627,
        1,
        5,
        117,
        1,
        5,
        299,
    ]


def test_log_entry_encoding_is_unchanged():
    assert (
        _pack_entry(LogEntry(LogEntryKind.BATCH, b"me", 3, 0, False, b"data"), 1).hex()
        == "d792b2bb019601c4026d650300c2c40464617461"
    )


async def test_in_doubt_once_step_from_format_1_can_be_resolved(tmp_path):
    world = shop.World()
    async with testing.start(
        shop.shop(world, 2), journal=shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "copy")
    ) as system:
        run = await system.get("once")
        assert (await run.result(check=False)).errors[0].reason == "in_doubt"
        await run.resolve_step("pay", result=None)
        await run.retry()
        assert (await run.result()).status == "done"
    assert "pay" not in world.calls
