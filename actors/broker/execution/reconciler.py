"""Derives the consequences of records: ask results, joins, run-level limits and status changes.

Every decision depends only on the projection, so after a crash at any record it is derived again.
"""

import msgspec

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import (
    cancellation,
    charges,
    dead_letters,
    joins,
    leases,
    reruns,
    token_budget,
    turn_reports,
    unrouted,
)
from raybus.actors.broker.execution.timers import TimerService
from raybus.actors.broker.hooks import FailureCause
from raybus.actors.broker.state.model import BUFFERED, LEASED, READY, UNROUTED, WITHHELD, AskScope, RunState
from raybus.actors.broker.state.results import send_result
from raybus.actors.broker.state.wait_graph import RunActivity, classify_run_activity
from raybus.actors.protocol.plan import RUN_ENDED_TOPIC
from raybus.actors.protocol.records import Envelope, RunStatusChanged
from raybus.actors.protocol.run_status import CANCELLED, RUNNING, TERMINAL_STATUSES, WAITING
from raybus.actors.protocol.wire import TurnCallResult


class RunReconciler:
    """Processes the dirty runs and the worklists of `DeliveryTracker`."""

    def __init__(self, context: BrokerContext, timers: TimerService) -> None:
        self._context = context
        self._timers = timers
        self._mutually_blocked_runs: dict[str, dict[RunState, None]] = {}
        """By session, the runs that may become quiescent through a change in another run, which waits for them."""

    def reconcile(self) -> None:
        """Commit records until no run is dirty and all worklists are empty."""
        context = self._context
        while True:
            self._process_worklists()
            if not context.dirty_runs:
                return
            dirty_runs, context.dirty_runs = context.dirty_runs, {}
            for run in dirty_runs:
                if (
                    run.status != RUNNING
                    or run.buffered_deliveries
                    or run.scheduled_deliveries
                    or run.pending_violation
                    or (run.budget and run.budget.pending_reservations)
                    or run.is_blocked
                ):
                    self._process_worklists()
                    self._reconcile_run(run)
                elif not run.open_deliveries:
                    self._finish_run(run)
            if self._mutually_blocked_runs:
                for session in dict.fromkeys(run.session for run in dirty_runs):
                    for run in self._mutually_blocked_runs.pop(session, ()):
                        self._process_worklists()
                        self._reconcile_run(run)

    def cancel_run(self, run: RunState, *, is_interrupt: bool = False) -> None:
        """Cancel the open `run`. With `is_interrupt`, its running `once` steps finish."""
        context = self._context
        token_budget.record_token_estimates(context, run.list_pending_deliveries())
        for delivery in run.open_deliveries.values():
            leases.record_turn_start(context, delivery)
        deliveries = cancellation.select_for_finalization(context, run, is_interrupt=is_interrupt)
        self.end_run(run, CANCELLED, tuple(delivery.id for delivery in deliveries))
        for delivery in deliveries:
            leases.revoke_lease(context, delivery, is_interrupt=is_interrupt)

    def end_run(self, run: RunState, status: str, finalized_ids: tuple[int, ...] = ()) -> None:
        """Commit the terminal `status` of `run`, and send its result to its waiters."""
        context = self._context
        step_count, events = run.total_step_count, []
        if run.open_charges:
            charges.settle_ended_run(context, run, is_lost=status != CANCELLED)
        if run.status == WAITING:
            self._timers.remove_candidate(run)
        if observers := context.routing.run_ended_observers:
            payload = msgspec.json.encode({"status": status, "steps": step_count, "tokens": run.tokens})
            trace = run.entry_event.trace
            events = [Envelope(run.next_id, RUN_ENDED_TOPIC, payload, observers, context.now, trace=trace)]
        is_live = bool(events or run.observer_deliveries or finalized_ids)
        context.commit(
            RunStatusChanged(run.id, context.now, status, step_count, run.tokens, is_live, 0, events, finalized_ids)
        )
        if not run.is_live:
            del context.dirty_runs[run]
        run.pending_violation = None
        if self._mutually_blocked_runs:  # A cancelled run is not reconciled again, so the entry would remain.
            context.dirty_runs.update(self._mutually_blocked_runs.pop(run.session, {}))
        if run.waiters:
            for peer, call_id in run.waiters:
                send_result(peer, run, call_id)
            run.waiters = None

    def _process_worklists(self) -> None:
        context, tracker = self._context, self._context.deliveries
        while True:
            if tracker.closed_while_leased:
                leases.revoke_closed_delivery(context, tracker.closed_while_leased.pop())
            elif tracker.closed_scopes:
                scopes, tracker.closed_scopes = tracker.closed_scopes, []
                for scope in scopes:
                    turn_reports.send_ask_result(scope)
            elif tracker.with_obsolete_target:
                delivery = tracker.with_obsolete_target.pop()
                if delivery.state is WITHHELD and delivery.target.is_obsolete:
                    tracker.retarget_delivery(delivery)
            elif tracker.newly_unrouted:
                deliveries, tracker.newly_unrouted = tracker.newly_unrouted, []
                for delivery in deliveries:
                    if delivery.state is UNROUTED:
                        unrouted.reroute_delivery(context, delivery)
            elif tracker.newly_buffered:
                deliveries, tracker.newly_buffered = tracker.newly_buffered, []
                for delivery in deliveries:
                    if delivery.state is BUFFERED:
                        joins.fire_complete_join(context, delivery)
            elif tracker.dirty_scopes:
                self._reconcile_scope(tracker.dirty_scopes.popitem()[0])
            else:
                return

    def _reconcile_scope(self, scope: AskScope) -> None:
        context = self._context
        if not scope.is_open:
            return
        if not scope.members:
            if scope.rerun_ids and not scope.dead_letter_id:
                reruns.start_reruns(context, scope)
            else:
                dead_letters.fail_unanswered_ask(context, scope)
        elif deadlock := context.policy.find_deadlock(scope):
            dead_letters.dead_letter_delivery(context, *deadlock)
            context.deliveries.dirty_scopes[scope] = None

    def _reconcile_run(self, run: RunState) -> None:
        context = self._context
        if run.is_evicted:
            return
        if run.status in TERMINAL_STATUSES:
            if run.is_live and not (run.observer_deliveries or run.open_deliveries):
                context.commit(RunStatusChanged(run.id, context.now, run.status, run.steps, run.tokens, is_live=False))
            elif run.is_live:
                context.passivation.add_ended_candidate(run)
            return
        if not (run.open_deliveries or run.buffered_deliveries or run.scheduled_deliveries):
            self._finish_run(run)
            return
        if run.budget:
            for reservation in token_budget.grant_reservations(context, run):
                leases.complete_call(reservation.lease, TurnCallResult(reservation.lease.id, reservation.call_id))
        if (violation := run.pending_violation) and not _has_turns_in_flight(run):
            dead_letters.stop_run(context, run, violation.delivery, FailureCause(violation.reason, violation.detail))
            return
        activity = classify_run_activity(run)
        if activity in (RunActivity.BLOCKED, RunActivity.AWAITING_EXTERNAL) and _may_block_mutually(run):
            self._mutually_blocked_runs.setdefault(run.session, {})[run] = None
        if activity is RunActivity.QUIESCENT and run.buffered_deliveries:
            joins.fire_quiescent_joins(context, run)
        elif activity is RunActivity.QUIESCENT and run.has_pending_reservations:
            delivery, limit_name = token_budget.find_blocked_reservation(run)
            cause = context.policy.describe_violation(run, limit_name, delivery)
            dead_letters.stop_run(context, run, delivery, cause)
        elif activity is RunActivity.AWAITING_EXTERNAL:
            context.passivation.add_candidate(run)
            if run.status != WAITING:
                self._change_status(run, WAITING)
        elif run.status != RUNNING:
            self._change_status(run, RUNNING)

    def _change_status(self, run: RunState, status: str) -> None:
        context = self._context
        elapsed_seconds = run.elapsed_seconds
        if status == WAITING:
            elapsed_seconds = self._timers.deadlines.measure_elapsed_seconds(run, context.now)
        context.commit(
            RunStatusChanged(run.id, context.now, status, run.steps, run.tokens, is_live=True, elapsed=elapsed_seconds)
        )
        self._timers.track_run(run)
        if status == WAITING and run.has_named_session:
            self._mark_successors_blocked(run)

    def _mark_successors_blocked(self, run: RunState) -> None:
        """Mark the runs that are queued behind a waiting `run` as dirty, so that their deadlines pause too."""
        owned_queues = dict.fromkeys(
            delivery.session_queue
            for delivery in run.open_deliveries.values()
            if delivery.session_queue and delivery in delivery.session_queue.active
        )
        for queue in owned_queues:
            for waiting_deliveries in (queue.waiting or {}).values():
                successor = waiting_deliveries[0].run
                if successor.status == RUNNING:
                    successor.is_blocked = True
                    self._context.dirty_runs[successor] = None

    def _finish_run(self, run: RunState) -> None:
        """End a `run` that has no pending deliveries. The dead letters of observers do not affect its status."""
        status = "done"
        if run.dead_letters and (entries := [entry for entry in run.dead_letters.values() if not entry.is_observer]):
            status = "failed" if any(entry.id in run.retryable_deliveries for entry in entries) else "degraded"
        self.end_run(run, status)


def _has_turns_in_flight(run: RunState) -> bool:
    """Return whether a turn that the limits allowed to start is still running, or is ready to run again."""
    if run.budget and run.pending_violation and run.pending_violation.reason == "budget":
        holders = run.budget.holders  # Their requests have been paid for, so they may finish.
        if any(lease.budget_wait_count or lease.has_running_reservation for lease in holders):
            return True
    return any(
        (delivery.state is LEASED and (not delivery.pending_calls or delivery.rate_wait))
        or (delivery.state is READY and delivery.turn_checksum)
        for delivery in run.open_deliveries.values()
    )


def _may_block_mutually(run: RunState) -> bool:
    """Return whether `run` has work that needs quiescence, and a turn with asks in a session queue."""
    if not (run.has_named_session and (run.buffered_deliveries or run.has_pending_reservations)):
        return False
    return any(delivery.asks and delivery.session_queue for delivery in run.open_deliveries.values())
