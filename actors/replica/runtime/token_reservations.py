"""Tracks a turn's token reservations, and how many of them belong to blocked tasks.

One task of a turn may wait for tokens that another is about to spend. The broker sees only that the turn waits, so it
is sent the number of the blocked tasks' reservations: while the turn has more than that, the run can make progress.
"""

import asyncio
import contextlib
import contextvars
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raybus.actors.clock import Clock, TimerHandle
from raybus.actors.protocol.wire import ReportBlockedReservations
from raybus.actors.replica.runtime.asyncio_internals import get_awaited_futures
from raybus.actors.replica.turn import Turn

_MIN_POLL_SECONDS = 0.01


@dataclass(eq=False)
class _TokenReservation:
    """The reservations that one task has made since it last spent."""

    task: "asyncio.Task[Any]"
    call_ids: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)


_current_reservation: contextvars.ContextVar[_TokenReservation | None] = contextvars.ContextVar(
    "raybus_reservation", default=None
)


class ReservationTracker:
    def __init__(self, turn: Turn, waiting_tasks: Mapping[object, tuple[int, ...]], clock: Clock) -> None:
        """`waiting_tasks` has the turn's tasks that wait for the broker, each with the call numbers of its asks."""
        self._turn = turn
        self._waiting_tasks = waiting_tasks
        self._clock = clock
        self._reservations: dict[_TokenReservation, None] = {}
        self._blocked_count = 0
        self._changed_at = 0.0
        self._timer: TimerHandle | None = None

    def add(self, call_id: int, name: str) -> None:
        reservation, task = _current_reservation.get(), asyncio.current_task()
        assert task is not None
        if reservation is None or reservation.task is not task or reservation not in self._reservations:
            _current_reservation.set(reservation := _TokenReservation(task))
            self._reservations[reservation] = None
        reservation.call_ids.append(call_id)
        reservation.names.append(name)
        self.on_change()

    def release(self) -> tuple[list[int], list[str]]:
        """From any thread: release the reservation of this task, of its creator, or else of a finished task."""
        own_reservation = _current_reservation.get()
        for reservation in (
            [own_reservation]
            if own_reservation and own_reservation in self._reservations
            else (other for other in list(self._reservations) if other.task.done())
        ):
            with contextlib.suppress(KeyError):  # Another thread has released it.
                del self._reservations[reservation]
                return reservation.call_ids, reservation.names
        return [], []

    def on_change(self) -> None:
        """Report no blocked reservations now, since too high a count could stop the run, and poll again shortly."""
        self._changed_at = self._clock.monotonic()
        self._report_blocked_count(0)
        self._schedule_poll(_MIN_POLL_SECONDS if self._waiting_tasks and self._reservations else math.inf)

    def _poll(self) -> None:
        """Report the blocked reservations. asyncio does not signal that one task awaits another, so this polls.

        A task that keeps others waiting for the turn's whole timeout is assumed to be waiting for them.
        """
        turn, reservations, waited_seconds = (
            self._turn,
            list(self._reservations),
            self._clock.monotonic() - self._changed_at,
        )
        is_paused = turn.pause_count > turn.wait_count  # A task is throttled, or waits for a slot.
        remaining_seconds = (
            math.inf if is_paused or turn.request.timeout is None else turn.request.timeout - waited_seconds
        )
        blocked_reservations = [
            reservation
            for reservation in reservations
            if remaining_seconds <= 0 or self._is_blocked(turn.task if reservation.task.done() else reservation.task)
        ]
        self._report_blocked_count(sum(len(reservation.call_ids) for reservation in blocked_reservations))
        self._schedule_poll(
            max(min(waited_seconds, remaining_seconds), _MIN_POLL_SECONDS)
            if len(blocked_reservations) < len(reservations)
            else math.inf
        )

    def _schedule_poll(self, delay_seconds: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None if delay_seconds == math.inf else self._clock.call_later(delay_seconds, self._poll)

    def _report_blocked_count(self, blocked_count: int) -> None:
        if blocked_count != self._blocked_count:
            self._blocked_count = blocked_count
            blocking_calls = tuple(filter(None, self._waiting_tasks.values())) if blocked_count else ()
            self._turn.send(ReportBlockedReservations(self._turn.request.lease, blocked_count, blocking_calls))

    def _is_blocked(self, future: object) -> bool:
        """Return whether a task is known to wait for the broker, or only for tasks that do."""
        if future in self._waiting_tasks:
            return True
        awaited_futures = get_awaited_futures(future)
        return bool(awaited_futures) and all(map(self._is_blocked, awaited_futures))
