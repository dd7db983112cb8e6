"""Describes a large message that mostly repeats an earlier one of its run, so that the journal stores only the rest."""

from collections.abc import Iterable
from typing import Final, TypeVar
from zlib import crc32

from msgspec.structs import replace

from raybus.actors.protocol.delta_builder import DeltaBuilder
from raybus.actors.protocol.records import AnyRecord, AskStarted, Envelope, PayloadDelta, list_events
from raybus.actors.protocol.state_deltas import encode_delta

MIN_DELTA_PAYLOAD_BYTES: Final = 2_048
"""A smaller message is stored whole, which costs less than a comparison."""
_PROBE_BYTES: Final = 32

R = TypeVar("R", bound=AnyRecord)


def can_be_base(event: Envelope) -> bool:
    """Return whether the stored `event` keeps its payload. `forget` redacts a message to a session."""
    return event.session is None and not event.dead_letter_id


def build_payload_delta(payload: bytes, bases: Iterable[Envelope]) -> PayloadDelta | None:
    """Return the delta from the first of `bases` for which it is at most half the size of `payload`."""
    size = len(payload)
    for base in bases:
        old = base.payload
        if len(old) < MIN_DELTA_PAYLOAD_BYTES or not size // 2 <= len(old) <= 2 * size:
            continue
        if (base.delta is not None or _has_common_probe(old, payload)) and can_be_base(base):
            builder = DeltaBuilder()
            builder.add_difference(old, 0, payload)
            if len(pieces := encode_delta(builder.delta)) <= size // 2:
                return PayloadDelta(base.id, crc32(payload), pieces)
    return None


def _has_common_probe(old: bytes, new: bytes) -> bool:
    """Return whether `new` has one of two samples of `old` near the same offset. This rejects a new text cheaply."""
    size = len(old)
    margin = size // 32 + abs(len(new) - size) + _PROBE_BYTES
    for offset in (size * 13 // 34, size * 21 // 29):  # Not at the boundaries between a few fields of equal size.
        if (
            new.find(old[offset : offset + _PROBE_BYTES], offset - margin if offset > margin else 0, offset + margin)
            >= 0
        ):
            return True
    return False


def strip_payloads(record: R) -> R:
    """Return the stored form of `record`, in which each event that has a delta has an empty payload."""
    events = list_events(record)
    for event in events:
        if event.delta is not None:
            break
    else:
        return record
    stripped = [event if event.delta is None else replace(event, payload=b"") for event in events]
    return replace(record, event=stripped[0]) if isinstance(record, AskStarted) else replace(record, events=stripped)
