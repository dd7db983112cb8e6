"""Enforces turn timeouts with one timer, and detects from a watchdog thread that a turn blocks the event loop."""

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable

from raybus.actors.clock import Clock, TimerHandle
from raybus.actors.replica.turn import Turn

_TICK_SECONDS = 0.05
_LATE_TICK_SECONDS = 4 * _TICK_SECONDS
"""A watchdog that has not run for this long could not acquire the GIL."""
_IDLE_TICK_SECONDS = 2.0
_BLOCKED_GRACE_SECONDS = 0.25
"""A turn that ends this soon after its timeout fails without its actor being killed."""


class TimeoutManager:
    """Enforces turn timeouts. Time during which the event loop is blocked counts only against the blocking turn."""

    def __init__(
        self, clock: Clock, on_timeout: Callable[[Turn], None], on_loop_blocked: Callable[[Turn], None]
    ) -> None:
        self.running_turns: dict[Turn, None] = {}
        self.blocked_seconds = 0.0
        self.next_deadline = math.inf
        self.last_turn_started_at = 0.0
        self.is_idle = False
        self._clock = clock
        self._on_timeout = on_timeout
        self._on_loop_blocked = on_loop_blocked
        self._timer: TimerHandle | None = None
        self._ping_sent_at: float | None = None
        self._accounted_at = math.inf
        self._accounting_lock = threading.Lock()
        self._blocking_turn_id = 0
        self._blocking_since = 0.0
        self._wake_event = threading.Event()
        self._is_closed = False

    def get_time(self) -> float:
        return self._clock.monotonic() - self.blocked_seconds

    def schedule(self, deadline: float) -> None:
        if deadline < self.next_deadline and not self._is_closed:
            if self._timer is not None:
                self._timer.cancel()
            self.next_deadline = deadline
            self._timer = self._clock.call_later(max(deadline - self.get_time(), _TICK_SECONDS / 5), self._expire_turns)

    def _expire_turns(self) -> None:
        self.account_blocked_time()
        self.next_deadline, now = math.inf, self.get_time()
        for turn in [turn for turn in self.running_turns if turn.deadline <= now]:
            self._on_timeout(turn)
        self.schedule(min((turn.deadline for turn in self.running_turns), default=math.inf))

    def pause(self, turn: Turn) -> None:
        self.account_blocked_time()
        turn.pause_count += 1
        if turn.pause_count == 1 and not turn.is_finished:
            turn.remaining_seconds, turn.deadline = turn.deadline - self.get_time(), math.inf

    def resume(self, turn: Turn) -> None:
        turn.pause_count -= 1
        if not turn.pause_count and turn.deadline == math.inf:
            turn.deadline = self.get_time() + turn.remaining_seconds
            self.schedule(turn.deadline)
            self.wake_watchdog()

    @property
    def stalled_seconds(self) -> float:
        """The seconds since the event loop last completed a pass or started a turn, if it is blocked now."""
        ping_sent_at = self._ping_sent_at
        return (
            0.0
            if ping_sent_at is None
            else self._clock.monotonic() - max(ping_sent_at, self.last_turn_started_at, self._blocking_since)
        )

    def wake_watchdog(self) -> None:
        if self.is_idle:
            self._accounted_at = self._clock.monotonic()
            self.is_idle = False
            self._wake_event.set()

    def account_blocked_time(self) -> None:
        """Account for a GIL stall that has just ended, in case the watchdog has not done so yet."""
        if self._clock.monotonic() - self._accounted_at > _LATE_TICK_SECONDS:
            self._attribute_blocked_time(asyncio.current_task())

    def start_watchdog(self, is_busy: Callable[[], bool]) -> None:
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._run_watchdog, args=(loop, is_busy), name="raybus-watchdog", daemon=True).start()

    def _acknowledge_ping(self) -> None:
        self._ping_sent_at = None

    def _run_watchdog(self, loop: asyncio.AbstractEventLoop, is_busy: Callable[[], bool]) -> None:
        last_seen_start, self._accounted_at = 0.0, self._clock.monotonic()
        while not self._is_closed:
            if self._ping_sent_at is None:
                self._ping_sent_at = self._clock.monotonic()
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(self._acknowledge_ping)
            self.is_idle = True  # Set first, so that work which arrives from here on wakes this thread.
            if last_seen_start != self.last_turn_started_at or is_busy():
                self.is_idle = False
            last_seen_start = self.last_turn_started_at
            self._wake_event.wait(_IDLE_TICK_SECONDS if self.is_idle else _TICK_SECONDS)
            self._wake_event.clear()
            blocking_turn = self._attribute_blocked_time(asyncio.current_task(loop))
            if (
                blocking_turn is not None
                and self._ping_sent_at is not None
                and blocking_turn.deadline + _BLOCKED_GRACE_SECONDS < self.get_time()
            ):
                self._on_loop_blocked(blocking_turn)

    def _attribute_blocked_time(self, task: object) -> Turn | None:
        """If the loop was blocked since the last call, charge that time to the blocking turn alone, and return it."""
        with self._accounting_lock:
            now = self._clock.monotonic()
            blocked_since, self._accounted_at = self._accounted_at, now
            if self.is_idle or (self._ping_sent_at is None and now - blocked_since <= _LATE_TICK_SECONDS):
                return None
            turns = list(self.running_turns)
            candidate_turns = (
                [turn for turn in turns if turn.task is task] or [turn for turn in turns if turn.thread_count] or turns
            )
            blocking_turn = candidate_turns[0] if len(candidate_turns) == 1 else None
            # A slow scan of many waiting turns must not look like a new stall, which would cause another scan.
            self._accounted_at = now = self._clock.monotonic()
            elapsed_seconds = now - blocked_since
            if blocking_turn is not None:
                blocking_turn.deadline -= elapsed_seconds
                if id(blocking_turn) != self._blocking_turn_id:
                    self._blocking_turn_id, self._blocking_since = id(blocking_turn), now
            self.blocked_seconds += elapsed_seconds
            return blocking_turn

    def close(self) -> None:
        self._is_closed = True
        self._wake_event.set()
        if self._timer is not None:
            self._timer.cancel()
