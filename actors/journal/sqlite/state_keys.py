"""Protects the keys of state cells, so that a session whose key is corrupt fails and does not restart from defaults.

Above the 32 bits for the value, a state cell's `crc` has 8 bits for the agent's name and 23 for the session's. They
are zero in a cell that format 1 wrote, whose key can only be compared with its copy in the index.
"""

import logging
import sqlite3
from typing import Final
from zlib import crc32

from raybus.actors.journal.interface import STATE_CELL

log = logging.getLogger("raybus")

QUARANTINE_CELL: Final = "quarantine"
"""A state whose key was corrupt. It has no owner, and its key starts with the checksum of its session's name."""
VALUE_CHECKSUM_MASK: Final = 2**32 - 1

_SESSION_MASK = 2**23 - 1
_SESSION_SHIFT = 40
_STATE_KIND = STATE_CELL.encode()
_KEY_COLUMNS = "CAST(kind AS BLOB), CAST(owner AS BLOB), CAST(key AS BLOB)"
_KEY_INDEX = "sqlite_autoindex_cells_1"
_SELECT_CELLS = f"""
SELECT rowid, crc, {_KEY_COLUMNS}, rowid IS (
    SELECT rowid FROM cells AS entry INDEXED BY {_KEY_INDEX}
    WHERE entry.kind = cells.kind AND entry.owner = cells.owner AND entry.key = cells.key
) FROM cells NOT INDEXED
"""


def compute_key_checksum(session: bytes, agent: bytes) -> int:
    """Return the bits that a state cell's `crc` has for its key. They are never all zero."""
    # No power of two is a multiple of 251, so every flipped bit changes the remainder.
    return (crc32(session) & _SESSION_MASK) << _SESSION_SHIFT | (int.from_bytes(agent) % 251 + 1) << 32


def get_quarantine_prefix(session: str) -> str:
    """Return the prefix of the keys of the quarantine cells of `session`."""
    return _format_prefix(crc32(session.encode()))


def _format_prefix(session_checksum: int) -> str:
    return f"{session_checksum & _SESSION_MASK:06x}"


def list_quarantine_prefixes(db: sqlite3.Connection) -> set[str]:
    """Return the `get_quarantine_prefix` of each session that has a quarantined state."""
    return {key[:6] for (key,) in db.execute("SELECT key FROM cells WHERE kind = ?", [QUARANTINE_CELL])}


def delete_quarantined_states(db: sqlite3.Connection, session: str) -> None:
    """Delete the quarantine cells of `session`."""
    query = "DELETE FROM cells WHERE kind = ? AND substr(key, 1, 6) = ?"
    db.execute(query, (QUARANTINE_CELL, get_quarantine_prefix(session)))


def quarantine_corrupt_keys(db: sqlite3.Connection, location: object) -> None:
    """Verify every state's key, without reading values. Quarantine the corrupt ones, and rebuild a corrupt index."""
    checksums_by_row: dict[int, set[int]] = {}
    """For each corrupt row, the checksums of the sessions that it may belong to."""
    unindexed_keys: dict[int, tuple[bytes, ...]] = {}
    is_index_corrupt = False
    for row_id, crc, kind, session, agent, is_indexed in db.execute(_SELECT_CELLS):
        is_index_corrupt |= not is_indexed
        stored = crc & ~VALUE_CHECKSUM_MASK if isinstance(crc, int) else 0
        if not stored:
            if not is_indexed:
                unindexed_keys[row_id] = (kind, session, agent)
        elif (difference := stored ^ compute_key_checksum(session or b"", agent or b"")) == 0:
            if kind != _STATE_KIND:
                checksums_by_row[row_id] = {crc32(session)}
        elif kind == _STATE_KIND:
            # A corrupt name changes many bits of its checksum. If only one differs, the checksum is what is corrupt.
            is_name_intact = (difference >> _SESSION_SHIFT).bit_count() <= 1
            checksums_by_row[row_id] = {crc32(session or b"") if is_name_intact else stored >> _SESSION_SHIFT}
    if unindexed_keys:
        for row_id, *entry in db.execute(f"SELECT rowid, {_KEY_COLUMNS} FROM cells INDEXED BY {_KEY_INDEX}"):
            if (key := unindexed_keys.get(row_id)) and key != tuple(entry) and _STATE_KIND in (key[0], entry[0]):
                checksums_by_row[row_id] = {crc32(key[1] or b""), crc32(entry[1] or b"")}
    if checksums_by_row or is_index_corrupt:
        log.warning(
            "Journal %s has corrupt keys. Its index is rebuilt, and %d states are quarantined, whose turns will fail.",
            location, len(checksums_by_row),
        )  # fmt: skip
        _rebuild_cells(db, checksums_by_row)


def _rebuild_cells(db: sqlite3.Connection, checksums_by_row: dict[int, set[int]]) -> None:
    """Rewrite the whole table, since SQLite refuses to change a row that differs from its index entry."""
    db.execute("BEGIN IMMEDIATE")
    db.execute("CREATE TEMP TABLE old_cells AS SELECT rowid AS row_id, * FROM cells NOT INDEXED")
    db.execute("CREATE INDEX temp.old_cells_by_row ON old_cells (row_id)")
    db.execute("DELETE FROM cells")
    for row_id, session_checksums in checksums_by_row.items():
        db.executemany(
            "INSERT OR REPLACE INTO cells SELECT ?, '', ?, 0, 0, coalesce(value, x'') FROM old_cells WHERE row_id = ?",
            [(QUARANTINE_CELL, f"{_format_prefix(checksum)} {row_id}", row_id) for checksum in session_checksums],
        )
        db.execute("DELETE FROM old_cells WHERE row_id = ?", [row_id])
    db.execute("INSERT OR IGNORE INTO cells SELECT kind, owner, key, time, crc, value FROM old_cells")
    db.execute("DROP TABLE old_cells")
    db.execute("COMMIT")
