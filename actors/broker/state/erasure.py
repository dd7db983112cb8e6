"""Schedules the slow parts of `forget` between commits, so that turns continue and concurrent calls share the work."""

import logging
import math
from collections.abc import Callable, Hashable

from raybus.actors.broker.state.timer_queue import TimerQueue
from raybus.actors.errors import JournalError
from raybus.actors.journal.interface import SCRUB_CELL, Journal
from raybus.actors.protocol.records import AnyRecord, CellsUpdated

log = logging.getLogger("raybus")


class ErasureScheduler:
    """Runs the indexing and the scrub of `journal` in bounded steps. `append_record` adds a record to the next commit.

    A `scrub` cell is committed with each deletion and removed after the scrub, so a restart completes the scrub.
    """

    def __init__(self, journal: Journal, append_record: Callable[[AnyRecord], None], timer_queue: TimerQueue) -> None:
        self._timer_queue = timer_queue
        self._journal = journal
        self._append_record = append_record
        self._is_indexing = False
        self._queued_calls: set[Hashable] = set()
        self._active_calls: set[Hashable] = set()
        """The calls that the current pass serves. Later ones wait for the next pass."""
        self._errors_by_call: dict[Hashable, str | None] = {}
        """The error message for each call of the last pass, or `None` if the pass succeeded."""
        self._has_new_deletions = False
        self.next_due = math.inf
        """The UTC time at which `run_step` has work."""
        if journal.get_cell(SCRUB_CELL, "", "") is not None:
            self.poll_scrub(None)

    def poll_index(self) -> bool:
        """Return whether the journal's index of session references is complete. If not, schedule its completion."""
        if not self._is_indexing and not self._journal.index_references():
            self._is_indexing, self.next_due = True, 0
        return not self._is_indexing

    def record_deletion(self, now: float) -> None:
        """Record that a deletion at the UTC time `now` has left bytes to scrub."""
        self._has_new_deletions = True
        self._append_record(CellsUpdated("", now, SCRUB_CELL, {"": b""}))

    def poll_scrub(self, call: Hashable) -> bool:
        """Return whether a scrub that began after the first poll with `call` has finished.

        Raises `JournalError` if it failed.
        """
        if call in self._errors_by_call:
            if (error_message := self._errors_by_call.pop(call)) is not None:
                raise JournalError(error_message)
            return True
        if call not in self._active_calls and call not in self._queued_calls:
            self._queued_calls.add(call)
            self.next_due = 0
        return False

    def run_step(self, now: float) -> None:
        """Do a bounded amount of work. Call it right after a commit, once `next_due` has passed."""
        self.next_due = 0  # After a step that finishes something, the broker must poll its waiting calls again.
        if not (self._is_indexing or self._active_calls or self._queued_calls):
            self.next_due = math.inf
            return
        if not self._active_calls and self._queued_calls:
            self._active_calls, self._queued_calls, self._has_new_deletions = self._queued_calls, set(), False
            self._timer_queue.remove_obsolete_timers()
        if self._active_calls:
            self._run_scrub_step(now)
        if self._is_indexing:
            self._is_indexing, self.next_due = not self._journal.index_references(), 0

    def _run_scrub_step(self, now: float) -> None:
        error_message = None
        try:
            delay_seconds = self._journal.scrub()
        except JournalError as error:
            error_message = f"The session is deleted, but its bytes are not yet erased. Call forget again. {error}"
            log.warning("%s", error_message)
        else:
            if delay_seconds is not None:
                self.next_due = now + delay_seconds
                return
            if not self._has_new_deletions:
                self._append_record(CellsUpdated("", now, SCRUB_CELL, {"": None}))
        self._errors_by_call, self._active_calls = dict.fromkeys(self._active_calls, error_message), set()
