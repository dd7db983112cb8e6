"""Deletes the snapshots and deltas of states that neither a session nor a retained run can refer to."""

import sqlite3

from raybus.actors.journal.interface import STATE_CELL
from raybus.actors.journal.state_versions import RETIRED_CHAIN_CELL, VERSION_CELL
from raybus.actors.sharding import ANONYMOUS_SESSION_PREFIX

_KINDS_FILTER = f"kind IN ('{VERSION_CELL}', '{RETIRED_CHAIN_CELL}')"

_DELETE_ANONYMOUS_VERSIONS = f"""
DELETE FROM cells WHERE {_KINDS_FILTER} AND owner IN (SELECT value FROM json_each(?))
AND NOT EXISTS (SELECT 1 FROM cells AS head WHERE head.kind = '{STATE_CELL}' AND head.owner = cells.owner)
"""
_SELECT_UNUSED_CHAINS = f"""
SELECT retired.owner, retired.key FROM cells AS retired CROSS JOIN cells AS snapshot
WHERE retired.kind = '{RETIRED_CHAIN_CELL}' AND retired.owner IN (SELECT value FROM json_each(?))
AND snapshot.kind = '{VERSION_CELL}' AND snapshot.owner = retired.owner AND snapshot.key = retired.key || '0'
AND NOT EXISTS (
    SELECT 1 FROM runs
    WHERE (session = retired.owner OR id = substr(retired.owner, {len(ANONYMOUS_SESSION_PREFIX) + 1}))
    AND started <= retired.time AND coalesce(ended >= snapshot.time, 1)
)
"""
"""A run can refer to a chain only if it was open at some time between the chain's snapshot and its retirement."""
_SELECT_SESSIONS = f"""
SELECT json_group_array(name) FROM (
    SELECT DISTINCT coalesce(session, '{ANONYMOUS_SESSION_PREFIX}' || id) AS name FROM runs
    WHERE id IN (SELECT value FROM json_each(?))
) WHERE EXISTS (SELECT 1 FROM cells WHERE kind = '{VERSION_CELL}' AND owner = name)
"""


def find_versioned_sessions(db: sqlite3.Connection, run_ids_json: str) -> str:
    """Return, as a JSON array, the sessions of the runs in the JSON array `run_ids_json` that have versions."""
    if not db.execute(f"SELECT 1 FROM cells WHERE kind = '{VERSION_CELL}' LIMIT 1").fetchall():
        return "[]"
    return str(db.execute(_SELECT_SESSIONS, [run_ids_json]).fetchall()[0][0])


def delete_unused_versions(db: sqlite3.Connection, sessions_json: str) -> None:
    """Delete the unused chains of the sessions in the JSON array `sessions_json`, some of whose runs were deleted."""
    db.execute(_DELETE_ANONYMOUS_VERSIONS, [sessions_json])
    db.executemany(
        f"DELETE FROM cells WHERE {_KINDS_FILTER} AND owner = ?1 AND key >= ?2 AND key < ?2 || ':'",
        db.execute(_SELECT_UNUSED_CHAINS, [sessions_json]).fetchall(),
    )


def delete_agent_versions(db: sqlite3.Connection, agent: str) -> None:
    """Delete every version of the state of `agent`, in every session."""
    db.execute(f"DELETE FROM cells WHERE {_KINDS_FILTER} AND substr(key, 1, length(?1)) = ?1", [f"{agent} "])
