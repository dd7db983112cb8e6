"""The threads that run synchronous handlers and steps."""

import asyncio
import contextlib
import contextvars
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

_MAX_IDLE_THREADS = 64
_FAST_CALL_SECONDS = 0.0004
"""After a fast call, the event loop blocks this long for the next result, which is cheaper than a loop pass."""
_BATCH_SECONDS = 0.003
"""Fast calls may repeat in one thread for this long while the event loop blocks."""

_Job = Callable[[], None] | None


class ThreadPool:
    """A pool that reuses the most recently freed thread, so an agent with `concurrency=1` keeps one thread.

    The threads are daemons, unlike an executor's, so a stuck one cannot prevent the process from exiting.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._idle_queues: list[SimpleQueue[_Job]] = []
        self._outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._callbacks: deque[Callable[[], None]] = deque()
        self.is_fast = False
        """Whether the latest call was fast enough for the event loop to block on the next."""
        self._is_closed = False

    def run(
        self,
        function: Callable[[], Any],
        on_ended: Callable[[], None] | None = None,
        should_repeat: Callable[[Any], bool] | None = None,
    ) -> "asyncio.Future[Any]":
        """Call `function` in a thread. `on_ended` then runs on the event loop, even if the future was cancelled.

        In that thread, `should_repeat` receives the result of a fast call and may request another. The future gets the
        last result.
        """
        batch_seconds = _BATCH_SECONDS if should_repeat else 0
        future = self._loop.create_future()
        context = contextvars.copy_context()
        jobs = self._idle_queues.pop() if self._idle_queues else self._start_thread()

        def complete_call(result: Any, error: BaseException | None) -> None:
            # The thread may drop `run_job` much later. A state that it still referred to could not be reused.
            nonlocal function, context
            del function, context
            self._run_callbacks()
            if self._is_closed or len(self._idle_queues) >= _MAX_IDLE_THREADS:
                jobs.put(None)
            else:
                self._idle_queues.append(jobs)
            if future.done():
                pass
            elif error is None:
                future.set_result(result)
            elif isinstance(error, StopIteration | GeneratorExit):  # A future cannot carry them to its awaiter.
                replacement_error = RuntimeError(f"{type(error).__name__} was raised")
                future.set_exception(replacement_error.with_traceback(error.__traceback__))
            else:
                future.set_exception(error)
            if on_ended is not None:
                on_ended()

        def run_job() -> None:
            deadline = time.perf_counter() + batch_seconds
            try:
                result = self._call_timed(context, function)
                while should_repeat and self.is_fast and time.perf_counter() < deadline and should_repeat(result):
                    result = self._call_timed(context, function)
                outcome = result, None
            except BaseException as error:
                outcome = None, error  # type: ignore[assignment]
            if delivery_lock.acquire(blocking=False):
                outcomes.put(outcome)
            else:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    self._loop.call_soon_threadsafe(complete_call, *outcome)

        # The side that acquires `delivery_lock` first decides whether the outcome comes by the queue or the loop.
        delivery_lock, outcomes, is_fast = threading.Lock(), self._outcomes, self.is_fast
        if not is_fast:
            delivery_lock.acquire()
        jobs.put(run_job)
        if is_fast:
            try:
                complete_call(*outcomes.get(timeout=batch_seconds + _FAST_CALL_SECONDS))
            except Empty:
                self.is_fast = False
                if not delivery_lock.acquire(blocking=False):
                    complete_call(*outcomes.get())
        return future

    def _call_timed(self, context: contextvars.Context, function: Callable[[], Any]) -> Any:
        started_at = time.perf_counter()
        try:
            return context.copy().run(function)
        finally:
            self.is_fast = time.perf_counter() - started_at < _FAST_CALL_SECONDS / 4

    def call_on_loop(self, callback: Callable[[], None]) -> None:
        """From any thread: run `callback` on the event loop, before that thread's call completes there."""
        self._callbacks.append(callback)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._run_callbacks)

    def _run_callbacks(self) -> None:
        while self._callbacks:
            self._callbacks.popleft()()

    def _start_thread(self) -> "SimpleQueue[_Job]":
        jobs: SimpleQueue[_Job] = SimpleQueue()
        threading.Thread(target=_run_jobs, args=(jobs,), name="raybus-turn", daemon=True).start()
        return jobs

    def close(self) -> None:
        self._is_closed = True
        while self._idle_queues:
            self._idle_queues.pop().put(None)


def _run_jobs(jobs: "SimpleQueue[_Job]") -> None:
    while job := jobs.get():
        job()
        del job
