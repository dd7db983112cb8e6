"""Runs many messages with a bounded number and size in flight."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from raybus.actors.protocol.wire import RunResultResponse

K = TypeVar("K")
M = TypeVar("M")

MAX_IN_FLIGHT_BYTES = 128 * 2**20


def _measure_result(response: RunResultResponse) -> int:
    size_bytes = 0
    for output in response.outputs:
        size_bytes += len(output.payload)
    for dead_letter in response.dead_letters:
        size_bytes += len(dead_letter.failure)
    return size_bytes


async def map_bounded(
    messages: Iterable[M] | AsyncIterable[M],
    start_run: Callable[[M], tuple[K, "asyncio.Future[Any]", int]],
    concurrency: int,
    ordered: bool,
) -> AsyncGenerator[tuple[K, "asyncio.Future[Any]"], None]:
    """Call `start_run` on each message, and yield each key and future that it returns once that future is done.

    `start_run` also returns the message's size. No run starts while `concurrency` futures are unyielded, or while their
    messages and expected results reach `MAX_IN_FLIGHT_BYTES`. With `ordered`, futures are yielded in input order. If
    `messages` raises, the futures of the runs that have started are yielded before the exception propagates.
    """
    keys_by_future: dict[asyncio.Future[Any], tuple[K, int]] = {}
    message_bytes = result_bytes = 0  # The sum over the unyielded runs, and a moving average.
    yield_queue: deque[asyncio.Future[Any]] = deque()
    has_capacity, has_update = asyncio.Event(), asyncio.Event()

    def enqueue_future(future: "asyncio.Future[Any]") -> None:
        yield_queue.append(future)
        has_update.set()

    def is_below_byte_limit() -> bool:
        return message_bytes + result_bytes * len(keys_by_future) < MAX_IN_FLIGHT_BYTES

    def start_message(message: M) -> bool:
        """Start the run of `message`, and return whether a limit is reached."""
        nonlocal message_bytes
        key, future, size_bytes = start_run(message)
        keys_by_future[future] = key, size_bytes
        message_bytes += size_bytes
        if ordered:
            enqueue_future(future)
        else:
            future.add_done_callback(enqueue_future)
        if len(keys_by_future) < concurrency and is_below_byte_limit():
            return False
        has_capacity.clear()
        return True

    async def consume_messages() -> None:
        try:
            if isinstance(messages, AsyncIterable):
                async for message in messages:
                    if start_message(message):
                        await has_capacity.wait()
            else:
                for message in messages:
                    if start_message(message):
                        await has_capacity.wait()
        finally:
            has_update.set()

    consumer_task = asyncio.create_task(consume_messages())
    try:
        while keys_by_future or not consumer_task.done():
            if yield_queue:
                future = yield_queue.popleft()
                if not future.done():
                    with suppress(Exception):
                        await future
                key, size_bytes = keys_by_future.pop(future)
                message_bytes -= size_bytes
                if not future.cancelled() and future.exception() is None:
                    result_bytes += (_measure_result(future.result()) - result_bytes) // 8
                if is_below_byte_limit():
                    has_capacity.set()
                yield key, future
            else:
                has_update.clear()
                await has_update.wait()
        await consumer_task
    finally:
        consumer_task.cancel()
        for future in keys_by_future:
            if not future.cancel() and not future.cancelled():
                future.exception()  # Marks it as retrieved, so that asyncio does not log it.
