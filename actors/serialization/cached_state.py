"""A state that a replica keeps between turns, so that a turn decodes and encodes only the items that have changed.

The codec loads and dumps a *partial state*, whose collections lack their unchanged items. So everything outside the
collections is new in each turn. An item is reused only if it was decoded from its stored bytes, has not been modified
since, and is not referred to from anywhere else. No object that a handler has created is ever reused.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import Any, Final, Protocol

from msgspec.structs import replace
from pydantic import BaseModel
from zlib_ng.zlib_ng import crc32

from raybus.actors.errors import InvalidValue
from raybus.actors.protocol.delta_builder import DeltaBuilder
from raybus.actors.protocol.metadata import SEPARATOR, Metadata, decode_metadata, encode_metadata, strip_metadata
from raybus.actors.protocol.state_deltas import Delta
from raybus.actors.pydantic_internals import copy_model
from raybus.actors.serialization.change_detection import IS_SUPPORTED
from raybus.actors.serialization.item_list import NO_MATCH, Item, ItemList, ItemMatch, UnsetTree
from raybus.actors.serialization.state import UnknownFields, dump_state, load_state
from raybus.actors.serialization.state_layout import CollectionField, StateLayout, join_json

MIN_INCREMENTAL_BYTES = 16 * 1024
"""For a state with less JSON, tracking items costs more than loading and dumping them all."""

_STATE_OVERHEAD_BYTES: Final = 2048
_EMPTY_METADATA: Final = Metadata()
_EMPTY_TRAILER: Final = encode_metadata(_EMPTY_METADATA)


class DerivedValues(Protocol):
    """Values that a handler's library has computed from a state, and can reuse in the session's next turn."""

    @property
    def memory_bytes(self) -> int:
        """An estimate of the memory that the values retain."""


class CachedState:
    """The stored form `data` of a state with `layout`. Each turn calls `load` once, and then `update` at most once.

    If either raises, the instance must be discarded. A turn that has loaded `data` itself passes its `unknown_fields`.
    """

    def __init__(self, layout: StateLayout, data: bytes, unknown_fields: UnknownFields | None = None) -> None:
        self.derived_values: dict[type, DerivedValues] = {}
        """By their class. They count towards `memory_bytes`, and are evicted with this instance."""
        self._layout = layout
        self._is_incremental = False
        """Whether items may be reused. Bytes that another version of the class may have written are loaded whole."""
        self._unknown_fields = unknown_fields
        self._metadata = _EMPTY_METADATA
        self._data: bytes | None = data
        """The stored form, unless it is split into the following parts."""
        self._segments: list[bytes] = []
        self._collections: list[ItemList] = []
        self._trailer = b""
        self._size = len(data)

    def __len__(self) -> int:
        """Return the length of the stored form, in bytes."""
        return self._size

    @property
    def unknown_fields(self) -> UnknownFields | None:
        """The stored fields that the class lacks. It is valid between `load` and `update`."""
        return self._unknown_fields

    @property
    def memory_bytes(self) -> int:
        """An estimate of the memory that this instance retains."""
        size = self._size + _STATE_OVERHEAD_BYTES + 8 * len(self._trailer)
        for part in (*self._collections, *self.derived_values.values()):
            size += part.memory_bytes
        return size

    def compute_checksum(self) -> int:
        """Return a checksum that depends only on the state's JSON. It is valid after `update`."""
        if self._data is not None or self._size - len(self._trailer) - bool(self._trailer) < MIN_INCREMENTAL_BYTES:
            return crc32(strip_metadata(self.encode()))
        checksum = crc32(self._segments[0])
        for collection, segment in zip(self._collections, self._segments[1:], strict=True):
            checksum = crc32(segment, crc32(collection.compute_checksum().to_bytes(4), checksum))
        return checksum

    def encode(self) -> bytes:
        """Return the stored form."""
        if self._data is not None:
            return self._data
        body = join_json(self._segments, [collection.list_chunks() for collection in self._collections])
        return body + SEPARATOR + self._trailer if self._trailer else body

    def load(self) -> BaseModel:
        """Return a state that is indistinguishable from `load_state` of the stored form. Raises `InvalidValue`."""
        layout = self._layout
        if not self._is_incremental:
            state, self._unknown_fields = load_state(layout.state_type, self.encode() or None)
            return state
        undecoded_lists = [collection.list_undecoded_items() for collection in self._collections]
        trailer = self._trailer
        if self._has_unset_items():
            trailer = self._encode_trailer(self._metadata, [UnsetTree(items) for items in undecoded_lists])
        data = join_json(self._segments, [[item.data for item in items] for items in undecoded_lists])
        state = load_state(layout.state_type, data + SEPARATOR + trailer if trailer else data)[0]
        for field, collection, undecoded in zip(layout.fields, self._collections, undecoded_lists, strict=True):
            if field.is_cacheable and (container := _find_container(state, field)) is not None:
                collection.fill_container(container, undecoded)
        return state

    def _has_unset_items(self) -> bool:
        for collection in self._collections:  # noqa: SIM110 (a generator takes several times as long)
            if collection.unset is not None and collection.unset.item_count:
                return True
        return False

    def _encode_trailer(self, metadata: Metadata, unset_trees: Iterable[UnsetTree | None]) -> bytes:
        unset = metadata.unset
        for field, tree in zip(self._layout.fields, unset_trees, strict=True):
            if field.is_cacheable:
                unset = _replace_subtree(unset, field.path, tree and tree.get_tree())
        trailer = encode_metadata(replace(metadata, unset=unset))
        return b"" if trailer == _EMPTY_TRAILER else trailer

    def update(self, state: BaseModel) -> Delta | None:
        """Replace the stored form by that of `state`, and return the delta, or `None` if it is unchanged.

        Raises `InvalidValue` if `state` would not round-trip.
        """
        old_size = self._size
        delta = self._update_changed_items(state) if self._is_incremental else None
        if delta is None:
            delta = self._update_all_items(state)
        self._unknown_fields = None
        return None if delta == [(0, old_size)] else delta

    def check_isolation(self) -> None:
        """Call after `update` and after releasing the state. It saves the next `load` a check of every item."""
        for collection in self._collections:
            collection.check_isolation()

    def _update_all_items(self, state: BaseModel) -> Delta:
        old_data, data = self._data, dump_state(state, self._unknown_fields)
        parts = self._split_if_large(data)
        if parts is None:
            delta = _compute_delta(self.encode(), data)
            self._data, self._size, self._is_incremental = data, len(data), False
            self._segments, self._collections, self._trailer = [], [], b""
            return delta
        segments, chunk_lists, trailer = parts
        metadata = decode_metadata(trailer) if trailer else _EMPTY_METADATA
        item_lists = [
            _build_items(field, chunks, state, metadata)
            for field, chunks in zip(self._layout.fields, chunk_lists, strict=True)
        ]
        self._is_incremental = IS_SUPPORTED and self._unknown_fields is None and _has_plain_keys(state, self._layout)
        if old_data is not None:
            self._data = None
            if old_data == data or (old_parts := self._split_if_large(old_data)) is None:
                self._segments, self._collections = segments, list(map(ItemList, item_lists))
                self._metadata, self._trailer, self._size = metadata, trailer, len(data)
                return _compute_delta(old_data, data)
            self._segments, old_chunk_lists, self._trailer = old_parts
            self._collections = [ItemList(list(map(Item, chunks))) for chunks in old_chunk_lists]
        builder, offset = self._replace_body(segments, item_lists, [NO_MATCH] * len(item_lists))
        return self._replace_trailer(builder, offset, metadata, trailer)

    def _split_if_large(self, data: bytes) -> tuple[list[bytes], list[list[bytes]], bytes] | None:
        """Return the result of `StateLayout.split_json` for the stored form `data`, and its metadata."""
        if len(data) < MIN_INCREMENTAL_BYTES:
            return None
        body, _, trailer = data.partition(SEPARATOR)
        parts = self._layout.split_json(body) if len(body) >= MIN_INCREMENTAL_BYTES else None
        return parts and (*parts, trailer)

    def _update_changed_items(self, state: BaseModel) -> Delta | None:
        """Encode only the items that are new or modified. Return `None`, with no effect, if that is not possible."""
        fields, partial_state = self._layout.fields, state
        matches: list[ItemMatch] = []
        for field, collection in zip(fields, self._collections, strict=True):
            container = _find_container(state, field)
            if container is None or not field.is_cacheable:
                matches.append(NO_MATCH)
                continue
            match, new_items = collection.match_container(container)
            matches.append(match)
            partial_state = _replace_container(partial_state, field.path, new_items)
        try:
            body, _, trailer = dump_state(partial_state, None).partition(SEPARATOR)
        except InvalidValue:
            return None  # Dumping the whole state gives the error the right path.
        parts = self._layout.split_changed_json(body, self._segments)
        if parts is None or not _has_plain_keys(partial_state, self._layout):
            return None
        metadata = decode_metadata(trailer) if trailer else _EMPTY_METADATA
        item_lists = [
            _build_items(field, chunks, partial_state, metadata) for field, chunks in zip(fields, parts[1], strict=True)
        ]
        builder, offset = self._replace_body(parts[0], item_lists, matches)
        if self._has_unset_items():
            trailer = self._encode_trailer(metadata, [collection.unset for collection in self._collections])
        return self._replace_trailer(builder, offset, metadata, trailer)

    def _replace_body(
        self, segments: list[bytes], item_lists: list[list[Item]], matches: list[ItemMatch]
    ) -> tuple[DeltaBuilder, int]:
        """Store the new JSON. Return its delta and the length of the old JSON."""
        builder, offset = DeltaBuilder(), len(self._segments[0])
        builder.add_difference(self._segments[0], 0, segments[0])
        for index, collection in enumerate(self._collections):
            end = offset + collection.size
            collection.replace_items(matches[index], item_lists[index], builder, offset)
            builder.add_difference(self._segments[index + 1], end, segments[index + 1])
            offset = end + len(self._segments[index + 1])
        self._segments = segments
        return builder, offset

    def _replace_trailer(self, builder: DeltaBuilder, offset: int, metadata: Metadata, trailer: bytes) -> Delta:
        builder.add_difference(self._trailer and SEPARATOR + self._trailer, offset, trailer and SEPARATOR + trailer)
        self._metadata, self._trailer = metadata, trailer
        self._size = sum(map(len, self._segments)) + len(trailer) + bool(trailer)
        for collection in self._collections:
            self._size += collection.size
        return builder.delta


def _compute_delta(old: bytes, new: bytes) -> Delta:
    builder = DeltaBuilder()
    builder.add_difference(old, 0, new)
    return builder.delta


def _find_container(state: BaseModel, field: CollectionField) -> Any:
    """Return the list or dict at `field`, or `None` if `state` has any other value there."""
    value: Any = state
    for name in field.path:
        value = value.__dict__.get(name) if isinstance(value, BaseModel) else None
    return value if type(value) is (dict if field.is_dict else list) else None


def _has_plain_keys(state: BaseModel, layout: StateLayout) -> bool:
    """Return whether each cacheable dict of `state` is exactly a `dict`, with `str` keys, or is absent."""
    for field in layout.fields:
        if field.is_dict and field.is_cacheable:
            value: Any = state
            for name in field.path:
                value = getattr(value, name, None)
            if value is not None and not (type(value) is dict and {str}.issuperset(map(type, value))):
                return False
    return True


def _replace_container(model: Any, path: Sequence[str], container: object) -> Any:
    """Return a shallow copy of `model` that has `container` at `path`."""
    name = path[0]
    return copy_model(
        model, name, _replace_container(model.__dict__[name], path[1:], container) if path[1:] else container
    )


def _replace_subtree(tree: Any, path: Sequence[str], subtree: Any) -> Any:
    """Return a copy of the unset-field `tree` with `subtree` at `path`, in the order of `UnsetFieldTracker.collect`."""
    if not path or (tree is None and subtree is None):
        return subtree
    children = dict(tree or ())
    children[path[0]] = _replace_subtree(children.get(path[0]), path[1:], subtree)
    names = sorted(children, key=lambda name: (not name, name))
    return {name: children[name] for name in names if children[name]} or None


def _build_items(field: CollectionField, chunks: list[bytes], state: BaseModel, metadata: Metadata) -> list[Item]:
    """Pair each of `chunks`, the JSON of the items at `field` of `state`, with its key and its unset fields."""
    tree = metadata.unset if field.is_cacheable else None
    for name in field.path:
        tree = tree and tree.get(name)
    if not (tree or field.is_dict):
        return [*map(Item, chunks)]
    keys: Iterable[str | None] = repeat(None)
    subtrees: Iterable[Any] = repeat(None)
    if field.is_dict and field.is_cacheable and (container := _find_container(state, field)):
        keys, subtrees = container, map((tree or {}).get, container)
    elif tree and not field.is_dict:
        subtrees = chain.from_iterable(repeat(subtree, count) for count, subtree in tree)
    return list(map(Item, chunks, keys, subtrees))
