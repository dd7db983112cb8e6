"""Stores a turn's blobs before the ask, step record or commit that refers to them is sent."""

from collections.abc import Iterable

from raybus.actors.protocol.blobs import BlobContents, find_blob_references, get_blob_digest
from raybus.actors.protocol.metadata import list_blob_ids
from raybus.actors.protocol.wire import MessageWithBlobs, OutgoingMessage
from raybus.actors.replica.turn import Turn
from raybus.actors.serialization import UnknownFields


def add_message_blobs(contents: BlobContents, messages: Iterable[OutgoingMessage]) -> BlobContents:
    """Add the blobs of `messages` to `contents`, and return it."""
    for message in messages:
        if type(message) is MessageWithBlobs:
            _merge_contents(contents, message.blob_contents)
    return contents


def _merge_contents(contents: BlobContents, other_contents: BlobContents) -> BlobContents:
    contents.update([(key, content) for key, content in other_contents.items() if contents.get(key) is None])
    return contents


async def store_turn_blobs(turn: Turn, contents: BlobContents) -> None:
    """Make the turn's run a holder of `contents`. A blob that the turn received costs no request."""
    if turn.blob_holders is not None:
        for holder in turn.blob_holders:
            await store_turn_blobs(holder, holder.unstored_blobs or {})
        return
    request, connection = turn.request, turn.connection
    if turn.held_blob_ids is None:
        events = request.joined or [request.event]
        turn.held_blob_ids = {blob_id for event in events for blob_id in list_blob_ids(event.payload)}
    new_contents = {blob_id: content for blob_id, content in contents.items() if blob_id not in turn.held_blob_ids}
    await connection.blob_transfer.store_blobs(
        connection.shard, request.session, request.run, new_contents, request.delivery
    )
    turn.held_blob_ids.update(new_contents)


def track_state_blobs(
    turn: Turn, contents: BlobContents, unknown_fields: UnknownFields | None
) -> tuple[list[str], list[str], list[str]] | None:
    """Return `CompleteTurn.state_blobs` for `contents`, the blobs in the new state, and queue the new ones."""
    initial_ids = {blob_id for blob_id, content in (turn.initial_state_blobs or {}).items() if content is None}
    # A rerun starts from an earlier state than the stored one, whose holders may therefore be missing.
    added = {key: content for key, content in contents.items() if key not in initial_ids or turn.request.attempt > 1}
    # The stored state can also refer to blobs that a validator dropped when it was loaded.
    removed_ids = sorted((initial_ids | find_blob_references(turn.request.state or b"")) - contents.keys())
    if removed_ids and unknown_fields is not None:
        unknown_text = unknown_fields.format_values()
        removed_ids = [blob_id for blob_id in removed_ids if get_blob_digest(blob_id) not in unknown_text]
    new_contents = {blob_id: content for blob_id, content in added.items() if blob_id not in initial_ids}
    turn.unstored_blobs = _merge_contents(turn.unstored_blobs or {}, new_contents)
    kept_ids = sorted(initial_ids & contents.keys()) if turn.request.event.scope else []
    return (list(added), removed_ids, kept_ids) if added or removed_ids or kept_ids else None
