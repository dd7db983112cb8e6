"""Counts the unhandled dead letters of all shards by cause."""

import asyncio

from msgspec.structs import replace
from typing_extensions import TypedDict

from raybus.actors.protocol.dead_letter_selection import MAX_GROUPED_COUNT, DeadLetterCause, DeadLetterGroupRow
from raybus.actors.protocol.wire import GroupDeadLetters
from raybus.reports import ReportSource, schemas


class DeadLetterGroup(TypedDict):
    """The dead letters with one cause. `error_type` is empty without an exception. `summary` is that of the newest."""

    agent: str
    reason: str
    topic: str
    error_type: str
    count: int
    time: str
    summary: str


class DeadLetterGroups(TypedDict):
    """Largest first. If `is_partial`, a shard has more than 10,000 dead letters, and only its newest are counted."""

    groups: list[DeadLetterGroup]
    is_partial: bool


async def read_dead_letter_groups(source: ReportSource) -> DeadLetterGroups:
    """Return the groups of unhandled dead letters."""
    shards = range(source.shard_count)
    shard_rows = await asyncio.gather(*(source.query_shard(shard, GroupDeadLetters()) for shard in shards))
    rows_by_cause: dict[DeadLetterCause, DeadLetterGroupRow] = {}
    for row in sorted((row for rows in shard_rows for row in rows), key=lambda row: row.time):
        older_row = rows_by_cause.get(row.cause)
        rows_by_cause[row.cause] = replace(row, count=row.count + older_row.count) if older_row else row
    groups: list[DeadLetterGroup] = [
        {
            "agent": cause.agent,
            "reason": cause.reason,
            "topic": cause.topic,
            "error_type": cause.error_type,
            "count": row.count,
            "time": schemas.format_timestamp(row.time),
            "summary": row.summary,
        }
        for cause, row in sorted(rows_by_cause.items(), key=lambda item: (-item[1].count, item[0]))
    ]
    is_partial = any(sum(row.count for row in rows) == MAX_GROUPED_COUNT for rows in shard_rows)
    return {"groups": groups, "is_partial": is_partial}
