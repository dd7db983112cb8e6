"""What a fork keeps of its source run. Its `RunStarted` stores these, so a field may only be added, last."""

from collections.abc import Iterable
from zlib import crc32

from msgspec import Struct

from raybus.actors.protocol.metadata import strip_metadata


class ReusedAsk(Struct, array_like=True, gc=False):
    """An ask that the source made before the forked step, and its reply."""

    topic: str
    payload: bytes
    reply_topic: str
    reply_payload: bytes
    reply_flags: int


class KeyInputs(Struct, array_like=True, gc=False):
    """The inputs of `ctx.key` that differ between a turn and its fork."""

    session: str
    run: str
    events: list[tuple[int, float]]
    """The id and the time of each input."""


class SourceTurn(Struct, array_like=True, gc=False):
    """A turn that the forked event caused in the source, or a message that such a turn sent to another session."""

    address: str
    checksum: int
    """See `compute_input_checksum`."""
    event: int
    parent: int
    """The event whose turn published its input, or zero if that turn precedes the forked event."""
    key_inputs: KeyInputs
    step_records: dict[str, bytes] = {}
    """Its finished `once` steps and, in the turn of the forked step, the steps before that."""
    asks: dict[str, ReusedAsk] = {}
    keyed_steps: dict[str, bytes] = {}
    """The records, without results, of its other steps that read `ctx.key`."""


class SourceEffect(Struct, array_like=True, gc=False):
    """A finished `once` of the source, or a step that read `ctx.key`."""

    key_inputs: KeyInputs
    key_path: str
    """With `key_inputs`, it determines the step's `ctx.key`."""
    step_record: bytes = b""
    """The record of a `once`."""

    def has_same_key(self, other: "SourceEffect") -> bool:
        return (self.key_inputs, self.key_path) == (other.key_inputs, other.key_path)


class ForkOrigin(Struct, array_like=True, gc=False):
    """The source of a fork. `event` and `step` are public ids."""

    run: str
    event: str
    step: str | None
    allow_effects: bool
    sessions: list[str]
    """The source's session and, if the source is a fork, the `sessions` of that."""
    reply_topics: list[str]
    """The replies that the askers of the forked event waited for. In the fork they are outputs."""
    turns: list[SourceTurn]


def compute_input_checksum(inputs: Iterable[tuple[str, str | None, bytes]]) -> int:
    """Return a checksum of a delivery's `inputs` in any order, each as topic, destination session and payload."""
    return sum(
        crc32(strip_metadata(payload), crc32(f"{topic} {session}".encode())) for topic, session, payload in inputs
    )
