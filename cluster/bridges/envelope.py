"""The JSON envelope of the entries that a bridge reads and writes."""

import re
from hashlib import blake2b
from typing import Annotated, Final

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType
from pydantic_core import from_json, to_json

from raybus.actors.errors import InvalidValue
from raybus.actors.protocol.addresses import format_event_id
from raybus.actors.protocol.metadata import strip_metadata
from raybus.actors.protocol.wire import StartTurn
from raybus.actors.topics import check_user_topic
from raybus.actors.tracing import TRACEPARENT_LENGTH
from raybus.actors.validation import require_key, require_priority

MAX_ENTRY_BYTES: Final = 17 * 2**20
"""The default `max_bytes`, plus a margin for the envelope's fields."""
MAX_PAYLOAD_DEPTH: Final = 100
MAX_ID_LENGTH: Final = 512

_TRACEPARENT_PATTERN = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_TRACE_ID_PATTERN = re.compile(r"(?!0{32})[0-9a-f]{32}")
_DEPTH_PADDING = 200 - MAX_PAYLOAD_DEPTH
"""Pydantic parses at most 200 levels, so inside this many arrays it rejects a payload over `MAX_PAYLOAD_DEPTH`."""

_Id = Annotated[str, Meta(max_length=MAX_ID_LENGTH)]


class BridgeEnvelope(Struct, kw_only=True):
    """An inbound entry requires only `event_id`, `event_type` and `payload`. Unknown fields are ignored."""

    event_id: _Id
    trace_id: _Id | None = None
    session_id: str | None = None
    source_agent: _Id | None = None
    event_type: str
    hop_count: Annotated[int, Meta(ge=0, lt=2**31)] | None = None
    max_hops: Annotated[int, Meta(ge=1, lt=2**63 - 1)] | None = None
    timestamp: int | float | None = None
    payload: Raw
    traceparent: str | None = None
    raybus_tenant: str | UnsetType = UNSET
    raybus_priority: int | UnsetType = UNSET

    def build_trace(self) -> str:
        """Return the event's `Envelope.trace`: the traceparent, followed by `trace_id` unless it contains that."""
        traceparent = self._build_traceparent()
        return traceparent if self.trace_id in (None, traceparent[3:35]) else f"{traceparent}{self.trace_id}"

    def _build_traceparent(self) -> str:
        """Return `traceparent` if it is valid, or else one derived from `trace_id`."""
        if self.traceparent and _TRACEPARENT_PATTERN.fullmatch(self.traceparent):
            return self.traceparent
        if not self.trace_id:
            return ""
        digits = self.trace_id.replace("-", "").lower()
        trace_id = digits if _TRACE_ID_PATTERN.fullmatch(digits) else compute_digest(self.trace_id.encode())
        return f"00-{trace_id}-{compute_digest(self.event_id.encode())[:16]}-01"


_decode_envelope = msgspec.json.Decoder(BridgeEnvelope).decode


def compute_digest(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()


def parse_envelope(data: bytes) -> BridgeEnvelope:
    """Return an entry's envelope, or raise `InvalidValue`."""
    if len(data) > MAX_ENTRY_BYTES:
        raise InvalidValue(
            f"The entry has {len(data):,} bytes, and the maximum is {MAX_ENTRY_BYTES:,}. Send a path or a URL instead."
        )
    try:
        envelope = _decode_envelope(data.decode("utf-8-sig"))
        require_key("event_id", envelope.event_id)
        check_user_topic(envelope.event_type)
        if envelope.session_id:
            require_key("session_id", envelope.session_id)
        if envelope.raybus_tenant is not UNSET:
            require_key("raybus_tenant", envelope.raybus_tenant)
        require_priority(envelope.raybus_priority or 0)
        payload = bytes(envelope.payload)
        if not payload.startswith(b"{"):
            raise ValueError("The payload must be a JSON object")
        from_json(b"[" * _DEPTH_PADDING + payload + b"]" * _DEPTH_PADDING)
    except (ValueError, RecursionError) as error:
        is_too_deep = "recursion" in str(error) and not isinstance(error, msgspec.ValidationError)
        cause = (
            f"The payload is nested more than {MAX_PAYLOAD_DEPTH} levels deep"
            if is_too_deep
            else f"{error!s:.500}".rstrip(".")
        )
        raise InvalidValue(f"{cause}. Send UTF-8 JSON with event_id, event_type and payload.") from None
    return envelope


def build_envelope(turn: StartTurn) -> BridgeEnvelope:
    """Return the envelope of an outbound event, which is identical on every attempt."""
    event, payload = turn.event, strip_metadata(turn.event.payload)
    if b"NaN" in payload or b"Infinity" in payload:  # Unquoted, these are not valid JSON.
        payload = to_json(from_json(payload), inf_nan_mode="strings")
    return BridgeEnvelope(
        event_id=format_event_id(turn.run, event.alias or event.id),
        trace_id=event.trace[TRACEPARENT_LENGTH:] or event.trace[3:35] or compute_digest(turn.run.encode()),
        session_id=turn.session,
        source_agent=event.source,
        event_type=event.topic,
        hop_count=event.hop,
        max_hops=turn.max_hops,
        timestamp=int(event.time * 1000),
        payload=Raw(payload),
        traceparent=event.trace[:TRACEPARENT_LENGTH] or None,
        raybus_tenant=turn.tenant or UNSET,
        raybus_priority=turn.priority or UNSET,
    )
