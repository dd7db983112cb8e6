"""Lists named sessions by index seeks, so the cost of a page is independent of run counts and state sizes."""

import sqlite3

from raybus.actors.journal.interface import STATE_CELL
from raybus.actors.protocol.views import SessionRow
from raybus.actors.sharding import ANONYMOUS_SESSION_PREFIX

_SELECT_NEXT_NAME = f"""
SELECT min(name) FROM (
    SELECT min(owner) AS name FROM cells WHERE kind = '{STATE_CELL}' AND owner >= ?1
    UNION ALL SELECT min(session) FROM runs WHERE session >= ?1
)
"""
_SELECT_UPDATE_TIME = f"""
SELECT max(time) FROM (
    SELECT time FROM cells WHERE kind = '{STATE_CELL}' AND owner = ?1
    UNION ALL SELECT coalesce(ended, started) FROM runs WHERE rowid = (SELECT max(rowid) FROM runs WHERE session = ?1)
)
"""
_ANONYMOUS_RANGE_END = ANONYMOUS_SESSION_PREFIX[:-1] + chr(ord(ANONYMOUS_SESSION_PREFIX[-1]) + 1)
"""The first string that sorts after every anonymous session's name."""


def list_named_sessions(db: sqlite3.Connection, prefix: str, after: str, limit: int) -> list[SessionRow]:
    """Implement `JournalReader.list_sessions` on `db`."""
    rows: list[SessionRow] = []
    lower_bound = max(prefix, after + "\0")
    while len(rows) < limit:
        ((name,),) = db.execute(_SELECT_NEXT_NAME, [lower_bound]).fetchall()
        if name is None or not name.startswith(prefix):
            break
        if name.startswith(ANONYMOUS_SESSION_PREFIX):
            lower_bound = _ANONYMOUS_RANGE_END
        else:
            rows.append(SessionRow(name, db.execute(_SELECT_UPDATE_TIME, [name]).fetchall()[0][0]))
            lower_bound = name + "\0"
    return rows
