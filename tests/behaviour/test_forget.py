"""When `forget` returns, no file of the journal contains the session's name or data."""

import asyncio
import contextlib
import shutil
import sqlite3
from pathlib import Path

import psutil
import pytest

from raybus import Agent, App, Context, JournalError, JournalUnavailable, Limits, Message, State, on, testing
from raybus.actors.broker.state.subscriptions import SubscriptionRegistry
from raybus.actors.journal.sqlite import references
from raybus.actors.journal.sqlite.writer import SqliteJournal
from raybus.cluster.journal.redis import RedisLogBackend
from raybus.cluster.server_clients import connect_redis
from tests.actors.test_journal_format import FORMAT_1_DIRECTORY
from tests.apps import case_registry
from tests.journal_v1 import shop
from tests.support.journals import run_app
from tests.support.polling import wait_until
from tests.support.servers import RedisServer

pytestmark = pytest.mark.usefixtures("short_heartbeat_interval")

SESSION = "patient-ilse-brandvold"
SECRET = "diagnosed with Fabry disease"


class Note(Message):
    text: str


class Forward(Message):
    text: str
    to: str
    delay: float | None = None


class Hop(Message):
    remaining: int
    delay: float | None = None


class Saved(Message):
    count: int


class Notes(State):
    texts: list[str] = []


class Recorder(Agent):
    @on
    async def save_note(self, note: Note, notes: Notes) -> Saved:
        if note.text.startswith("invalid"):
            raise ValueError(note.text)
        notes.texts.append(note.text)
        return Saved(count=len(notes.texts))


class Router(Agent):
    @on
    async def forward_note(self, forward: Forward, ctx: Context) -> None:
        ctx.publish(Note(text=forward.text), session=forward.to.swapcase(), delay=forward.delay)

    @on
    async def spawn_next(self, hop: Hop, ctx: Context) -> None:
        if hop.remaining:
            message = Hop(remaining=hop.remaining - 1, delay=hop.delay and 3600)
            ctx.publish(message, session=f"hop-{hop.remaining}", delay=hop.delay)


def make_app(shards=3, **options):
    return App("clinic", Recorder, Router, outputs=[Saved], shards=shards, **options)


def find_leaks(directory, needles=(SESSION, SECRET)):
    """Search the files under `directory`, and the unlinked local views that this process has open."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    for descriptor in Path("/proc/self/fd").glob("*") if psutil.LINUX else ():
        with contextlib.suppress(OSError):
            if "view.db" in descriptor.readlink().name:
                paths.append(descriptor)
    return [(path.name, needle) for path in paths for needle in needles if needle.encode() in path.read_bytes()]


async def wait_until_runs_end(system):
    while await system.runs(status="running"):
        await asyncio.sleep(0.01)


async def populate_journal(system):
    """Store state, large records, a dead letter, claims, spawn counts and descendants, between other sessions' rows."""
    for index in range(12):
        await system.run(Note(text=SECRET * 40 * index), session=SESSION, id=f"visit-{index}")
        await system.run(Note(text="routine check"), session=f"other-{index % 4}")
    await system.run(Note(text=SECRET * 12_000), session=SESSION)
    await system.run(Note(text=f"invalid {SECRET}"), session=SESSION, check=False)
    await system.run(Hop(remaining=4), session=SESSION)
    await system.run(Forward(text="referral", to=SESSION.swapcase()), session="other-0")
    await wait_until_runs_end(system)


@pytest.fixture(params=["directory", "redis", "nats"])
def storage(request, tmp_path):
    """The journal's location, and the directory that holds its files."""
    if request.param == "directory":
        yield str(tmp_path), tmp_path
    elif request.param == "redis":
        with RedisServer(tmp_path, "--rdbcompression", "no") as server:
            yield server.url, server.data_directory
    else:
        server = request.getfixturevalue("nats_server")
        yield server.url, server.data_directory


@pytest.mark.parametrize("shards", [1, 3])
async def test_forget_erases_name_and_data_and_keeps_other_sessions(storage, shards, monkeypatch):
    monkeypatch.setattr(references, "RECORDS_PER_STEP", 7)
    location, directory = storage
    async with run_app(make_app(shards), location) as system:
        await populate_journal(system)
        if location.startswith("redis"):
            async with await connect_redis(location) as client:
                await client.save()
        expected_ids = {run.id for run in await system.runs() if run.session != SESSION}
        assert {needle for _, needle in find_leaks(directory)} == {SESSION, SECRET}
        await system.forget(SESSION)
        assert find_leaks(directory) == []
        await system.run(Note(text="after"), session="other-1", id="after")
    assert find_leaks(directory) == []
    async with run_app(make_app(shards), location) as system:
        assert {run.id for run in await system.runs()} == expected_ids | {"after"}
        assert all([await run.events() for run in await system.runs()])
        assert (await system.state(Recorder, "other-1", Notes)).texts == [*["routine check"] * 3, "after"]
        assert (await system.run(Note(text="new"), session=SESSION, id="visit-0")).output.count == 1


async def test_forget_erases_runs_that_retention_purged(tmp_path):
    async with testing.start(make_app(keep=3000), journal=tmp_path) as system:
        await populate_journal(system)
        await system.advance(3600)
        assert len(await system.runs(session=SESSION)) == 1
        await system.forget(SESSION)
        assert find_leaks(tmp_path) == []


async def test_forget_erases_a_session_of_a_format_1_journal(tmp_path):
    directory = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "journal")
    assert find_leaks(directory, ["apple"])
    async with testing.start(shop.shop(shop.World()), journal=directory) as system:
        await system.forget("ann", cancel=True)
        assert find_leaks(directory, ["apple"]) == []


async def test_open_descendants_continue_without_the_name(tmp_path):
    async with testing.start(make_app(), journal=tmp_path) as system:
        await system.publish(Hop(remaining=4, delay=1), session=SESSION)
        await system.advance(2)
        await system.settle()
        await system.forget(SESSION)
        for _ in range(3):
            await system.advance(3601)
            await system.settle()
        assert {run.session: await run.status() for run in await system.runs()} == {
            f"hop-{index}": "done" for index in range(1, 5)
        }
        assert find_leaks(tmp_path) == []


@pytest.mark.parametrize("yield_count", range(6))
async def test_spawns_in_flight_do_not_restore_the_name(tmp_path, yield_count):
    async with testing.start(make_app(limits=Limits(max_hops=None)), journal=tmp_path) as system:
        await system.run(Hop(remaining=40), session=SESSION)
        for _ in range(yield_count):
            await asyncio.sleep(0)
        await system.forget(SESSION)
        assert find_leaks(tmp_path) == []
        await system.settle()
        assert len(await system.runs(status="done")) == 40
        assert find_leaks(tmp_path) == []


@pytest.mark.parametrize("resident_run_count", [1, 10])
async def test_timers_addressed_to_the_session_are_cancelled_and_erased(tmp_path, monkeypatch, resident_run_count):
    monkeypatch.setattr("raybus.actors.broker.state.passivation.MAX_RESIDENT_WAITING_RUNS", resident_run_count)
    async with testing.start(make_app(), journal=tmp_path) as system:
        for session in (SESSION, SESSION, SESSION, "kept"):
            await system.publish(Forward(text="reminder", to=session.swapcase(), delay=600), session="other")
        await system.settle()
        await system.forget(SESSION)
        assert find_leaks(tmp_path) == []
        assert len(await system.runs(status="done")) == 3
    async with testing.start(make_app(), journal=tmp_path) as system:
        await system.advance(601)
        await system.settle()
        assert (await system.state(Recorder, "kept", Notes)).texts == ["reminder"]
        assert {run.session for run in await system.runs()} == {"other", "kept"}


async def test_cancel_ends_open_runs_including_passivated_ones(tmp_path, monkeypatch):
    monkeypatch.setattr("raybus.actors.broker.state.passivation.MAX_RESIDENT_WAITING_RUNS", 1)
    async with testing.start(make_app(), journal=tmp_path) as system:
        for _ in range(4):
            await system.publish(Forward(text=SECRET, to="other", delay=600), session=SESSION)
        await system.settle()
        with pytest.raises(ValueError, match=r"4 open runs.*cancel=True"):
            await system.forget(SESSION)
        await system.forget(SESSION, cancel=True)
        assert find_leaks(tmp_path) == []
        await system.advance(601)
        assert await system.runs() == []


async def test_data_features_work_together_on_every_journal(storage, tmp_path_factory):
    (location, directory), backup_path = storage, tmp_path_factory.mktemp("backup")
    async with run_app(case_registry.build_app(), location) as system:
        await case_registry.check_data_features(system, backup_path)
        assert find_leaks(directory, [case_registry.SESSION, case_registry.SECRET]) == []
    await case_registry.check_backup(backup_path)


async def test_forget_waits_for_a_reader_while_turns_continue(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("raybus.actors.journal.sqlite.writer._BLOCKED_WARNING_SECONDS", 0)
    async with testing.start(make_app(1), journal=tmp_path) as system:
        await populate_journal(system)
        with contextlib.closing(sqlite3.connect(tmp_path / "shard-0-of-1.db", isolation_level=None)) as reader:
            reader.execute("BEGIN")
            expected_rows = reader.execute("SELECT * FROM records").fetchall()
            forget_task = asyncio.create_task(system.forget(SESSION))
            await wait_until(lambda: "forget is waiting" in caplog.text)
            assert (await system.run(Note(text="meanwhile"), session="new")).output.count == 1
            assert reader.execute("SELECT * FROM records").fetchall() == expected_rows
            assert not forget_task.done()
            reader.execute("COMMIT")
            await forget_task
            assert find_leaks(tmp_path) == []


async def test_next_start_completes_an_interrupted_forget(storage, monkeypatch):
    location, directory = storage
    schedulers = set()
    async with run_app(make_app(), location) as system:
        await populate_journal(system)
        with monkeypatch.context() as patch:
            patch.setattr(
                "raybus.actors.broker.state.erasure.ErasureScheduler._run_scrub_step",
                lambda scheduler, now: schedulers.add(scheduler),
            )
            forget_task = asyncio.create_task(system.forget(SESSION))
            await wait_until(lambda: len(schedulers) == 3)
            forget_task.cancel()
            for scheduler in schedulers:
                scheduler._run_scrub_step = lambda now: None
    assert find_leaks(directory)
    async with run_app(make_app(), location):

        def is_erased():
            with contextlib.suppress(FileNotFoundError):
                return not find_leaks(directory)

        await wait_until(is_erased)


async def test_forget_survives_a_broker_crash_during_the_scrub(tmp_path, monkeypatch):
    async with testing.start(make_app(1), journal=tmp_path) as system:
        await populate_journal(system)
        scrub_calls = []
        with monkeypatch.context() as patch:
            patch.setattr(SqliteJournal, "scrub", lambda _: scrub_calls.append(None) or 0.01)
            forget_task = asyncio.create_task(system.forget(SESSION))
            await wait_until(lambda: scrub_calls)
            await system.crash("broker")
        await forget_task
        assert find_leaks(tmp_path) == []


async def test_concurrent_calls_share_server_rewrites(redis_server):
    sessions = [f"{SESSION}-{index}" for index in range(30)]
    async with run_app(make_app(1), redis_server.url) as system, await connect_redis(redis_server.url) as client:
        for session in sessions:
            await system.run(Note(text=SECRET), session=session)
        await asyncio.gather(*map(system.forget, sessions))
        assert find_leaks(redis_server.data_directory) == []
        assert (await client.info("persistence"))["aof_rewrites"] <= 2


async def test_failed_scrub_raises_and_can_be_repeated(redis_server, monkeypatch):
    async def fail_compaction(backend):
        raise JournalUnavailable("disk full")

    async with run_app(make_app(1), redis_server.url) as system:
        await system.run(Note(text=SECRET), session=SESSION)
        with monkeypatch.context() as patch, pytest.raises(JournalError, match=r"not yet erased.*disk full"):
            patch.setattr(RedisLogBackend, "compact", fail_compaction)
            await system.forget(SESSION)
        await system.forget(SESSION)
        assert find_leaks(redis_server.data_directory) == []


async def test_redis_without_rewrite_command_logs_a_warning(tmp_path, caplog):
    with RedisServer(tmp_path, "--rename-command", "BGREWRITEAOF", "") as server:
        async with run_app(make_app(1), server.url) as system:
            await system.run(Note(text=SECRET), session=SESSION)
            await system.forget(SESSION)
            assert await system.runs() == []
    assert "rejected BGREWRITEAOF" in caplog.text


async def test_forget_drops_buffered_chunks(monkeypatch):
    class Streamer(Agent):
        @on
        async def stream_note(self, note: Note, ctx: Context) -> None:
            ctx.stream(note.text)

    registries, initialize = [], SubscriptionRegistry.__init__
    monkeypatch.setattr(
        SubscriptionRegistry, "__init__", lambda self, epoch: registries.append(self) or initialize(self, epoch)
    )
    async with testing.start(App("clinic", Streamer)) as system:
        await system.run(Note(text=SECRET), session=SESSION)
        await system.run(Note(text="kept"), session="other")
        await system.forget(SESSION)
    (registry,) = registries
    assert [chunk.text for buffer in registry._chunk_buffers.values() for _, chunk in buffer.texts.chunks] == ["kept"]
