"""The state behind one attempt's `Context`, which steps, asks and quotas share."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sized
from functools import partial
from inspect import CORO_CREATED, getcoroutinestate
from typing import TYPE_CHECKING, Any, TypeVar

from raybus.actors.errors import TooLarge
from raybus.actors.protocol.size_limits import ITEM_OVERHEAD_BYTES, describe_excess
from raybus.actors.protocol.wire import OutgoingMessage, StartTurn
from raybus.actors.replica.runtime.frames import StepFrame, current_frame
from raybus.actors.replica.runtime.replay import Replay
from raybus.actors.serialization.envelopes import encode_message

if TYPE_CHECKING:
    from pydantic import BaseModel

    from raybus.actors.client.broker_client import BrokerClient
    from raybus.actors.replica.runtime.captures import CaptureReader
    from raybus.actors.replica.runtime.token_reservations import ReservationTracker
    from raybus.actors.replica.scheduler import TurnScheduler
    from raybus.actors.replica.turn import Turn
    from raybus.actors.sized_cache import SizedCache

T = TypeVar("T")


def check_size(subject: str, data: Sized, request: StartTurn) -> None:
    """Raise `TooLarge` if `data` exceeds the run's `max_bytes`. `subject` names it in the message."""
    if request.max_bytes is not None and len(data) > request.max_bytes:
        raise TooLarge(f"The size of {subject} is {len(data):,} bytes.")


def check_total_size(subject: str, size_bytes: int) -> None:
    """Raise `TooLarge` if `size_bytes`, a sum over one turn, exceeds `MAX_TOTAL_BYTES`."""
    if excess := describe_excess(subject, size_bytes):
        raise TooLarge(excess)


def check_messages_size(messages: list[OutgoingMessage]) -> None:
    """Raise `TooLarge` if the `messages` of one turn or step exceed `MAX_TOTAL_BYTES`."""
    check_total_size("the turn's messages", sum(len(message.payload) + ITEM_OVERHEAD_BYTES for message in messages))


class TurnRuntime:
    """The frames, pending calls and replay state of one attempt."""

    state: BaseModel | None = None
    """The handler's state argument, until the handler returns."""
    reservation_tracker: ReservationTracker | None = None
    replay: Replay | None = None
    """Set if earlier attempts left steps or asks."""
    discards: tuple[tuple[BaseException, tuple[str, ...]], ...] = ()
    """Exceptions, each with the keys of the records to delete if it fails the turn."""
    final_checks: tuple[Callable[[], None], ...] = ()
    """Called when the handler has returned. Each can raise to fail the turn."""
    previous_arguments: SizedCache[tuple[str, bytes]] | None = None
    """The key and the large arguments of the latest step of each name and task. See `step_reports`."""
    step_result_bytes = 0
    """The total size of the step results that this attempt has recorded."""
    throttled_task_count = 0
    """The number of its tasks that wait in the queue of a rate."""
    _is_handler_finished = False
    _tracked_calls: list[tuple[str, Coroutine[Any, Any, Any]]] | None = None

    def __init__(
        self,
        agent_name: str,
        scheduler: TurnScheduler,
        client: BrokerClient,
        capture_reader: CaptureReader,
        turn: Turn,
        is_observer: bool,
    ) -> None:
        self.capture_reader = capture_reader
        self.agent_name = agent_name
        self.scheduler = scheduler
        self.client = client
        self.turn = turn
        self.request = request = turn.request
        self.is_observer = is_observer
        self.root_frame = StepFrame(turn)
        self.waiting_tasks: dict[object, tuple[int, ...]] = {}
        """The tasks that wait for the broker, each with the call numbers of its asks."""
        self._loop_thread_id = threading.get_ident()
        if request.step_records or request.asks:
            self.replay = Replay(turn, client.clock)

    async def run_handler(self, handler_call: Awaitable[T]) -> T:
        """Await the handler, and then the `once` steps that it has left running."""
        token = current_frame.set(self.root_frame)
        try:
            result = await handler_call
            for check in self.final_checks:
                check()
            return result
        finally:
            self.final_checks = ()
            # Outside its own task, a coroutine is only ever resumed to be closed.
            if asyncio.current_task(self.scheduler.loop) is self.turn.task:
                current_frame.reset(token)
                self._is_handler_finished = True
                while self.turn.once_tasks:
                    was_finished = self.turn.is_finished
                    try:
                        await asyncio.wait(self.turn.once_tasks)
                    except asyncio.CancelledError:  # The first cancellation may be only the loss of the lease.
                        if was_finished:
                            raise
                # A timer that was set during the turn keeps its frame, which must not keep the turn's values.
                self.root_frame.previous_captures = self.root_frame.tuple_hashes = None

    def list_discarded_keys(self, error: BaseException) -> tuple[str, ...]:
        """Return the keys of the records that caused `error`, or an exception that it wraps."""
        errors = [error]
        for wrapper in errors:
            inner_errors = (wrapper.__cause__, wrapper.__context__, *getattr(wrapper, "exceptions", ()))
            errors += (inner for inner in inner_errors if isinstance(inner, BaseException) and inner not in errors)
        return tuple(key for cause, keys in self.discards if cause in errors for key in keys)

    def get_current_frame(self) -> StepFrame:
        frame = current_frame.get()
        return frame if frame is not None and frame.turn is self.turn else self.root_frame

    def run_on_loop(self, callback: Callable[[], None]) -> None:
        if threading.get_ident() == self._loop_thread_id:
            callback()
        else:
            self.scheduler.thread_pool.call_on_loop(callback)

    def send(self, item: object) -> None:
        self.run_on_loop(partial(self.turn.send, item))

    def send_chunk(self, item: object) -> None:
        self.run_on_loop(partial(self.turn.send_chunk, item))

    def encode_outgoing(self, message: object) -> OutgoingMessage:
        if self.is_observer:
            raise RuntimeError("An observer cannot publish or ask. Leave out observe=True to take part in the run.")
        if self.turn.is_finished and not self._is_in_running_once():
            raise RuntimeError("This turn has ended, so it can publish no more. Await the work before returning.")
        outgoing = encode_message(message)
        check_size(outgoing.topic, outgoing.payload, self.request)
        return outgoing

    def track_call(self, name: str, call: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        """Track a `Context` call, so that the turn fails if the handler never awaits it."""
        if self._tracked_calls is None:
            self._tracked_calls = []
        self._tracked_calls.append((name, call))
        return call

    def check_callable(self) -> None:
        """Raise unless the current task can make an awaited `Context` call."""
        if threading.get_ident() != self._loop_thread_id:
            raise RuntimeError("A ctx call must be awaited on the agent's own loop. Make the handler an `async def`.")
        if self.turn.task is None:
            raise RuntimeError("This turn has ended, so its ctx takes no more calls. Await the work before returning.")
        if (self.turn.is_finished or self._is_handler_finished) and not self._is_in_running_once():
            raise asyncio.CancelledError

    def _is_in_running_once(self) -> bool:
        return bool(self.turn.once_tasks) and self.get_current_frame().get_active_frame().is_in_once

    async def wait_for_broker(self, awaitable: Awaitable[T], ask_calls: tuple[int, ...] = ()) -> T:
        """Await the broker without a slot. `ask_calls` are the call numbers, if the task awaits replies."""
        task = asyncio.current_task()
        self.waiting_tasks[task] = ask_calls
        if self.reservation_tracker is not None:
            self.reservation_tracker.on_change()
        try:
            return await self.scheduler.wait_without_slot(self.turn, awaitable)
        finally:
            del self.waiting_tasks[task]
            if self.reservation_tracker is not None:
                self.reservation_tracker.on_change()

    def check_awaited(self, handler_name: str) -> None:
        """Fail a turn that left out an `await`, which would otherwise commit without its step or ask."""
        if (name := self.find_unawaited_call()) is not None:
            raise RuntimeError(
                f"{handler_name} returned without awaiting ctx.{name}(...), so that call did nothing. "
                "Put `await` before it, in an `async def` handler."
            )

    def find_unawaited_call(self) -> str | None:
        """Return the name of a `Context` call whose coroutine was created and never started."""
        for name, call in self._tracked_calls or ():
            if call.cr_frame is None or getcoroutinestate(call) != CORO_CREATED:  # type: ignore[attr-defined]
                continue
            task = next((task for task in asyncio.all_tasks() if task.get_coro() is call), None)
            if task is None:
                call.close()
            if task is None or not task.cancelling():
                return name
        return None
