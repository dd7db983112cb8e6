"""Sends the result of a run. A large one is sent in parts, each of which is loaded when the peer can take it."""

from collections.abc import Iterator
from functools import partial
from operator import length_hint

from raybus.actors.broker.state.connection import PeerState
from raybus.actors.broker.state.model import RunState
from raybus.actors.broker.state.payload_store import MIN_HELD_BYTES, load_dead_letter, load_event
from raybus.actors.protocol.records import DeadLetterEntry, Envelope
from raybus.actors.protocol.size_limits import take_page
from raybus.actors.protocol.wire import RunResultPart, RunResultResponse


def send_result(peer: PeerState, run: RunState, call_id: int) -> None:
    """Respond to `call_id` with the result of an ended `run`. The dead letters of observers are not part of it."""
    response = RunResultResponse(call_id, run.session, run.status, run.steps, run.tokens, run.outputs[:], [])
    if run.usage:
        response.usage = tuple(run.usage.values())
    outputs = response.outputs
    if run.dead_letters or len(outputs) > 1 or (outputs and type(outputs[0].payload) is not bytes):
        items: Iterator[Envelope | DeadLetterEntry] = iter(
            [*outputs, *(entry for entry in run.dead_letters.values() if not entry.is_observer)]
        )
        response.outputs = []
        while page := take_page(items, _measure_item)[0]:
            if length_hint(items) or sum(map(_measure_item, page)) >= MIN_HELD_BYTES:
                peer.send_buffer.append(partial(_build_part, call_id, page))
                peer.has_deferred_messages = True
            else:
                part = _build_part(call_id, page)
                response.outputs, response.dead_letters = part.outputs, part.dead_letters
    peer.send_buffer.append(response)


def _measure_item(item: Envelope | DeadLetterEntry) -> int:
    return len(item.payload if isinstance(item, Envelope) else item.failure)


def _build_part(call_id: int, items: list[Envelope | DeadLetterEntry]) -> RunResultPart:
    return RunResultPart(
        call_id,
        [load_event(item) for item in items if isinstance(item, Envelope)],
        [load_dead_letter(item) for item in items if isinstance(item, DeadLetterEntry)],
    )
