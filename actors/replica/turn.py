"""The replica's state for one attempt at one delivery."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct

from raybus.actors.protocol.blobs import BlobContents
from raybus.actors.protocol.wire import (
    CancelTurnCall,
    CompleteTurn,
    FindSourceEffect,
    RecordStep,
    ReserveTokens,
    StartAsk,
    StartModelRequest,
    StartTurn,
    TurnCallResult,
)

if TYPE_CHECKING:
    from raybus.actors.replica.broker_connection import BrokerConnection
    from raybus.actors.replica.runtime.frames import StepFrame
    from raybus.actors.replica.runtime.turn_runtime import TurnRuntime
    from raybus.actors.serialization.cached_state import CachedState

T = TypeVar("T")


class Turn(Struct, eq=False):
    """One attempt, from its lease to its report."""

    request: StartTurn
    connection: BrokerConnection
    task: asyncio.Task[Any] | None = None
    runtime: TurnRuntime | None = None
    cached_state: CachedState | None = None
    """Set if its state is large. The turn owns it, and returns it to the cache only if it completes."""
    is_finished: bool = False
    """Whether it has been reported or cancelled. Its handler may still be unwinding."""
    is_revoked: bool = False
    """Whether the broker has cancelled it, as opposed to a timeout or a lost connection."""
    deadline: float = math.inf
    """In the time of `TimeoutManager.get_time`. Infinite while the timeout is paused."""
    remaining_seconds: float = 0.0
    pause_count: int = 0
    wait_count: int = 0
    overtake_count: int = 0
    """The number of later turns that were queued directly before it."""
    has_slot: bool = False
    slot_count: int = 1
    """The slots that it occupies: all of them for a crash candidate that runs exclusively."""
    thread_count: int = 0
    child_tasks: dict[Any, tuple[StepFrame, str]] | None = None
    """The unfinished tasks that the handler has created, each with its frame and its path there."""
    once_tasks: dict[asyncio.Task[Any], bool] | None = None
    """The running `once` steps, each with whether another task of the turn has raised since it started."""
    held_blob_ids: set[str] | None = None
    """The blobs that the run is known to hold."""
    unstored_blobs: BlobContents | None = None
    """The blobs to store before the turn's report is sent."""
    blob_holders: list[Turn] | None = None
    """For a batch: those of its turns that have `unstored_blobs`, which each stores for its own run."""
    initial_state_blobs: BlobContents | None = None
    _call_count: int = 0
    _pending_calls: dict[int, asyncio.Future[TurnCallResult]] | None = None

    def __repr__(self) -> str:
        return f"<turn {self.request.run}/{self.request.delivery}>"

    @property
    def has_active_once(self) -> bool:
        """Whether a `once` is running that is not itself waiting for the broker, as it does in an ask."""
        return bool(self.once_tasks and self.runtime and self.once_tasks.keys() - self.runtime.waiting_tasks.keys())

    def send_report(self, item: object) -> None:
        """Send the turn's final report, unless it is finished already."""
        if not self.is_finished:
            self.is_finished = True
            del self.connection.turns[self.request.lease]
            self.connection.send(item)
            if self.cached_state is not None and isinstance(item, CompleteTurn) and item.state_summary is not None:
                connection = self.connection
                connection.state_cache.put_state(self.request.session, item.lease, self.cached_state, connection.send)
                self.cached_state = None
            if self._pending_calls:
                self._cancel_calls()

    def cancel(self, *, cancel_once_steps: bool = True) -> None:
        """Stop the handler. The broker takes nothing more from this attempt, except the records of `once` steps."""
        if not self.is_finished:
            self.is_finished = True
            del self.connection.turns[self.request.lease]
        if self.task is not None:
            self.task.cancel()
        if cancel_once_steps and self.once_tasks:
            tasks, self.once_tasks = self.once_tasks, None
            for task in tasks:
                task.cancel()
        self._cancel_calls()

    def add_child_task(self, task: asyncio.Task[Any], frame: StepFrame, path: str) -> None:
        if self.child_tasks is None:
            self.child_tasks = {}
        self.child_tasks[task] = (frame, path)
        task.add_done_callback(self._remove_child_task)

    def _remove_child_task(self, task: asyncio.Task[Any]) -> None:
        (self.child_tasks or {}).pop(task, None)
        if self.once_tasks and not task.cancelled() and task.exception() is not None:
            self.once_tasks.update(dict.fromkeys(self.once_tasks, True))

    def start_once_task(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        if self.once_tasks is None:
            self.once_tasks = {}
        self.once_tasks[task] = False
        task.add_done_callback(self._remove_once_task)
        return task

    def _remove_once_task(self, task: asyncio.Task[Any]) -> None:
        (self.once_tasks or {}).pop(task, None)
        if self.runtime is not None and self.runtime.scheduler.on_drain_progress is not None:
            self.runtime.scheduler.on_drain_progress()
        if not task.cancelled():
            task.exception()  # Its caller may have been cancelled. The record says that it did not finish.

    def _cancel_calls(self) -> None:
        for future in (self._pending_calls or {}).values():
            future.cancel()
        self._pending_calls = None

    def send(self, item: object) -> None:
        if not self.is_finished:
            self.connection.send(item)

    def send_chunk(self, item: object) -> None:
        if not self.is_finished:
            self.connection.send_chunk(item)

    def call(
        self, item: StartAsk | RecordStep | ReserveTokens | StartModelRequest | FindSourceEffect
    ) -> asyncio.Future[TurnCallResult]:
        """Assign `item` a call number, send it, and return the future of the broker's result."""
        if self.is_finished:
            raise asyncio.CancelledError
        self._call_count = item.call = self._call_count + 1
        if self._pending_calls is None:
            self._pending_calls = {}
        future = self._pending_calls[item.call] = self.connection.create_future()
        self.connection.send(item)
        return future

    def resolve_call(self, result: TurnCallResult) -> None:
        future = (self._pending_calls or {}).pop(result.call, None)
        if future is not None and not future.done():
            future.set_result(result)

    def cancel_call(self, call: int, *, is_reservation: bool = False) -> None:
        """Cancel a call that has no result yet. A reservation is released in any case."""
        if (future := (self._pending_calls or {}).pop(call, None)) is not None:
            future.cancel()
        if future is not None or is_reservation:
            self.send(CancelTurnCall(self.request.lease, call))
