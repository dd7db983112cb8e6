"""Gives each turn of a fork the keys and the records of the source's turn that it repeats."""

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.execution import dead_letters
from raybus.actors.broker.hooks import FailureCause
from raybus.actors.broker.state.fork_state import EXACT_LEVEL_COUNT, MATCH_LEVEL_COUNT, ForkState, list_match_keys
from raybus.actors.broker.state.model import Delivery, Lease
from raybus.actors.broker.state.payload_store import load_payload
from raybus.actors.protocol.addresses import OUTBOX_ADDRESS
from raybus.actors.protocol.forks import compute_input_checksum
from raybus.actors.protocol.records import (
    DeliveryCompleted,
    Envelope,
    ProgressRecorded,
    SourceTurnsMatched,
    StepDetails,
)
from raybus.actors.protocol.wire import FindSourceEffect, ForkedTurn, StartAsk, StartTurn, TurnCallResult


def admit_delivery(context: BrokerContext, fork: ForkState, delivery: Delivery) -> bool:
    """Return whether a dequeued `delivery` is to be dispatched. If not, it has been closed."""
    if delivery.id not in fork.source_turns:
        _match_open_deliveries(context, fork, delivery)
    if not _is_effect(delivery):
        return True
    is_repeated = fork.source_turns[delivery.id] is not None
    if fork.origin.allow_effects and not is_repeated:
        return True
    context.deliveries.mark_withheld(delivery)
    if is_repeated:
        context.commit(DeliveryCompleted(delivery.run.id, context.now, delivery.id, []))
    else:
        target = delivery.target
        destination = f"through {target.agent_name}" if target.handler.is_outbound else "to another session"
        detail = (
            f"This fork would send {delivery.event.topic!r} {destination}, and its source did not send that "
            "message. To send it, fork again with allow_effects=True."
        )
        dead_letters.dead_letter_delivery(context, delivery, FailureCause("effect_blocked", detail))
    return False


def _is_effect(delivery: Delivery) -> bool:
    """Return whether `delivery` leaves the fork: through a bridge, or to another session, whose run is no fork."""
    return delivery.target.handler.is_outbound or delivery.target.address == OUTBOX_ADDRESS


def _compute_checksum(delivery: Delivery) -> int:
    events = (part.event for part in delivery.parts or [delivery])
    return compute_input_checksum((event.topic, event.session, load_payload(event.payload)) for event in events)


def _match_open_deliveries(context: BrokerContext, fork: ForkState, first_delivery: Delivery) -> None:
    """Match all open deliveries together, so that a changed message does not take the turn of an unchanged one."""
    run, match_keys = first_delivery.run, {}
    for delivery in (*run.open_deliveries.values(), *run.observer_deliveries.values()):
        if delivery.id not in fork.source_turns:
            parent = max(fork.source_events.get(part.event.parent, -1) for part in delivery.parts or [delivery])
            match_keys[delivery] = list_match_keys(delivery.target.address, _compute_checksum(delivery), parent)
    matches: dict[Delivery, tuple[int | None, int]] = dict.fromkeys(match_keys, (None, 0))
    for level in range(MATCH_LEVEL_COUNT):
        for delivery, keys in match_keys.items():
            # A changed message that leaves the fork is a new effect.
            if matches[delivery][0] is None and (level < EXACT_LEVEL_COUNT or not _is_effect(delivery)):
                matches[delivery] = fork.take_candidate(level, keys[level]), level
    rows = [(delivery.id, delivery.event.alias or delivery.event.id, *match) for delivery, match in matches.items()]
    context.commit(SourceTurnsMatched(run.id, context.now, rows))


def add_source_turn(fork: ForkState, address: str, request: StartTurn) -> None:
    """Add to `request` what its turn takes from the source. The turn need not reach those records."""
    source_turn = fork.source_turns[request.delivery]
    request.fork = ForkedTurn(fork.origin.allow_effects, has_source_effects=fork.has_effects(address))
    if source_turn is not None:
        request.fork.key_inputs = source_turn.key_inputs
        if records := source_turn.step_records:
            request.fork.reused_keys = frozenset(records)
            request.step_records = records | (request.step_records or {})
            request.waived_keys = (*(request.waived_keys or ()), *records)


def find_source_effect(context: BrokerContext, lease: Lease, report: FindSourceEffect) -> None:
    delivery = lease.delivery
    assert delivery.run.fork is not None
    effect = delivery.run.fork.find_effect(delivery.id, delivery.target.address, report.key, report.variant)
    lease.replica.peer.send_buffer.append(TurnCallResult(lease.id, report.call, source_effect=effect))


def reuse_reply(context: BrokerContext, fork: ForkState, lease: Lease, report: StartAsk) -> bool:
    """Answer an ask that precedes the forked step with the source's reply. Return whether `report` is such an ask."""
    delivery = lease.delivery
    source_turn = fork.source_turns[delivery.id]
    if source_turn is None or (ask := source_turn.asks.get(report.key)) is None:
        return False
    context.commit(
        ProgressRecorded(
            delivery.run.id,
            context.now,
            delivery.id,
            key=report.key,
            turn_checksum=delivery.turn_checksum,
            attempt_seconds=context.uptime - delivery.leased_at,
            details=StepDetails(0, is_reused=True),
        )
    )
    reply = Envelope(0, ask.reply_topic, ask.reply_payload, (), context.now, flags=ask.reply_flags)
    lease.replica.peer.send_buffer.append(TurnCallResult(lease.id, report.call, reply))
    return True
