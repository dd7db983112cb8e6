"""The replay rules: gives each call its record, and fails an attempt that would repeat or drop an effect."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, time
from functools import cached_property, partial
from typing import Any, NoReturn
from uuid import UUID

from raybus.actors.clock import Clock
from raybus.actors.errors import Diverged, InDoubt
from raybus.actors.protocol.step_records import (
    ASK,
    DIVERGENCE_ADVICE,
    FINISHED,
    ONCE,
    StepRecord,
    decode_step_record,
    encode_step_record,
)
from raybus.actors.protocol.wire import EarlierAsk, RecordStep
from raybus.actors.replica.runtime.arbiter import Arbiter
from raybus.actors.replica.runtime.frames import StepFrame
from raybus.actors.replica.runtime.matching import Call, RecordMatcher, get_group
from raybus.actors.replica.runtime.replay_order import ReplayOrder
from raybus.actors.replica.turn import Turn
from raybus.actors.serialization import compute_fingerprint, load_untyped

CAPTURED_LABEL = "captured variable"
_MIN_GENERATED_LENGTH = 16
"""A timestamp, a UUID or a model's sentence has at least this many characters."""
_MIN_TIMESTAMP = 10**9


def hash_parts(parts: Mapping[str, Any]) -> dict[str, str]:
    return {label: compute_fingerprint(value)[:12] for label, value in parts.items()}


def label_payload_fields(payload: bytes) -> dict[str, Any]:
    fields = load_untyped(payload)
    return {f"field {name}": value for name, value in fields.items()} if isinstance(fields, dict) else {}


def make_in_doubt_error(name: str, cause: str) -> InDoubt:
    return InDoubt(
        f"An earlier attempt started the once step {name!r} and {cause}, so it does not start again. Check whether it "
        f"took effect. If it did, call run.resolve_step({name!r}, result=...); if not, "
        f"run.resolve_step({name!r}, rerun=True). Then call run.retry(). To go on without it, catch InDoubt."
    )


class Replay:
    """The state of an attempt that has predecessors."""

    def __init__(self, turn: Turn, clock: Clock) -> None:
        request = turn.request
        records = {key: decode_step_record(key, value) for key, value in (request.step_records or {}).items()}
        self.reservations = {name for record in records.values() for name in record.reservations}
        """The token reservations that finished steps have spent."""
        self.divergence: Diverged | None = None
        """Once set, the turn fails with it, even if the handler catches it."""
        finished_keys: defaultdict[str, list[str]] = defaultdict(list)
        for key, record in records.items():
            if record.status == FINISHED:
                finished_keys[record.parent].append(key)
        self._orders = {parent: ReplayOrder(keys) for parent, keys in finished_keys.items()}
        self._asks = {ask.key: ask for ask in request.asks or ()}
        records.update((key, _describe_ask(ask)) for key, ask in self._asks.items())
        self.matcher = RecordMatcher(records, {key for key, ask in self._asks.items() if ask.has_effect})
        self._waived_keys = frozenset(request.waived_keys or ())
        for key in self._waived_keys & records.keys():
            if records[key].kind != ONCE or records[key].status == FINISHED:
                self.matcher.release_effect(key)
        self.arbiter = Arbiter(turn, self.matcher, clock, self._waived_keys, self._match_resolved_steps)
        self._has_resolved_steps = any(record.resolution is not None for record in records.values())
        self._new_records: dict[str, StepRecord] = {}
        """By key, the calls of this attempt that have no earlier record."""
        self._turn = turn
        self._acknowledged_keys: set[str] = set()
        """The effects for which the handler has been given `InDoubt`. It may commit without them."""
        self._keyed_calls: dict[str, Call] = {}
        """By name, a step that has read a `ctx.key` which no earlier attempt read."""

    def raise_if_diverged(self) -> None:
        if self.divergence is not None:
            raise self.divergence

    def _diverge(self, cause: str) -> NoReturn:
        self.divergence = self.divergence or Diverged(f"{cause} {DIVERGENCE_ADVICE}")
        raise self.divergence

    def claim_exact(self, call: Call, frame: StepFrame) -> bool:
        """Claim the record that matches `call` exactly. A run of format 1 matches only by the count of equal calls."""
        self.raise_if_diverged()
        self.arbiter.record_progress()
        if self._turn.request.format > 1:
            return self.matcher.claim_exact(call)
        call.key = f"{call.group}#{frame.count_occurrence(call.group)}"
        if call.key in self.matcher.records:
            self.matcher.claim(call, call.key)
        return call.earlier_record is not None

    async def claim_inexact(self, call: Call, frame: StepFrame) -> None:
        """Claim the call's record, or else give it a new key. Raises `Diverged` or `InDoubt` if it must not start."""
        is_determined = await self.arbiter.decide(call, frame)
        self.raise_if_diverged()
        if not is_determined or (call.earlier_record is None and self.matcher.has_lost_record(call)):
            for key in self.matcher.list_reassigned_keys(call):
                record = self.matcher.records[key]
                if record.kind != ASK and (record.status == FINISHED or record.resolution is not None):
                    record.is_ambiguous = True
                    self._turn.send(RecordStep(self._turn.request.lease, 0, key, encode_step_record(record)))
            self._diverge(
                f"Several calls of {_describe(call.record)} cannot be told apart: they have the same arguments, and "
                "this attempt makes them in another order or with changed objects. Pass what identifies each call "
                "as an argument."
            )
        if call.earlier_record is None and call.record.kind in (ONCE, ASK):
            self._check_conflicts(call)
        while not call.key:
            key = f"{call.group}#{frame.count_occurrence(call.group)}"
            call.key = "" if key in self.matcher.records else key
        if call.earlier_record is None:
            self._new_records[call.key] = call.record

    async def wait_for_predecessors(self, call: Call) -> None:
        """Delay the result of a finished step until those that finished before it have been returned."""
        assert call.earlier_record is not None
        order = self._orders[call.earlier_record.parent]
        if self._turn.child_tasks:
            await order.wait_for_predecessors(call.key)
        else:
            order.skip(call.key)

    def _get_task_paths(self, record: StepRecord) -> list[str]:
        """Return the task path of a call within its step, and those of the enclosing steps."""
        paths = [record.position.partition("|")[0]]
        while parent_key := record.parent.removesuffix("/"):
            if (parent := self.matcher.records.get(parent_key) or self._new_records.get(parent_key)) is None:
                break
            paths.append((record := parent).position.partition("|")[0])
        return paths

    def _measure_distance(self, call: Call, key: str) -> tuple[int, bool, bool]:
        """Return how much `call` differs from the earlier effect under `key`: by content first, then by position."""
        record = self.matcher.records[key]
        variant_differences = (record.variant or {}).items() ^ (call.record.variant or {}).items()
        return (
            len(self._list_differing_labels(call, key)) + len(dict(variant_differences)),
            self._get_task_paths(record) != self._get_task_paths(call.record),
            record.ordinal != call.record.ordinal,
        )

    def _find_closest_conflict(self, call: Call, *, include_resolved: bool) -> str | None:
        conflicts = self.matcher.find_conflicts(call)
        keys = (key for key, record in conflicts.items() if include_resolved or record.resolution is None)
        return min(keys, key=lambda key: self._measure_distance(call, key), default=None)

    def _match_resolved_steps(self, calls: list[Call]) -> dict[Call, str]:
        """Pair each resolved `once` with the one of `calls` that is its changed version, and return their keys by call.

        Each of the two must be the other's closest match, so that no call gets the result given for another.
        """
        claimants: defaultdict[str, list[Call]] = defaultdict(list)
        for call in calls if self._has_resolved_steps else ():
            key = self._find_closest_conflict(call, include_resolved=True)
            if key is not None and self.matcher.records[key].resolution is not None:
                claimants[key].append(call)
        return {
            min(candidates, key=partial(self._measure_distance, key=key)): key for key, candidates in claimants.items()
        }

    def _check_conflicts(self, call: Call) -> None:
        if (key := self._find_closest_conflict(call, include_resolved=False)) is None:
            return
        record = self.matcher.records[key]
        labels = self._list_differing_labels(call, key)
        if record.kind == ONCE:
            has_other_arguments = not record.parts or any(not label.startswith(CAPTURED_LABEL) for label in labels)
            is_same_step = (record.parent, record.name) == (call.record.parent, call.record.name)
            if record.status != FINISHED or (is_same_step and has_other_arguments):
                self._acknowledged_keys.add(key)
                record.is_disputed, record.result_schema = record.status == FINISHED, call.record.result_schema
                if record.is_disputed:
                    self._turn.send(RecordStep(self._turn.request.lease, 0, key, encode_step_record(record)))
                cause = f"it had other arguments ({', '.join(labels)})" if labels else "it had other arguments"
                raise make_in_doubt_error(record.name, cause if record.is_disputed else "it did not finish")
        self._diverge_on_change(call, key)

    def _list_differing_labels(self, call: Call, key: str) -> list[str]:
        ask, record = self._asks.get(key), self.matcher.records[key]
        earlier_parts = hash_parts(label_payload_fields(ask.payload)) if ask else record.parts
        if earlier_parts is None:
            return []
        return sorted({label for label, _ in earlier_parts.items() ^ hash_parts(call.get_parts()).items()})

    def _diverge_on_change(self, call: Call, key: str) -> NoReturn:
        record, differences = self.matcher.records[key], self._list_differing_labels(call, key)
        if record.name != call.record.name:
            differences.append(f"its name, now {call.record.name!r}")
        if record.parent != call.record.parent:
            enclosing = self.matcher.records.get(record.parent.removesuffix("/"))
            differences.append(f"the enclosing step {enclosing.name!r}" if enclosing else "the enclosing step")
        self._diverge(
            f"An earlier attempt made {_describe(record)}, and this attempt makes it differently. "
            f"What differs: {', '.join(differences) or 'the objects that it captures, or its reply types'}."
        )

    def check_key_read(self, call: Call) -> None:
        """Refuse a new `ctx.key` to a step that is an earlier one with a changed argument.

        The call may also be the next item of a reordered loop. Unless its new value looks generated, it therefore
        proceeds, and `check_reached` fails the turn if the earlier step is never reached.
        """
        self._keyed_calls[call.record.name] = call
        for key, record in list(self.matcher.find_conflicts(call).items()):
            if record.position == call.record.position:
                parts, labels = call.get_parts(), self._list_differing_labels(call, key)
                # Under an equal enclosing call, such as another item of a pool, the earlier step may still be reached.
                parent = call.record.parent
                is_sibling = record.parent != parent and get_group(record.parent) == get_group(parent)
                if not (labels or is_sibling) or any(self._is_generated(parts.get(label)) for label in labels):
                    self._diverge_on_change(call, key)

    @cached_property
    def _stable_inputs(self) -> bytes:
        request = self._turn.request
        payloads = [event.payload for event in request.joined or [request.event]]
        state = self._turn.cached_state.encode() if self._turn.cached_state else request.state
        return b"".join([*payloads, state or b"", *(record.result for record in self.matcher.records.values())])

    def _is_generated(self, value: object) -> bool:
        """Return whether `value` looks like a time, an id or a model's text that no earlier attempt could see."""
        text = value.isoformat()[:19] if isinstance(value, date | time) else str(value)
        if isinstance(value, int | float):
            is_volatile = value >= _MIN_TIMESTAMP
        else:
            is_volatile = isinstance(value, str | UUID | date | time) and len(text) >= _MIN_GENERATED_LENGTH
        encoded = _encode_json_text(text)
        return is_volatile and encoded not in self._stable_inputs

    def check_reached(self, prefix: str) -> None:
        """Raise `Diverged` if the step with this prefix, or the turn for `""`, ends without an earlier effect."""
        self.raise_if_diverged()
        keys: Iterable[str] = self.matcher.iter_descendants(prefix) if prefix else self.matcher.records
        for key in keys:
            record = self.matcher.records[key]
            if not self.matcher.is_unreached_effect(key) or key in self._acknowledged_keys or key in self._waived_keys:
                continue
            if record.kind == ASK or (record.kind == ONCE and (record.status == FINISHED or record.resolution)):
                self._diverge(f"An earlier attempt made {_describe(record)}, and this attempt ends without it.")
            if record.kind != ONCE and (call := self._keyed_calls.get(record.name)):
                self._diverge_on_change(call, key)

    def list_skipped_keys(self) -> tuple[str, ...]:
        excused_keys = self._waived_keys | self._acknowledged_keys
        return tuple(key for key in self.matcher.list_skipped_keys() if key not in excused_keys)


def _encode_json_text(text: str) -> bytes:
    """Return `text` as it stands inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="replace")


def _describe_ask(ask: EarlierAsk) -> StepRecord:
    parent = "".join(ask.key.rpartition("/")[:2])
    return StepRecord(b"", kind=ASK, name=ask.topic, parent=parent, position=ask.position)


def _describe(record: StepRecord) -> str:
    noun = {ASK: "the request", ONCE: "the once step"}.get(record.kind, "the step")
    return f"{noun} {record.name!r}"
