"""Lets a `once` finish and be recorded when its turn fails or loses its lease."""

import asyncio
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

from raybus.actors.replica.runtime.asyncio_internals import TaskProxy, is_timeout_cancelling
from raybus.actors.replica.turn import Turn

T = TypeVar("T")


class _OnceProxy(TaskProxy):
    is_cancelled_by_error = False
    is_timed_out = False

    def cancel(self, msg: Any = None) -> bool:
        # A `TaskGroup` whose own body raised cancels its tasks while that exception is being handled.
        self.is_cancelled_by_error = isinstance(sys.exception(), Exception)
        self.is_timed_out = is_timeout_cancelling()
        return super().cancel(msg)


async def run_shielded(turn: Turn, coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a `once` in a task of its own, which the end of the turn waits for.

    Cancelling the caller cancels it too, as a timeout does, unless an exception elsewhere in the turn or the loss of
    the lease caused the cancellation.
    """
    task = turn.start_once_task(coroutine)
    proxy = _OnceProxy(task)
    try:
        await proxy
    except asyncio.CancelledError:
        has_sibling_failed = proxy.is_cancelled_by_error or (turn.once_tasks or {}).get(task, True)
        if not turn.is_finished and (proxy.is_timed_out or not has_sibling_failed):
            task.cancel()
            await asyncio.wait([task])
        raise
    return task.result()
