"""The cells in which a session stores its steps' large arguments, so that a growing conversation is stored once.

A chain is a snapshot and the deltas that follow it. Its cells have the kind `ARGUMENTS_CELL`, and these keys:

- `CHAIN INDEX`: the snapshot at index 0, or a delta from the version before.
- `CHAIN head`: the latest version, with samples of it.
- `CHAIN run RUN`: marks a run that refers to the chain. The chain is deleted with the last such run.

`recent AGENT` lists the chains that the agent has extended most recently.
"""

from typing import Final

import msgspec
from zlib_ng.zlib_ng import crc32

from raybus.actors.journal.interface import JournalReader, make_corruption_error
from raybus.actors.protocol.delta_builder import DeltaBuilder
from raybus.actors.protocol.state_deltas import StateVersion, apply_deltas, decode_delta, encode_delta

ARGUMENTS_CELL: Final = "arguments"
CHAIN_PREFIX_LENGTH: Final = 17
HEAD_KEY: Final = "head"
RUN_KEY_PREFIX: Final = "run "
RECENT_KEY_PREFIX: Final = "recent "


def format_chain_key(chain: int, suffix: int | str) -> str:
    """Return the key of a cell of `chain`. An integer `suffix` is an index, and is padded so that keys sort by it."""
    return f"{chain:016x} {suffix:08x}" if isinstance(suffix, int) else f"{chain:016x} {suffix}"


def build_argument_delta(old: bytes, new: bytes) -> bytes | None:
    """Return the encoded delta from `old` to `new`, or `None` if it exceeds half the size of `new`."""
    builder = DeltaBuilder()
    builder.add_shifted_difference(old, new)
    delta = encode_delta(builder.delta)
    return delta if len(delta) <= len(new) // 2 else None


def read_arguments(journal: JournalReader, session: str, version: StateVersion) -> bytes:
    """Return the JSON of the arguments at `version`. Raises `JournalError` if a cell is corrupt or missing."""
    start, end = ((session, format_chain_key(version.chain, index)) for index in (0, version.index + 1))
    cells = [value for _, _, value in journal.list_cell_range(ARGUMENTS_CELL, start, end, version.index + 1)]
    try:
        arguments = apply_deltas(cells[0], list(map(decode_delta, cells[1:])))
    except (msgspec.DecodeError, IndexError):
        arguments = b""
    if crc32(arguments) != version.checksum:
        raise make_corruption_error(journal.location, f"the step arguments of session {session!r} are incomplete")
    return arguments
