"""Large joins, results, listings and queues, with the byte limits scaled down."""

import asyncio
import contextlib
import tracemalloc
from pathlib import Path

import msgspec
import pytest

from raybus import Agent, Context, Event, Human, Limits, Message, on, reports
from raybus.actors.broker.execution import dispatcher
from raybus.actors.broker.state import model, passivation, payload_store
from raybus.actors.protocol import size_limits, wire
from raybus.client import bounded_map, results, subscriptions
from tests.support.polling import wait_until
from tests.support.systems import get_failure_reasons, start_system

PAGE_BYTES = 50_000
TEXT_BYTES = 20_000


class Split(Message):
    count: int
    target: str


class Section(Message):
    index: int
    target: str


class Part(Message):
    text: str


class Page(Message):
    text: str


class Rejected(Message):
    text: str


class Review(Message):
    text: str


class Total(Message):
    value: int


def make_text(index):
    return f"{index:04}".ljust(TEXT_BYTES, "x")


class Writer(Agent):
    @on
    async def split_book(self, split: Split, ctx: Context) -> list[Section] | list[Page] | None:
        if split.target == "messages":
            return [Page(text=make_text(index)) for index in range(split.count)]
        if split.target != "steps":
            return [Section(index=index, target=split.target) for index in range(split.count)]
        for index in range(split.count):
            await ctx.step("write", make_text, index)
        return None

    @on
    async def write_section(self, section: Section) -> Part | Page | Rejected | Review:
        message_type = {"join": Part, "output": Page, "failure": Rejected, "human": Review}[section.target]
        return message_type(text=make_text(section.index))

    @on
    async def join_parts(self, parts: list[Part]) -> Total:
        return Total(value=sum(int(part.text[:4]) for part in parts))

    @on
    async def reject_text(self, rejected: Rejected) -> None:
        raise ValueError("rejected")


def start_writer(**options):
    return start_system(Writer.options(retries=0), Human(Review, Total), outputs=[Page, Total], **options)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(size_limits, "PAGE_BYTES", PAGE_BYTES)
    monkeypatch.setattr(size_limits, "MAX_TOTAL_BYTES", 10 * TEXT_BYTES)
    monkeypatch.setattr(payload_store, "MAX_RESIDENT_BYTES", 2 * TEXT_BYTES)


def record_response_sizes(system, monkeypatch):
    """Return a list that receives the encoded size of each message from a broker to `system`."""
    sizes = []
    for connection in system._client._connections.values():

        def on_items(items, on_items=connection.on_items):
            sizes.extend(len(msgspec.msgpack.encode(item)) for item in items)
            on_items(items)

        monkeypatch.setattr(connection, "on_items", on_items)
    return sizes


@pytest.mark.parametrize(
    ("target", "subject"),
    [("join", "the input of writer.join_parts"), ("messages", "the turn's messages"), ("steps", "step results")],
)
async def test_turn_over_the_total_size_fails_only_its_run(target, subject):
    async with start_writer() as system:
        large, small = await asyncio.gather(
            *(system.run(Split(count=count, target=target), check=False) for count in (12, 5))
        )
        assert (get_failure_reasons(large), small.status, await system.restarts()) == (["size"], "done", [])
        assert subject in large.errors[0].detail
        assert "Blob" in large.errors[0].detail


async def test_join_gets_the_payloads_that_waited_on_disk():
    async with start_writer() as system:
        assert (await system.run(Split(count=8, target="join"))).output.value == sum(range(8))


async def test_large_result_keeps_one_copy_of_its_text_and_its_original_outputs(monkeypatch):
    class Book(Message):
        title: str
        pages: list[Page]

    class Binder(Agent):
        @on
        async def bind_books(self, split: Split) -> list[Book]:
            pages = [Page(text=text) for text in (make_text(0), "short", 'Ça va, "Zoë"?\n' * 500, make_text(0))]
            return [Book(title=f"Volume {index}", pages=pages) for index in range(split.count)]

    monkeypatch.setattr(results, "_MAX_DUPLICATED_BYTES", TEXT_BYTES)
    async with start_system(Binder, outputs=[Book]) as system:
        result = await system.run(Split(count=3, target=""))
    expected_view, expected_book = result.to_dict(), result.one(Book)
    assert result.output == expected_book
    segments = [segment for segments in result._segments_by_index.values() for segment in segments]
    assert sum(len(segment) for segment in segments if isinstance(segment, bytes)) < 500
    assert [bool(envelope.payload) for envelope in result._response.outputs] == [True, False, False]
    assert any(segment is result.output.pages[2].text for segment in segments)
    result.output.pages.clear()
    assert (result.to_dict(), result.one(Book)) == (expected_view, expected_book)


async def test_large_result_and_history_arrive_whole_in_small_messages(monkeypatch):
    monkeypatch.setattr(subscriptions, "_MAX_BUFFERED_STREAM_BYTES", 2 * PAGE_BYTES)
    expected_texts = [make_text(index) for index in range(30)]
    async with start_writer() as system:
        sizes = record_response_sizes(system, monkeypatch)
        run = await system.publish(Split(count=30, target="output"))
        live_events = [event async for event in run.stream()]
        result, events = await run.result(), await run.events()
        assert sorted(output.text for output in result.outputs) == expected_texts
        assert [event.payload["text"] for event in events if event.topic == "page"] == [
            output.text for output in result.outputs
        ]
        assert live_events == [event async for event in run.stream()] == events
        report = await reports.run(system, run.id, clip=20)
        assert (len(report["outputs"]), report["status"]) == (30, "done")
        assert max(sizes) < PAGE_BYTES + 2 * TEXT_BYTES


@pytest.mark.parametrize("shards", [1, 2])
async def test_dead_letters_are_paged(monkeypatch, shards):
    monkeypatch.setattr(reports, "MAX_PAGE_PAYLOAD_BYTES", 5 * TEXT_BYTES)
    async with start_writer(shards=shards) as system:
        sizes = record_response_sizes(system, monkeypatch)
        for _ in range(4):
            assert len((await system.run(Split(count=6, target="failure"), check=False)).errors) == 6
        dead_letters = await system.dead_letters()
        assert sorted(letter.failure.payload["text"] for letter in dead_letters) == sorted(
            map(make_text, [*range(6)] * 4)
        )
        assert await system.dead_letters(limit=7) == dead_letters[-7:]
        pages = [await reports.dead_letters(system)]
        while pages[-1]["next"]:
            pages.append(await reports.dead_letters(system, cursor=pages[-1]["next"]))
        assert [len(page["dead_letters"]) for page in pages] == [5, 5, 5, 5, 4]
        assert len({letter["event"] for page in pages for letter in page["dead_letters"]}) == 24
        assert len((await reports.dead_letters(system, clip=100))["dead_letters"]) == 24
        assert max(sizes) < PAGE_BYTES + 3 * TEXT_BYTES


async def test_runs_are_paged(monkeypatch):
    monkeypatch.setattr(size_limits, "PAGE_BYTES", 3 * size_limits.ITEM_OVERHEAD_BYTES)
    monkeypatch.setattr("raybus.actors.broker.requests.queries._MAX_LISTED_RUNS", 3)
    async with start_writer() as system:
        run_ids = [(await system.run(Split(count=0, target="output"))).id for _ in range(10)]
        assert len(await system.query_shard(0, wire.ListRuns())) == 3
        assert [run.id for run in await system.runs()] == run_ids
        assert [run.id for run in await system.runs(limit=6)] == run_ids[-6:]


async def test_requests_of_resident_and_passivated_runs_are_paged(monkeypatch):
    monkeypatch.setattr(passivation, "MAX_RESIDENT_WAITING_RUNS", 2)
    async with start_writer() as system:
        for _ in range(4):
            await system.publish(Split(count=5, target="human"))
        await system.settle()
        sizes = record_response_sizes(system, monkeypatch)
        texts = [request.message.text for request in await system.requests(Review)]
        assert sorted(texts) == sorted(map(make_text, [*range(5)] * 4))
        assert len(await reports.requests(system, clip=10)) == 20
        with pytest.raises(ValueError, match="Lower limit, or set clip"):
            await reports.requests(system)
        assert max(sizes) < PAGE_BYTES + 2 * TEXT_BYTES


def create_blocked_reader():
    """Return an agent that reads a `Part` only once the returned event is set."""
    is_released = asyncio.Event()

    class Reader(Agent):
        @on
        async def read_part(self, part: Part) -> Total:
            await is_released.wait()
            return Total(value=int(part.text[:4]))

    return Reader, is_released


@pytest.mark.parametrize("ordered", [True, False])
async def test_map_reads_no_further_than_its_byte_limit(monkeypatch, ordered):
    monkeypatch.setattr(bounded_map, "MAX_IN_FLIGHT_BYTES", 5 * TEXT_BYTES)
    reader, is_released = create_blocked_reader()
    is_released.set()
    values, in_flight_counts = [], []

    def iter_parts():
        for index in range(30):
            in_flight_counts.append(index - len(values))
            yield Event(topic="part", payload={"text": make_text(index)})

    async with start_system(reader, outputs=[Total]) as system:
        async for result in system.map(iter_parts(), ordered=ordered):
            values.append(result.output.value)
    assert (sorted(values), max(in_flight_counts)) == (list(range(30)), 4)


async def test_queued_payloads_of_a_session_wait_on_disk_across_a_restart(tmp_path):
    reader, is_released = create_blocked_reader()
    text_bytes, count = 200_000, 50
    async with start_system(reader, outputs=[Total], journal_directory=tmp_path) as system:
        tracemalloc.start()
        try:
            runs = [
                await system.publish(Part(text=f"{index:04}".ljust(text_bytes)), session="one")
                for index in range(count)
            ]
            await system.crash("broker")
            assert await runs[-1].status() == "running"
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert peak_bytes < count * text_bytes / 3
        is_released.set()
        assert [(await run.result()).output.value for run in runs] == list(range(count))


def test_store_releases_memory_and_its_file_with_the_last_reference():
    store = payload_store.PayloadStore()
    texts = [make_text(index).encode() for index in range(5)]
    payloads = list(map(store.hold_payload, texts))
    assert (store.resident_bytes, store.spilled_count) == (2 * TEXT_BYTES, 3)
    assert list(map(payload_store.load_payload, payloads)) == texts
    payloads.clear()
    assert (store.resident_bytes, store.spilled_count, store._file) == (0, 0, None)


def read_spill_files():
    """Return the contents of the unnamed files that this process has open."""
    contents = []
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if path.readlink().name.startswith("#") and path.is_file():
                contents.append(path.read_bytes())
    return b"".join(contents)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs procfs")
async def test_forget_erases_the_payloads_that_waited_on_disk(monkeypatch):
    monkeypatch.setattr(payload_store, "MAX_RESIDENT_BYTES", 0)
    reader, is_released = create_blocked_reader()
    async with start_system(reader, outputs=[Total], limits=Limits(deadline=600)) as system:
        for session in ["erased", "kept"] * 30:
            await system.publish(Part(text="0000" + f"<{session}>" * TEXT_BYTES), session)
        assert b"<erased>" in read_spill_files()
        await system.forget("erased", cancel=True)
        contents = read_spill_files()
        assert (b"<erased>" in contents, b"<kept>" in contents) == (False, True)
        is_released.set()


async def test_replica_gets_no_more_turns_than_its_byte_limit_unless_they_wait(monkeypatch):
    monkeypatch.setattr(model, "MAX_ACTIVE_INPUT_BYTES", 3 * TEXT_BYTES)
    monkeypatch.setattr(dispatcher, "_MAX_BATCH_BYTES", 0)
    started_texts, is_released = [], asyncio.Event()

    class Reader(Agent):
        @on
        async def read_page(self, page: Page, ctx: Context) -> Total:
            return await ctx.ask(Part(text=page.text), Total)

        @on
        async def read_part(self, part: Part) -> Total:
            started_texts.append(part.text)
            await is_released.wait()
            return Total(value=int(part.text[:4]))

    async with start_system(Reader, outputs=[Total]) as system:
        runs = [await system.publish(Page(text=make_text(index))) for index in range(10)]
        await wait_until(lambda: len(started_texts) >= 3)
        assert [(agent.queued, len(started_texts)) for agent in await system.agents()] == [(7, 3)]
        is_released.set()
        assert [(await run.result()).output.value for run in runs] == list(range(10))


@pytest.mark.parametrize("asks_per_turn", [1, 60])
async def test_memory_of_a_run_does_not_grow_with_its_finished_asks(monkeypatch, asks_per_turn):
    monkeypatch.setattr(size_limits, "MAX_TOTAL_BYTES", 2**30)
    monkeypatch.setattr(payload_store, "MAX_RESIDENT_BYTES", 2**30 if asks_per_turn == 1 else 0)
    ask_count, text_bytes, memory_sizes = 60, 100_000, []

    class Moderator(Agent):
        @on
        async def moderate(self, page: Page, ctx: Context) -> Page | None:
            index = int(page.text[:4])
            for _ in range(asks_per_turn):
                index = (await ctx.ask(Part(text=f"{index:04}".ljust(text_bytes)), Total)).value
            traces = tracemalloc.take_snapshot().traces if index == ask_count else ()
            memory_sizes.append(sum(trace.size for trace in traces if trace.size >= text_bytes))
            return Page(text=f"{index:04}".ljust(text_bytes)) if index < ask_count else None

    class Speaker(Agent):
        @on
        async def speak(self, part: Part) -> Total:
            return Total(value=int(part.text[:4]) + 1)

    async with start_system(Moderator, Speaker, outputs=[], limits=Limits(max_hops=None)) as system:
        tracemalloc.start()
        try:
            await system.run(Page(text="0000"))
        finally:
            tracemalloc.stop()
    assert memory_sizes[-1] < ask_count * text_bytes / 4
