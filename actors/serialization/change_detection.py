"""Detects in-place changes to decoded values, and references to them from elsewhere, with no proxy or hook.

A value is unchanged if each of its containers refers to the same objects as before. Identity is compared because
equality is too weak: `1 == True`, and equal datetimes may differ in zone. A model is checked by its own words, and a
dict by its version (PEP 509) where it has one. Other containers are scanned for their referents.

This module relies on CPython's reference counts, its layout of objects and the completeness of `gc.get_referents`.
`IS_SUPPORTED` verifies those at import.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, reduce
from gc import get_referents
from itertools import chain, filterfalse
from operator import iadd
from sys import getsizeof
from typing import Any, Final
from uuid import UUID

from msgspec import Struct
from pydantic import BaseModel, RootModel

from raybus.actors.pydantic_internals import get_extra_fields, get_fields_set
from raybus.actors.serialization.memory_words import WORD_BYTES, have_words_changed, read_bytes, record_words
from raybus.actors.serialization.unset_fields import get_optional_fields

_IMMUTABLE_TYPES: Final = frozenset(
    {str, int, float, bool, bytes, type(None), date, datetime, time, timedelta, Decimal, UUID}
)
_ITEMS_OFFSET: Final = tuple.__basicsize__
_DICT_VERSION_OFFSET: Final = object.__basicsize__ + WORD_BYTES
_PREHEADER_BYTES: Final = 4 * WORD_BYTES
"""An instance is preceded by the collector's two words, and by two more if CPython manages its `__dict__`."""
_MANAGED_DICT_FLAG: Final = 1 << 4
_HAS_DICT_VERSIONS: Final = sys.version_info < (3, 14)
_BOUNDARY: Final = object()
_SNAPSHOT_OVERHEAD_BYTES: Final = 400
_SCANNED_OVERHEAD_BYTES: Final = 64
"""For each entry of `Snapshot.scanned`: its share of the boundaries, and of the addresses of the referents."""
_SEARCH_BATCH_SIZE: Final = 16


def pack_addresses(objects: Iterable[object]) -> bytes:
    """Return the addresses of `objects`. Comparing these is ten times as fast as `is` on each pair."""
    members = tuple(objects)
    return read_bytes(id(members) + _ITEMS_OFFSET, len(members) * WORD_BYTES)


class Snapshot(Struct, gc=False, eq=False):
    """The objects that one value consists of."""

    containers: list[Any]
    """The objects through which the value can be modified."""
    scanned: list[Any]
    """The containers that `words` does not cover."""
    members: list[object]
    """What the containers refer to. It is kept alive so that its addresses are not reused."""
    memory_bytes: int
    words: bytes = b""
    """A result of `record_words`, with the pointers in each model and the version of each dict."""
    dicts: tuple[dict[Any, Any], ...] = ()
    """The dicts among `scanned`. `get_referents` omits their keys if those are strings."""
    referent_addresses: bytes = b""
    key_addresses: bytes = b""
    reference_counts: bytes = b""
    """A result of `record_words` for `containers`, from when only the cache referred to them."""


class _ModelLayout(Struct, frozen=True):
    pointer_offsets: tuple[int, ...]
    """Where an instance has the addresses of its class, its `__dict__` and its slots."""
    stores_fields_set: bool
    """Whether `model_fields_set` can affect the stored form."""


def _list_keys(dicts: Iterable[dict[Any, Any]]) -> list[Any]:
    return reduce(iadd, dicts, [])


def _has_changed(snapshots: Sequence[Snapshot]) -> bool:
    """Return whether the value of any of `snapshots` has been modified, at any depth."""
    if have_words_changed(b"".join([each.words for each in snapshots])):
        return True
    referents = get_referents(*chain.from_iterable([each.scanned for each in snapshots]))
    keys = _list_keys(chain.from_iterable([each.dicts for each in snapshots]))
    return pack_addresses(referents + keys) != b"".join(
        [each.referent_addresses for each in snapshots] + [each.key_addresses for each in snapshots]
    )


def find_changed_snapshots(snapshots: Sequence[Snapshot]) -> set[Snapshot]:
    """Return those of `snapshots` whose values have been modified."""
    batches = (snapshots[start : start + _SEARCH_BATCH_SIZE] for start in range(0, len(snapshots), _SEARCH_BATCH_SIZE))
    return {snapshot for batch in filter(_has_changed, batches) for snapshot in batch if _has_changed([snapshot])}


def take_snapshot(value: object) -> Snapshot | None:
    """Return the snapshot of a newly decoded `value`, or `None` if it has an object that cannot be tracked."""
    containers: list[Any] = []
    scanned: list[Any] = []
    word_addresses: list[int] = []
    if not _collect_containers((value,), containers, scanned, word_addresses):
        return None
    members, words = get_referents(*containers), record_words(word_addresses)
    owned_bytes = sum(map(getsizeof, filterfalse(callable, members)), getsizeof(value))  # Classes are shared.
    memory_bytes = _SNAPSHOT_OVERHEAD_BYTES + owned_bytes + 4 * WORD_BYTES * len(members) + 2 * len(words)
    snapshot = Snapshot(containers, scanned, members, memory_bytes, words)
    if scanned:
        snapshot.dicts = tuple([container for container in scanned if type(container) is dict])
        members += (keys := _list_keys(snapshot.dicts))
        snapshot.referent_addresses = pack_addresses(get_referents(*scanned))
        snapshot.key_addresses = pack_addresses(keys)
        snapshot.memory_bytes += _SCANNED_OVERHEAD_BYTES * len(scanned) + 4 * WORD_BYTES * len(keys)
    return snapshot


def _collect_containers(
    values: Iterable[Any], containers: list[Any], scanned: list[Any], word_addresses: list[int]
) -> bool:
    """Add the parts of a `Snapshot` of `values` to the three lists. Return false if an object has an unknown type."""
    for value in values:
        value_type: Any = type(value)
        if value_type in _IMMUTABLE_TYPES:
            continue
        children = value
        if (layout := _get_model_layout(value_type)) is not None:
            containers.append(value)
            address = id(value)
            for offset in layout.pointer_offsets:
                word_addresses.append(address + offset)
            if layout.stores_fields_set and not _collect_containers(
                (get_extra_fields(value), get_fields_set(value)), containers, scanned, word_addresses
            ):
                return False
            value, value_type = value.__dict__, dict
        if value_type is dict:
            containers.append(value)
            if _HAS_DICT_VERSIONS:
                word_addresses.append(id(value) + _DICT_VERSION_OFFSET)
            else:
                scanned += (value, [_BOUNDARY])
            children = (*value, *value.values())
        elif value_type is list or value_type is set:
            containers.append(value)
            scanned += (value, [_BOUNDARY])  # The boundary reveals an item that moves from one container to the next.
        elif value_type is tuple or value_type is frozenset:
            if value:  # The empty ones are singletons.
                containers.append(value)
        elif isinstance(value, Enum):
            continue
        elif is_dataclass(value_type):
            containers.append(value)
            scanned.append(value)
            attributes = getattr(value, "__dict__", {})
            if hasattr(value, "__dict__"):  # In CPython 3.13, an assignment leaves the version of this dict unchanged.
                containers.append(attributes)
                scanned += (attributes, [_BOUNDARY])
            children = (*attributes.values(), *(getattr(value, name) for name in _list_slots(value, attributes)))
        else:
            return False
        if not (
            _IMMUTABLE_TYPES.issuperset(map(type, children))
            or _collect_containers(children, containers, scanned, word_addresses)
        ):
            return False
    return True


@lru_cache(maxsize=4096)
def _get_model_layout(model_type: type) -> _ModelLayout | None:
    """Return the layout of the instances of `model_type`, or `None` if it is not a model."""
    if not issubclass(model_type, BaseModel):
        return None
    offsets = list(range(WORD_BYTES, model_type.__basicsize__, WORD_BYTES))  # All but the reference count.
    if model_type.__flags__ & _MANAGED_DICT_FLAG:
        offsets.append(WORD_BYTES - _PREHEADER_BYTES)
    return _ModelLayout(
        tuple(offsets),
        bool(get_optional_fields({"type": "model", "cls": model_type}))
        or model_type.model_config.get("extra") == "allow",
    )


def _list_slots(instance: Any, attributes: dict[str, Any]) -> list[str]:
    return [name for name in instance.__dataclass_fields__ if name not in attributes and hasattr(instance, name)]


class SnapshotList:
    """Checks a sequence of snapshots in one pass, and searches it only if that pass finds a difference."""

    def __init__(self) -> None:
        self.memory_bytes = 0
        self._snapshots: list[Snapshot] = []
        self._words = bytearray()
        self._reference_counts = bytearray()
        self._scanned: list[object] = []
        self._dicts: list[dict[Any, Any]] = []
        self._referent_addresses = bytearray()
        self._key_addresses = bytearray()

    def append(self, snapshot: Snapshot) -> None:
        """Append `snapshot`. If it is new, only the cache may refer to its value during this call."""
        self._snapshots.append(snapshot)
        self.memory_bytes += snapshot.memory_bytes
        self._words += snapshot.words
        if snapshot.scanned:
            self._scanned += snapshot.scanned
            self._dicts += snapshot.dicts
            self._referent_addresses += snapshot.referent_addresses
            self._key_addresses += snapshot.key_addresses
        if not snapshot.reference_counts:  # A reference count is the first word of its object.
            snapshot.reference_counts = record_words(map(id, snapshot.containers))
        self._reference_counts += snapshot.reference_counts

    def remove(self, count: int, *, from_end: bool) -> None:
        """Remove the first `count` snapshots, or with `from_end` the last."""
        word_bytes = count_bytes = scanned_count = dict_count = referent_bytes = key_bytes = 0
        for snapshot in self._snapshots[len(self._snapshots) - count :] if from_end else self._snapshots[:count]:
            self.memory_bytes -= snapshot.memory_bytes
            word_bytes += len(snapshot.words)
            count_bytes += len(snapshot.reference_counts)
            if snapshot.scanned:
                scanned_count += len(snapshot.scanned)
                dict_count += len(snapshot.dicts)
                referent_bytes += len(snapshot.referent_addresses)
                key_bytes += len(snapshot.key_addresses)
        columns: list[tuple[Any, int]] = [
            (self._words, word_bytes),
            (self._reference_counts, count_bytes),
            (self._snapshots, count),
        ]
        if scanned_count:
            columns += ((self._scanned, scanned_count), (self._referent_addresses, referent_bytes))
            columns += ((self._dicts, dict_count), (self._key_addresses, key_bytes))
        for column, length in columns:
            if from_end:
                del column[len(column) - length :]
            else:
                del column[:length]

    def find_changed(self) -> set[Snapshot]:
        """Return the snapshots whose values have been modified."""
        if have_words_changed(self._words) or (
            self._scanned
            and (
                pack_addresses(get_referents(*self._scanned)) != self._referent_addresses
                or pack_addresses(_list_keys(self._dicts)) != self._key_addresses
            )
        ):
            return find_changed_snapshots(self._snapshots)
        return set()

    def has_external_references(self) -> bool:
        """Return whether a value is referred to from outside the cache. It is valid only if none has been modified."""
        return have_words_changed(self._reference_counts)

    def find_unusable(self) -> set[Snapshot]:
        """Return the snapshots whose values have been modified, or are still referred to from outside the cache."""
        unusable = self.find_changed()
        if unusable or self.has_external_references():
            unusable.update(each for each in self._snapshots if have_words_changed(each.reference_counts))
        return unusable


def _verify_interpreter() -> bool:
    """Return whether a change to each kind of container, and a reference to one, are detected on this interpreter."""

    @dataclass
    class Probe:
        value: Any

    if pack_addresses([_BOUNDARY]) != id(_BOUNDARY).to_bytes(WORD_BYTES, sys.byteorder):
        return False
    edits: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
        (lambda: [1], lambda value: value.__setitem__(0, True)),
        (lambda: {1}, lambda value: value.add(2)),
        (lambda: {"key": 1}, lambda value: value.update(key=True)),
        (lambda: {"key": 1}, lambda value: value.update(other=value.pop("key"))),
        (lambda: Probe(1), lambda value: setattr(value, "value", True)),
        (lambda: RootModel.model_construct(1), lambda value: setattr(value, "root", True)),
        (lambda: RootModel.model_construct(1), lambda value: object.__setattr__(value, "__dict__", {"root": 1})),
    ]
    for create_value, edit in edits:
        values, snapshots = [create_value()], SnapshotList()
        if (snapshot := take_snapshot(values[0])) is None:
            return False
        snapshots.append(snapshot)
        if snapshots.find_unusable():
            return False
        value = values[0]
        if not snapshots.has_external_references():
            return False
        edit(value)
        del value
        if not snapshots.find_changed():
            return False
    return True


IS_SUPPORTED: Final = _verify_interpreter()
"""If false, no value may be tracked, and each turn decodes and encodes the whole state."""
