"""Deletes each chain of step arguments with the last run that refers to it."""

import sqlite3

from raybus.actors.journal.argument_chains import (
    ARGUMENTS_CELL,
    CHAIN_PREFIX_LENGTH,
    RECENT_KEY_PREFIX,
    RUN_KEY_PREFIX,
)
from raybus.actors.sharding import ANONYMOUS_SESSION_PREFIX

_CELLS = f"cells WHERE kind = '{ARGUMENTS_CELL}'"

_SELECT_RUN_MARKERS = f"""
SELECT owner, key FROM {_CELLS} AND owner IN (
    SELECT coalesce(session, '{ANONYMOUS_SESSION_PREFIX}' || id) FROM runs WHERE id IN (SELECT value FROM json_each(?1))
) AND substr(key, {CHAIN_PREFIX_LENGTH + 1}) IN (SELECT '{RUN_KEY_PREFIX}' || value FROM json_each(?1))
"""
_DELETE_UNUSED_CHAIN = f"""
DELETE FROM {_CELLS} AND owner = ?1 AND key >= ?2 AND key < ?2 || 's' AND NOT EXISTS (
    SELECT 1 FROM {_CELLS} AND owner = ?1 AND key >= ?2 || '{RUN_KEY_PREFIX}' AND key < ?2 || 's'
)
"""
_DELETE_UNUSED_LISTS = f"""
DELETE FROM {_CELLS} AND owner = ?1
AND NOT EXISTS (SELECT 1 FROM {_CELLS} AND owner = ?1 AND key < '{RECENT_KEY_PREFIX}')
"""


def release_runs(db: sqlite3.Connection, run_ids_json: str) -> None:
    """Call before deleting the runs in the JSON array `run_ids_json`."""
    if not db.execute(f"SELECT 1 FROM {_CELLS} LIMIT 1").fetchall():
        return
    markers = db.execute(_SELECT_RUN_MARKERS, [run_ids_json]).fetchall()
    db.executemany(f"DELETE FROM {_CELLS} AND owner = ? AND key = ?", markers)
    db.executemany(_DELETE_UNUSED_CHAIN, {(session, key[:CHAIN_PREFIX_LENGTH]) for session, key in markers})
    db.executemany(_DELETE_UNUSED_LISTS, {(session,) for session, _ in markers})
