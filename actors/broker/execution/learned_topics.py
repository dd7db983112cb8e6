"""The topics that handlers publish beyond their return annotations. They order joins, so they are journaled."""

from collections.abc import Iterator

import msgspec

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.state.routing import RouteTarget, TargetKind
from raybus.actors.journal.interface import OUTPUT_TOPICS_CELL, REPLY_TOPICS_CELL
from raybus.actors.protocol.records import CellsUpdated

_MAX_OUTPUT_TOPICS = 1_000
_cell_decoder = msgspec.msgpack.Decoder(tuple[str, int, str])


def record_output_topic(context: BrokerContext, target: RouteTarget, topic: str) -> None:
    """Add `topic` to the output topics of `target`, unless it has `_MAX_OUTPUT_TOPICS` already."""
    if len(target.output_topics) < _MAX_OUTPUT_TOPICS:
        context.routing.add_output_topic(target, topic)
        if target.kind is not TargetKind.TIMER:
            cell = msgspec.msgpack.encode((target.address, target.signature_hash, topic))
            context.append_record(
                CellsUpdated("", context.now, OUTPUT_TOPICS_CELL, {f"{target.address} {topic}": cell})
            )


def record_reply_topics(context: BrokerContext, target: RouteTarget, topics: tuple[str, ...]) -> None:
    """Add `topics` to those on which `target` has awaited a reply. Only the display of the wiring uses them."""
    if len(target.reply_topics) < _MAX_OUTPUT_TOPICS:
        target.reply_topics.update(topics)
        cells: dict[str, bytes | None] = {
            f"{target.address} {topic}": msgspec.msgpack.encode((target.address, target.signature_hash, topic))
            for topic in topics
        }
        context.append_record(CellsUpdated("", context.now, REPLY_TOPICS_CELL, cells))


def restore_output_topics(context: BrokerContext) -> None:
    """Load the topics that earlier brokers recorded, for the handlers whose signature is unchanged."""
    for target, topic in _iter_stored_topics(context, OUTPUT_TOPICS_CELL):
        context.routing.add_output_topic(target, topic)
    for target, topic in _iter_stored_topics(context, REPLY_TOPICS_CELL):
        target.reply_topics.add(topic)


def _iter_stored_topics(context: BrokerContext, cell_kind: str) -> Iterator[tuple[RouteTarget, str]]:
    for cell in context.journal.list_cells(cell_kind, ""):
        address, signature_hash, topic = _cell_decoder.decode(cell)
        if (target := context.routing.targets.get(address)) and target.signature_hash == signature_hash:
            yield target, topic
