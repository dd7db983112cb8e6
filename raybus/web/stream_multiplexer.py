"""Shares one subscription, and its encoded frames, among the readers of a run."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Hashable
from contextlib import aclosing

from raybus.client.subscriptions import StreamCursor

FrameSource = Callable[[StreamCursor], AsyncGenerator[tuple[StreamCursor | None, bytes]]]
"""Yields each frame after a cursor, with its own cursor if it has one."""

MAX_FEED_BYTES = 8 * 2**20
"""The frames that a feed retains behind its fastest reader."""
_READ_AHEAD_BYTES = 2**20
_WRITE_BYTES = 64 * 2**10
_FRAMES_PER_LOOP_PASS = 100
_FRAME_OVERHEAD_BYTES = 300


async def _wait_for_loop_pass(pass_lock: asyncio.Lock) -> None:
    """Return after the earlier callers with `pass_lock`, and in a later pass of the event loop than they did."""
    async with pass_lock:
        await asyncio.sleep(0)


class _Feed:
    """The recent frames of one subscription. A frame's index counts from the first that the subscription yielded."""

    def __init__(self, source: FrameSource, start_cursor: StreamCursor, pass_lock: asyncio.Lock) -> None:
        self.frames: list[bytes] = []
        self.cursors = [start_cursor]
        """The cursor before each of `frames`, and the one after the last."""
        self.first_index = 0
        self.index_by_cursor = {start_cursor: 0}
        self.reader_count = 0
        self._has_update = asyncio.Event()
        self._wait_lock = asyncio.Lock()
        self._read_index = 0
        """The index that the fastest reader has reached."""
        self._unread_bytes = self._retained_bytes = 0
        self._has_demand = asyncio.Event()
        self.task = asyncio.create_task(self._append_frames(source(start_cursor), pass_lock))
        self.task.add_done_callback(lambda _: self._has_update.set())

    async def _append_frames(
        self, frames: AsyncGenerator[tuple[StreamCursor | None, bytes]], pass_lock: asyncio.Lock
    ) -> None:
        async with aclosing(frames):
            async for cursor, frame in frames:
                self.frames.append(frame)
                self.cursors.append(cursor or self.cursors[-1])
                end_index = self.first_index + len(self.frames)
                if cursor is not None:
                    self.index_by_cursor[cursor] = end_index
                self._unread_bytes += len(frame) + _FRAME_OVERHEAD_BYTES
                self._has_update.set()
                if self._unread_bytes > _READ_AHEAD_BYTES:
                    self._has_demand.clear()
                    await self._has_demand.wait()
                elif end_index % _FRAMES_PER_LOOP_PASS == 0:
                    await _wait_for_loop_pass(pass_lock)

    async def wait_for_frame(self, index: int) -> None:
        """Wait until the frame `index` exists or the feed has ended. Readers resume one in each pass of the loop."""
        async with self._wait_lock:
            while index >= self.first_index + len(self.frames) and not self.task.done():
                self._has_update.clear()
                await self._has_update.wait()

    def read(self, index: int) -> tuple[bytes, int, StreamCursor]:
        """Return up to about `_WRITE_BYTES` of the frames from `index`, and the index and cursor after them."""
        start = end = index - self.first_index
        frames, size_bytes = self.frames, 0
        for end, frame in enumerate(frames[start : start + 1_000], start + 1):  # noqa: B007
            size_bytes += len(frame)
            if size_bytes >= _WRITE_BYTES:
                break
        result = b"".join(frames[start:end]), self.first_index + end, self.cursors[end]
        if self.first_index + end > self._read_index:
            self._advance_read_index(end)
        return result

    def _advance_read_index(self, end: int) -> None:
        read_bytes = _measure_frames(self.frames[self._read_index - self.first_index : end])
        self._read_index = self.first_index + end
        self._unread_bytes -= read_bytes
        self._retained_bytes += read_bytes
        if self._unread_bytes <= _READ_AHEAD_BYTES:
            self._has_demand.set()
        if self._retained_bytes > MAX_FEED_BYTES:
            dropped_count = 0
            while self._retained_bytes > MAX_FEED_BYTES // 2:
                self._retained_bytes -= len(self.frames[dropped_count]) + _FRAME_OVERHEAD_BYTES
                self.index_by_cursor.pop(self.cursors[dropped_count], None)
                dropped_count += 1
            del self.frames[:dropped_count], self.cursors[:dropped_count]
            self.first_index += dropped_count


def _measure_frames(frames: list[bytes]) -> int:
    return sum(map(len, frames)) + _FRAME_OVERHEAD_BYTES * len(frames)


class StreamMultiplexer:
    """Serves the streams of one gateway. They take turns, one in each pass of the event loop."""

    def __init__(self) -> None:
        self._feeds: dict[Hashable, list[_Feed]] = {}
        # With one lock, a new stream or a feed would wait for a write to every open stream.
        self._admission_lock, self._feed_lock, self._write_lock = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()

    async def wait_for_admission(self) -> None:
        """Wait behind the other requests that open a stream, so that a burst of them does not stall the loop."""
        await _wait_for_loop_pass(self._admission_lock)

    async def iter_data(
        self, key: Hashable, source: FrameSource, cursor: StreamCursor, *, is_final: bool
    ) -> AsyncGenerator[bytes]:
        """Yield the frames of `source` after `cursor`, several at a time.

        Readers with equal `key` share a feed. With `is_final`, the stream cannot change, so a feed that has ended is
        shared too. A reader that falls `MAX_FEED_BYTES` behind continues on another feed.
        """
        while True:
            feed = self._join_feed(key, source, cursor, is_final)
            try:
                index = feed.index_by_cursor[cursor]
                while index >= feed.first_index:
                    if index < feed.first_index + len(feed.frames):
                        await _wait_for_loop_pass(self._write_lock)
                        if index >= feed.first_index:
                            data, index, cursor = feed.read(index)
                            yield data
                    elif feed.task.done():
                        feed.task.result()
                        return
                    else:
                        await feed.wait_for_frame(index)
            finally:
                self._leave_feed(key, feed)

    def _join_feed(self, key: Hashable, source: FrameSource, cursor: StreamCursor, is_final: bool) -> _Feed:
        feeds = self._feeds.setdefault(key, [])
        for feed in feeds:
            if cursor in feed.index_by_cursor and (not feed.task.done() or (is_final and not feed.task.exception())):
                break
        else:
            feeds.append(feed := _Feed(source, cursor, self._feed_lock))
        feed.reader_count += 1
        return feed

    def _leave_feed(self, key: Hashable, feed: _Feed) -> None:
        feed.reader_count -= 1
        if not feed.reader_count:
            feed.task.cancel()
            self._feeds[key].remove(feed)
            if not self._feeds[key]:
                del self._feeds[key]
