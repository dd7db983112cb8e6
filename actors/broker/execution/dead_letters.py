"""Creates dead letters, and the `Failure` events that report them."""

import msgspec

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import leases, token_budget
from raybus.actors.broker.hooks import FailureCause, FailureLogEntry
from raybus.actors.broker.state.model import FALLBACK_TURN_COUNT, AskScope, Delivery, RunState
from raybus.actors.broker.state.payload_store import load_payload
from raybus.actors.protocol.addresses import UNROUTED_ADDRESS, format_event_id, is_internal_agent
from raybus.actors.protocol.blobs import invalidate_references
from raybus.actors.protocol.failure_payload import build_failure_payload, split_failure_payload
from raybus.actors.protocol.records import (
    FLAG_DEFERRED,
    FLAG_UNVALIDATED,
    AskFailed,
    DeadLetterEntry,
    DeliveryFailed,
    Envelope,
    RetryScheduled,
    RunLimitExceeded,
)

_LIMIT_REASONS = frozenset({"hops", "loop", "spawns", "steps", "tokens", "cost", "budget", "deadline"})
_RETRYABLE_REASONS = frozenset({"error", "timeout"})
_MAX_LISTED_TURNS = 12


def get_ask_dead_letter_ids(delivery: Delivery) -> tuple[int, ...]:
    """Return the dead letters that failed the asks of `delivery`. They are handled unless its turn re-raises one."""
    return tuple(
        scope.dead_letter_id
        for scope in (delivery.asks or {}).values()
        if scope.dead_letter_id and not scope.is_open and scope.reply is None
    )


def find_caught_dead_letters(run: RunState, askers: list[Delivery]) -> tuple[int, ...]:
    """Return the ids of the handled dead letters that ended an ask of `askers`, at any depth."""
    handled, stack = run.handled_deliveries or {}, list(askers)
    dead_letter_ids: dict[int, None] = {}
    while stack:
        for dead_letter_id in get_ask_dead_letter_ids(stack.pop()):
            if dead_letter_id in handled and dead_letter_id not in dead_letter_ids:
                dead_letter_ids[dead_letter_id] = None
                stack += handled[dead_letter_id]
    return tuple(dead_letter_ids)


def dead_letter_delivery(context: BrokerContext, delivery: Delivery, cause: FailureCause) -> None:
    """Close `delivery` as a dead letter. The failure of an observer or a fallback publishes no `Failure` event."""
    run, event = delivery.run, delivery.event
    dead_letter = _create_dead_letter(context, delivery, event, cause, entry_id=delivery.id, attempts=delivery.attempt)
    is_fallback = any(part.event.dead_letter_id for part in delivery.parts or [delivery])
    events = []
    if not (
        delivery.target.is_observer
        or delivery.is_finalizing
        or is_fallback
        or (event.fallback_hop_limit and cause.reason in _LIMIT_REASONS)
    ):
        events.append(
            _build_failure_event(
                context, delivery, event.topic, dead_letter, event_id=run.next_id, scope_id=event.scope
            )
        )
    leases.record_callee_starts(context, delivery)
    context.commit(
        DeliveryFailed(
            run=run.id,
            time=context.now,
            delivery=delivery.id,
            dead_letter=dead_letter,
            events=events,
            turn_checksum=delivery.turn_checksum,
            handled=get_ask_dead_letter_ids(delivery),
            input_state=delivery.input_state,
            attempt_seconds=leases.measure_attempt(context, delivery),
        )
    )


def fail_attempt(context: BrokerContext, delivery: Delivery, cause: FailureCause) -> None:
    """Schedule another attempt if `cause` is retryable and the agent has retries left. Otherwise dead-letter it."""
    token_budget.record_token_estimates(context, [delivery])
    if cause.reason in _RETRYABLE_REASONS and delivery.failure_count < delivery.target.agent.retries:
        context.commit(
            RetryScheduled(
                run=delivery.run.id,
                time=context.now,
                delivery=delivery.id,
                due=context.now + context.policy.compute_backoff(delivery),
                is_failure=True,
                reason=cause.reason,
                detail=cause.detail,
                turn_checksum=delivery.turn_checksum,
                attempt_seconds=leases.measure_attempt(context, delivery),
            )
        )
    else:
        dead_letter_delivery(context, delivery, cause)


def fail_unanswered_ask(context: BrokerContext, scope: AskScope) -> None:
    """Fail an ask that has no members left: with the first dead letter within it, or else as `no_reply`."""
    asker, question = scope.asker, scope.question
    run = asker.run
    if scope.dead_letter_id:
        context.commit(AskFailed(run.id, context.now, scope.id, scope.dead_letter_id))
        return
    detail = (
        f"{_get_responsible_agent(asker)} asked {question.topic!r}, and all that it caused ended without a "
        f"{' or '.join(map(repr, scope.reply_topics))}. Return one from the handler of {question.topic!r} and retry "
        "the run, or catch Failed."
    )
    cause = FailureCause("no_reply", detail)
    dead_letter = _create_dead_letter(context, asker, question, cause, entry_id=scope.id, attempts=1)
    events = []
    if not asker.event.dead_letter_id:
        events.append(
            _build_failure_event(
                context, asker, question.topic, dead_letter, event_id=run.next_id, scope_id=asker.event.scope
            )
        )
    context.commit(AskFailed(run.id, context.now, scope.id, dead_letter, events))


def stop_run(context: BrokerContext, run: RunState, delivery: Delivery, cause: FailureCause) -> None:
    """Abort all pending work of `run` with one dead letter, for the event of `delivery` or of one of its askers."""
    token_budget.record_token_estimates(context, run.list_pending_deliveries())
    delivery = _find_delivery_with_fallback(context, delivery)
    event = delivery.event
    if event.dead_letter_id:  # The fallback has not run, so the new failure reports the message that failed first.
        _, original_payload = split_failure_payload(load_payload(event.payload))
        event = msgspec.structs.replace(event, topic=event.topic.removeprefix("error."), payload=original_payload)
    dead_letter = _create_dead_letter(context, delivery, event, cause, entry_id=run.next_id, attempts=delivery.attempt)
    events = []
    if not run.fallback_step_limit:
        failure_event = _build_failure_event(
            context, delivery, event.topic, dead_letter, event_id=run.next_id + 1, scope_id=0
        )
        failure_event.branch, failure_event.fallback_hop_limit = (), failure_event.hop + FALLBACK_TURN_COUNT
        events.append(failure_event)
    run.pending_violation = None
    context.commit(RunLimitExceeded(run.id, context.now, dead_letter, events, run.total_step_count))


def _find_delivery_with_fallback(context: BrokerContext, delivery: Delivery) -> Delivery:
    """Return the nearest of `delivery` and its transitive askers whose failure has a handler, or else `delivery`."""
    candidate = delivery
    while not candidate.event.dead_letter_id:
        addresses, _, observers = context.routing.get_route(f"error.{candidate.event.topic}")
        if UNROUTED_ADDRESS not in addresses and len(addresses) > len(observers):
            return candidate
        if candidate.scope is None:
            break
        candidate = candidate.scope.asker
    return delivery


def _get_responsible_agent(delivery: Delivery) -> str:
    """Return the name of the target's agent or, for a built-in target, that of the event's publisher."""
    agent_name = delivery.target.agent_name
    return delivery.event.source if is_internal_agent(agent_name) else agent_name


def _format_causal_path(delivery: Delivery) -> str:
    turns: list[str] = []
    path = delivery.causal_path
    while path is not None and len(turns) < _MAX_LISTED_TURNS:
        agent_name, topic, path = path
        turns.append(f"{topic} -> {agent_name}")
    if not turns:
        return ""
    if path is not None:
        turns.append("...")
    agent_name = _get_responsible_agent(delivery)
    failed_turn = f"{delivery.event.topic} -> {agent_name}" if agent_name else delivery.event.topic
    return "\nThe events that led here: " + ", ".join([*reversed(turns), failed_turn])


def _create_dead_letter(
    context: BrokerContext, delivery: Delivery, event: Envelope, cause: FailureCause, *, entry_id: int, attempts: int
) -> DeadLetterEntry:
    """Return the dead letter for a failure of `delivery` on `event`, and add it to the failure log and the metrics."""
    run, target, agent_name = delivery.run, delivery.target, _get_responsible_agent(delivery)
    detail = cause.detail.rstrip() + ("" if is_internal_agent(target.agent_name) else _format_causal_path(delivery))
    payload = load_payload(event.payload)
    failure = build_failure_payload(
        reason=cause.reason,
        agent=agent_name,
        topic=event.topic,
        event_id=format_event_id(run.id, event.alias or event.id),
        detail=detail,
        attempts=attempts,
        # A graph's fallback loads this payload as stored data.
        payload=invalidate_references(payload) if event.flags & FLAG_UNVALIDATED else payload,
    )
    context.failure_log.append(FailureLogEntry(run.id, agent_name, event.topic, cause.reason, detail))
    context.projection.get_metrics(target).failure_count += 1
    return DeadLetterEntry(entry_id, cause.reason, failure, target.is_observer or delivery.is_finalizing)


def _build_failure_event(
    context: BrokerContext,
    delivery: Delivery,
    failed_topic: str,
    dead_letter: DeadLetterEntry,
    *,
    event_id: int,
    scope_id: int,
) -> Envelope:
    """Return the `Failure` event for `dead_letter`. After a limit violation, it grants the fallback additional hops."""
    cause_event, max_hops = delivery.event, delivery.run.limits.max_hops
    hop, hop_limit = cause_event.hop + bool(delivery.turn_checksum), cause_event.fallback_hop_limit
    if not hop_limit and (dead_letter.reason in _LIMIT_REASONS or (max_hops is not None and hop >= max_hops)):
        hop_limit = hop + FALLBACK_TURN_COUNT
    topic = f"error.{failed_topic}"
    route = context.routing.get_route(topic)
    addresses = tuple(address for address in route.addresses if address != UNROUTED_ADDRESS)
    if scope_id and _is_blocked_by_askers(context, addresses, delivery.run.scopes[scope_id]):
        scope_id = 0
    return Envelope(
        id=event_id,
        topic=topic,
        payload=dead_letter.failure,
        to=addresses,
        time=context.now,
        source=_get_responsible_agent(delivery),
        parent=cause_event.parent if cause_event.flags & FLAG_DEFERRED else cause_event.alias or cause_event.id,
        hop=hop,
        flags=route.flags,
        scope=scope_id,
        branch=cause_event.branch,
        trace=cause_event.trace,
        dead_letter_id=dead_letter.id,
        fallback_hop_limit=hop_limit,
    )


def _is_blocked_by_askers(context: BrokerContext, fallback_addresses: tuple[str, ...], scope: AskScope | None) -> bool:
    """Return whether a fallback would have to queue behind the asker of `scope` or of one of its ancestors."""
    targets = (context.routing.targets[address] for address in fallback_addresses)
    queue_names = {target.queue_name for target in targets if target.is_exclusive}
    while scope is not None and queue_names:
        if scope.asker.session_queue is not None and scope.asker.target.queue_name in queue_names:
            return True
        scope = scope.parent
    return False
