"""Matches the rows of the `letters` table against a filter, and groups them, without loading their messages."""

import functools
import sqlite3

from raybus.actors.protocol.dead_letter_selection import (
    MAX_GROUPED_COUNT,
    DeadLetterCause,
    DeadLetterFilter,
    DeadLetterGroupRow,
    DeadLetterKey,
    decode_failure_header,
)
from raybus.actors.text import find_error_type, summarize_traceback

FAILURE_HEADER_SQL = """CAST(substr(failure, 1, instr(failure, CAST(',"payload":' AS BLOB)) - 1) || '}' AS BLOB)"""
"""Selects the JSON of a row's `Failure` without its payload."""


def scan_dead_letters(
    db: sqlite3.Connection, dead_letter_filter: DeadLetterFilter, after_row_id: int, limit: int | None
) -> list[DeadLetterKey]:
    """Implement `JournalReader.scan_dead_letters` on `db`."""
    # The unary plus makes SQLite use the index on `run`. The subquery sorts only row ids.
    condition = "handled = 0 AND rowid > :after"
    if dead_letter_filter.run is not None:
        condition = "run = :run AND +handled = 0 AND +rowid > :after"
    rows = db.execute(
        f"SELECT rowid, run, id, time, {FAILURE_HEADER_SQL} FROM letters "
        f"WHERE rowid IN (SELECT rowid FROM letters WHERE {condition} ORDER BY rowid LIMIT :limit) ORDER BY rowid",
        {"run": dead_letter_filter.run, "after": after_row_id, "limit": -1 if limit is None else limit},
    )
    return [
        DeadLetterKey(row_id, run_id, dead_letter_id, dead_letter_filter.matches_failure(time, header))
        for row_id, run_id, dead_letter_id, time, header in rows
    ]


def group_dead_letters(db: sqlite3.Connection) -> list[DeadLetterGroupRow]:
    """Implement `JournalReader.group_dead_letters` on `db`."""
    query = f"SELECT time, {FAILURE_HEADER_SQL} FROM letters WHERE handled = 0 ORDER BY rowid DESC LIMIT ?"
    groups: dict[DeadLetterCause, DeadLetterGroupRow] = {}
    get_error_type = functools.lru_cache(find_error_type)
    for time, header in db.execute(query, [MAX_GROUPED_COUNT]):
        failure = decode_failure_header(header)
        cause = DeadLetterCause(failure.agent, failure.reason, failure.topic, get_error_type(failure.detail))
        if cause not in groups:
            groups[cause] = DeadLetterGroupRow(cause, 0, time, summarize_traceback(failure.detail))
        groups[cause].count += 1
    return list(groups.values())
