"""Lets code on another thread or event loop run a step, which needs the turn's event loop."""

import asyncio
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias

AsyncCall: TypeAlias = Callable[..., Awaitable[Any]]
"""Calls the function that a hook has replaced, on the thread or loop of the hook's caller."""
CallHandler: TypeAlias = Callable[[AsyncCall], Coroutine[Any, Any, Any]]

MAX_THREAD_COUNT = 10_000

_thread_state = threading.local()
_prepared_loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


def prepare_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Enlarge the default executor of `loop`. A synchronous node holds a thread while it waits for a rate."""
    if loop not in _prepared_loops:
        _prepared_loops.add(loop)
        loop.set_default_executor(ThreadPoolExecutor(MAX_THREAD_COUNT, "raybus-graph"))


def get_blocked_loop() -> asyncio.AbstractEventLoop | None:
    """Return the event loop that cannot run until the calling synchronous code returns."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return getattr(_thread_state, "blocked_loop", None)


def propagate_blocked_loop(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` for a worker thread that the caller will wait for synchronously."""
    blocked_loop = get_blocked_loop()

    def run_function(*args: Any, **options: Any) -> Any:
        _thread_state.blocked_loop = blocked_loop
        try:
            return function(*args, **options)
        finally:
            _thread_state.blocked_loop = None

    return run_function


def run_from_thread(loop: asyncio.AbstractEventLoop, handler: CallHandler, function: Callable[..., Any]) -> Any:
    """Run `handler` on `loop` and return its result. Its calls of `function` run on this thread meanwhile."""
    calls: SimpleQueue[tuple[Context, Callable[[], Any], Future[Any]] | None] = SimpleQueue()

    async def call_function(*args: Any, **options: Any) -> Any:
        future: Future[Any] = Future()
        calls.put((copy_context(), partial(function, *args, **options), future))
        return await asyncio.wrap_future(future)

    outcome = asyncio.run_coroutine_threadsafe(handler(call_function), loop)
    outcome.add_done_callback(lambda _: calls.put(None))
    for context, bound_function, future in iter(calls.get, None):
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(context.run(bound_function))
            except BaseException as error:
                future.set_exception(error)
    if outcome.cancelled():  # `result` would raise an `Exception`, which a graph's error handling may catch.
        raise asyncio.CancelledError
    return outcome.result()


async def run_from_other_loop(
    loop: asyncio.AbstractEventLoop, handler: CallHandler, function: Callable[..., Coroutine[Any, Any, Any]]
) -> Any:
    """Run `handler` on `loop` and return its result. Its calls of `function` run on the caller's loop."""
    own_loop = asyncio.get_running_loop()

    def call_function(*args: Any, **options: Any) -> Awaitable[Any]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(function(*args, **options), own_loop))

    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(handler(call_function), loop))
