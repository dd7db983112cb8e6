"""The only module that reads asyncio's private attributes. They say what a suspended task is waiting for."""

import asyncio
import gc
import sys
import traceback
from operator import attrgetter
from types import AsyncGeneratorType, CoroutineType, FrameType
from typing import Any

_SYNCHRONIZATION_MODULES = frozenset({"asyncio.locks", "asyncio.queues", "asyncio.taskgroups"})
_AWAITABLE_WRAPPERS = frozenset({"async_generator_asend", "async_generator_athrow", "coroutine_wrapper"})
_TIMEOUT_FUNCTIONS = frozenset({("asyncio.timeouts", "_on_timeout"), ("asyncio.tasks", "_cancel_and_wait")})
_JOINING_FUNCTIONS = frozenset({"_wait", "wait_for", "__aexit__"})


def _require_private_api(path: str) -> Any:
    """Return the attribute of `asyncio` at the dotted `path`. Raises `ImportError` if this Python lacks it."""
    try:
        return attrgetter(path)(asyncio)
    except AttributeError:
        raise ImportError(
            f"raybus needs asyncio.{path}, which Python {sys.version.split()[0]} lacks. "
            "Use an earlier Python, or upgrade raybus."
        ) from None


_GatheringFuture = _require_private_api("tasks._GatheringFuture")
for _path in ("Task._fut_waiter", "Timeout._on_timeout", "tasks._cancel_and_wait", "tasks._wait"):
    _require_private_api(_path)


class TaskProxy(asyncio.Future[None]):
    """A future that completes with `task`, and that `get_awaited_futures` treats as a `gather` of it."""

    def __init__(self, task: "asyncio.Task[Any]") -> None:
        super().__init__()
        self._children = [task]
        task.add_done_callback(self._complete)

    def _complete(self, _: object) -> None:
        if not self.done():
            self.set_result(None)


def is_timeout_cancelling() -> bool:
    """From a future's `cancel`: return whether `asyncio.timeout` or `asyncio.wait_for` is the caller."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any((frame.f_globals.get("__name__"), frame.f_code.co_name) in _TIMEOUT_FUNCTIONS for frame in frames)


def get_awaited_futures(future: object) -> list[object]:
    """Return the future that a task awaits, or the unfinished children of a `gather`. Anything else has none."""
    if isinstance(future, asyncio.Task):
        waiter = future._fut_waiter  # type: ignore[attr-defined]
        return [] if waiter is None else [waiter]
    if isinstance(future, (_GatheringFuture, TaskProxy)):
        return [child for child in future._children if not child.done()]
    return []


def is_waiting_for_tasks(task: "asyncio.Task[Any]") -> bool:
    """Return whether only another task can resume `task`: it awaits tasks, a task group, a lock or a queue."""
    waiter = next(iter(get_awaited_futures(task)), None)
    if not isinstance(waiter, asyncio.Future) or waiter.done():
        return False
    if isinstance(waiter, asyncio.Task) or get_awaited_futures(waiter):
        return True
    if (frame := _get_innermost_frame(task.get_coro())) is None:
        return False
    module = frame.f_globals.get("__name__", "")
    is_joining = module.startswith(("asyncio.", "anyio.")) and frame.f_code.co_name in _JOINING_FUNCTIONS
    return is_joining or module in _SYNCHRONIZATION_MODULES


def _get_innermost_frame(awaitable: object) -> FrameType | None:
    """Return the frame in which a chain of coroutines and async generators is suspended."""
    frame = None
    while True:
        if isinstance(awaitable, CoroutineType):
            frame, awaitable = awaitable.cr_frame, awaitable.cr_await
        elif isinstance(awaitable, AsyncGeneratorType):
            frame, awaitable = awaitable.ag_frame, awaitable.ag_await
        elif type(awaitable).__name__ in _AWAITABLE_WRAPPERS:
            awaitable = gc.get_referents(awaitable)[0]  # No attribute gives the generator or coroutine.
        else:
            return frame
