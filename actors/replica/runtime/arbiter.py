"""Decides the calls that have no exact record, once the turn's other tasks can claim no more."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from raybus.actors.clock import Clock
from raybus.actors.replica.runtime.asyncio_internals import is_waiting_for_tasks
from raybus.actors.replica.runtime.frames import StepFrame
from raybus.actors.replica.runtime.matching import Call, RecordMatcher
from raybus.actors.replica.turn import Turn

_CLAIM_TIMEOUT_SECONDS = 5.0
"""How long a task that sleeps or does I/O outside a step is given to reach its next record."""
_QUIESCENT_PASSES = 6
"""Passes of the event loop in which a finished task's callbacks wake whatever awaits it."""
_MIN_POLL_SECONDS = 0.002
_MAX_POLL_SECONDS = 0.05


class _Waiter(NamedTuple):
    frame: StepFrame
    task: "asyncio.Task[Any] | None"
    decided: asyncio.Future[bool]


class Arbiter:
    def __init__(
        self,
        turn: Turn,
        matcher: RecordMatcher,
        clock: Clock,
        waived_keys: Collection[str],
        match_resolved_steps: Callable[[list[Call]], dict[Call, str]],
    ) -> None:
        """`waived_keys` are the records that `allow_divergence` has released. An ambiguous one needs an equal call.

        `match_resolved_steps` returns the key of a resolved `once` for each call that is a changed version of it.
        """
        self._match_resolved_steps = match_resolved_steps
        self.running_frames: set[StepFrame] = set()
        self._turn = turn
        self._matcher = matcher
        self._clock = clock
        self._waived_keys = waived_keys
        self._waiters: dict[Call, _Waiter] = {}
        self._background_tasks: set[object] = set()
        """The tasks that exceeded the claim timeout. They are not waited for again until they make a call."""
        self._reordered_names: set[str] = set()
        """The names of the calls that this attempt is known to make in other tasks than before."""
        self._is_polling = False
        self._quiescent_pass_count = 0
        self._last_progress_at = 0.0

    def record_progress(self) -> None:
        if self._waiters or self._background_tasks:
            self._background_tasks.discard(asyncio.current_task())
            self._last_progress_at, self._quiescent_pass_count = self._clock.monotonic(), 0

    async def decide(self, call: Call, frame: StepFrame) -> bool:
        """Claim the record that belongs to `call`, if one does. Return `False` if that cannot be determined."""
        if call.record.name in self._reordered_names and self._matcher.claim_by_variant(call):
            return True
        if self._is_new(call):
            return True
        loop = asyncio.get_running_loop()
        waiter = self._waiters[call] = _Waiter(frame, asyncio.current_task(), loop.create_future())
        self.record_progress()
        if not self._is_polling:
            self._is_polling = True
            loop.call_soon(self._poll)
        try:
            return await waiter.decided
        finally:
            self._waiters.pop(call, None)

    def _is_new(self, call: Call) -> bool:
        return not (self._matcher.has_candidates(call) or self._matcher.find_conflicts(call))

    def _poll(self) -> None:
        self._release_where(lambda call: self._matcher.claim_exact(call) or self._is_new(call))
        waited_seconds = self._clock.monotonic() - self._last_progress_at
        waiting_tasks = {waiter.task for waiter in self._waiters.values()}
        active_tasks = [
            task
            for task in (self._turn.task, *(self._turn.child_tasks or ()))
            if task is not None and task not in waiting_tasks and not is_waiting_for_tasks(task)
        ]
        is_quiescent = self._background_tasks.issuperset(active_tasks)
        self._quiescent_pass_count = self._quiescent_pass_count + 1 if is_quiescent else 0
        if self._quiescent_pass_count > _QUIESCENT_PASSES or waited_seconds > _CLAIM_TIMEOUT_SECONDS:
            self._background_tasks.update(active_tasks)
            is_blocked = not self._release_next_batch(may_conflict=not (active_tasks and self._has_running_steps()))
            is_quiescent &= not is_blocked
        if not self._waiters:
            self._is_polling = False
        elif is_quiescent:
            asyncio.get_running_loop().call_soon(self._poll)
        else:
            self._clock.call_later(min(max(waited_seconds / 4, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS), self._poll)

    def _has_running_steps(self) -> bool:
        """Return whether a step is running that no waiting call is inside. Its task may still reach a record."""
        enclosing_frames: set[StepFrame] = set()
        for waiter in self._waiters.values():
            frame: StepFrame | None = waiter.frame
            while frame is not None:
                enclosing_frames.add(frame)
                frame = frame.parent
        return not self.running_frames <= enclosing_frames

    def _release_next_batch(self, *, may_conflict: bool) -> bool:
        """Decide the calls with the strongest match. Their tasks may then claim records that other calls wait for."""
        matcher = self._matcher
        call_counts = Counter(call.group for call in self._waiters)
        return (
            self._release_where(self._claim_despite_changed_object)
            or self._release_where(self._claim_by_variant)
            or self._release_where(
                lambda call: self._claim_unless_waived(call, matcher.find_by_variant(call, is_deep=False))
            )
            or self._release_where(self._claim_by_position)
            or self._release_where(lambda call: call_counts[call.group] == 1 and self._claim_sole_candidate(call))
            or self._release_where(lambda call: not matcher.find_conflicts(call))
            or (may_conflict and (self._claim_resolved_steps() or self._release_where(lambda _: True)))
        )

    def _claim_resolved_steps(self) -> bool:
        keys = self._match_resolved_steps(list(self._waiters))
        for call, key in keys.items():
            self._matcher.claim(call, key)
        return self._release_where(keys.__contains__)

    def _claim_despite_changed_object(self, call: Call) -> bool:
        """Claim by position where only a shared object can have changed, before any record passes to another task."""
        key = self._matcher.find_by_position(call)
        if key is None or self._matcher.has_distinct_captures(call) or self._matcher.is_position_unreliable(key):
            return False
        return self._claim_by_position(call)

    def _claim_by_variant(self, call: Call) -> bool:
        if is_claimed := self._matcher.claim_by_variant(call):
            self._reordered_names.add(call.record.name)
        return is_claimed

    def _claim_by_position(self, call: Call) -> bool:
        key = self._matcher.find_by_position(call)
        if key is None or not self._matcher.is_position_unreliable(key):
            return self._claim_unless_waived(call, key)
        if key in self._waived_keys:
            return False
        self._waiters[call].decided.set_result(False)
        return True

    def _claim_sole_candidate(self, call: Call) -> bool:
        return self._claim_unless_waived(call, self._matcher.find_sole_candidate(call))

    def _claim_unless_waived(self, call: Call, key: str | None) -> bool:
        if key is None or (key in self._waived_keys and self._matcher.records[key].is_ambiguous):
            return False
        self._matcher.claim(call, key)
        return True

    def _release_where(self, is_decided: Callable[[Call], bool]) -> bool:
        """Resume each waiting call for which `is_decided` holds. Return whether there was one."""
        waiter_count = len(self._waiters)
        for call, waiter in list(self._waiters.items()):
            if waiter.decided.done() or is_decided(call):
                del self._waiters[call]
                if not waiter.decided.done():
                    waiter.decided.set_result(True)
        if len(self._waiters) < waiter_count:
            self._last_progress_at, self._quiescent_pass_count = self._clock.monotonic(), 0
        return len(self._waiters) < waiter_count
