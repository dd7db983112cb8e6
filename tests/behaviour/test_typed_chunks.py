"""Messages as chunks: `ctx.stream(message)` and `Chunk.data`."""

import json

import httpx
import pytest

from raybus import Agent, Blob, Chunk, Context, Event, Gap, Message, on
from raybus.web import gateway
from tests.support.systems import start_system


class Begin(Message):
    pass


class Progress(Message):
    percent: int
    note: str = ""


class Attachment(Message):
    file: Blob


def create_streamer(stream):
    class Streamer(Agent):
        @on
        async def handle(self, message: Begin, ctx: Context) -> None:
            await stream(ctx)

    return Streamer


async def collect_items(stream):
    """Return the chunks and gaps that a reader gets after the run has ended."""
    async with start_system(create_streamer(stream)) as system:
        run = await system.publish(Begin())
        await run.result()
        return [item async for item in run.stream() if not isinstance(item, Event)]


async def stream_mixed_chunks(ctx):
    ctx.stream("Working")
    ctx.stream(Progress(percent=50))
    ctx.stream(Event(topic="no.such.class", payload={"n": 1}))
    ctx.stream(Event(topic="progress", payload={"percent": "half"}))


async def test_chunk_data_is_the_message_or_an_event_if_no_class_loads_it():
    assert [(chunk.text, chunk.data) for chunk in await collect_items(stream_mixed_chunks)] == [
        ("Working", None),
        ("", Progress(percent=50)),
        ("", Event(topic="no.such.class", payload={"n": 1})),
        ("", Event(topic="progress", payload={"percent": "half"})),
    ]


async def test_retraction_resends_the_remaining_text_and_messages_in_order():
    async def stream(ctx):
        async def stream_and_retract():
            ctx.stream("wrong")
            ctx.stream(Progress(percent=99))
            ctx.retract()

        for content in ("a", "b", Progress(percent=1), Progress(percent=2), "c"):
            ctx.stream(content)
        await ctx.step("draft", stream_and_retract)
        ctx.stream("d")

    chunks = [chunk.data or chunk.text for chunk in await collect_items(stream) if chunk.attempt == 2]
    assert chunks == ["ab", Progress(percent=1), Progress(percent=2), "c", "d"]


async def test_chunks_of_a_retried_run_follow_those_of_its_failed_attempt():
    async def stream(ctx):
        ctx.stream("Working")
        if ctx.attempt == 1:
            raise ConnectionError
        ctx.stream(Progress(percent=100))

    async with start_system(create_streamer(stream)) as system:
        run = await system.publish(Begin())
        await run.result(check=False)
        await run.retry()
        await run.result()
        chunks = [(item.attempt, item.data or item.text) async for item in run.stream() if not isinstance(item, Event)]
    assert chunks == [(1, "Working"), (2, "Working"), (2, Progress(percent=100))]


async def test_large_messages_evict_each_other_but_no_text():
    async def stream(ctx):
        async def retract_nothing():
            ctx.retract()

        ctx.stream("first")
        for percent in range(8):
            ctx.stream(Progress(percent=percent, note="x" * 500_000))
        await ctx.step("retract", retract_nothing)

    items = await collect_items(stream)
    chunks = [item for item in items if isinstance(item, Chunk)]
    assert [(chunk.attempt, chunk.text) for chunk in chunks if chunk.text] == [(1, "first"), (2, "first")]
    assert [chunk.data.percent for chunk in chunks if chunk.data] == [4, 5, 6, 7]
    assert [item for item in items if isinstance(item, Gap)] == [Gap(8)]


@pytest.mark.parametrize(
    ("content", "reason", "detail"),
    [
        (lambda: Attachment(file=Blob.from_bytes(b"x")), "invalid", "Publish the message instead"),
        (lambda: Progress(percent=1, note="x" * 2**25), "size", "the chunk"),
        (lambda: {"percent": 1}, "error", "a string or a message, not a dict"),
    ],
)
async def test_unusable_chunk_fails_the_turn_with_its_cause(content, reason, detail):
    async def stream(ctx):
        ctx.stream(content())

    async with start_system(create_streamer(stream)) as system:
        (failure,) = (await system.run(Begin(), check=False)).errors
    assert failure.reason == reason
    assert detail in failure.detail


async def test_server_sent_chunk_has_the_topic_and_payload_of_its_message():
    async with start_system(create_streamer(stream_mixed_chunks)) as system:
        result = await system.run(Begin())
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(gateway(system)), base_url="http://localhost"
        ) as client:
            frames = (await client.get(f"/runs/{result.id}/events")).text.split("\n\n")
    chunks = [json.loads(frame.partition("data: ")[2]) for frame in frames if "event: chunk" in frame]
    assert [(chunk["text"], chunk.get("data")) for chunk in chunks[:3]] == [
        ("Working", None),
        ("", {"topic": "progress", "payload": {"percent": 50, "note": ""}}),
        ("", {"topic": "no.such.class", "payload": {"n": 1}}),
    ]
