"""A failed message is stored once, and every read returns the whole `Failure`."""

import pytest

from raybus import Agent, App, Context, Failure, Limits, Message, offline, on, testing
from raybus.actors import sized_cache

PAGE_COUNT = 5


class Page(Message):
    text: str


class Book(Message):
    mode: str


class Parser(Agent):
    is_broken = True

    @on
    async def parse_page(self, page: Page) -> None:
        if Parser.is_broken:
            raise ValueError("the page cannot be parsed")


class Splitter(Agent):
    @on
    async def split_book(self, book: Book, ctx: Context) -> None:
        if book.mode == "ask":
            await ctx.ask(Page(text=make_text(0)), Book)
        for index in range(PAGE_COUNT):
            ctx.publish(Page(text=make_text(index)))


def make_text(index):
    return f"<page {index}>" + 'Naïve "quoted" text.\n' * 200


def count_copies(directory, index):
    return sum(path.read_bytes().count(f"<page {index}>".encode()) for path in directory.glob("*.db"))


def list_texts(failures: list[Failure]):
    return sorted(failure.payload["text"] for failure in failures)


@pytest.mark.parametrize(
    ("message", "failure_count"),
    [(Page(text=make_text(0)), 1), (Book(mode="publish"), PAGE_COUNT), (Book(mode="ask"), 1)],
    ids=["entry", "fan-out", "ask"],
)
async def test_failed_message_is_stored_once_and_read_whole(tmp_path, monkeypatch, message, failure_count):
    monkeypatch.setattr(sized_cache, "_MAX_CACHED_BYTES", 0)
    expected = [make_text(index) for index in range(failure_count)]
    async with testing.start(App("books", Parser, Splitter), journal=tmp_path) as system:
        failures = (await system.run(message, id="book", check=False)).errors
        assert list_texts(failures) == expected
        await system.forget("nobody")  # Zeroes the stale copies that SQLite leaves in unused space.
    assert [count_copies(tmp_path, index) for index in range(failure_count)] == [1] * failure_count
    async with offline.read("books", tmp_path) as system:
        assert list_texts([dead_letter.failure for dead_letter in await system.dead_letters()]) == expected
    async with testing.start(App("books", Parser, Splitter, shards=2), journal=tmp_path) as system:
        run = await system.get("book")
        assert (await run.result(check=False)).errors == failures
        events = [event for event in await run.events() if event.topic == "error.page"]
        assert sorted(event.payload["payload"]["text"] for event in events) == expected
        if message != Book(mode="ask"):
            monkeypatch.setattr(Parser, "is_broken", False)
            await run.retry()
            assert (await run.result()).status == "done"


async def test_run_id_that_is_used_again_gets_its_own_message():
    async with testing.start(App("books", Parser, Splitter)) as system:
        for index in range(2):
            await system.run(Page(text=make_text(index)), session="ann", id="page", check=False)
            await system.crash("broker")
            assert list_texts([letter.failure for letter in await system.dead_letters()]) == [make_text(index)]
            await system.forget("ann")


async def test_limit_violation_keeps_its_message():
    async with testing.start(App("books", Parser, Splitter)) as system:
        result = await system.run(Book(mode="publish"), limits=Limits(max_steps=1), check=False)
        assert [letter.failure for letter in await system.dead_letters()] == result.errors
        assert (result.errors[0].reason, list_texts(result.errors)) == ("steps", [make_text(0)])
