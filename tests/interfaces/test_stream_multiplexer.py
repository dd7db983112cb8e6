import asyncio
from itertools import pairwise

import pytest

from raybus import Agent, App, Context, Message, NotFound, on
from raybus.actors.broker.requests.commands import CommandHandler
from raybus.client.subscriptions import StreamCursor
from raybus.web import sse, stream_multiplexer
from raybus.web.stream_multiplexer import StreamMultiplexer
from tests.interfaces.test_gateway import build_echo_app, start_asgi_gateway, start_http_gateway
from tests.support.polling import wait_until

CHUNK_COUNT = 300
READER_COUNT = 40


class Prompt(Message):
    pass


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


async def test_readers_of_a_run_share_one_subscription_and_one_encoding(monkeypatch):
    is_released = asyncio.Event()

    class Streamer(Agent):
        @on
        async def stream_words(self, prompt: Prompt, ctx: Context) -> None:
            for index in range(CHUNK_COUNT):
                ctx.stream(f"word{index} ")
            await is_released.wait()

    subscriptions = count_calls(monkeypatch, CommandHandler, "stream_run")
    encodings = count_calls(monkeypatch, sse, "_encode_frame")
    joins = count_calls(monkeypatch, StreamMultiplexer, "_join_feed")
    async with start_asgi_gateway(App("prompt", Streamer)) as (system, http):
        run = await system.publish(Prompt())
        responses = asyncio.gather(*(http.get(f"/runs/{run.id}/events") for _ in range(READER_COUNT)))
        await wait_until(lambda: len(joins) == READER_COUNT)
        is_released.set()
        (text,) = {response.text for response in await responses}
    assert (text.count("event: chunk"), text.count("event: end")) == (CHUNK_COUNT, 1)
    assert (len(subscriptions), len(encodings)) == (1, CHUNK_COUNT + 2)


async def test_disconnect_ends_the_subscription_of_an_idle_stream(monkeypatch):
    joins = count_calls(monkeypatch, StreamMultiplexer, "_join_feed")
    leaves = count_calls(monkeypatch, StreamMultiplexer, "_leave_feed")
    async with start_http_gateway(build_echo_app()) as (_, http):
        location = (await http.post("/topics/ticket", json={"text": "hang"})).headers["location"]
        async with http.stream("GET", f"{location}/events") as response:
            await anext(response.aiter_bytes())
            assert len(joins) == 1
        await wait_until(lambda: leaves, timeout=10)


def format_frame(number):
    return b"%01000d" % number


async def iter_frames(cursor):
    for number in range(cursor.chunk_number + 1, CHUNK_COUNT + 1):
        yield StreamCursor(chunk_number=number), format_frame(number)


async def read_stream(stream):
    return b"".join([data async for data in stream])


async def test_readers_write_once_in_each_pass_of_the_event_loop():
    multiplexer, write_count, write_counts = StreamMultiplexer(), 0, [0]

    async def count_writes():
        nonlocal write_count
        async for _ in multiplexer.iter_data("run", iter_frames, StreamCursor(), is_final=True):
            write_count += 1

    readers = asyncio.gather(*(count_writes() for _ in range(READER_COUNT)))
    while not readers.done():
        write_counts.append(write_count)
        await asyncio.sleep(0)
    assert write_count > READER_COUNT
    assert max(after - before for before, after in pairwise(write_counts)) == 1


async def test_idle_readers_resume_one_in_each_pass_of_the_event_loop(monkeypatch):
    multiplexer, has_frame, turn_counts = StreamMultiplexer(), asyncio.Event(), [0]
    turns = count_calls(monkeypatch, stream_multiplexer, "_wait_for_loop_pass")

    async def iter_late_frame(cursor):
        await has_frame.wait()
        yield None, b"frame"

    streams = [
        multiplexer.iter_data("run", iter_late_frame, StreamCursor(), is_final=False) for _ in range(READER_COUNT)
    ]
    readers = asyncio.gather(*map(read_stream, streams))
    await asyncio.sleep(0)
    has_frame.set()
    while not readers.done():
        await asyncio.sleep(0)
        turn_counts.append(len(turns))
    assert readers.result() == [b"frame"] * READER_COUNT
    assert max(after - before for before, after in pairwise(turn_counts)) == 1


async def test_stalled_reader_holds_no_frames_and_loses_none(monkeypatch):
    monkeypatch.setattr(stream_multiplexer, "MAX_FEED_BYTES", 20_000)
    monkeypatch.setattr(stream_multiplexer, "_READ_AHEAD_BYTES", 5_000)
    multiplexer, expected = StreamMultiplexer(), b"".join(map(format_frame, range(1, CHUNK_COUNT + 1)))
    stalled, fast = (multiplexer.iter_data("run", iter_frames, StreamCursor(), is_final=True) for _ in range(2))
    first_data = await anext(stalled)
    assert await read_stream(fast) == expected
    (feed,) = multiplexer._feeds["run"]
    assert sum(map(len, feed.frames)) <= 20_000
    assert first_data + await read_stream(stalled) == expected
    assert multiplexer._feeds == {}


async def test_error_of_a_feed_reaches_its_reader():
    async def fail_after_one_frame(cursor):
        yield StreamCursor(1), b"first"
        raise NotFound("deleted")

    stream = StreamMultiplexer().iter_data("run", fail_after_one_frame, StreamCursor(), is_final=False)
    assert await anext(stream) == b"first"
    with pytest.raises(NotFound):
        await anext(stream)
