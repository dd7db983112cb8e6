"""Reads any version of an agent's state, and defines the cells in which large states are stored.

A *stored state* is the value of a `state` cell or of a record's `input_state`: a small state itself, or a reference
to a `StateVersion`.
"""

from collections.abc import Iterator
from typing import Final

import msgspec

from raybus.actors.journal.interface import STATE_CELL, JournalReader, make_corruption_error
from raybus.actors.protocol.records import DeliveryCompleted
from raybus.actors.protocol.state_deltas import apply_deltas, decode_delta, decode_reference

VERSION_CELL: Final = "version"
"""A snapshot or a delta."""
RETIRED_CHAIN_CELL: Final = "retired"
"""Marks, by its time, when a chain ceased to contain the current version."""


def format_version_key(agent: str, chain: int, index: int | str) -> str:
    """Return the key of a `version` cell. With an empty `index`, it is the prefix of the chain's keys."""
    return f"{agent} {chain:x} {index}"


def iter_version_cells(record: DeliveryCompleted) -> Iterator[tuple[str, str, bytes]]:
    """Yield the kind, key and value of each cell that `record` writes, apart from the `state` cell."""
    assert record.state is not None
    _, agent, stored = record.state
    version, previous = decode_reference(stored), decode_reference(record.input_state)
    if version is not None and record.state_delta is not None:
        yield VERSION_CELL, format_version_key(agent, version.chain, version.index), record.state_delta
    if previous is not None and (version is None or version.chain != previous.chain):
        yield RETIRED_CHAIN_CELL, format_version_key(agent, previous.chain, ""), b""


def resolve_state(journal: JournalReader, session: str, agent: str, stored: bytes | None) -> bytes | None:
    """Return the encoded state for the stored state `stored`. Raise `JournalError` if a part is corrupt or missing."""
    version = decode_reference(stored)
    if version is None:
        return stored
    subject = f"the state of {agent} in session {session!r}"
    cells = []
    for index in range(version.index + 1):
        cell = journal.get_cell(VERSION_CELL, session, format_version_key(agent, version.chain, index))
        if cell is None:
            missing_part = f"delta {index} of {version.index}" if index else "its snapshot"
            raise make_corruption_error(journal.location, f"{subject} lacks {missing_part}")
        cells.append(cell)
    try:
        state = apply_deltas(cells[0], list(map(decode_delta, cells[1:])))
    except (msgspec.DecodeError, IndexError):
        state = b""
    if len(state) != version.size:
        raise make_corruption_error(journal.location, f"{subject} has an invalid delta")
    return state


def read_state(journal: JournalReader, session: str, agent: str) -> bytes | None:
    """Return the current encoded state of `agent` in `session`, or `None` if it has none. Raises `JournalError`."""
    return resolve_state(journal, session, agent, journal.get_cell(STATE_CELL, session, agent))
