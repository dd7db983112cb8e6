"""Derives from a record which attempts it ends, and with what outcome.

`uptime` is the broker's monotonic time in seconds, or zero for a record that is replayed from the journal.
"""

import msgspec

from raybus.actors.broker.state.model import LEASED, READY, SCHEDULED, Delivery, RunState
from raybus.actors.broker.state.payload_store import load_payload
from raybus.actors.protocol import records
from raybus.actors.protocol.failure_payload import split_failure_payload
from raybus.actors.protocol.run_status import CANCELLED


class FailureSummary(msgspec.Struct, frozen=True):
    """The fields of a `Failure` that telemetry exports. The payload is not among them."""

    reason: str
    detail: str = ""
    agent: str = ""


class Attempt(msgspec.Struct, frozen=True, gc=False):
    """An attempt of a delivery that has ended. The times are UTC timestamps in seconds."""

    delivery: Delivery
    number: int
    start_time: float
    end_time: float
    was_leased: bool
    """Whether it was dispatched to a replica."""
    outcome: str
    failure: FailureSummary | None = None


COMMITTED = "committed"

_decode_summary = msgspec.json.Decoder(FailureSummary).decode
_CRASH = FailureSummary("crash", "The actor died during this attempt.")
_INTERRUPTED = FailureSummary("interrupted", "The actor or the broker was killed or stopped during this attempt.")


def summarize_failure(dead_letter: records.DeadLetterEntry) -> FailureSummary:
    """Decode the header of the failure that `dead_letter` stores."""
    header, _ = split_failure_payload(load_payload(dead_letter.failure))
    return _decode_summary(header)


def find_ended_attempt(run: RunState, record: records.RunRecord, uptime: float) -> Attempt | None:
    """Return the attempt of the delivery of `record`, if `record` ends it. Call this before `record` is applied."""
    failure: FailureSummary | None
    if isinstance(record, records.DeliveryCompleted):
        outcome, failure = COMMITTED, None
    elif isinstance(record, records.DeliveryFailed):
        entry = record.dead_letter
        outcome, failure = "failed", summarize_failure(run.dead_letters[entry] if isinstance(entry, int) else entry)
    elif not isinstance(record, records.RetryScheduled):
        return None
    elif record.is_suspended:
        outcome, failure = "suspended", None
    elif record.is_failure:
        outcome, failure = "retried", FailureSummary(record.reason, record.detail)
    else:
        outcome, failure = "retried", _CRASH if record.is_crash else _INTERRUPTED
    return build_attempt(run.get_delivery(record.delivery), record.time, uptime, outcome, failure)


def list_abortable_attempts(
    run: RunState, record: records.RunRecord, ended_attempt: Attempt | None, uptime: float
) -> list[Attempt]:
    """Return the attempts other than `ended_attempt` that `record` may abort.

    Those whose deliveries are closed after `record` is applied have been aborted.
    """
    if ended_attempt is None:
        may_abort = isinstance(record, records.RunLimitExceeded) or (
            isinstance(record, records.RunStatusChanged) and record.status == CANCELLED
        )
    else:
        asks = ended_attempt.delivery.asks
        may_abort = asks is not None and any(scope.is_open for scope in asks.values())
    if not may_abort:
        return []
    return [
        build_attempt(delivery, record.time, uptime, "cancelled")
        for delivery in run.list_pending_deliveries()
        if delivery.state in (LEASED, SCHEDULED, READY)
        and (ended_attempt is None or delivery is not ended_attempt.delivery)
    ]


def build_attempt(
    delivery: Delivery, end_time: float, uptime: float, outcome: str, failure: FailureSummary | None = None
) -> Attempt:
    """Return the current attempt of `delivery`, which a record that is not yet applied ends at `end_time`."""
    was_leased = delivery.state is LEASED
    if was_leased:
        start_time = end_time - (uptime - delivery.leased_at)
    elif delivery.state is SCHEDULED:
        start_time = delivery.event.time
    elif not uptime:  # Leases are not journaled, so a replayed attempt starts when it became eligible.
        start_time = max(delivery.event.time, delivery.due_at)
    else:
        start_time = end_time
    if start_time > end_time:
        start_time = end_time
    return Attempt(delivery, delivery.attempt, start_time, end_time, was_leased, outcome, failure)
