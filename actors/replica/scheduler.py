"""Runs a replica's turns, within its concurrency."""

import asyncio
import contextvars
import math
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from inspect import isawaitable
from typing import Any, TypeVar

from raybus.actors import tracing
from raybus.actors.clock import Clock, TimerHandle
from raybus.actors.protocol.wire import FailTurn, MarkTurnExclusive, RequeueTurn
from raybus.actors.replica.abandoned_threads import AbandonedThreads
from raybus.actors.replica.broker_connection import BrokerConnection
from raybus.actors.replica.invoker import HandlerInvoker, build_failure_report
from raybus.actors.replica.runtime.frames import get_untracked_task_constructor
from raybus.actors.replica.state_cache import StateCache
from raybus.actors.replica.sync_turn_batch import SyncTurnBatch, is_batchable
from raybus.actors.replica.thread_pool import ThreadPool
from raybus.actors.replica.timeouts import TimeoutManager
from raybus.actors.replica.turn import Turn
from raybus.actors.replica.turn_blobs import store_turn_blobs

T = TypeVar("T")

_SLICE_SECONDS = 0.008
"""Turns that never suspend run consecutively for this long before the event loop gets to send and receive.

The reports of one slice share a commit, which costs a broker about as much as ten small turns.
"""
_UNWIND_SECONDS = 2.0
"""A cancelled handler that is still running after this long counts as stuck."""
_MAX_PREFETCH_COUNT = 256
_PREFETCH_SECONDS = 0.005
"""An agent with low concurrency and fast turns prefetches this much work, which saves a round trip per turn."""
_STALE_SECONDS = 0.1


class TurnScheduler:
    """Runs queued turns on worker tasks, one after another. Another worker starts only when a turn suspends."""

    def __init__(
        self,
        concurrency: int,
        restart_on: tuple[type[BaseException], ...],
        clock: Clock,
        request_restart: Callable[[str, Turn | None], None],
        on_loop_blocked: Callable[[Turn], None],
    ) -> None:
        """`request_restart` restarts the replica once its other turns have ended, and `on_loop_blocked` at once."""
        self.invokers: dict[str, HandlerInvoker] = {}
        self.connections: dict[int, BrokerConnection] = {}
        self.queue: deque[Turn] = deque()
        self.thread_pool = ThreadPool()
        self.state_cache = StateCache()
        self.timeouts = TimeoutManager(clock, self._on_timeout, on_loop_blocked)
        self.abandoned_threads = AbandonedThreads(self, concurrency, clock, request_restart)
        self.prefetch_limit = self._concurrency = self._free_slot_count = concurrency
        self.context = contextvars.copy_context()
        self.on_drain_progress: Callable[[], None] | None = None
        """Set while the replica drains. Called whenever a turn ends or begins to wait."""
        self._restart_on = restart_on
        self._clock = clock
        self._request_restart = request_restart
        self.loop = asyncio.get_running_loop()
        self._create_task = get_untracked_task_constructor(self.loop)
        self.workers: set[asyncio.Task[None]] = set()
        self._unstarted_worker_count = 0
        self._slot_waiters: deque[tuple[Turn, asyncio.Future[None]]] = deque()
        self._mean_turn_seconds = 1.0
        self._seen_blocked_seconds = 0.0
        self._stale_timer: TimerHandle | None = None

    @property
    def is_busy(self) -> bool:
        return self._free_slot_count < self._concurrency

    @property
    def has_slot_waiters(self) -> bool:
        return bool(self._slot_waiters)

    def on_turns_queued(self) -> None:
        if self.on_drain_progress is not None:
            self.requeue_prefetched()
        elif self.abandoned_threads.slot_holders and self.queue:
            self.abandoned_threads.pause_dispatch()
        elif self.queue:
            self.timeouts.wake_watchdog()
            self._spawn_workers(1)
            if self.prefetch_limit > self._concurrency and self._stale_timer is None:
                self._stale_timer = self._clock.call_later(_STALE_SECONDS, self._requeue_if_stalled)

    def _spawn_workers(self, count: int, is_standby: bool = False) -> None:
        for _ in range(0 if self._slot_waiters else min(count, self._free_slot_count) - self._unstarted_worker_count):
            self._unstarted_worker_count += 1
            self.workers.add(self._create_task(self._run_worker(is_standby), context=self.context.copy()))

    async def _run_worker(self, is_standby: bool) -> None:
        """Run queued turns. A standby worker starts in case the current turn suspends, and then spawns one per turn."""
        self._unstarted_worker_count -= 1
        task, context, queue, get_time = (
            asyncio.current_task(),
            contextvars.copy_context(),
            self.queue,
            self._clock.monotonic,
        )
        assert task is not None
        if is_standby and self.is_busy:
            self._spawn_workers(len(queue) - 1)
        slice_started_at = get_time()
        try:
            while queue and self._free_slot_count and not self._slot_waiters:
                turn = queue.popleft()
                if turn.is_finished:
                    continue
                batch = None
                # With no other turn running, the batch's crash or blocking cannot be attributed to one.
                if (
                    self.thread_pool.is_fast
                    and queue
                    and not self.timeouts.running_turns
                    and is_batchable(turn, self.invokers)
                ):
                    batch = SyncTurnBatch(turn, queue, self.invokers, get_time)
                    turn = batch.run(self.thread_pool, self._on_thread_ended)
                self._free_slot_count -= 1
                turn.task, turn.has_slot = task, True
                if queue and not self._unstarted_worker_count:
                    self._spawn_workers(1, is_standby=True)
                ended_at = await self._run_turn(turn, batch)
                # What a turn sets in a context variable must not reach the next.
                if (
                    ended_at - slice_started_at > _SLICE_SECONDS
                    or task.cancelling()
                    or contextvars.copy_context() != context
                ):
                    break
        finally:
            self.workers.discard(task)
        if queue:
            self._spawn_workers(1)
        elif (
            not self.workers
        ):  # No further report can join this batch, so send it without waiting for the next loop pass.
            for connection in self.connections.values():
                connection.flush()

    async def _run_turn(self, turn: Turn, batch: SyncTurnBatch | None) -> float:
        request, timeouts, get_time = turn.request, self.timeouts, self._clock.monotonic
        if request.is_crash_candidate:
            turn.connection.flush()
        timeouts.last_turn_started_at = started_at = batch.started_at if batch else get_time()
        timeouts.running_turns[turn] = None
        if request.timeout is not None:
            turn.deadline = deadline = started_at - timeouts.blocked_seconds + request.timeout
            if deadline < timeouts.next_deadline:
                timeouts.schedule(deadline)
        report: object
        detach_trace = tracing.attach_parent(request.trace) if request.trace else None
        try:
            if request.is_exclusive:
                self._release_slot(turn)
                turn.slot_count = self._concurrency
                await self.wait_without_slot(turn, asyncio.sleep(0))
            if batch:
                report = await batch.wait_for_report()
            else:
                invoker = self.invokers[request.handler]
                arguments, unknown_fields = invoker.build_arguments(turn)
                if invoker.is_sync:
                    handler_call = self.run_in_thread(turn, partial(invoker.method, **arguments))
                else:
                    handler_call = invoker.method(**arguments)
                return_value = await (handler_call if turn.runtime is None else turn.runtime.run_handler(handler_call))
                report = invoker.build_report(turn, return_value, arguments, unknown_fields)
            if turn.unstored_blobs and not turn.is_finished:
                await store_turn_blobs(turn, turn.unstored_blobs)
        except BaseException as error:
            # Outside its own task, a coroutine is only ever resumed to be closed.
            if isinstance(error, KeyboardInterrupt) or asyncio.current_task(self.loop) is not turn.task:
                raise
            report = None if turn.is_finished else self._handle_exception(turn, error)
        if detach_trace is not None:
            detach_trace()
        ended_at = get_time()
        if is_slow := ended_at - started_at > _STALE_SECONDS:
            timeouts.account_blocked_time()
        turn.task = None
        if ended_at - timeouts.blocked_seconds > turn.deadline:
            report = FailTurn(request.lease, "timeout", "")
        turn.send_report(report)
        turn.runtime = None
        if request.is_crash_candidate:
            # Report success now, in case the next crash candidate kills the process in this loop pass.
            turn.connection.flush()
        elif is_slow and (
            timeouts.last_turn_started_at == started_at or timeouts.blocked_seconds != self._seen_blocked_seconds
        ):
            self._seen_blocked_seconds = timeouts.blocked_seconds
            turn.connection.flush()  # This turn may have blocked the event loop, and so may the next one.
        if not turn.thread_count:
            self._release_turn(turn)
        elif turn.is_revoked and turn.has_slot and not turn.once_tasks:
            if self.abandoned_threads.add_turn(turn):
                self._release_slot(turn)
            self.on_turns_queued()
            return ended_at
        if self._concurrency < _MAX_PREFETCH_COUNT:
            self._adapt_prefetch_limit(batch.get_mean_turn_seconds(ended_at) if batch else ended_at - started_at)
        return ended_at

    def _handle_exception(self, turn: Turn, error: BaseException) -> FailTurn:
        if isinstance(error, self._restart_on):
            self._request_restart(f"a handler raised {type(error).__name__}, which is in restart_on", None)
        if turn.runtime is not None and "coroutine" in repr(error) and (name := turn.runtime.find_unawaited_call()):
            error.add_note(f"ctx.{name}(...) was never awaited. Put `await` before it.")
        if turn.runtime is None:
            return build_failure_report(turn.request.lease, error)
        if turn.runtime.replay is not None and turn.runtime.replay.divergence is not None:
            return build_failure_report(turn.request.lease, turn.runtime.replay.divergence)
        report = build_failure_report(turn.request.lease, error)
        report.discarded_keys = turn.runtime.list_discarded_keys(error)
        return report

    def _release_turn(self, turn: Turn) -> None:
        del self.timeouts.running_turns[turn]
        self._release_slot(turn)

    def _release_slot(self, turn: Turn) -> None:
        if turn.has_slot:
            turn.has_slot = False
            self._free_slot_count += turn.slot_count
            if turn.request.is_exclusive:
                turn.connection.flush()  # Otherwise a crash of the next turn would be attributed to this one.
        while self._slot_waiters:
            waiting_turn, granted = self._slot_waiters[0]
            if not granted.done():
                if self._free_slot_count < waiting_turn.slot_count and not waiting_turn.has_slot:
                    break
                granted.set_result(None)
                self._acquire_slot(waiting_turn)
            self._slot_waiters.popleft()
        if self.on_drain_progress is not None:
            self.on_drain_progress()

    def _acquire_slot(self, turn: Turn) -> None:
        if not (turn.has_slot or turn.wait_count or turn.is_finished):
            turn.has_slot = True
            self._free_slot_count -= turn.slot_count
            if turn.request.is_exclusive:
                turn.send(MarkTurnExclusive(turn.request.lease))
                turn.connection.flush()

    async def run_in_thread(self, turn: Turn, function: Callable[[], Any]) -> Any:
        """Call a synchronous function in a thread. The turn keeps its slot until that returns or is abandoned."""
        turn.thread_count += 1
        result = await self.thread_pool.run(function, partial(self._on_thread_ended, turn))
        return await result if isawaitable(result) else result

    def _on_thread_ended(self, turn: Turn) -> None:
        turn.thread_count -= 1
        if not turn.thread_count and turn.task is None and turn in self.timeouts.running_turns:
            self.abandoned_threads.remove_turn(turn)
            self._release_turn(turn)
            self.on_turns_queued()

    async def wait_without_slot(self, turn: Turn, awaitable: Awaitable[T]) -> T:
        """Await `awaitable` with the turn's slot released and its timeout paused."""
        turn.wait_count += 1
        self.timeouts.pause(turn)
        self._release_slot(turn)
        if self.queue:
            self._spawn_workers(len(self.queue))
        try:
            return await awaitable
        finally:
            turn.wait_count -= 1
            try:
                if (
                    (self._free_slot_count >= turn.slot_count and not self._slot_waiters)
                    or turn.has_slot
                    or turn.wait_count
                    or turn.is_finished
                ):
                    self._acquire_slot(turn)
                else:
                    self._slot_waiters.append((turn, granted := self.loop.create_future()))
                    await granted
            finally:
                self.timeouts.resume(turn)

    def _on_timeout(self, turn: Turn) -> None:
        is_once_outliving_lease = turn.is_finished and bool(turn.once_tasks)
        if turn.thread_count or (turn.is_finished and not is_once_outliving_lease):
            turn.deadline = math.inf
            self._request_restart(f"a turn on {turn.request.event.topic!r} is stuck past its timeout", turn)
        else:
            turn.deadline = self.timeouts.get_time() + _UNWIND_SECONDS
        if not turn.is_finished:
            turn.send_report(FailTurn(turn.request.lease, "timeout", ""))
            turn.cancel()
        elif is_once_outliving_lease:
            turn.cancel()
        if self.on_drain_progress is not None:
            self.on_drain_progress()

    def _adapt_prefetch_limit(self, turn_seconds: float) -> None:
        mean_seconds = self._mean_turn_seconds
        smoothing_factor = 2 if turn_seconds > mean_seconds or mean_seconds > _PREFETCH_SECONDS else 8
        self._mean_turn_seconds = mean_seconds = mean_seconds + (turn_seconds - mean_seconds) / smoothing_factor
        desired_count = min(_MAX_PREFETCH_COUNT, int(self._concurrency * _PREFETCH_SECONDS / (mean_seconds + 1e-9)))
        current_count = self.prefetch_limit - self._concurrency
        if (desired_count > 2 * current_count or 4 * desired_count < current_count) and self.on_drain_progress is None:
            self.set_prefetch_limit(self._concurrency + desired_count)

    def _requeue_if_stalled(self) -> None:
        """Requeue the prefetched turns if turns have become slow, so that other replicas can run them."""
        self._stale_timer = None
        if self.queue and self.on_drain_progress is None:
            if self._clock.monotonic() - self.timeouts.last_turn_started_at < _STALE_SECONDS / 10:
                self.on_turns_queued()
            else:
                self._mean_turn_seconds = 1.0
                self.set_prefetch_limit(self._concurrency)
                self.requeue_prefetched()

    def set_prefetch_limit(self, limit: int) -> None:
        self.prefetch_limit = limit
        for connection in self.connections.values():
            connection.set_prefetch_limit(limit)

    def requeue_prefetched(self) -> None:
        while self.queue:
            turn = self.queue.popleft()
            turn.send_report(RequeueTurn(turn.request.lease))

    def close(self) -> None:
        self.on_drain_progress = lambda: None
        for turn in [*self.queue, *self.timeouts.running_turns]:
            turn.cancel()
        self.queue.clear()
        self.timeouts.close()
        self.thread_pool.close()
        self.abandoned_threads.cancel_timer()
        if self._stale_timer is not None:
            self._stale_timer.cancel()
