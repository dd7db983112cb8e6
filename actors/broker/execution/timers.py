"""Time-driven transitions: timers, backoff, request expiry and deadlines. Also suspends long-waiting turns."""

from collections import OrderedDict
from collections.abc import Iterator

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import dead_letters, event_factory, leases
from raybus.actors.broker.execution.deadlines import DeadlineTracker
from raybus.actors.broker.hooks import FailureCause
from raybus.actors.broker.state.model import BACKOFF, LEASED, SCHEDULED, Delivery, RunState
from raybus.actors.broker.state.payload_store import load_payload
from raybus.actors.broker.state.routing import TargetKind
from raybus.actors.broker.state.wait_graph import list_awaited_asks
from raybus.actors.protocol.records import FLAG_UNVALIDATED, DeliveryCompleted, RetryScheduled
from raybus.actors.protocol.run_status import WAITING
from raybus.actors.protocol.step_records import ONCE, STARTED, decode_step_record
from raybus.actors.protocol.wire import OutgoingMessage

MAX_UNSUSPENDED_RUNS = 10_000
MAX_UNSUSPENDED_BYTES = 256 * 2**20
"""Beyond either limit, the turns of the runs that have waited longest are evicted from their replicas."""
_MAX_TIMERS_PER_TICK = 2_000


class TimerService:
    """Fires the timers in the `TimerQueue`, and bounds the memory that waiting turns use in replicas."""

    def __init__(self, context: BrokerContext) -> None:
        self._context = context
        self._timer_queue = context.deliveries.timer_queue
        self.deadlines = DeadlineTracker(context)
        self._suspension_candidates: OrderedDict[RunState, int] = OrderedDict()
        """The waiting runs that have turns in a replica's memory, each with the size of those turns in bytes."""
        self._candidate_bytes = 0

    @property
    def next_due(self) -> float:
        """The UTC time at which `fire_due_timers` has work."""
        if self._suspension_candidates and self._is_under_memory_pressure:
            return 0
        return min(self._timer_queue.next_due, self.deadlines.next_scan_at)

    @property
    def _is_under_memory_pressure(self) -> bool:
        return len(self._suspension_candidates) > MAX_UNSUSPENDED_RUNS or self._candidate_bytes > MAX_UNSUSPENDED_BYTES

    def remove_candidate(self, run: RunState) -> None:
        """Stop counting `run` towards `MAX_UNSUSPENDED_RUNS` and `MAX_UNSUSPENDED_BYTES`."""
        self._candidate_bytes -= self._suspension_candidates.pop(run, 0)

    def track_run(self, run: RunState) -> None:
        """Schedule the deadline of a running `run`, or register a waiting one as a candidate for suspension."""
        if self._suspension_candidates:
            self.remove_candidate(run)
        if run.status == WAITING:
            if run.open_deliveries:
                size_bytes = sum(map(_measure_turn_bytes, run.open_deliveries.values()))
                self._suspension_candidates[run] = size_bytes
                self._candidate_bytes += size_bytes
        else:
            self.deadlines.schedule_deadline(run)

    def fire_due_timers(self) -> None:
        """Fire up to `_MAX_TIMERS_PER_TICK` timers, and suspend turns until the memory limits are met."""
        context, now = self._context, self._context.now
        if now >= self.deadlines.next_scan_at:
            self.deadlines.scan_runs()
        fired_count = 0
        while fired_count < _MAX_TIMERS_PER_TICK and self._timer_queue.next_due <= now:
            subject = self._timer_queue.pop()
            if isinstance(subject, Delivery):
                self._fire_delivery_timer(subject)
            elif isinstance(subject, RunState):
                self.deadlines.enforce_deadline(subject)
            elif not subject.is_activated:
                context.activate_run(subject.id)
                continue  # The replay has scheduled the run's own timer, which must fire in this tick.
            fired_count += 1
        while self._is_under_memory_pressure:
            run = next(iter(self._suspension_candidates))
            self.remove_candidate(run)
            self.suspend_turns(run)

    def on_clock_jump(self, jump_seconds: float) -> None:
        """Keep the remaining time of deadlines and backoffs. Timers and request expiries follow the wall clock."""
        self.deadlines.on_clock_jump(jump_seconds)
        for delivery in self._iter_backoffs():
            self._context.deliveries.schedule_attempt(delivery, delivery.due_at + jump_seconds, is_suspended=False)

    def limit_backoffs(self) -> None:
        """Shorten each replayed backoff that ends later than a new one, because the wall clock has been set back."""
        context = self._context
        for delivery in self._iter_backoffs():
            if delivery.due_at > (due_at := context.now + context.policy.compute_backoff(delivery)) + 1:
                context.deliveries.schedule_attempt(delivery, due_at, is_suspended=False)

    def _iter_backoffs(self) -> Iterator[Delivery]:
        for run in self._context.projection.runs.values():
            for delivery in (*run.open_deliveries.values(), *run.observer_deliveries.values()):
                if delivery.state is BACKOFF:
                    yield delivery

    def _fire_delivery_timer(self, delivery: Delivery) -> None:
        context, event, target = self._context, delivery.event, delivery.target
        if delivery.due_at > context.now:
            return
        if delivery.state is BACKOFF:
            context.deliveries.enqueue_delivery(delivery)
        elif delivery.state is SCHEDULED and target.kind is TargetKind.TIMER:
            message = OutgoingMessage(
                event.topic,
                load_payload(event.payload),
                is_unvalidated=bool(event.flags & FLAG_UNVALIDATED),
                session=event.session,
            )
            events = event_factory.build_output_events(context, delivery, [message], starts_chain=True)
            context.commit(DeliveryCompleted(delivery.run.id, context.now, delivery.id, events))
        elif delivery.state is SCHEDULED:
            detail = (
                f"Human request {event.topic!r} expired after timeout={target.agent.timeout:g}s. "
                "Raise it with Human(..., timeout=)."
            )
            dead_letters.dead_letter_delivery(context, delivery, FailureCause("expired", detail))

    def suspend_turns(self, run: RunState) -> None:
        """If `run` is waiting, evict its turns from their replicas. Each runs again when one of its asks ends."""
        if run.status != WAITING:
            return
        for delivery in run.open_deliveries.values():
            if delivery.state is LEASED and list_awaited_asks(delivery) and not _has_started_once(delivery):
                leases.revoke_lease(self._context, delivery)
                self._context.commit(RetryScheduled(run.id, self._context.now, delivery.id, is_suspended=True))


def _measure_turn_bytes(delivery: Delivery) -> int:
    """Return the size of the messages, state and step records that a turn keeps in its replica."""
    return delivery.measure_input_bytes() + (delivery.lease.agent_state_bytes if delivery.lease else 0)


def _has_started_once(delivery: Delivery) -> bool:
    records = (decode_step_record(key, value) for key, value in (delivery.step_records or {}).items())
    return any(record.kind == ONCE and record.status == STARTED for record in records)
