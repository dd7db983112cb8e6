"""The connections through which this process reads blobs.

A blob's id is a hash of its content, so every journal that has the id has the same bytes.
"""

import asyncio
from contextvars import ContextVar
from typing import Protocol
from weakref import WeakKeyDictionary

from raybus.actors.errors import NotFound, RaybusError, SystemStopped


class BlobSource(Protocol):
    async def read_blob(self, blob_id: str) -> bytes:
        """Return a blob's content. Raises `NotFound`, `JournalError` or `SystemStopped`."""


current_source: ContextVar[BlobSource | None] = ContextVar("raybus_blob_source", default=None)
"""In a handler: the source of its replica, which is tried first."""

_loops_by_source: WeakKeyDictionary[BlobSource, asyncio.AbstractEventLoop] = WeakKeyDictionary()


def register_source(source: BlobSource) -> None:
    """Make `source`, which belongs to the running event loop, available to `read_blob`."""
    _loops_by_source[source] = asyncio.get_running_loop()


def unregister_source(source: BlobSource) -> None:
    _loops_by_source.pop(source, None)


def make_missing_blob_error(blob_id: str) -> NotFound:
    return NotFound(
        f"The blob {blob_id} is not in the journal. A blob is deleted with the last run or state that holds it, so "
        "read it earlier, raise App(keep=), or create it again with Blob.from_bytes."
    )


async def read_blob(blob_id: str) -> bytes:
    """Return a blob's content from the first source that has it. It can be called on any event loop."""
    preferred_source, running_loop = current_source.get(), asyncio.get_running_loop()
    sources = list(_loops_by_source.items())[::-1]
    sources.sort(key=lambda entry: entry[0] is not preferred_source)
    errors: list[RaybusError] = []
    for source, loop in sources:
        try:
            if loop is running_loop:
                return await source.read_blob(blob_id)
            if loop.is_running():
                return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(source.read_blob(blob_id), loop))
        except RaybusError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    raise SystemStopped(
        f"The blob {blob_id} cannot be read, because this process has no open system. Call read_bytes inside the "
        "block of app.start() or connect()."
    )
