"""Large states: the replica's cache, deltas in the journal, and reads of earlier versions."""

import asyncio
import gc
import random
import time

import pytest

from raybus import Agent, App, Context, JournalError, Limits, Message, State, on, testing
from raybus.actors.broker.execution import dispatcher
from raybus.actors.journal.state_versions import read_state, resolve_state
from raybus.actors.protocol import records
from raybus.actors.protocol.state_deltas import MIN_VERSIONED_BYTES
from raybus.actors.replica import state_cache
from raybus.actors.serialization import cached_state, dump_state, load_state
from raybus.actors.serialization.cached_state import CachedState
from raybus.actors.sharding import get_shard
from tests.support.journals import open_shards, run_app
from tests.support.state_edits import Archive, Note, edit_randomly
from tests.support.systems import get_failure_reasons, start_system


class Edit(Message):
    seed: str
    fails: bool = False


class Append(Message):
    text: str = ""
    keep_count: int = 10**6
    blocks: bool = False


class Appended(Message):
    count: int
    first: Note | None


class Editor(Agent):
    @on
    async def edit(self, edit: Edit, archive: Archive) -> None:
        edit_randomly(archive, random.Random(edit.seed))
        if edit.fails:
            raise ValueError("The edit is rejected.")

    @on
    async def append(self, append: Append, archive: Archive, ctx: Context) -> Appended:
        if append.text:
            archive.notes.append(Note(text=append.text))
        del archive.notes[: max(0, len(archive.notes) - append.keep_count)]
        if append.blocks:
            await ctx.stream("blocked")
            await asyncio.Event().wait()
        count = await ctx.step("count", lambda: len(archive.notes))
        return Appended(count=count, first=archive.notes[0] if archive.notes else None)


def make_text(index, size=2000):
    return random.Random(index).randbytes(size // 2).hex()


def start_editor(directory=None, **options):
    return start_system(Editor.options(retries=0, **options), outputs=[Appended], journal_directory=directory)


async def append_notes(system, count, session="s", **fields):
    return [await system.run(Append(text=make_text(index), **fields), session=session) for index in range(count)]


@pytest.fixture(autouse=True)
def track_items_of_every_versioned_state(monkeypatch):
    monkeypatch.setattr(cached_state, "MIN_INCREMENTAL_BYTES", MIN_VERSIONED_BYTES)


@pytest.fixture
def journal_reads(monkeypatch):
    """The sessions whose large state the broker has read for a turn."""
    sessions, resolve_state = [], dispatcher.resolve_state

    def record_read(journal, session, *arguments):
        sessions.append(session)
        return resolve_state(journal, session, *arguments)

    monkeypatch.setattr(dispatcher, "resolve_state", record_read)
    return sessions


def read_input_state(journal, run_id):
    stored_state = next(record.input_state for record in journal.list_records(run_id) if hasattr(record, "input_state"))
    return resolve_state(journal, journal.list_runs(id=run_id)[0].session, "editor", stored_state or None)


def count_version_cells(journal):
    return journal.db.execute("SELECT count(*) FROM cells WHERE kind IN ('version', 'retired')").fetchone()[0]


@pytest.mark.parametrize("seed", range(2))
async def test_every_version_equals_full_encoding_after_failures_and_crashes(seed, tmp_path):
    generator, expected, inputs = random.Random(seed), dict.fromkeys("ab"), {}
    async with start_editor(tmp_path, replicas=3) as system:
        for session in expected:
            result = await system.run(Append(text=make_text(0, MIN_VERSIONED_BYTES - 500)), session=session)
            expected[session] = dump_state(await system.state(Editor, session, Archive), None)
            inputs[result.id] = None
        for batch_index in range(10):
            runs = []
            for index in range(6):
                session = generator.choice("ab")
                edit = Edit(seed=f"{seed}/{batch_index}/{index}", fails=generator.random() < 0.2)
                runs.append(await system.publish(edit, session=session))
                inputs[runs[-1].id] = expected[session]
                archive = load_state(Archive, expected[session])[0]
                edit_randomly(archive, random.Random(edit.seed))
                expected[session] = expected[session] if edit.fails else dump_state(archive, None)
            if generator.random() < 0.4:
                await system.crash(generator.choice(("broker", Editor)))
            await system.settle()
    async with open_shards(str(tmp_path), shard_count=1, app_name="test") as (journal,):
        assert count_version_cells(journal) > 10
        assert {session: read_state(journal, session, "editor") for session in expected} == expected
        assert {run: read_input_state(journal, run) for run in inputs} == inputs


async def test_turns_go_to_replica_with_cached_state_and_decode_only_new_items(journal_reads, monkeypatch):
    sizes = []

    def measure_load(state_type, data):
        sizes.append(len(data))
        return load_state(state_type, data)

    monkeypatch.setattr(cached_state, "load_state", measure_load)
    gc.disable()  # A reference cycle that retains the state must not be collected by chance.
    try:
        async with start_editor(replicas=3) as system:
            # A session that lags behind the others would otherwise still be small, and be loaded whole.
            await asyncio.gather(*(append_notes(system, 10, session) for session in "abcd"))
            sizes.clear()
            results = await asyncio.gather(*(append_notes(system, 5, session) for session in "abcd"))
    finally:
        gc.enable()
    assert [each[-1].output.count for each in results] == [15] * 4
    assert (journal_reads, len(sizes)) == ([], 20) and max(sizes) < 5000


async def test_eviction_keeps_cache_bounded_and_loses_nothing(journal_reads, monkeypatch):
    monkeypatch.setattr(state_cache, "MAX_CACHE_BYTES", 100_000)
    gc.collect()  # Frees the caches of earlier tests.
    async with start_editor() as system:
        results = await asyncio.gather(*(append_notes(system, 10, session) for session in "abcdefgh"))
        cached_sizes = [each.memory_bytes for each in gc.get_objects() if type(each) is state_cache.StateCache]
    assert [each[-1].output.count for each in results] == [10] * 8
    assert journal_reads and 0 < max(cached_sizes) <= 100_000


async def test_cancelled_turn_leaves_no_change():
    async with start_editor() as system:
        await append_notes(system, 8)
        run = await system.publish(Append(text="cancelled", blocks=True), session="s")
        async for item in run.stream():
            if getattr(item, "text", None) == "blocked":
                break
        await run.cancel()
        assert (await system.run(Append(), session="s")).output.count == 8


async def test_forget_removes_versions_and_cached_state(tmp_path):
    def is_cached():
        return any(secret in each.encode() for each in gc.get_objects() if type(each) is CachedState)

    secret = make_text("secret").encode()
    async with start_editor(tmp_path) as system:
        await append_notes(system, 8)
        await system.run(Append(text=secret.decode()), session="s")
        assert is_cached()
        await system.forget("s")
        assert (await system.run(Append(), session="s")).output.count == 0
        assert not is_cached()
        assert not any(secret[:64] in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize("keep_count", [10**6, 3])
async def test_journal_growth_is_proportional_to_appended_bytes(keep_count, tmp_path):
    """With `keep_count`, the state is a sliding window, so snapshots are due."""
    async with start_editor(tmp_path) as system:
        for index in range(60):
            await system.run(Append(text=make_text(index, 6000), keep_count=keep_count), session="s")
    async with open_shards(str(tmp_path), app_name="test") as (journal,):
        stored_bytes = sum(map(len, journal.iter_cells("version")))
        retired_count = journal.db.execute("SELECT count(*) FROM cells WHERE kind = 'retired'").fetchone()[0]
    assert stored_bytes < (1.1 if keep_count > 60 else 1.6) * 60 * 6000
    assert bool(retired_count) == (keep_count == 3)


async def test_purge_deletes_only_versions_that_no_retained_run_needs(tmp_path):
    async with start_editor(tmp_path) as system:
        await system.run(Append(text=make_text(0, 10_000)))
        await append_notes(system, 20, keep_count=5)
        failed = await system.run(Edit(seed="0", fails=True), session="s", check=False)
        state_at_failure = dump_state(await system.state(Editor, "s", Archive), None)
        await append_notes(system, 30, keep_count=5)
    async with open_shards(str(tmp_path), app_name="test") as (journal,):
        current_state, initial_count = read_state(journal, "s", "editor"), count_version_cells(journal)
        journal.purge(time.time() + 1000, time.time())
        assert read_input_state(journal, failed.id) == state_at_failure
        assert read_state(journal, "s", "editor") == current_state
        assert count_version_cells(journal) < initial_count / 3
        assert journal.db.execute("SELECT DISTINCT owner FROM cells WHERE kind = 'version'").fetchall() == [("s",)]
        journal.write([records.AgentStateDeleted("editor", 0)])
        assert count_version_cells(journal) == 0


async def test_missing_delta_fails_only_its_session(tmp_path):
    async with start_editor(tmp_path) as system:
        await append_notes(system, 8)
    async with open_shards(str(tmp_path), app_name="test") as (journal,):
        journal.db.execute("DELETE FROM cells WHERE kind = 'version' AND key LIKE '% 2'")
        with pytest.raises(JournalError, match="corrupt: the state of editor in session 's' lacks delta 2 of 4"):
            read_state(journal, "s", "editor")
    async with start_editor(tmp_path) as system:
        assert get_failure_reasons(await system.run(Append(), session="s", check=False)) == ["invalid"]
        assert (await append_notes(system, 6, "other"))[-1].output.count == 6
        await system.forget("s")
        assert (await system.run(Append(), session="s")).output.count == 0


async def test_large_state_that_was_stored_whole_is_converted(tmp_path):
    stored = dump_state(Archive(notes=[Note(text=make_text(0, 20_000))]), None)
    async with open_shards(str(tmp_path), app_name="test") as (journal,):
        journal.write([records.CellsUpdated("s", 1.0, "state", {"editor": stored})])
        await journal.sync()
    async with start_editor(tmp_path) as system:
        assert (await system.run(Append(), session="s")).output.count == 1
        assert (await append_notes(system, 2))[-1].output.count == 3
    async with open_shards(str(tmp_path), app_name="test") as (journal,):
        assert [len(cell) // 1000 for cell in journal.iter_cells("version")] == [20, 2, 2]


class Tick(Message):
    pass


class Counter(State):
    lines: list[str] = []
    value: int = 0


@pytest.mark.parametrize(("modulus", "reason"), [(1, "loop"), (2, "loop"), (1000, "hops")])
async def test_loop_detection_is_independent_of_state_size(modulus, reason):
    async def count_turns(line_count):
        class Ticker(Agent):
            @on
            def tick(self, tick: Tick, counter: Counter) -> Tick:
                counter.lines = counter.lines or [make_text(index) for index in range(line_count)]
                counter.value = (counter.value + 1) % modulus
                counter.lines[0] = str(counter.value)
                return Tick()

        async with start_system(Ticker, outputs=()) as system:
            result = await system.run(Tick(), limits=Limits(max_hops=30), check=False)
        assert get_failure_reasons(result) == [reason]
        return result.steps

    assert await count_turns(10) == await count_turns(1)


@pytest.mark.parametrize(
    ("rerun_line", "has_later_turn", "expected_lines"),
    [("first", True, ["first", "later"]), ("fixed", False, ["fixed"]), ("fixed", True, None)],
)
async def test_rerun_after_no_reply_starts_from_earlier_version(rerun_line, has_later_turn, expected_lines):
    is_fixed = False

    class Asker(Agent):
        @on
        async def ask(self, edit: Edit, ctx: Context) -> None:
            await ctx.ask(Tick(), Appended)

    class Callee(Agent):
        @on
        async def append(self, append: Append, counter: Counter) -> None:
            counter.lines.append(append.text)

        @on
        async def reply(self, tick: Tick, counter: Counter) -> Appended | None:
            counter.lines.append(rerun_line if is_fixed else "first")
            return Appended(count=0, first=None) if is_fixed else None

    async with start_system(Asker, Callee, outputs=()) as system:
        await append_notes(system, 8)
        run = await system.publish(Edit(seed=""), session="s")
        assert get_failure_reasons(await run.result(check=False)) == ["no_reply"]
        if has_later_turn:
            await system.run(Append(text="later"), session="s")
        is_fixed = True
        await run.retry()
        assert get_failure_reasons(await run.result(check=False)) == ([] if expected_lines else ["diverged"])
        await system.run(Append(text="last"), session="s")
        lines = (await system.state(Callee, "s", Counter)).lines
    assert lines[8:] == [*(expected_lines or ["first", "later"]), "last"]


async def test_check_recovery_compares_states_that_were_reported_as_deltas():
    class Stepper(Agent):
        @on
        async def append(self, append: Append, counter: Counter, ctx: Context) -> None:
            if counter.lines:
                await ctx.step("append", lambda: counter.lines.append("inside a step"))
            counter.lines.append(append.text)

    async def scenario(system):
        for size in (10_000, 100):
            await system.run(Append(text=make_text(0, size)), session="s")
        assert len((await system.state(Stepper, "s", Counter)).lines) == 3

    with pytest.raises(AssertionError, match="differs from the state without a crash"):
        await testing.check_recovery(App("test", Stepper), scenario)


@pytest.mark.parametrize("server_name", ["redis_server", "nats_server"])
async def test_versions_survive_replay_and_resharding_on_server(server_name, request):
    url = request.getfixturevalue(server_name).url
    for start_count, shard_count in enumerate((1, 2), 1):
        async with run_app(App("test", Editor, outputs=[Appended], shards=shard_count), url) as system:
            results = await append_notes(system, 7)
        assert results[-1].output.count == 7 * start_count
    async with open_shards(url, 2, "test") as journals:
        journal, run_id = journals[get_shard("s", 2)], results[0].id
        earlier_state = read_input_state(journal, run_id)
    assert [note.text for note in load_state(Archive, earlier_state)[0].notes] == list(map(make_text, range(7)))
