"""Handles the requests that store and read blobs. Each moves at most one chunk, so that turns continue meanwhile."""

from raybus.actors.broker.context import BrokerContext
from raybus.actors.broker.state.connection import PeerState
from raybus.actors.errors import NotFound
from raybus.actors.protocol import wire
from raybus.actors.protocol.blob_sources import make_missing_blob_error
from raybus.actors.protocol.blobs import CHUNK_BYTES, get_chunk_count
from raybus.actors.protocol.metadata import list_blob_ids
from raybus.actors.protocol.records import BlobChunkWritten, BlobHoldersUpdated
from raybus.actors.protocol.views import make_run_not_found_error
from raybus.actors.sharding import get_session_name


class BlobHandler:
    """Has one method for each request about blobs."""

    def __init__(self, context: BrokerContext) -> None:
        self._context = context

    def hold_blobs(self, _: PeerState, request: wire.HoldBlobs) -> list[str]:
        """Add a holder to `request.blob_ids`, and return those that must be uploaded.

        Raises `NotFound` if `request.run` has been deleted.
        """
        context = self._context
        if request.run and not context.journal.list_runs(id=request.run):
            raise make_run_not_found_error(request.run)
        missing_ids = [blob_id for blob_id in request.blob_ids if not context.journal.has_blob(blob_id)]
        if held_ids := request.blob_ids if request.run else missing_ids:
            context.append_record(
                BlobHoldersUpdated(request.run, context.now, request.session, held_ids, delivery=request.delivery)
            )
            context.flush_records()
        return missing_ids

    def write_chunk(self, _: PeerState, request: wire.WriteBlobChunk) -> None:
        """Store a chunk. Raises `NotFound` if its blob has lost its holders, so that nothing deleted is rewritten."""
        context = self._context
        if not 0 <= request.position < get_chunk_count(request.blob_id) or len(request.data) > CHUNK_BYTES:
            raise ValueError(
                f"The blob {request.blob_id} has no chunk {request.position} of {len(request.data)} bytes."
            )
        if not context.journal.is_blob_held(request.blob_id):
            raise make_missing_blob_error(request.blob_id)
        context.append_record(BlobChunkWritten(request.blob_id, context.now, request.position, request.data))

    def read_chunk(self, _: PeerState, request: wire.ReadBlobChunk) -> bytes:
        """Return a chunk. Raises `NotFound` if it is not stored, and `JournalError` if it is corrupt."""
        if (data := self._context.journal.read_blob_chunk(request.blob_id, request.position)) is None:
            raise make_missing_blob_error(request.blob_id)
        return data

    def find_blob(self, _: PeerState, request: wire.FindBlob) -> bool:
        """Return whether a run, a state or an upload of this shard holds the blob."""
        return self._context.journal.is_blob_held(request.blob_id)


def hold_entry_blobs(context: BrokerContext, request: wire.StartRun) -> NotFound | None:
    """Make the run of `request` a holder of the blobs in its message, or return the error for one that is missing."""
    blob_ids = list_blob_ids(request.payload)
    for blob_id in blob_ids:
        if not context.journal.has_blob(blob_id):
            return make_missing_blob_error(blob_id)
    session = get_session_name(request.run, request.session)
    context.append_record(BlobHoldersUpdated(request.run, context.now, session, blob_ids))
    return None
