"""A message that grows from turn to turn adds only its changes to the journal, and every read returns it whole."""

import asyncio
import random
import string

import pytest

from raybus import END, Agent, App, Context, Event, Graph, Human, JournalError, Limits, Message, offline, on, testing
from raybus.actors import sized_cache
from raybus.actors.broker.state import passivation
from raybus.actors.journal.sqlite import payloads
from raybus.cluster.journal.fenced_log import FencedLog
from raybus.teams import Crew, Discussion, GroupChat, Job, Said, Task
from tests.behaviour.test_forget import find_leaks, storage, wait_until_runs_end  # noqa: F401
from tests.support.journals import execute_sql, open_shards, run_app

pytestmark = pytest.mark.usefixtures("short_heartbeat_interval")

UNLIMITED = Limits(max_hops=None, max_steps=None)


def make_text(seed, word_count=150):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(word_count))


class Essay(Message):
    status: str = ""
    notes: list[str] = []
    revision: int = 0
    sources: list[str] = []


class Revise(Essay, topic="revise"):
    pass


class Revised(Essay, topic="revised"):
    pass


def revise_essay(essay, message_type=Essay):
    revision = essay.revision + 1
    return message_type(
        status=make_text(-revision, 1 + revision % 20),
        notes=[*essay.notes, make_text(f"note {revision}", 75)],
        revision=revision,
        sources=[make_text(f"source {revision}", 75), *essay.sources],
    )


def list_essays(count):
    essays = [Essay()]
    while len(essays) <= count:
        essays.append(revise_essay(essays[-1]))
    return essays


async def write_line(discussion: Discussion) -> str:
    return make_text(len(discussion.lines))


async def repeat_line(discussion: Discussion) -> str:
    return "I agree. " * 100


class Critic(Agent):
    @on
    async def criticize(self, discussion: Discussion) -> Said:
        return Said(text=make_text(len(discussion.lines)))


class Editor(Agent):
    @on
    async def revise(self, essay: Revise) -> Revised:
        return revise_essay(essay, Revised)


def build_chat(turn_count):
    chat = GroupChat("chat", write_line, Critic, rounds=turn_count // 2)
    return App("deltas", chat, outputs=["chat.done"]), Discussion(task="Name the product.")


def build_repetitive_chat(turn_count):
    chat = GroupChat("chat", repeat_line, rounds=turn_count, choose=choose_speaker)
    return App("deltas", chat, outputs=["chat.done"]), Discussion(task="Name the product.")


async def choose_speaker(discussion: Discussion) -> str:
    return "repeat_line"


def build_crew(turn_count):
    async def write_result(job: Job) -> str:
        return make_text(len(job.done))

    tasks = [Task(description=f"Write section {index}.", by="write_result") for index in range(turn_count)]
    return App("deltas", Crew("crew", write_result, tasks=tasks), outputs=["crew.done"]), Job(goal="A report.")


def build_graph(turn_count):
    async def revise(essay: Essay) -> Essay:
        return revise_essay(essay)

    graph = Graph("essay", Essay)
    graph.add(revise, route=lambda essay: revise if essay.revision < turn_count else END)
    return App("deltas", graph, outputs=["essay.done"], limits=UNLIMITED), Essay()


def build_ask_loop(turn_count):
    class Author(Agent):
        @on("essay")
        async def write_essay(self, event: Event, ctx: Context) -> None:
            essay = Essay()
            for _ in range(turn_count):
                essay = await ctx.ask(Revise(**essay.model_dump()), Revised)

    return App("deltas", Author, Editor, limits=UNLIMITED), Essay()


@pytest.mark.parametrize("build_app", [build_chat, build_repetitive_chat, build_crew, build_graph, build_ask_loop])
async def test_journal_grows_linearly(tmp_path, build_app):
    sizes = []
    for turn_count in (8, 80):
        app, message = build_app(turn_count)
        async with testing.start(app, journal=tmp_path / str(turn_count)) as system:
            assert (await system.run(message)).status == "done"
        async with open_shards(str(tmp_path / str(turn_count)), app_name=app.name) as (journal,):
            sizes.append(journal.db.execute("SELECT sum(length(data)) FROM records").fetchone()[0])
    assert sizes[1] < 11 * sizes[0]


class Approval(Essay, topic="approval"):
    pass


class Approved(Essay, topic="approved"):
    pass


class Writer(Agent):
    """Revises an essay 20 times. On the way it waits for a timer and for a human, fails, and sends a copy."""

    is_broken = True

    @on
    async def revise(self, essay: Essay, ctx: Context) -> Essay | Revised | None:
        if essay.revision == 6:
            ctx.publish(Revised(**essay.model_dump()), session="archive")
            ctx.publish(revise_essay(essay), delay=0.01)
            return None
        if essay.revision == 10:
            essay = await ctx.ask(Approval(**essay.model_dump()), Approved)
        if essay.revision == 15 and Writer.is_broken:
            raise ValueError("the essay is too long")
        return revise_essay(essay, Essay if essay.revision < 19 else Revised)


def build_writer_app(*agents, **options):
    return App("deltas", Writer, Human(Approval, Approved), *agents, outputs=[Revised], limits=UNLIMITED, **options)


async def approve_essay(system):
    await wait_until_runs_end(system)
    while not (requests := await system.requests()):
        await asyncio.sleep(0.01)
    await system.answer(requests[0].id, Approved(**requests[0].message.model_dump()))


async def list_revisions(run):
    return [Essay(**event.payload).model_dump() for event in await run.events() if event.topic == "essay"]


async def test_messages_survive_restarts_resharding_retry_and_forget(storage, monkeypatch):  # noqa: F811
    location, directory = storage
    expected = [essay.model_dump() for essay in list_essays(20)]
    logged_sizes, enqueue = [], FencedLog.enqueue

    def measure_and_enqueue(log, kind, data=b"", **options):
        logged_sizes.append(len(data))
        enqueue(log, kind, data, **options)

    monkeypatch.setattr(passivation, "MAX_RESIDENT_WAITING_RUNS", 0)
    async with run_app(build_writer_app(), location) as system:
        await system.publish(Essay(), session="desk", id="essay")
        while not await system.requests():
            await asyncio.sleep(0.01)
    async with run_app(build_writer_app(shards=2), location) as system:
        await approve_essay(system)
        (failure,) = (await (await system.get("essay")).result(check=False)).errors
        assert failure.payload == expected[15]
        await system.forget("archive")  # Rewrites a record that also has a delta.
    monkeypatch.setattr(Writer, "is_broken", False)
    async with run_app(build_writer_app(shards=2), location) as system:
        assert [dead_letter.failure for dead_letter in await system.dead_letters()] == [failure]
        run = await system.get("essay")
        with monkeypatch.context() as patch:
            patch.setattr(FencedLog, "enqueue", measure_and_enqueue)
            await run.retry()
            output = (await run.result()).output
        assert output.model_dump() == expected[20]
        assert sum(logged_sizes) < len(output.model_dump_json()) // 2
        assert await list_revisions(run) == expected[:20]
        await system.forget("desk")
        assert find_leaks(directory, [output.notes[0], output.notes[-1]]) == []


@pytest.mark.parametrize("cache_bytes", [0, 2**20])
async def test_offline_reads_and_replays_return_whole_messages(tmp_path, monkeypatch, cache_bytes):
    monkeypatch.setattr(sized_cache, "_MAX_CACHED_BYTES", cache_bytes)
    expected, observed = [essay.model_dump() for essay in list_essays(15)], []

    class Auditor(Agent):
        @on(observe=True)
        async def audit_essay(self, essay: Essay) -> None:
            observed.append(essay.model_dump())

    async with testing.start(build_writer_app(), journal=tmp_path) as system:
        run = await system.publish(Essay(), id="essay")
        await approve_essay(system)
        await run.result(check=False)
    async with testing.start(build_writer_app(Auditor), journal=tmp_path) as system:
        await system.replay("essay", to=Auditor)
        await system.settle()
        assert sorted(observed, key=lambda essay: essay["revision"]) == expected
        await system.forget("nobody")  # Zeroes the stale copies that SQLite leaves in unused space.
    note = expected[12]["notes"][-1][100:120].encode()
    assert sum(path.read_bytes().count(note) for path in tmp_path.glob("*.db")) <= 2  # Its event, and the replay.
    async with offline.read("deltas", tmp_path) as system:
        assert await list_revisions(await system.get("essay")) == expected
        assert [dead_letter.failure.payload for dead_letter in await system.dead_letters()] == expected[15:]


async def test_read_applies_each_delta_once(monkeypatch):
    app, message = build_graph(50)
    applied_counts, apply_deltas = [], payloads.apply_deltas

    def count_and_apply(base, deltas):
        applied_counts.append(len(deltas))
        return apply_deltas(base, deltas)

    async with testing.start(app) as system:
        run = await system.publish(message)
        await run.result()
        await system.crash("broker")
        monkeypatch.setattr(payloads, "apply_deltas", count_and_apply)
        assert len(await run.events()) == 51
    assert 45 <= sum(applied_counts) <= 50


async def test_missing_base_is_reported_as_corruption(tmp_path):
    app, message = build_graph(10)
    async with testing.start(app, journal=tmp_path) as system:
        await system.run(message, id="essay")
    execute_sql(tmp_path / "shard-0-of-1.db", "DELETE FROM records WHERE seq = 7")
    async with offline.read("deltas", tmp_path) as system:
        with pytest.raises(JournalError, match="run 'essay' lacks the message of its event"):
            await (await system.get("essay")).events()
