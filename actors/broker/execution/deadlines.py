"""The `deadline` limit. It counts neither downtime, nor jumps of the wall clock, nor waits for a rate."""

import math
from collections.abc import Iterator

from msgspec import Struct

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import dead_letters
from raybus.actors.broker.state.model import Delivery, RunState
from raybus.actors.protocol.records import RunStatusChanged
from raybus.actors.protocol.run_status import RUNNING

_HORIZON_SECONDS = 3_600
"""A deadline gets a timer only when it is this close, so that a typical run needs none."""
_MAX_UNRECORDED_FRACTION = 0.01
"""A run's paused time is journaled once it exceeds this fraction of its deadline. A crash loses the rest."""


class _Pause(Struct):
    """A period in which turns of one session wait for a rate. It also pauses the runs that are queued behind them."""

    started_at: float
    turn_count: int = 0
    run_ids: dict[str, None] = {}
    """The runs that are known to be affected."""


class DeadlineTracker:
    """Measures the running time of runs, and stops those that exceed their deadline. Times are UTC seconds."""

    def __init__(self, context: BrokerContext) -> None:
        self._context = context
        self._pauses: dict[str, _Pause] = {}
        """By session."""
        self.next_scan_at = 0.0

    def measure_elapsed_seconds(self, run: RunState, now: float) -> float:
        """Return the seconds that count towards the deadline of a running `run` at the time `now`."""
        if (pause := self._pauses.get(run.session)) is not None:
            now = max(pause.started_at, run.running_since)
        return run.elapsed_seconds + max(now - run.running_since - run.paused_seconds, 0)

    def schedule_deadline(self, run: RunState) -> None:
        """Set a timer for the deadline of a running `run`, if that is near. A fallback has no deadline."""
        if (deadline := run.limits.deadline) is None or run.fallback_step_limit:
            return
        due_at = run.running_since + deadline - run.elapsed_seconds + run.paused_seconds
        if due_at < self._context.now + _HORIZON_SECONDS and due_at < run.deadline_timer_at:
            run.deadline_timer_at = due_at
            self._context.deliveries.timer_queue.schedule(due_at, run)

    def enforce_deadline(self, run: RunState) -> None:
        """Handle a timer of `run`: stop the run if it has exceeded its deadline, and otherwise set the next timer."""
        context, deadline = self._context, run.limits.deadline
        if run.deadline_timer_at > context.now:
            return
        run.deadline_timer_at = math.inf
        if run.status != RUNNING or not run.open_deliveries or deadline is None or run.fallback_step_limit:
            return
        if (pause := self._pauses.get(run.session)) is not None:
            pause.run_ids[run.id] = None
            return
        if run.running_since + deadline - run.elapsed_seconds + run.paused_seconds > context.now:
            self.schedule_deadline(run)
            return
        delivery = next(reversed(run.open_deliveries.values()))
        dead_letters.stop_run(context, run, delivery, context.policy.describe_violation(run, "deadline", delivery))

    def scan_runs(self) -> None:
        """Set the timers of the deadlines that have come near, and journal the progress of long pauses."""
        context = self._context
        self.next_scan_at = context.now + _HORIZON_SECONDS / 2
        for pause in self._pauses.values():
            pause.run_ids.clear()
        for run in self._list_running_runs():
            if (run_pause := self._pauses.get(run.session)) is None:
                self.schedule_deadline(run)
                continue
            run_pause.run_ids[run.id] = None
            if run.updated_at > run.running_since:  # Recovery counts the time until the run's last record.
                self.record_elapsed_seconds(run, context.now)

    def begin_pause(self, delivery: Delivery) -> None:
        """Register that the turn of `delivery` waits for a rate."""
        run = delivery.run
        pause = self._pauses.get(run.session) or self._pauses.setdefault(run.session, _Pause(self._context.now))
        pause.turn_count += 1
        pause.run_ids[run.id] = None

    def end_pause(self, delivery: Delivery) -> None:
        """Register that the turn of `delivery` no longer waits for a rate."""
        context, session = self._context, delivery.run.session
        pause = self._pauses[session]
        pause.turn_count -= 1
        if pause.turn_count:
            return
        del self._pauses[session]
        pause.run_ids.update(dict.fromkeys(_iter_successor_ids(delivery)))
        for run in map(context.projection.runs.get, pause.run_ids):
            if run is not None and run.status == RUNNING and run.limits.deadline is not None:
                run.paused_seconds += context.now - max(pause.started_at, run.running_since)
                if run.paused_seconds > run.limits.deadline * _MAX_UNRECORDED_FRACTION:
                    self.record_elapsed_seconds(run, context.now)
                self.schedule_deadline(run)

    def on_clock_jump(self, jump_seconds: float) -> None:
        """Exclude a jump of the wall clock, which `context.now` already has, from every deadline."""
        now = self._context.now
        for run in self._list_running_runs():
            self.record_elapsed_seconds(run, now - jump_seconds)
            run.deadline_timer_at = math.inf
        for pause in self._pauses.values():
            pause.started_at = now
        self.next_scan_at = 0

    def record_elapsed_seconds(self, run: RunState, until: float) -> None:
        """Journal the running time of a running `run` up to the time `until`, and count on from now."""
        context, elapsed = self._context, self.measure_elapsed_seconds(run, until)
        context.commit(
            RunStatusChanged(run.id, context.now, RUNNING, run.steps, run.tokens, is_live=True, elapsed=elapsed)
        )

    def _list_running_runs(self) -> list[RunState]:
        return [run for run in self._context.projection.runs.values() if run.status == RUNNING]


def _iter_successor_ids(delivery: Delivery) -> Iterator[str]:
    """Yield the ids of the runs that are queued behind `delivery`, or behind a turn whose ask it serves."""
    while True:
        if delivery.session_queue is not None:
            yield from delivery.session_queue.waiting or ()
        if delivery.scope is None:
            return
        delivery = delivery.scope.asker
