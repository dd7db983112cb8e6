"""Derives the attempts of a run's turns, with their times and errors, from its records."""

from dataclasses import dataclass

from raybus.actors.protocol import records
from raybus.actors.protocol.addresses import is_observer_address
from raybus.actors.protocol.run_status import TERMINAL_STATUSES
from raybus.reports.schemas import AttemptStatus, AttemptView, build_failure_view, format_timestamp


@dataclass(eq=False, slots=True)
class Attempt:
    """One attempt of a turn. Its times are UTC seconds, or `None` if they are unknown."""

    number: int
    status: AttemptStatus = "running"
    started_at: float | None = None
    ended_at: float | None = None
    reason: str | None = None
    detail: str | None = None

    def build_view(self, run_started_at: float) -> AttemptView:
        """Return the attempt, with its `offset` relative to `run_started_at`."""
        start, end = self.started_at, self.ended_at
        return {
            "attempt": self.number,
            "status": self.status,
            "started": None if start is None else format_timestamp(start),
            "ended": None if end is None else format_timestamp(end),
            "offset": None if start is None else start - run_started_at,
            "seconds": None if start is None or end is None else end - start,
            "reason": self.reason,
            "detail": self.detail,
        }


class AttemptTracker:
    """Applies a run's records in order."""

    def __init__(self) -> None:
        self.attempts: dict[int, list[Attempt]] = {}
        """By delivery id. A turn that is running and has written no record yet has none."""
        self.failures: dict[int, tuple[str, str]] = {}
        """The reason and the detail of each dead letter, by id."""
        self._running: dict[int, Attempt] = {}
        self._observer_ids: set[int] = set()
        self._finalized_ids: set[int] = set()
        self._open_asks: dict[int, list[int]] = {}
        """The ids of the asks of each delivery."""
        self._ask_members: dict[int, list[int]] = {}
        """The ids of the deliveries within each ask that has no reply."""

    def get_running_attempt(self, delivery_id: int) -> Attempt:
        """Return the attempt that a record of the delivery belongs to. That record may be its first."""
        if delivery_id not in self._running:
            attempts = self.attempts.setdefault(delivery_id, [])
            attempts.append(Attempt(len(attempts) + 1))
            self._running[delivery_id] = attempts[-1]
        return self._running[delivery_id]

    def apply_record(self, record: records.RunRecord) -> None:
        """Apply the run's next record."""
        if isinstance(dead_letter := getattr(record, "dead_letter", None), records.DeadLetterEntry):
            self.failures[dead_letter.id] = (
                dead_letter.reason,
                build_failure_view(dead_letter.failure, 0, False, 0)["detail"],
            )
        match record:
            case records.DeliveryCompleted() | records.RetryScheduled() if record.delivery in self._finalized_ids:
                pass  # A finalization is not an attempt of the handler.
            case records.ProgressRecorded():
                self._mark_started(record)
            case records.AskStarted():
                self._mark_started(record)
                self._open_asks.setdefault(record.delivery, []).append(record.event.id)
                self._ask_members[record.event.id] = []
            case records.DeliveryCompleted():
                self._end_attempt(record, "done")
                self._abort_callees(record.delivery, record.time)
            case records.DeliveryFailed():
                failure_id = record.dead_letter if isinstance(record.dead_letter, int) else record.dead_letter.id
                attempt = self._end_attempt(record, "failed")
                attempt.reason, attempt.detail = self.failures[failure_id]
                self._abort_callees(record.delivery, record.time)
            case records.RetryScheduled(is_failure=True):
                attempt = self._end_attempt(record, "failed")
                attempt.reason, attempt.detail = record.reason, record.detail
            case records.RetryScheduled():
                self._end_attempt(
                    record, "crashed" if record.is_crash else "suspended" if record.is_suspended else "interrupted"
                )
            case records.RunLimitExceeded():
                self._stop_attempts(list(self._running), record.time)
            case records.RunStatusChanged() if record.status in TERMINAL_STATUSES:
                self._finalized_ids.update(record.finalized_ids)
                self._stop_attempts(list(self._running), record.time)
        for event in records.list_events(record):
            self._add_deliveries(event)

    def _add_deliveries(self, event: records.Envelope) -> None:
        self._ask_members.pop(event.answers, None)
        for delivery_id, address in enumerate(event.to, event.id + 1):
            if is_observer_address(address):
                self._observer_ids.add(delivery_id)
            elif event.scope in self._ask_members:
                self._ask_members[event.scope].append(delivery_id)

    def _mark_started(self, record: records.AttemptRecord) -> Attempt:
        attempt = self.get_running_attempt(record.delivery)
        if attempt.started_at is None and record.attempt_seconds is not None:
            attempt.started_at = record.time - record.attempt_seconds
        return attempt

    def _end_attempt(self, record: records.AttemptRecord, status: AttemptStatus) -> Attempt:
        attempt = self._mark_started(record)
        attempt.status, attempt.ended_at = status, record.time
        del self._running[record.delivery]
        return attempt

    def _abort_callees(self, asker_id: int, time: float) -> None:
        callee_ids = [asker_id]
        for delivery_id in callee_ids:
            for ask_id in self._open_asks.get(delivery_id, ()):
                callee_ids += self._ask_members.get(ask_id, ())
        self._stop_attempts(callee_ids, time)

    def _stop_attempts(self, delivery_ids: list[int], time: float) -> None:
        for delivery_id in delivery_ids:
            if delivery_id not in self._observer_ids and (attempt := self._running.pop(delivery_id, None)):
                attempt.status, attempt.ended_at = "stopped", time
