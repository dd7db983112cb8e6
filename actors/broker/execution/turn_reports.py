"""Handlers for the messages that a replica sends about a leased turn. `REPORT_HANDLERS` lists them."""

from collections.abc import Callable
from typing import Any

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import (
    agent_states,
    cancellation,
    charges,
    dead_letters,
    event_factory,
    forks,
    learned_topics,
    leases,
    reruns,
    spending_reports,
    step_arguments,
    token_budget,
)
from raybus.actors.broker.hooks import FailureCause
from raybus.actors.broker.state.model import AskScope, Delivery, Lease
from raybus.actors.broker.state.payload_store import load_dead_letter, load_event
from raybus.actors.protocol import wire
from raybus.actors.protocol.records import (
    AskStarted,
    BlobHoldersUpdated,
    DeliveryCompleted,
    DeliveryFailed,
    ProgressRecorded,
    Reopened,
    StepDetails,
    StepsUpdated,
)
from raybus.actors.protocol.step_records import DIVERGENCE_ADVICE, FINISHED, decode_step_record

_LIMIT_BY_REASON = {"timeout": "timeout", "size": "max_bytes", "spawns": "max_spawns"}


def complete_turn(context: BrokerContext, lease: Lease, report: wire.CompleteTurn) -> None:
    """Commit the messages and state of a turn, unless it has diverged from an earlier attempt."""
    leases.end_lease(context, lease)
    delivery = lease.delivery
    if report.skipped_keys and (effect := _find_skipped_effect(delivery, report.skipped_keys)):
        detail = f"An earlier attempt made {effect}, and this attempt ends without it. {DIVERGENCE_ADVICE}"
        dead_letters.dead_letter_delivery(context, delivery, FailureCause("diverged", detail))
        return
    run, target = delivery.run, delivery.target
    metrics = context.agents[target.agent_name].metrics
    metrics.turn_count += 1
    target.turn_count += 1
    attempt_seconds = context.uptime - delivery.leased_at
    metrics.turn_seconds += attempt_seconds
    divergence = delivery.prior_commit and reruns.remove_repeated_effects(context, delivery, report)
    if divergence and delivery.waived_keys is None:
        dead_letters.dead_letter_delivery(context, delivery, divergence)
        return
    handled_ids: tuple[int, ...] = ()
    if delivery.asks:
        handled_ids = dead_letters.get_ask_dead_letter_ids(delivery)
        leases.record_callee_starts(context, delivery)
    if report.outgoing_messages:
        events = event_factory.build_output_events(context, delivery, report.outgoing_messages)
        if run.dead_letters:
            handled_ids += tuple(filter(None, (part.event.dead_letter_id for part in delivery.parts or [delivery])))
    else:
        events = []
    state_update = state_change = state_delta = removed_blob_ids = None
    if target.is_stateful:
        stored_state, state_delta = agent_states.build_stored_state(context, delivery, report)
        if stored_state is not None:
            state_update = (run.session, target.agent_name, stored_state)
        if report.state_summary is not None and delivery.prior_commit is None:
            agent_states.register_cached_state(lease, stored_state or delivery.input_state or b"")
        is_changed = report.state is not None or bool(report.state_summary and report.state_summary.delta)
        if delivery.scope is not None:
            state_change = reruns.build_state_change(delivery, stored_state if is_changed else None, events)
        if is_changed and report.state_blobs is not None:
            added_blob_ids, removed_blob_ids, kept_blob_ids = report.state_blobs
            if added_blob_ids:
                _update_state_holders(context, delivery, added_blob_ids, [])
            if kept_blob_ids and state_change is not None:  # A rerun loads the input state, even after later turns.
                context.append_record(BlobHoldersUpdated(run.id, context.now, run.session, kept_blob_ids))
        if delivery.prior_commit is not None and report.state is not None:
            removed_blob_ids = reruns.list_replaced_blobs(context, delivery, report.state)
    context.commit(
        DeliveryCompleted(
            run.id,
            context.now,
            delivery.id,
            events,
            delivery.turn_checksum,
            state_update,
            handled_ids,
            "",
            state_change,
            delivery.input_state,
            state_delta,
            attempt_seconds,
        )
    )
    if removed_blob_ids:  # After the commit, so that a crash between any two records leaves the state's blobs held.
        _update_state_holders(context, delivery, [], removed_blob_ids)


def _update_state_holders(context: BrokerContext, delivery: Delivery, added: list[str], removed: list[str]) -> None:
    run, agent = delivery.run, delivery.target.agent_name
    context.append_record(BlobHoldersUpdated(run.id, context.now, run.session, added, removed, agent))


def _find_skipped_effect(delivery: Delivery, skipped_keys: tuple[str, ...]) -> str | None:
    """Describe a skipped ask or `once` that has taken effect since the lease began, which the replica cannot know."""
    for key in skipped_keys:
        if (ask := (delivery.asks or {}).get(key)) and ask.has_effect:
            return f"the request {ask.question.topic!r}"
        if encoded_record := (delivery.step_records or {}).get(key):
            record = decode_step_record(key, encoded_record)
            if record.status == FINISHED:
                return f"the once step {record.name!r}"
    return None


def fail_turn(context: BrokerContext, lease: Lease, report: wire.FailTurn) -> None:
    """Fail the current attempt or, if the turn re-raised the failure of one of its asks, propagate that failure."""
    leases.end_lease(context, lease, is_lost=report.reason == "timeout")
    delivery = lease.delivery
    run = delivery.run
    if report.discarded_keys:
        context.commit(StepsUpdated(run.id, context.now, delivery.id, dict.fromkeys(report.discarded_keys)))
    if report.dead_letter_id and report.dead_letter_id in dead_letters.get_ask_dead_letter_ids(delivery):
        leases.record_callee_starts(context, delivery)
        context.commit(
            DeliveryFailed(
                run.id,
                context.now,
                delivery.id,
                report.dead_letter_id,
                turn_checksum=delivery.turn_checksum,
                input_state=delivery.input_state,
                attempt_seconds=leases.measure_attempt(context, delivery),
            )
        )
    elif report.reason in _LIMIT_BY_REASON:
        cause = context.policy.describe_violation(run, _LIMIT_BY_REASON[report.reason], delivery)
        dead_letters.fail_attempt(context, delivery, cause._replace(detail=f"{cause.detail} {report.detail}"))
    else:
        dead_letters.fail_attempt(context, delivery, FailureCause(report.reason, report.detail))


def requeue_turn(context: BrokerContext, lease: Lease, report: wire.RequeueTurn) -> None:
    leases.requeue_delivery(context, lease, is_started=report.is_started)


def mark_turn_exclusive(context: BrokerContext, lease: Lease, report: wire.MarkTurnExclusive) -> None:
    leases.mark_exclusive(lease)


def stream_chunk(context: BrokerContext, lease: Lease, report: wire.StreamChunk) -> None:
    # With the start recorded, the attempt after a broker crash streams under a higher attempt number.
    leases.record_turn_start(context, lease.delivery)
    context.subscriptions.publish_chunk(lease.delivery, report)
    if report.checkpoint:
        cancellation.append_checkpoint_text(lease.delivery, report)


def start_ask(context: BrokerContext, lease: Lease, report: wire.StartAsk) -> None:
    """Open an ask, or attach the call to the ask that an earlier attempt made under the same key."""
    delivery = lease.delivery
    run = delivery.run
    if run.fork is not None and forks.reuse_reply(context, run.fork, lease, report):
        return
    scope = (delivery.asks or {}).get(report.key)
    if scope is None:
        event = event_factory.build_ask_event(context, delivery, report.message)
        if not delivery.target.reply_topics.issuperset(report.replies):
            learned_topics.record_reply_topics(context, delivery.target, report.replies)
        context.commit(
            AskStarted(
                run=run.id,
                time=context.now,
                delivery=delivery.id,
                key=report.key,
                replies=report.replies,
                event=event,
                turn_checksum=delivery.turn_checksum,
                position=report.position,
                attempt_seconds=leases.measure_attempt(context, delivery),
            )
        )
        scope = run.scopes[event.id]
    elif scope.deferred_work:
        context.commit(Reopened(run.id, context.now, scope=scope.id))
    leases.begin_call(lease, report.call, scope)
    scope.call_id = report.call
    if scope.is_open:
        context.deliveries.dirty_scopes[scope] = None
        context.dirty_runs[run] = None
    else:
        send_ask_result(scope)


def send_ask_result(scope: AskScope) -> None:
    """Send the reply or the failure of a closed `scope` to its asker, if that turn still waits for it."""
    lease = scope.asker.lease
    if lease is not None and (lease.pending_calls or {}).get(scope.call_id) is scope:
        dead_letter = None if scope.reply else load_dead_letter(scope.asker.run.dead_letters[scope.dead_letter_id])
        reply = scope.reply and load_event(scope.reply)
        leases.complete_call(lease, wire.TurnCallResult(lease.id, scope.call_id, reply, dead_letter))


def record_step(context: BrokerContext, lease: Lease, report: wire.RecordStep) -> None:
    """Journal a step record, and acknowledge it if `report` has a call id."""
    _commit_step(context, lease.delivery, report.key, report.value, report.has_effect, report.details)
    if report.call:
        lease.replica.peer.send_buffer.append(wire.TurnCallResult(lease.id, report.call))


def report_step(context: BrokerContext, lease: Lease, report: wire.ReportStep) -> None:
    _commit_step(context, lease.delivery, report.key, None, False, report.details)


def _commit_step(
    context: BrokerContext,
    delivery: Delivery,
    key: str,
    value: bytes | None,
    has_effect: bool,
    details: StepDetails | None,
) -> None:
    if details is not None:
        step_arguments.store_large_arguments(context, delivery, details)
    context.commit(
        ProgressRecorded(
            delivery.run.id, context.now, delivery.id, key, value, 0, delivery.turn_checksum, "", has_effect,
            context.uptime - delivery.leased_at, details,
        )
    )  # fmt: skip


def cancel_turn_call(context: BrokerContext, lease: Lease, report: wire.CancelTurnCall) -> None:
    """Cancel a pending call. If its reservation was granted in the meantime, release the tokens."""
    leases.end_call(lease, report.call)
    charges.close_charges(context, lease.delivery, (report.call,))
    token_budget.release_reservation(context, lease, report.call)
    context.dirty_runs[lease.delivery.run] = None


REPORT_HANDLERS: dict[type, Callable[[BrokerContext, Lease, Any], None]] = {
    wire.CompleteTurn: complete_turn,
    wire.FailTurn: fail_turn,
    wire.RequeueTurn: requeue_turn,
    wire.MarkTurnExclusive: mark_turn_exclusive,
    wire.StreamChunk: stream_chunk,
    wire.WriteCheckpoint: cancellation.write_checkpoint,
    wire.StartAsk: start_ask,
    wire.RecordStep: record_step,
    wire.ReportStep: report_step,
    wire.RecordTokenUsage: spending_reports.record_usage,
    wire.ReserveTokens: spending_reports.reserve_tokens,
    wire.StartModelRequest: spending_reports.start_model_request,
    wire.ReportBlockedReservations: spending_reports.report_blocked_reservations,
    wire.FindSourceEffect: forks.find_source_effect,
    wire.CancelTurnCall: cancel_turn_call,
}
