"""Batches fast synchronous turns into one thread hand-off, which costs several times as much as such a turn."""

import threading
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from inspect import isawaitable
from typing import Any

from raybus.actors import tracing
from raybus.actors.protocol.wire import CompleteTurn
from raybus.actors.replica.invoker import HandlerInvoker
from raybus.actors.replica.thread_pool import ThreadPool
from raybus.actors.replica.turn import Turn


def is_batchable(turn: Turn, invokers: Mapping[str, HandlerInvoker]) -> bool:
    """Return whether `turn` is a synchronous call that needs nothing from the event loop."""
    request = turn.request
    invoker = invokers.get(request.handler)
    return bool(
        invoker
        and invoker.is_batchable
        and not (turn.is_finished or request.is_crash_candidate or request.is_exclusive)
    )


class SyncTurnBatch:
    """Consecutive turns that one thread takes from the queue while the event loop blocks on it.

    The scheduler treats the last like any other turn, so only that one can be slow, fail or be cancelled.
    """

    def __init__(
        self,
        first_turn: Turn,
        queue: deque[Turn],
        invokers: Mapping[str, HandlerInvoker],
        get_time: Callable[[], float],
    ) -> None:
        self._queue = queue
        self._invokers = invokers
        self._get_time = get_time
        self._lock = threading.Lock()
        self._is_halted = False
        self._completed_turns: list[tuple[Turn, CompleteTurn]] = []
        self._begin_turn(first_turn)
        self._first_started_at = self.started_at

    def _begin_turn(self, turn: Turn) -> None:
        self.turn, self.started_at = turn, self._get_time()
        self._invoker = self._invokers[turn.request.handler]
        turn.thread_count = 1

    def run(self, thread_pool: ThreadPool, on_thread_ended: Callable[[Turn], None]) -> Turn:
        """Report all turns but the last, and return that one. `on_thread_ended` receives it once its call returns."""
        self._outcome = thread_pool.run(self._call_handler, lambda: on_thread_ended(self.turn), self._advance)
        with self._lock:
            self._is_halted = True
        for turn, report in self._completed_turns:
            turn.send_report(report)
        return self.turn

    def get_mean_turn_seconds(self, now: float) -> float:
        """Return the mean duration of the batch's turns, in seconds."""
        return (now - self._first_started_at) / (len(self._completed_turns) + 1)

    async def wait_for_report(self) -> CompleteTurn:
        """Wait for the last turn, and raise what it raises."""
        outcome = await self._outcome
        return (
            outcome
            if isinstance(outcome, CompleteTurn)
            else self._invoker.build_report(self.turn, await outcome, *self._arguments)
        )

    def _call_handler(self) -> CompleteTurn | Awaitable[Any]:
        """Call the handler and build its report, which runs user code on values that the next turn may mutate."""
        if trace := self.turn.request.trace:
            tracing.attach_parent(trace)  # Each call runs in its own copy of the context, so nothing is detached.
        self._arguments = self._invoker.build_arguments(self.turn)
        return_value = self._invoker.method(**self._arguments[0])
        return (
            return_value
            if isawaitable(return_value)
            else self._invoker.build_report(self.turn, return_value, *self._arguments)
        )

    def _advance(self, outcome: object) -> bool:
        queue = self._queue
        with self._lock:
            if (
                self._is_halted
                or self.turn.unstored_blobs
                or not (isinstance(outcome, CompleteTurn) and queue and is_batchable(queue[0], self._invokers))
            ):
                return False
            self._completed_turns.append((self.turn, outcome))
            self._begin_turn(queue.popleft())
            return True
