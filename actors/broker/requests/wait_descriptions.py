"""The sentences that tell a user what an open delivery waits for."""

from raybus.actors.broker.state.model import (
    BACKOFF,
    BLOCKED,
    BUFFERED,
    DEFERRED,
    LEASED,
    READY,
    SCHEDULED,
    WITHHELD,
    AskScope,
    Delivery,
)
from raybus.actors.broker.state.projection import RunProjection
from raybus.actors.broker.state.routing import TargetKind
from raybus.actors.broker.state.wait_graph import list_awaited_asks
from raybus.actors.protocol.addresses import format_event_id


def describe_wait(projection: RunProjection, delivery: Delivery, now: float) -> str:
    """Describe what an open `delivery` of `projection` waits for at the UTC time `now`."""
    target, state, queue = delivery.target, delivery.state, delivery.session_queue
    agent, topic = target.agent_name, delivery.event.topic
    if target.kind is TargetKind.TIMER:
        return f"a timer publishes {topic!r} in {max(0, delivery.due_at - now):.0f} s"
    if state is SCHEDULED:
        return f"a human has to answer {topic!r} (request {format_event_id(delivery.run.id, delivery.id)})"
    if state is BUFFERED:
        return f"{target.address} has {topic!r} and waits for the rest of its join"
    if state is DEFERRED:
        return f"{target.address} retries {topic!r} after the other retried branches have ended"
    if state is BLOCKED and queue is not None:
        queue_head = next(iter(queue.active))
        return f"{topic!r} waits for {agent} to finish {queue_head.event.topic!r} of run {queue_head.run.id}"
    if delivery.rate_wait is not None:
        return f"{agent} waits for the rate {delivery.rate_wait.name!r}"
    if asks := list_awaited_asks(delivery):
        return f"{agent} waits for a reply to {_format_ask_topics(asks)}"
    if state is LEASED and delivery.pending_calls:
        return f"{agent} waits for tokens that others hold"
    if state is LEASED:
        return f"{agent} is handling {topic!r}"
    if state is BACKOFF:
        return f"{agent} tries {topic!r} again in {max(0, delivery.due_at - now):.0f} s"
    if state is WITHHELD and target.max_batch_size and not delivery.run.pending_violation:
        return f"{topic!r} waits for the next batch of {agent}"
    if state is WITHHELD:
        return f"{topic!r} is kept from {agent} until the turns in flight have ended"
    has_replicas = agent in projection.agents and projection.agents[agent].pool.replicas
    return f"{topic!r} waits for {agent} to {'have a free slot' if has_replicas else 'start'}"


def describe_wait_from_journal(projection: RunProjection, delivery: Delivery, now: float) -> str:
    """Like `describe_wait`, for a projection of a running app's journal, which does not record leases."""
    if not (delivery.state is READY or (delivery.state is BACKOFF and delivery.due_at <= now)):
        return describe_wait(projection, delivery, now)
    agent = delivery.target.agent_name
    if open_asks := [ask for ask in (delivery.asks or {}).values() if ask.is_open]:
        return f"{agent} has no reply yet to {_format_ask_topics(open_asks)}"
    return f"{agent} has yet to finish {delivery.event.topic!r}"


def _format_ask_topics(asks: list[AskScope]) -> str:
    return ", ".join(sorted({repr(ask.question.topic) for ask in asks}))
