"""A priority queue of the deliveries and runs that are due at some time."""

import heapq
import itertools
import math

from raybus.actors.broker.state.model import CLOSED, Delivery, PassivatedRun, RunState

TimerSubject = Delivery | RunState | PassivatedRun

_MIN_COMPACTION_SIZE = 1_000


def _is_pending(subject: TimerSubject) -> bool:
    if isinstance(subject, Delivery):
        return subject.state is not CLOSED
    if isinstance(subject, RunState):
        return subject.is_live and not subject.is_evicted
    return not subject.is_activated


class TimerQueue:
    """A heap with lazy deletion: timers are never cancelled, so the caller of `pop` checks whether one still applies.

    Among timers with the same due time, those of passivated runs come last. The timers of a run that has just been
    activated therefore fire before the next run is activated.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[float, bool, int, TimerSubject]] = []
        self._sequence_numbers = itertools.count()
        self._compaction_threshold = _MIN_COMPACTION_SIZE

    @property
    def next_due(self) -> float:
        """The UTC time of the earliest timer, or infinity."""
        return self._heap[0][0] if self._heap else math.inf

    def schedule(self, due_at: float, subject: TimerSubject) -> None:
        """Add a timer for `subject` at the UTC time `due_at`."""
        heapq.heappush(self._heap, (due_at, type(subject) is PassivatedRun, next(self._sequence_numbers), subject))
        if len(self._heap) > self._compaction_threshold:
            self.remove_obsolete_timers()

    def remove_obsolete_timers(self) -> None:
        """Remove the timers that no longer apply, and so release the payloads of their runs."""
        self._heap = [entry for entry in self._heap if _is_pending(entry[-1])]
        heapq.heapify(self._heap)
        self._compaction_threshold = 2 * len(self._heap) + _MIN_COMPACTION_SIZE

    def pop(self) -> TimerSubject:
        """Remove the earliest timer, and return its subject."""
        return heapq.heappop(self._heap)[-1]
