"""Reads listings from the brokers one page at a time, so that no response exceeds a few MiB."""

from collections.abc import AsyncGenerator, Callable
from typing import Protocol, TypeVar

from msgspec.structs import replace

from raybus.actors.protocol.size_limits import take_page
from raybus.actors.protocol.views import DeadLetterRow, HumanRequestRow, RunRow, measure_row
from raybus.actors.protocol.wire import ListHumanRequests, Query

T = TypeVar("T")
R = TypeVar("R", RunRow, DeadLetterRow)

MAX_ROW_ID = 2**62


class ShardSource(Protocol):
    """A `System` or a `JournalSource`."""

    @property
    def shard_count(self) -> int: ...

    async def query_shard(self, shard: int, query: Query[T]) -> T: ...


async def _iter_shard_rows(
    source: ShardSource, shard: int, query: Query[list[R]], before_row_id: int, limit: int | None
) -> AsyncGenerator[R]:
    while limit != 0:
        rows = await source.query_shard(shard, replace(query, before_row_id=before_row_id, limit=limit))
        for row in rows:
            yield row
        if not take_page(rows, measure_row)[1]:
            return
        before_row_id, limit = rows[-1].row_id, limit and limit - len(rows)


async def iter_newest_rows(
    source: ShardSource,
    query: Query[list[R]],
    get_time: Callable[[R], float],
    limit: int | None,
    shard_cursors: list[int] | None = None,
) -> AsyncGenerator[tuple[int, R]]:
    """Yield the shard and the row of up to `limit` rows of all shards, newest first.

    `shard_cursors` has, for each shard, the row id before which to start.
    """
    iterators = [
        _iter_shard_rows(source, shard, query, row_id, limit)
        for shard, row_id in enumerate(shard_cursors or [MAX_ROW_ID] * source.shard_count)
    ]
    try:
        heads = {shard: row for shard, rows in enumerate(iterators) if (row := await anext(rows, None))}
        row_count = 0
        while heads and row_count != limit:
            shard = max(heads, key=lambda shard: get_time(heads[shard]))
            yield shard, heads.pop(shard)
            row_count += 1
            if row := await anext(iterators[shard], None):
                heads[shard] = row
    finally:
        for rows in iterators:
            await rows.aclose()


async def iter_human_requests(source: ShardSource, query: ListHumanRequests) -> AsyncGenerator[HumanRequestRow]:
    """Yield the requests of all shards that match `query`, in no particular order.

    A request that closes before its payload is read is left out.
    """
    for shard in range(source.shard_count):
        incomplete_rows = []
        for row in await source.query_shard(shard, query):
            if row.omitted_bytes:
                incomplete_rows.append(row)
            else:
                yield row
        remaining_rows = iter(incomplete_rows)
        while page := take_page(remaining_rows, lambda row: row.omitted_bytes)[0]:
            keys = [(row.run, row.delivery) for row in page]
            for row in await source.query_shard(shard, replace(query, keys=keys, limit=None)):
                yield row
