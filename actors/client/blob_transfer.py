"""Uploads and downloads blobs in chunks."""

import asyncio
import contextlib
import contextvars
from collections import Counter
from collections.abc import AsyncIterator, Hashable
from typing import Any

from raybus.actors.client.broker_client import BrokerClient
from raybus.actors.errors import NotFound, RaybusError
from raybus.actors.protocol import blob_sources
from raybus.actors.protocol.blobs import CHUNK_BYTES, BlobContents, get_blob_size, get_chunk_count
from raybus.actors.protocol.wire import FindBlob, HoldBlobs, ReadBlobChunk, StartRun, WriteBlobChunk
from raybus.actors.sharding import get_session_name

_MAX_CHUNKS_IN_FLIGHT = 2
"""For each shard. It bounds the delay that one process adds to a commit, however many blobs it transfers."""
_SMALL_BLOB_BYTES = 32 * 2**10
"""A smaller blob costs the broker no more than a message, so it does not count as in flight."""
_MAX_CONCURRENT_UPLOADS = 64


class _KeyedLock:
    """One FIFO lock for each key, which exists only while it is in use."""

    def __init__(self) -> None:
        self.locks: dict[Hashable, asyncio.Lock] = {}
        self._user_counts: Counter[Hashable] = Counter()

    @contextlib.asynccontextmanager
    async def acquire(self, key: Hashable) -> AsyncIterator[bool]:
        """Hold the lock of `key` for the block. Yields whether another user held it first."""
        self._user_counts[key] += 1
        is_contended = key in self.locks
        try:
            async with self.locks.setdefault(key, asyncio.Lock()):
                yield is_contended
        finally:
            self._user_counts[key] -= 1
            if not self._user_counts[key]:
                del self._user_counts[key], self.locks[key]


class BlobTransfer:
    """Moves blobs through `client`. A blob that lacks its content is copied from `source_shard`, if that is set."""

    def __init__(self, client: BrokerClient, source_shard: int | None = None) -> None:
        self._client = client
        self._source_shard = source_shard
        self._chunk_slots = [asyncio.Semaphore(_MAX_CHUNKS_IN_FLIGHT) for _ in range(client.shard_count)]
        self._upload_locks = _KeyedLock()
        self._session_locks = _KeyedLock()
        self.uploading_sessions = self._session_locks.locks
        """The sessions whose next run must go through `start_run`, so that it does not overtake an upload."""

    async def start_run(self, shard: int, request: StartRun, contents: BlobContents) -> Any:
        """Store the blobs of `request`, send it after the earlier ones of its session, and return the response."""
        session, request.has_blobs = get_session_name(request.run, request.session), bool(contents)
        async with self._session_locks.acquire(session):
            await self.store_blobs(shard, session, "", contents)
        try:
            return await self._client.request(shard, request)
        except NotFound:  # The last holder of one of the blobs was deleted in the meantime.
            await self.store_blobs(shard, session, "", contents)
            return await self._client.request(shard, request)

    async def store_blobs(
        self, shard: int, session: str, run_id: str, contents: BlobContents, delivery_id: int = 0
    ) -> None:
        """Return once `shard` durably has `contents`, held by the run `run_id` of `session` or, if empty, by an upload.

        `delivery_id` is the turn or human request of that run whose records are going to refer to them.
        Raises `NotFound` if the run is deleted, or if no journal has a blob that lacks its content.
        """
        if not contents:
            return

        async def hold_blobs(blob_ids: list[str]) -> list[str]:
            return await self._client.call(shard, HoldBlobs(0, run_id, session, blob_ids, delivery_id), list[str])

        async def upload_blobs() -> None:
            while missing_ids:
                blob_id = missing_ids.pop()
                async with self._upload_locks.acquire((shard, blob_id)) as is_contended:
                    if not is_contended or await hold_blobs([blob_id]):
                        await self._upload_blob(shard, blob_id, contents[blob_id])

        missing_ids = await hold_blobs(list(contents))
        try:
            async with asyncio.TaskGroup() as task_group:
                for _ in range(min(len(missing_ids), _MAX_CONCURRENT_UPLOADS)):
                    # An empty context keeps these tasks out of a turn's task tree, which identifies its steps.
                    task_group.create_task(upload_blobs(), context=contextvars.Context())
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _upload_blob(self, shard: int, blob_id: str, content: bytes | None) -> None:
        if content is None and self._source_shard is None:
            try:
                content = await self.read_blob(blob_id)
            except NotFound:
                content = await blob_sources.read_blob(blob_id)
        for position in range(get_chunk_count(blob_id)):
            async with self._acquire_slot(shard, blob_id):
                if content is None:
                    assert self._source_shard is not None
                    data = await self._client.call(self._source_shard, ReadBlobChunk(0, blob_id, position), bytes)
                else:
                    data = content[position * CHUNK_BYTES : (position + 1) * CHUNK_BYTES]
                await self._client.call(shard, WriteBlobChunk(0, blob_id, position, data))

    def _acquire_slot(self, shard: int, blob_id: str) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext() if get_blob_size(blob_id) < _SMALL_BLOB_BYTES else self._chunk_slots[shard]

    async def read_blob(self, blob_id: str) -> bytes:
        """Return a blob's content from any shard that has it. Raises `NotFound`, or `JournalError` if it is corrupt."""
        if self._client.shard_count == 1:
            return await self._download_blob(0, blob_id)
        # The first shard to report the blob serves it, so that a shard that is down delays only its own blobs.
        lookups = [
            asyncio.create_task(self._find_blob(shard, blob_id), context=contextvars.Context())
            for shard in range(self._client.shard_count)
        ]
        error: RaybusError = blob_sources.make_missing_blob_error(blob_id)
        try:
            for lookup in asyncio.as_completed(lookups):
                try:
                    if (shard := await lookup) is not None:
                        return await self._download_blob(shard, blob_id)
                except NotFound:
                    pass
                except RaybusError as shard_error:
                    error = shard_error
        finally:
            for task in lookups:
                if not task.cancel() and not task.cancelled():
                    task.exception()
        raise error

    async def _find_blob(self, shard: int, blob_id: str) -> int | None:
        return shard if await self._client.call(shard, FindBlob(0, blob_id), bool) else None

    async def _download_blob(self, shard: int, blob_id: str) -> bytes:
        chunks = []
        for position in range(get_chunk_count(blob_id)):
            async with self._acquire_slot(shard, blob_id):
                chunks.append(await self._client.call(shard, ReadBlobChunk(0, blob_id, position), bytes))
        return b"".join(chunks)
