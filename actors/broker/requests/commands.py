"""Handles a client's commands on existing runs: await, stream, cancel, retry, answer, forget and replay."""

from collections.abc import Iterable
from itertools import chain, islice

from msgspec.structs import replace

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import agent_states, event_factory
from raybus.actors.broker.execution.reconciler import RunReconciler
from raybus.actors.broker.execution.timers import TimerService
from raybus.actors.broker.requests.admission import add_result_waiter
from raybus.actors.broker.requests.dead_letter_selection import find_retry, select_for_retry
from raybus.actors.broker.requests.outcomes import NO_RESPONSE, POLL_AGAIN
from raybus.actors.broker.state.connection import PeerState
from raybus.actors.broker.state.model import LEASED, Delivery, RunState
from raybus.actors.broker.state.routing import TargetKind
from raybus.actors.errors import AlreadyAnswered, NotFound, NotRetryable, WrongAnswerType, check_payload_size
from raybus.actors.journal.interface import redact_origin
from raybus.actors.protocol import wire
from raybus.actors.protocol.addresses import OUTBOX_ADDRESS, format_event_id
from raybus.actors.protocol.plan import validate_limit_overrides
from raybus.actors.protocol.records import (
    FLAG_UNVALIDATED,
    DeadLettersDiscarded,
    DeliveryCompleted,
    EventsReplayed,
    RunRecord,
    RunRetried,
    SessionDeleted,
    get_published_events,
)
from raybus.actors.protocol.run_status import CANCELLED, RUNNING, TERMINAL_STATUSES
from raybus.actors.protocol.size_limits import take_page
from raybus.actors.protocol.views import measure_record
from raybus.actors.topics import matches_pattern
from raybus.actors.validation import require_int

_REPLAY_PAGE_SIZE = 500
"""In records."""


class CommandHandler:
    """Has one method for each command. Those that take `request.run` raise `NotFound` if there is no such run."""

    def __init__(self, context: BrokerContext, reconciler: RunReconciler, timers: TimerService) -> None:
        self._context = context
        self._reconciler = reconciler
        self._timers = timers
        self._stale_spawns: dict[str, list[Delivery]] = {}
        """For each deleted session: the spawns that were in flight with its name as their `root_session`."""

    def await_run(self, peer: PeerState, request: wire.AwaitRun) -> object:
        """Send the run's result to `peer` when the run ends."""
        add_result_waiter(self._context.get_run(request.run), peer, request.call)
        return NO_RESPONSE

    def stream_run(self, peer: PeerState, request: wire.StreamRun) -> object:
        """Send a page of the run's events to `peer`. After the last, send new events and chunks, then the result."""
        context, run_id = self._context, request.run
        records, has_more = take_page(context.journal.iter_records(run_id, request.record_offset), measure_record)
        run = None
        if has_more and run_id not in context.projection.runs:  # A full replay for each page would be quadratic.
            run = context.rebuild_run(run_id, islice(context.journal.iter_records(run_id), 1))
        context.subscriptions.stream_run(peer, request, run or context.get_run(run_id), records, has_more)
        return NO_RESPONSE

    def subscribe_topic(self, peer: PeerState, request: wire.SubscribeTopic) -> None:
        """Send each new event that matches `request.pattern` to `peer`."""
        self._context.subscriptions.subscribe_topic((peer, request.call), request.pattern)

    def cancel_run(self, _: PeerState, request: wire.CancelRun) -> object:
        """Cancel the run, unless it has ended. Return whether it has a finalization left, or wait for that."""
        run = self._context.get_run(request.run)
        if run.status not in TERMINAL_STATUSES:
            self._reconciler.cancel_run(run)
        return POLL_AGAIN if run.open_deliveries and request.awaits_finalization else bool(run.open_deliveries)

    def retry_run(self, _: PeerState, request: wire.RetryRun) -> int:
        """Resume the run from its dead letters that match `request.filter`, and return their count.

        Raises `NotRetryable` if it is still open or has none to retry.
        """
        context = self._context
        validate_limit_overrides(request.limits)
        run = context.get_run(request.run)
        if earlier_retry := find_retry(context.journal, run.id, request.token):
            return earlier_retry.match_count
        if run.status not in TERMINAL_STATUSES:
            raise NotRetryable(f"The run {run.id!r} is still {run.status}. Retry it once it has ended.")
        dead_letter_ids, match_count = select_for_retry(context.journal, run, request.filter)
        if not dead_letter_ids:
            raise NotRetryable(f"The run {run.id!r} is {run.status}, with nothing to retry. Publish its message again.")
        entries = {dead_letter_id: run.dead_letters[dead_letter_id] for dead_letter_id in dead_letter_ids}
        record = RunRetried(
            run.id,
            context.now,
            dead_letter_ids,
            status=run.status if all(entry.is_observer for entry in entries.values()) else RUNNING,
            limits={**(run.overrides or {}), **(request.limits or {})} or None,
            token=request.token,
            is_staged=True,
            match_count=match_count,
        )
        if request.allow_divergence:
            record.waived = tuple(entry_id for entry_id in dead_letter_ids if entries[entry_id].reason == "diverged")
            record.withdrawn_asks = tuple(
                scope.id
                for scope in run.scopes.values()
                if scope.asker.id in record.waived and scope.reply is None and not scope.dead_letter_id
                if any(context.routing.targets[address].kind is TargetKind.HUMAN for address in scope.question.to)
            )
        context.commit_to_run(run, record)
        self._timers.track_run(run)
        return match_count

    def discard_dead_letters(self, _: PeerState, request: wire.DiscardDeadLetters) -> None:
        """Delete the dead letters of `request`, and ignore those that do not exist."""
        for dead_letter_id in chain.from_iterable(request.ids_by_run.values()):
            require_int("A dead letter's id", dead_letter_id)
        for run_id, dead_letter_ids in request.ids_by_run.items():
            self._context.append_record(DeadLettersDiscarded(run_id, self._context.now, dead_letter_ids))

    def answer_human_request(self, _: PeerState, request: wire.AnswerHumanRequest) -> None:
        """Complete an open human request with `request.message`.

        Raises `AlreadyAnswered` if the human request has closed, `NotFound` if it never existed, `TypeError` if it
        does not accept the message's topic, and `TooLarge` if the message exceeds `max_bytes`.
        """
        context, message = self._context, request.message
        request_id = format_event_id(request.run, request.delivery)
        run = context.projection.runs.get(request.run)
        delivery = run.scheduled_deliveries.get(request.delivery) if run else None
        if run is None or delivery is None or delivery.target.kind is not TargetKind.HUMAN:
            if _is_duplicate_request(context.journal.iter_records(request.run), request.token):
                return
            if self._was_human_request(context.journal.iter_records(request.run), request.delivery):
                raise AlreadyAnswered(f"The request {request_id!r} has been answered, has expired or was withdrawn.")
            raise NotFound(f"There is no request {request_id!r}. system.requests() lists the open ones.")
        handler, answer_topics = delivery.target.handler, delivery.target.answer_topics
        if message.topic not in answer_topics:
            expected = " or ".join(map(repr, answer_topics))
            raise WrongAnswerType(
                f"The request {request_id!r} takes {expected} as its answer, not {message.topic!r}. It is still open."
            )
        if error := check_payload_size(message.topic, len(message.payload), run.limits.max_bytes):
            raise error
        if handler.alias:
            message = replace(message, topic=handler.emits[0])
        events = event_factory.build_output_events(context, delivery, [message], starts_chain=True)
        handled = (delivery.event.dead_letter_id,) if delivery.event.dead_letter_id else ()
        context.commit(
            DeliveryCompleted(
                run.id,
                context.now,
                delivery.id,
                events,
                handled=handled,
                token=request.token,
                answered_by=request.answered_by,
            )
        )

    def _was_human_request(self, records: Iterable[RunRecord], delivery_id: int) -> bool:
        return any(
            self._context.routing.targets[event.to[delivery_id - event.id - 1]].kind is TargetKind.HUMAN
            for record in records
            for event in get_published_events(record)
            if 0 < delivery_id - event.id <= len(event.to)
        )

    def delete_session(self, peer: PeerState, request: wire.DeleteSession) -> object:
        """Delete the session or, with `request.scrub`, erase the bytes of earlier deletions.

        Raises `ValueError` if the session has open runs and `request.cancel` is not set, and `JournalError` if the
        bytes cannot be erased.
        """
        context, session = self._context, request.session
        if request.scrub:
            return None if context.erasure.poll_scrub((peer, request.call)) else POLL_AGAIN
        if any(delivery.state is LEASED for delivery in self._stale_spawns.get(session, ())):
            return POLL_AGAIN
        if not context.erasure.poll_index() or not self._end_session_runs(session, cancel=request.cancel):
            return POLL_AGAIN
        self._drop_undelivered_messages(session)
        descendant_ids = context.journal.list_descendants(session)
        had_stale_spawns = self._stale_spawns.pop(session, None) is not None
        for run in filter(None, map(context.projection.runs.get, descendant_ids)):
            run.origin = run.origin and redact_origin(run.origin)
            for delivery in run.open_deliveries.values():
                if delivery.target.address == OUTBOX_ADDRESS and delivery.state is LEASED:
                    self._stale_spawns.setdefault(session, []).append(delivery)
        context.subscriptions.delete_chunks(session)
        agent_states.evict_session(context, session)
        context.erasure.record_deletion(context.now)
        context.append_record(SessionDeleted(session, context.now))
        context.flush_records()
        return bool(descendant_ids) or had_stale_spawns

    def _drop_undelivered_messages(self, session: str) -> None:
        """Complete the timers and the queued outbox deliveries to `session`, which would otherwise recreate it."""
        context = self._context
        for run_id, delivery_id in context.journal.list_undelivered_messages(session):
            context.activate_run(run_id)
            if run := context.projection.runs.get(run_id):
                delivery = run.scheduled_deliveries.get(delivery_id) or run.open_deliveries.get(delivery_id)
                if delivery is not None and delivery.state is not LEASED:
                    context.commit(DeliveryCompleted(run_id, context.now, delivery_id, []))

    def _end_session_runs(self, session: str, *, cancel: bool) -> bool:
        """Return whether the runs of `session` and their observers have finished.

        With `cancel`, open runs are cancelled first. Without it, they raise `ValueError`.
        """
        context = self._context
        live_rows = [
            row for row in context.journal.list_runs(session=session) if row.ended is None and row.session == session
        ]
        open_run_ids = [row.id for row in live_rows if row.status not in TERMINAL_STATUSES]
        if open_run_ids and not cancel:
            raise ValueError(
                f"The session {session!r} has {len(open_run_ids)} open runs, such as {open_run_ids[0]!r}. "
                "Wait for them, or pass cancel=True."
            )
        for run_id in open_run_ids:
            self._reconciler.end_run(context.get_run(run_id), CANCELLED)
        context.flush_records()
        return self._end_session_runs(session, cancel=False) if open_run_ids else not live_rows

    def replay_events(self, _: PeerState, request: wire.ReplayEvents) -> object:
        """Deliver one page of stored events to the observers of `request.agent`, once its mailbox has capacity.

        Returns the event count and the next cursor. Raises `NotFound` if the agent has no observer.
        """
        context = self._context
        observer_addresses = {
            address
            for address, target in context.routing.targets.items()
            if target.agent.name == request.agent and target.is_observer
        }
        mailbox = context.mailboxes.get(request.agent)
        if mailbox is None or not observer_addresses:
            raise NotFound(f"The app has no observer {request.agent!r}. Give it a handler with @on(..., observe=True).")
        is_behind = request.agent in context.deliveries.observer_backlog.waiting_keys
        if is_behind or mailbox.depth >= min(mailbox.agent.mailbox, _REPLAY_PAGE_SIZE):
            return POLL_AGAIN
        records, next_cursor = context.journal.read_page(request.cursor, _REPLAY_PAGE_SIZE)
        event_count = 0
        runs_by_id: dict[str, RunState] = {}
        for record in records:
            for event in get_published_events(record):
                if event.time < request.since or not matches_pattern(request.pattern, event.topic):
                    continue
                if addresses := tuple(
                    filter(observer_addresses.__contains__, context.routing.get_route(event.topic).observers)
                ):
                    run = runs_by_id[record.run] = runs_by_id.get(record.run) or context.get_run(record.run)
                    flags = event.flags & FLAG_UNVALIDATED
                    copy = replace(event, id=run.next_id, to=addresses, flags=flags, scope=0, answers=0, alias=event.id)
                    context.commit_to_run(run, EventsReplayed(run.id, context.now, [copy]))
                    event_count += 1
        return event_count, next_cursor


def _is_duplicate_request(records: Iterable[RunRecord], token: str) -> bool:
    return any(isinstance(record, DeliveryCompleted) and record.token == token for record in records)
