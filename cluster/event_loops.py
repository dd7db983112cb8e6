"""Event loops on other threads."""

import asyncio
import concurrent.futures
import contextlib
import sys
import threading
from collections.abc import AsyncIterator, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, TypeVar

T = TypeVar("T")

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop


def create_event_loop() -> asyncio.AbstractEventLoop:
    """Return a new uvloop event loop, or a standard one on Windows."""
    return new_event_loop()


async def run_on_loop(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on `loop`, which belongs to another thread, and return its result."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))


@contextlib.asynccontextmanager
async def run_in_background(
    thread_name: str,
    context: AbstractAsyncContextManager[T],
    outer_context: AbstractContextManager[object] | None = None,
) -> AsyncIterator[T]:
    """Enter `context` on a dedicated thread and event loop, so that it keeps running if the caller's loop blocks.

    The thread enters `outer_context` before its loop runs, and exits it afterwards. Both operations may block.
    """
    loop, exit_requested = create_event_loop(), asyncio.Event()
    entered: concurrent.futures.Future[T] = concurrent.futures.Future()
    exited: concurrent.futures.Future[None] = concurrent.futures.Future()
    # A running future cannot be cancelled, so cancelling the caller leaves both futures intact.
    entered.set_running_or_notify_cancel()
    exited.set_running_or_notify_cancel()

    async def run_context() -> None:
        async with contextlib.AsyncExitStack() as stack:
            enter_task = asyncio.create_task(stack.enter_async_context(context))
            exit_request_task = asyncio.create_task(exit_requested.wait())
            await asyncio.wait([enter_task, exit_request_task], return_when=asyncio.FIRST_COMPLETED)
            enter_task.cancel()
            entered.set_result(await enter_task)
            await exit_request_task

    def run_thread() -> None:
        try:
            with (
                contextlib.closing(loop),
                outer_context or contextlib.nullcontext(),
                asyncio.Runner(loop_factory=lambda: loop) as runner,
            ):
                runner.run(run_context())
        except BaseException as error:
            (exited if entered.done() else entered).set_exception(error)
        if not exited.done():
            exited.set_result(None)

    threading.Thread(target=run_thread, name=thread_name, daemon=True).start()
    try:
        yield await asyncio.wrap_future(entered)
    finally:
        # The loop is already closed if entering `context` failed.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(exit_requested.set)
        await asyncio.wrap_future(exited)
