"""Matches the calls of one attempt with the records of earlier attempts.

A call's identity (enclosing step, kind, name, arguments and immutable captures) selects a group of records. Within
the group, the variant decides first and the position in the task tree second. A call without an exact match is
decided only after the turn's other tasks have had the chance to claim their own records.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from raybus.actors.protocol.step_records import ASK, DEEP_LABEL_SUFFIX, FINISHED, ONCE, StepRecord


@dataclass(eq=False, slots=True)
class Call:
    """A step or an ask of this attempt."""

    group: str
    """Its record key without the final `#N`."""
    record: StepRecord
    get_parts: Callable[[], Mapping[str, Any]]
    """Returns the labelled values of its identity."""
    key: str = ""
    earlier_record: StepRecord | None = None


def get_group(key: str) -> str:
    return key.rpartition("#")[0]


def _get_task_path(record: StepRecord) -> str:
    return record.position.partition("|")[0]


_Variant = frozenset[tuple[str, str]]


class _Group:
    """The records of one identity."""

    def __init__(self) -> None:
        self.records: list[StepRecord] = []
        self.unclaimed: dict[str, StepRecord] = {}
        self.keys_by_position: dict[str, str] = {}
        self.reassigned: list[tuple[StepRecord, Call]] = []
        """Each record that a call claimed although they differ, with that call."""
        self._shared_labels: set[str] = set()
        self._distinct_labels: set[str] = set()
        self._ignored_labels: set[str] = set()
        self._keys_by_variant: dict[bool, dict[_Variant, deque[str]]] = {}
        self._task_counts: Counter[object] = Counter()
        """How many records have each task path, each position, and each variant in either."""

    @property
    def has_distinct_labels(self) -> bool:
        return bool(self._distinct_labels)

    def observe(self, record: StepRecord) -> None:
        self._shared_labels.update(record.shared_labels)
        self._distinct_labels.update(record.distinct_labels)
        if (ignored_labels := self._shared_labels - self._distinct_labels) != self._ignored_labels:
            self._ignored_labels, self._keys_by_variant, self._task_counts = ignored_labels, {}, Counter()

    def _get_variant(self, record: StepRecord, is_deep: bool) -> _Variant:
        """Return the variant without the objects that all calls share: their content says nothing about a call."""
        return frozenset(
            (label, digest)
            for label, digest in (record.variant or {}).items()
            if label.removesuffix(DEEP_LABEL_SUFFIX) not in self._ignored_labels
            and (is_deep or not label.endswith(DEEP_LABEL_SUFFIX))
        )

    def is_same_variant(self, first: StepRecord, second: StepRecord, is_deep: bool = True) -> bool:
        is_equal = first.variant == second.variant
        return is_equal or self._get_variant(first, is_deep) == self._get_variant(second, is_deep)

    def find_by_variant(self, record: StepRecord, is_deep: bool) -> str | None:
        """Return the key of the first unclaimed record that has the variant of `record`."""
        if (index := self._keys_by_variant.get(is_deep)) is None:
            index = self._keys_by_variant[is_deep] = {}
            for key, other in self.unclaimed.items():
                index.setdefault(self._get_variant(other, is_deep), deque()).append(key)
        keys = index.get(self._get_variant(record, is_deep))
        while keys and keys[0] not in self.unclaimed:
            keys.popleft()
        return keys[0] if keys else None

    def is_position_unreliable(self, record: StepRecord) -> bool:
        counts = self._task_counts
        for other in () if counts else self.records:
            counts.update(self._list_task_subjects(other))
        task_count, position_count, variant_count, both_count = (
            counts[key] for key in self._list_task_subjects(record)
        )
        # Records at one position are one call in several attempts, as after `allow_divergence`.
        is_varied = task_count > position_count + variant_count - both_count
        return is_varied and task_count < len(self.records)

    def _list_task_subjects(self, record: StepRecord) -> list[object]:
        path, variant = _get_task_path(record), self._get_variant(record, is_deep=False)
        return [path, record.position, (path, variant), (record.position, variant)]


class RecordMatcher:
    def __init__(self, records: dict[str, StepRecord], effect_asks: Collection[str]) -> None:
        """`records` has the earlier steps and asks by key. `effect_asks` are the asks that had an effect."""
        self.records = records
        self._groups: defaultdict[str, _Group] = defaultdict(_Group)
        self._children: defaultdict[str, list[str]] = defaultdict(list)
        self._effects_by_name: defaultdict[tuple[str, str], dict[str, StepRecord]] = defaultdict(dict)
        self._effects_by_hash: defaultdict[str, dict[str, StepRecord]] = defaultdict(dict)
        for key, record in records.items():
            group = self._groups[get_group(key)]
            group.records.append(record)
            group.unclaimed[key], group.keys_by_position[record.position] = record, key
            group.observe(record)
            self._children[record.parent].append(key)
            if not record.may_rerun and (record.kind == ONCE or record.key_use or key in effect_asks):
                self._effects_by_name[record.kind, record.name][key] = record
                if record.kind == ONCE and record.status == FINISHED:
                    self._effects_by_hash[_get_identity_hash(key)][key] = record

    def is_claimed(self, key: str) -> bool:
        return key not in self._groups[get_group(key)].unclaimed

    def claim(self, call: Call, key: str) -> None:
        """Give `call` the record under `key`. If that is a finished step, the calls inside it count as reached."""
        record = self.records[key]
        call.key, call.earlier_record = key, record
        group = self._groups[get_group(key)]
        if get_group(key) != call.group or not group.is_same_variant(record, call.record):
            group.reassigned.append((record, call))
        self._remove(key)
        if record.status == FINISHED or record.resolution is not None:
            for descendant in self.iter_descendants(f"{key}/"):
                self._remove(descendant)

    def _remove(self, key: str) -> None:
        self._groups[get_group(key)].unclaimed.pop(key, None)
        self.release_effect(key)

    def release_effect(self, key: str) -> None:
        """Stop treating a record as an effect that this attempt has to reach. It can still be claimed."""
        record = self.records[key]
        self._effects_by_name.get((record.kind, record.name), {}).pop(key, None)
        self._effects_by_hash.get(_get_identity_hash(key), {}).pop(key, None)

    def iter_descendants(self, prefix: str) -> Iterator[str]:
        """Yield the keys of the records inside the step with this prefix, at any depth."""
        stack = [prefix]
        while stack:
            for key in self._children.get(stack.pop(), ()):
                stack.append(f"{key}/")
                yield key

    def is_unreached_effect(self, key: str) -> bool:
        record = self.records[key]
        return key in self._effects_by_name.get((record.kind, record.name), ())

    def claim_exact(self, call: Call) -> bool:
        """Claim the record that has the call's identity, variant and position."""
        if (group := self._groups.get(call.group)) is None:
            return False
        group.observe(call.record)
        key = group.keys_by_position.get(call.record.position, "")
        if key in group.unclaimed and group.is_same_variant(group.unclaimed[key], call.record):
            self.claim(call, key)
        return call.earlier_record is not None

    def claim_by_variant(self, call: Call) -> bool:
        """Claim a record that differs only in position, as when a pool of workers takes items in another order."""
        if (key := self.find_by_variant(call, is_deep=True)) is not None:
            self.claim(call, key)
        return key is not None

    def find_by_variant(self, call: Call, *, is_deep: bool) -> str | None:
        """Return the key of an unclaimed record with the call's variant, preferably the one at its position.

        Without `is_deep`, nested objects may differ.
        """
        if (group := self._groups.get(call.group)) is None:
            return None
        key = self.find_by_position(call)
        if key is None or not group.is_same_variant(self.records[key], call.record, is_deep):
            key = group.find_by_variant(call.record, is_deep)
        return key

    def find_by_position(self, call: Call) -> str | None:
        """Return the key of the unclaimed record that differs from `call` only in its variant."""
        group = self._groups.get(call.group)
        key = group.keys_by_position.get(call.record.position) if group else None
        return key if group and key in group.unclaimed else None

    def find_sole_candidate(self, call: Call) -> str | None:
        """Return the key of the only record of the call's identity, if it is unclaimed."""
        group = self._groups.get(call.group)
        return next(iter(group.unclaimed), None) if group and len(group.records) == 1 else None

    def is_position_unreliable(self, key: str) -> bool:
        """Return whether a record came from one of several tasks that each made differing calls, as workers do."""
        return self._groups[get_group(key)].is_position_unreliable(self.records[key])

    def has_distinct_captures(self, call: Call) -> bool:
        """Return whether calls of this identity are known to capture different objects."""
        return call.group in self._groups and self._groups[call.group].has_distinct_labels

    def has_lost_record(self, call: Call) -> bool:
        """Return whether the record that matches `call` exactly was claimed by a call with a weaker match."""
        group = self._groups.get(call.group)
        return group is not None and any(
            group.is_same_variant(record, call.record, is_deep)
            and (claimant.group != call.group or not group.is_same_variant(record, claimant.record, is_deep))
            for record, claimant in group.reassigned
            for is_deep in (True, False)
        )

    def list_reassigned_keys(self, call: Call) -> list[str]:
        """Return the keys of the records of the call's identity that have gone to calls from which they differ."""
        return [claimant.key for _, claimant in self._groups[call.group].reassigned]

    def has_candidates(self, call: Call) -> bool:
        return call.group in self._groups and bool(self._groups[call.group].unclaimed)

    def find_conflicts(self, call: Call) -> Mapping[str, StepRecord]:
        """Return the unreached effects that `call` may be a changed version of: by name, or else by the rest."""
        record = call.record
        if conflicts := self._effects_by_name.get((record.kind, record.name)):
            return conflicts
        renamed = self._effects_by_hash.get(_get_identity_hash(call.group), {}) if record.kind == ONCE else {}
        return {key: other for key, other in renamed.items() if _Group().is_same_variant(other, record, is_deep=False)}

    def list_skipped_keys(self) -> tuple[str, ...]:
        """Return the unreached asks and unfinished `once` steps. They may have had an effect since the lease began."""
        return tuple(
            key
            for group in self._groups.values()
            for key, record in group.unclaimed.items()
            if record.kind == ASK or (record.kind == ONCE and record.status != FINISHED)
        )


def _get_identity_hash(key_or_group: str) -> str:
    return key_or_group.rpartition(":")[2].partition("#")[0]
