"""Checkpoints: the progress that a turn journals, so that it reaches the session's state if the run is cancelled.

A cancelled turn commits nothing. If it has checkpoints, its delivery stays open for a finalization turn, which applies
them to the committed state without calling the handler. A finalization also awaits the turn's running `once` steps.
"""

from typing import Final

from msgspec import Struct

FINALIZATION_PREFIX: Final = "@finalize "
"""Precedes the handler's name in the `StartTurn` of a finalization."""
TEXT_IDENTITY: Final = ""
"""The identity of the entry that holds, as UTF-8, the text that was streamed after a checkpoint's other entries."""


class CheckpointEntry(Struct, array_like=True, gc=False):
    """One element of a checkpoint, which is a list. It is stored, so a field may only be added."""

    identity: str
    """Equal in each attempt that makes the same progress, even if `value` differs."""
    value: bytes
