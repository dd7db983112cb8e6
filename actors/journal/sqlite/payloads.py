"""Resolves the payloads that the tables store as references to another event of their run.

- An event that has a `PayloadDelta` is stored without its payload.
- A dead letter's `Failure` contains the failed message, and occurs in the failure's record, in its `Failure` event and
  in `letters`. In storage, the event's payload is empty, and the other two end with a reference to the message.
"""

import struct
from collections import OrderedDict
from collections.abc import Callable, Iterator
from zlib import crc32

import msgspec
from msgspec.structs import replace

from raybus.actors.journal.interface import make_corruption_error
from raybus.actors.protocol import records as r
from raybus.actors.protocol.addresses import parse_event_id
from raybus.actors.protocol.failure_payload import split_failure_payload
from raybus.actors.protocol.metadata import strip_metadata
from raybus.actors.protocol.payload_deltas import can_be_base
from raybus.actors.protocol.state_deltas import Delta, apply_deltas, decode_delta
from raybus.actors.sized_cache import SizedCache

FailureRecord = r.DeliveryFailed | r.AskFailed | r.RunLimitExceeded

_MIN_REFERENCED_BYTES = 1_024
"""A smaller message is not worth a lookup."""
_REFERENCE = struct.Struct(">QIx")
"""The event's id, the message's CRC-32, and a NUL byte, with which no JSON ends."""
_MAX_INDEXED_RUNS = 256
_EVENT_OVERHEAD_BYTES = 512
"""The approximate memory of a cached event, apart from its payload and delta."""

RecordQuery = Callable[[str, tuple[object, ...]], Iterator[tuple[int, r.RunRecord]]]


class PayloadResolver:
    """Converts records from their stored form, and failures to it, in the journal at `location`.

    `query_records` yields the `seq` and the stored form of each record that meets a SQL condition. Lookups are cached,
    so that a read applies each delta once, and the failures of a large fan-out take linear time.
    """

    def __init__(self, query_records: RecordQuery, location: object) -> None:
        self._query_records = query_records
        self._location = location
        self.clear_caches()

    def clear_caches(self) -> None:
        """Call this when records are deleted or rolled back, since their numbers are reused."""
        self._indexes: OrderedDict[str, tuple[int, dict[int, int]]] = OrderedDict()
        """For recent runs: the last `seq` that was read, and the `seq` of each referable event."""
        self._events_by_seq = SizedCache[dict[int, r.Envelope]]()
        self._resolved_payloads = SizedCache[bytes]()
        """By run id and event id."""

    def _cache_events(self, seq: int, record: r.RunRecord) -> dict[int, r.Envelope]:
        """Cache and return the referable events of the stored `record`, by id."""
        events, size_bytes = {}, 0
        for event in r.list_events(record):
            if (event.delta or len(event.payload) >= _MIN_REFERENCED_BYTES) and can_be_base(event):
                events[event.id] = event
                size_bytes += len(event.delta.pieces if event.delta else event.payload) + _EVENT_OVERHEAD_BYTES
        if events:
            self._events_by_seq.put(seq, events, size_bytes)
        return events

    def _find_event(self, run_id: str, event_id: int) -> r.Envelope | None:
        last_seq, seqs_by_event = self._indexes.pop(run_id, (0, {}))
        if event_id not in seqs_by_event:
            for seq, record in self._query_records("run = ? AND seq > ? ORDER BY seq", (run_id, last_seq)):
                last_seq = seq
                seqs_by_event.update(dict.fromkeys(self._cache_events(seq, record), seq))
        self._indexes[run_id] = last_seq, seqs_by_event
        if len(self._indexes) > _MAX_INDEXED_RUNS:
            self._indexes.popitem(last=False)
        seq = seqs_by_event.get(event_id, 0)
        if (events := self._events_by_seq.get(seq)) is None:
            for _, record in self._query_records("seq = ?", (seq,)):
                events = self._cache_events(seq, record)
        return (events or {}).get(event_id)

    def _find_payload(self, run_id: str, event_id: int, delta: r.PayloadDelta | None = None) -> bytes | None:
        """Return the unverified payload of an event, or None if a part is missing. `delta` saves its lookup."""
        deltas: list[Delta] = []
        base_id = event_id
        while (payload := self._resolved_payloads.get((run_id, base_id))) is None:
            if delta is None:
                if (event := self._find_event(run_id, base_id)) is None:
                    return None
                if (delta := event.delta) is None:
                    payload = event.payload
                    break
            if delta.base >= base_id:
                return None
            deltas.append(decode_delta(delta.pieces))
            base_id, delta = delta.base, None
        if deltas:
            try:
                payload = apply_deltas(payload, deltas[::-1])
            except IndexError:
                return None
            self._resolved_payloads.put((run_id, event_id), payload, len(payload))
        return payload

    def _read_verified(self, run_id: str, event_id: int, checksum: int, delta: r.PayloadDelta | None = None) -> bytes:
        """Return the payload of an event with `delta`, or otherwise the event's message without its metadata."""
        for _ in range(2):  # The caches of a read-only connection can be out of date.
            if (payload := self._find_payload(run_id, event_id, delta)) is not None:
                payload = payload if delta else strip_metadata(payload)
                if crc32(payload) == checksum:
                    return payload
            self.clear_caches()
        raise make_corruption_error(self._location, f"run {run_id!r} lacks the message of its event {event_id}")

    def compact_failure(self, record: FailureRecord) -> FailureRecord:
        """Return the stored form of `record`. All earlier records must be in the `records` table."""
        dead_letter = record.dead_letter
        if isinstance(dead_letter, int) or len(dead_letter.failure) < _MIN_REFERENCED_BYTES:
            return record
        failure = dead_letter.failure
        events = [replace(event, payload=b"") if event.payload == failure else event for event in record.events]
        header, message = split_failure_payload(failure)
        if len(message) >= _MIN_REFERENCED_BYTES:
            _, event_id = parse_event_id(msgspec.json.decode(header)["event"]) or ("", 0)
            if strip_metadata(self._find_payload(record.run, event_id) or b"") == message:
                failure = failure[: -len(message) - 1] + _REFERENCE.pack(event_id, crc32(message))
        return replace(record, dead_letter=replace(dead_letter, failure=failure), events=events)

    def expand_record(self, record: r.RunRecord) -> r.RunRecord:
        """Restore the payloads of the stored `record` in place, and return it. Raises `JournalError` if one is lost."""
        failure = b""
        if isinstance(record, FailureRecord) and not isinstance(dead_letter := record.dead_letter, int):
            failure = dead_letter.failure = self.expand_failure(record.run, dead_letter.failure)
        for event in r.list_events(record):
            if not event.payload:
                delta = event.delta
                event.payload = self._read_verified(record.run, event.id, delta.checksum, delta) if delta else failure
        return record

    def expand_failure(self, run_id: str, failure: bytes) -> bytes:
        """Return the JSON for the stored `failure` of a run. Raises `JournalError` if the message is missing."""
        if not failure.endswith(b"\0"):
            return failure
        message = self._read_verified(run_id, *_REFERENCE.unpack(failure[-_REFERENCE.size :]))
        return b"".join((failure[: -_REFERENCE.size], message, b"}"))
