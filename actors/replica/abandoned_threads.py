"""Recovers the slots of cancelled turns whose threads are still running. Python cannot interrupt a thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from raybus.actors.clock import Clock, TimerHandle
from raybus.actors.replica.turn import Turn

if TYPE_CHECKING:
    from raybus.actors.replica.scheduler import TurnScheduler

MIN_GRACE_SECONDS = 1.0


class AbandonedThreads:
    """The cancelled turns of one replica that still have a thread.

    Up to `concurrency` of them release their slots at once. With `concurrency=1` none does, since that agent need not
    be thread-safe. One that keeps its slot causes a restart, if another turn needs the replica after a grace period.
    """

    def __init__(
        self,
        scheduler: TurnScheduler,
        concurrency: int,
        clock: Clock,
        request_restart: Callable[[str, Turn | None], None],
    ) -> None:
        self.slot_holders: dict[Turn, None] = {}
        self.startup_seconds = 0.0
        """The time that the agent took to start. A thread gets as long, since a restart would be no faster."""
        self._scheduler = scheduler
        self._concurrency = concurrency
        self._clock = clock
        self._request_restart = request_restart
        self._slotless_turns: set[Turn] = set()
        self._is_paused = False
        self._timer: TimerHandle | None = None

    def add_turn(self, turn: Turn) -> bool:
        """Register a cancelled `turn` that has a slot and a thread. Return whether it may release the slot."""
        if self._concurrency > 1 and len(self._slotless_turns) < self._concurrency:
            self._slotless_turns.add(turn)
            return True
        self.slot_holders[turn] = None
        if self._timer is None:
            self._start_timer()
        return False

    def remove_turn(self, turn: Turn) -> None:
        """Handle the end of the last thread of `turn`."""
        self._slotless_turns.discard(turn)
        self.slot_holders.pop(turn, None)
        if not self.slot_holders:
            self.cancel_timer()
            if self._is_paused and self._scheduler.on_drain_progress is None:
                self._scheduler.set_prefetch_limit(self._concurrency)
            self._is_paused = False

    def pause_dispatch(self) -> None:
        """Return the queued turns to the brokers, which report them as waiting or send them to another replica."""
        self._is_paused = True
        self._scheduler.set_prefetch_limit(0)
        self._scheduler.requeue_prefetched()

    def cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _start_timer(self) -> None:
        self._timer = self._clock.call_later(max(MIN_GRACE_SECONDS, self.startup_seconds), self._restart_if_needed)

    def _restart_if_needed(self) -> None:
        if not (self._is_paused or self._scheduler.has_slot_waiters):
            self._start_timer()
            return
        self._timer = None
        for turn in self.slot_holders:
            self._request_restart(f"a cancelled turn on {turn.request.event.topic!r} still blocks its thread", turn)
