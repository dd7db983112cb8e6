"""Selects the turns of a cancelled run that need finalization, and stores their checkpoints.

See `protocol.checkpoints`.
"""

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.state.model import UNROUTED, Delivery, Lease, RunState
from raybus.actors.protocol import wire
from raybus.actors.protocol.checkpoints import FINALIZATION_PREFIX, TEXT_IDENTITY, CheckpointEntry
from raybus.actors.protocol.records import CheckpointWritten
from raybus.actors.protocol.step_records import ONCE, STARTED, decode_step_record


def write_checkpoint(context: BrokerContext, lease: Lease, report: wire.WriteCheckpoint) -> None:
    """Journal an entry, unless an earlier attempt has, and discard the text that was streamed before it."""
    delivery, key, index, entry = lease.delivery, report.key, report.index, report.entry
    checkpoint = (delivery.checkpoints or {}).get(key)
    stored_identities = [stored.identity for stored in checkpoint.entries[index : index + 1]] if checkpoint else []
    if entry is not None and stored_identities != [entry.identity]:
        context.commit(CheckpointWritten(delivery.run.id, context.now, delivery.id, key, index, entry))
    elif checkpoint is not None:
        is_last_entry = index == len(checkpoint.entries) - 1
        checkpoint.texts = [] if is_last_entry else None


def append_checkpoint_text(delivery: Delivery, chunk: wire.StreamChunk) -> None:
    """Keep the text of `chunk` in memory. It is journaled only if the run is cancelled."""
    checkpoint = (delivery.checkpoints or {}).get(chunk.checkpoint)
    if checkpoint is not None and checkpoint.texts is not None:
        checkpoint.texts.append(chunk.text)


def select_for_finalization(context: BrokerContext, run: RunState, *, is_interrupt: bool) -> list[Delivery]:
    """Journal the streamed text of `run`, which is about to be cancelled, and return the deliveries to finalize."""
    deliveries = [
        delivery
        for delivery in run.open_deliveries.values()
        # A rerun has committed once already, so the state has its progress.
        if delivery.state is not UNROUTED and delivery.prior_commit is None
        if delivery.checkpoints or (is_interrupt and _has_running_once(delivery))
    ]
    for delivery in deliveries:
        for key, checkpoint in (delivery.checkpoints or {}).items():
            if checkpoint.texts:
                entry = CheckpointEntry(TEXT_IDENTITY, "".join(checkpoint.texts).encode())
                context.commit(CheckpointWritten(run.id, context.now, delivery.id, key, len(checkpoint.entries), entry))
    return deliveries


def _has_running_once(delivery: Delivery) -> bool:
    records = (decode_step_record(key, value) for key, value in (delivery.step_records or {}).items())
    return any(record.kind == ONCE and record.status == STARTED for record in records)


def convert_to_finalization(request: wire.StartTurn, delivery: Delivery) -> None:
    """Make `request`, which is about to be sent, start the finalization of `delivery` instead of its handler."""
    request.handler = FINALIZATION_PREFIX + request.handler
    request.checkpoints = {key: checkpoint.entries for key, checkpoint in (delivery.checkpoints or {}).items()}
