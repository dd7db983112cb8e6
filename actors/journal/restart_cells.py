"""Stores the latest restarts as cells of shard 0. They have no owner, so resharding copies them to every shard."""

from collections.abc import Iterable

from msgspec import msgpack
from msgspec.structs import replace

from raybus.actors.journal.interface import RESTART_CELL, JournalReader
from raybus.actors.protocol.views import MAX_RESTART_COUNT, RestartInfo
from raybus.actors.text import find_error_type

_TRACEBACK_HEADER = "Traceback (most recent call last):"
_decode_restart = msgpack.Decoder(RestartInfo).decode


def read_restarts(journal: JournalReader) -> list[RestartInfo]:
    """Return the stored restarts, oldest first."""
    return sorted(map(_decode_restart, journal.list_cells(RESTART_CELL, "")), key=lambda restart: restart.time)


def build_restart_cells(journal: JournalReader, restarts: Iterable[RestartInfo]) -> dict[str, bytes | None]:
    """Return the cells that add `restarts`, and delete the oldest beyond `MAX_RESTART_COUNT`."""
    cells: dict[str, bytes | None] = {
        _format_cell_key(restart): msgpack.encode(replace(restart, cause=_remove_messages(restart.cause)))
        for restart in restarts
    }
    keys = sorted({*map(_format_cell_key, read_restarts(journal)), *cells})
    return cells | dict.fromkeys(keys[:-MAX_RESTART_COUNT])


def _format_cell_key(restart: RestartInfo) -> str:
    return f"{restart.time:018.6f}/{restart.child}"


def _remove_messages(cause: str) -> str:
    """Reduce a traceback to its exception type. A message may hold a session's data, which `forget` could not find."""
    if _TRACEBACK_HEADER not in cause:
        return cause
    return f"{find_error_type(cause) or 'An exception'} was raised. The log has its message and traceback."
