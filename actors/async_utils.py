"""asyncio helpers: timeouts on the injected clock, condition waits, and groups of background tasks."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from raybus.actors.clock import Clock

T = TypeVar("T")


async def wait_for_any(clock: Clock, timeout: float | None, *futures: "asyncio.Future[Any]") -> bool:
    """Wait until one of `futures` is done, and return whether one is. No future is cancelled.

    `timeout` is in seconds on `clock`. `None` waits indefinitely.
    """
    if not any(future.done() for future in futures):
        wakeup = asyncio.Event()

        def set_wakeup(_: object = None) -> None:
            wakeup.set()

        timer = None if timeout is None else clock.call_later(timeout, set_wakeup)
        for future in futures:
            future.add_done_callback(set_wakeup)
        try:
            await wakeup.wait()
        finally:
            for future in futures:
                future.remove_done_callback(set_wakeup)
            if timer:
                timer.cancel()
    return any(future.done() for future in futures)


async def cancel_and_wait(*tasks: "asyncio.Future[Any]") -> None:
    """Cancel `tasks`, wait until they are done, and discard their exceptions."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def run_with_timeout(clock: Clock, timeout: float | None, coroutine: Coroutine[Any, Any, T]) -> T | None:
    """Return the result of `coroutine`, or cancel it and return `None` after `timeout` seconds on `clock`."""
    task = asyncio.create_task(coroutine)
    try:
        return task.result() if await wait_for_any(clock, timeout, task) else None
    finally:
        await cancel_and_wait(task)


class ChangeNotifier:
    """A condition variable without a lock, for state that only one event loop changes."""

    def __init__(self) -> None:
        self._next_change = asyncio.Event()

    def notify(self) -> None:
        """Make every waiter evaluate its condition again."""
        self._next_change.set()
        self._next_change = asyncio.Event()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Return once `condition()` is true. The condition is evaluated now and after each `notify`."""
        while not condition():
            await self._next_change.wait()


class BackgroundTasks:
    """A group of tasks that `close` cancels. A task's exception is passed to `on_error`, or else discarded."""

    def __init__(self, on_error: Callable[[BaseException], None] | None = None) -> None:
        self._on_error = on_error
        self._tasks: dict[asyncio.Task[Any], None] = {}

    def start(self, coroutine: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """Run `coroutine` in a new task of this group, and return the task."""
        task = asyncio.create_task(coroutine)
        self._tasks[task] = None
        task.add_done_callback(self._on_task_done)
        return task

    async def close(self) -> None:
        """Cancel and await every task, including those that are started in the meantime."""
        while self._tasks:
            await cancel_and_wait(*self._tasks)
            await asyncio.sleep(0)

    def _on_task_done(self, task: "asyncio.Task[Any]") -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()) and self._on_error:
            self._on_error(error)
