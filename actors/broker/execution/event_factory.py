"""Builds routed events from the messages that a delivery publishes."""

from collections import Counter

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import learned_topics
from raybus.actors.broker.state.model import AskScope, Delivery
from raybus.actors.broker.state.payload_store import load_event
from raybus.actors.protocol.addresses import OUTBOX_ADDRESS, TIMER_ADDRESS
from raybus.actors.protocol.payload_deltas import MIN_DELTA_PAYLOAD_BYTES, build_payload_delta
from raybus.actors.protocol.records import FLAG_DEFERRED, FLAG_NEW_CHAIN, FLAG_OUTPUT, FLAG_UNVALIDATED, Envelope
from raybus.actors.protocol.wire import OutgoingMessage


def build_output_events(
    context: BrokerContext, cause: Delivery, messages: list[OutgoingMessage], starts_chain: bool = False
) -> list[Envelope]:
    """Return the events for the `messages` of a turn or, with `starts_chain`, of a timer or a human."""
    cause_event, target, routing = cause.event, cause.target, context.routing
    if cause_event.flags & FLAG_DEFERRED:
        source, parent_id = cause_event.source, cause_event.parent
    else:
        source, parent_id = target.agent_name, cause_event.alias or cause_event.id
    hop, hop_limit = (0, 0) if starts_chain else (cause_event.hop + 1, cause_event.fallback_hop_limit)
    uncounted_topics = routing.plan.uncounted
    if uncounted_topics and (starts_chain or "max_hops" in (cause.run.overrides or ())):
        uncounted_topics = ()
    branch_indexes = _create_branch_indexes(messages) if len(messages) > 1 else None
    event_id = cause.run.next_id
    events: list[Envelope] = []
    for message in messages:
        topic, branch = message.topic, cause_event.branch
        if topic not in target.output_topics:
            learned_topics.record_output_topic(context, target, topic)
        if branch_indexes and topic in branch_indexes:
            branch = (*branch, (cause.id, branch_indexes[topic]))
            branch_indexes[topic] += 1
        addresses, flags, observers = routing.get_route(topic)
        event = Envelope(
            event_id, topic, message.payload, addresses, context.now, source, parent_id, hop, flags, cause_event.scope,
            branch, 0, cause_event.trace, 0, hop_limit,
        )  # fmt: skip
        if topic in uncounted_topics:
            event.hop = cause_event.hop
        if message.delay is not None:
            event.to, event.flags, event.session = (TIMER_ADDRESS,), FLAG_DEFERRED, message.session
            event.due = context.now + message.delay
        elif message.session is not None:
            event.to, event.flags, event.session = (OUTBOX_ADDRESS,), FLAG_DEFERRED, message.session
        elif cause_event.scope and (scope := _find_scope_by_reply(topic, cause.run.scopes[cause_event.scope])):
            # A reply goes to its ask and to observers. Once the ask has a reply, only observers get another.
            event.to, event.flags = observers, 0
            if scope.is_open and all(earlier_event.answers != scope.id for earlier_event in events):
                event.answers = scope.id
        elif cause.run.fork is not None and topic in cause.run.fork.origin.reply_topics:
            event.to, event.flags = observers, FLAG_OUTPUT
        if len(message.payload) >= MIN_DELTA_PAYLOAD_BYTES and message.session is None:
            event.delta = build_payload_delta(message.payload, _list_delta_bases(cause))
        if message.is_unvalidated or starts_chain:
            event.flags |= FLAG_UNVALIDATED * message.is_unvalidated | FLAG_NEW_CHAIN * starts_chain
        events.append(event)
        event_id += len(event.to) + 1
    return events


def build_ask_event(context: BrokerContext, asker: Delivery, message: OutgoingMessage) -> Envelope:
    """Return the event that opens an ask. It starts a new scope and a new branch."""
    cause_event, event_id = asker.event, asker.run.next_id
    route = context.routing.get_route(message.topic)
    if message.topic not in asker.target.output_topics:
        learned_topics.record_output_topic(context, asker.target, message.topic)
    is_large = len(message.payload) >= MIN_DELTA_PAYLOAD_BYTES
    return Envelope(
        id=event_id,
        topic=message.topic,
        payload=message.payload,
        to=route.addresses,
        time=context.now,
        source=asker.target.agent_name,
        parent=cause_event.alias or cause_event.id,
        hop=cause_event.hop + 1,
        flags=route.flags | FLAG_UNVALIDATED * message.is_unvalidated,
        scope=event_id,
        branch=(*cause_event.branch, (event_id, 0)),
        trace=cause_event.trace,
        fallback_hop_limit=cause_event.fallback_hop_limit,
        delta=build_payload_delta(message.payload, _list_delta_bases(asker)) if is_large else None,
    )


def _list_delta_bases(cause: Delivery) -> list[Envelope]:
    """Return the events that a message of `cause` is likely to repeat: those of its latest ask, and its input."""
    if not cause.asks:
        return [load_event(cause.event)]
    ask = next(reversed(cause.asks.values()))
    return [load_event(event) for event in (ask.reply, ask.question, cause.event) if event is not None]


def _create_branch_indexes(messages: list[OutgoingMessage]) -> dict[str, int]:
    """Return a counter, at zero, for each topic that fans out by occurring more than once in `messages`."""
    return {topic: 0 for topic, count in Counter(message.topic for message in messages).items() if count > 1}


def _find_scope_by_reply(topic: str, scope: AskScope | None) -> AskScope | None:
    """Return the innermost ask among `scope` and its ancestors that accepts `topic` as a reply."""
    while scope is not None and topic not in scope.reply_topics:
        scope = scope.parent
    return scope
